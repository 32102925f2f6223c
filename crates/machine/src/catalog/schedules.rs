//! Keeps schedules, and runs them. A run and the message that it sends are one batch.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use millpond_core::internal::*;
use millpond_core::stored::{Part, StoredSchedule, plan_json, progress_json};
use millpond_core::{Caps, Error, NewSchedule, Page, Progress, Result, Timestamp};

use super::schemas::ScheduleCheck;
use crate::journal::Purpose;
use crate::journal::record::{Location, Placement, Record, ScheduleRecord, bound};
use crate::{Context, Machine};

/// The most runs in one step. It is small, since each run has to work out its next time.
const RUNS_PER_STEP: usize = 16;

#[derive(Default)]
pub struct Schedules {
    by_name: BTreeMap<String, ScheduleState>,
    timers: BTreeSet<(Timestamp, String)>,
    /// The latest clock reading under which a schedule's next run may have been worked out. A clock
    /// far behind it has been set back. It is `None` after a replay, until the clock is first
    /// checked.
    planned_by: Option<Timestamp>,
    review: Option<Review>,
    warning: Option<String>,
}

/// The progress of a pass through all schedules, which plans again those that were planned while
/// the clock was far ahead.
struct Review {
    next_step: Timestamp,
    /// The name of the last schedule that the pass has checked.
    after: Option<String>,
    replanned: usize,
    /// The name of a schedule that was planned again, for the warning.
    example: String,
}

/// One schedule. The plan and the progress are a record each, so that a run does not write the plan
/// again.
#[derive(Default)]
struct ScheduleState {
    /// The plan. Compaction can move the plan behind the progress or the reverse, so either can be
    /// `None` during a replay.
    plan: Option<Part<NewSchedule>>,
    plan_placement: Placement,
    progress: Option<Part<Progress>>,
    progress_placement: Placement,
    timer: Option<Timestamp>,
    check: Option<Arc<ScheduleCheck>>,
}

impl Schedules {
    pub fn next_run(&self) -> Option<Timestamp> {
        let run = self.timers.first().map(|(time, _)| *time);
        run.into_iter().chain(self.review.as_ref().map(|review| review.next_step)).min()
    }

    pub fn is_live(&self, record: &ScheduleRecord, at: Location) -> bool {
        let placement = match *record {
            ScheduleRecord::Plan { name, .. } => self.by_name.get(name).map(|s| s.plan_placement),
            ScheduleRecord::Progress { name, .. } => {
                self.by_name.get(name).map(|state| state.progress_placement)
            }
            ScheduleRecord::Deleted { .. } => None,
        };
        placement.is_some_and(|placement| placement.location == at)
    }

    fn start_review(&mut self) {
        self.review = Some(Review {
            next_step: Timestamp::default(),
            after: None,
            replanned: 0,
            example: String::new(),
        });
    }

    fn set_timer(&mut self, name: &str, time: Option<Timestamp>) {
        let Some(state) = self.by_name.get_mut(name) else { return };
        let time = time.filter(|_| matches!(state.plan, Some(Ok(_))));
        if let Some(old) = std::mem::replace(&mut state.timer, time) {
            self.timers.remove(&(old, name.into()));
        }
        self.timers.extend(time.map(|time| (time, name.into())));
    }
}

impl Machine {
    pub fn schedule(&self, name: &str) -> Result<StoredSchedule> {
        let state = self.schedules.by_name.get(name);
        let found = state.and_then(|state| Some((state.plan.clone()?, state.progress.clone())));
        let (plan, progress) = found.ok_or_else(|| Progress::not_found(name))?;
        // A repair can leave a plan without its progress.
        let progress = progress.unwrap_or_else(|| Ok(Default::default()));
        Ok(StoredSchedule { name: name.into(), plan, progress })
    }

    /// Returns an error for each schedule that this release cannot read.
    pub fn unreadable_schedules(&self) -> impl Iterator<Item = Error> {
        self.all_schedules(None).filter_map(|schedule| schedule.parts().err())
    }

    /// Returns the schedules after the name `after`, in the order of their names.
    pub(crate) fn all_schedules(
        &self,
        after: Option<&str>,
    ) -> impl Iterator<Item = StoredSchedule> {
        let from = (after.map_or(Unbounded, Excluded), Unbounded);
        let all = self.schedules.by_name.range::<str, _>(from);
        all.filter_map(|(name, _)| self.schedule(name).ok())
    }

    pub fn schedules(&self, after: Option<&str>, limit: usize) -> Page<StoredSchedule> {
        let all = self.all_schedules(after);
        let size = |schedule: &StoredSchedule| {
            schedule.plan.as_ref().map_or(0, |plan| plan.parts().message.parts().body.len())
        };
        Page::fill(all, limit, size, |schedule| schedule.name.clone())
    }

