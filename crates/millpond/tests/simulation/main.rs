//! A deterministic simulation of the real embedded engine, on one thread, with a virtual clock, a
//! disk that fails, and a model of what its callers have been told. A seed decides everything, so a
//! failure can be replayed. See `scripts/simulate`.

mod body;
mod clock;
mod dead_letters;
mod deduped;
mod event_times;
mod flow_audit;
mod flow_calls;
mod flows;
mod jobs;
mod kept;
mod latest;
mod moves;
mod overlaps;
mod plan;
mod queues;
mod repeats;
mod results;
mod settings;
mod story;
mod topics;
mod transfer;
mod upgrade;
mod waiting;
mod waits;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

/// How often each kind of thing has happened.
type Counters = BTreeMap<&'static str, u64>;

const SEEDS_IN_CI: Range<u64> = 0..180;

fn seeds_asked_for() -> Option<Range<u64>> {
    let text = std::env::var("SEEDS").ok()?;
    let number = |text: &str| text.parse().expect("SEEDS is a number, or a range such as 0..1000");
    Some(match text.split_once("..") {
        Some((first, "")) => number(first)..u64::MAX,
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

#[test]
fn the_simulation_loses_nothing_that_was_confirmed() {
    let seeds = Mutex::new(seeds_asked_for().unwrap_or(SEEDS_IN_CI));
    let total = Mutex::new(Counters::new());
    let failed = Mutex::new(Vec::new());
    let next = || seeds.lock().unwrap().next().filter(|_| failed.lock().unwrap().is_empty());
    let work = || {
        while let Some(seed) = next() {
            let Ok((counters, _)) = std::panic::catch_unwind(|| world::run(seed)) else {
                return failed.lock().unwrap().push(seed);
            };
            let mut total = total.lock().unwrap();
            for (what, times) in counters {
                *total.entry(what).or_default() += times;
            }
            if seed % 1000 == 999 {
                println!("up to seed {seed}: {total:?}");
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    if let Some(seed) = failed.into_inner().unwrap().iter().min() {
        panic!("seed {seed} failed. Replay it with: TRACE=1 scripts/simulate {seed}");
    }
    let total = total.into_inner().unwrap();
    println!("{total:#?}");
    if seeds_asked_for().is_none() {
        let reached = |what| total.get(what).is_some_and(|times| *times >= 100);
        let missed: Vec<_> = world::MUST_REACH.iter().filter(|what| !reached(*what)).collect();
        assert!(missed.is_empty(), "the seeds hardly reach {missed:?}");
    }
}

#[test]
fn the_simulation_runs_the_same_way_for_the_same_seed() {
    for seed in 0..4 {
        assert_eq!(world::run(seed), world::run(seed), "seed {seed}");
    }
}
