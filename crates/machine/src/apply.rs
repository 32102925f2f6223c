//! The one place where state changes: applying a record, whether new, replayed or copied forward.

use millpond_core::check::MAX_NAME_BYTES;
use millpond_core::{Result, Settings, State};

use crate::bundles::state::Phase;
use crate::journal::Purpose;
use crate::journal::links::Links;
use crate::journal::numbers::{Id, IdPrefix, Identity, QueueNumber, Slot};
use crate::journal::record::{Content, Flags, Location, Placement, Record, Status, bound};
use crate::journal::story::Part;
use crate::journal::usage::Usage;
use crate::queues::memory::entry::Entry;
use crate::queues::memory::finished::Finished;
use crate::queues::memory::index::Index;
use crate::queues::memory::queue::QueueState;
use crate::{Context, Machine, STEP};

/// The approximate size of a record, apart from its texts and content.
const RECORD_BYTES: u32 = 48;
/// The length above which a sender-chosen id counts as long. Memory keeps only whether an id is
/// long, which is enough to estimate the size of its record.
const SHORT_ID_BYTES: usize = 40;

impl Machine {
    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// Returns whether [`Machine::usage`] still counts messages of deleted queues, or members of
    /// deleted bundles.
    pub fn is_freeing(&self) -> bool {
        !self.deleted_queues.is_empty() || !self.bundles.deleted.is_empty()
    }

    /// Reserves room for one record, and emits it as a batch by itself.
    pub(crate) fn write(
        &mut self,
        cx: &mut Context,
        record: Record,
        purpose: Purpose,
    ) -> Result<()> {
        cx.journal.reserve(bound::exactly(&record), purpose)?;
        self.emit(cx, record);
        Ok(())
    }

    /// Appends a record to the journal and applies it. The caller must have reserved room.
    pub(crate) fn emit(&mut self, cx: &mut Context, record: Record) {
        self.emit_with(cx, record, Content::NONE);
    }

    pub(crate) fn emit_with(&mut self, cx: &mut Context, record: Record, content: Content) {
        let placement = cx.journal.append(&record, content);
        self.apply(record, placement);
    }

    #[inline]
    pub(crate) fn apply(&mut self, record: Record, placement: Placement) {
        match record {
            Record::Queue { number, name, paused, settings } => {
                let queue = self.queue_or_unnamed(number);
                let old = std::mem::replace(&mut queue.placement, placement);
                let key_limits = |settings: &Settings| {
                    (settings.key_concurrency, settings.key_rate, settings.key_share)
                };
                if key_limits(&settings) != key_limits(&queue.settings) {
                    queue.keys.note_new_limits();
                }
                queue.name = name.into();
                queue.paused = paused;
                queue.settings = *settings;
                queue.delivery_depends_on = placement.location;
                let name = queue.name.clone();
                let same_name = self.names.insert(name, number).filter(|old| *old != number);
                // Another queue can have this name only if a repair of the journal dropped the
                // record of its deletion. So delete that queue now.
                if let Some(deleted) = same_name {
                    self.apply(Record::QueueDeleted { number: deleted }, placement);
                }
                self.usage.add(placement);
                self.usage.subtract(old);
            }
            Record::QueueDeleted { number } => {
                self.next_queue = self.next_queue.max(QueueNumber(number.0.saturating_add(1)));
                if let Some(queue) = self.queues.remove(&number) {
                    if self.find(&queue.name) == Some(number) {
                        self.names.remove(&queue.name);
                    }
                    self.timers.remove(&(queue.timer, number));
                    self.usage.subtract(queue.placement);
                    self.deleted_queues.push(queue.into_deleted(number));
                }
            }
            Record::Stored {
                slot,
                queue,
                id,
                key,
                priority,
                overrides,
                member,
                links,
                mut status,
                is_copy,
            } => {
                // The key is acquired before the old entry is removed, so that copying a key's only
                // message does not make the queue forget the key.
                let key = key.map(|key| self.queue_or_unnamed(queue).keys.acquire(key));
                if self.entries.get(slot).is_some() {
                    self.remove_entry_alone(slot);
                }
                match status.error {
                    Some(text) => self.set_error(slot, text, placement.location),
                    None if is_copy => {}
                    None => self.clear_error(slot),
                }
                if !is_copy {
                    self.stories.clear(slot, &mut self.usage);
                }
                let id_prefix = match id {
                    Id::Generated(identity) => identity.prefix(),
                    Id::Chosen(id) => IdPrefix::of_chosen(queue, id),
                };
                status.flags.set(Flags::CHOSEN_ID, matches!(id, Id::Chosen(_)));
                status
                    .flags
                    .set(Flags::LONG_ID, matches!(id, Id::Chosen(id) if id.len() > SHORT_ID_BYTES));
                self.next_ticket = self.next_ticket.max(status.ticket + 1);
                self.waits.note(slot, &status);
                let mut entry = Entry::new(id_prefix, queue, priority, overrides, key);
                entry.location = placement.location;
                entry.bytes = placement.bytes - status.error.map_or(0, |text| text.len() as u32);
                entry.set_status(status, &mut self.last_extra);
                self.insert_entry(slot, entry);
                if member.is_some() || links.is_some() {
                    self.insert_links(slot, member.map(|(member, _)| member), links);
                }
            }
            Record::Story { slot, part, value } => {
                self.set_story(slot, part, Some(placement).filter(|_| !value.is_empty()))
            }
            Record::Following { slot, stage } => self.set_stage(slot, stage),
            Record::Bundle(record) => self.apply_bundle_record(record, placement),
            Record::Moved { slot, status } => self.move_entry(slot, status, placement.location),
            Record::Error { slot, text } => self.set_error(slot, text, placement.location),
            Record::Renamed { slot, identity } => self.rename_entry(slot, identity),
            Record::Leased { slots, lease, until } => {
                for slot in slots.iter().copied() {
                    let Some(mut status) = self.entries.get(slot).map(Entry::settled_status) else {
                        continue;
                    };
                    status.state = State::Leased;
                    status.time = until;
                    status.lease = Some(lease.clone());
                    status.attempts = status.attempts.saturating_add(1);
                    self.move_entry(slot, status, placement.location);
                }
            }
            Record::Removed { slot } => self.remove_entry(slot),
            Record::RemovedAll { slots } => slots.iter().for_each(|slot| self.remove_entry(*slot)),
            Record::Delivered { owner, bucket } => self.apply_bucket(owner, bucket, placement),
            Record::Rewound { owner, bucket } => self.apply_rewinding(owner, bucket, placement),
            Record::Schedule(record) => self.apply_schedule_record(record, placement),
            Record::Schema(record) => self.apply_schema_record(record, placement),
            Record::Topic(record) => self.apply_topic_record(record, placement),
        }
    }

