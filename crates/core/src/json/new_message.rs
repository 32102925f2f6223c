//! The JSON forms of messages to send.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::body::body;
use super::values::{Attempts, Batch, Delay, Length, Names, Pairs, Span, present};
use crate::internal::*;
use crate::new_message::BODY_ENCODING;
use crate::reply::ReplyAddress;
use crate::settings::BackoffChange;
use crate::{Due, Error, JobOptions, NewMessage, Result, Timestamp};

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
            /// Overrides the queue's `timeout`.
            #[serde(skip_serializing_if = "Option::is_none")]
            timeout: Option<Length>,
            /// Overrides the queue's `backoff`. It needs both `min` and `max`.
            #[serde(skip_serializing_if = "Option::is_none")]
            backoff: Option<Box<BackoffChange>>,
            /// Makes the job a member of the bundle of this name.
            #[serde(skip_serializing_if = "Option::is_none")]
            bundle: Option<String>,
            /// Makes the job wait until all members of this bundle, or of these, are done.
            #[serde(skip_serializing_if = "Option::is_none")]
            after: Option<Names>,
            /// With `after`: the job runs however the members have ended.
            #[serde(skip_serializing_if = "Option::is_none")]
            after_any: Option<bool>,
            /// The job takes the place of one that was also sent with `replace`, has the same `key`
            /// and `task` header, and has had no attempt.
            #[serde(skip_serializing_if = "Option::is_none")]
            replace: Option<bool>,
            /// With `replace`: the longest that the job can be put off, from the first of the sends.
            #[serde(skip_serializing_if = "Option::is_none")]
            max_delay: Option<Span>,
        }

        impl $name {
            /// Moves the message's fields out.
            pub(crate) fn take_message(&mut self) -> Result<NewMessage> {
                let is_json = self.json.is_some();
                let body = body(self.body.take(), self.json.take(), self.body_base64.take())?;
                let json_type = || is_json.then(|| "application/json".into());
                let Pairs(mut headers) = self.headers.take().unwrap_or_default();
                headers.remove(BODY_ENCODING);
                let options = JobOptions {
                    dedupe_key: None,
                    timeout: self.timeout.take().map(|timeout| timeout.0),
                    backoff: self.backoff.take().map(|ends| ends.into_backoff()).transpose()?,
                    bundle: self.bundle.take(),
                    after: self.after.take().map(|names| names.0).unwrap_or_default(),
                    after_any: self.after_any.take().unwrap_or_default(),
                    replace: self.replace.take().unwrap_or_default(),
                    max_delay: self.max_delay.take().map(|length| length.0),
                };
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
                    options: options.boxed(),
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
                let options = message.options.map(|options| *options).unwrap_or_default();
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
                    timeout: options.timeout.map(Length),
                    backoff: options.backoff.map(|backoff| Box::new(backoff.into())),
                    bundle: options.bundle,
                    after: (!options.after.is_empty()).then_some(Names(options.after)),
                    after_any: options.after_any.then_some(true),
                    replace: options.replace.then_some(true),
                    max_delay: options.max_delay.map(Span),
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
