//! Tests of opening a log after crashes, power cuts and damage to its files.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millpond_log::disk::{Disk, Fault, OsDisk, UnreliableDisk};
use millpond_log::raw::{self, Appender, FRAME_HEADER_BYTES, Position, SegmentSizes};
use millpond_log::{Error, Result};

const SIZES: SegmentSizes = SegmentSizes { first_bytes: 4096, max_bytes: 4096, growth: 1 };

fn open(disk: impl Disk + 'static, dir: impl AsRef<Path>) -> Result<Appender> {
    raw::open(Arc::new(disk), dir.as_ref(), SIZES)
}

fn append(log: &mut Appender, batch: &[Vec<u8>]) -> Result<Vec<Position>> {
    log.reserve(batch.iter().map(|payload| FRAME_HEADER_BYTES + payload.len()).sum(), 0)?;
    let positions = batch.iter().map(|payload| log.push(|out| out.extend(payload)).0).collect();
    log.commit()?;
    Ok(positions)
}

fn contents(log: &Appender) -> Result<Vec<Vec<u8>>> {
    let mut payloads = Vec::new();
    for segment in log.store().segments() {
        for entry in segment.entries() {
            payloads.push(entry?.payload.to_vec());
        }
    }
    Ok(payloads)
}

/// A log of three segments on a real disk, in which each entry was synced.
struct Sample {
    dir: tempfile::TempDir,
    payloads: Vec<Vec<u8>>,
    positions: Vec<Position>,
}

impl Sample {
    /// Returns a log as `kill -9` leaves it: with no final checkpoint, so only the marks record
    /// what was synced.
    fn killed() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut log = open(OsDisk, &dir).unwrap();
        let payloads: Vec<_> = (1..=40).map(|fill| vec![fill; 200]).collect();
        let mut positions = Vec::new();
        for payload in &payloads {
            positions.extend(append(&mut log, std::slice::from_ref(payload)).unwrap());
            log.store().sync().unwrap();
        }
        assert_eq!(log.end().segment(), 3);
        Self { dir, payloads, positions }
    }

    /// Returns a log whose manifest records every entry as synced, as after a clean close.
    fn closed() -> Self {
        let sample = Self::killed();
        sample.reopen().unwrap();
        sample
    }

    fn reopen(&self) -> Result<Vec<Vec<u8>>> {
        contents(&open(OsDisk, &self.dir)?)
    }

    fn segment(&self, number: u32) -> PathBuf {
        self.dir.path().join(format!("{number:010}.seg"))
    }

    fn edit(&self, path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(path).unwrap();
        edit(&mut bytes);
        fs::write(path, bytes).unwrap();
    }

    /// Reopens the log, and returns the file and byte of the corruption that this must report.
    fn damage(&self) -> (PathBuf, usize) {
        match self.reopen() {
            Err(Error::Corrupt { path, byte, .. }) => (path, byte as usize),
            other => panic!("expected corruption, got {:?}", other.map(|all| all.len())),
        }
    }
}

#[test]
fn a_torn_last_record_heals_and_the_log_goes_on() {
    let sample = Sample::killed();
    sample.edit(&sample.segment(3), |bytes| bytes.truncate(sample.positions[39].byte() + 100));

    let mut log = open(OsDisk, &sample.dir).unwrap();
    assert_eq!(log.next_offset(), 39);
    append(&mut log, &[b"next".to_vec()]).unwrap();
    drop(log);
    assert_eq!(sample.reopen().unwrap(), [&sample.payloads[..39], &[b"next".to_vec()]].concat());
}

#[test]
fn a_last_record_cut_after_a_checkpoint_is_corruption() {
    let sample = Sample::closed();
    let last = sample.positions[39].byte();
    sample.edit(&sample.segment(3), |bytes| bytes.truncate(last + 100));
    assert_eq!(sample.damage(), (sample.segment(3), last));
}

#[test]
fn appended_zeros_and_an_empty_newest_file_change_nothing() {
    for sample in [Sample::killed(), Sample::closed()] {
        for n in 2..=3 {
            sample.edit(&sample.segment(n), |bytes| bytes.extend([0; 5000]));
        }
        fs::write(sample.segment(4), b"").unwrap();
        assert_eq!(sample.reopen().unwrap(), sample.payloads);
    }
}

#[test]
fn a_flipped_bit_in_any_synced_entry_is_reported_with_its_place() {
    for sample in [Sample::killed(), Sample::closed()] {
        for position in &sample.positions[..39] {
            let path = sample.segment(position.segment());
            for byte in [0, 3, 5, 100] {
                let flip = |bytes: &mut Vec<u8>| bytes[position.byte() + byte] ^= 0x40;
                sample.edit(&path, flip);
                assert_eq!(sample.damage(), (path.clone(), position.byte()));
                sample.edit(&path, flip);
            }
        }
        assert_eq!(sample.reopen().unwrap(), sample.payloads, "a refusal must change nothing");
    }
}

