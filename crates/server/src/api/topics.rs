//! The routes of topics and their groups.

use millpond::{Claims, Events, Group, GroupChange, RetentionChange, Topic};
use millpond_core::Settlement;
use millpond_core::json::api::{ListQuery, SendRequest, SettleReply};
use millpond_core::json::topics::{
    GroupAckRequest, GroupExtendRequest, GroupNackRequest, GroupReleaseRequest, PollRequest,
    PublishReply, ReadQuery, SeekRequest, TopicsReply,
};
use millpond_core::json::values::Batch;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Json, Path, Query};
use super::{Reply, ok};
use crate::access::Caller;

type GroupPath = Path<(String, String)>;

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(publish))
        .routes(routes!(read_topic))
        .routes(routes!(poll))
        .routes(routes!(ack_events))
        .routes(routes!(nack_events))
        .routes(routes!(release_events))
        .routes(routes!(extend_events))
        .routes(routes!(seek))
        .routes(routes!(show_group, configure_group, delete_group))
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
    caller: Caller,
    Path(topic): Path<String>,
    Json(request): Json<SendRequest>,
) -> Reply {
    let offsets = caller.publish(&topic, request.into_messages()?).await?;
    ok(PublishReply { offsets: offsets.collect() })
}

/// Read messages without a group
#[utoipa::path(get, path = "/api/topics/{topic}/messages", tag = "topics",
    params(("topic" = String, Path), ReadQuery), responses((status = OK, body = Events)))]
async fn read_topic(
    caller: Caller,
    Path(topic): Path<String>,
    Query(query): Query<ReadQuery>,
) -> Reply {
    let (from, poll) = query.into_parts();
    ok(caller.read(&topic, from, poll).await?)
}

/// Lease a group's next messages
///
/// A new group starts at the beginning. Several workers can share one.
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/poll", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = PollRequest, responses((status = OK, body = Events)))]
async fn poll(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<PollRequest>,
) -> Reply {
    ok(caller.poll(&topic, &group, request.into_poll()).await?)
}

/// Finish a group's messages, in any order
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/ack", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupAckRequest, responses((status = OK, body = SettleReply)))]
async fn ack_events(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupAckRequest>,
) -> Reply {
    settle(&caller, (&topic, &group), (request.receipts, request.late), Settlement::Ack).await
}

/// Fail a group's messages
///
/// They come again after the backoff, or become jobs in the group's dead-letter queue.
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/nack", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupNackRequest, responses((status = OK, body = SettleReply)))]
async fn nack_events(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupNackRequest>,
) -> Reply {
    let (receipts, late, nack) = request.into_parts();
    settle(&caller, (&topic, &group), (receipts, late), Settlement::Nack(nack)).await
}

/// Give back a group's messages, without using up an attempt
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/release", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupReleaseRequest, responses((status = OK, body = SettleReply)))]
async fn release_events(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupReleaseRequest>,
) -> Reply {
    let how = Settlement::Release(request.delay.unwrap_or_default().0);
    settle(&caller, (&topic, &group), (request.receipts, request.late), how).await
}

/// Extend a group's leases
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/extend", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupExtendRequest, responses((status = OK, body = SettleReply)))]
async fn extend_events(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupExtendRequest>,
) -> Reply {
    let how = Settlement::Extend(request.lease.map(|lease| lease.0));
    settle(&caller, (&topic, &group), (request.receipts, request.late), how).await
}

async fn settle(
    caller: &Caller,
    (topic, group): (&str, &str),
    (Batch(receipts), late): (Batch<String>, Option<bool>),
    how: Settlement,
) -> Reply {
    let claims = if late == Some(true) { Claims::Late(receipts) } else { receipts.into() };
    ok(SettleReply { results: caller.settle_events(topic, group, claims, how).await? })
}

/// Move a group's cursor
///
/// This voids the group's receipts, and creates the group if need be.
#[utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/seek", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = SeekRequest, responses((status = OK, body = Group)))]
async fn seek(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<SeekRequest>,
) -> Reply {
    ok(caller.seek(&topic, &group, request.to).await?)
}

/// Read a group's cursor, lag and settings, and what it is stuck on
#[utoipa::path(get, path = "/api/topics/{topic}/groups/{group}", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)), responses((status = OK, body = Group)))]
async fn show_group(caller: Caller, Path((topic, group)): GroupPath) -> Reply {
    ok(caller.group(&topic, &group).await?)
}

/// Change what a group does with a message that fails
///
/// The group is created if need be, and then starts at the beginning.
#[utoipa::path(put, path = "/api/topics/{topic}/groups/{group}", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupChange, responses((status = OK, body = Group)))]
async fn configure_group(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(change): Json<GroupChange>,
) -> Reply {
    ok(caller.configure_group(&topic, &group, change).await?)
}

/// Forget a group
#[utoipa::path(delete, path = "/api/topics/{topic}/groups/{group}", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)), responses((status = OK, body = Group)))]
async fn delete_group(caller: Caller, Path((topic, group)): GroupPath) -> Reply {
    ok(caller.delete_group(&topic, &group).await?)
}

/// List topics by name
#[utoipa::path(get, path = "/api/topics", tag = "topics",
    params(ListQuery), responses((status = OK, body = TopicsReply)))]
async fn list_topics(caller: Caller, Query(query): Query<ListQuery>) -> Reply {
    let page = caller.topics(query.after.as_deref(), query.limit()).await?;
    ok(TopicsReply { topics: page.items, next: page.next })
}

/// Read a topic's retention, offsets and groups
#[utoipa::path(get, path = "/api/topics/{topic}", tag = "topics",
    params(("topic" = String, Path)), responses((status = OK, body = Topic)))]
async fn show_topic(caller: Caller, Path(topic): Path<String>) -> Reply {
    ok(caller.topic(&topic).await?)
}

/// Change a topic's retention
///
/// The topic is created if need be.
#[utoipa::path(put, path = "/api/topics/{topic}", tag = "topics",
    params(("topic" = String, Path)),
    request_body = RetentionChange, responses((status = OK, body = Topic)))]
async fn configure_topic(
    caller: Caller,
    Path(topic): Path<String>,
    Json(change): Json<RetentionChange>,
) -> Reply {
    ok(caller.configure_topic(&topic, change).await?)
}

/// Remove a topic with its messages and groups
#[utoipa::path(delete, path = "/api/topics/{topic}", tag = "topics",
    params(("topic" = String, Path)), responses((status = OK, body = Topic)))]
async fn delete_topic(caller: Caller, Path(topic): Path<String>) -> Reply {
    ok(caller.delete_topic(&topic).await?)
}
