//! Requests and replies of the queue routes. The server and the Rust client share them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::new_message::CommitSend;
pub use super::new_message::{ReplyRequest, SendRequest};
use super::values::{Batch, Delay, Length, Span};
use crate::internal::*;
use crate::{
    Claims, Commit, Delivery, Error, ErrorCount, Json, Member, Message, Nack, Outcome, Queue,
    Receive, Result, Sent, Settled, Settlement,
};

/// The HTTP header that carries a commit's idempotency key.
pub const IDEMPOTENCY_HEADER: &str = "idempotency-key";

/// Defines requests, which refuse unknown fields.
macro_rules! requests {
    ($($item:item)*) => {$(
        #[derive(Default, Serialize, Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[serde(deny_unknown_fields, expecting = "a JSON object")]
        $item
    )*};
}

/// Defines replies, which ignore unknown fields.
macro_rules! replies {
    ($($item:item)*) => {$(
        #[derive(Serialize, Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        $item
    )*};
}

pub(crate) use {replies, requests};

requests! {
    pub struct Empty {}

    #[cfg_attr(feature = "openapi", schema(example = json!({"max": 10, "wait": "5s"})))]
    pub struct ReceiveRequest {
        /// The most messages to return: 1 to 10,000. 1 by default.
        pub(super) max: Option<usize>,
        /// How long to wait for the first message. 0 by default.
        pub(super) wait: Option<Span>,
        /// Overrides the lease of the messages and of the queue.
        pub(super) lease: Option<Length>,
        /// A name to show on the leased messages.
        pub(super) worker: Option<String>,
    }

    pub struct AckRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<String>>))]
        receipts: Option<Batch<String>>,
        /// Message ids, in place of `receipts`. An id settles the current lease, even another
        /// worker's.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<String>>))]
        ids: Option<Batch<String>>,
        /// The receipts still count after their leases have lapsed, until another attempt begins.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        late: bool,
        /// Answers `locked` for a job that an open transaction holds, in place of waiting.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        skip_locked: bool,
        /// The result of each job: any JSON value of up to 1 MiB.
        #[serde(skip_serializing_if = "Option::is_none")]
        result: Option<Json>,
    }

    pub struct NackRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<String>>))]
        receipts: Option<Batch<String>>,
        /// Message ids, in place of `receipts`. An id settles the current lease, even another
        /// worker's.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<String>>))]
        ids: Option<Batch<String>>,
        /// Retries after this long, in place of the backoff.
        delay: Option<Delay>,
        /// Why the attempt failed. Of more than 4,096 bytes, the start and the end are kept.
        error: Option<String>,
        /// True makes the messages dead at once. False retries them even past `max_attempts`.
        dead: Option<bool>,
        /// The receipts still count after their leases have lapsed, until another attempt begins.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        late: bool,
        /// Answers `locked` for a job that an open transaction holds, in place of waiting.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        skip_locked: bool,
    }

    pub struct ReleaseRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        receipts: Batch<String>,
        /// Delivers the messages again after this long. Without a delay, they keep their places in
        /// the queue.
        delay: Option<Delay>,
        /// The receipts still count after their leases have lapsed, until another attempt begins.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        late: bool,
        /// Answers `locked` for a job that an open transaction holds, in place of waiting.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        skip_locked: bool,
    }

    pub struct ExtendRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<String>>))]
        receipts: Option<Batch<String>>,
        /// Message ids, in place of `receipts`. An id extends the current lease, even another
        /// worker's.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<String>>))]
        ids: Option<Batch<String>>,
        /// The lease ends this long from now. By default, the length that the lease already has.
        lease: Option<Length>,
        /// The receipts still count after their leases have lapsed, until another attempt begins.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        late: bool,
        /// The progress of each job: any JSON value of up to 4 KiB. The latest is kept.
        #[serde(skip_serializing_if = "Option::is_none")]
        progress: Option<Json>,
    }

    pub struct CommitRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<CommitSend>>))]
        send: Option<Batch<CommitSend>>,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<CommitAck>>))]
        ack: Option<Batch<CommitAck>>,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<CommitNack>>))]
        nack: Option<Batch<CommitNack>>,
        /// The receipts still count after their leases have lapsed, until another attempt begins.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        late: bool,
    }

    pub struct CommitAck {
        pub(super) queue: String,
        pub(super) receipt: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub(super) result: Option<Json>,
    }

    pub struct CommitNack {
        pub(super) queue: String,
        pub(super) receipt: String,
        pub(super) delay: Option<Delay>,
        pub(super) error: Option<String>,
        pub(super) dead: Option<bool>,
    }
}

/// The query that asks for one page of a listing that is sorted by name.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(deny_unknown_fields)]
pub struct ListQuery {
    /// The size of a page, from 1 to 10,000. 100 by default.
    pub limit: Option<usize>,
    /// The `next` of the page before.
    pub after: Option<String>,
}

impl ListQuery {
    pub fn new(after: Option<&str>, limit: usize) -> Self {
        Self { limit: Some(limit), after: after.map(Into::into) }
    }

