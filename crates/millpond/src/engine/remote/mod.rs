//! A client of a server's native API.

mod catalog;
mod client;
mod sending;
mod topics;

use std::borrow::Cow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH_BYTES;
use millpond_core::export::{ImportRequest, Line};
use millpond_core::internal::*;
use millpond_core::json::api;
use millpond_core::json::values::Batch;
use millpond_core::reply::ReplyAddress;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Chunks, Engine, closed, reader_left};
use crate::options::ClientOptions;
use crate::{
    Claims, Commit, Delivery, Error, ErrorCode, ErrorCount, Filter, Message, NewMessage, Outcome,
    Page, Purge, Queue, Receive, Redrive, Result, Sent, SettingsChange,
};

/// On top of a receive's own wait. A purge or redrive of many millions takes seconds.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Remote {
    client: Client,
    /// Without a trailing slash.
    base: String,
    /// The server, without any credentials, for errors.
    shown: String,
    retry_for: Duration,
    has_answered: AtomicBool,
    is_closed: AtomicBool,
    /// With the count of commits, it makes tokens that no other client has.
    token_prefix: u128,
    commits: AtomicU64,
}

/// How a request failed.
enum Miss {
    NotSent(Error),
    /// It may have taken effect.
    Lost(Error),
    Answered(Error),
    /// Trying again cannot help: what has answered is not millpond or cannot prove it, or we are closed.
    Final(Error),
}

impl From<Miss> for Error {
    fn from(
        (Miss::NotSent(error) | Miss::Lost(error) | Miss::Answered(error) | Miss::Final(error)): Miss,
    ) -> Self {
        error
    }
}

impl Remote {
    pub fn new(url: &str, options: ClientOptions) -> Result<Self> {
        let mut parsed = Url::parse(url).map_err(|error| {
            Error::invalid(format!("bad server URL ({error}); write it like http://localhost:1337"))
        })?;
        let client = client::build(&mut parsed, &options)?;
        let base = parsed.as_str().trim_end_matches('/').into();
        let mut random = [0; 16];
        getrandom::fill(&mut random)
            .map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))?;
        Ok(Self {
            client,
            base,
            shown: parsed.origin().ascii_serialization(),
            retry_for: options.retry_for,
            has_answered: false.into(),
            is_closed: false.into(),
            token_prefix: u128::from_ne_bytes(random),
            commits: 0.into(),
        })
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = format!("{}/api", self.base);
        for part in path {
            url.push('/');
            url.extend(utf8_percent_encode(part, NON_ALPHANUMERIC));
        }
        self.client.request(method, url).timeout(REPLY_TIMEOUT)
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &impl Serialize) -> Result<T> {
        self.exchange(self.request(Method::GET, path).query(query)).await
    }

    async fn post<T: DeserializeOwned>(&self, path: &[&str], body: impl Serialize) -> Result<T> {
        let request = self.request(Method::POST, path).json(&body);
        drop(body);
        self.exchange(request).await
    }

    async fn count(&self, queue: &str, verb: &str, body: impl Serialize) -> Result<u64> {
        Ok(self.post::<api::CountReply>(&["queues", queue, verb], body).await?.count)
    }

    async fn exchange<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        Ok(self.try_exchange(request).await?)
    }

    async fn try_exchange<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Miss> {
        let response = self.accepted(request).await?;
        let status = response.status();
        let body = response.bytes().await.map_err(|error| self.unreachable(&error))?;
        serde_json::from_slice(&body).map_err(|_| self.strange(status))
    }

    /// A reply whose status is a success.
    async fn accepted(&self, request: RequestBuilder) -> Result<Response, Miss> {
        if self.is_closed.load(Relaxed) {
            return Err(Miss::Final(closed()));
        }
        let response = request.send().await.map_err(|error| self.unreachable(&error))?;
        self.has_answered.store(true, Relaxed);
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(|error| self.unreachable(&error))?;
        let refusal = serde_json::from_slice(&body).map(|reply: api::ErrorReply| reply.error);
        Err(refusal.map_or_else(|_| self.strange(status), Miss::Answered))
    }

    fn strange(&self, status: StatusCode) -> Miss {
        let message =
            format!("{} answered {status}, but not as millpond; check the URL", self.shown);
        let error = Error::new(ErrorCode::Unavailable, message);
        // A proxy says so when it has lost the server.
        if matches!(status.as_u16(), 502..=504) { Miss::Lost(error) } else { Miss::Final(error) }
    }

    fn unreachable(&self, error: &reqwest::Error) -> Miss {
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
        let cause = causes.skip(1).last().map_or("no cause given".into(), ToString::to_string);
        let server = &self.shown;
        let unavailable = |message| Error::new(ErrorCode::Unavailable, message);
        if let Some(advice) = client::tls_advice(error) {
            let message = format!("cannot connect to {server} with TLS ({cause}); {advice}");
            return Miss::Final(Error::invalid(message));
        } else if error.is_connect() {
            return Miss::NotSent(unavailable(format!(
                "cannot connect to {server} ({cause}); is the server running?"
            )));
        }
        Miss::Lost(unavailable(format!(
            "no answer from {server} ({cause}); the call may or may not have taken effect"
        )))
    }
}

