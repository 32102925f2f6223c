//! The age of a backlog that began by a clock that was ahead.
//!
//! Its jobs seem not to have waited at all, and an alert on their age would stay silent. They have waited at
//! least since they were first seen to lie in the future, so their age counts from then.

use std::collections::HashMap;
use std::time::Instant;

use millpond_core::vitals::QueueVitals;
use parking_lot::Mutex;

/// When each such backlog was first seen, by the name of its queue.
#[derive(Default)]
pub struct FutureBacklogs(Mutex<HashMap<String, Instant>>);

impl FutureBacklogs {
    pub fn correct_age(&self, queue: &mut QueueVitals) {
        let mut first_seen = self.0.lock();
        if queue.has_ready_from_future {
            let waited =
                first_seen.entry(queue.name.clone()).or_insert_with(Instant::now).elapsed();
            queue.oldest_ready = queue.oldest_ready.max(Some(waited));
        } else {
            first_seen.remove(&queue.name);
        }
    }
}
