//! What memory holds of a message, on its way to being joined with its record.

use std::sync::Arc;
use std::time::Duration;

use super::codec::read_event;
use super::entry::{Entry, Flags};
use super::fields::Malformed;
use super::record::{Lease, Location, Record};
use crate::{Event, Limit, Message, Settings, State, Timestamp};

/// A message that still lacks what only its record holds, so that the record can be read outside
/// the machine's lock.
pub struct Unread {
    pub location: Location,
    state: State,
    flags: Flags,
    priority: u32,
    attempt: u32,
    max_attempts: Limit<u32>,
    lease_length: Limit<Duration>,
    time: Timestamp,
    expires_at: Option<Timestamp>,
    lease: Option<Arc<Lease>>,
    error: Option<Arc<str>>,
}

impl Unread {
    #[inline]
    pub(super) fn of(entry: &Entry, settings: &Settings) -> Self {
        Self {
            location: entry.location,
            state: entry.state,
            flags: entry.flags,
            priority: entry.priority,
            attempt: entry.attempts(),
            max_attempts: entry.terms().max_attempts.unwrap_or(settings.max_attempts),
            lease_length: entry.lease_length(settings.lease),
            time: entry.time(),
            expires_at: entry.expires_at(),
            lease: entry.lease().cloned(),
            error: entry.error().cloned(),
        }
    }

    #[inline]
    pub fn read(&self, record: &[u8]) -> Result<Message, Malformed> {
        let (Record::Stored { id, key, .. }, content) = Record::decode(record)? else {
            return Err(Malformed);
        };
        let Event { created_at, content_type, headers, body, .. } = read_event(0, content)?;
        let (state, lease) = (self.state, self.lease.as_deref());
        let time_if = |applies: bool| self.time.unless_never().filter(|_| applies);
        Ok(Message {
            id: id.to_text(),
            state,
            body,
            content_type,
            headers,
            priority: self.priority,
            key: key.map(Into::into),
            attempt: self.attempt,
            max_attempts: self.max_attempts,
            lease: self.lease_length,
            created_at,
            deliver_at: time_if(state == State::Scheduled),
            expires_at: self.expires_at,
            last_error: self.error.as_deref().map(Into::into),
            finished_at: time_if(state.is_finished()),
            worker: lease.and_then(|lease| lease.worker.as_deref()).map(Into::into),
            leased_at: lease.map(|lease| lease.leased_at),
            lease_expires_at: time_if(state == State::Leased),
            extensions: lease.map_or(0, |lease| lease.extensions),
            waiting: None,
            was_released: self.flags.has(Flags::RELEASED),
        })
    }
}
