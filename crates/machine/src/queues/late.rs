//! The rules for settling after a lease has lapsed, so that an outage does not waste the work that
//! went on through it.

use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Limit, Outcome, Timestamp};

use super::turns::waits_for_key;
use crate::journal::numbers::Slot;
use crate::journal::record::Flags;
use crate::{Context, Machine};

/// The longest time after a broker outage for which a job whose lease has lapsed is kept for its
/// worker to settle.
pub const LONGEST_GRACE: Duration = Duration::from_secs(5);

/// Returns how long after a broker outage a worker has to settle a lapsed lease of this length,
/// before the job can go to another worker.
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
        // If the clock was set back, `resumed_at` may lie in the future. That outage is ignored.
        let ran_through = lease.leased_at < self.resumed_at && self.resumed_at <= now;
        if ran_through { self.resumed_at + grace_for(lease.length) } else { Timestamp::default() }
    }

    /// For extending a lease that has already lapsed: returns the position that the message takes
    /// among those with its key, or `None` if it has no key. Fails if the queue's `timeout` or a
    /// concurrency limit forbids resuming the attempt.
    pub(crate) fn place_to_go_on(&self, cx: &Context, slot: Slot) -> Result<Option<u64>, Outcome> {
        let entry = &self.entries[slot];
        let queue = &self.queues[&entry.queue];
        let leased_at = entry.last_lease().expect("it was claimed").leased_at;
        if cx.now >= leased_at.after(self.timeout_of(slot))
            || Limit::Finite(queue.counts().leased) >= queue.settings.concurrency
        {
            return Err(Outcome::LeaseLost);
        }
        let Some(line) = entry.key().map(|key| &queue.keys[key]) else { return Ok(None) };
        // If the lapse made the message dead, it has lost its position among its key's messages,
        // and is put in front of them all.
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
