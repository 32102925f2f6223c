//! Measures millpond-log beside bare file writes and other log crates, and prints Markdown.
//!
//! usage: log-rates DIR
//!
//! Within each of five rounds the methods take turns, and the table has their medians.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use commitlog::message::MessageSet;
use disk_limits::{Space, create, fill, map, rate};
use millpond_log::{Durability, Group, Log, Options, Poll, Writer};

const ROUNDS: usize = 5;
const SYNCS: usize = 1000;
const THREADS: usize = 64;
const SMALL_SEGMENT: usize = 16 << 20;

/// A row's name, the row that it is compared with, and how to measure it in an empty directory.
type Method = (&'static str, &'static str, fn(&Path, usize) -> f64);

const YARDSTICK: &str = "yardstick: mmap, faulting page by page";
const BARE_SYNC: &str = "bare pwrite and fdatasync";

fn methods<const N: usize>() -> Vec<Method> {
    use Durability::{Async, Flush, Sync};
    vec![
        (YARDSTICK, "", yardstick::<N>),
        ("append, flush", YARDSTICK, |dir, count| append::<N>(&mut open(dir, Flush).1, count)),
        ("append, async", YARDSTICK, |dir, count| append::<N>(&mut open(dir, Async).1, count)),
        ("poll 256, ack each", YARDSTICK, poll_and_ack::<N>),
        ("append, poll one, ack", YARDSTICK, round_trip::<N>),
        ("append while four groups read it all", YARDSTICK, four_groups::<N>),
        ("append, flush, 16 MiB segments", YARDSTICK, |dir, count| {
            append::<N>(&mut open_with_small_segments(dir), count)
        }),
        ("its worst pause, µs", "", worst_pause::<N>),
        ("commitlog 0.2: append, no sync", YARDSTICK, |dir, count| commitlog::<N>(dir, count).0),
        ("commitlog 0.2: read", YARDSTICK, |dir, count| commitlog::<N>(dir, count).1),
        (BARE_SYNC, "", bare_sync::<N>),
        ("append, sync", BARE_SYNC, |dir, _| append::<N>(&mut open(dir, Sync).1, SYNCS)),
        ("64 threads, each waiting until durable", BARE_SYNC, shared_syncs::<N>),
        ("okaywal 0.3: one thread", BARE_SYNC, |dir, _| okaywal::<N>(dir, 1, SYNCS)),
        ("okaywal 0.3: 64 threads", BARE_SYNC, |dir, count| {
            okaywal::<N>(dir, THREADS, appends_per_thread(count))
        }),
    ]
}

fn main() {
    let dir =
        Path::new(&std::env::args().nth(1).expect("usage: log-rates DIR")).join("log-rates.tmp");
    let columns = [
        measure(&dir, methods::<32>(), 5_000_000),
        measure(&dir, methods::<256>(), 1_000_000),
        measure(&dir, methods::<65_536>(), 4_000),
    ];
    println!("| messages a second (ratio) | 32 B | 256 B | 64 KiB |\n|---|---|---|---|");
    for (name, against, _) in methods::<32>() {
        let cell = |medians: &BTreeMap<&str, f64>| {
            let ratio = medians.get(against).map(|base| format!(" ({:.2})", medians[name] / base));
            let figure = match medians[name] {
                rate @ 1e6.. => format!("{:.1} M", rate / 1e6),
                rate => format!("{rate:.0}"),
            };
            figure + &ratio.unwrap_or_default()
        };
        println!("| {name} | {} |", columns.each_ref().map(cell).join(" | "));
    }
}

fn measure(dir: &Path, methods: Vec<Method>, count: usize) -> BTreeMap<&'static str, f64> {
    let mut runs = BTreeMap::<_, Vec<f64>>::new();
    for _ in 0..ROUNDS {
        for (name, _, method) in &methods {
            std::fs::create_dir_all(dir).unwrap();
            // A virtual machine hands idle memory back to its host, and getting it again costs more
            // than anything measured here. So touch 1 GiB just before each method runs.
            drop(black_box(vec![1u8; 1 << 30]));
            runs.entry(*name).or_default().push(method(dir, count));
            std::fs::remove_dir_all(dir).unwrap();
        }
    }
    let median = |(name, mut runs): (_, Vec<f64>)| {
        runs.sort_by(f64::total_cmp);
        (name, runs[ROUNDS / 2])
    };
    runs.into_iter().map(median).collect()
}

fn payload<const N: usize>() -> &'static [u8] {
    black_box(const { &[7; N] })
}

/// Returns how many synced appends each of the `THREADS` threads does.
fn appends_per_thread(count: usize) -> usize {
    (count / THREADS).min(500)
}

fn open(dir: &Path, durability: Durability) -> (Log, Writer) {
    Options::new().durability(durability).open(dir).unwrap()
}

fn open_with_small_segments(dir: &Path) -> Writer {
    Options::new().durability(Durability::Flush).segment_bytes(SMALL_SEGMENT).open(dir).unwrap().1
}