#[async_trait]
impl Engine for Remote {
    async fn commit(&self, commit: Cow<'_, Commit>) -> Result<Vec<Sent>> {
        self.commit_once(commit.into_owned()).await
    }

    async fn receive(&self, queue: &str, receive: Receive) -> Result<Vec<Delivery>> {
        let request = self.request(Method::POST, &["queues", queue, "receive"]);
        let request = request.timeout(receive.parts().wait + REPLY_TIMEOUT);
        let request = request.json(&api::ReceiveRequest::new(receive));
        Ok(self.exchange::<api::ReceiveReply>(request).await?.messages)
    }

    async fn settle(&self, queue: &str, claims: Claims, how: Settlement) -> Result<Vec<Outcome>> {
        let (verb, body) = api::settle_request(claims, how);
        Ok(self.post::<api::SettleReply>(&["queues", queue, verb], body).await?.results)
    }

    async fn cancel(&self, queue: &str, ids: Vec<String>) -> Result<u64> {
        self.count(queue, "cancel", api::CancelRequest { ids: Batch(ids) }).await
    }

    async fn redrive(&self, queue: &str, which: Redrive) -> Result<u64> {
        self.count(queue, "redrive", api::RedriveRequest::from(which)).await
    }

    async fn purge(&self, queue: &str, which: Purge) -> Result<u64> {
        self.count(queue, "purge", api::PurgeRequest::from(which)).await
    }

    async fn set_paused(&self, queue: &str, paused: bool) -> Result<Queue> {
        let verb = if paused { "pause" } else { "resume" };
        self.post(&["queues", queue, verb], api::Empty {}).await
    }

    async fn configure(&self, queue: &str, change: SettingsChange) -> Result<Queue> {
        self.exchange(self.request(Method::PUT, &["queues", queue]).json(&change)).await
    }

    async fn delete_queue(&self, queue: &str) -> Result<Queue> {
        self.exchange(self.request(Method::DELETE, &["queues", queue])).await
    }

    async fn queue(&self, queue: &str) -> Result<Queue> {
        self.get(&["queues", queue], &()).await
    }

    async fn queues(&self, after: Option<&str>, limit: usize) -> Result<Page<Queue>> {
        let query = api::ListQuery { limit: Some(limit), after: after.map(Into::into) };
        let reply: api::QueuesReply = self.get(&["queues"], &query).await?;
        Ok(Page::new(reply.queues, reply.next))
    }

    async fn message(&self, queue: &str, id: &str) -> Result<Message> {
        self.get(&["queues", queue, "messages", id], &()).await
    }

    async fn messages(&self, queue: &str, filter: Filter) -> Result<Page<Message>> {
        let reply: api::MessagesReply = self.get(&["queues", queue, "messages"], &filter).await?;
        Ok(Page::new(reply.messages, reply.next))
    }

    async fn errors(&self, queue: &str) -> Result<Vec<ErrorCount>> {
        Ok(self.get::<api::ErrorsReply>(&["queues", queue, "errors"], &()).await?.errors)
    }

    async fn forward_replies(&self, to: ReplyAddress, messages: Vec<NewMessage>) -> Result<()> {
        for message in messages {
            self.post::<api::Empty>(&["reply"], api::ReplyRequest::new(to, message)).await?;
        }
        Ok(())
    }

    async fn export(&self, chunks: Chunks) -> Result<()> {
        // It takes as long as its reader does.
        let mut response =
            self.accepted(self.client.get(format!("{}/api/export", self.base))).await?;
        while let Some(chunk) = response.chunk().await.map_err(|error| self.unreachable(&error))? {
            chunks.send(chunk.into()).await.map_err(reader_left)?;
        }
        Ok(())
    }

    async fn import(&self, lines: Vec<Line>) -> Result<u64> {
        Ok(self
            .post::<api::CountReply>(&["import"], ImportRequest { lines: Batch(lines) })
            .await?
            .count)
    }

    fn local(&self) -> Result<&dyn super::LocalEngine> {
        Err(Error::invalid("a broker on a server's URL cannot be served again"))
    }

    fn max_message_size(&self) -> usize {
        // The server has its own.
        MAX_BATCH_BYTES
    }

    fn check_alive(&self) -> Result<()> {
        Ok(())
    }

    async fn check_ready(&self) -> Result<()> {
        Ok(self
            .accepted(self.client.get(format!("{}/readyz", self.base)).timeout(REPLY_TIMEOUT))
            .await
            .map(drop)?)
    }

    async fn close(&self) -> Result<()> {
        self.is_closed.store(true, Relaxed);
        Ok(())
    }
}
