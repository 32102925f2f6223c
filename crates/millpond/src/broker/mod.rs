mod backlogs;
mod catalog;
mod local;
mod replies;
mod topics;
mod transfer;

use std::borrow::Cow;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Settlement, check};

use crate::engine::{Engine, closed};
use crate::inbox::Inboxes;
use crate::{
    Claims, Commit, Delivery, Error, ErrorCode, ErrorCount, Filter, Limit, Message, Nack,
    NewMessage, Options, Outcome, Page, Purge, Queue, Receive, Redrive, Result, Sent,
    SettingsChange,
};
use backlogs::FutureBacklogs;
pub use transfer::Export;

/// A handle on a set of queues and topics. Clones are cheap and share them. It needs a Tokio runtime.
///
/// A call returns once all that it wrote or saw is as durable as the broker was opened to make it. Only
/// a receive's own leases in a directory are not waited for: they are synced within a second.
/// Calls that run at the same time share their syncs. A call whose future is dropped may still take
/// effect, except that a dropped receive releases what it had leased.
#[derive(Clone)]
pub struct Broker {
    engine: Arc<dyn Engine>,
    inboxes: Arc<Inboxes>,
    is_closed: Arc<AtomicBool>,
    future_backlogs: Arc<FutureBacklogs>,
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").finish_non_exhaustive()
    }
}

impl Broker {
    /// Opens a broker with the default [`Options`].
    ///
    /// | location | where the queues are |
    /// |---|---|
    /// | a path | in that directory, which is created if missing and has one owner at a time |
    /// | `memory:` | in this process alone, and gone when it is closed |
    /// | `postgres://user@host/database` | in that database, with the `postgres` feature |
    /// | `http://host:port`, `https://user:password@host:port` | on a millpond server |
    pub async fn open(location: impl AsRef<Path>) -> Result<Self> {
        Options::new().open(location).await
    }

    pub(crate) fn new(engine: Arc<dyn Engine>, inboxes: Arc<Inboxes>) -> Self {
        Self { engine, inboxes, is_closed: Arc::default(), future_backlogs: Arc::default() }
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

    /// Acks, nacks and sends in one atomic step, and answers for the sends. If any lease is not
    /// held, it fails with [`ErrorCode::LeaseLost`] and changes nothing.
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
        self.engine.commit(Cow::Owned(commit)).await
    }

    /// The same for millpond's own front ends, which need the messages again after a refusal.
    #[doc(hidden)]
    pub async fn commit_borrowed(&self, commit: &Commit) -> Result<Vec<Sent>> {
        check::commit(commit)?;
        self.engine.commit(Cow::Borrowed(commit)).await
    }

    /// Leases the next messages, highest priority first, and starts an attempt on each.
    pub async fn receive(&self, queue: &str, request: Receive) -> Result<Vec<Delivery>> {
        check::queue(queue)?;
        check::receive(&request)?;
        self.engine.receive(queue, request).await
    }

    /// For millpond's own front ends: a receive that stops waiting when `stop` is over. One that is
    /// dropped instead may hold messages for a moment afterwards.
    #[doc(hidden)]
    pub async fn receive_until(
        &self,
        queue: &str,
        request: Receive,
        stop: impl Future<Output = ()> + Send,
    ) -> Result<Vec<Delivery>> {
        check::queue(queue)?;
        check::receive(&request)?;
        self.engine.receive_until(queue, request, std::pin::pin!(stop)).await
    }

    /// Finishes messages. There is one outcome for each receipt, in order.
    pub async fn ack(&self, queue: &str, receipts: impl Into<Claims>) -> Result<Vec<Outcome>> {
        self.settle(queue, receipts.into(), Settlement::Ack).await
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
        self.settle(queue, receipts.into(), Settlement::Extend(lease)).await
    }

    /// The four calls above in one, for millpond's own front ends.
    #[doc(hidden)]
    pub async fn settle(
        &self,
        queue: &str,
        claims: Claims,
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        check::queue(queue)?;
        check::settlement(&claims, &how)?;
        self.engine.settle(queue, claims, how).await
    }

    /// Cancels scheduled, ready, leased and dead messages, and counts them.
    pub async fn cancel(
        &self,
        queue: &str,
        ids: impl IntoIterator<Item: Into<String>>,
    ) -> Result<u64> {
        let ids: Vec<String> = ids.into_iter().map(Into::into).collect();
        check::queue(queue)?;
        check::ids(&ids)?;
        self.engine.cancel(queue, ids).await
    }

