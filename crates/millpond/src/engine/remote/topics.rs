use std::ops::Range;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::json::{api, topics};
use reqwest::Method;

use super::{REPLY_TIMEOUT, Remote};
use crate::engine::TopicEngine;
use crate::{
    Claims, ErrorCode, Events, Group, NewMessage, Outcome, Page, Poll, Result, RetentionChange,
    Seek, Topic,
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
        let request = request.timeout(poll.wait + REPLY_TIMEOUT);
        self.exchange(request.json(&topics::PollRequest::from(poll))).await
    }

    async fn read(&self, topic: &str, from: Seek, poll: Poll) -> Result<Events> {
        let request = self.request(Method::GET, &["topics", topic, "messages"]);
        let request = request.timeout(poll.wait + REPLY_TIMEOUT);
        self.exchange(request.query(&topics::ReadQuery::new(from, &poll))).await
    }

    async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        receipts: Vec<String>,
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        let (verb, mut body) = api::settle_request(Claims::Receipts(receipts), how);
        // A group's requests have fewer fields, and its nack is what a queue calls a release.
        body.as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let verb = if verb == "release" { "nack" } else { verb };
        let reply: api::SettleReply =
            self.post(&["topics", topic, "groups", group, verb], body).await?;
        Ok(reply.results)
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