    pub fn limit(&self) -> usize {
        self.limit.unwrap_or(100)
    }

    /// Returns the position at which a page of a bundle's members starts.
    pub fn position(&self) -> Result<u64> {
        let Some(text) = &self.after else { return Ok(0) };
        text.parse().ok().filter(|position| *position <= crate::check::MAX_COUNT).ok_or_else(|| {
            let text = crate::check::quote(text);
            Error::invalid(format!("`after` is {text}; give the `next` of the page before"))
        })
    }
}

/// The query that waits for a job's end.
#[derive(Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(deny_unknown_fields)]
pub struct WaitQuery {
    /// Answers as soon as the job is done, dead or canceled, or else after this long. An hour at
    /// most.
    #[cfg_attr(feature = "openapi", param(value_type = Option<String>))]
    wait: Option<Span>,
}

impl WaitQuery {
    pub fn new(wait: Duration) -> Self {
        Self { wait: (!wait.is_zero()).then_some(Span(wait)) }
    }

    pub fn wait(&self) -> Duration {
        self.wait.unwrap_or_default().0
    }
}

replies! {
    pub struct SendReply {
        pub messages: Vec<Sent>,
    }

    pub struct ReceiveReply {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<super::MessageJson>))]
        pub messages: Vec<Delivery>,
    }

    pub struct SettleReply {
        /// The outcome for each receipt or id, in order.
        pub results: Vec<Outcome>,
        /// From an extension of jobs: how long each lease now has, or null where it was refused.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub remaining: Vec<Option<Length>>,
    }

    pub struct ResultsReply {
        pub results: Vec<Member>,
        /// The `after` of the next page, or null.
        pub next: Option<String>,
    }

    pub struct CountReply {
        pub count: u64,
    }

    pub struct MessagesReply {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<super::MessageJson>))]
        pub messages: Vec<Message>,
        /// The `after` of the next page, or null.
        pub next: Option<String>,
    }

    pub struct QueuesReply {
        pub queues: Vec<Queue>,
        /// The `after` of the next page, or null.
        pub next: Option<String>,
    }

    pub struct ErrorsReply {
        /// The causes of the dead messages' errors, commonest first.
        pub errors: Vec<ErrorCount>,
    }

    pub struct ErrorReply {
        pub error: Error,
    }
}

impl SettleReply {
    /// Returns the reply to an ack, a nack or a release.
    pub fn new(results: Vec<Outcome>) -> Self {
        Self { results, remaining: Vec::new() }
    }

    pub fn of_extension(all: &[Settled]) -> Self {
        Self {
            results: all.iter().map(|settled| settled.outcome).collect(),
            remaining: all.iter().map(|settled| settled.remaining.map(Length)).collect(),
        }
    }

    pub fn into_settled(self) -> Vec<Settled> {
        let mut remaining = self.remaining.into_iter();
        let settled = |outcome| Settled::new(outcome, remaining.next().flatten().map(|it| it.0));
        self.results.into_iter().map(settled).collect()
    }
}

impl CommitNack {
    pub(super) fn new(queue: String, receipt: String, nack: Nack) -> Self {
        let NackParts { delay, error, dead, .. } = nack.into_parts();
        Self { queue, receipt, delay: delay.map(Delay), error, dead }
    }
}

impl ReceiveRequest {
    pub fn new(receive: Receive) -> Self {
        let ReceiveParts { max, wait, lease, worker, .. } = receive.into_parts();
        Self { max: Some(max), wait: Some(Span(wait)), lease: lease.map(Length), worker }
    }

    pub fn into_receive(self) -> Receive {
        Receive::from_parts(ReceiveParts {
            max: self.max.unwrap_or(1),
            wait: self.wait.unwrap_or_default().0,
            lease: self.lease.map(|lease| lease.0),
            worker: self.worker,
            ..ReceiveParts::default()
        })
    }
}

/// The request of a route that settles leases.
pub trait SettleRequest {
    fn skips_locked(&self) -> bool {
        false
    }

    fn into_parts(self) -> Result<(Claims, Settlement)>;
}

impl SettleRequest for AckRequest {
    fn skips_locked(&self) -> bool {
        self.skip_locked
    }

    fn into_parts(self) -> Result<(Claims, Settlement)> {
        Ok((claims(self.receipts, self.ids, self.late)?, Settlement::Ack(self.result)))
    }
}

impl SettleRequest for NackRequest {
    fn skips_locked(&self) -> bool {
        self.skip_locked
    }

    fn into_parts(self) -> Result<(Claims, Settlement)> {
        let nack = nack(self.delay, self.error, self.dead);
        Ok((claims(self.receipts, self.ids, self.late)?, Settlement::Nack(nack)))
    }
}

impl SettleRequest for ReleaseRequest {
    fn skips_locked(&self) -> bool {
        self.skip_locked
    }

