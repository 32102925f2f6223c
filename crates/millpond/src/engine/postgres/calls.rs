//! The calls that carry messages to and from queues, and those on the engine itself.

use std::borrow::Cow;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::check::MAX_WAIT;
use millpond_core::operations::{LocalOperations, Operations};
use millpond_core::reply::ReplyAddress;

use super::Postgres;
use super::waiters::Subject;
use crate::engine::{Chunks, Engine, IfLocked, Listen, Receiver, Signal, Stop, Unconfirmed};
use crate::{Claims, Commit, Delivery, NewMessage, Receive, Result, Sent, Settled};

#[async_trait]
impl Engine for Postgres {
    async fn commit(&self, commit: Cow<'_, Commit>) -> Result<Unconfirmed<Vec<Sent>>> {
        self.database.commit(commit.into_owned()).await.map(Unconfirmed::ready)
    }

    async fn receive(
        &self,
        queue: &str,
        request: Receive,
        stop: Stop<'_>,
    ) -> Result<Vec<Delivery>> {
        self.database.receive(queue, request, stop).await
    }

    async fn settle(
        &self,
        queue: &str,
        claims: Cow<'_, Claims>,
        how: Settlement,
        if_locked: IfLocked,
    ) -> Result<Unconfirmed<Vec<Settled>>> {
        self.database
            .settle(queue, claims.into_owned(), &how, if_locked)
            .await
            .map(Unconfirmed::ready)
    }

    fn receiver(&self) -> Receiver<'_> {
        Receiver::Local(self)
    }

    async fn forward_replies(&self, to: ReplyAddress, messages: Vec<NewMessage>) -> Result<()> {
        self.database.forward_replies(to, messages).await
    }

    async fn export(&self, chunks: Chunks) -> Result<()> {
        self.export_to(chunks).await
    }

    fn max_message_size(&self) -> usize {
        self.database.max_message_bytes.load(Relaxed)
    }

    fn check_alive(&self) -> Result<()> {
        Ok(())
    }

    async fn check_ready(&self) -> Result<()> {
        // This writes nothing, but a standby refuses it.
        self.run_urgent("delete from millpond.uncreated_queues where false", &[]).await.map(drop)
    }

    async fn close(&self) -> Result<()> {
        self.tasks.lock().abort_all();
        self.database.pool.close().await;
        self.database.waiters.wake_all();
        Ok(())
    }
}

impl Listen for Postgres {
    fn listen(&self, queue: &str) -> Result<Box<dyn Signal + '_>> {
        Ok(Box::new(self.database.waiters.join(MAX_WAIT, || Subject::Queue(queue.into()))))
    }
}

impl Operations for Postgres {
    fn local(&self) -> Result<&dyn LocalOperations> {
        Ok(self)
    }
}
