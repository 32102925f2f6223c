//! Receives from a queue. Each message that a receive takes starts an attempt under a new lease.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::check::MAX_BATCH_BYTES;
use millpond_core::internal::*;
use millpond_core::{Batching, Limit, Receive, Result, State, Timestamp};

use super::memory::entry::Entry;
use super::memory::ids::Receipt;
use super::reading::unread::Unread;
use crate::journal::Purpose;
use crate::journal::numbers::{QueueNumber, Slot};
use crate::journal::record::{Flags, Lease, Location, Record, bound};
use crate::{Context, Machine, STEP};

/// The result of a receive.
#[derive(Default)]
pub struct Leased {
    /// Each message and its receipt.
    pub messages: Vec<(Unread, Receipt)>,
    /// The record that has to be durable before the messages are handed out. Their leases need not
    /// be durable.
    pub depends_on: Location,
    /// Whether the receive got nothing only because it hit its limit of work on expired or
    /// held-back messages. The caller should repeat it at once.
    pub try_again: bool,
    /// For each stretch of `messages` under one lease, the index at which it ends, and its `timeout`: the longest that
    /// an attempt can last, however often it is extended. The worker stops the job when it passes.
    pub timeouts: Vec<(usize, Option<Duration>)>,
    /// Whether the queue has a `concurrency` limit. If so, the worker has to stop the job when its
    /// lease ends, since the next may start then.
    pub has_concurrency: bool,
}

