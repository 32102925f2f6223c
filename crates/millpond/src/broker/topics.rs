use std::ops::Range;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Settlement, check};

use super::Broker;
use crate::{
    Claims, Error, Events, Group, GroupChange, Limit, Nack, NewMessage, Outcome, Page, Poll,
    Result, RetentionChange, Seek, Topic,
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
        check::group(topic, group)?;
        check::poll(&request)?;
        self.engine.poll(topic, group, request).await
    }

    /// This is to a poll what [`Self::receive_until`] is to a receive.
    #[doc(hidden)]
    pub async fn poll_until(
        &self,
        topic: &str,
        group: &str,
        request: Poll,
        stop: impl Future<Output = ()> + Send,
    ) -> Result<Events> {
        check::group(topic, group)?;
        check::poll(&request)?;
        self.engine.poll_until(topic, group, request, std::pin::pin!(stop)).await
    }

    /// Reads messages without a group, and leaves nothing behind.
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
        self.settle_events(topic, group, receipts, Settlement::Ack).await
    }

    /// Fails a group's messages without a reason, and sets them aside for `delay`. With no delay they
    /// wait out the group's backoff.
    pub async fn nack_events(
        &self,
        topic: &str,
        group: &str,
        receipts: impl Into<Claims>,
        delay: Duration,
    ) -> Result<Vec<Outcome>> {
        self.nack_events_with(topic, group, receipts, Nack::new().delay(delay)).await
    }

    /// Fails a group's messages. One that is out of attempts, or nacked as [dead](Nack::dead), becomes a
    /// job in the group's dead-letter queue.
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
        self.settle_events(topic, group, receipts, Settlement::Extend(lease)).await
    }

    /// The calls above in one, for millpond's own front ends.
    #[doc(hidden)]
    pub async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        receipts: impl Into<Claims>,
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        let claims = receipts.into();
        check::group(topic, group)?;
        check::settlement(&claims, &how)?;
        let receipts = match claims {
            Claims::Receipts(receipts) => (receipts, false),
            Claims::Late(receipts) => (receipts, true),
            _ => return Err(Error::invalid("a topic's messages have no ids; give their receipts")),
        };
        self.engine.settle_events(topic, group, receipts, how).await
    }

    /// Changes what a group does with a message that fails. The group is created if need be.
    pub async fn configure_group(
        &self,
        topic: &str,
        group: &str,
        change: GroupChange,
    ) -> Result<Group> {
        check::group(topic, group)?;
        change.check()?;
        self.engine.configure_group(topic, group, change).await
    }

    /// Moves a group's cursor, and voids its receipts. The group is created if need be.
    pub async fn seek(&self, topic: &str, group: &str, to: Seek) -> Result<Group> {
        check::group(topic, group)?;
        self.engine.seek(topic, group, to).await
    }

    /// For millpond's own front ends: creates a group at this place, unless it exists.
    #[doc(hidden)]
    pub async fn start_group(&self, topic: &str, group: &str, at: Seek) -> Result<()> {
        check::group(topic, group)?;
        self.engine.start_group(topic, group, at).await
    }

    /// A group's cursor, lag and settings, and what it is stuck on.
    pub async fn group(&self, topic: &str, group: &str) -> Result<Group> {
        check::group(topic, group)?;
        Topic::into_group(self.engine.topic(topic).await?, group)
    }

    /// Forgets a group, and returns it as it was.
    pub async fn delete_group(&self, topic: &str, group: &str) -> Result<Group> {
        check::group(topic, group)?;
        self.engine.delete_group(topic, group).await
    }

    /// Changes a topic's retention, and creates it if need be.
    pub async fn configure_topic(&self, topic: &str, change: RetentionChange) -> Result<Topic> {
        check::topic(topic)?;
        self.engine.configure_topic(topic, change).await
    }

    /// Removes a topic with its messages and groups, and returns it as it was.
    pub async fn delete_topic(&self, topic: &str) -> Result<Topic> {
        check::topic(topic)?;
        self.engine.delete_topic(topic).await
    }

    /// A topic's retention, offsets and groups.
    pub async fn topic(&self, topic: &str) -> Result<Topic> {
        check::topic(topic)?;
        self.engine.topic(topic).await
    }

    /// Up to `limit` topics, in the order of their names, from a page's [`Page::next`] on.
    pub async fn topics(&self, after: Option<&str>, limit: usize) -> Result<Page<Topic>> {
        check::count("limit", limit)?;
        self.engine.topics(after, limit).await
    }
}
