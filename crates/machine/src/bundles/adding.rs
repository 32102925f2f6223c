//! Adds members, and their acks, to a bundle's records.

use millpond_core::check::MAX_NAME_BYTES;

use crate::journal::bundle_record::{BundleRecord, MOST_LISTED, MemberIds};
use crate::journal::fields::Writer;
use crate::journal::links::Membership;
use crate::journal::numbers::{BundleNumber, Id, Slot};
use crate::journal::record::{Record, bound};
use crate::{Context, Machine};

/// The most bytes that a member adds to a commit, apart from its job and its bundle's head.
pub const MEMBER_BYTES: usize = bound::MOVE + 2 * MAX_NAME_BYTES;

/// The latest members of a commit, which will share a record. [`Machine::write_members`] has to write
/// that before the commit ends.
pub struct NewMembers<'a> {
    bundle: &'a str,
    queue: &'a str,
    number: BundleNumber,
    first: u64,
    count: u8,
    ids: Vec<u8>,
}

impl Machine {
    /// Adds a member to a bundle. Its job has to be stored next.
    pub(crate) fn add_member<'a>(
        &mut self,
        cx: &mut Context,
        latest: &mut Option<NewMembers<'a>>,
        bundle: &'a str,
        (queue, id): (&'a str, Id),
    ) -> Membership {
        let is_closed = |it: &mut NewMembers| {
            it.count == MOST_LISTED || it.bundle != bundle || it.queue != queue
        };
        self.write_members(cx, latest.take_if(is_closed));
        let members = latest.get_or_insert_with(|| {
            let number = self.enter_bundle(cx, bundle, queue, false).number;
            let first = self.bundles.members.next_position(number);
            NewMembers { bundle, queue, number, first, count: 0, ids: Vec::new() }
        });
        let position = members.first + u64::from(members.count);
        members.count += 1;
        Writer(&mut members.ids).id(id);
        Membership { bundle: members.number, position, is_dead_letter: false }
    }

    #[inline]
    pub(crate) fn write_members(&mut self, cx: &mut Context, members: Option<NewMembers>) {
        if let Some(NewMembers { queue, number, first, count, ids, .. }) = members {
            let ids = MemberIds { count, bytes: &ids };
            let record = BundleRecord::Members { number, first, queue, ids, done: 0 };
            self.emit(cx, Record::Bundle(record));
        }
    }

    /// Records the ack of a job, if it is a member of a bundle that still exists.
    #[inline]
    pub(crate) fn note_member_done(&mut self, cx: &mut Context, slot: Slot, result: &str) {
        if let Some(&Membership { bundle: number, position, is_dead_letter: false }) =
            self.memberships.get(slot)
            && self.bundles.by_number.contains_key(&number)
        {
            self.emit(cx, Record::Bundle(BundleRecord::MemberDone { number, position, result }));
        }
    }
}
