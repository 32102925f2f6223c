//! The calls on a bundle: counting its members, listing their results, and canceling it.

use millpond_core::check::MAX_BATCH_BYTES;
use millpond_core::internal::*;
use millpond_core::why::{AwaitedBundle, MOST_COUNTED};
use millpond_core::{Bundle, Member, Result, State};

use super::following::Verdict;
use super::state::{BundleState, Demand, Phase, keys_of};
use crate::journal::Purpose;
use crate::journal::bundle_record::BundleRecord;
use crate::journal::fields::Malformed;
use crate::journal::links::BundleName;
use crate::journal::numbers::{BundleNumber, Slot};
use crate::journal::record::{Location, Placement, Record, bound};
use crate::journal::story::read_json;
use crate::queues::endings::Ending;
use crate::queues::reading::unread::Records;
use crate::{Context, Machine, STEP};

/// A member whose records have not been read yet.
pub struct UnreadMember {
    pub position: u64,
    state: State,
    /// The record that names the member, and its index in that.
    listed_at: (Location, u8),
    result: Option<Placement>,
}

impl UnreadMember {
    pub fn locations(&self) -> impl Iterator<Item = Location> + use<> {
        std::iter::once(self.listed_at.0).chain(self.result.map(|result| result.location))
    }

    pub fn read(&self, records: &impl Records) -> Result<Member> {
        let (list, index) = self.listed_at;
        let (queue, id) = records.decode(list, |record| match Record::decode(record)?.0 {
            Record::Bundle(BundleRecord::Members { queue, ids, .. }) => {
                Ok((queue.into(), ids.get(index)?.to_text()))
            }
            _ => Err(Malformed),
        })?;
        let result = self.result.map(|Placement { location: at, .. }| {
            records.decode(at, |record| match Record::decode(record)?.0 {
                Record::Bundle(BundleRecord::MemberDone { result, .. }) => read_json(result),
                _ => Err(Malformed),
            })
        });
        let result = result.transpose()?.flatten();
        Ok(MemberFields { queue, id, state: self.state, result }.build())
    }
}

/// The progress of a walk through one bundle's members or followers.
#[derive(Default)]
pub struct BundleWalk {
    pub is_done: bool,
    /// The position, or the follower's ticket, at which the next step starts.
    pub from: u64,
    /// The bundle that had the name when the walk began.
    number: Option<BundleNumber>,
    /// The bytes of the results that a listing has come to.
    bytes: usize,
    /// Whether a cancel has gone through the followers.
    is_among_members: bool,
}

impl BundleWalk {
    pub fn starting_at(from: u64) -> Self {
        Self { from, ..Self::default() }
    }

    /// Returns whether a listing has as many bytes as a page may have.
    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BATCH_BYTES
    }
}

impl Machine {
    /// Finds a bundle for a call. It first frees some jobs of deleted queues, so that a purge has
    /// mostly taken effect on the bundle by the time that its caller looks.
    fn look_at_bundle(&mut self, name: &str) -> Result<(BundleNumber, &BundleState)> {
        self.free_deleted();
        self.bundles.find(name).ok_or_else(|| Bundle::not_found(name))
    }

    fn bundle_of_walk(&mut self, name: &str, walk: &mut BundleWalk) -> Result<BundleNumber> {
        let number = walk.number.map_or_else(|| self.look_at_bundle(name).map(|it| it.0), Ok)?;
        Ok(*walk.number.insert(number))
    }

    pub fn bundle(&mut self, name: &str) -> Result<Bundle> {
        let (_, BundleState { head, counts: all, .. }) = self.look_at_bundle(name)?;
        let (waiting, leased, done, dead) = (all.waiting, all.leased, all.done, all.dead);
        let counts =
            BundleCountsFields { waiting, leased, done, dead, canceled: all.lost() }.build();
        Ok(BundleFields { name: name.into(), counts, queues: head.queues.clone() }.build())
    }

    pub fn bundle_queues(&self, name: &str) -> Vec<String> {
        self.bundles.find(name).map(|(_, bundle)| bundle.head.queues.clone()).unwrap_or_default()
    }

    /// Returns the next few members, `most` at most, and moves the walk to the one after them.
    pub fn members_step(
        &mut self,
        name: &str,
        walk: &mut BundleWalk,
        most: usize,
    ) -> Result<Vec<UnreadMember>> {
        let number = self.bundle_of_walk(name, walk)?;
        // The records of a deleted bundle may be gone at any moment.
        self.bundles.by_number.get(&number).ok_or_else(|| Bundle::not_found(name))?;
        let mut found = Vec::new();
        for member in self.unread_members(number, walk.from) {
            if found.len() == most.min(STEP) || walk.is_full() {
                walk.from = member.position;
                return Ok(found);
            }
            walk.bytes += member.result.map_or(0, |result| result.bytes as usize);
            found.push(member);
        }
        walk.is_done = true;
        Ok(found)
    }

