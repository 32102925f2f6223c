//! Counts the recent deliveries of each queue and key that has a rate.
//!
//! A window is a sliding log, so no stretch of time has more deliveries than the limit, wherever it
//! begins. Deliveries within a thousandth of `per` share a bucket and count from the last of them,
//! which bounds a window's size and errs only towards waiting. A window is found by its queue's
//! name, so that purging the queue does not start it afresh.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Limit, Rate, Result, Timestamp};

use super::memory::queue::QueueState;
use super::rewind::long_step_back;
use crate::journal::Purpose;
use crate::journal::numbers::Identity;
use crate::journal::record::{Location, Placement, RateBucket, Record, bound};
use crate::{Context, Machine, STEP};

const BUCKETS_PER_WINDOW: u32 = 1000;
/// The key under which the window of a queue's own `rate` is kept.
const NO_KEY: &str = "";

#[derive(Default)]
pub struct Windows {
    /// The windows, by the hash of the queue and key that each belongs to.
    by_owner: BTreeMap<Identity, Window>,
    /// One item for each window, under a time no later than the window's end.
    ends: BTreeSet<(Timestamp, Identity)>,
    /// A time that no counted delivery is later than.
    latest: Timestamp,
    /// The most that deliveries were moved back in time after the clock was set back. Taking the
    /// warning resets it.
    rewound_by: Duration,
}

/// The recent deliveries of one queue or key.
#[derive(Default)]
struct Window {
    /// The buckets, oldest first, each with the placement of its record.
    buckets: VecDeque<(RateBucket, Placement)>,
    total: u64,
    end: Timestamp,
}

impl RateBucket {
    /// Returns when the bucket's deliveries stop counting. They count for the `per` that they were
    /// made under, or for the present `per` if that is shorter.
    fn end(&self, per: Duration) -> Timestamp {
        self.last + self.per.min(per)
    }
}

impl Windows {
    pub fn next_end(&self) -> Option<Timestamp> {
        self.ends.first().map(|(time, _)| *time)
    }

    pub fn is_live(&self, owner: Identity, bucket: &RateBucket, at: Location) -> bool {
        self.by_owner.get(&owner).is_some_and(|window| {
            window.position(bucket).is_ok_and(|index| window.buckets[index].1.location == at)
        })
    }

    /// Returns how many more deliveries `rate` allows now.
    fn room(&self, owner: Identity, rate: Rate, now: Timestamp) -> u64 {
        let Some(window) = self.by_owner.get(&owner) else { return rate.limit };
        let over = window.buckets.iter().take_while(|(bucket, _)| bucket.end(rate.per) <= now);
        rate.limit.saturating_sub(window.total - over.map(|(bucket, _)| bucket.count).sum::<u64>())
    }

    /// Returns the time from which `rate` allows `count` more deliveries.
    fn opens_at(&self, owner: Identity, rate: Rate, count: u64) -> Timestamp {
        let Some(may_stay) = rate.limit.checked_sub(count) else { return Timestamp::NEVER };
        let Some(window) = self.by_owner.get(&owner) else { return Timestamp::default() };
        let mut left = window.total;
        let mut time = Timestamp::default();
        for (bucket, _) in &window.buckets {
            if left <= may_stay {
                break;
            }
            left -= bucket.count;
            time = time.max(bucket.end(rate.per));
        }
        time
    }
}

impl Window {
    fn position(&self, bucket: &RateBucket) -> Result<usize, usize> {
        self.buckets.binary_search_by_key(&bucket.first, |(other, _)| other.first)
    }
}

impl Machine {
    /// Returns how many messages the queue's pause, `concurrency` and `rate` allow to be delivered
    /// now.
    #[inline]
    pub(crate) fn deliverable(&self, queue: &QueueState, now: Timestamp) -> usize {
        self.allowed_of(queue.offered(), queue, now)
    }

    /// Returns how many of `wanted` deliveries the queue's pause, `concurrency` and `rate` allow now.
    #[inline]
    pub(crate) fn allowed_of(&self, wanted: usize, queue: &QueueState, now: Timestamp) -> usize {
        let mut count = if queue.paused { 0 } else { wanted as u64 };
        if let Limit::Finite(limit) = queue.settings.concurrency {
            count = count.min(limit.saturating_sub(queue.counts().leased));
        }
        if let (Limit::Finite(rate), 1..) = (queue.settings.rate, count) {
            count = count.min(self.windows.room(Identity::of_pair(&queue.name, NO_KEY), rate, now));
        }
        count as usize
    }

    /// Returns the time from which the queue's `rate` allows a delivery.
    pub(crate) fn rate_opens_at(&self, queue: &QueueState) -> Timestamp {
        let opens_at =
            |rate| self.windows.opens_at(Identity::of_pair(&queue.name, NO_KEY), rate, 1);
        queue.settings.rate.finite().map(opens_at).unwrap_or_default()
    }

    /// Returns the time from which `key_rate` allows `count` deliveries with this key.
    pub(crate) fn key_rate_opens_at(&self, queue: &QueueState, key: &str, count: u64) -> Timestamp {
        let opens_at =
            |rate| self.windows.opens_at(Identity::of_pair(&queue.name, key), rate, count);
        queue.settings.key_rate.finite().map(opens_at).unwrap_or_default()
    }

