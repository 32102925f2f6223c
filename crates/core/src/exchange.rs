//! A worker's one call for many jobs: it settles some, and receives the next from several queues.

use std::time::Duration;

use crate::internal::*;
use crate::{Delivery, Json, Limit, Nack, Outcome, Receive, Settlement};

/// A receive from several queues, and the settlements to make before it. Unlike in a
/// [`Commit`](crate::Commit), each settlement succeeds or fails by itself. Repeat one whose outcome is
/// [`Outcome::Locked`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Exchange(ExchangeParts);

/// The fields of an [`Exchange`]. Users only get its setters, while millpond's crates read these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExchangeParts {
    pub queues: Vec<String>,
    pub receive: Receive,
    /// The settlements, each with its queue and its receipt.
    pub settlements: Vec<(String, String, Settlement)>,
    /// Whether the receipts still count after their leases have lapsed.
    pub is_late: bool,
}

impl Exchange {
    /// Returns a receive that shares its `max` fairly among up to 100 queues. With no queues, or a
    /// `max` of 0, it only settles.
    pub fn new(queues: impl IntoIterator<Item: Into<String>>, receive: Receive) -> Self {
        let queues = queues.into_iter().map(Into::into).collect();
        Self(ExchangeParts { queues, receive, settlements: Vec::new(), is_late: false })
    }

    /// Adds an ack, with the job's result if it has one.
    pub fn ack(self, queue: &str, receipt: impl Into<String>, result: Option<Json>) -> Self {
        self.settle(queue, receipt, Settlement::Ack(result.and_then(Json::unless_null)))
    }

    /// Adds a nack.
    pub fn nack(self, queue: &str, receipt: impl Into<String>, nack: Nack) -> Self {
        self.settle(queue, receipt, Settlement::Nack(nack))
    }

    /// Adds a release, after which the job waits for `delay`.
    pub fn release(self, queue: &str, receipt: impl Into<String>, delay: Duration) -> Self {
        self.settle(queue, receipt, Settlement::Release(delay))
    }

    /// Adds an extension to `lease` from now, or to the lease's own length, with the job's progress
    /// if it has any.
    pub fn extend(
        self,
        queue: &str,
        receipt: impl Into<String>,
        lease: Option<Limit<Duration>>,
        progress: Option<Json>,
    ) -> Self {
        self.settle(queue, receipt, Settlement::Extend(lease, progress.and_then(Json::unless_null)))
    }

    /// Lets the receipts count after their leases have lapsed, as
    /// [`Claims::Late`](crate::Claims::Late) does.
    pub fn late(self) -> Self {
        Self(ExchangeParts { is_late: true, ..self.0 })
    }
}

#[easy_ext::ext(ExchangeInternals)]
pub impl Exchange {
    fn parts(&self) -> &ExchangeParts {
        &self.0
    }

    fn parts_mut(&mut self) -> &mut ExchangeParts {
        &mut self.0
    }

    fn into_parts(self) -> ExchangeParts {
        self.0
    }

    fn settle(mut self, queue: &str, receipt: impl Into<String>, how: Settlement) -> Self {
        self.0.settlements.push((queue.into(), receipt.into(), how));
        self
    }
}

/// The answer to an [`Exchange`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exchanged {
    /// The jobs that were leased, each after the name of its queue.
    pub messages: Vec<(String, Delivery)>,
    /// What became of each settlement, in the order in which they were added.
    pub settled: Vec<Settled>,
}

/// What became of one settlement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settled {
    /// Whether it took effect.
    pub outcome: Outcome,
    /// How long the lease now has, after an extension that took effect.
    pub remaining: Option<Limit<Duration>>,
}

#[easy_ext::ext(SettledInternals)]
pub impl Settled {
    fn new(outcome: Outcome, remaining: Option<Limit<Duration>>) -> Self {
        Self { outcome, remaining }
    }
}
