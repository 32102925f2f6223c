//! The embedded engine's side of the broker's calls on schedules and schemas.

use async_trait::async_trait;
use millpond_core::internal::*;
use millpond_core::stored::StoredSchedule;
use millpond_machine::{Context, Machine};
use millpond_schema::NewSchema;

use super::Embedded;
use crate::engine::{CatalogEngine, blocking, check_bodies};
use crate::{NewSchedule, Page, Result, Schedule, Schema};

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

#[async_trait]
impl CatalogEngine for Embedded {
    async fn set_schedule(&self, name: &str, schedule: NewSchedule) -> Result<Schedule> {
        let run = schedule.commit();
        let checks = self.shared().call(|machine, _| machine.checks_for(&run)).await?;
        let _ = check_bodies(run, checks).await?;
        self.described(|machine, cx| machine.set_schedule(cx, name, schedule)).await
    }

    async fn pause_schedule(&self, name: &str, paused: bool) -> Result<Schedule> {
        self.described(|machine, cx| machine.pause_schedule(cx, name, paused)).await
    }

    async fn delete_schedule(&self, name: &str) -> Result<Schedule> {
        self.described(|machine, cx| machine.delete_schedule(cx, name)).await
    }

    async fn schedule(&self, name: &str) -> Result<Schedule> {
        self.described(|machine, _| machine.schedule(name)).await
    }

    async fn schedules(&self, after: Option<&str>, limit: usize) -> Result<Page<Schedule>> {
        let page = self.shared().call(|machine, _| Ok(machine.schedules(after, limit))).await?;
        let now = self.now();
        let described = page.items.into_iter().map(move |stored| stored.describe(now));
        blocking(|| Ok(Page::new(described.collect(), page.next))).await
    }

    async fn register_schema(&self, name: &str, schema: NewSchema) -> Result<Schema> {
        self.shared().call(|machine, cx| machine.register_schema(cx, name, &schema)).await
    }

    async fn delete_schema(&self, name: &str) -> Result<Schema> {
        self.shared().call(|machine, cx| machine.delete_schema(cx, name)).await
    }

    async fn schema(&self, name: &str) -> Result<Schema> {
        self.shared().call(|machine, _| machine.schema(name)).await
    }

    async fn schemas(&self, after: Option<&str>, limit: usize) -> Result<Page<Schema>> {
        self.shared().call(|machine, _| Ok(machine.schemas(after, limit))).await
    }
}
