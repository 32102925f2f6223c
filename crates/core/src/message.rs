//! Messages to send, stored messages, their states, and deliveries.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::check::{MAX_PAIRS, MAX_PAIRS_BYTES, pairs_bytes, quote};
use crate::fields::with_fields;
use crate::{Error, ErrorCode, Limit, Timestamp, Waiting};

/// The header with which TTMP marks a body that it had to encode. It is never stored.
pub(crate) const BODY_ENCODING: &str = "body-encoding";

/// A message to send. Text and bytes convert into one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct NewMessage(MessageParts);

/// The fields of a [`NewMessage`]. Users only get its setters, while millpond's crates read these.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MessageParts {
    pub body: Vec<u8>,
    pub id: Option<String>,
    pub key: Option<String>,
    pub content_type: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub priority: u32,
    pub due: Option<Due>,
    pub ttl: Option<Duration>,
    pub max_attempts: Option<Limit<u32>>,
    pub lease: Option<Limit<Duration>>,
}

/// When a message may first be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    After(Duration),
    At(Timestamp),
}

impl NewMessage {
    /// Returns a message with this body, which follows its queue's settings in all else.
    pub fn new(body: impl Into<Vec<u8>>) -> Self {
        Self(MessageParts { body: body.into(), ..Default::default() })
    }

    /// Chooses the id. While the queue knows that id, sending it again stores nothing.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self(MessageParts { id: Some(id.into()), ..self.0 })
    }

    /// Sets the key. The message is delivered after the queue's earlier messages with the same key.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self(MessageParts { key: Some(key.into()), ..self.0 })
    }

    /// Says what the body is, for the receiver.
    pub fn content_type(self, content_type: impl Into<String>) -> Self {
        Self(MessageParts { content_type: Some(content_type.into()), ..self.0 })
    }

    /// Adds a header, which is stored and delivered with the message.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let name = name.into();
        if name != BODY_ENCODING {
            self.0.headers.insert(name, value.into());
        }
        self
    }

    /// Sets the priority, from 0, the default, to 2,147,483,647. Higher goes first.
    pub fn priority(self, priority: u32) -> Self {
        Self(MessageParts { priority, ..self.0 })
    }

    /// Delays the message for this long.
    pub fn delay(self, delay: Duration) -> Self {
        Self(MessageParts { due: Some(Due::After(delay)), ..self.0 })
    }

    /// Delays the message until this time.
    pub fn deliver_at(self, time: impl Into<Timestamp>) -> Self {
        Self(MessageParts { due: Some(Due::At(time.into())), ..self.0 })
    }

    /// Starts no attempt later than this after the send. The message is then dead, as `expired`.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self(MessageParts { ttl: Some(ttl), ..self.0 })
    }

    /// Overrides the queue's `max_attempts`.
    pub fn max_attempts(self, max_attempts: impl Into<Limit<u32>>) -> Self {
        Self(MessageParts { max_attempts: Some(max_attempts.into()), ..self.0 })
    }

    /// Overrides the queue's `lease`.
    pub fn lease(self, lease: impl Into<Limit<Duration>>) -> Self {
        Self(MessageParts { lease: Some(lease.into()), ..self.0 })
    }
}

#[easy_ext::ext(NewMessageInternals)]
pub impl NewMessage {
    fn from_parts(parts: MessageParts) -> Self {
        Self(parts)
    }

    fn parts(&self) -> &MessageParts {
        &self.0
    }

    fn parts_mut(&mut self) -> &mut MessageParts {
        &mut self.0
    }

    fn into_parts(self) -> MessageParts {
        self.0
    }

    /// Returns the size of the body and the headers.
    fn bytes(&self) -> usize {
        self.0.body.len() + pairs_bytes(&self.0.headers)
    }

    /// Returns what a receiver sees of the message: body, content type, headers and priority.
    fn content(&self) -> (&[u8], Option<&str>, &BTreeMap<String, String>, u32) {
        (&self.0.body, self.0.content_type.as_deref(), &self.0.headers, self.0.priority)
    }

    /// Adds all of `headers`, or none of them if the message already has one or would pass the
    /// limits.
    fn inherit(&mut self, headers: &BTreeMap<String, String>) {
        let is_new = headers.keys().all(|name| !self.0.headers.contains_key(name));
        if is_new
            && self.0.headers.len() + headers.len() <= MAX_PAIRS
            && pairs_bytes(&self.0.headers) + pairs_bytes(headers) <= MAX_PAIRS_BYTES
        {
            self.0.headers.extend(headers.clone());
        }
    }

    fn has_id(&self) -> bool {
        self.0.id.is_some()
    }
}

macro_rules! from_bodies {
    ($($body:ty $(where $n:ident)?),*) => {$(
        impl<$(const $n: usize)?> From<$body> for NewMessage {
            fn from(body: $body) -> Self {
                Self::new(body)
            }
        }
    )*};
}

from_bodies!(&str, String, &[u8], Vec<u8>, [u8; N] where N, &[u8; N] where N);

impl From<&String> for NewMessage {
    fn from(body: &String) -> Self {
        Self::new(body.as_str())
    }
}

impl From<&Vec<u8>> for NewMessage {
    fn from(body: &Vec<u8>) -> Self {
        Self::new(body.as_slice())
    }
}

with_fields! {
    SentFields,
    /// The answer to a send.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Sent {
        /// The id that was chosen, or else a new UUIDv7.
        pub id: String,
        /// The state of the message with that id.
        pub state: State,
        /// Whether the queue already knew the id, and so stored nothing.
        pub duplicate: bool,
    }
}

