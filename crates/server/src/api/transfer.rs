//! The routes of backups and moves.

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use millpond_core::export::ImportRequest;
use millpond_core::json::api::CountReply;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::Json;
use super::{Reply, ok};
use crate::access::Caller;

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(export)).routes(routes!(import))
}

/// Export everything, as JSON Lines
///
/// It is whole only if its last line is `end`, which has the counts.
#[utoipa::path(get, path = "/api/export", tag = "server",
    responses((status = OK, content_type = "application/jsonl", body = String)))]
async fn export(caller: Caller) -> Reply {
    let mut export = caller.export()?;
    // So that a failure to start has a status.
    let first = export.next().await?;
    let rest = stream::try_unfold(export, async |mut export| {
        let next =
            export.next().await.inspect_err(|error| tracing::error!("an export failed: {error}"));
        next.map(|chunk| chunk.map(|chunk| (chunk, export)))
    });
    let body = Body::from_stream(stream::iter(first.map(Ok)).chain(rest));
    Ok(([(CONTENT_TYPE, "application/jsonl")], body).into_response())
}

/// Import some lines of an export
///
/// What is there already is passed over. The count is of the messages and events that were new.
#[utoipa::path(post, path = "/api/import", tag = "server", request_body = ImportRequest,
    responses((status = OK, body = CountReply)))]
async fn import(caller: Caller, Json(request): Json<ImportRequest>) -> Reply {
    ok(CountReply { count: caller.import(request.lines.0).await? })
}
