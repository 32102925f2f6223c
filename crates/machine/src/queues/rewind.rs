//! Rewinds the waits that began by a clock that was ahead: leases, delays, backoffs, and the
//! retention of finished messages.
//!
//! Once the clock is put right, such a wait is *stranded*: it begins in the future, and would last
//! until then. So it is *rewound*: it begins again with its whole length, unless waiting out the
//! step takes less time than that.
//!
//! A clock that is briefly behind looks just the same, and its correction would then end all
//! rewound waits at once. So each wait remembers its original times, and goes back to those if the
//! clock has come back by its end.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::time::{Friendly, WAITED_STEP};
use millpond_core::{Result, Settlement, State, Timestamp};

use super::admin::Sweep;
use super::memory::index::Index;
use super::memory::slab::Slab;
use super::settle::settlement_bound;
use crate::journal::Purpose;
use crate::journal::numbers::Slot;
use crate::journal::record::{Lease, Record, Status, Wait};
use crate::{Context, Machine};

/// If a restarted retention is found to be over by more than this, it restarts once more. The clock
/// may have leapt forward, and a deleted message cannot be brought back.
const SUSPECT_OVERSHOOT: Duration = Duration::from_hours(24);

impl Wait {
    /// Returns the wait of this `length` that is over at `end`.
    pub fn ending(end: Timestamp, length: Duration) -> Self {
        Self { start: end.before(length), end }
    }

    pub fn length(self) -> Duration {
        self.end.since(self.start)
    }

    /// Returns whether the wait lies so far in the future that it has to begin again.
    pub fn is_stranded(self, now: Timestamp) -> bool {
        self.start > now + self.length().max(WAITED_STEP)
    }

    /// Decides whether a rewound wait that has reached `rewound_end` must continue, because the
    /// clock has jumped forward again. `self` is its original times. Returns the start to count its
    /// length from, or `None` if the wait really is over.
    pub fn goes_on_from(self, rewound_end: Timestamp, now: Timestamp) -> Option<Timestamp> {
        if self.start <= now + WAITED_STEP {
            return (now < self.end).then_some(self.start);
        }
        // If `now` is nearer to the original start than to the rewound end, the clock is probably
        // being corrected forward in several jumps. So the wait restarts now.
        (self.start.since(now) < now.since(rewound_end)).then_some(now)
    }

    /// Returns the start from which a rewound retention goes on, or `None` if it really is over.
    /// Unlike other waits, it also begins again if the clock is so far past `rewound_end` that it
    /// may have leapt.
    fn retention_goes_on_from(self, rewound_end: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let may_have_leapt =
            self.start > now + WAITED_STEP && now.since(rewound_end) > SUSPECT_OVERSHOOT;
        if may_have_leapt { Some(now) } else { self.goes_on_from(rewound_end, now) }
    }
}

impl Lease {
    /// Returns how long the lease had to run when it was taken or last extended, given that it
    /// lasts until `end`. The queue's `timeout` can make that less than its length.
    fn stretch(&self, end: Timestamp) -> Duration {
        let whole = end.since(self.leased_at);
        self.length.finite().map_or(whole, |length| length.min(whole))
    }
}

/// The original times of the messages' waits, and the progress of rewinding them.
#[derive(Default)]
pub struct Waits {
    /// The [`Status::wait`] of each message that has one, packed into 12 bytes.
    first: Slab<[[u8; 6]; 2]>,
    /// The latest start of a wait since the last rewinding began. If it lies in the future, the
    /// clock has stepped back.
    latest_start: Timestamp,
    /// The sweeps through leased and scheduled messages that the rewinding still has to do, each
    /// with its queue's name.
    rewinding: Vec<(Arc<str>, State, Sweep)>,
    /// The most that a wait has been moved back by, since the last warning was taken.
    rewound_by: Duration,
}

