//! The steps of a group's poll, in the order in which the poll takes them.

use std::time::Duration;

use millpond_core::cause::LAPSED;
use millpond_core::check::MAX_OUTSTANDING;
use millpond_core::internal::*;
use millpond_core::time::WAITED_STEP;
use millpond_core::{Limit, Timestamp};

use super::{EventLease, GroupState, Outstanding};
use crate::journal::record::Wait;
use crate::queues::late::{LONGEST_GRACE, grace_for};
use crate::queues::memory::ids::Receipt;

impl GroupState {
    /// Returns the time until which polls have to wait, if a lease lapsed through an outage that
    /// ended at `resumed_at`. Its worker has until then to settle it late. The whole group waits,
    /// so that no message overtakes that one.
    pub fn awaits_reports_until(&self, resumed_at: Timestamp, now: Timestamp) -> Option<Timestamp> {
        if resumed_at > now || resumed_at + LONGEST_GRACE <= now {
            return None;
        }
        let over = self.timers.iter().take_while(|(due, _)| *due <= now);
        let ends = over.filter_map(|(_, offset)| {
            let Outstanding { token, due, length, .. } = self.outstanding[offset];
            let ran_through = token.is_some() && due < resumed_at + length.finite()?;
            ran_through.then(|| resumed_at + grace_for(length))
        });
        ends.max().filter(|end| *end > now)
    }

    /// Makes ready the messages whose lease or wait is over.
    pub fn catch_up(&mut self, now: Timestamp) {
        if self.latest_start > now + WAITED_STEP {
            self.rewind(now);
        }
        // If `backoff.max` has been lowered, longer backoffs that are under way are cut to it,
        // since they may be holding back the whole group.
        let latest = now + self.retries().backoff.max;
        let is_too_long = |offset: &u64| {
            let Outstanding { token, due, .. } = self.outstanding[offset];
            token.is_none() && due > latest && !self.dying.contains_key(offset)
        };
        if self.barrier().is_some_and(|offset| is_too_long(&offset)) {
            for offset in self.holding_back.iter().copied().filter(is_too_long).collect::<Vec<_>>()
            {
                self.begin_again(offset, self.retries().backoff.max.into(), now);
            }
        }
        while let Some(&(due, offset)) = self.timers.first()
            && due <= now
        {
            if !self.undo_rewinding(offset, now) {
                self.make_ready(offset);
            }
        }
    }

    /// Has the leases and waits that lie in the future begin again, after the clock has stepped
    /// back. `queues/rewind.rs` does this for queues.
    fn rewind(&mut self, now: Timestamp) {
        for (due, offset) in self.timers.clone() {
            let present =
                self.outstanding[&offset].length.finite().map(|length| Wait::ending(due, length));
            if let Some(present) = present.filter(|wait| wait.is_stranded(now)) {
                let first = self.rewound.get(&offset).copied().unwrap_or(present);
                self.begin_again(offset, present.length().into(), now);
                self.rewound.insert(offset, first);
            }
        }
        self.latest_start = now;
    }

    /// Moves the group past the messages below `start`, which retention has dropped, and counts
    /// them as skipped.
    pub fn skip_to(&mut self, start: u64, now: Timestamp) {
        for offset in self.lost(start, now).collect::<Vec<_>>() {
            self.skip(offset);
        }
        self.note_skipped(self.finished.count_open(self.next..start));
        self.finished.add(self.next..start);
        self.next = self.finished.next_open(self.next);
    }

    /// Marks for the dead-letter queue those of the next `most` ready messages whose last allowed
    /// attempt has lapsed.
    pub fn give_up_lapsed(&mut self, most: usize) {
        for offset in self.ready.iter().take(most).copied().collect::<Vec<_>>() {
            let Outstanding { token, attempt, .. } = self.outstanding[&offset];
            if token.is_some() && self.retries().is_last(attempt) {
                self.give_up(offset, LAPSED.into());
            }
        }
    }

    /// Leases up to `most` messages below `end`. Each lease increments `token` and takes the new
    /// value.
    pub fn lease(
        &mut self,
        (most, end): (usize, u64),
        (now, length): (Timestamp, Limit<Duration>),
        token: &mut u64,
    ) -> Vec<EventLease> {
        let end = self.barrier().map_or(end, |barrier| barrier.min(end));
        let (again, may_go_on) = self.next_retries(most, end);
        let mut again = again.into_iter();
        let mut leases = Vec::new();
        while leases.len() < most
            && let Some((offset, attempt)) =
                again.next().or_else(|| may_go_on.then(|| self.take_new(end))?)
        {
            if attempt > 1 && self.outstanding[&offset].token.is_some() {
                self.note_error(offset, LAPSED.into());
            }
            *token = token.wrapping_add(1);
            let token = *token;
            let due = now.after(length);
            self.put(offset, Outstanding { token: Some(token), due, length, attempt });
            if self.runs_alone(attempt) {
                self.holding_back.insert(offset);
            }
            let receipt = Receipt::of_offset(offset, token).to_text();
            leases.push(EventLease { offset, attempt, receipt });
        }
        leases
    }

    /// Returns the offsets to deliver again, each with the number of its new attempt, and whether
    /// new messages may follow them in the same poll.
    fn next_retries(&self, most: usize, end: u64) -> (Vec<(u64, u32)>, bool) {
        let mut again = Vec::new();
        let mut is_one_running = None;
        for &offset in self.ready.range(..end) {
            let attempt = self.outstanding[&offset].attempt.saturating_add(1);
            if again.len() == most {
                break;
            } else if !self.runs_alone(attempt) {
                again.push((offset, attempt));
            } else if !*is_one_running.get_or_insert_with(|| self.is_last_attempt_running()) {
                return (if again.is_empty() { vec![(offset, attempt)] } else { again }, false);
            }
        }
        (again, true)
    }

    /// Returns the next offset below `end` that has never been delivered, with its attempt number
    /// of 1, and moves `next` past it.
    fn take_new(&mut self, end: u64) -> Option<(u64, u32)> {
        let offset = self.next;
        (offset < end && self.outstanding.len() < MAX_OUTSTANDING).then(|| {
            self.next = self.finished.next_open(offset + 1);
            (offset, 1)
        })
    }

    fn is_last_attempt_running(&self) -> bool {
        self.outstanding.iter().any(|(offset, it)| {
            it.token.is_some() && self.runs_alone(it.attempt) && !self.ready.contains(offset)
        })
    }

    /// Returns the offset of the message that holds back all later ones, if there is one.
    fn barrier(&self) -> Option<u64> {
        self.holding_back.range(self.finished.end()..).next().copied()
    }
}
