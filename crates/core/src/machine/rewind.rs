//! Leases, delays and backoffs that began by a clock that was ahead.
//!
//! Once the clock is put right they begin in the future, and would hold their jobs up until then. So each
//! begins again, with its whole length. That ends none of them early, however long the clock was wrong.

use std::sync::Arc;
use std::time::Duration;

use super::admin::Sweep;
use super::record::{Lease, Record, Status};
use super::settle::settlement_bound;
use super::slab::{Slab, Slot};
use super::{Context, Machine, Purpose};
use crate::time::Friendly;
use crate::{Result, Settlement, State, Timestamp};

/// A step back of up to this much is waited out, so that a clock's small corrections cost nothing.
pub const WAITED_STEP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Waits {
    /// When the wait of each scheduled message began. One that is due at a given time has none.
    starts: Slab<[u8; 6]>,
    /// No lease or wait began later than this, apart from those that `rewinding` will come to.
    latest_start: Timestamp,
    /// The leased and the scheduled messages that are still to be looked at, by their queues.
    rewinding: Vec<(Arc<str>, State, Sweep)>,
    /// The most that one has been moved back by, since the engine last asked.
    rewound_by: Duration,
}

impl Waits {
    /// Every new status of a message has to pass through here.
    #[inline]
    pub fn note(&mut self, slot: Slot, status: &Status) {
        self.forget(slot);
        let start = match (status.state, &status.lease) {
            (State::Scheduled, _) => {
                status.wait_began_at.inspect(|start| self.starts.insert(slot, start.to_bytes()))
            }
            (State::Leased, Some(lease)) => start_of(lease, status.time),
            _ => None,
        };
        self.latest_start = self.latest_start.max(start.unwrap_or_default());
    }

    #[inline]
    pub fn forget(&mut self, slot: Slot) {
        self.starts.remove(slot);
    }

    pub fn began_at(&self, slot: Slot) -> Option<Timestamp> {
        self.starts.get(slot).copied().map(Timestamp::from_bytes)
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
        let step =
            self.waits.rewinding.is_empty().then(|| std::mem::take(&mut self.waits.rewound_by));
        Some(format!("{}; leases, delays and backoffs begin again", long_step_back(step?)?))
    }

    /// Does a step of the rewinding, if the clock has stepped back.
    pub(super) fn rewind_waits(&mut self, cx: &mut Context) -> Result<()> {
        if self.waits.are_ahead(cx.now) {
            let lines = self.names.iter().flat_map(|(name, number)| {
                let has_any = |state: &State| self.queues[number].line(*state).len() > 0;
                let states = [State::Scheduled, State::Leased].into_iter().filter(has_any);
                states.map(|state| (name.clone(), state, Sweep::default()))
            });
            (self.waits.rewinding, self.waits.latest_start) = (lines.collect(), cx.now);
        }
        // The sweep is a copy, so that a step which finds the disk full is taken again.
        let Some((name, state, mut sweep)) = self.waits.rewinding.last().cloned() else {
            return Ok(());
        };
        let number = self.find(&name);
        if let Some(number) = number {
            let slots = self.next_slots(cx, &name, state, &mut sweep)?;
            let ahead =
                slots.into_iter().filter_map(|slot| Some((slot, self.ahead_by(slot, cx.now)?)));
            let ahead: Vec<_> = ahead.collect();
            if !ahead.is_empty() {
                let each = settlement_bound(&Settlement::Extend(None));
                cx.journal.reserve(ahead.len() * each, Purpose::Drain)?;
                ahead.into_iter().for_each(|(slot, step)| self.begin_again(cx, slot, step));
                self.review(cx, number);
            }
        }
        self.waits.rewinding.pop();
        if number.is_some() && !sweep.is_done {
            self.waits.rewinding.push((name, state, sweep));
        }
        Ok(())
    }

    /// How far in the future the message's lease or wait begins, if that is too far to wait out.
    fn ahead_by(&self, slot: Slot, now: Timestamp) -> Option<Duration> {
        let entry = &self.entries[slot];
        let start = match entry.lease() {
            Some(lease) => start_of(lease, entry.time()),
            None => self.waits.began_at(slot),
        };
        Some(start?.since(now)).filter(|step| *step > WAITED_STEP)
    }

    fn begin_again(&mut self, cx: &mut Context, slot: Slot, step: Duration) {
        let entry = &self.entries[slot];
        // The queue's `timeout` counts from `leased_at`.
        let lease = entry.lease().map(|old| {
            Arc::new(Lease { leased_at: old.leased_at.min(cx.now), ..Lease::clone(old) })
        });
        let (time, wait_began_at) = (entry.time().before(step), lease.is_none().then_some(cx.now));
        let status = Status { time, lease, wait_began_at, ..entry.status() };
        self.emit(cx, Record::Moved { slot, status });
        self.waits.rewound_by = self.waits.rewound_by.max(step);
    }
}

/// When a lease that lasts until `end` was taken or last extended. It is `None` if the lease never ends.
fn start_of(lease: &Lease, end: Timestamp) -> Option<Timestamp> {
    let end = end.unless_never()?;
    Some(
        lease
            .length
            .finite()
            .map_or(lease.leased_at, |length| end.before(length).max(lease.leased_at)),
    )
}

/// The start of a warning, if the clock has stepped back far enough for one.
pub fn long_step_back(step: Duration) -> Option<String> {
    let shown = Friendly(Duration::from_secs(step.as_secs()));
    (step > Duration::from_hours(1)).then(|| format!("the clock has stepped back by {shown}"))
}
