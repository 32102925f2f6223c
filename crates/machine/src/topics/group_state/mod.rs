//! Tracks which of a topic's messages one group has leased, failed and finished.
//!
//! Messages are handed out by offset. One that waits out a backoff holds back all later ones, which
//! keeps a lone reader in order. But once the group has finished a later message, it has given up
//! that order, and nothing is held back.
//!
//! The last of several attempts runs alone, so that a message which crashes its worker takes no
//! other to the dead-letter queue. It is all that its poll gets, and other last attempts wait for
//! it.
//!
//! Only a [`StoredGroup`] outlasts a restart. Every message that it does not show as finished is
//! then delivered again.

mod polling;
mod settling;
mod storing;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use millpond_core::cause::LAPSED;
use millpond_core::internal::*;
use millpond_core::{Limit, Retries, Stuck, Timestamp};

use super::finished::Finished;
use crate::journal::record::{Placement, Wait};
use crate::journal::topic_record::{Skipped, StoredGroup};

/// The most errors that a group keeps. An error is shown only once the cursor has reached its
/// message, so those with the lowest offsets are kept.
const MOST_ERRORS: usize = 64;

#[derive(Default)]
pub struct GroupState {
    /// The content of the group's latest record, which lies at `placement`.
    pub stored: StoredGroup,
    pub placement: Placement,
    pub skipped: Skipped,
    finished: Finished,
    /// The lowest offset that is neither delivered nor finished.
    next: u64,
    /// The messages that are delivered and not finished, by offset. Each is also in `timers`,
    /// `ready` or `dying`.
    outstanding: BTreeMap<u64, Outstanding>,
    /// The outstanding offsets that are leased or waiting, by when the lease or the wait ends.
    timers: BTreeSet<(Timestamp, u64)>,
    /// The offsets that can be delivered again. They stay ready even if the clock steps back.
    ready: BTreeSet<u64>,
    /// The offsets that are on their way to the dead-letter queue, with their errors.
    pub dying: BTreeMap<u64, Arc<str>>,
    /// The offsets that later messages have to wait for.
    holding_back: BTreeSet<u64>,
    errors: BTreeMap<u64, Arc<str>>,
    /// The original times of the leases and waits that began again after the clock stepped back.
    rewound: BTreeMap<u64, Wait>,
    /// The latest start of a lease or a wait since the last rewinding. If it lies in the future,
    /// the clock has stepped back.
    latest_start: Timestamp,
    /// The last lease token issued before the latest seek or restart. Receipts with tokens up to
    /// this one are refused, unless their leases were stored in the journal.
    void_token: u64,
}

/// A message that has been delivered and is not finished.
#[derive(Clone, Copy, PartialEq)]
struct Outstanding {
    /// The token of the message's last lease, lapsed or not. It is `None` once the worker has
    /// answered.
    token: Option<u64>,
    /// When the message's lease or wait ends. `length` is the whole length of that lease or wait.
    due: Timestamp,
    length: Limit<Duration>,
    attempt: u32,
}

/// A message that a poll has leased.
pub struct EventLease {
    pub offset: u64,
    pub attempt: u32,
    pub receipt: String,
}

impl GroupState {
    pub fn cursor(&self) -> u64 {
        self.finished.cursor()
    }

    pub fn retries(&self) -> &Retries {
        &self.stored.retries
    }

    /// Describes the message at the cursor, if an attempt at it has failed or lapsed. `start` is
    /// the oldest offset that the topic keeps.
    pub fn stuck(&self, start: u64, now: Timestamp) -> Option<Stuck> {
        let offset = Some(self.cursor()).filter(|cursor| *cursor >= start)?;
        let head = self.outstanding.get(&offset)?;
        let has_lapsed = head.token.is_some() && !self.is_running(offset, head, now);
        let error = if has_lapsed { LAPSED } else { self.errors.get(&offset)? };
        Some(StuckFields { offset, attempt: head.attempt, error: error.into() }.build())
    }

