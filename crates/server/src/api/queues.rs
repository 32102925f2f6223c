//! The routes of operators.

use millpond::{Filter, Queue, SettingsChange};
use millpond_core::internal::*;
use millpond_core::json::MessageJson;
use millpond_core::json::api::{
    CancelRequest, CountReply, Empty, ErrorsReply, ListQuery, MessagesReply, PurgeRequest,
    QueuesReply, RedriveRequest,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Json, Path, Query};
use super::{Reply, ok};
use crate::access::Caller;

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_queues))
        .routes(routes!(show_queue, configure_queue, delete_queue))
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(list_messages))
        .routes(routes!(show_message))
        .routes(routes!(list_errors))
        .routes(routes!(cancel))
        .routes(routes!(redrive))
        .routes(routes!(purge))
}

/// List queues by name
#[utoipa::path(get, path = "/api/queues", tag = "queues",
    params(ListQuery), responses((status = OK, body = QueuesReply)))]
async fn list_queues(caller: Caller, Query(query): Query<ListQuery>) -> Reply {
    let page = caller.queues(query.after.as_deref(), query.limit()).await?;
    ok(QueuesReply { queues: page.items, next: page.next })
}

/// Read a queue's settings and counts
#[utoipa::path(get, path = "/api/queues/{queue}", tag = "queues",
    params(("queue" = String, Path)), responses((status = OK, body = Queue)))]
async fn show_queue(caller: Caller, Path(queue): Path<String>) -> Reply {
    ok(caller.queue(&queue).await?)
}

/// Change a queue's settings
///
/// Settings that are left out stay as they are. The queue is created if need be.
#[utoipa::path(put, path = "/api/queues/{queue}", tag = "queues",
    params(("queue" = String, Path)), request_body = SettingsChange,
    responses((status = OK, body = Queue)))]
async fn configure_queue(
    caller: Caller,
    Path(queue): Path<String>,
    Json(change): Json<SettingsChange>,
) -> Reply {
    ok(caller.configure(&queue, change).await?)
}

/// Remove a queue and its messages
///
/// The reply is the queue as it was.
#[utoipa::path(delete, path = "/api/queues/{queue}", tag = "queues",
    params(("queue" = String, Path)), responses((status = OK, body = Queue)))]
async fn delete_queue(caller: Caller, Path(queue): Path<String>) -> Reply {
    ok(caller.delete_queue(&queue).await?)
}

/// Stop deliveries
#[utoipa::path(post, path = "/api/queues/{queue}/pause", tag = "queues",
    params(("queue" = String, Path)), request_body = Empty,
    responses((status = OK, body = Queue)))]
async fn pause(caller: Caller, Path(queue): Path<String>, _: Json<Empty>) -> Reply {
    ok(caller.pause(&queue).await?)
}

/// Let deliveries go on
#[utoipa::path(post, path = "/api/queues/{queue}/resume", tag = "queues",
    params(("queue" = String, Path)), request_body = Empty,
    responses((status = OK, body = Queue)))]
async fn resume(caller: Caller, Path(queue): Path<String>, _: Json<Empty>) -> Reply {
    ok(caller.resume(&queue).await?)
}

/// List messages without leasing them
#[utoipa::path(get, path = "/api/queues/{queue}/messages", tag = "queues",
    params(("queue" = String, Path), FilterParts), responses((status = OK, body = MessagesReply)))]
async fn list_messages(
    caller: Caller,
    Path(queue): Path<String>,
    Query(filter): Query<Filter>,
) -> Reply {
    let page = caller.messages(&queue, filter).await?;
    ok(MessagesReply { messages: page.items, next: page.next })
}

/// Read a message without leasing it
///
/// While it is ready or scheduled, `waiting` says what it waits for.
#[utoipa::path(get, path = "/api/queues/{queue}/messages/{id}", tag = "queues",
    params(("queue" = String, Path), ("id" = String, Path)),
    responses((status = OK, body = MessageJson)))]
async fn show_message(caller: Caller, Path((queue, id)): Path<(String, String)>) -> Reply {
    ok(caller.message(&queue, &id).await?)
}

/// Count dead messages by their last error
#[utoipa::path(get, path = "/api/queues/{queue}/errors", tag = "queues",
    params(("queue" = String, Path)), responses((status = OK, body = ErrorsReply)))]
async fn list_errors(caller: Caller, Path(queue): Path<String>) -> Reply {
    ok(ErrorsReply { errors: caller.errors(&queue).await? })
}

/// Cancel scheduled, ready, leased or dead messages
#[utoipa::path(post, path = "/api/queues/{queue}/cancel", tag = "queues",
    params(("queue" = String, Path)), request_body = CancelRequest,
    responses((status = OK, body = CountReply)))]
async fn cancel(
    caller: Caller,
    Path(queue): Path<String>,
    Json(request): Json<CancelRequest>,
) -> Reply {
    ok(CountReply { count: caller.cancel(&queue, request.ids.0).await? })
}

/// Give dead messages a fresh start
#[utoipa::path(post, path = "/api/queues/{queue}/redrive", tag = "queues",
    params(("queue" = String, Path)), request_body = RedriveRequest,
    responses((status = OK, body = CountReply)))]
async fn redrive(
    caller: Caller,
    Path(queue): Path<String>,
    Json(request): Json<RedriveRequest>,
) -> Reply {
    ok(CountReply { count: caller.redrive(&queue, request.try_into()?).await? })
}

/// Remove messages for good
#[utoipa::path(post, path = "/api/queues/{queue}/purge", tag = "queues",
    params(("queue" = String, Path)), request_body = PurgeRequest,
    responses((status = OK, body = CountReply)))]
async fn purge(
    caller: Caller,
    Path(queue): Path<String>,
    Json(request): Json<PurgeRequest>,
) -> Reply {
    ok(CountReply { count: caller.purge(&queue, request.try_into()?).await? })
}
