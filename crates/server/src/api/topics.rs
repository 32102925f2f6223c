//! The routes of topics and their groups.

use std::sync::Arc;

use millpond::{Events, Group, RetentionChange, Topic};
use millpond_core::json::api::{ListQuery, SendRequest, SettleReply};
use millpond_core::json::topics::{
    GroupAckRequest, GroupExtendRequest, GroupNackRequest, PollRequest, PublishReply, ReadQuery,
    SeekRequest, TopicsReply,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Json, Path, Query};
use super::{App, Reply, Shared, ok};

type GroupPath = Path<(String, String)>;

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(routes!(publish))
        .routes(routes!(read_topic))
        .routes(routes!(poll))
        .routes(routes!(ack_events))
        .routes(routes!(nack_events))
        .routes(routes!(extend_events))
        .routes(routes!(seek))
        .routes(routes!(show_group, delete_group))
        .routes(routes!(list_topics))
        .routes(routes!(show_topic, configure_topic, delete_topic))
}

/// Publish a message or a batch
///
/// A message has a body, a `content_type` and `headers`; a queue's other fields are refused.
/// The topic is created on first use.
#[utoipa::path(post, path = "/api/topics/{topic}/publish", tag = "topics",
    params(("topic" = String, Path)),
    request_body = SendRequest, responses((status = OK, body = PublishReply)))]
async fn publish(
    app: Shared,
    Path(topic): Path<String>,
    Json(request): Json<SendRequest>,
) -> Reply {
    let offsets = app.broker.publish_batch(&topic, request.into_messages()?).await?;
    ok(PublishReply { offsets: offsets.collect() })
}

/// Read messages without a group
#[utoipa::path(get, path = "/api/topics/{topic}/messages", tag = "topics",
    params(("topic" = String, Path), ReadQuery), responses((status = OK, body = Events)))]
async fn read_topic(
    app: Shared,
    Path(topic): Path<String>,
    Query(query): Query<ReadQuery>,
) -> Reply {
    let (from, poll) = query.into_parts();
    let at_once = poll.clone().wait(std::time::Duration::ZERO);
    match app.stopping.run_until_cancelled(app.broker.read(&topic, from, poll)).await {
        Some(events) => ok(events?),
        // Even an empty answer has to say where to go on.
        None => ok(app.broker.read(&topic, from, at_once).await?),
    }
}

/// Lease a group's next messages
///
/// A new group starts at the beginning. Several workers can share one.
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/poll", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = PollRequest, responses((status = OK, body = Events)))]
async fn poll(
    app: Shared,
    Path((topic, group)): GroupPath,
    Json(request): Json<PollRequest>,
) -> Reply {
    let polled = app.stopping.run_until_cancelled(app.broker.poll(&topic, &group, request.into()));
    ok(polled.await.transpose()?.unwrap_or_default())
}

/// Finish a group's messages, in any order
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/ack", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupAckRequest, responses((status = OK, body = SettleReply)))]
async fn ack_events(
    app: Shared,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupAckRequest>,
) -> Reply {
    ok(SettleReply { results: app.broker.ack_events(&topic, &group, request.receipts.0).await? })
}

/// Have a group's messages delivered again
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/nack", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupNackRequest, responses((status = OK, body = SettleReply)))]
async fn nack_events(
    app: Shared,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupNackRequest>,
) -> Reply {
    let (receipts, delay) = (request.receipts.0, request.delay.unwrap_or_default().0);
    ok(SettleReply { results: app.broker.nack_events(&topic, &group, receipts, delay).await? })
}

/// Extend a group's leases
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/extend", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupExtendRequest, responses((status = OK, body = SettleReply)))]
async fn extend_events(
    app: Shared,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupExtendRequest>,
) -> Reply {
    let (receipts, lease) = (request.receipts.0, request.lease.map(|lease| lease.0));
    ok(SettleReply { results: app.broker.extend_events(&topic, &group, receipts, lease).await? })
}

/// Move a group's cursor
///
/// This voids the group's receipts, and creates the group if need be.
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/seek", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = SeekRequest, responses((status = OK, body = Group)))]
async fn seek(
    app: Shared,
    Path((topic, group)): GroupPath,
    Json(request): Json<SeekRequest>,
) -> Reply {
    ok(app.broker.seek(&topic, &group, request.to).await?)
}

/// Read a group's cursor and lag
#[utoipa::path(get, path = "/api/topics/{topic}/groups/{group}", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)), responses((status = OK, body = Group)))]
async fn show_group(app: Shared, Path((topic, group)): GroupPath) -> Reply {
    ok(app.broker.group(&topic, &group).await?)
}

/// Forget a group
#[utoipa::path(delete, path = "/api/topics/{topic}/groups/{group}", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)), responses((status = OK, body = Group)))]
async fn delete_group(app: Shared, Path((topic, group)): GroupPath) -> Reply {
    ok(app.broker.delete_group(&topic, &group).await?)
}

/// List topics by name
#[utoipa::path(get, path = "/api/topics", tag = "topics",
    params(ListQuery), responses((status = OK, body = TopicsReply)))]
async fn list_topics(app: Shared, Query(query): Query<ListQuery>) -> Reply {
    let page = app.broker.topics(query.after.as_deref(), query.limit()).await?;
    ok(TopicsReply { topics: page.items, next: page.next })
}

/// Read a topic's retention, offsets and groups
#[utoipa::path(get, path = "/api/topics/{topic}", tag = "topics",
    params(("topic" = String, Path)), responses((status = OK, body = Topic)))]
async fn show_topic(app: Shared, Path(topic): Path<String>) -> Reply {
    ok(app.broker.topic(&topic).await?)
}

/// Change a topic's retention
///
/// The topic is created if need be.
#[utoipa::path(put, path = "/api/topics/{topic}", tag = "topics",
    params(("topic" = String, Path)),
    request_body = RetentionChange, responses((status = OK, body = Topic)))]
async fn configure_topic(
    app: Shared,
    Path(topic): Path<String>,
    Json(change): Json<RetentionChange>,
) -> Reply {
    ok(app.broker.configure_topic(&topic, change).await?)
}

/// Remove a topic with its messages and groups
#[utoipa::path(delete, path = "/api/topics/{topic}", tag = "topics",
    params(("topic" = String, Path)), responses((status = OK, body = Topic)))]
async fn delete_topic(app: Shared, Path(topic): Path<String>) -> Reply {
    ok(app.broker.delete_topic(&topic).await?)
}
