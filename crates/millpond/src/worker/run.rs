//! A worker's loop. At most one receive and one batch of settlements are in flight, and what gathers
//! meanwhile makes the next.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use millpond_core::Settlement;
use tokio::task::{self, JoinError, JoinSet};
use tokio::time::{Instant, sleep_until};

use super::calls::Verdict;
use super::leases::Leases;
use super::{Job, JobError, Plan};
use crate::{Delivery, Error, ErrorCode, Limit, Outcome, Result};

/// How long a worker that shuts down tries to settle its last jobs.
const GRACE: Duration = Duration::from_secs(10);
/// A receive that has had no answer for this long is taken to be waiting. Dropping one that is being
/// answered would leave its jobs to lapse, at the cost of an attempt.
const QUICK_RECEIVE: Duration = Duration::from_secs(1);
/// How long what it knows of the queue's `timeout` is good for.
const SETTINGS_AGE: Duration = Duration::from_secs(60);

type Handled = Result<(), JobError>;
type Handler = Arc<dyn Fn(Job) -> BoxFuture<'static, Handled> + Send + Sync>;

/// The answer to a call that runs beside the receive and the settlements.
enum News {
    Extended(Instant, Vec<(String, Outcome)>),
    Timeout(Option<Limit<Duration>>),
}

struct Run<'a> {
    plan: &'a Plan,
    handler: Handler,
    leases: Leases,
    waiting: VecDeque<Job>,
    running: JoinSet<Handled>,
    receipts: HashMap<task::Id, String>,
    verdicts: Vec<Verdict>,
    fetching: Option<BoxFuture<'a, Result<Option<Vec<Delivery>>>>>,
    fetch_began: Instant,
    settling: Option<BoxFuture<'a, Vec<Verdict>>>,
    asking: FuturesUnordered<BoxFuture<'a, News>>,
    timeout: Limit<Duration>,
    timeout_asked: Option<Instant>,
    /// What to return, once it is shutting down.
    ending: Option<Result<()>>,
}

pub async fn run(plan: &Plan, handler: Handler, stop: BoxFuture<'static, ()>) -> Result<()> {
    let mut run = Run {
        plan,
        handler,
        leases: Leases::default(),
        waiting: VecDeque::new(),
        running: JoinSet::new(),
        receipts: HashMap::new(),
        verdicts: Vec::new(),
        fetching: None,
        fetch_began: Instant::now(),
        settling: None,
        asking: FuturesUnordered::new(),
        timeout: Limit::Unlimited,
        timeout_asked: None,
        ending: None,
    };
    let (mut stop, mut give_up_at) = (Some(stop), None);
    loop {
        run.advance();
        if let Some(ending) = run.ending.as_ref().filter(|_| run.running.is_empty()) {
            if run.settling.is_none() && run.fetching.is_none() {
                return ending.clone();
            }
            give_up_at.get_or_insert(Instant::now() + GRACE);
        }
        let is_winding_down = run.ending.is_some() && run.fetching.is_some();
        tokio::select! {
            biased;
            () = next(&mut stop) => run.end(Ok(())),
            Some(news) = run.asking.next() => run.learn(news),
            () = reach(run.leases.next_check) => run.check_leases(),
            again = next(&mut run.settling) => run.verdicts.extend(again),
            fetched = next(&mut run.fetching) => match fetched {
                Ok(Some(deliveries)) => run.accept(deliveries),
                other => run.end(other.map(drop)),
            },
            () = reach(is_winding_down.then(|| run.fetch_began + QUICK_RECEIVE)) => run.fetching = None,
            Some(ended) = run.running.join_next_with_id() => run.finish(ended),
            () = reach(give_up_at) => {
                let message = "the worker could not settle its last jobs, which will come again";
                return Err(Error::new(ErrorCode::Unavailable, message));
            }
        }
    }
}

impl Run<'_> {
    /// Starts whatever can start.
    fn advance(&mut self) {
        while let Some(ended) = self.running.try_join_next_with_id() {
            self.finish(ended);
        }
        let (plan, is_ending) = (self.plan, self.ending.is_some());
        while let Some(job) =
            self.waiting.pop_front_if(|_| is_ending || self.running.len() < plan.concurrency)
        {
            if is_ending || job.is_lost() {
                self.judge(job.delivery.receipt, Settlement::Release(Duration::ZERO));
            } else {
                let (receipt, handler) = (job.receipt.clone(), self.handler.clone());
                self.receipts
                    .insert(self.running.spawn(async move { handler(job).await }).id(), receipt);
            }
        }
        if self.settling.is_none() && !self.verdicts.is_empty() {
            self.settling = Some(plan.settle(std::mem::take(&mut self.verdicts)).boxed());
        }
        // Verdicts count, so that it takes no more jobs than it can settle.
        let room = plan
            .concurrency
            .saturating_add(plan.prefetch)
            .saturating_sub(self.leases.len() + self.verdicts.len());
        if self.fetching.is_none() && !is_ending && room > 0 {
            self.fetch_began = Instant::now();
            self.fetching =
                Some(plan.fetch(room, self.leases.len() == 0 && self.settling.is_none()).boxed());
        }
    }

    fn accept(&mut self, deliveries: Vec<Delivery>) {
        let now = Instant::now();
        self.waiting.extend(deliveries.into_iter().map(|delivery| self.leases.add(delivery, now)));
    }

    fn finish(&mut self, ended: Result<(task::Id, Handled), JoinError>) {
        let (id, handled) = ended.unwrap_or_else(|error| (error.id(), Err(cause_of(error).into())));
        if let Some(receipt) = self.receipts.remove(&id) {
            self.judge(receipt, handled.map_or_else(|error| error.0, |()| Settlement::Ack));
        }
    }

    /// Even for a lease that seems lost: its receipt can do no harm, and it may still be held.
    fn judge(&mut self, receipt: String, how: Settlement) {
        self.verdicts.push(Verdict { lease_ends: self.leases.remove(&receipt), receipt, how });
    }

    fn check_leases(&mut self) {
        let (plan, now) = (self.plan, Instant::now());
        let due = self.leases.check(now);
        if due.is_empty() {
            return;
        }
        if self.timeout_asked.is_none_or(|asked| asked + SETTINGS_AGE < now) {
            self.timeout_asked = Some(now);
            self.asking.push(plan.attempt_timeout().map(News::Timeout).boxed());
        }
        self.asking
            .push(plan.extend(due).map(move |outcomes| News::Extended(now, outcomes)).boxed());
    }

    fn learn(&mut self, news: News) {
        match news {
            News::Extended(asked, outcomes) => {
                for (receipt, outcome) in outcomes {
                    self.leases.note(&receipt, outcome, asked, self.timeout);
                }
            }
            News::Timeout(Some(timeout)) => self.timeout = timeout,
            News::Timeout(None) => self.timeout_asked = None,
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

/// The output of the future in `slot`, which is then empty. If it is empty, this waits for ever.
async fn next<T>(slot: &mut Option<BoxFuture<'_, T>>) -> T {
    let Some(future) = slot else { return std::future::pending().await };
    let output = future.await;
    *slot = None;
    output
}

async fn reach(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
