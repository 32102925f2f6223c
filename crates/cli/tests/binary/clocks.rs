//! A clock that was ahead for a moment, and has been put right.

use std::process::Stdio;

use serde_json::json;

use crate::harness::*;

/// Each is a setting, and the name of the queue that has it.
const RATES: [&str; 2] = ["rate", "key_rate"];

/// `set_clock` takes the days to be ahead by.
fn outlive_a_wrong_clock(start: impl Fn() -> Server, set_clock: impl Fn(u32)) {
    set_clock(0);
    let mut server = start();
    server
        .api("PUT /api/schedules/s", r#"{"cron":"* * * * * *","queue":"q","message":{"body":""}}"#);
    let has_run = |server: &Server, is_ahead: bool| {
        let last_run = server.api("GET /api/schedules/s", "")["history"][0]["sent_at"].clone();
        let tomorrow = std::time::SystemTime::now() + std::time::Duration::from_secs(86_400);
        let time = last_run.as_str().map(|time| time.parse::<millpond::Timestamp>().unwrap());
        time.is_some_and(|time| (time > tomorrow.into()) == is_ahead)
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
        RATES.iter().for_each(|queue| deliver(&server, queue));
        if restarts {
            server.terminate();
        }
        set_clock(0);
        if restarts {
            server = start();
        }
        RATES.iter().for_each(|queue| deliver(&server, queue));
        eventually("it runs in the present", || has_run(&server, false));
        let log = server.log.lock().unwrap();
        let mut warnings = vec!["1 of the schedules", "count their last deliveries"];
        while !warnings.is_empty() {
            let line = log.recv_timeout(PATIENCE).unwrap();
            warnings.retain(|warning| !line.contains(warning));
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn schedules_and_rates_in_a_directory_go_on_after_the_clock_was_ahead() {
    let dir = scratch();
    let mut find = std::process::Command::new("faketime");
    let library = run(find.args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]), b"").ok();
    let (clock, draft) = (dir.path().join("clock"), dir.path().join("draft"));
    let start = || {
        let mut command = millpond(dir.path());
        command.env("LD_PRELOAD", library.trim()).env("FAKETIME_TIMESTAMP_FILE", &clock);
        command.envs([("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
        Server::spawn(command.args(["serve", "--http", "0"]).stderr(Stdio::piped()))
    };
    outlive_a_wrong_clock(start, |days| {
        std::fs::write(&draft, format!("+{days}d")).unwrap();
        std::fs::rename(&draft, &clock).unwrap();
    });
}

#[test]
fn schedules_and_rates_on_postgres_go_on_after_the_clock_was_ahead() {
    let (dir, database) = (scratch(), millpond_testing::Database::new());
    run(millpond(dir.path()).args(["migrate", "--url", &database.url]), b"").ok();
    let start = || {
        let arguments = ["serve", "--http", "0", "--postgres", &database.url];
        Server::spawn(millpond(dir.path()).args(arguments).stderr(Stdio::piped()))
    };
    outlive_a_wrong_clock(start, |days| {
        let clock = format!(
            "create or replace function millpond._now() returns bigint language sql
             return floor((date_part('epoch', clock_timestamp()) + {days} * 86400) * 1000)::bigint"
        );
        millpond_testing::psql(&database.url, &[&clock]).unwrap();
    });
}