    fn into_parts(self) -> Result<(Claims, Settlement)> {
        Ok((
            claims(Some(self.receipts), None, self.late)?,
            Settlement::Release(self.delay.unwrap_or_default().0),
        ))
    }
}

impl SettleRequest for ExtendRequest {
    fn into_parts(self) -> Result<(Claims, Settlement)> {
        Ok((
            claims(self.receipts, self.ids, self.late)?,
            Settlement::Extend(self.lease.map(|lease| lease.0), self.progress),
        ))
    }
}

/// Returns the last path segment of the route for `settlement`, and the request's body.
pub fn settle_request(
    claims: Claims,
    settlement: Settlement,
    skip_locked: bool,
) -> (&'static str, Json) {
    let late = matches!(claims, Claims::Late(_));
    let (receipts, ids) = match claims {
        Claims::Receipts(receipts) | Claims::Late(receipts) => (Some(Batch(receipts)), None),
        Claims::Ids(ids) => (None, Some(Batch(ids))),
    };
    let (verb, body) = match settlement {
        Settlement::Ack(result) => {
            ("ack", Json::new(&AckRequest { receipts, ids, late, skip_locked, result }))
        }
        Settlement::Nack(nack) => {
            let NackParts { delay, error, dead, .. } = nack.into_parts();
            let delay = delay.map(Delay);
            (
                "nack",
                Json::new(&NackRequest { receipts, ids, delay, error, dead, late, skip_locked }),
            )
        }
        Settlement::Release(delay) => {
            let receipts = receipts.unwrap_or_default();
            let delay = Some(Delay(delay));
            ("release", Json::new(&ReleaseRequest { receipts, delay, late, skip_locked }))
        }
        Settlement::Extend(lease, progress) => {
            let lease = lease.map(Length);
            ("extend", Json::new(&ExtendRequest { receipts, ids, lease, late, progress }))
        }
    };
    (verb, body.expect("the native API has only text keys"))
}

fn claims(
    receipts: Option<Batch<String>>,
    ids: Option<Batch<String>>,
    late: bool,
) -> Result<Claims> {
    match (receipts, ids) {
        (Some(receipts), None) if late => Ok(Claims::Late(receipts.0)),
        (None, Some(_)) if late => Err(Error::invalid("`late` is for `receipts`, not `ids`")),
        (Some(receipts), None) => Ok(Claims::Receipts(receipts.0)),
        (None, Some(ids)) => Ok(Claims::Ids(ids.0)),
        _ => Err(Error::invalid(r#"give either `receipts` or `ids`, as in {"receipts":["…"]}"#)),
    }
}

pub(super) fn nack(delay: Option<Delay>, error: Option<String>, dead: Option<bool>) -> Nack {
    let nack = Nack::from_parts(NackParts {
        delay: delay.map(|delay| delay.0),
        dead,
        ..Nack::new().into_parts()
    });
    match error {
        Some(error) => nack.error(error),
        None => nack,
    }
}

impl CommitRequest {
    pub fn into_commit(self) -> Result<Commit> {
        let mut commit = if self.late { Commit::new().late() } else { Commit::new() };
        let sends = self.send.unwrap_or_default().0;
        let count = sends.len();
        for (index, mut send) in sends.into_iter().enumerate() {
            let message = send.take_message().map_err(|error| error.at(index, count))?;
            commit = commit.send(&send.queue, message);
        }
        for CommitAck { queue, receipt, result } in self.ack.unwrap_or_default().0 {
            commit.parts_mut().settlements.push((queue, receipt, Settlement::Ack(result)));
        }
        for CommitNack { queue, receipt, delay, error, dead } in self.nack.unwrap_or_default().0 {
            commit = commit.nack(&queue, receipt, nack(delay, error, dead));
        }
        Ok(commit)
    }
}

/// The request that carries a commit: a plain send if the commit only sends to one queue, and
/// otherwise the commit route.
pub enum CommitRoute {
    Send(String, Box<SendRequest>),
    Commit(CommitRequest),
}

impl CommitRoute {
    pub fn new(commit: Commit) -> Self {
        let CommitParts { mut sends, settlements, is_late, .. } = commit.into_parts();
        if sends.len() == 1 && settlements.is_empty() {
            let (queue, messages) = sends.remove(0);
            return Self::Send(queue, Box::new(SendRequest::new(messages)));
        }
        let (mut send, mut ack, mut nack) = (Vec::new(), Vec::new(), Vec::new());
        for (queue, messages) in sends {
            for message in messages {
                let mut addressed = CommitSend::of(message);
                addressed.queue.clone_from(&queue);
                send.push(addressed);
            }
        }
        for (queue, receipt, settlement) in settlements {
            match settlement {
                Settlement::Nack(given) => nack.push(CommitNack::new(queue, receipt, given)),
                other => ack.push(CommitAck { queue, receipt, result: other.json().cloned() }),
            }
        }
        let send = Some(Batch(send));
        let ack = Some(Batch(ack));
        let nack = Some(Batch(nack));
        Self::Commit(CommitRequest { send, ack, nack, late: is_late })
    }
}
