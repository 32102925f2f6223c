//! The broker's calls on schedules and schemas.

use millpond_core::json::api::ListQuery;
use millpond_core::operations::*;

use super::{Broker, BrokerInternals};
use crate::{NewSchedule, Page, Result, Schedule, Schema};

impl Broker {
    /// Creates a schedule, or replaces it. One that is malformed, or would never run, is refused.
    ///
    /// A replaced schedule keeps its run count and history and, if its timing is the same, a run
    /// that is due. So a program can set its schedules each time that it starts.
    ///
    /// ```
    /// # use millpond::{Broker, NewSchedule, Timing};
    /// # #[tokio::main]
    /// # async fn main() -> millpond::Result<()> {
    /// # let broker = Broker::open("memory:").await?;
    /// let mondays = Timing::cron("0 9 * * MON").timezone("Europe/Berlin");
    /// let weekly = NewSchedule::new(mondays, "reports", "sales");
    /// println!("next at {}", broker.set_schedule("sales", weekly).await?.next_runs[0]);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn set_schedule(&self, name: &str, schedule: NewSchedule) -> Result<Schedule> {
        self.call(SetSchedule::new(name, schedule)).await
    }

    /// Sends a schedule's message now, even if it is paused, and leaves its next run as it is. The
    /// first of [`Schedule::history`] has the message's id. If the schedule skips overlapping runs,
    /// this fails while its last job is unfinished.
    pub async fn run_schedule(&self, name: &str) -> Result<Schedule> {
        self.call(RunSchedule::new(name)).await
    }

    /// Stops a schedule's runs. Runs that fall due while it is paused are skipped for good.
    pub async fn pause_schedule(&self, name: &str) -> Result<Schedule> {
        self.call(PauseSchedule::new(name)).await
    }

    /// Lets a schedule run again. If it has had its `max_runs`, it starts a new count.
    pub async fn resume_schedule(&self, name: &str) -> Result<Schedule> {
        self.call(ResumeSchedule::new(name)).await
    }

    /// Removes a schedule, and returns it as it was. The messages that it sent stay.
    pub async fn delete_schedule(&self, name: &str) -> Result<Schedule> {
        self.call(DeleteSchedule::new(name)).await
    }

    /// A schedule, with its last and its coming runs.
    pub async fn schedule(&self, name: &str) -> Result<Schedule> {
        self.call(ShowSchedule::new(name)).await
    }

    /// Up to `limit` schedules, in the order of their names, from a page's [`Page::next`] on.
    pub async fn schedules(&self, after: Option<&str>, limit: usize) -> Result<Page<Schedule>> {
        self.call(ListSchedules::new(ListQuery::new(after, limit))).await
    }

    /// Adds a version of a JSON Schema, unless the latest is the same, and returns that version.
    ///
    /// ```
    /// # use millpond::{Broker, ErrorCode, SettingsChange};
    /// # #[tokio::main]
    /// # async fn main() -> millpond::Result<()> {
    /// # let broker = Broker::open("memory:").await?;
    /// broker.register_schema("email", r#"{"type":"object","required":["to"]}"#).await?;
    /// broker.configure("emails", SettingsChange::new().schema(Some("email"))).await?;
    /// let refusal = broker.send("emails", "{}").await.unwrap_err();
    /// assert_eq!(refusal.code(), ErrorCode::SchemaMismatch);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn register_schema(&self, name: &str, json: impl Into<String>) -> Result<Schema> {
        self.call(RegisterSchema::new(name, json.into())).await
    }

    /// Removes all versions of a schema, and returns the latest. Fails if a queue uses the schema.
    pub async fn delete_schema(&self, name: &str) -> Result<Schema> {
        self.call(DeleteSchema::new(name)).await
    }

    /// The latest version of a schema, or with a name such as `order@2`, that version.
    pub async fn schema(&self, name: &str) -> Result<Schema> {
        self.call(ShowSchema::new(name)).await
    }

    /// The latest versions of up to `limit` schemas, in the order of their names, from a page's
    /// [`Page::next`] on.
    pub async fn schemas(&self, after: Option<&str>, limit: usize) -> Result<Page<Schema>> {
        self.call(ListSchemas::new(ListQuery::new(after, limit))).await
    }
}