/// Where a message is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Waiting for a receiver, for its key or for a limit.
    Ready,
    /// With a worker.
    Leased,
    /// Waiting for its delay or backoff to pass.
    Scheduled,
    /// Out of attempts, or expired.
    Dead,
    /// Acked.
    Done,
    /// Canceled.
    Canceled,
    /// A state from a later release.
    #[serde(other)]
    Unknown,
}

impl State {
    /// Returns whether the state is dead, done or canceled.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Dead | Self::Done | Self::Canceled)
    }

    fn name(self) -> &'static str {
        ["ready", "leased", "scheduled", "dead", "done", "canceled", "unknown"][self as usize]
    }

    /// Reads the state in a request, where a misspelt one must not pass as [`State::Unknown`].
    pub(crate) fn requested<'de, D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Self>, D::Error> {
        let name = Option::<String>::deserialize(deserializer)?;
        name.map(|name| name.parse().map_err(serde::de::Error::custom)).transpose()
    }
}

#[easy_ext::ext(StateInternals)]
pub impl State {
    /// Parses a state's name from the database. An unknown name gives `Unknown`, since a later
    /// release may have migrated the database.
    fn from_stored(name: &str) -> State {
        name.parse().unwrap_or(State::Unknown)
    }

    /// Every state that a stored message can have, in the order of listings and of the states'
    /// numbers in the journal.
    const ALL: [State; 6] =
        [Self::Ready, Self::Leased, Self::Scheduled, Self::Dead, Self::Done, Self::Canceled];
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for State {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|state| state.name().eq_ignore_ascii_case(text)).ok_or_else(
            || {
                let names = Self::ALL.map(Self::name).join(", ");
                Error::invalid(format!("{} is not a state; use one of {names}", quote(text)))
            },
        )
    }
}

with_fields! {
    MessageFields,
    /// A stored message, as it was when it was read.
    #[derive(Clone, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct Message {
        /// The message's id, which is unique in its queue.
        pub id: String,
        /// Where the message is in its life.
        pub state: State,
        /// The bytes that were sent.
        pub body: Vec<u8>,
        /// What the sender said the body is.
        pub content_type: Option<String>,
        /// The sender's headers.
        pub headers: BTreeMap<String, String>,
        /// The priority. Higher goes first.
        pub priority: u32,
        /// Messages with the same key are delivered in order.
        pub key: Option<String>,
        /// How many attempts have begun: 1 on the first delivery.
        pub attempt: u32,
        /// The most attempts allowed: the message's own limit, or else the queue's.
        pub max_attempts: Limit<u32>,
        /// The length of the current lease, or of the next one if the message is not leased.
        pub lease: Limit<Duration>,
        /// When the message was sent.
        pub created_at: Timestamp,
        /// When the message falls due, if it is scheduled.
        pub deliver_at: Option<Timestamp>,
        /// When the message's `ttl` ends.
        pub expires_at: Option<Timestamp>,
        /// Why the last attempt failed, or why the message is dead.
        pub last_error: Option<String>,
        /// When the message became done, dead or canceled.
        pub finished_at: Option<Timestamp>,
        /// The name that the receiver gave, if the message is leased.
        pub worker: Option<String>,
        /// When the attempt began, if the message is leased.
        pub leased_at: Option<Timestamp>,
        /// When the lease ends, if the message has a lease that ends.
        pub lease_expires_at: Option<Timestamp>,
        /// How often the current lease has been extended.
        pub extensions: u32,
        /// What the message waits for, if it is ready or scheduled and was read by its id.
        pub waiting: Option<Box<Waiting>>,
        /// Whether the message has been released before, which `attempt` does not show. The native
        /// API does not carry this.
        #[doc(hidden)]
        pub was_released: bool,
        /// Whether the last attempt ended with no answer, so that the message may have crashed its
        /// worker. A receive returns such a message alone.
        pub is_suspect: bool,
    }
}

#[easy_ext::ext(MessageInternals)]
pub impl Message {
    fn not_found(queue: &str, id: &str) -> Error {
        let message = format!(
            "queue {queue:?} has no message {id:?}; a finished one is removed at once, unless the \
             queue's `keep_finished` is set"
        );
        Error::new(ErrorCode::NotFound, message)
    }
}

/// A received message, and the receipt that settles it. It dereferences to the [`Message`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivery {
    /// The message.
    pub message: Message,
    /// The receipt that settles or extends this lease, and no other.
    pub receipt: String,
    /// The longest that this attempt can last.
    pub timeout: Option<Duration>,
    /// Whether the job must stop when its lease ends, because it has a key or its queue has a
    /// `concurrency`.
    pub is_exclusive: bool,
}

#[easy_ext::ext(DeliveryInternals)]
pub impl Delivery {
    fn new(message: Message, receipt: String) -> Self {
        Self { is_exclusive: message.key.is_some(), message, receipt, timeout: None }
    }

    /// Records the queue's `timeout`, and makes the job exclusive if the queue has a `concurrency`.
    fn under(mut self, timeout: Option<Duration>, has_concurrency: bool) -> Self {
        self.timeout = timeout;
        self.is_exclusive |= has_concurrency;
        self
    }

    /// Returns whether the job becomes dead if this attempt fails.
    fn is_last_attempt(&self) -> bool {
        Limit::Finite(self.attempt) >= self.max_attempts
    }

    /// A job that may have crashed its last worker must run alone. Returns how long it may wait for
    /// the worker's other jobs to end. That is short, since the wait counts against its `timeout`.
    /// Returns `None` if there is no `timeout`.
    fn longest_wait_to_be_alone(&self) -> Option<Duration> {
        self.timeout.map(|timeout| Duration::from_secs(1).min(timeout / 10))
    }
}

impl std::ops::Deref for Delivery {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}