    fn queue_or_unnamed(&mut self, number: QueueNumber) -> &mut QueueState {
        self.next_queue = self.next_queue.max(QueueNumber(number.0.saturating_add(1)));
        self.queues.entry(number).or_insert_with(|| QueueState::unnamed(number).into())
    }

    #[inline(always)]
    fn insert_entry(&mut self, slot: Slot, entry: Entry) {
        let number = entry.queue;
        let is_chosen = entry.flags.has(Flags::CHOSEN_ID);
        self.usage.add(Placement { location: entry.location, bytes: entry.bytes });
        self.entries.insert(slot, entry);
        if is_chosen {
            self.chosen_ids.insert(slot, &self.entries);
        }
        match self.queues.get_mut(&number) {
            Some(queue) if self.has_indexes => queue.link(slot, &self.entries, &self.stories),
            Some(_) => {}
            // Only a replay can meet a message before the record of its queue.
            None => _ = self.queue_or_unnamed(number),
        }
    }

    fn move_entry(&mut self, slot: Slot, mut status: Status, at: Location) {
        self.next_ticket = self.next_ticket.max(status.ticket + 1);
        if status.flags.is_only_an_id() {
            self.clear_error(slot);
        } else if let Some(text) = status.error {
            self.set_error(slot, text, at);
        }
        // A message of which only the id is kept cannot come back to life. A record that says so is
        // meant for a later message in the same slot, whose first record a repair dropped, so it is
        // ignored.
        let can_move =
            |entry: &&Entry| !entry.is_remembered() || status.flags.has(Flags::REMEMBERED);
        let Some(entry) = self.entries.get(slot).filter(can_move) else {
            return;
        };
        for flag in [Flags::CHOSEN_ID, Flags::LONG_ID] {
            status.flags.set(flag, entry.flags.has(flag));
        }
        let key = entry.key();
        if key.is_none() {
            status.flags.set(Flags::HELD, false);
            status.place = None;
        }
        let phase = self.has_links(slot).then(|| Phase::of(entry));
        let Some(queue) = self.queues.get_mut(&entry.queue) else { return };
        if self.has_indexes {
            queue.unlink(slot, entry, &self.stories);
        }
        if status.flags.is_only_an_id() {
            self.stories.clear(slot, &mut self.usage);
        }
        if entry.is_leaving() {
            self.leaving.remove(&entry.ticket());
        }
        if status.state == State::Ready {
            queue.delivery_depends_on = at;
        }
        self.waits.note(slot, &status);
        let entry = &mut self.entries[slot];
        let before = entry.bytes;
        let bare = entry.bytes - entry.worker_bytes();
        entry.set_status(status, &mut self.last_extra);
        if let Some(key) = key.filter(|_| entry.is_remembered()) {
            queue.keys.release(key);
        }
        if entry.is_leaving() && self.has_indexes {
            self.leaving.insert(entry.ticket(), slot);
        }
        entry.bytes = if entry.is_only_an_id() && phase.is_none() {
            let id_bytes =
                if entry.flags.has(Flags::LONG_ID) { MAX_NAME_BYTES } else { SHORT_ID_BYTES };
            bare.min(RECORD_BYTES + id_bytes as u32)
        } else if entry.is_only_an_id() {
            // The two names are the job's id and its own bundle.
            let followed = self.links.get(slot).into_iter().flat_map(|links| links.followed());
            let linking = Links::bound(followed.map(|bundle| &*bundle.name));
            bare.min(RECORD_BYTES + (2 * MAX_NAME_BYTES + linking) as u32)
        } else {
            bare + entry.worker_bytes()
        };
        let change = Placement { location: entry.location, bytes: before.abs_diff(entry.bytes) };
        if entry.bytes > before {
            self.usage.add(change)
        } else {
            self.usage.subtract(change)
        }
        if self.has_indexes {
            queue.link(slot, &self.entries, &self.stories);
        }
        if let Some(old) = phase {
            self.track_links(slot, old, Phase::of(&self.entries[slot]));
        }
    }

