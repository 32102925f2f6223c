//! Receives: each starts an attempt under a new lease.

use std::sync::Arc;

use super::entry::Flags;
use super::ids::Receipt;
use super::inspect::Unread;
use super::queue::QueueNumber;
use super::record::{Lease, Location, Record, Status, bound};
use super::slab::Slot;
use super::{Context, Machine, Purpose};
use crate::check::MAX_BATCH_BYTES;
use crate::{Receive, Result, State, Timestamp};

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
        let mut slots = self.next_in_line(number, request.max, cx.now);
        if slots.is_empty() {
            return Ok(Leased {
                try_again: self.queues[&number].can_deliver(),
                ..Leased::default()
            });
        }
        let worker: Option<Arc<str>> = request.worker.as_deref().map(Into::into);
        let each = bound::RECORD + worker.as_deref().map_or(0, str::len);
        // On a full disk there may be room for fewer.
        while let Err(error) = cx.journal.reserve(slots.len() * each, Purpose::Drain) {
            slots.truncate(slots.len() / 2);
            if slots.is_empty() {
                return Err(error);
            }
        }

        let queue = &self.queues[&number];
        let (default_length, timeout) = (queue.settings.lease, queue.settings.timeout);
        let mut leased = Leased { depends_on: queue.revealed, ..Leased::default() };
        leased.messages.reserve_exact(slots.len());
        for slot in slots {
            let entry = &self.entries[slot];
            self.next_token = self.next_token.wrapping_add(1);
            let receipt = Receipt { slot, tag: entry.identity.tag(), token: self.next_token };
            let length = request.lease.unwrap_or_else(|| entry.lease_length(default_length));
            let (token, worker) = (receipt.token, worker.clone());
            let lease = Lease { token, leased_at: cx.now, length, extensions: 0, worker };
            let mut status = Status {
                state: State::Leased,
                time: cx.now.after(length.min(timeout)),
                attempts: entry.attempts.saturating_add(1),
                lease: Some(Box::new(lease)),
                ..entry.status()
            };
            status.flags.set(Flags::LAPSED, false);
            leased.depends_on = leased.depends_on.max(entry.location);
            self.emit(cx, Record::Moved { slot, status });
            leased.messages.push((self.unread(slot), receipt.to_text()));
        }
        self.review(number, cx.now);
        Ok(leased)
    }

    fn next_in_line(&self, number: QueueNumber, max: usize, now: Timestamp) -> Vec<Slot> {
        let queue = &self.queues[&number];
        if !queue.can_deliver() {
            return Vec::new();
        }
        let mut bytes = 0;
        let fits = |slot: &Slot| {
            let (entry, is_first) = (&self.entries[*slot], bytes == 0);
            bytes += entry.bytes as usize;
            let has_expired = entry.expires_at().is_some_and(|expiry| expiry <= now);
            !has_expired && (is_first || bytes <= MAX_BATCH_BYTES)
        };
        queue.line(State::Ready).iter().take(max).take_while(fits).collect()
    }
}
