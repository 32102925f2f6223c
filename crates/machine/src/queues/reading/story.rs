//! Builds a job's [`Story`] in two steps: from memory under the lock, and then from its records
//! outside it.

use std::sync::Arc;

use millpond_core::internal::*;
use millpond_core::{AttemptOutcome, Result, State, Story, Timestamp};

use super::unread::Records;
use crate::Machine;
use crate::journal::fields::Malformed;
use crate::journal::numbers::Slot;
use crate::journal::record::{Lease, Location, Record};

/// A story whose records have not been read yet.
#[derive(Default, PartialEq)]
pub struct UnreadStory {
    parts: Vec<Location>,
    last: Option<LastAttempt>,
}

/// An attempt that is running, or that its job was acked or canceled in. It has no record.
#[derive(PartialEq)]
struct LastAttempt {
    number: u32,
    lease: Arc<Lease>,
    end: Option<(Timestamp, AttemptOutcome)>,
}

impl Machine {
    pub(crate) fn unread_story(&self, slot: Slot) -> UnreadStory {
        let entry = &self.entries[slot];
        let outcome = match entry.state {
            State::Done => Some(AttemptOutcome::Done),
            State::Canceled => Some(AttemptOutcome::Canceled),
            _ => None,
        };
        let lease = if outcome.is_some() { entry.last_lease() } else { entry.lease() };
        let last = lease.map(|lease| LastAttempt {
            number: entry.attempts(),
            lease: lease.clone(),
            end: outcome.map(|outcome| (self.shown_time(slot), outcome)),
        });
        UnreadStory { parts: self.stories.of(slot).iter().map(|it| it.location).collect(), last }
    }
}

impl UnreadStory {
    pub fn locations(&self) -> impl Iterator<Item = Location> {
        self.parts.iter().copied()
    }

    /// Leaves out the attempt that is running, which an export has as the job's lease.
    pub fn without_running_attempt(mut self) -> Self {
        self.last.take_if(|last| last.end.is_none());
        self
    }

    pub fn read(&self, records: &impl Records) -> Result<Story> {
        let mut story = Story::default();
        for at in self.locations() {
            records.decode(at, |record| match Record::decode(record)?.0 {
                Record::Story { part, value, .. } => part.read_into(&mut story, value),
                _ => Err(Malformed),
            })?;
        }
        if let Some(LastAttempt { number, lease, end }) = &self.last {
            let (ended_at, outcome) = end.unzip();
            let worker = lease.worker.as_deref().map(Into::into);
            let started_at = lease.leased_at;
            let last = AttemptFields {
                attempt: *number,
                worker,
                started_at,
                ended_at,
                outcome,
                error: None,
            };
            story.add(last.build());
        }
        Ok(story)
    }
}