    /// Sets or removes a part of a job's story. The slot can be empty: in a replay, the copy of a
    /// message may come after its story.
    fn set_story(&mut self, slot: Slot, part: Part, at: Option<Placement>) {
        // A finished job is listed by whether it has a result, and by its size.
        let listed = self.entries.get(slot).filter(|it| self.has_indexes && Finished::takes(it));
        let mut queue = listed.and_then(|entry| self.queues.get_mut(&entry.queue));
        if let Some(queue) = &mut queue {
            queue.finished.unlink(slot, &self.entries[slot], &self.stories);
        }
        self.stories.set(slot, part, at, &mut self.usage);
        if let Some(queue) = queue {
            queue.finished.link(slot, &self.entries, &self.stories);
        }
    }

    /// Gives a message a generated id in place of its chosen one. Its record keeps the old id until
    /// it is copied, which does no harm, since a generated id is always read from memory.
    fn rename_entry(&mut self, slot: Slot, identity: Identity) {
        let Some(entry) = self.entries.get_mut(slot) else { return };
        if entry.flags.has(Flags::CHOSEN_ID) {
            self.chosen_ids.remove(entry.id_prefix, slot);
        }
        entry.id_prefix = identity.prefix();
        entry.flags.set(Flags::CHOSEN_ID, false);
    }

    pub(crate) fn remove_entry(&mut self, slot: Slot) {
        self.clear_error(slot);
        self.waits.forget(slot);
        self.remove_entry_alone(slot);
        self.stories.clear(slot, &mut self.usage);
    }

    /// Removes a message but not its error or its story, since the copy that replaces the message
    /// may keep those.
    fn remove_entry_alone(&mut self, slot: Slot) {
        if self.has_links(slot) {
            self.remove_links(slot);
        }
        let Some(entry) = self.entries.remove(slot) else { return };
        if entry.is_leaving() {
            self.leaving.remove(&entry.ticket());
        }
        if let Some(queue) = self.queues.get_mut(&entry.queue) {
            if self.has_indexes {
                queue.unlink(slot, &entry, &self.stories);
            }
            if let Some(key) = entry.key() {
                queue.keys.release(key);
            }
        }
        if entry.flags.has(Flags::CHOSEN_ID) {
            self.chosen_ids.remove(entry.id_prefix, slot);
        }
        self.usage.subtract(Placement { location: entry.location, bytes: entry.bytes });
    }

    /// Frees a step's worth of deleted queues and their messages.
    pub(crate) fn free_deleted(&mut self) {
        for _ in 0..STEP {
            let Some(queue) = self.deleted_queues.last_mut() else { return };
            let Some(slot) = queue.indexes.iter_mut().find_map(Index::pop_first) else {
                self.deleted_queues.pop();
                continue;
            };
            let entry = &self.entries[slot];
            queue.keys.unlink(entry);
            if let Some(key) = entry.key() {
                queue.keys.release(key);
            }
            self.wake_waiters_of(slot);
            self.remove_entry(slot);
        }
    }
}
