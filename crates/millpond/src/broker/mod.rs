//! The broker, and its calls on queues.

mod catalog;
mod exchange;
mod internals;
mod jobs;
pub mod open;
mod topics;

use std::borrow::Cow;
use std::fmt;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millpond_core::json::api::ListQuery;
use millpond_core::operations::*;
use millpond_core::{Settlement, check};

use crate::engine::Engine;
use crate::inbox::Inboxes;
use crate::{
    Claims, Commit, Delivery, Error, ErrorCode, ErrorCount, Filter, Limit, Message, Nack,
    NewMessage, Outcome, Page, Purge, Queue, Receive, Redrive, Result, Sent, SettingsChange,
};
pub use internals::{BrokerInternals, Export};

/// A handle on a set of queues and topics. Clones are cheap and share them. It needs a Tokio
/// runtime.
///
/// A call returns once all that it wrote or saw is as durable as the broker was opened to make it.
/// Only a receive's own leases in a directory are not waited for: they are synced within a second.
/// Calls that run at the same time share their syncs. A call whose future is dropped may still take
/// effect, except that a dropped receive releases what it had leased.
#[derive(Clone)]
pub struct Broker {
    engine: Arc<dyn Engine>,
    inboxes: Arc<Inboxes>,
    is_closed: Arc<AtomicBool>,
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").finish_non_exhaustive()
    }
}

impl Broker {
    pub(crate) fn new(engine: Arc<dyn Engine>, inboxes: Arc<Inboxes>) -> Self {
        Self { engine, inboxes, is_closed: Arc::default() }
    }

    /// Sends one message. The queue is created on first use.
    pub async fn send(&self, queue: &str, message: impl Into<NewMessage>) -> Result<Sent> {
        let sent = self.commit(Commit::new().send(queue, message)).await?.pop();
        sent.ok_or_else(|| Error::new(ErrorCode::Unavailable, "the send was answered with no id"))
    }

    /// Sends up to 10,000 messages, all of them or none.
    pub async fn send_batch(
        &self,
        queue: &str,
        messages: impl IntoIterator<Item: Into<NewMessage>>,
    ) -> Result<Vec<Sent>> {
        self.commit(Commit::new().send_batch(queue, messages)).await
    }

