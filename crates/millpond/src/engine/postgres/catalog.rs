//! Schedules and schemas.

use std::time::Duration;

use async_trait::async_trait;
use millpond_core::columns::{self, CommitColumns, stored};
use millpond_core::{NewSchema, Progress, Validator};
use tokio_postgres::Row;

use super::paging::{page, page_range};
use super::send::{COMMIT, naming};
use super::statement::{Failure, Kind, PATIENCE, Parameters, Patience, value};
use super::{Database, Postgres};
use crate::engine::{CatalogEngine, blocking};
use crate::{ErrorCode, NewSchedule, Page, Result, Schedule, Schema, Timestamp};

const SCHEDULE: &str = "name, revision, plan, progress, millpond._now()";
pub const SCHEMA: &str = "name, version, created_at, json";
const SAVE: &str = "select millpond._call_save_schedule($1, $2, $3, $4, $5)";
/// Stands in a run's history for the id that its message is about to get.
const NEW_ID: &str = "@id";

/// A schedule as it was read, and the database's time then.
struct Stored {
    name: String,
    revision: i64,
    plan: NewSchedule,
    progress: Progress,
    now: Timestamp,
}

impl Stored {
    fn from_row(row: &Row) -> Result<Self> {
        let (plan, progress) = (stored(row.get(2))?, stored(row.get(3))?);
        Ok(Self {
            name: row.get(0),
            revision: row.get(1),
            plan,
            progress,
            now: columns::time(row.get(4)),
        })
    }

    fn describe(self) -> Schedule {
        self.progress.describe(&self.name, &self.plan, self.now)
    }
}

fn due_at(time: Option<Timestamp>) -> Option<i64> {
    time.map(|time| time.unix_millis() as i64)
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("schedules have only text keys")
}

pub fn schema_from(row: &Row) -> Validator {
    Validator::new(row.get(0), row.get::<_, i32>(1) as u32, columns::time(row.get(2)), row.get(3))
}

impl Database {
    /// Returns how long it is to the next run.
    pub(super) async fn run_due_schedules(&self) -> Result<Option<Duration>> {
        let sql = format!(
            "select {SCHEDULE} from millpond.schedules
             where due_at <= (select millpond._now()) order by due_at limit 32"
        );
        for row in self.pool.run(&sql, &[]).await? {
            self.run_schedule(Stored::from_row(&row)?).await?;
        }
        let sql = "select min(due_at) - millpond._now() from millpond.schedules";
        let wait: Option<i64> = value(&self.pool.run(sql, &[]).await?)?;
        Ok(wait.map(|wait| Duration::from_millis(wait.max(0) as u64)))
    }

    /// One statement sends the message and moves the schedule on, unless another broker was first.
    async fn run_schedule(
        &self,
        Stored { name, revision, plan, progress, now }: Stored,
    ) -> Result<()> {
        let (commits, ran) = ([plan.commit()], progress.clone().ran(&plan, NEW_ID.into(), now));
        let sql = format!(
            "select millpond._call_save_schedule($23, $24, $25, null,
                 replace($26, '{NEW_ID}', (select id from ({COMMIT}) sent)))"
        );
        let (columns, next, ran) =
            (CommitColumns::new(&commits)?, due_at(ran.next_run), json(&ran));
        let refusal = match self
            .store(&commits, &columns, Patience::BRIEF, &sql, &[&name, &revision, &next, &ran])
            .await
        {
            Ok(_) | Err(Failure { kind: Kind::Changed, .. }) => return Ok(()),
            Err(Failure { kind: Kind::Unknown, error }) => return Err(error),
            Err(refusal) => refusal.error,
        };
        let retry_at = Some(now + Progress::RETRY_DELAY);
        self.save(&name, Some(revision), retry_at, None, &progress.refused(&refusal))
            .await
            .map(drop)
    }

    /// False if the schedule is no longer at `revision`.
    pub(super) async fn save(
        &self,
        name: &str,
        revision: Option<i64>,
        due: Option<Timestamp>,
        plan: Option<&NewSchedule>,
        progress: &Progress,
    ) -> Result<bool> {
        match self
            .pool
            .run(SAVE, &[&name, &revision, &due_at(due), &plan.map(json), &json(progress)])
            .await
        {
            Err(Failure { kind: Kind::Changed, .. }) => Ok(false),
            saved => Ok(saved.map(|_| true)?),
        }
    }
}

impl Postgres {
    async fn stored_schedule(&self, name: &str) -> Result<Option<Stored>> {
        let sql = format!("select {SCHEDULE} from millpond.schedules where name = $1");
        self.run(&sql, &[&name]).await?.first().map(Stored::from_row).transpose()
    }

