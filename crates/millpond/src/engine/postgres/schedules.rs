//! Schedules' rows, and running those that are due.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use millpond_core::Progress;
use millpond_core::check::quote;
use millpond_core::internal::*;
use millpond_core::stored::{StoredSchedule, plan_json, progress_json};
use tokio_postgres::Row;

use super::Database;
use super::allowance::{Allowance, LARGE_BYTES, LOCK_TIMEOUT};
use super::batcher::Batch;
use super::columns::{self, CommitColumns};
use super::send::{COMMIT, Sending};
use super::statement::{Failure, Kind, Parameters, value};
use crate::{Commit, Error, NewSchedule, Result, Schedule, Timestamp};

/// The columns of a [`ScheduleRow`].
pub const SCHEDULE: &str = "name, revision, plan, progress, millpond._now()";
/// An SQL expression whose value changes with any write to a schedule's row, even one by hand.
const ROW_VERSION: &str = "xmin::text || ' ' || name";
/// The placeholder in a run's history for the id that the run's message is about to get.
/// `_call_save_runs` replaces it.
const NEW_ID: &str = "@id";
/// The most schedules that run in one statement.
const MOST_RUNS: usize = 250;
/// How long due runs are tried while they are locked out. That is short, since later runs wait.
const RUN_PATIENCE: Duration = Duration::from_millis(100);
/// After this time the due schedules are read again, since other brokers may have run them.
const LONGEST_ROUND: Duration = Duration::from_secs(5);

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

/// A schedule that is to run, with the parts of its row.
#[derive(Clone, Copy)]
struct Due<'a> {
    read: &'a ScheduleRow,
    plan: &'a NewSchedule,
    progress: &'a Progress,
}

