//! Builds indexes from messages in any order, by sorting once. That is many times quicker than
//! inserting each, since an insert's search misses the cache at every step.
//!
//! A sort key and its slot would take 24 bytes. So each message is sorted as one 8-byte number,
//! which has its slot and as much of its sort key as fits. Messages that tie on that are then
//! sorted by their whole keys.

use std::hash::Hash;

use hashbrown::HashMap;

use super::index::{Index, SortKey};
use crate::journal::numbers::Slot;

/// Builds an index for each name that occurs. `members` and `again` have to give the same messages,
/// each with the name of its index and its sort key.
pub fn build_indexes<Name: Copy + Eq + Hash>(
    members: impl Iterator<Item = (Name, SortKey, Slot)>,
    again: impl Iterator<Item = (Name, SortKey, Slot)>,
    sort_key_of: impl Fn(Slot) -> SortKey,
) -> Vec<(Name, Index)> {
    let mut spreads = HashMap::<_, Spread>::new();
    members.for_each(|(name, sort_key, slot)| {
        let first = Spread { count: 0, least: sort_key, most: sort_key, last_slot: 0 };
        spreads.entry(name).or_insert(first).add(sort_key, slot);
    });
    let mut sorters: HashMap<_, _> =
        spreads.into_iter().map(|(name, spread)| (name, Sorter::new(spread))).collect();
    again.for_each(|(name, sort_key, slot)| {
        sorters.get_mut(&name).expect("it was counted").add(sort_key, slot);
    });
    sorters.into_iter().map(|(name, sorter)| (name, sorter.finish(&sort_key_of))).collect()
}

/// The range of the ranks, the tickets and the slots of one index's messages.
struct Spread {
    count: usize,
    least: SortKey,
    most: SortKey,
    last_slot: u32,
}

impl Spread {
    #[inline]
    fn add(&mut self, (rank, ticket): SortKey, slot: Slot) {
        self.count += 1;
        self.least = (self.least.0.min(rank), self.least.1.min(ticket));
        self.most = (self.most.0.max(rank), self.most.1.max(ticket));
        self.last_slot = self.last_slot.max(slot.0);
    }
}

struct Sorter {
    /// For each message, the high bits of its sort key, counted from `least`, and then its slot.
    packed: Vec<u64>,
    least: SortKey,
    ticket_bits: u32,
    slot_bits: u32,
    /// How many of a sort key's low bits there is no room for.
    dropped_bits: u32,
}

impl Sorter {
    fn new(Spread { count, least, most, last_slot }: Spread) -> Self {
        let [rank_bits, ticket_bits, slot_bits] =
            [most.0 - least.0, most.1 - least.1, last_slot.into()]
                .map(|largest| u64::BITS - largest.leading_zeros());
        let dropped_bits = (rank_bits + ticket_bits + slot_bits).saturating_sub(u64::BITS);
        Self { packed: Vec::with_capacity(count), least, ticket_bits, slot_bits, dropped_bits }
    }

    #[inline]
    fn add(&mut self, (rank, ticket): SortKey, slot: Slot) {
        let key =
            u128::from(rank - self.least.0) << self.ticket_bits | u128::from(ticket - self.least.1);
        self.packed.push(((key >> self.dropped_bits) as u64) << self.slot_bits | u64::from(slot.0));
    }

    fn finish(self, sort_key_of: impl Fn(Slot) -> SortKey) -> Index {
        let Self { mut packed, slot_bits, .. } = self;
        let slot_of = |packed: &u64| Slot((packed & ((1 << slot_bits) - 1)) as u32);
        packed.sort_unstable();
        for tie in packed.chunk_by_mut(|one, other| one >> slot_bits == other >> slot_bits) {
            if tie.len() > 1 {
                tie.sort_by_cached_key(|packed| sort_key_of(slot_of(packed)));
            }
        }
        Index::from_sorted(packed.iter().map(slot_of), sort_key_of)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_in_order_however_far_apart_their_keys_are() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let [ranks, tickets] = [(); 2].map(|()| u64::MAX >> random.u32(..64));
            // Most keys lie close together, so that they tie once far ones have used up the bits.
            let mut number = |most: u64| {
                let range = if random.u8(..9) == 0 { most } else { most.min(300) };
                most - random.u64(..=range)
            };
            let mut keys: Vec<_> = (0..1000).map(|_| (number(ranks), number(tickets))).collect();
            keys.sort_unstable();
            keys.dedup();
            random.shuffle(&mut keys);
            let first = random.choice([0, u32::MAX - 1000]).unwrap();
            let members = || keys.iter().zip(first..).map(|(key, at)| (at % 2, *key, Slot(at)));
            let sort_key_of = |slot: Slot| keys[(slot.0 - first) as usize];
            let indexes = build_indexes(members(), members(), sort_key_of);
            assert_eq!(indexes.iter().map(|(_, index)| index.len()).sum::<usize>(), keys.len());
            for (name, index) in indexes {
                let mut expected: Vec<_> = members().filter(|member| member.0 == name).collect();
                expected.sort_by_key(|(_, key, _)| *key);
                assert!(index.iter().eq(expected.into_iter().map(|(.., slot)| slot)));
            }
        }
    }
}
