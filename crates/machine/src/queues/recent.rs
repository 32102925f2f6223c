//! Keeps a queue's latest finished jobs, as `keep_last` asks. A job that is no longer among them
//! stays only if `keep_finished` or `keep_results` says so.

use millpond_core::internal::*;
use millpond_core::{KEEP_LAST_BYTES, KEEP_LAST_FOR, Result, Timestamp};

use super::memory::queue::QueueState;
use crate::journal::Purpose;
use crate::journal::numbers::{QueueNumber, Slot};
use crate::journal::record::{Flags, Record, Status, bound};
use crate::{Context, Machine};

impl Machine {
    /// Says whether the disk is full. While it is, `keep_last` keeps nothing, and each queue's timer
    /// lets go of what it kept.
    pub fn set_disk_full(&mut self, cx: &Context, is_full: bool) {
        if !std::mem::replace(&mut self.is_disk_full, is_full) && is_full {
            for number in self.queues.keys().copied().collect::<Vec<_>>() {
                self.arm_timer(number, cx.now);
            }
        }
    }

    /// Returns how many of a queue's recent jobs are beyond what `keep_last` keeps.
    #[inline]
    fn excess_of_recent(&self, queue: &QueueState) -> usize {
        let most = queue.settings.keep_last.finite().filter(|_| !self.is_disk_full);
        queue.finished.excess(most.unwrap_or(0), KEEP_LAST_BYTES)
    }

    /// Returns the oldest of a queue's recent jobs, and when it stops being one.
    #[inline]
    pub(crate) fn next_to_age(
        &self,
        queue: &QueueState,
        now: Timestamp,
    ) -> Option<(Timestamp, Slot)> {
        let slot = queue.finished.first_recent()?;
        let is_over = self.excess_of_recent(queue) > 0;
        Some((if is_over { now } else { self.entries[slot].time() + KEEP_LAST_FOR }, slot))
    }

    /// Lets go of the recent jobs that newer ones have pushed out. The call that finished those does
    /// this, so that a busy queue does not keep the timer busy too.
    #[inline]
    pub(crate) fn trim_recent(&mut self, cx: &mut Context, number: QueueNumber) -> Result<()> {
        let excess = self.excess_of_recent(&self.queues[&number]);
        if excess == 0 {
            return Ok(());
        }
        cx.journal.reserve(excess * bound::MOVE, Purpose::Drain)?;
        let queue = &self.queues[&number];
        let oldest: Vec<_> = queue.finished.recent().take(excess).collect();
        // Mostly nothing is to stay of any of them, and one record can say so.
        let leaves_nothing = |slot: &Slot| {
            let entry = &self.entries[*slot];
            !entry.flags.has(Flags::CHOSEN_ID)
                && !self.stories.has_result(*slot)
                && entry.time().after(queue.settings.keep_finished) <= cx.now
        };
        if oldest.iter().all(leaves_nothing) {
            self.retire_all(cx, &oldest);
        } else {
            oldest.into_iter().for_each(|slot| self.age(cx, slot));
        }
        Ok(())
    }

    /// Takes a job out of the recent ones, in room that the caller has reserved.
    #[inline]
    pub(crate) fn age(&mut self, cx: &mut Context, slot: Slot) {
        let entry = &self.entries[slot];
        let mut status = Status { wait: self.waits.get(slot), ..entry.status() };
        status.flags.set(Flags::RECENT, false);
        if entry.time().after(self.kept_for(slot)) > cx.now {
            self.emit(cx, Record::Moved { slot, status });
        } else {
            self.retire(cx, slot, status);
        }
    }
}
