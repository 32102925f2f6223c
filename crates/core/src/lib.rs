//! millpond's vocabulary: messages, settings, requests, errors, and their JSON.
//!
//! Nothing here does I/O, reads a clock or starts a thread: time and randomness are arguments.
//!
//! This crate is internal to millpond and can change in any release. Use the `millpond` crate,
//! which re-exports what is meant for programs.

pub mod backlogs;
mod backoff;
mod bounds;
mod bundle;
pub mod cause;
pub mod check;
mod commit;
mod error;
mod event;
mod exchange;
pub mod export;
pub mod extension;
mod fields;
mod fingerprint;
mod group;
#[doc(hidden)]
pub mod internal;
mod job_options;
pub mod json;
mod message;
pub mod moving;
mod new_message;
pub mod operations;
mod policy;
pub mod reply;
mod request;
mod schedule;
mod schema;
mod seek;
mod settings;
pub mod stored;
mod story;
pub mod text;
pub mod time;
mod timestamp;
mod topic;
pub mod vitals;
mod waiting;
pub mod why;

pub use backoff::Backoff;
pub use bounds::{Limit, Rate};
pub use bundle::{BUNDLE_KEPT_FOR, Bundle, BundleCounts, Member, Ties};
pub use commit::Commit;
pub use error::{Error, ErrorCode, Result};
pub use event::{Event, Events};
pub use exchange::{Exchange, Exchanged, Settled};
pub use group::{
    DEAD_LETTER_ENDING, DEAD_LETTER_HEADERS, Group, GroupChange, GroupSettings, Retries, Stuck,
};
pub use job_options::{JobOptions, TASK_HEADER};
pub use message::{Delivery, Message, SOURCE_HEADER, Sent, State};
pub use new_message::{Due, NewMessage};
pub use policy::{Caps, Policy};
pub use request::{
    Batching, Claims, Counts, ErrorCount, Filter, Nack, Outcome, Page, Purge, Queue, Receive,
    Redrive, Settlement,
};
pub use schedule::{NewSchedule, Overlap, Progress, Run, Schedule, Timing};
pub use schema::{Schema, SchemaName};
pub use seek::Seek;
pub use settings::{
    Amendment, KEEP_LAST_BYTES, KEEP_LAST_FOR, SettingField, SettingValue, Settings, SettingsChange,
};
pub use story::{Attempt, AttemptOutcome, JobAddress, Json, KEPT_ATTEMPTS, Story};
pub use timestamp::Timestamp;
pub use topic::{Poll, Retention, RetentionChange, Topic};
pub use waiting::{Reason, Waiting};
