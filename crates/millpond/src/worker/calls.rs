//! A worker's calls on its broker, and what it does when they fail.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use millpond_core::Settlement;
use millpond_core::check::{MAX_BATCH, MAX_BATCH_BYTES, MAX_RESULT_BYTES};
use millpond_core::internal::*;
use tokio::time::{sleep, timeout};

use super::WorkerConfig;
use super::leases::Attempt;
use crate::broker::BrokerInternals;
use crate::{Claims, Delivery, Error, ErrorCode, Exchange, Outcome, Receive, Result};

const LONG_WAIT: Duration = Duration::from_secs(30);
/// The wait of a receive under `until_empty`. It is short because nothing tells a waiting receive
/// that the queue has become empty.
const SHORT_WAIT: Duration = Duration::from_millis(200);
/// The pause after a receive first fails. It doubles with each failure, up to [`LONGEST_PAUSE`].
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The pause before failed settlements are tried again.
const SETTLE_PAUSE: Duration = Duration::from_millis(200);
/// How long to wait for a settlement or an extension. These are safe to repeat, and the connection
/// may be dead.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// The jobs of one receive, each after its queue.
pub type Fetched = Vec<(Arc<str>, Delivery)>;

/// An ack, nack or release that the broker has not confirmed yet.
#[derive(Clone)]
pub struct PendingSettlement {
    pub receipt: String,
    pub attempt: Attempt,
    pub how: Settlement,
    /// Whether it has been sent before. That try may have taken effect.
    pub is_repeat: bool,
}

/// The settlements of a batch that have to be tried again.
#[derive(Default)]
pub struct Unsettled {
    /// Those whose calls have failed.
    pub failed: Vec<PendingSettlement>,
    /// Those whose jobs an open transaction holds. Each try keeps their leases alive.
    pub locked: Vec<PendingSettlement>,
}

impl WorkerConfig {
    fn is_worth_retrying(&self, error: &Error) -> bool {
        // A storage error is retried on a server, which gets restarted. An embedded broker in this
        // process does not, and fails `check_alive`.
        (error.is_retryable() || error.code() == ErrorCode::Storage)
            && self.broker.check_alive().is_ok()
    }

    /// Receives up to `room` jobs, perhaps none, and retries while the broker is down. Returns
    /// `None` if the worker runs `until_empty` and its queues are empty.
    pub(super) async fn fetch(&self, room: usize, is_idle: bool) -> Result<Option<Fetched>> {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.try_fetch(room, is_idle).await {
                Err(error) if self.is_worth_retrying(&error) => {
                    if pause == FIRST_PAUSE {
                        tracing::warn!(
                            "cannot receive from {:?}, and will keep trying: {error}",
                            self.queues.join(", ")
                        );
                    }
                    sleep(pause).await;
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
                fetched => return fetched,
            }
        }
    }

    async fn try_fetch(&self, room: usize, is_idle: bool) -> Result<Option<Fetched>> {
        let receive = |wait| self.receive(self.receive.clone().max(room.min(MAX_BATCH)).wait(wait));
        if !self.until_empty {
            return receive(LONG_WAIT).await.map(Some);
        } else if !is_idle {
            return receive(SHORT_WAIT).await.map(Some);
        }
        let jobs = receive(Duration::ZERO).await?;
        if !jobs.is_empty() {
            return Ok(Some(jobs));
        }
        for queue in &self.queues {
            let counts = self.broker.queue(queue).await?.counts;
            if counts.ready + counts.leased + counts.scheduled > 0 {
                return receive(5 * SHORT_WAIT).await.map(Some);
            }
        }
        Ok(None)
    }

    pub(super) fn exchange(&self, request: Receive) -> Exchange {
        Exchange::new(self.queues.iter().map(|queue| &**queue), request)
    }

    async fn receive(&self, request: Receive) -> Result<Fetched> {
        if let [queue] = &self.queues[..] {
            let jobs = self.broker.receive(queue, request).await?;
            return Ok(jobs.into_iter().map(|job| (queue.clone(), job)).collect());
        }
        let jobs = self.broker.exchange(self.exchange(request)).await?.messages;
        Ok(jobs.into_iter().map(|(queue, job)| (queue.into(), job)).collect())
    }