impl Waits {
    /// Records the wait of a message's new status. Call it for every new status.
    #[inline(always)]
    pub fn note(&mut self, slot: Slot, status: &Status) {
        self.forget(slot);
        let start =
            match (status.wait, status.lease.as_ref().filter(|_| status.state == State::Leased)) {
                (Some(wait), _) => {
                    self.first.insert(slot, [wait.start, wait.end].map(Timestamp::to_bytes));
                    status.time.before(wait.length())
                }
                // A lease that was never extended began at `leased_at`. Every delivery comes here,
                // so this saves computing the start from the end.
                (None, Some(lease)) if lease.extensions == 0 => lease.leased_at,
                (None, Some(lease)) if status.time == Timestamp::NEVER => lease.leased_at,
                (None, Some(lease)) => status.time.before(lease.stretch(status.time)),
                (None, None) if status.state.is_finished() => status.time,
                (None, None) => return,
            };
        self.latest_start = self.latest_start.max(start);
    }

    #[inline(always)]
    pub fn forget(&mut self, slot: Slot) {
        self.first.remove(slot);
    }

    pub fn get(&self, slot: Slot) -> Option<Wait> {
        let [start, end] = self.first.get(slot)?.map(Timestamp::from_bytes);
        Some(Wait { start, end })
    }

    pub fn is_rewinding(&self) -> bool {
        !self.rewinding.is_empty()
    }

    fn are_ahead(&self, now: Timestamp) -> bool {
        self.latest_start > now + WAITED_STEP
    }
}

impl Machine {
    /// Returns whether a lease, a wait or a delivery that a rate has counted lies in the future. No
    /// timer fires when the clock is set back, so the engine asks about every second, and calls
    /// [`Machine::tick`] if so.
    pub fn has_clock_stepped_back(&self, now: Timestamp) -> bool {
        self.waits.are_ahead(now) || self.are_rates_ahead(now)
    }

    /// Takes the warning to log, if leases and waits have been moved back a long way.
    pub fn take_waits_warning(&mut self) -> Option<String> {
        if self.waits.is_rewinding() {
            return None;
        }
        let step = long_step_back(std::mem::take(&mut self.waits.rewound_by))?;
        Some(format!("{step}; leases, delays and backoffs begin again"))
    }

    /// Does a step of the rewinding, if the clock has stepped back.
    pub(crate) fn rewind_waits(&mut self, cx: &mut Context) -> Result<()> {
        if self.waits.are_ahead(cx.now) {
            let indexes = self.names.in_order().iter().flat_map(|(name, number)| {
                let has_any = |state: &State| self.queues[number].index(*state).len() > 0;
                let states = [State::Scheduled, State::Leased].into_iter().filter(has_any);
                states.map(|state| (name.clone(), state, Sweep::default()))
            });
            self.waits.rewinding = indexes.collect();
            self.waits.latest_start = cx.now;
            // Finished messages need no sweep. They are sorted by when they finished, so each
            // queue's timer finds those that finished in the future.
            for number in self.queues.keys().copied().collect::<Vec<_>>() {
                self.arm_timer(number, cx.now);
            }
        }
        // The step works on a copy of the sweep, so that it is taken again if it finds the disk
        // full.
        let Some((name, state, mut sweep)) = self.waits.rewinding.last().cloned() else {
            return Ok(());
        };
        let number = self.find(&name);
        if let Some(number) = number {
            let slots = self.next_slots(cx, &name, state, &mut sweep)?;
            let rewound = slots.into_iter().try_for_each(|slot| self.rewind(cx, slot));
            self.after_change(cx, number);
            rewound?;
        }
        self.waits.rewinding.pop();
        if number.is_some() && !sweep.is_done {
            self.waits.rewinding.push((name, state, sweep));
        }
        Ok(())
    }

    /// Has one message's lease or wait begin again now, if it is stranded. A lease with no end
    /// never is.
    fn rewind(&mut self, cx: &mut Context, slot: Slot) -> Result<()> {
        let entry = &self.entries[slot];
        if entry.time() == Timestamp::NEVER {
            return Ok(());
        }
        let first = self.waits.get(slot);
        let length = first.map(Wait::length).or_else(|| Some(entry.lease()?.stretch(entry.time())));
        let present = length.map(|length| Wait::ending(entry.time(), length));
        let Some(present) = present.filter(|wait| wait.is_stranded(cx.now)) else { return Ok(()) };
        self.waits.rewound_by = self.waits.rewound_by.max(present.start.since(cx.now));
        self.move_wait(cx, slot, cx.now, first.unwrap_or(present))
    }

