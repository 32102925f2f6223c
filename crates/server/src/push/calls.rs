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
use millpond_core::check::{MAX_BATCH, quote};
use tokio::task::JoinHandle;

use super::Hub;
use super::feed::Departure;
use super::source::Source;

/// How many calls of one connection run at a time.
const AT_ONCE: usize = 64;
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// How often a server that is stopping still tries a locked job. These fit into its grace period.
const LAST_TRIES: u32 = 8;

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

/// One broker call that settles several receipts in the same way. They all come from one
/// [`Source`], such as a queue or a consumer group.
struct SettleCall {
    source: Arc<Source>,
    how: Settlement,
    receipts: Vec<String>,
    tags: Vec<u64>,
}

impl Settlements {
    pub fn add(&mut self, tag: u64, source: &Arc<Source>, receipt: String, how: &Settlement) {
        let fits = |call: &SettleCall| {
            Arc::ptr_eq(&call.source, source) && call.how == *how && call.tags.len() < MAX_BATCH
        };
        let back = self.calls.iter().rev().take(AT_ONCE).position(fits).unwrap_or_else(|| {
            let source = source.clone();
            let how = how.clone();
            self.calls.push(SettleCall { source, how, receipts: Vec::new(), tags: Vec::new() });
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
            departure.wait().await;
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
            for ((tag, receipt), outcome) in call.tags.into_iter().zip(call.receipts).zip(answer) {
                if let (Outcome::Locked, Source::Queue(queue)) = (outcome, &*call.source) {
                    let settling =
                        settle_locked(hub.clone(), queue.clone(), receipt, call.how.clone());
                    let task = hub.tasks.spawn(settling);
                    set_aside.push((tag, SetAside { queue: queue.clone(), task }));
                } else {
                    outcomes.push((tag, Ok(outcome)));
                }
            }
        };
        run_all(self.calls, move |call| call.run(hub, retry), note).await;
        all
    }
}

impl SettleCall {
    async fn run(mut self, hub: &Hub, retry: Retry) -> (Self, Result<Unconfirmed<Vec<Outcome>>>) {
        let claims = Claims::Late(std::mem::take(&mut self.receipts));
        let settle = || self.source.try_settle(&hub.broker, &claims, self.how.clone());
        let result = retry.run(hub, &self.how, settle).await;
        self.receipts = claims.into_parts().1;
        (self, result)
    }
}

/// Settles a job once the transaction that has locked it ends. Each try keeps its lease alive.
async fn settle_locked(
    hub: Arc<Hub>,
    queue: String,
    receipt: String,
    how: Settlement,
) -> Result<Outcome> {
    let claims = Claims::Late(vec![receipt]);
    let settling = async {
        let mut tries_left = LAST_TRIES;
        while tries_left > 0 {
            tries_left -= u32::from(!hub.is_serving());
            tokio::time::sleep(RETRY_DELAY).await;
            let settle = || hub.broker.try_settle_unconfirmed(&queue, &claims, how.clone());
            let tried = Retry::WhileUnavailable.run(&hub, &how, settle).await?;
            if let [outcome] = tried.confirmed().await?[..]
                && outcome != Outcome::Locked
            {
                return Ok(outcome);
            }
        }
        let message = format!(
            "the server is stopping while an open transaction holds a job of {}, which will come again",
            quote(&queue)
        );
        Err(Error::new(ErrorCode::Unavailable, message))
    };
    settling
        .await
        .inspect_err(|error| tracing::warn!("cannot settle a locked job of {queue:?}: {error}"))
}

impl Retry {
    async fn run<F: Future<Output = Result<Unconfirmed<Vec<Outcome>>>>>(
        self,
        hub: &Hub,
        how: &Settlement,
        settle: impl Fn() -> F,
    ) -> Result<Unconfirmed<Vec<Outcome>>> {
        let mut may_be_settled = false;
        loop {
            match settle().await {
                Err(error) if self.allows(hub, &error) => may_be_settled |= error.is_in_doubt(),
                Ok(outcomes) if may_be_settled && how.is_ack() => {
                    // An earlier try may have acked the message before it failed, so `Gone`
                    // counts as success.
                    let done = |is| if is == Outcome::Gone { Outcome::Ok } else { is };
                    return Ok(outcomes.map(|all| all.into_iter().map(done).collect()));
                }
                result => return result,
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    fn allows(self, hub: &Hub, error: &Error) -> bool {
        self == Self::WhileUnavailable && error.is_retryable() && hub.is_serving()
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
