//! Writes what a job remembers: its failed attempts, its progress and its result.
//!
//! An attempt that ends in an ack or a cancel needs no record, since the finished message keeps its
//! lease. So a job that succeeds at once has no story to store.

use millpond_core::cause::TIMED_OUT;
use millpond_core::internal::*;
use millpond_core::{Attempt, AttemptOutcome, Result, Story, Timestamp};

use crate::journal::Purpose;
use crate::journal::numbers::Slot;
use crate::journal::record::{Flags, Record, bound};
use crate::journal::story::{Part, attempt_value};
use crate::{Context, Machine};

impl Machine {
    /// Sets one part of a job's story, in room that the caller has reserved.
    pub(crate) fn tell(&mut self, cx: &mut Context, slot: Slot, part: Part, value: &[u8]) {
        self.emit(cx, Record::Story { slot, part, value });
    }

    /// Adds an attempt that failed `at` a time to its job's story.
    pub(crate) fn tell_failure(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        at: Timestamp,
        error: &str,
        is_unanswered: bool,
    ) {
        self.take_back_lapse(cx, slot);
        let entry = &self.entries[slot];
        let lease = entry.last_lease().expect("only an attempt can fail");
        let outcome = match is_unanswered {
            true if error == TIMED_OUT => AttemptOutcome::TimedOut,
            true => AttemptOutcome::Lapsed,
            false => AttemptOutcome::Failed,
        };
        let attempt = AttemptFields {
            attempt: entry.attempts(),
            worker: lease.worker.as_deref().map(Into::into),
            started_at: lease.leased_at,
            ended_at: Some(at),
            outcome: Some(outcome),
            error: Some(error.into()),
        };
        self.tell_attempt(cx, slot, &attempt.build());
    }

    fn tell_attempt(&mut self, cx: &mut Context, slot: Slot, attempt: &Attempt) {
        let last = self.stories.last_attempt(slot);
        let next = last.map_or(Part::FIRST_ATTEMPT, |last| Part(last.0.saturating_add(1)));
        self.tell(cx, slot, next, &attempt_value(attempt));
    }

    /// Removes a lapsed attempt from its job's story, if its worker is now settling it late.
    #[inline]
    pub(crate) fn take_back_lapse(&mut self, cx: &mut Context, slot: Slot) {
        if self.entries[slot].flags.has(Flags::CAN_BE_LATE)
            && let Some(last) = self.stories.last_attempt(slot)
        {
            self.tell(cx, slot, last, &[]);
        }
    }

    /// Gives a job that has just been stored the story that it had elsewhere. That takes up to
    /// [`bound::story`].
    pub(crate) fn retell(&mut self, cx: &mut Context, slot: Slot, story: &Story) {
        for (part, text) in [
            (Part::RESULT, story.result.as_ref().map(|json| json.as_str())),
            (Part::PROGRESS, story.progress.as_ref().map(|json| json.as_str())),
            (Part::REPLACED_BY, story.replaced_by.as_deref()),
        ] {
            if let Some(text) = text {
                self.tell(cx, slot, part, text.as_bytes());
            }
        }
        for attempt in &story.attempts {
            self.tell_attempt(cx, slot, attempt);
        }
    }

    /// Notes that a caller waits for a job's end, and returns the slot that
    /// [`Self::take_ended_jobs`] will give then. Returns `None` if there is no unfinished job with
    /// this id.
    pub fn await_end(&mut self, cx: &mut Context, name: &str, id: &str) -> Result<Option<Slot>> {
        let number = self.look_at(cx, name)?;
        let is_unfinished = |slot: &Slot| !self.entries[*slot].state.is_finished();
        let Some(slot) = self.lookup(number, id).filter(is_unfinished) else { return Ok(None) };
        if !self.stories.has_result(slot) {
            cx.journal.reserve(bound::MOVE, Purpose::Drain)?;
            self.tell(cx, slot, Part::RESULT, b"null");
        }
        Ok(Some(slot))
    }

    /// Takes the slots of the jobs that have ended, and that somebody may be waiting for.
    pub fn take_ended_jobs(&mut self) -> impl Iterator<Item = Slot> {
        self.ended_jobs.drain(..)
    }

    #[inline]
    pub(crate) fn wake_waiters_of(&mut self, slot: Slot) {
        if self.stories.has_result(slot) {
            self.ended_jobs.push(slot);
        }
    }
}
