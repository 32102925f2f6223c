//! The routes of producers and workers.

use axum::Router;
use axum::routing::post;
use millpond::Commit;
use millpond::internals::*;
use millpond_core::json::api::{
    AckRequest, CommitRequest, Empty, ExtendRequest, NackRequest, ReceiveRequest, ReleaseRequest,
    ReplyRequest, SendReply, SendRequest, SettleReply, SettleRequest,
};
use millpond_core::json::exchange::{ExchangeReply, ExchangeRequest, Lists};
use millpond_core::json::fast;

use super::extract::{IdempotencyKey, Json, Path};
use super::{Reply, ok};
use crate::access::Caller;
use crate::reply;

pub fn routes() -> Router {
    Router::new()
        .route("/api/queues/{queue}/send", post(send))
        .route("/api/queues/{queue}/receive", post(receive))
        .route("/api/queues/{queue}/ack", post(ack))
        .route("/api/queues/{queue}/nack", post(nack))
        .route("/api/queues/{queue}/release", post(release))
        .route("/api/queues/{queue}/extend", post(extend))
        .route("/api/receive", post(exchange))
        .route("/api/commit", post(commit))
        .route("/api/reply", post(send_reply))
}

#[cfg(test)]
#[derive(utoipa::OpenApi)]
#[openapi(paths(send, receive, exchange, ack, nack, release, extend, commit, send_reply))]
pub struct Described;

/// Send a message or a batch
///
/// A batch is stored whole or not at all. The queue is created on first use.
#[cfg_attr(test, utoipa::path(post, path = "/api/queues/{queue}/send", tag = "jobs",
    params(("queue" = String, Path),
        ("Idempotency-Key" = Option<String>, Header, nullable = false, description = "Repeating it gets the first answer")),
    request_body = SendRequest,
    responses((status = OK, body = SendReply))))]
pub async fn send(
    caller: Caller,
    Path(queue): Path<String>,
    IdempotencyKey(token): IdempotencyKey,
    Json(request): Json<SendRequest>,
) -> Reply {
    let commit = Commit::new().send_batch(&queue, request.into_messages()?);
    let messages = caller.commit(commit.idempotency_key(token)).await?;
    Ok(reply::written(fast::send_reply(&messages)))
}

/// Lease the next messages
///
/// Each starts an attempt, and has a `receipt` with which to settle it before its lease ends.
#[cfg_attr(test, utoipa::path(post, path = "/api/queues/{queue}/receive", tag = "jobs",
    params(("queue" = String, Path)), request_body = ReceiveRequest,
    responses((status = OK, body = millpond_core::json::api::ReceiveReply))))]
pub async fn receive(
    caller: Caller,
    Path(queue): Path<String>,
    Json(request): Json<ReceiveRequest>,
) -> Reply {
    Ok(reply::written(fast::receive_reply(&caller.receive(&queue, request.into_receive()).await?)))
}

/// Settle jobs, and lease the next of several queues
///
/// Each settlement has its own outcome. The queues then get fair shares of `max`.
#[cfg_attr(test, utoipa::path(post, path = "/api/receive", tag = "jobs", request_body = ExchangeRequest,
    responses((status = OK, body = ExchangeReply))))]
async fn exchange(caller: Caller, Json(request): Json<ExchangeRequest>) -> Reply {
    let exchange = request.into_exchange();
    let lists = Lists::of(&exchange);
    ok(ExchangeReply::new(&caller.exchange(exchange).await?, &lists))
}

/// Finish messages
#[cfg_attr(test, utoipa::path(post, path = "/api/queues/{queue}/ack", tag = "jobs",
    params(("queue" = String, Path)), request_body = AckRequest,
    responses((status = OK, body = SettleReply))))]
pub async fn ack(
    caller: Caller,
    Path(queue): Path<String>,
    Json(request): Json<AckRequest>,
) -> Reply {
    settle(&caller, &queue, request).await
}

/// End attempts in failure
///
/// Each message is retried after its backoff, or is dead if it has no attempts left.
#[cfg_attr(test, utoipa::path(post, path = "/api/queues/{queue}/nack", tag = "jobs",
    params(("queue" = String, Path)), request_body = NackRequest,
    responses((status = OK, body = SettleReply))))]
async fn nack(
    caller: Caller,
    Path(queue): Path<String>,
    Json(request): Json<NackRequest>,
) -> Reply {
    settle(&caller, &queue, request).await
}

/// Give messages back without using up an attempt
#[cfg_attr(test, utoipa::path(post, path = "/api/queues/{queue}/release", tag = "jobs",
    params(("queue" = String, Path)), request_body = ReleaseRequest,
    responses((status = OK, body = SettleReply))))]
async fn release(
    caller: Caller,
    Path(queue): Path<String>,
    Json(request): Json<ReleaseRequest>,
) -> Reply {
    settle(&caller, &queue, request).await
}

/// Extend leases
///
/// A lease never lasts past its job's `timeout`. The request can also report the jobs' progress.
#[cfg_attr(test, utoipa::path(post, path = "/api/queues/{queue}/extend", tag = "jobs",
    params(("queue" = String, Path)), request_body = ExtendRequest,
    responses((status = OK, body = SettleReply))))]
async fn extend(
    caller: Caller,
    Path(queue): Path<String>,
    Json(request): Json<ExtendRequest>,
) -> Reply {
    let (claims, extension) = request.into_parts()?;
    ok(SettleReply::of_extension(&caller.settle_fully(&queue, claims, extension).await?))
}

async fn settle(caller: &Caller, queue: &str, request: impl SettleRequest) -> Reply {
    let skips_locked = request.skips_locked();
    let (claims, settlement) = request.into_parts()?;
    ok(SettleReply::new(match skips_locked {
        true => caller.try_settle(queue, claims, settlement).await?,
        false => caller.settle(queue, claims, settlement).await?,
    }))
}

/// Ack, nack and send in one atomic step
///
/// If any lease is not held, the answer is 409 and nothing changes.
#[cfg_attr(test, utoipa::path(post, path = "/api/commit", tag = "jobs", request_body = CommitRequest,
    params(("Idempotency-Key" = Option<String>, Header, nullable = false, description = "Repeating it gets the first answer")),
    responses((status = OK, body = SendReply))))]
async fn commit(
    caller: Caller,
    IdempotencyKey(token): IdempotencyKey,
    Json(request): Json<CommitRequest>,
) -> Reply {
    ok(SendReply { messages: caller.commit(request.into_commit()?.idempotency_key(token)).await? })
}

/// Answer a STOMP or TTMP client that waits for a reply
///
/// A reply is not durable, and is dropped without an error if the client has left.
#[cfg_attr(test, utoipa::path(post, path = "/api/reply", tag = "jobs", request_body = ReplyRequest,
    responses((status = OK, body = Empty))))]
async fn send_reply(caller: Caller, Json(request): Json<ReplyRequest>) -> Reply {
    let (to, message) = request.into_parts()?;
    caller.reply(to.parse()?, vec![message]).await?;
    ok(Empty {})
}
