//! An ordered set of messages at about five bytes each.
//!
//! A `BTreeSet` of sort keys would take about thirty. An index keeps only slots, in short sorted
//! chunks, and asks the caller for a slot's sort key when it needs one. A sort key must not change
//! while its slot is in the index.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Included, Unbounded};

use crate::journal::numbers::Slot;

/// The most slots in one chunk.
const CHUNK: usize = 256;
/// The number of slots by which a chunk grows when an insert is not at its end.
const GROWTH: usize = 32;

/// A rank, such as a deadline, and a ticket that breaks ties. No two messages have the same sort
/// key.
pub type SortKey = (u64, u64);

#[derive(Default)]
pub struct Index {
    /// The chunks, none of them empty. Each is under a sort key that is no greater than that of its
    /// first slot, and greater than those of all earlier chunks' slots.
    chunks: BTreeMap<SortKey, VecDeque<Slot>>,
    len: usize,
}

impl Index {
    /// Builds an index by sorting once. That is many times quicker than inserting each member,
    /// since an insert's search misses the cache at every step.
    pub fn from_unsorted(mut members: Vec<(SortKey, Slot)>) -> Self {
        members.sort_unstable_by_key(|((rank, ticket), _)| {
            u128::from(*rank) << 64 | u128::from(*ticket)
        });
        let chunk =
            |run: &[(SortKey, Slot)]| (run[0].0, run.iter().map(|(_, slot)| *slot).collect());
        Self { chunks: members.chunks(CHUNK).map(chunk).collect(), len: members.len() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn first(&self) -> Option<Slot> {
        self.chunks.first_key_value().map(|(_, chunk)| chunk[0])
    }

    pub fn last(&self) -> Option<Slot> {
        self.chunks.last_key_value()?.1.back().copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        self.chunks.values().flatten().copied()
    }

    /// Returns the slots whose sort keys are `from` or greater, in order.
    pub fn iter_from(
        &self,
        from: SortKey,
        sort_key_of: impl Fn(Slot) -> SortKey,
    ) -> impl Iterator<Item = Slot> {
        let (start, skip) = match self.chunks.range(..=from).next_back() {
            Some((bound, chunk)) => {
                (*bound, chunk.partition_point(|slot| sort_key_of(*slot) < from))
            }
            None => (from, 0),
        };
        self.chunks.range((Included(start), Unbounded)).flat_map(|(_, c)| c).skip(skip).copied()
    }

    pub fn insert(&mut self, sort_key: SortKey, slot: Slot, sort_key_of: impl Fn(Slot) -> SortKey) {
        self.len += 1;
        let last = self.chunks.last_entry().filter(|last| *last.key() <= sort_key);
        let chunk = match last.map(|last| last.into_mut()) {
            Some(chunk) => chunk,
            None => match self.chunks.range_mut(..=sort_key).next_back() {
                Some((_, chunk)) => chunk,
                None => self.chunks.entry((0, 0)).or_default(),
            },
        };
        let at = match chunk.back() {
            Some(last) if sort_key_of(*last) > sort_key => {
                chunk.partition_point(|slot| sort_key_of(*slot) < sort_key)
            }
            _ => chunk.len(),
        };
        if chunk.len() < CHUNK {
            insert_tightly(chunk, at, slot);
        } else if at == CHUNK {
            // Messages that arrive in order leave full chunks behind them.
            self.chunks.insert(sort_key, [slot].into());
        } else {
            let mut upper = chunk.split_off(CHUNK / 2);
            let bound = sort_key_of(upper[0]);
            match at.checked_sub(CHUNK / 2) {
                Some(at @ 1..) => insert_tightly(&mut upper, at, slot),
                _ => chunk.insert(at, slot),
            }
            // The lower half is copied, since allocators do not shrink a block by less than half.
            *chunk = chunk.iter().copied().collect();
            self.chunks.insert(bound, upper);
        }
    }

    pub fn remove(&mut self, sort_key: SortKey, slot: Slot) {
        if self.first() == Some(slot) {
            self.pop_first();
            return;
        }
        let (&bound, chunk) =
            self.chunks.range_mut(..=sort_key).next_back().expect("the slot is here");
        let at =
            chunk.iter().position(|other| *other == slot).expect("the slot is under its sort_key");
        chunk.remove(at);
        self.len -= 1;
        if chunk.is_empty() {
            self.chunks.remove(&bound);
        } else if chunk.len() * 8 <= chunk.capacity() {
            chunk.shrink_to(chunk.len() * 2);
        }
    }

    pub fn pop_first(&mut self) -> Option<Slot> {
        let mut first = self.chunks.first_entry()?;
        let slot = first.get_mut().pop_front();
        if first.get().is_empty() {
            first.remove();
        }
        self.len -= 1;
        slot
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
                    index = Index::from_unsorted(
                        model.iter().rev().map(|(sort_key, slot)| (*sort_key, *slot)).collect(),
                    );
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
