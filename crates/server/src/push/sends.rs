//! Groups a connection's sends into as few broker calls as possible.

use std::collections::BTreeMap;

use millpond::internals::*;
use millpond::{Commit, NewMessage, Result};
use millpond_core::reply::ReplyAddress;

use super::calls::run_all;
use super::{Destination, Done};
use crate::access::Caller;

/// Sends that one broker call stores, all or none: to any queues, to one topic, or to one
/// connection's reply queue.
pub enum Store {
    Queues(Commit),
    Topic(String, Vec<NewMessage>),
    Replies(ReplyAddress, Vec<NewMessage>),
}

/// Groups sends into the broker calls that will store them. `T` is the caller's tag for a send, and
/// each call comes with its sends' tags in order, so that results can be matched up.
pub fn sort<T>(
    sends: impl Iterator<Item = (T, Box<(Destination, NewMessage)>)>,
    count: usize,
) -> Vec<(Store, Vec<T>)> {
    let mut commit = Commit::new();
    let runs = &mut commit.parts_mut().sends;
    let mut queued = Vec::with_capacity(count);
    let mut others = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (tag, send) in sends {
        let key = match send.0 {
            Destination::Queue(queue) => {
                if runs.last().is_none_or(|(last, _)| **last != *queue) {
                    // Most batches are for one queue, so the first run gets room for all.
                    let room = if runs.is_empty() { count } else { 1 };
                    runs.push((queue.into(), Vec::with_capacity(room)));
                }
                runs.last_mut().expect("there is a run").1.push(send.1);
                queued.push(tag);
                continue;
            }
            Destination::Topic(topic) => Ok(topic),
            Destination::Reply(address) => Err(address),
        };
        others.entry(key).or_default().extend([(send.1, tag)]);
    }
    let mut stores = Vec::with_capacity(1 + others.len());
    if !queued.is_empty() {
        stores.push((Store::Queues(commit), queued));
    }
    for (key, (messages, tags)) in others {
        stores.push(match key {
            Ok(topic) => (Store::Topic(topic, messages), tags),
            Err(address) => (Store::Replies(address, messages), tags),
        });
    }
    stores
}

impl Store {
    pub async fn run(&self, caller: &Caller) -> Result<Unconfirmed<Vec<Done>>> {
        // The rarer calls are boxed, or they would make every send's future larger.
        Ok(match self {
            Self::Queues(commit) => {
                let sent = caller.commit_unconfirmed(commit).await?;
                sent.map(|sent| sent.into_iter().map(Done::Sent).collect())
            }
            Self::Topic(topic, messages) => {
                let offsets = Box::pin(caller.publish(topic, messages.clone())).await?;
                Unconfirmed::ready(offsets.map(Done::Published).collect())
            }
            Self::Replies(address, messages) => {
                Box::pin(caller.reply(*address, messages.clone())).await?;
                Unconfirmed::ready(messages.iter().map(|_| Done::Plain).collect())
            }
        })
    }

    fn into_sends(self) -> Vec<(Destination, NewMessage)> {
        let (to, messages) = match self {
            Self::Queues(commit) => {
                return commit
                    .into_sends()
                    .map(|(to, it)| (Destination::Queue(to.into()), it))
                    .collect();
            }
            Self::Topic(topic, messages) => (Destination::Topic(topic), messages),
            Self::Replies(address, messages) => (Destination::Reply(address), messages),
        };
        std::iter::repeat(to).zip(messages).collect()
    }
}

/// The results of a batch of sends, each with its number in the pipeline.
#[derive(Default)]
pub struct Sends {
    pub answered: Vec<(u64, Result<Done>)>,
    /// The sends to try again. Their call was refused and changed nothing, perhaps because of
    /// another send in it.
    pub returned: Vec<(u64, (Destination, NewMessage))>,
}

/// Stores a batch of sends that have been [sorted](sort) by their numbers in the pipeline.
pub async fn send(caller: Caller, stores: Vec<(Store, Vec<u64>)>) -> Unconfirmed<Sends> {
    let is_alone = matches!(&stores[..], [(_, numbers)] if numbers.len() == 1);
    let mut all = Unconfirmed::ready(Sends::default());
    let Unconfirmed { answer: Sends { answered, returned }, confirmation } = &mut all;
    let caller = &caller;
    let run = |(store, numbers): (Store, Vec<u64>)| async move {
        let result = store.run(caller).await;
        (store, numbers, result)
    };
    run_all(stores, run, |(store, numbers, result)| match result {
        Ok(stored) => {
            answered.extend(numbers.into_iter().zip(stored.answer.into_iter().map(Ok)));
            confirmation.include(stored.confirmation);
        }
        Err(error) if is_alone || error.is_in_doubt() => {
            answered.extend(numbers.into_iter().map(|number| (number, Err(error.clone()))));
        }
        Err(_) => returned.extend(numbers.into_iter().zip(store.into_sends())),
    })
    .await;
    all
}
