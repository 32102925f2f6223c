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

use crate::internal::*;
use crate::{Commit, Due, Error, Limit, NewMessage, Result, Timestamp, check};
pub use progress::Progress;
pub use timing::{Times, Timing, TimingInternals};

/// The largest body of a schedule's message. It is limited because the message stays in memory.
const MAX_BODY_BYTES: usize = 1 << 20;
/// How many coming runs a schedule shows.
pub const PREVIEW: usize = 10;

/// A schedule to create or replace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewSchedule(ScheduleParts);

/// The fields of a [`NewSchedule`]. Users only get its setters, while millpond's crates read these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScheduleParts {
    pub timing: Timing,
    pub queue: String,
    pub message: NewMessage,
    pub max_runs: Limit<u64>,
    pub paused: Option<bool>,
    pub overlap: Overlap,
}

/// What a schedule does when a run is due while the last one's job is unfinished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Overlap {
    /// The run is sent all the same.
    #[default]
    Allow,
    /// The run is skipped for good.
    Skip,
}

impl NewSchedule {
    /// Returns a schedule that sends `message` to `queue` at each of the times of `timing`.
    pub fn new(timing: Timing, queue: &str, message: impl Into<NewMessage>) -> Self {
        let queue = queue.into();
        let message = message.into();
        let (max_runs, overlap) = (Limit::Unlimited, Overlap::Allow);
        Self(ScheduleParts { timing, queue, message, max_runs, paused: None, overlap })
    }

    /// Says what to do when a run is due while the last one's job is unfinished.
    pub fn overlap(self, overlap: Overlap) -> Self {
        Self(ScheduleParts { overlap, ..self.0 })
    }

    /// Stops the schedule after this many runs.
    pub fn max_runs(self, max_runs: impl Into<Limit<u64>>) -> Self {
        Self(ScheduleParts { max_runs: max_runs.into(), ..self.0 })
    }

    /// Pauses or resumes the schedule. Without this, a new schedule runs, and an existing one stays
    /// as it is.
    pub fn paused(self, paused: bool) -> Self {
        Self(ScheduleParts { paused: Some(paused), ..self.0 })
    }
}

#[easy_ext::ext(NewScheduleInternals)]
pub impl NewSchedule {
    fn from_parts(parts: ScheduleParts) -> Self {
        Self(parts)
    }

    fn parts(&self) -> &ScheduleParts {
        &self.0
    }

    fn parts_mut(&mut self) -> &mut ScheduleParts {
        &mut self.0
    }

    fn into_parts(self) -> ScheduleParts {
        self.0
    }

    /// Returns the commit that one run makes.
    fn commit(&self) -> Commit {
        Commit::new().send(&self.0.queue, self.0.message.clone())
    }

    fn queue(&self) -> &str {
        &self.0.queue
    }

    fn timing(&self) -> &Timing {
        &self.0.timing
    }

    /// Refuses a schedule whose messages would expire before they fall due.
    fn check_can_run(&self) -> Result<()> {
        // A schedule's message has no `deliver_at`, so any moment will do as the present.
        check::can_run(&self.0.message, Timestamp::default())
    }

    /// Applies [`Timing::with_either_day`] to the schedule's timing.
    fn with_either_day(self) -> Self {
        Self(ScheduleParts { timing: self.0.timing.with_either_day(), ..self.0 })
    }

    /// Runs the checks that need no broker, except those of the timing.
    fn check(&self) -> Result<()> {
        check::queue(&self.0.queue)?;
        check::message(&self.0.message)?;
        let fault = if self.0.message.parts().id.is_some() {
            "a schedule's message takes no `id`, since each run needs its own; leave it out"
        } else if matches!(self.0.message.parts().due, Some(Due::At(_))) {
            "a schedule's message takes no `deliver_at`; leave it out, or use `delay`"
        } else if self.0.message.options().bundles().next().is_some() {
            "a schedule's message takes no `bundle` or `after`; have its job send the bundle"
        } else if self.0.max_runs == Limit::Finite(0) {
            "`max_runs` is 0; use 1 or more, or leave it out for no limit"
        } else if self.0.message.parts().body.len() > MAX_BODY_BYTES {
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
    /// What happens to a run that is due while the last one's job is unfinished.
    pub overlap: Overlap,
    /// How many runs were skipped for that reason.
    pub skipped: u64,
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
