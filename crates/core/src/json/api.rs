//! Requests and replies of the queue routes. The server and the Rust client share them.

use serde::{Deserialize, Serialize};

use super::message::CommitSend;
pub use super::message::{ReplyRequest, SendRequest};
use super::values::{Batch, Delay, Length, Span};
use crate::internal::*;
use crate::{
    Claims, Commit, Delivery, Error, ErrorCount, Message, Nack, Outcome, Queue, Receive, Result,
    Sent, Settlement,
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
        max: Option<usize>,
        /// How long to wait for the first message. 0 by default.
        wait: Option<Span>,
        /// Overrides the lease of the messages and of the queue.
        lease: Option<Length>,
        /// A name to show on the leased messages.
        worker: Option<String>,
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
        queue: String,
        receipt: String,
    }

    pub struct CommitNack {
        queue: String,
        receipt: String,
        delay: Option<Delay>,
        error: Option<String>,
        dead: Option<bool>,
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
            lease_if_endless: None,
        })
    }
}

/// The request of a route that settles leases.
pub trait SettleRequest {
    fn into_parts(self) -> Result<(Claims, Settlement)>;
}

impl SettleRequest for AckRequest {
    fn into_parts(self) -> Result<(Claims, Settlement)> {
        Ok((claims(self.receipts, self.ids, self.late)?, Settlement::Ack))
    }
}

impl SettleRequest for NackRequest {
    fn into_parts(self) -> Result<(Claims, Settlement)> {
        let nack = nack(self.delay, self.error, self.dead);
        Ok((claims(self.receipts, self.ids, self.late)?, Settlement::Nack(nack)))
    }
}

impl SettleRequest for ReleaseRequest {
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
            Settlement::Extend(self.lease.map(|lease| lease.0)),
        ))
    }
}

/// Returns the last path segment of the route for `settlement`, and the request's body.
pub fn settle_request(claims: Claims, settlement: Settlement) -> (&'static str, serde_json::Value) {
    use serde_json::json;
    let late = matches!(claims, Claims::Late(_));
    let (receipts, ids) = match claims {
        Claims::Receipts(receipts) | Claims::Late(receipts) => (Some(Batch(receipts)), None),
        Claims::Ids(ids) => (None, Some(Batch(ids))),
    };
    match settlement {
        Settlement::Ack => ("ack", json!(AckRequest { receipts, ids, late })),
        Settlement::Nack(nack) => {
            let NackParts { delay, error, dead, .. } = nack.into_parts();
            let delay = delay.map(Delay);
            ("nack", json!(NackRequest { receipts, ids, delay, error, dead, late }))
        }
        Settlement::Release(delay) => {
            let receipts = receipts.unwrap_or_default();
            let delay = Some(Delay(delay));
            ("release", json!(ReleaseRequest { receipts, delay, late }))
        }
        Settlement::Extend(lease) => {
            ("extend", json!(ExtendRequest { receipts, ids, lease: lease.map(Length), late }))
        }
    }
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
        for CommitAck { queue, receipt } in self.ack.unwrap_or_default().0 {
            commit = commit.ack(&queue, receipt);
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
                Settlement::Nack(given) => {
                    let NackParts { delay, error, dead, .. } = given.into_parts();
                    nack.push(CommitNack { queue, receipt, delay: delay.map(Delay), error, dead });
                }
                _ => ack.push(CommitAck { queue, receipt }),
            }
        }
        let send = Some(Batch(send));
        let ack = Some(Batch(ack));
        let nack = Some(Batch(nack));
        Self::Commit(CommitRequest { send, ack, nack, late: is_late })
    }
}