#[test]
fn any_missing_or_emptied_file_is_named() {
    for sample in [Sample::killed(), Sample::closed()] {
        let manifest = sample.dir.path().join("manifest");
        for path in [sample.segment(1), sample.segment(2), sample.segment(3), manifest] {
            let saved = fs::read(&path).unwrap();
            fs::remove_file(&path).unwrap();
            assert_eq!(sample.damage(), (path.clone(), 0));
            fs::write(&path, b"").unwrap();
            assert_eq!(sample.damage(), (path.clone(), 0));
            fs::write(&path, saved).unwrap();
        }
    }
}

#[test]
fn a_segment_from_another_log_is_refused() {
    let sample = Sample::closed();
    let other = Sample::closed();
    fs::copy(other.segment(2), sample.segment(2)).unwrap();
    assert_eq!(sample.damage().0, sample.segment(2));
}

#[test]
fn a_newer_format_is_refused_as_such() {
    let sample = Sample::closed();
    sample.edit(&sample.dir.path().join("manifest"), |bytes| {
        bytes[8] = 2;
        bytes[4096 + 8] = 2;
    });
    assert!(matches!(sample.reopen(), Err(Error::NewerFormat { found: 2, supported: 1, .. })));
}

#[test]
fn a_young_log_survives_damage_to_either_copy_of_its_manifest() {
    for copy in [0, 4096] {
        let sample = Sample::killed();
        sample.edit(&sample.dir.path().join("manifest"), |bytes| bytes[copy + 20] ^= 1);
        assert!(sample.reopen().unwrap() == sample.payloads);
    }
}

/// Fails each change to the disk in turn. The next process continues from the page cache, and then
/// the power fails.
#[test]
fn what_a_failed_sync_left_in_the_page_cache_is_not_trusted() {
    for (changes, fault) in (0..60).flat_map(|n| [(n, Fault::Error), (n, Fault::ErrorAndCrash)]) {
        let disk = UnreliableDisk::new(1 << 20);
        let batch = [vec![1; 3000]];
        disk.plan(fault, changes);
        let _ = open(disk.clone(), "log").and_then(|mut log| {
            (0..4).try_for_each(|_| append(&mut log, &batch).map(drop))?;
            log.store().remove_before(3)
        });
        disk.clear_faults();
        let mut log = open(disk.clone(), "log").unwrap();
        append(&mut log, &[vec![2]]).unwrap();
        log.store().sync().unwrap();
        let synced = contents(&log).unwrap();
        append(&mut log, &batch).unwrap();
        for seed in 0..8 {
            let found =
                open(disk.after_power_cut(seed).unwrap(), "log").and_then(|log| contents(&log));
            assert!(found.unwrap().starts_with(&synced), "{fault:?} after {changes}");
        }
    }
}

/// A power cut tears one batch and keeps the next. Recovery wipes the kept batch, but its sync
/// fails, so the next recovery reads zeros where the disk still has that batch. A new batch then
/// ends exactly where the stale one begins, which must not make it valid again.
#[test]
fn a_wipe_whose_sync_failed_brings_nothing_back() {
    const SECTOR: usize = 512;
    let append_up_to = |log: &mut Appender, end: usize, fill: u8| {
        append(log, &[vec![]]).unwrap();
        append(log, &[vec![fill; end - log.end().byte() - FRAME_HEADER_BYTES]]).unwrap();
    };
    for (changes, fault) in (0..20).flat_map(|n| [(n, Fault::Error), (n, Fault::ErrorAndCrash)]) {
        let disk = UnreliableDisk::new(1 << 20);
        let mut log = open(disk.clone(), "log").unwrap();
        let torn = log.end().byte();
        append_up_to(&mut log, 2 * SECTOR, 1);
        append(&mut log, &[b"stale".to_vec()]).unwrap();
        let file = disk.open(log.store().first_segment().path()).unwrap();
        drop(log);
        file.write_at(torn, &[0; 64]).and_then(|()| file.sync()).unwrap();

        disk.plan(fault, changes);
        drop(open(disk.clone(), "log"));
        disk.clear_faults();
        let mut log = open(disk.clone(), "log").unwrap();
        append_up_to(&mut log, 2 * SECTOR, 2);
        log.store().sync().unwrap();
        let found = open(disk.after_power_cut(0).unwrap(), "log").and_then(|log| contents(&log));
        assert!(found.unwrap() == contents(&log).unwrap(), "{fault:?} after {changes}");
    }
}

