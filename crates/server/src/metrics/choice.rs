//! Chooses which queues and groups get gauges of their own, when there are too many for all to.

use std::cmp::Reverse;

use millpond::Group;
use millpond_core::vitals::QueueVitals;

/// A measure of one way in which an item needs attention. Higher is worse, and 0 means no need.
pub type Need<T> = fn(&T) -> u128;

pub const QUEUE_NEEDS: [Need<QueueVitals>; 6] = [
    |queue| queue.oldest_ready.filter(|_| !queue.paused).map_or(0, |age| age.as_millis() + 1),
    |queue| queue.counts.dead.into(),
    |queue| queue.oldest_attempt.map_or(0, |age| age.as_millis() + 1),
    |queue| queue.counts.ready.into(),
    |queue| queue.counts.scheduled.into(),
    |queue| queue.paused.into(),
];

/// The ways in which a group can need attention. Each group is paired with its topic's name.
pub const GROUP_NEEDS: [Need<(String, Group)>; 4] = [
    |(_, group)| group.lag.into(),
    |(_, group)| group.overdue.into(),
    |(_, group)| group.skipped.into(),
    |(_, group)| group.stuck.as_ref().map_or(0, |stuck| stuck.attempt.into()),
];

/// Splits `all` into the `most` items that most need attention, and the rest. Both keep their
/// order.
///
/// Items are ranked by each need separately, and chosen by their best rank. So many items with one
/// problem cannot hide the few with another.
pub fn choose<T>(all: Vec<T>, most: usize, needs: &[Need<T>]) -> (Vec<T>, Vec<T>) {
    if all.len() <= most {
        return (all, Vec::new());
    }
    let mut best_rank = vec![usize::MAX; all.len()];
    for need in needs {
        let mut ranking: Vec<_> = (0..all.len()).filter(|index| need(&all[*index]) > 0).collect();
        ranking.sort_by_key(|index| Reverse(need(&all[*index])));
        for (rank, index) in ranking.into_iter().enumerate() {
            best_rank[index] = rank.min(best_rank[index]);
        }
    }
    let mut places: Vec<_> = best_rank.iter().copied().zip(0..).collect();
    let first_left_out: (usize, usize) = *places.select_nth_unstable(most).1;
    let mut chosen = Vec::new();
    let mut rest = Vec::new();
    for (index, item) in all.into_iter().enumerate() {
        let is_chosen = (best_rank[index], index) < first_left_out;
        if is_chosen { &mut chosen } else { &mut rest }.push(item);
    }
    (chosen, rest)
}
