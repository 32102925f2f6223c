//! A broker's waiting receivers, pollers and readers, and its callers that wait for a job's end.
//!
//! They are woken one at a time: by this broker's own calls, by other brokers' notifications, and
//! by one statement that polls for all of them. The polling alone is enough; the other two are
//! quicker.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::engine::{Signal, Stop, unless};

/// What a waiter waits for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Queue(String),
    /// A topic, with either a group or the offset that a reader without a group is at.
    Topic(String, Option<String>, Option<i64>),
    /// The end of the job with this queue and id.
    Job(String, String),
}

#[derive(Default)]
pub struct Waiters {
    by_subject: Mutex<BTreeMap<Subject, Arc<Notify>>>,
    /// Signaled when a waiter joins. The polling task sleeps on it while nobody waits.
    pub joined: Notify,
    /// Signaled when a caller begins to wait for a job's end, to wake the task that polls for ends.
    pub joined_for_job: Notify,
    /// Signaled when some broker has forwarded a reply.
    pub replied: Notify,
    /// The payloads of the notifications that have yet to be sent to other brokers: `q` and a
    /// queue's name, `t` and a topic's name, or `r` for replies.
    unsent: Mutex<BTreeSet<String>>,
    /// Signaled when `unsent` gains a payload.
    pub has_unsent: Notify,
}

pub struct Waiter<'a> {
    all: &'a Waiters,
    /// The subject, its signal and the end of the wait. `None` for a call that does not wait.
    registration: Option<(Subject, Arc<Notify>, Instant)>,
}

impl Waiters {
    /// Registers a waiter. Call it before first looking for messages, so that a wake-up that comes
    /// before the wait is kept.
    pub fn join(&self, wait: Duration, subject: impl FnOnce() -> Subject) -> Waiter<'_> {
        let registration = (!wait.is_zero()).then(|| {
            let subject = subject();
            let notify = self.by_subject.lock().entry(subject.clone()).or_default().clone();
            self.joined.notify_one();
            if matches!(subject, Subject::Job(..)) {
                self.joined_for_job.notify_one();
            }
            (subject, notify, Instant::now() + wait)
        });
        Waiter { all: self, registration }
    }

    /// Returns the subjects that are jobs, or else those that are not.
    pub fn subjects(&self, of_jobs: bool) -> Vec<Subject> {
        let all = self.by_subject.lock();
        let first_job = Subject::Job(String::new(), String::new());
        let wanted = if of_jobs { all.range(first_job..) } else { all.range(..first_job) };
        wanted.map(|(subject, _)| subject.clone()).collect()
    }

    /// Wakes one of this broker's waiters for `subject`.
    pub fn wake(&self, subject: &Subject) {
        if let Some(notify) = self.by_subject.lock().get(subject) {
            notify.notify_one();
        }
    }

    /// Wakes one waiter for each subject. A waiter whose call then fails wakes the next.
    pub fn wake_all(&self) {
        for notify in self.by_subject.lock().values() {
            notify.notify_one();
        }
    }

    /// Wakes a waiter for the queue, on this broker and on all others.
    pub fn wake_queue(&self, queue: &str) {
        self.wake_everywhere(format!("q{queue}"));
    }

    /// Wakes a waiter for each group and offset of the topic, on this broker and on all others.
    pub fn wake_topic(&self, topic: &str) {
        self.wake_everywhere(format!("t{topic}"));
    }

    /// Has every broker look for its forwarded replies.
    pub fn wake_replies(&self) {
        self.wake_everywhere("r".into());
    }

    /// Wakes this broker's waiters that a notification's payload concerns.
    pub fn wake_locally(&self, payload: &str) {
        if payload == "r" {
            self.replied.notify_one();
        } else if let Some(queue) = payload.strip_prefix('q') {
            self.wake(&Subject::Queue(queue.into()));
        } else if let Some((queue, id)) =
            payload.strip_prefix('j').and_then(|it| it.split_once('\t'))
        {
            self.wake(&Subject::Job(queue.into(), id.into()));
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
    /// Waits to be woken. Returns false once the wait's time is over.
    pub async fn wait(&self) -> bool {
        let Some((_, notify, deadline)) = &self.registration else { return false };
        Instant::now() < *deadline && timeout_at(*deadline, notify.notified()).await.is_ok()
    }

    /// Waits to be woken. Returns false once the wait's time is over, or `stop` has completed.
    pub async fn wait_unless(&self, stop: Stop<'_>) -> bool {
        unless(stop, self.wait()).await.unwrap_or(false)
    }

    /// Wakes the next waiter for the same subject.
    pub fn pass_on(&self) {
        if let Some((_, notify, _)) = &self.registration {
            notify.notify_one();
        }
    }
}

impl Signal for Waiter<'_> {
    fn notify(&self) -> &Notify {
        &self.registration.as_ref().expect("it has joined with a wait").1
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
