//! The JSON forms of messages to send and of stored messages.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::body::{body, split_body};
use super::values::{Attempts, Batch, Delay, Length, Pairs, Span, present};
use crate::cause::cause_of;
use crate::internal::*;
use crate::message::BODY_ENCODING;
use crate::reply::ReplyAddress;
use crate::{Delivery, Due, Error, Message, NewMessage, Result, State, Timestamp, Waiting};

/// Defines a request that has a new message's fields, and `$extra` ones. Serde's `flatten` would
/// lose both the raw `json` and the refusal of unknown fields.
macro_rules! with_message_fields {
    ($(#[$meta:meta])* $name:ident { $($extra:tt)* }) => {
        #[derive(Default, Serialize, Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[serde(deny_unknown_fields, expecting = r#"a message such as {"body":"hello"}"#)]
        $(#[$meta])*
        pub struct $name {
            $($extra)*
            /// The body as text. Give one of `body`, `json` and `body_base64`.
            #[serde(skip_serializing_if = "Option::is_none")]
            body: Option<String>,
            /// The body as any JSON value, stored as written.
            #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
            #[cfg_attr(feature = "openapi", schema(value_type = Option<serde_json::Value>))]
            json: Option<Box<RawValue>>,
            /// The body as bytes.
            #[serde(skip_serializing_if = "Option::is_none")]
            body_base64: Option<String>,
            /// While the queue knows this id, sending it again stores nothing.
            #[serde(skip_serializing_if = "Option::is_none")]
            id: Option<String>,
            /// Messages with the same key are delivered in order.
            #[serde(skip_serializing_if = "Option::is_none")]
            key: Option<String>,
            /// The body's media type. With `json`, it is `application/json` by default.
            #[serde(skip_serializing_if = "Option::is_none")]
            content_type: Option<String>,
            #[serde(skip_serializing_if = "Option::is_none")]
            headers: Option<Pairs>,
            /// The priority, from 0 to 2147483647. Higher goes first.
            #[serde(skip_serializing_if = "Option::is_none")]
            priority: Option<i64>,
            /// Delays the message for this long.
            #[serde(skip_serializing_if = "Option::is_none")]
            delay: Option<Delay>,
            /// Delays the message until this time.
            #[serde(skip_serializing_if = "Option::is_none")]
            deliver_at: Option<Timestamp>,
            /// No attempt starts later than this after the send.
            #[serde(skip_serializing_if = "Option::is_none")]
            ttl: Option<Span>,
            /// Overrides the queue's `max_attempts`.
            #[serde(skip_serializing_if = "Option::is_none")]
            max_attempts: Option<Attempts>,
            /// Overrides the queue's `lease`.
            #[serde(skip_serializing_if = "Option::is_none")]
            lease: Option<Length>,
        }

        impl $name {
            /// Moves the message's fields out.
            pub(crate) fn take_message(&mut self) -> Result<NewMessage> {
                let is_json = self.json.is_some();
                let body = body(self.body.take(), self.json.take(), self.body_base64.take())?;
                let json_type = || is_json.then(|| "application/json".into());
                let Pairs(mut headers) = self.headers.take().unwrap_or_default();
                headers.remove(BODY_ENCODING);
                Ok(NewMessage::from_parts(MessageParts {
                    body,
                    id: self.id.take(),
                    key: self.key.take(),
                    content_type: self.content_type.take().or_else(json_type),
                    headers,
                    priority: priority(self.priority.take())?,
                    due: due(self.delay.take(), self.deliver_at.take())?,
                    ttl: self.ttl.take().map(|ttl| ttl.0),
                    max_attempts: self.max_attempts.take().map(|attempts| attempts.0),
                    lease: self.lease.take().map(|lease| lease.0),
                }))
            }

            #[allow(clippy::needless_update, reason = "only some of these have extra fields")]
            pub fn of(message: NewMessage) -> Self {
                let message = message.into_parts();
                let (body, body_base64) = match String::from_utf8(message.body) {
                    Ok(text) => (Some(text), None),
                    Err(binary) => (None, Some(BASE64_STANDARD.encode(binary.as_bytes()))),
                };
                let (delay, deliver_at) = match message.due {
                    Some(Due::After(delay)) => (Some(Delay(delay)), None),
                    Some(Due::At(time)) => (None, Some(time)),
                    None => (None, None),
                };
                Self {
                    body,
                    json: None,
                    body_base64,
                    id: message.id,
                    key: message.key,
                    content_type: message.content_type,
                    headers: (!message.headers.is_empty()).then_some(Pairs(message.headers)),
                    priority: (message.priority > 0).then_some(message.priority.into()),
                    delay,
                    deliver_at,
                    ttl: message.ttl.map(Span),
                    max_attempts: message.max_attempts.map(Attempts),
                    lease: message.lease.map(Length),
                    ..Self::default()
                }
            }
        }
    };
}

with_message_fields! {
    /// A message to send.
    #[cfg_attr(feature = "openapi", schema(as = NewMessage))]
    NewMessageJson {}
}

with_message_fields! {
    /// A batch in `messages`, or else the fields of one message.
    #[cfg_attr(feature = "openapi", schema(example = json!({"body": "hello"})))]
    SendRequest {
        #[serde(skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<NewMessageJson>>))]
        messages: Option<Batch<NewMessageJson>>,
    }
}

with_message_fields! {
    /// A message to send, and its queue.
    CommitSend {
        pub(super) queue: String,
    }
}

with_message_fields! {
    /// A reply to a request. It takes a body, a `content_type` and `headers`. The fields that apply
    /// only to queues are refused.
    ReplyRequest {
        /// The `reply-to` header of the request.
        to: String,
    }
}

impl ReplyRequest {
    pub fn new(to: ReplyAddress, message: NewMessage) -> Self {
        Self { to: to.to_string(), ..Self::of(message) }
    }

    pub fn into_parts(mut self) -> Result<(String, NewMessage)> {
        self.take_message().map(|message| (self.to, message))
    }
}

impl SendRequest {
    pub fn new(messages: Vec<NewMessage>) -> Self {
        let messages = messages.into_iter().map(NewMessageJson::of).collect();
        Self { messages: Some(Batch(messages)), ..Self::default() }
    }

    pub fn into_messages(mut self) -> Result<Vec<NewMessage>> {
        let Some(Batch(batch)) = self.messages.take() else {
            return Ok(vec![self.take_message()?]);
        };
        if serde_json::to_vec(&self).is_ok_and(|rest| rest != b"{}") {
            return Err(Error::invalid(
                "`messages` cannot stand beside a message's fields; move them into each message",
            ));
        }
        let count = batch.len();
        let batch = batch.into_iter().enumerate();
        batch.map(|(index, mut new)| new.take_message().map_err(|e| e.at(index, count))).collect()
    }
}

fn priority(given: Option<i64>) -> Result<u32> {
    let priority = given.unwrap_or(0);
    let valid = i32::try_from(priority).ok().and_then(|priority| u32::try_from(priority).ok());
    valid.ok_or_else(|| crate::check::bad_priority(priority))
}

fn due(delay: Option<Delay>, deliver_at: Option<Timestamp>) -> Result<Option<Due>> {
    if delay.is_some() && deliver_at.is_some() {
        return Err(Error::invalid("a message takes `delay` or `deliver_at`, not both"));
    }
    Ok(delay.map(|delay| Due::After(delay.0)).or(deliver_at.map(Due::At)))
}

/// A stored message. The lease's fields appear while it is leased, and `receipt` from a receive.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Message))]
pub struct MessageJson<'a> {
    id: Cow<'a, str>,
    state: State,
    /// The body, if it is UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<Cow<'a, str>>,
    /// The body in base64, if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    content_type: Option<Cow<'a, str>>,
    #[cfg_attr(feature = "openapi", schema(value_type = Pairs))]
    headers: Cow<'a, BTreeMap<String, String>>,
    priority: u32,
    key: Option<Cow<'a, str>>,
    /// How many attempts have begun: 1 on the first delivery.
    attempt: u32,
    max_attempts: Attempts,
    lease: Length,
    created_at: Timestamp,
    /// When the message falls due, if it is scheduled.
    #[serde(skip_serializing_if = "Option::is_none")]
    deliver_at: Option<Timestamp>,
    /// When the message's `ttl` ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<Timestamp>,
    last_error: Option<Cow<'a, str>>,
    /// The line of `last_error` that names the cause, if the error has several lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<Cow<'a, str>>,
    finished_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    worker: Option<Option<Cow<'a, str>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    leased_at: Option<Timestamp>,
    /// When the lease ends, or null if it never does.
    #[serde(skip_serializing_if = "Option::is_none")]
    lease_expires_at: Option<Option<Timestamp>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extensions: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    receipt: Option<Cow<'a, str>>,
    /// From a receive: the longest that the attempt can last, if there is a limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    timeout: Option<Span>,
    /// From a receive: true if the message has a key, or its queue has a `concurrency`. A worker
    /// must stop such a job when its lease ends.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    exclusive: bool,
    /// True if the last attempt ended with no answer, and so may have crashed its worker. A receive
    /// returns such a message alone, and a worker should run it alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    suspect: bool,
    /// What the message waits for, if it is ready or scheduled and was read by its id.
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting: Option<Box<Waiting>>,
}

impl<'a> MessageJson<'a> {
    fn new(message: &'a Message, delivery: Option<&'a Delivery>) -> Self {
        let (body, body_base64) = split_body(&message.body);
        let leased = message.state == State::Leased;
        Self {
            id: message.id.as_str().into(),
            state: message.state,
            body,
            body_base64,
            content_type: message.content_type.as_deref().map(Into::into),
            headers: Cow::Borrowed(&message.headers),
            priority: message.priority,
            key: message.key.as_deref().map(Into::into),
            attempt: message.attempt,
            max_attempts: Attempts(message.max_attempts),
            lease: Length(message.lease),
            created_at: message.created_at,
            deliver_at: message.deliver_at,
            expires_at: message.expires_at,
            last_error: message.last_error.as_deref().map(Into::into),
            cause: message
                .last_error
                .as_deref()
                .filter(|error| error.contains('\n'))
                .map(|error| cause_of(error).into()),
            finished_at: message.finished_at,
            worker: leased.then(|| message.worker.as_deref().map(Into::into)),
            leased_at: message.leased_at,
            lease_expires_at: leased.then_some(message.lease_expires_at),
            extensions: leased.then_some(message.extensions),
            receipt: delivery.map(|delivery| delivery.receipt.as_str().into()),
            timeout: delivery.and_then(|delivery| delivery.timeout).map(Span),
            exclusive: delivery.is_some_and(|delivery| delivery.is_exclusive),
            suspect: message.is_suspect,
            waiting: message.waiting.clone(),
        }
    }

    fn into_message(self) -> Result<Message> {
        Ok(Message {
            id: self.id.into(),
            state: self.state,
            body: body(self.body.map(Into::into), None, self.body_base64)?,
            content_type: self.content_type.map(Into::into),
            headers: self.headers.into_owned(),
            priority: self.priority,
            key: self.key.map(Into::into),
            attempt: self.attempt,
            max_attempts: self.max_attempts.0,
            lease: self.lease.0,
            created_at: self.created_at,
            deliver_at: self.deliver_at,
            expires_at: self.expires_at,
            last_error: self.last_error.map(Into::into),
            finished_at: self.finished_at,
            worker: self.worker.flatten().map(Into::into),
            leased_at: self.leased_at,
            lease_expires_at: self.lease_expires_at.flatten(),
            extensions: self.extensions.unwrap_or(0),
            waiting: self.waiting,
            was_released: false,
            is_suspect: self.suspect,
        })
    }
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        MessageJson::new(self, None).serialize(serializer)
    }
}

impl Serialize for Delivery {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        MessageJson::new(self, Some(self)).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        MessageJson::deserialize(deserializer)?.into_message().map_err(serde::de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Delivery {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde::de::Error;
        let mut json = MessageJson::deserialize(deserializer)?;
        let receipt = json.receipt.take().ok_or_else(|| D::Error::missing_field("receipt"))?.into();
        let timeout = json.timeout.map(|timeout| timeout.0);
        let is_exclusive = json.exclusive;
        Ok(Self {
            message: json.into_message().map_err(D::Error::custom)?,
            receipt,
            timeout,
            is_exclusive,
        })
    }
}
