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

#![cfg_attr(not(feature = "internals"), warn(missing_docs))]
// A feature that is left out leaves some of the code that it shares unused.
#![cfg_attr(
    not(all(
        feature = "embedded",
        feature = "postgres",
        feature = "remote",
        feature = "internals"
    )),
    allow(dead_code, unused_imports)
)]

mod broker;
mod engine;
mod inbox;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod options;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(any(feature = "postgres", feature = "remote"))]
mod tls;
mod worker;

pub use broker::Broker;
pub use millpond_core::{
    Attempt, AttemptOutcome, Backoff, Bundle, BundleCounts, Claims, Commit, Counts, Delivery,
    Error, ErrorCode, ErrorCount, Event, Events, Exchange, Exchanged, Filter, Group, GroupChange,
    GroupSettings, JobAddress, Json, Limit, Member, Message, Nack, NewMessage, NewSchedule,
    Outcome, Overlap, Page, Poll, Purge, Queue, Rate, Reason, Receive, Redrive, Result, Retention,
    RetentionChange, Run, Schedule, Schema, Seek, Sent, Settings, SettingsChange, Settled, State,
    Stuck, Timestamp, Timing, Topic, Waiting,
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

/// Programs share these between threads, so the build fails if one stops being `Send + Sync`.
const _: () = {
    const fn is_shared<T: Send + Sync + 'static>() {}
    is_shared::<(Broker, Options, Job, JobError, Error, Delivery, Commit)>();
};