    /// Creates or replaces a schedule. Its message must have passed the checks of
    /// [`Machine::checks_for`].
    pub fn set_schedule(
        &mut self,
        cx: &mut Context,
        name: &str,
        plan: NewSchedule,
    ) -> Result<StoredSchedule> {
        self.watch_clock(cx.now);
        self.policy.allow(&plan.parts().queue)?;
        self.policy.check_size(&plan.parts().message)?;
        let progress =
            StoredSchedule::progress_under(&plan, self.schedule(name).ok().as_ref(), cx.now);
        self.write_schedule(cx, name, plan, progress)?;
        self.schedule(name)
    }

    /// Stores an imported schedule, unless there is one of that name.
    pub fn restore_schedule(
        &mut self,
        cx: &mut Context,
        name: &str,
        plan: NewSchedule,
        progress: Progress,
    ) -> Result<()> {
        if self.schedule(name).is_ok() {
            Ok(())
        } else {
            if progress.replanned(&plan, cx.now).is_some() {
                self.schedules.start_review();
            }
            self.write_schedule(cx, name, plan, progress)
        }
    }

    fn write_schedule(
        &mut self,
        cx: &mut Context,
        name: &str,
        plan: NewSchedule,
        progress: Progress,
    ) -> Result<()> {
        if !self.schedules.by_name.contains_key(name) {
            Caps::check("schedules", self.schedules.by_name.len() + 1, self.policy.caps.schedules)?;
        }
        let plan = plan_json(&plan);
        let progress = progress_json(&progress);
        let records = [
            Record::Schedule(ScheduleRecord::Plan { name, json: &plan }),
            Record::Schedule(ScheduleRecord::Progress { name, json: &progress }),
        ];
        cx.journal.reserve(records.iter().map(bound::exactly).sum(), Purpose::Grow)?;
        for record in records {
            self.emit(cx, record);
        }
        Ok(())
    }

    pub fn pause_schedule(
        &mut self,
        cx: &mut Context,
        name: &str,
        pause: bool,
    ) -> Result<StoredSchedule> {
        self.watch_clock(cx.now);
        let schedule = self.schedule(name)?;
        let (plan, progress) = schedule.parts()?;
        self.write_progress(cx, name, &progress.clone().set_paused(plan, pause, cx.now))?;
        self.schedule(name)
    }

    /// Deletes a schedule, and returns it as it was.
    pub fn delete_schedule(&mut self, cx: &mut Context, name: &str) -> Result<StoredSchedule> {
        let schedule = self.schedule(name)?;
        self.write(cx, Record::Schedule(ScheduleRecord::Deleted { name }), Purpose::Reclaim)?;
        Ok(schedule)
    }

    /// Starts a pass that plans schedules again, if the clock has been set far back. No timer would
    /// fire for that, so call this after a restart, and about every second while there
    /// [are schedules](Machine::has_schedules).
    pub fn watch_clock(&mut self, now: Timestamp) {
        let schedules = &mut self.schedules;
        match schedules.planned_by {
            Some(latest) if latest <= now + Progress::LONGEST_WAITED_STEP => {
                schedules.planned_by = Some(latest.max(now));
            }
            _ => {
                schedules.planned_by = Some(now);
                if !schedules.by_name.is_empty() {
                    schedules.start_review();
                }
            }
        }
    }

    pub fn has_schedules(&self) -> bool {
        !self.schedules.by_name.is_empty()
    }

    /// Takes the warning to log, if schedules have been planned again after a step of the clock.
    pub fn take_schedules_warning(&mut self) -> Option<String> {
        self.schedules.warning.take()
    }

    fn review_schedules(&mut self, cx: &mut Context) {
        let due = self.schedules.review.take_if(|review| review.next_step <= cx.now);
        let Some(mut review) = due else { return };
        let step: Vec<_> =
            self.all_schedules(review.after.as_deref()).take(RUNS_PER_STEP).collect();
        if step.is_empty() {
            let Review { replanned, example, .. } = review;
            self.schedules.warning =
                (replanned > 0).then(|| Progress::replanning_warning(replanned, &example));
            return;
        }
        for schedule in step {
            let parts = schedule.parts().ok();
            if let Some(progress) =
                parts.and_then(|(plan, progress)| progress.replanned(plan, cx.now))
            {
                if self.write_progress(cx, &schedule.name, &progress).is_err() {
                    review.next_step = cx.now + Progress::RETRY_DELAY;
                    break;
                }
                review.replanned += 1;
                review.example.clone_from(&schedule.name);
            } else if let Some((_, progress)) = parts {
                // If a run failed while the clock was ahead, the timer for its retry lies far in
                // the future. So reset the timer to the run's own time.
                self.schedules.set_timer(&schedule.name, progress.next_run);
            }
            review.after = Some(schedule.name);
        }
        self.schedules.review = Some(review);
    }

    /// Returns the schema checks that the next [`Machine::tick`] would have to make. Run them
    /// first, outside the lock.
    pub fn due_checks(&mut self, now: Timestamp) -> Vec<Arc<ScheduleCheck>> {
        let due = self.schedules.timers.iter().take(RUNS_PER_STEP).filter(|(time, _)| *time <= now);
        let names: Vec<_> = due.map(|(_, name)| name.clone()).collect();
        let checks = names.iter().filter_map(|name| self.check_of(name).ok().flatten());
        checks.filter(|check| !check.has_run()).collect()
    }

