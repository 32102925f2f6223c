//! Receives: each starts an attempt under a new lease.

use std::sync::Arc;
use std::time::Duration;

use super::entry::Flags;
use super::ids::Receipt;
use super::inspect::Unread;
use super::record::{Lease, Location, Record, Status, bound};
use super::slab::Slot;
use super::{Context, Machine, Purpose, STEP};
use crate::check::MAX_BATCH_BYTES;
use crate::{Limit, Receive, Result, State};

/// What a receive got.
#[derive(Default)]
pub struct Leased {
    /// Each message and its receipt.
    pub messages: Vec<(Unread, String)>,
    /// They may be handed out once the record here is durable. Their leases need not be.
    pub depends_on: Location,
    /// It got nothing only because the queue has more catching up to do.
    pub try_again: bool,
}

impl Machine {
    /// With `create`, this counts as a first use of the queue.
    pub fn receive(
        &mut self,
        cx: &mut Context,
        name: &str,
        request: &Receive,
        create: bool,
    ) -> Result<Leased> {
        let Some(number) = self.find(name) else {
            if create {
                self.update_queue(cx, name, |_, _| Ok(()))?;
            }
            return Ok(Leased::default());
        };
        self.catch_up(cx, number)?;
        self.queue_mut(number).asked_at = Some(cx.now);
        let queue = &self.queues[&number];
        let mut count = self.deliverable(queue, cx.now).min(request.max);
        if count == 0 {
            return Ok(Leased::default());
        }
        let worker: Option<Arc<str>> = request.worker.as_deref().map(Into::into);
        let (has_keys, has_rate) = (!queue.keys.is_empty(), queue.settings.rate.finite().is_some());
        // With keys there may be a tally for each message, and a step of messages to hold.
        let each = bound::RECORD
            + worker.as_deref().map_or(0, str::len)
            + usize::from(has_keys) * bound::MOVE;
        let once = (usize::from(has_keys) * STEP + usize::from(has_rate)) * bound::MOVE;
        // On a full disk there may be room for fewer.
        while let Err(error) = cx.journal.reserve(count * each + once, Purpose::Drain) {
            count /= 2;
            if count == 0 {
                return Err(error);
            }
        }

        let (default_length, timeout) = (queue.settings.lease, queue.settings.timeout);
        let mut leased = Leased { depends_on: queue.revealed, ..Leased::default() };
        leased.messages.reserve_exact(count);
        let (mut bytes, mut held) = (0, 0);
        while leased.messages.len() < count && held < STEP {
            let queue = &self.queues[&number];
            let Some(slot) = queue.line(State::Ready).first() else { break };
            let entry = &self.entries[slot];
            let is_too_much = bytes > 0 && bytes + entry.bytes as usize > MAX_BATCH_BYTES;
            if entry.is_held() || is_too_much || entry.expires_at().is_some_and(|at| at <= cx.now) {
                break;
            } else if self.has_lost_turn(queue, slot, cx.now) {
                self.hold(cx, slot);
                held += 1;
                continue;
            }
            bytes += entry.bytes as usize;
            leased.depends_on = leased.depends_on.max(entry.location);
            let length = request.lease.unwrap_or_else(|| entry.lease_length(default_length));
            let key = entry.key().map(|key| &*queue.keys[key].name);
            let tally = key.and_then(|key| self.tally(queue, Some(key), 1, cx.now));
            let waited = cx.now.since(entry.time());
            self.activity(number).note_delivery(waited);
            let receipt = self.lease(cx, slot, (length, timeout), worker.clone());
            tally.into_iter().for_each(|tally| self.emit(cx, tally));
            leased.messages.push((self.unread(slot), receipt.to_text()));
        }
        let count = leased.messages.len() as u64;
        let tally = self.tally(&self.queues[&number], None, count, cx.now).filter(|_| count > 0);
        tally.into_iter().for_each(|tally| self.emit(cx, tally));
        self.review(cx, number);
        leased.try_again = count == 0 && self.deliverable(&self.queues[&number], cx.now) > 0;
        Ok(leased)
    }

    /// Starts an attempt, with a lease of `length` that lasts no longer than `timeout`.
    #[inline]
    fn lease(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        (length, timeout): (Limit<Duration>, Limit<Duration>),
        worker: Option<Arc<str>>,
    ) -> Receipt {
        let entry = &self.entries[slot];
        self.next_token = self.next_token.wrapping_add(1);
        let receipt = Receipt { slot, tag: entry.identity.tag(), token: self.next_token };
        let lease =
            Lease { token: receipt.token, leased_at: cx.now, length, extensions: 0, worker };
        let mut status = Status {
            state: State::Leased,
            time: cx.now.after(length.min(timeout)),
            attempts: entry.attempts.saturating_add(1),
            lease: Some(Box::new(lease)),
            ..entry.status()
        };
        status.flags.set(Flags::LAPSED, false);
        self.emit(cx, Record::Moved { slot, status });
        receipt
    }
}
