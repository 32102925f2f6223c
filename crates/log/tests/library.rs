//! Tests of the log's public API: writers, groups, retention and durability.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use millpond_log::Durability::{Async, Flush, Sync};
use millpond_log::disk::UnreliableDisk;
use millpond_log::{Error, Group, Log, Options, Poll, Writer};

const NOW: Poll = Poll::new().wait(Duration::ZERO);
const LONG_WAIT: Poll = Poll::new().wait(Duration::from_secs(30));

/// Returns the payload for `offset`. Its bytes and its length, from 0 to 300, vary with the offset.
fn payload(offset: u64) -> Vec<u8> {
    offset.to_le_bytes().into_iter().cycle().take((offset * 7 % 301) as usize).collect()
}

fn fill(log: &Log, writer: &mut Writer, count: u64) {
    let start = log.end_offset();
    for offset in start..start + count {
        assert_eq!(writer.append(&payload(offset)).unwrap(), offset);
    }
}

/// Polls until no message is left, checks each payload, and returns the offsets.
fn drain(group: &mut Group) -> Vec<u64> {
    let batches =
        std::iter::from_fn(|| Some(group.poll(NOW).unwrap()).filter(|batch| !batch.is_empty()));
    let check = |batch: millpond_log::Batch| {
        assert!(batch.iter().map(|message| message.offset).eq(batch.offsets()));
        assert!(batch.iter().all(|message| message.payload == payload(message.offset)));
        batch.offsets()
    };
    batches.flat_map(check).collect()
}

