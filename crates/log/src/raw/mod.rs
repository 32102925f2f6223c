//! The log without threads or policy: its owner decides when to sync, grow and shrink it.
//! Internal to millpond: it can change in any release.

mod appender;
mod cache;
pub(crate) mod checksum;
pub(crate) mod format;
mod manifest;
pub(crate) mod mapping;
mod reader;
mod recovery;
mod salvage;
mod segment;
mod spares;
mod store;
mod survey;

pub use appender::Appender;
pub use cache::CacheProbe;
pub use format::{FRAME_HEADER_BYTES, Position};
pub use reader::{Payloads, Reader, Run};
pub use recovery::{is_unused, lock, lock_to_read, open, open_unlocked};
pub use salvage::{check, finish_repair, is_half_repaired, repair};
pub use segment::{Entry, Segment};
pub use spares::SegmentSizes;
pub use store::Store;
pub use survey::{Damage, Report};
