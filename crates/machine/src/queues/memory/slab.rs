//! A table that hands out its lowest free slot, and gives memory back as its pages empty.
//!
//! It grows a page at a time, so no insert copies what is there. Replay can fill any slot.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use crate::journal::numbers::Slot;

/// A table of values by slot, in pages of `64 * WORDS` slots.
pub struct Slab<T, const WORDS: usize = 16> {
    pages: Vec<Option<Page<T, WORDS>>>,
    /// The pages, allocated or not, that have a free slot.
    open: BTreeSet<usize>,
    /// An empty page, kept so that a count that swings across a page boundary does not allocate
    /// each time.
    unused: Option<Page<T, WORDS>>,
}

struct Page<T, const WORDS: usize> {
    values: Box<[Option<T>]>,
    taken: [u64; WORDS],
    len: usize,
}

impl<T, const WORDS: usize> Default for Slab<T, WORDS> {
    fn default() -> Self {
        Self { pages: Vec::new(), open: BTreeSet::new(), unused: None }
    }
}

impl<T, const WORDS: usize> Slab<T, WORDS> {
    const PAGE: usize = 64 * WORDS;

    /// Returns a slot that is above all taken ones.
    pub fn end(&self) -> Slot {
        Slot((self.pages.len() * Self::PAGE) as u32)
    }

    /// Returns the lowest free slot.
    pub fn vacant(&self) -> Slot {
        let number = self.open.first().copied().unwrap_or(self.pages.len());
        let taken = self.pages.get(number).and_then(Option::as_ref).map(|page| &page.taken);
        let within = taken.and_then(|taken| {
            let word = taken.iter().position(|bits| *bits != u64::MAX)?;
            Some(word * 64 + taken[word].trailing_ones() as usize)
        });
        // The conversion cannot fail in practice: 2^32 messages would take over 200 GiB of entries.
        Slot(
            u32::try_from(number * Self::PAGE + within.unwrap_or(0))
                .expect("fewer than 2^32 messages"),
        )
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> Option<&T> {
        let (number, within) = Self::split(slot);
        self.pages.get(number)?.as_ref()?.values[within].as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut T> {
        let (number, within) = Self::split(slot);
        self.pages.get_mut(number)?.as_mut()?.values[within].as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &T)> {
        let pages = (0..).step_by(Self::PAGE).zip(&self.pages);
        let pages = pages.filter_map(|(first, page)| Some((first..).zip(&page.as_ref()?.values)));
        pages.flatten().filter_map(|(slot, value)| Some((Slot(slot), value.as_ref()?)))
    }

    pub fn insert(&mut self, slot: Slot, value: T) {
        let (number, within) = Self::split(slot);
        while self.pages.len() <= number {
            self.open.insert(self.pages.len());
            self.pages.push(None);
        }
        let page = self.pages[number].get_or_insert_with(|| {
            self.unused.take().unwrap_or_else(|| Page {
                values: std::iter::repeat_with(|| None).take(Self::PAGE).collect(),
                taken: [0; _],
                len: 0,
            })
        });
        assert!(page.values[within].replace(value).is_none(), "{slot:?} is taken");
        page.taken[within / 64] |= 1 << (within % 64);
        page.len += 1;
        if page.len == Self::PAGE {
            self.open.remove(&number);
        }
    }

    /// Removes and returns the value in `slot`. The test for an empty slot is inlined, since most
    /// messages have nothing in the tables of errors and waits.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> Option<T> {
        self.get(slot)?;
        self.take(slot)
    }

    #[inline]
    fn take(&mut self, slot: Slot) -> Option<T> {
        let (number, within) = Self::split(slot);
        let page = self.pages.get_mut(number)?.as_mut()?;
        let value = page.values[within].take()?;
        if page.len == Self::PAGE {
            self.open.insert(number);
        }
        page.taken[within / 64] &= !(1 << (within % 64));
        page.len -= 1;
        if page.len == 0 {
            self.unused = self.pages[number].take();
        }
        Some(value)
    }

    #[inline]
    fn split(slot: Slot) -> (usize, usize) {
        (slot.0 as usize / Self::PAGE, slot.0 as usize % Self::PAGE)
    }
}

impl<T, const WORDS: usize> Index<Slot> for Slab<T, WORDS> {
    type Output = T;

    #[inline]
    fn index(&self, slot: Slot) -> &T {
        self.get(slot).expect("the slot is taken")
    }
}

impl<T, const WORDS: usize> IndexMut<Slot> for Slab<T, WORDS> {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        self.get_mut(slot).expect("the slot is taken")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_free_slot_comes_next_and_empty_pages_are_freed() {
        let mut slab = Slab::<u32>::default();
        slab.insert(Slot(5000), 5000);
        for expected in 0..3000 {
            assert_eq!(slab.vacant(), Slot(expected));
            slab.insert(Slot(expected), expected);
        }
        for slot in (100..3000).rev() {
            assert_eq!(slab.remove(Slot(slot)), Some(slot));
            assert_eq!(slab.vacant(), Slot(slot));
        }
        assert_eq!((slab.get(Slot(5000)), slab.get(Slot(100))), (Some(&5000), None));
        assert_eq!(slab.pages.iter().flatten().count(), 2);
    }
}
