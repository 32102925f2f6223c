//! Builds a [`Message`] in two steps: from memory under the lock, and then from its record outside
//! it.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Event, Limit, Message, Result, Settings, State, Ties, Timestamp};

use crate::Machine;
use crate::journal::codec::read_event;
use crate::journal::fields::Malformed;
use crate::journal::links::{Links, Membership};
use crate::journal::numbers::{Id, Identity, Slot};
use crate::journal::record::{Flags, Lease, Location, Record};

/// The journal's records, as the engine reads them outside the machine's lock.
pub trait Records {
    /// Passes the record `at` a location to `read`.
    fn decode<T>(
        &self,
        at: Location,
        read: impl FnOnce(&[u8]) -> Result<T, Malformed>,
    ) -> Result<T>;

    /// Reads the error whose record is `at` a location, if there is one.
    #[inline]
    fn error(&self, at: Option<Location>) -> Result<Option<String>> {
        let text = |record: &[u8]| Ok(Record::decode(record)?.0.error().ok_or(Malformed)?.1.into());
        at.map(|at| self.decode(at, text)).transpose()
    }
}

/// A message whose record has not been read yet. It has a copy of all that memory holds, so that
/// the record can be read outside the machine's lock.
pub struct Unread {
    pub location: Location,
    /// The location of the record that holds the message's last error.
    pub error_at: Option<Location>,
    generated_id: Option<Identity>,
    state: State,
    flags: Flags,
    priority: u32,
    attempt: u32,
    max_attempts: Limit<u32>,
    lease_length: Limit<Duration>,
    time: Timestamp,
    expires_at: Option<Timestamp>,
    lease: Option<Arc<Lease>>,
}

impl Machine {
    pub(crate) fn unread(&self, slot: Slot) -> Unread {
        self.unread_with(slot, self.settings_of(slot))
    }

    /// Does what [`Self::unread`] does, for a caller that looks up the queue's settings once for
    /// many messages.
    #[inline(always)]
    pub(crate) fn unread_with(&self, slot: Slot, settings: &Settings) -> Unread {
        let entry = &self.entries[slot];
        Unread {
            location: entry.location,
            error_at: self.error_location(slot),
            generated_id: entry.generated_id(slot),
            state: entry.state,
            flags: entry.flags,
            priority: entry.priority,
            attempt: entry.attempts(),
            max_attempts: entry.overrides().max_attempts.unwrap_or(settings.max_attempts),
            lease_length: entry.lease_length(settings.lease),
            time: self.shown_time(slot),
            expires_at: entry.expires_at(),
            lease: entry.lease().cloned(),
        }
    }
}

impl Unread {
    /// Returns the locations of the records that are needed to read the message.
    pub fn locations(&self) -> impl Iterator<Item = Location> + use<> {
        std::iter::once(self.location).chain(self.error_at)
    }

    #[inline]
    pub fn read(&self, records: &impl Records) -> Result<Message> {
        let error = records.error(self.error_at)?;
        records.decode(self.location, |record| self.build(record, error))
    }

    /// Builds the message. `record` is the record at `location`, and `last_error` the text at
    /// `error_at`.
    #[inline]
    fn build(&self, record: &[u8], last_error: Option<String>) -> Result<Message, Malformed> {
        let (Record::Stored { id, key, member, links, .. }, content) = Record::decode(record)?
        else {
            return Err(Malformed);
        };
        let Event { created_at, content_type, headers, body, .. } = read_event(0, content)?;
        let state = self.state;
        let lease = self.lease.as_deref();
        let time_if = |applies: bool| self.time.unless_never().filter(|_| applies);
        Ok(MessageFields {
            id: self.generated_id.map_or(id, Id::Generated).to_text(),
            state,
            body,
            content_type,
            headers,
            priority: self.priority,
            // The trace of a job that has moved loses its key when it is copied.
            key: key.filter(|_| !self.flags.has(Flags::REMEMBERED)).map(Into::into),
            attempt: self.attempt,
            max_attempts: self.max_attempts,
            lease: self.lease_length,
            created_at,
            deliver_at: time_if(state == State::Scheduled),
            expires_at: self.expires_at,
            last_error,
            finished_at: time_if(state.is_finished()),
            worker: lease.and_then(|lease| lease.worker.as_deref()).map(Into::into),
            leased_at: lease.map(|lease| lease.leased_at),
            lease_expires_at: time_if(state == State::Leased),
            extensions: lease.map_or(0, |lease| lease.extensions),
            waiting: None,
            was_released: self.flags.has(Flags::RELEASED),
            is_suspect: self.flags.has(Flags::UNANSWERED) && !state.is_finished(),
            ties: (member.is_some() || links.is_some())
                .then(|| ties_of(member, links.as_deref()).boxed())
                .flatten(),
            story: None,
        }
        .build())
    }
}

pub fn ties_of(member: Option<(Membership, &str)>, links: Option<&Links>) -> Ties {
    let after = links.into_iter().flat_map(Links::followed);
    Ties {
        bundle: member.map(|(_, name)| name.into()),
        after: after.map(|bundle| bundle.name.to_string()).collect(),
    }
}
