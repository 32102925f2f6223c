//! The broker's calls on schedules and schemas.

use async_trait::async_trait;
use millpond_core::Progress;
use millpond_core::internal::*;
use millpond_core::operations::*;
use millpond_core::stored::StoredSchedule;
use millpond_schema::NewSchema;

use super::Postgres;
use super::allowance::LOCK_TIMEOUT;
use super::columns::{self, CommitColumns};
use super::paging::{page, page_range};
use super::schedules::{SCHEDULE, ScheduleRow};
use super::schema_row::{SCHEMA, schema_from};
use super::send::name_message_at_fault;
use super::statement::{Parameters, value};
use crate::engine::{blocking, shared_rules};
use crate::{ErrorCode, NewSchedule, Page, Result, Schedule, Schema, Timestamp};

impl Postgres {
    async fn stored_schedule(&self, name: &str) -> Result<Option<ScheduleRow>> {
        let sql = format!("select {SCHEDULE} from millpond.schedules where name = $1");
        Ok(self.run(&sql, &[&name]).await?.first().map(ScheduleRow::new))
    }

    /// Reads a schedule, applies `change` and writes it. Starts again if another writer came in
    /// between.
    async fn update_schedule(
        &self,
        name: &str,
        change: impl Fn(Option<&StoredSchedule>, Timestamp) -> Result<(NewSchedule, Progress)>,
    ) -> Result<Schedule> {
        loop {
            let old = self.stored_schedule(name).await?;
            let now = columns::time(value(&self.run("select millpond._now()", &[]).await?)?);
            let revision = old.as_ref().map(|old| old.revision);
            let (plan, progress) = change(old.as_ref().map(|old| &old.schedule), now)?;
            if self
                .database
                .save(name, revision, progress.next_run, Some(&plan), &progress, Some(now))
                .await?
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

impl Postgres {
    async fn set_schedule_paused(&self, name: &str, paused: bool) -> Result<Schedule> {
        let pause = |old: Option<&StoredSchedule>, now| {
            let (plan, progress) = old.ok_or_else(|| Progress::not_found(name))?.parts()?;
            Ok((plan.clone(), progress.clone().set_paused(plan, paused, now)))
        };
        self.update_schedule(name, pause).await
    }
}

#[async_trait]
impl Perform<SetSchedule> for Postgres {
    async fn perform(&self, SetSchedule { ref name, plan }: SetSchedule) -> Result<Schedule> {
        shared_rules::refuse_if_ended(self, name, &plan).await?;
        let commits = [plan.commit()];
        let columns = CommitColumns::new(&commits);
        let queue = columns.targets[0];
        let bytes = commits[0].body_bytes() as i64;
        let allowed =
            self.database.pool.run("select millpond._call_allow($1, $2)", &[&queue, &bytes]).await;
        allowed.map_err(|failure| name_message_at_fault(failure, &columns.given))?;
        self.database.learn_schema(queue).await?;
        self.database.check_schemas(&commits, &[queue]).await?;
        let set = |old: Option<&_>, now| {
            Ok((plan.clone(), StoredSchedule::progress_under(&plan, old, now)))
        };
        self.update_schedule(name, set).await
    }
}

#[async_trait]
impl Perform<RunSchedule> for Postgres {
    async fn perform(&self, RunSchedule { ref name }: RunSchedule) -> Result<Schedule> {
        loop {
            let read =
                self.stored_schedule(name).await?.ok_or_else(|| Progress::not_found(name))?;
            if let Some(schedule) = self.database.run_schedule_now(&read).await? {
                return Ok(schedule);
            }
        }
    }
}

#[async_trait]
impl Perform<PauseSchedule> for Postgres {
    async fn perform(&self, PauseSchedule { ref name }: PauseSchedule) -> Result<Schedule> {
        self.set_schedule_paused(name, true).await
    }
}

#[async_trait]
impl Perform<ResumeSchedule> for Postgres {
    async fn perform(&self, ResumeSchedule { ref name }: ResumeSchedule) -> Result<Schedule> {
        self.set_schedule_paused(name, false).await
    }
}

#[async_trait]
impl Perform<DeleteSchedule> for Postgres {
    async fn perform(&self, DeleteSchedule { ref name }: DeleteSchedule) -> Result<Schedule> {
        let sql = format!("delete from millpond.schedules where name = $1 returning {SCHEDULE}");
        let row = self.run(&sql, &[name]).await?.pop().ok_or_else(|| Progress::not_found(name))?;
        Ok(ScheduleRow::new(&row).describe())
    }
}

#[async_trait]
impl Perform<ShowSchedule> for Postgres {
    async fn perform(&self, ShowSchedule { ref name }: ShowSchedule) -> Result<Schedule> {
        Ok(self.stored_schedule(name).await?.ok_or_else(|| Progress::not_found(name))?.describe())
    }
}

#[async_trait]
impl Perform<ListSchedules> for Postgres {
    async fn perform(
        &self,
        ListSchedules { page: query }: ListSchedules,
    ) -> Result<Page<Schedule>> {
        let (after, most) = page_range(query.after.as_deref(), query.limit());
        let sql = format!(
            "select {SCHEDULE} from millpond.schedules where name > $1 order by name limit $2"
        );
        let rows = self.run_long(&sql, &[&after, &most]).await?;
        let all =
            blocking(move || Ok(rows.iter().map(|row| ScheduleRow::new(row).describe()).collect()));
        Ok(page(all.await?, query.limit(), |schedule| &schedule.name))
    }
}

#[async_trait]
impl Perform<RegisterSchema> for Postgres {
    async fn perform(&self, RegisterSchema { ref name, json }: RegisterSchema) -> Result<Schema> {
        let new = blocking(move || NewSchema::parse(&json)).await?;
        let insert = format!("select {SCHEMA} from millpond._call_add_schema($1, $2, null, $3)");
        loop {
            let version = match self.perform(ShowSchema::new(name)).await {
                Ok(latest) if new.repeats(&latest) => return Ok(latest),
                Ok(latest) => latest.version as i32 + 1,
                Err(error) if error.code() == ErrorCode::NotFound => 1,
                Err(error) => return Err(error),
            };
            if let Some(row) = self.run(&insert, &[name, &version, &new.as_str()]).await?.pop() {
                return Ok(schema_from(&row).schema);
            }
        }
    }
}

#[async_trait]
impl Perform<DeleteSchema> for Postgres {
    async fn perform(&self, DeleteSchema { ref name }: DeleteSchema) -> Result<Schema> {
        self.one_schema("_call_delete_schema($1, $2)", &[LOCK_TIMEOUT, name]).await
    }
}

#[async_trait]
impl Perform<ShowSchema> for Postgres {
    async fn perform(&self, ShowSchema { ref name }: ShowSchema) -> Result<Schema> {
        self.one_schema("_call_schema($1)", &[name]).await
    }
}

#[async_trait]
impl Perform<ListSchemas> for Postgres {
    async fn perform(&self, ListSchemas { page: query }: ListSchemas) -> Result<Page<Schema>> {
        let (after, most) = page_range(query.after.as_deref(), query.limit());
        let sql = format!(
            "select distinct on (name) {SCHEMA} from millpond.schemas where name > $1
             order by name, version desc limit $2"
        );
        let rows = self.run_long(&sql, &[&after, &most]).await?;
        Ok(page(
            rows.iter().map(|row| schema_from(row).schema).collect(),
            query.limit(),
            |schema| &schema.name,
        ))
    }
}
