//! The seam between [`Broker`](crate::Broker) and the places where queues are kept.

mod blocking;
mod confirmation;
#[cfg(feature = "embedded")]
pub mod embedded;
#[cfg(any(feature = "embedded", feature = "postgres"))]
mod import;
#[cfg(any(feature = "embedded", feature = "postgres"))]
mod overdue;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "remote")]
pub mod remote;
#[cfg(any(feature = "embedded", feature = "postgres"))]
mod shared_rules;
#[cfg(feature = "simulation")]
pub mod simulation;
pub mod stage;

use std::borrow::Cow;
use std::ops::Range;
use std::pin::Pin;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::operations::Operations;
use millpond_core::reply::ReplyAddress;

use crate::{
    Claims, Commit, Delivery, Error, ErrorCode, Events, Exchange, Exchanged, NewMessage, Outcome,
    Poll, Receive, Result, Seek, Sent, Settled,
};
pub use blocking::{blocking, checking};
pub use confirmation::{Confirmation, Unconfirmed};

/// The channel that takes the text of an export.
pub type Chunks = tokio::sync::mpsc::Sender<Vec<u8>>;

/// A future that makes a call stop waiting for messages once it completes.
pub type Stop<'a> = Pin<&'a mut (dyn Future<Output = ()> + Send)>;

/// Runs `work`, but drops it as soon as `stop` completes, and then gives `None`.
pub async fn unless<T>(stop: Stop<'_>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        () = stop => None,
        result = work => Some(result),
    }
}

/// What an ack, a nack or a release does about a job that an application's transaction has locked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfLocked {
    /// It waits a few seconds, and then the call fails.
    Wait,
    /// It answers [`Outcome::Locked`].
    Skip,
}

/// A place where queues are kept. The methods here carry messages, or concern the engine itself,
/// and all other calls are [`Operations`]. Every argument has passed its checks.
#[async_trait]
pub trait Engine: EventEngine + Operations {
    async fn commit(&self, commit: Cow<'_, Commit>) -> Result<Unconfirmed<Vec<Sent>>>;
    /// Leases messages, and stops waiting for them when `stop` completes. The embedded and
    /// PostgreSQL engines still return what they have leased by then. The remote one drops its
    /// request.
    async fn receive(&self, queue: &str, request: Receive, stop: Stop<'_>)
    -> Result<Vec<Delivery>>;
    async fn settle(
        &self,
        queue: &str,
        claims: Cow<'_, Claims>,
        how: Settlement,
        if_locked: IfLocked,
    ) -> Result<Unconfirmed<Vec<Settled>>>;

    /// Returns what a receive from several queues needs of this engine.
    fn receiver(&self) -> Receiver<'_>;
    /// Passes replies on to the broker that has their inbox, since this one does not.
    async fn forward_replies(&self, to: ReplyAddress, messages: Vec<NewMessage>) -> Result<()>;
    async fn export(&self, chunks: Chunks) -> Result<()>;
    fn max_message_size(&self) -> usize;
    /// Fails if the engine is in a state that only a restart can end.
    fn check_alive(&self) -> Result<()>;
    /// Fails if a send would fail now.
    async fn check_ready(&self) -> Result<()>;
    async fn close(&self) -> Result<()>;
}

/// The two ways in which an engine takes part in an [`Exchange`].
pub enum Receiver<'a> {
    /// The engine stores the queues, and the broker makes the exchange of its other calls.
    Local(&'a dyn Listen),
    /// The engine has a server make the exchange.
    Server(&'a dyn PassOn),
}

pub trait Listen: Sync {
    /// Joins the receivers that wait for a queue. Call it before first looking for messages, so that
    /// a wake-up that comes before the wait is kept.
    fn listen(&self, queue: &str) -> Result<Box<dyn Signal + '_>>;
}

/// A place among a queue's waiting receivers, one of which is woken when it may have a message.
pub trait Signal: Send + Sync {
    fn notify(&self) -> &tokio::sync::Notify;
}

#[async_trait]
pub trait PassOn: Sync {
    async fn exchange(&self, exchange: Exchange) -> Result<Exchanged>;
}

/// The calls that carry messages to and from topics.
#[async_trait]
pub trait EventEngine: Send + Sync {
    async fn publish(&self, topic: &str, messages: Vec<NewMessage>) -> Result<Range<u64>>;
    /// Leases a group's messages. `stop` ends the wait, as in [`Engine::receive`].
    async fn poll(&self, topic: &str, group: &str, request: Poll, stop: Stop<'_>)
    -> Result<Events>;
    async fn read(&self, topic: &str, from: Seek, request: Poll) -> Result<Events>;
    /// Settles a group's messages. The flag in `receipts` says whether to accept a receipt whose
    /// lease has lapsed.
    async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        receipts: (Vec<String>, bool),
        how: Settlement,
    ) -> Result<Vec<Outcome>>;
}

fn reader_left<T>(_: T) -> Error {
    Error::new(ErrorCode::Unavailable, "nobody reads the export")
}

pub fn closed() -> Error {
    Error::new(ErrorCode::Unavailable, "the broker is closed")
}

/// The `tracing` target of the few events that the command line shows even when it otherwise logs
/// nothing, such as an upgrade of stored data, or a connection that fell back from TLS.
pub const NOTICE: &str = "millpond::notice";
