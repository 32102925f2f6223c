//! The JSON form of stored messages.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::body::{body, split_body};
#[cfg(feature = "openapi")]
use super::values::Pairs;
use super::values::{Attempts, Length, Span};
use crate::cause::cause_of;
use crate::{
    Attempt, Delivery, Error, JobAddress, Json, Message, Result, State, Story, Ties, Timestamp,
    Waiting,
};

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
    /// The bundle that the job is a member of.
    #[serde(skip_serializing_if = "Option::is_none")]
    bundle: Option<Cow<'a, str>>,
    /// The bundles that the job follows.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    after: Cow<'a, [String]>,
    /// From a receive over several queues: the message's queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<Cow<'a, str>>,
    /// If the message was read by its id: the result that it was acked with, or null.
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<Option<Json>>,
    /// If the message was read by its id: the latest progress, or null.
    #[serde(skip_serializing_if = "Option::is_none")]
    progress: Option<Option<Json>>,
    /// If the message was read by its id: its first attempt and its last 19.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<Attempt>>))]
    attempts: Option<Cow<'a, [Attempt]>>,
    /// The id of the job that took this one's place.
    #[serde(skip_serializing_if = "Option::is_none")]
    replaced_by: Option<Cow<'a, str>>,
    /// Where the job is now, if it has moved to a dead-letter queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    moved_to: Option<JobAddress>,
}

impl<'a> MessageJson<'a> {
    fn new(message: &'a Message, delivery: Option<&'a Delivery>) -> Self {
        let (body, body_base64) = split_body(&message.body);
        let leased = message.state == State::Leased;
        let story = message.story.as_deref();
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
            bundle: message.bundle().map(Into::into),
            after: message.after().into(),
            queue: None,
            result: story.map(|story| story.result.clone()),
            progress: story.map(|story| story.progress.clone()),
            attempts: story.map(|story| story.attempts[..].into()),
            replaced_by: message.replaced_by().map(Into::into),
            moved_to: message.moved_to().cloned(),
        }
    }

    /// Returns the JSON of a delivery that names its queue.
    pub(super) fn of_queue(queue: &'a str, delivery: &'a Delivery) -> Self {
        Self { queue: Some(queue.into()), ..Self::new(delivery, Some(delivery)) }
    }

    pub(super) fn into_queue_and_delivery(mut self) -> Result<(String, Delivery)> {
        let queue = self.queue.take().ok_or_else(|| Error::invalid("missing field `queue`"))?;
        Ok((queue.into(), self.into_delivery()?))
    }

    fn into_delivery(mut self) -> Result<Delivery> {
        let receipt =
            self.receipt.take().ok_or_else(|| Error::invalid("missing field `receipt`"))?;
        let timeout = self.timeout.map(|timeout| timeout.0);
        let is_exclusive = self.exclusive;
        Ok(Delivery {
            message: self.into_message()?,
            receipt: receipt.into(),
            timeout,
            is_exclusive,
        })
    }

    fn into_message(self) -> Result<Message> {
        let ties = Ties { bundle: self.bundle.map(Into::into), after: self.after.into() };
        let story = self.attempts.map(|attempts| Story {
            attempts: attempts.into(),
            progress: self.progress.flatten(),
            result: self.result.flatten(),
            replaced_by: self.replaced_by.map(Into::into),
            moved_to: self.moved_to,
        });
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
            ties: ties.boxed(),
            story: story.map(Box::new),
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
        MessageJson::deserialize(deserializer)?.into_delivery().map_err(serde::de::Error::custom)
    }
}
