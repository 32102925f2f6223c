//! Checks that data stored by earlier releases opens whole, and works. `scripts/keep-old-data`
//! makes the samples.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use millpond_testing::{Database, psql};
use serde_json::Value;

use crate::harness::*;

pub fn samples() -> Vec<PathBuf> {
    let all = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/old-data")).unwrap();
    let samples: Vec<_> = all.map(|sample| sample.unwrap().path()).collect();
    assert!(!samples.is_empty());
    samples
}

fn unpack(archive: &Path) -> tempfile::TempDir {
    let dir = scratch();
    run(Command::new("tar").arg("-xzf").arg(archive).current_dir(&dir), b"").ok();
    dir
}

/// Returns whether `new` has every field of `old` with the same value. A later version may add
/// fields.
fn is_within(old: &Value, new: &Value) -> bool {
    match old.as_object() {
        Some(fields) => fields.iter().all(|(name, value)| is_within(value, &new[name])),
        None => old == new,
    }
}

/// Returns an export's lines with its groups moved to the end. Version 1 writes a topic's groups
/// after its events, and later versions write them in between.
fn groups_last(export: &str) -> impl Iterator<Item = &str> {
    let (mut groups, others): (Vec<_>, Vec<_>) =
        export.lines().partition(|line| line.starts_with(r#"{"group""#));
    groups.sort_by_key(|line| line.split_once(r#""cursor""#).map(|(names, _)| names));
    others.into_iter().chain(groups)
}

/// Checks that a server on a sample's data exports what the old release did, and that the data can
/// be used. `sample` is the path of the sample's files without their extension.
fn check(server: &Server, sample: &Path) {
    let read = |extension| fs::read_to_string(sample.with_extension(extension)).unwrap();
    let old = read("jsonl");
    let new = server.cli(&["export"]).ok();
    assert_eq!(old.lines().count(), new.lines().count(), "{new}");
    for (old, new) in groups_last(&old).zip(groups_last(&new)).skip(1) {
        assert!(is_within(&old.parse().unwrap(), &new.parse().unwrap()), "{old} is now {new}");
    }

    assert_eq!(server.cli(&["receive", "jobs"]).ok(), "");
    server.cli(&["ack", "jobs", read("receipt").trim()]).ok();
    assert!(server.cli(&["receive", "jobs"]).ok().ends_with("\tnext in line\n"));
    assert_eq!(
        server.api("POST /api/queues/ids/send", r#"{"id":"known","body":""}"#)["messages"][0]["duplicate"],
        true
    );
    server.cli(&["send", "orders", "{}"]).fails(1, "id");
    assert!(
        server
            .cli(&["tail", "events", "--group", "readers", "--max", "1"])
            .ok()
            .starts_with("60\t")
    );
    assert_eq!(server.cli(&["publish", "events", "new"]).ok(), "100\n");
    // The sample's topic has a `retain_for` of its own, so it goes on dropping unread events.
    assert_eq!(server.api("GET /api/topics/events", "")["drop_unread"], true);

    let calendar = server.api("GET /api/schedules/calendar", "");
    assert_eq!(calendar["next_runs"][1], "2070-02-25T00:00:00.000Z");
    server.cli(&["schedule", "resume", "ended"]).ok();
    assert!(
        server.cli(&["receive", "reports", "--wait", "30s", "--ack"]).ok().ends_with("\ttick\n")
    );

    let copy = Server::start_with(std::env::temp_dir(), &["--memory"], &[]);
    copy.cli_with(&["import"], old.as_bytes()).ok();
    assert_eq!(copy.cli(&["export"]).ok().lines().count(), old.lines().count());
}

/// Returns a new database with the contents that the release that made `sample` left.
pub fn restore(sample: &Path) -> Database {
    let dir = unpack(&sample.join("postgres.tar.gz"));
    let database = Database::new();
    psql(&database.url, &[&format!("\\i {}/postgres.sql", dir.path().display())]).unwrap();
    database
}

#[test]
fn old_directories_open() {
    for sample in samples() {
        let dir = unpack(&sample.join("directory.tar.gz"));
        run(millpond(dir.path()).args(["check", "data"]), b"").ok();
        check(&Server::start_with(&dir, &["--data", "data"], &[]), &sample.join("directory"));
        let format = fs::read_to_string(dir.path().join("data/format")).unwrap();
        assert_eq!(format, "millpond data directory, format 2\n");
    }
}

#[test]
fn old_databases_open() {
    for sample in samples() {
        let database = restore(&sample);
        let server = Server::start_with(std::env::temp_dir(), &["--postgres", &database.url], &[]);
        check(&server, &sample.join("postgres"));
    }
}

#[test]
fn a_command_says_that_it_has_upgraded_what_it_opened() {
    for sample in samples().iter().filter(|sample| sample.ends_with("format-1")) {
        let dir = unpack(&sample.join("directory.tar.gz"));
        let database = restore(sample);
        for url in ["./data", &database.url] {
            let said = || run(millpond(dir.path()).args(["--url", url, "queue", "list"]), b"").err;
            assert!(said().contains(" 1 to 2"));
            assert_eq!(said(), "");
        }
    }
}

/// The other tests check the code against the samples. This one checks the samples and migrations
/// against the checksums from their release.
#[test]
fn nothing_that_was_released_has_changed() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let list = "crates/cli/tests/released.sha256";
    run(Command::new("shasum").args(["--check", "--strict", list]).current_dir(&root), b"").ok();
    let listed = fs::read_to_string(root.join(list)).unwrap();
    for sample in samples() {
        let name = sample.file_name().unwrap().display();
        assert!(listed.contains(&format!("old-data/{name}/")), "{list} lacks {name}");
    }
}
