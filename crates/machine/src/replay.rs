//! Rebuilds a machine from the records of its journal.
//!
//! Records are applied by the code that first applied them. But no message is put in an index until
//! the end, since most are soon gone again, and the rest are quicker to sort all at once.

use hashbrown::HashSet;
use millpond_core::{Policy, State, Timestamp};

use crate::Machine;
use crate::journal::numbers::{QueueNumber, Slot};
use crate::journal::record::{Placement, Record};
use crate::journal::topic_record::TopicRecord;
use crate::queues::memory::entry::Entry;
use crate::queues::memory::finished::Finished;
use crate::queues::memory::index::Index;
use crate::queues::memory::queue::IndexKind;
use crate::queues::memory::slab::Slab;
use crate::queues::memory::sorting::build_indexes;

/// A share of the work of putting the replayed messages in order.
pub type Sorting<'a> = &'a (dyn Fn() -> Sorted + Sync);

/// The result of a [`Sorting`].
pub struct Sorted {
    indexes: Vec<((QueueNumber, IndexKind), Index)>,
    /// The messages that also belong in a key's line, or among the expiring, finished or leaving.
    to_link: Vec<Slot>,
}

pub struct Replay {
    machine: Machine,
    /// The queues that are gone, but whose messages may still be among the entries.
    deleted: HashSet<QueueNumber>,
}

impl Replay {
    /// Starts a replay into an empty machine. The arguments are those of [`Machine::new`].
    pub fn new(policy: Policy, seed: u64) -> Self {
        let machine = Machine { has_indexes: false, ..Machine::new(policy, seed) };
        Self { machine, deleted: HashSet::new() }
    }

    /// Applies the next record. A record about an unknown message is ignored: that message's
    /// segment was freed, so either it was finished or a copy of it follows.
    #[inline]
    pub fn apply(&mut self, record: Record, placement: Placement) {
        match record {
            Record::Topic(TopicRecord::TopicDeleted { number }) => {
                self.machine.topics.deleted.push(number);
            }
            // After a repair, the number of a deleted queue can be used again.
            Record::Queue { number, .. } | Record::Stored { queue: number, .. }
                if self.deleted.contains(&number) =>
            {
                self.remove_orphans();
            }
            _ => {}
        }
        self.machine.apply(record, placement);
        while let Some(queue) = self.machine.deleted_queues.pop() {
            self.deleted.insert(queue.number);
        }
    }

    pub fn finish(self) -> Machine {
        self.finish_with(|one, other| (one(), other()))
    }

    /// Finishes the replay, and leaves it to `run_both` to run the two halves of the sorting, which
    /// it can do on two threads.
    pub fn finish_with(
        mut self,
        run_both: impl FnOnce(Sorting, Sorting) -> (Sorted, Sorted),
    ) -> Machine {
        if !self.deleted.is_empty() {
            self.remove_orphans();
        }
        let mut machine = self.machine;
        machine.clear_empty_slots();
        let entries = &machine.entries;
        let (ready, others) =
            run_both(&|| sort(entries, |entry| entry.state == State::Ready), &|| {
                sort(entries, |entry| entry.state != State::Ready)
            });
        machine.link_sorted([ready, others]);
        machine.finish_replay_of_bundles();
        machine.track_all_links();
        machine.topics.finish_replay(machine.next_token);
        for number in machine.queues.keys().copied().collect::<Vec<_>>() {
            let name = &machine.queues[&number].name;
            if machine.find(name).is_none() {
                machine.names.insert(name.clone(), number);
            }
            machine.arm_timer(number, Timestamp::default());
        }
        machine
    }

    /// Removes the entries of the messages whose queues have been deleted.
    fn remove_orphans(&mut self) {
        let deleted = std::mem::take(&mut self.deleted);
        let orphans =
            self.machine.entries.iter().filter(|(_, entry)| deleted.contains(&entry.queue));
        for slot in orphans.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.machine.remove_entry(slot);
        }
    }
}

/// Builds the indexes of the messages that `is_chosen` picks. The expiring ones are left out, since
/// they are of several states.
fn sort(entries: &Slab<Entry>, is_chosen: impl Fn(&Entry) -> bool) -> Sorted {
    let chosen = || entries.iter().filter(|(_, entry)| is_chosen(entry));
    let member = |(slot, entry): (Slot, &Entry)| {
        ((entry.queue, IndexKind::of(entry)), entry.sort_key(), slot)
    };
    let mut to_link = Vec::new();
    let again = chosen().inspect(|(slot, entry)| {
        if entry.state.is_finished() || entry.key().is_some() || entry.expires_at().is_some() {
            to_link.push(*slot);
        }
    });
    let indexes =
        build_indexes(chosen().map(member), again.map(member), |it| entries[it].sort_key());
    Sorted { indexes, to_link }
}

impl Machine {
    /// Gives the queues their indexes, and puts messages wherever else they belong.
    fn link_sorted(&mut self, halves: [Sorted; 2]) {
        let mut slots = Vec::new();
        for Sorted { indexes, to_link } in halves {
            for ((queue, kind), index) in indexes {
                *self.queue_mut(queue).index_mut(kind) = index;
            }
            slots.extend(to_link);
        }
        slots.sort_by_key(|slot| slot.0);
        let mut finished = Vec::new();
        for &slot in &slots {
            let entry = &self.entries[slot];
            if Finished::takes(entry) {
                finished.push((entry.ticket(), slot));
            } else if entry.is_leaving() {
                self.leaving.insert(entry.ticket(), slot);
            }
            self.queues.get_mut(&entry.queue).expect("no orphan is left").link_key(slot, entry);
        }
        let expiry = |slot: Slot| self.entries[slot].expiry_sort_key();
        let expiring =
            || slots.iter().filter_map(|&it| Some((self.entries[it].queue, expiry(it)?, it)));
        for (queue, index) in
            build_indexes(expiring(), expiring(), |it| expiry(it).unwrap_or_default())
        {
            self.queue_mut(queue).expiring = index;
        }
        self.has_indexes = true;
        // In the order of their tickets, finished jobs nearly always go to the end of their lists.
        finished.sort_unstable_by_key(|(ticket, _)| *ticket);
        for (_, slot) in finished {
            let queue = self.queues.get_mut(&self.entries[slot].queue).expect("no orphan is left");
            queue.finished.link(slot, &self.entries, &self.stories);
        }
    }
}
