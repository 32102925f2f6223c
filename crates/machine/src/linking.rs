//! Keeps a job's membership and its other links, and tells what they tie it to when it changes.

use std::sync::Arc;

use millpond_core::export::Following;

use crate::Machine;
use crate::bundles::state::Phase;
use crate::journal::links::{Links, Membership};
use crate::journal::numbers::Slot;

impl Machine {
    /// Returns whether a job has a membership or any other link.
    #[inline]
    pub(crate) fn has_links(&self, slot: Slot) -> bool {
        self.memberships.get(slot).is_some() || self.links.get(slot).is_some()
    }

    pub(crate) fn insert_links(
        &mut self,
        slot: Slot,
        member: Option<Membership>,
        links: Option<Arc<Links>>,
    ) {
        // A job can outlive its bundles, and no later bundle may get one of their numbers.
        let mut keep_free = |ticket: u64| self.next_ticket = self.next_ticket.max(ticket + 1);
        if let Some(member) = member {
            keep_free(member.bundle.0);
            self.memberships.insert(slot, member);
        }
        if let Some(links) = links {
            links.followed().iter().for_each(|bundle| keep_free(bundle.number.0));
            links.follower.iter().for_each(|follower| keep_free(follower.ticket));
            self.links.insert(slot, links);
        }
        self.track_links(slot, Phase::Gone, Phase::of(&self.entries[slot]));
    }

    pub(crate) fn remove_links(&mut self, slot: Slot) {
        self.track_links(slot, Phase::of(&self.entries[slot]), Phase::Gone);
        self.memberships.remove(slot);
        self.links.remove(slot);
    }

    /// Tells whatever a job's links tie it to that it has gone from one phase to another. A replay
    /// does that only at its end.
    pub(crate) fn track_links(&mut self, slot: Slot, old: Phase, new: Phase) {
        if !self.has_indexes {
            return;
        }
        let member = self.memberships.get(slot);
        if let Some(member) = member {
            self.bundles.track_member(slot, member, old.as_member(member), new.as_member(member));
        }
        let Some(links) = self.links.get(slot) else { return };
        self.bundles.track_follower(slot, member, links, old, new);
        if let Some(replaceable) = links.replaceable {
            self.list_replaceable(slot, replaceable.subject, new != Phase::Gone);
        }
    }

    /// Ends a replay by tracking each job that has links.
    pub(crate) fn track_all_links(&mut self) {
        let members = self.memberships.iter().map(|(slot, _)| slot);
        let others = self.links.iter().map(|(slot, _)| slot);
        let others = others.filter(|slot| self.memberships.get(*slot).is_none());
        for slot in members.chain(others).collect::<Vec<_>>() {
            self.track_links(slot, Phase::Gone, Phase::of(&self.entries[slot]));
        }
    }

    pub(crate) fn set_stage(&mut self, slot: Slot, stage: Following) {
        let Some(links) = self.links.get_mut(slot) else { return };
        let (member, phase) = (self.memberships.get(slot), Phase::of(&self.entries[slot]));
        if self.has_indexes {
            self.bundles.track_follower(slot, member, links, phase, Phase::Gone);
        }
        if let Some(follower) = &mut Arc::make_mut(links).follower {
            follower.stage = stage;
        }
        if self.has_indexes {
            self.bundles.track_follower(slot, member, links, Phase::Gone, phase);
        }
    }
}
