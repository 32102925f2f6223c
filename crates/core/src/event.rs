//! The messages of a topic as readers get them, and their JSON.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::fields::with_fields;
use crate::json::body::{body, split_body};
use crate::{Result, Timestamp};

with_fields! {
    EventFields,
    /// A message of a topic.
    #[derive(Clone, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct Event {
        /// The message's position in the topic.
        pub offset: u64,
        /// The bytes that were published.
        pub body: Vec<u8>,
        /// What the publisher said the body is.
        pub content_type: Option<String>,
        /// The publisher's headers.
        pub headers: BTreeMap<String, String>,
        /// When the message was published. This is never earlier than for the message before it.
        pub created_at: Timestamp,
        /// The receipt that settles the message, from a poll. From a read it is empty.
        pub receipt: String,
        /// The number of the group's attempt at the message, from 1. From a read it is 0.
        pub attempt: u32,
    }
}

with_fields! {
    EventsFields,
    /// The answer to a poll or a read.
    #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Events {
        /// The messages, in the order of their offsets.
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<EventJson>))]
        pub messages: Vec<Event>,
        /// How many messages were missed, because they were no longer retained.
        pub skipped: u64,
        /// The offset at which to continue reading. Only a read returns it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub next: Option<u64>,
    }
}

/// A message of a topic.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Event))]
pub struct EventJson<'a> {
    offset: u64,
    /// The receipt that settles the message. Only a poll returns one.
    #[serde(skip_serializing_if = "Option::is_none")]
    receipt: Option<Cow<'a, str>>,
    /// The number of the group's attempt at the message, from 1. Only a poll returns it.
    #[serde(skip_serializing_if = "Option::is_none")]
    attempt: Option<u32>,
    /// The body, if it is UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<Cow<'a, str>>,
    /// The body in base64, if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    content_type: Option<Cow<'a, str>>,
    #[cfg_attr(feature = "openapi", schema(value_type = crate::json::values::Pairs))]
    headers: Cow<'a, BTreeMap<String, String>>,
    created_at: Timestamp,
}

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (body, body_base64) = split_body(&self.body);
        let json = EventJson {
            offset: self.offset,
            receipt: (!self.receipt.is_empty()).then(|| self.receipt.as_str().into()),
            attempt: (self.attempt > 0).then_some(self.attempt),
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
            attempt: json.attempt.unwrap_or_default(),
        })
    }
}
