//! Settles jobs and receives from several queues in one call. It is made of the engine's calls on
//! single queues, so it is the same code on each engine that stores them.

use std::borrow::Cow;
use std::future::pending;
use std::mem::take;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{join_all, select_all, try_join_all};
use millpond_core::check::MAX_BATCH_BYTES;
use millpond_core::internal::*;
use millpond_core::{Settlement, check};

use super::Broker;
use crate::engine::{IfLocked, Receiver, Stop, stage, unless};
use crate::{Claims, Delivery, Exchange, Exchanged, Receive, Result, Settled};

impl Broker {
    /// Makes a worker's settlements, and then leases the next jobs of several queues, a fair share
    /// from each. If it fails, some settlements may have been made. They are safe to repeat.
    ///
    /// ```
    /// # use millpond::{Broker, Exchange, Receive};
    /// # #[tokio::main]
    /// # async fn main() -> millpond::Result<()> {
    /// # let broker = Broker::open("memory:").await?;
    /// # broker.send("reports", "sales").await?;
    /// let next = || Exchange::new(["emails", "reports"], Receive::new().max(10));
    /// let mut with_acks = next();
    /// for (queue, job) in broker.exchange(next()).await?.messages {
    ///     with_acks = with_acks.ack(&queue, job.receipt, None);
    /// }
    /// assert_eq!(broker.exchange(with_acks).await?.settled.len(), 1);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn exchange(&self, exchange: Exchange) -> Result<Exchanged> {
        self.exchange_unless(exchange, pin!(pending())).await
    }

    /// Makes an exchange, and stops waiting for jobs when `stop` completes. A client of a server
    /// waits on, since it would lose the outcomes of its settlements.
    pub(super) async fn exchange_unless(
        &self,
        exchange: Exchange,
        mut stop: Stop<'_>,
    ) -> Result<Exchanged> {
        check::exchange(&exchange)?;
        let engine = match self.engine.receiver() {
            Receiver::Server(server) => return server.exchange(exchange).await,
            Receiver::Local(engine) => engine,
        };
        let ExchangeParts { mut queues, receive, settlements, is_late } = exchange.into_parts();
        let mut answer = Exchanged::default();
        answer.settled = self.settle_each(settlements, is_late).await?;
        queues.sort_unstable();
        queues.dedup();
        if queues.is_empty() || receive.parts().max == 0 {
            return Ok(answer);
        }
        // A fresh order for each call gives the queues equal chances when they do not all get a job.
        fastrand::Rng::with_seed(stage::random_seed()).shuffle(&mut queues);
        let wait = receive.parts().wait;
        let deadline = stage::instant() + wait;
        let waiting = queues.iter().filter(|_| !wait.is_zero());
        let signals: Vec<_> = waiting.map(|queue| engine.listen(queue)).collect::<Result<_>>()?;
        let mut unseen = Unseen { broker: self, jobs: Vec::new() };
        let mut receive = receive.wait(Duration::ZERO);
        unseen.fill(queues.iter().collect(), &receive).await?;
        // Waiting must not bring back a queue that was deleted meanwhile.
        receive.parts_mut().creates = false;
        while unseen.jobs.is_empty() && !signals.is_empty() {
            let mut woken = 0;
            let any = select_all(signals.iter().map(|signal| Box::pin(signal.notify().notified())));
            let waited = stage::wait_until(deadline, async { woken = any.await.1 });
            if unless(stop.as_mut(), waited).await != Some(true) {
                break;
            }
            // Each queue wakes one receiver at a time, so a failure has to pass the turn on.
            let filled = unseen.fill(vec![&queues[woken]], &receive).await;
            filled.inspect_err(|_| signals[woken].notify().notify_one())?;
        }
        answer.messages = take(&mut unseen.jobs);
        Ok(answer)
    }

    /// Makes settlements side by side, so that they share a sync. Neighbours that are alike share a
    /// call.
    async fn settle_each(
        &self,
        mut all: Vec<(String, String, Settlement)>,
        is_late: bool,
    ) -> Result<Vec<Settled>> {
        let mut order: Vec<_> = all.iter_mut().enumerate().collect();
        order.sort_by(|(_, a), (_, b)| a.0.cmp(&b.0));
        let runs = order.chunk_by_mut(|(_, a), (_, b)| (&a.0, &a.2) == (&b.0, &b.2));
        let calls = runs.map(|run| {
            let receipts = run.iter_mut().map(|(_, (_, receipt, _))| take(receipt)).collect();
            let claims = if is_late { Claims::Late(receipts) } else { Claims::Receipts(receipts) };
            let (_, (queue, _, how)) = &run[0];
            let settling =
                self.engine.settle(queue, Cow::Owned(claims), how.clone(), IfLocked::Skip);
            async { settling.await?.confirmed().await }
        });
        let answers = try_join_all(calls.collect::<Vec<_>>()).await?.into_iter().flatten();
        let mut settled: Vec<_> = order.iter().map(|(index, _)| *index).zip(answers).collect();
        settled.sort_by_key(|(index, _)| *index);
        Ok(settled.into_iter().map(|(_, settled)| settled).collect())
    }
}

/// Leased jobs that no worker has seen, each after its queue. Dropping this releases them, so a
/// caller that leaves early uses up no attempt.
struct Unseen<'a> {
    broker: &'a Broker,
    jobs: Vec<(String, Delivery)>,
}

impl Unseen<'_> {
    /// Leases up to the request's `max` jobs. Each queue is asked for an equal share of what is still
    /// wanted, and those that gave all of theirs are asked again.
    async fn fill(&mut self, mut queues: Vec<&String>, request: &Receive) -> Result<()> {
        let mut bytes = 0;
        while !queues.is_empty() {
            let round = take(&mut queues);
            for (index, queue) in round.iter().enumerate() {
                let share = (request.parts().max - self.jobs.len()).div_ceil(round.len() - index);
                if share == 0 || bytes >= MAX_BATCH_BYTES / 2 {
                    return Ok(());
                }
                let request = request.clone().max(share);
                let jobs = self.broker.engine.receive(queue, request, pin!(pending())).await?;
                let is_suspect = jobs.first().is_some_and(|job| job.is_suspect);
                bytes += jobs.iter().map(|job| job.body.len()).sum::<usize>();
                queues.extend((jobs.len() == share).then_some(queue));
                // A job that may have crashed its last worker is delivered alone, so the others are
                // given back.
                let mut jobs = jobs.into_iter().map(|job| ((*queue).clone(), job)).collect();
                if is_suspect {
                    drop(Self {
                        broker: self.broker,
                        jobs: std::mem::replace(&mut self.jobs, jobs),
                    });
                    return Ok(());
                }
                self.jobs.append(&mut jobs);
            }
        }
        Ok(())
    }
}

impl Drop for Unseen<'_> {
    fn drop(&mut self) {
        let jobs: Vec<_> = self.jobs.drain(..).map(|(queue, job)| (queue, job.receipt)).collect();
        // If the release fails, or no runtime is left to make it, the leases lapse.
        if let (false, Ok(runtime)) = (jobs.is_empty(), tokio::runtime::Handle::try_current()) {
            let broker = self.broker.clone();
            runtime.spawn(async move {
                let releases = jobs.chunk_by(|a, b| a.0 == b.0).map(|run| {
                    let receipts: Claims = run.iter().map(|(_, receipt)| receipt).into();
                    broker.release(&run[0].0, receipts, Duration::ZERO)
                });
                join_all(releases.collect::<Vec<_>>()).await
            });
        }
    }
}
