//! The broker's calls on topics.

use std::future::pending;
use std::ops::Range;
use std::time::Duration;

use millpond_core::json::api::ListQuery;
use millpond_core::operations::*;
use millpond_core::{Settlement, check};

use super::{Broker, BrokerInternals};
use crate::{
    Claims, Events, Group, GroupChange, Limit, Nack, NewMessage, Outcome, Page, Poll, Result,
    RetentionChange, Seek, Topic,
};

/// A topic is a retained log. Every group reads all of it at its own pace, and can go back.
///
/// ```
/// # use millpond::{Broker, Poll};
/// # #[tokio::main]
/// # async fn main() -> millpond::Result<()> {
/// # let broker = Broker::open("memory:").await?;
/// broker.publish("orders", "order 1").await?;
/// for service in ["billing", "shipping"] {
///     let events = broker.poll("orders", service, Poll::new()).await?.messages;
///     assert_eq!(events[0].body, b"order 1");
///     broker.ack_events("orders", service, events.into_iter().map(|event| event.receipt)).await?;
/// }
/// # Ok(())
/// # }
/// ```
impl Broker {
    /// Publishes one message, and returns its offset. The topic is created on first use.
    ///
    /// A topic's message has a body, a content type and headers. The other fields are refused.
    pub async fn publish(&self, topic: &str, message: impl Into<NewMessage>) -> Result<u64> {
        Ok(self.publish_batch(topic, [message.into()]).await?.start)
    }

    /// Publishes up to 10,000 messages, all of them or none, and returns their offsets.
    pub async fn publish_batch(
        &self,
        topic: &str,
        messages: impl IntoIterator<Item: Into<NewMessage>>,
    ) -> Result<Range<u64>> {
        let messages: Vec<_> = messages.into_iter().map(Into::into).collect();
        check::topic(topic)?;
        check::publish(&messages)?;
        self.engine.publish(topic, messages).await
    }

    /// Leases a group's next messages. A new group starts at the beginning.
    pub async fn poll(&self, topic: &str, group: &str, request: Poll) -> Result<Events> {
        self.poll_until(topic, group, request, pending()).await
    }

    /// Reads messages without a group, so nothing is leased and no cursor moves.
    pub async fn read(&self, topic: &str, from: Seek, request: Poll) -> Result<Events> {
        check::topic(topic)?;
        check::poll(&request)?;
        self.engine.read(topic, from, request).await
    }

    /// Finishes a group's messages, in any order. There is one outcome for each receipt.
    pub async fn ack_events(
        &self,
        topic: &str,
        group: &str,
        receipts: impl Into<Claims>,
    ) -> Result<Vec<Outcome>> {
        self.settle_events(topic, group, receipts, Settlement::ACK).await
    }

    /// Fails a group's messages without a reason, to be retried after `delay`. Meanwhile the group
    /// receives later messages. With a zero `delay`, the group's backoff applies and keeps later
    /// messages back.
    pub async fn nack_events(
        &self,
        topic: &str,
        group: &str,
        receipts: impl Into<Claims>,
        delay: Duration,
    ) -> Result<Vec<Outcome>> {
        self.nack_events_with(topic, group, receipts, Nack::new().delay(delay)).await
    }

    /// Fails a group's messages. One that is out of attempts, or nacked as [dead](Nack::dead),
    /// becomes a job in the group's dead-letter queue.
    pub async fn nack_events_with(
        &self,
        topic: &str,
        group: &str,
        receipts: impl Into<Claims>,
        nack: Nack,
    ) -> Result<Vec<Outcome>> {
        self.settle_events(topic, group, receipts, Settlement::Nack(nack)).await
    }

    /// Gives back a group's messages that were not tried. This uses up no attempt.
    pub async fn release_events(
        &self,
        topic: &str,
        group: &str,
        receipts: impl Into<Claims>,
        delay: Duration,
    ) -> Result<Vec<Outcome>> {
        self.settle_events(topic, group, receipts, Settlement::Release(delay)).await
    }

    /// Makes a group's leases end `lease` from now, or their own length from now.
    pub async fn extend_events(
        &self,
        topic: &str,
        group: &str,
        receipts: impl Into<Claims>,
        lease: Option<Limit<Duration>>,
    ) -> Result<Vec<Outcome>> {
        self.settle_events(topic, group, receipts, Settlement::Extend(lease, None)).await
    }

    /// Changes what a group does with a message that fails. The group is created if need be.
    pub async fn configure_group(
        &self,
        topic: &str,
        group: &str,
        change: GroupChange,
    ) -> Result<Group> {
        self.call(ConfigureGroup::new(topic, group, change)).await
    }

    /// Moves a group's cursor, and voids its receipts. The group is created if need be.
    pub async fn seek(&self, topic: &str, group: &str, to: Seek) -> Result<Group> {
        self.call(SeekGroup::new(topic, group, to)).await
    }

    /// A group's cursor, lag and settings, and what it is stuck on.
    pub async fn group(&self, topic: &str, group: &str) -> Result<Group> {
        self.call(ShowGroup::new(topic, group)).await
    }

    /// Forgets a group, and returns it as it was.
    pub async fn delete_group(&self, topic: &str, group: &str) -> Result<Group> {
        self.call(DeleteGroup::new(topic, group)).await
    }

    /// Changes a topic's retention, and creates it if need be.
    pub async fn configure_topic(&self, topic: &str, change: RetentionChange) -> Result<Topic> {
        self.call(ConfigureTopic::new(topic, change)).await
    }

    /// Removes a topic with its messages and groups, and returns it as it was.
    pub async fn delete_topic(&self, topic: &str) -> Result<Topic> {
        self.call(DeleteTopic::new(topic)).await
    }

    /// A topic's retention, offsets and groups.
    pub async fn topic(&self, topic: &str) -> Result<Topic> {
        self.call(ShowTopic::new(topic)).await
    }

    /// Up to `limit` topics, in the order of their names, from a page's [`Page::next`] on.
    pub async fn topics(&self, after: Option<&str>, limit: usize) -> Result<Page<Topic>> {
        self.call(ListTopics::new(ListQuery::new(after, limit))).await
    }
}
