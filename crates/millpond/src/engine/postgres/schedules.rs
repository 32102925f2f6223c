//! Schedules' rows, and running those that are due.

use std::collections::HashMap;
use std::time::Duration;

use millpond_core::Progress;
use millpond_core::check::quote;
use millpond_core::internal::*;
use millpond_core::stored::{StoredSchedule, plan_json, progress_json};
use tokio_postgres::Row;

use super::Database;
use super::columns::{self, CommitColumns};
use super::send::COMMIT;
use super::statement::{Failure, Kind, LOCK_TIMEOUT, LockTimeout, Parameters, value};
use crate::{NewSchedule, Result, Schedule, Timestamp};

/// The columns of a [`ScheduleRow`].
pub const SCHEDULE: &str = "name, revision, plan, progress, millpond._now()";
/// An SQL expression whose value changes with any write to a schedule's row, even one by hand.
const ROW_VERSION: &str = "xmin::text || ' ' || name";
/// The placeholder in a run's history for the id that the run's message is about to get.
const NEW_ID: &str = "@id";

/// A schedule as it was read, and the database's time then.
pub struct ScheduleRow {
    pub schedule: StoredSchedule,
    pub revision: i64,
    now: Timestamp,
}

impl ScheduleRow {
    pub fn new(row: &Row) -> Self {
        let schedule = StoredSchedule::read(row.get(0), row.get(2), row.get(3));
        Self { schedule, revision: row.get(1), now: columns::time(row.get(4)) }
    }

    pub fn describe(&self) -> Schedule {
        self.schedule.describe(self.now)
    }
}

/// Runs the schedules that are due, and reviews those that were planned under a wrong clock.
#[derive(Default)]
pub struct Runner {
    /// The row versions of the schedules that this release cannot read, by name. They stay due,
    /// since a broker of a later release may be able to run them.
    unreadable: HashMap<String, String>,
    /// How many schedules the current review has planned again, and the name of the first.
    replanned: Option<(usize, String)>,
}

impl Runner {
    /// Runs a batch of due schedules. Returns how long it is until the next run, if that is known.
    pub async fn run_due(&mut self, database: &Database) -> Result<Option<Duration>> {
        let has_more_to_review = self.review(database).await?;
        let due = format!(
            "select {SCHEDULE}, {ROW_VERSION} from millpond.schedules
             where due_at <= (select millpond._now()) and {ROW_VERSION} <> all($1) order by due_at limit 32"
        );
        let mut has_failed = false;
        for row in database.pool.run(&due, &[&self.unreadable_versions()]).await? {
            let read = ScheduleRow::new(&row);
            let name = &read.schedule.name;
            match read.schedule.parts() {
                Ok((plan, progress)) => match database.run_schedule(&read, plan, progress).await {
                    Ok(()) => {}
                    Err(Failure { kind: Kind::Unknown, error }) => return Err(error),
                    Err(Failure { error, .. }) => {
                        tracing::error!("schedule {} cannot run for now: {error}", quote(name));
                        has_failed = true;
                    }
                },
                Err(error) => {
                    tracing::error!("{error}");
                    self.unreadable.insert(name.clone(), row.get(5));
                }
            }
        }
        if has_failed {
            // The schedule that failed is still due, and must not be tried again at once.
            return Ok(None);
        } else if has_more_to_review {
            return Ok(Some(Duration::ZERO));
        }
        let next = format!(
            "select min(due_at) - millpond._now() from millpond.schedules where {ROW_VERSION} <> all($1)"
        );
        let wait: Option<i64> =
            value(&database.pool.run(&next, &[&self.unreadable_versions()]).await?)?;
        Ok(wait.map(|wait| Duration::from_millis(wait.max(0) as u64)))
    }

    /// Reviews a batch of the schedules that were planned while the clock was far ahead, or at an
    /// unknown time, and plans them again if needed. Returns whether there were any.
    async fn review(&mut self, database: &Database) -> Result<bool> {
        let ahead = format!(
            "select {SCHEDULE}, {ROW_VERSION} from millpond.schedules
             where planned_at > (select millpond._now() + $2) and {ROW_VERSION} <> all($1)
             order by planned_at desc limit 32"
        );
        let step = columns::millis(Progress::LONGEST_WAITED_STEP);
        let rows = database.pool.run(&ahead, &[&self.unreadable_versions(), &step]).await?;
        for row in &rows {
            let ScheduleRow { schedule, revision, now } = ScheduleRow::new(row);
            let (plan, old) = match schedule.parts() {
                Ok(parts) => parts,
                Err(error) => {
                    tracing::error!("{error}");
                    self.unreadable.insert(schedule.name, row.get(5));
                    continue;
                }
            };
            let replanned = old.replanned(plan, now);
            let new = replanned.as_ref().unwrap_or(old);
            let saved =
                database.save(&schedule.name, Some(revision), new.next_run, None, new, Some(now));
            if saved.await? && replanned.is_some() {
                self.replanned.get_or_insert((0, schedule.name)).0 += 1;
            }
        }
        if let Some((count, name)) = self.replanned.take_if(|_| rows.is_empty()) {
            tracing::warn!("{}", Progress::replanning_warning(count, &name));
        }
        Ok(!rows.is_empty())
    }

