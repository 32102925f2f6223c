//! Keeps the line of each key of one queue: the messages of that key, in order. All of it follows
//! from the messages' statuses. `turns` has the rules that act on the lines.

use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use millpond_core::internal::*;
use millpond_core::{State, Timestamp};

use super::entry::{Entry, KeySlot};
use super::places::Places;
use super::slab::Slab;
use crate::STEP;
use crate::journal::numbers::Slot;

#[derive(Default)]
pub struct Keys {
    lines: Slab<KeyLine, 1>,
    /// Each key's number and the hash of its name. The hash is kept so that growing the table reads
    /// no name.
    by_name: HashTable<(KeySlot, u32)>,
    hasher: DefaultHashBuilder,
    /// The keys to check again, since their first held-back message may have become deliverable.
    changed: VecDeque<KeySlot>,
    /// The keys that wait for their `key_rate`, by when it next allows a delivery.
    timers: BTreeSet<(Timestamp, KeySlot)>,
    /// The numbers of the keys that are still to be checked after a change of limits.
    unchecked: std::ops::Range<u32>,
}

/// The messages of one key. Each has a *place*, a number that orders the line.
#[derive(Default)]
pub struct KeyLine {
    pub name: Box<str>,
    /// How many messages have this key, whether they are in the line or not.
    members: u32,
    /// The messages that are receivable, leased or waiting to retry, by their places.
    pub active: Places,
    /// The ready messages that the key's order or limits hold back, by their places.
    pub held: Places,
    pub offered: u32,
    pub leased: u32,
    /// Whether the key is listed in `Keys::changed`.
    is_changed: bool,
    timer: Timestamp,
}

impl Keys {
    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn get(&self, key: KeySlot) -> Option<&KeyLine> {
        self.lines.get(Slot(key.0))
    }

    pub fn find(&self, name: &str) -> Option<KeySlot> {
        self.find_hashed(name, self.hash(name))
    }

    /// Counts a new message with this key, and returns the key's number.
    pub fn acquire(&mut self, name: &str) -> KeySlot {
        let hash = self.hash(name);
        let key = self.find_hashed(name, hash).unwrap_or_else(|| {
            let slot = self.lines.vacant();
            self.lines.insert(slot, KeyLine { name: name.into(), ..KeyLine::default() });
            self.by_name
                .insert_unique(widen(hash), (KeySlot(slot.0), hash), |found| widen(found.1));
            KeySlot(slot.0)
        });
        self.lines[Slot(key.0)].members += 1;
        key
    }

    /// Stops counting one message with this key. The key is forgotten with its last message.
    pub fn release(&mut self, key: KeySlot) {
        let line = &mut self.lines[Slot(key.0)];
        line.members -= 1;
        if line.members > 0 {
            return;
        }
        let line = self.lines.remove(Slot(key.0)).expect("it was just there");
        self.timers.remove(&(line.timer, key));
        let found = self.by_name.find_entry(widen(self.hash(&line.name)), |found| found.0 == key);
        found.expect("every key is in the table").remove();
        if (self.by_name.len() + 8) * 8 < self.by_name.capacity() {
            self.by_name.shrink_to(self.by_name.len() * 2, |found| widen(found.1));
            self.changed.shrink_to_fit();
        }
    }

    /// Adds a message to its key's line, if it has a place there.
    #[inline]
    pub fn link(&mut self, slot: Slot, entry: &Entry) {
        let Some((key, place)) = entry.place_in_line() else { return };
        let line = &mut self.lines[Slot(key.0)];
        line.part_for(entry).insert(place, slot);
        if let Some(count) = line.count_for(entry) {
            *count += 1;
        }
        if line.held.first().is_some_and(|(first, _)| first == place) {
            self.note_change(key);
        }
    }

    /// Takes a message out of its key's line, if it has a place there.
    #[inline]
    pub fn unlink(&mut self, entry: &Entry) {
        let Some((key, place)) = entry.place_in_line() else { return };
        let line = &mut self.lines[Slot(key.0)];
        line.part_for(entry).remove(place);
        if let Some(count) = line.count_for(entry) {
            *count -= 1;
        }
        if line.held.len() > 0 {
            self.note_change(key);
        }
    }

    pub fn note_change(&mut self, key: KeySlot) {
        if !std::mem::replace(&mut self.lines[Slot(key.0)].is_changed, true) {
            self.changed.push_back(key);
        }
    }

    pub fn note_new_limits(&mut self) {
        self.unchecked = 0..self.lines.end().0;
    }

