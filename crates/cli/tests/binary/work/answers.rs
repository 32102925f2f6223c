//! How a command gets its job's body as an argument, and answers with a result or an exit status.

use serde_json::{Value, json};

use super::*;

/// Sends each body as a job with that number as its id, from 0, and works through the queue.
fn work_on(server: &Server, bodies: &[&[u8]], arguments: &[&str]) -> Output {
    for (id, body) in bodies.iter().enumerate() {
        server.cli_with(&["send", "q", "--id", &id.to_string()], body).ok();
    }
    let mut command = millpond(&std::env::temp_dir());
    command.env("PATH", std::env::var("PATH").unwrap()).env("MILLPOND_URL", server.url());
    run(command.args(["work", "q", "--until-empty"]).args(arguments), b"")
}

fn job(server: &Server, id: usize) -> Value {
    server.api(&format!("GET /api/queues/q/messages/{id}"), "")
}

#[track_caller]
fn assert_died_at_once(server: &Server, id: usize, naming: &str) {
    let job = job(server, id);
    assert_eq!((&job["state"], &job["attempt"]), (&json!("dead"), &json!(1)));
    assert!(job["last_error"].as_str().unwrap().contains(naming), "{job}");
}

#[test]
fn a_body_fills_the_placeholders_and_one_that_cannot_is_dead() {
    let dir = scratch();
    let server = Server::start(&dir);
    let script = ["--", "sh", "-c", r#"echo "$1|$2|{/}|{{}}|$(cat)""#, "sh", "{}", "{#}"];
    let bodies: [&[u8]; 4] = [b"a b/c.log\n", b"a\0b", &[b'a'; 100_001], b"a;b"];
    let output = work_on(&server, &bodies, &script);
    assert_eq!(output.out, "a b/c.log|0|c.log|{}|a b/c.log\n");
    output.fails(1, "3 jobs died");
    assert_died_at_once(&server, 1, "a NUL byte");
    assert_died_at_once(&server, 2, "over 100000 bytes");
    assert_died_at_once(&server, 3, "the shell could read as code");
}

#[test]
fn standard_output_can_be_the_result() {
    let dir = scratch();
    let server = Server::start(&dir);
    let bodies: [&[u8]; 4] = [b"42\n", b"", b"\xff", &[b'"'; 600_000]];
    assert_eq!(work_on(&server, &bodies, &["--result", "text", "--", "cat"]).out, "");
    assert_eq!(
        [job(&server, 0)["result"].take(), job(&server, 1)["result"].take()],
        [json!("42"), Value::Null]
    );
    assert_died_at_once(&server, 2, "not UTF-8");
    assert_died_at_once(&server, 3, "the limit is");

    let dir = scratch();
    let server = Server::start(&dir);
    let bodies: [&[u8]; 3] = [b"echo '[\n123456789012345678901]'", b"echo plain", b"seq 500000"];
    work_on(&server, &bodies, &["--result", "json", "--", "sh"]).fails(1, "2 jobs died");
    assert_eq!(server.cli(&["job", "wait", "q", "0"]).ok(), "[ 123456789012345678901]\n");
    assert_died_at_once(&server, 1, "not valid JSON");
    assert_died_at_once(&server, 2, "over 1 MiB");
}

#[test]
fn exit_status_65_is_dead_at_once_and_75_runs_again_with_no_attempt_used() {
    let dir = scratch();
    let server = Server::start(&dir);
    let once = format!("mkdir '{}/once' 2>/dev/null && exit 75; exit 0", dir.path().display());
    let bodies = ["echo hopeless >&2; exit 65".as_bytes(), once.as_bytes()];
    let output = work_on(&server, &bodies, &["--snooze", "300ms", "--", "sh"]);
    assert!(
        output.err.contains("job 1 exited with 75; it will run again in 300ms"),
        "{}",
        output.err
    );
    output.fails(1, "1 job done");
    assert_died_at_once(&server, 0, "hopeless");
    assert_eq!(
        (job(&server, 1)["state"].take(), job(&server, 1)["attempt"].take()),
        (json!("done"), json!(1))
    );
}
