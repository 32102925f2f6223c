//! The lines of an export that hold a queue's messages and a topic's events.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::Following;
use crate::group::DEAD_LETTER_HEADERS;
use crate::internal::*;
use crate::json::values::{Attempts, Length};
use crate::settings::BackoffChange;
use crate::{
    Attempt, Error, Event, JobOptions, Json, KEPT_ATTEMPTS, Limit, NewMessage, Result,
    SOURCE_HEADER, State, Story, Timestamp, check, json,
};

/// The longest body that is exported as text. A larger one is written as base64, since JSON's
/// escapes can make text six times as long.
const LONGEST_TEXT: usize = 8 << 20;

/// A message's progress through its queue. Together with what was sent, it is all that an export
/// needs to restore the message.
#[derive(Clone)]
pub struct ExportedStatus {
    pub state: State,
    /// Whether the message has been removed, and only its id is kept, to detect duplicates.
    pub is_remembered: bool,
    /// Whether the message is ready, but cannot be delivered until earlier ones with its key
    /// finish.
    pub is_held: bool,
    /// Whether the message has joined its key's line: the order in which messages with that key are
    /// delivered. An import rebuilds each line in the order in which the export lists the messages.
    pub is_in_line: bool,
    /// Whether the message's last attempt got no answer. It may have crashed its worker, so it is
    /// delivered alone.
    pub is_suspect: bool,
    pub attempt: u32,
    pub created_at: Timestamp,
    /// When a scheduled message falls due, a lease ends, or a finished message finished. It is
    /// `None` for a ready message, and for a lease that never ends. For a follower that waits, it is
    /// the earliest time at which it may run.
    pub time: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    /// When the queue's `ttl` began to count, if `expires_at` comes from that.
    pub ttl_from: Option<Timestamp>,
    pub last_error: Option<String>,
    pub lease: Option<LeaseLine>,
    /// What the job remembers, apart from an attempt that is running.
    pub story: Story,
    pub links: ExportedLinks,
}

/// How far a message has got with what its [`JobOptions`] ask for.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ExportedLinks {
    /// The `position` of its member's line, if its bundle is in the export.
    pub position: Option<u64>,
    /// Whether it has moved to a dead-letter queue, and so is dead to its bundle.
    pub is_dead_letter: bool,
    pub following: Following,
    /// When the first of the jobs that it has replaced was sent, if it can be replaced itself.
    pub replacing_since: Option<Timestamp>,
}

/// The lease of a leased message, as an export writes it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeaseLine {
    pub at: Timestamp,
    pub length: Length,
    pub worker: Option<String>,
    pub extensions: u32,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Defines the struct of a line. The fields after the semicolon are left out of the JSON while they
/// have their default values.
macro_rules! sparse {
    ($name:ident { $($field:ident: $type:ty),*; $($optional:ident: $optional_type:ty),* $(,)? }) => {
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $(pub $field: $type,)*
            $(#[serde(default, skip_serializing_if = "is_default")] pub(crate) $optional: $optional_type,)*
        }
    };
}

sparse! {
    MessageLine {
        queue: String, id: String, state: State;
        remembered: bool, held: bool, in_line: bool, suspect: bool, body: Option<String>, body_base64: Option<String>,
        content_type: Option<String>, headers: BTreeMap<String, String>, priority: u32, key: Option<String>,
        attempt: u32, max_attempts: Option<Attempts>, lease: Option<Length>, created_at: Option<Timestamp>,
        deliver_at: Option<Timestamp>, expires_at: Option<Timestamp>, lease_expires_at: Option<Timestamp>,
        finished_at: Option<Timestamp>, last_error: Option<String>, leased: Option<LeaseLine>,
        timeout: Option<Length>, backoff: Option<BackoffChange>, bundle: Option<String>, position: Option<u64>,
        dead_letter: bool, after: Vec<String>, after_any: bool, following: Following,
        replacing_since: Option<Timestamp>, attempts: Vec<Attempt>, progress: Option<Json>,
        result: Option<Json>, replaced_by: Option<String>, ttl_from: Option<Timestamp>,
    }
}

sparse! {
    EventLine {
        topic: String, offset: u64, created_at: Timestamp;
        body: Option<String>, body_base64: Option<String>, content_type: Option<String>,
        headers: BTreeMap<String, String>,
    }
}

/// Returns the `body` and `body_base64` fields for a body. Exactly one of them is set.
fn write_body(body: Vec<u8>) -> (Option<String>, Option<String>) {
    match String::from_utf8(body) {
        Ok(text) if text.len() <= LONGEST_TEXT => (Some(text), None),
        other => {
            (None, Some(BASE64_STANDARD.encode(other.map_or_else(|e| e.into_bytes(), Into::into))))
        }
    }
}

