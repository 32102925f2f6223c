//! millpond's vocabulary: messages, settings, requests, errors, and their JSON.
//!
//! Nothing here does I/O, reads a clock or starts a thread: time and randomness are arguments.
//!
//! This crate is internal to millpond and can change in any release. Use the `millpond` crate,
//! which re-exports what is meant for programs.

pub mod backlogs;
mod backoff;
mod bounds;
pub mod cause;
pub mod check;
mod commit;
mod error;
mod event;
pub mod export;
pub mod extension;
mod fields;
mod fingerprint;
mod group;
#[doc(hidden)]
pub mod internal;
pub mod json;
mod message;
pub mod moving;
pub mod operations;
mod policy;
pub mod reply;
mod request;
pub mod scan;
mod schedule;
mod schema;
mod seek;
mod settings;
pub mod stored;
pub mod text;
pub mod time;
mod timestamp;
mod topic;
pub mod vitals;
mod waiting;
pub mod why;

pub use backoff::Backoff;
pub use bounds::{Limit, Rate};
pub use commit::Commit;
pub use error::{Error, ErrorCode, Result};
pub use event::{Event, Events};
pub use group::{
    DEAD_LETTER_ENDING, DEAD_LETTER_HEADERS, Group, GroupChange, GroupSettings, Retries, Stuck,
};
pub use message::{Delivery, Due, Message, NewMessage, Sent, State};
pub use policy::{Caps, Policy};
pub use request::{
    Claims, Counts, ErrorCount, Filter, Nack, Outcome, Page, Purge, Queue, Receive, Redrive,
    Settlement,
};
pub use schedule::{NewSchedule, Progress, Run, Schedule, Timing};
pub use schema::{Schema, SchemaName};
pub use seek::Seek;
pub use settings::{SettingField, SettingValue, Settings, SettingsChange};
pub use timestamp::Timestamp;
pub use topic::{Poll, Retention, RetentionChange, Topic};
pub use waiting::{Reason, Waiting};
