//! How a worker makes room for a *suspect*, a job whose last attempt ended with no answer. A suspect
//! runs alone, so that if it crashes the worker it takes no other job along.
//!
//! | once a suspect has come | the worker |
//! |---|---|
//! | at once | receives no more, and starts it when all else is settled |
//! | after a second | gives it back in its old place, where an idle worker finds it, or this one once it is idle |
//! | when its patience ends | receives again, and puts suspects off until the jobs that outlasted it have ended |
//!
//! The patience then doubles, so a worker that is never idle still comes to run its suspects.

use std::collections::HashSet;
use std::time::Duration;

use tokio::task;
use tokio::time::Instant;

use crate::Delivery;

const LONGEST_WAIT: Duration = Duration::from_secs(1);
const FIRST_DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const SHORTEST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Isolation {
    /// Nothing is to be received.
    pub is_on: bool,
    give_back_at: Option<Instant>,
    give_up_at: Option<Instant>,
    /// How often its patience has ended since the worker was idle.
    drain_timeouts: u32,
    /// The handlers that ran when it last ended, and still do.
    long_jobs: HashSet<task::Id>,
    drain_timed_out_at: Option<Instant>,
}

impl Isolation {
    /// If no suspect could run soon, the delay with which to release one. It grows with the long
    /// jobs' age, so that hours of them cost few calls.
    pub fn delay(&self, now: Instant) -> Option<Duration> {
        let since = self.drain_timed_out_at.filter(|_| !self.long_jobs.is_empty())?;
        Some(((now - since) / 4).clamp(SHORTEST_DELAY, LONGEST_DELAY))
    }

    pub fn begin(&mut self, suspect: &Delivery, now: Instant) {
        self.is_on = true;
        self.give_back_at = Some(now + suspect.longest_wait_to_be_alone().unwrap_or(LONGEST_WAIT));
        self.give_up_at =
            now.checked_add(FIRST_DRAIN_TIMEOUT * 2u32.saturating_pow(self.drain_timeouts));
    }

    /// The suspect has the worker for as long as it runs.
    pub fn note_start(&mut self) {
        self.give_back_at = None;
        self.give_up_at = None;
    }

    pub fn note_end(&mut self, handler: task::Id) {
        self.long_jobs.remove(&handler);
    }

    /// Takes the steps that are due. True if a suspect that still waits is to be given back.
    pub fn step(&mut self, running: impl Iterator<Item = task::Id>, now: Instant) -> bool {
        if self.give_up_at.take_if(|at| *at <= now).is_some() {
            self.is_on = false;
            self.drain_timed_out_at = Some(now);
            self.drain_timeouts += 1;
            self.long_jobs = running.collect();
        }
        self.give_back_at.take_if(|at| *at <= now).is_some()
    }

    pub fn next_step(&self) -> Option<Instant> {
        self.give_back_at.or(self.give_up_at)
    }
}
