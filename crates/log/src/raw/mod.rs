//! The log without threads or policy: its owner decides when to sync, grow and shrink it.
//! Internal to millpond: it can change in any release.

mod appender;
mod checksum;
mod format;
mod manifest;
pub(crate) mod mapping;
mod recovery;
mod segment;
mod spares;
mod store;
mod twin_file;

pub use appender::Appender;
pub use format::{FRAME_HEADER_BYTES, Position};
pub use recovery::open;
pub use segment::{Entry, Segment};
pub use spares::SegmentSizes;
pub use store::Store;
