//! Tests that a repair keeps every intact entry at its own offset, and reports exactly what it
//! dropped.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use millpond_log::raw::{self, Report, SegmentSizes};
use millpond_log::{Durability, Options, Poll};

const COUNT: u64 = 120;
const SIZES: SegmentSizes = SegmentSizes { first_bytes: 4096, max_bytes: 4096, growth: 1 };

fn options() -> Options {
    Options::new().segment_bytes(4096).durability(Durability::Flush)
}

fn payload(offset: u64) -> Vec<u8> {
    format!("{offset:0>80}").into()
}

/// Creates a log of three segments, written in batches of four, with a group whose cursor is at 10.
fn sample() -> (tempfile::TempDir, PathBuf) {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("log");
    let (log, mut writer) = options().open(&dir).unwrap();
    for first in (0..COUNT).step_by(4) {
        writer.append_batch(&[0, 1, 2, 3].map(|index| payload(first + index))).unwrap();
    }
    log.group("g", Durability::Flush).unwrap().seek(10).unwrap();
    (parent, dir)
}

fn segment(dir: &Path, number: u32) -> PathBuf {
    dir.join(format!("{number:010}.seg"))
}

fn edit(path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    edit(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn check(dir: &Path) -> Report {
    raw::check(dir, &mut |_| {}, &mut |_, _| Ok(())).unwrap()
}

/// Repairs the log, checks that the report names exactly the offsets that are gone, and returns
/// them.
fn repair(dir: &Path) -> BTreeSet<u64> {
    let report = check(dir);
    assert!(!report.damage.is_empty());
    let original = raw::repair(dir, SIZES).unwrap();
    assert_eq!(
        check(&original).damage.len(),
        report.damage.len(),
        "the original is kept as it was"
    );
    assert!(check(dir).damage.is_empty());

    let (log, _writer) = options().open(dir).unwrap();
    let mut group = log.group("fresh", Durability::Flush).unwrap();
    let mut gone = BTreeSet::from_iter(0..COUNT);
    while group.cursor() < log.end_offset() {
        let batch = group.poll(Poll::new()).unwrap();
        assert!(batch.iter().all(|m| gone.remove(&m.offset) && m.payload == payload(m.offset)));
        group.ack_batch(&batch).unwrap();
    }
    assert_eq!(report.entries + gone.len() as u64, COUNT);
    let reported: Option<Vec<_>> = report.damage.iter().map(|damage| damage.lost.clone()).collect();
    assert!(gone.iter().copied().eq(reported.unwrap().into_iter().flatten()), "{report:?}");
    gone
}

#[test]
fn a_healthy_log_and_a_torn_tail_are_not_damage() {
    let (_parent, dir) = sample();
    let report = check(&dir);
    assert_eq!((report.entries, report.damage.len(), report.has_torn_tail), (COUNT, 0, false));
    edit(&segment(&dir, 3), |bytes| bytes[4000] = 1);
    let report = check(&dir);
    assert_eq!((report.entries, report.damage.len(), report.has_torn_tail), (COUNT, 0, true));
}

#[test]
fn one_flipped_bit_anywhere_costs_one_entry_at_most() {
    for number in 1..=3 {
        let used = fs::read(segment(&sample().1, number))
            .unwrap()
            .iter()
            .rposition(|byte| *byte != 0)
            .unwrap();
        for at in (0..160).step_by(3).chain(used - 100..=used) {
            let (_parent, dir) = sample();
            edit(&segment(&dir, number), |bytes| bytes[at] ^= 0x10);
            let gone = repair(&dir);
            assert!(gone.len() <= 1, "segment {number}, byte {at}: {gone:?}");
        }
    }
}

#[test]
fn a_zeroed_sector_and_a_missing_segment_cost_what_was_in_them() {
    let (_parent, dir) = sample();
    edit(&segment(&dir, 1), |bytes| bytes[1024..1536].fill(0));
    assert_eq!(repair(&dir), BTreeSet::from_iter(10..=16));

    let (_parent, dir) = sample();
    fs::remove_file(segment(&dir, 3)).unwrap();
    assert_eq!(repair(&dir), BTreeSet::from_iter(88..COUNT));

    let (_parent, dir) = sample();
    fs::remove_file(segment(&dir, 2)).unwrap();
    assert_eq!(repair(&dir), BTreeSet::from_iter(44..88));
    assert_eq!(options().open(&dir).unwrap().0.group("g", Durability::Flush).unwrap().cursor(), 10);
}

#[test]
fn a_lost_manifest_or_cursor_costs_no_entry() {
    for name in ["manifest", "0.cursor"] {
        let (_parent, dir) = sample();
        edit(&dir.join(name), |bytes| bytes.fill(0));
        assert!(options().open(&dir).is_err());
        assert_eq!(repair(&dir), BTreeSet::new());
    }
}

/// With two gaps before a mark, taking the first to be empty would renumber the entries between
/// them.
#[test]
fn damage_in_two_places_between_marks_leaves_the_offsets_between_them_alone() {
    let (_parent, dir) = sample();
    edit(&segment(&dir, 1), |bytes| {
        bytes[1024..1536].fill(0);
        bytes[57 + 30 * 88 + 40] ^= 1;
    });
    assert_eq!(repair(&dir), BTreeSet::from_iter((10..=16).chain([30])));
}

#[test]
fn what_cannot_be_counted_is_said_to_be_so_and_the_rest_is_still_saved() {
    let (_parent, dir) = sample();
    edit(&segment(&dir, 1), |bytes| {
        for at in [1024, 2560] {
            bytes[at..at + 512].fill(0);
        }
    });
    let report = check(&dir);
    assert_eq!(report.entries, COUNT - 13);
    assert!(report.damage.len() == 2 && report.damage.iter().all(|damage| damage.lost.is_none()));

    let (_parent, dir) = sample();
    for path in [dir.join("manifest"), segment(&dir, 1)] {
        fs::remove_file(path).unwrap();
    }
    assert_eq!(check(&dir).damage[0].lost, None);
}

/// Without a manifest, nothing records that the last batch was synced. It must still not be dropped
/// as a torn write.
#[test]
fn without_a_manifest_the_last_batch_counts_as_confirmed() {
    let (_parent, dir) = sample();
    fs::remove_file(dir.join("manifest")).unwrap();
    edit(&segment(&dir, 3), |bytes| bytes[57 + 28 * 88 + 40] ^= 1);
    assert_eq!(repair(&dir), BTreeSet::from([116]));
}

#[test]
fn what_retention_removed_is_not_reported_as_lost() {
    let (_parent, dir) = sample();
    let log = raw::open(std::sync::Arc::new(millpond_log::disk::OsDisk), &dir, SIZES).unwrap();
    log.store().remove_before(2).unwrap();
    drop(log);
    edit(&segment(&dir, 2), |bytes| bytes[45] ^= 1);
    let report = check(&dir);
    assert_eq!((report.entries, &report.damage[0].lost), (COUNT - 44, &Some(44..44)));
}

#[test]
fn a_repair_that_was_cut_short_is_not_taken_for_a_new_log() {
    let (_parent, dir) = sample();
    fs::rename(&dir, dir.with_extension("millpond-repair-draft")).unwrap();
    assert!(options().open(&dir).is_err());
    raw::finish_repair(&dir).unwrap();
    assert_eq!(options().open(&dir).unwrap().0.end_offset(), COUNT);
}
