//! A cache of what the actions on messages need to know of their queues, which spares each of those
//! actions a second call on the broker.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use millpond::Settings;
use parking_lot::Mutex;

use super::MOST_BYTES;
use super::address::is_fifo;
use super::queue_attributes::{LONGEST_WAIT, NO_VISIBILITY, labelled};
use super::refusal::Answer;
use crate::access::{Caller, Right};

/// How long a change can go unnoticed, if it is made on another server or through another protocol.
const FRESH_FOR: Duration = Duration::from_secs(1);
const MOST_PROFILES: usize = 10_000;

#[derive(Clone, Copy)]
pub struct Profile {
    pub is_fifo: bool,
    pub most_bytes: usize,
    /// How long a receive waits unless it says otherwise, in seconds.
    pub wait: u64,
    /// Whether the queue's `VisibilityTimeout` is 0.
    pub hides_nothing: bool,
    pub dedupes_by_content: bool,
    pub dedupes_in_groups: bool,
}

impl Profile {
    fn of(queue: &str, settings: &Settings) -> Self {
        let label = |name| labelled(settings, name);
        Self {
            is_fifo: is_fifo(queue),
            most_bytes: label("MaximumMessageSize").parse().unwrap_or(MOST_BYTES).min(MOST_BYTES),
            wait: label("ReceiveMessageWaitTimeSeconds").parse().unwrap_or(0).min(LONGEST_WAIT),
            hides_nothing: settings.lease == NO_VISIBILITY.into(),
            dedupes_by_content: label("ContentBasedDeduplication") == "true",
            dedupes_in_groups: label("DeduplicationScope") == "messageGroup",
        }
    }
}

#[derive(Default)]
pub struct Profiles(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    /// Each profile, with the time when its read began.
    by_queue: HashMap<String, (Profile, Instant)>,
    /// How often a queue has been changed. A read that overlaps a change is not kept.
    changes: u64,
}

impl Profiles {
    /// Returns a queue's profile, if the caller has `right` on it.
    pub async fn get(&self, caller: &Caller, right: Right, queue: &str) -> Answer<Profile> {
        caller.require_on(right, queue)?;
        let cached = self.0.lock().by_queue.get(queue).copied();
        match cached.filter(|(_, read_at)| read_at.elapsed() < FRESH_FOR) {
            Some((profile, _)) => Ok(profile),
            None => self.read(caller, queue).await,
        }
    }

    /// Reads a queue's profile anew. It fails if the queue does not exist.
    pub async fn read(&self, caller: &Caller, queue: &str) -> Answer<Profile> {
        let (began, changes) = (Instant::now(), self.0.lock().changes);
        let profile = caller.settings(queue).await.map(|settings| Profile::of(queue, &settings));
        let mut cache = self.0.lock();
        if cache.by_queue.len() == MOST_PROFILES {
            cache.by_queue.clear();
        }
        match profile {
            Ok(profile) if cache.changes == changes => {
                cache.by_queue.insert(queue.into(), (profile, began))
            }
            _ => cache.by_queue.remove(queue),
        };
        Ok(profile?)
    }

    /// Makes the next request see a change that has just been made to a queue.
    pub fn forget(&self, queue: &str) {
        let mut cache = self.0.lock();
        cache.by_queue.remove(queue);
        cache.changes += 1;
    }
}