impl MessageLine {
    /// Builds the line for a stored message. `message` must have its id. Its `due` and `ttl` are
    /// ignored, since the times come from `status`.
    pub fn new(queue: &str, message: NewMessage, status: ExportedStatus) -> Self {
        let ExportedStatus { state, is_remembered, time, .. } = status;
        let message = message.into_parts();
        let id = message.id.clone().unwrap_or_default();
        let mut options = message.options.clone().unwrap_or_default();
        let (mut story, mut links) = (status.story, status.links);
        // A job that is only remembered by its id keeps its place in its bundle, so that sending
        // the member again counts as a duplicate. Its other options and its story are dropped.
        let message = if is_remembered {
            *options = JobOptions { bundle: options.bundle, ..JobOptions::default() };
            links = ExportedLinks { position: links.position, ..ExportedLinks::default() };
            story = Story::default();
            MessageParts::default()
        } else {
            message
        };
        let is_kept = !is_remembered;
        let (body, body_base64) = if is_kept { write_body(message.body) } else { (None, None) };
        Self {
            queue: queue.into(),
            id,
            state,
            remembered: is_remembered,
            held: status.is_held,
            // Only a scheduled message needs the flag. A ready or leased one with a key is always
            // in its key's delivery order, and a finished one never is.
            in_line: status.is_in_line && state == State::Scheduled,
            suspect: status.is_suspect && !state.is_finished(),
            body,
            body_base64,
            content_type: message.content_type,
            headers: message.headers,
            priority: message.priority,
            key: message.key,
            attempt: if is_kept { status.attempt } else { 0 },
            max_attempts: message.max_attempts.map(Attempts),
            lease: message.lease.map(Length),
            created_at: is_kept.then_some(status.created_at),
            deliver_at: time.filter(|_| state == State::Scheduled),
            expires_at: status.expires_at,
            ttl_from: status.expires_at.and(status.ttl_from),
            lease_expires_at: time.filter(|_| state == State::Leased),
            finished_at: time.filter(|_| state.is_finished()),
            last_error: status.last_error.filter(|_| is_kept),
            leased: status.lease,
            timeout: options.timeout.map(Length),
            backoff: options.backoff.map(Into::into),
            bundle: options.bundle,
            position: links.position,
            dead_letter: links.is_dead_letter,
            after: options.after,
            after_any: options.after_any,
            following: links.following,
            replacing_since: links.replacing_since,
            attempts: story.attempts,
            progress: story.progress,
            result: story.result,
            replaced_by: story.replaced_by,
        }
    }

