//! Values as an engine on SQL has them: numbers of milliseconds, with null for what is absent, and
//! batches as arrays that run side by side.

mod reading;
mod settings;
mod transfer;
mod writing;

use std::time::Duration;

pub use reading::{MessageRow, event, facts, reply, sent, stored};
pub use settings::{QueueRow, group_change, retention_change};
pub use transfer::{message_line, statuses};
pub use writing::{CommitColumns, MessageColumns, SettlementColumns, storable};

use crate::{Limit, Timestamp};

pub fn millis(length: Duration) -> i64 {
    crate::time::millis(length) as i64
}

/// A length that overrides a setting: null leaves the setting, and -1 is no limit.
pub fn overriding(length: Option<Limit<Duration>>) -> Option<i64> {
    length.map(|length| length.finite().map_or(-1, millis))
}

pub fn time(millis: i64) -> Timestamp {
    Timestamp::from_unix_millis(millis.max(0) as u64)
}

fn duration(millis: i64) -> Duration {
    Duration::from_millis(millis.max(0) as u64)
}

fn limit<T, U>(bound: Option<T>, convert: impl FnOnce(T) -> U) -> Limit<U> {
    bound.map(convert).map_or(Limit::Unlimited, Limit::Finite)
}

/// No count comes near this, and sums of such numbers still fit.
fn count(count: u64) -> i64 {
    count.min(crate::check::MAX_COUNT) as i64
}
