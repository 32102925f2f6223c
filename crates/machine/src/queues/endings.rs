//! The one place where a job ends. Whatever has to follow the end of a job belongs here, and
//! nowhere else is a message made done, canceled or dead, or purged.
//!
//! An ending emits its records into room that its caller has reserved. Its bundle learns of it as
//! they are applied.

use std::time::Duration;

use millpond_core::{Json, Limit, State};

use crate::journal::numbers::{Identity, QueueNumber, Slot};
use crate::journal::record::{Flags, Record, Status};
use crate::journal::story::Part;
use crate::{Context, Machine};

pub enum Ending<'a> {
    /// The job was acked, with its result if it has one.
    Done(Option<&'a Json>),
    Canceled,
    /// The job has failed for good, and is dead or moves to a dead-letter queue. The status has its
    /// last attempt and its error.
    Failed(Status<'a>),
    /// The job is dead though no attempt has just failed, so it stays in its queue. The status has
    /// the reason.
    Dead(Status<'a>),
    /// An operator removes the message, whatever its state, and all memory of its id.
    Purged,
}

impl Machine {
    /// Ends one job. A dead job can end again, since it can be acked late, canceled or purged.
    #[inline]
    pub(crate) fn end(&mut self, cx: &mut Context, slot: Slot, ending: Ending) {
        self.wake_waiters_of(slot);
        match ending {
            Ending::Done(result) => {
                self.take_back_lapse(cx, slot);
                self.note_member_done(cx, slot, result.map_or("", Json::as_str));
                if let Some(result) = result.filter(|result| result.as_str() != "null") {
                    self.tell(cx, slot, Part::RESULT, result.as_str().as_bytes());
                }
                self.finish(cx, slot, State::Done);
            }
            Ending::Canceled => self.finish(cx, slot, State::Canceled),
            Ending::Failed(mut status) => {
                status.flags.set(Flags::LEAVING, self.dead_letter_queue_of(slot).is_some());
                self.make_dead(cx, slot, status);
            }
            Ending::Dead(status) => self.make_dead(cx, slot, status),
            Ending::Purged => self.emit(cx, Record::Removed { slot }),
        }
    }

    /// Ends all of a queue's jobs by deleting the queue. That is one record for any backlog, and
    /// the timer visits the messages afterwards, to free them.
    pub(crate) fn end_all(&mut self, cx: &mut Context, number: QueueNumber) {
        self.emit(cx, Record::QueueDeleted { number });
    }

    fn make_dead(&mut self, cx: &mut Context, slot: Slot, status: Status) {
        let status =
            Status { state: State::Dead, time: cx.now, ticket: self.take_ticket(), ..status };
        self.emit(cx, Record::Moved { slot, status });
    }

    /// Makes a message done or canceled, and keeps as much of it as its queue's settings ask.
    #[inline]
    fn finish(&mut self, cx: &mut Context, slot: Slot, state: State) {
        let is_recent = self.settings_of(slot).keep_last != 0.into();
        let is_kept = is_recent || self.kept_for(slot) != Duration::ZERO.into();
        if !is_kept && !self.entries[slot].flags.has(Flags::CHOSEN_ID) {
            return self.emit(cx, Record::Removed { slot });
        }
        let ticket = self.take_ticket();
        let entry = &self.entries[slot];
        let mut status =
            Status { state, time: cx.now, ticket, place: None, ..entry.settled_status() };
        // A cancel ends an attempt only if that is running, but an ack can also end one late.
        let lease = if state == State::Done { entry.last_lease() } else { entry.lease() };
        status.flags.set(Flags::KEEPS_LEASE, lease.is_some());
        status.flags.set(Flags::RECENT, is_recent);
        if is_kept {
            self.emit(cx, Record::Moved { slot, status });
        } else {
            self.retire(cx, slot, status);
        }
    }

    /// Returns how long a done or canceled message stays, whatever `keep_last` says.
    #[inline]
    pub(crate) fn kept_for(&self, slot: Slot) -> Limit<Duration> {
        let settings = self.settings_of(slot);
        match self.stories.has_result(slot) {
            true => settings.keep_finished.max(settings.keep_results),
            false => settings.keep_finished,
        }
    }

    /// Turns a dead job that has been copied to its dead-letter queue into a trace, which is in no
    /// listing but can be read by its id for the queue's `dedupe_window`.
    pub(crate) fn leave_trace(&mut self, cx: &mut Context, slot: Slot) {
        let mut status = Status { expiry: None, ..self.entries[slot].status() };
        status.flags.set(Flags::REMEMBERED, true);
        status.flags.set(Flags::CAN_BE_LATE, false);
        self.emit(cx, Record::Moved { slot, status });
    }

    /// Removes a finished message whose retention is over. A chosen id is remembered for the rest
    /// of the `dedupe_window`.
    pub(crate) fn retire(&mut self, cx: &mut Context, slot: Slot, mut status: Status) {
        // If the retention was restarted after the clock was set back, `wait` has the original
        // finishing time. The `dedupe_window` counts from the later of the two times.
        let finished_at = status.wait.map_or(status.time, |first| first.start.max(status.time));
        let forget_at = finished_at + self.settings_of(slot).dedupe_window;
        let has_id_to_keep =
            status.flags.has(Flags::CHOSEN_ID) && !status.flags.has(Flags::REMEMBERED);
        if has_id_to_keep && forget_at > cx.now {
            status.flags.set(Flags::REMEMBERED, true);
            status.flags.set(Flags::CAN_BE_LATE, false);
            status.flags.set(Flags::RECENT, false);
            self.emit(cx, Record::Moved { slot, status: Status { expiry: None, ..status } });
        } else {
            self.emit(cx, Record::Removed { slot });
        }
    }

    /// Removes finished messages whose retention is over, and which have no chosen id to remember.
    pub(crate) fn retire_all(&mut self, cx: &mut Context, slots: &[Slot]) {
        self.emit(cx, Record::RemovedAll { slots: slots.into() });
    }

    /// Frees the id of a finished message. A dead message may still be redriven, so it stays under
    /// a new id, and any other is removed.
    pub(crate) fn free_id(&mut self, cx: &mut Context, slot: Slot) {
        let record = if self.entries[slot].is_gone() {
            Record::Removed { slot }
        } else {
            // The counter is random and not `next_id`. A commit's stored answer keeps only the
            // starting value of `next_id`, so the ids of the commit's messages must be consecutive.
            let identity = Identity::generate(cx.now, self.random.u64(..), slot);
            Record::Renamed { slot, identity }
        };
        self.emit(cx, record);
    }
}
