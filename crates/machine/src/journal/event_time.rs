//! The times of a topic's messages, which stay searchable when the clock steps back.
//!
//! Each message has a *stamp*, which is never earlier than the one before it, so that the topic can
//! be searched by time. One publish under a clock that is a year ahead therefore gives that stamp
//! to all of the next year's messages. Those are *rewound*: they also carry the time that the clock
//! showed.
//!
//! The clock may in truth be behind, and its correction would make those times look old. So
//! retention and seeks go by them only while the clock is nearer to the last of them than to the
//! last stamp. For the same reason they do not follow a second step back, though a message still
//! shows when it was published.

use std::time::Duration;

use millpond_core::Timestamp;

/// If the clock is set back by no more than this, new messages just repeat the last stamp. Beyond
/// it, they also store the clock's time, as `Rewound`.
const LONGEST_WAITED_STEP: Duration = Duration::from_hours(1);

/// The stamp of a topic's message, and its times by the clock if it is rewound.
#[derive(Clone, Copy, Default)]
pub struct EventTime {
    pub(crate) stamp: Timestamp,
    pub(crate) rewound: Option<Rewound>,
}

/// The times by the clock of a message whose stamp was far in the future when it was published.
#[derive(Clone, Copy)]
pub(crate) struct Rewound {
    /// When the first of an unbroken run of rewound messages was published.
    pub since: Timestamp,
    /// The latest time at which a message of the run was published, up to and including this
    /// message.
    pub at: Timestamp,
    /// The time that readers see. It is `at`, unless the clock has stepped far back again within
    /// the run.
    pub shown: Timestamp,
}

/// The state of a topic whose last `stamp` lies in the future. Its messages have been rewound from
/// the time `since` on.
#[derive(Clone, Copy, PartialEq)]
pub struct Rewinding {
    stamp: Timestamp,
    since: Timestamp,
}

impl From<Timestamp> for EventTime {
    fn from(stamp: Timestamp) -> Self {
        Self { stamp, rewound: None }
    }
}

impl EventTime {
    /// Returns the time for the message that follows this one and is published `now`.
    pub fn next(self, now: Timestamp) -> Self {
        let is_far_ahead = |time| time > now + LONGEST_WAITED_STEP;
        let rewound = match self.trusted(now) {
            _ if now > self.stamp => return now.into(),
            Some(last) => {
                let at = last.at.max(now);
                Some(Rewound { at, shown: if is_far_ahead(at) { now } else { at }, ..last })
            }
            None => is_far_ahead(self.stamp).then_some(Rewound { since: now, at: now, shown: now }),
        };
        Self { rewound, ..self }
    }

    /// Returns the topic's [`Rewinding`], if it is rewinding `now`. Call it on the time of the
    /// topic's last message.
    pub fn rewinding(self, now: Timestamp) -> Option<Rewinding> {
        let Rewound { since, .. } = self.trusted(now)?;
        Some(Rewinding { stamp: self.stamp, since })
    }

    /// Returns the rewound times, if `now` is nearer to them than to the stamp.
    fn trusted(self, now: Timestamp) -> Option<Rewound> {
        self.rewound.filter(|rewound| now.since(rewound.at) < self.stamp.since(now))
    }

    pub(crate) fn shown(self) -> Timestamp {
        self.rewound.map_or(self.stamp, |rewound| rewound.shown)
    }
}

/// Returns the time by which retention and seeks judge an entry of a topic's log. These times never
/// decrease along the log. Pass `None` for an entry that was appended after `rewinding` was taken.
pub fn time_for_search(entry: &[u8], rewinding: Option<Rewinding>) -> Timestamp {
    let time = EventTime::read(entry);
    let Some(last) = rewinding else { return time.stamp };
    match time.rewound {
        Some(Rewound { since, at, .. }) if (Rewinding { stamp: time.stamp, since }) == last => at,
        // The entry predates the present run of rewound messages, so it counts as no later than
        // that run's start, even if its stamp is in the future.
        _ => time.stamp.min(last.since),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::codec::encode_event;

    #[test]
    fn a_log_can_be_searched_by_time_whatever_the_clock_has_done() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut rewound = 0;
        for _ in 0..300 {
            let mut some_time = || Timestamp::from_unix_millis(random.u64(..24_000_000));
            let mut last = EventTime::default();
            let mut log = Vec::new();
            for _ in 0..12 {
                let mut entry = Vec::new();
                last = last.next(some_time());
                encode_event(&"event".into(), last, &mut entry);
                log.push(entry);
                let rewinding = last.rewinding(some_time());
                rewound += usize::from(rewinding.is_some());
                assert!(log.iter().map(|entry| time_for_search(entry, rewinding)).is_sorted());
            }
        }
        assert!(rewound > 500);
    }
}
