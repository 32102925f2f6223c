//! A worker's main loop. At most one receive and one batch of settlements are in flight.
//! Settlements that gather meanwhile make up the next batch.

use std::collections::{HashMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use millpond_core::Settlement;
use tokio::task::{self, JoinError, JoinSet};
use tokio::time::{Instant, sleep_until};

use super::calls::{Fetched, PendingSettlement, Unsettled};
use super::isolation::Isolation;
use super::leases::{Attempt, Ended, Leases};
use super::{Job, JobError, WorkerConfig};
use crate::{Error, ErrorCode, Json, Outcome, Result};

/// How long a worker that shuts down tries to settle its last jobs.
const GRACE: Duration = Duration::from_secs(10);
/// How old a pending receive must be before a worker that shuts down drops it. By then it is
/// assumed to be waiting. Dropping a receive that is being answered would leave its jobs to lapse,
/// and cost them an attempt.
const QUICK_RECEIVE: Duration = Duration::from_secs(1);
/// How long a success that was acked too late is remembered, in case the job's next attempt is on
/// its way to this worker.
const LATE_MEMORY: Duration = Duration::from_secs(10);
/// The pause before the settlements of locked jobs are tried again.
const LOCKED_PAUSE: Duration = Duration::from_millis(250);

const RELEASE: Settlement = Settlement::Release(Duration::ZERO);

/// When some extensions were asked for, and their outcomes.
type ExtendOutcomes = (Instant, Vec<(String, Option<Outcome>)>);
/// A job's result, if it has succeeded.
type Handled = Result<Option<Json>, JobError>;
pub type Handler = Arc<dyn Fn(Job) -> BoxFuture<'static, Handled> + Send + Sync>;

struct WorkerLoop<'a> {
    config: &'a WorkerConfig,
    handler: Handler,
    leases: Leases,
    /// The jobs that are leased, and have not started.
    waiting: VecDeque<Job>,
    running: JoinSet<Handled>,
    /// The receipt that each running handler's job began with.
    receipts: HashMap<task::Id, String>,
    /// Futures that give the receipt and settlement of each job whose handler returned
    /// `JobError::later`. Such a job keeps its lease, but no longer counts towards `concurrency`.
    deciding: FuturesUnordered<BoxFuture<'static, (String, Settlement)>>,
    /// The settlements for the next batch.
    settlements: Vec<PendingSettlement>,
    fetching: Option<BoxFuture<'a, Result<Option<Fetched>>>>,
    fetch_began: Instant,
    settling: Option<BoxFuture<'a, Unsettled>>,
    /// The settlements whose jobs an open transaction holds. They wait aside, and hold up nothing,
    /// not even a suspect that has to run alone.
    locked: Vec<PendingSettlement>,
    retry_locked_at: Option<Instant>,
    extending: FuturesUnordered<BoxFuture<'a, ExtendOutcomes>>,
    /// The attempts that succeeded, but whose acks may come after their leases have lapsed. If the
    /// next attempt of one comes to this worker, it is acked without running, with the same result.
    succeeded: HashMap<Attempt, (Instant, Settlement)>,
    isolation: Isolation,
    /// What the worker will return. It is set once the worker is shutting down.
    ending: Option<Result<()>>,
}

