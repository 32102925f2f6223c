//! Requests and replies of the topic routes.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::api::{replies, requests};
use super::message::{body, split_body};
use super::values::{Batch, Length, Span};
use crate::{Event, Poll, Result, Seek, Timestamp, Topic};

requests! {
    #[cfg_attr(feature = "openapi", schema(example = json!({"wait": "5s"})))]
    pub struct PollRequest {
        /// The most messages to return: 1 to 10,000. 256 by default.
        max: Option<usize>,
        /// How long to wait for the first. 0 by default.
        wait: Option<Span>,
        /// By default, the `lease` that new queues get.
        lease: Option<Length>,
    }

    pub struct GroupAckRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        pub receipts: Batch<String>,
    }

    pub struct GroupNackRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        pub receipts: Batch<String>,
        /// Delivers them again after this long. By default, at once.
        pub delay: Option<Span>,
    }

    pub struct GroupExtendRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        pub receipts: Batch<String>,
        /// The lease ends this long from now. By default, its own length.
        pub lease: Option<Length>,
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
    /// `start` (the default), `end`, an offset or a time.
    #[cfg_attr(feature = "openapi", param(value_type = Option<String>))]
    from: Option<Seek>,
    /// The most messages to return: 1 to 10,000. 256 by default.
    limit: Option<usize>,
    /// How long to wait for the first. 0 by default.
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

#[doc(hidden)]
impl From<PollRequest> for Poll {
    fn from(PollRequest { max, wait, lease }: PollRequest) -> Self {
        let (wait, lease) = (wait.unwrap_or_default().0, lease.map(|lease| lease.0));
        Self { max: max.unwrap_or(Self::new().max), wait, lease, creates: true }
    }
}

#[doc(hidden)]
impl From<Poll> for PollRequest {
    fn from(Poll { max, wait, lease, .. }: Poll) -> Self {
        Self { max: Some(max), wait: Some(Span(wait)), lease: lease.map(Length) }
    }
}

impl ReadQuery {
    pub fn new(from: Seek, poll: &Poll) -> Self {
        Self { from: Some(from), limit: Some(poll.max), wait: Some(Span(poll.wait)) }
    }

    pub fn into_parts(self) -> (Seek, Poll) {
        let poll = PollRequest { max: self.limit, wait: self.wait, lease: None };
        (self.from.unwrap_or(Seek::Start), poll.into())
    }
}

/// A message of a topic.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Event))]
pub struct EventJson<'a> {
    offset: u64,
    /// From a poll.
    #[serde(skip_serializing_if = "Option::is_none")]
    receipt: Option<Cow<'a, str>>,
    /// The body, if it is UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<Cow<'a, str>>,
    /// The body, if it is not.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    content_type: Option<Cow<'a, str>>,
    #[cfg_attr(feature = "openapi", schema(value_type = super::values::Pairs))]
    headers: Cow<'a, BTreeMap<String, String>>,
    created_at: Timestamp,
}

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (body, body_base64) = split_body(&self.body);
        let json = EventJson {
            offset: self.offset,
            receipt: (!self.receipt.is_empty()).then(|| self.receipt.as_str().into()),
            body,
            body_base64,
            content_type: self.content_type.as_deref().map(Into::into),
            headers: Cow::Borrowed(&self.headers),
            created_at: self.created_at,
        };
        json.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = EventJson::deserialize(deserializer)?;
        let body = body(json.body.map(Into::into), None, json.body_base64);
        Ok(Self {
            offset: json.offset,
            body: body.map_err(serde::de::Error::custom)?,
            content_type: json.content_type.map(Into::into),
            headers: json.headers.into_owned(),
            created_at: json.created_at,
            receipt: json.receipt.unwrap_or_default().into(),
        })
    }
}
