//! The operations on topics and their groups.

use async_trait::async_trait;
use millpond_core::internal::*;
use millpond_core::operations::*;

use super::Postgres;
use super::allowance::LOCK_TIMEOUT;
use super::columns::{self, stored};
use super::paging::{page, page_range};
use super::statement::{Parameters, value};
use super::topics::seek_parameters;
use crate::{Group, Page, Result, Topic};

#[async_trait]
impl Perform<ConfigureGroup> for Postgres {
    async fn perform(
        &self,
        ConfigureGroup { ref topic, ref group, change }: ConfigureGroup,
    ) -> Result<Group> {
        let ([attempts, min, max], queue) = columns::group_change(&change, topic, group);
        let sql = "select millpond._call_configure_group($1, $2, $3, $4, $5, $6, $7)";
        let parameters: &Parameters = &[LOCK_TIMEOUT, topic, group, &attempts, &min, &max, &queue];
        Topic::into_group(self.change_topic(topic, sql, parameters).await?, group)
    }
}

#[async_trait]
impl Perform<SeekGroup> for Postgres {
    async fn perform(&self, SeekGroup { ref topic, ref group, to }: SeekGroup) -> Result<Group> {
        let (kind, value) = seek_parameters(to);
        let sql = "select millpond._call_seek($1, $2, $3, $4, $5)";
        Topic::into_group(
            self.change_topic(topic, sql, &[LOCK_TIMEOUT, topic, group, &kind, &value]).await?,
            group,
        )
    }
}

#[async_trait]
impl Perform<StartGroup> for Postgres {
    async fn perform(&self, StartGroup { ref topic, ref group, at }: StartGroup) -> Result<()> {
        let (kind, value) = seek_parameters(at);
        let sql = "select millpond._call_start_group($1, $2, $3, $4, $5)";
        self.run(sql, &[LOCK_TIMEOUT, topic, group, &kind, &value]).await.map(drop)
    }
}

#[async_trait]
impl Perform<DeleteGroup> for Postgres {
    async fn perform(&self, DeleteGroup { ref topic, ref group }: DeleteGroup) -> Result<Group> {
        let sql = "select millpond._call_delete_group($1, $2, $3)";
        Topic::into_group(
            self.change_topic(topic, sql, &[LOCK_TIMEOUT, topic, group]).await?,
            group,
        )
    }
}

#[async_trait]
impl Perform<ConfigureTopic> for Postgres {
    async fn perform(&self, ConfigureTopic { ref topic, change }: ConfigureTopic) -> Result<Topic> {
        let ([age, bytes], drop_unread) = columns::retention_change(&change)?;
        let sql = "select millpond._call_configure_topic($1, $2, $3, $4, $5)";
        self.change_topic(topic, sql, &[LOCK_TIMEOUT, topic, &age, &bytes, &drop_unread]).await
    }
}

#[async_trait]
impl Perform<DeleteTopic> for Postgres {
    async fn perform(&self, DeleteTopic { ref topic }: DeleteTopic) -> Result<Topic> {
        self.change_topic(
            topic,
            "select millpond._call_delete_topic($1, $2)",
            &[LOCK_TIMEOUT, topic],
        )
        .await
    }
}

#[async_trait]
impl Perform<ShowTopic> for Postgres {
    async fn perform(&self, ShowTopic { ref topic }: ShowTopic) -> Result<Topic> {
        stored(value(&self.run("select millpond._call_topic($1)", &[topic]).await?)?)
    }
}

#[async_trait]
impl Perform<ShowGroup> for Postgres {
    async fn perform(&self, ShowGroup { ref topic, ref group }: ShowGroup) -> Result<Group> {
        self.perform(ShowTopic::new(topic)).await?.into_group(group)
    }
}

#[async_trait]
impl Perform<ListTopics> for Postgres {
    async fn perform(&self, ListTopics { page: query }: ListTopics) -> Result<Page<Topic>> {
        let (after, most) = page_range(query.after.as_deref(), query.limit());
        let rows = self.run_long("select millpond._call_topics($1, $2)", &[&after, &most]).await?;
        let topics = rows.iter().map(|row| stored(row.get(0))).collect::<Result<_>>()?;
        Ok(page(topics, query.limit(), |topic: &Topic| &topic.name))
    }
}
