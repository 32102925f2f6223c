//! TLQ's HTTP API, served from the queue `tlq`. TLQ's clients compare replies byte for byte. Its
//! errors are plain text, and most are axum's own.

mod config;

use axum::Json;
use axum::body::HttpBody;
use axum::extract::{DefaultBodyLimit, FromRequest, Request};
use axum::http::header::ALLOW;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use millpond::{Claims, Delivery, Error, ErrorCode, Nack, Purge, Receive};
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;
use millpond_core::json::fast::Out;
use millpond_core::operations::{PurgeMessages, ShowQueue};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::access::{Caller, Right};
use crate::reply;
pub use config::Config;

pub const QUEUE: &str = "tlq";
/// The largest request that TLQ accepts, which is axum's default limit.
const TLQ_REQUEST_BYTES: usize = 2 << 20;

pub(crate) struct App {
    max_body_bytes: usize,
}

/// A route of TLQ's API. Each job needs at least one HTTP request, since `/add` takes one message.
/// So routes are matched by hand: a router would cost a tenth of the server's time.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Hello,
    Stats,
    Add,
    Get,
    Delete,
    Retry,
    Purge,
}

pub const ROUTES: [(&str, Route); 7] = [
    ("/add", Route::Add),
    ("/get", Route::Get),
    ("/delete", Route::Delete),
    ("/retry", Route::Retry),
    ("/purge", Route::Purge),
    ("/stats", Route::Stats),
    ("/hello", Route::Hello),
];

impl Route {
    pub(crate) fn of(path: &str) -> Option<Self> {
        ROUTES.into_iter().find_map(|(route_path, route)| (route_path == path).then_some(route))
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
    pub fn new(config: &Config) -> Self {
        Self { max_body_bytes: config.max_body_bytes() }
    }

    pub async fn answer(&self, route: Route, caller: &Caller, request: Request) -> Response {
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
                Route::Stats => stats(caller).await,
                Route::Add => add(self, caller, read(request).await?).await,
                Route::Get => receive(caller, read(request).await?).await,
                Route::Delete => settle(caller, read(request).await?, Settlement::ACK).await,
                Route::Retry => {
                    let nack = Nack::new().error("retried by a TLQ client").retry_past_limit();
                    settle(caller, read(request).await?, Settlement::Nack(nack)).await
                }
                Route::Purge => purge(caller).await,
            }
        };
        reply.await.into_response()
    }

    pub fn most_request_bytes(&self) -> usize {
        // A JSON escape can take six bytes for one byte of the body.
        self.max_body_bytes.saturating_mul(6).saturating_add(1024).max(TLQ_REQUEST_BYTES)
    }
}

/// Returns TLQ's form of an error that occurred before the request reached its handler.
pub(crate) fn refuse(error: Error) -> Response {
    let text = match error.code() {
        ErrorCode::TooLarge => "Failed to buffer the request body: length limit exceeded".into(),
        _ => error.to_string(),
    };
    Refusal(reply::status_of(&error), text).into_response()
}

async fn read<T: DeserializeOwned>(mut request: Request) -> Result<T, Refusal> {
    // The body has already passed the server's own size limit, so axum's must not refuse it.
    if request.body().size_hint().lower() > TLQ_REQUEST_BYTES as u64 {
        DefaultBodyLimit::disable().apply(&mut request);
    }
    let parsed = Json::from_request(request, &()).await;
    Ok(parsed.map_err(|rejection| Refusal(rejection.status(), rejection.body_text()))?.0)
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

async fn stats(caller: &Caller) -> Reply {
    let counts =
        unless_missing(caller.call(ShowQueue::new(QUEUE)).await.map(|queue| queue.counts))?;
    let ready = counts.ready + counts.scheduled;
    Ok(reply::json(&Stats { ready, processing: counts.leased, dead: counts.dead }))
}

async fn add(app: &App, caller: &Caller, AddRequest { body }: AddRequest) -> Reply {
    if body.len() > app.max_body_bytes {
        return Err(too_large());
    }
    let sent = caller.send(QUEUE, body.as_str().into()).await?;
    let added =
        TlqMessage { id: &sent.id, body: &body, state: "Ready", lock_until: None, retry_count: 0 };
    let mut out = Out(Vec::with_capacity(added.size_hint()));
    added.write(&mut out);
    Ok(reply::written(out.0))
}

async fn receive(caller: &Caller, request: GetRequest) -> Reply {
    let deliveries = match request.count.unwrap_or(1).min(MAX_BATCH as u64) as usize {
        0 => caller.require(Right::Receive).map(|()| Vec::new())?,
        max => caller.receive(QUEUE, Receive::new().max(max)).await?,
    };
    let mut messages = Vec::with_capacity(deliveries.len());
    let mut unfit = Vec::new();
    for delivery in &deliveries {
        match as_tlq(delivery) {
            Some(message) => messages.push(message),
            None => unfit.push(delivery.receipt.as_str()),
        }
    }
    if !unfit.is_empty() {
        // These messages came through another protocol. Make them dead, since a TLQ client would
        // fail on a whole reply that contained one.
        let why = "TLQ's clients need a lowercase UUID as the id, and UTF-8 as the body";
        caller.settle(QUEUE, unfit.into(), Settlement::Nack(Nack::new().error(why).dead())).await?;
    }
    let mut out =
        Out(Vec::with_capacity(2 + messages.iter().map(TlqMessage::size_hint).sum::<usize>()));
    out.list(&messages, |out, message| message.write(out));
    Ok(reply::written(out.0))
}

/// Returns a delivery in TLQ's form, or `None` unless its id is a lowercase UUID and its body
/// UTF-8.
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

async fn settle(
    caller: &Caller,
    IdsRequest { mut ids }: IdsRequest,
    settlement: Settlement,
) -> Reply {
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
        caller.settle(QUEUE, batch, settlement.clone()).await?;
    }
    Ok(reply::json(&"Success"))
}

async fn purge(caller: &Caller) -> Reply {
    unless_missing(caller.call(PurgeMessages::new(QUEUE, Purge::All)).await)?;
    Ok(reply::json(&"Success"))
}

/// Treats a missing queue as an empty one. TLQ's queue always exists, but millpond creates it on
/// first use.
fn unless_missing<T: Default>(result: Result<T, Error>) -> Result<T, Error> {
    result.or_else(
        |error| if error.code() == ErrorCode::NotFound { Ok(T::default()) } else { Err(error) },
    )
}
