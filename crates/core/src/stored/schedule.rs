//! A schedule as an engine stores it. A schedule that cannot be read is kept unchanged, reports
//! why, and never runs.

use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use super::plan::StoredPlan;
use crate::check::{cut, quote};
use crate::export::Output;
use crate::{Error, ErrorCode, NewSchedule, Progress, Result, Schedule, Timestamp, Timing};

/// A schedule's plan or its progress, or else the stored text if that cannot be read.
pub type Part<T> = Result<Arc<T>, Arc<Unreadable>>;

pub struct Unreadable {
    text: String,
    cause: String,
}

/// A stored schedule. Clones are cheap, so that its coming runs can be worked out outside a lock.
#[derive(Clone)]
pub struct StoredSchedule {
    pub name: String,
    pub plan: Part<NewSchedule>,
    pub progress: Part<Progress>,
}

pub fn plan_json(plan: &NewSchedule) -> String {
    serde_json::to_string(&StoredPlan::new(plan.clone())).expect("a plan has only text keys")
}

pub fn progress_json(progress: &Progress) -> String {
    serde_json::to_string(progress).expect("a progress has only text keys")
}

fn part<T>(text: &str, read: Result<T, String>) -> Part<T> {
    read.map(Arc::new).map_err(|cause| Unreadable { text: text.into(), cause: cut(&cause) }.into())
}

/// Returns a plan or a progress as JSON, or what is stored in its place if it cannot be read.
fn as_json(part: &Part<impl Serialize>) -> Value {
    match part {
        Ok(read) => serde_json::json!(**read),
        Err(stored) => stored.text.parse().unwrap_or_else(|_| stored.text.as_str().into()),
    }
}

impl StoredSchedule {
    pub fn read(name: &str, plan: &str, progress: &str) -> Self {
        Self {
            name: name.into(),
            plan: Self::read_plan(plan),
            progress: Self::read_progress(progress),
        }
    }

    pub fn read_plan(json: &str) -> Part<NewSchedule> {
        let stored = serde_json::from_str(json).map_err(|error| error.to_string());
        part(json, stored.and_then(StoredPlan::read))
    }

    pub fn read_progress(json: &str) -> Part<Progress> {
        part(json, serde_json::from_str(json).map_err(|error| error.to_string()))
    }

    /// Returns the plan and the progress, or an error if either cannot be read.
    pub fn parts(&self) -> Result<(&NewSchedule, &Progress)> {
        match (&self.plan, &self.progress) {
            (Ok(plan), Ok(progress)) => Ok((plan, progress)),
            (Err(unreadable), _) | (_, Err(unreadable)) => {
                let message = format!(
                    "schedule {} does not run, since this release cannot read it ({}); upgrade millpond, \
                     or set the schedule again",
                    quote(&self.name),
                    unreadable.cause
                );
                Err(Error::new(ErrorCode::Storage, message))
            }
        }
    }

    /// Returns the progress after `plan` replaces `old`, even if `old` cannot be read.
    pub fn progress_under(plan: &NewSchedule, old: Option<&Self>, now: Timestamp) -> Progress {
        let progress = old.and_then(|old| old.progress.as_deref().ok()).cloned();
        progress.unwrap_or_default().set(old.and_then(|old| old.plan.as_deref().ok()), plan, now)
    }

    pub fn describe(&self, now: Timestamp) -> Schedule {
        let error = match self.parts() {
            Ok((plan, progress)) => return progress.clone().describe(&self.name, plan, now),
            Err(error) => error,
        };
        // Take what can be read from the raw JSON: the queue decides who may see the schedule, and
        // the cron expression helps to recognize it.
        let json = as_json(&self.plan);
        let text = |field: &str| json[field].as_str().unwrap_or_default();
        let outline = NewSchedule::new(
            Timing::cron(text("cron")).timezone(text("timezone")),
            text("queue"),
            "",
        );
        let mut progress = self.progress.as_deref().cloned().unwrap_or_default();
        progress.next_run = None;
        let known = progress.describe(&self.name, self.plan.as_deref().unwrap_or(&outline), now);
        Schedule { last_error: Some(error.to_string()), ..known }
    }

    pub fn export(self, output: &mut Output) {
        match self.parts() {
            Ok((plan, progress)) => {
                output.schedule(self.name.clone(), plan.clone(), progress.clone())
            }
            Err(_) => {
                output.unreadable_schedule(&self.name, as_json(&self.plan), as_json(&self.progress))
            }
        }
    }
}
