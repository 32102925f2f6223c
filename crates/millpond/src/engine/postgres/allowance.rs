//! How long a statement may take, how it waits for locks, and which connections it may use.
//!
//! An application can hold a lock for as long as it likes. A statement that waited for it would
//! meanwhile hold a connection and locks of its own, and so hold up other jobs or close a deadlock.
//! So statements wait only for a moment. The broker then pauses, holding nothing, and tries again.

use std::time::Duration;

use tokio::time::sleep;

/// How many milliseconds a statement waits for a job's row or id, which brokers rarely compete for.
pub const JOB_LOCK_TIMEOUT: &i32 = &20;
/// How many milliseconds a statement waits for a lock that brokers take in turn, such as a topic's.
pub const LOCK_TIMEOUT: &i32 = &100;

/// The longest that a usual call takes, whatever the database does.
pub const DEADLINE: Duration = Duration::from_secs(10);
/// The longest that a call takes if it goes through all of a queue's messages.
pub const LONG_DEADLINE: Duration = Duration::from_secs(120);
/// A call is large if its messages have more bytes than this.
pub const LARGE_BYTES: usize = 4 << 20;

/// How much work a call is.
#[derive(Clone, Copy, Default)]
pub struct Size {
    pub messages: usize,
    pub bytes: usize,
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |sum, size| Self {
            messages: sum.messages + size.messages,
            bytes: sum.bytes + size.bytes,
        })
    }
}

/// Which of the pool's connections a statement may use.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// Any, even those that are kept for health checks and for keeping leases alive.
    Urgent,
    Usual,
    /// Only a few, since it may take long.
    Long,
}

#[derive(Clone, Copy)]
pub struct Allowance {
    pub class: Class,
    pub deadline: Duration,
    /// For how long the statement is tried again while it is locked out.
    pub patience: Duration,
}

impl Allowance {
    pub const USUAL: Self =
        Self { class: Class::Usual, deadline: DEADLINE, patience: Duration::from_secs(5) };
    pub const URGENT: Self = Self { class: Class::Urgent, ..Self::USUAL };
    pub const LONG: Self = Self { class: Class::Long, deadline: LONG_DEADLINE, ..Self::USUAL };

    /// Returns the allowance for a call of this size. It has a second more for each thousand
    /// messages, and two for each MiB, which the database has to copy and compress.
    pub fn of(size: Size) -> Self {
        let more = Duration::from_millis((size.messages + size.bytes / 512) as u64);
        let class = if size.bytes > LARGE_BYTES { Class::Long } else { Class::Usual };
        Self { class, deadline: DEADLINE + more, ..Self::USUAL }
    }

    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Returns [`JOB_LOCK_TIMEOUT`], grown as the deadline has. A large write also waits for the
    /// locks under which its tables grow, and would lose more by starting again.
    pub fn job_lock_timeout(&self) -> i32 {
        (*JOB_LOCK_TIMEOUT as f64 * self.deadline.div_duration_f64(DEADLINE)) as i32
    }
}

/// The pauses between the tries of a call that is locked out.
pub struct Pauses {
    next: Duration,
    left: Duration,
}

impl Pauses {
    const SHORTEST: Duration = Duration::from_millis(5);
    const LONGEST: Duration = Duration::from_millis(250);

    pub fn within(patience: Duration) -> Self {
        Self { next: Self::SHORTEST, left: patience }
    }

    /// Pauses after a try that took this long, or returns false if the patience has run out.
    pub async fn pause_after(&mut self, tried_for: Duration) -> bool {
        // The time that a large statement works before it meets the lock is no waiting.
        self.left = self.left.saturating_sub(tried_for.min(Self::LONGEST) + self.next);
        if self.left.is_zero() {
            return false;
        }
        sleep(self.next).await;
        self.next = (self.next * 2).min(Self::LONGEST);
        true
    }
}
