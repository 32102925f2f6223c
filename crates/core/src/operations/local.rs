//! The operations that have no HTTP route, so a remote client cannot call them. Only code in the
//! server itself, such as its other protocols and its metrics, uses them.

use super::Listing;
use super::access::Right;
use super::table::operations;
use crate::extension::{CappedExtension, Extended};
use crate::moving::{Destination, Moved};
use crate::vitals::{QueueVitals, StorageVitals};
use crate::{Amendment, Message, Page, Seek, Settings, SettingsChange, check};

operations! {
    LocalOperations, without routes;

    /// Reads a queue's settings, without the cost of counting its messages.
    ShowSettings(queue) -> Settings {
        access: Right::Read.on(queue),
        check: [check::queue(queue)],
    }

    /// Creates a queue with `change` made to its defaults, and returns whether it did. A queue that
    /// exists stays as it is. A sender may do this, since a send creates its queue too.
    CreateQueue(queue; change: SettingsChange) -> bool {
        access: Right::Send.on(queue).sending_to(change.new_dead_letter_queue()),
        check: [check::queue(queue)],
    }

    /// Changes a queue's settings if it exists and they are still as they were seen, and returns
    /// whether it did.
    AmendQueue(queue; amendment: Amendment) -> bool {
        access: Right::Manage.on(queue).sending_to(amendment.change.new_dead_letter_queue()),
        check: [check::queue(queue)],
    }

    /// Lists a bundle's queues, without the cost of counting its members. The list is empty if there
    /// is no such bundle.
    ListBundleQueues(name) -> Vec<String> {
        access: Right::Read.on_all(),
        check: [check::bundle(name)],
    }

    /// Cancels those of a bundle's members and followers that are in one of `queues`.
    CancelBundleIn(name; queues: Vec<String>) -> u64 {
        access: Right::Manage.on_all(),
        check: [check::bundle(name)],
    }

    /// Counts the done and the canceled messages that a queue keeps.
    CountFinished(queue) -> [u64; 2] {
        access: Right::Read.on(queue),
        check: [check::queue(queue)],
    }

    /// Lists the metrics of the queues whose names sort after `after`. The engine chooses the size
    /// of the page.
    ListVitals(; after: Option<String>) -> Page<QueueVitals> {
        access: Right::Read.on_all(),
        check: [],
    }

    /// Reads how much storage is used and free, and how long syncs take.
    ShowStorage() -> StorageVitals {
        access: Right::Read.on_all(),
        check: [],
    }

    /// Reads what SQL's `database_id()` returns in the engine's database, if it has one.
    ShowDatabaseId() -> Option<String> {
        access: Right::Send.on_all(),
        check: [],
    }

    /// Removes one message if it is dead at that moment, and returns whether it did.
    PurgeDead(queue, id) -> bool {
        access: Right::Purge.on(queue),
        check: [check::queue(queue), check::name("id", id)],
    }

    /// Moves a dead message to another queue, as a new message. The removal and the send are one
    /// step, so the job is always in just one of the queues.
    MoveDead(queue, id; to: Destination) -> Moved {
        access: Right::Purge.on(queue).sending_to(Some(to.queue())),
        check: [check::queue(queue), check::name("id", id), to.check(queue)],
    }

    /// Reads a message, and the receipt of its lease if it has one. A protocol that names a lease
    /// in its own way checks that name against the message, and then settles by the receipt.
    FindLease(queue, id) -> (Message, Option<String>) {
        access: Right::Read.on(queue),
        check: [check::queue(queue), check::name("id", id)],
    }

    /// Extends a lease, but not past the given caps.
    ExtendCapped(queue, receipt; extension: CappedExtension) -> Extended {
        access: Right::Receive.on(queue),
        check: [check::queue(queue)],
    }

    /// Creates a group at a place in its topic. A group that exists stays where it is.
    StartGroup(topic, group; at: Seek) -> () {
        access: Right::Receive.on(topic),
        check: [check::group(topic, group)],
    }
}

impl Listing for ListVitals {
    type Item = QueueVitals;

    fn page(after: Option<&str>, _: usize) -> Self {
        Self::new(after.map(Into::into))
    }

    fn names(item: &QueueVitals) -> (&str, &str) {
        (&item.name, &item.name)
    }
}
