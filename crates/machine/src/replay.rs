//! Rebuilds a machine from the records of its journal.
//!
//! Records are applied by the code that first applied them. But no message is put in an index until
//! the end, since most are soon gone again, and the rest are quicker to sort all at once.

use hashbrown::{HashMap, HashSet};
use millpond_core::{Policy, Timestamp};

use crate::Machine;
use crate::journal::numbers::QueueNumber;
use crate::journal::record::{Placement, Record};
use crate::journal::topic_record::TopicRecord;
use crate::queues::memory::finished::Finished;
use crate::queues::memory::index::Index;
use crate::queues::memory::queue::IndexKind;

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

    pub fn finish(mut self) -> Machine {
        if !self.deleted.is_empty() {
            self.remove_orphans();
        }
        let mut machine = self.machine;
        machine.clear_empty_slots();
        machine.build_indexes();
        machine.finish_replay_of_bundles();
        machine.track_all_links();
        machine.topics.finish_replay(machine.next_token);
        for number in machine.queues.keys().copied().collect::<Vec<_>>() {
            machine.names.entry(machine.queues[&number].name.clone()).or_insert(number);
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

impl Machine {
    fn build_indexes(&mut self) {
        let mut sizes = HashMap::<_, usize>::new();
        for (_, entry) in self.entries.iter() {
            *sizes.entry((entry.queue, IndexKind::of(entry))).or_default() += 1;
        }
        let mut indexes: HashMap<_, _> =
            sizes.into_iter().map(|(index, size)| (index, Vec::with_capacity(size))).collect();
        let mut finished = Vec::new();
        for (slot, entry) in self.entries.iter() {
            if Finished::takes(entry) {
                finished.push((entry.ticket(), slot));
            } else if entry.is_leaving() {
                self.leaving.insert(entry.ticket(), slot);
            }
            self.queues.get_mut(&entry.queue).expect("no orphan is left").link_key(slot, entry);
            indexes
                .entry((entry.queue, IndexKind::of(entry)))
                .or_default()
                .push((entry.sort_key(), slot));
            if let Some(sort_key) = entry.expiry_sort_key() {
                indexes
                    .entry((entry.queue, IndexKind::Expiring))
                    .or_default()
                    .push((sort_key, slot));
            }
        }
        for ((queue, kind), members) in indexes {
            *self.queue_mut(queue).index_mut(kind) = Index::from_unsorted(members);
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
