//! Explains why a message is not running. An engine gathers the [`Facts`], and the reason is chosen
//! here.

use std::fmt;
use std::time::Duration;

use crate::cause::cause_of;
use crate::check::quote;
use crate::time::Friendly;
use crate::{Limit, Message, Rate, Reason, SOURCE_HEADER, State, Timestamp, Waiting};

/// The most messages that an engine counts for an explanation, so that it costs the same for any
/// backlog.
pub const MOST_COUNTED: u64 = 10_000;
/// If a queue had a receive within this long, a worker is assumed to be still there, between jobs.
pub(crate) const RECENTLY: Duration = Duration::from_secs(10);

/// What an engine knows about one waiting message and its queue.
pub struct Facts {
    pub now: Timestamp,
    pub paused: bool,
    pub concurrency: Limit<u64>,
    /// How many messages of the queue are leased.
    pub leased: u64,
    /// How many messages go first: those with the same key if this one waits for its key, and
    /// otherwise those in the queue.
    pub ahead: u64,
    /// The queue's rate and when it allows the next delivery, if the rate is used up.
    pub rate: Option<(Rate, Timestamp)>,
    /// The key's rate and when it allows the next delivery, if the rate is used up.
    pub key_rate: Option<(Rate, Timestamp)>,
    /// When a worker last asked this queue for a message, if the engine knows.
    pub asked_at: Option<Timestamp>,
    /// The first bundle that the message waits for, if it is a follower that still waits.
    pub awaited: Option<AwaitedBundle>,
}

/// What an engine knows about a bundle that holds a follower back.
#[derive(serde::Deserialize)]
pub struct AwaitedBundle {
    pub name: String,
    /// How many members are waiting or leased, up to [`MOST_COUNTED`].
    pub unfinished: u64,
    /// The queue that has the first dead member, if the follower minds dead members.
    pub queue_of_dead: Option<String>,
}

impl Facts {
    /// Returns the value for [`Facts::rate`] or [`Facts::key_rate`]: `None` unless `opens_at`, when
    /// the rate next allows a delivery, is in the future. The time is capped at one window from
    /// now, since it is not known while other receivers have claimed all of the rate.
    pub fn used_up(
        rate: Limit<Rate>,
        opens_at: Timestamp,
        now: Timestamp,
    ) -> Option<(Rate, Timestamp)> {
        rate.finite().filter(|_| opens_at > now).map(|rate| (rate, opens_at.min(now + rate.per)))
    }

    /// Returns the first reason why `message` waits. `blocker` is the first other message with the
    /// same key, if `key_concurrency` makes `message` wait for it; or else the dead member that holds
    /// a follower.
    pub fn explain(&self, message: &Message, blocker: Option<&Message>) -> Waiting {
        let key = message.key.as_deref().unwrap_or_default();
        let (reason, detail) = if let Some(bundle) = &self.awaited {
            (Reason::After, bundle.describe(blocker))
        } else if let Some(due) = message.deliver_at {
            self.scheduled(message, due)
        } else if self.paused {
            (Reason::Paused, "the queue is paused; resume it".into())
        } else if let Some(first) = blocker {
            let id = &first.id;
            let doing = self.doing(first);
            let all = match self.ahead {
                ..2 => String::new(),
                ahead => format!("; {} with that key go first", Jobs(ahead)),
            };
            (Reason::Key, format!("behind job {id} with key {key}, which {doing}{all}"))
        } else if let Some(limit) = self.concurrency.finite().filter(|limit| self.leased >= *limit)
        {
            let leased = Jobs(self.leased);
            let detail = format!("the queue has {leased} leased, and its `concurrency` is {limit}");
            (Reason::Concurrency, detail)
        } else if let Some(rate) = self.key_rate {
            (Reason::Rate, format!("key {key} has used its `key_rate` {}", self.used(rate)))
        } else if let Some(rate) = self.rate {
            (Reason::Rate, format!("the queue has used its `rate` {}", self.used(rate)))
        } else {
            self.deliverable()
        };
        Waiting { reason, detail }
    }

