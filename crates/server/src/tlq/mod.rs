//! TLQ's HTTP API, on the queue `tlq`. Its clients compare replies byte for byte, and its errors are
//! plain text, most of them axum's own.

mod config;

use axum::Json;
use axum::extract::{DefaultBodyLimit, FromRequest, Request};
use axum::http::header::ALLOW;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use millpond::{Broker, Claims, Delivery, Error, ErrorCode, Nack, Purge, Receive};
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;
use millpond_core::json::fast::Out;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use config::Config;

use crate::reply;

pub const QUEUE: &str = "tlq";
const TLQ_REQUEST_BYTES: usize = 2 << 20;

pub(crate) struct App {
    broker: Broker,
    max_body_bytes: usize,
}

/// Matched by hand, since with one request a job a router costs a tenth of the server's time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Hello,
    Stats,
    Add,
    Get,
    Delete,
    Retry,
    Purge,
}

impl Route {
    pub fn of(path: &str) -> Option<Self> {
        Some(match path {
            "/hello" => Self::Hello,
            "/stats" => Self::Stats,
            "/add" => Self::Add,
            "/get" => Self::Get,
            "/delete" => Self::Delete,
            "/retry" => Self::Retry,
            "/purge" => Self::Purge,
            _ => return None,
        })
    }
}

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

impl App {
    pub fn new(broker: Broker, config: &Config) -> Self {
        Self { broker, max_body_bytes: config.max_body_bytes() }
    }

    pub async fn answer(&self, route: Route, request: Request) -> Response {
        let is_read = matches!(route, Route::Hello | Route::Stats);
        match *request.method() {
            Method::GET | Method::HEAD if is_read => {}
            Method::POST if !is_read => {}
            _ => {
                let allow = if is_read { "GET,HEAD" } else { "POST" };
                return (StatusCode::METHOD_NOT_ALLOWED, [(ALLOW, allow)]).into_response();
            }
        }
        let reply = async {
            match route {
                Route::Hello => Ok(reply::json(&"Hello World")),
                Route::Stats => stats(self).await,
                Route::Add => add(self, self.read(request).await?).await,
                Route::Get => receive(self, self.read(request).await?).await,
                Route::Delete => settle(self, self.read(request).await?, Settlement::Ack).await,
                Route::Retry => {
                    let nack = Nack::new().error("retried by a TLQ client").dead(false);
                    settle(self, self.read(request).await?, Settlement::Nack(nack)).await
                }
                Route::Purge => purge(self).await,
            }
        };
        reply.await.into_response()
    }

    async fn read<T: DeserializeOwned>(&self, mut request: Request) -> Result<T, Refusal> {
        // JSON can spend six bytes on one.
        let request_bytes = self.max_body_bytes.saturating_mul(6).saturating_add(1024);
        if request_bytes > TLQ_REQUEST_BYTES {
            DefaultBodyLimit::max(request_bytes).apply(&mut request);
        }
        let parsed = Json::from_request(request, &()).await;
        Ok(parsed.map_err(|rejection| Refusal(rejection.status(), rejection.body_text()))?.0)
    }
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

struct TlqMessage<'a> {
    id: &'a str,
    body: &'a str,
    state: &'static str,
    lock_until: Option<u64>,
    retry_count: u32,
}

impl TlqMessage<'_> {
    fn write(&self, out: &mut Out) {
        out.raw(r#"{"id":"#).text(self.id).raw(r#","body":"#).text(self.body);
        out.raw(r#","state":"#).text(self.state).raw(r#","lock_until":"#).value(&self.lock_until);
        out.raw(r#","retry_count":"#).value(&self.retry_count).raw("}");
    }

    fn size_hint(&self) -> usize {
        self.body.len() + 128
    }
}

#[derive(Serialize)]
struct Stats {
    ready: u64,
    processing: u64,
    dead: u64,
}

async fn stats(app: &App) -> Reply {
    let counts = unless_missing(app.broker.queue(QUEUE).await.map(|queue| queue.counts))?;
    let ready = counts.ready + counts.scheduled;
    Ok(reply::json(&Stats { ready, processing: counts.leased, dead: counts.dead }))
}

async fn add(app: &App, AddRequest { body }: AddRequest) -> Reply {
    if body.len() > app.max_body_bytes {
        return Err(too_large());
    }
    let sent = app.broker.send(QUEUE, body.as_str()).await?;
    let added =
        TlqMessage { id: &sent.id, body: &body, state: "Ready", lock_until: None, retry_count: 0 };
    let mut out = Out(Vec::with_capacity(added.size_hint()));
    added.write(&mut out);
    Ok(reply::written(out.0))
}

async fn receive(app: &App, request: GetRequest) -> Reply {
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
    let mut out =
        Out(Vec::with_capacity(2 + messages.iter().map(TlqMessage::size_hint).sum::<usize>()));
    out.list(&messages, |out, message| message.write(out));
    Ok(reply::written(out.0))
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

async fn settle(app: &App, IdsRequest { mut ids }: IdsRequest, settlement: Settlement) -> Reply {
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
    Ok(reply::json(&"Success"))
}

async fn purge(app: &App) -> Reply {
    unless_missing(app.broker.purge(QUEUE, Purge::All).await)?;
    Ok(reply::json(&"Success"))
}

/// TLQ's queue always exists, and ours is created on first use.
fn unless_missing<T: Default>(result: Result<T, Error>) -> Result<T, Error> {
    result.or_else(
        |error| if error.code() == ErrorCode::NotFound { Ok(T::default()) } else { Err(error) },
    )
}
