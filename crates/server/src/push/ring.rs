//! A map whose keys are numbers that are given out in order, and mostly removed in order.
//!
//! Consecutive entries share cache lines, where a hash table would miss the cache for each.

use std::collections::VecDeque;

pub struct Ring<T> {
    /// The entries, sorted by number. A removed one leaves a gap, and at most half are gaps.
    slots: VecDeque<(u64, Option<T>)>,
    gaps: usize,
    last_number: u64,
}

impl<T> Default for Ring<T> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), gaps: 0, last_number: 0 }
    }
}

impl<T> Ring<T> {
    /// Returns the number that the next push gets. The first is 1.
    pub fn next_number(&self) -> u64 {
        self.last_number + 1
    }

    #[inline]
    pub fn push(&mut self, value: T) {
        self.last_number += 1;
        self.slots.push_back((self.last_number, Some(value)));
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<&T> {
        self.slots[self.find(number)?].1.as_ref()
    }

    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        self.find(number).and_then(|at| self.slots[at].1.as_mut())
    }

    #[inline]
    pub fn remove(&mut self, number: u64) -> Option<T> {
        let value = self.find(number).and_then(|at| self.slots[at].1.take())?;
        self.gaps += 1;
        while self.slots.pop_front_if(|(_, value)| value.is_none()).is_some() {
            self.gaps -= 1;
        }
        if 2 * self.gaps > self.slots.len() {
            self.slots.retain(|(_, value)| value.is_some());
            self.gaps = 0;
        }
        Some(value)
    }

    /// Returns the entries with their numbers, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.slots.iter().filter_map(|(number, value)| Some((*number, value.as_ref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u64, &mut T)> {
        self.slots.iter_mut().filter_map(|(number, value)| Some((*number, value.as_mut()?)))
    }

    #[inline]
    fn find(&self, number: u64) -> Option<usize> {
        let guess = usize::try_from(number.checked_sub(self.slots.front()?.0)?).ok();
        let is_right =
            |at: &usize| self.slots.get(*at).is_some_and(|(stored, _)| *stored == number);
        guess
            .filter(is_right)
            .or_else(|| self.slots.binary_search_by_key(&number, |(stored, _)| *stored).ok())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::Ring;

    #[test]
    fn it_agrees_with_an_ordered_map_and_one_that_stays_pins_no_others() {
        let mut ring = Ring::default();
        let mut model = BTreeMap::new();
        for step in 0..5000u64 {
            model.insert(ring.next_number(), step);
            ring.push(step);
            for lag in [step * 7 % 13, 40] {
                let number = ring.next_number().saturating_sub(lag).max(2);
                assert_eq!(ring.remove(number), model.remove(&number));
            }
            assert!(ring.iter().eq(model.iter().map(|(number, value)| (*number, value))));
            assert!(ring.slots.len() <= 2 * model.len());
        }
        assert_eq!((ring.get(0), ring.get(1), ring.get(u64::MAX)), (None, Some(&0), None));
    }
}