    /// Returns a bundle's members from the position `first` on.
    pub(crate) fn unread_members(
        &self,
        number: BundleNumber,
        first: u64,
    ) -> impl Iterator<Item = UnreadMember> {
        let members = &self.bundles.members;
        members.listed_from(number, first).map(move |(position, list, index)| {
            let member = members.get(&(number, position)).expect("its list has added it");
            let state = match member.slot {
                Some(slot) if self.memberships[slot].is_dead_letter => State::Dead,
                Some(slot) => self.entries[slot].state,
                None if member.is_done => State::Done,
                None => State::Canceled,
            };
            let result = members.results.get(&(number, position)).copied();
            UnreadMember { position, state, listed_at: (list.location, index), result }
        })
    }

    /// Cancels the next few of a bundle's jobs, or of those in the queues `only_in`, and counts them.
    /// The followers go first, or the end of the members would let them run or make them dead.
    pub fn cancel_bundle_step(
        &mut self,
        cx: &mut Context,
        name: &str,
        only_in: Option<&[String]>,
        walk: &mut BundleWalk,
    ) -> Result<u64> {
        let number = self.bundle_of_walk(name, walk)?;
        let mut step: Vec<_> = if !self.bundles.by_number.contains_key(&number) {
            // The bundle has ended meanwhile, and its members' slots are no longer kept up to date.
            Vec::new()
        } else if walk.is_among_members {
            let members = self.bundles.members.starting_at(number, walk.from).take(STEP + 1);
            members.map(|(position, member)| (position, member.slot)).collect()
        } else {
            let followers = self.bundles.followers.range(keys_of(number, walk.from)).take(STEP + 1);
            followers.map(|((_, ticket), slot)| (*ticket, Some(*slot))).collect()
        };
        let next = step.drain(STEP.min(step.len())..).next();
        let slots = step.into_iter().filter_map(|(_, slot)| slot);
        let is_chosen = |slot: &Slot| {
            self.queues.get(&self.entries[*slot].queue).is_some_and(|queue| {
                only_in.is_none_or(|names| names.iter().any(|name| **name == *queue.name))
            })
        };
        let slots: Vec<_> = slots.filter(is_chosen).collect();
        cx.journal.reserve(slots.len() * bound::MOVE, Purpose::Drain)?;
        let mut queues = Vec::new();
        for &slot in &slots {
            let queue = self.entries[slot].queue;
            queues.extend((!queues.contains(&queue)).then_some(queue));
            self.end(cx, slot, Ending::Canceled);
        }
        for queue in queues {
            self.after_change(cx, queue);
        }
        walk.from = next.map_or(0, |(from, _)| from);
        walk.is_done = next.is_none() && std::mem::replace(&mut walk.is_among_members, true);
        Ok(slots.len() as u64)
    }

    /// Returns whether a job's queue still exists. Otherwise the job only waits to be freed.
    fn is_in_a_queue(&self, slot: Slot) -> bool {
        self.queues.contains_key(&self.entries[slot].queue)
    }

    /// Returns the first bundle that holds a waiting follower, and the dead member that does, if any.
    pub(crate) fn awaited_bundle(&self, slot: Slot) -> Option<(AwaitedBundle, Option<Slot>)> {
        let follower =
            self.unreleased(slot).filter(|_| Phase::of(&self.entries[slot]).is_open())?;
        let demand = Demand::of(follower);
        let holds =
            |bundle: &&BundleName| self.bundles.verdict(bundle.number, demand) != Verdict::Pass;
        let bundle = follower.bundles.iter().find(holds).or(follower.bundles.first())?;
        let counts =
            self.bundles.by_number.get(&bundle.number).map(|it| it.counts).unwrap_or_default();
        let first_dead = self.bundles.dead.range(keys_of(bundle.number, 0)).next();
        let first_dead = first_dead.filter(|_| self.bundles.by_number.contains_key(&bundle.number));
        let dead = first_dead.and_then(|key| self.bundles.members.get(key)?.slot);
        let dead = dead.filter(|slot| demand != Demand::AllEnded && self.is_in_a_queue(*slot));
        let awaited = AwaitedBundle {
            name: bundle.name.to_string(),
            unfinished: (counts.waiting + counts.leased).min(MOST_COUNTED),
            queue_of_dead: dead.map(|slot| self.queues[&self.entries[slot].queue].name.to_string()),
        };
        Some((awaited, dead))
    }
}
