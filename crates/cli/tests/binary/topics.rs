//! Topics over HTTP and from a shell, and the `check` command.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::*;

fn check(dir: &Path, flags: &[&str]) -> Output {
    run(millpond(dir).args(["check", "millpond-data"]).args(flags), b"")
}

/// Flips a bit where `text` first occurs in a log's first segment.
fn damage(log: &Path, text: &str) {
    let path = log.join("0000000001.seg");
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn replies_have_the_documented_shapes() {
    let dir = scratch();
    let defaults =
        [("MILLPOND_DEFAULTS__RETAIN_FOR", "1d"), ("MILLPOND_DEFAULTS__DROP_UNREAD", "true")];
    let server = Server::start_with(&dir, &[], &defaults);
    assert_eq!(
        server.api("POST /api/topics/t/publish", r#"{"body":"a"}"#),
        json!({"offsets": [0]})
    );
    let batch = r#"{"messages":[{"json":1},{"body_base64":"/w=="}]}"#;
    assert_eq!(server.api("POST /api/topics/t/publish", batch), json!({"offsets": [1, 2]}));

    let mut polled = server.api("POST /api/topics/t/groups/g/poll", r#"{"max":1}"#);
    for varying in ["created_at", "receipt"] {
        assert!(
            polled["messages"][0].as_object_mut().unwrap().remove(varying).unwrap().is_string()
        );
    }
    let message =
        json!({"offset": 0, "attempt": 1, "body": "a", "content_type": null, "headers": {}});
    assert_eq!(polled, json!({"messages": [message], "skipped": 0}));

    let group = json!({
        "name": "g", "cursor": 2, "lag": 1, "skipped": 0, "overdue": 0, "stuck": null,
        "max_attempts": -1, "backoff": {"min": "0s", "max": "3s"}, "dead_letter_queue": "t.g.dead",
    });
    assert_eq!(server.api("POST /api/topics/t/groups/g/seek", r#"{"to":2}"#), group);
    let expected = json!({
        "name": "t", "retain_for": "1d", "retain_bytes": 1024, "drop_unread": true,
        "start_offset": 0, "end_offset": 3, "fault": null, "groups": [group],
    });
    assert_eq!(server.api("PUT /api/topics/t", r#"{"retain_bytes":"1KiB"}"#), expected);
    for (body, naming) in
        [(r#"{"to":-1}"#, "not a place"), (r#"{"to":"soon"}"#, "not a place"), ("{}", "`to`")]
    {
        let reply = server.http("POST /api/topics/t/groups/g/seek", &[JSON], body);
        assert!(reply.status == 400 && reply.body.contains(naming), "{}", reply.body);
    }
}

#[test]
fn publish_tail_and_topic_work_and_a_group_outlives_a_kill() {
    let dir = scratch();
    let mut server = Server::start(&dir);
    let cli = |server: &Server, line: &str| server.cli(&line.split(' ').collect::<Vec<_>>()).ok();
    assert_eq!(cli(&server, "publish t zero"), "0\n");
    assert_eq!(
        server.cli_with(&["publish", "t", "--lines", "-"], b"one\r\ntwo\n").ok(),
        "published 2 messages\n"
    );
    assert_eq!(cli(&server, "tail t --from 1 --until-end"), "1\tone\n2\ttwo\n");
    assert_eq!(cli(&server, "tail t --until-end"), "");
    assert_eq!(cli(&server, "tail t --group g --max 1"), "0\tzero\n");
    server.api("POST /api/topics/t/groups/g/poll", "{}");
    drop(server);

    server = Server::start(&dir);
    assert_eq!(cli(&server, "topic list"), "t\t0\t3\t1\t2\n");
    let mut tail = millpond(dir.path());
    tail.args(["tail", "t", "--group", "g", "--max", "3", "--json", "--url", &server.url()]);
    let mut tail = tail.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    let mut bodies =
        lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()["body"].take());
    assert_eq!([bodies.next().unwrap(), bodies.next().unwrap()], ["one", "two"]);
    cli(&server, "publish t live");
    assert_eq!(bodies.next().unwrap(), "live");
    assert!(tail.wait().unwrap().success());

    assert_eq!(cli(&server, "topic seek t g start"), "g\t0\t4\n");
    assert!(cli(&server, "topic set t --retain-for forever").contains("retain_for\tforever\n"));
    assert!(cli(&server, "topic set t --drop-unread").contains("drop_unread\ttrue\n"));
    cli(&server, "topic group t g --max-attempts 5 --backoff-max 1m --dead-letter-queue q");
    let shown = cli(&server, "topic group t g");
    for row in ["max_attempts\t5\n", "backoff.max\t1m\n", "dead_letter_queue\tq\n"] {
        assert!(shown.contains(row), "{shown}");
    }
    cli(&server, "topic delete t --group g");
    server.cli(&["topic", "group", "t", "g"]).fails(1, "no group");
    cli(&server, "topic delete t");
    server.cli(&["topic", "show", "t"]).fails(1, "no topic");
}

#[cfg(target_os = "linux")]
#[test]
fn a_thousand_idle_topics_take_little_disk_and_no_threads() {
    use std::os::unix::fs::MetadataExt;
    fn disk_use(path: &Path) -> u64 {
        let inside =
            fs::read_dir(path).into_iter().flatten().map(|entry| disk_use(&entry.unwrap().path()));
        fs::metadata(path).unwrap().blocks() * 512 + inside.sum::<u64>()
    }
    let dir = scratch();
    let server = Server::start(&dir);
    let threads = |server: &Server| {
        fs::read_dir(format!("/proc/{}/task", server.child.id())).unwrap().count()
    };
    let before = threads(&server);
    for topic in 0..1000 {
        server.api(&format!("POST /api/topics/{topic}/publish"), r#"{"body":"hello"}"#);
    }
    assert!(threads(&server) < before + 20 && disk_use(dir.path()) < 50 << 20);
    drop(server);
    let server = Server::start(&dir);
    assert_eq!(
        server.api("GET /api/topics?limit=2000", "")["topics"].as_array().unwrap().len(),
        1000
    );
}

#[test]
fn check_finds_damage_and_repair_saves_the_rest() {
    let dir = scratch();
    let mut server = Server::start(&dir);
    let data = dir.path().join("millpond-data");
    for command in ["send", "publish"] {
        server.cli_with(&[command, "name", "--lines", "-"], b"first\nsecond\nthird\n").ok();
    }
    server.cli(&["publish", "lost", "x"]).ok();
    check(dir.path(), &[]).fails(1, "in use");
    server.terminate();
    assert!(check(dir.path(), &[]).ok().contains("topic \"name\": ok, 3 messages intact"));

    damage(&data.join("journal"), "second");
    damage(&data.join("topics/0"), "second");
    fs::remove_dir_all(data.join("topics/1")).unwrap();
    let damaged = fs::read(data.join("journal/0000000001.seg")).unwrap();
    let found = check(dir.path(), &[]);
    assert!(found.out.contains("a repair would drop 1 message, at offset 1"), "{}", found.out);
    found.fails(1, "--repair");
    let repaired = check(dir.path(), &["--repair"]).ok();
    assert!(
        repaired.contains("dropped 1 record") && repaired.contains("directory is missing"),
        "{repaired}"
    );
    assert_eq!(fs::read(data.join("journal.damaged-1/0000000001.seg")).unwrap(), damaged);
    check(dir.path(), &[]).ok();

    let server = Server::start(&dir);
    let jobs = server.cli(&["receive", "name", "--max", "5"]).ok();
    assert!(jobs.lines().map(|line| line.rsplit('\t').next().unwrap()).eq(["first", "third"]));
    for flags in [["--group", "g"], ["--from", "start"]] {
        let tail = server.cli(&[&["tail", "name", "--until-end"], &flags[..]].concat());
        assert!(tail.err.contains("skipped 1 message"));
        assert_eq!(tail.ok(), "0\tfirst\n2\tthird\n");
    }
    assert_eq!(server.api("GET /api/topics/name/groups/g", "")["lag"], 0);
}

#[test]
fn a_queue_or_topic_whose_name_was_lost_keeps_its_messages() {
    let dir = scratch();
    let mut server = Server::start(&dir);
    let journal = dir.path().join("millpond-data/journal");
    server.cli(&["send", "my-queue", "job"]).ok();
    server.cli(&["publish", "my-topic", "event"]).ok();
    server.terminate();
    damage(&journal, "my-queue");
    damage(&journal, "my-topic");
    check(dir.path(), &["--repair"]).ok();

    let server = Server::start(&dir);
    assert!(server.cli(&["receive", "recovered-0"]).ok().ends_with("job\n"));
    assert_eq!(
        server.cli(&["tail", "recovered-0", "--from", "start", "--until-end"]).ok(),
        "0\tevent\n"
    );
}

/// Every call on a topic needs the offset of its oldest message, so finding that must not fail on
/// damage.
#[test]
fn damage_in_an_old_message_stops_only_those_who_read_it() {
    let dir = scratch();
    let mut server = Server::start(&dir);
    server.cli(&["publish", "t", "oldest"]).ok();
    server.cli_with(&["publish", "t", "--lines", "-"], "later\n".repeat(5000).as_bytes()).ok();
    server.cli(&["publish", "t", &"x".repeat(100_000)]).ok();
    server.terminate();
    damage(&dir.path().join("millpond-data/topics/0"), "oldest");

    let server = Server::start(&dir);
    server.cli(&["tail", "t", "--from", "start", "--until-end"]).fails(1, "damaged at byte offset");
    assert_eq!(server.cli(&["tail", "t", "--from", "4000", "--max", "1"]).ok(), "4000\tlater\n");
    assert_eq!(server.cli(&["topic", "list"]).ok(), "t\t0\t5002\t0\t0\n");
    server.cli(&["topic", "delete", "t"]).ok();
}

#[cfg(target_os = "linux")]
#[test]
fn a_topic_whose_write_has_failed_says_so_wherever_an_operator_looks() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let dir = scratch();
    // With this signal ignored, a write past the limit on a file's size fails.
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", r#"trap '' XFSZ && exec "$0" serve --http 0 --stomp 0"#]);
    let server = Server::spawn(shell.arg(millpond(dir.path()).get_program()).current_dir(&dir));
    let large = json!({"body": "x".repeat(1 << 20)});
    server.api("POST /api/topics/t/publish", &json!({"messages": [large, large]}).to_string());
    let limit = Rlimit { current: Some(1 << 20), maximum: None };
    prlimit(Some(Pid::from_child(&server.child)), Resource::Fsize, limit).unwrap();
    server.cli(&["publish", "t", "lost"]).fails(1, "too large");

    let ready = server.http("GET /readyz", &[], "");
    assert!(ready.status >= 500 && ready.body.contains(r#"topic \"t\""#), "{}", ready.body);
    for path in ["vitals", "topics/t"] {
        let fault = server.api(&format!("GET /api/{path}"), "")["fault"].to_string();
        assert!(fault.contains("too large"), "{path}: {fault}");
    }
    assert_eq!(server.metric(r#"millpond_topic_failed{topic="t"}"#), Some(1.0));
    server.api("DELETE /api/topics/t", "");
    server.api("GET /readyz", "");
}

#[test]
fn a_reader_that_is_away_loses_nothing_and_is_named_in_the_log_and_the_metrics() {
    let database = millpond_testing::Database::new();
    for flags in [vec![], vec!["--postgres", &database.url]] {
        let dir = scratch();
        let mut command = millpond(dir.path());
        command.args(["serve", "--http", "0"]).args(flags).stderr(std::process::Stdio::piped());
        let server = Server::spawn(&mut command);
        server.api("POST /api/topics/t/groups/away/poll", "{}");
        server.api("PUT /api/topics/t", r#"{"retain_for":"10ms"}"#);
        server.cli_with(&["publish", "t", "--lines", "-"], b"a\nb\n").ok();
        let from_now = "GET /api/topics/t/messages?from=end&wait=20ms";
        server.api(from_now, "");
        assert_eq!(server.api("GET /api/topics/t/groups/away", "")["lag"], 2);
        assert_eq!(server.metric(r#"millpond_group_overdue{topic="t",group="away"}"#), Some(2.0));
        let log = server.log.lock().unwrap();
        while !log.recv_timeout(TEST_TIMEOUT).unwrap().contains(r#"group "away" keeps 2 messages"#)
        {
        }
        assert_eq!(
            server.cli(&["tail", "t", "--group", "away", "--until-end"]).ok(),
            "0\ta\n1\tb\n"
        );
    }
}
