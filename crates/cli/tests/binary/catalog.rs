//! Keys, limits, `why`, schedules and schemas from the command line.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_schema_is_exact_and_names_a_mismatch_in_a_recursive_choice() {
    let server = Server::start_with(std::env::temp_dir(), &["--memory"], &[]);
    let send = |schema: &str, body: &str| {
        server.api("PUT /api/schemas/s", schema);
        server.cli(&["queue", "set", "q", "--schema", "s"]).ok();
        server.http("POST /api/queues/q/send", &[JSON], format!(r#"{{"json":{body}}}"#))
    };
    let digits = "12345678901234567890123456789";
    assert_eq!(send(&format!(r#"{{"const":{digits}0}}"#), &format!("{digits}1")).status, 400);
    assert_eq!(send(&format!(r#"{{"const":{digits}1}}"#), &format!("{digits}1")).status, 200);
    assert_eq!(send(r#"{"pattern":"^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$"}"#, r#""1.5""#).status, 200);

    let node =
        |op| json!({"type": "object", "properties": {"op": {"const": op}, "arg": {"$ref": "#"}}});
    let mut branches = ["not", "a", "b", "c", "d", "e", "f", "g"].map(node).to_vec();
    branches.push(json!({"type": "number"}));
    let body = format!(r#"{}"oops"{}"#, r#"{"op":"not","arg":"#.repeat(7), "}".repeat(7));
    let refusal = send(&json!({"oneOf": branches}).to_string(), &body);
    assert!(refusal.status == 400 && refusal.body.contains(&"/arg".repeat(7)), "{}", refusal.body);
}

#[test]
fn a_job_that_could_never_run_or_whose_delay_is_a_time_is_refused() {
    let database = millpond_testing::Database::new();
    let server = Server::start_with(std::env::temp_dir(), &["--postgres", &database.url], &[]);
    for command in
        [&["send", "q", "job"][..], &["schedule", "set", "s", "--cron", "@daily", "q", "job"]]
    {
        let with = |flags: &[&str]| server.cli(&[command, flags].concat());
        with(&["--delay", "3s", "--ttl", "1s"]).fails(1, "could never run");
        with(&["--delay", "1798000000"]).fails(2, "since 1970");
        with(&["--delay", "1798000000s"]).ok();
    }
    for (route, request) in [
        ("send", r#"{"body":"","delay":1798000000}"#),
        ("send", r#"{"body":"","delay":"1798000000000"}"#),
        ("nack", r#"{"ids":["a"],"delay":1798000000.5}"#),
    ] {
        let reply = server.http(&format!("POST /api/queues/q/{route}"), &[JSON], request);
        assert!(reply.status == 400 && reply.body.contains("since 1970"), "{}", reply.body);
    }
    let send = |options| {
        millpond_testing::psql(
            &database.url,
            &[&format!("select millpond.send('q', 'job'::text, {options})")],
        )
    };
    for (options, naming) in [
        ("delay => '3s', ttl => '1s'", "could never run"),
        ("deliver_at => now() + '1 day', ttl => '1 hour'", "could never run"),
        ("delay => '1798000000'", "since 1970"),
    ] {
        assert!(send(options).unwrap_err().contains(naming), "{options}");
    }
    send("delay => '50 years', ttl => '51 years'").unwrap();
}

#[test]
fn a_cron_line_runs_when_it_would_in_a_crontab_or_is_refused() {
    let server = Server::start_with(std::env::temp_dir(), &["--memory"], &[]);
    let preview = |cron| {
        let request = json!({"cron": cron, "after": "2027-01-01T00:00:00Z", "count": 1});
        server.http("POST /api/preview-schedule", &[JSON], request.to_string())
    };
    for (cron, day) in [("0 0 */2 * 1", "2027-01-11"), ("0 0 1-7 * */7", "2027-01-03")] {
        assert_eq!(&preview(cron).json()["next_runs"][0].as_str().unwrap()[..10], day, "{cron}");
    }
    assert_eq!(["0 15 10 ? * 6L", "*/90 * * * *"].map(|cron| preview(cron).status), [400, 400]);
}

#[test]
fn schedules_and_schemas_have_limits_on_their_number() {
    let limits = [("MILLPOND_MAX_SCHEDULES", "1"), ("MILLPOND_MAX_SCHEMA_VERSIONS", "1")];
    let server = Server::start_with(std::env::temp_dir(), &["--memory"], &limits);
    let schedule = r#"{"cron":"@daily","queue":"q","message":{"body":""}}"#;
    for (kind, request) in [("schedules", schedule), ("schemas", "{}")] {
        let put = |name| server.http(&format!("PUT /api/{kind}/{name}"), &[JSON], request).status;
        assert_eq!(["a", "b"].map(put), [200, 413], "{kind}");
    }
}

#[test]
fn why_answers_for_every_state_and_keeps_text_as_text() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.cli(&["queue", "set", "q", "--keep-finished", "1h"]).ok();
    server.cli(&["send", "q", "", "--id", "one"]).ok();
    assert!(server.cli(&["why", "q", "one"]).ok().starts_with("no worker is receiving"));
    server.cli(&["receive", "q"]).ok();
    assert!(server.cli(&["why", "q", "one"]).ok().starts_with("it is running: attempt 1"));
    server.api("POST /api/queues/q/nack", r#"{"ids":["one"],"error":"\u001b[2Jboom","dead":true}"#);
    let dead = server.cli(&["why", "q", "one"]).ok();
    assert!(dead.starts_with("it is dead after 1 attempt") && !dead.contains('\u{1b}'), "{dead}");
    server.cli(&["cancel", "q", "one"]).ok();
    assert_eq!(server.cli(&["why", "q", "one"]).ok(), "it is canceled\n");
    server.cli(&["why", "q", "two"]).fails(1, "keep_finished");
    server.cli(&["queue", "set", "q", "--rate", "100"]).fails(2, "100/1m");
}

#[test]
fn a_schedule_has_the_documented_shape_and_runs_once_after_a_kill() {
    miss_three_ticks(&[]);
    miss_three_ticks(&["--postgres", &millpond_testing::Database::new().url]);
}

/// Keeps a server down while three runs of a schedule fall due, and checks that it catches up with
/// at most one more.
fn miss_three_ticks(flags: &[&str]) {
    let dir = scratch();
    let server = Server::start_with(&dir, flags, &[]);
    let request = r#"{"cron":"* * * * * *","queue":"q","message":{"json":[1]},"paused":true}"#;
    let expected = json!({
        "name": "s", "cron": "* * * * * *", "timezone": "UTC", "queue": "q", "paused": true,
        "message": {"body": "[1]", "content_type": "application/json"},
        "max_runs": null, "runs": 0, "next_runs": [], "history": [], "last_error": null,
        "overlap": "allow", "skipped": 0,
    });
    assert_eq!(server.api("PUT /api/schedules/s", request), expected);
    let coming = server.api("POST /api/schedules/s/resume", "{}")["next_runs"].take();
    drop(server);

    // There is no event to wait for: the point is that nothing runs while three ticks pass.
    let fourth: millpond::Timestamp = coming[3].as_str().unwrap().parse().unwrap();
    std::thread::sleep(fourth.since(std::time::SystemTime::now().into()));
    let server = Server::start_with(&dir, flags, &[]);
    server.api("POST /api/queues/q/receive", r#"{"wait":30}"#);
    let paused = server.api("POST /api/schedules/s/pause", "{}");
    let history = paused["history"].as_array().unwrap();
    let while_down = |run: &&serde_json::Value| [1, 2].iter().any(|at| run["due_at"] == coming[at]);
    assert!(history.iter().filter(while_down).count() <= 1, "{paused}");
    assert_eq!(history.last().unwrap()["due_at"], coming[0]);
    let listed = server.api("GET /api/queues/q/messages", "");
    assert_eq!(listed["messages"].as_array().unwrap().len(), history.len());
}

#[test]
fn calendars_and_schemas_are_read_as_people_save_them() {
    let dir = scratch();
    let server = Server::start(&dir);
    let calendar = "\u{feff}{\"rules\": [\r\n\r\n{\"every\": \"Year\", \"on\": \"DEC 25\"}]}\r\n";
    let preview = ["schedule", "preview", "--calendar", "-", "--count", "1"];
    let after = ["--after", "2027-01-01T00:00:00Z", "--url", "no/such/directory"];
    let shown = server.cli_with(&[&preview[..], &after].concat(), calendar.as_bytes()).ok();
    assert_eq!(shown, "Sat 2027-12-25 00:00:00 +00:00\n");

    let set = ["schema", "set", "s", "-"];
    assert_eq!(
        server.cli_with(&set, "\u{feff}{\r\n\"type\":\"null\"}\r\n".as_bytes()).ok(),
        "s@1\n"
    );
    assert_eq!(server.cli(&["schema", "list", "--json"]).ok().lines().count(), 1);
    assert_eq!(server.cli_with(&set, b"\xff\xfe{\0}\0").ok(), "s@2\n");
    server.cli_with(&set, b"{\"title\":\"\xe9\"}").fails(1, "save the file as UTF-8");
    server.cli(&["schema", "set", "s", "missing.json"]).fails(1, "cannot read missing.json");
}
