//! Applies the records of bundles, and frees the bundles that are gone.

use super::members::MemberState;
use super::state::{BundleState, Tally};
use crate::journal::bundle_record::{BundleHead, BundleRecord};
use crate::journal::numbers::BundleNumber;
use crate::journal::record::{Location, Placement, Record};
use crate::{Context, Machine, STEP};

impl Machine {
    /// Writes a bundle's head, in room that the caller has reserved.
    pub(crate) fn save_bundle(&mut self, cx: &mut Context, number: BundleNumber, head: BundleHead) {
        self.emit(cx, Record::Bundle(BundleRecord::Bundle { number, head }));
    }

    pub(crate) fn is_live_bundle_record(&self, record: &BundleRecord, at: Location) -> bool {
        let bundle = |number| self.bundles.by_number.get(&number);
        let member =
            |number, position| bundle(number).and(self.bundles.members.get(&(number, position)));
        let placement = match *record {
            BundleRecord::Bundle { number, .. } => bundle(number).map(|bundle| bundle.placement),
            BundleRecord::Member { number, position, .. } => {
                member(number, position).map(|it| it.sent)
            }
            BundleRecord::MemberDone { number, position, .. } => {
                member(number, position).map(|it| it.done)
            }
            BundleRecord::Deleted { .. } => None,
        };
        placement.is_some_and(|placement| placement.location == at)
    }

    /// Applies a record. In a replay a member can come before its bundle, and its ack before itself,
    /// so [`Self::finish_replay_of_bundles`] counts them again.
    pub(crate) fn apply_bundle_record(&mut self, record: BundleRecord, placement: Placement) {
        let (number, position, is_ack) = match record {
            BundleRecord::Bundle { number, head } => {
                return self.apply_head(number, head, placement);
            }
            BundleRecord::Deleted { number } => return self.forget_bundle(number),
            BundleRecord::Member { number, position, .. } => (number, position, false),
            BundleRecord::MemberDone { number, position, .. } => (number, position, true),
        };
        self.next_ticket = self.next_ticket.max(number.0 + 1);
        let MemberState { sent, done, .. } = self.bundles.members.get_or_add((number, position));
        let old = std::mem::replace(if is_ack { done } else { sent }, placement);
        self.usage.add(placement);
        self.usage.subtract(old);
        if let Some(bundle) = self.bundles.by_number.get_mut(&number).filter(|_| old.bytes == 0) {
            *if is_ack { &mut bundle.counts.done } else { &mut bundle.counts.members } += 1;
            bundle.next_position = bundle.next_position.max(position + 1);
        }
    }

    fn apply_head(&mut self, number: BundleNumber, head: BundleHead, placement: Placement) {
        self.next_ticket = self.next_ticket.max(number.0 + 1);
        // Another bundle can have this name only if a repair dropped the record of its deletion.
        if let Some(&other) = self.bundles.by_name.get(&head.name).filter(|it| **it != number) {
            self.forget_bundle(other);
        }
        let bundles = &mut self.bundles;
        bundles.by_name.insert(head.name.clone(), number);
        let ended_at = head.ended_at;
        let mut new = BundleState {
            head,
            placement,
            counts: Tally::default(),
            next_position: 0,
            is_changed: false,
        };
        if let Some(old) = bundles.by_number.remove(&number) {
            self.usage.subtract(old.placement);
            old.head.ended_at.inspect(|time| _ = bundles.ended.remove(&(*time, number)));
            new = BundleState { head: new.head, placement, ..old };
        }
        self.usage.add(placement);
        bundles.ended.extend(ended_at.map(|time| (time, number)));
        bundles.by_number.insert(number, new);
    }

    fn forget_bundle(&mut self, number: BundleNumber) {
        self.next_ticket = self.next_ticket.max(number.0 + 1);
        let bundles = &mut self.bundles;
        let Some(BundleState { head, placement, .. }) = bundles.by_number.remove(&number) else {
            return;
        };
        bundles.by_name.remove(&head.name);
        head.ended_at.inspect(|time| _ = bundles.ended.remove(&(*time, number)));
        bundles.deleted.push(number);
        self.usage.subtract(placement);
    }

    /// Frees a step's worth of the members of deleted bundles.
    pub(crate) fn free_deleted_bundles(&mut self) {
        let mut effort = 0;
        while let Some(&number) = self.bundles.deleted.last().filter(|_| effort < STEP) {
            let page = self.bundles.members.take_page(number).unwrap_or_default();
            if page.is_empty() {
                self.bundles.deleted.pop();
            }
            effort += page.len().max(1);
            for (_, MemberState { sent, done, .. }) in page {
                self.usage.subtract(sent);
                self.usage.subtract(done);
            }
        }
    }

    /// Drops the members whose bundles are gone, and counts the others.
    pub(crate) fn finish_replay_of_bundles(&mut self) {
        let (bundles, usage) = (&mut self.bundles, &mut self.usage);
        bundles.deleted.clear();
        for bundle in bundles.by_number.values_mut() {
            bundle.counts = Tally::default();
        }
        bundles.members.retain(|(number, position), member| {
            let bundle = bundles.by_number.get_mut(&number).filter(|_| member.sent.bytes > 0);
            let Some(bundle) = bundle else {
                usage.subtract(member.sent);
                usage.subtract(member.done);
                return false;
            };
            bundle.counts.members += 1;
            bundle.counts.done += u64::from(member.done.bytes > 0);
            bundle.next_position = position + 1;
            true
        });
        // A bundle may have ended just before the restart, and then no job will say so again.
        let open = bundles.by_number.iter().filter(|(_, bundle)| bundle.head.ended_at.is_none());
        for number in open.map(|(number, _)| *number).collect::<Vec<_>>() {
            bundles.note_change(number);
        }
    }
}
