//! Which of a topic's messages one group has leased, failed and finished.
//!
//! Messages are handed out by offset. One that waits out a backoff holds back all later ones, which
//! keeps a lone reader in order. But once the group has finished a later message, it has given up that
//! order, and nothing is held back.
//!
//! The last of several attempts runs alone, so that a message which crashes its worker takes no other
//! to the dead-letter queue. It is all that its poll gets, and other last attempts wait for it.
//!
//! Only a [`StoredGroup`] outlasts a restart. All that it does not show as finished then comes again.

mod polling;
mod settling;
mod storing;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::finished::Finished;
use super::record::{Placement, Wait};
use super::topic_record::{Skipped, StoredGroup};
use super::transition::LAPSED;
use crate::group::Retries;
use crate::{Limit, Stuck, Timestamp};

/// An error is shown only once the cursor has reached its message, so only the lowest are kept.
const MOST_ERRORS: usize = 64;

#[derive(Default)]
pub struct GroupState {
    /// What its latest record holds, and where that is.
    pub stored: StoredGroup,
    pub placement: Placement,
    pub skipped: Skipped,
    finished: Finished,
    /// The lowest offset that is neither delivered nor finished.
    next: u64,
    /// Those that are delivered and not finished. Each is also in `timers`, `ready` or `dying`.
    outstanding: BTreeMap<u64, Outstanding>,
    /// By when their lease or their wait ends.
    timers: BTreeSet<(Timestamp, u64)>,
    /// Those that can be delivered again. They stay so even if the clock steps back.
    ready: BTreeSet<u64>,
    /// Those that are on their way to the dead-letter queue, with their errors.
    pub dying: BTreeMap<u64, Arc<str>>,
    /// Those that later messages have to wait for.
    holding_back: BTreeSet<u64>,
    errors: BTreeMap<u64, Arc<str>>,
    /// The leases and waits that have been rewound, as they were before that.
    rewound: BTreeMap<u64, Wait>,
    /// No lease or wait began later than this, apart from those that have been looked at.
    latest_start: Timestamp,
    /// Receipts with tokens up to this one are from before the last seek or restart.
    void_token: u64,
}

#[derive(Clone, Copy, PartialEq)]
struct Outstanding {
    /// The token of its last lease, lapsed or not. It is `None` once the worker has answered.
    token: Option<u64>,
    /// When its lease or its wait ends, and how long that is in all.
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

    /// `start` is the oldest offset that the topic keeps.
    pub fn stuck(&self, start: u64, now: Timestamp) -> Option<Stuck> {
        let offset = Some(self.cursor()).filter(|cursor| *cursor >= start)?;
        let head = self.outstanding.get(&offset)?;
        let has_lapsed = head.token.is_some() && !self.is_running(offset, head, now);
        let error = if has_lapsed { LAPSED } else { self.errors.get(&offset)? };
        Some(Stuck { offset, attempt: head.attempt, error: error.into() })
    }

    /// How many messages below `start` it has missed, which no poll has counted yet.
    pub fn missed(&self, start: u64, now: Timestamp) -> u64 {
        self.lost(start, now).count() as u64 + self.finished.count_open(self.next..start)
    }

    /// When a lease or a wait ends next.
    pub fn next_due(&self) -> Option<Timestamp> {
        self.timers.first().and_then(|(due, _)| due.unless_never())
    }

    /// Whether its lease or its wait is still running.
    fn is_running(&self, offset: u64, outstanding: &Outstanding, now: Timestamp) -> bool {
        outstanding.due > now && !self.ready.contains(&offset)
    }

    /// A worker that holds a message below `start` has it already, and may still ack it.
    fn lost(&self, start: u64, now: Timestamp) -> impl Iterator<Item = u64> {
        let below = self.outstanding.range(..start);
        below.filter(move |(offset, it)| !self.is_running(**offset, it, now)).map(|(at, _)| *at)
    }

    /// Whether an attempt is the last of several.
    fn runs_alone(&self, attempt: u32) -> bool {
        attempt > 1 && self.retries().is_last(attempt)
    }

    /// The engine has to read the message before it can become a job.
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

    /// Lets a lease or a wait go on, if it was rewound under a clock that was only behind. Returns whether it does.
    fn undo_rewinding(&mut self, offset: u64, now: Timestamp) -> bool {
        let Some(&first) = self.rewound.get(&offset) else { return false };
        let Some(start) = first.goes_on_from(self.outstanding[&offset].due, now) else {
            return false;
        };
        self.begin_again(offset, first.length().into(), start);
        self.rewound.insert(offset, first);
        true
    }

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
