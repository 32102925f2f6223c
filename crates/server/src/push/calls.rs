//! Groups a connection's settlements into as few broker calls as possible.
//!
//! The settlement of a job that an application's transaction has locked is *set aside*: it goes on
//! in a task of its own, which holds up no other job and may outlast the connection.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use millpond::internals::*;
use millpond::{Claims, Error, ErrorCode, Outcome, Result};
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::Hub;
use super::source::Source;

/// How many calls of one connection run at a time.
const AT_ONCE: usize = 64;
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// The first pause before a locked job is tried again. Pauses double up to `RETRY_DELAY`.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// How long a server that is stopping still tries a locked job. This fits into its grace period.
const LAST_PATIENCE: Duration = Duration::from_secs(2);

/// The outcomes of a batch of settlements, each after its tag.
pub type Outcomes = Vec<(u64, Result<Outcome>)>;

/// A settlement that was set aside. Its task goes on if this is dropped.
pub struct SetAside {
    pub queue: String,
    pub task: JoinHandle<Result<Outcome>>,
}

/// What became of a batch. Each settlement is in one of the two lists, after its tag.
#[derive(Default)]
pub struct Report {
    pub outcomes: Outcomes,
    pub set_aside: Vec<(u64, SetAside)>,
}

/// Whether a call that fails is made again.
#[derive(Clone, Copy, PartialEq)]
pub enum Retry {
    Never,
    /// The call is repeated while the storage is unavailable. An error would end a STOMP
    /// connection, and so cost each of its unacked jobs an attempt.
    WhileUnavailable,
}

/// A batch of acks, nacks, releases and extensions. Each has a tag, which comes back with its
/// outcome.
#[derive(Default)]
pub struct Settlements {
    calls: Vec<SettleCall>,
    /// Waits for the fetches still running for closed subscriptions, which must end before any call
    /// runs. Otherwise such a fetch could lease the messages that are being released.
    departures: Vec<Departure>,
}

/// Completes once a feed has handed to others, or given back to the broker, all the messages that
/// it fetched for a subscriber that has left.
pub struct Departure(pub oneshot::Receiver<()>);

/// One broker call that settles several receipts in the same way. They all come from one
/// [`Source`], such as a queue or a consumer group.
struct SettleCall {
    source: Arc<Source>,
    how: Settlement,
    receipts: Vec<String>,
    tags: Vec<u64>,
    /// Whether a try has failed that may have taken effect all the same.
    may_be_settled: bool,
}

impl Settlements {
    pub fn add(&mut self, tag: u64, source: &Arc<Source>, receipt: String, how: &Settlement) {
        let fits = |call: &SettleCall| {
            Arc::ptr_eq(&call.source, source) && call.how == *how && call.tags.len() < MAX_BATCH
        };
        let back = self.calls.iter().rev().take(AT_ONCE).position(fits).unwrap_or_else(|| {
            self.calls.push(SettleCall::new(source, how));
            0
        });
        let call = self.calls.iter_mut().nth_back(back).expect("it was just found");
        call.receipts.push(receipt);
        call.tags.push(tag);
    }

    pub fn wait_for(&mut self, departure: Departure) {
        self.departures.push(departure);
    }

    pub fn calls(&self) -> usize {
        self.calls.len()
    }

    /// Runs the calls once, and waits until they are durable. What is set aside gets no outcome, and
    /// is not waited for.
    pub async fn run(self, hub: Arc<Hub>) -> Outcomes {
        let Unconfirmed { answer: Report { mut outcomes, .. }, confirmation } =
            self.run_unconfirmed(&hub, Retry::Never).await;
        if let Err(error) = confirmation.await {
            outcomes.iter_mut().for_each(|(_, outcome)| *outcome = Err(error.clone()));
        }
        outcomes
    }

