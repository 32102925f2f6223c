//! Decides whose turn it is among the messages of one key.
//!
//! A ready message with a key is *on offer* only if a receive could take it, and is otherwise
//! *held*. Held messages sort behind all others, so no receive ever walks past them. When its turn
//! comes, a message is offered at the back of the queue, which is what makes keys fair.

use millpond_core::check::MAX_BATCH;
use millpond_core::internal::*;
use millpond_core::{Limit, Result, State, Timestamp};

use super::memory::keys::KeyLine;
use super::memory::queue::QueueState;
use crate::journal::Purpose;
use crate::journal::numbers::{QueueNumber, Slot};
use crate::journal::record::{Flags, Record, Status, bound};
use crate::{Context, Machine, STEP};

/// A message that is about to be ready.
pub struct Arrival<'a> {
    pub key: &'a str,
    /// The key's line, or `None` if this is the key's only message.
    pub line: Option<&'a KeyLine>,
    /// Whether the line still counts the message as leased.
    pub was_leased: bool,
    /// Whether the line still counts the message as on offer, as it can for a late settlement.
    pub was_offered: bool,
}

impl<'a> Arrival<'a> {
    pub fn new(key: &'a str, line: Option<&'a KeyLine>) -> Self {
        Self { key, line, was_leased: false, was_offered: false }
    }
}

impl Machine {
    /// Gives a message its place in line if it has none, and holds it unless it is its turn.
    pub(crate) fn line_up(
        &self,
        queue: &QueueState,
        arrival: Arrival,
        status: &mut Status,
        now: Timestamp,
    ) {
        let place = *status.place.get_or_insert(status.ticket);
        let is_passing = arrival.line.is_some_and(|line| line.has_held_before(place));
        status.flags.set(Flags::HELD, is_passing || self.turn_at(queue, arrival, place) > now);
    }

    /// Returns when the message at `place` can be offered, if nothing changes but the time.
    fn turn_at(&self, queue: &QueueState, arrival: Arrival, place: u64) -> Timestamp {
        let offered = arrival.line.map_or(0, |line| line.offered - u32::from(arrival.was_offered));
        if Limit::Finite(offered.into()) >= queue.settings.key_share {
            return Timestamp::NEVER;
        }
        if let (Some(line), Some(limit)) = (arrival.line, queue.settings.key_concurrency.finite()) {
            let busy = offered + line.leased - u32::from(arrival.was_leased);
            if u64::from(busy) >= limit || !line.is_within(place, limit) {
                return Timestamp::NEVER;
            }
        }
        // The messages that are already on offer have the first claim on the rate.
        self.key_rate_opens_at(queue, arrival.key, u64::from(offered) + 1)
    }

    /// Returns whether a message on offer has lost its turn, as it can after a change of limits.
    pub(crate) fn has_lost_turn(&self, queue: &QueueState, slot: Slot, now: Timestamp) -> bool {
        self.entries[slot].place_in_line().is_some_and(|(key, place)| {
            let line = &queue.keys[key];
            waits_for_key(queue, line, place) || self.key_rate_opens_at(queue, &line.name, 1) > now
        })
    }

    /// Returns the held message that comes right after the one in `slot` in its key's line, if the
    /// queue lets a receive take runs of a key's messages.
    pub(crate) fn next_in_run(&self, queue: &QueueState, slot: Slot) -> Option<Slot> {
        let (key, place) = self.entries[slot].place_in_line()?;
        let line = &queue.keys[key];
        let (next_place, next) = line.held.first()?;
        let is_next = line.active.iter_from(place + 1).next().is_none_or(|(at, _)| at > next_place);
        let limits = (queue.settings.key_concurrency, queue.settings.key_rate);
        (is_next && limits == (1.into(), Limit::Unlimited)).then_some(next)
    }

    /// Holds a message that has lost its turn, and with it those on offer behind it in its line. It
    /// looks at `most` messages at most, and returns how many it did look at.
    pub(crate) fn hold_from(&mut self, cx: &mut Context, first: Slot, most: usize) -> usize {
        let entry = &self.entries[first];
        let (key, place) = entry.place_in_line().expect("it had a turn");
        let behind = self.queues[&entry.queue].keys[key].active.iter_from(place).take(most);
        let slots: Vec<_> = behind.map(|(_, slot)| slot).collect();
        for &slot in &slots {
            if self.entries[slot].state == State::Ready {
                let mut status =
                    Status { ticket: self.take_ticket(), ..self.entries[slot].status() };
                status.flags.set(Flags::HELD, true);
                self.emit(cx, Record::Moved { slot, status });
            }
        }
        slots.len()
    }

    /// Offers the held messages whose turn has come, a key at a time. The work is bounded, but
    /// covers the keys that the largest batch can unblock. The queue's timer does the rest.
    pub(crate) fn give_turns(&mut self, cx: &mut Context, number: QueueNumber) -> Result<()> {
        let mut just_served = None;
        for _ in 0..STEP + 3 * self.queues[&number].keys.changes().min(MAX_BATCH) {
            let next = just_served.take().or_else(|| self.queue_mut(number).keys.take_due(cx.now));
            let Some(key) = next else { break };
            let queue = &self.queues[&number];
            let Some(line) = queue.keys.get(key) else { continue };
            let Some((place, slot)) = line.held.first() else { continue };
            let turn = self.turn_at(queue, Arrival::new(&line.name, Some(line)), place);
            if turn > cx.now {
                self.queue_mut(number).keys.set_timer(key, turn);
                continue;
            }
            if let Err(error) = cx.journal.reserve(bound::MOVE, Purpose::Drain) {
                self.queue_mut(number).keys.note_change(key);
                return Err(error);
            }
            let status = Status { ticket: self.take_ticket(), ..self.entries[slot].status() };
            self.emit(cx, Record::Moved { slot, status });
            just_served = Some(key);
        }
        Ok(())
    }

    /// Returns whether messages have fallen due that the queue has not yet made ready. A keyed
    /// message that became ready now would overtake them, so callers schedule it behind them
    /// instead.
    pub(crate) fn is_behind(&self, queue: &QueueState, now: Timestamp) -> bool {
        queue.index(State::Scheduled).first().is_some_and(|slot| self.entries[slot].time() <= now)
    }
}

/// Returns whether `key_concurrency` keeps the message at `place` from being delivered.
pub fn waits_for_key(queue: &QueueState, line: &KeyLine, place: u64) -> bool {
    let limit = queue.settings.key_concurrency.finite();
    limit.is_some_and(|limit| u64::from(line.leased) >= limit || !line.is_within(place, limit))
}
