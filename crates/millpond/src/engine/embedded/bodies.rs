//! Reads bodies from the journal outside the lock.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use millpond_core::machine::{Location, Malformed, Unread};
use millpond_log::raw::{Position, Segment, Store};

use super::directory::unreadable;
use super::shared::State;
use super::storage_error;
use crate::{Message, Result};

/// The segments that hold some messages. They stay readable even if compaction removes them.
pub struct Bodies {
    segments: BTreeMap<u32, Arc<Segment>>,
    store: Weak<Store>,
}

impl Bodies {
    /// Call this under the same lock that the messages were found under.
    pub fn pin<'a>(state: &State, messages: impl IntoIterator<Item = &'a Unread>) -> Self {
        let (store, mut segments) = (state.journal.store(), BTreeMap::new());
        for number in messages.into_iter().map(|message| message.location.segment()) {
            let pin = || store.segment(number).expect("a segment stays while it has live data");
            segments.entry(number).or_insert_with(pin);
        }
        Self { segments, store: Arc::downgrade(store) }
    }

    pub fn pin_all(state: &State) -> Self {
        let store = state.journal.store();
        let segments = store.segments().into_iter().map(|segment| (segment.number(), segment));
        Self { segments: segments.collect(), store: Arc::downgrade(store) }
    }

    #[inline]
    pub fn read(&self, message: &Unread) -> Result<Message> {
        self.decode(message.location, |record| message.read(record))
    }

    #[inline]
    pub fn decode<T>(
        &self,
        at: Location,
        read: impl FnOnce(&[u8]) -> Result<T, Malformed>,
    ) -> Result<T> {
        let position = Position(at.0);
        let segment = &self.segments[&position.segment()];
        let record = segment.read(position).map_err(|damage| {
            // Going on would use up the attempts of every message that is received with this one.
            storage_error(self.store.upgrade().map_or(damage.clone(), |store| store.fail(damage)))
        })?;
        read(record).map_err(|_| unreadable(segment, position))
    }
}
