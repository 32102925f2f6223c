//! The calls that carry messages to and from queues, and those on the engine itself.

use std::borrow::Cow;
use std::sync::Arc;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::internal::*;
use millpond_core::operations::{LocalOperations, Operations};
use millpond_core::reply::ReplyAddress;
use millpond_log::raw::Position;
use millpond_machine::{Context, Machine, Purpose, Unread, repeated_answer};
use millpond_schema::Checks;
use tokio::sync::Notify;

use super::bodies::Bodies;
use super::committer::Waiter;
use super::receive::receive;
use super::shared::Shared;
use super::{Embedded, blocking, dead_letters};
use crate::engine::shared_rules::check_bodies;
use crate::engine::{Chunks, Engine, IfLocked, Listen, Receiver, Signal, Stop, Unconfirmed};
use crate::{Claims, Commit, Delivery, NewMessage, Receive, Result, Sent, Settled, Timestamp};

/// The size of a send that the journal must have room for, for the broker to count as ready.
const SMALL_SEND_BYTES: usize = 64 << 10;

/// How far a commit got under the lock.
enum CommitStep {
    /// The bodies have to pass these schema checks first.
    Check(Checks),
    /// The commit was made. The flag says whether jobs are on their way to a dead-letter queue.
    Stored(Vec<Sent>, bool),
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

    /// Checks a commit's bodies against their schemas, and calls `apply` with it under the lock.
    pub(super) async fn commit_by(
        &self,
        mut commit: Cow<'_, Commit>,
        apply: impl Fn(&mut Machine, &mut Context, &Commit) -> Result<Vec<Sent>>,
    ) -> Result<Unconfirmed<Vec<Sent>>> {
        // Bodies are checked outside the lock, and again if a schema changes meanwhile.
        let mut passed = Checks::default();
        loop {
            let begun = self.shared().begin_growing(|state| {
                if let Some(answer) = state.machine.earlier_answer(&commit) {
                    return Ok(CommitStep::Repeated(
                        Bodies::pin(state, answer.locations()),
                        answer,
                    ));
                }
                let checks = state.machine.checks_for(&commit)?;
                if !checks.are_among(&passed) {
                    return Ok(CommitStep::Check(checks));
                }
                let sent = state.run(|machine, cx| apply(machine, cx, &commit))?;
                Ok(CommitStep::Stored(sent, state.machine.has_leaving_jobs()))
            });
            let (step, end) = begun.await?;
            match self.shared().unless_refused(step, end).await? {
                CommitStep::Check(checks) => {
                    passed = checks.clone();
                    let checked = Box::pin(check_bodies(commit.into_owned(), checks));
                    commit = Cow::Owned(checked.await?);
                }
                CommitStep::Stored(sent, has_leaving_jobs) => {
                    let has_to_move = has_leaving_jobs && !commit.parts().settlements.is_empty();
                    return self.answer(sent, end, has_to_move).await;
                }
                CommitStep::Repeated(bodies, answer) => {
                    self.shared().durable(end).await?;
                    let answer = answer.read(&Box::pin(bodies.load()).await?)?;
                    return repeated_answer(&commit, &answer).map(Unconfirmed::ready);
                }
            }
        }
    }

    /// Answers a call whose records end at `end`. With `has_to_move`, the jobs that it has made dead
    /// first move to their dead-letter queues.
    async fn answer<T>(
        &self,
        answer: T,
        end: Position,
        has_to_move: bool,
    ) -> Result<Unconfirmed<T>> {
        let confirmation = self.shared().committer.confirm(end, Waiter::Call)?;
        if !has_to_move {
            return Ok(Unconfirmed { answer, confirmation });
        }
        confirmation.await?;
        Box::pin(dead_letters::move_for_caller(self.shared())).await;
        Ok(Unconfirmed::ready(answer))
    }
}

#[async_trait]
impl Engine for Embedded {
    async fn commit(&self, commit: Cow<'_, Commit>) -> Result<Unconfirmed<Vec<Sent>>> {
        self.commit_by(commit, Machine::commit).await
    }

    async fn receive(
        &self,
        queue: &str,
        request: Receive,
        stop: Stop<'_>,
    ) -> Result<Vec<Delivery>> {
        receive(self.shared(), queue, &request, stop).await
    }

    async fn settle(
        &self,
        queue: &str,
        claims: Cow<'_, Claims>,
        how: Settlement,
        _: IfLocked,
    ) -> Result<Unconfirmed<Vec<Settled>>> {
        let (settled, end) = self.shared().begin(|state| {
            let settled = state.run(|machine, cx| machine.settle(cx, queue, &claims, &how))?;
            Ok((settled, state.machine.has_leaving_jobs()))
        })?;
        let (settled, has_leaving_jobs) = self.shared().unless_refused(settled, end).await?;
        self.answer(settled, end, has_leaving_jobs && matches!(how, Settlement::Nack(_))).await
    }

    fn receiver(&self) -> Receiver<'_> {
        Receiver::Local(self)
    }

    async fn forward_replies(&self, _: ReplyAddress, _: Vec<NewMessage>) -> Result<()> {
        // There is no other broker to forward to, so the client that waited for these replies has
        // left.
        Ok(())
    }

    async fn export(&self, chunks: Chunks) -> Result<()> {
        self.export_to(chunks).await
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

impl Listen for Embedded {
    fn listen(&self, queue: &str) -> Result<Box<dyn Signal + '_>> {
        let (waiters, _) = self.shared().begin(|state| state.waiters_of(queue))?;
        Ok(Box::new(waiters))
    }
}

impl Signal for Arc<Notify> {
    fn notify(&self) -> &Notify {
        self
    }
}

impl Operations for Embedded {
    fn local(&self) -> Result<&dyn LocalOperations> {
        Ok(self)
    }
}
