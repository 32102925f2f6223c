//! The one place where a job ends. Whatever has to follow the end of a job belongs here, and
//! nowhere else is a message made done, canceled or dead, or purged.
//!
//! An ending emits one record, into room that its caller has reserved.

use std::time::Duration;

use millpond_core::State;

use crate::journal::numbers::{Identity, QueueNumber, Slot};
use crate::journal::record::{Flags, Record, Status};
use crate::{Context, Machine};

pub enum Ending<'a> {
    Done,
    Canceled,
    /// The job has failed for good. The status has its last attempt and its error.
    Dead(Status<'a>),
    /// An operator removes the message, whatever its state, and all memory of its id.
    Purged,
}

impl Machine {
    /// Ends one job. A dead job can end again, since it can be acked late, canceled or purged.
    #[inline]
    pub(crate) fn end(&mut self, cx: &mut Context, slot: Slot, ending: Ending) {
        match ending {
            Ending::Done => self.finish(cx, slot, State::Done),
            Ending::Canceled => self.finish(cx, slot, State::Canceled),
            Ending::Dead(status) => {
                let ticket = self.take_ticket();
                let status = Status { state: State::Dead, time: cx.now, ticket, ..status };
                self.emit(cx, Record::Moved { slot, status });
            }
            Ending::Purged => self.emit(cx, Record::Removed { slot }),
        }
    }

    /// Ends all of a queue's jobs by deleting the queue. That is one record for any backlog, and
    /// the timer visits the messages afterwards, to free them.
    pub(crate) fn end_all(&mut self, cx: &mut Context, number: QueueNumber) {
        self.emit(cx, Record::QueueDeleted { number });
    }

    /// Makes a message done or canceled, and keeps as much of it as its queue's settings ask.
    fn finish(&mut self, cx: &mut Context, slot: Slot, state: State) {
        let is_kept = self.settings_of(slot).keep_finished != Duration::ZERO.into();
        if !is_kept && !self.entries[slot].flags.has(Flags::CHOSEN_ID) {
            return self.emit(cx, Record::Removed { slot });
        }
        let ticket = self.take_ticket();
        let status = Status { state, time: cx.now, ticket, ..self.entries[slot].settled_status() };
        if is_kept {
            self.emit(cx, Record::Moved { slot, status });
        } else {
            self.retire(cx, slot, status);
        }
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
            self.emit(cx, Record::Moved { slot, status: Status { expires_at: None, ..status } });
        } else {
            self.emit(cx, Record::Removed { slot });
        }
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
