//! What a topic remembers of its last search for the oldest message that it retains.

use std::time::Duration;

use millpond_log::raw::Position;
use millpond_machine::Rewinding;

use crate::{Limit, Timestamp};

/// A `retain_for` and a `retain_bytes`.
pub type RetentionLimits = (Limit<Duration>, Limit<u64>);

/// The last search for the oldest message that some limits cover.
#[derive(Clone, Copy)]
pub struct Search {
    pub limits: RetentionLimits,
    pub rewinding: Option<Rewinding>,
    /// The message that was found. `None` stays right until the log grows past `written`, or the
    /// clock goes back before `time`.
    pub found: Option<Oldest>,
    pub written: u64,
    pub time: Timestamp,
}

/// The oldest message that some retention limits cover.
#[derive(Clone, Copy)]
pub struct Oldest {
    pub offset: u64,
    pub time: Timestamp,
    /// The approximate position at which the message ends in the log.
    pub end: Position,
}
