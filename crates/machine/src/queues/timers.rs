//! Acts on deadlines: leases lapse, and messages fall due, expire and reach the end of their
//! retention. A call on a queue *catches up* first, so it sees the same as if the engine's timer
//! had fired on time. But it does only one step, however much fell due together.

use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Limit, Result, State, Timestamp};

use super::memory::index::Index;
use crate::journal::numbers::{QueueNumber, Slot};
use crate::journal::record::Status;
use crate::journal::{ATTEMPT_END_BYTES, Purpose};
use crate::{Context, Machine, STEP};

/// The thing that happens to a message when its time comes.
#[derive(Clone, Copy)]
enum Deadline {
    /// The `ttl` of a waiting message is over.
    Expires,
    Lapses,
    FallsDue,
    /// The retention of a finished message, or of its remembered id, is over.
    Retires,
    /// A finished message is no longer among those that `keep_last` keeps.
    Ages,
    /// The clock was set back, and a message's finishing time lies far in the future. Its retention
    /// restarts now.
    IsStranded,
}

impl Machine {
    /// Returns when to call [`Machine::tick`] next. The time can be too early, but never too late.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        if self.is_freeing() { Some(Timestamp::default()) } else { self.next_urgent_deadline() }
    }

    /// Does what [`Self::next_deadline`] does, but leaves out the freeing of what has been deleted.
    pub fn next_urgent_deadline(&self) -> Option<Timestamp> {
        if self.bundles.need_review() || self.has_leaving_jobs() || self.waits.is_rewinding() {
            return Some(Timestamp::default());
        }
        let queues = self.timers.first().map(|(time, _)| *time);
        [
            queues,
            self.bundles.next_expiry(),
            self.schedules.next_run(),
            self.windows.next_end(),
            self.topics.leases_end,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Does a bounded amount of the work that is due: queues' deadlines, bundles, schedules and cleaning
    /// up. Moving dead letters takes reading, so the engine does that itself.
    pub fn tick(&mut self, cx: &mut Context) -> Result<()> {
        self.free_deleted();
        self.free_deleted_bundles();
        self.topics.leases_end.take_if(|end| *end <= cx.now);
        self.rewind_rates(cx)?;
        self.forget_windows(cx);
        self.run_schedules(cx);
        if let Some(&(_, number)) = self.timers.first() {
            self.catch_up(cx, number)?;
        }
        self.review_bundles(cx)?;
        self.expire_bundles(cx)?;
        self.rewind_waits(cx)
    }

    /// Handles up to `STEP` of one queue's overdue deadlines, such as lapsed leases and ended
    /// delays.
    pub(crate) fn catch_up(&mut self, cx: &mut Context, number: QueueNumber) -> Result<()> {
        self.rewind_rates(cx)?;
        if self.queues[&number].timer > cx.now {
            return Ok(());
        }
        for _ in 0..STEP {
            let Some((time, event, slot)) =
                self.first_deadline(number, cx.now).filter(|next| next.0 <= cx.now)
            else {
                break;
            };
            if !matches!(event, Deadline::Expires | Deadline::IsStranded | Deadline::Ages)
                && self.undo_rewinding(cx, slot, time)?
            {
                continue;
            }
            cx.journal.reserve(ATTEMPT_END_BYTES + self.worker_bytes(slot), Purpose::Drain)?;
            let status = self.entries[slot].status();
            match event {
                Deadline::Expires => self.expire(cx, slot, status),
                Deadline::Lapses => self.lapse(cx, slot),
                Deadline::FallsDue => self.enqueue(cx, slot, status, self.entries[slot].time()),
                Deadline::Retires => {
                    self.retire(cx, slot, Status { wait: self.waits.get(slot), ..status })
                }
                Deadline::Ages => self.age(cx, slot),
                Deadline::IsStranded => self.rewind_retention(cx, slot, status),
            }
        }
        self.set_timer(number, Timestamp::NEVER);
        self.try_after_change(cx, number)
    }

    /// Moves the queue's timer earlier if need be. A timer that fires too early costs only a check.
    /// It is never set before `now`, so a queue with more to do goes behind the others that are
    /// due.
    pub(crate) fn arm_timer(&mut self, number: QueueNumber, now: Timestamp) {
        let queue = &self.queues[&number];
        // When the queue's `rate` next allows a delivery, no message changes, but the timer has to
        // fire to wake a receiver.
        let opens_at =
            Some(self.rate_opens_at(queue)).filter(|at| *at > now && queue.offered() > 0);
        let times = [
            self.first_deadline(number, now).map(|event| event.0),
            queue.keys.next_due(),
            opens_at,
        ];
        if let Some(time) = times.into_iter().flatten().min()
            && time.max(now) < queue.timer
        {
            self.set_timer(number, time.max(now));
        }
    }

    pub(crate) fn set_timer(&mut self, number: QueueNumber, time: Timestamp) {
        let queue = self.queues.get_mut(&number).expect("the queue exists");
        self.timers.remove(&(std::mem::replace(&mut queue.timer, time), number));
        self.timers.extend(time.unless_never().map(|time| (time, number)));
    }

    fn first_deadline(
        &self,
        number: QueueNumber,
        now: Timestamp,
    ) -> Option<(Timestamp, Deadline, Slot)> {
        let queue = &self.queues[&number];
        let settings = &queue.settings;
        let at_once = Duration::ZERO.into();
        let with_result = settings.keep_finished.max(settings.keep_results);
        let mut first = queue
            .expiring
            .first()
            .and_then(|slot| Some((self.entries[slot].expires_at()?, Deadline::Expires, slot)));
        let mut consider = |next: Option<(Timestamp, Deadline, Slot)>| {
            if next.is_some_and(|next| first.is_none_or(|first| next.0 < first.0)) {
                first = next;
            }
        };
        // Every call comes here, and mostly finds these indexes empty.
        let mut consider_index = |index: &Index, after, event| {
            if index.len() > 0 {
                consider(self.first_deadline_in(index, after, event, now));
            }
        };
        consider_index(queue.index(State::Leased), at_once, Deadline::Lapses);
        consider_index(queue.index(State::Scheduled), at_once, Deadline::FallsDue);
        consider_index(queue.index(State::Dead), settings.keep_dead, Deadline::Retires);
        consider_index(&queue.finished.plain, settings.keep_finished, Deadline::Retires);
        consider_index(&queue.finished.with_result, with_result, Deadline::Retires);
        consider_index(&queue.remembered, settings.dedupe_window.into(), Deadline::Retires);
        consider(self.next_to_age(queue, now).map(|(time, slot)| (time, Deadline::Ages, slot)));
        first
    }

    /// Returns the first deadline among the messages of an index, for each of which `event` comes
    /// so long `after` its time.
    fn first_deadline_in(
        &self,
        index: &Index,
        after: Limit<Duration>,
        event: Deadline,
        now: Timestamp,
    ) -> Option<(Timestamp, Deadline, Slot)> {
        // `keep_dead` must not remove a job before it has moved to its dead-letter queue.
        let slot = index.first().filter(|slot| !self.entries[*slot].is_leaving())?;
        let time = self.entries[slot].time().unless_never()?.after(after).unless_never()?;
        if let (Deadline::Retires, true) = (event, time > now)
            && let Some(stranded) = self.first_stranded(index, after.finite()?, now)
        {
            return Some((now, Deadline::IsStranded, stranded));
        }
        Some((time, event, slot))
    }
}
