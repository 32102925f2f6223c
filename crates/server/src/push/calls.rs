//! Groups a connection's sends and settlements into as few broker calls as possible.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use millpond::internals::*;
use millpond::{Broker, Commit, Error, NewMessage, Outcome, Result};
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;
use millpond_core::reply::ReplyAddress;

use super::feed::Departure;
use super::source::Source;
use super::{Destination, Done, Hub};
use crate::access::Caller;

/// How many calls of one connection run at a time.
const AT_ONCE: usize = 64;
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Sends that one broker call stores, all or none: to any queues, to one topic, or to one
/// connection's reply queue.
pub enum Store {
    Queues(Commit),
    Topic(String, Vec<NewMessage>),
    Replies(ReplyAddress, Vec<NewMessage>),
}

/// Groups sends into the broker calls that will store them. `T` is the caller's tag for a send, and
/// each call comes with its sends' tags in order, so that results can be matched up.
pub fn sort<T>(sends: Vec<(T, Box<(Destination, NewMessage)>)>) -> Vec<(Store, Vec<T>)> {
    let mut commit = Commit::new();
    let mut queued = Vec::with_capacity(sends.len());
    let mut others = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    let mut sends = sends.into_iter();
    while let Some((tag, send)) = sends.next() {
        let (to, message) = *send;
        let key = match to {
            Destination::Queue(queue) => {
                let is_same_queue = |(_, send): &&(T, Box<(Destination, _)>)| matches!(&send.0, Destination::Queue(name) if *name == queue);
                let run_length = sends.as_slice().iter().take_while(is_same_queue).count();
                queued.push(tag);
                let rest = sends.by_ref().take(run_length).map(|(tag, send)| {
                    queued.push(tag);
                    send.1
                });
                commit = commit.send_batch(&queue, std::iter::once(message).chain(rest));
                continue;
            }
            Destination::Topic(topic) => Ok(topic),
            Destination::Reply(address) => Err(address),
        };
        others.entry(key).or_default().extend([(message, tag)]);
    }
    let others = others.into_iter().map(|(key, (messages, tags))| match key {
        Ok(topic) => (Store::Topic(topic, messages), tags),
        Err(address) => (Store::Replies(address, messages), tags),
    });
    let queues = (!queued.is_empty()).then_some((Store::Queues(commit), queued));
    queues.into_iter().chain(others).collect()
}

impl Store {
    pub async fn run(&self, caller: &Caller) -> Result<Vec<Done>> {
        Ok(match self {
            Self::Queues(commit) => {
                caller.commit_borrowed(commit).await?.into_iter().map(Done::Sent).collect()
            }
            Self::Topic(topic, messages) => {
                caller.publish(topic, messages.clone()).await?.map(Done::Published).collect()
            }
            Self::Replies(address, messages) => {
                caller.reply(*address, messages.clone()).await?;
                messages.iter().map(|_| Done::Plain).collect()
            }
        })
    }

    fn into_sends(self) -> Vec<(Destination, NewMessage)> {
        let (to, messages) = match self {
            Self::Queues(commit) => {
                return commit.into_sends().map(|(to, it)| (Destination::Queue(to), it)).collect();
            }
            Self::Topic(topic, messages) => (Destination::Topic(topic), messages),
            Self::Replies(address, messages) => (Destination::Reply(address), messages),
        };
        std::iter::repeat(to).zip(messages).collect()
    }
}

/// The results of a batch of sends, each with its position in the pipeline.
#[derive(Default)]
pub struct Sends {
    pub answered: Vec<(usize, Result<Done>)>,
    /// The sends to try again. Their call was refused and changed nothing, perhaps because of
    /// another send in it.
    pub returned: Vec<(usize, (Destination, NewMessage))>,
}

/// Stores a batch of sends, each given with its position in the pipeline.
pub fn send(
    caller: Caller,
    sends: impl Iterator<Item = (usize, Box<(Destination, NewMessage)>)>,
) -> impl Future<Output = Sends> + 'static {
    let stores = sort(sends.collect());
    async move {
        let is_alone = matches!(&stores[..], [(_, places)] if places.len() == 1);
        let results = run_all(stores.iter().map(|(store, _)| store.run(&caller)).collect()).await;
        let mut sends = Sends::default();
        for ((store, places), result) in stores.into_iter().zip(results) {
            if !is_alone && result.as_ref().is_err_and(|error| !error.is_in_doubt()) {
                sends.returned.extend(places.into_iter().zip(store.into_sends()));
            } else {
                pair(places, result, &mut sends.answered);
            }
        }
        sends
    }
}

async fn run_all<T>(mut calls: Vec<impl Future<Output = T>>) -> Vec<T> {
    match calls.len() {
        1 => vec![calls.remove(0).await],
        _ => Box::pin(stream::iter(calls).buffered(AT_ONCE).collect::<Vec<_>>()).await,
    }
}

/// Pairs each tag of a call with its answer, or with the call's error.
fn pair<T, A>(tags: Vec<T>, result: Result<Vec<A>>, pairs: &mut Vec<(T, Result<A>)>) {
    match result {
        Ok(answers) => pairs.extend(tags.into_iter().zip(answers.into_iter().map(Ok))),
        Err(error) => pairs.extend(tags.into_iter().map(|tag| (tag, Err(error.clone())))),
    }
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

    pub async fn run(self, broker: Broker) -> Vec<(u64, Result<Outcome>)> {
        let broker = &broker;
        self.run_with(
            |source, receipts, how| async move { source.settle(broker, receipts, how).await },
        )
        .await
    }

    /// Runs the calls, and retries them while the storage is unavailable. An error would end a
    /// STOMP connection, and so cost each of its unacked jobs an attempt.
    pub async fn run_through_outage(self, hub: Arc<Hub>) -> Vec<(u64, Result<Outcome>)> {
        let hub = &*hub;
        let can_retry = |error: &Error| {
            error.is_retryable() && !hub.tasks.is_closed() && hub.broker.check_alive().is_ok()
        };
        let settle = |source: Arc<Source>, receipts: Vec<String>, how: Settlement| async move {
            let mut may_be_settled = false;
            loop {
                match source.settle(&hub.broker, receipts.clone(), how.clone()).await {
                    Err(error) if can_retry(&error) => may_be_settled |= error.is_in_doubt(),
                    Ok(outcomes) if may_be_settled && how.is_ack() => {
                        // An earlier try may have acked the message before it failed, so `Gone`
                        // counts as success.
                        let done = |is| if is == Outcome::Gone { Outcome::Ok } else { is };
                        return Ok(outcomes.into_iter().map(done).collect());
                    }
                    result => return result,
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        };
        self.run_with(settle).await
    }

    async fn run_with<F: Future<Output = Result<Vec<Outcome>>>>(
        self,
        settle: impl Fn(Arc<Source>, Vec<String>, Settlement) -> F,
    ) -> Vec<(u64, Result<Outcome>)> {
        for departure in self.departures {
            departure.wait().await;
        }
        let mut calls = Vec::with_capacity(self.calls.len());
        for SettleCall { source, how, receipts, tags } in self.calls {
            let call = settle(source, receipts, how);
            calls.push(async move { (tags, call.await) });
        }
        let mut outcomes = Vec::new();
        for (tags, result) in run_all(calls).await {
            pair(tags, result, &mut outcomes);
        }
        outcomes
    }
}
