//! Works out which part of a group's state is stored, and rebuilds the group from that part.

use millpond_core::cause::LAPSED;
use millpond_core::check::MAX_NAME_BYTES;
use millpond_core::{Limit, Timestamp};

use super::{GroupState, Outstanding};
use crate::journal::record::bound;
use crate::journal::topic_record::{Head, Leases, StoredGroup};
use crate::topics::finished::Finished;

/// The most runs of finished offsets above the cursor that a record holds.
const MOST_STORED_RUNS: usize = 64;
/// The most leases that a record holds. Each ack looks through up to this many, if the group has a
/// `max_attempts`.
const MOST_STORED_LEASES: u64 = 1000;

impl GroupState {
    /// Resets the group to what is stored. Receipts with tokens up to `void_token` no longer count,
    /// unless their leases were stored.
    pub fn resume(&mut self, void_token: u64) {
        let stored = std::mem::take(&mut self.stored);
        let placement = self.placement;
        let mut finished = Finished::up_to(stored.cursor);
        for run in &stored.finished {
            finished.add(run.clone());
        }
        let next = finished.cursor();
        let skipped = stored.skipped;
        let head = stored.head.clone();
        *self = Self { stored, placement, skipped, finished, next, void_token, ..Self::default() };
        let Some(Head { attempt, leases, error }) = head else { return };
        let due = Timestamp::default();
        let length = Limit::Unlimited;
        self.put(next, Outstanding { token: None, due, length, attempt });
        self.errors.extend(error.map(|error| (next, error)));
        if let Some(Leases { count, token, due, length }) = leases {
            for index in 0..count {
                let token = Some(token.wrapping_add(index));
                self.put(next + index, Outstanding { token, due, length, attempt });
            }
            if self.runs_alone(attempt) {
                self.holding_back.insert(next);
            }
        }
        self.next = self.finished.next_open(next + leases.map_or(1, |leases| leases.count));
    }

    pub fn to_stored(&self) -> StoredGroup {
        StoredGroup {
            cursor: self.cursor(),
            retries: self.retries().clone(),
            skipped: self.skipped,
            finished: self.finished.runs().take(MOST_STORED_RUNS).collect(),
            head: self.head().filter(|head| head.attempt > 0),
        }
    }

    /// Returns what to store of the attempts at the cursor. Storing leases costs a disk sync, so
    /// only a group with a `max_attempts` does it. That group has to, or a message that crashes the
    /// broker's own process would never reach the limit: a lease that is not stored uses up no
    /// attempt.
    fn head(&self) -> Option<Head> {
        let cursor = self.cursor();
        let error = self.errors.get(&cursor).cloned();
        let is_limited = self.retries().max_attempts != Limit::Unlimited;
        let first = *self.outstanding.get(&cursor).filter(|_| is_limited || error.is_some())?;
        let Outstanding { token, due, length, attempt } = first;
        let Some(token) = token.filter(|_| is_limited) else {
            return Some(Head {
                attempt: attempt - u32::from(token.is_some()),
                leases: None,
                error,
            });
        };
        let matching =
            (0..MOST_STORED_LEASES).zip(&self.outstanding).take_while(|(index, (at, it))| {
                let token = Some(token.wrapping_add(*index));
                **at == cursor + index && **it == Outstanding { token, ..first }
            });
        let leases = Leases { count: matching.count() as u64, token, due, length };
        Some(Head { attempt, leases: Some(leases), error })
    }

    /// Returns the state to store, or `None` if it equals what is already stored.
    pub fn to_stored_if_changed(&self) -> Option<StoredGroup> {
        Some(self.to_stored()).filter(|new| *new != self.stored)
    }

    /// Returns the most bytes that the group's record can take after `count` more messages are
    /// finished.
    pub fn record_bound(&self, count: usize) -> usize {
        const RUN_BYTES: usize = 20;
        const LEASES_BYTES: usize = 40;
        let runs = (self.finished.runs().len() + count + 1).min(MOST_STORED_RUNS);
        let error = self.errors.values().map(|error| error.len()).max().unwrap_or(0);
        bound::TOPIC_RECORD
            + MAX_NAME_BYTES
            + runs * RUN_BYTES
            + LEASES_BYTES
            + error
            + LAPSED.len()
    }
}
