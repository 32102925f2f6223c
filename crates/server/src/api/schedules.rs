//! The route that shows a schedule's runs without storing it.

use axum::Router;
use axum::routing::post;
use std::time::SystemTime;

use millpond::{Error, ErrorCode};
use millpond_core::json::schedules::PreviewRequest;

use super::extract::Json;
use super::{Reply, ok};
use crate::access::{Caller, Right};

pub fn routes() -> Router {
    Router::new().route("/api/preview-schedule", post(preview_schedule))
}

#[cfg(test)]
#[derive(utoipa::OpenApi)]
#[openapi(paths(preview_schedule))]
pub struct Described;

/// Work out the runs of a cron expression or a calendar, and store nothing
#[cfg_attr(test, utoipa::path(post, path = "/api/preview-schedule", tag = "schedules",
    request_body = PreviewRequest,
    responses((status = OK, body = millpond_core::json::schedules::PreviewReply))))]
async fn preview_schedule(caller: Caller, Json(request): Json<PreviewRequest>) -> Reply {
    caller.require(Right::Read)?;
    let answer = tokio::task::spawn_blocking(|| request.answer(SystemTime::now().into())).await;
    ok(answer.map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))??)
}
