//! Requests and replies of the topic routes.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{nack, replies, requests};
use super::values::{Batch, Delay, Length, Span};
use crate::internal::*;
use crate::{Nack, Poll, Seek, Settlement, Topic};

requests! {
    #[cfg_attr(feature = "openapi", schema(example = json!({"wait": "5s"})))]
    pub struct PollRequest {
        /// The most messages to return: 1 to 10,000. 256 by default.
        max: Option<usize>,
        /// How long to wait for the first message. 0 by default.
        wait: Option<Span>,
        /// How long the messages are leased. By default, the `lease` that new queues get.
        lease: Option<Length>,
    }

    pub struct GroupAckRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        pub receipts: Batch<String>,
        /// A receipt still counts after its lease has lapsed, until the next attempt begins.
        pub late: Option<bool>,
    }

    pub struct GroupNackRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        receipts: Batch<String>,
        /// Why the attempt failed.
        error: Option<String>,
        /// Retries the messages after this long, in place of the backoff. Later messages are
        /// delivered meanwhile.
        delay: Option<Delay>,
        /// True moves the messages to the dead-letter queue. False retries them even past
        /// `max_attempts`.
        dead: Option<bool>,
        /// A receipt still counts after its lease has lapsed, until the next attempt begins.
        late: Option<bool>,
    }

    pub struct GroupReleaseRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        pub receipts: Batch<String>,
        /// Delivers the messages again after this long. By default, at once.
        pub delay: Option<Delay>,
        /// A receipt still counts after its lease has lapsed, until the next attempt begins.
        pub late: Option<bool>,
    }

    pub struct GroupExtendRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        pub receipts: Batch<String>,
        /// The lease ends this long from now. By default, the length that the lease already has.
        pub lease: Option<Length>,
        /// A receipt still counts after its lease has lapsed, until the next attempt begins.
        pub late: Option<bool>,
    }
}

impl GroupNackRequest {
    /// Returns the receipts, whether they still count after their leases have lapsed, and the nack.
    pub fn into_parts(self) -> (Batch<String>, Option<bool>, Nack) {
        (self.receipts, self.late, nack(self.delay, self.error, self.dead))
    }
}

/// Returns the last path segment of a group's route for the settlement `how`, and the request's
/// body.
pub fn settle_request(
    receipts: Vec<String>,
    is_late: bool,
    how: Settlement,
) -> (&'static str, Value) {
    let receipts = Batch(receipts);
    let late = is_late.then_some(true);
    match how {
        Settlement::Ack(_) => ("ack", json!(GroupAckRequest { receipts, late })),
        Settlement::Nack(nack) => {
            let NackParts { delay, error, dead, .. } = nack.into_parts();
            let delay = delay.map(Delay);
            ("nack", json!(GroupNackRequest { receipts, error, delay, dead, late }))
        }
        Settlement::Release(delay) => {
            ("release", json!(GroupReleaseRequest { receipts, delay: Some(Delay(delay)), late }))
        }
        Settlement::Extend(lease, _) => {
            ("extend", json!(GroupExtendRequest { receipts, lease: lease.map(Length), late }))
        }
    }
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(example = json!({"to": "start"})))]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct SeekRequest {
    pub to: Seek,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(deny_unknown_fields)]
pub struct ReadQuery {
    /// Where to read from: `start` (the default), `end`, an offset or a time.
    #[cfg_attr(feature = "openapi", param(value_type = Option<String>))]
    from: Option<Seek>,
    /// The most messages to return: 1 to 10,000. 256 by default.
    limit: Option<usize>,
    /// How long to wait for the first message. 0 by default.
    #[cfg_attr(feature = "openapi", param(value_type = Option<String>))]
    wait: Option<Span>,
}

replies! {
    pub struct PublishReply {
        pub offsets: Vec<u64>,
    }

    pub struct TopicsReply {
        pub topics: Vec<Topic>,
        /// The `after` of the next page, or null.
        pub next: Option<String>,
    }
}

impl PollRequest {
    pub fn new(poll: Poll) -> Self {
        let PollParts { max, wait, lease, .. } = poll.into_parts();
        Self { max: Some(max), wait: Some(Span(wait)), lease: lease.map(Length) }
    }

    pub fn into_poll(self) -> Poll {
        let default = PollParts::default();
        Poll::from_parts(PollParts {
            max: self.max.unwrap_or(default.max),
            wait: self.wait.unwrap_or_default().0,
            lease: self.lease.map(|lease| lease.0),
            ..default
        })
    }
}

impl ReadQuery {
    pub fn new(from: Seek, poll: &Poll) -> Self {
        Self {
            from: Some(from),
            limit: Some(poll.parts().max),
            wait: Some(Span(poll.parts().wait)),
        }
    }

    pub fn into_parts(self) -> (Seek, Poll) {
        let poll = PollRequest { max: self.limit, wait: self.wait, lease: None };
        (self.from.unwrap_or(Seek::Start), poll.into_poll())
    }
}
