//! Stored messages, their states, and deliveries.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::check::quote;
use crate::fields::with_fields;
use crate::{Attempt, Error, ErrorCode, JobAddress, Json, Limit, Story, Ties, Timestamp, Waiting};

/// The header that names the queue which a job has left for a dead-letter queue.
pub const SOURCE_HEADER: &str = "x-source-queue";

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
        /// Whether the message took the place of a waiting one. JSON leaves it out if not.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub replaced: bool,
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
    /// Waiting for its delay or backoff to pass, or for a bundle.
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
        pub(crate) ties: Option<Box<Ties>>,
        pub(crate) story: Option<Box<Story>>,
    }
}

impl Message {
    /// Returns the bundle that the job is a member of.
    pub fn bundle(&self) -> Option<&str> {
        self.ties.as_ref()?.bundle.as_deref()
    }

    /// Returns the bundles that the job follows.
    pub fn after(&self) -> &[String] {
        self.ties.as_ref().map_or(&[], |ties| &ties.after)
    }

    /// Returns the job's first attempt and its last 19, if it was read by its id.
    pub fn attempts(&self) -> &[Attempt] {
        self.story.as_ref().map_or(&[], |story| &story.attempts)
    }

    /// Returns the latest progress that a worker reported, if the job was read by its id.
    pub fn progress(&self) -> Option<&Json> {
        self.story.as_ref()?.progress.as_ref()
    }

    /// Returns the result that the job was acked with, if it was read by its id.
    pub fn result(&self) -> Option<&Json> {
        self.story.as_ref()?.result.as_ref()
    }

    /// Returns the id of the job that took this one's place, if it was read by its id.
    pub fn replaced_by(&self) -> Option<&str> {
        self.story.as_ref()?.replaced_by.as_deref()
    }

    /// Returns where the job is now, if it has moved to a dead-letter queue.
    pub fn moved_to(&self) -> Option<&JobAddress> {
        self.story.as_ref()?.moved_to.as_ref()
    }
}

#[easy_ext::ext(MessageInternals)]
pub impl Message {
    fn not_found(queue: &str, id: &str) -> Error {
        let message = format!(
            "queue {queue:?} has no message {id:?}; unless it is purged, a finished one stays as long \
             as the queue's `keep_last`, `keep_results`, `keep_finished` or `keep_dead` says"
        );
        Error::new(ErrorCode::NotFound, message)
    }

    /// Moves the name of the job's bundle out of it, which saves a copy.
    #[inline]
    fn take_bundle(&mut self) -> Option<String> {
        self.ties.take()?.bundle
    }

    /// Returns the error for retrying a message that is neither scheduled nor dead.
    fn cannot_retry(id: &str, state: State) -> Error {
        let message =
            format!("job {} is {state}; only a scheduled or a dead job can be retried", quote(id));
        Error::new(ErrorCode::InUse, message)
    }

    fn set_story(&mut self, story: Story) {
        self.story = Some(story.into());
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
    #[inline]
    fn new(message: Message, receipt: String) -> Self {
        Self { is_exclusive: message.key.is_some(), message, receipt, timeout: None }
    }

    /// Records the queue's `timeout`, and makes the job exclusive if the queue has a `concurrency`.
    #[inline]
    fn put_under(&mut self, timeout: Option<Duration>, has_concurrency: bool) {
        self.timeout = timeout;
        self.is_exclusive |= has_concurrency;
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
