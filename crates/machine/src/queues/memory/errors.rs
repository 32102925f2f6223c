//! Tracks the last error of each message that has one. The text stays in the journal, as a body
//! does.

use std::hash::Hasher;
use std::num::NonZeroU32;

use millpond_core::Result;
use millpond_core::cause::cause_of;
use siphasher::sip::SipHasher13;

use crate::journal::Purpose;
use crate::journal::numbers::Slot;
use crate::journal::record::{Location, Placement, Record, bound};
use crate::{Context, Machine};

/// The approximate size of an error's record, apart from the text.
const RECORD_BYTES: NonZeroU32 = NonZeroU32::new(16).unwrap();

/// The part of an error that is kept in memory.
#[derive(Clone, Copy)]
pub struct StoredError {
    /// The location of the record that holds the error's text.
    pub location: Location,
    /// A hash of the line of text that names the cause, so that counting by cause reads no text.
    pub cause: u64,
    /// The size that the error's record will have when it is next copied.
    bytes: NonZeroU32,
}

impl StoredError {
    fn placement(self) -> Placement {
        Placement { location: self.location, bytes: self.bytes.get() }
    }
}

/// The error that was hashed last, and the hash of its cause. This saves work, since all messages
/// of one nack have the same error.
#[derive(Default)]
pub struct LastCause(Option<(String, u64)>);

impl LastCause {
    fn hash_of(&mut self, error: &str) -> u64 {
        self.0.take_if(|(last, _)| last != error);
        let hash = || {
            let mut hasher = SipHasher13::new();
            hasher.write(cause_of(error).as_bytes());
            (error.into(), hasher.finish())
        };
        self.0.get_or_insert_with(hash).1
    }
}

impl Machine {
    /// Sets the error of the message in `slot`. The slot can be empty: in a replay, the copy of a
    /// message may come after its error.
    pub(crate) fn set_error(&mut self, slot: Slot, text: &str, location: Location) {
        self.clear_error(slot);
        let bytes = RECORD_BYTES.saturating_add(text.len() as u32);
        let error = StoredError { location, cause: self.last_cause.hash_of(text), bytes };
        self.errors.insert(slot, error);
        self.usage.add(error.placement());
    }

    #[inline]
    pub(crate) fn clear_error(&mut self, slot: Slot) {
        if let Some(error) = self.errors.remove(slot) {
            self.usage.subtract(error.placement());
        }
    }

    #[inline]
    pub(crate) fn error_location(&self, slot: Slot) -> Option<Location> {
        self.errors.get(slot).map(|error| error.location)
    }

    /// Copies forward the error that an old record holds, if its message still has that error.
    pub(crate) fn copy_error(
        &mut self,
        cx: &mut Context,
        at: Location,
        old: &Record,
    ) -> Result<()> {
        if let Some((slot, text)) = old.error()
            && self.error_location(slot) == Some(at)
        {
            cx.journal.reserve(bound::MOVE + text.len(), Purpose::Reclaim)?;
            self.emit(cx, Record::Error { slot, text });
        }
        Ok(())
    }

    /// Clears the errors and stories that belong to no message, at the end of a replay. The messages
    /// of a deleted queue leave no record that would clear them.
    pub(crate) fn clear_empty_slots(&mut self) {
        let slots = self.errors.iter().map(|(slot, _)| slot).chain(self.stories.slots());
        for slot in slots.filter(|slot| self.entries.get(*slot).is_none()).collect::<Vec<_>>() {
            self.clear_error(slot);
            self.stories.clear(slot, &mut self.usage);
        }
    }
}
