//! Sends messages to queues, alone or in a commit with acks and nacks.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};
use millpond_core::check::{can_run, quote};
use millpond_core::internal::*;
use millpond_core::{
    Commit, Due, Error, ErrorCode, NewMessage, Outcome, Result, Sent, Settlement, State, Timestamp,
};

use super::memory::ids::Receipt;
use super::settle::settlement_bound;
use super::transition::waiting_state;
use super::turns::Arrival;
use crate::journal::Purpose;
use crate::journal::numbers::{Identity, QueueNumber, Slot};
use crate::journal::record::{Content, Id, Overrides, Record, Status, Wait, bound};
use crate::{Context, Machine};

/// A settlement of a commit, whose lease has been found to be held.
struct Claimed<'a> {
    queue: &'a str,
    slot: Slot,
    how: &'a Settlement,
}

impl Machine {
    /// Makes a commit's settlements and then its sends, all or none. In that order, an ack can free
    /// an id or room under `max_messages` for a send. If the commit has an idempotency key, call
    /// [`Machine::earlier_answer`] first.
    pub fn commit(&mut self, cx: &mut Context, commit: &Commit) -> Result<Vec<Sent>> {
        match &commit.parts().idempotency_key {
            Some(token) => self.commit_once(cx, commit, token),
            None => self.commit_with(cx, commit, 0, |_, _, _| {}),
        }
    }

    /// Makes a commit, and lets `append` add up to `more_bytes` of records to the same batch.
    pub(crate) fn commit_with(
        &mut self,
        cx: &mut Context,
        commit: &Commit,
        more_bytes: usize,
        append: impl FnOnce(&mut Self, &mut Context, &[Sent]),
    ) -> Result<Vec<Sent>> {
        let count = commit.messages().count();
        for (index, message) in commit.messages().enumerate() {
            let checked = self.policy.check_size(message).and_then(|()| can_run(message, cx.now));
            checked.map_err(|error| error.at(index, count))?;
        }
        let targets = distinct(commit.parts().sends.iter().map(|(name, _)| &**name));
        for name in &targets {
            self.policy.allow(name)?;
        }
        self.check_room_for_queues(
            targets.iter().filter(|name| self.find(name).is_none()).count(),
        )?;
        let sources = commit.parts().settlements.iter().map(|(name, ..)| &**name);
        let touched = distinct(sources.chain(targets.iter().copied()));
        for name in &touched {
            if let Some(number) = self.find(name) {
                self.catch_up(cx, number)?;
            }
        }

        let settling: usize =
            commit.parts().settlements.iter().map(|(.., how)| settlement_bound(how)).sum();
        if settling > 0 {
            // Reserve before claiming: a lease that is found to be over gets a record that ends it,
            // even though the commit is then refused.
            cx.journal.reserve(settling, Purpose::Drain)?;
        }
        let claimed = self.claim_leases(cx, commit)?;
        self.check_capacity(commit, &claimed, cx.now)?;
        let storing = self.storing_bound(commit, cx.now)
            + targets.iter().map(|name| self.creation_bound(name)).sum::<usize>();
        if storing > 0 {
            cx.journal.reserve(settling + storing + more_bytes, Purpose::Grow)?;
        } else if more_bytes > 0 {
            cx.journal.reserve(settling + more_bytes, Purpose::Drain)?;
        }

        for Claimed { slot, how, .. } in claimed {
            self.settle_slot(cx, slot, how).expect("a commit extends nothing");
        }
        let mut sent = Vec::with_capacity(count);
        for (name, messages) in &commit.parts().sends {
            let number = self.find_or_create(cx, name);
            sent.extend(messages.iter().map(|message| self.store(cx, number, message, commit)));
        }
        append(self, cx, &sent);
        for name in touched {
            self.after_change(cx, self.names[name]);
        }
        Ok(sent)
    }

