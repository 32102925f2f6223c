//! Prints how many 32-byte messages a second the log can append and read, as one line of JSON.
//!
//! usage: rates DIR, where DIR is on the disk to measure. Each figure is the median of five runs.

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use millpond_log::{Durability, Log, Options, Poll, Result, Writer};

const PAYLOAD: [u8; 32] = [7; 32];
const MESSAGES: u64 = 5_000_000;
const SYNCED_MESSAGES: u64 = 2_000;

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let dir = std::env::args_os().nth(1).ok_or("usage: rates DIR")?;
    let dir = Path::new(&dir);
    std::fs::create_dir_all(dir)?;

    let append_flush = median(dir, Durability::Flush, |_, writer| append(writer, MESSAGES))?;
    let append_async = median(dir, Durability::Async, |_, writer| append(writer, MESSAGES))?;
    let append_sync = median(dir, Durability::Sync, |_, writer| append(writer, SYNCED_MESSAGES))?;
    let poll_ack = median(dir, Durability::Flush, poll_and_ack)?;
    let round_trip = median(dir, Durability::Flush, round_trip)?;
    println!(
        r#"{{"append_flush":{append_flush:.0},"append_async":{append_async:.0},"append_sync":{append_sync:.0},"poll_ack":{poll_ack:.0},"round_trip":{round_trip:.0}}}"#
    );
    Ok(())
}

fn median(
    dir: &Path,
    durability: Durability,
    run: impl Fn(&Log, &mut Writer) -> Result<f64>,
) -> std::result::Result<f64, Box<dyn std::error::Error>> {
    let mut rates = Vec::new();
    for _ in 0..5 {
        let scratch = tempfile::tempdir_in(dir)?;
        let (log, mut writer) = Options::new().durability(durability).open(&scratch)?;
        rates.push(run(&log, &mut writer)?);
    }
    rates.sort_by(f64::total_cmp);
    Ok(rates[2])
}

fn append(writer: &mut Writer, count: u64) -> Result<f64> {
    let start = Instant::now();
    for _ in 0..count {
        writer.append(black_box(&PAYLOAD))?;
    }
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

/// Returns the rate of polling 256 messages at a time, and acking each by itself.
fn poll_and_ack(log: &Log, writer: &mut Writer) -> Result<f64> {
    append(writer, MESSAGES)?;
    let mut group = log.group("rates", Durability::Flush)?;
    let start = Instant::now();
    while group.cursor() < MESSAGES {
        for message in group.poll(Poll::new())?.iter() {
            assert_eq!(message.payload, PAYLOAD);
            group.ack(message.offset)?;
        }
    }
    Ok(MESSAGES as f64 / start.elapsed().as_secs_f64())
}

fn round_trip(log: &Log, writer: &mut Writer) -> Result<f64> {
    let mut group = log.group("rates", Durability::Flush)?;
    let start = Instant::now();
    for _ in 0..MESSAGES {
        writer.append(black_box(&PAYLOAD))?;
        for message in group.poll(Poll::new().max(1))?.iter() {
            assert_eq!(message.payload, PAYLOAD);
            group.ack(message.offset)?;
        }
    }
    assert_eq!(group.cursor(), MESSAGES);
    Ok(MESSAGES as f64 / start.elapsed().as_secs_f64())
}
