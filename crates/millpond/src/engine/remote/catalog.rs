//! The calls on schedules and schemas.

use async_trait::async_trait;
use millpond_core::internal::*;
use millpond_core::json::api::{Empty, ListQuery};
use millpond_core::json::schedules::{SchedulesReply, SchemasReply};
use millpond_schema::NewSchema;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;

use super::Remote;
use crate::engine::CatalogEngine;
use crate::{NewSchedule, Page, Result, Schedule, Schema};

#[async_trait]
impl CatalogEngine for Remote {
    async fn set_schedule(&self, name: &str, schedule: NewSchedule) -> Result<Schedule> {
        self.exchange(self.request(Method::PUT, &["schedules", name]).json(&schedule)).await
    }

    async fn pause_schedule(&self, name: &str, paused: bool) -> Result<Schedule> {
        let verb = if paused { "pause" } else { "resume" };
        self.post(&["schedules", name, verb], Empty {}).await
    }

    async fn delete_schedule(&self, name: &str) -> Result<Schedule> {
        self.exchange(self.request(Method::DELETE, &["schedules", name])).await
    }

    async fn schedule(&self, name: &str) -> Result<Schedule> {
        self.get(&["schedules", name], &()).await
    }

    async fn schedules(&self, after: Option<&str>, limit: usize) -> Result<Page<Schedule>> {
        let query = ListQuery { limit: Some(limit), after: after.map(Into::into) };
        let reply: SchedulesReply = self.get(&["schedules"], &query).await?;
        Ok(Page::new(reply.schedules, reply.next))
    }

    async fn register_schema(&self, name: &str, schema: NewSchema) -> Result<Schema> {
        let request = self.request(Method::PUT, &["schemas", name]);
        let request = request.header(CONTENT_TYPE, "application/json");
        self.exchange(request.body(schema.as_str().to_owned())).await
    }

    async fn delete_schema(&self, name: &str) -> Result<Schema> {
        self.exchange(self.request(Method::DELETE, &["schemas", name])).await
    }

    async fn schema(&self, name: &str) -> Result<Schema> {
        self.get(&["schemas", name], &()).await
    }

    async fn schemas(&self, after: Option<&str>, limit: usize) -> Result<Page<Schema>> {
        let query = ListQuery { limit: Some(limit), after: after.map(Into::into) };
        let reply: SchemasReply = self.get(&["schemas"], &query).await?;
        Ok(Page::new(reply.schemas, reply.next))
    }
}