    /// Counts the messages below `start` that the group has missed, and that no poll has counted
    /// yet.
    pub fn missed(&self, start: u64, now: Timestamp) -> u64 {
        self.lost(start, now).count() as u64 + self.finished.count_open(self.next..start)
    }

    /// Returns when the next lease or wait ends.
    pub fn next_due(&self) -> Option<Timestamp> {
        self.timers.first().and_then(|(due, _)| due.unless_never())
    }

    /// Returns whether a message's lease or wait is still running.
    fn is_running(&self, offset: u64, outstanding: &Outstanding, now: Timestamp) -> bool {
        outstanding.due > now && !self.ready.contains(&offset)
    }

    /// Returns the outstanding offsets below `start` whose lease or wait is over. A worker whose
    /// lease still runs has its message already, and may still ack it.
    fn lost(&self, start: u64, now: Timestamp) -> impl Iterator<Item = u64> {
        let below = self.outstanding.range(..start);
        below.filter(move |(offset, it)| !self.is_running(**offset, it, now)).map(|(at, _)| *at)
    }

    /// Returns whether an attempt has to run alone, because it is the last of several.
    fn runs_alone(&self, attempt: u32) -> bool {
        attempt > 1 && self.retries().is_last(attempt)
    }

    /// Marks a message as bound for the dead-letter queue. The engine has to read it from the
    /// topic's log before it can become a job.
    fn give_up(&mut self, offset: u64, error: Arc<str>) {
        let old = self.outstanding[&offset];
        self.unlink(offset, old.due);
        self.outstanding.insert(offset, Outstanding { token: None, due: Timestamp::NEVER, ..old });
        self.dying.insert(offset, error);
        self.holding_back.insert(offset);
    }

    /// Gives a message's lease or wait a new start and length, and changes nothing else.
    fn begin_again(&mut self, offset: u64, length: Limit<Duration>, start: Timestamp) {
        let old = self.outstanding[&offset];
        let holds_back = self.holding_back.contains(&offset);
        self.put(offset, Outstanding { due: start.after(length), length, ..old });
        if holds_back {
            self.holding_back.insert(offset);
        }
    }

    /// Prolongs a lease or a wait that was restarted when the clock was set back, if the clock has
    /// since jumped forward again and would cut it short. Returns whether it did.
    fn undo_rewinding(&mut self, offset: u64, now: Timestamp) -> bool {
        let Some(&first) = self.rewound.get(&offset) else { return false };
        let Some(start) = first.goes_on_from(self.outstanding[&offset].due, now) else {
            return false;
        };
        self.begin_again(offset, first.length().into(), start);
        self.rewound.insert(offset, first);
        true
    }

    /// Sets a message's lease or wait, in place of any earlier one, and starts its timer.
    fn put(&mut self, offset: u64, new: Outstanding) {
        if let Some(length) = new.length.finite() {
            self.latest_start = self.latest_start.max(new.due.before(length));
        }
        if let Some(old) = self.outstanding.insert(offset, new) {
            self.unlink(offset, old.due);
        }
        self.timers.insert((new.due, offset));
    }

    fn make_ready(&mut self, offset: u64) {
        self.unlink(offset, self.outstanding[&offset].due);
        self.ready.insert(offset);
    }

    /// Takes an offset out of every set except `outstanding`, `errors` and `finished`.
    fn unlink(&mut self, offset: u64, due: Timestamp) {
        self.timers.remove(&(due, offset));
        self.ready.remove(&offset);
        self.rewound.remove(&offset);
        self.dying.remove(&offset);
        self.holding_back.remove(&offset);
    }

    fn note_error(&mut self, offset: u64, error: Arc<str>) {
        self.errors.insert(offset, error);
        if self.errors.len() > MOST_ERRORS {
            self.errors.pop_last();
        }
    }

    fn note_skipped(&mut self, count: u64) {
        self.skipped.total += count;
        self.skipped.unreported += count;
    }
}
