//! A job queue that confirms a message only once it is on disk.
//!
//! A [`Broker`] is opened on a directory, on memory, on PostgreSQL or on a server, and
//! behaves the same on each.
//!
//! ```
//! use millpond::{Broker, Outcome, Receive};
//!
//! # #[tokio::main]
//! # async fn main() -> millpond::Result<()> {
//! let broker = Broker::open("memory:").await?; // or "./jobs", or "http://localhost:1337"
//! broker.send("emails", "hello").await?;
//!
//! for job in broker.receive("emails", Receive::new().max(10)).await? {
//!     assert_eq!(job.body, b"hello");
//!     assert_eq!(broker.ack("emails", [job.receipt]).await?, [Outcome::Ok]);
//! }
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]
// The engines share code, and one that is left out leaves some unused.
#![cfg_attr(not(all(feature = "embedded", feature = "remote")), allow(dead_code))]

mod broker;
mod engine;
mod inbox;
mod options;
#[cfg(feature = "postgres")]
pub mod postgres;
/// For millpond's own server.
#[cfg(any(feature = "postgres", feature = "remote"))]
#[doc(hidden)]
pub mod tls;
mod worker;

pub use broker::Broker;
/// For millpond's own command line.
#[doc(hidden)]
pub use broker::Export;
/// For millpond's own server.
#[doc(hidden)]
pub use engine::checking;
/// For millpond's own server.
#[cfg(feature = "embedded")]
#[doc(hidden)]
pub use engine::embedded::QuickSyncs;
/// For millpond's own command line.
#[cfg(feature = "embedded")]
#[doc(hidden)]
pub use engine::embedded::check;
/// For millpond's own tests.
#[doc(hidden)]
pub use engine::stage;
/// For millpond's own front ends.
#[doc(hidden)]
pub use inbox::Inbox;
pub use millpond_core::{
    Backoff, Claims, Commit, Counts, Delivery, Error, ErrorCode, ErrorCount, Event, Events, Filter,
    Group, GroupChange, GroupSettings, Limit, Message, Nack, NewMessage, NewSchedule, Outcome,
    Page, Poll, Purge, Queue, Rate, Reason, Receive, Redrive, Result, Retention, RetentionChange,
    Run, Schedule, Schema, Seek, Sent, Settings, SettingsChange, State, Stuck, Timestamp, Timing,
    Topic, Waiting,
};
pub use millpond_log::{Durability, ParseDurabilityError};
pub use options::Options;
pub use worker::{Job, JobError, Lost, Worker};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/workers.md")]
struct WorkersManual;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;

/// Programs share these between threads, so none may stop allowing that.
const _: () = {
    const fn is_shared<T: Send + Sync + 'static>() {}
    is_shared::<(Broker, Options, Job, JobError, Error, Delivery, Commit)>();
};

/// The target of the few log events that even a command with no log shows: upgrades, and lost TLS.
#[doc(hidden)]
pub const NOTICE: &str = "millpond::notice";
