//! ChronoQueue's calls on schemas, which use millpond's schema registry.
//!
//! A version's name and description are stored in its JSON, under the keyword `x-chronoqueue` on
//! the first line. The registry cannot change or delete a single version, so a deletion is recorded
//! by a *mark*: a separate schema with no rules, named like `order v2 inactive`.

use std::collections::BTreeMap;

use millpond_core::SchemaName;
use millpond_core::check::quote;
use millpond_core::json::api::ListQuery;
use millpond_core::operations::{ListSchemas, RegisterSchema, ShowSchema};
use millpond_core::text::without_bom;
use millpond_schema::NewSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::listing::{PAGE, with_prefix};
use crate::proto::*;
use crate::queues::saturated;
use crate::refusal::{Answer, Lookup, Refusal, not_negative};
use crate::{Service, blocking, time};

const KIND: &str = "json-schema";
const START: &str = r#"{"x-chronoqueue":"#;
const MARK_END: &str = " inactive";
/// The longest schema id. It leaves room for the suffix that makes the name of a deletion mark.
const MOST_ID_BYTES: usize = 230;
/// The drafts to try, in order, for a schema that names none. ChronoQueue knows none later than
/// draft 7, and draft 4 allows some forms that draft 7 forbids.
const DRAFTS: [&str; 2] =
    ["http://json-schema.org/draft-07/schema#", "http://json-schema.org/draft-04/schema#"];

/// ChronoQueue's fields of a schema version, which are stored under its `x-chronoqueue` keyword.
#[derive(Default, Serialize, Deserialize)]
struct Annotations {
    name: String,
    description: String,
    metadata: BTreeMap<String, String>,
    /// The white space before and after the content, so that it can be returned exactly as given.
    margins: [String; 2],
    /// The number of the previous version. It makes the text differ from that version's, since the
    /// registry adds no version for identical text.
    follows: u32,
}

