//! How long a statement may take, how it waits for locks, and which connections it may use.
//!
//! An application can hold a lock for as long as it likes. A statement that waited for it would
//! meanwhile hold a connection and locks of its own, and so hold up other jobs or close a deadlock.
//! So statements wait only for a moment. The broker then pauses, holding nothing, and tries again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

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
    /// Only a few, since it has been locked out, and may well be again.
    LockedOut,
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
    pub const USUAL: Self = Self::new(Class::Usual, DEADLINE);
    pub const URGENT: Self = Self::new(Class::Urgent, DEADLINE);
    pub const LONG: Self = Self { deadline: LONG_DEADLINE, ..Self::new(Class::Long, DEADLINE) };

    /// The patience is half the deadline, so that a call that stays locked out is told just that.
    const fn new(class: Class, deadline: Duration) -> Self {
        Self { class, deadline, patience: Duration::from_secs(deadline.as_secs() / 2) }
    }

    /// Returns the allowance for a call of this size. It has a second more for each thousand
    /// messages, and two for each MiB, which the database has to copy and compress.
    pub fn of(size: Size) -> Self {
        let more = Duration::from_millis((size.messages + size.bytes / 512) as u64);
        let class = if size.bytes > LARGE_BYTES { Class::Long } else { Class::Usual };
        Self::new(class, DEADLINE + more)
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
    patience: Duration,
    /// The patience counts from the first pause, so that a slow first try is repeated too.
    first_pause: Option<Instant>,
}

impl Pauses {
    const SHORTEST: Duration = Duration::from_millis(5);
    const LONGEST: Duration = Duration::from_millis(250);

    pub fn within(patience: Duration) -> Self {
        Self { next: Self::SHORTEST, patience, first_pause: None }
    }

    pub fn time_left(&self) -> Duration {
        self.patience.saturating_sub(self.first_pause.map_or(Duration::ZERO, |at| at.elapsed()))
    }

    /// Pauses, or returns false at once if the patience has run out.
    pub async fn pause(&mut self) -> bool {
        self.first_pause.get_or_insert_with(Instant::now);
        if self.time_left() < self.next {
            return false;
        }
        sleep(self.next).await;
        self.next = (self.next * 2).min(Self::LONGEST);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_first_try_that_outlasts_the_patience_is_still_repeated() {
        let patience = Duration::from_millis(300);
        let mut pauses = Pauses::within(patience);
        sleep(patience).await;
        assert!(pauses.pause().await);
        sleep(patience).await;
        assert!(!pauses.pause().await);
    }
}
