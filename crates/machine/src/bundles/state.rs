//! What memory holds of bundles, and how it keeps up with the jobs that belong to them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use hashbrown::HashMap;
use millpond_core::export::Following;
use millpond_core::{State, Timestamp};

use super::members::Members;
use crate::journal::bundle_record::BundleHead;
use crate::journal::links::{Follower, Links, Membership};
use crate::journal::numbers::{BundleNumber, Slot};
use crate::journal::record::Placement;
use crate::queues::memory::entry::Entry;

#[derive(Default)]
pub struct Bundles {
    pub by_number: HashMap<BundleNumber, BundleState>,
    pub by_name: BTreeMap<Arc<str>, BundleNumber>,
    pub members: Members,
    /// The keys of the members that are dead.
    pub dead: BTreeSet<(BundleNumber, u64)>,
    /// The followers that are not done or canceled, by each of their bundles and their ticket.
    pub followers: BTreeMap<(BundleNumber, u64), Slot>,
    /// The waiting followers, under each bundle that held them when they were last looked at.
    pub parked: BTreeMap<(BundleNumber, Demand, u64), Slot>,
    /// For a pair of bundles, how many members of the second have yet to be let go by the first.
    pub waits: BTreeMap<(BundleNumber, BundleNumber), u32>,
    /// The bundles that have changed since they were last reviewed.
    pub changed: Vec<BundleNumber>,
    /// The bundles that are being reviewed, in the order of their names.
    pub round: VecDeque<BundleNumber>,
    /// The bundles whose jobs have all ended, by when that was.
    pub ended: BTreeSet<(Timestamp, BundleNumber)>,
    /// The deleted bundles whose members are still to be freed.
    pub deleted: Vec<BundleNumber>,
}

pub struct BundleState {
    pub head: BundleHead,
    /// The record that holds `head`.
    pub placement: Placement,
    pub counts: Tally,
    /// Whether the bundle is listed in [`Bundles::changed`].
    pub is_changed: bool,
}

/// How many members and followers a bundle has.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub members: u64,
    pub waiting: u64,
    pub leased: u64,
    pub done: u64,
    pub dead: u64,
    /// The followers that are waiting or leased.
    pub open_followers: u64,
}

/// What a follower asks of a bundle's members.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    /// All are done.
    AllDone,
    /// Each is done or lost.
    NoneDead,
    /// All have ended, in any way.
    AllEnded,
}

/// How far a job has got, as its bundles see it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Waiting,
    Leased,
    Dead,
    /// The job is done, canceled or removed, or does not exist yet.
    Gone,
}

impl Phase {
    pub fn of(entry: &Entry) -> Self {
        match entry.state {
            _ if entry.is_gone() => Self::Gone,
            State::Dead => Self::Dead,
            State::Leased => Self::Leased,
            _ => Self::Waiting,
        }
    }

    pub fn is_open(self) -> bool {
        matches!(self, Self::Waiting | Self::Leased)
    }

    /// Returns the phase of a member whose job is in this one.
    pub fn as_member(self, member: &Membership) -> Self {
        if member.is_dead_letter && self != Self::Gone { Self::Dead } else { self }
    }
}

impl Demand {
    pub const ALL: [Self; 3] = [Self::AllDone, Self::NoneDead, Self::AllEnded];

    pub fn of(follower: &Follower) -> Self {
        match follower.stage {
            _ if follower.takes_any => Self::AllEnded,
            Following::Forgiving => Self::NoneDead,
            _ => Self::AllDone,
        }
    }
}

impl Tally {
    /// Counts the members that were canceled, purged or dropped.
    pub fn lost(&self) -> u64 {
        self.members.saturating_sub(self.waiting + self.leased + self.done + self.dead)
    }

    /// Counts the members and the followers that have not ended.
    pub fn open(&self) -> u64 {
        self.waiting + self.leased + self.open_followers
    }

    fn of_phase(&mut self, phase: Phase) -> Option<&mut u64> {
        match phase {
            Phase::Waiting => Some(&mut self.waiting),
            Phase::Leased => Some(&mut self.leased),
            Phase::Dead => Some(&mut self.dead),
            Phase::Gone => None,
        }
    }
}

/// Returns the keys of one bundle's dead members or followers, from the position or ticket `from` on.
pub fn keys_of(number: BundleNumber, from: u64) -> RangeInclusive<(BundleNumber, u64)> {
    (number, from)..=(number, u64::MAX)
}

impl Bundles {
    pub fn find(&self, name: &str) -> Option<(BundleNumber, &BundleState)> {
        self.by_name.get(name).map(|number| (*number, &self.by_number[number]))
    }

    /// Has a bundle reviewed, unless it is gone.
    pub fn note_change(&mut self, number: BundleNumber) {
        if let Some(bundle) = self.by_number.get_mut(&number)
            && !std::mem::replace(&mut bundle.is_changed, true)
        {
            self.changed.push(number);
        }
    }

    /// Takes note that the member whose job is in `slot` has gone from one phase to another.
    pub fn track_member(&mut self, slot: Slot, member: &Membership, old: Phase, new: Phase) {
        if old == new {
            return;
        }
        let key @ (number, _) = (member.bundle, member.position);
        let stays_open = old.is_open() && new.is_open();
        if let Some(bundle) = self.by_number.get_mut(&number) {
            bundle.counts.of_phase(old).into_iter().for_each(|count| *count -= 1);
            bundle.counts.of_phase(new).into_iter().for_each(|count| *count += 1);
            if !stays_open {
                self.members.get_or_add(key).slot = (new != Phase::Gone).then_some(slot);
            }
        }
        if stays_open {
            return;
        }
        if new == Phase::Dead {
            self.dead.insert(key);
        } else if old == Phase::Dead {
            self.dead.remove(&key);
        }
        self.note_change(number);
    }

    /// Takes note that a job which may follow bundles has gone from one phase to another.
    pub fn track_follower(
        &mut self,
        slot: Slot,
        member: Option<&Membership>,
        links: &Links,
        old: Phase,
        new: Phase,
    ) {
        let Some(follower) = links.follower.as_ref().filter(|_| old != new) else { return };
        let own = member.map(|member| member.bundle);
        let is_released = follower.stage == Following::Released;
        for number in follower.bundles.iter().map(|bundle| bundle.number) {
            if old.is_open() != new.is_open() {
                if let Some(BundleState { counts, .. }) = self.by_number.get_mut(&number) {
                    counts.open_followers += u64::from(new.is_open());
                    counts.open_followers -= u64::from(old.is_open());
                }
                self.note_change(number);
            }
            let waits = own.filter(|_| !is_released).map(|own| (number, own));
            if old == Phase::Gone {
                self.followers.insert((number, follower.ticket), slot);
                waits.into_iter().for_each(|pair| *self.waits.entry(pair).or_default() += 1);
            } else if new == Phase::Gone {
                self.followers.remove(&(number, follower.ticket));
                waits.into_iter().for_each(|pair| self.forget_wait(pair));
            }
            let key = (number, Demand::of(follower), follower.ticket);
            if new == Phase::Waiting && !is_released {
                self.parked.insert(key, slot);
                // A bundle that is gone holds nothing, but the follower still has to be looked at.
                if !self.by_number.contains_key(&number) {
                    self.changed.push(number);
                }
            } else if !is_released {
                self.parked.remove(&key);
            }
        }
    }

    fn forget_wait(&mut self, pair: (BundleNumber, BundleNumber)) {
        let count = self.waits.get_mut(&pair).expect("it was counted");
        *count -= 1;
        if *count == 0 {
            self.waits.remove(&pair);
        }
    }
}
