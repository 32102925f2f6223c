//! The route that shows a schedule's runs without storing it.

use std::time::SystemTime;

use millpond::{Error, ErrorCode};
use millpond_core::json::schedules::{PreviewReply, PreviewRequest};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::Json;
use super::{Reply, ok};
use crate::access::{Caller, Right};

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(preview_schedule))
}

/// Work out the runs of a cron expression or a calendar, and store nothing
#[utoipa::path(post, path = "/api/preview-schedule", tag = "schedules",
    request_body = PreviewRequest, responses((status = OK, body = PreviewReply)))]
async fn preview_schedule(caller: Caller, Json(request): Json<PreviewRequest>) -> Reply {
    caller.require(Right::Read)?;
    let answer = tokio::task::spawn_blocking(|| request.answer(SystemTime::now().into())).await;
    ok(answer.map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))??)
}
