//! What earlier versions stored opens whole, and works. `scripts/keep-old-data` makes the samples.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use millpond_testing::{Database, psql};
use serde_json::Value;

use crate::harness::*;

fn samples() -> Vec<PathBuf> {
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

/// A later version may add fields.
fn is_within(old: &Value, new: &Value) -> bool {
    match old.as_object() {
        Some(fields) => fields.iter().all(|(name, value)| is_within(value, &new[name])),
        None => old == new,
    }
}

/// `sample` lacks its extension.
fn check(server: &Server, sample: &Path) {
    let read = |extension| fs::read_to_string(sample.with_extension(extension)).unwrap();
    let (old, new) = (read("jsonl"), server.cli(&["export"]).ok());
    assert_eq!(old.lines().count(), new.lines().count(), "{new}");
    for (old, new) in old.lines().zip(new.lines()).skip(1) {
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

    let copy = Server::start_with(std::env::temp_dir(), &["--memory"], &[]);
    copy.cli_with(&["import"], old.as_bytes()).ok();
    assert_eq!(copy.cli(&["export"]).ok().lines().count(), old.lines().count());
}

#[test]
fn old_directories_open() {
    for sample in samples() {
        let dir = unpack(&sample.join("directory.tar.gz"));
        run(millpond(dir.path()).args(["check", "data"]), b"").ok();
        check(&Server::start_with(&dir, &["--data", "data"], &[]), &sample.join("directory"));
    }
}

#[test]
fn old_databases_open() {
    for sample in samples() {
        let (dir, database) = (unpack(&sample.join("postgres.tar.gz")), Database::new());
        psql(&database.url, &[&format!("\\i {}/postgres.sql", dir.path().display())]).unwrap();
        check(
            &Server::start_with(&dir, &["--postgres", &database.url], &[]),
            &sample.join("postgres"),
        );
    }
}
