//! The engine that is a client of a server's native API.

mod client;
mod exchange;
mod sending;
mod topics;

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use http_body_util::BodyExt;
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH_BYTES;
use millpond_core::internal::*;
use millpond_core::json::api;
use millpond_core::json::exchange::{ExchangeReply, ExchangeRequest, Lists};
use millpond_core::operations::{
    Input, JsonForm, LocalOperations, Method, Operations, Perform, Routed,
};
use millpond_core::reply::ReplyAddress;

use super::{Chunks, Engine, IfLocked, PassOn, Receiver, Stop, Unconfirmed, reader_left, unless};
use crate::options::ClientOptions;
use crate::{
    Claims, Commit, Delivery, Error, ErrorCode, Exchange, Exchanged, NewMessage, Receive, Result,
    Sent, Settled,
};
use client::{Client, HttpRequest};

pub struct Remote {
    client: Client,
    retry_for: Duration,
    has_answered: AtomicBool,
    is_closed: AtomicBool,
    /// A random number. With the count of commits, it makes idempotency keys that no other client
    /// has.
    key_prefix: u128,
    commits: AtomicU64,
}

impl Remote {
    pub fn new(url: &str, options: ClientOptions) -> Result<Self> {
        let mut random = [0; 16];
        getrandom::fill(&mut random)
            .map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))?;
        Ok(Self {
            client: Client::new(url, &options)?,
            retry_for: options.retry_for,
            has_answered: false.into(),
            is_closed: false.into(),
            key_prefix: u128::from_ne_bytes(random),
            commits: 0.into(),
        })
    }

    fn get_request(&self, path: &str, names: &[&str], query: &str) -> Result<HttpRequest> {
        self.client.request(hyper::Method::GET, (path, names), query, Vec::new())
    }
}

#[async_trait]
impl<O: Routed> Perform<O> for Remote {
    async fn perform(&self, operation: O) -> Result<O::Reply> {
        let wait = operation.access().wait;
        let request = {
            let (names, argument) = operation.into_parts();
            let input = O::Input::write(argument);
            let (method, body) = match O::ROUTE.method {
                Method::Get => (hyper::Method::GET, Vec::new()),
                Method::Delete => (hyper::Method::DELETE, Vec::new()),
                Method::Put => (hyper::Method::PUT, input.body),
                Method::Post => (hyper::Method::POST, input.body),
            };
            self.client.request(method, (O::ROUTE.path, &names), &input.query, body)?
        };
        O::Reply::from_json(self.exchange(request, wait).await?)
    }
}

#[async_trait]
impl PassOn for Remote {
    async fn exchange(&self, exchange: Exchange) -> Result<Exchanged> {
        let (wait, lists) = (exchange.parts().receive.parts().wait, Lists::of(&exchange));
        let request = self.post_request("/api/receive", &[], ExchangeRequest::new(exchange))?;
        self.exchange::<ExchangeReply>(request, wait).await?.into_answer(&lists)
    }
}

impl Operations for Remote {
    fn local(&self) -> Result<&dyn LocalOperations> {
        Err(Error::invalid("a broker on a server's URL cannot be served again"))
    }
}

#[async_trait]
impl Engine for Remote {
    async fn commit(&self, commit: Cow<'_, Commit>) -> Result<Unconfirmed<Vec<Sent>>> {
        self.commit_once(commit.into_owned()).await.map(Unconfirmed::ready)
    }

    async fn receive(
        &self,
        queue: &str,
        receive: Receive,
        stop: Stop<'_>,
    ) -> Result<Vec<Delivery>> {
        let wait = receive.parts().wait;
        let body = api::ReceiveRequest::new(receive);
        let request = self.post_request("/api/queues/{queue}/receive", &[queue], body)?;
        let reply = unless(stop, self.exchange::<api::ReceiveReply>(request, wait)).await;
        Ok(reply.transpose()?.map(|reply| reply.messages).unwrap_or_default())
    }

    async fn settle(
        &self,
        queue: &str,
        claims: Cow<'_, Claims>,
        how: Settlement,
        if_locked: IfLocked,
    ) -> Result<Unconfirmed<Vec<Settled>>> {
        let skip_locked = if_locked == IfLocked::Skip;
        let (verb, body) = api::settle_request(claims.into_owned(), how, skip_locked);
        let reply =
            self.post::<api::SettleReply>("/api/queues/{queue}/{verb}", &[queue, verb], body).await;
        Ok(Unconfirmed::ready(reply?.into_settled()))
    }

    fn receiver(&self) -> Receiver<'_> {
        Receiver::Server(self)
    }

    async fn forward_replies(&self, to: ReplyAddress, messages: Vec<NewMessage>) -> Result<()> {
        for message in messages {
            self.post::<api::Empty>("/api/reply", &[], api::ReplyRequest::new(to, message)).await?;
        }
        Ok(())
    }

    async fn export(&self, chunks: Chunks) -> Result<()> {
        // There is no timeout, since an export takes as long as its reader does.
        let (_, mut body) = self.begin(self.get_request("/api/export", &[], "")?).await?;
        while let Some(frame) = body.frame().await {
            if let Ok(chunk) = frame.map_err(|error| self.lost(&error))?.into_data() {
                chunks.send(chunk.into()).await.map_err(reader_left)?;
            }
        }
        Ok(())
    }

    fn max_message_size(&self) -> usize {
        // The server enforces its own limit, which is no higher than this.
        MAX_BATCH_BYTES
    }

    fn check_alive(&self) -> Result<()> {
        Ok(())
    }

    async fn check_ready(&self) -> Result<()> {
        self.fetch(self.get_request("/readyz", &[], "")?, Duration::ZERO).await?;
        Ok(())
    }

    async fn close(&self) -> Result<()> {
        self.is_closed.store(true, Relaxed);
        Ok(())
    }
}
