//! Schedules: a message, and the times at which to send it.

mod business_days;
mod calendar;
mod cron;
mod days;
mod progress;
mod rule;
mod timing;
mod words;

use serde::{Deserialize, Serialize};

pub use progress::Progress;
pub use timing::{Times, Timing};

use crate::{Commit, Due, Error, Limit, NewMessage, Result, Timestamp, check};

/// The largest body of a schedule's message. It is limited because the message stays in memory.
const MAX_BODY_BYTES: usize = 1 << 20;
/// How many coming runs a schedule shows.
pub const PREVIEW: usize = 10;

/// A schedule to create or replace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewSchedule {
    pub(crate) timing: Timing,
    pub(crate) queue: String,
    pub(crate) message: NewMessage,
    pub(crate) max_runs: Limit<u64>,
    pub(crate) paused: Option<bool>,
}

impl NewSchedule {
    /// Returns a schedule that sends `message` to `queue` at each of the times of `timing`.
    pub fn new(timing: Timing, queue: &str, message: impl Into<NewMessage>) -> Self {
        let queue = queue.into();
        let message = message.into();
        Self { timing, queue, message, max_runs: Limit::Unlimited, paused: None }
    }

    /// Stops the schedule after this many runs.
    pub fn max_runs(self, max_runs: impl Into<Limit<u64>>) -> Self {
        Self { max_runs: max_runs.into(), ..self }
    }

    /// Pauses or resumes the schedule. Without this, a new schedule runs, and an existing one stays
    /// as it is.
    pub fn paused(self, paused: bool) -> Self {
        Self { paused: Some(paused), ..self }
    }

    /// Returns the commit that one run makes.
    #[doc(hidden)]
    pub fn commit(&self) -> Commit {
        Commit::new().send(&self.queue, self.message.clone())
    }

    #[doc(hidden)]
    pub fn queue(&self) -> &str {
        &self.queue
    }

    #[doc(hidden)]
    pub fn timing(&self) -> &Timing {
        &self.timing
    }

    /// Refuses a schedule whose messages would expire before they fall due.
    #[doc(hidden)]
    pub fn check_can_run(&self) -> Result<()> {
        // A schedule's message has no `deliver_at`, so any moment will do as the present.
        check::can_run(&self.message, Timestamp::default())
    }

    /// Applies [`Timing::with_either_day`] to the schedule's timing.
    #[doc(hidden)]
    pub fn with_either_day(self) -> Self {
        Self { timing: self.timing.with_either_day(), ..self }
    }

    /// Runs the checks that need no broker, except those of the timing.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        check::queue(&self.queue)?;
        check::message(&self.message)?;
        let fault = if self.message.id.is_some() {
            "a schedule's message takes no `id`, since each run needs its own; leave it out"
        } else if matches!(self.message.due, Some(Due::At(_))) {
            "a schedule's message takes no `deliver_at`; leave it out, or use `delay`"
        } else if self.max_runs == Limit::Finite(0) {
            "`max_runs` is 0; use 1 or more, or leave it out for no limit"
        } else if self.message.body.len() > MAX_BODY_BYTES {
            return Err(check::too_large("a schedule's body is 1 MiB at most; send less".into()));
        } else {
            return Ok(());
        };
        Err(Error::invalid(fault))
    }
}

/// A schedule, as it was when it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Schedule {
    /// The schedule's name.
    pub name: String,
    /// When the schedule runs.
    pub timing: Timing,
    /// The queue that the schedule sends to.
    pub queue: String,
    /// The message that each run sends.
    pub message: NewMessage,
    /// Whether the schedule is paused. A paused schedule skips its runs.
    pub paused: bool,
    /// The schedule stops when [`Schedule::runs`] reaches this.
    pub max_runs: Limit<u64>,
    /// How many messages the schedule has sent.
    pub runs: u64,
    /// The next ten runs. There are none while the schedule is paused, or once it has ended.
    pub next_runs: Vec<Timestamp>,
    /// The last twenty runs, newest first.
    pub history: Vec<Run>,
    /// Why the run that is due could not be sent, or why the schedule cannot be read.
    pub last_error: Option<String>,
}

/// One run of a schedule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Run {
    /// The time that the schedule named.
    pub due_at: Timestamp,
    /// When the message was sent.
    pub sent_at: Timestamp,
    /// The message's id.
    pub id: String,
}
