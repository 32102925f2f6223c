//! Checks that no job is dropped, made dead or repeated for nothing. The conformance suite tests
//! the rules; these are the same cases as a user of the HTTP API meets them.

use millpond_testing::Database;
use serde_json::{Value, json};

use crate::harness::*;

fn on_each_engine(story: impl Fn(&Server)) {
    let dir = scratch();
    let database = Database::new();
    for flags in [&[][..], &["--postgres", &database.url]] {
        let server = Server::start_with(&dir, flags, &[]);
        eventually("it is ready", || server.http("GET /readyz", &[], "").status == 200);
        story(&server);
    }
}

fn call(server: &Server, verb: &str, request: Value) -> Value {
    server.api(&format!("POST /api/queues/q/{verb}"), &request.to_string())
}

fn receive(server: &Server, max: usize, lease: &str) -> Vec<Value> {
    let reply = call(server, "receive", json!({"max": max, "lease": lease, "wait": "30s"}));
    reply["messages"].as_array().unwrap().clone()
}

/// Sends a job, and makes it dead with `error`.
fn kill(server: &Server, job: Value, error: &str) {
    call(server, "send", job);
    let receipt = &receive(server, 1, "1h")[0]["receipt"];
    call(server, "nack", json!({"receipts": [receipt], "error": error, "dead": true}));
}

/// Returns the queue's counts of ready, leased and dead jobs.
fn counts(server: &Server) -> [u64; 3] {
    let counts = &server.api("GET /api/queues/q", "")["counts"];
    ["ready", "leased", "dead"].map(|state| counts[state].as_u64().unwrap())
}

#[test]
fn an_idempotency_key_answers_only_the_request_that_it_came_with() {
    on_each_engine(|server| {
        let send = |queue: &str, span: u8, body: &str| {
            let trace = format!("traceparent: 00-{}-{span:016x}-01", "a".repeat(32));
            let headers = [JSON, "Idempotency-Key: order-42", &trace];
            server.http(&format!("POST /api/queues/{queue}/send"), &headers, body)
        };
        let first = send("mail", 1, r#"{"id":"a","body":"receipt"}"#);
        let other = send("ship", 2, r#"{"id":"b","body":"ship it"}"#);
        assert_eq!(
            (other.status, &other.json()["error"]["code"]),
            (422, &json!("idempotency_mismatch"))
        );
        assert_eq!(server.http("GET /api/queues/ship", &[], "").status, 404);
        assert_eq!(send("mail", 3, r#"{"body": "receipt", "id": "a"}"#).body, first.body);
    });
}

#[test]
fn an_old_id_swallows_no_new_job() {
    on_each_engine(|server| {
        server.cli(&["send", "q", "a", "--id", "Z", "--delay", "1h"]).ok();
        server.cli(&["cancel", "q", "Z"]).ok();
        server.cli(&["send", "q", "b", "--id", "Z"]).ok();
        assert_eq!(counts(server), [1, 0, 0]);
        receive(server, 1, "1h");

        server.api("PUT /api/queues/q", r#"{"dedupe_window":0}"#);
        kill(server, json!({"id": "Y", "body": "old"}), "boom");
        call(server, "send", json!({"id": "Y", "body": "new"}));
        assert_eq!(counts(server), [1, 1, 1]);
    });
}

#[test]
fn a_job_that_hangs_a_batch_is_the_only_one_to_die() {
    on_each_engine(|server| {
        server.api("PUT /api/queues/q", r#"{"max_attempts":2,"backoff":{"min":0,"max":0}}"#);
        let jobs = (0..100).map(|n| json!({"body": if n == 0 { "bad" } else { "good" }}));
        call(server, "send", json!({"messages": jobs.collect::<Vec<_>>()}));
        while counts(server)[0] > 0 {
            let jobs = receive(server, 64, "1h");
            let receipts: Vec<_> = jobs.iter().map(|job| &job["receipt"]).collect();
            match jobs.iter().any(|job| job["body"] == "bad") {
                true => call(server, "extend", json!({"receipts": receipts, "lease": "1ms"})),
                false => call(server, "ack", json!({"receipts": receipts})),
            };
            eventually("the leases are over", || counts(server)[1] == 0);
        }
        assert_eq!(counts(server), [0, 0, 1]);
    });
}

#[test]
fn a_late_ack_finishes_a_job_that_the_lapse_made_dead() {
    on_each_engine(|server| {
        call(server, "send", json!({"body": "job", "max_attempts": 1}));
        let job = receive(server, 1, "1ms").remove(0);
        eventually("the lease is over", || counts(server) == [0, 0, 1]);
        let receipt = job["receipt"].as_str().unwrap();
        server.cli(&["ack", "q", receipt]).fails(1, "the lease was over");
        assert_eq!(server.cli(&["ack", "q", receipt, "--late"]).ok(), "ok\n");
        assert_eq!(counts(server), [0; 3]);
    });
}

#[test]
fn long_tracebacks_are_told_apart_by_their_last_lines() {
    on_each_engine(|server| {
        let frames = "  File \"shop.py\", line 1, in charge\n    charge()\n".repeat(200);
        for cause in ["KeyError: 'sku'", "OSError: disk"] {
            kill(server, json!({"body": "job"}), &format!("Traceback:\n{frames}{cause}\n"));
        }
        assert_eq!(
            server.api("GET /api/queues/q/errors", "")["errors"],
            json!([{"error": "KeyError: 'sku'", "count": 1}, {"error": "OSError: disk", "count": 1}])
        );
        assert_eq!(
            server.api("GET /api/queues/q/messages", "")["messages"][1]["cause"],
            "OSError: disk"
        );
    });
}

#[cfg(target_os = "linux")]
#[test]
fn errors_stay_on_disk_through_a_restart() {
    let anonymous_mib = |server: &Server| -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
    };
    let dir = scratch();
    let error = "e".repeat(4096);
    let mut server = Server::start(&dir);
    for _ in 0..30 {
        call(&server, "send", json!({"messages": vec![json!({"body": ""}); 1000]}));
        let receipts: Vec<_> =
            receive(&server, 1000, "1h").iter().map(|job| job["receipt"].clone()).collect();
        call(&server, "nack", json!({"receipts": receipts, "error": error, "dead": true}));
    }
    server.terminate();
    let server = Server::start(&dir);
    // The errors come to 117 MiB.
    assert!(anonymous_mib(&server) < 60, "{} MiB", anonymous_mib(&server));
    assert_eq!(
        server.api("GET /api/queues/q/errors", "")["errors"],
        json!([{"error": error, "count": 30_000}])
    );
}