    /// Acks, nacks and sends in one atomic step, and returns one `Sent` for each message sent. If
    /// any lease is not held, it fails with [`ErrorCode::LeaseLost`] and changes nothing.
    ///
    /// ```
    /// # use millpond::{Broker, Commit, Receive};
    /// # #[tokio::main]
    /// # async fn main() -> millpond::Result<()> {
    /// # let broker = Broker::open("memory:").await?;
    /// # broker.send("resize", "cat.jpg").await?;
    /// for job in broker.receive("resize", Receive::new()).await? {
    ///     let next = Commit::new().ack("resize", job.receipt).send("upload", "cat-small.jpg");
    ///     broker.commit(next).await?;
    /// }
    /// assert_eq!(broker.queue("upload").await?.counts.ready, 1);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn commit(&self, commit: Commit) -> Result<Vec<Sent>> {
        check::commit(&commit)?;
        self.engine.commit(Cow::Owned(commit)).await?.confirmed().await
    }

    /// Leases the next messages, highest priority first, and starts an attempt on each.
    pub async fn receive(&self, queue: &str, request: Receive) -> Result<Vec<Delivery>> {
        self.receive_until(queue, request, pending()).await
    }

    /// Finishes messages. There is one outcome for each receipt, in order.
    pub async fn ack(&self, queue: &str, receipts: impl Into<Claims>) -> Result<Vec<Outcome>> {
        self.settle(queue, receipts.into(), Settlement::ACK).await
    }

    /// Ends attempts in failure. Each message is retried, or dead if it has no attempts left.
    pub async fn nack(
        &self,
        queue: &str,
        receipts: impl Into<Claims>,
        nack: Nack,
    ) -> Result<Vec<Outcome>> {
        self.settle(queue, receipts.into(), Settlement::Nack(nack)).await
    }

    /// Gives messages back without using up an attempt. With no `delay` they keep their places.
    pub async fn release(
        &self,
        queue: &str,
        receipts: impl Into<Claims>,
        delay: Duration,
    ) -> Result<Vec<Outcome>> {
        self.settle(queue, receipts.into(), Settlement::Release(delay)).await
    }

    /// Makes leases end `lease` from now, or their own length from now, but never past the queue's
    /// `timeout`.
    pub async fn extend(
        &self,
        queue: &str,
        receipts: impl Into<Claims>,
        lease: Option<Limit<Duration>>,
    ) -> Result<Vec<Outcome>> {
        self.settle(queue, receipts.into(), Settlement::Extend(lease, None)).await
    }

    /// Cancels scheduled, ready, leased and dead messages, and counts them.
    pub async fn cancel(
        &self,
        queue: &str,
        ids: impl IntoIterator<Item: Into<String>>,
    ) -> Result<u64> {
        self.call(CancelMessages::new(queue, ids.into_iter().map(Into::into).collect())).await
    }

    /// Makes dead messages ready, with all their attempts and no `ttl`, and counts them.
    pub async fn redrive(&self, queue: &str, which: Redrive) -> Result<u64> {
        self.call(RedriveMessages::new(queue, which)).await
    }

    /// Removes messages for good, and counts them.
    pub async fn purge(&self, queue: &str, which: Purge) -> Result<u64> {
        self.call(PurgeMessages::new(queue, which)).await
    }

    /// Stops deliveries. Sends, acks and the other calls on leases still work.
    pub async fn pause(&self, queue: &str) -> Result<Queue> {
        self.call(PauseQueue::new(queue)).await
    }

    /// Restarts the deliveries of a paused queue.
    pub async fn resume(&self, queue: &str) -> Result<Queue> {
        self.call(ResumeQueue::new(queue)).await
    }

    /// Changes a queue's settings, and creates it if need be.
    pub async fn configure(&self, queue: &str, change: SettingsChange) -> Result<Queue> {
        self.call(ConfigureQueue::new(queue, change)).await
    }

    /// Removes a queue with its settings and messages, and returns it as it was.
    pub async fn delete_queue(&self, queue: &str) -> Result<Queue> {
        self.call(DeleteQueue::new(queue)).await
    }

    /// A queue's settings and counts.
    pub async fn queue(&self, queue: &str) -> Result<Queue> {
        self.call(ShowQueue::new(queue)).await
    }

    /// Up to `limit` queues, in the order of their names, from a page's [`Page::next`] on.
    pub async fn queues(&self, after: Option<&str>, limit: usize) -> Result<Page<Queue>> {
        self.call(ListQueues::new(ListQuery::new(after, limit))).await
    }

    /// Reads one message and its story, without leasing it. If it waits, [`Message::waiting`] says
    /// what for.
    pub async fn message(&self, queue: &str, id: &str) -> Result<Message> {
        self.wait_for(queue, id, Duration::ZERO).await
    }

    /// Lists messages without leasing them: the ready ones in the order of delivery, those that
    /// wait for their key, and then the leased, scheduled, dead, done and canceled ones, each by
    /// their time.
    pub async fn messages(&self, queue: &str, filter: Filter) -> Result<Page<Message>> {
        self.call(ListMessages::new(queue, filter)).await
    }

    /// The errors of a queue's dead messages, commonest first, and 10,000 at most.
    pub async fn errors(&self, queue: &str) -> Result<Vec<ErrorCount>> {
        self.call(ListErrors::new(queue)).await
    }

    /// Answers a STOMP or TTMP client that waits for a reply. `to` is the `reply-to` header of its
    /// request. On PostgreSQL the client can be connected to any server.
    ///
    /// A reply has a body, a content type and headers. It is not durable, and is dropped without an
    /// error if the client has left or has too many that it has not read.
    pub async fn reply(&self, to: &str, message: impl Into<NewMessage>) -> Result<()> {
        self.reply_batch(to.parse()?, vec![message.into()]).await
    }

    /// Syncs and lets go of the directory, or of the database. Later calls fail on every clone, and
    /// so do waiting receives, unless they wait on a server. Dropping the last clone does the same,
    /// but cannot report a failure, and on a directory it blocks.
    pub async fn close(&self) -> Result<()> {
        self.is_closed.store(true, Relaxed);
        self.engine.close().await
    }
}