/// Returns the text to store: `content`, with a line of annotations after its opening brace.
fn annotated(content: &str, mut annotations: Annotations) -> Answer<String> {
    let content = without_bom(content);
    let schema: Value = serde_json::from_str(content)
        .map_err(|error| Refusal::invalid(format!("`content` is not valid JSON: {error}")))?;
    let rest = content.trim().strip_prefix('{').filter(|_| schema.get("type").is_some());
    let rest =
        rest.ok_or_else(|| Refusal::invalid("`content` has to be an object with a `type`"))?;
    let before = content.len() - content.trim_start().len();
    let after = content.trim_end().len();
    annotations.margins = [content[..before].into(), content[after..].into()];
    let with = |draft: String| format!("{START}{},{draft}\n{rest}", json!(annotations));
    if schema.get("$schema").is_some() {
        return Ok(with(String::new()));
    }
    let [newer, older] = DRAFTS.map(|draft| with(format!(r#""$schema":"{draft}","#)));
    Ok(if NewSchema::parse(&newer).is_err() && NewSchema::parse(&older).is_ok() {
        older
    } else {
        newer
    })
}

/// Splits stored text into its annotations and the original content, if it has annotations.
fn split(stored: &str) -> Option<(Annotations, String)> {
    let (first, rest) = stored.strip_prefix(START)?.split_once('\n')?;
    let annotations =
        Annotations::deserialize(&mut serde_json::Deserializer::from_str(first)).ok()?;
    let content = format!("{}{{{rest}{}", annotations.margins[0], annotations.margins[1]);
    Some((annotations, content))
}

/// Returns the name and text of the schema that marks a version as deleted. The text includes the
/// version's creation time, so the mark does not apply to a later schema of the same name.
fn mark_of(schema: &millpond::Schema) -> (String, String) {
    let text =
        json!({"description": format!("marks the version of {} as deleted", schema.created_at)});
    (format!("{} v{}{MARK_END}", schema.name, schema.version), text.to_string())
}

fn show(schema: millpond::Schema, is_active: bool) -> Schema {
    let (annotations, content) =
        split(&schema.schema).unwrap_or((Annotations::default(), schema.schema));
    Schema {
        schema_id: schema.name,
        version: saturated(schema.version),
        name: annotations.name,
        description: annotations.description,
        content,
        content_type: KIND.into(),
        created_at: time::millis(schema.created_at),
        updated_at: time::millis(schema.created_at),
        is_active,
        metadata: annotations.metadata,
    }
}

impl Service {
    /// Returns a version of a schema. Version 0 means the latest active one, or the latest if all
    /// are deleted.
    pub(super) async fn schema_version(&self, id: &str, version: i32) -> Answer<millpond::Schema> {
        SchemaName::check_bare(id)?;
        let version = not_negative::<u32>("version", version)?;
        let name = if version == 0 { id.into() } else { format!("{id}@{version}") };
        let found = self.caller.call(ShowSchema::new(&name)).await.or_missing("schema", &name)?;
        let active = if version == 0 { self.latest_active(&found).await? } else { None };
        Ok(active.unwrap_or(found))
    }

    async fn latest_active(&self, latest: &millpond::Schema) -> Answer<Option<millpond::Schema>> {
        let mut schema = latest.clone();
        while !self.is_active(&schema).await? {
            if schema.version == 1 {
                return Ok(None);
            }
            schema = self
                .caller
                .call(ShowSchema::new(&format!("{}@{}", schema.name, schema.version - 1)))
                .await?;
        }
        Ok(Some(schema))
    }

    async fn is_active(&self, schema: &millpond::Schema) -> Answer<bool> {
        let (name, text) = mark_of(schema);
        let can_be_marked = schema.name.len() <= MOST_ID_BYTES;
        Ok(!can_be_marked
            || self
                .caller
                .call(ShowSchema::new(&name))
                .await
                .if_any()?
                .is_none_or(|mark| mark.schema != text))
    }

    pub(super) async fn register_schema(
        &self,
        request: RegisterSchemaRequest,
    ) -> Answer<RegisterSchemaResponse> {
        let RegisterSchemaRequest { schema_id, name, description, content, content_type, metadata } =
            request;
        if !matches!(
            &*content_type.to_lowercase(),
            "" | KIND | "application/json" | "application/schema+json"
        ) {
            return Err(Refusal::invalid(format!(
                "`content_type` is {}; use {KIND}",
                quote(&content_type)
            )));
        } else if schema_id.len() > MOST_ID_BYTES || schema_id.ends_with(MARK_END) {
            return Err(Refusal::invalid(format!(
                "a `schema_id` has {MOST_ID_BYTES} bytes at most, and does not end in {MARK_END:?}"
            )));
        }
        let _creating = self.shared.creating.lock().await;
        let follows = self
            .caller
            .call(ShowSchema::new(&schema_id))
            .await
            .if_any()?
            .map_or(0, |latest| latest.version);
        let annotations =
            Annotations { name, description, metadata, follows, ..Annotations::default() };
        let text = blocking(move || annotated(&content, annotations)).await?;
        let schema = self.caller.call(RegisterSchema::new(&schema_id, text)).await?;
        Ok(RegisterSchemaResponse {
            schema_id,
            version: saturated(schema.version),
            created_at: time::millis(schema.created_at),
        })
    }

    pub(super) async fn get_schema(&self, request: GetSchemaRequest) -> Answer<GetSchemaResponse> {
        let schema = self.schema_version(&request.schema_id, request.version).await?;
        let is_active = self.is_active(&schema).await?;
        Ok(GetSchemaResponse { schema: Some(show(schema, is_active)) })
    }

    pub(super) async fn list_schemas(
        &self,
        request: ListSchemasRequest,
    ) -> Answer<ListSchemasResponse> {
        let limit = Some(not_negative("limit", request.limit)?).filter(|limit| *limit > 0);
        let page = |after: String| async move {
            self.caller.call(ListSchemas::new(ListQuery::new(Some(&after), PAGE))).await
        };
        let all =
            with_prefix(&request.prefix, |schema: &millpond::Schema| &schema.name, page).await?;
        let mut schemas = Vec::new();
        for latest in all.into_iter().filter(|schema| !schema.name.ends_with(MARK_END)) {
            let active = self.latest_active(&latest).await?;
            if request.active_only && active.is_none() {
                continue;
            }
            let first = self.caller.call(ShowSchema::new(&format!("{}@1", latest.name))).await?;
            let is_active = active.is_some();
            let version_count = saturated(latest.version);
            let updated_at = time::millis(latest.created_at);
            let Schema { schema_id, version: latest_version, name, description, .. } =
                show(active.unwrap_or(latest), is_active);
            let created_at = time::millis(first.created_at);
            schemas.push(SchemaInfo {
                schema_id,
                latest_version,
                name,
                description,
                created_at,
                updated_at,
                version_count,
                is_active,
            });
        }
        let total_count = saturated(schemas.len());
        schemas.truncate(limit.unwrap_or(usize::MAX));
        Ok(ListSchemasResponse { schemas, total_count })
    }

    /// Marks a version of a schema as deleted. Version 0 means all versions.
    pub(super) async fn delete_schema(
        &self,
        request: DeleteSchemaRequest,
    ) -> Answer<DeleteSchemaResponse> {
        let last = self.schema_version(&request.schema_id, request.version).await?.version;
        let mut versions_deleted = 0;
        for version in if request.version == 0 { 1 } else { last }..=last {
            let schema = self.schema_version(&request.schema_id, saturated(version)).await?;
            if self.is_active(&schema).await? {
                let (name, text) = mark_of(&schema);
                self.caller.call(RegisterSchema::new(&name, text)).await?;
                versions_deleted += 1;
            }
        }
        Ok(DeleteSchemaResponse { success: true, versions_deleted })
    }
}
