//! The broker's calls that are not promised to users. The server and the command line reach them
//! through the `internals` feature.

use std::borrow::Cow;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;

use millpond_core::operations::Operation;
use millpond_core::reply::{Reply, ReplyAddress};
use millpond_core::{Policy, Settlement, check};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::Broker;
use crate::engine::{IfLocked, Unconfirmed, closed};
use crate::inbox::Inbox;
use crate::{
    Claims, Commit, Delivery, Error, ErrorCode, Events, Exchange, Exchanged, NewMessage, Outcome,
    Poll, Receive, Result, Sent, Settled,
};

#[allow(async_fn_in_trait, reason = "callers know the type, and so see that it is `Send`")]
#[easy_ext::ext(BrokerInternals)]
pub impl Broker {
    /// Checks an operation, and has the engine perform it.
    async fn call<O: Operation>(&self, operation: O) -> Result<O::Reply> {
        operation.check()?;
        O::performer(&*self.engine)?.perform(operation).await
    }

    /// Commits as [`Broker::commit`] does, but leaves the wait for the disk to the caller. It only
    /// borrows the messages, since a protocol's front end needs them again if they are refused.
    async fn commit_unconfirmed(&self, commit: &Commit) -> Result<Unconfirmed<Vec<Sent>>> {
        check::commit(commit)?;
        self.engine.commit(Cow::Borrowed(commit)).await
    }

    /// Receives, and stops waiting when `stop` completes. A receive that is dropped instead may
    /// keep its messages leased for a moment afterwards.
    async fn receive_until(
        &self,
        queue: &str,
        request: Receive,
        stop: impl Future<Output = ()> + Send,
    ) -> Result<Vec<Delivery>> {
        check::queue(queue)?;
        check::receive(&request)?;
        self.engine.receive(queue, request, pin!(stop)).await
    }

    /// Makes an exchange, and stops waiting for jobs when `stop` completes.
    async fn exchange_until(
        &self,
        exchange: Exchange,
        stop: impl Future<Output = ()> + Send,
    ) -> Result<Exchanged> {
        self.exchange_unless(exchange, pin!(stop)).await
    }

    /// Acks, nacks, releases or extends leases.
    async fn settle(&self, queue: &str, claims: Claims, how: Settlement) -> Result<Vec<Outcome>> {
        let settled = self.settle_fully(queue, claims, how).await?;
        Ok(settled.into_iter().map(|settled| settled.outcome).collect())
    }

    /// Settles as [`Self::settle`] does, but with [`IfLocked::Skip`].
    async fn try_settle(
        &self,
        queue: &str,
        claims: Claims,
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        let settled =
            self.settle_unconfirmed(queue, Cow::Owned(claims), how, IfLocked::Skip).await?;
        Ok(settled.confirmed().await?.into_iter().map(|settled| settled.outcome).collect())
    }

    /// Settles as [`Self::settle`] does, and also says how long each extended lease now has.
    async fn settle_fully(
        &self,
        queue: &str,
        claims: Claims,
        how: Settlement,
    ) -> Result<Vec<Settled>> {
        self.settle_unconfirmed(queue, Cow::Owned(claims), how, IfLocked::Wait)
            .await?
            .confirmed()
            .await
    }

    /// Settles as [`Self::settle_fully`] does, but leaves the wait for the disk to the caller.
    async fn settle_unconfirmed(
        &self,
        queue: &str,
        claims: Cow<'_, Claims>,
        how: Settlement,
        if_locked: IfLocked,
    ) -> Result<Unconfirmed<Vec<Settled>>> {
        check::queue(queue)?;
        check::settlement(&claims, &how)?;
        self.engine.settle(queue, claims, how, if_locked).await
    }

    /// Returns the size limit of a body in bytes, so that a front end can refuse one before it has
    /// read it.
    fn max_message_size(&self) -> usize {
        self.engine.max_message_size()
    }

    /// Fails if the broker is in a state that only a restart can end.
    fn check_alive(&self) -> Result<()> {
        if self.is_closed.load(Relaxed) { Err(closed()) } else { self.engine.check_alive() }
    }

    /// Fails if a send would fail now.
    async fn check_ready(&self) -> Result<()> {
        self.engine.check_ready().await
    }

    /// Polls a topic for a group, and stops waiting when `stop` completes.
    async fn poll_until(
        &self,
        topic: &str,
        group: &str,
        request: Poll,
        stop: impl Future<Output = ()> + Send,
    ) -> Result<Events> {
        check::group(topic, group)?;
        check::poll(&request)?;
        self.engine.poll(topic, group, request, pin!(stop)).await
    }

    /// Acks, nacks, releases or extends a group's leases.
    async fn settle_events(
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

    /// Sends several replies to one client.
    async fn reply_batch(&self, to: ReplyAddress, messages: Vec<NewMessage>) -> Result<()> {
        check::replies(&messages)?;
        let limit = self.max_message_size();
        messages.iter().try_for_each(|message| Policy::check_size_against(message, limit))?;
        if self.inboxes.has(to) {
            self.inboxes.put(to, messages.into_iter().map(Reply::new));
            return Ok(());
        }
        self.engine.forward_replies(to, messages).await
    }

    /// Opens an inbox for replies. `address` has to be random, since knowing it is the permission
    /// to reply.
    fn open_inbox(&self, address: ReplyAddress) -> Inbox {
        self.inboxes.open(address)
    }

    /// Starts an export on a task of its own.
    fn export(&self) -> Export {
        let broker = self.clone();
        let (sender, chunks) = mpsc::channel(2);
        Export { chunks, writer: Some(tokio::spawn(async move { broker.export_to(sender).await })) }
    }

    /// Writes an export to `chunks`, on the caller's task.
    async fn export_to(&self, chunks: mpsc::Sender<Vec<u8>>) -> Result<()> {
        self.engine.export(chunks).await
    }
}

/// An export that is being written. Dropping it stops the export.
pub struct Export {
    chunks: mpsc::Receiver<Vec<u8>>,
    writer: Option<JoinHandle<Result<()>>>,
}

impl Export {
    /// The next piece of its text. `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let chunk = self.chunks.recv().await;
        if let Some(writer) = self.writer.take_if(|_| chunk.is_none()) {
            writer.await.map_err(|error| Error::new(ErrorCode::Storage, error.to_string()))??;
        }
        Ok(chunk)
    }
}
