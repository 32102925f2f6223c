//! Tracks the end of a log that was written so recently that it is surely still in the page cache.
//! Most messages are read from there, and so need no system call to find that out.

use std::time::Duration;

use crate::Timestamp;

#[derive(Clone, Copy)]
pub struct Recent {
    span: Duration,
    since: Timestamp,
    /// The log's end at `since`, as a position or an offset.
    start: u64,
}

impl Recent {
    /// Returns a tracker whose recent stretch is never older than `span`. The stretch starts out
    /// empty.
    pub fn new(span: Duration) -> Self {
        Self { span, since: Timestamp::default(), start: u64::MAX }
    }

    /// Starts a new stretch at `end` if the last has grown too old. Call this before writing.
    #[inline]
    pub fn note(&mut self, now: Timestamp, end: u64) {
        if !self.is_current_at(now) {
            self.since = now;
            self.start = end;
        }
    }

    /// Returns whether the stretch began less than `span` before `now`.
    #[inline]
    pub fn is_current_at(&self, now: Timestamp) -> bool {
        (self.since..self.since + self.span).contains(&now)
    }

    pub fn start(&self) -> u64 {
        self.start
    }
}
