//! An ordered set of messages at about five bytes each.
//!
//! A `BTreeSet` of sort keys would take about thirty. An index keeps only slots, in short sorted
//! chunks, and asks the caller for a slot's sort key when it needs one. A sort key must not change
//! while its slot is in the index.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

use crate::journal::numbers::Slot;

/// The most slots in one chunk.
const CHUNK: usize = 256;
/// The number of slots by which a chunk grows when an insert is not at its end.
const GROWTH: usize = 32;
/// The most slots that an empty index keeps room for.
const KEPT: usize = 16;

/// A rank, such as a deadline, and a ticket that breaks ties. No two messages have the same sort
/// key.
pub type SortKey = (u64, u64);

#[derive(Default)]
pub struct Index {
    /// The first chunk, which is empty only if the index is. It is kept out of the tree, so that a
    /// short index, through which messages pass one by one, needs no search and no allocation.
    front: VecDeque<Slot>,
    /// The later chunks, none of them empty. Each is under a sort key that is no greater than that
    /// of its first slot, and greater than those of all earlier chunks' slots.
    later: BTreeMap<SortKey, VecDeque<Slot>>,
    len: usize,
}

impl Index {
    /// Builds an index of slots that are in the order of their sort keys.
    pub fn from_sorted(
        mut slots: impl ExactSizeIterator<Item = Slot>,
        sort_key_of: impl Fn(Slot) -> SortKey,
    ) -> Self {
        let len = slots.len();
        let mut next_chunk = || slots.by_ref().take(CHUNK).collect::<VecDeque<_>>();
        let front = next_chunk();
        let later = std::iter::repeat_with(next_chunk)
            .map_while(|chunk| Some((sort_key_of(*chunk.front()?), chunk)));
        Self { front, later: later.collect(), len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn first(&self) -> Option<Slot> {
        self.front.front().copied()
    }

    pub fn last(&self) -> Option<Slot> {
        self.later.last_key_value().map_or(&self.front, |(_, chunk)| chunk).back().copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        self.front.iter().chain(self.later.values().flatten()).copied()
    }

    /// Returns the slots whose sort keys are `from` or greater, in order.
    pub fn iter_from(
        &self,
        from: SortKey,
        sort_key_of: impl Fn(Slot) -> SortKey,
    ) -> impl Iterator<Item = Slot> {
        let chunk = self.later.range(..=from).next_back().map_or(&self.front, |(_, chunk)| chunk);
        let start = chunk.partition_point(|slot| sort_key_of(*slot) < from);
        let rest = self.later.range((Excluded(from), Unbounded)).flat_map(|(_, chunk)| chunk);
        chunk.range(start..).chain(rest).copied()
    }

    #[inline]
    pub fn insert(&mut self, sort_key: SortKey, slot: Slot, sort_key_of: impl Fn(Slot) -> SortKey) {
        self.len += 1;
        let last = self.later.last_entry().filter(|last| *last.key() <= sort_key);
        let chunk = match last.map(|last| last.into_mut()) {
            Some(chunk) => chunk,
            None => {
                self.later.range_mut(..=sort_key).next_back().map_or(&mut self.front, |it| it.1)
            }
        };
        let is_last = chunk.back().is_none_or(|last| sort_key_of(*last) < sort_key);
        if is_last && chunk.len() < CHUNK {
            return chunk.push_back(slot);
        } else if is_last {
            // Messages that arrive in order leave full chunks behind them.
            self.later.insert(sort_key, [slot].into());
            return;
        }
        let at = chunk.partition_point(|slot| sort_key_of(*slot) < sort_key);
        if chunk.len() < CHUNK {
            return insert_tightly(chunk, at, slot);
        }
        let mut upper = chunk.split_off(CHUNK / 2);
        let bound = sort_key_of(upper[0]);
        match at.checked_sub(CHUNK / 2) {
            Some(at @ 1..) => insert_tightly(&mut upper, at, slot),
            _ => chunk.insert(at, slot),
        }
        // The lower half is copied, since allocators do not shrink a block by less than half.
        *chunk = chunk.iter().copied().collect();
        self.later.insert(bound, upper);
    }

    #[inline]
    pub fn remove(&mut self, sort_key: SortKey, slot: Slot) {
        if self.first() == Some(slot) {
            self.pop_first();
            return;
        }
        let later = self.later.range_mut(..=sort_key).next_back();
        let (bound, chunk) = later.map_or((None, &mut self.front), |it| (Some(*it.0), it.1));
        let at =
            chunk.iter().position(|other| *other == slot).expect("the slot is under its sort_key");
        chunk.remove(at);
        self.len -= 1;
        match bound {
            Some(bound) if chunk.is_empty() => _ = self.later.remove(&bound),
            _ if chunk.len() * 8 <= chunk.capacity() => chunk.shrink_to(chunk.len() * 2),
            _ => {}
        }
    }

    #[inline]
    pub fn pop_first(&mut self) -> Option<Slot> {
        let slot = self.front.pop_front()?;
        self.len -= 1;
        if self.front.is_empty() {
            match self.later.pop_first() {
                Some((_, chunk)) => self.front = chunk,
                None => self.front.shrink_to(KEPT),
            }
        }
        Some(slot)
    }
}

/// Inserts into a chunk, and grows it in small steps if the insert is not at its end. Chunks that
/// fill in no order are rarely full, so doubling them would waste a third of an index.
fn insert_tightly(chunk: &mut VecDeque<Slot>, at: usize, slot: Slot) {
    if chunk.len() == chunk.capacity() && at < chunk.len() {
        chunk.reserve_exact(GROWTH - chunk.len() % GROWTH);
    }
    chunk.insert(at, slot);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_agrees_with_an_ordered_map() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let ranks = [1, 3, 10_000][seed as usize % 3];
            let sort_keys: Vec<SortKey> =
                (0..4000).map(|ticket| (random.u64(..ranks), ticket)).collect();
            let sort_key_of = |slot: Slot| sort_keys[slot.0 as usize];
            let mut index = Index::default();
            let mut model = BTreeMap::new();
            for step in 0..16_000 {
                let slot = Slot(if step < 2000 { step } else { random.u32(..4000) });
                if model.remove(&sort_key_of(slot)).is_some() {
                    index.remove(sort_key_of(slot), slot);
                } else if step < 10_000 {
                    index.insert(sort_key_of(slot), slot, sort_key_of);
                    model.insert(sort_key_of(slot), slot);
                }
                assert_eq!(
                    (index.len(), index.first(), index.last()),
                    (
                        model.len(),
                        model.values().next().copied(),
                        model.values().next_back().copied()
                    )
                );
                if step == 5000 {
                    index = Index::from_sorted(model.values().copied(), sort_key_of);
                }
                if step % 500 == 0 {
                    let from = sort_key_of(slot);
                    assert!(index.iter().eq(model.values().copied()), "seed {seed}");
                    assert!(
                        index.iter_from(from, sort_key_of).eq(model.range(from..).map(|(_, s)| *s))
                    );
                }
            }
        }
    }
}
