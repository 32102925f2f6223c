//! Gives messages their queue's `ttl`, when they arrive and when that setting changes.

use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Commit, Error, Limit, Result, State, Timestamp};

use crate::journal::Purpose;
use crate::journal::numbers::Slot;
use crate::journal::record::{Expiry, Record, Status, bound};
use crate::{Context, Machine, STEP};

/// How many slots one step looks at. Most belong to other queues, and cost next to nothing.
const SLOTS_IN_STEP: u32 = 16 * STEP as u32;

/// Returns the expiry that a queue's `ttl` gives a message which has arrived at `start`. If that would
/// end before the message is `due`, it counts from then instead.
#[inline]
pub fn expiry_under(ttl: Limit<Duration>, start: Timestamp, due: Timestamp) -> Option<Expiry> {
    let ttl = ttl.finite()?;
    let from = if due < start + ttl { start } else { due };
    Some(Expiry { at: from + ttl, from: Some(from) })
}

impl Machine {
    /// Refuses a commit with a message whose own `ttl` would end during its queue's `delay`.
    pub(crate) fn check_ttls(&self, commit: &Commit) -> Result<()> {
        for (queue, message) in commit.addressed() {
            if let MessageParts { ttl: Some(ttl), due: None, .. } = *message.parts()
                && ttl <= self.settings_for(queue).delay
            {
                return Err(Error::invalid(format!(
                    "the message could never run: its `ttl` is no longer than the `delay` of queue \
                     {queue:?}; make the `ttl` longer, or give a `delay` of 0"
                )));
            }
        }
        Ok(())
    }

    /// Returns when a message falls due, if it is scheduled and has had no attempt.
    fn first_due(&self, slot: Slot) -> Option<Timestamp> {
        let entry = &self.entries[slot];
        let is_new = entry.state == State::Scheduled && entry.attempts() == 0;
        is_new.then(|| self.unreleased(slot).map_or(entry.time(), |follower| follower.not_before))
    }

    /// Passes a queue's `ttl` on to a step's worth of its unfinished messages, from the slot `first`
    /// on. Returns where to go on, or `None` at the end. It goes by slots, since a message keeps its
    /// slot whatever happens to it between two steps.
    pub fn apply_ttl(&mut self, cx: &mut Context, name: &str, first: Slot) -> Result<Option<Slot>> {
        let Some(number) = self.find(name) else { return Ok(None) };
        let ttl = self.queues[&number].settings.ttl;
        let end = first.0.saturating_add(SLOTS_IN_STEP).min(self.entries.end().0);
        let changes = (first.0..end).map(Slot).filter_map(|slot| {
            let entry = self
                .entries
                .get(slot)
                .filter(|it| it.queue == number && !it.state.is_finished())?;
            let old = entry.expiry();
            let start = old.map_or(Some(cx.now), |old| old.from)?;
            let has_old_ttl = old != expiry_under(ttl, start, start);
            let due = || self.first_due(slot).unwrap_or(start);
            has_old_ttl.then(|| (slot, expiry_under(ttl, start, due())))
        });
        let changes: Vec<_> = changes.take(STEP).collect();
        let next = changes.get(STEP - 1).map_or(end, |(last, _)| last.0 + 1);
        if !changes.is_empty() {
            let bytes = changes.iter().map(|(slot, _)| bound::RECORD + self.worker_bytes(*slot));
            cx.journal.reserve(bytes.sum(), Purpose::Drain)?;
            for (slot, expiry) in changes {
                let expiry = expiry.map(|new| Expiry { at: new.at.max(cx.now), ..new });
                let status = Status { expiry, ..self.whole_status(slot) };
                self.emit(cx, Record::Moved { slot, status });
            }
            self.after_change(cx, number);
        }
        Ok((next < self.entries.end().0).then_some(Slot(next)))
    }
}
