//! Ack, nack, release and extend for a group. Each takes an offset that [`GroupState::claim`] has
//! returned.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Limit, Outcome, Timestamp};

use super::{GroupState, Outstanding};
use crate::queues::memory::ids::Receipt;

impl GroupState {
    /// Returns the offset whose lease `receipt` names, if that lease is still running. A late claim
    /// also succeeds after the lease has lapsed, until the next attempt begins.
    pub fn claim(
        &mut self,
        receipt: Receipt,
        is_late: bool,
        (last_token, now): (u64, Timestamp),
    ) -> Result<u64, Outcome> {
        let offset = receipt.offset();
        self.undo_rewinding(offset, now);
        let issued = last_token.wrapping_sub(self.void_token);
        let is_ours = (1..=issued).contains(&receipt.token.wrapping_sub(self.void_token));
        match self.outstanding.get(&offset) {
            Some(delivered) if delivered.token != Some(receipt.token) => Err(Outcome::LeaseLost),
            Some(delivered) if is_late || self.is_running(offset, delivered, now) => Ok(offset),
            Some(_) => {
                self.make_ready(offset);
                Err(Outcome::LeaseLost)
            }
            None if is_ours && offset < self.next => Err(Outcome::Gone),
            None => Err(Outcome::LeaseLost),
        }
    }

    pub fn finish(&mut self, offset: u64) {
        if let Some(old) = self.outstanding.remove(&offset) {
            self.unlink(offset, old.due);
        }
        self.errors.remove(&offset);
        self.finished.add(offset..offset + 1);
    }

    /// Finishes a message that is no longer in the topic.
    pub fn skip(&mut self, offset: u64) {
        self.finish(offset);
        self.note_skipped(1);
    }

    /// Ends a failed attempt: the message is retried, or bound for the dead-letter queue. With a
    /// nonzero `delay`, the group keeps receiving later messages while this one waits. Without one,
    /// the group's backoff applies and keeps later messages back.
    pub fn fail(
        &mut self,
        offset: u64,
        error: Arc<str>,
        (delay, dead): (Option<Duration>, Option<bool>),
        now: Timestamp,
    ) {
        let old = self.outstanding[&offset];
        if dead.unwrap_or(self.retries().is_last(old.attempt)) {
            return self.give_up(offset, error);
        }
        let delay = delay.filter(|delay| !delay.is_zero());
        let wait = delay.unwrap_or_else(|| self.retries().wait_after(old.attempt));
        self.put(offset, Outstanding { token: None, due: now + wait, length: wait.into(), ..old });
        self.note_error(offset, error);
        if delay.is_none() {
            self.holding_back.insert(offset);
        }
    }

    pub fn release(&mut self, offset: u64, delay: Duration, now: Timestamp) {
        let attempt = self.outstanding[&offset].attempt - 1;
        self.put(
            offset,
            Outstanding { token: None, due: now + delay, length: delay.into(), attempt },
        );
    }

    /// Extends a lease, and returns its new end.
    pub fn extend(
        &mut self,
        offset: u64,
        length: Option<Limit<Duration>>,
        now: Timestamp,
    ) -> Timestamp {
        let length = length.unwrap_or(self.outstanding[&offset].length);
        self.begin_again(offset, length, now);
        now.after(length)
    }
}
