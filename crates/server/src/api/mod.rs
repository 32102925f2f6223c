//! millpond's native HTTP API, and the OpenAPI document that is generated from its routes.

mod docs;
mod extract;
mod jobs;
mod operations;
mod schedules;
mod shortcut;
mod status;
mod topics;
mod transfer;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use millpond::{Error, ErrorCode};
use millpond_core::check::{MAX_BATCH_BYTES, quote};
use millpond_core::json::api::ErrorReply;
use serde::Serialize;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use crate::reply;
pub use shortcut::Shortcut;

/// The largest request body. It fits the largest batch as base64, or as text with many escapes.
pub const MOST_REQUEST_BYTES: usize = 2 * MAX_BATCH_BYTES;
/// The route that says who the caller is. It also answers a caller who has no credentials.
pub const WHO_AM_I: &str = "/api/me";
const DOCUMENT: &str = "/api/openapi.json";

#[derive(OpenApi)]
#[openapi(
    info(
        title = "millpond",
        description = "A job queue that confirms a message only once it is on disk. \
                       A request with an unknown field is refused."
    ),
    // The URL is relative to the document, so that it also works under a proxy's sub-path.
    servers((url = "..")),
    tags(
        (name = "jobs", description = "Sending, receiving and settling"),
        (name = "queues", description = "Looking after queues"),
        (name = "topics", description = "Retained logs that every group reads in full"),
        (name = "schedules", description = "Messages that are sent at set times"),
        (name = "schemas", description = "JSON Schemas that bodies must match"),
        (name = "server", description = "The server itself")
    ),
    components(schemas(ErrorReply))
)]
struct Document;

type Reply = Result<Response, Refusal>;

/// An error that a handler returns, which becomes a JSON error reply.
pub struct Refusal(Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        reply::error(self.0)
    }
}

fn ok(value: impl Serialize) -> Reply {
    Ok(reply::json(&value))
}

/// Returns whether an API path needs no login. These paths show nothing about any queue.
pub fn is_public(path: &str) -> bool {
    matches!(path, "/healthz" | "/readyz" | "/api/docs" | DOCUMENT)
        || path.starts_with("/api/docs/")
}

/// Returns the router of all routes. Most sends, receives and acks take the [`Shortcut`] past it, so
/// a check that every request needs belongs in `http`, and not in a layer here.
pub fn router() -> Router {
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .merge(jobs::routes())
        .merge(operations::routes())
        .merge(topics::routes())
        .merge(schedules::routes())
        .merge(transfer::routes())
        .merge(status::routes())
        .split_for_parts();
    describe_errors(&mut document);
    describe_logins(&mut document);
    // The document is serialized once, since anybody can ask for it. An optional field is described
    // as `oneOf` null and its type. Some types accept null too, which `oneOf` would forbid, so
    // `anyOf` replaces it.
    let document = document.to_json().expect("its keys are text").replace("\"oneOf\"", "\"anyOf\"");
    let document = axum::body::Bytes::from(document);
    router
        .method_not_allowed_fallback(wrong_method)
        .merge(docs::routes())
        .route(DOCUMENT, get(async || ([(CONTENT_TYPE, "application/json")], document)))
        .fallback(no_route)
        // Without this, axum would build the handler again for each request.
        .with_state(())
}

fn describe_errors(document: &mut utoipa::openapi::OpenApi) {
    let response = ResponseBuilder::new()
        .description("Refused or failed. The message gives the cause and the fix.")
        .content("application/json", Content::new(Some(Ref::from_schema_name("ErrorReply"))))
        .build();
    for path in document.paths.paths.values_mut() {
        let operations = [&mut path.get, &mut path.put, &mut path.post, &mut path.delete];
        for operation in operations.into_iter().flatten() {
            operation.responses.responses.insert("default".into(), response.clone().into());
        }
    }
}

fn describe_logins(document: &mut utoipa::openapi::OpenApi) {
    // The empty requirement makes logging in optional, as it is on a server with no users.
    let mut ways = vec![SecurityRequirement::default()];
    for (name, scheme) in [("password", HttpAuthScheme::Basic), ("token", HttpAuthScheme::Bearer)] {
        let components = document.components.get_or_insert_default();
        components.add_security_scheme(name, SecurityScheme::Http(Http::new(scheme)));
        ways.push(SecurityRequirement::new(name, [""; 0]));
    }
    document.security = Some(ways);
}

async fn wrong_method(method: Method, uri: Uri) -> Refusal {
    let path = quote(uri.path());
    let message = format!("{path} does not take {method}; the Allow header lists what it takes");
    Refusal(Error::new(ErrorCode::MethodNotAllowed, message))
}

async fn no_route(uri: Uri) -> Response {
    if uri.path() != "/api" && !uri.path().starts_with("/api/") {
        return StatusCode::NOT_FOUND.into_response();
    }
    let message = format!("there is no route {}; /api/docs/ lists them", quote(uri.path()));
    reply::error(Error::new(ErrorCode::NotFound, message))
}
