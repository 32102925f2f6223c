//! Carries out a client's transaction in one broker call, or refuses it if it would need several.

use std::sync::Arc;

use millpond::{Error, ErrorCode, NewMessage, Outcome, Result};
use millpond_core::{Settlement, check};

use super::calls::Settlements;
use super::sends::{Store, sort};
use super::source::Source;
use super::{Destination, Hub};
use crate::access::{Caller, Right};

/// A transaction that one broker call can carry out. Its messages to reply queues are sent after
/// that call, outside the atomic step, since they are not durable anyway.
pub struct Atomic {
    store: Option<Store>,
    /// The acks or nacks of one consumer group. There are none if `store` is set.
    settlements: Settlements,
    replies: Vec<Store>,
}

impl Atomic {
    pub fn new(
        sends: Vec<(Destination, NewMessage)>,
        leases: Vec<(Arc<Source>, String, Settlement)>,
    ) -> Result<Self> {
        let count = sends.len();
        let sorted = sort(sends.into_iter().map(|send| ((), send.into())), count);
        let mut commit = None;
        let mut stores = Vec::new();
        let mut replies = Vec::new();
        for (store, _) in sorted {
            match store {
                Store::Queues(sends) => commit = Some(sends),
                Store::Topic(..) => stores.push(store),
                Store::Replies(_, ref messages) => {
                    check::replies(messages)?;
                    replies.push(store);
                }
            }
        }
        let mut settlements = Settlements::default();
        for (source, receipt, how) in leases {
            match (&*source, how) {
                (Source::Queue(queue), Settlement::Nack(nack)) => {
                    commit = Some(commit.unwrap_or_default().late().nack(queue, receipt, nack));
                }
                (Source::Queue(queue), Settlement::Ack(Some(result))) => {
                    commit =
                        Some(commit.unwrap_or_default().late().ack_with(queue, receipt, result));
                }
                (Source::Queue(queue), _) => {
                    commit = Some(commit.unwrap_or_default().late().ack(queue, receipt));
                }
                (_, how) => settlements.add(0, &source, receipt, &how),
            }
        }
        stores.extend(commit.map(Store::Queues));
        if stores.len() + settlements.calls() > 1 {
            return Err(Error::invalid(
                "this transaction cannot be atomic, so nothing was changed; keep each to sends, ACKs \
                 and NACKs on queues, or sends to one topic, or either ACKs or NACKs of one group",
            ));
        }
        Ok(Self { store: stores.pop(), settlements, replies })
    }

    pub async fn run(self, caller: Caller, hub: Arc<Hub>) -> Result<()> {
        if !self.replies.is_empty() {
            caller.require(Right::Send)?;
        }
        if let Some(store) = self.store {
            store.run(&caller).await?.confirmed().await?;
        }
        for (_, outcome) in self.settlements.run(hub).await {
            if outcome? != Outcome::Ok {
                let message = "the group was moved or deleted, so this transaction's messages \
                               are no longer held";
                return Err(Error::new(ErrorCode::LeaseLost, message));
            }
        }
        for replies in self.replies {
            // The transaction has taken effect, and an error would say otherwise.
            let _ = replies.run(&caller).await;
        }
        Ok(())
    }
}