impl Machine {
    /// Leases the next messages of a queue. With `create`, a queue that does not exist is created.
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
                self.queue_mut(self.number_of(name)).asked_at = Some(cx.now);
            }
            return Ok(Leased::default());
        };
        self.catch_up(cx, number)?;
        self.queue_mut(number).asked_at = Some(cx.now);
        let queue = &self.queues[&number];
        let batching = request.parts().batching;
        let candidates = match queue.offered() {
            1.. if batching == Batching::Runs => queue.index(State::Ready).len(),
            offered => offered,
        };
        let mut count = self.allowed_of(candidates, queue, cx.now).min(request.parts().max);
        if count == 0 {
            return Ok(Leased::default());
        }
        let worker: Option<Arc<str>> = request.parts().worker.as_deref().map(Into::into);
        let has_keys = !queue.keys.is_empty();
        let has_rate = queue.settings.rate.finite().is_some();
        // With keys, reserve more: a `key_rate` record for each message, and a record for each of
        // up to `STEP` messages that their key turns out to hold back.
        let each = bound::RECORD
            + worker.as_deref().map_or(0, str::len)
            + usize::from(has_keys) * bound::MOVE;
        let besides = (usize::from(has_keys) * STEP + usize::from(has_rate)) * bound::MOVE;
        // On a full disk there may still be room to lease fewer messages.
        while let Err(error) = cx.journal.reserve(count * each + besides, Purpose::Drain) {
            count /= 2;
            if count == 0 {
                return Err(error);
            }
        }

        let default_length = queue.settings.lease;
        let default_timeout = queue.settings.timeout;
        let mut leased = Leased {
            depends_on: queue.delivery_depends_on,
            has_concurrency: queue.settings.concurrency.finite().is_some(),
            ..Leased::default()
        };
        leased.messages.reserve_exact(count);
        let mut bytes = 0;
        let mut held = 0;
        let mut sharers = Vec::new();
        let mut next_in_run = None;
        let goes_alone = |entry: &Entry| {
            entry.flags.has(Flags::UNANSWERED) && batching == Batching::SuspectsAlone
        };
        let length_of = |entry: &Entry| {
            let length =
                request.parts().lease.unwrap_or_else(|| entry.lease_length(default_length));
            length
                .finite()
                .or(request.parts().lease_if_endless)
                .map_or(Limit::Unlimited, Limit::Finite)
        };
        while leased.messages.len() < count && held < STEP {
            let queue = &self.queues[&number];
            let Some(slot) = next_in_run.or(queue.index(State::Ready).first()) else { break };
            let first = &self.entries[slot];
            if next_in_run.is_some() {
                // A run's messages go in the turn of its first one.
            } else if first.is_held() || !can_follow(bytes, first, cx.now) {
                break;
            } else if self.has_lost_turn(queue, slot, cx.now) {
                held += self.hold_from(cx, slot, STEP - held);
                continue;
            }
            // A job whose last attempt got no answer may have crashed its worker. It is delivered
            // alone, so that another crash fails no other job.
            if goes_alone(first) {
                if !leased.messages.is_empty() {
                    break;
                }
                count = 1;
            }
            // The messages that follow can share the first one's lease record. A message with a key
            // gets a record of its own, since whether its key's limits allow it depends on the
            // leases before it.
            let length = length_of(first);
            let own_timeout = self.own_timeout(slot);
            let timeout = own_timeout.unwrap_or(default_timeout);
            let key = first.key().map(|key| &*queue.keys[key].name);
            let others = queue.index(State::Ready).iter().skip(1);
            for slot in std::iter::once(slot).chain(others).take(count - leased.messages.len()) {
                let entry = &self.entries[slot];
                let can_share_lease = key.is_none()
                    && entry.key().is_none()
                    && length_of(entry) == length
                    && self.own_timeout(slot) == own_timeout
                    && !goes_alone(entry);
                if !(sharers.is_empty() || can_share_lease && can_follow(bytes, entry, cx.now)) {
                    break;
                }
                bytes += entry.bytes as usize;
                leased.depends_on = leased.depends_on.max(entry.location);
                sharers.push(slot);
            }
            let record = key.and_then(|key| self.rate_record(queue, Some(key), 1, cx.now));
            let token = self.lease(cx, (number, &sharers), (length, timeout), worker.clone());
            if let Some(record) = record {
                self.emit(cx, record);
            }
            leased.timeouts.push((leased.messages.len() + sharers.len(), timeout.finite()));
            let queue = &self.queues[&number];
            if batching == Batching::Runs {
                let fits = |next: &Slot| can_follow(bytes, &self.entries[*next], cx.now);
                next_in_run = self.next_in_run(queue, slot).filter(fits);
            }
            let settings = &queue.settings;
            leased.messages.extend(sharers.drain(..).map(|slot| {
                let tag = self.entries[slot].id_prefix.tag();
                (self.unread_with(slot, settings), Receipt { slot, tag, token })
            }));
        }
        let count = leased.messages.len() as u64;
        let record =
            self.rate_record(&self.queues[&number], None, count, cx.now).filter(|_| count > 0);
        if let Some(record) = record {
            self.emit(cx, record);
        }
        self.after_change(cx, number);
        leased.try_again = count == 0 && self.deliverable(&self.queues[&number], cx.now) > 0;
        Ok(leased)
    }

    /// Starts an attempt on each of `slots`, under one lease of `length` that lasts no longer than
    /// `timeout`. Returns the lease's token.
    fn lease(
        &mut self,
        cx: &mut Context,
        (queue, slots): (QueueNumber, &[Slot]),
        (length, timeout): (Limit<Duration>, Limit<Duration>),
        worker: Option<Arc<str>>,
    ) -> u64 {
        let activity = self.queues.get_mut(&queue).expect("the queue exists").activity();
        for slot in slots {
            activity.note_delivery(cx.now.since(self.entries[*slot].time()));
        }
        self.next_token = self.next_token.wrapping_add(1);
        let lease =
            Lease { token: self.next_token, leased_at: cx.now, length, extensions: 0, worker };
        let until = cx.now.after(length.min(timeout));
        self.emit(cx, Record::Leased { slots: slots.into(), lease: lease.into(), until });
        self.next_token
    }
}

/// Returns whether a ready message can join a batch that has `bytes` so far.
fn can_follow(bytes: usize, entry: &Entry, now: Timestamp) -> bool {
    let fits = bytes == 0 || bytes + entry.bytes as usize <= MAX_BATCH_BYTES;
    fits && entry.expires_at().is_none_or(|at| at > now)
}