    /// Makes dead messages ready, with all their attempts and no `ttl`, and counts them.
    pub async fn redrive(&self, queue: &str, which: Redrive) -> Result<u64> {
        check::queue(queue)?;
        check::redrive(&which)?;
        self.engine.redrive(queue, which).await
    }

    /// Removes messages for good, and counts them.
    pub async fn purge(&self, queue: &str, which: Purge) -> Result<u64> {
        check::queue(queue)?;
        if let Purge::State(state) = which {
            check::state(state)?;
        }
        self.engine.purge(queue, which).await
    }

    /// Stops deliveries. Sends and settlements go on.
    pub async fn pause(&self, queue: &str) -> Result<Queue> {
        check::queue(queue)?;
        self.engine.set_paused(queue, true).await
    }

    /// Lets deliveries go on.
    pub async fn resume(&self, queue: &str) -> Result<Queue> {
        check::queue(queue)?;
        self.engine.set_paused(queue, false).await
    }

    /// Changes a queue's settings, and creates it if need be.
    pub async fn configure(&self, queue: &str, change: SettingsChange) -> Result<Queue> {
        check::queue(queue)?;
        self.engine.configure(queue, change).await
    }

    /// Removes a queue with its settings and messages, and returns it as it was.
    pub async fn delete_queue(&self, queue: &str) -> Result<Queue> {
        check::queue(queue)?;
        self.engine.delete_queue(queue).await
    }

    /// A queue's settings and counts.
    pub async fn queue(&self, queue: &str) -> Result<Queue> {
        check::queue(queue)?;
        self.engine.queue(queue).await
    }

    /// Up to `limit` queues, in the order of their names, from a page's [`Page::next`] on.
    pub async fn queues(&self, after: Option<&str>, limit: usize) -> Result<Page<Queue>> {
        check::count("limit", limit)?;
        self.engine.queues(after, limit).await
    }

    /// Reads one message without leasing it. If it waits, [`Message::waiting`] says what for.
    pub async fn message(&self, queue: &str, id: &str) -> Result<Message> {
        check::queue(queue)?;
        check::name("id", id)?;
        self.engine.message(queue, id).await
    }

    /// Lists messages without leasing them: the ready ones in the order of delivery, those that
    /// wait for their key, and then the leased, scheduled, dead, done and canceled ones, each by
    /// their time.
    pub async fn messages(&self, queue: &str, filter: Filter) -> Result<Page<Message>> {
        check::queue(queue)?;
        check::count("limit", filter.parts().limit)?;
        filter.parts().state.map(check::state).transpose()?;
        let Some(id) = &filter.parts().id else { return self.engine.messages(queue, filter).await };
        let found = match self.message(queue, id).await {
            // Unless it is the queue that is missing.
            Err(error) if error.code() == ErrorCode::NotFound => {
                self.settings(queue).await.map(|_| None)?
            }
            found => Some(found?),
        };
        let is_wanted = |message: &Message| {
            filter.parts().state.is_none_or(|state| state == message.state)
                && (filter.parts().key.is_none() || filter.parts().key == message.key)
                && message
                    .last_error
                    .as_deref()
                    .unwrap_or_default()
                    .contains(filter.parts().error.as_deref().unwrap_or_default())
        };
        Ok(Page::new(found.into_iter().filter(is_wanted).collect(), None))
    }

    /// The errors of a queue's dead messages, commonest first, and 10,000 at most.
    pub async fn errors(&self, queue: &str) -> Result<Vec<ErrorCount>> {
        check::queue(queue)?;
        self.engine.errors(queue).await
    }

    /// For millpond's own front ends, to refuse a body before they have read it.
    #[doc(hidden)]
    pub fn max_message_size(&self) -> usize {
        self.engine.max_message_size()
    }

    /// For millpond's own `/healthz`: fails if only a restart can help.
    #[doc(hidden)]
    pub fn check_alive(&self) -> Result<()> {
        if self.is_closed.load(Relaxed) { Err(closed()) } else { self.engine.check_alive() }
    }

    /// For millpond's own `/readyz`: fails if a send would fail now.
    #[doc(hidden)]
    pub async fn check_ready(&self) -> Result<()> {
        self.engine.check_ready().await
    }

    /// Syncs and lets go of the directory, or of the database. Later calls fail on every clone, and so do
    /// waiting receives, unless they wait on a server. Dropping the last clone does the same, but cannot
    /// report a failure, and on a directory it blocks.
    pub async fn close(&self) -> Result<()> {
        self.is_closed.store(true, Relaxed);
        self.engine.close().await
    }
}
