//! The routes of schedules.

use std::time::SystemTime;

use millpond::{Error, ErrorCode};
use millpond_core::json::api::{Empty, ListQuery};
use millpond_core::json::schedules::{
    PreviewReply, PreviewRequest, ScheduleJson, ScheduleRequest, SchedulesReply,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Json, Path, Query};
use super::{Reply, ok};
use crate::access::{Caller, Right};

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_schedules))
        .routes(routes!(show_schedule, set_schedule, delete_schedule))
        .routes(routes!(pause_schedule))
        .routes(routes!(resume_schedule))
        .routes(routes!(preview_schedule))
}

/// List schedules by name
#[utoipa::path(get, path = "/api/schedules", tag = "schedules",
    params(ListQuery), responses((status = OK, body = SchedulesReply)))]
async fn list_schedules(caller: Caller, Query(query): Query<ListQuery>) -> Reply {
    let page = caller.schedules(query.after.as_deref(), query.limit()).await?;
    ok(SchedulesReply { schedules: page.items, next: page.next })
}

/// Read a schedule, with its last and its coming runs
#[utoipa::path(get, path = "/api/schedules/{name}", tag = "schedules",
    params(("name" = String, Path)), responses((status = OK, body = ScheduleJson)))]
async fn show_schedule(caller: Caller, Path(name): Path<String>) -> Reply {
    ok(caller.schedule(&name).await?)
}

/// Create a schedule, or replace it
///
/// One that is malformed, or would never run, is refused.
#[utoipa::path(put, path = "/api/schedules/{name}", tag = "schedules",
    params(("name" = String, Path)), request_body = ScheduleRequest,
    responses((status = OK, body = ScheduleJson)))]
async fn set_schedule(
    caller: Caller,
    Path(name): Path<String>,
    Json(request): Json<ScheduleRequest>,
) -> Reply {
    ok(caller.set_schedule(&name, request.into_schedule()?).await?)
}

/// Remove a schedule
///
/// The reply is the schedule as it was. The messages that it sent stay.
#[utoipa::path(delete, path = "/api/schedules/{name}", tag = "schedules",
    params(("name" = String, Path)), responses((status = OK, body = ScheduleJson)))]
async fn delete_schedule(caller: Caller, Path(name): Path<String>) -> Reply {
    ok(caller.delete_schedule(&name).await?)
}

/// Stop a schedule's runs
#[utoipa::path(post, path = "/api/schedules/{name}/pause", tag = "schedules",
    params(("name" = String, Path)), request_body = Empty,
    responses((status = OK, body = ScheduleJson)))]
async fn pause_schedule(caller: Caller, Path(name): Path<String>, _: Json<Empty>) -> Reply {
    ok(caller.pause_schedule(&name).await?)
}

/// Let a schedule run again
///
/// If it has had its `max_runs`, it starts a new count.
#[utoipa::path(post, path = "/api/schedules/{name}/resume", tag = "schedules",
    params(("name" = String, Path)), request_body = Empty,
    responses((status = OK, body = ScheduleJson)))]
async fn resume_schedule(caller: Caller, Path(name): Path<String>, _: Json<Empty>) -> Reply {
    ok(caller.resume_schedule(&name).await?)
}

/// Work out the runs of a cron expression or a calendar, and store nothing
#[utoipa::path(post, path = "/api/preview-schedule", tag = "schedules",
    request_body = PreviewRequest, responses((status = OK, body = PreviewReply)))]
async fn preview_schedule(caller: Caller, Json(request): Json<PreviewRequest>) -> Reply {
    caller.require(Right::Read)?;
    let answer = tokio::task::spawn_blocking(|| request.answer(SystemTime::now().into())).await;
    ok(answer.map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))??)
}