    /// Returns the first finished message in `index` whose retention, of length `kept`, is
    /// stranded.
    #[inline]
    pub(crate) fn first_stranded(
        &self,
        index: &Index,
        kept: Duration,
        now: Timestamp,
    ) -> Option<Slot> {
        let is_stranded = |slot: &Slot| {
            let start = self.entries[*slot].time();
            Wait { start, end: start + kept }.is_stranded(now)
        };
        index.last().filter(is_stranded)?;
        let from = (now + kept.max(WAITED_STEP)).unix_millis() + 1;
        index.iter_from((from, 0), |slot| self.entries[slot].sort_key()).next()
    }

    /// Has a finished message's retention begin again, in room that the caller has reserved.
    pub(crate) fn rewind_retention(&mut self, cx: &mut Context, slot: Slot, status: Status) {
        let finished_at = self.shown_time(slot);
        let wait = Some(Wait { start: finished_at, end: finished_at });
        self.emit(cx, Record::Moved { slot, status: Status { time: cx.now, wait, ..status } });
    }

    /// Returns the message's [`Entry::time`](crate::queues::memory::entry::Entry::time), except
    /// that a finished message whose retention was rewound still shows when it finished.
    #[inline]
    pub(crate) fn shown_time(&self, slot: Slot) -> Timestamp {
        let entry = &self.entries[slot];
        let first = entry.state.is_finished().then(|| self.waits.get(slot)).flatten();
        first.map_or(entry.time(), |first| first.start)
    }

    /// Prolongs a rewound wait that has reached `end` only because the clock jumped forward again.
    /// Returns whether it did, in which case it has written a journal batch of its own.
    pub(crate) fn undo_rewinding(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        end: Timestamp,
    ) -> Result<bool> {
        let Some(first) = self.waits.get(slot) else { return Ok(false) };
        let entry = &self.entries[slot];
        let start = if entry.state.is_finished() {
            // A retention's length is not stored, since the queue's settings can change it.
            let kept = end.since(entry.time());
            Wait { end: first.start + kept, ..first }.retention_goes_on_from(end, cx.now)
        } else {
            first.goes_on_from(end, cx.now)
        };
        match start {
            Some(start) => self.move_wait(cx, slot, start, first).map(|()| true),
            None => Ok(false),
        }
    }

    /// Returns the start to count a lease from, if it was rewound and looks over only because the
    /// clock has jumped forward again. Settlements ask, since they can come before the queue's
    /// timer has corrected that lease.
    pub(crate) fn lease_goes_on_from(&self, slot: Slot, now: Timestamp) -> Option<Timestamp> {
        let entry = &self.entries[slot];
        entry.lease().filter(|_| entry.time() <= now)?;
        self.waits.get(slot)?.goes_on_from(entry.time(), now)
    }

    /// Makes a message's wait begin at `start`, and keeps `first` as its original times.
    fn move_wait(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        start: Timestamp,
        first: Wait,
    ) -> Result<()> {
        cx.journal.reserve(settlement_bound(&Settlement::Extend(None, None)), Purpose::Drain)?;
        let entry = &self.entries[slot];
        let time = start + first.length();
        let lease = entry.lease().map(|old| {
            // The queue's `timeout` counts from this, so it has to move with the lease.
            let leased_at = if time < entry.time() { old.leased_at.min(start) } else { start };
            Arc::new(Lease { leased_at, ..Lease::clone(old) })
        });
        let status = Status { time, wait: Some(first), lease, ..entry.status() };
        self.emit(cx, Record::Moved { slot, status });
        Ok(())
    }
}

/// Returns the first words of a warning, if the clock has stepped back by more than an hour.
pub fn long_step_back(step: Duration) -> Option<String> {
    let shown = Friendly(Duration::from_secs(step.as_secs()));
    (step > Duration::from_hours(1)).then(|| format!("the clock has stepped back by {shown}"))
}
