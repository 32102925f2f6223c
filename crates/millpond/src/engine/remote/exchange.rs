//! One request and its reply, and the ways in which that can fail.

use std::error::Error as StdError;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Bytes, Incoming};
use hyper::{Method, StatusCode};
use hyper_util::client::legacy;
use millpond_core::json::{self, api};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::Remote;
use super::client::{HttpRequest, tls_advice};
use crate::engine::closed;
use crate::{Error, ErrorCode, Result};

/// The longest wait for a reply, on top of a receive's own wait. A purge or a redrive of many
/// millions of messages takes seconds.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

/// How a request failed, which decides whether it can be repeated.
pub enum Failure {
    /// No connection could be made.
    NotSent(Error),
    /// No reply came, so the request may have taken effect.
    Lost(Error),
    /// The server replied with this error.
    Answered(Error),
    /// Trying again cannot help: the peer is not millpond or cannot prove it, or the broker is
    /// closed.
    Final(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        use Failure::*;
        let (NotSent(error) | Lost(error) | Answered(error) | Final(error)) = failure;
        error
    }
}

impl Remote {
    pub(super) fn post_request(
        &self,
        path: &str,
        names: &[&str],
        body: impl Serialize,
    ) -> Result<HttpRequest> {
        self.client.request(Method::POST, (path, names), "", json::write(&body))
    }

    pub(super) async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        names: &[&str],
        body: impl Serialize,
    ) -> Result<T> {
        Ok(self.exchange(self.post_request(path, names, body)?, Duration::ZERO).await?)
    }

    /// Sends a request, and parses its reply. The server may spend `wait` waiting for messages.
    pub(super) async fn exchange<T: DeserializeOwned>(
        &self,
        request: HttpRequest,
        wait: Duration,
    ) -> Result<T, Failure> {
        let (status, body) = self.fetch(request, wait).await?;
        serde_json::from_slice(&body).map_err(|_| self.not_millpond(status))
    }

    /// Returns the whole of a reply whose status is a success.
    pub(super) async fn fetch(
        &self,
        request: HttpRequest,
        wait: Duration,
    ) -> Result<(StatusCode, Bytes), Failure> {
        let whole = async {
            let (status, body) = self.begin(request).await?;
            Ok((status, self.read_all(body).await?))
        };
        timeout(wait + REPLY_TIMEOUT, whole).await.unwrap_or_else(|late| Err(self.lost(&late)))
    }

    /// Returns the start of a reply whose status is a success.
    pub(super) async fn begin(
        &self,
        request: HttpRequest,
    ) -> Result<(StatusCode, Incoming), Failure> {
        if self.is_closed.load(Relaxed) {
            return Err(Failure::Final(closed()));
        }
        let response = self.client.send(request).await.map_err(|error| self.unanswered(&error))?;
        self.has_answered.store(true, Relaxed);
        let status = response.status();
        if status.is_success() {
            return Ok((status, response.into_body()));
        }
        let body = self.read_all(response.into_body()).await?;
        let refusal = serde_json::from_slice(&body).map(|reply: api::ErrorReply| reply.error);
        Err(refusal.map_or_else(|_| self.not_millpond(status), Failure::Answered))
    }

    async fn read_all(&self, body: Incoming) -> Result<Bytes, Failure> {
        Ok(body.collect().await.map_err(|error| self.lost(&error))?.to_bytes())
    }

    fn not_millpond(&self, status: StatusCode) -> Failure {
        let server = &self.client.origin;
        let error =
            unavailable(format!("{server} answered {status}, but not as millpond; check the URL"));
        // These are the statuses with which a proxy says that it has lost the server.
        if matches!(status.as_u16(), 502..=504) {
            Failure::Lost(error)
        } else {
            Failure::Final(error)
        }
    }

    fn unanswered(&self, error: &legacy::Error) -> Failure {
        let server = &self.client.origin;
        let cause = root_cause(error);
        if let Some(advice) = tls_advice(error) {
            let message = format!("cannot connect to {server} with TLS ({cause}); {advice}");
            Failure::Final(Error::invalid(message))
        } else if error.is_connect() {
            let message = format!("cannot connect to {server} ({cause}); is the server running?");
            Failure::NotSent(unavailable(message))
        } else {
            self.lost(error)
        }
    }

    pub(super) fn lost(&self, error: &dyn StdError) -> Failure {
        Failure::Lost(unavailable(format!(
            "no answer from {} ({}); the call may or may not have taken effect",
            self.client.origin,
            root_cause(error)
        )))
    }
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorCode::Unavailable, message)
}

fn root_cause(mut error: &dyn StdError) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
