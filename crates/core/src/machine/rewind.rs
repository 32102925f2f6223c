//! Waits that began by a clock that was ahead: leases, delays, backoffs, and the retention of finished messages.
//!
//! Once the clock is put right they begin in the future, and would last until then. So each begins again,
//! with its whole length, unless waiting out the step takes less time than that.
//!
//! A clock that is briefly behind looks just the same, and its correction would then end them all at once. So each
//! remembers the times that it had first, and goes back to those if the clock has come back by its end.

use std::sync::Arc;
use std::time::Duration;

use super::admin::Sweep;
use super::index::Index;
use super::record::{Lease, Record, Status, Wait};
use super::settle::settlement_bound;
use super::slab::{Slab, Slot};
use super::{Context, Machine, Purpose};
use crate::time::Friendly;
use crate::{Result, Settlement, State, Timestamp};

/// A step back of up to this much is always waited out, so that a clock's small corrections cost nothing.
pub const WAITED_STEP: Duration = Duration::from_secs(1);
/// A rewound retention that is found to be over by more than this begins again. The clock may have leapt, and
/// what is deleted cannot be brought back.
const SUSPECT_OVERSHOOT: Duration = Duration::from_hours(24);

impl Wait {
    /// The one of this `length` that is over at `end`.
    pub fn ending(end: Timestamp, length: Duration) -> Self {
        Self { start: end.before(length), end }
    }

    pub fn length(self) -> Duration {
        self.end.since(self.start)
    }

    /// Whether it lies so far in the future that it has to begin again.
    pub fn is_stranded(self, now: Timestamp) -> bool {
        self.start > now + self.length().max(WAITED_STEP)
    }

    /// The start from which a wait goes on, if it first ran as `self` and was then rewound to be over at
    /// `rewound_end`. It is `None` if the wait really is over.
    pub fn goes_on_from(self, rewound_end: Timestamp, now: Timestamp) -> Option<Timestamp> {
        if self.start <= now + WAITED_STEP {
            return (now < self.end).then_some(self.start);
        }
        // A clock that is past the rewound end, and nearer to the first start than to that, is being put right in steps.
        (self.start.since(now) < now.since(rewound_end)).then_some(now)
    }

    /// The start from which a rewound retention goes on, or `None` if it really is over. Unlike other waits, it also
    /// begins again if the clock is so far past `rewound_end` that it may have leapt.
    fn retention_goes_on_from(self, rewound_end: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let may_have_leapt =
            self.start > now + WAITED_STEP && now.since(rewound_end) > SUSPECT_OVERSHOOT;
        if may_have_leapt { Some(now) } else { self.goes_on_from(rewound_end, now) }
    }
}

impl Lease {
    /// How long it had to run when it was taken or last extended, if it lasts until `end`. The queue's `timeout` can
    /// make that less than its length.
    fn stretch(&self, end: Timestamp) -> Duration {
        let whole = end.since(self.leased_at);
        self.length.finite().map_or(whole, |length| length.min(whole))
    }
}

#[derive(Default)]
pub struct Waits {
    /// The [`Status::wait`] of each message that has one, in as few bytes as it takes.
    first: Slab<[[u8; 6]; 2]>,
    /// No wait began later than this, apart from those that have been or will be looked at.
    latest_start: Timestamp,
    /// The leased and the scheduled messages that are still to be looked at, by their queues.
    rewinding: Vec<(Arc<str>, State, Sweep)>,
    /// The most that one has been moved back by, since the engine last asked.
    rewound_by: Duration,
}

