//! Measures a `Broker` in this process, or the bare disk, and prints a line of JSON.
//!
//! `broker-rates DIR SECONDS` sends, receives and acks batches of jobs.
//! `broker-rates DIR SECONDS BYTES` only writes and syncs BYTES at a time.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use disk_limits::Space;
use millpond::{Broker, Outcome, Receive};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BATCH: usize = 256;
const BODY: [u8; 256] = [7; _];
const TASKS: usize = 4;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [dir, seconds, bytes @ ..] = &args[..] else {
        panic!("usage: broker-rates DIR SECONDS [BYTES]")
    };
    let dir = Path::new(dir);
    let duration = Duration::from_secs(seconds.parse().unwrap());
    match bytes.first() {
        Some(bytes) => measure_bare_writes(&dir.join("bare"), duration, bytes.parse().unwrap()),
        None => measure_jobs(&dir.join("broker"), duration).await,
    }
}

/// Prints the rate of writing and syncing `bytes` at a time. Like the journal's, the writes go to
/// reserved space that has not been written before.
fn measure_bare_writes(path: &Path, duration: Duration, bytes: usize) {
    let block = vec![7; bytes];
    let count = (256 << 20) / bytes;
    let began = Instant::now();
    let mut written = 0;
    while began.elapsed() < duration {
        let file = disk_limits::create(path, count * bytes, Space::Allocated);
        for index in (0..count).take_while(|_| began.elapsed() < duration) {
            file.write_all_at(&block, (index * bytes) as u64).and(file.sync_data()).unwrap();
            written += bytes;
        }
    }
    println!(r#"{{"bytes_per_sec":{:.0}}}"#, written as f64 / began.elapsed().as_secs_f64());
    std::fs::remove_file(path).unwrap();
}

async fn measure_jobs(dir: &Path, duration: Duration) {
    let broker = Broker::open(dir).await.unwrap();
    let began = Instant::now();
    let before = bytes_written();
    let cycle = |broker: Broker| async move {
        let mut done = 0;
        while began.elapsed() < duration {
            broker.send_batch("jobs", [BODY; BATCH]).await.unwrap();
            let jobs = broker.receive("jobs", Receive::new().max(BATCH)).await.unwrap();
            assert!(jobs.len() == BATCH && jobs.iter().all(|job| job.body == BODY));
            let outcomes = broker.ack("jobs", jobs.into_iter().map(|job| job.receipt)).await;
            assert_eq!(outcomes.unwrap(), [Outcome::Ok; BATCH]);
            done += BATCH;
        }
        done
    };
    let tasks: tokio::task::JoinSet<_> = (0..TASKS).map(|_| cycle(broker.clone())).collect();
    let done: usize = tasks.join_all().await.into_iter().sum();
    let seconds = began.elapsed().as_secs_f64();
    let bytes = bytes_written() - before;
    println!(
        r#"{{"msgs_per_sec":{:.0},"bytes_per_sec":{:.0},"bytes_per_job":{}}}"#,
        done as f64 / seconds,
        bytes as f64 / seconds,
        bytes.div_ceil(done as u64),
    );
    broker.close().await.unwrap();
    std::fs::remove_dir_all(dir).unwrap();
}

/// Returns how many bytes this process has written. It writes nothing but the journal.
fn bytes_written() -> u64 {
    let counts = std::fs::read_to_string("/proc/self/io").unwrap();
    counts.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap()
}