/// What a schedule is about to do.
struct Run<'a> {
    due: Due<'a>,
    /// Whether the schedule sends its job. If not, it skips this run.
    sends: bool,
    /// The schedule's progress after this run, with [`NEW_ID`] in place of the new job's id.
    progress: Progress,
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
            "select {SCHEDULE}, version from (
                 select *, sum(octet_length(plan)) over (rows unbounded preceding) - octet_length(plan) bytes_before
                 from (select *, {ROW_VERSION} as version from millpond.schedules
                     where due_at <= (select millpond._now()) and {ROW_VERSION} <> all($1)
                     order by due_at limit {MOST_RUNS}) due
             ) sized where bytes_before < {LARGE_BYTES}"
        );
        let rows = database.pool.run(&due, &[&self.unreadable_versions()]).await?;
        let reads: Vec<_> = rows.iter().map(ScheduleRow::new).collect();
        let mut readable = Vec::new();
        for (read, row) in reads.iter().zip(&rows) {
            match read.schedule.parts() {
                Ok((plan, progress)) => readable.push(Due { read, plan, progress }),
                Err(error) => {
                    tracing::error!("{error}");
                    self.unreadable.insert(read.schedule.name.clone(), row.get(5));
                }
            }
        }
        let has_failed = !readable.is_empty() && !database.run_all(&readable).await?;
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
    /// Makes or skips the runs that are due, unless another broker was first. Returns false if one
    /// has failed, and is still due.
    async fn run_all(&self, all: &[Due<'_>]) -> Result<bool> {
        let unfinished = self.unfinished_runs(all).await?;
        let runs = all.iter().zip(unfinished).map(|(&due, unfinished)| {
            let Due { read, plan, progress } = due;
            let progress = match unfinished {
                Some(_) => progress.clone().skipped(plan, read.now),
                None => progress.clone().ran(plan, NEW_ID.into(), read.now),
            };
            Run { due, sends: unfinished.is_none(), progress }
        });
        let runs: Vec<_> = runs.collect();
        let mut is_done = true;
        // If a send is refused, its batch runs in halves until that send is alone.
        let mut batches = vec![&runs[..]];
        let began = Instant::now();
        while let Some(batch) = batches.pop().filter(|_| began.elapsed() < LONGEST_ROUND) {
            match (self.make_runs(batch, RUN_PATIENCE).await, batch) {
                (Ok(_), _) => {}
                // Another broker has mostly made the other runs too, so read them all again.
                (Err(Failure { kind: Kind::Changed, .. }), _) => break,
                (Err(Failure { kind: Kind::Unknown, error }), _) => return Err(error),
                (Err(refusal), [run]) => is_done &= self.put_off(run.due, &refusal.error).await?,
                (Err(_), _) => {
                    let (first, second) = batch.split_at(batch.len() / 2);
                    batches.extend([second, first]);
                }
            }
        }
        Ok(is_done)
    }

    /// Records that a schedule's send was refused, and sets a time to retry. Returns whether it could.
    async fn put_off(&self, Due { read, progress, .. }: Due<'_>, refusal: &Error) -> Result<bool> {
        let ScheduleRow { schedule: StoredSchedule { name, .. }, revision, now } = read;
        let (progress, due) = (progress.clone().refused(refusal), *now + Progress::RETRY_DELAY);
        match self.save(name, Some(*revision), Some(due), None, &progress, Some(*now)).await {
            Ok(_) => Ok(true),
            Err(Failure { kind: Kind::Unknown, error }) => Err(error),
            Err(Failure { error, .. }) => {
                tracing::error!("schedule {} cannot run for now: {error}", quote(name));
                Ok(false)
            }
        }
    }

    /// Runs a schedule now, whatever its times. Returns `None` if it has changed since it was read.
    pub(super) async fn run_schedule_now(&self, read: &ScheduleRow) -> Result<Option<Schedule>> {
        let (plan, progress) = read.schedule.parts()?;
        let due = Due { read, plan, progress };
        if let [Some(id)] = self.unfinished_runs(&[due]).await?[..] {
            return Err(Progress::would_overlap(id));
        }
        let ran = |id| progress.clone().ran_by_request(plan, id, read.now);
        let run = Run { due, sends: true, progress: ran(NEW_ID.into()) };
        match self.make_runs(&[run], Allowance::USUAL.patience).await {
            Err(Failure { kind: Kind::Changed, .. }) => Ok(None),
            ids => Ok(ids?.pop().map(|id| ran(id).describe(&read.schedule.name, plan, read.now))),
        }
    }

    /// Returns the id of each schedule's last job, if that is unfinished and the next must not
    /// overlap it.
    async fn unfinished_runs<'a>(&self, all: &[Due<'a>]) -> Result<Vec<Option<&'a str>>> {
        let mut awaited: Vec<_> =
            all.iter().map(|due| due.progress.job_to_wait_for(due.plan)).collect();
        let jobs =
            all.iter().zip(&awaited).filter_map(|(due, id)| Some((due.plan.queue(), (*id)?)));
        let (queues, ids): (Vec<_>, Vec<_>) = jobs.unzip();
        if !ids.is_empty() {
            let sql = "select millpond._call_have_ended($1, $2)";
            let have_ended: Vec<bool> = value(&self.pool.run(sql, &[&queues, &ids]).await?)?;
            for (id, has_ended) in awaited.iter_mut().filter(|id| id.is_some()).zip(have_ended) {
                id.take_if(|_| has_ended);
            }
        }
        Ok(awaited)
    }

    /// Sends the jobs of these runs, and stores the schedules' progress in the same statement.
    /// Returns the jobs' ids. It fails if a schedule has changed since it was read.
    async fn make_runs(
        &self,
        runs: &[Run<'_>],
        patience: Duration,
    ) -> Result<Vec<String>, Failure> {
        let commits: Vec<Commit> =
            runs.iter().filter(|run| run.sends).map(|run| run.due.plan.commit()).collect();
        let columns = CommitColumns::new(&commits);
        let mut places = columns.as_given(1..).into_iter();
        let rows = runs.iter().map(|Run { due: Due { read, .. }, sends, progress }| {
            let place: Option<i32> = if *sends { places.next() } else { None };
            let (next, now) = (due_at(progress.next_run), due_at(Some(read.now)));
            (&*read.schedule.name, read.revision, next, progress_json(progress), now, place)
        });
        let (names, revisions, dues, progresses, nows, places): (
            Vec<_>,
            Vec<_>,
            Vec<_>,
            Vec<_>,
            Vec<_>,
            Vec<_>,
        ) = rows.collect();
        let sql = format!(
            "select case when millpond._call_claim_runs($1, $28, $29) then
             millpond._call_save_runs($28, $29, $30, $31, $32, $33, array(select id from ({COMMIT}) sent)) end"
        );
        let more: &Parameters = &[&names, &revisions, &dues, &progresses, &nows, &places];
        let allowance =
            Allowance::of(commits.iter().map(Sending::size).sum()).with_patience(patience);
        Ok(value(&self.store(&commits, &columns, allowance, &sql, more).await?)?)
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
