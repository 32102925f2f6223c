//! The embedded engine's side of the broker's calls on schedules and schemas.

use std::borrow::Cow;

use async_trait::async_trait;
use millpond_core::internal::*;
use millpond_core::operations::*;
use millpond_core::stored::StoredSchedule;
use millpond_machine::{Context, Machine};
use millpond_schema::NewSchema;

use super::Embedded;
use crate::engine::blocking;
use crate::engine::shared_rules::{self, check_bodies};
use crate::{Page, Result, Schedule, Schema};

impl Embedded {
    /// Runs a call that returns a schedule, and works out its next runs on a thread that may block.
    async fn described(
        &self,
        call: impl FnOnce(&mut Machine, &mut Context) -> Result<StoredSchedule>,
    ) -> Result<Schedule> {
        let stored = self.shared().call(call).await?;
        let now = self.now();
        blocking(move || Ok(stored.describe(now))).await
    }
}

impl Embedded {
    async fn set_schedule_paused(&self, name: &str, paused: bool) -> Result<Schedule> {
        self.described(|machine, cx| machine.pause_schedule(cx, name, paused)).await
    }
}

#[async_trait]
impl Perform<SetSchedule> for Embedded {
    async fn perform(&self, SetSchedule { ref name, plan }: SetSchedule) -> Result<Schedule> {
        shared_rules::refuse_if_ended(self, name, &plan).await?;
        let run = plan.commit();
        let checks = self.shared().call(|machine, _| machine.checks_for(&run)).await?;
        let _ = check_bodies(run, checks).await?;
        self.described(|machine, cx| machine.set_schedule(cx, name, plan)).await
    }
}

#[async_trait]
impl Perform<RunSchedule> for Embedded {
    async fn perform(&self, RunSchedule { ref name }: RunSchedule) -> Result<Schedule> {
        // The body is checked outside the lock, and again if the schedule changes meanwhile.
        loop {
            let run = self
                .shared()
                .call(|machine, _| Ok(machine.schedule(name)?.parts()?.0.commit()))
                .await?;
            let ran = std::sync::OnceLock::new();
            let sending = self.commit_by(Cow::Owned(run), |machine, cx, run| {
                if machine.schedule(name)?.parts()?.0.commit() == *run {
                    let _ = ran.set(machine.run_schedule_now(cx, name)?);
                }
                Ok(Vec::new())
            });
            sending.await?.confirmed().await?;
            if let Some(stored) = ran.into_inner() {
                let now = self.now();
                return blocking(move || Ok(stored.describe(now))).await;
            }
        }
    }
}

#[async_trait]
impl Perform<PauseSchedule> for Embedded {
    async fn perform(&self, PauseSchedule { ref name }: PauseSchedule) -> Result<Schedule> {
        self.set_schedule_paused(name, true).await
    }
}

#[async_trait]
impl Perform<ResumeSchedule> for Embedded {
    async fn perform(&self, ResumeSchedule { ref name }: ResumeSchedule) -> Result<Schedule> {
        self.set_schedule_paused(name, false).await
    }
}

#[async_trait]
impl Perform<DeleteSchedule> for Embedded {
    async fn perform(&self, DeleteSchedule { ref name }: DeleteSchedule) -> Result<Schedule> {
        self.described(|machine, cx| machine.delete_schedule(cx, name)).await
    }
}

#[async_trait]
impl Perform<ShowSchedule> for Embedded {
    async fn perform(&self, ShowSchedule { ref name }: ShowSchedule) -> Result<Schedule> {
        self.described(|machine, _| machine.schedule(name)).await
    }
}

#[async_trait]
impl Perform<ListSchedules> for Embedded {
    async fn perform(
        &self,
        ListSchedules { page: query }: ListSchedules,
    ) -> Result<Page<Schedule>> {
        let page = self
            .shared()
            .call(|machine, _| Ok(machine.schedules(query.after.as_deref(), query.limit())))
            .await?;
        let now = self.now();
        let described = page.items.into_iter().map(move |stored| stored.describe(now));
        blocking(|| Ok(Page::new(described.collect(), page.next))).await
    }
}

#[async_trait]
impl Perform<RegisterSchema> for Embedded {
    async fn perform(&self, RegisterSchema { ref name, json }: RegisterSchema) -> Result<Schema> {
        let new = blocking(move || NewSchema::parse(&json)).await?;
        self.shared().call(|machine, cx| machine.register_schema(cx, name, &new)).await
    }
}

#[async_trait]
impl Perform<DeleteSchema> for Embedded {
    async fn perform(&self, DeleteSchema { ref name }: DeleteSchema) -> Result<Schema> {
        self.shared().call(|machine, cx| machine.delete_schema(cx, name)).await
    }
}

#[async_trait]
impl Perform<ShowSchema> for Embedded {
    async fn perform(&self, ShowSchema { ref name }: ShowSchema) -> Result<Schema> {
        self.shared().call(|machine, _| machine.schema(name)).await
    }
}

#[async_trait]
impl Perform<ListSchemas> for Embedded {
    async fn perform(&self, ListSchemas { page: query }: ListSchemas) -> Result<Page<Schema>> {
        self.shared()
            .call(|machine, _| Ok(machine.schemas(query.after.as_deref(), query.limit())))
            .await
    }
}
