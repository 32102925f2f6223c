//! Groups a connection's settlements into as few broker calls as possible.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use millpond::internals::*;
use millpond::{Broker, Claims, Error, Outcome, Result};
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;

use super::Hub;
use super::feed::Departure;
use super::source::Source;

/// How many calls of one connection run at a time.
const AT_ONCE: usize = 64;
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// The outcomes of a batch of settlements, each after its tag.
pub type Outcomes = Vec<(u64, Result<Outcome>)>;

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

    /// Runs the calls, and waits until they are durable.
    pub async fn run(self, broker: Broker) -> Outcomes {
        let Unconfirmed { answer: mut outcomes, confirmation } =
            self.run_retrying(&broker, |_| false).await;
        if let Err(error) = confirmation.await {
            outcomes.iter_mut().for_each(|(_, outcome)| *outcome = Err(error.clone()));
        }
        outcomes
    }

    /// Runs the calls, and retries them while the storage is unavailable. An error would end a
    /// STOMP connection, and so cost each of its unacked jobs an attempt.
    pub async fn run_through_outage(self, hub: Arc<Hub>) -> Unconfirmed<Outcomes> {
        let can_retry = |error: &Error| {
            error.is_retryable() && !hub.tasks.is_closed() && hub.broker.check_alive().is_ok()
        };
        self.run_retrying(&hub.broker, can_retry).await
    }

    async fn run_retrying(
        self,
        broker: &Broker,
        can_retry: impl Fn(&Error) -> bool + Copy,
    ) -> Unconfirmed<Outcomes> {
        for departure in self.departures {
            departure.wait().await;
        }
        let mut all = Unconfirmed::ready(Vec::new());
        let note = |(tags, result): (Vec<u64>, Result<Unconfirmed<Vec<Outcome>>>)| match result {
            Ok(Unconfirmed { answer, confirmation }) => {
                all.answer.extend(tags.into_iter().zip(answer.into_iter().map(Ok)));
                all.confirmation.include(confirmation);
            }
            Err(error) => all.answer.extend(tags.into_iter().map(|tag| (tag, Err(error.clone())))),
        };
        run_all(self.calls, move |call| call.run(broker, can_retry), note).await;
        all
    }
}

impl SettleCall {
    async fn run(
        self,
        broker: &Broker,
        can_retry: impl Fn(&Error) -> bool,
    ) -> (Vec<u64>, Result<Unconfirmed<Vec<Outcome>>>) {
        let Self { source, how, receipts, tags } = self;
        let claims = Claims::Late(receipts);
        let mut may_be_settled = false;
        loop {
            match source.settle(broker, &claims, how.clone()).await {
                Err(error) if can_retry(&error) => may_be_settled |= error.is_in_doubt(),
                Ok(outcomes) if may_be_settled && how.is_ack() => {
                    // An earlier try may have acked the message before it failed, so `Gone`
                    // counts as success.
                    let done = |is| if is == Outcome::Gone { Outcome::Ok } else { is };
                    return (tags, Ok(outcomes.map(|all| all.into_iter().map(done).collect())));
                }
                result => return (tags, result),
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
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
