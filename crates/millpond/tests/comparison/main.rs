//! Runs seeded random histories on the embedded engine and on PostgreSQL, and requires every answer
//! to be the same. Each rule is written once in Rust and once in SQL, and this keeps the two alike.
//!
//! Both engines go by one clock, which moves only when a history says so. `SEEDS=FIRST..END` runs
//! other seeds than the default ones.

mod catalog;
mod embedded;
mod history;
mod jobs;
mod postgres;
mod queues;
mod topics;

use std::ops::Range;
use std::thread;
use std::time::Duration;

use millpond::{Options, SettingsChange};

use embedded::Embedded;
use history::{FIRST_WITH_PROTOCOL_RULES, History, TICK, ticks};
use postgres::Postgres;

const DEFAULT_SEEDS: Range<u64> = 0..200;
/// Later seeds that reach what the default ones do not: a job that falls due just as the rates of
/// its own key and another allow a delivery, a schedule that is due as soon as it is set, a member
/// that takes the id of a replaced job, dead letters that arrive as other jobs fall due, an ack
/// that frees both a key and a follower, and a bundle's last member that is moved and joins it again.
const RARE_SEEDS: [u64; 8] = [2683, 4440, 4761, 290, 887, 1640, 983, 4541];
const STEPS: usize = 60;

/// Returns the options of both brokers. Their times are short, so that a history outlasts them, and
/// their backoff has no room for jitter, which each engine draws in its own way.
fn options() -> Options {
    let defaults = SettingsChange::new().lease(ticks(3)).backoff(TICK, TICK);
    Options::new().defaults(defaults.max_attempts(3).dedupe_window(ticks(4)).keep_last(0))
}

/// Runs one history on both engines. The error tells it up to the first answer that differs.
async fn compare(postgres: &mut Postgres, seed: u64) -> Result<(), String> {
    postgres.align_clock().await;
    let embedded = Embedded::open(postgres.now(), options());
    let mut ours = History::new(embedded.broker(), seed, postgres.now());
    let mut theirs = History::new(postgres.broker(), seed, postgres.now());
    let mut story = String::new();
    for step in 0..STEPS + history::LAST_STEPS {
        let count = ours.ticks_before_step().min(theirs.ticks_before_step());
        if count > 0 {
            postgres.maintain().await;
        }
        for _ in 0..count {
            postgres.advance(TICK).await;
            embedded.advance(TICK);
            story += "tick\n";
        }
        let last_step = step.checked_sub(STEPS);
        let (call, expected) = embedded.answer(ours.step(last_step));
        let (_, found) = theirs.step(last_step).await;
        if found.starts_with("Err") {
            postgres.wait_for_rollback().await;
        }
        if expected != found {
            theirs.delete_all().await;
            // A rate's count outlives its queue.
            postgres.advance(ticks(10)).await;
            return Err(format!(
                "{story}{call}\n    embedded:   {expected}\n    PostgreSQL: {found}\n\
                 The engines differ. Run this again with SEEDS={seed}..{}",
                seed + 1
            ));
        }
        story += &format!("{call}\n    {expected}\n");
        // Each engine may leave followers, finished jobs and leases of 0 for its next round of upkeep.
        if std::mem::take(&mut ours.has_taken_zero_lease) || ours.has_ties {
            postgres.maintain().await;
            embedded.advance(Duration::ZERO);
        }
        // A schedule that is set at the very time of a run is due at once, so let both engines
        // run it before the next step.
        if std::mem::take(&mut ours.has_called_on_schedule) {
            postgres.advance(Duration::ZERO).await;
            embedded.advance(Duration::ZERO);
        }
    }
    Ok(())
}

/// Returns the seeds on which the engines differ, or only the first `most`, each with its story.
async fn differences(
    postgres: &mut Postgres,
    seeds: impl Iterator<Item = u64>,
    most: usize,
) -> Vec<(u64, String)> {
    let mut found = Vec::new();
    for seed in seeds {
        found.extend(compare(postgres, seed).await.err().map(|story| (seed, story)));
        if found.len() == most {
            break;
        }
    }
    found
}

/// Runs `test` on this thread, with a database of its own.
fn with_postgres<T>(test: impl AsyncFnOnce(&mut Postgres) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { test(&mut Postgres::open(options()).await).await })
}

#[test]
fn the_engines_give_the_same_answers() {
    let usual =
        DEFAULT_SEEDS.chain(RARE_SEEDS).chain((FIRST_WITH_PROTOCOL_RULES..).take(80)).collect();
    let seeds: Vec<u64> = std::env::var("SEEDS").map_or(usual, |given| {
        let (first, end) = given.split_once("..").expect("write SEEDS like 0..200");
        (first.parse().unwrap()..end.parse().unwrap()).collect()
    });
    let cores = thread::available_parallelism().unwrap().get();
    let run = |share| with_postgres(async |postgres| differences(postgres, share, 10).await);
    let found: Vec<_> = thread::scope(|scope| {
        let shares = (0..cores).map(|core| seeds.iter().copied().skip(core).step_by(cores));
        let threads: Vec<_> = shares.map(|share| scope.spawn(move || run(share))).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .map(|(_, story)| story)
            .collect()
    });
    assert!(found.is_empty(), "{}", found.join("\n\n"));
}

/// Each row is a function, some of its text, a mistake that could be written in its place, and the
/// seed to start from, which only saves time.
#[test]
fn mistakes_in_the_sql_are_found() {
    let mistakes = [
        ("_verdict", "_has_member(wanted, 0, 'open')", "false", 0),
        ("_store_replacing", "if takes_place and", "if false and", 29),
        ("_end_attempts", "m.attempts >= _limit", "m.attempts > _limit", 0),
        ("_requeue", "- keeps_place::integer", "", 23),
        ("_retire", "m.chosen_id is null or", "true or", 18),
        ("_must_be_held", ">= q.key_concurrency", "> q.key_concurrency", 13),
    ];
    with_postgres(async |postgres| {
        for (function, right, wrong, first_seed) in mistakes {
            let definition = postgres.definition(function).await;
            assert!(definition.contains(right), "{function} no longer has {right:?}");
            postgres.execute(&definition.replace(right, wrong)).await;
            let found = differences(postgres, first_seed..DEFAULT_SEEDS.end, 1).await.pop();
            let (seed, story) = found.unwrap_or_else(|| panic!("{function}: nothing was found"));
            println!("{story}\n");

            // The same history passes without the mistake, so nothing else caused the difference.
            postgres.execute(&definition).await;
            compare(postgres, seed).await.unwrap_or_else(|story| panic!("{story}"));
        }
    });
}
