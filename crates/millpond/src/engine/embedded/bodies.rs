//! Reads bodies, errors and stories from the journal outside the lock.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use millpond_log::raw::{CacheProbe, Position, Segment, Store};
use millpond_machine::{Location, Malformed, Records};

use super::replay::unreadable;
use super::shared::EngineState;
use super::{blocking, storage_error};
use crate::Result;

/// Handles on the journal's files (segments) that hold some messages, so that their bodies can be
/// read after the engine's lock is released, even if compaction removes the files.
pub struct Bodies {
    segments: BTreeMap<u32, Arc<Segment>>,
    store: Weak<Store>,
    /// The records that are old enough to have left the page cache.
    old: Vec<Position>,
}

impl Bodies {
    /// Keeps the segments of these records readable. Call it before releasing the lock that the
    /// records were found under.
    pub fn pin(state: &EngineState, records: impl Iterator<Item = Location>) -> Self {
        let store = state.journal.store();
        let mut segments = BTreeMap::new();
        let mut old = Vec::new();
        for location in records {
            let number = location.segment();
            let pin = || store.segment(number).expect("a segment stays while it has live data");
            segments.entry(number).or_insert_with(pin);
            if !state.journal.is_recent(location) {
                old.push(Position(location.0));
            }
        }
        Self { segments, store: Arc::downgrade(store), old }
    }

    pub fn pin_all(state: &EngineState) -> Self {
        let store = state.journal.store();
        let segments = store.segments().into_iter().map(|segment| (segment.number(), segment));
        Self { segments: segments.collect(), store: Arc::downgrade(store), old: Vec::new() }
    }

    /// Returns a copy whose [`Self::load`] reads only these records into the page cache.
    pub fn only(&self, records: impl Iterator<Item = Location>) -> Self {
        let records: HashSet<_> = records.map(|at| at.0).collect();
        let old = self.old.iter().filter(|at| records.contains(&at.0)).copied().collect();
        Self { segments: self.segments.clone(), store: self.store.clone(), old }
    }

    /// Brings the messages' records into memory, so that reading them holds up no other task.
    pub async fn load(self) -> Result<Self> {
        let mut probe = CacheProbe::default();
        if self.old.iter().all(|at| probe.has_entry(&self.segments[&at.segment()], *at)) {
            return Ok(self);
        }
        blocking(move || {
            for at in &self.old {
                // Damage is reported when the record is read for its message.
                let _ = self.segments[&at.segment()].read(*at);
            }
            Ok(self)
        })
        .await
    }
}

impl Records for Bodies {
    #[inline]
    fn decode<T>(
        &self,
        at: Location,
        read: impl FnOnce(&[u8]) -> Result<T, Malformed>,
    ) -> Result<T> {
        let position = Position(at.0);
        let segment = &self.segments[&position.segment()];
        let record = segment.read(position).map_err(|damage| {
            // Damage stops the whole journal. Otherwise each receive that includes this message
            // would fail, and use up an attempt of every other message in its batch.
            storage_error(self.store.upgrade().map_or(damage.clone(), |store| store.fail(damage)))
        })?;
        read(record).map_err(|_| unreadable(segment, position))
    }
}
