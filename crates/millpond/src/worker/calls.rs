//! A worker's calls on its broker, and what it does when they fail.

use std::time::Duration;

use futures_util::future::join_all;
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;
use tokio::time::{Instant, sleep, timeout};

use super::Plan;
use crate::{Delivery, Error, ErrorCode, Limit, Outcome, Result};

const LONG_WAIT: Duration = Duration::from_secs(30);
/// Nothing tells a waiting receive that the queue has become empty, so `until_empty` looks this often.
const SHORT_WAIT: Duration = Duration::from_millis(200);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const SETTLE_PAUSE: Duration = Duration::from_millis(200);
/// For a call that the next one replaces, on a connection that may be dead.
const EXTEND_TIMEOUT: Duration = Duration::from_secs(10);

/// How a job ended.
#[derive(Clone)]
pub struct Verdict {
    pub receipt: String,
    pub how: Settlement,
    /// After this it would change nothing.
    pub lease_ends: Option<Instant>,
}

impl Plan {
    fn can_mend(&self, error: &Error) -> bool {
        // A server whose storage has failed gets restarted, but a directory in this process does not.
        (error.is_retryable() || error.code() == ErrorCode::Storage)
            && self.broker.check_alive().is_ok()
    }

    /// The next jobs, perhaps none; or `None` if the worker is to end there.
    pub(super) async fn fetch(&self, room: usize, is_idle: bool) -> Result<Option<Vec<Delivery>>> {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.try_fetch(room, is_idle).await {
                Err(error) if self.can_mend(&error) => {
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

    /// Returns those that are to be tried again. Any others that fail are left to lapse.
    pub(super) async fn settle(&self, verdicts: Vec<Verdict>) -> Vec<Verdict> {
        let (acks, others): (Vec<_>, Vec<_>) =
            verdicts.into_iter().partition(|verdict| verdict.how == Settlement::Ack);
        let batches = acks
            .chunks(MAX_BATCH)
            .chain(others.chunk_by(|a, b| a.how == b.how).flat_map(|run| run.chunks(MAX_BATCH)));
        let mut again = Vec::new();
        let calls = batches.map(|batch| async move {
            let receipts = batch.iter().map(|verdict| verdict.receipt.clone()).collect::<Vec<_>>();
            (batch, self.broker.settle(&self.queue, receipts.into(), batch[0].how.clone()).await)
        });
        for (batch, result) in join_all(calls.collect::<Vec<_>>()).await {
            let Err(error) = result else { continue };
            let (now, can_mend, before) = (Instant::now(), self.can_mend(&error), again.len());
            again.extend(
                batch
                    .iter()
                    .filter(|verdict| can_mend && verdict.lease_ends.is_none_or(|ends| ends > now))
                    .cloned(),
            );
            if let dropped @ 1.. = batch.len() - (again.len() - before) {
                tracing::warn!(
                    "cannot settle {dropped} of the jobs of {:?}, which will come again: {error}",
                    self.queue
                );
            }
        }
        if !again.is_empty() {
            sleep(SETTLE_PAUSE).await;
        }
        again
    }

    /// The outcomes that came back. A lease with none is extended at its next turn, or ends.
    pub(super) async fn extend(&self, receipts: Vec<String>) -> Vec<(String, Outcome)> {
        let mut outcomes = Vec::new();
        for batch in receipts.chunks(MAX_BATCH) {
            if let Ok(Ok(answers)) =
                timeout(EXTEND_TIMEOUT, self.broker.extend(&self.queue, batch, None)).await
            {
                outcomes.extend(batch.iter().cloned().zip(answers));
            }
        }
        outcomes
    }

    /// The queue's `timeout`, which an extension keeps to without saying so.
    pub(super) async fn attempt_timeout(&self) -> Option<Limit<Duration>> {
        Some(timeout(EXTEND_TIMEOUT, self.broker.settings(&self.queue)).await.ok()?.ok()?.timeout)
    }
}