    pub async fn run_unconfirmed(self, hub: &Arc<Hub>, retry: Retry) -> Unconfirmed<Report> {
        for departure in self.departures {
            let _ = departure.0.await;
        }
        let mut all = Unconfirmed::ready(Report::default());
        let note = |(call, result): (SettleCall, Result<Unconfirmed<Vec<Outcome>>>)| {
            let Report { outcomes, set_aside } = &mut all.answer;
            let Unconfirmed { answer, confirmation } = match result {
                Ok(settled) => settled,
                Err(error) => {
                    return outcomes.extend(call.tags.iter().map(|tag| (*tag, Err(error.clone()))));
                }
            };
            all.confirmation.include(confirmation);
            for (index, (&tag, outcome)) in call.tags.iter().zip(answer).enumerate() {
                if let (Outcome::Locked, Source::Queue(queue)) = (outcome, &*call.source) {
                    let settling = call.only(index).run_when_unlocked(hub.clone(), queue.clone());
                    let task = hub.tasks.spawn(settling);
                    set_aside.push((tag, SetAside { queue: queue.clone(), task }));
                } else {
                    outcomes.push((tag, Ok(outcome)));
                }
            }
        };
        let run = move |mut call: SettleCall| async move {
            let result = call.run(hub, retry).await;
            (call, result)
        };
        run_all(self.calls, run, note).await;
        all
    }
}

impl SettleCall {
    fn new(source: &Arc<Source>, how: &Settlement) -> Self {
        let (source, how) = (source.clone(), how.clone());
        Self { source, how, receipts: Vec::new(), tags: Vec::new(), may_be_settled: false }
    }

    /// Returns a call for one of this call's receipts.
    fn only(&self, index: usize) -> Self {
        let (receipts, may_be_settled) = (vec![self.receipts[index].clone()], self.may_be_settled);
        Self { receipts, may_be_settled, ..Self::new(&self.source, &self.how) }
    }

    async fn run(&mut self, hub: &Hub, retry: Retry) -> Result<Unconfirmed<Vec<Outcome>>> {
        let can_retry = |error: &Error| {
            retry == Retry::WhileUnavailable && error.is_retryable() && hub.is_serving()
        };
        let claims = Claims::Late(std::mem::take(&mut self.receipts));
        let result = loop {
            match self.source.try_settle(&hub.broker, &claims, self.how.clone()).await {
                Err(error) if can_retry(&error) => self.may_be_settled |= error.is_in_doubt(),
                Ok(outcomes) if self.may_be_settled && self.how.is_ack() => {
                    // An earlier try may have acked the message before it failed, so `Gone`
                    // counts as success.
                    let done = |is| if is == Outcome::Gone { Outcome::Ok } else { is };
                    break Ok(outcomes.map(|all| all.into_iter().map(done).collect()));
                }
                result => break result,
            }
            sleep(RETRY_DELAY).await;
        };
        self.receipts = claims.into_parts().1;
        result
    }

    /// Settles this call's one job when the transaction that has locked it ends. Each try keeps its
    /// lease alive.
    async fn run_when_unlocked(mut self, hub: Arc<Hub>, queue: String) -> Result<Outcome> {
        let settling = async {
            let (mut pause, mut patience) = (FIRST_PAUSE, LAST_PATIENCE);
            while !patience.is_zero() {
                sleep(pause).await;
                match self.run(&hub, Retry::WhileUnavailable).await?.confirmed().await?[0] {
                    Outcome::Locked if hub.is_serving() => {}
                    Outcome::Locked => patience = patience.saturating_sub(pause),
                    outcome => return Ok(outcome),
                }
                pause = (pause * 2).min(RETRY_DELAY);
            }
            let message = "the server is stopping while an open transaction holds a job, so that \
                           job is not settled; its lease will lapse";
            Err(Error::new(ErrorCode::Unavailable, message))
        };
        settling
            .await
            .inspect_err(|error| tracing::warn!("cannot settle a job of {queue:?}: {error}"))
    }
}

/// Runs calls side by side, and passes their results to `note` in the order of the calls.
pub async fn run_all<C, F: Future>(
    mut calls: Vec<C>,
    run: impl Fn(C) -> F,
    mut note: impl FnMut(F::Output),
) {
    if calls.len() == 1 {
        return note(run(calls.remove(0)).await);
    }
    let calls: Vec<_> = calls.into_iter().map(run).collect();
    let mut results = Box::pin(stream::iter(calls).buffered(AT_ONCE));
    while let Some(result) = results.next().await {
        note(result);
    }
}
