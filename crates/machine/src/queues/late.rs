//! The rules for settling after a lease has lapsed, so that an outage does not waste the work that
//! went on through it.

use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Limit, Outcome, Timestamp};

use super::turns::waits_for_key;
use crate::journal::numbers::Slot;
use crate::journal::record::Flags;
use crate::{Context, Machine};

/// The longest time that a worker gets to report after an outage.
pub const LONGEST_GRACE: Duration = Duration::from_secs(5);

/// Returns how long a worker has to report after an outage, if its lease has this length.
pub fn grace_for(lease: Limit<Duration>) -> Duration {
    lease.finite().map_or(LONGEST_GRACE, |length| (2 * length).min(LONGEST_GRACE))
}

impl Machine {
    /// Records that workers could not reach the broker until `now`, since it was down or stood
    /// still.
    pub fn note_outage(&mut self, now: Timestamp) {
        self.resumed_at = now;
    }

    /// Returns the time until which a message whose lease is lapsing is kept for its worker. That
    /// time is long past, unless the attempt ran through an outage.
    pub(crate) fn reports_by(&self, slot: Slot, now: Timestamp) -> Timestamp {
        let lease = self.entries[slot].lease().expect("it is leased");
        // An outage can lie in the future, after the clock has stepped back.
        let ran_through = lease.leased_at < self.resumed_at && self.resumed_at <= now;
        if ran_through { self.resumed_at + grace_for(lease.length) } else { Timestamp::default() }
    }

    /// Returns the place in its key's line at which a lapsed attempt can go on, or `None` if the
    /// message has no key. Fails if the queue's `timeout` or a concurrency limit refuses the
    /// attempt.
    pub(crate) fn place_to_go_on(&self, cx: &Context, slot: Slot) -> Result<Option<u64>, Outcome> {
        let entry = &self.entries[slot];
        let queue = &self.queues[&entry.queue];
        let leased_at = entry.last_lease().expect("it was claimed").leased_at;
        if cx.now >= leased_at.after(queue.settings.timeout)
            || Limit::Finite(queue.counts().leased) >= queue.settings.concurrency
        {
            return Err(Outcome::LeaseLost);
        }
        let Some(line) = entry.key().map(|key| &queue.keys[key]) else { return Ok(None) };
        // A message that the lapse made dead has left the line, and goes before all that are in it.
        let place = entry.place_in_line().map(|(_, place)| place).or_else(|| {
            line.first_place().map_or(Some(entry.ticket()), |first| first.checked_sub(1))
        });
        place
            .filter(|place| !waits_for_key(queue, line, *place))
            .map(Some)
            .ok_or(Outcome::LeaseLost)
    }

    /// Returns whether `token` names a lease of this message that can be settled late.
    pub(crate) fn can_be_late(&self, slot: Slot, token: u64, now: Timestamp) -> bool {
        let entry = &self.entries[slot];
        let is_open = entry.flags.has(Flags::CAN_BE_LATE)
            || entry.lease().is_some_and(|_| entry.time() > now || !self.has_timed_out(slot));
        is_open && entry.last_lease().is_some_and(|lease| lease.token == token)
    }
}
