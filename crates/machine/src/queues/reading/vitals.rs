//! Reports the vitals of queues, for monitoring. Their activity is not in the journal, so its
//! counts start again each time that the broker is opened.

use millpond_core::internal::*;
use millpond_core::vitals::{PRIORITIES_SEARCHED, QueueVitals};
use millpond_core::{Page, State, Timestamp};

use crate::queues::memory::entry::HELD_FROM;
use crate::queues::memory::index::SortKey;
use crate::queues::memory::queue::QueueState;
use crate::{Machine, STEP};

/// The most leases that are searched for the one that began first. It takes a search, since their
/// index is sorted by when they end.
const LEASES_SEARCHED: usize = 100_000;

impl Machine {
    /// Returns the vitals of the queues after the name `after`, as many as one step allows.
    pub fn vitals(&self, now: Timestamp, after: Option<&str>) -> Page<QueueVitals> {
        let mut queues = self.users_queues(after);
        let mut page = Vec::new();
        let mut effort = 0;
        while effort < STEP * 16
            && let Some(queue) = queues.next()
        {
            let leases = queue.index(State::Leased).iter().take(LEASES_SEARCHED);
            let began = leases.filter_map(|slot| Some(self.entries[slot].lease()?.leased_at)).min();
            effort += 16 + queue.index(State::Leased).len();
            let fronts: Vec<_> = self.ready_fronts(queue).collect();
            page.push(QueueVitals {
                name: queue.name.to_string(),
                paused: queue.paused,
                counts: queue.counts(),
                oldest_ready: fronts.iter().min().map(|time| now.since(*time)),
                latest_front: fronts.iter().copied().max(),
                read_at: now,
                oldest_attempt: began.map(|time| now.since(time)),
                is_offering: self.deliverable(queue, now) > 0,
                asked_at: queue.asked_at,
                activity: queue.activity.clone(),
            });
        }
        let next = queues.next().and(page.last()).map(|last| last.name.clone());
        Page::new(page, next)
    }

    /// Returns the times at which the first message of each priority, and the first held one,
    /// became ready.
    fn ready_fronts(&self, queue: &QueueState) -> impl Iterator<Item = Timestamp> {
        let first_from = |sort_key: SortKey| {
            let mut slots =
                queue.index(State::Ready).iter_from(sort_key, |slot| self.entries[slot].sort_key());
            slots.next().map(|slot| &self.entries[slot])
        };
        let fronts = std::iter::successors(first_from((0, 0)), move |front| {
            first_from((front.sort_key().0 + 1, 0))
        });
        fronts.take(PRIORITIES_SEARCHED).chain(first_from(HELD_FROM)).map(|front| front.time())
    }
}