/// Returns the baseline rate: frames written straight into a mapped file, with no log.
fn yardstick<const N: usize>(dir: &Path, count: usize) -> f64 {
    let mut map = map(&dir.join("file"), count * (8 + N), Space::Allocated);
    // The inlined checksum is faster for small payloads, and the crate's for large ones.
    rate(count, || fill::<N>(&mut map, 0, N < 4096))
}

fn bare_sync<const N: usize>(dir: &Path, _: usize) -> f64 {
    let file = create(&dir.join("file"), SYNCS * (8 + N), Space::Allocated);
    let mut frame = vec![0; 8 + N];
    rate(SYNCS, || {
        for index in 0..SYNCS {
            fill::<N>(&mut frame, index, N < 4096);
            file.write_all_at(&frame, (index * frame.len()) as u64).unwrap();
            file.sync_data().unwrap();
        }
    })
}

fn append<const N: usize>(writer: &mut Writer, count: usize) -> f64 {
    rate(count, || {
        for _ in 0..count {
            writer.append(payload::<N>()).unwrap();
        }
    })
}

fn read_to<const N: usize>(group: &mut Group, end: usize, poll: Poll) {
    while group.cursor() < end as u64 {
        for message in group.poll(poll).unwrap().iter() {
            assert!(message.payload.len() == N && message.payload[N - 1] == 7);
            group.ack(message.offset).unwrap();
        }
    }
}

fn poll_and_ack<const N: usize>(dir: &Path, count: usize) -> f64 {
    let (log, mut writer) = open(dir, Durability::Flush);
    let mut group = log.group("reader", Durability::Flush).unwrap();
    append::<N>(&mut writer, count);
    rate(count, || read_to::<N>(&mut group, count, Poll::new()))
}

fn round_trip<const N: usize>(dir: &Path, count: usize) -> f64 {
    let (log, mut writer) = open(dir, Durability::Flush);
    let mut group = log.group("reader", Durability::Flush).unwrap();
    rate(count, || {
        for end in 1..=count {
            writer.append(payload::<N>()).unwrap();
            read_to::<N>(&mut group, end, Poll::new().max(1));
        }
    })
}

/// Returns the rate of appends while four groups read, timed until every group has acked the last
/// message.
fn four_groups<const N: usize>(dir: &Path, count: usize) -> f64 {
    let (log, mut writer) = open(dir, Durability::Flush);
    let mut groups = ["a", "b", "c", "d"].map(|name| log.group(name, Durability::Flush).unwrap());
    rate(count, || {
        std::thread::scope(|scope| {
            for group in &mut groups {
                scope.spawn(|| read_to::<N>(group, count, Poll::new()));
            }
            append::<N>(&mut writer, count);
        });
    })
}

/// Returns the longest time that one append took, in microseconds.
fn worst_pause<const N: usize>(dir: &Path, count: usize) -> f64 {
    let mut writer = open_with_small_segments(dir);
    let mut worst = Duration::ZERO;
    let mut last = Instant::now();
    for _ in 0..count {
        writer.append(payload::<N>()).unwrap();
        let before = std::mem::replace(&mut last, Instant::now());
        worst = worst.max(last - before);
    }
    worst.as_secs_f64() * 1e6
}

fn in_threads(threads: usize, each: usize, once: impl Fn() + Sync) -> f64 {
    rate(threads * each, || {
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    for _ in 0..each {
                        once();
                    }
                });
            }
        });
    })
}

fn shared_syncs<const N: usize>(dir: &Path, count: usize) -> f64 {
    let (log, writer) = open(dir, Durability::Sync);
    let writer = Mutex::new(writer);
    in_threads(THREADS, appends_per_thread(count), || {
        let offset = writer.lock().unwrap().append_no_wait(payload::<N>()).unwrap();
        log.wait_durable(offset).unwrap();
    })
}

/// Returns the `commitlog` crate's rates of appending and of reading. It is slow, so it gets a
/// fifth of the messages.
fn commitlog<const N: usize>(dir: &Path, count: usize) -> (f64, f64) {
    let mut log = commitlog::CommitLog::new(commitlog::LogOptions::new(dir)).unwrap();
    let count = count / 5;
    let appends = rate(count, || {
        for _ in 0..count {
            log.append_msg(payload::<N>()).unwrap();
        }
    });
    let reads = rate(count, || {
        let mut next = 0;
        while next < count {
            next += log
                .read(next as u64, commitlog::ReadLimit::max_bytes(256 * (N + 20)))
                .unwrap()
                .len();
        }
    });
    (appends, reads)
}

fn okaywal<const N: usize>(dir: &Path, threads: usize, each: usize) -> f64 {
    let wal = okaywal::WriteAheadLog::recover(dir, okaywal::LogVoid).unwrap();
    let rate = in_threads(threads, each, || {
        let mut entry = wal.begin_entry().unwrap();
        entry.write_chunk(payload::<N>()).unwrap();
        entry.commit().unwrap();
    });
    wal.shutdown().unwrap();
    rate
}