pub async fn run(
    config: &WorkerConfig,
    handler: Handler,
    stop: BoxFuture<'static, ()>,
) -> Result<()> {
    let mut run = WorkerLoop {
        config,
        handler,
        leases: Leases::default(),
        waiting: VecDeque::new(),
        running: JoinSet::new(),
        receipts: HashMap::new(),
        deciding: FuturesUnordered::new(),
        settlements: Vec::new(),
        fetching: None,
        fetch_began: Instant::now(),
        settling: None,
        locked: Vec::new(),
        retry_locked_at: None,
        extending: FuturesUnordered::new(),
        succeeded: HashMap::new(),
        isolation: Isolation::default(),
        ending: None,
    };
    let mut stop = Some(stop);
    let mut give_up_at = None;
    loop {
        run.advance();
        if let Some(ending) = run.ending.as_ref().filter(|_| run.has_no_jobs()) {
            if run.settling.is_none() && run.fetching.is_none() && run.locked.is_empty() {
                return ending.clone();
            }
            give_up_at.get_or_insert(Instant::now() + GRACE);
        }
        let is_winding_down = run.ending.is_some() && run.fetching.is_some();
        tokio::select! {
            biased;
            () = next(&mut stop) => run.end(Ok(())),
            Some((asked, outcomes)) = run.extending.next() => run.leases.note(outcomes, asked),
            () = reach(run.leases.next_check) => {}
            () = reach(run.retry_locked_at) => run.retry_locked(),
            () = reach(run.isolation.next_step()) => {}
            Some((receipt, how)) = run.deciding.next() => run.queue_settlement(receipt, how, Instant::now()),
            again = next(&mut run.settling) => run.settle_again(again),
            fetched = next(&mut run.fetching) => match fetched {
                Ok(Some(deliveries)) => run.accept(deliveries),
                other => run.end(other.map(drop)),
            },
            () = reach(is_winding_down.then(|| run.fetch_began + QUICK_RECEIVE)) => run.fetching = None,
            Some(ended) = run.running.join_next_with_id() => run.finish(ended, Instant::now()),
            () = reach(give_up_at) => {
                let message = "the worker could not settle its last jobs, which will come again";
                return Err(Error::new(ErrorCode::Unavailable, message));
            }
        }
    }
}

