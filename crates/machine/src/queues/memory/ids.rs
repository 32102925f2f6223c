//! Message ids and receipts, and how each leads to its message.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use millpond_core::check::quote;
use millpond_core::{Error, Result};
use uuid::Uuid;

use super::entry::Entry;
use super::slab::Slab;
use crate::Machine;
use crate::journal::numbers::{IdPrefix, Identity, QueueNumber, Slot};
use crate::journal::record::Flags;

/// The slots of the messages that have chosen ids. They are spread over many hash tables, so that
/// no table takes long to grow.
pub struct ChosenIds {
    tables: Vec<HashTable<Slot>>,
    /// A randomly keyed hasher, so that senders cannot aim their ids at one bucket.
    hasher: DefaultHashBuilder,
}

impl Default for ChosenIds {
    fn default() -> Self {
        let tables = std::iter::repeat_with(HashTable::new).take(1024).collect();
        Self { tables, hasher: DefaultHashBuilder::default() }
    }
}

impl ChosenIds {
    /// Returns the number of the table for an id, and the id's hash.
    fn place(&self, id_prefix: IdPrefix) -> (usize, u64) {
        let hash = self.hasher.hash_one(id_prefix);
        // A table uses the low bits of the hash and the top seven, so other bits choose the table.
        ((hash >> 40) as usize % self.tables.len(), hash)
    }

    pub fn get(&self, id_prefix: IdPrefix, entries: &Slab<Entry>) -> Option<Slot> {
        let (table, hash) = self.place(id_prefix);
        self.tables[table].find(hash, |slot| entries[*slot].id_prefix == id_prefix).copied()
    }

    pub fn insert(&mut self, slot: Slot, entries: &Slab<Entry>) {
        let (table, hash) = self.place(entries[slot].id_prefix);
        let rehash = |slot: &Slot| self.hasher.hash_one(entries[*slot].id_prefix);
        self.tables[table].insert_unique(hash, slot, rehash);
    }

    pub fn remove(&mut self, id_prefix: IdPrefix, slot: Slot) {
        let (table, hash) = self.place(id_prefix);
        if let Ok(found) = self.tables[table].find_entry(hash, |other| *other == slot) {
            found.remove();
        }
    }
}

impl Machine {
    /// Finds the message with this id, even if only the id is remembered.
    pub(crate) fn lookup(&self, queue: QueueNumber, id: &str) -> Option<Slot> {
        let generated = Identity::from_uuid(id).and_then(|identity| {
            let slot = identity.slot();
            let entry =
                self.entries.get(slot).filter(|entry| !entry.flags.has(Flags::CHOSEN_ID))?;
            (entry.id_prefix == identity.prefix() && entry.queue == queue).then_some(slot)
        });
        generated.or_else(|| self.chosen_ids.get(IdPrefix::of_chosen(queue, id), &self.entries))
    }
}

/// The name of one lease of one message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Receipt {
    pub(crate) slot: Slot,
    pub(crate) tag: u32,
    pub(crate) token: u64,
}

impl Receipt {
    /// Returns the receipt for a topic's message, whose offset takes the place of the slot and the
    /// tag.
    pub fn of_offset(offset: u64, token: u64) -> Self {
        Self { slot: Slot(offset as u32), tag: (offset >> 32) as u32, token }
    }

    pub fn offset(self) -> u64 {
        u64::from(self.tag) << 32 | u64::from(self.slot.0)
    }

    pub fn to_text(self) -> String {
        let bits =
            u128::from(self.token) << 64 | u128::from(self.tag) << 32 | u128::from(self.slot.0);
        Uuid::from_u128(bits).simple().encode_lower(&mut Uuid::encode_buffer()).to_owned()
    }

    pub fn parse(text: &str) -> Result<Self> {
        let Some(bits) = Uuid::try_parse(text).ok().filter(|_| text.len() == 32) else {
            return Err(Error::invalid(format!(
                "{} is not a receipt; use the `receipt` that came with the message, not the `id`",
                quote(text)
            )));
        };
        let (token, low) = bits.as_u64_pair();
        Ok(Self { slot: Slot(low as u32), tag: (low >> 32) as u32, token })
    }
}
