//! Applies the records of bundles, and frees the bundles that are gone.

use super::members::MemberList;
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

    /// Returns the copy to write of the old record at `at`, if that is still needed.
    pub(crate) fn copy_of_bundle_record<'a>(
        &self,
        mut record: BundleRecord<'a>,
        at: Location,
    ) -> Option<BundleRecord<'a>> {
        let (bundles, members) = (&self.bundles.by_number, &self.bundles.members);
        let placement = match record {
            BundleRecord::Bundle { number, .. } => bundles.get(&number)?.placement,
            BundleRecord::Members { number, first, ids, ref mut done, .. } => {
                *done = members.done_bits(number, first, ids.count);
                bundles.get(&number).and(members.lists.get(&(number, first)))?.placement
            }
            BundleRecord::MemberDone { number, position, .. } => {
                *bundles.get(&number).and(members.results.get(&(number, position)))?
            }
            BundleRecord::Deleted { .. } => return None,
        };
        (placement.location == at).then_some(record)
    }

    /// Applies a record. In a replay a member can come before its bundle, and its ack before itself,
    /// so [`Self::finish_replay_of_bundles`] counts them again.
    pub(crate) fn apply_bundle_record(&mut self, record: BundleRecord, placement: Placement) {
        let replaced = match record {
            BundleRecord::Bundle { number, head } => {
                return self.apply_head(number, head, placement);
            }
            BundleRecord::Deleted { number } => return self.forget_bundle(number),
            BundleRecord::Members { number, first, ids, done, .. } => {
                let list = MemberList { placement, count: ids.count };
                let old = self.bundles.members.lists.insert((number, first), list);
                // A copy is written from memory, so it has nothing new unless this is a replay.
                if old.is_none() || !self.has_indexes {
                    for index in 0..ids.count {
                        self.note_member(
                            (number, first + u64::from(index)),
                            done >> index & 1 == 1,
                        );
                    }
                }
                if let Some(bundle) = self.bundles.by_number.get_mut(&number) {
                    bundle.counts.members += u64::from(ids.count * u8::from(old.is_none()));
                }
                old.map(|list| list.placement)
            }
            BundleRecord::MemberDone { number, position, result } => {
                self.note_member((number, position), true);
                if result.is_empty() {
                    return;
                }
                self.bundles.members.results.insert((number, position), placement)
            }
        };
        self.usage.add(placement);
        self.usage.subtract(replaced.unwrap_or_default());
    }

    fn note_member(&mut self, key @ (number, _): (BundleNumber, u64), is_done: bool) {
        self.next_ticket = self.next_ticket.max(number.0 + 1);
        let member = self.bundles.members.get_or_add(key);
        if is_done
            && !std::mem::replace(&mut member.is_done, true)
            && let Some(bundle) = self.bundles.by_number.get_mut(&number)
        {
            bundle.counts.done += 1;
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
        let mut new = BundleState { head, placement, counts: Tally::default(), is_changed: false };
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
            let freed = self.bundles.members.free_some(number, &mut self.usage);
            if freed == 0 {
                self.bundles.deleted.pop();
            }
            effort += freed.max(1);
        }
    }

    /// Drops the members whose bundles are gone, and counts the others.
    pub(crate) fn finish_replay_of_bundles(&mut self) {
        let (bundles, usage) = (&mut self.bundles, &mut self.usage);
        bundles.deleted.clear();
        bundles.members.retain(|number| bundles.by_number.contains_key(&number), usage);
        for bundle in bundles.by_number.values_mut() {
            bundle.counts = Tally::default();
        }
        for (&(number, first), list) in &bundles.members.lists {
            let counts = &mut bundles.by_number.get_mut(&number).expect("it was retained").counts;
            counts.members += u64::from(list.count);
            let done = bundles.members.done_bits(number, first, list.count);
            counts.done += u64::from(done.count_ones());
        }
        // A bundle may have ended just before the restart, and then no job will say so again.
        let open = bundles.by_number.iter().filter(|(_, bundle)| bundle.head.ended_at.is_none());
        for number in open.map(|(number, _)| *number).collect::<Vec<_>>() {
            bundles.note_change(number);
        }
    }
}
