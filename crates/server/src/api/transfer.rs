//! The route that streams an export.

use axum::Router;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use futures_util::{StreamExt, stream};

use super::Reply;
use crate::access::Caller;

pub fn routes() -> Router {
    Router::new().route("/api/export", get(export))
}

#[cfg(test)]
#[derive(utoipa::OpenApi)]
#[openapi(paths(export))]
pub struct Described;

/// Export everything, as JSON Lines
///
/// It is whole only if its last line is `end`, which has the counts.
#[cfg_attr(test, utoipa::path(get, path = "/api/export", tag = "server",
    responses((status = OK, content_type = "application/jsonl", body = String))))]
async fn export(caller: Caller) -> Reply {
    let mut export = caller.export()?;
    // Fetch the first chunk before replying, so that a failure to start gets an HTTP error status.
    let first = export.next().await?;
    let rest = stream::try_unfold(export, async |mut export| {
        let next =
            export.next().await.inspect_err(|error| tracing::error!("an export failed: {error}"));
        next.map(|chunk| chunk.map(|chunk| (chunk, export)))
    });
    let body = Body::from_stream(stream::iter(first.map(Ok)).chain(rest));
    Ok(([(CONTENT_TYPE, "application/jsonl")], body).into_response())
}
