//! The seam between [`Broker`](crate::Broker) and the places where queues are kept.

#[cfg(feature = "embedded")]
pub mod embedded;
mod import;
#[cfg(any(feature = "embedded", feature = "postgres"))]
mod overdue;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "remote")]
pub mod remote;
pub mod stage;

use std::borrow::Cow;
use std::ops::Range;
use std::pin::Pin;
use std::sync::LazyLock;
use std::thread::available_parallelism;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::export::Line;
use millpond_core::extension::{CappedExtension, Extended};
use millpond_core::reply::ReplyAddress;
use millpond_core::vitals::{QueueVitals, StorageVitals};
use millpond_schema::{Checks, NewSchema};
use tokio::sync::Semaphore;

use crate::{
    Claims, Commit, Delivery, Error, ErrorCode, ErrorCount, Events, Filter, Group, GroupChange,
    Message, NewMessage, NewSchedule, Outcome, Page, Poll, Purge, Queue, Receive, Redrive, Result,
    RetentionChange, Schedule, Schema, Seek, Sent, Settings, SettingsChange, Topic,
};

/// Where the text of an export goes.
pub type Chunks = tokio::sync::mpsc::Sender<Vec<u8>>;

/// When this is over, a call stops waiting for messages.
pub type Stop<'a> = Pin<&'a mut (dyn Future<Output = ()> + Send)>;

/// Runs `work`, but drops it as soon as `stop` is over, and then gives `None`.
pub async fn unless<T>(stop: Stop<'_>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        () = stop => None,
        result = work => Some(result),
    }
}

/// The broker's calls, with arguments that have passed `millpond_core::check`.
#[async_trait]
pub trait Engine: TopicEngine + CatalogEngine {
    async fn commit(&self, commit: Cow<'_, Commit>) -> Result<Vec<Sent>>;
    async fn receive(&self, queue: &str, request: Receive) -> Result<Vec<Delivery>>;
    /// A receive that stops waiting when `stop` is over. An engine that leases messages itself ends only
    /// the wait, so that it returns all that it has leased.
    async fn receive_until(
        &self,
        queue: &str,
        request: Receive,
        stop: Stop<'_>,
    ) -> Result<Vec<Delivery>> {
        unless(stop, self.receive(queue, request)).await.unwrap_or(Ok(Vec::new()))
    }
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
    /// For an inbox that this broker does not have.
    async fn forward_replies(&self, to: ReplyAddress, messages: Vec<NewMessage>) -> Result<()>;
    async fn export(&self, chunks: Chunks) -> Result<()>;
    async fn import(&self, lines: Vec<Line>) -> Result<u64>;
    fn local(&self) -> Result<&dyn LocalEngine>;
    fn max_message_size(&self) -> usize;
    /// Fails if only a restart can help.
    fn check_alive(&self) -> Result<()>;
    /// Fails if a send would fail now.
    async fn check_ready(&self) -> Result<()>;
    async fn close(&self) -> Result<()>;
}

/// The same for topics.
#[async_trait]
pub trait TopicEngine: Send + Sync {
    async fn publish(&self, topic: &str, messages: Vec<NewMessage>) -> Result<Range<u64>>;
    async fn poll(&self, topic: &str, group: &str, request: Poll) -> Result<Events>;
    /// This is to a poll what [`Engine::receive_until`] is to a receive.
    async fn poll_until(
        &self,
        topic: &str,
        group: &str,
        request: Poll,
        stop: Stop<'_>,
    ) -> Result<Events> {
        unless(stop, self.poll(topic, group, request)).await.unwrap_or(Ok(Events::default()))
    }
    async fn read(&self, topic: &str, from: Seek, request: Poll) -> Result<Events>;
    /// The receipts come with whether they may be late.
    async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        receipts: (Vec<String>, bool),
        how: Settlement,
    ) -> Result<Vec<Outcome>>;
    async fn configure_group(&self, topic: &str, group: &str, change: GroupChange)
    -> Result<Group>;
    async fn seek(&self, topic: &str, group: &str, to: Seek) -> Result<Group>;
    /// A seek that leaves alone a group that exists.
    async fn start_group(&self, topic: &str, group: &str, at: Seek) -> Result<()>;
    async fn delete_group(&self, topic: &str, group: &str) -> Result<Group>;
    async fn configure_topic(&self, topic: &str, change: RetentionChange) -> Result<Topic>;
    async fn delete_topic(&self, topic: &str) -> Result<Topic>;
    async fn topic(&self, topic: &str) -> Result<Topic>;
    async fn topics(&self, after: Option<&str>, limit: usize) -> Result<Page<Topic>>;
}

/// The same for schedules and schemas.
#[async_trait]
pub trait CatalogEngine {
    async fn set_schedule(&self, name: &str, schedule: NewSchedule) -> Result<Schedule>;
    async fn pause_schedule(&self, name: &str, paused: bool) -> Result<Schedule>;
    async fn delete_schedule(&self, name: &str) -> Result<Schedule>;
    async fn schedule(&self, name: &str) -> Result<Schedule>;
    async fn schedules(&self, after: Option<&str>, limit: usize) -> Result<Page<Schedule>>;
    async fn register_schema(&self, name: &str, schema: NewSchema) -> Result<Schema>;
    async fn delete_schema(&self, name: &str) -> Result<Schema>;
    async fn schema(&self, name: &str) -> Result<Schema>;
    async fn schemas(&self, after: Option<&str>, limit: usize) -> Result<Page<Schema>>;
}

/// The same for what the native API has no route for.
#[async_trait]
pub trait LocalEngine: Sync {
    async fn settings(&self, queue: &str) -> Result<Settings>;
    async fn count_finished(&self, queue: &str) -> Result<[u64; 2]>;
    async fn vitals(&self, after: Option<&str>) -> Result<Page<QueueVitals>>;
    async fn storage_vitals(&self) -> Result<StorageVitals>;
    async fn purge_dead(&self, queue: &str, id: &str) -> Result<bool>;
    async fn message_and_receipt(&self, queue: &str, id: &str)
    -> Result<(Message, Option<String>)>;
    async fn extend_capped(
        &self,
        queue: &str,
        receipt: &str,
        extension: CappedExtension,
    ) -> Result<Extended>;
}

/// Runs `work` where it may block.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if stage::director().is_some() {
        return stage::alone(work);
    }
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => Err(closed()),
    }
}

fn reader_left<T>(_: T) -> Error {
    Error::new(ErrorCode::Unavailable, "nobody reads the export")
}

pub fn closed() -> Error {
    Error::new(ErrorCode::Unavailable, "the broker is closed")
}

/// Checks a commit's bodies, off the caller's thread unless that takes only a moment.
async fn check_bodies(commit: Commit, checks: Checks) -> Result<Commit> {
    match checks.run_quickly(&commit) {
        Some(result) => result.map(|()| commit),
        None => checking(move || checks.run(&commit).map(|()| commit)).await,
    }
}

/// Like `blocking`, for checks against a schema. They take turns, one for each core, so that many
/// costly bodies at once take no more memory than a few.
pub async fn checking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    static TURNS: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(available_parallelism().map_or(1, usize::from).max(2)));
    if stage::director().is_some() {
        return blocking(work).await;
    }
    let turn = TURNS.acquire().await;
    // The thread has the turn, since it goes on if this future is dropped.
    blocking(move || {
        let _turn = turn;
        work()
    })
    .await
}
