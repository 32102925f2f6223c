//! Runs seeded random histories on the embedded engine and on PostgreSQL, and requires every answer
//! to be the same. Each rule is written once in Rust and once in SQL, and this keeps the two alike.
//!
//! Both engines go by one clock, which moves only when a history says so. `SEEDS=FIRST..END` runs
//! other seeds than the default ones.

mod embedded;
mod history;
mod postgres;
mod queues;
mod topics;

use std::ops::Range;
use std::thread;

use millpond::{Options, SettingsChange};

use embedded::Embedded;
use history::{History, TICK, ticks};
use postgres::Postgres;

const DEFAULT_SEEDS: Range<u64> = 0..200;
const STEPS: usize = 60;

/// Returns the options of both brokers. Their times are short, so that a history outlasts them, and
/// their backoff has no room for jitter, which each engine draws in its own way.
fn options() -> Options {
    let defaults = SettingsChange::new().lease(ticks(3)).backoff(TICK, TICK);
    Options::new().defaults(defaults.max_attempts(3).dedupe_window(ticks(4)))
}

/// Runs one history on both engines. The error tells it up to the first answer that differs.
async fn compare(postgres: &mut Postgres, seed: u64) -> Result<(), String> {
    let embedded = Embedded::open(postgres.now(), options());
    let mut ours = History::new(embedded.broker(), seed, postgres.now());
    let mut theirs = History::new(postgres.broker(), seed, postgres.now());
    let mut story = String::new();
    for step in 0..STEPS + history::LAST_STEPS {
        for _ in 0..ours.ticks_before_step().min(theirs.ticks_before_step()) {
            postgres.advance(TICK).await;
            embedded.advance(TICK);
            story += "tick\n";
        }
        let last_step = step.checked_sub(STEPS);
        let (call, expected) = embedded.answer(ours.step(last_step));
        let (_, found) = theirs.step(last_step).await;
        if expected != found {
            return Err(format!(
                "{story}{call}\n    embedded:   {expected}\n    PostgreSQL: {found}\n\
                 The engines differ. Run this again with SEEDS={seed}..{}",
                seed + 1
            ));
        }
        story += &format!("{call}\n    {expected}\n");
    }
    Ok(())
}

/// Returns the stories of the seeds on which the engines differ, or only the first `most`. `prepare`
/// gets the database first.
fn differences(
    seeds: impl Iterator<Item = u64>,
    most: usize,
    prepare: impl AsyncFnOnce(&Postgres),
) -> Vec<String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let mut postgres = Postgres::open(options()).await;
        prepare(&postgres).await;
        let mut found = Vec::new();
        for seed in seeds {
            found.extend(compare(&mut postgres, seed).await.err());
            if found.len() == most {
                break;
            }
        }
        found
    })
}

#[test]
fn the_engines_give_the_same_answers() {
    let seeds = std::env::var("SEEDS").map_or(DEFAULT_SEEDS, |given| {
        let (first, end) = given.split_once("..").expect("write SEEDS like 0..200");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let cores = thread::available_parallelism().unwrap().get();
    let found: Vec<_> = thread::scope(|scope| {
        let shares = (0..cores).map(|core| seeds.clone().skip(core).step_by(cores));
        let threads: Vec<_> =
            shares.map(|share| scope.spawn(|| differences(share, 10, async |_| ()))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(found.is_empty(), "{}", found.join("\n\n"));
}

/// Each row is a function, some of its text, and a mistake that could be written in its place.
#[test]
fn mistakes_in_the_sql_are_found() {
    let mistakes = [
        ("_end_attempts", "m.attempts >= _limit", "m.attempts > _limit"),
        ("_requeue", "- (how = 'release')::integer", ""),
        ("_retire", "end + q.dedupe_window <= now", "end + q.dedupe_window / 2 <= now"),
    ];
    for (function, right, wrong) in mistakes {
        let plant = async |postgres: &Postgres| postgres.rewrite(function, right, wrong).await;
        assert_eq!(differences(DEFAULT_SEEDS, 1, plant).len(), 1, "{function}: {wrong:?}");
    }
}