    /// Makes [`Self::take_due`] return the key at `time`.
    pub fn set_timer(&mut self, key: KeySlot, time: Timestamp) {
        let old = std::mem::replace(&mut self.lines[Slot(key.0)].timer, time);
        if old != time {
            self.timers.remove(&(old, key));
            self.timers.extend(time.unless_never().map(|time| (time, key)));
        }
    }

    pub fn changes(&self) -> usize {
        self.changed.len()
    }

    /// Returns when [`Self::take_due`] next has a key.
    #[inline]
    pub fn next_due(&self) -> Option<Timestamp> {
        if self.changed.is_empty() && self.unchecked.is_empty() {
            return self.timers.first().map(|(time, _)| *time);
        }
        Some(Timestamp::default())
    }

    /// Removes and returns the next key whose first held-back message may have become deliverable.
    /// The key may no longer exist.
    pub fn take_due(&mut self, now: Timestamp) -> Option<KeySlot> {
        if self.changed.is_empty() {
            self.note_due(now);
        }
        let key = self.changed.pop_front()?;
        if let Some(line) = self.lines.get_mut(Slot(key.0)) {
            line.is_changed = false;
        }
        Some(key)
    }

    /// Adds to `changed` up to `STEP` keys whose timers have run out, or that are in `unchecked`.
    /// Among keys whose timers end at the same time, the one whose first held message has waited
    /// longest goes first.
    fn note_due(&mut self, now: Timestamp) {
        let timed = self.timers.iter().copied().take_while(|(time, _)| *time <= now);
        let unchecked = self.unchecked.by_ref().map(|number| (now, KeySlot(number)));
        let mut due: Vec<_> = timed.chain(unchecked).take(STEP).collect();
        let first_held = |keys: &Self, key| Some(keys.get(key)?.held.first()?.0);
        due.sort_by_cached_key(|(time, key)| (*time, first_held(self, *key)));
        for (_, key) in due {
            if self.get(key).is_some() {
                self.set_timer(key, Timestamp::NEVER);
                self.note_change(key);
            }
        }
    }

    fn hash(&self, name: &str) -> u32 {
        self.hasher.hash_one(name) as u32
    }

    fn find_hashed(&self, name: &str, hash: u32) -> Option<KeySlot> {
        let is_it = |found: &(KeySlot, u32)| found.1 == hash && *self[found.0].name == *name;
        self.by_name.find(widen(hash), is_it).map(|found| found.0)
    }
}

impl std::ops::Index<KeySlot> for Keys {
    type Output = KeyLine;

    fn index(&self, key: KeySlot) -> &KeyLine {
        &self.lines[Slot(key.0)]
    }
}

impl KeyLine {
    /// Counts the messages that are in line before `place`, up to `most`.
    pub fn ahead_of(&self, place: u64, most: u64) -> u64 {
        let ahead = self.held.before(place).chain(self.active.before(place));
        ahead.take(most.try_into().unwrap_or(usize::MAX)).count() as u64
    }

    /// Returns whether `place` is among the first `count` of the line.
    pub fn is_within(&self, place: u64, count: u64) -> bool {
        // The first test nearly always decides, with no walk along the line.
        let others = self.active.len() - usize::from(self.active.contains(place));
        ((others as u64) < count && !self.has_held_before(place))
            || self.ahead_of(place, count) < count
    }

    pub fn has_held_before(&self, place: u64) -> bool {
        self.held.first().is_some_and(|(first, _)| first < place)
    }

    pub fn first_place(&self) -> Option<u64> {
        self.active.first().into_iter().chain(self.held.first()).map(|(place, _)| place).min()
    }

    /// Returns the first message in line, apart from the one at `place`.
    pub fn first_other(&self, place: u64) -> Option<Slot> {
        let firsts = self.active.iter().take(2).chain(self.held.iter().take(2));
        firsts.filter(|(at, _)| *at != place).min_by_key(|(at, _)| *at).map(|(_, slot)| slot)
    }

    fn part_for(&mut self, entry: &Entry) -> &mut Places {
        if entry.is_held() { &mut self.held } else { &mut self.active }
    }

    fn count_for(&mut self, entry: &Entry) -> Option<&mut u32> {
        match entry.state {
            State::Ready if !entry.is_held() => Some(&mut self.offered),
            State::Leased => Some(&mut self.leased),
            _ => None,
        }
    }
}

/// Repeats a 32-bit hash in both halves of a 64-bit one, since a table uses the low bits and the
/// top seven.
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
