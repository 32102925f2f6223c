//! Checks for the runs that start from a directory that the release of version 1 wrote.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use millpond::{Outcome, Receive};
use millpond_log::disk::{self, Disk, UnreliableDisk};
use serde_json::Value;

use crate::transfer::all_lines;
use crate::world::Client;

const SAMPLE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../cli/tests/old-data/format-1/directory");
/// A queue that the sample does not have, so that any record with this name was written after the
/// upgrade.
pub const NEW_QUEUE: &str = "made after the upgrade";
/// A few more changes to the disk than it takes to open the sample and store that queue.
pub const CHANGES: usize = 40;

static FILES: LazyLock<Vec<(PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    let archive = format!("{SAMPLE}.tar.gz");
    let tar = |action: &str| {
        Command::new("tar").args([action, &archive]).current_dir(&dir).output().unwrap()
    };
    assert!(tar("-xzf").status.success());
    let names = String::from_utf8(tar("-tzf").stdout).unwrap();
    let files = names.lines().filter(|name| !name.ends_with('/'));
    files.map(|name| (name.into(), std::fs::read(dir.path().join(name)).unwrap())).collect()
});

fn read(extension: &str) -> String {
    std::fs::read_to_string(format!("{SAMPLE}.{extension}")).unwrap()
}

pub fn sample_bytes() -> usize {
    FILES.iter().map(|(_, contents)| contents.len()).sum()
}

pub fn disk_with_the_sample() -> UnreliableDisk {
    let disk = UnreliableDisk::new(usize::MAX);
    for (path, contents) in FILES.iter() {
        disk::create_dir(&disk, path.parent().unwrap()).unwrap();
        disk::create_whole(&disk, path, contents).unwrap();
    }
    disk
}

/// Checks that a directory that is still marked as format 1, which the old release would open, has
/// no new record.
pub fn check_format(disk: &UnreliableDisk) {
    let text = |path: &Path| {
        String::from_utf8_lossy(&disk::read_start(disk, path, 64 << 10).unwrap()).into_owned()
    };
    if text(Path::new("data/format")).ends_with("format 1\n") {
        let journal = Path::new("data/journal");
        for name in disk.list(journal).unwrap() {
            assert!(
                !text(&journal.join(&name)).contains(NEW_QUEUE),
                "{name} has a new record under format 1"
            );
        }
    }
}

/// Returns whether `new` has every field of `old` with the same value. A later version may add
/// fields.
fn is_within(old: &Value, new: &Value) -> bool {
    match old.as_object() {
        Some(fields) => fields.iter().all(|(name, value)| is_within(value, &new[name])),
        None => old == new,
    }
}

/// Checks that each line that the old release exported is still exported. The order is the same,
/// except that this version writes groups among their topic's events.
pub fn audit(Client { world, broker }: &Client) {
    let new = world.finish_retrying(async || all_lines(broker).await).unwrap();
    let all: Vec<_> = new.iter().map(|line| serde_json::json!(line)).collect();
    let old = read("jsonl");
    let mut rest = all.iter();
    let old = old.lines().filter(|line| !line.starts_with(r#"{"end""#)).skip(1);
    for line in old.map(|line| line.parse::<Value>().unwrap()) {
        let matches = |new| is_within(&line, new);
        let is_kept =
            if line["group"].is_null() { rest.any(matches) } else { all.iter().any(matches) };
        assert!(is_kept, "the upgrade has lost {line}");
    }
}

/// Checks that the receipt that the old release gave out still works, and that the next job of its
/// key is then delivered.
pub fn finish_the_old_job(Client { world, broker }: &Client) {
    world.make_room();
    assert_eq!(world.finish(broker.ack("jobs", [read("receipt").trim()])), Ok(vec![Outcome::Ok]));
    assert_eq!(
        world.finish(broker.receive("jobs", Receive::new())).unwrap()[0].body,
        b"next in line"
    );
}
