//! The counters and histograms of queues. Only a limited number of queues get their own series.
//!
//! Prometheus reads a counter that falls as a restart, and one that jumps as a burst. So no count
//! ever moves between series. A queue's activity since the last scrape is added either to its own
//! series or to the one that all other queues share, and a queue keeps its series while it exists.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use millpond_core::vitals::{Activity, Histogram, QueueVitals};

/// The label value shared by all queues or groups without their own series. No real name is empty.
pub const OTHERS: &str = "";

/// The counters that scrapes have reported so far. A user who may use only some queues has separate
/// counters, stored under the user's name.
#[derive(Default)]
pub struct Scraped(
    pub(super) parking_lot::Mutex<HashMap<Option<String>, Arc<tokio::sync::Mutex<Counters>>>>,
);

#[derive(Default)]
pub struct Counters {
    /// Each queue's activity at the last scrape.
    seen: HashMap<String, Box<Activity>>,
    /// The totals of each series, by queue name. A value is `None` until its queue has any
    /// activity.
    series: BTreeMap<String, Option<Activity>>,
}

impl Counters {
    /// Adds the activity since the last scrape, and returns the totals of every series. `queues`
    /// must be sorted by name.
    ///
    /// The busiest queues get a series while there are fewer than `most`. Queues with new nacks get
    /// one while there are fewer than twice `most`.
    pub fn update(
        &mut self,
        queues: &mut [QueueVitals],
        most: usize,
    ) -> Vec<(String, Option<Activity>)> {
        let exists = |name: &str| queues.binary_search_by(|queue| (*queue.name).cmp(name)).is_ok();
        // Drop the series of deleted queues, and those that have counted nothing, which loses no
        // count.
        self.series.retain(|name, shown| name == OTHERS || (shown.is_some() && exists(name)));

        let mut before = std::mem::take(&mut self.seen);
        let mut growth_by_queue = Vec::new();
        for queue in queues.iter_mut() {
            let now = queue.activity.take();
            let growth = match (&now, before.remove(&queue.name)) {
                (Some(now), Some(before)) => since(now, &before),
                _ => None,
            };
            if growth.is_none() {
                // The queue is new, or was deleted and made again, so its series starts from zero.
                self.series.remove(&queue.name);
            }
            if let Some(now) = now {
                growth_by_queue
                    .push((&queue.name, growth.unwrap_or_else(|| Activity::clone(&now))));
                self.seen.insert(queue.name.clone(), now);
            }
        }

        growth_by_queue.sort_by_key(|(_, growth)| {
            Reverse((growth.nacked, growth.sent + growth.waits.count()))
        });
        for (name, growth) in growth_by_queue {
            let room = if growth.nacked > 0 { most.saturating_mul(2) } else { most };
            let is_own = self.series.contains_key(name) || self.own_series() < room;
            let shown = self.series.entry(if is_own { name.clone() } else { OTHERS.into() });
            add(shown.or_default().get_or_insert_default(), &growth);
        }
        for queue in queues {
            if self.own_series() < most {
                self.series.entry(queue.name.clone()).or_default();
            }
        }
        self.series.clone().into_iter().collect()
    }

    /// Returns how many queues have a series of their own.
    fn own_series(&self) -> usize {
        self.series.len() - usize::from(self.series.contains_key(OTHERS))
    }
}

/// Returns the activity between `before` and `now`, or `None` if any count has fallen.
fn since(now: &Activity, before: &Activity) -> Option<Activity> {
    let histogram = |now: &Histogram, before: &Histogram| {
        let mut growth = Histogram { seconds: (now.seconds - before.seconds).max(0.0), ..*now };
        for (bucket, before) in growth.buckets.iter_mut().zip(before.buckets) {
            *bucket = bucket.checked_sub(before)?;
        }
        Some(growth)
    };
    Some(Activity {
        sent: now.sent.checked_sub(before.sent)?,
        acked: now.acked.checked_sub(before.acked)?,
        nacked: now.nacked.checked_sub(before.nacked)?,
        waits: histogram(&now.waits, &before.waits)?,
        runs: histogram(&now.runs, &before.runs)?,
    })
}

fn add(sum: &mut Activity, more: &Activity) {
    sum.sent += more.sent;
    sum.acked += more.acked;
    sum.nacked += more.nacked;
    for (sum, more) in [(&mut sum.waits, &more.waits), (&mut sum.runs, &more.runs)] {
        sum.seconds += more.seconds;
        for (bucket, more) in sum.buckets.iter_mut().zip(more.buckets) {
            *bucket += more;
        }
    }
}
