//! The members of all bundles, in the order of their bundles and their positions.
//!
//! A job's life looks its member up four times, and a tree of a million members would make that a
//! large part of its cost. So the tree holds pages of members, and a position leads to its place in
//! a page at once, unless an import has left gaps.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::journal::numbers::{BundleNumber, Slot};
use crate::journal::record::Placement;

/// How many positions a page covers.
const PAGE: u64 = 1024;

/// A member's bundle, and its position in that.
type Key = (BundleNumber, u64);
/// Members with their positions, in order. No page is empty.
type Page = Vec<(u64, MemberState)>;

#[derive(Default)]
pub struct Members {
    pages: BTreeMap<(BundleNumber, u64), Page>,
}

#[derive(Clone, Copy, Default)]
pub struct MemberState {
    /// The record of the member's queue and id.
    pub sent: Placement,
    /// The record of the member's ack and result. It has no bytes until then.
    pub done: Placement,
    /// The member's job, until that is done, canceled or removed.
    pub slot: Option<Slot>,
}

impl Members {
    pub fn get(&self, &(number, position): &Key) -> Option<&MemberState> {
        let page = self.pages.get(&(number, position / PAGE))?;
        Some(&page[find(page, position).ok()?].1)
    }

    pub fn get_mut(&mut self, &(number, position): &Key) -> Option<&mut MemberState> {
        let page = self.pages.get_mut(&(number, position / PAGE))?;
        let index = find(page, position).ok()?;
        Some(&mut page[index].1)
    }

    pub fn get_or_add(&mut self, (number, position): Key) -> &mut MemberState {
        let page =
            self.pages.entry((number, position / PAGE)).or_insert_with(|| Page::with_capacity(1));
        let index = find(page, position).unwrap_or_else(|index| {
            page.insert(index, (position, MemberState::default()));
            index
        });
        &mut page[index].1
    }

    /// Returns the members that have these keys, which must be of one bundle, with their positions.
    pub fn range(&self, keys: RangeInclusive<Key>) -> impl Iterator<Item = &(u64, MemberState)> {
        let ((number, first), (_, last)) = keys.into_inner();
        let pages = self.pages.range((number, first / PAGE)..=(number, last / PAGE));
        pages
            .flat_map(move |(_, page)| &page[page.partition_point(|(at, _)| *at < first)..])
            .take_while(move |(position, _)| *position <= last)
    }

    /// Removes a page of a bundle's members, if it has any left.
    pub fn take_page(&mut self, number: BundleNumber) -> Option<Page> {
        let mut pages = self.pages.extract_if((number, 0)..=(number, u64::MAX), |_, _| true);
        pages.next().map(|(_, page)| page)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(Key, &MemberState) -> bool) {
        self.pages.retain(|(number, _), page| {
            page.retain(|(position, member)| keep((*number, *position), member));
            !page.is_empty()
        });
    }
}

/// Returns where in a page a position is, or else where it belongs.
fn find(page: &Page, position: u64) -> Result<usize, usize> {
    let index = (position % PAGE) as usize;
    match page.get(index) {
        Some((found, _)) if *found == position => Ok(index),
        _ if page.last().is_none_or(|(last, _)| *last < position) => Err(page.len()),
        _ => page.binary_search_by_key(&position, |(at, _)| *at),
    }
}