    /// Returns the record that counts `count` deliveries against the queue's `rate`, or against the
    /// `key_rate` if `key` is given. Returns `None` if that rate is unlimited.
    pub(crate) fn rate_record(
        &self,
        queue: &QueueState,
        key: Option<&str>,
        count: u64,
        now: Timestamp,
    ) -> Option<Record<'static>> {
        let rate = if key.is_some() { queue.settings.key_rate } else { queue.settings.rate };
        let per = rate.finite()?.per;
        let owner = Identity::of_pair(&queue.name, key.unwrap_or(NO_KEY));
        let newest = self.windows.by_owner.get(&owner).and_then(|window| window.buckets.back());
        let last = newest.map_or(now, |(newest, _)| newest.last.max(now));
        let bucket = match newest {
            Some((newest, _)) if last.since(newest.first) <= per / BUCKETS_PER_WINDOW => {
                RateBucket { first: newest.first, last, per, count: newest.count + count }
            }
            _ => RateBucket { first: last, last, per, count },
        };
        Some(Record::Delivered { owner, bucket })
    }

    pub(crate) fn apply_bucket(
        &mut self,
        owner: Identity,
        bucket: RateBucket,
        placement: Placement,
    ) {
        let Windows { by_owner, ends, latest, .. } = &mut self.windows;
        let end = bucket.end(bucket.per);
        *latest = bucket.last.max(*latest);
        let window = by_owner.entry(owner).or_insert_with(|| {
            ends.insert((end, owner));
            Window { buckets: VecDeque::with_capacity(1), ..Window::default() }
        });
        let replaced = window.position(&bucket).ok().and_then(|at| window.buckets.remove(at));
        let is_over = |(old, _): &mut (RateBucket, _)| old.end(bucket.per) <= bucket.last;
        let over = std::iter::from_fn(|| window.buckets.pop_front_if(is_over));
        for (old, placement) in replaced.into_iter().chain(over) {
            window.total -= old.count;
            self.usage.subtract(placement);
        }
        let (Ok(index) | Err(index)) = window.position(&bucket);
        window.buckets.insert(index, (bucket, placement));
        window.total += bucket.count;
        window.end = window.end.max(end);
        self.usage.add(placement);
    }

    pub(crate) fn apply_rewinding(
        &mut self,
        owner: Identity,
        bucket: RateBucket,
        placement: Placement,
    ) {
        if let Some(window) = self.windows.by_owner.get_mut(&owner) {
            while let Some((old, placement)) =
                window.buckets.pop_back_if(|(old, _)| old.last >= bucket.last)
            {
                window.total -= old.count;
                self.usage.subtract(placement);
            }
            window.end =
                window.buckets.iter().map(|(old, _)| old.end(old.per)).max().unwrap_or_default();
        }
        self.apply_bucket(owner, bucket, placement);
    }

    /// Returns whether a delivery that a rate has counted lies in the future.
    pub(crate) fn are_rates_ahead(&self, now: Timestamp) -> bool {
        self.windows.latest > now
    }

    /// Takes the warning to log, if the clock was found far behind the deliveries that rates have
    /// counted.
    pub fn take_rates_warning(&mut self) -> Option<String> {
        let step = long_step_back(std::mem::take(&mut self.windows.rewound_by))?;
        Some(format!("{step}; rates count their last deliveries as made now"))
    }

    /// Counts the deliveries that lie in the future as made now, after the clock has stepped back.
    /// So no rate is exceeded, and none waits longer than its `per`.
    pub(crate) fn rewind_rates(&mut self, cx: &mut Context) -> Result<()> {
        if !self.are_rates_ahead(cx.now) {
            return Ok(());
        }
        let now = cx.now;
        let ahead = self.windows.by_owner.iter().filter_map(|(owner, window)| {
            let (newest, _) = window.buckets.back().filter(|(newest, _)| newest.last > now)?;
            let later = window.buckets.iter().filter(|(bucket, _)| bucket.last >= now);
            let count = later.map(|(bucket, _)| bucket.count).sum();
            Some((
                *owner,
                newest.last,
                RateBucket { first: now, last: now, per: newest.per, count },
            ))
        });
        for (owner, last, bucket) in ahead.collect::<Vec<_>>() {
            cx.journal.reserve(bound::MOVE, Purpose::Drain)?;
            self.emit(cx, Record::Rewound { owner, bucket });
            self.windows.rewound_by = self.windows.rewound_by.max(last.since(now));
        }
        let Windows { by_owner, ends, latest, .. } = &mut self.windows;
        *ends = by_owner.iter().map(|(owner, window)| (window.end, *owner)).collect();
        *latest = now;
        let has_rate = |queue: &QueueState| {
            queue.settings.rate.finite().or(queue.settings.key_rate.finite()).is_some()
        };
        let rated = self.queues.iter().filter(|(_, queue)| has_rate(queue));
        for number in rated.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.queue_mut(number).keys.note_new_limits();
            self.set_timer(number, now);
        }
        Ok(())
    }

    /// Frees some windows whose deliveries no longer count. This writes no record: a replay may
    /// bring the windows back, but their deliveries do not count then either.
    pub(crate) fn forget_windows(&mut self, cx: &Context) {
        let Windows { by_owner, ends, .. } = &mut self.windows;
        for _ in 0..STEP {
            let Some(&(time, owner)) = ends.first().filter(|(time, _)| *time <= cx.now) else {
                return;
            };
            ends.remove(&(time, owner));
            if by_owner[&owner].end > cx.now {
                ends.insert((by_owner[&owner].end, owner));
            } else if let Some(window) = by_owner.remove(&owner) {
                for (_, placement) in &window.buckets {
                    self.usage.subtract(*placement);
                }
            }
        }
    }
}
