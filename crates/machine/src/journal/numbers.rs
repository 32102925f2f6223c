//! The numbers and hashes by which records name queues, topics and messages.

use std::hash::Hasher;

use millpond_core::Timestamp;
use siphasher::sip128::{Hasher128, SipHasher13};
use uuid::Uuid;

use super::fields::{Decoded, Reader, Writer};

/// The number by which records name a queue. A queue that is deleted and made again gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueNumber(pub u32);

/// The number by which records and the log's directory name a topic. It is not reused while either
/// exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicNumber(pub u32);

/// The number by which records name a bundle. It is a ticket, so a later bundle of the same name
/// has another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BundleNumber(pub u64);

/// The number that a message has while it exists. Records, receipts and generated ids name the
/// message by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot(pub u32);

/// The size of a ticket, the sequence number that orders messages which tie on priority or time. At
/// a million a second, tickets last two thousand years.
pub const TICKET_BYTES: usize = 7;
/// The number of possible tickets.
pub const TICKETS: u64 = 1 << (8 * TICKET_BYTES);

/// The 16 bytes of a generated message id, or of a hash that names a rate's window or a job to replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
// A record is read just after it is written, and at an odd offset the processor would wait for the
// write.
#[repr(align(8))]
pub struct Identity(pub [u8; 16]);

impl Identity {
    /// Returns the hash of a name and a text, such as the queue and the key that a rate's window
    /// belongs to. A NUL separates the two, since no name contains one.
    pub fn of_pair(name: &str, text: &str) -> Self {
        let mut hasher = SipHasher13::new();
        for part in [name, "\0", text] {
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

/// The id of a message, as records have it.
#[derive(Clone, Copy)]
pub enum Id<'a> {
    Generated(Identity),
    Chosen(&'a str),
}

impl Id<'_> {
    pub fn to_text(self) -> String {
        match self {
            Self::Generated(identity) => identity.to_uuid(),
            Self::Chosen(id) => id.to_owned(),
        }
    }
}

impl Writer<'_> {
    #[inline]
    pub fn id(&mut self, id: Id) -> &mut Self {
        match id {
            Id::Generated(identity) => self.text("").bytes(&identity.0),
            Id::Chosen(id) => self.text(id),
        }
    }
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn id(&mut self) -> Decoded<Id<'a>> {
        Ok(match self.text()? {
            "" => Id::Generated(Identity(self.array()?)),
            id => Id::Chosen(id),
        })
    }
}
