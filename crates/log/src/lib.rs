//! A fast, crash-safe log: one thread appends bytes, and any number of named groups read them, with
//! cursors that survive restarts.
//!
//! ```
//! use millpond_log::{Durability, Log, Poll};
//!
//! # let dir = tempfile::tempdir().unwrap();
//! let (log, mut writer) = Log::open(&dir)?;
//! assert_eq!(writer.append(b"hello")?, 0);
//!
//! let mut group = log.group("indexer", Durability::Async)?;
//! let batch = group.poll(Poll::new())?;
//! for message in batch.iter() {
//!     assert_eq!(message.payload, b"hello");
//!     group.ack(message.offset)?;
//! }
//! assert_eq!(group.cursor(), 1);
//! # Ok::<(), millpond_log::Error>(())
//! ```
//!
//! The files are mapped into memory. No other program may change them while the log is open.

#![warn(missing_docs)]

#[cfg(not(unix))]
compile_error!("millpond needs a Unix, such as Linux or macOS; on Windows, use WSL");

mod acks;
mod affinity;
mod background;
mod barrier;
mod batch;
mod bell;
mod cursor;
mod durability;
mod error;
mod group;
mod log;
mod open;
mod options;
mod shared;
mod writer;

// `disk` and `raw` are public only with `internals`, because they are memory-safe only if their
// caller follows the rules at the top of `raw/mapping.rs`.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod disk;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod raw;

#[cfg(not(feature = "internals"))]
#[allow(dead_code, unused_imports, reason = "millpond uses more of it")]
mod disk;
#[cfg(not(feature = "internals"))]
#[allow(dead_code, unused_imports, reason = "millpond uses more of it")]
mod raw;

pub use batch::{Batch, Message};
pub use durability::{Durability, ParseDurabilityError};
pub use error::{Error, Result};
pub use group::Group;
pub use log::Log;
pub use options::{Options, Poll};
pub use writer::Writer;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/log.md")]
struct Manual;
