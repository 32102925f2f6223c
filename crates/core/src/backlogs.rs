//! Corrects the age of a backlog whose jobs became ready while the clock was ahead.
//!
//! After the clock is put back, those jobs seem not to have waited at all, and an alert on their
//! age would stay silent. They have waited at least since they were first seen to lie in the
//! future, so their age counts from then.

use std::collections::HashMap;
use std::time::Instant;

use crate::vitals::QueueVitals;
use crate::{Page, Timestamp};

struct FutureBacklog {
    /// When the backlog was first seen to lie in the future.
    first_at: Instant,
    /// The queue's `latest_front` when it was last read. Once the clock has caught up with that
    /// time, only an unchanged value shows that the same job is still waiting.
    front: Option<Timestamp>,
}

/// By name, the queues whose ready jobs have been seen with a ready time later than the clock.
#[derive(Default)]
pub struct FutureBacklogs(HashMap<String, FutureBacklog>);

impl FutureBacklogs {
    /// Corrects the age of each queue's backlog that lies, or lay, in the future.
    pub fn correct(&mut self, mut page: Page<QueueVitals>, now: Instant) -> Page<QueueVitals> {
        for queue in &mut page.items {
            self.correct_age(queue, now);
        }
        page
    }

    /// Raises `queue.oldest_ready` to the time since its backlog was first seen in the future.
    fn correct_age(&mut self, queue: &mut QueueVitals, now: Instant) {
        let by_queue = &mut self.0;
        let front = queue.latest_front;
        let earlier = by_queue.remove(&queue.name);
        if queue.has_ready_from_future() || earlier.as_ref().is_some_and(|seen| seen.front == front)
        {
            let first_at = earlier.map_or(now, |seen| seen.first_at);
            queue.oldest_ready = queue.oldest_ready.max(Some(now - first_at));
            by_queue.insert(queue.name.clone(), FutureBacklog { first_at, front });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_age_goes_on_once_the_clock_has_caught_up_and_until_the_job_is_taken() {
        let mut backlogs = FutureBacklogs::default();
        let waited = Duration::from_secs(5);
        let front = Timestamp::from_unix_millis(1);
        let backlog = FutureBacklog { first_at: Instant::now() - waited, front: Some(front) };
        backlogs.0.insert("jobs".into(), backlog);
        let mut age_with = |front| {
            let mut queue = QueueVitals {
                name: "jobs".into(),
                paused: false,
                counts: Default::default(),
                oldest_ready: Some(Duration::ZERO),
                latest_front: Some(front),
                read_at: front,
                oldest_attempt: None,
                is_offering: true,
                asked_at: None,
                activity: None,
            };
            backlogs.correct_age(&mut queue, Instant::now());
            queue.oldest_ready.unwrap()
        };
        assert!(age_with(front) >= waited);
        assert_eq!(age_with(front + waited), Duration::ZERO);
    }
}
