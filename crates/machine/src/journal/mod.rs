//! The records that the machine writes, their bytes, and the log that takes them. Nothing here
//! depends on the rest of the machine.

pub mod bundle_record;
pub mod codec;
pub mod event_time;
pub mod fields;
pub mod links;
pub mod numbers;
pub mod record;
pub mod settings;
pub mod story;
pub mod topic_record;
pub mod usage;

use millpond_core::Result;

use record::{Content, Placement, Record};

/// The log that the machine appends its records to.
pub trait Journal {
    /// Begins an atomic batch with room for `bytes`, counting [`RECORD_OVERHEAD`] for each record.
    fn reserve(&mut self, bytes: usize, purpose: Purpose) -> Result<()>;
    fn append(&mut self, record: &Record, content: Content) -> Placement;
}

/// The most bytes of framing that a journal may add to each record.
pub const RECORD_OVERHEAD: usize = 8;

/// The bytes to reserve for a record that changes a message's status, if it carries neither a lease
/// nor a caller's error.
pub const MOVE_BYTES: usize = RECORD_OVERHEAD + 78;

/// The bytes to reserve for the end of an attempt, apart from its texts: the message's new status,
/// and the records for its story and its bundle.
pub const ATTEMPT_END_BYTES: usize = MOVE_BYTES + 64;

/// The reason for a write. As the disk fills, writes are refused in the order of these variants, so
/// that a full disk can still be drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Adds data, as a send does.
    Grow,
    /// Works through the data that is there, as a receive or an ack does.
    Drain,
    /// Frees space, as compaction or the deletion of a queue does.
    Reclaim,
}
