//! The embedded engine's side of the broker's calls on queues.

use std::borrow::Cow;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::export::Line;
use millpond_core::reply::ReplyAddress;
use millpond_machine::{Purpose, Unread, repeated_answer};
use millpond_schema::Checks;

use super::bodies::Bodies;
use super::shared::Shared;
use super::stalled_receive::receive_with_time_left;
use super::{Embedded, blocking, sweeps};
use crate::engine::{Chunks, Engine, LocalEngine, Stop, check_bodies, import};
use crate::{
    Claims, Commit, Delivery, ErrorCount, Filter, Message, NewMessage, Outcome, Page, Purge, Queue,
    Receive, Redrive, Result, Sent, SettingsChange, Timestamp,
};

/// The size of a send that the journal must have room for, for the broker to count as ready.
const SMALL_SEND_BYTES: usize = 64 << 10;

/// How far a commit got under the lock.
enum CommitStep {
    /// The bodies have to pass these schema checks first.
    Check(Checks),
    Stored(Vec<Sent>),
    /// A commit with this idempotency key was made before, and this is its stored answer.
    Repeated(Bodies, Unread),
}

impl Embedded {
    pub(super) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(super) fn now(&self) -> Timestamp {
        self.shared().clock.now()
    }
}

#[async_trait]
impl Engine for Embedded {
    async fn commit(&self, mut commit: Cow<'_, Commit>) -> Result<Vec<Sent>> {
        // Bodies are checked outside the lock, and again if a schema changes meanwhile.
        let mut passed = Checks::default();
        loop {
            let begun = self.shared().begin_growing(|state| {
                if let Some(answer) = state.machine.earlier_answer(&commit) {
                    return Ok(CommitStep::Repeated(Bodies::pin(state, [&answer]), answer));
                }
                let checks = state.machine.checks_for(&commit)?;
                if !checks.are_among(&passed) {
                    return Ok(CommitStep::Check(checks));
                }
                state.run(|machine, cx| machine.commit(cx, &commit)).map(CommitStep::Stored)
            });
            let (step, end) = begun.await?;
            if !matches!(step, Ok(CommitStep::Check(_))) {
                self.shared().durable(end).await?;
            }
            match step? {
                CommitStep::Check(checks) => {
                    passed = checks.clone();
                    let checked = check_bodies(commit.into_owned(), checks);
                    commit = Cow::Owned(checked.await?);
                }
                CommitStep::Stored(sent) => return Ok(sent),
                CommitStep::Repeated(bodies, answer) => {
                    return repeated_answer(&commit, &bodies.load().await?.read(&answer)?);
                }
            }
        }
    }

    async fn receive(&self, queue: &str, request: Receive) -> Result<Vec<Delivery>> {
        receive_with_time_left(self.shared(), queue, &request, pin!(pending())).await
    }

    async fn receive_until(
        &self,
        queue: &str,
        request: Receive,
        stop: Stop<'_>,
    ) -> Result<Vec<Delivery>> {
        receive_with_time_left(self.shared(), queue, &request, stop).await
    }

    async fn settle(&self, queue: &str, claims: Claims, how: Settlement) -> Result<Vec<Outcome>> {
        self.shared().call(|machine, cx| machine.settle(cx, queue, &claims, &how)).await
    }

    async fn cancel(&self, queue: &str, ids: Vec<String>) -> Result<u64> {
        self.shared().call(|machine, cx| machine.cancel(cx, queue, &ids)).await
    }

    async fn redrive(&self, queue: &str, which: Redrive) -> Result<u64> {
        if let Redrive::Ids(ids) = &which {
            return self.shared().call(|machine, cx| machine.redrive_ids(cx, queue, ids)).await;
        }
        sweeps::redrive(self.shared(), queue, &which).await
    }

    async fn purge(&self, queue: &str, which: Purge) -> Result<u64> {
        sweeps::purge(self.shared(), queue, &which).await
    }

    async fn set_paused(&self, queue: &str, paused: bool) -> Result<Queue> {
        self.shared().call(|machine, cx| machine.set_paused(cx, queue, paused)).await
    }

    async fn configure(&self, queue: &str, change: SettingsChange) -> Result<Queue> {
        self.shared().call(|machine, cx| machine.configure(cx, queue, &change)).await
    }

    async fn delete_queue(&self, queue: &str) -> Result<Queue> {
        let deleted = self.shared().durably(|state| {
            state.waiters.retain(|_, waiters| Arc::strong_count(waiters) > 1);
            state.run(|machine, cx| machine.delete_queue(cx, queue))
        });
        deleted.await
    }

    async fn queue(&self, queue: &str) -> Result<Queue> {
        self.shared().call(|machine, cx| machine.queue(cx, queue)).await
    }

    async fn queues(&self, after: Option<&str>, limit: usize) -> Result<Page<Queue>> {
        self.shared().call(|machine, _| Ok(machine.queues(after, limit))).await
    }

    async fn message(&self, queue: &str, id: &str) -> Result<Message> {
        let found = self.shared().durably(|state| {
            let message = state.run(|machine, cx| machine.message(cx, queue, id))?;
            Ok((Bodies::pin(state, message.unread()), message))
        });
        // The record can be read only once it is written, which it is by the time it is durable.
        let (bodies, message) = found.await?;
        let bodies = bodies.load().await?;
        message.read(|unread| bodies.read(unread))
    }

    async fn messages(&self, queue: &str, filter: Filter) -> Result<Page<Message>> {
        sweeps::messages(self.shared(), queue, &filter).await
    }

    async fn errors(&self, queue: &str) -> Result<Vec<ErrorCount>> {
        sweeps::errors(self.shared(), queue).await
    }

    async fn forward_replies(&self, _: ReplyAddress, _: Vec<NewMessage>) -> Result<()> {
        // There is no other broker to forward to, so the client that waited for these replies has
        // left.
        Ok(())
    }

    async fn export(&self, chunks: Chunks) -> Result<()> {
        self.export_to(chunks).await
    }

    async fn import(&self, lines: Vec<Line>) -> Result<u64> {
        import::import(self, lines).await
    }

    fn local(&self) -> Result<&dyn LocalEngine> {
        Ok(self)
    }

    fn max_message_size(&self) -> usize {
        self.0.max_message_bytes
    }

    fn check_alive(&self) -> Result<()> {
        self.shared().locked(|_| Ok(()))
    }

    async fn check_ready(&self) -> Result<()> {
        let begun = self.shared().begin_growing(|state| {
            state.check_topics()?;
            state.run(|_, cx| cx.journal.reserve(SMALL_SEND_BYTES, Purpose::Grow))
        });
        let (room, end) = begun.await?;
        self.shared().durable(end).await.and(room)
    }

    async fn close(&self) -> Result<()> {
        let running = self.0.clone();
        blocking(move || running.close()).await
    }
}
