//! Topics from a shell, and `check`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::*;

fn check(dir: &Path, flags: &[&str]) -> Output {
    run(millpond(dir).args(["check", "millpond-data"]).args(flags), b"")
}

/// Flips a bit in the first `text` of a log.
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
    let server = Server::start_with(&dir, &[], &[("MILLPOND_DEFAULTS__RETAIN_FOR", "1d")]);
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
    let message = json!({"offset": 0, "body": "a", "content_type": null, "headers": {}});
    assert_eq!(polled, json!({"messages": [message], "skipped": 0}));

    let group = json!({"name": "g", "cursor": 2, "lag": 1});
    assert_eq!(server.api("POST /api/topics/t/groups/g/seek", r#"{"to":2}"#), group);
    let expected = json!({
        "name": "t", "retain_for": "1d", "retain_bytes": 1024,
        "start_offset": 0, "end_offset": 3, "groups": [group],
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
    cli(&server, "topic delete t --group g");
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
    let (mut server, data) = (Server::start(&dir), dir.path().join("millpond-data"));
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
    let (mut server, journal) = (Server::start(&dir), dir.path().join("millpond-data/journal"));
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

/// Finding a topic's oldest message ran into the damage, and every call needed it.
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
