//! Copies forward the records that are still needed, so that compaction can remove their segment.

use millpond_core::Result;
use millpond_core::check::MAX_NAME_BYTES;

use crate::journal::Purpose;
use crate::journal::links::Links;
use crate::journal::numbers::{Id, Slot};
use crate::journal::record::{Content, Location, Placement, Record, bound};
use crate::{Context, Machine};

impl Machine {
    /// Writes a new copy of each of these old records that is still needed, for compaction. A
    /// message's copy has its present status.
    pub fn copy_forward(&mut self, cx: &mut Context, old: &[(Location, &[u8])]) -> Result<()> {
        for &(location, bytes) in old {
            // Most messages are long gone, and that shows without decoding their records.
            let is_gone = |slot| {
                self.entries.get(slot).is_none_or(|entry| entry.location != location)
                    && self.error_location(slot) != Some(location)
            };
            if Record::stored_slot(bytes).is_some_and(is_gone) {
                continue;
            }
            let Ok(old) = Record::decode(bytes) else { continue };
            self.copy_error(cx, location, &old.0)?;
            let Some((record, content, bound)) = self.copy_of(location, old) else { continue };
            cx.journal.reserve(bound, Purpose::Reclaim)?;
            match record {
                Record::Stored { slot, .. } => {
                    self.relocate(slot, cx.journal.append(&record, content))
                }
                _ => self.emit_with(cx, record, content),
            }
        }
        Ok(())
    }

    /// Points a message's entry at the copy of its record. The effect is that of applying the copy,
    /// without taking the message out of its indexes and putting it back.
    fn relocate(&mut self, slot: Slot, to: Placement) {
        let entry = &mut self.entries[slot];
        self.usage.add(to);
        self.usage.subtract(Placement { location: entry.location, bytes: entry.bytes });
        entry.location = to.location;
        entry.bytes = to.bytes;
    }

    /// Returns the copy to write of the old record at `at`, its content, and a bound on their size.
    /// Returns `None` if the record is no longer needed.
    fn copy_of<'a>(
        &self,
        at: Location,
        old: (Record<'a>, &'a [u8]),
    ) -> Option<(Record<'a>, Content<'a>, usize)> {
        match old {
            (Record::Queue { number, name, paused, settings }, _) => {
                let queue =
                    self.queues.get(&number).filter(|queue| queue.placement.location == at)?;
                let bound = bound::queue(name, &queue.settings);
                Some((Record::Queue { number, name, paused, settings }, Content::NONE, bound))
            }
            (Record::Stored { slot, id, key, priority, overrides, member, .. }, content) => {
                let entry = self.entries.get(slot).filter(|entry| entry.location == at)?;
                let queue = entry.queue;
                self.queues.get(&queue)?;
                let key = key.filter(|_| !entry.is_remembered());
                let kept = if entry.is_only_an_id() { &[] } else { content };
                let links = self.links.get(slot).cloned();
                let followed = links.iter().flat_map(|it| it.followed()).map(|it| &*it.name);
                let linking = match member.is_some() || links.is_some() {
                    true => Links::bound(followed.chain(member.map(|(_, name)| name))),
                    false => 0,
                };
                let id = entry.generated_id(slot).map_or(id, Id::Generated);
                // The id and the key are each at most as long as a name.
                let bytes = bound::RECORD
                    + 2 * MAX_NAME_BYTES
                    + kept.len()
                    + linking
                    + entry.worker_bytes() as usize;
                let status = self.whole_status(slot);
                let is_copy =
                    self.error_location(slot).is_some() || !self.stories.of(slot).is_empty();
                let record = Record::Stored {
                    slot,
                    queue,
                    id,
                    key,
                    priority,
                    overrides,
                    status,
                    member,
                    links,
                    is_copy,
                };
                Some((record, Content::Encoded(kept), bytes))
            }
            (record @ Record::Story { slot, value, .. }, _) => {
                self.queues.get(&self.entries.get(slot)?.queue)?;
                let is_live = self.stories.of(slot).iter().any(|stored| stored.location == at);
                is_live.then_some((record, Content::NONE, bound::MOVE + value.len()))
            }
            (Record::Delivered { owner, bucket } | Record::Rewound { owner, bucket }, _) => {
                let copy = (Record::Delivered { owner, bucket }, Content::NONE, bound::MOVE);
                self.windows.is_live(owner, &bucket, at).then_some(copy)
            }
            (Record::Bundle(record), _) => {
                let record = Record::Bundle(self.copy_of_bundle_record(record, at)?);
                let bytes = bound::exactly(&record);
                Some((record, Content::NONE, bytes))
            }
            (record, _) => {
                let is_live = match &record {
                    Record::Schedule(record) => self.schedules.is_live(record, at),
                    Record::Schema(record) => self.schemas.is_live(record, at),
                    Record::Topic(record) => self.topics.is_live(record, at),
                    _ => false,
                };
                let bytes = is_live.then(|| bound::exactly(&record))?;
                Some((record, Content::NONE, bytes))
            }
        }
    }
}
