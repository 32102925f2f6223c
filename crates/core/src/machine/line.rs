//! An ordered set of messages at about five bytes each.
//!
//! A `BTreeSet` of orders would take about thirty. This keeps only slots, in short sorted chunks, and
//! asks the caller for a slot's order when it needs one. An order must not change while its slot is here.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Included, Unbounded};

use super::slab::Slot;

const CHUNK: usize = 256;
const GROWTH: usize = 32;

/// A rank, such as a deadline, and a ticket that breaks ties. No two messages share one.
pub type Order = (u64, u64);

#[derive(Default)]
pub struct Line {
    /// Each chunk is under an order no greater than its first, and greater than all before it.
    /// None is empty.
    chunks: BTreeMap<Order, VecDeque<Slot>>,
    len: usize,
}

impl Line {
    /// Sorting once is many times quicker than inserting each, whose search misses the cache at every step.
    pub fn from_unsorted(mut members: Vec<(Order, Slot)>) -> Self {
        members.sort_unstable_by_key(|((rank, ticket), _)| {
            u128::from(*rank) << 64 | u128::from(*ticket)
        });
        let chunk = |run: &[(Order, Slot)]| (run[0].0, run.iter().map(|(_, slot)| *slot).collect());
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

    /// The slots whose orders are `from` or greater.
    pub fn iter_from(
        &self,
        from: Order,
        order_of: impl Fn(Slot) -> Order,
    ) -> impl Iterator<Item = Slot> {
        let (start, skip) = match self.chunks.range(..=from).next_back() {
            Some((bound, chunk)) => (*bound, chunk.partition_point(|slot| order_of(*slot) < from)),
            None => (from, 0),
        };
        self.chunks.range((Included(start), Unbounded)).flat_map(|(_, c)| c).skip(skip).copied()
    }

    pub fn insert(&mut self, order: Order, slot: Slot, order_of: impl Fn(Slot) -> Order) {
        self.len += 1;
        let last = self.chunks.last_entry().filter(|last| *last.key() <= order);
        let chunk = match last.map(|last| last.into_mut()) {
            Some(chunk) => chunk,
            None => match self.chunks.range_mut(..=order).next_back() {
                Some((_, chunk)) => chunk,
                None => self.chunks.entry((0, 0)).or_default(),
            },
        };
        let at = match chunk.back() {
            Some(last) if order_of(*last) > order => {
                chunk.partition_point(|slot| order_of(*slot) < order)
            }
            _ => chunk.len(),
        };
        if chunk.len() < CHUNK {
            insert_tightly(chunk, at, slot);
        } else if at == CHUNK {
            // Messages that arrive in order leave full chunks behind them.
            self.chunks.insert(order, [slot].into());
        } else {
            let mut upper = chunk.split_off(CHUNK / 2);
            let bound = order_of(upper[0]);
            match at.checked_sub(CHUNK / 2) {
                Some(at @ 1..) => insert_tightly(&mut upper, at, slot),
                _ => chunk.insert(at, slot),
            }
            // Allocators do not shrink by less than half.
            *chunk = chunk.iter().copied().collect();
            self.chunks.insert(bound, upper);
        }
    }

    pub fn remove(&mut self, order: Order, slot: Slot) {
        if self.first() == Some(slot) {
            self.pop_first();
            return;
        }
        let (&bound, chunk) =
            self.chunks.range_mut(..=order).next_back().expect("the slot is here");
        let at =
            chunk.iter().position(|other| *other == slot).expect("the slot is under its order");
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

/// Chunks that fill in no order are rarely full, so doubling them would waste a third of a line.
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
    fn a_line_agrees_with_an_ordered_map() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let ranks = [1, 3, 10_000][seed as usize % 3];
            let orders: Vec<Order> =
                (0..4000).map(|ticket| (random.u64(..ranks), ticket)).collect();
            let order_of = |slot: Slot| orders[slot.0 as usize];
            let (mut line, mut model) = (Line::default(), BTreeMap::new());
            for step in 0..16_000 {
                let slot = Slot(if step < 2000 { step } else { random.u32(..4000) });
                if model.remove(&order_of(slot)).is_some() {
                    line.remove(order_of(slot), slot);
                } else if step < 10_000 {
                    line.insert(order_of(slot), slot, order_of);
                    model.insert(order_of(slot), slot);
                }
                assert_eq!(
                    (line.len(), line.first(), line.last()),
                    (
                        model.len(),
                        model.values().next().copied(),
                        model.values().next_back().copied()
                    )
                );
                if step == 5000 {
                    line = Line::from_unsorted(
                        model.iter().rev().map(|(order, slot)| (*order, *slot)).collect(),
                    );
                }
                if step % 500 == 0 {
                    let from = order_of(slot);
                    assert!(line.iter().eq(model.values().copied()), "seed {seed}");
                    assert!(
                        line.iter_from(from, order_of).eq(model.range(from..).map(|(_, s)| *s))
                    );
                }
            }
        }
    }
}