    fn check_of(&mut self, name: &str) -> Result<Option<Arc<ScheduleCheck>>> {
        let state = &self.schedules.by_name[name];
        let Some(Ok(plan)) = &state.plan else { return Ok(None) };
        let check = self.check_for(plan, state.check.clone())?;
        self.schedules.by_name.get_mut(name).expect("it was just read").check = check.clone();
        Ok(check)
    }

    pub(crate) fn run_schedules(&mut self, cx: &mut Context) {
        self.watch_clock(cx.now);
        self.review_schedules(cx);
        for _ in 0..RUNS_PER_STEP {
            let due = self.schedules.timers.first().filter(|(time, _)| *time <= cx.now);
            let Some(schedule) = due.and_then(|(_, name)| self.schedule(name).ok()) else { return };
            let (plan, progress) = schedule.parts().expect("only a readable schedule has a timer");
            if let Err(error) = self.run_schedule(cx, &schedule.name, plan, progress) {
                let refused = progress.clone().refused(&error);
                if refused != *progress {
                    // On a full disk there may be no room even to store the error.
                    let _ = self.write_progress(cx, &schedule.name, &refused);
                }
                self.schedules.set_timer(&schedule.name, Some(cx.now + Progress::RETRY_DELAY));
            }
        }
    }

    fn run_schedule(
        &mut self,
        cx: &mut Context,
        name: &str,
        plan: &NewSchedule,
        progress: &Progress,
    ) -> Result<()> {
        if self.unfinished_run(cx, plan, progress).is_some() {
            return self.write_progress(cx, name, &progress.clone().skipped(plan, cx.now));
        } else if let Some(check) = self.check_of(name)? {
            check.run()?;
        }
        self.send_run(cx, name, plan, |id, now| progress.clone().ran(plan, id, now))
    }

    /// Runs a schedule now, whatever its times. Its message must have
    /// passed the checks of [`Machine::checks_for`].
    pub fn run_schedule_now(&mut self, cx: &mut Context, name: &str) -> Result<StoredSchedule> {
        let schedule = self.schedule(name)?;
        let (plan, progress) = schedule.parts()?;
        if let Some(id) = self.unfinished_run(cx, plan, progress) {
            return Err(Progress::would_overlap(id));
        }
        self.send_run(cx, name, plan, |id, now| progress.clone().ran_by_request(plan, id, now))?;
        self.schedule(name)
    }

    /// Returns the id of a schedule's last job, if that is unfinished and the next must not overlap.
    fn unfinished_run<'a>(
        &mut self,
        cx: &mut Context,
        plan: &NewSchedule,
        progress: &'a Progress,
    ) -> Option<&'a str> {
        let id = progress.job_to_wait_for(plan)?;
        let queue = self.look_at(cx, plan.queue()).ok()?;
        (!self.entries[self.lookup(queue, id)?].state.is_finished()).then_some(id)
    }

    /// Sends a schedule's message, and in the same batch stores the progress that `ran` makes of the
    /// message's id and the time.
    fn send_run(
        &mut self,
        cx: &mut Context,
        name: &str,
        plan: &NewSchedule,
        ran: impl FnOnce(String, Timestamp) -> Progress,
    ) -> Result<()> {
        self.commit_with(cx, &plan.commit(), bound::PROGRESS, |machine, cx, sent| {
            let json = &progress_json(&ran(sent[0].id.clone(), cx.now));
            machine.emit(cx, Record::Schedule(ScheduleRecord::Progress { name, json }));
        })?;
        Ok(())
    }

    fn write_progress(&mut self, cx: &mut Context, name: &str, progress: &Progress) -> Result<()> {
        let record = ScheduleRecord::Progress { name, json: &progress_json(progress) };
        self.write(cx, Record::Schedule(record), Purpose::Drain)
    }

    pub(crate) fn apply_schedule_record(&mut self, record: ScheduleRecord, placement: Placement) {
        let schedules = &mut self.schedules;
        let (name, replaced) = match record {
            ScheduleRecord::Plan { name, json } => {
                let state = schedules.by_name.entry(name.into()).or_default();
                state.plan = Some(StoredSchedule::read_plan(json));
                (name, std::mem::replace(&mut state.plan_placement, placement))
            }
            ScheduleRecord::Progress { name, json } => {
                let state = schedules.by_name.entry(name.into()).or_default();
                state.progress = Some(StoredSchedule::read_progress(json));
                (name, std::mem::replace(&mut state.progress_placement, placement))
            }
            ScheduleRecord::Deleted { name } => {
                schedules.set_timer(name, None);
                let state = schedules.by_name.remove(name).unwrap_or_default();
                self.usage.subtract(state.plan_placement);
                return self.usage.subtract(state.progress_placement);
            }
        };
        let progress = schedules.by_name[name].progress.as_ref();
        schedules.set_timer(name, progress.and_then(|progress| progress.as_ref().ok()?.next_run));
        self.usage.add(placement);
        self.usage.subtract(replaced);
    }
}
