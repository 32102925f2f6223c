use std::ops::Range;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::internal::*;
use millpond_core::json::{api, topics};
use reqwest::Method;

use super::{REPLY_TIMEOUT, Remote};
use crate::engine::TopicEngine;
use crate::{
    ErrorCode, Events, Group, GroupChange, NewMessage, Outcome, Page, Poll, Result,
    RetentionChange, Seek, Topic,
};

#[async_trait]
impl TopicEngine for Remote {
    async fn publish(&self, topic: &str, messages: Vec<NewMessage>) -> Result<Range<u64>> {
        let request = api::SendRequest::new(messages);
        let topics::PublishReply { offsets } =
            self.post(&["topics", topic, "publish"], request).await?;
        let start = offsets.first().copied().unwrap_or(0);
        Ok(start..start + offsets.len() as u64)
    }

    async fn poll(&self, topic: &str, group: &str, poll: Poll) -> Result<Events> {
        let request = self.request(Method::POST, &["topics", topic, "groups", group, "poll"]);
        let request = request.timeout(poll.parts().wait + REPLY_TIMEOUT);
        self.exchange(request.json(&topics::PollRequest::new(poll))).await
    }

    async fn read(&self, topic: &str, from: Seek, poll: Poll) -> Result<Events> {
        let request = self.request(Method::GET, &["topics", topic, "messages"]);
        let request = request.timeout(poll.parts().wait + REPLY_TIMEOUT);
        self.exchange(request.query(&topics::ReadQuery::new(from, &poll))).await
    }

    async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        (receipts, is_late): (Vec<String>, bool),
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        let (verb, body) = topics::settle_request(receipts, is_late, how);
        let reply: api::SettleReply =
            self.post(&["topics", topic, "groups", group, verb], body).await?;
        Ok(reply.results)
    }

    async fn configure_group(
        &self,
        topic: &str,
        group: &str,
        change: GroupChange,
    ) -> Result<Group> {
        self.exchange(self.request(Method::PUT, &["topics", topic, "groups", group]).json(&change))
            .await
    }

    async fn seek(&self, topic: &str, group: &str, to: Seek) -> Result<Group> {
        self.post(&["topics", topic, "groups", group, "seek"], topics::SeekRequest { to }).await
    }

    async fn start_group(&self, topic: &str, group: &str, at: Seek) -> Result<()> {
        match self.topic(topic).await.and_then(|topic| Topic::into_group(topic, group)) {
            Err(error) if error.code() == ErrorCode::NotFound => self.seek(topic, group, at).await,
            found => found,
        }
        .map(drop)
    }

    async fn delete_group(&self, topic: &str, group: &str) -> Result<Group> {
        self.exchange(self.request(Method::DELETE, &["topics", topic, "groups", group])).await
    }

    async fn configure_topic(&self, topic: &str, change: RetentionChange) -> Result<Topic> {
        self.exchange(self.request(Method::PUT, &["topics", topic]).json(&change)).await
    }

    async fn delete_topic(&self, topic: &str) -> Result<Topic> {
        self.exchange(self.request(Method::DELETE, &["topics", topic])).await
    }

    async fn topic(&self, topic: &str) -> Result<Topic> {
        self.get(&["topics", topic], &()).await
    }

    async fn topics(&self, after: Option<&str>, limit: usize) -> Result<Page<Topic>> {
        let query = api::ListQuery { limit: Some(limit), after: after.map(Into::into) };
        let reply: topics::TopicsReply = self.get(&["topics"], &query).await?;
        Ok(Page::new(reply.topics, reply.next))
    }
}
