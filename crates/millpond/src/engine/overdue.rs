//! Names the groups that keep messages past a topic's `retain_for`, since those can fill a disk.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Error, ErrorCode, Topic};

/// The shortest time between two warnings about the same group.
const WARNING_INTERVAL: Duration = Duration::from_hours(1);
/// The most groups that the error of a full disk names.
const MOST_NAMED: usize = 3;
const REMEDY: &str = "let it catch up, or seek or delete it, or set the topic's `drop_unread`";

/// The groups that keep messages past `retain_for`, by the names of their topics.
#[derive(Default)]
pub struct Overdue(Mutex<BTreeMap<String, OverdueGroups>>);

#[derive(Default)]
struct OverdueGroups {
    /// How many overdue messages each group keeps, and the group's name.
    groups: Vec<(u64, String)>,
    warned_at: BTreeMap<String, Instant>,
}

impl Overdue {
    /// Records which of `topic`'s groups keep overdue messages, and logs a warning for each, at
    /// most once in [`WARNING_INTERVAL`].
    pub fn note(&self, topic: &Topic) {
        let mut all = self.0.lock();
        let overdue = all.entry(topic.name.clone()).or_default();
        overdue.groups.clear();
        overdue.warned_at.retain(|_, time| time.elapsed() < WARNING_INTERVAL);
        for group in topic.groups.iter().filter(|group| group.overdue > 0) {
            overdue.groups.push((group.overdue, group.name.clone()));
            overdue.warned_at.entry(group.name.clone()).or_insert_with(|| {
                tracing::warn!("{}; {REMEDY}", describe(&topic.name, &group.name, group.overdue));
                Instant::now()
            });
        }
        if overdue.warned_at.is_empty() {
            all.remove(&topic.name);
        }
    }

    /// Does [`Self::note`] for each of `topics`, and forgets the groups of all other topics.
    #[cfg(feature = "postgres")]
    pub fn note_all(&self, topics: &[Topic]) {
        self.0.lock().retain(|_, overdue| {
            overdue.groups.clear();
            overdue.warned_at.values().any(|time| time.elapsed() < WARNING_INTERVAL)
        });
        for topic in topics {
            self.note(topic);
        }
    }

    #[cfg(feature = "embedded")]
    pub fn forget(&self, topic: &str) {
        self.0.lock().remove(topic);
    }

    /// Adds the groups that keep the most overdue messages to `error`, if it is about a full disk.
    pub fn explain(&self, error: Error) -> Error {
        if error.code() != ErrorCode::DiskFull {
            return error;
        }
        let all = self.0.lock();
        let mut groups: Vec<_> = all
            .iter()
            .flat_map(|(topic, overdue)| overdue.groups.iter().map(move |group| (group, topic)))
            .collect();
        if groups.is_empty() {
            return error;
        }
        groups.sort_unstable_by(|a, b| b.cmp(a));
        let named = groups.iter().take(MOST_NAMED);
        let named: Vec<_> =
            named.map(|((count, group), topic)| describe(topic, group, *count)).collect();
        Error::new(
            ErrorCode::DiskFull,
            format!("{error}. Also, {}; {REMEDY}", named.join(", and ")),
        )
    }
}

fn describe(topic: &str, group: &str, count: u64) -> String {
    let messages = if count == 1 { "message" } else { "messages" };
    format!("group {group:?} keeps {count} {messages} of topic {topic:?} past its `retain_for`")
}
