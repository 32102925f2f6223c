//! Measures what bundles, followers and waiting callers cost a `Broker` in this process, and prints
//! Markdown. `job-costs PLACE ROUNDS` keeps its data in PLACE: a new directory, which it removes
//! afterwards, or the URL of a PostgreSQL database that has no jobs.

use std::path::Path;
use std::time::{Duration, Instant};

use millpond::{Broker, NewMessage, Outcome, Receive, SettingsChange, State};
use tokio::task::JoinSet;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BATCH: usize = 250;
const BODY: [u8; 256] = [7; _];
const PATIENCE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Plain,
    Members,
    Followers,
}

#[tokio::main(worker_threads = 2)]
async fn main() {
    let [_, place, rounds] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: job-costs PLACE ROUNDS");
    };
    assert!(!Path::new(place).exists(), "{place} must not exist yet");
    // A million jobs take minutes on PostgreSQL.
    let many = if place.starts_with("postgres://") { 100_000 } else { 1_000_000 };
    let rows = [
        (Kind::Plain, 1000),
        (Kind::Members, 1000),
        (Kind::Followers, 1000),
        (Kind::Followers, many / 10),
        (Kind::Plain, many),
        (Kind::Members, many),
    ];
    let mut runs = rows.map(|_| Vec::new());
    for round in 0..rounds.parse().expect("ROUNDS is a number") {
        for (row, runs) in rows.into_iter().zip(&mut runs) {
            runs.push(measure_jobs(place, row, round).await);
        }
    }
    println!("| jobs | at a time | µs a job | longest receive, ms | longest read, ms |");
    println!("|---|---|---|---|---|");
    for ((kind, count), runs) in rows.into_iter().zip(runs) {
        let column = |at: usize, share| percentile(runs.iter().map(|run| run[at]).collect(), share);
        let [cost, lock, sync] =
            [column(0, 50), column(1, 100), column(2, 100)].map(|time| time.as_secs_f64() * 1e3);
        let kind = format!("{kind:?}").to_lowercase();
        println!("| {kind} | {count} | {:.1} | {lock:.1} | {sync:.1} |", cost * 1e3);
    }
    let broker = Broker::open(place).await.unwrap();
    measure_waiting(&broker).await;
    clear(broker, place).await;
}

/// Leaves no jobs for the next measurement.
async fn clear(broker: Broker, place: &str) {
    broker.delete_queue("jobs").await.unwrap();
    broker.close().await.unwrap();
    if Path::new(place).exists() {
        std::fs::remove_dir_all(place).unwrap();
    }
}

/// Sends `count` jobs and then finishes them, until at least 200,000 have run. Returns the time for
/// each job, and the longest that two calls on another queue took meanwhile: a receive that finds
/// nothing, which needs only the engine's lock, and a read, which also waits for the disk.
async fn measure_jobs(place: &str, (kind, count): (Kind, usize), round: u32) -> [Duration; 3] {
    let broker = Broker::open(place).await.unwrap();
    broker.configure("other", SettingsChange::new()).await.unwrap();
    let repeats = 200_000_usize.div_ceil(count);
    let own = broker.clone();
    let work = tokio::spawn(async move {
        let began = Instant::now();
        for repeat in 0..repeats {
            run_jobs(&own, kind, count, &format!("{count}-{round}-{repeat}-{}", kind as u8)).await;
        }
        began.elapsed() / (repeats * count) as u32
    });
    let [mut for_lock, mut for_sync] = [Duration::ZERO; 2];
    while !work.is_finished() {
        let began = Instant::now();
        broker.receive("other", Receive::new()).await.unwrap();
        for_lock = for_lock.max(began.elapsed());
        let began = Instant::now();
        broker.queue("other").await.unwrap();
        for_sync = for_sync.max(began.elapsed());
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let cost = work.await.unwrap();
    clear(broker, place).await;
    [cost, for_lock, for_sync]
}

async fn run_jobs(broker: &Broker, kind: Kind, count: usize, bundle: &str) {
    let job = || match kind {
        Kind::Plain => NewMessage::new(BODY),
        Kind::Members => NewMessage::new(BODY).bundle(bundle),
        Kind::Followers => NewMessage::new(BODY).after(bundle),
    };
    if let Kind::Followers = kind {
        broker.send("first", NewMessage::new(BODY).bundle(bundle)).await.unwrap();
    }
    for _ in 0..count / BATCH {
        broker.send_batch("jobs", (0..BATCH).map(|_| job())).await.unwrap();
    }
    match kind {
        Kind::Plain => finish(broker, "jobs", count).await,
        Kind::Members => {
            broker.send("last", NewMessage::new(BODY).after(bundle)).await.unwrap();
            finish(broker, "jobs", count).await;
            finish(broker, "last", 1).await;
        }
        Kind::Followers => {
            finish(broker, "first", 1).await;
            finish(broker, "jobs", count).await;
        }
    }
}

async fn finish(broker: &Broker, queue: &str, mut count: usize) {
    while count > 0 {
        let jobs = broker.receive(queue, Receive::new().max(BATCH).wait(PATIENCE)).await.unwrap();
        assert!(!jobs.is_empty(), "{count} jobs never became ready");
        count -= jobs.len();
        let outcomes = broker.ack(queue, jobs.into_iter().map(|job| job.receipt)).await.unwrap();
        assert!(outcomes.iter().all(|outcome| *outcome == Outcome::Ok));
    }
}

/// Prints the CPU time that 10,000 waiting callers use, and then how soon each has its result.
async fn measure_waiting(broker: &Broker) {
    let mut waiters = JoinSet::new();
    for sent in broker.send_batch("jobs", vec![BODY; 10_000]).await.unwrap() {
        let broker = broker.clone();
        waiters.spawn(async move { broker.wait_for("jobs", &sent.id, 5 * PATIENCE).await });
    }
    tokio::time::sleep(Duration::from_secs(2)).await;
    let before = cpu_time();
    tokio::time::sleep(Duration::from_secs(10)).await;
    println!("\n| 10,000 callers that wait for a job's end | ms |\n|---|---|");
    println!("| the broker's CPU time in 10 s | {} |", (cpu_time() - before).as_millis());

    let mut delays = Vec::new();
    while let Some(job) = broker.receive("jobs", Receive::new()).await.unwrap().pop() {
        let began = Instant::now();
        broker.ack_with("jobs", [job.receipt], "42".parse().unwrap()).await.unwrap();
        let ended = waiters.join_next().await.unwrap().unwrap().unwrap();
        delays.push(began.elapsed());
        assert!(ended.state == State::Done && ended.result().is_some());
    }
    for (name, share) in [("median", 50), ("99th percentile", 99), ("slowest", 100)] {
        let millis = percentile(delays.clone(), share).as_secs_f64() * 1e3;
        println!("| from the start of the ack to the result: {name} | {millis:.2} |");
    }
}

fn percentile(mut times: Vec<Duration>, share: usize) -> Duration {
    times.sort();
    times[(times.len() - 1) * share / 100]
}

/// Returns the CPU time that this process has used, which Linux counts in steps of 10 ms.
fn cpu_time() -> Duration {
    let figures = std::fs::read_to_string("/proc/self/stat").unwrap();
    let steps = figures.split(' ').skip(13).take(2).map(|steps| steps.parse::<u64>().unwrap());
    Duration::from_millis(10 * steps.sum::<u64>())
}
