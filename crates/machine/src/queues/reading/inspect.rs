//! The calls that describe queues, and helpers for reading a queue's messages in order.

use std::ops::Bound::{Excluded, Unbounded};

use millpond_core::check::pairs_bytes;
use millpond_core::internal::*;
use millpond_core::{Page, Queue, Result, State};

use crate::journal::numbers::{QueueNumber, Slot};
use crate::queues::memory::index::SortKey;
use crate::queues::memory::queue::QueueState;
use crate::{Context, Machine};

impl Machine {
    pub fn queue(&mut self, cx: &mut Context, name: &str) -> Result<Queue> {
        let number = self.look_at(cx, name)?;
        Ok(self.queues[&number].describe())
    }

    /// Returns how many done and how many canceled messages a queue keeps.
    pub fn count_finished(&mut self, cx: &mut Context, name: &str) -> Result<[u64; 2]> {
        let number = self.look_at(cx, name)?;
        Ok([State::Done, State::Canceled]
            .map(|state| self.queues[&number].index(state).len() as u64))
    }

    /// Returns the queues after the name `after`, in the order of their names. The internal queue
    /// of `answers` is left out, since its empty name comes before any other.
    pub(crate) fn users_queues(&self, after: Option<&str>) -> impl Iterator<Item = &QueueState> {
        let names =
            self.names.in_order().range::<str, _>((Excluded(after.unwrap_or_default()), Unbounded));
        names.map(|(_, number)| &*self.queues[number])
    }

    pub fn queues(&self, after: Option<&str>, limit: usize) -> Page<Queue> {
        let all = self.users_queues(after).map(QueueState::describe);
        Page::fill(
            all,
            limit,
            |queue| pairs_bytes(&queue.settings.labels),
            |queue| queue.name.clone(),
        )
    }

    /// Returns the slots of a queue's messages in one state, in order, from the sort key `from` on.
    pub(crate) fn walk(
        &self,
        number: QueueNumber,
        state: State,
        from: SortKey,
    ) -> impl Iterator<Item = Slot> {
        self.queues[&number].index(state).iter_from(from, |slot| self.entries[slot].sort_key())
    }

    /// Finds a queue for a call that only reads it. It first handles some of the queue's overdue
    /// deadlines, such as lapsed leases, so that the answer is current.
    pub(crate) fn look_at(&mut self, cx: &mut Context, name: &str) -> Result<QueueNumber> {
        let number = self.existing(name)?;
        // Catching up fails on a full disk. The error is ignored, so that the queue can still be
        // read.
        let _ = self.catch_up(cx, number);
        Ok(number)
    }
}
