//! Many orders in few calls of the broker.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use millpond::{Broker, Commit, Error, ErrorCode, NewMessage, Outcome, Result};
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;

use super::source::Source;
use super::{Destination, Done};

/// How many calls of one connection run at a time.
const AT_ONCE: usize = 64;

/// Sends that one call stores, all or none: to any queues, to one topic, or to one inbox.
enum Store {
    Queues(Commit),
    Topic(String, Vec<NewMessage>),
    Replies(millpond_core::reply::ReplyAddress, Vec<NewMessage>),
}

/// Sorts sends into stores. Each has the tags of its sends, in order.
fn sort<T>(sends: impl IntoIterator<Item = (T, Destination, NewMessage)>) -> Vec<(Store, Vec<T>)> {
    let (mut commit, mut queued) = (Commit::new(), Vec::new());
    let mut others = std::collections::BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (tag, to, message) in sends {
        let key = match to {
            Destination::Queue(queue) => {
                commit = commit.send(&queue, message);
                queued.push(tag);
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
    async fn run(self, broker: &Broker) -> Result<Vec<Done>> {
        Ok(match self {
            Self::Queues(commit) => {
                broker.commit(commit).await?.into_iter().map(Done::Sent).collect()
            }
            Self::Topic(topic, messages) => {
                broker.publish_batch(&topic, messages).await?.map(Done::Published).collect()
            }
            Self::Replies(address, messages) => {
                let count = messages.len();
                broker.reply_batch(address, messages).await?;
                std::iter::repeat_with(|| Done::Plain).take(count).collect()
            }
        })
    }
}

pub async fn send(
    broker: Broker,
    sends: Vec<(usize, Destination, NewMessage)>,
) -> Vec<(usize, Result<Done>)> {
    let broker = &broker;
    let calls = sort(sends).into_iter();
    run_all(calls.map(async |(store, places)| (places, store.run(broker).await)).collect()).await
}

/// Pairs each tag of each call with its answer, or with the call's error.
async fn run_all<T, A>(
    mut calls: Vec<impl Future<Output = (Vec<T>, Result<Vec<A>>)>>,
) -> Vec<(T, Result<A>)> {
    let results = match calls.len() {
        1 => vec![calls.remove(0).await],
        _ => Box::pin(stream::iter(calls).buffer_unordered(AT_ONCE).collect::<Vec<_>>()).await,
    };
    let mut paired = Vec::new();
    for (tags, result) in results {
        match result {
            Ok(answers) => paired.extend(tags.into_iter().zip(answers.into_iter().map(Ok))),
            Err(error) => paired.extend(tags.into_iter().map(|tag| (tag, Err(error.clone())))),
        }
    }
    paired
}

/// Settlements of leases, each with a tag by which its outcome is told.
#[derive(Default)]
pub struct Settlements(Vec<Alike>);

struct Alike {
    source: Arc<Source>,
    how: Settlement,
    receipts: Vec<String>,
    tags: Vec<u64>,
}

impl Settlements {
    pub fn add(&mut self, tag: u64, source: &Arc<Source>, receipt: String, how: &Settlement) {
        let fits = |call: &Alike| {
            Arc::ptr_eq(&call.source, source) && call.how == *how && call.tags.len() < MAX_BATCH
        };
        let back = self.0.iter().rev().take(AT_ONCE).position(fits).unwrap_or_else(|| {
            let (source, how) = (source.clone(), how.clone());
            self.0.push(Alike { source, how, receipts: Vec::new(), tags: Vec::new() });
            0
        });
        let call = self.0.iter_mut().nth_back(back).expect("it was just found");
        call.receipts.push(receipt);
        call.tags.push(tag);
    }

    pub async fn run(self, broker: Broker) -> Vec<(u64, Result<Outcome>)> {
        let broker = &broker;
        let calls = self.0.into_iter().map(async |Alike { source, how, receipts, tags }| {
            (tags, source.settle(broker, receipts, how).await)
        });
        run_all(calls.collect()).await
    }
}

/// A transaction that one call can carry out. Replies, which may be lost in any case, follow it.
pub struct Atomic {
    store: Option<Store>,
    /// Of one group, if there is no store.
    settlements: Settlements,
    replies: Vec<Store>,
}

impl Atomic {
    pub fn new(
        sends: Vec<(Destination, NewMessage)>,
        leases: Vec<(Arc<Source>, String, Settlement)>,
    ) -> Result<Self> {
        let stores = sort(sends.into_iter().map(|(to, message)| ((), to, message)));
        let stores = stores.into_iter().map(|(store, _)| store);
        let (replies, mut stores): (Vec<_>, Vec<_>) =
            stores.partition(|store| matches!(store, Store::Replies(..)));
        let mut commit = match stores.first() {
            Some(Store::Queues(_)) => stores.remove(0).into_commit(),
            _ => None,
        };
        let mut settlements = Settlements::default();
        for (source, receipt, how) in leases {
            match (&*source, how) {
                (Source::Queue(queue), Settlement::Nack(nack)) => {
                    commit = Some(commit.unwrap_or_default().nack(queue, receipt, nack));
                }
                (Source::Queue(queue), _) => {
                    commit = Some(commit.unwrap_or_default().ack(queue, receipt));
                }
                (_, how) => settlements.add(0, &source, receipt, &how),
            }
        }
        stores.extend(commit.map(Store::Queues));
        if stores.len() + settlements.0.len() > 1 {
            return Err(Error::invalid(
                "this transaction cannot be atomic, so nothing was changed; keep each to sends, ACKs \
                 and NACKs on queues, or sends to one topic, or either ACKs or NACKs of one group",
            ));
        }
        Ok(Self { store: stores.pop(), settlements, replies })
    }

    pub async fn run(self, broker: Broker) -> Result<()> {
        if let Some(store) = self.store {
            store.run(&broker).await?;
        }
        for (_, outcome) in self.settlements.run(broker.clone()).await {
            if outcome? != Outcome::Ok {
                let message = "the group was moved or deleted, so this transaction's messages \
                               are no longer held";
                return Err(Error::new(ErrorCode::LeaseLost, message));
            }
        }
        for replies in self.replies {
            // The transaction has taken effect, and an error would say otherwise.
            let _ = replies.run(&broker).await;
        }
        Ok(())
    }
}

impl Store {
    fn into_commit(self) -> Option<Commit> {
        let Self::Queues(commit) = self else { return None };
        Some(commit)
    }
}
