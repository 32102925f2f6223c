//! The part of bundles in an export and an import.

use millpond_core::export::{BundleLine, MemberLine, bundle_conflict};
use millpond_core::internal::*;
use millpond_core::{Bundle, Result};

use super::adding::MEMBER_BYTES;
use super::reading::UnreadMember;
use crate::journal::Purpose;
use crate::journal::bundle_record::{BundleHead, BundleRecord, MemberIds};
use crate::journal::fields::Writer;
use crate::journal::links::BundleName;
use crate::journal::numbers::{BundleNumber, Id};
use crate::journal::record::{Record, bound};
use crate::{Context, Machine};

impl Machine {
    pub(crate) fn snapshot_of_bundles(&self) -> Vec<(BundleLine, Vec<UnreadMember>)> {
        let bundles = self.bundles.by_name.values().map(|number| {
            let head = self.bundles.by_number[number].head.clone();
            let BundleHead { name, created_at, queues, is_followed: followed, ended_at, .. } = head;
            let line =
                BundleLine { name: name.to_string(), created_at, queues, followed, ended_at };
            (line, self.unread_members(*number, 0).collect())
        });
        bundles.collect()
    }

    /// Begins the import of a bundle, or goes on with it if an earlier import has begun it.
    pub fn restore_bundle(&mut self, cx: &mut Context, line: BundleLine) -> Result<()> {
        let BundleLine { name, created_at, mut queues, followed: is_followed, ended_at } = line;
        let (number, head) = match self.bundles.find(&name) {
            Some((_, it)) if it.head.created_at != created_at => {
                return Err(bundle_conflict(&name));
            }
            Some((number, it)) => (number, BundleHead { is_importing: true, ..it.head.clone() }),
            None => {
                queues.sort_unstable();
                queues.dedup();
                let name = name.into();
                let head = BundleHead {
                    name,
                    created_at,
                    queues,
                    is_followed,
                    is_importing: true,
                    ended_at,
                };
                (BundleNumber(self.take_ticket()), head)
            }
        };
        self.write(cx, Record::Bundle(BundleRecord::Bundle { number, head }), Purpose::Grow)
    }

    /// Stores those of one bundle's imported members that it does not have.
    pub fn restore_members(
        &mut self,
        cx: &mut Context,
        name: &str,
        members: &[MemberLine],
    ) -> Result<()> {
        let (number, _) = self.bundles.find(name).ok_or_else(|| Bundle::not_found(name))?;
        for MemberLine { position, queue, id, done, result, .. } in members {
            let position = *position;
            if self.bundles.members.get(&(number, position)).is_some() {
                continue;
            }
            let result = result.as_ref().map_or("", |json| json.as_str());
            cx.journal.reserve(MEMBER_BYTES + bound::MOVE + result.len(), Purpose::Grow)?;
            let mut bytes = Vec::new();
            Writer(&mut bytes).id(Id::Chosen(id));
            let ids = MemberIds { count: 1, bytes: &bytes };
            let record = BundleRecord::Members { number, first: position, queue, ids, done: 0 };
            self.emit(cx, Record::Bundle(record));
            if *done {
                self.emit(
                    cx,
                    Record::Bundle(BundleRecord::MemberDone { number, position, result }),
                );
            }
        }
        Ok(())
    }

    /// Ends the import of a bundle, whose followers can then be let go.
    pub fn finish_bundle_import(&mut self, cx: &mut Context, name: &str) -> Result<()> {
        let (number, bundle) = self.bundles.find(name).ok_or_else(|| Bundle::not_found(name))?;
        let head = BundleHead { is_importing: false, ..bundle.head.clone() };
        self.write(cx, Record::Bundle(BundleRecord::Bundle { number, head }), Purpose::Drain)?;
        self.bundles.note_change(number);
        Ok(())
    }

    /// Returns the bundle that an imported job names, if `is_usable` accepts it. Otherwise the job
    /// gets a number that no bundle has, like one that has outlived its bundle.
    pub(crate) fn imported_bundle(
        &mut self,
        name: &str,
        is_usable: impl Fn(&Self, BundleNumber) -> bool,
    ) -> BundleName {
        match self.bundles.find(name).filter(|(number, _)| is_usable(self, *number)) {
            Some((number, bundle)) => BundleName { number, name: bundle.head.name.clone() },
            None => BundleName { number: BundleNumber(self.take_ticket()), name: name.into() },
        }
    }
}
