//! The times of a topic's messages.
//!
//! Each message has a *stamp*, which is never earlier than the one before it, so that the topic can be searched by
//! time. One publish under a clock that is a year ahead therefore gives that stamp to all of the next year's
//! messages. Those are *rewound*: they also carry the time that the clock showed.
//!
//! Retention and seeks go by that time only while the last stamp lies in the future. So if the clock was in truth
//! behind, its correction makes no message look old.

use std::time::Duration;

use crate::Timestamp;

/// After a shorter step back, messages only repeat the last stamp.
const LONGEST_WAITED_STEP: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Default)]
pub struct EventTime {
    pub(super) stamp: Timestamp,
    pub(super) rewound: Option<Rewound>,
}

#[derive(Clone, Copy)]
pub(super) struct Rewound {
    /// When the first rewound message with this stamp was published.
    pub since: Timestamp,
    /// When this one was.
    pub at: Timestamp,
}

/// A topic's last stamp lies in the future, and its messages have been rewound `since` then.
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
    /// For the message that follows this one, and is published `now`.
    pub fn next(self, now: Timestamp) -> Self {
        let rewound = match self.rewound {
            _ if now > self.stamp => return now.into(),
            Some(last) => Some(Rewound { at: last.at.max(now), ..last }),
            None => {
                (self.stamp > now + LONGEST_WAITED_STEP).then_some(Rewound { since: now, at: now })
            }
        };
        Self { rewound, ..self }
    }

    /// Ask this of a topic's last message.
    pub fn rewinding(self, now: Timestamp) -> Option<Rewinding> {
        let Rewound { since, .. } = self.rewound.filter(|_| self.stamp > now)?;
        Some(Rewinding { stamp: self.stamp, since })
    }

    pub(super) fn shown(self) -> Timestamp {
        self.rewound.map_or(self.stamp, |rewound| rewound.at)
    }
}

/// The time by which retention and seeks judge an entry of a topic's log. It never goes back along the log.
pub fn time_for_search(entry: &[u8], rewinding: Option<Rewinding>) -> Timestamp {
    let time = EventTime::read(entry);
    match rewinding.filter(|last| time.stamp <= last.stamp) {
        Some(last) if time.stamp == last.stamp && time.rewound.is_some() => time.shown(),
        // It was published before the first that is rewound.
        Some(last) => time.stamp.min(last.since),
        None => time.stamp,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::encode_event;

    #[test]
    fn a_log_can_be_searched_by_time_whatever_the_clock_has_done() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut rewound = 0;
        for _ in 0..300 {
            let mut some_time = || Timestamp::from_unix_millis(random.u64(..20) * 20 * 60_000);
            let (mut last, mut log) = (EventTime::default(), Vec::new());
            for _ in 0..12 {
                let mut entry = Vec::new();
                last = last.next(some_time());
                encode_event(&"event".into(), last, &mut entry);
                log.push(entry);
                // A search can meet messages that are published after it has asked about rewinding.
                let asked = EventTime::read(&log[log.len() / 2]);
                for rewinding in [asked, last].map(|time| time.rewinding(some_time())) {
                    rewound += usize::from(rewinding.is_some());
                    assert!(log.iter().map(|entry| time_for_search(entry, rewinding)).is_sorted());
                }
            }
        }
        assert!(rewound > 1000);
    }
}
