//! A map from places in a key's line to the messages at those places.
//!
//! Most keys have one message, which is stored inline. A tree would take ten times the memory.

use std::collections::BTreeMap;

use crate::journal::numbers::Slot;

#[derive(Default)]
pub enum Places {
    #[default]
    None,
    One(u64, Slot),
    /// A map that is never empty.
    #[allow(clippy::box_collection, reason = "the box keeps the other variants small")]
    Many(Box<BTreeMap<u64, Slot>>),
}

impl Places {
    pub fn insert(&mut self, place: u64, slot: Slot) {
        match self {
            Self::None => *self = Self::One(place, slot),
            Self::One(at, other) => {
                *self = Self::Many(Box::new([(*at, *other), (place, slot)].into()))
            }
            Self::Many(all) => _ = all.insert(place, slot),
        }
    }

    pub fn remove(&mut self, place: u64) {
        match self {
            Self::Many(all) if all.len() > 1 => _ = all.remove(&place),
            _ if self.contains(place) => *self = Self::None,
            _ => {}
        }
    }

    pub fn contains(&self, place: u64) -> bool {
        match self {
            Self::None => false,
            Self::One(at, _) => *at == place,
            Self::Many(all) => all.contains_key(&place),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::None => 0,
            Self::One(..) => 1,
            Self::Many(all) => all.len(),
        }
    }

    pub fn first(&self) -> Option<(u64, Slot)> {
        self.iter().next()
    }

    /// Returns the messages in the order of their places.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Slot)> {
        self.iter_from(0)
    }

    /// Returns the messages at `place` and behind it, in order.
    pub fn iter_from(&self, place: u64) -> impl Iterator<Item = (u64, Slot)> {
        let (one, many) = match self {
            Self::None => (None, None),
            Self::One(at, slot) => ((*at >= place).then_some((*at, *slot)), None),
            Self::Many(all) => (None, Some(all.range(place..))),
        };
        one.into_iter().chain(many.into_iter().flatten().map(|(at, slot)| (*at, *slot)))
    }

    pub fn before(&self, place: u64) -> impl Iterator<Item = (u64, Slot)> {
        self.iter().take_while(move |(at, _)| *at < place)
    }
}