impl Waits {
    /// Every new status of a message has to pass through here.
    #[inline(always)]
    pub fn note(&mut self, slot: Slot, status: &Status) {
        self.forget(slot);
        let start =
            match (status.wait, status.lease.as_ref().filter(|_| status.state == State::Leased)) {
                (Some(wait), _) => {
                    self.first.insert(slot, [wait.start, wait.end].map(Timestamp::to_bytes));
                    status.time.before(wait.length())
                }
                // Every delivery comes this way, so it is spared the arithmetic.
                (None, Some(lease)) if lease.extensions == 0 => lease.leased_at,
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
    /// Whether a lease, a wait or a delivery that a rate has counted lies in the future. That brings no
    /// deadline nearer, so the engine asks about every second, and ticks if so.
    pub fn has_clock_stepped_back(&self, now: Timestamp) -> bool {
        self.waits.are_ahead(now) || self.are_rates_ahead(now)
    }

    /// What to log, once leases and waits have been moved back a long way.
    pub fn take_waits_warning(&mut self) -> Option<String> {
        if self.waits.is_rewinding() {
            return None;
        }
        let step = long_step_back(std::mem::take(&mut self.waits.rewound_by))?;
        Some(format!("{step}; leases, delays and backoffs begin again"))
    }

    /// Does a step of the rewinding, if the clock has stepped back.
    pub(super) fn rewind_waits(&mut self, cx: &mut Context) -> Result<()> {
        if self.waits.are_ahead(cx.now) {
            let indexes = self.names.iter().flat_map(|(name, number)| {
                let has_any = |state: &State| self.queues[number].index(*state).len() > 0;
                let states = [State::Scheduled, State::Leased].into_iter().filter(has_any);
                states.map(|state| (name.clone(), state, Sweep::default()))
            });
            self.waits.rewinding = indexes.collect();
            self.waits.latest_start = cx.now;
            // Finished messages are in the order of their starts, so each queue's timer finds the stranded ones.
            for number in self.queues.keys().copied().collect::<Vec<_>>() {
                self.arm_timer(number, cx.now);
            }
        }
        // The sweep is a copy, so that a step which finds the disk full is taken again.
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

    fn rewind(&mut self, cx: &mut Context, slot: Slot) -> Result<()> {
        let entry = &self.entries[slot];
        let first = self.waits.get(slot);
        let length = first.map(Wait::length).or_else(|| Some(entry.lease()?.stretch(entry.time())));
        let present = length.map(|length| Wait::ending(entry.time(), length));
        let Some(present) = present.filter(|wait| wait.is_stranded(cx.now)) else { return Ok(()) };
        self.waits.rewound_by = self.waits.rewound_by.max(present.start.since(cx.now));
        self.move_wait(cx, slot, cx.now, first.unwrap_or(present))
    }

    /// The first of a line's finished messages whose retention, of this length, is stranded.
    #[inline]
    pub(super) fn first_stranded(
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
    pub(super) fn rewind_retention(&mut self, cx: &mut Context, slot: Slot, status: Status) {
        let finished_at = self.shown_time(slot);
        let wait = Some(Wait { start: finished_at, end: finished_at });
        self.emit(cx, Record::Moved { slot, status: Status { time: cx.now, wait, ..status } });
    }

    /// The message's [`Entry::time`](super::entry::Entry::time), except that a finished one keeps the time at which
    /// it finished when its retention is rewound.
    #[inline]
    pub(super) fn shown_time(&self, slot: Slot) -> Timestamp {
        let entry = &self.entries[slot];
        let first = entry.state.is_finished().then(|| self.waits.get(slot)).flatten();
        first.map_or(entry.time(), |first| first.start)
    }

    /// Lets a wait that has reached `end` go on, if it was rewound under a clock that was only behind. Returns whether
    /// it does, which takes a batch of its own.
    pub(super) fn undo_rewinding(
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

    /// The start from which a lease goes on, if it only looks over. A settlement can come before the queue has
    /// caught up as far as that lease.
    pub(super) fn lease_goes_on_from(&self, slot: Slot, now: Timestamp) -> Option<Timestamp> {
        let entry = &self.entries[slot];
        entry.lease().filter(|_| entry.time() <= now)?;
        self.waits.get(slot)?.goes_on_from(entry.time(), now)
    }

    fn move_wait(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        start: Timestamp,
        first: Wait,
    ) -> Result<()> {
        cx.journal.reserve(settlement_bound(&Settlement::Extend(None)), Purpose::Drain)?;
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

/// The start of a warning, if the clock has stepped back far enough for one.
pub fn long_step_back(step: Duration) -> Option<String> {
    let shown = Friendly(Duration::from_secs(step.as_secs()));
    (step > Duration::from_hours(1)).then(|| format!("the clock has stepped back by {shown}"))
}
