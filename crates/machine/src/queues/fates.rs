//! Foresees what a commit will do with each of its messages, for the checks that have to refuse it
//! before anything changes.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};
use millpond_core::internal::*;
use millpond_core::{Commit, Error, ErrorCode, NewMessage, Result, Settlement, State, Timestamp};

use super::replacing::subject_of;
use crate::Machine;
use crate::journal::numbers::Slot;
use crate::journal::record::Flags;

/// A settlement of a commit, whose lease has been found to be held.
pub struct Claimed<'a> {
    pub queue: &'a str,
    pub slot: Slot,
    pub how: &'a Settlement,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate<'a> {
    /// The message will be stored.
    New,
    /// The message will be stored in place of a waiting job.
    Replacing,
    /// The message is a duplicate of the one in this slot.
    Known(Slot),
    /// The message is a duplicate of this earlier one in the same commit.
    Repeat(&'a NewMessage),
}

impl Fate<'_> {
    pub fn is_stored(self) -> bool {
        matches!(self, Self::New | Self::Replacing)
    }
}

pub struct Foresight<'a> {
    /// The fate of each message, in the order of the commit.
    pub fates: Vec<Fate<'a>>,
    /// For each job that the commit settles, whether that leaves it done or dead.
    pub endings: HashMap<Slot, bool>,
}

impl Machine {
    pub(crate) fn foresee<'a>(
        &self,
        commit: &'a Commit,
        claimed: &[Claimed],
        now: Timestamp,
    ) -> Foresight<'a> {
        let endings =
            claimed.iter().map(|claim| (claim.slot, self.would_end(claim.slot, claim.how, now)));
        let endings: HashMap<_, _> = endings.collect();
        let acks = claimed.iter().filter(|claim| claim.how.is_ack());
        let acked: HashSet<_> = acks.map(|claim| claim.slot).collect();
        let is_remembered_after_end = |slot: Slot| {
            !self.settings_of(slot).dedupe_window.is_zero()
                && (self.entries[slot].flags.has(Flags::CHOSEN_ID) || !acked.contains(&slot))
        };
        // The messages of this commit that hold an id, and the stored jobs that it has replaced.
        let (mut holders, mut replaced) = (HashMap::new(), HashSet::new());
        // For each subject that the commit has replaced, its message that can be replaced in turn.
        let mut successors = HashMap::new();
        // The messages of this commit that will be stored with a deduplication key.
        let mut marked = HashMap::new();
        let fates = commit.addressed().map(|(name, message)| {
            if let Some(key) = message.options().dedupe_key.as_deref() {
                if let Some(mark) =
                    self.find(name).and_then(|it| self.mark_of(it, key, commit, now))
                {
                    return Fate::Known(mark);
                } else if !self.settings_for(name).dedupe_window.is_zero()
                    && let Err(taken) = marked.try_insert((name, key), message)
                {
                    return Fate::Repeat(taken.entry.get());
                }
            }
            if let Some(id) = message.parts().id.as_deref() {
                let holds = |slot: &Slot| match endings.get(slot) {
                    Some(ends) => !ends || is_remembered_after_end(*slot),
                    None => self.holds_its_id(*slot, commit, now) && !replaced.contains(slot),
                };
                let known = self.find(name).and_then(|number| self.lookup(number, id));
                if let Some(slot) = known.filter(holds) {
                    return Fate::Known(slot);
                } else if let Err(taken) = holders.try_insert((name, id), message) {
                    return Fate::Repeat(taken.entry.get());
                }
            }
            let Some(subject) = subject_of(message) else { return Fate::New };
            let successor = Some(message).filter(|_| message.options().can_be_replaced());
            // A replaced job is canceled, which frees its id for the messages after this one.
            let replaces = match successors.insert((name, subject), successor) {
                Some(Some(earlier)) => {
                    if let Some(id) = earlier.parts().id.as_deref() {
                        holders.remove(&(name, id));
                    }
                    true
                }
                Some(None) => false,
                None => (self.find(name).and_then(|number| self.job_to_replace(number, message)))
                    .is_some_and(|slot| replaced.insert(slot)),
            };
            if replaces { Fate::Replacing } else { Fate::New }
        });
        Foresight { fates: fates.collect(), endings }
    }

    /// Refuses a commit that would add to a queue and leave it over its `max_messages`.
    pub(crate) fn check_capacity(
        &self,
        commit: &Commit,
        claimed: &[Claimed],
        foresight: &Foresight,
    ) -> Result<()> {
        let mut gains = BTreeMap::<&str, i64>::new();
        for ((name, _), fate) in commit.addressed().zip(&foresight.fates) {
            if *fate == Fate::New {
                *gains.entry(name).or_default() += 1;
            }
        }
        for claim in claimed {
            // A late nack can bring a dead message back.
            let was_dead = self.entries[claim.slot].state == State::Dead;
            let change = i64::from(was_dead) - i64::from(foresight.endings[&claim.slot]);
            gains.entry(claim.queue).and_modify(|gain| *gain += change);
        }
        for (name, gain) in gains {
            let Some(limit) = self.settings_for(name).max_messages.finite() else { continue };
            let counts = self.find(name).map(|n| self.queues[&n].counts()).unwrap_or_default();
            let unfinished = counts.scheduled + counts.ready + counts.leased;
            if gain > 0 && unfinished + gain as u64 > limit {
                let message = format!(
                    "queue {name:?} holds {unfinished} unfinished messages, and {gain} more would pass \
                     its `max_messages` of {limit}; try again later, or raise the limit"
                );
                return Err(Error::new(ErrorCode::QueueFull, message));
            }
        }
        Ok(())
    }

    /// Returns whether an ack or a nack would leave this message done or dead.
    fn would_end(&self, slot: Slot, how: &Settlement, now: Timestamp) -> bool {
        let Settlement::Nack(nack) = how else { return true };
        nack.parts().dead.unwrap_or_else(|| self.is_out_of_attempts(slot))
            || self.entries[slot].expires_at().is_some_and(|expiry| expiry <= now)
    }
}
