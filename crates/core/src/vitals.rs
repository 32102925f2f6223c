//! What an operator watches: how much waits, for how long, and how fast it moves.

use std::time::Duration;

use crate::machine::WAITED_STEP;
use crate::waiting::RECENTLY;
use crate::{Counts, Timestamp};

/// Where the buckets of waits and attempts end, in seconds.
pub const JOB_BOUNDS: Bounds = [0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0, 1800.0, 14400.0];
pub const SYNC_BOUNDS: Bounds =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0];
/// The oldest ready message is sought at the front of this many of the highest priorities.
pub const PRIORITIES_SEARCHED: usize = 64;
/// A worker on any server would have taken a job by then.
const UNCLAIMED: Duration = Duration::from_secs(2);

pub type Bounds = [f64; 10];

#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// The last is for what passes every bound.
    pub buckets: [u64; 11],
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

/// What has passed through one broker since it was opened.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub sent: u64,
    pub acked: u64,
    pub nacked: u64,
    /// From when a message was ready to its delivery. Its count is that of the deliveries.
    pub waits: Histogram,
    /// From a delivery to its ack or nack.
    pub runs: Histogram,
}

impl Activity {
    #[inline]
    pub fn note_delivery(&mut self, waited: Duration) {
        self.waits.add(&JOB_BOUNDS, waited);
    }

    /// `ran` is unknown if the lease had lapsed, and for a commit on PostgreSQL.
    #[inline]
    pub fn note_verdict(&mut self, is_ack: bool, ran: Option<Duration>) {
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
    /// The latest time at which the first message of a priority, or the first held one, became ready.
    pub latest_front: Option<Timestamp>,
    /// The time at which these were read, by the engine's clock.
    pub read_at: Timestamp,
    /// How long the oldest attempt has run.
    pub oldest_attempt: Option<Duration>,
    /// A receive would get something.
    pub is_offering: bool,
    /// When this broker last had a receive for it.
    pub asked_at: Option<Timestamp>,
    /// `None` until there is any.
    pub activity: Option<Box<Activity>>,
}

impl QueueVitals {
    /// Whether `latest_front` lies in the future, by a clock that was ahead, and so tells nothing of the backlog's age.
    pub fn has_ready_from_future(&self) -> bool {
        self.latest_front > Some(self.read_at + WAITED_STEP)
    }

    /// Jobs have been on offer for a while, none is running, and nobody has asked.
    pub fn lacks_workers(&self, now: Timestamp) -> bool {
        self.is_offering
            && self.counts.leased == 0
            && self.oldest_ready > Some(UNCLAIMED)
            && self.asked_at.is_none_or(|asked| now.since(asked) > RECENTLY)
    }
}

#[derive(Clone, Debug, Default)]
pub struct StorageVitals {
    pub used_bytes: u64,
    /// The database's disk is not known.
    pub free_bytes: Option<u64>,
    /// The journal's. A database does its own.
    pub syncs: Option<Histogram>,
}
