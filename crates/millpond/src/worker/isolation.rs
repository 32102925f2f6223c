//! How a worker makes room for a *suspect*, a job whose last lease lapsed with no ack or nack. A
//! suspect runs alone, so that if it crashes the worker it takes no other job along.
//!
//! | once a suspect has come | the worker |
//! |---|---|
//! | at once | stops receiving, and starts the suspect once all its other jobs are settled |
//! | after a second | releases the suspect to its old place, for an idle worker or this one later |
//! | after the drain timeout | receives again, and delays suspects until the jobs then running end |
//!
//! The drain timeout then doubles, so that a worker that is never idle still runs its suspects in
//! the end.

use std::collections::HashSet;
use std::time::Duration;

use millpond_core::internal::*;
use tokio::task;
use tokio::time::Instant;

use crate::Delivery;

/// How long a suspect without a `timeout` waits to run before it is released.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// How long a worker at first stops receiving, while it waits for its running jobs to end.
const FIRST_DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const SHORTEST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Isolation {
    /// Whether the worker has stopped receiving, to make room for a suspect.
    pub is_on: bool,
    /// When to release the suspect to its queue, if it is still waiting for other jobs to end.
    give_back_at: Option<Instant>,
    /// When the drain timeout ends, and the worker receives again.
    give_up_at: Option<Instant>,
    /// How often the drain timeout has passed since the worker was last idle.
    drain_timeouts: u32,
    /// The handlers that were running when the drain timeout last passed, and still are.
    long_jobs: HashSet<task::Id>,
    drain_timed_out_at: Option<Instant>,
}

impl Isolation {
    /// Returns the delay with which to release a suspect, if long jobs mean that none could run
    /// soon. The delay grows with those jobs' age, so that a suspect is not received and released
    /// every second for hours.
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

    /// Records that the suspect has started. That cancels both deadlines, so the worker receives
    /// nothing for as long as the suspect runs.
    pub fn note_start(&mut self) {
        self.give_back_at = None;
        self.give_up_at = None;
    }

    pub fn note_end(&mut self, handler: task::Id) {
        self.long_jobs.remove(&handler);
    }

    /// Acts on the deadlines that have passed. Returns true if a suspect that still waits is to be
    /// released.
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