    fn scheduled(&self, message: &Message, due: Timestamp) -> (Reason, String) {
        let attempt = message.attempt;
        let wait = About(due.since(self.now));
        match message.last_error.as_deref().filter(|_| attempt > 0) {
            Some(error) => {
                let error = quote(cause_of(error));
                let detail = format!("attempt {attempt} failed with {error}; it retries in {wait}");
                (Reason::Backoff, detail)
            }
            None => (Reason::Delay, format!("it is delayed until {due}, which is in {wait}")),
        }
    }

    /// Describes what `message` is doing, to follow "which" in a sentence.
    fn doing(&self, message: &Message) -> String {
        let attempt = message.attempt;
        match (message.state, message.deliver_at.map(|due| About(due.since(self.now)))) {
            (State::Leased, _) => {
                let by = message.worker.as_ref().map(|worker| format!(" with worker {worker}"));
                let began = About(self.now.since(message.leased_at.unwrap_or(self.now)));
                format!("has been on attempt {attempt}{} for {began}", by.unwrap_or_default())
            }
            (_, Some(wait)) if attempt == 0 => format!("is delayed for {wait}"),
            (_, Some(wait)) => format!("is on attempt {attempt} and retries in {wait}"),
            _ => "is waiting to be delivered".into(),
        }
    }

    fn used(&self, (Rate { limit, per }, opens_at): (Rate, Timestamp)) -> String {
        let per = Friendly(per);
        let wait = About(opens_at.since(self.now));
        format!("of {limit} per {per}; the next delivery can be in {wait}")
    }

    fn deliverable(&self) -> (Reason, String) {
        let place = match self.ahead {
            0 => "it is next".into(),
            ahead => format!("it is behind {}", Jobs(ahead)),
        };
        let idle = self.asked_at.map(|asked_at| self.now.since(asked_at));
        if self.leased > 0 {
            (Reason::Backlog, format!("the workers are busy with {}; {place}", Jobs(self.leased)))
        } else if self.ahead > 0 && idle.is_some_and(|idle| idle < RECENTLY) {
            (Reason::Backlog, format!("the workers are going through the queue; {place}"))
        } else {
            let since = idle.map(|idle| format!(", and none has asked for {}", About(idle)));
            let since = since.unwrap_or_default();
            (Reason::NoWorker, format!("no worker is receiving from this queue{since}; {place}"))
        }
    }
}

impl AwaitedBundle {
    fn describe(&self, dead: Option<&Message>) -> String {
        let Self { name, unfinished, queue_of_dead } = self;
        let start = format!("it waits for bundle {name}");
        let Some((job, queue)) = dead.zip(queue_of_dead.as_ref()) else {
            return format!("{start}, which has {} unfinished", Jobs(*unfinished));
        };
        let id = &job.id;
        let error = quote(cause_of(job.last_error.as_deref().unwrap_or_default()));
        let fix = match job.headers.contains_key(SOURCE_HEADER) {
            true => {
                "it is a dead letter there. Once it is acked or removed, this job is dead, and can be retried"
            }
            false => "retry it to go on",
        };
        format!("{start}, whose member {id} in queue {queue} is dead with {error}; {fix}")
    }
}

/// A count that is shown as "1 job" or "2 jobs".
struct Jobs(u64);

impl fmt::Display for Jobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            1 => f.write_str("1 job"),
            MOST_COUNTED => write!(f, "{MOST_COUNTED} jobs or more"),
            count => write!(f, "{count} jobs"),
        }
    }
}

/// A duration that is shown rounded: to the second under an hour, to the minute under a day, and
/// otherwise to the hour. Under a second it is exact.
struct About(Duration);

impl fmt::Display for About {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = match self.0.as_secs() {
            0 => return Friendly(self.0).fmt(f),
            1..3600 => 1,
            3600..86_400 => 60,
            _ => 3600,
        };
        let seconds = (self.0.as_secs_f64() / unit as f64).round() as u64 * unit;
        Friendly(Duration::from_secs(seconds)).fmt(f)
    }
}