impl WorkerLoop<'_> {
    fn has_no_jobs(&self) -> bool {
        self.running.is_empty() && self.deciding.is_empty()
    }

    /// Starts the jobs, extensions, settlements and receive that can start.
    fn advance(&mut self) {
        let config = self.config;
        let now = Instant::now();
        // The process may have been frozen, so the leases are checked before anything starts.
        if self.leases.next_check.is_some_and(|due| due <= now) {
            self.check_leases(now);
        }
        while let Some(ended) = self.running.try_join_next_with_id() {
            self.finish(ended, now);
        }
        self.start_jobs(now);
        if self.settling.is_none() && !self.settlements.is_empty() {
            self.settling = Some(config.settle(std::mem::take(&mut self.settlements)).boxed());
        }
        let is_idle = self.leases.len() == 0 && self.settling.is_none();
        if is_idle {
            self.isolation = Isolation::default();
        }
        // No receive starts while lapsed leases are being extended or settled, since it could lease
        // those same jobs again.
        let is_in_doubt =
            self.leases.is_in_doubt || (!self.succeeded.is_empty() && self.settling.is_some());
        // Unsent settlements take up room, so that the worker takes no more jobs than it can
        // settle.
        let room = config
            .concurrency
            .saturating_add(config.prefetch)
            .saturating_sub(self.leases.len() - self.deciding.len() + self.settlements.len());
        let wants_more = room > 0 && self.ending.is_none() && !self.isolation.is_on && !is_in_doubt;
        if self.fetching.is_none() && wants_more {
            self.fetch_began = now;
            self.fetching = Some(config.fetch(room, is_idle).boxed());
        }
    }

    fn start_jobs(&mut self, now: Instant) {
        while let Some(job) = self.waiting.front() {
            let is_alone =
                self.has_no_jobs() && self.settlements.is_empty() && self.settling.is_none();
            let is_unwanted = self.ending.is_some() || job.is_lost();
            let can_start = self.running.len() < self.config.concurrency
                && !self.leases.is_in_doubt
                && self.leases.is_confirmed(job)
                && (is_alone || !job.is_suspect);
            let Some(job) = self.waiting.pop_front_if(|_| is_unwanted || can_start) else { break };
            if is_unwanted {
                self.queue_settlement(job.delivery.receipt, RELEASE, now);
            } else {
                if job.is_suspect {
                    self.isolation.note_start();
                }
                let receipt = job.receipt.clone();
                let handler = self.handler.clone();
                self.receipts
                    .insert(self.running.spawn(async move { handler(job).await }).id(), receipt);
            }
        }
        if self.isolation.step(self.receipts.keys().copied(), now)
            && let Some(suspect) = self.waiting.pop_back_if(|job| job.is_suspect)
        {
            self.queue_settlement(suspect.delivery.receipt, RELEASE, now);
        }
    }

    fn accept(&mut self, deliveries: Fetched) {
        let now = Instant::now();
        for (queue, delivery) in deliveries {
            if delivery.is_suspect && self.leases.take_over(&queue, &delivery, now) {
                continue;
            }
            let status = self.leases.add(&queue, &delivery, self.fetch_began, now);
            let job = Job {
                broker: AssertUnwindSafe(self.config.broker.clone()),
                queue,
                delivery,
                status,
            };
            if job.is_suspect
                && let Some((_, ack)) = self.succeeded.remove(&Attempt::before(&job.queue, &job))
            {
                self.queue_settlement(job.delivery.receipt, ack, now);
                continue;
            } else if job.is_suspect {
                if let Some(delay) = self.isolation.delay(now) {
                    self.queue_settlement(job.delivery.receipt, Settlement::Release(delay), now);
                    continue;
                }
                self.isolation.begin(&job, now);
            }
            self.waiting.push_back(job);
        }
    }

    fn finish(&mut self, ended: Result<(task::Id, Handled), JoinError>, now: Instant) {
        let (id, handled) = ended.unwrap_or_else(|error| (error.id(), Err(cause_of(error).into())));
        self.isolation.note_end(id);
        let Some(receipt) = self.receipts.remove(&id) else { return };
        match handled {
            Ok(result) => self.queue_settlement(receipt, Settlement::Ack(result), now),
            Err(JobError(how, None)) => self.queue_settlement(receipt, how, now),
            Err(JobError(how, Some(later))) => {
                let decided = later.map(|decided| (receipt, decided.map_or(how, |error| error.0)));
                self.deciding.push(decided.boxed());
            }
        }
    }

    /// Stops extending a job's lease, and queues its settlement. It does so even if the lease seems
    /// lost, since the lease may still be ours, and a stale receipt does no harm.
    fn queue_settlement(&mut self, receipt: String, how: Settlement, now: Instant) {
        let Ended { receipt, attempt, is_overdue } = self.leases.remove(receipt, now);
        if is_overdue && how.is_ack() {
            self.succeeded.insert(attempt.clone(), (now, how.clone()));
        }
        self.settlements.push(PendingSettlement { receipt, attempt, how, is_repeat: false });
    }

    /// Queues the settlements that failed for another try, and remembers which attempts succeeded.
    fn settle_again(&mut self, Unsettled { failed, locked }: Unsettled) {
        let now = Instant::now();
        let acks = failed.iter().filter(|pending| pending.how.is_ack());
        self.succeeded.extend(acks.map(|ack| (ack.attempt.clone(), (now, ack.how.clone()))));
        self.succeeded.retain(|_, (since, _)| *since + LATE_MEMORY > now);
        self.settlements.extend(failed);
        if !locked.is_empty() {
            self.locked.extend(locked);
            self.retry_locked_at.get_or_insert(now + LOCKED_PAUSE);
        }
    }

    fn retry_locked(&mut self) {
        self.retry_locked_at = None;
        self.settlements.append(&mut self.locked);
    }

    fn check_leases(&mut self, now: Instant) {
        let due = self.leases.check(now);
        if !due.is_empty() {
            self.extending.push(self.config.extend(due).map(move |all| (now, all)).boxed());
        }
    }

    fn end(&mut self, result: Result<()>) {
        self.ending.get_or_insert(result);
    }
}

fn cause_of(error: JoinError) -> String {
    let Ok(panic) = error.try_into_panic() else { return "the handler was aborted".into() };
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    format!("the handler panicked: {}", text.unwrap_or("with no message"))
}

/// Awaits the future in `slot`, and then empties the slot. If the slot is empty, this waits for
/// ever.
async fn next<T>(slot: &mut Option<BoxFuture<'_, T>>) -> T {
    let Some(future) = slot else { return std::future::pending().await };
    let output = future.await;
    *slot = None;
    output
}

/// Sleeps until `time`, or for ever if it is `None`.
async fn reach(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
