//! The lines of an export that hold a queue's messages and a topic's events.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::group::DEAD_LETTER_HEADERS;
use crate::internal::*;
use crate::json::values::{Attempts, Length};
use crate::{Error, Event, Limit, NewMessage, Result, State, Timestamp, check, json};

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
    /// `None` for a ready message, and for a lease that never ends.
    pub time: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    pub last_error: Option<String>,
    pub lease: Option<LeaseLine>,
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

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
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
        let message = if is_remembered { MessageParts::default() } else { message };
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
            lease_expires_at: time.filter(|_| state == State::Leased),
            finished_at: time.filter(|_| state.is_finished()),
            last_error: status.last_error,
            leased: status.lease,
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
            ("held", !self.held || (has_key && state == State::Ready)),
            ("in_line", !self.in_line || (has_key && state == State::Scheduled)),
            ("remembered", !remembered || (state.is_finished() && !has_key)),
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
        let mut message = NewMessage::from_parts(MessageParts {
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
        // A job made from a topic's failed event has `DEAD_LETTER_HEADERS` on top of the event's
        // own headers, which may already be at the limit. So the two sets are checked separately.
        let added = DEAD_LETTER_HEADERS
            .iter()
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
            last_error: self.last_error,
            lease: self.leased,
        };
        Ok((message, status))
    }
}

impl LeaseLine {
    pub fn new(
        at: Timestamp,
        length: Limit<Duration>,
        worker: Option<String>,
        extensions: u32,
    ) -> Self {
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
