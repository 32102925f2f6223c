//! A queue's done and canceled messages, by the setting that keeps each one.

use std::collections::VecDeque;

use millpond_core::State;

use super::entry::Entry;
use super::index::Index;
use super::slab::Slab;
use super::stories::Stories;
use crate::journal::numbers::Slot;

/// Each done or canceled message is in just one of these lists, besides the index of its state.
#[derive(Default)]
pub struct Finished {
    /// Those that `keep_last` keeps, in the order in which they finished.
    recent: VecDeque<Recent>,
    recent_bytes: u64,
    /// The older ones that have a result.
    pub with_result: Index,
    /// The other older ones, which only `keep_finished` keeps.
    pub plain: Index,
}

struct Recent {
    ticket: u64,
    slot: Slot,
    bytes: u32,
}

impl Finished {
    /// Returns whether a message belongs in one of the lists.
    #[inline]
    pub fn takes(entry: &Entry) -> bool {
        matches!(entry.state, State::Done | State::Canceled) && !entry.is_remembered()
    }

    #[inline]
    pub fn link(&mut self, slot: Slot, entries: &Slab<Entry>, stories: &Stories) {
        let entry = &entries[slot];
        if entry.is_recent() {
            let (ticket, bytes) = (entry.ticket(), entry.bytes + stories.bytes(slot));
            self.recent_bytes += u64::from(bytes);
            let is_latest = self.recent.back().is_none_or(|last| last.ticket < ticket);
            let at = if is_latest { self.recent.len() } else { self.position(ticket) };
            self.recent.insert(at, Recent { ticket, slot, bytes });
        } else {
            self.older(slot, stories).insert(entry.sort_key(), slot, |it| entries[it].sort_key());
        }
    }

    #[inline]
    pub fn unlink(&mut self, slot: Slot, entry: &Entry, stories: &Stories) {
        if entry.is_recent() {
            let is_first = self.first_recent() == Some(slot);
            let at = if is_first { 0 } else { self.position(entry.ticket()) };
            self.recent_bytes -= u64::from(self.recent.remove(at).expect("it was linked").bytes);
        } else {
            self.older(slot, stories).remove(entry.sort_key(), slot);
        }
    }

    /// Returns the recent messages, the oldest first.
    pub fn recent(&self) -> impl Iterator<Item = Slot> {
        self.recent.iter().map(|recent| recent.slot)
    }

    pub fn first_recent(&self) -> Option<Slot> {
        self.recent.front().map(|recent| recent.slot)
    }

    /// Returns how many of the oldest recent messages have to go, to leave `most` of them or fewer,
    /// with `most_bytes` or less.
    #[inline]
    pub fn excess(&self, most: u64, most_bytes: u64) -> usize {
        let (mut count, mut bytes) = (self.recent.len() as u64, self.recent_bytes);
        let is_too_much = |oldest: &&Recent| {
            let is_over = count > most || bytes > most_bytes;
            (count, bytes) = (count - 1, bytes - u64::from(oldest.bytes));
            is_over
        };
        self.recent.iter().take_while(is_too_much).count()
    }

    fn position(&self, ticket: u64) -> usize {
        self.recent.partition_point(|recent| recent.ticket < ticket)
    }

    fn older(&mut self, slot: Slot, stories: &Stories) -> &mut Index {
        if stories.has_result(slot) { &mut self.with_result } else { &mut self.plain }
    }
}