/// A large batch makes the writer truncate the current segment, and a kill can come before that
/// segment is sealed.
#[test]
fn a_log_opens_on_a_full_disk_wherever_a_change_of_segment_was_cut() {
    for changes in 0..20 {
        let disk = UnreliableDisk::new(1 << 20);
        let mut log = open(disk.clone(), "log").unwrap();
        append(&mut log, &[b"kept".to_vec()]).unwrap();
        disk.plan(Fault::Crash, changes);
        let _ = append(&mut log, &[vec![1; 8192]]);
        drop(log);
        disk.clear_faults();
        disk.set_capacity(disk.used_bytes());
        let found = open(disk, "log").and_then(|log| contents(&log));
        assert_eq!(found.unwrap()[0], b"kept", "after {changes}");
    }
}

#[test]
fn a_reader_comes_to_an_end_after_any_failed_write() {
    for changes in 0..20 {
        let disk = UnreliableDisk::new(1 << 20);
        let mut log = open(disk.clone(), "log").unwrap();
        disk.plan(Fault::Error, changes);
        let appended = (0..20).take_while(|_| append(&mut log, &[vec![1; 3000]]).is_ok()).count();
        assert_eq!(raw::Reader::seek(log.store(), u64::MAX).unwrap().offset(), appended as u64);
    }
}

#[test]
fn a_directory_has_one_owner() {
    let dir = tempfile::tempdir().unwrap();
    let owner = open(OsDisk, &dir).unwrap();
    assert!(matches!(open(OsDisk, &dir), Err(Error::Locked { .. })));
    drop(owner);
    assert!(open(OsDisk, &dir).is_ok());
}

/// millpond's first release locks only the directory itself, and no lock file.
#[test]
fn an_owner_of_the_first_release_is_kept_out_and_keeps_us_out() {
    let dir = tempfile::tempdir().unwrap();
    let owner = open(OsDisk, &dir).unwrap();
    let earlier = fs::File::open(&dir).unwrap();
    assert!(matches!(earlier.try_lock(), Err(fs::TryLockError::WouldBlock)));
    drop(owner);
    earlier.try_lock().unwrap();
    assert!(matches!(open(OsDisk, &dir), Err(Error::Locked { .. })));
}

#[test]
fn a_failed_sync_is_final() {
    let disk = UnreliableDisk::new(1 << 20);
    let mut log = open(disk.clone(), "log").unwrap();
    append(&mut log, &[vec![1]]).unwrap();
    disk.fail_syncs(true);
    assert!(log.store().sync().is_err());
    disk.fail_syncs(false);
    assert!(matches!(log.store().sync(), Err(Error::Failed { .. })));
    assert!(matches!(append(&mut log, &[vec![2]]), Err(Error::Failed { .. })));
}

#[test]
fn a_full_disk_refuses_appends_until_segments_are_removed() {
    let mut log = open(UnreliableDisk::new(32 << 10), "log").unwrap();
    let refusal = (0..100).find_map(|_| append(&mut log, &[vec![7; 1000]]).err());
    assert!(matches!(refusal, Some(Error::Full { .. })));
    log.store().remove_before(u32::MAX).unwrap();
    append(&mut log, &[vec![8; 1000]]).unwrap();
    assert_eq!(contents(&log).unwrap().last(), Some(&vec![8; 1000]));
}

#[test]
fn power_cuts_keep_every_synced_batch_and_only_whole_ones_in_order() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut disk = UnreliableDisk::new(16 << 20);
        // The model is every payload written, the entry counts at which batches end, and how many
        // entries were synced and removed.
        let mut written = vec![];
        let mut batch_ends = vec![0];
        let mut synced = 0;
        let mut removed = 0;
        for _ in 0..6 {
            let mut log = open(disk.clone(), "log").unwrap_or_else(|e| panic!("seed {seed}: {e}"));
            let (first, end) = (log.store().segments()[0].base_offset(), log.next_offset());
            let (first, end) = (first as usize, end as usize);
            assert!(first == removed && end >= synced && batch_ends.contains(&end), "seed {seed}");
            assert_eq!(contents(&log).unwrap(), written[first..end], "seed {seed}");
            written.truncate(end);
            batch_ends.retain(|count| *count <= end);
            synced = end;

            for _ in 0..random.usize(..40) {
                // Use few sizes, so that new frames often end where a lost one began.
                let mut payload = || vec![random.u8(..); [0, 504, 504, 5000][random.usize(..4)]];
                let batch = [payload(), payload(), payload()][..random.usize(1..=3)].to_vec();
                append(&mut log, &batch).unwrap();
                written.extend(batch);
                batch_ends.push(written.len());
                match random.u8(..20) {
                    0..=2 => synced = log.store().sync().map(|_| written.len()).unwrap(),
                    3 => log.store().checkpoint().unwrap(),
                    4 => log.store().prepare(10_000).unwrap(),
                    5 => {
                        log.store().remove_before(log.end().segment().saturating_sub(2)).unwrap();
                        synced = written.len();
                        removed = log.store().segments()[0].base_offset() as usize;
                    }
                    _ => {}
                }
            }
            disk = disk.after_power_cut(random.u64(..)).unwrap();
        }
    }
}
