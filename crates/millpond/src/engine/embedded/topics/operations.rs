//! The operations on topics and their groups.

use std::time::Duration;

use async_trait::async_trait;
use millpond_core::internal::*;
use millpond_core::operations::*;

use super::super::{Embedded, blocking};
use super::registry::delete;
use crate::{Group, Page, Result, Topic};

#[async_trait]
impl Perform<ConfigureGroup> for Embedded {
    async fn perform(
        &self,
        ConfigureGroup { ref topic, ref group, change }: ConfigureGroup,
    ) -> Result<Group> {
        self.shared().locked(|state| state.machine.check_group_change(topic, group, &change))?;
        let found = self.find_or_create(topic).await?;
        let key = (found.info.number, group.as_str());
        let extent = found.extent(self.now());
        let configured = self.shared().durably(|state| {
            found.log.waiters.wake(group);
            state.run(|machine, cx| machine.configure_group(cx, key, &change, extent))
        });
        configured.await?;
        Topic::into_group(self.describe(topic, Some(found)).await?, group)
    }
}

#[async_trait]
impl Perform<SeekGroup> for Embedded {
    async fn perform(&self, SeekGroup { ref topic, ref group, to }: SeekGroup) -> Result<Group> {
        let (found, cursor) = self.resolve_seek(topic, to).await?;
        let key = (found.info.number, group.as_str());
        let extent = found.extent(self.now());
        let sought = self.shared().durably(|state| {
            found.log.waiters.wake(group);
            state.run(|machine, cx| machine.seek(cx, key, cursor, extent))
        });
        sought.await?;
        self.shared().topics.visits.plan(key.0, Duration::ZERO);
        Topic::into_group(self.describe(topic, Some(found)).await?, group)
    }
}

#[async_trait]
impl Perform<StartGroup> for Embedded {
    async fn perform(&self, StartGroup { ref topic, ref group, at }: StartGroup) -> Result<()> {
        let (found, cursor) = self.resolve_seek(topic, at).await?;
        let group = (found.info.number, group.as_str());
        self.shared().call(|machine, cx| machine.start_group(cx, group, cursor)).await
    }
}

#[async_trait]
impl Perform<DeleteGroup> for Embedded {
    async fn perform(&self, DeleteGroup { ref topic, ref group }: DeleteGroup) -> Result<Group> {
        let old = Topic::into_group(self.perform(ShowTopic::new(topic)).await?, group)?;
        let deleted = self.shared().durably(|state| {
            let found = state.find_topic(topic).ok_or_else(|| Topic::not_found(topic))?;
            found.log.waiters.wake(group);
            self.shared().topics.visits.plan(found.info.number, Duration::ZERO);
            state.run(|machine, cx| machine.delete_group(cx, (found.info.number, group)))
        });
        deleted.await.map(|()| old)
    }
}

#[async_trait]
impl Perform<ConfigureTopic> for Embedded {
    async fn perform(&self, ConfigureTopic { ref topic, change }: ConfigureTopic) -> Result<Topic> {
        self.describe(topic, Some(self.configure_blocking(topic, change).await?)).await
    }
}

#[async_trait]
impl Perform<DeleteTopic> for Embedded {
    async fn perform(&self, DeleteTopic { ref topic }: DeleteTopic) -> Result<Topic> {
        let shared = self.0.shared.clone();
        let name = topic.to_owned();
        blocking(move || delete(&shared, &name)).await
    }
}

#[async_trait]
impl Perform<ShowTopic> for Embedded {
    async fn perform(&self, ShowTopic { ref topic }: ShowTopic) -> Result<Topic> {
        self.describe(topic, self.find_topic(topic)?).await
    }
}

#[async_trait]
impl Perform<ShowGroup> for Embedded {
    async fn perform(&self, ShowGroup { ref topic, ref group }: ShowGroup) -> Result<Group> {
        self.perform(ShowTopic::new(topic)).await?.into_group(group)
    }
}

#[async_trait]
impl Perform<ListTopics> for Embedded {
    async fn perform(&self, ListTopics { page: query }: ListTopics) -> Result<Page<Topic>> {
        let limit = query.limit();
        let (found, next) = self.shared().locked(|state| {
            let names: Vec<_> = state
                .machine
                .topic_names(query.after.as_deref())
                .map(|(name, _)| name)
                .take(limit + 1)
                .collect();
            let found: Vec<_> =
                names.iter().take(limit).filter_map(|name| state.find_topic(name)).collect();
            Ok((found, (names.len() > limit).then(|| names[limit - 1].to_owned())))
        })?;
        let topics = found.iter().filter_map(|found| found.describe(self.shared()).transpose());
        let topics = topics.collect::<Result<_>>()?;
        self.shared().durably(|_| Ok(Page::new(topics, next))).await
    }
}
