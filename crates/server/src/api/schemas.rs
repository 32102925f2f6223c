//! The routes of the schema registry.

use millpond::Schema;
use millpond_core::json::api::ListQuery;
use millpond_core::json::schedules::SchemasReply;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{JsonText, Path, Query};
use super::{Reply, ok};
use crate::access::Caller;

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(list_schemas)).routes(routes!(
        show_schema,
        register_schema,
        delete_schema
    ))
}

/// List the latest version of each schema
#[utoipa::path(get, path = "/api/schemas", tag = "schemas",
    params(ListQuery), responses((status = OK, body = SchemasReply)))]
async fn list_schemas(caller: Caller, Query(query): Query<ListQuery>) -> Reply {
    let page = caller.schemas(query.after.as_deref(), query.limit()).await?;
    ok(SchemasReply { schemas: page.items, next: page.next })
}

/// Read a schema
///
/// A name such as `order@2` gives that version, and a bare name the latest.
#[utoipa::path(get, path = "/api/schemas/{name}", tag = "schemas",
    params(("name" = String, Path)), responses((status = OK, body = Schema)))]
async fn show_schema(caller: Caller, Path(name): Path<String>) -> Reply {
    ok(caller.schema(&name).await?)
}

/// Add a version of a schema
///
/// The request is the JSON Schema itself. If the latest version is the same, nothing is added.
#[utoipa::path(put, path = "/api/schemas/{name}", tag = "schemas",
    params(("name" = String, Path)),
    request_body(content = Object, example = json!({"type": "object", "required": ["to"]})),
    responses((status = OK, body = Schema)))]
async fn register_schema(
    caller: Caller,
    Path(name): Path<String>,
    JsonText(json): JsonText,
) -> Reply {
    ok(caller.register_schema(&name, json).await?)
}

/// Remove all versions of a schema that no queue has
#[utoipa::path(delete, path = "/api/schemas/{name}", tag = "schemas",
    params(("name" = String, Path)), responses((status = OK, body = Schema)))]
async fn delete_schema(caller: Caller, Path(name): Path<String>) -> Reply {
    ok(caller.delete_schema(&name).await?)
}
