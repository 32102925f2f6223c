//! The members of all bundles, in the order of their bundles and their positions.
//!
//! A job's life looks its member up several times, and a tree of a million members would make that a
//! large part of its cost. So a bundle has pages of members, and a position leads to its page and to
//! its place in that at once, unless an import has left gaps.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use crate::journal::bundle_record::MOST_LISTED;
use crate::journal::numbers::{BundleNumber, Slot};
use crate::journal::record::Placement;
use crate::journal::usage::Usage;

/// How many positions a page covers.
const PAGE: u64 = 1024;

/// A member's bundle, and its position in that.
type Key = (BundleNumber, u64);
/// Members in order, each with its position less that at which the page starts. No page is empty.
type Page = Vec<(u16, MemberState)>;

#[derive(Default)]
pub struct Members {
    /// Each bundle's pages in order, each with its number.
    pages: HashMap<BundleNumber, Vec<(u64, Page)>>,
    /// The records that name the members, by the key of the first in each.
    pub lists: BTreeMap<Key, MemberList>,
    /// The records of the acks that had a result.
    pub results: BTreeMap<Key, Placement>,
}

#[derive(Clone, Copy, Default)]
pub struct MemberState {
    /// The member's job, until that is done, canceled or removed.
    pub slot: Option<Slot>,
    pub is_done: bool,
}

/// A record that names members with consecutive positions.
#[derive(Clone, Copy)]
pub struct MemberList {
    pub placement: Placement,
    pub count: u8,
}

impl Members {
    fn pages(&self, number: BundleNumber) -> &[(u64, Page)] {
        self.pages.get(&number).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, &(number, position): &Key) -> Option<&MemberState> {
        let pages = self.pages(number);
        let page = &pages[find(pages, position / PAGE).ok()?].1;
        Some(&page[find(page, offset(position)).ok()?].1)
    }

    pub fn get_or_add(&mut self, (number, position): Key) -> &mut MemberState {
        let page = find_or_add(self.pages.entry(number).or_default(), position / PAGE);
        find_or_add(page, offset(position))
    }

    /// Returns the position after that of a bundle's last member.
    pub fn next_position(&self, number: BundleNumber) -> u64 {
        let Some((at, page)) = self.pages(number).last() else { return 0 };
        at * PAGE + page.last().map_or(0, |(offset, _)| u64::from(*offset) + 1)
    }

    /// Returns a bundle's members from the position `first` on, with their positions.
    pub fn starting_at(
        &self,
        number: BundleNumber,
        first: u64,
    ) -> impl Iterator<Item = (u64, MemberState)> {
        let pages = self.pages(number);
        let pages = &pages[pages.partition_point(|(at, _)| *at < first / PAGE)..];
        let all = pages.iter().flat_map(|(at, page)| {
            page.iter().map(move |(offset, member)| (at * PAGE + u64::from(*offset), *member))
        });
        all.skip_while(move |(position, _)| *position < first)
    }

    /// Returns a bundle's positions from `first` on, each with the record that names its member, and
    /// the member's index in that.
    pub fn listed_from(
        &self,
        number: BundleNumber,
        first: u64,
    ) -> impl Iterator<Item = (u64, Placement, u8)> {
        let earliest = first.saturating_sub(MOST_LISTED.into());
        let lists = self.lists.range((number, earliest)..=(number, u64::MAX));
        let all = lists.flat_map(|((_, start), list)| {
            (0..list.count).map(move |index| (start + u64::from(index), list.placement, index))
        });
        all.skip_while(move |(position, ..)| *position < first)
    }

    /// Returns a bit for each of `count` members from `first` on, which is set if that is done.
    pub fn done_bits(&self, number: BundleNumber, first: u64, count: u8) -> u64 {
        let is_done = |index: &u8| {
            self.get(&(number, first + u64::from(*index))).is_some_and(|member| member.is_done)
        };
        (0..count).filter(is_done).map(|index| 1 << index).sum()
    }

    /// Frees a page's worth of what is left of a bundle. Returns how many items that was.
    pub fn free_some(&mut self, number: BundleNumber, usage: &mut Usage) -> usize {
        let keys = (number, 0)..=(number, u64::MAX);
        let page = self.pages.get_mut(&number).and_then(Vec::pop);
        if page.is_none() {
            self.pages.remove(&number);
        }
        let lists = self.lists.extract_if(keys.clone(), |_, _| true).map(|(_, it)| it.placement);
        let results = self.results.extract_if(keys, |_, _| true).map(|(_, placement)| placement);
        let records = lists.chain(results).take(PAGE as usize);
        records.map(|record| usage.subtract(record)).count() + page.map_or(0, |(_, it)| it.len())
    }

    /// Frees all members of the bundles that `exists` denies.
    pub fn retain(&mut self, exists: impl Fn(BundleNumber) -> bool, usage: &mut Usage) {
        self.pages.retain(|number, _| exists(*number));
        let lists = self.lists.extract_if(.., |(number, _), _| !exists(*number));
        let results = self.results.extract_if(.., |(number, _), _| !exists(*number));
        for record in lists.map(|(_, it)| it.placement).chain(results.map(|(_, it)| it)) {
            usage.subtract(record);
        }
    }
}

fn offset(position: u64) -> u16 {
    (position % PAGE) as u16
}

/// Returns where a key is among sorted items, or else where it belongs. Without gaps, that is the key.
#[inline]
fn find<K: Copy + Ord + Into<u64>, T>(items: &[(K, T)], key: K) -> Result<usize, usize> {
    let index = key.into() as usize;
    match items.get(index) {
        Some((found, _)) if *found == key => Ok(index),
        _ if items.last().is_none_or(|(last, _)| *last < key) => Err(items.len()),
        _ => items.binary_search_by_key(&key, |(found, _)| *found),
    }
}

#[inline]
fn find_or_add<K: Copy + Ord + Into<u64>, T: Default>(items: &mut Vec<(K, T)>, key: K) -> &mut T {
    let index = find(items, key).unwrap_or_else(|index| {
        // Many bundles have just one member, and a first insert would make room for four.
        items.reserve_exact(usize::from(items.is_empty()));
        items.insert(index, (key, T::default()));
        index
    });
    &mut items[index].1
}
