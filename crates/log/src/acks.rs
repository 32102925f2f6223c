//! Tracks which offsets a group has acked, in any order.

use std::collections::BTreeMap;
use std::ops::Range;

/// A set of acked offsets: all below a cursor, and any ranges above it.
pub struct Acks {
    /// The lowest offset that is not acked.
    cursor: u64,
    /// The acked ranges above `cursor`, as a map from start to end. No two overlap or touch.
    ahead: BTreeMap<u64, u64>,
}

impl Acks {
    pub fn new(cursor: u64) -> Self {
        Self { cursor, ahead: BTreeMap::new() }
    }

    #[inline(always)]
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    pub fn contains(&self, offset: u64) -> bool {
        offset < self.cursor
            || self.ahead.range(..=offset).next_back().is_some_and(|(_, end)| offset < *end)
    }

    #[inline(always)]
    pub fn insert(&mut self, offsets: Range<u64>) {
        if offsets.start <= self.cursor && self.ahead.is_empty() {
            self.cursor = self.cursor.max(offsets.end);
        } else if !offsets.is_empty() {
            self.merge(offsets);
        }
    }

    /// Adds a range, and joins it with the cursor and with the ranges that it overlaps or touches.
    #[inline(never)]
    fn merge(&mut self, Range { mut start, mut end }: Range<u64>) {
        while let Some((&other_start, &other_end)) = self.ahead.range(..=end).next_back()
            && other_end >= start
        {
            self.ahead.remove(&other_start);
            (start, end) = (start.min(other_start), end.max(other_end));
        }
        if start <= self.cursor {
            self.cursor = self.cursor.max(end);
        } else {
            self.ahead.insert(start, end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn acks_in_any_order_agree_with_a_plain_list() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut acks = Acks::new(0);
            let mut model = [false; 70];
            for _ in 0..80 {
                let start = random.usize(..60);
                let end = start + random.usize(..4);
                acks.insert(start as u64..end as u64);
                model[start..end].fill(true);
                assert_eq!(Some(acks.cursor() as usize), model.iter().position(|acked| !acked));
                assert!((0..70).all(|offset| acks.contains(offset) == model[offset as usize]));
            }
        }
    }
}
