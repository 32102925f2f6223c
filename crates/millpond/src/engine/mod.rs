//! The seam between [`Broker`](crate::Broker) and the places where queues are kept.

pub mod embedded;
#[cfg(feature = "remote")]
pub mod remote;

use std::ops::Range;

use async_trait::async_trait;
use millpond_core::Settlement;

use crate::{
    Claims, Commit, Delivery, ErrorCount, Events, Filter, Group, Message, NewMessage, Outcome,
    Page, Poll, Purge, Queue, Receive, Redrive, Result, RetentionChange, Seek, Sent,
    SettingsChange, Topic,
};

/// The broker's calls, with arguments that have passed `millpond_core::check`.
#[async_trait]
pub trait Engine: TopicEngine {
    async fn commit(&self, commit: Commit) -> Result<Vec<Sent>>;
    async fn receive(&self, queue: &str, request: Receive) -> Result<Vec<Delivery>>;
    async fn settle(&self, queue: &str, claims: Claims, how: Settlement) -> Result<Vec<Outcome>>;
    async fn cancel(&self, queue: &str, ids: Vec<String>) -> Result<u64>;
    async fn redrive(&self, queue: &str, which: Redrive) -> Result<u64>;
    async fn purge(&self, queue: &str, which: Purge) -> Result<u64>;
    async fn set_paused(&self, queue: &str, paused: bool) -> Result<Queue>;
    async fn configure(&self, queue: &str, change: SettingsChange) -> Result<Queue>;
    async fn delete_queue(&self, queue: &str) -> Result<Queue>;
    async fn queue(&self, queue: &str) -> Result<Queue>;
    async fn queues(&self, after: Option<&str>, limit: usize) -> Result<Page<Queue>>;
    async fn message(&self, queue: &str, id: &str) -> Result<Message>;
    async fn messages(&self, queue: &str, filter: Filter) -> Result<Page<Message>>;
    async fn errors(&self, queue: &str) -> Result<Vec<ErrorCount>>;
    async fn close(&self) -> Result<()>;
}

/// The same for topics.
#[async_trait]
pub trait TopicEngine: Send + Sync {
    async fn publish(&self, topic: &str, messages: Vec<NewMessage>) -> Result<Range<u64>>;
    async fn poll(&self, topic: &str, group: &str, request: Poll) -> Result<Events>;
    async fn read(&self, topic: &str, from: Seek, request: Poll) -> Result<Events>;
    async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        receipts: Vec<String>,
        how: Settlement,
    ) -> Result<Vec<Outcome>>;
    async fn seek(&self, topic: &str, group: &str, to: Seek) -> Result<Group>;
    async fn delete_group(&self, topic: &str, group: &str) -> Result<Group>;
    async fn configure_topic(&self, topic: &str, change: RetentionChange) -> Result<Topic>;
    async fn delete_topic(&self, topic: &str) -> Result<Topic>;
    async fn topic(&self, topic: &str) -> Result<Topic>;
    async fn topics(&self, after: Option<&str>, limit: usize) -> Result<Page<Topic>>;
}
