//! A schedule's progress, and the rules for updating it. Every engine stores the progress as JSON,
//! so the rules of [`crate::stored`] apply to its fields.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{NewSchedule, Overlap, PREVIEW, Run, Schedule};
use crate::internal::*;
use crate::{Error, ErrorCode, Limit, Timestamp};

const HISTORY: usize = 20;

/// A schedule's next run and its past runs. Since the next run is stored, one that falls due while
/// no broker is running is made up for, once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Progress {
    /// When the next run is due. It is `None` while the schedule is paused, and once it has ended.
    pub next_run: Option<Timestamp>,
    paused: bool,
    runs: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    skipped: u64,
    history: Vec<PastRun>,
    last_error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PastRun {
    due_at: Timestamp,
    sent_at: Timestamp,
    id: String,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Progress {
    /// How long to wait before trying a run again, after its message could not be sent.
    pub const RETRY_DELAY: Duration = Duration::from_secs(1);
    /// If the clock is set back by up to this much, a schedule keeps its next run, so that no time
    /// runs twice. If by more, the old clock is taken to have been wrong, and it plans from now.
    pub const LONGEST_WAITED_STEP: Duration = Duration::from_hours(1);

    /// Returns the progress after `plan` replaces `old`. Setting a schedule again with the same
    /// timing, as a program does each time that it starts, loses no run that is due.
    pub fn set(mut self, old: Option<&NewSchedule>, plan: &NewSchedule, now: Timestamp) -> Self {
        self.next_run.take_if(|_| old.is_none_or(|old| old.parts().timing != plan.parts().timing));
        self.paused = plan.parts().paused.unwrap_or(self.paused);
        self.last_error = None;
        self.planned(plan, now)
    }

    /// Returns the progress after a pause or a resume. Resuming a schedule that has reached its
    /// `max_runs` starts a new count.
    pub fn set_paused(mut self, plan: &NewSchedule, paused: bool, now: Timestamp) -> Self {
        if !paused && self.runs_left(plan) == 0 {
            self.runs = 0;
        }
        Self { paused, ..self }.planned(plan, now)
    }

    /// Returns the progress after the run that was due has sent the message `id`.
    pub fn ran(mut self, plan: &NewSchedule, id: String, now: Timestamp) -> Self {
        let due_at = self.next_run.take().unwrap_or(now);
        self.with_run(PastRun { due_at, sent_at: now, id }).planned(plan, now)
    }

    /// Returns the progress after a run that a caller asked for has sent the message `id`.
    pub fn ran_by_request(self, plan: &NewSchedule, id: String, now: Timestamp) -> Self {
        self.with_run(PastRun { due_at: now, sent_at: now, id }).planned(plan, now)
    }

    fn with_run(mut self, run: PastRun) -> Self {
        self.history.insert(0, run);
        self.history.truncate(HISTORY);
        Self { runs: self.runs + 1, last_error: None, ..self }
    }

    /// Returns the id of the job that has to be finished before the next run is sent, if any.
    pub fn job_to_wait_for(&self, plan: &NewSchedule) -> Option<&str> {
        let last = self.history.first().filter(|_| plan.parts().overlap == Overlap::Skip);
        last.map(|run| &*run.id)
    }

    /// Returns the progress after the run that was due has been skipped, so as not to overlap.
    pub fn skipped(self, plan: &NewSchedule, now: Timestamp) -> Self {
        Self { next_run: None, skipped: self.skipped + 1, last_error: None, ..self }
            .planned(plan, now)
    }

    /// Returns the error for a run that a caller asked for, and that would overlap the job `id`.
    pub fn would_overlap(id: &str) -> Error {
        let message = format!(
            "the schedule skips overlapping runs, and its last job, {id}, is unfinished; wait for \
             that job, or cancel it"
        );
        Error::new(ErrorCode::InUse, message)
    }

    /// Returns the progress after the run that was due could not be sent. The run stays due.
    pub fn refused(self, error: &Error) -> Self {
        Self { last_error: Some(crate::check::cut(&error.to_string())), ..self }
    }

    /// Checks a progress that comes from an export. The space that is reserved for recording a run
    /// assumes these limits on the history's length and on its ids.
    pub fn check(&self) -> Result<(), Error> {
        let is_generated =
            |run: &PastRun| uuid::Uuid::try_parse(&run.id).is_ok() && run.id.len() == 36;
        if self.history.len() > HISTORY
            || !self.history.iter().all(is_generated)
            || self.runs.max(self.skipped) > crate::check::MAX_COUNT
        {
            return Err(Error::invalid("the schedule's `progress` is not one that millpond wrote"));
        }
        Ok(())
    }

    /// Plans the next run again if the clock has stepped far back since it was planned, since the
    /// schedule would otherwise skip times that are still to come. Returns `None` if there is no
    /// need.
    pub fn replanned(&self, plan: &NewSchedule, now: Timestamp) -> Option<Self> {
        let is_live = !self.paused && self.runs_left(plan) > 0;
        (is_live && self.is_stranded(plan, now)).then(|| {
            let next_run = plan.parts().timing.following(now, 1).pop();
            Self { next_run, last_error: None, ..self.clone() }
        })
    }

    /// Returns the warning to log when `count` schedules, among them `name`, have been
    /// [`Self::replanned`].
    pub fn replanning_warning(count: usize, name: &str) -> String {
        format!(
            "the clock has stepped back by over an hour; {count} of the schedules, such as {}, go on from \
             the present, and may repeat times that they ran while the clock was ahead",
            crate::check::quote(name)
        )
    }

    /// Returns whether waiting for `next_run` would skip a run that is more than
    /// [`Self::LONGEST_WAITED_STEP`] from now, as happens after a long step back of the clock.
    fn is_stranded(&self, plan: &NewSchedule, now: Timestamp) -> bool {
        let horizon = now + Self::LONGEST_WAITED_STEP;
        let next_run = self.next_run.unwrap_or(Timestamp::NEVER);
        next_run > horizon
            && plan.parts().timing.following(horizon, 1).pop().is_some_and(|run| run < next_run)
    }

    /// Fills in `next_run`, or clears it if the schedule is paused or has reached its `max_runs`.
    fn planned(mut self, plan: &NewSchedule, now: Timestamp) -> Self {
        if self.paused || self.runs_left(plan) == 0 {
            return Self { next_run: None, last_error: None, ..self };
        }
        if self.next_run.is_some() && self.is_stranded(plan, now) {
            self.next_run = None;
        }
        // If the clock was set back, the last run may lie in the future. Plan from that run so that
        // no time runs twice, unless it is more than `LONGEST_WAITED_STEP` ahead.
        let last_run = self.history.first().map(|last| last.sent_at);
        let last_run = last_run.filter(|time| *time <= now + Self::LONGEST_WAITED_STEP);
        let after = last_run.map_or(now, |time| time.max(now));
        Self {
            next_run: self.next_run.or_else(|| plan.parts().timing.following(after, 1).pop()),
            ..self
        }
    }

    fn runs_left(&self, plan: &NewSchedule) -> u64 {
        match plan.parts().max_runs {
            Limit::Finite(most) => most.saturating_sub(self.runs),
            Limit::Unlimited => u64::MAX,
        }
    }

    pub fn describe(self, name: &str, plan: &NewSchedule, now: Timestamp) -> Schedule {
        let later = (self.runs_left(plan).min(PREVIEW as u64) as usize).saturating_sub(1);
        let next_runs = self.next_run.map_or(Vec::new(), |next| {
            [vec![next], plan.parts().timing.following(next.max(now), later)].concat()
        });
        let ScheduleParts { timing, queue, message, max_runs, overlap, .. } = plan.parts().clone();
        let name = name.into();
        let Self { paused, runs, skipped, history, last_error, .. } = self;
        let history = history
            .into_iter()
            .map(|PastRun { due_at, sent_at, id }| Run { due_at, sent_at, id })
            .collect();
        Schedule {
            name,
            timing,
            queue,
            message,
            paused,
            max_runs,
            runs,
            overlap,
            skipped,
            next_runs,
            history,
            last_error,
        }
    }

    pub fn not_found(name: &str) -> Error {
        Error::new(ErrorCode::NotFound, format!("there is no schedule {name:?}"))
    }
}
