//! Results, progress and bundles, as each front end translates them.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::frames::Client;
use crate::harness::*;

#[test]
fn a_fan_in_runs_from_a_shell() {
    let dir = scratch();
    let server = Server::start(&dir);
    let cli = |line: &str| server.cli(&line.split(' ').collect::<Vec<_>>());
    let json = |line: &str| -> Value {
        serde_json::from_str(&cli(&format!("{line} --json")).ok()).unwrap()
    };
    let receipt =
        || json("receive parts sums")["messages"][0]["receipt"].as_str().unwrap().to_owned();
    cli("send parts 1 --id one --bundle b").ok();
    cli("send sums all --id sum --after b").ok();

    cli(&format!("nack parts {} --error boom --dead", receipt())).ok();
    let detail = json("job show sums sum")["waiting"]["detail"].to_string();
    assert!(detail.contains("one"), "{detail}");
    cli("job retry sums sum").fails(1, "waits for a bundle");
    cli("job retry parts one").ok();
    let second = receipt();
    cli(&format!("extend parts {second} --progress 50")).ok();
    assert_eq!(json("job show parts one")["progress"], 50);
    cli(&format!("ack parts {second} --result 7")).ok();
    assert_eq!(json("bundle show b")["counts"]["done"], 1);
    assert!(cli("bundle results b").ok().contains('7'));

    cli(&format!("ack sums {} --result [7]", receipt())).ok();
    assert_eq!(json("job wait sums sum")["result"], json!([7]));
}

#[test]
fn a_dead_letter_is_pointed_to_and_its_directory_passes_a_check() {
    let dir = scratch();
    let cli =
        |line: &str| run(millpond(dir.path()).args(line.split(' ')).args(["--url", "./data"]), b"");
    cli("queue set q --dead-letter-queue failed").ok();
    cli("send q x --id one").ok();
    let receipt = cli("receive q").ok().split('\t').nth(1).unwrap().to_owned();
    cli(&format!("nack q {receipt} --dead")).ok();
    cli("job retry q one").fails(1, "moved to its dead-letter queue failed");
    run(millpond(dir.path()).args(["check", "data"]), b"").ok();
}

#[test]
fn a_wait_for_a_job_outlasts_a_restart_of_the_server() {
    let dir = scratch();
    let port = millpond_testing::free_port().to_string();
    let start = || Server::spawn(millpond(dir.path()).args(["serve", "--http", &port]));
    let server = start();
    let mut waiter = millpond(dir.path());
    waiter.args(["send", "q", "x", "--wait", "--url", &server.url()]);
    let mut waiter = waiter.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let job = server.api("POST /api/queues/q/receive", r#"{"wait":30,"lease":"1h"}"#);
    // Only a wait that has begun shows that the sender has had its answer.
    eventually("the wait begins", || server.metric("millpond_waiting_receivers") == Some(1.0));
    drop(server);
    let mut notes = BufReader::new(waiter.stderr.take().unwrap()).lines();
    assert!(notes.next().unwrap().unwrap().contains("still waiting"));

    let server = start();
    let receipt = job["messages"][0]["receipt"].as_str().unwrap();
    server.cli(&["ack", "q", receipt, "--result", "7"]).ok();
    let output = waiter.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"7\n"[..]));
}

#[test]
fn stomp_headers_tie_jobs_together_and_carry_a_result() {
    let dir = scratch();
    let server = Server::start(&dir);
    let mut client = Client::stomp(&server);
    client.send("destination:/queue/q\nbundle:b\ntimeout:1h\nbackoff:1s,2s", "member");
    for version in ["old", "new"] {
        client.send("destination:/queue/other\nkey:k\nreplace:true", version);
    }
    client.send("destination:/queue/q\nafter:b", "follower");
    client.call("SUBSCRIBE\nid:0\ndestination:/queue/q\nack:client-individual");
    let member = client.message();
    assert_eq!((&member["x-bundle"], member.get("timeout")), ("b", None));
    assert_eq!(server.api("GET /api/queues/q", "")["counts"]["scheduled"], 1);
    client.write(format!("ACK\nid:{}\nresult:[1]\n\n\0", &member["ack"]));
    assert_eq!(client.message().text(), "follower");
    let results = server.api("GET /api/bundles/b/results", "").to_string();
    assert!(results.contains(r#""result":[1]"#), "{results}");
    let left = server.api("POST /api/queues/other/receive", r#"{"max":9}"#)["messages"].take();
    assert_eq!((&left[0]["body"], &left[1]), (&json!("new"), &Value::Null));
}