fn eventually(what: &str, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    while !check() {
        assert!(start.elapsed() < Duration::from_secs(20), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn small() -> Options {
    Options::new().segment_bytes(16 << 10)
}

fn on(disk: &UnreliableDisk) -> Options {
    small().disk(Arc::new(disk.clone()))
}

#[test]
fn groups_on_their_own_threads_each_read_everything_in_order() {
    for (durability, count) in [(Flush, 50_000), (Async, 50_000), (Sync, 500)] {
        let dir = tempfile::tempdir().unwrap();
        let (log, mut writer) =
            Options::new().segment_bytes(256 << 10).durability(durability).open(&dir).unwrap();
        std::thread::scope(|scope| {
            for (name, poll) in
                [("sleeps", LONG_WAIT), ("spins", LONG_WAIT.spin(true)), ("one", LONG_WAIT.max(1))]
            {
                let mut group = log.group(name, durability).unwrap();
                scope.spawn(move || {
                    while group.cursor() < count {
                        let batch = group.poll(poll).unwrap();
                        assert_eq!(
                            batch.offsets().start,
                            group.cursor(),
                            "it slept through a message"
                        );
                        assert!(
                            !batch.is_empty()
                                && batch.iter().all(|m| m.payload == payload(m.offset))
                        );
                        group.ack_batch(&batch).unwrap();
                    }
                });
            }
            fill(&log, &mut writer, count);
        });
        assert_eq!(log.groups(), ["one", "sleeps", "spins"]);
    }
}

#[test]
fn a_sleeping_reader_is_woken_for_every_message() {
    let dir = tempfile::tempdir().unwrap();
    let (log, mut writer) = Options::new().durability(Flush).open(&dir).unwrap();
    let mut group = log.group("g", Flush).unwrap();
    let (seen, answers) = std::sync::mpsc::channel();
    let reader = std::thread::spawn(move || {
        for _ in 0..5000 {
            seen.send(group.poll(LONG_WAIT).unwrap().len()).unwrap();
        }
    });
    for round in 0..5000 {
        // Vary the delay, so that appends land around the moment when the reader stops spinning.
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(round % 50) {}
        writer.append(b"").unwrap();
        assert_eq!(answers.recv().unwrap(), 1);
    }
    reader.join().unwrap();
}

#[test]
fn readers_see_all_of_a_batch_or_none() {
    let dir = tempfile::tempdir().unwrap();
    let (log, mut writer) = small().durability(Flush).open(&dir).unwrap();
    let mut group = log.group("g", Flush).unwrap();
    let reader = std::thread::spawn(move || {
        while group.cursor() < 70_000 {
            let batch = group.poll(LONG_WAIT.max(usize::MAX)).unwrap();
            assert_eq!(batch.len() % 7, 0);
            group.ack_batch(&batch).unwrap();
        }
    });
    for batch in 0..10_000 {
        assert_eq!(writer.append_batch(&["x"; 7]).unwrap(), batch * 7..batch * 7 + 7);
    }
    reader.join().unwrap();
}

#[test]
fn acks_in_any_order_nacks_and_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let (log, mut writer) = small().open(&dir).unwrap();
    fill(&log, &mut writer, 300);
    let mut group = log.group("g", Async).unwrap();
    assert_eq!(group.poll(NOW.max(6)).unwrap().offsets(), 0..6);
    for offset in [1, 4, 1] {
        group.ack(offset).unwrap();
    }
    assert_eq!(group.cursor(), 0);
    for offset in [5, 3, 2, 4, 0] {
        group.nack(offset).unwrap();
    }
    group.ack(0).unwrap();
    assert_eq!((group.cursor(), &drain(&mut group)[..5]), (2, &[2, 3, 5, 6, 7][..]));
    assert!(matches!(group.ack(300), Err(Error::OutOfRange { offset: 300, .. })));
    assert!(matches!(log.group("g", Flush), Err(Error::GroupInUse { .. })));
    assert!(matches!(Log::open(&dir), Err(Error::Locked { .. })));
    drop((log, writer, group));

    let (log, _writer) = small().open(&dir).unwrap();
    assert!(drain(&mut log.group("g", Flush).unwrap()).into_iter().eq(2..300));
    assert!(log.delete_group("g").unwrap() && !log.delete_group("g").unwrap());
    assert_eq!(log.group("g", Flush).unwrap().cursor(), 0);
}

#[test]
fn a_seek_reaches_any_offset_and_only_those() {
    let dir = tempfile::tempdir().unwrap();
    let options = Options::new().durability(Flush).segment_bytes(2 << 20);
    for _ in 0..2 {
        let (log, mut writer) = options.clone().open(&dir).unwrap();
        fill(&log, &mut writer, 30_000);
        let mut group = log.group("g", Flush).unwrap();
        let end = log.end_offset();
        for offset in (0..end).step_by(97).chain([end - 1]) {
            group.seek(offset).unwrap();
            let batch = group.poll(NOW.max(1)).unwrap();
            assert_eq!(
                batch.iter().map(|m| (m.offset, m.payload.to_vec())).next(),
                Some((offset, payload(offset)))
            );
        }
        group.seek(end).unwrap();
        assert!(group.poll(Poll::new()).unwrap().is_empty());
        assert!(matches!(group.seek(end + 1), Err(Error::OutOfRange { .. })));
        group.seek_to_start().unwrap();
        assert!(drain(&mut group).into_iter().eq(0..end));
    }
}

#[test]
fn neither_opening_nor_seeking_reads_old_frames_but_polling_verifies_them() {
    let dir = tempfile::tempdir().unwrap();
    let options = Options::new().segment_bytes(1 << 20);
    let (log, mut writer) = options.clone().open(&dir).unwrap();
    fill(&log, &mut writer, 12_000);
    drop((log, writer));
    for name in ["0000000001.seg", "0000000002.seg"] {
        let mut bytes = fs::read(dir.path().join(name)).unwrap();
        bytes[5000] ^= 1;
        fs::write(dir.path().join(name), bytes).unwrap();
    }

    let (log, _writer) = options.open(&dir).unwrap();
    let mut group = log.group("g", Flush).unwrap();
    assert!(!group.poll(NOW).unwrap().is_empty(), "those before the damage are delivered");
    assert!(matches!(group.poll(NOW), Err(Error::Corrupt { byte: 4600..=5000, .. })));
    for offset in [5000, 11_000] {
        group.seek(offset).unwrap();
        assert_eq!(group.poll(NOW).unwrap().offsets().start, offset);
    }
}

#[test]
fn retention_by_size_keeps_polled_payloads_valid_and_counts_skipped_messages() {
    let dir = tempfile::tempdir().unwrap();
    let (log, mut writer) = small().retain_bytes(64 << 10).open(&dir).unwrap();
    fill(&log, &mut writer, 50);
    let mut group = log.group("g", Flush).unwrap();
    let early_batch = group.poll(NOW).unwrap();
    group.nack(7).unwrap();
    fill(&log, &mut writer, 4950);
    eventually("old segments go", || {
        log.start_offset() > 4300 && !dir.path().join("0000000001.seg").exists()
    });
    drop(writer);

    let batch = group.poll(NOW).unwrap();
    assert!((4300..4600).contains(&batch.offsets().start));
    assert_eq!(batch.skipped(), 1 + batch.offsets().start - 50);
    assert!(matches!(group.seek(0), Err(Error::OutOfRange { .. })));
    drop((log, group));
    assert!(
        early_batch.len() == 50
            && early_batch.iter().all(|message| message.payload == payload(message.offset))
    );
}

#[test]
fn retention_by_age_needs_no_further_writes() {
    let dir = tempfile::tempdir().unwrap();
    let (log, mut writer) = small().retain_for(Duration::from_hours(1)).open(&dir).unwrap();
    fill(&log, &mut writer, 1000);
    assert_eq!(log.start_offset(), 0);
    drop((log, writer));

    let (log, mut writer) = small().retain_for(Duration::from_millis(100)).open(&dir).unwrap();
    fill(&log, &mut writer, 1000);
    eventually("all full segments go", || log.start_offset() > 1880);
}

#[test]
fn too_much_and_a_full_disk_are_errors_that_change_nothing() {
    let (log, mut writer) = on(&UnreliableDisk::new(100 << 10)).open("log").unwrap();
    let mut group = log.group("g", Flush).unwrap();
    assert!(matches!(writer.append(&[0; 16 << 10]), Err(Error::TooLarge { .. })));
    assert!(matches!(writer.append_batch(&[[0; 9 << 10]; 2]), Err(Error::TooLarge { .. })));
    assert!(matches!(log.wait_durable(0), Err(Error::OutOfRange { .. })));
    let refusal = (0..).find_map(|offset| writer.append(&payload(offset)).err());
    assert!(matches!(refusal, Some(Error::Full { .. })));
    assert!(drain(&mut group).into_iter().eq(0..log.end_offset()));
    assert!(matches!(small().segment_bytes(0).open("unused"), Err(Error::Invalid { .. })));
}

#[test]
fn many_threads_wait_until_durable_and_nobody_reads_before() {
    let disk = UnreliableDisk::new(64 << 20);
    let (log, mut writer) = on(&disk).durability(Sync).open("log").unwrap();
    writer.append_no_wait(b"").unwrap();
    assert!(log.group("g", Flush).unwrap().poll(NOW).unwrap().is_empty());

    let writer = Mutex::new(writer);
    std::thread::scope(|scope| {
        for seed in 0..32 {
            let log = &log;
            let writer = &writer;
            let disk = &disk;
            scope.spawn(move || {
                for round in 0..50 {
                    let offset = writer.lock().unwrap().append_no_wait(b"payment").unwrap();
                    log.wait_durable(offset).unwrap();
                    if round % 25 == 0 {
                        let (after, _) =
                            on(&disk.after_power_cut(seed).unwrap()).open("log").unwrap();
                        assert!(after.end_offset() > offset);
                    }
                }
            });
        }
    });
    assert_eq!(log.durable_offset(), 1601);
}

#[test]
fn async_writes_and_cursors_reach_the_disk_unasked_and_a_failure_is_final() {
    let disk = UnreliableDisk::new(64 << 20);
    let (log, mut writer) = on(&disk).open("log").unwrap();
    let mut group = log.group("g", Async).unwrap();
    fill(&log, &mut writer, 200);
    for offset in drain(&mut group) {
        group.ack(offset).unwrap();
    }
    let survives = |seed| {
        let (after, _) = on(&disk.after_power_cut(seed).unwrap()).open("log").unwrap();
        after.group("g", Flush).unwrap().cursor() == 200
    };
    eventually("the background sync", || (0..20).all(survives));

    disk.fail_syncs(true);
    eventually("the writer hears of it", || {
        matches!(writer.append(b""), Err(Error::Failed { .. }))
    });
    disk.fail_syncs(false);
    assert!(log.sync().is_err() && writer.append(b"").is_err());
}

#[test]
fn a_cursor_that_outran_a_lost_tail_is_pulled_back_before_new_messages_come() {
    let disk = UnreliableDisk::new(64 << 20);
    let (log, mut writer) = on(&disk).durability(Flush).open("log").unwrap();
    let mut group = log.group("g", Sync).unwrap();
    fill(&log, &mut writer, 50);
    for offset in drain(&mut group) {
        group.ack(offset).unwrap();
    }

    let ends = (0..20).map(|seed| {
        let (log, mut writer) = on(&disk.after_power_cut(seed).unwrap()).open("log").unwrap();
        let end = log.end_offset();
        fill(&log, &mut writer, 100);
        assert_eq!(log.group("g", Flush).unwrap().cursor(), end);
        end
    });
    assert!(ends.min() < Some(50), "this disk must be able to forget");
}

#[test]
fn a_torn_cursor_falls_back_to_the_one_before() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("0.cursor");
    let open = || Log::open(&dir);
    let (log, mut writer) = open().unwrap();
    fill(&log, &mut writer, 10);
    let mut group = log.group("g", Sync).unwrap();
    drain(&mut group);
    for offset in 0..9 {
        group.ack(offset).unwrap();
    }
    let before = fs::read(&path).unwrap();
    group.ack(9).unwrap();
    drop((log, writer, group));

    let after = fs::read(&path).unwrap();
    let changed: Vec<_> = (0..after.len()).filter(|at| before[*at] != after[*at]).collect();
    assert!(changed.len() > 2);
    for at in changed {
        let mut torn = after.clone();
        torn[at] = before[at];
        fs::write(&path, torn).unwrap();
        assert_eq!(open().unwrap().0.group("g", Flush).unwrap().cursor(), 9);
    }
}

/// Loops until killed: appends 100 messages, acks them last to first, and prints the group's
/// cursor.
fn work_until_killed(dir: &Path) {
    let (log, mut writer) =
        Options::new().segment_bytes(1 << 20).durability(Flush).open(dir).unwrap();
    let mut group = log.group("g", Flush).unwrap();
    loop {
        fill(&log, &mut writer, 100);
        for offset in drain(&mut group).into_iter().rev() {
            group.ack(offset).unwrap();
        }
        println!("cursor {}", group.cursor());
    }
}

#[test]
fn a_group_that_is_killed_resumes_at_its_first_unacked_message() {
    const NAME: &str = "a_group_that_is_killed_resumes_at_its_first_unacked_message";
    if let Some(dir) = std::env::var_os("MILLPOND_TEST_CHILD_DIR") {
        return work_until_killed(dir.as_ref());
    }
    let dir = tempfile::tempdir().unwrap();
    for round in 0..20 {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command.args([NAME, "--exact", "--nocapture"]).env("MILLPOND_TEST_CHILD_DIR", dir.path());
        let mut child = command.stdout(std::process::Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut cursors =
            lines.filter_map(|line| line.rsplit_once("cursor ")?.1.parse::<u64>().ok());
        let first = cursors.nth(round * 5).unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
        let last_printed = cursors.last().unwrap_or(first);

        let (log, _writer) = Log::open(&dir).unwrap();
        let mut group = log.group("g", Flush).unwrap();
        assert!(group.cursor() >= last_printed && log.end_offset() <= last_printed + 100);
        let cursor = group.cursor();
        assert!(drain(&mut group).into_iter().eq(cursor..log.end_offset()));
    }
}
