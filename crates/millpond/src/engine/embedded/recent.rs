//! Tracks the end of a log that was written so recently that it is surely still in the page cache.
//! Most messages are read from there, and so need no system call to find that out.

use std::time::Duration;

use crate::Timestamp;

#[derive(Clone, Copy)]
pub struct Recent {
    span: Duration,
    /// Where the recent stretch begins.
    start: Mark,
    /// Where it will begin next. With this the stretch never shrinks to nothing while writes go on.
    next: Mark,
}

/// The log's end at some time, as a position or an offset.
#[derive(Clone, Copy)]
struct Mark {
    time: Timestamp,
    end: u64,
}

impl Mark {
    #[inline]
    fn is_within(self, age: Duration, now: Timestamp) -> bool {
        (self.time..self.time + age).contains(&now)
    }
}

impl Recent {
    /// Returns a tracker whose recent stretch is never older than `span`. The stretch starts out
    /// empty.
    pub fn new(span: Duration) -> Self {
        let none = Mark { time: Timestamp::default(), end: u64::MAX };
        Self { span, start: none, next: none }
    }

    /// Moves the stretch's start on if it has grown too old. Call this before writing at `end`.
    #[inline]
    pub fn note(&mut self, now: Timestamp, end: u64) {
        let here = Mark { time: now, end };
        if !self.is_current_at(now) {
            self.start = if self.next.is_within(self.span, now) { self.next } else { here };
            self.next = here;
        } else if self.start.is_within(self.span / 2, now) {
            self.next = here;
        }
    }

    /// Returns whether the stretch began less than `span` before `now`.
    #[inline]
    pub fn is_current_at(&self, now: Timestamp) -> bool {
        self.start.is_within(self.span, now)
    }

    pub fn start(&self) -> u64 {
        self.start.end
    }
}
