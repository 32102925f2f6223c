//! The state of one queue in memory: its settings, its indexes of messages, and its keys.

use std::sync::Arc;

use millpond_core::internal::*;
use millpond_core::vitals::Activity;
use millpond_core::{Counts, Queue, Settings, State, Timestamp};

use super::entry::Entry;
use super::finished::Finished;
use super::index::Index;
use super::keys::Keys;
use super::slab::Slab;
use super::stories::Stories;
use crate::journal::numbers::{QueueNumber, Slot};
use crate::journal::record::{Location, Placement};

pub struct QueueState {
    pub name: Arc<str>,
    pub settings: Settings,
    pub paused: bool,
    /// The record that holds the fields above.
    pub placement: Placement,
    /// The last record that has to be durable before a delivery, apart from the message's own: the
    /// latest that changed the queue or made one of its messages ready.
    pub delivery_depends_on: Location,
    /// The time under which the queue is listed in the machine's timers.
    pub timer: Timestamp,
    by_state: [Index; State::ALL.len()],
    /// The finished messages of which only the id is kept, to refuse duplicates.
    pub remembered: Index,
    /// The ready and scheduled messages that have a `ttl`. Each is in the index of its state as
    /// well.
    pub expiring: Index,
    pub finished: Finished,
    pub keys: Keys,
    /// How many of the ready messages are held back by their key's order or limits.
    held: usize,
    /// When a receive was last called on the queue, or `None` if not since the broker was opened.
    pub asked_at: Option<Timestamp>,
    pub activity: Option<Box<Activity>>,
}

/// The name of the one index that a message is in by its state.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum IndexKind {
    State(State),
    Remembered,
}

impl IndexKind {
    #[inline]
    pub fn of(entry: &Entry) -> Self {
        if entry.is_remembered() { Self::Remembered } else { Self::State(entry.state) }
    }
}

/// The messages and keys of a deleted queue, until they have been freed.
pub struct DeletedQueue {
    pub number: QueueNumber,
    /// Indexes that together hold each of the queue's messages once.
    pub indexes: Vec<Index>,
    pub keys: Keys,
}

impl QueueState {
    /// Returns a queue with a placeholder name and the default settings. Compaction can move a
    /// queue's record behind those of its messages, so a replay may meet a queue before it learns
    /// the real ones.
    pub fn unnamed(number: QueueNumber) -> Self {
        Self {
            name: format!("recovered-{}", number.0).into(),
            settings: Settings::default(),
            paused: false,
            placement: Placement::default(),
            delivery_depends_on: Location::default(),
            timer: Timestamp::NEVER,
            by_state: Default::default(),
            remembered: Index::default(),
            expiring: Index::default(),
            finished: Finished::default(),
            keys: Keys::default(),
            held: 0,
            asked_at: None,
            activity: None,
        }
    }

    pub fn index(&self, state: State) -> &Index {
        &self.by_state[state as usize]
    }

    /// Counts the ready messages that no key holds back. They come first in the index of ready
    /// messages.
    pub fn offered(&self) -> usize {
        self.index(State::Ready).len() - self.held
    }

    #[inline]
    pub fn activity(&mut self) -> &mut Activity {
        self.activity.get_or_insert_default()
    }

    pub fn counts(&self) -> Counts {
        let count = |state| self.index(state).len() as u64;
        CountsFields {
            scheduled: count(State::Scheduled),
            ready: count(State::Ready),
            leased: count(State::Leased),
            dead: count(State::Dead),
        }
        .build()
    }

    pub fn describe(&self) -> Queue {
        let name = self.name.to_string();
        let settings = self.settings.clone();
        QueueFields { name, settings, paused: self.paused, counts: self.counts() }.build()
    }

    /// Puts a message in its key's line and in the indexes that its status calls for.
    pub fn link(&mut self, slot: Slot, entries: &Slab<Entry>, stories: &Stories) {
        let entry = &entries[slot];
        if Finished::takes(entry) {
            self.finished.link(slot, entries, stories);
        }
        self.link_key(slot, entry);
        self.index_mut(IndexKind::of(entry))
            .insert(entry.sort_key(), slot, |slot| entries[slot].sort_key());
        if let Some(sort_key) = entry.expiry_sort_key() {
            self.expiring
                .insert(sort_key, slot, |slot| entries[slot].expiry_sort_key().unwrap_or_default());
        }
    }

    #[inline]
    pub fn link_key(&mut self, slot: Slot, entry: &Entry) {
        self.keys.link(slot, entry);
        self.held += usize::from(entry.is_held());
    }

    pub fn unlink(&mut self, slot: Slot, entry: &Entry, stories: &Stories) {
        if Finished::takes(entry) {
            self.finished.unlink(slot, entry, stories);
        }
        self.keys.unlink(entry);
        self.held -= usize::from(entry.is_held());
        self.index_mut(IndexKind::of(entry)).remove(entry.sort_key(), slot);
        if let Some(sort_key) = entry.expiry_sort_key() {
            self.expiring.remove(sort_key, slot);
        }
    }

    #[inline]
    pub fn index_mut(&mut self, kind: IndexKind) -> &mut Index {
        match kind {
            IndexKind::State(state) => &mut self.by_state[state as usize],
            IndexKind::Remembered => &mut self.remembered,
        }
    }

    pub fn into_deleted(self, number: QueueNumber) -> DeletedQueue {
        DeletedQueue {
            number,
            indexes: self.by_state.into_iter().chain([self.remembered]).collect(),
            keys: self.keys,
        }
    }
}
