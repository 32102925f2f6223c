//! Message ids and receipts, and how each leads to its message.

use std::hash::{BuildHasher, Hasher};

use hashbrown::{DefaultHashBuilder, HashTable};
use siphasher::sip128::{Hasher128, SipHasher13};
use uuid::Uuid;

use super::Machine;
use super::entry::{Entry, Flags};
use super::queue::QueueNumber;
use super::slab::{Slab, Slot};
use crate::check::quote;
use crate::{Error, Result, Timestamp};

/// The 16 bytes of a generated message id, or of the hash that names a rate's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity(pub [u8; 16]);

impl Identity {
    /// Returns the hash that names the rate window of one key of a queue. A NUL separates the two,
    /// since no name contains one.
    pub fn of_window(queue: &str, key: &str) -> Self {
        let mut hasher = SipHasher13::new();
        for part in [queue, "\0", key] {
            hasher.write(part.as_bytes());
        }
        Self(hasher.finish128().as_bytes())
    }

    /// Makes a UUIDv7 whose 74 free bits are a counter and the slot, so that finding its message
    /// needs no map.
    pub fn generate(now: Timestamp, counter: u64, slot: Slot) -> Self {
        let high = now.unix_millis() << 16 | 0x7000 | (counter >> 30) & 0xfff;
        let low = 0b10 << 62 | (counter & 0x3fff_ffff) << 32 | u64::from(slot.0);
        Self((u128::from(high) << 64 | u128::from(low)).to_be_bytes())
    }

    /// Returns the text of a generated id.
    pub fn to_uuid(self) -> String {
        let mut text = Uuid::encode_buffer();
        Uuid::from_bytes(self.0).hyphenated().encode_lower(&mut text).to_owned()
    }

    /// Parses a generated id. Ids are case-sensitive, so only the spelling of [`Self::to_uuid`] is
    /// accepted.
    pub fn from_uuid(text: &str) -> Option<Self> {
        let is_ours = text.len() == 36 && !text.bytes().any(|byte| byte.is_ascii_uppercase());
        is_ours.then(|| Uuid::try_parse(text).ok()).flatten().map(|uuid| Self(uuid.into_bytes()))
    }

    /// Returns the slot that a generated id contains.
    pub fn slot(self) -> Slot {
        Slot(u128::from_be_bytes(self.0) as u32)
    }

    pub fn prefix(self) -> IdPrefix {
        IdPrefix(*self.0.first_chunk().expect("it is longer"))
    }
}

/// The 12 bytes that memory keeps of a message's id: a generated id without its slot, or the start
/// of the hash of a chosen one. At 96 bits, equal hashes are taken to mean equal ids.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct IdPrefix([u8; 12]);

impl IdPrefix {
    pub fn of_chosen(queue: QueueNumber, id: &str) -> Self {
        let mut hasher = SipHasher13::new_with_keys(queue.0.into(), 0);
        hasher.write(id.as_bytes());
        Identity(hasher.finish128().as_bytes()).prefix()
    }

    /// Returns the generated id that consists of this prefix and `slot`.
    #[inline]
    pub fn with_slot(self, slot: Slot) -> Identity {
        let mut bytes = u128::from(slot.0).to_be_bytes();
        bytes[..self.0.len()].copy_from_slice(&self.0);
        Identity(bytes)
    }

    /// Returns a number that tells a message from the others that have had its slot.
    pub fn tag(self) -> u32 {
        u32::from_be_bytes(*self.0.last_chunk().expect("it is longer"))
    }
}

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
    pub(super) fn lookup(&self, queue: QueueNumber, id: &str) -> Option<Slot> {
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
    pub(super) slot: Slot,
    pub(super) tag: u32,
    pub(super) token: u64,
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
