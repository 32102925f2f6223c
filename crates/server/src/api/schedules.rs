//! The routes of schedules.

use std::sync::Arc;
use std::time::SystemTime;

use millpond::{Error, ErrorCode};
use millpond_core::json::api::{Empty, ListQuery};
use millpond_core::json::schedules::{
    PreviewReply, PreviewRequest, ScheduleJson, ScheduleRequest, SchedulesReply,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Json, Path, Query};
use super::{App, Reply, Shared, ok};

pub fn routes() -> OpenApiRouter<Arc<App>> {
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
async fn list_schedules(app: Shared, Query(query): Query<ListQuery>) -> Reply {
    let page = app.broker.schedules(query.after.as_deref(), query.limit()).await?;
    ok(SchedulesReply { schedules: page.items, next: page.next })
}

/// Read a schedule, with its last and its coming runs
#[utoipa::path(get, path = "/api/schedules/{name}", tag = "schedules",
    params(("name" = String, Path)), responses((status = OK, body = ScheduleJson)))]
async fn show_schedule(app: Shared, Path(name): Path<String>) -> Reply {
    ok(app.broker.schedule(&name).await?)
}

/// Create a schedule, or replace it
///
/// One that is malformed, or would never run, is refused.
#[utoipa::path(put, path = "/api/schedules/{name}", tag = "schedules",
    params(("name" = String, Path)), request_body = ScheduleRequest,
    responses((status = OK, body = ScheduleJson)))]
async fn set_schedule(
    app: Shared,
    Path(name): Path<String>,
    Json(request): Json<ScheduleRequest>,
) -> Reply {
    ok(app.broker.set_schedule(&name, request.try_into()?).await?)
}

/// Remove a schedule
///
/// The reply is the schedule as it was. The messages that it sent stay.
#[utoipa::path(delete, path = "/api/schedules/{name}", tag = "schedules",
    params(("name" = String, Path)), responses((status = OK, body = ScheduleJson)))]
async fn delete_schedule(app: Shared, Path(name): Path<String>) -> Reply {
    ok(app.broker.delete_schedule(&name).await?)
}

/// Stop a schedule's runs
#[utoipa::path(post, path = "/api/schedules/{name}/pause", tag = "schedules",
    params(("name" = String, Path)), request_body = Empty,
    responses((status = OK, body = ScheduleJson)))]
async fn pause_schedule(app: Shared, Path(name): Path<String>, _: Json<Empty>) -> Reply {
    ok(app.broker.pause_schedule(&name).await?)
}

/// Let a schedule run again
///
/// If it has had its `max_runs`, it starts a new count.
#[utoipa::path(post, path = "/api/schedules/{name}/resume", tag = "schedules",
    params(("name" = String, Path)), request_body = Empty,
    responses((status = OK, body = ScheduleJson)))]
async fn resume_schedule(app: Shared, Path(name): Path<String>, _: Json<Empty>) -> Reply {
    ok(app.broker.resume_schedule(&name).await?)
}

/// Work out the runs of a cron expression or a calendar, and store nothing
#[utoipa::path(post, path = "/api/preview-schedule", tag = "schedules",
    request_body = PreviewRequest, responses((status = OK, body = PreviewReply)))]
async fn preview_schedule(Json(request): Json<PreviewRequest>) -> Reply {
    let answer = tokio::task::spawn_blocking(|| request.answer(SystemTime::now().into())).await;
    ok(answer.map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))??)
}