    /// Splits the line into the message and its progress. It refuses a line that no engine could
    /// have written.
    pub fn into_parts(self) -> Result<(NewMessage, ExportedStatus)> {
        let Self { state, remembered, .. } = self;
        let has_key = self.key.is_some();
        let rules = [
            ("state", state != State::Unknown),
            ("deliver_at", self.deliver_at.is_some() == (state == State::Scheduled)),
            ("finished_at", self.finished_at.is_some() == state.is_finished()),
            ("leased", self.leased.is_some() == (state == State::Leased)),
            ("lease_expires_at", self.lease_expires_at.is_none() || state == State::Leased),
            (
                "attempt",
                self.attempt <= crate::check::MAX_IMPORTED_COUNT
                    && (self.attempt > 0 || state != State::Leased),
            ),
            ("ttl_from", self.ttl_from.is_none() || self.expires_at.is_some()),
            ("held", !self.held || (has_key && state == State::Ready)),
            ("in_line", !self.in_line || (has_key && state == State::Scheduled)),
            ("remembered", !remembered || (state.is_finished() && !has_key)),
            (
                "position",
                self.position.is_none_or(|at| at <= check::MAX_COUNT && self.bundle.is_some()),
            ),
            (
                "following",
                self.following == Following::Released
                    || (!self.after.is_empty() && matches!(state, State::Scheduled | State::Dead)),
            ),
            ("replacing_since", self.replacing_since.is_none() || (has_key && self.attempt == 0)),
            (
                "attempts",
                self.attempts.len() <= KEPT_ATTEMPTS && self.attempts.iter().all(has_ended),
            ),
            ("result", self.result.is_none() || state == State::Done),
            ("created_at", self.created_at.is_some() || remembered),
            (
                "last_error",
                self.last_error.as_ref().map_or(state != State::Dead || remembered, |error| {
                    error.len() <= 3 * check::MAX_ERROR_BYTES
                }),
            ),
        ];
        if let Some((field, _)) = rules.into_iter().find(|(_, holds)| !holds) {
            return Err(Error::invalid(format!(
                "`{field}` is missing or wrong, for a message that is {state}"
            )));
        }
        if let Some(lease) = &self.leased {
            check::positive("length", Some(lease.length.0))?;
            if let Some(worker) = &lease.worker {
                check::name("worker name", worker)?;
            }
        }
        check::result(self.result.as_ref())?;
        check::progress(self.progress.as_ref())?;
        let workers = self.attempts.iter().filter_map(|attempt| attempt.worker.as_ref());
        workers.chain(&self.replaced_by).try_for_each(|name| check::name("name", name))?;
        let options = JobOptions {
            timeout: self.timeout.map(|timeout| timeout.0),
            backoff: self.backoff.map(BackoffChange::into_backoff).transpose()?,
            bundle: self.bundle,
            after: self.after,
            after_any: self.after_any,
            replace: self.replacing_since.is_some(),
            ..JobOptions::default()
        };
        let mut message = NewMessage::from_parts(MessageParts {
            options: options.boxed(),
            body: if remembered {
                Vec::new()
            } else {
                json::body::body(self.body, None, self.body_base64)?
            },
            id: Some(self.id),
            key: self.key,
            content_type: self.content_type,
            headers: self.headers,
            priority: self.priority,
            max_attempts: self.max_attempts.map(|attempts| attempts.0),
            lease: self.lease.map(|lease| lease.0),
            ..NewMessage::default().into_parts()
        });
        // A dead letter has headers about its source on top of its own, which may already be at the
        // limit. So the two sets are checked separately.
        let added = DEAD_LETTER_HEADERS
            .iter()
            .chain([&SOURCE_HEADER])
            .filter_map(|name| message.parts_mut().headers.remove_entry(*name));
        let mut added = added.collect();
        check::pairs("header", &added)?;
        check::message(&message)?;
        message.parts_mut().headers.append(&mut added);
        check::body_size(message.parts().body.len(), check::MAX_BATCH_BYTES)?;
        let status = ExportedStatus {
            state,
            is_remembered: remembered,
            is_held: self.held,
            is_in_line: self.in_line || (has_key && matches!(state, State::Ready | State::Leased)),
            is_suspect: self.suspect,
            attempt: self.attempt,
            created_at: self.created_at.unwrap_or_default(),
            time: self.deliver_at.or(self.lease_expires_at).or(self.finished_at),
            expires_at: self.expires_at,
            ttl_from: self.ttl_from,
            last_error: self.last_error,
            lease: self.leased,
            story: Story {
                attempts: self.attempts,
                progress: self.progress,
                result: self.result,
                replaced_by: self.replaced_by,
                moved_to: None,
            },
            links: ExportedLinks {
                position: self.position,
                is_dead_letter: self.dead_letter,
                following: self.following,
                replacing_since: self.replacing_since,
            },
        };
        Ok((message, status))
    }
}

/// Returns whether an attempt is one that an engine could have stored: it has ended, in a way that
/// this release knows, and its error is of a size that was accepted.
fn has_ended(attempt: &Attempt) -> bool {
    attempt.ended_at.is_some()
        && attempt.outcome.is_some_and(|outcome| outcome != crate::AttemptOutcome::Unknown)
        && attempt.error.as_ref().is_none_or(|error| error.len() <= 3 * check::MAX_ERROR_BYTES)
}

impl LeaseLine {
    pub fn new(
        at: Timestamp,
        length: Limit<Duration>,
        worker: Option<String>,
        extensions: u32,
    ) -> Self {
        // An import refuses a lease of 0, which a receive can take. It has ended either way.
        let length = length.max(Duration::from_millis(1).into());
        Self { at, length: Length(length), worker, extensions }
    }
}

impl EventLine {
    pub fn new(
        topic: &str,
        Event { offset, created_at, body, content_type, headers, .. }: Event,
    ) -> Self {
        let (body, body_base64) = write_body(body);
        Self { topic: topic.into(), offset, created_at, body, body_base64, content_type, headers }
    }

    pub fn into_message(self) -> Result<NewMessage> {
        let content_type = self.content_type;
        let headers = self.headers;
        let message = NewMessage::from_parts(MessageParts {
            content_type,
            headers,
            ..NewMessage::new(json::body::body(self.body, None, self.body_base64)?).into_parts()
        });
        check::body_size(message.parts().body.len(), check::MAX_BATCH_BYTES)?;
        check::message(&message).map(|()| message)
    }
}
