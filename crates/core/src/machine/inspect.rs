//! Reading queues without changing them.

use std::ops::Bound::{Excluded, Unbounded};

use super::index::SortKey;
use super::queue::{QueueNumber, QueueState};
use super::slab::Slot;
use super::{Context, Machine};
use crate::check::pairs_bytes;
use crate::{Page, Queue, Result, State};

impl Machine {
    pub fn queue(&mut self, cx: &mut Context, name: &str) -> Result<Queue> {
        let number = self.look_at(cx, name)?;
        Ok(self.queues[&number].describe())
    }

    /// How many done and how many canceled messages a queue keeps.
    pub fn count_finished(&mut self, cx: &mut Context, name: &str) -> Result<[u64; 2]> {
        let number = self.look_at(cx, name)?;
        Ok([State::Done, State::Canceled]
            .map(|state| self.queues[&number].index(state).len() as u64))
    }

    /// In the order of their names. That of `answers` comes before any.
    pub(super) fn users_queues(&self, after: Option<&str>) -> impl Iterator<Item = &QueueState> {
        let names = self.names.range::<str, _>((Excluded(after.unwrap_or_default()), Unbounded));
        names.map(|(_, number)| &self.queues[number])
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

    pub(super) fn walk(
        &self,
        number: QueueNumber,
        state: State,
        from: SortKey,
    ) -> impl Iterator<Item = Slot> {
        self.queues[&number].index(state).iter_from(from, |slot| self.entries[slot].sort_key())
    }

    pub(super) fn look_at(&mut self, cx: &mut Context, name: &str) -> Result<QueueNumber> {
        let number = self.existing(name)?;
        // A full disk must not keep an operator from looking.
        let _ = self.catch_up(cx, number);
        Ok(number)
    }
}
