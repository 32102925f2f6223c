//! A worker's calls on its broker, and what it does when they fail.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;
use tokio::time::{sleep, timeout};

use super::WorkerConfig;
use super::leases::Attempt;
use crate::broker::BrokerInternals;
use crate::{Claims, Delivery, Error, ErrorCode, Outcome, Result};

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

/// An ack, nack or release that the broker has not confirmed yet.
#[derive(Clone)]
pub struct PendingSettlement {
    pub receipt: String,
    pub attempt: Attempt,
    pub how: Settlement,
    /// Whether it has been sent before. That try may have taken effect.
    pub is_repeat: bool,
}

impl WorkerConfig {
    fn is_worth_retrying(&self, error: &Error) -> bool {
        // A storage error is retried on a server, which gets restarted. An embedded broker in this
        // process does not, and fails `check_alive`.
        (error.is_retryable() || error.code() == ErrorCode::Storage)
            && self.broker.check_alive().is_ok()
    }

    /// Receives up to `room` jobs, perhaps none, and retries while the broker is down. Returns
    /// `None` if the worker runs `until_empty` and the queue is empty.
    pub(super) async fn fetch(&self, room: usize, is_idle: bool) -> Result<Option<Vec<Delivery>>> {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.try_fetch(room, is_idle).await {
                Err(error) if self.is_worth_retrying(&error) => {
                    if pause == FIRST_PAUSE {
                        tracing::warn!(
                            "cannot receive from {:?}, and will keep trying: {error}",
                            self.queue
                        );
                    }
                    sleep(pause).await;
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
                fetched => return fetched,
            }
        }
    }

    async fn try_fetch(&self, room: usize, is_idle: bool) -> Result<Option<Vec<Delivery>>> {
        let receive = |wait| {
            self.broker
                .receive(&self.queue, self.receive.clone().max(room.min(MAX_BATCH)).wait(wait))
        };
        if !self.until_empty {
            return receive(LONG_WAIT).await.map(Some);
        } else if !is_idle {
            return receive(SHORT_WAIT).await.map(Some);
        }
        let jobs = receive(Duration::ZERO).await?;
        if !jobs.is_empty() {
            return Ok(Some(jobs));
        }
        let counts = self.broker.queue(&self.queue).await?.counts;
        if counts.ready + counts.leased + counts.scheduled == 0 {
            return Ok(None);
        }
        receive(5 * SHORT_WAIT).await.map(Some)
    }

    /// Sends settlements, and returns those to try again. Retries have no deadline, since a
    /// settlement counts even after its lease has lapsed.
    pub(super) async fn settle(
        &self,
        settlements: Vec<PendingSettlement>,
    ) -> Vec<PendingSettlement> {
        let (acks, others): (Vec<_>, Vec<_>) =
            settlements.into_iter().partition(|pending| pending.how == Settlement::Ack);
        let batches = acks
            .chunks(MAX_BATCH)
            .chain(others.chunk_by(|a, b| a.how == b.how).flat_map(|run| run.chunks(MAX_BATCH)));
        let calls = batches.map(|batch| async move {
            let receipts = batch.iter().map(|pending| pending.receipt.clone()).collect();
            (batch, self.call(receipts, batch[0].how.clone()).await)
        });
        let mut again = Vec::new();
        let queue = &self.queue;
        for (batch, result) in join_all(calls.collect::<Vec<_>>()).await {
            match result {
                Ok(outcomes) if batch[0].how == Settlement::Ack => self.count_acks(batch, outcomes),
                Ok(_) => {}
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
                    again.extend(batch.iter().map(repeat));
                }
                Err(error) => tracing::warn!(
                    "cannot settle {} of the jobs of {queue:?}, which will come again: {error}",
                    batch.len()
                ),
            }
        }
        if !again.is_empty() {
            sleep(SETTLE_PAUSE).await;
        }
        again
    }

    fn count_acks(&self, acks: &[PendingSettlement], outcomes: Vec<Outcome>) {
        let mut done = 0;
        for (ack, outcome) in acks.iter().zip(outcomes) {
            match outcome {
                Outcome::Ok => done += 1,
                Outcome::Gone => done += u64::from(ack.is_repeat),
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
    pub(super) async fn extend(&self, receipts: Vec<String>) -> Vec<(String, Option<Outcome>)> {
        let mut outcomes = Vec::new();
        for batch in receipts.chunks(MAX_BATCH) {
            let answers = self.call(batch.to_vec(), Settlement::Extend(None)).await;
            let mut answers = answers.unwrap_or_default().into_iter();
            outcomes.extend(batch.iter().map(|receipt| (receipt.clone(), answers.next())));
        }
        outcomes
    }

    async fn call(&self, receipts: Vec<String>, how: Settlement) -> Result<Vec<Outcome>> {
        let call = self.broker.settle(&self.queue, Claims::Late(receipts), how);
        let silence = |_| Error::new(ErrorCode::Unavailable, "the broker does not answer");
        timeout(CALL_TIMEOUT, call).await.map_err(silence)?
    }
}