    fn unreadable_versions(&self) -> Vec<String> {
        self.unreadable.values().cloned().collect()
    }
}

impl Database {
    /// Makes or skips the run that is due, unless another broker was first. If the send is refused,
    /// it records that and sets a time to retry.
    async fn run_schedule(
        &self,
        read: &ScheduleRow,
        plan: &NewSchedule,
        progress: &Progress,
    ) -> Result<(), Failure> {
        let ScheduleRow { schedule: StoredSchedule { name, .. }, revision, now } = read;
        let (progress, due) = if self.unfinished_run(plan, progress).await?.is_some() {
            let skipped = progress.clone().skipped(plan, *now);
            let due = skipped.next_run;
            (skipped, due)
        } else {
            let ran = |id| progress.clone().ran(plan, id, *now);
            match self.send_run(read, plan, ran, LockTimeout::BRIEF).await {
                Ok(_) | Err(Failure { kind: Kind::Changed, .. }) => return Ok(()),
                Err(failure @ Failure { kind: Kind::Unknown, .. }) => return Err(failure),
                Err(refusal) => {
                    (progress.clone().refused(&refusal.error), Some(*now + Progress::RETRY_DELAY))
                }
            }
        };
        self.save(name, Some(*revision), due, None, &progress, Some(*now)).await.map(drop)
    }

    /// Runs a schedule now, whatever its times. Returns `None` if it has changed since it was read.
    pub(super) async fn run_schedule_now(&self, read: &ScheduleRow) -> Result<Option<Schedule>> {
        let (plan, progress) = read.schedule.parts()?;
        if let Some(id) = self.unfinished_run(plan, progress).await? {
            return Err(Progress::would_overlap(id));
        }
        let ran = |id| progress.clone().ran_by_request(plan, id, read.now);
        match self.send_run(read, plan, ran, LockTimeout::FULL).await {
            Err(Failure { kind: Kind::Changed, .. }) => Ok(None),
            id => Ok(Some(ran(id?).describe(&read.schedule.name, plan, read.now))),
        }
    }

    /// Returns the id of a schedule's last job, if that is unfinished and the next must not overlap.
    async fn unfinished_run<'a>(
        &self,
        plan: &NewSchedule,
        progress: &'a Progress,
    ) -> Result<Option<&'a str>, Failure> {
        let Some(id) = progress.job_to_wait_for(plan) else { return Ok(None) };
        let sql = "select millpond._call_has_ended($1, $2)";
        let has_ended: bool = value(&self.pool.run(sql, &[&plan.queue(), &id]).await?)?;
        Ok((!has_ended).then_some(id))
    }

    /// Sends a schedule's message, and in the same statement stores the progress that `ran` makes of
    /// the message's id. Returns that id. It fails if the schedule has changed since it was read.
    async fn send_run(
        &self,
        read: &ScheduleRow,
        plan: &NewSchedule,
        ran: impl Fn(String) -> Progress,
        lock_timeout: LockTimeout,
    ) -> Result<String, Failure> {
        let ScheduleRow { schedule: StoredSchedule { name, .. }, revision, now } = read;
        let commits = [plan.commit()];
        let ran = ran(NEW_ID.into());
        let sql = format!(
            "select id, millpond._call_save_schedule($1, $27, $28, $29, null,
                 replace($30, '{NEW_ID}', id), $31) from ({COMMIT}) sent"
        );
        let (next, ran, now) = (due_at(ran.next_run), progress_json(&ran), due_at(Some(*now)));
        let columns = CommitColumns::new(&commits);
        let more: &Parameters = &[name, revision, &next, &ran, &now];
        Ok(value(&self.store(&commits, &columns, lock_timeout, &sql, more).await?)?)
    }

    /// Writes a schedule. Returns false if it is no longer at `revision`, where `None` means
    /// missing.
    pub(super) async fn save(
        &self,
        name: &str,
        revision: Option<i64>,
        due: Option<Timestamp>,
        plan: Option<&NewSchedule>,
        progress: &Progress,
        planned_at: Option<Timestamp>,
    ) -> Result<bool, Failure> {
        let sql = "select millpond._call_save_schedule($1, $2, $3, $4, $5, $6, $7)";
        let due = due_at(due);
        let plan = plan.map(plan_json);
        let progress = progress_json(progress);
        match self
            .pool
            .run(
                sql,
                &[LOCK_TIMEOUT, &name, &revision, &due, &plan, &progress, &due_at(planned_at)],
            )
            .await
        {
            Err(Failure { kind: Kind::Changed, .. }) => Ok(false),
            saved => saved.map(|_| true),
        }
    }
}

fn due_at(time: Option<Timestamp>) -> Option<i64> {
    time.map(|time| time.unix_millis() as i64)
}
