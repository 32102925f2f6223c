//! The routes that carry messages to and from topics.

use axum::Router;
use axum::routing::{get, post};
use millpond::Claims;
use millpond_core::Settlement;
use millpond_core::json::api::{SendRequest, SettleReply};
use millpond_core::json::topics::{
    GroupAckRequest, GroupExtendRequest, GroupNackRequest, GroupReleaseRequest, PollRequest,
    PublishReply, ReadQuery,
};
use millpond_core::json::values::Batch;

use super::extract::{Json, Path, Query};
use super::{Reply, ok};
use crate::access::Caller;

type GroupPath = Path<(String, String)>;

pub fn routes() -> Router {
    Router::new()
        .route("/api/topics/{topic}/publish", post(publish))
        .route("/api/topics/{topic}/messages", get(read_topic))
        .route("/api/topics/{topic}/groups/{group}/poll", post(poll))
        .route("/api/topics/{topic}/groups/{group}/ack", post(ack_events))
        .route("/api/topics/{topic}/groups/{group}/nack", post(nack_events))
        .route("/api/topics/{topic}/groups/{group}/release", post(release_events))
        .route("/api/topics/{topic}/groups/{group}/extend", post(extend_events))
}

#[cfg(test)]
#[derive(utoipa::OpenApi)]
#[openapi(paths(
    publish,
    read_topic,
    poll,
    ack_events,
    nack_events,
    release_events,
    extend_events
))]
pub struct Described;

/// Publish a message or a batch
///
/// A message has a body, a `content_type` and `headers`; a queue's other fields are refused.
/// The topic is created on first use.
#[cfg_attr(test, utoipa::path(post, path = "/api/topics/{topic}/publish", tag = "topics",
    params(("topic" = String, Path)),
    request_body = SendRequest, responses((status = OK, body = PublishReply))))]
async fn publish(
    caller: Caller,
    Path(topic): Path<String>,
    Json(request): Json<SendRequest>,
) -> Reply {
    let offsets = caller.publish(&topic, request.into_messages()?).await?;
    ok(PublishReply { offsets: offsets.collect() })
}

/// Read messages without a group
#[cfg_attr(test, utoipa::path(get, path = "/api/topics/{topic}/messages", tag = "topics",
    params(("topic" = String, Path), ReadQuery), responses((status = OK, body = millpond::Events))))]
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
#[cfg_attr(test, utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/poll", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = PollRequest, responses((status = OK, body = millpond::Events))))]
async fn poll(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<PollRequest>,
) -> Reply {
    ok(caller.poll(&topic, &group, request.into_poll()).await?)
}

/// Finish a group's messages, in any order
#[cfg_attr(test, utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/ack", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupAckRequest, responses((status = OK, body = SettleReply))))]
async fn ack_events(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupAckRequest>,
) -> Reply {
    settle(&caller, (&topic, &group), (request.receipts, request.late), Settlement::ACK).await
}

/// Fail a group's messages
///
/// They come again after the backoff, or become jobs in the group's dead-letter queue.
#[cfg_attr(test, utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/nack", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupNackRequest, responses((status = OK, body = SettleReply))))]
async fn nack_events(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupNackRequest>,
) -> Reply {
    let (receipts, late, nack) = request.into_parts();
    settle(&caller, (&topic, &group), (receipts, late), Settlement::Nack(nack)).await
}

/// Give back a group's messages, without using up an attempt
#[cfg_attr(test, utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/release", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupReleaseRequest, responses((status = OK, body = SettleReply))))]
async fn release_events(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupReleaseRequest>,
) -> Reply {
    let how = Settlement::Release(request.delay.unwrap_or_default().0);
    settle(&caller, (&topic, &group), (request.receipts, request.late), how).await
}

/// Extend a group's leases
#[cfg_attr(test, utoipa::path(post, path = "/api/topics/{topic}/groups/{group}/extend", tag = "topics",
    params(("topic" = String, Path), ("group" = String, Path)),
    request_body = GroupExtendRequest, responses((status = OK, body = SettleReply))))]
async fn extend_events(
    caller: Caller,
    Path((topic, group)): GroupPath,
    Json(request): Json<GroupExtendRequest>,
) -> Reply {
    let how = Settlement::Extend(request.lease.map(|lease| lease.0), None);
    settle(&caller, (&topic, &group), (request.receipts, request.late), how).await
}

async fn settle(
    caller: &Caller,
    (topic, group): (&str, &str),
    (Batch(receipts), late): (Batch<String>, Option<bool>),
    how: Settlement,
) -> Reply {
    let claims = if late == Some(true) { Claims::Late(receipts) } else { receipts.into() };
    ok(SettleReply::new(caller.settle_events(topic, group, claims, how).await?))
}
