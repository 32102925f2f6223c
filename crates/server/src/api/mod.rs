//! millpond's native HTTP API.

mod docs;
#[cfg(test)]
mod document;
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
use serde::Serialize;

use crate::reply;
pub use shortcut::Shortcut;

/// The largest request body. It fits the largest batch as base64, or as text with many escapes.
pub const MOST_REQUEST_BYTES: usize = 2 * MAX_BATCH_BYTES;
/// The route that says who the caller is. It also answers a caller who has no credentials.
pub const WHO_AM_I: &str = "/api/me";
const DOCUMENT: &str = "/api/openapi.json";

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
    let document = ([(CONTENT_TYPE, "application/json")], include_str!("openapi.json"));
    jobs::routes()
        .merge(operations::routes())
        .merge(topics::routes())
        .merge(schedules::routes())
        .merge(transfer::routes())
        .merge(status::routes())
        .method_not_allowed_fallback(wrong_method)
        .merge(docs::routes())
        .route(DOCUMENT, get(document))
        .fallback(no_route)
        // Without this, axum would build the handler again for each request.
        .with_state(())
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
