//! The options of a message that most messages do not have.

use std::time::Duration;

use crate::{Backoff, Limit};

/// The header that names a job's task. Only a job with the same task can replace another.
pub const TASK_HEADER: &str = "task";

/// The rarer options of a new message. They share one box, so that other messages stay small.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobOptions {
    /// Overrides the queue's `timeout`.
    pub timeout: Option<Limit<Duration>>,
    /// Overrides the queue's `backoff`.
    pub backoff: Option<Backoff>,
    /// The bundle that the job is a member of.
    pub bundle: Option<String>,
    /// The bundles that the job follows.
    pub after: Vec<String>,
    /// Whether the job runs however the members of those bundles ended.
    pub after_any: bool,
    /// Whether the job takes the place of a waiting one with the same key and task.
    pub replace: bool,
    /// The longest that replacing can put the job off, counted from the first send.
    pub max_delay: Option<Duration>,
    /// Makes later sends with this key duplicates, for the queue's `dedupe_window` from this send on.
    /// HTTP does not carry this.
    pub dedupe_key: Option<String>,
}

impl JobOptions {
    pub(crate) const NONE: &Self = &Self {
        timeout: None,
        backoff: None,
        bundle: None,
        after: Vec::new(),
        after_any: false,
        replace: false,
        max_delay: None,
        dedupe_key: None,
    };

    /// Returns the options as a message keeps them: `None` if none is given.
    pub fn boxed(self) -> Option<Box<Self>> {
        (self != *Self::NONE).then(|| self.into())
    }

    /// Returns the names of the bundles that the job belongs to or follows.
    pub fn bundles(&self) -> impl Iterator<Item = &str> {
        self.bundle.iter().chain(&self.after).map(String::as_str)
    }

    /// Returns whether a later job can take this one's place. Members and followers stay, since
    /// their bundles count on them.
    pub fn can_be_replaced(&self) -> bool {
        self.replace && self.bundles().next().is_none()
    }
}
