//! One engine's side of a history. Both sides draw the same random numbers, and so make the same
//! calls for as long as their answers agree.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use millpond::{Broker, Limit, Timestamp};

/// The unit of all lengths of time. The clock moves one at a time, so every deadline is met
/// exactly.
pub const TICK: Duration = Duration::from_millis(100);
/// The steps at the end of each history, which read all that is left and then delete it.
pub const LAST_STEPS: usize = 7;

/// The first seed whose history `has_protocol_rules`.
pub const FIRST_WITH_PROTOCOL_RULES: u64 = 100_000;

/// A call in words, and its answer.
pub type Step = (String, String);

pub struct History {
    pub broker: Broker,
    pub random: fastrand::Rng,
    pub now: Timestamp,
    pub queues: [String; 2],
    pub topic: String,
    /// The name of the history's schedule, and of its schema.
    pub name: String,
    /// Bundles cannot be deleted, so each run of a seed has its own names for them.
    pub bundles: [String; 2],
    pub has_called_on_schedule: bool,
    pub has_taken_zero_lease: bool,
    /// The queue and the id of each message so far.
    pub ids: Vec<(String, String)>,
    /// The queue and the receipt of each delivery so far.
    pub receipts: Vec<(String, String)>,
    /// The receipt and the message's id of each delivery so far.
    pub delivered: Vec<(String, String)>,
    /// The receipts of the messages whose ids have since been given to new messages.
    pub outlived: Vec<String>,
    /// The receipts that have been extended late.
    pub extended_late: Vec<String>,
    /// The group and the receipt of each event that has been polled.
    pub event_receipts: Vec<(String, String)>,
    /// The share of messages that have a key, in percent.
    pub keyed: u8,
    /// The share of calls that are on the topic, in percent.
    on_topic: u8,
    /// Whether the history also has schedules, schemas and moves.
    has_rare_calls: bool,
    /// Whether the history also has bundles, results, replacing and dead-letter queues.
    pub has_ties: bool,
    /// Whether the history also has a queue's `delay`, `ttl` and `key_share`, deduplication keys, and
    /// the receives that only a server's protocols make.
    pub has_protocol_rules: bool,
    /// Whether such a history has a `key_share`, or else leases of 0. Under a share, a lease of 0 lapses
    /// just as its key's next message gets its turn, and neither engine promises which comes first.
    pub has_shares: bool,
    /// The ids and receipts that the engine has made up, in the order in which they were first
    /// seen.
    made_up: Vec<String>,
    has_begun: bool,
}

pub fn ticks(count: u32) -> Duration {
    TICK * count
}

impl History {
    pub fn new(broker: Broker, seed: u64, now: Timestamp) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            broker,
            now,
            queues: [format!("a{seed}"), format!("b{seed}")],
            topic: format!("t{seed}"),
            name: format!("s{seed}"),
            bundles: ["p", "q"].map(|name| format!("{name}{seed}-{}", now.unix_millis())),
            has_called_on_schedule: false,
            has_taken_zero_lease: false,
            ids: Vec::new(),
            receipts: Vec::new(),
            delivered: Vec::new(),
            outlived: Vec::new(),
            extended_late: Vec::new(),
            event_receipts: Vec::new(),
            keyed: [0, 30, 90][random.usize(..3)],
            on_topic: [0, 0, 0, 85][random.usize(..4)],
            has_rare_calls: seed % 5 == 1,
            has_ties: seed % 3 == 2,
            has_protocol_rules: seed >= FIRST_WITH_PROTOCOL_RULES,
            has_shares: seed % 2 == 1,
            made_up: Vec::new(),
            has_begun: false,
            random,
        }
    }

    /// Returns how far the clock is to move before the next step.
    pub fn ticks_before_step(&mut self) -> u32 {
        let count = if self.one_in(4) { self.random.u32(1..=2) } else { 0 };
        self.now = self.now + ticks(count);
        count
    }

    /// Makes the next call. `last_step` counts through the [`LAST_STEPS`].
    pub async fn step(&mut self, last_step: Option<usize>) -> Step {
        let [first, second] = self.queues.clone();
        let (call, answer) = match last_step {
            None if !std::mem::replace(&mut self.has_begun, true) => self.configure(first).await,
            None if self.has_rare_calls && self.one_in(3) => match self.random.u8(..5) {
                0 => self.move_dead().await,
                1 | 2 => self.call_on_schema().await,
                _ => self.call_on_schedule().await,
            },
            None if self.has_ties && self.one_in(3) => self.call_on_job().await,
            None if self.random.u8(..100) < self.on_topic => self.call_on_topic().await,
            None => self.call_on_queue().await,
            Some(0) => self.list_all(first).await,
            Some(1) => self.list_all(second).await,
            Some(2) => said("delete_schedule", self.broker.delete_schedule(&self.name).await),
            Some(3) => said("delete_topic", self.broker.delete_topic(&self.topic).await),
            Some(4) => said("delete_queue", self.broker.delete_queue(&first).await),
            Some(5) => said("delete_queue", self.broker.delete_queue(&second).await),
            Some(_) => said("delete_schema", self.broker.delete_schema(&self.name).await),
        };
        (self.number_made_up(&call), self.number_made_up(&answer))
    }

    /// Deletes what a history that was cut short has left.
    pub async fn delete_all(&mut self) {
        for last_step in 0..LAST_STEPS {
            self.step(Some(last_step)).await;
        }
    }

    /// Replaces each id and receipt that the engine has made up with its number in the history.
    fn number_made_up(&mut self, text: &str) -> String {
        const SHORTEST: usize = 32;
        let is_gap = |byte: &u8| !byte.is_ascii_alphanumeric() && *byte != b'-';
        let bytes = text.as_bytes();
        let mut numbered = String::new();
        let mut copied = 0;
        // Each long word covers one of these positions, so the rest of the text needs no look.
        for at in (0..text.len()).step_by(SHORTEST) {
            let start = bytes[..at].iter().rposition(is_gap).map_or(0, |gap| gap + 1);
            let end = bytes[at..].iter().position(is_gap).map_or(text.len(), |gap| at + gap);
            if start < copied || end - start < SHORTEST {
                continue;
            }
            let word = &text[start..end];
            let number = self.made_up.iter().position(|known| known == word).unwrap_or_else(|| {
                self.made_up.push(word.into());
                self.made_up.len() - 1
            });
            numbered += &format!("{}#{number}", &text[copied..start]);
            copied = end;
        }
        numbered + &text[copied..]
    }

    pub fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    pub fn length(&mut self, range: RangeInclusive<u32>) -> Duration {
        ticks(self.random.u32(range))
    }

    /// Returns a length of time, or now and then no limit.
    pub fn length_limit(&mut self, range: RangeInclusive<u32>) -> Limit<Duration> {
        if self.one_in(5) { Limit::Unlimited } else { self.length(range).into() }
    }

    /// Returns up to three of the latest `known` items that belong to one queue or group, and the
    /// name of that. Some are stale, and some are given twice.
    pub fn some_of(&mut self, known: &[(String, String)]) -> Option<(String, Vec<String>)> {
        let latest = &known[known.len().saturating_sub(6)..];
        let (owner, _) = self.random.choice(latest)?.clone();
        let own: Vec<_> = latest.iter().filter(|(of, _)| *of == owner).cloned().collect();
        let count = self.pick(&[1, 1, 2, 3]);
        Some((owner, (0..count).map(|_| self.pick(&own).1).collect()))
    }
}

pub fn said(call: impl Into<String>, answer: impl Debug) -> Step {
    (call.into(), format!("{answer:?}"))
}
