//! The figures behind the metrics: how many messages wait, for how long, and how fast they move.

use std::time::Duration;

use crate::time::WAITED_STEP;
use crate::why::RECENTLY;
use crate::{Counts, Timestamp};

/// The upper bounds, in seconds, of the histogram buckets for jobs' waits and run times.
pub const JOB_BOUNDS: Bounds = [0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0, 1800.0, 14400.0];
/// The upper bounds, in seconds, of the histogram buckets for the journal's syncs.
pub const SYNC_BOUNDS: Bounds =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0];
/// How many of a queue's highest priorities are searched for its oldest ready message.
pub const PRIORITIES_SEARCHED: usize = 64;
/// How long a job must be ready before its queue counts as lacking workers. A worker on any server
/// would have taken it by then.
const UNCLAIMED: Duration = Duration::from_secs(2);

pub type Bounds = [f64; 10];

#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// The count in each bucket. The last bucket is for values above every bound.
    pub buckets: [u64; 11],
    /// The sum of all the values.
    pub seconds: f64,
}

impl Histogram {
    #[inline]
    pub fn add(&mut self, bounds: &Bounds, length: Duration) {
        let seconds = length.as_secs_f64();
        self.buckets[bounds.iter().take_while(|bound| seconds > **bound).count()] += 1;
        self.seconds += seconds;
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }
}

/// One queue's traffic through one broker, since the broker was opened.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub sent: u64,
    pub acked: u64,
    pub nacked: u64,
    /// The times from a message becoming ready to its delivery. There is one for each delivery.
    pub waits: Histogram,
    /// The times from a delivery to its ack or nack.
    pub runs: Histogram,
}

impl Activity {
    #[inline]
    pub fn note_delivery(&mut self, waited: Duration) {
        self.waits.add(&JOB_BOUNDS, waited);
    }

    /// Counts an ack or a nack. `ran` is how long the attempt took, which is unknown if the lease
    /// had lapsed, and for a commit on PostgreSQL.
    #[inline]
    pub fn note_settlement(&mut self, is_ack: bool, ran: Option<Duration>) {
        *if is_ack { &mut self.acked } else { &mut self.nacked } += 1;
        if let Some(ran) = ran {
            self.runs.add(&JOB_BOUNDS, ran);
        }
    }
}

#[derive(Clone, Debug)]
pub struct QueueVitals {
    pub name: String,
    pub paused: bool,
    pub counts: Counts,
    /// How long the oldest ready message has been ready.
    pub oldest_ready: Option<Duration>,
    /// Takes the first ready message of each priority, and the first that waits for its key, and
    /// gives the latest time at which one became ready. A future time shows that the clock was set
    /// back.
    pub latest_front: Option<Timestamp>,
    /// The time at which these were read, by the engine's clock.
    pub read_at: Timestamp,
    /// How long the oldest attempt has run.
    pub oldest_attempt: Option<Duration>,
    /// Whether a receive would get a message.
    pub is_offering: bool,
    /// When this broker last had a receive for the queue, by the engine's clock.
    pub asked_at: Option<Timestamp>,
    /// The queue's traffic through this broker, or `None` if there has been none.
    pub activity: Option<Box<Activity>>,
}

impl QueueVitals {
    /// Returns whether `latest_front` lies in the future. It was then set by a clock that was
    /// ahead, and says nothing of the backlog's age.
    pub fn has_ready_from_future(&self) -> bool {
        self.latest_front > Some(self.read_at + WAITED_STEP)
    }

    /// Returns whether jobs have been available for a while, with none running and no recent
    /// receive.
    pub fn lacks_workers(&self) -> bool {
        self.is_offering
            && self.counts.leased == 0
            && self.oldest_ready > Some(UNCLAIMED)
            && self.asked_at.is_none_or(|asked| self.read_at.since(asked) > RECENTLY)
    }
}

#[derive(Clone, Debug, Default)]
pub struct StorageVitals {
    pub used_bytes: u64,
    /// The free space on the disk. It is `None` for a database, whose disk is not known.
    pub free_bytes: Option<u64>,
    /// The durations of the journal's syncs. It is `None` for a database, which does its own.
    pub syncs: Option<Histogram>,
}
