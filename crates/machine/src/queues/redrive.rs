//! Goes through a queue's dead messages by their errors, and redrives them; and retries one job
//! now.

use millpond_core::internal::*;
use millpond_core::{Bundle, Message, Result, State};

use super::admin::Sweep;
use super::memory::errors::StoredError;
use crate::journal::Purpose;
use crate::journal::numbers::Slot;
use crate::journal::record::{Flags, Location, Record, Status, Wait, bound};
use crate::{Context, Machine};

/// A dead message whose error has yet to be read, outside the machine's lock.
pub struct DeadLetter {
    slot: Slot,
    /// The message's sequence number. A message gets a new one each time that it dies, so this
    /// shows whether it has changed since it was found.
    ticket: u64,
    error: Option<StoredError>,
}

impl DeadLetter {
    /// Returns the location of the record that holds the message's error.
    pub fn error_at(&self) -> Option<Location> {
        self.error.map(|error| error.location)
    }

    /// Returns a hash of the cause of the message's error, by which dead messages are counted.
    pub fn cause(&self) -> u64 {
        self.error.map_or(0, |error| error.cause)
    }
}

impl Machine {
    /// Returns the next few of the messages that were dead when the sweep began.
    pub fn dead_step(
        &mut self,
        cx: &mut Context,
        name: &str,
        sweep: &mut Sweep,
    ) -> Result<Vec<DeadLetter>> {
        let slots = self.next_slots(cx, name, State::Dead, sweep)?;
        let letter = |slot| DeadLetter {
            slot,
            ticket: self.entries[slot].ticket(),
            error: self.errors.get(slot).copied(),
        };
        Ok(slots.into_iter().map(letter).collect())
    }

    /// Redrives those of `letters` that have not changed since they were found, and counts them.
    pub fn redrive_letters(
        &mut self,
        cx: &mut Context,
        name: &str,
        letters: &[DeadLetter],
    ) -> Result<u64> {
        let Some(number) = self.find(name) else { return Ok(0) };
        self.catch_up(cx, number)?;
        cx.journal.reserve(letters.len() * bound::MOVE, Purpose::Drain)?;
        let redriven = letters.iter().filter(|letter| {
            let entry = self.entries.get(letter.slot).filter(|entry| !entry.is_gone());
            entry.is_some_and(|entry| entry.queue == number && entry.ticket() == letter.ticket)
                && self.redrive(cx, letter.slot)
        });
        let count = redriven.count() as u64;
        self.after_change(cx, number);
        Ok(count)
    }

    pub fn redrive_ids(&mut self, cx: &mut Context, name: &str, ids: &[String]) -> Result<u64> {
        self.for_ids(cx, name, ids, Self::redrive)
    }

    /// Queues a dead message again with all its attempts, and without its `ttl`, which might make
    /// it dead again at once. Returns false if the message is not dead.
    fn redrive(&mut self, cx: &mut Context, slot: Slot) -> bool {
        let entry = &self.entries[slot];
        if entry.state != State::Dead {
            return false;
        }
        let mut status = Status { attempts: 0, expiry: None, ..entry.settled_status() };
        status.flags.set(Flags::UNANSWERED, false);
        if self.unreleased(slot).is_some() {
            self.follow_again(cx, slot, status);
        } else {
            self.make_ready(cx, slot, status);
        }
        true
    }

    /// Makes a scheduled message ready, or redrives a dead one.
    pub fn retry(&mut self, cx: &mut Context, name: &str, id: &str) -> Result<()> {
        let number = self.existing(name)?;
        self.catch_up(cx, number)?;
        let slot = self.lookup(number, id).filter(|slot| !self.entries[*slot].is_remembered());
        let slot = slot.ok_or_else(|| Message::not_found(name, id))?;
        cx.journal.reserve(bound::MOVE, Purpose::Drain)?;
        match self.entries[slot].state {
            State::Dead => _ = self.redrive(cx, slot),
            State::Scheduled if self.unreleased(slot).is_some() => {
                return Err(Bundle::still_awaited());
            }
            State::Scheduled => self.make_ready(cx, slot, self.entries[slot].settled_status()),
            state => return Err(Message::cannot_retry(id, state)),
        }
        self.after_change(cx, number);
        Ok(())
    }

    /// Sends a message to the back of its queue now, but not past those of its key that are overdue.
    fn make_ready(&mut self, cx: &mut Context, slot: Slot, mut status: Status) {
        let entry = &self.entries[slot];
        if entry.key().is_some() && self.is_behind(&self.queues[&entry.queue], cx.now) {
            status.state = State::Scheduled;
            status.time = cx.now;
            status.ticket = self.take_ticket();
            status.wait = Some(Wait { start: cx.now, end: cx.now });
            self.emit(cx, Record::Moved { slot, status });
        } else {
            self.enqueue(cx, slot, status, cx.now);
        }
    }
}
