//! TLQ's HTTP API, on the queue `tlq`. Its clients compare replies byte for byte, and its errors are
//! plain text, most of them axum's own.

mod config;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use millpond::{Broker, Claims, Delivery, Error, ErrorCode, Nack, Purge, Receive};
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use config::Config;

use crate::reply;

pub const QUEUE: &str = "tlq";
const TLQ_REQUEST_BYTES: usize = 2 << 20;

struct App {
    broker: Broker,
    max_body_bytes: usize,
}

type Shared = State<Arc<App>>;
type Reply = Result<Response, Refusal>;

struct Refusal(StatusCode, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.code() {
            ErrorCode::TooLarge => too_large(),
            _ => Self(reply::status_of(&error), error.to_string()),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

fn too_large() -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, "Message body size is too large".into())
}

pub(crate) fn router(broker: Broker, config: Config) -> Router {
    let max_body_bytes = config.max_body_bytes();
    let mut add = post(add);
    // JSON can spend six bytes on one.
    let request_bytes = max_body_bytes.saturating_mul(6).saturating_add(1024);
    if request_bytes > TLQ_REQUEST_BYTES {
        add = add.layer(DefaultBodyLimit::max(request_bytes));
    }
    Router::new()
        .route("/hello", get(async || reply::json(&"Hello World", 0)))
        .route("/stats", get(stats))
        .route("/add", add)
        .route("/get", post(receive))
        .route("/delete", post(delete))
        .route("/retry", post(retry))
        .route("/purge", post(purge))
        .with_state(Arc::new(App { broker, max_body_bytes }))
}

#[derive(Deserialize)]
struct AddRequest {
    body: String,
}

#[derive(Deserialize)]
struct GetRequest {
    count: Option<u64>,
}

#[derive(Deserialize)]
struct IdsRequest {
    ids: Vec<String>,
}

#[derive(Serialize)]
struct TlqMessage<'a> {
    id: &'a str,
    body: &'a str,
    state: &'static str,
    lock_until: Option<u64>,
    retry_count: u32,
}

#[derive(Serialize)]
struct Stats {
    ready: u64,
    processing: u64,
    dead: u64,
}

async fn stats(app: Shared) -> Reply {
    let counts = unless_missing(app.broker.queue(QUEUE).await.map(|queue| queue.counts))?;
    let ready = counts.ready + counts.scheduled;
    Ok(reply::json(&Stats { ready, processing: counts.leased, dead: counts.dead }, 0))
}

async fn add(app: Shared, Json(AddRequest { body }): Json<AddRequest>) -> Reply {
    if body.len() > app.max_body_bytes {
        return Err(too_large());
    }
    let sent = app.broker.send(QUEUE, body.as_str()).await?;
    let added =
        TlqMessage { id: &sent.id, body: &body, state: "Ready", lock_until: None, retry_count: 0 };
    Ok(reply::json(&added, body.len()))
}

async fn receive(app: Shared, Json(request): Json<GetRequest>) -> Reply {
    let deliveries = match request.count.unwrap_or(1).min(MAX_BATCH as u64) as usize {
        0 => Vec::new(),
        max => app.broker.receive(QUEUE, Receive::new().max(max)).await?,
    };
    let (mut messages, mut unfit) = (Vec::with_capacity(deliveries.len()), Vec::new());
    for delivery in &deliveries {
        match as_tlq(delivery) {
            Some(message) => messages.push(message),
            None => unfit.push(delivery.receipt.as_str()),
        }
    }
    if !unfit.is_empty() {
        // Only another protocol can have sent these. A TLQ client would fail on the whole reply.
        let why = "TLQ's clients need a lowercase UUID as the id, and UTF-8 as the body";
        app.broker.nack(QUEUE, unfit, Nack::new().error(why).dead(true)).await?;
    }
    Ok(reply::json(&messages, messages.iter().map(|message| message.body.len() + 128).sum()))
}

fn as_tlq(delivery: &Delivery) -> Option<TlqMessage<'_>> {
    let uuid = Uuid::try_parse(&delivery.id).ok()?;
    let is_canonical = *uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()) == delivery.id;
    Some(TlqMessage {
        id: is_canonical.then_some(&delivery.id)?,
        body: std::str::from_utf8(&delivery.body).ok()?,
        state: "Processing",
        lock_until: delivery.lease_expires_at.map(|time| time.unix_millis()),
        retry_count: delivery.attempt.saturating_sub(1),
    })
}

async fn delete(app: Shared, Json(request): Json<IdsRequest>) -> Reply {
    settle(&app, request.ids, Settlement::Ack).await
}

async fn retry(app: Shared, Json(request): Json<IdsRequest>) -> Reply {
    let nack = Nack::new().error("retried by a TLQ client").dead(false);
    settle(&app, request.ids, Settlement::Nack(nack)).await
}

async fn settle(app: &App, mut ids: Vec<String>, settlement: Settlement) -> Reply {
    if ids.is_empty() {
        return Err(Refusal(StatusCode::BAD_REQUEST, "No message IDs provided".into()));
    }
    let invalid: Vec<_> = ids.iter().filter(|id| Uuid::try_parse(id).is_err()).collect();
    if !invalid.is_empty() {
        return Err(Refusal(StatusCode::BAD_REQUEST, format!("Invalid message IDs: {invalid:?}")));
    }
    while !ids.is_empty() {
        let rest = ids.split_off(ids.len().min(MAX_BATCH));
        let batch = Claims::Ids(std::mem::replace(&mut ids, rest));
        app.broker.settle(QUEUE, batch, settlement.clone()).await?;
    }
    Ok(reply::json(&"Success", 0))
}

async fn purge(app: Shared) -> Reply {
    unless_missing(app.broker.purge(QUEUE, Purge::All).await)?;
    Ok(reply::json(&"Success", 0))
}

/// TLQ's queue always exists, and ours is created on first use.
fn unless_missing<T: Default>(result: Result<T, Error>) -> Result<T, Error> {
    result.or_else(
        |error| if error.code() == ErrorCode::NotFound { Ok(T::default()) } else { Err(error) },
    )
}
