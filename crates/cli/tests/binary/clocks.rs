//! What a server does and logs when its clock was ahead and has been put right. The conformance
//! suite tests each rule.

use std::process::Stdio;
use std::time::{Duration, SystemTime};

use millpond::Timestamp;
use serde_json::{Value, json};

use crate::harness::*;

/// The two rate settings. Each is also the name of the queue that has that setting.
const RATES: [&str; 2] = ["rate", "key_rate"];

const DAY: Duration = Duration::from_hours(24);

fn is_after_tomorrow(time: &Value) -> Option<bool> {
    Some(time.as_str()?.parse::<Timestamp>().unwrap() > (SystemTime::now() + DAY).into())
}

/// Waits until the server has logged each of `warnings`, in any order.
fn wait_for_warnings(server: &Server, mut warnings: Vec<&str>) {
    let log = server.log.lock().unwrap();
    while !warnings.is_empty() {
        let line = log.recv_timeout(TEST_TIMEOUT).unwrap();
        warnings.retain(|warning| !line.contains(warning));
    }
}

/// Checks that rates and schedules go on after the clock is put right, and that the server warns.
/// `set_clock` sets the clock of the servers from `start` that many days ahead.
fn goes_on_and_warns(start: impl Fn() -> Server, set_clock: impl Fn(i64)) {
    let mut server = start();
    server
        .api("PUT /api/schedules/s", r#"{"cron":"* * * * * *","queue":"q","message":{"body":""}}"#);
    let has_run = |server: &Server, is_ahead: bool| {
        let schedule = server.api("GET /api/schedules/s", "");
        is_after_tomorrow(&schedule["history"][0]["sent_at"]) == Some(is_ahead)
    };
    let deliver = |server: &Server, queue: &str| {
        let call =
            |verb: &str, body: &str| server.api(&format!("POST /api/queues/{queue}/{verb}"), body);
        let job = &call("receive", r#"{"wait":30}"#)["messages"][0];
        assert!(job.is_object(), "queue {queue} stands still");
        call("ack", &json!({"receipts": [job["receipt"]]}).to_string());
    };
    for setting in RATES {
        server.api(&format!("PUT /api/queues/{setting}"), &json!({setting: "1/1s"}).to_string());
        let jobs = json!({"messages": vec![json!({"body": "", "key": "k"}); 4]});
        server.api(&format!("POST /api/queues/{setting}/send"), &jobs.to_string());
    }
    for restarts in [false, true] {
        set_clock(365);
        eventually("it runs a year ahead", || has_run(&server, true));
        for queue in RATES {
            deliver(&server, queue);
        }
        server.api("POST /api/queues/waits/send", r#"{"body":"","delay":"1h"}"#);
        if restarts {
            server.terminate();
        }
        set_clock(0);
        if restarts {
            server = start();
        }
        for queue in RATES {
            deliver(&server, queue);
        }
        eventually("it runs in the present", || has_run(&server, false));
        wait_for_warnings(
            &server,
            vec!["1 of the schedules", "count their last deliveries", "backoffs begin again"],
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_server_on_a_directory_goes_on_and_warns() {
    let dir = scratch();
    let clock = FakeClock::new(dir.path());
    let start = || {
        let mut command = millpond(dir.path());
        clock.give_to(&mut command);
        Server::spawn(command.args(["serve", "--http", "0"]).stderr(Stdio::piped()))
    };
    goes_on_and_warns(start, |days| clock.set_ahead_by(days * 86_400));
}

#[test]
fn a_server_on_postgres_goes_on_and_warns() {
    let dir = scratch();
    let database = millpond_testing::Database::new();
    let start = || {
        let arguments = ["serve", "--http", "0", "--postgres", &database.url];
        Server::spawn(millpond(dir.path()).args(arguments).stderr(Stdio::piped()))
    };
    run(millpond(dir.path()).args(["migrate", "--url", &database.url]), b"").ok();
    goes_on_and_warns(start, |days| database.set_clock_ahead_by(days * 86_400_000));
}
