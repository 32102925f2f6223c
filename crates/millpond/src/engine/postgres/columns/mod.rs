//! Converts values to and from the form that an SQL engine uses: times as milliseconds, null for
//! what is absent, and batches as parallel arrays.

mod jobs;
mod reading;
mod settings;
mod transfer;
mod writing;

use std::time::Duration;

use millpond_core::{Error, ErrorCode, Limit, Result, Timestamp};

pub use jobs::json;
pub use reading::{MessageRow, event, facts, reply, sent};
pub use settings::{QueueRow, group_change, retention_change};
pub use transfer::{message_line, statuses};
pub use writing::{CommitColumns, MessageColumns, SettlementColumns};

pub fn millis(length: Duration) -> i64 {
    millpond_core::time::millis(length) as i64
}

/// Converts a length that overrides a setting: `None` keeps the setting, and -1 is no limit.
pub fn overriding(length: Option<Limit<Duration>>) -> Option<i64> {
    length.map(|length| length.finite().map_or(-1, millis))
}

pub fn time(millis: i64) -> Timestamp {
    Timestamp::from_unix_millis(millis.max(0) as u64)
}

pub fn duration(millis: i64) -> Duration {
    Duration::from_millis(millis.max(0) as u64)
}

fn limit<T, U>(bound: Option<T>, convert: impl FnOnce(T) -> U) -> Limit<U> {
    bound.map(convert).map_or(Limit::Unlimited, Limit::Finite)
}

/// Converts a count, capped so that sums of such counts still fit. No real count comes near the
/// cap.
fn count(count: u64) -> i64 {
    count.min(millpond_core::check::MAX_COUNT) as i64
}

/// Replaces each NUL with U+FFFD, since SQL's text cannot contain a NUL.
pub fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

/// Reads JSON that millpond has put in the database.
pub fn stored<T: serde::de::DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(unreadable)
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    let message = format!("the database has a row that this release cannot read: {cause}");
    Error::new(ErrorCode::Storage, message)
}
