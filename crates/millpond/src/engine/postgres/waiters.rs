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
    untold: Mutex<BTreeSet<String>>,
    pub has_news: Notify,
}

pub struct Waiter<'a> {
    all: &'a Waiters,
    /// `None` for a call that does not wait.
    place: Option<(Subject, Arc<Notify>, Instant)>,
}

impl Waiters {
    /// Join before the first look: a wake-up that comes before the wait is then kept.
    pub fn join(&self, wait: Duration, subject: impl FnOnce() -> Subject) -> Waiter<'_> {
        let place = (!wait.is_zero()).then(|| {
            let subject = subject();
            let notify = self.by_subject.lock().entry(subject.clone()).or_default().clone();
            self.joined.notify_one();
            (subject, notify, Instant::now() + wait)
        });
        Waiter { all: self, place }
    }

    pub fn subjects(&self) -> Vec<Subject> {
        self.by_subject.lock().keys().cloned().collect()
    }

    pub fn wake(&self, subject: &Subject) {
        self.by_subject.lock().get(subject).inspect(|notify| notify.notify_one());
    }

    /// Each that then fails wakes the next.
    pub fn wake_all(&self) {
        self.by_subject.lock().values().for_each(|notify| notify.notify_one());
    }

    pub fn stir_queue(&self, queue: &str) {
        self.stir(format!("q{queue}"));
    }

    pub fn stir_topic(&self, topic: &str) {
        self.stir(format!("t{topic}"));
    }

    pub fn stir_replies(&self) {
        self.stir("r".into());
    }

    pub fn hear(&self, news: &str) {
        if news == "r" {
            self.replied.notify_one();
        } else if let Some(queue) = news.strip_prefix('q') {
            self.wake(&Subject::Queue(queue.into()));
        } else if let Some(topic) = news.strip_prefix('t') {
            let all = self.by_subject.lock();
            let from = all.range(Subject::Topic(topic.into(), None, None)..);
            let its = from.take_while(
                |(subject, _)| matches!(subject, Subject::Topic(name, ..) if name == topic),
            );
            its.for_each(|(_, notify)| notify.notify_one());
        }
    }

    pub fn take_news(&self) -> BTreeSet<String> {
        std::mem::take(&mut self.untold.lock())
    }

    fn stir(&self, news: String) {
        self.hear(&news);
        if self.untold.lock().insert(news) {
            self.has_news.notify_one();
        }
    }
}

impl Waiter<'_> {
    /// False once its time is over.
    pub async fn wait(&self) -> bool {
        let Some((_, notify, deadline)) = &self.place else { return false };
        Instant::now() < *deadline && timeout_at(*deadline, notify.notified()).await.is_ok()
    }

    /// False also once `stop` is over.
    pub async fn wait_unless(&self, stop: Stop<'_>) -> bool {
        unless(stop, self.wait()).await.unwrap_or(false)
    }

    pub fn pass_on(&self) {
        self.place.iter().for_each(|(_, notify, _)| notify.notify_one());
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if let Some((subject, notify, _)) = self.place.take() {
            let mut all = self.all.by_subject.lock();
            drop(notify);
            if all.get(&subject).is_some_and(|notify| Arc::strong_count(notify) == 1) {
                all.remove(&subject);
            }
        }
    }
}
