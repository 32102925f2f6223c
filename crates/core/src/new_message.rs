//! Messages to send.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::check::{MAX_PAIRS, MAX_PAIRS_BYTES, pairs_bytes};
use crate::{Backoff, JobOptions, Limit, Timestamp};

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
    pub options: Option<Box<JobOptions>>,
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

    /// Overrides the queue's `timeout`.
    pub fn timeout(self, timeout: impl Into<Limit<Duration>>) -> Self {
        self.with_options(|options| options.timeout = Some(timeout.into()))
    }

    /// Overrides the queue's `backoff`.
    pub fn backoff(self, min: Duration, max: Duration) -> Self {
        self.with_options(|options| options.backoff = Some(Backoff { min, max }))
    }

    /// Makes the job a member of a bundle, which begins with its first member.
    pub fn bundle(self, name: impl Into<String>) -> Self {
        self.with_options(|options| options.bundle = Some(name.into()))
    }

    /// Makes the job wait until all members of a bundle are done. Call it again to wait for several.
    pub fn after(self, bundle: impl Into<String>) -> Self {
        let bundle = bundle.into();
        self.with_options(|options| {
            if !options.after.contains(&bundle) {
                options.after.push(bundle);
            }
        })
    }

    /// Lets the job run however the members that it waits for have ended.
    pub fn after_any(self) -> Self {
        self.with_options(|options| options.after_any = true)
    }

    /// Makes the job take the place of one that was also sent with `replace`, has the same key and
    /// `task` header, and has had no attempt. It needs a key.
    pub fn replace(self) -> Self {
        self.with_options(|options| options.replace = true)
    }

    /// Limits how long [`Self::replace`] with a delay can put the job off, counted from the first of
    /// the sends.
    pub fn max_delay(self, max_delay: Duration) -> Self {
        self.with_options(|options| options.max_delay = Some(max_delay))
    }

    fn with_options(mut self, change: impl FnOnce(&mut JobOptions)) -> Self {
        change(self.0.options.get_or_insert_default());
        self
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

    /// Sets the deduplication key. For the queue's `dedupe_window` from the first send with this key,
    /// another stores nothing, whatever has become of the first. It is answered as a duplicate that
    /// is done, with the first one's id. The ids of messages that have such a key rise in the order of
    /// sending, as long as the clock does not step back.
    fn dedupe_key(self, key: impl Into<String>) -> Self {
        self.with_options(|options| options.dedupe_key = Some(key.into()))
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

    fn options(&self) -> &JobOptions {
        self.0.options.as_deref().unwrap_or(JobOptions::NONE)
    }

    fn chosen_id(&self) -> Option<&str> {
        self.0.id.as_deref()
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