    /// Sends settlements, and returns those to try again. Retries have no deadline, since a
    /// settlement counts even after its lease has lapsed.
    pub(super) async fn settle(&self, settlements: Vec<PendingSettlement>) -> Unsettled {
        // Acks without results go by themselves, since on one queue they are one plain call. Of the
        // others, so few go together that their results always fit.
        let (plain, others): (Vec<_>, Vec<_>) =
            settlements.into_iter().partition(|pending| pending.how == Settlement::ACK);
        let batches =
            plain.chunks(MAX_BATCH).chain(others.chunks(MAX_BATCH_BYTES / MAX_RESULT_BYTES));
        let calls = batches.map(|batch| async move {
            let all = batch.iter().map(|it| (&*it.attempt.queue, &*it.receipt, &it.how));
            (batch, self.call(all.collect()).await)
        });
        let mut again = Unsettled::default();
        for (batch, result) in join_all(calls.collect::<Vec<_>>()).await {
            let queue = &batch[0].attempt.queue;
            match result {
                Ok(outcomes) => {
                    let locked = batch.iter().zip(&outcomes).filter(|it| *it.1 == Outcome::Locked);
                    again.locked.extend(locked.map(|(pending, _)| pending.clone()));
                    self.count_acks(batch, outcomes);
                }
                Err(error) if self.is_worth_retrying(&error) => {
                    if !batch[0].is_repeat {
                        tracing::warn!(
                            "cannot settle jobs of {queue:?}, and will keep trying: {error}"
                        );
                    }
                    let repeat = |pending: &PendingSettlement| PendingSettlement {
                        is_repeat: true,
                        ..pending.clone()
                    };
                    again.failed.extend(batch.iter().map(repeat));
                }
                Err(error) => tracing::warn!(
                    "cannot settle {} of the jobs of {queue:?}, which will come again: {error}",
                    batch.len()
                ),
            }
        }
        if !again.failed.is_empty() {
            sleep(SETTLE_PAUSE).await;
        }
        again
    }

    fn count_acks(&self, batch: &[PendingSettlement], outcomes: Vec<Outcome>) {
        let mut done = 0;
        for (ack, outcome) in batch.iter().zip(outcomes).filter(|(it, _)| it.how.is_ack()) {
            match outcome {
                Outcome::Ok => done += 1,
                Outcome::Gone => done += u64::from(ack.is_repeat),
                Outcome::Locked => {}
                _ => tracing::warn!(
                    "job {} succeeded after its lease was lost, and may run again",
                    ack.attempt.id
                ),
            }
        }
        self.done.fetch_add(done, Relaxed);
    }

    /// Extends the leases, and returns each receipt with its outcome, or with `None` if the call
    /// failed.
    pub(super) async fn extend(
        &self,
        leases: Vec<(Arc<str>, String)>,
    ) -> Vec<(String, Option<Outcome>)> {
        let mut outcomes = Vec::new();
        let extend = Settlement::Extend(None, None);
        for batch in leases.chunks(MAX_BATCH) {
            let all = batch.iter().map(|(queue, receipt)| (&**queue, &**receipt, &extend));
            let mut answers = self.call(all.collect()).await.unwrap_or_default().into_iter();
            outcomes.extend(batch.iter().map(|(_, receipt)| (receipt.clone(), answers.next())));
        }
        outcomes
    }

    /// Makes settlements, each after its queue and its receipt, in one round trip.
    async fn call(&self, all: Vec<(&str, &str, &Settlement)>) -> Result<Vec<Outcome>> {
        let (queue, _, how) = all[0];
        let call = async {
            if all.iter().all(|other| (other.0, other.2) == (queue, how)) {
                let receipts = all.iter().map(|(_, receipt, _)| receipt.to_string()).collect();
                return self.broker.try_settle(queue, Claims::Late(receipts), how.clone()).await;
            }
            let mut exchange = self.exchange(Receive::new().max(0)).late();
            for &(queue, receipt, how) in &all {
                exchange = exchange.settle(queue, receipt, how.clone());
            }
            let settled = self.broker.exchange(exchange).await?.settled;
            Ok(settled.into_iter().map(|settled| settled.outcome).collect())
        };
        let silence = |_| Error::new(ErrorCode::Unavailable, "the broker does not answer");
        timeout(CALL_TIMEOUT, call).await.map_err(silence)?
    }
}
