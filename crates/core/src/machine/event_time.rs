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