    /// Reads, changes and writes, until nobody else came between.
    async fn update_schedule(
        &self,
        name: &str,
        change: impl Fn(Option<Stored>, Timestamp) -> Result<(NewSchedule, Progress)>,
    ) -> Result<Schedule> {
        loop {
            let old = self.stored_schedule(name).await?;
            let now = columns::time(value(&self.run("select millpond._now()", &[]).await?)?);
            let revision = old.as_ref().map(|old| old.revision);
            let (plan, progress) = change(old, now)?;
            if self.database.save(name, revision, progress.next_run, Some(&plan), &progress).await?
            {
                self.database.schedule_changed.notify_one();
                return Ok(progress.describe(name, &plan, now));
            }
        }
    }

    async fn one_schema(&self, source: &str, parameters: &Parameters<'_>) -> Result<Schema> {
        let rows = self.run(&format!("select {SCHEMA} from millpond.{source}"), parameters).await?;
        Ok(schema_from(&rows[0]).schema)
    }
}

#[async_trait]
impl CatalogEngine for Postgres {
    async fn set_schedule(&self, name: &str, plan: NewSchedule) -> Result<Schedule> {
        let commits = [plan.commit()];
        let columns = CommitColumns::new(&commits)?;
        let (queue, bytes) = (columns.targets[0], commits[0].body_bytes() as i64);
        let allowed =
            self.database.pool.run("select millpond._call_allow($1, $2)", &[&queue, &bytes]).await;
        allowed.map_err(|failure| naming(failure, &columns.given))?;
        self.database.learn_schema(queue).await?;
        self.database.check_schemas(&commits, &[queue]).await?;
        let set = |old: Option<Stored>, now| {
            let (old, progress) = old.map(|old| (old.plan, old.progress)).unzip();
            Ok((plan.clone(), progress.unwrap_or_default().set(old.as_ref(), &plan, now)))
        };
        self.update_schedule(name, set).await
    }

    async fn pause_schedule(&self, name: &str, paused: bool) -> Result<Schedule> {
        let pause = |old: Option<Stored>, now| {
            let Stored { plan, progress, .. } = old.ok_or_else(|| Progress::not_found(name))?;
            let progress = progress.set_paused(&plan, paused, now);
            Ok((plan, progress))
        };
        self.update_schedule(name, pause).await
    }

    async fn delete_schedule(&self, name: &str) -> Result<Schedule> {
        let sql = format!("delete from millpond.schedules where name = $1 returning {SCHEDULE}");
        let row = self.run(&sql, &[&name]).await?.pop().ok_or_else(|| Progress::not_found(name))?;
        Ok(Stored::from_row(&row)?.describe())
    }

    async fn schedule(&self, name: &str) -> Result<Schedule> {
        Ok(self.stored_schedule(name).await?.ok_or_else(|| Progress::not_found(name))?.describe())
    }

    async fn schedules(&self, after: Option<&str>, limit: usize) -> Result<Page<Schedule>> {
        let (after, most) = page_range(after, limit);
        let sql = format!(
            "select {SCHEDULE} from millpond.schedules where name > $1 order by name limit $2"
        );
        let rows = self.run_long(&sql, &[&after, &most]).await?;
        let all = blocking(move || {
            rows.iter().map(|row| Ok(Stored::from_row(row)?.describe())).collect()
        });
        Ok(page(all.await?, limit, |schedule| &schedule.name))
    }

    async fn register_schema(&self, name: &str, new: NewSchema) -> Result<Schema> {
        let insert = format!(
            "insert into millpond.schemas (name, version, created_at, json)
             values ($1, $2, millpond._now(), $3) on conflict do nothing returning {SCHEMA}"
        );
        loop {
            let version = match self.schema(name).await {
                Ok(latest) if new.repeats(&latest) => return Ok(latest),
                Ok(latest) => latest.version as i32 + 1,
                Err(error) if error.code() == ErrorCode::NotFound => 1,
                Err(error) => return Err(error),
            };
            if let Some(row) = self.run(&insert, &[&name, &version, &new.as_str()]).await?.pop() {
                return Ok(schema_from(&row).schema);
            }
        }
    }

    async fn delete_schema(&self, name: &str) -> Result<Schema> {
        self.one_schema("_call_delete_schema($1, $2)", &[PATIENCE, &name]).await
    }

    async fn schema(&self, name: &str) -> Result<Schema> {
        self.one_schema("_call_schema($1)", &[&name]).await
    }

    async fn schemas(&self, after: Option<&str>, limit: usize) -> Result<Page<Schema>> {
        let (after, most) = page_range(after, limit);
        let sql = format!(
            "select distinct on (name) {SCHEMA} from millpond.schemas where name > $1
             order by name, version desc limit $2"
        );
        let rows = self.run_long(&sql, &[&after, &most]).await?;
        Ok(page(rows.iter().map(|row| schema_from(row).schema).collect(), limit, |schema| {
            &schema.name
        }))
    }
}
