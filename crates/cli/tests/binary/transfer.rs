//! The `export`, `import` and `completions` commands. What an export carries is tested in the
//! conformance suite.

use millpond_testing::{Database, psql};

use crate::harness::*;

/// Runs a client command on the broker at `url`, with `input` as its standard input.
fn at(dir: &tempfile::TempDir, url: &str, arguments: &[&str], input: &str) -> Output {
    run(millpond(dir.path()).args(arguments).args(["--url", url]), input.as_bytes())
}

#[test]
fn a_directory_goes_through_postgres_and_comes_back_equal() {
    let dir = scratch();
    let database = Database::new();
    let server = Server::start(&dir);
    let lines: String = (0..3000).map(|n| format!("job {n} \u{9b}\n")).collect();
    server
        .cli(&[
            "queue",
            "set",
            "q",
            "--keep-finished",
            "1h",
            "--lease",
            "1h",
            "--backoff-min",
            "1h",
        ])
        .ok();
    for flags in [&["--key", "k"][..], &[], &["--priority", "3"], &["--delay", "1h"]] {
        server.cli_with(&[&["send", "q", "--lines", "-"], flags].concat(), lines.as_bytes()).ok();
    }
    let jobs = server.cli(&["receive", "q", "--max", "3002"]).ok();
    let receipts: Vec<_> = jobs.lines().map(|row| row.split('\t').nth(1).unwrap()).collect();
    server.cli(&[&["ack", "q"], &receipts[..100]].concat()).ok();
    server.cli(&[&["nack", "q", "--dead"], &receipts[100..200]].concat()).ok();
    server.cli(&[&["nack", "q"], &receipts[2900..]].concat()).ok();
    server.cli(&["queue", "set", "ids", "--keep-last", "0"]).ok();
    server.cli(&["send", "ids", "", "--id", "known"]).ok();
    server.cli(&["cancel", "ids", "known"]).ok();
    server.cli_with(&["publish", "t", "--lines", "-"], lines.as_bytes()).ok();
    server.cli(&["tail", "t", "--group", "g", "--max", "7"]).ok();
    server.cli(&["schema", "set", "s", "{ }"]).ok();
    server.cli(&["schedule", "set", "s", "q", "tick", "--cron", "@yearly", "--paused"]).ok();

    let first = server.cli(&["export"]).ok();
    let totals = "2 queues, 12000 messages, 1 remembered id, 1 topic, 3000 events, 1 group, 1 schedule, 1 schema version";
    assert_eq!(at(&dir, &database.url, &["import"], &first).ok(), format!("imported {totals}\n"));
    assert_eq!(
        at(&dir, &database.url, &["export", "moved.jsonl"], "").ok(),
        format!("exported {totals}\n")
    );
    at(&dir, "back", &["import", "moved.jsonl"], "").ok();
    assert!(std::fs::read_to_string(dir.path().join("moved.jsonl")).unwrap() == first);
    assert!(at(&dir, "back", &["export"], "").ok() == first);
    assert!(
        server
            .cli_with(&["import"], first.as_bytes())
            .ok()
            .contains("15001 of the messages and events were there already")
    );
}

#[test]
fn an_export_has_what_sql_has_published_and_nobody_has_sequenced() {
    let dir = scratch();
    let database = Database::new();
    at(&dir, &database.url, &["publish", "old", "a"], "").ok();
    // While this lock is taken, no broker gives offsets to the events that SQL has published.
    let hold = "select pg_advisory_lock(millpond._lock_class('maintain'), 0)";
    let publish = "select millpond.publish('old', 'b'), millpond.publish('new', 'c')";
    let export = format!(
        "\\! {} export {}/out --url {}",
        env!("CARGO_BIN_EXE_millpond"),
        dir.path().display(),
        database.url
    );
    psql(&database.url, &[hold, publish, &export]).unwrap();
    at(&dir, "copy", &["import", "out"], "").ok();
    let tail =
        |topic| at(&dir, "copy", &["tail", topic, "--from", "start", "--until-end"], "").ok();
    assert_eq!([tail("old"), tail("new")], ["0\ta\n1\tb\n", "0\tc\n"]);
}

#[test]
fn an_import_says_what_is_wrong_and_what_it_stored_and_can_be_run_again() {
    let dir = scratch();
    at(&dir, "from", &["send", "q", "--lines", "-"], "a\nb\nc\nd\n").ok();
    let whole = at(&dir, "from", &["export"], "").ok();
    let lines: Vec<_> = whole.lines().collect();
    let without = |gone: usize| {
        lines
            .iter()
            .enumerate()
            .filter(|(at, _)| *at != gone)
            .map(|(_, line)| format!("{line}\n"))
            .collect::<String>()
    };
    for (text, fault, stored) in [
        ("a,b\n".into(), "line 1: this is not an export", "imported nothing"),
        (without(0), "line 1: an export starts with", "imported nothing"),
        (without(1), "line 2: there is no queue", "imported nothing"),
        (
            whole.replace(r#""body":"b""#, r#""bdy":"b""#),
            "line 4: unknown field `message.bdy`; did you mean `body`?",
            "1 queue, 1 message from",
        ),
        (
            whole.replace(r#""body":"c""#, r#""body":"c","held":true"#),
            "line 5: `held`",
            "1 queue, 2 messages from",
        ),
    ] {
        let output = at(&dir, "to", &["import"], &text);
        assert!(output.err.contains(stored), "{}", output.err);
        output.fails(1, fault);
    }
    assert_eq!(at(&dir, "to", &["queue", "peek", "q"], "").ok().lines().count(), 2);
    at(&dir, "to", &["import"], &without(6)).fails(1, "cut short");
    at(&dir, "to", &["import"], &without(3))
        .fails(1, "written with 1 queue, 4 messages, but has 1 queue, 3 messages");
    at(&dir, "to", &["import"], &whole.repeat(2)).fails(1, "line 8: it follows");
    at(&dir, "to", &["import"], &format!("\u{feff}{}", whole.replace('\n', " \r\n\r\n"))).ok();
    assert_eq!(at(&dir, "to", &["export"], "").ok(), whole);
    assert_eq!(run(millpond(dir.path()).args(["check", "to"]), b"").status, 0);
}

#[test]
fn completions_name_the_commands() {
    let dir = scratch();
    let script = run(millpond(dir.path()).args(["completions", "bash"]), b"").ok();
    let ask = format!(
        "{script}\nCOMP_WORDS=(millpond queue red) COMP_CWORD=2; _millpond millpond red queue; echo $COMPREPLY"
    );
    assert_eq!(
        run(std::process::Command::new("bash").args(["-s"]), ask.as_bytes()).ok(),
        "redrive\n"
    );
}
