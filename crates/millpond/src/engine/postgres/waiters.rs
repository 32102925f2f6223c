//! A broker's waiting receivers, pollers and readers.
//!
//! They are woken one at a time: by this broker's own calls, by other brokers' notifications, and by
//! one statement that looks for all of them. The last alone is enough; the others are quicker.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::engine::{Stop, unless};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Queue(String),
    /// A topic, and a group or else the offset that a reader is at.
    Topic(String, Option<String>, Option<i64>),
}

#[derive(Default)]
pub struct Waiters {
    by_subject: Mutex<BTreeMap<Subject, Arc<Notify>>>,
    /// For the watcher, which sleeps while nobody waits.
    pub joined: Notify,
    /// Some broker has forwarded a reply.
    pub replied: Notify,
    /// What other brokers have yet to be told: `q` or `t` and a name, or `r`.
    unsent: Mutex<BTreeSet<String>>,
    pub has_unsent: Notify,
}

pub struct Waiter<'a> {
    all: &'a Waiters,
    /// `None` for a call that does not wait.
    registration: Option<(Subject, Arc<Notify>, Instant)>,
}

impl Waiters {
    /// Join before the first look: a wake-up that comes before the wait is then kept.
    pub fn join(&self, wait: Duration, subject: impl FnOnce() -> Subject) -> Waiter<'_> {
        let registration = (!wait.is_zero()).then(|| {
            let subject = subject();
            let notify = self.by_subject.lock().entry(subject.clone()).or_default().clone();
            self.joined.notify_one();
            (subject, notify, Instant::now() + wait)
        });
        Waiter { all: self, registration }
    }

    pub fn subjects(&self) -> Vec<Subject> {
        self.by_subject.lock().keys().cloned().collect()
    }

    pub fn wake(&self, subject: &Subject) {
        if let Some(notify) = self.by_subject.lock().get(subject) {
            notify.notify_one();
        }
    }

    /// Each that then fails wakes the next.
    pub fn wake_all(&self) {
        for notify in self.by_subject.lock().values() {
            notify.notify_one();
        }
    }

    pub fn wake_queue(&self, queue: &str) {
        self.wake_everywhere(format!("q{queue}"));
    }

    pub fn wake_topic(&self, topic: &str) {
        self.wake_everywhere(format!("t{topic}"));
    }

    pub fn wake_replies(&self) {
        self.wake_everywhere("r".into());
    }

    pub fn wake_locally(&self, payload: &str) {
        if payload == "r" {
            self.replied.notify_one();
        } else if let Some(queue) = payload.strip_prefix('q') {
            self.wake(&Subject::Queue(queue.into()));
        } else if let Some(topic) = payload.strip_prefix('t') {
            let all = self.by_subject.lock();
            let from = all.range(Subject::Topic(topic.into(), None, None)..);
            let of_topic = from.take_while(
                |(subject, _)| matches!(subject, Subject::Topic(name, ..) if name == topic),
            );
            for (_, notify) in of_topic {
                notify.notify_one();
            }
        }
    }

    pub fn take_unsent(&self) -> BTreeSet<String> {
        std::mem::take(&mut self.unsent.lock())
    }

    fn wake_everywhere(&self, payload: String) {
        self.wake_locally(&payload);
        if self.unsent.lock().insert(payload) {
            self.has_unsent.notify_one();
        }
    }
}

impl Waiter<'_> {
    /// False once its time is over.
    pub async fn wait(&self) -> bool {
        let Some((_, notify, deadline)) = &self.registration else { return false };
        Instant::now() < *deadline && timeout_at(*deadline, notify.notified()).await.is_ok()
    }

    /// False also once `stop` is over.
    pub async fn wait_unless(&self, stop: Stop<'_>) -> bool {
        unless(stop, self.wait()).await.unwrap_or(false)
    }

    pub fn pass_on(&self) {
        if let Some((_, notify, _)) = &self.registration {
            notify.notify_one();
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if let Some((subject, notify, _)) = self.registration.take() {
            let mut all = self.all.by_subject.lock();
            drop(notify);
            if all.get(&subject).is_some_and(|notify| Arc::strong_count(notify) == 1) {
                all.remove(&subject);
            }
        }
    }
}
