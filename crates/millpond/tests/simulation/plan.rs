//! The random parameters of one run. Runs at the extremes find more bugs than one even mix would.

use std::time::Duration;

use fastrand::Rng;
use millpond::internals::*;
use millpond::{Durability, Limit, Options, Rate, RetentionChange, SettingsChange};

use crate::{deduped, flows, kept, latest, moves, overlaps, results, settings, topics, upgrade};

pub const PLAIN: &str = "plain";
pub const KEYED: &str = "keyed";
pub const LIMITED: &str = "limited";
pub const QUEUES: [&str; 3] = [PLAIN, KEYED, LIMITED];

/// The `concurrency` of the queue [`LIMITED`]. The two constants below are also its settings.
pub const CONCURRENCY: usize = 4;
pub const RATE: (usize, Duration) = (6, Duration::from_secs(2));
pub const KEEP_FINISHED: Duration = Duration::from_secs(10);

/// The sets of clock settings that a run can have, in days. When the clock returns from day 0 to
/// day 30, a stop at day 10 is short of halfway, and one at day 24 is past it.
const CLOCK_SETTINGS: [&[u64]; 4] = [&[0], &[0, 30], &[0, 10, 24, 30], &[0, 10, 24, 30]];

#[derive(Debug)]
pub struct Plan {
    pub durability: Durability,
    pub has_quick_syncs: bool,
    /// Whether the run starts from a directory of version 1.
    pub upgrades: bool,
    /// How many days each setting of the clock is ahead of the one that it starts with.
    pub clock_settings: &'static [u64],
    pub segment_bytes: usize,
    pub capacity: usize,
    pub retain_for: Option<Duration>,
    pub retain_bytes: Option<u64>,
    /// The bound on the number of steps between a start of the broker and its stop.
    pub longest_life: usize,
    /// The chance that something else runs at a point where another thread could get in.
    pub interludes: f64,
    /// A factor for the weight of each kind of call.
    pub call_factors: [u32; 43],
    /// The weight with which each of the engine's threads is picked to run.
    pub thread_weights: [u32; 5],
}

impl Plan {
    pub fn new(random: &mut Rng) -> Self {
        use Durability::{Async, Flush, Sync};
        let retention = random.u8(..4);
        let upgrades = random.u8(..4) == 0;
        let capacity: usize = random.choice([2 << 20, 3 << 20, usize::MAX, usize::MAX]).unwrap();
        Self {
            upgrades,
            // A jump would change the sample's leases and waits, which the audit compares.
            clock_settings: if upgrades { &[0] } else { random.choice(CLOCK_SETTINGS).unwrap() },
            durability: random.choice([Sync, Sync, Sync, Sync, Async, Flush]).unwrap(),
            has_quick_syncs: random.bool(),
            segment_bytes: random.choice([32 << 10, 64 << 10, 256 << 10]).unwrap(),
            capacity: capacity.saturating_add(if upgrades { upgrade::sample_bytes() } else { 0 }),
            retain_for: (retention == 0).then_some(Duration::from_secs(20)),
            retain_bytes: (retention == 1).then_some(48 << 10),
            longest_life: random.choice([200, 1000, 3000]).unwrap(),
            interludes: random.choice([0.0, 0.1, 0.5]).unwrap(),
            call_factors: std::array::from_fn(|_| random.choice([0, 1, 1, 1, 1, 1, 4]).unwrap()),
            thread_weights: std::array::from_fn(|_| random.choice([1, 4, 16]).unwrap()),
        }
    }

    pub fn retention(&self) -> RetentionChange {
        RetentionChange::new()
            .retain_for(self.retain_for.map_or(Limit::Unlimited, Limit::Finite))
            .retain_bytes(self.retain_bytes.map_or(Limit::Unlimited, Limit::Finite))
    }

    pub fn options(&self) -> Options {
        let second = Duration::from_secs(1);
        let defaults = SettingsChange::new()
            .lease(5 * second)
            .backoff(second / 10, second)
            .max_attempts(3)
            .keep_last(8)
            .dedupe_window(Duration::from_hours(24 * 3650));
        let limited = SettingsChange::new()
            .concurrency(CONCURRENCY as u64)
            .rate(Rate::new(RATE.0 as u64, RATE.1))
            .max_messages(50)
            .timeout(8 * second)
            .dedupe_window(Duration::ZERO)
            .keep_last(0)
            .keep_finished(KEEP_FINISHED);
        Options::new()
            .for_a_server()
            .durability(self.durability)
            .allowed_queues(
                [
                    &QUEUES[..],
                    &topics::NAMES,
                    &flows::QUEUES,
                    &[latest::QUEUE, overlaps::NAME, results::QUEUE],
                    &[moves::FROM, moves::TO, deduped::QUEUE],
                    &[kept::QUEUE, settings::TICKS, settings::HOURS, upgrade::NEW_QUEUE],
                ]
                .concat(),
            )
            .defaults(defaults)
            .queue_defaults(KEYED, SettingsChange::new().max_attempts(Limit::Unlimited))
            .queue_defaults(LIMITED, limited)
            .queue_defaults(kept::QUEUE, kept::settings())
            .queue_defaults(flows::STAYING, flows::settings())
            .queue_defaults(
                flows::MOVING,
                flows::settings().dead_letter_queue(Some(flows::LETTERS)),
            )
            .queue_defaults(flows::LETTERS, flows::settings())
            .queue_defaults(latest::QUEUE, latest::settings())
            .queue_defaults(overlaps::NAME, overlaps::settings())
            .queue_defaults(results::QUEUE, results::settings())
            .topic_defaults(self.retention())
    }
}
