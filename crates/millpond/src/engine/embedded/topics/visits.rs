//! The plan of the maintenance thread: which topic it is to visit when.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use millpond_machine::TopicNumber;
use parking_lot::{Condvar, Mutex};

/// The times at which the maintenance thread is to visit topics.
#[derive(Default)]
pub struct Visits {
    plan: Mutex<VisitPlan>,
    wakeup: Condvar,
}

#[derive(Default)]
struct VisitPlan {
    due: HashMap<TopicNumber, Instant>,
    /// When the thread will next wake by itself.
    next_look: Option<Instant>,
    is_stopped: bool,
}

impl Visits {
    /// Plans a visit to the topic after `delay`, unless an earlier one is planned.
    pub fn plan(&self, topic: TopicNumber, delay: Duration) {
        let mut plan = self.plan.lock();
        let time = Instant::now() + delay;
        plan.due.entry(topic).and_modify(|due| *due = time.min(*due)).or_insert(time);
        if plan.next_look.is_none_or(|next| time < next) {
            self.wakeup.notify_one();
        }
    }

    /// Takes every planned visit, whether it is due or not.
    #[cfg(feature = "simulation")]
    pub fn take_all(&self) -> HashMap<TopicNumber, Instant> {
        std::mem::take(&mut self.plan.lock().due)
    }

    pub fn stop(&self) {
        self.plan.lock().is_stopped = true;
        self.wakeup.notify_one();
    }

    /// Waits until some topics are due, and returns them. Returns `None` once stopped.
    pub fn next(&self) -> Option<Vec<TopicNumber>> {
        let mut plan = self.plan.lock();
        while !plan.is_stopped {
            let now = Instant::now();
            let due: Vec<_> =
                plan.due.extract_if(|_, due| *due <= now).map(|(topic, _)| topic).collect();
            if !due.is_empty() {
                return Some(due);
            }
            plan.next_look = plan.due.values().min().copied();
            match plan.next_look {
                Some(time) => _ = self.wakeup.wait_until(&mut plan, time),
                None => self.wakeup.wait(&mut plan),
            }
        }
        None
    }
}