    /// Returns the bytes to reserve for a commit's messages. A duplicate needs none, so a repeated
    /// send is answered even on a full disk. But if the commit also settles, every message counts,
    /// since an ack could free its id.
    fn storing_bound(&self, commit: &Commit, now: Timestamp) -> usize {
        let runs = commit.parts().sends.iter().flat_map(|(name, messages)| {
            let queue = self.find(name).filter(|_| commit.parts().settlements.is_empty());
            let is_known = move |id: &str| {
                let slot = queue.and_then(|queue| self.lookup(queue, id));
                slot.is_some_and(|slot| self.holds_its_id(slot, commit, now))
            };
            messages
                .iter()
                .filter(move |message| !message.parts().id.as_deref().is_some_and(is_known))
        });
        // A chosen id may need one more record, to remove or rename a finished message that has it.
        runs.map(|message| bound::stored(message) + usize::from(message.has_id()) * bound::MOVE)
            .sum()
    }

    /// Finds each message that the commit settles. Fails if a lease is lost, or if two spellings of
    /// one receipt name a message twice.
    fn claim_leases<'a>(
        &mut self,
        cx: &mut Context,
        commit: &'a Commit,
    ) -> Result<Vec<Claimed<'a>>> {
        let mut seen = HashSet::new();
        let all = commit.settlements_in_order().into_iter().map(|(name, text, how)| {
            let receipt = Receipt::parse(text)?;
            let claimed = self.find(name).ok_or(Outcome::Gone).and_then(|number| {
                self.claim(cx, number, receipt, commit.parts().is_late)
                    .inspect_err(|_| self.after_change(cx, number))
            });
            let slot = claimed.map_err(|outcome| {
                let why =
                    if outcome == Outcome::Gone { "its message is gone" } else { "it is over" };
                let message = format!(
                    "the lease of receipt {} in queue {name:?} is not held, as {why}; \
                     nothing was changed",
                    quote(text)
                );
                Error::new(ErrorCode::LeaseLost, message)
            })?;
            if !seen.insert(slot.0) {
                return Err(Commit::settled_twice(text));
            }
            Ok(Claimed { queue: name, slot, how })
        });
        all.collect()
    }

    /// Refuses a commit that would add to a queue and leave it over its `max_messages`.
    fn check_capacity(&self, commit: &Commit, claimed: &[Claimed], now: Timestamp) -> Result<()> {
        let ends = |claim: &Claimed| self.would_end(claim.slot, claim.how, now);
        // For each queue with a limit, `growth` has the limit, how many messages the queue gains,
        // and the ids that were counted.
        let mut growth = BTreeMap::new();
        let mut endings = None;
        for (name, messages) in &commit.parts().sends {
            let number = self.find(name);
            let settings = self.settings_for(name);
            let Some(limit) = settings.max_messages.finite() else { continue };
            let endings: &HashMap<u32, bool> = endings.get_or_insert_with(|| {
                claimed.iter().map(|claim| (claim.slot.0, ends(claim))).collect()
            });
            let (_, gain, ids) = growth.entry(&**name).or_insert((limit, 0i64, HashSet::new()));
            let is_known = |id| {
                let slot = number.and_then(|number| self.lookup(number, id));
                slot.is_some_and(|slot| match endings.get(&slot.0) {
                    Some(ends) => !ends || !settings.dedupe_window.is_zero(),
                    None => self.holds_its_id(slot, commit, now),
                })
            };
            for message in messages {
                *gain += i64::from(
                    message.parts().id.as_deref().is_none_or(|id| !is_known(id) && ids.insert(id)),
                );
            }
        }
        growth.retain(|_, (_, stored, _)| *stored > 0);
        for claim in claimed {
            // A late nack can bring a dead message back.
            let was_dead = self.entries[claim.slot].state == State::Dead;
            growth
                .entry(claim.queue)
                .and_modify(|(_, gain, _)| *gain += i64::from(was_dead) - i64::from(ends(claim)));
        }
        for (name, (limit, gain, _)) in growth {
            let counts = self.find(name).map(|n| self.queues[&n].counts()).unwrap_or_default();
            let unfinished = counts.scheduled + counts.ready + counts.leased;
            if gain > 0 && unfinished + gain as u64 > limit {
                let message = format!(
                    "queue {name:?} holds {unfinished} unfinished messages, and {gain} more would pass \
                     its `max_messages` of {limit}; try again later, or raise the limit"
                );
                return Err(Error::new(ErrorCode::QueueFull, message));
            }
        }
        Ok(())
    }

    /// Returns whether an ack or a nack would leave this message done or dead.
    fn would_end(&self, slot: Slot, how: &Settlement, now: Timestamp) -> bool {
        let Settlement::Nack(nack) = how else { return true };
        nack.parts().dead.unwrap_or_else(|| self.is_out_of_attempts(slot))
            || self.entries[slot].expires_at().is_some_and(|expiry| expiry <= now)
    }

    /// Returns whether a send with this message's id is a duplicate. How long the message is kept
    /// plays no part, unless the commit sets `dedupes_kept_ids`.
    fn holds_its_id(&self, slot: Slot, commit: &Commit, now: Timestamp) -> bool {
        let entry = &self.entries[slot];
        match entry.state {
            _ if commit.parts().dedupes_kept_ids => true,
            State::Canceled => false,
            State::Done | State::Dead => {
                // If the clock was set back, `finished_at` may lie in the future. So the window
                // extends both ways from it.
                let finished_at = self.shown_time(slot);
                let apart = now.since(finished_at).max(finished_at.since(now));
                apart < self.settings_of(slot).dedupe_window
            }
            _ => true,
        }
    }

    fn store(
        &mut self,
        cx: &mut Context,
        queue: QueueNumber,
        message: &NewMessage,
        commit: &Commit,
    ) -> Sent {
        if let Some(id) = &message.parts().id
            && let Some(slot) = self.lookup(queue, id)
        {
            if self.holds_its_id(slot, commit, cx.now) {
                return SentFields {
                    id: id.clone(),
                    state: self.entries[slot].state,
                    duplicate: true,
                }
                .build();
            }
            self.free_id(cx, slot);
        }
        self.queue_mut(queue).activity().sent += 1;
        let slot = self.entries.vacant();
        let (id, text) = match &message.parts().id {
            Some(id) => (Id::Chosen(id), id.clone()),
            None => {
                self.next_id += 1;
                let identity = Identity::generate(cx.now, self.next_id, slot);
                (Id::Generated(identity), identity.to_uuid())
            }
        };
        let due = match message.parts().due {
            None => cx.now,
            Some(Due::After(delay)) => cx.now + delay,
            Some(Due::At(time)) => time.max(cx.now),
        };
        let mut status = Status::new(waiting_state(due, cx.now), due, self.take_ticket());
        status.expires_at = message.parts().ttl.map(|ttl| cx.now + ttl);
        let key = message.parts().key.as_deref();
        if let (Some(key), State::Ready) = (key, status.state) {
            let queue = &self.queues[&queue];
            if self.is_behind(queue, cx.now) {
                status.state = State::Scheduled;
            } else {
                let line = queue.keys.find(key).map(|key| &queue.keys[key]);
                self.line_up(queue, Arrival::new(key, line), &mut status, cx.now);
            }
        }
        if status.state == State::Scheduled && message.parts().due != Some(Due::At(due)) {
            status.wait = Some(Wait { start: cx.now, end: due });
        }
        let state = status.state;
        let priority = message.parts().priority;
        let overrides =
            Overrides { max_attempts: message.parts().max_attempts, lease: message.parts().lease };
        let record = Record::Stored {
            slot,
            queue,
            id,
            key,
            priority,
            overrides,
            status,
            keeps_error: false,
        };
        self.emit_with(cx, record, Content::New { message, created_at: cx.now });
        SentFields { id: text, state, duplicate: false }.build()
    }
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut names: Vec<_> = names.collect();
    names.sort_unstable();
    names.dedup();
    names
}
