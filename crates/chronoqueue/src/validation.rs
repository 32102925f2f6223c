//! Checks ChronoQueue payloads against the schemas in the registry.

use std::collections::HashMap;
use std::sync::Arc;

use millpond::Timestamp;
use millpond::internals::checking;
use millpond_schema::{Allowance, Validator, Violation};
use parking_lot::Mutex;
use serde_json::Value;
use tonic::Code;

use crate::Service;
use crate::proto::*;
use crate::queues::saturated;
use crate::refusal::{Answer, Refusal};

/// The start of the error for data that fails its schema.
pub const MISMATCH: &str = "the data does not match the schema";
const MOST_ERRORS: usize = 100;
const MOST_COMPILED: usize = 256;

/// A cache of compiled schemas, by name, version and creation time. A version never changes, so no
/// entry goes stale.
#[derive(Default)]
pub struct Validators(Mutex<HashMap<(String, u32, Timestamp), Arc<Validator>>>);

/// A schema checker for the messages of one call. It looks each schema up once. The messages share
/// one `Allowance`, a budget that bounds how much work their validation may take.
pub struct Checker<'a> {
    service: &'a Service,
    known: HashMap<(String, i32), Arc<Validator>>,
    allowance: Allowance,
}

impl<'a> Checker<'a> {
    pub(super) fn new(service: &'a Service) -> Self {
        Self { service, known: HashMap::new(), allowance: Allowance::default() }
    }

    pub async fn check(
        &mut self,
        payload: &Payload,
        queue: &QueueMetadata,
        mut data: Value,
    ) -> Answer<()> {
        let id = [&payload.schema_id, &queue.schema_id].into_iter().find(|id| !id.is_empty());
        let Some(id) = id else {
            let refusal =
                Refusal::invalid("the queue has `schema_required`; give the payload a `schema_id`");
            return if queue.schema_required { Err(refusal) } else { Ok(()) };
        };
        let key = (id.clone(), payload.schema_version);
        if !self.known.contains_key(&key) {
            let Service { caller, shared } = self.service;
            let reader = Service { caller: caller.schema_reader(), shared: shared.clone() };
            let found = reader.validator(id, payload.schema_version).await;
            let found = found.map_err(|refusal| match refusal.code {
                Code::NotFound => Refusal::invalid(refusal.message),
                _ => refusal,
            });
            self.known.insert(key.clone(), found?);
        }
        // ChronoQueue's command line wraps its data as `{"value": …}`, so check the inner value.
        let data = data.get_mut("value").map(Value::take).unwrap_or(data);
        let validator = self.known[&key].clone();
        let name = format!("{id}@{}", validator.schema.version);
        let mut allowance = self.allowance;
        let check = move || {
            Ok((validator.violations(data.to_string().as_bytes(), 1, &mut allowance), allowance))
        };
        let (faults, left) = checking(check).await?;
        self.allowance = left;
        match faults?.pop().map(error_of) {
            Some(error) => Err(Refusal::invalid(format!(
                "{MISMATCH} {name}: at {}, {}",
                millpond_core::check::quote(&error.field),
                error.message
            ))),
            None => Ok(()),
        }
    }
}

fn error(field: String, code: ErrorCode, message: String) -> ValidationError {
    let field = if field.is_empty() { "(root)".into() } else { field };
    ValidationError { field, error_code: code.as_str_name().into(), message, ..Default::default() }
}

fn error_of(fault: Violation) -> ValidationError {
    let code = match &*fault.keyword {
        "required" => ErrorCode::RequiredFieldMissing,
        "type" => ErrorCode::InvalidType,
        "format" | "" => ErrorCode::InvalidFormat,
        "pattern" => ErrorCode::PatternMismatch,
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf"
        | "minLength" | "maxLength" => ErrorCode::ValueOutOfRange,
        "minItems" | "maxItems" => ErrorCode::ArrayLengthInvalid,
        "minProperties" | "maxProperties" => ErrorCode::ObjectPropertiesInvalid,
        "additionalProperties" => ErrorCode::AdditionalPropertiesNotAllowed,
        "enum" | "const" => ErrorCode::EnumValueInvalid,
        _ => ErrorCode::SchemaValidationFailed,
    };
    let names =
        fault.place.split('/').skip(1).map(|name| name.replace("~1", "/").replace("~0", "~"));
    error(names.collect::<Vec<_>>().join("."), code, fault.complaint)
}

impl Service {
    async fn validator(&self, id: &str, version: i32) -> Answer<Arc<Validator>> {
        let millpond::Schema { name, version, created_at, schema, .. } =
            self.schema_version(id, version).await?;
        let mut compiled = self.shared.validators.0.lock();
        if compiled.len() > MOST_COMPILED {
            compiled.clear();
        }
        let new = || Arc::new(Validator::new(&name, version, created_at, &schema));
        Ok(compiled.entry((name.clone(), version, created_at)).or_insert_with(new).clone())
    }

    pub(super) async fn validate_payload(
        &self,
        request: ValidatePayloadRequest,
    ) -> Answer<ValidatePayloadResponse> {
        let ValidatePayloadRequest { schema_id, version, payload } = request;
        let (schema_version, errors) = match self.validator(&schema_id, version).await {
            Err(refusal) if refusal.code == Code::NotFound => (
                version,
                vec![error("schema_id".into(), ErrorCode::SchemaNotFound, refusal.message)],
            ),
            found => {
                let validator = found?;
                let version = saturated(validator.schema.version);
                let check = move || {
                    validator.violations(payload.as_bytes(), MOST_ERRORS, &mut Allowance::default())
                };
                (version, checking(check).await?.into_iter().map(error_of).collect())
            }
        };
        Ok(ValidatePayloadResponse { valid: errors.is_empty(), errors, schema_id, schema_version })
    }
}
