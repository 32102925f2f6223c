//! A clock that was wrong for a moment, and has been put right.

use std::process::Stdio;
use std::time::{Duration, SystemTime};

use millpond::Timestamp;
use serde_json::{Value, json};

use crate::harness::*;

/// Each is a setting, and the name of the queue that has it.
const RATES: [&str; 2] = ["rate", "key_rate"];

const DAY: Duration = Duration::from_hours(24);

/// It is given a way to start a server, and one to set its clock so many days ahead.
type Story = fn(&dyn Fn() -> Server, &dyn Fn(i64));

fn is_after_tomorrow(time: &Value) -> Option<bool> {
    Some(time.as_str()?.parse::<Timestamp>().unwrap() > (SystemTime::now() + DAY).into())
}

fn hear(server: &Server, mut warnings: Vec<&str>) {
    let log = server.log.lock().unwrap();
    while !warnings.is_empty() {
        let line = log.recv_timeout(PATIENCE).unwrap();
        warnings.retain(|warning| !line.contains(warning));
    }
}

fn schedules_and_rates_go_on(start: &dyn Fn() -> Server, set_clock: &dyn Fn(i64)) {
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
        hear(&server, vec!["1 of the schedules", "count their last deliveries"]);
    }
}

fn leases_and_waits_begin_again(start: &dyn Fn() -> Server, set_clock: &dyn Fn(i64)) {
    let mut server = start();
    for restarts in [false, true] {
        set_clock(365);
        let name = format!("restarts-{restarts}");
        let (queue, topic) = (format!("/api/queues/{name}"), format!("/api/topics/{name}"));
        let post = |server: &Server, path: String, request: Value| {
            server.api(&format!("POST {path}"), &request.to_string())
        };
        let call = |verb: &str, request| post(&server, format!("{queue}/{verb}"), request);
        let settings =
            json!({"lease": "2h", "timeout": "1h", "backoff": {"min": "1h", "max": "1h"}});
        server.api(&format!("PUT {queue}"), &settings.to_string());
        for id in ["leased", "failed"] {
            call("send", json!({"body": "", "id": id}));
            call("receive", json!({}));
        }
        call("nack", json!({"ids": ["failed"]}));
        call("send", json!({"body": "", "id": "delayed", "delay": "1h"}));
        let fixed = Timestamp::from(SystemTime::now() + 400 * DAY).to_string();
        call("send", json!({"body": "", "id": "fixed", "deliver_at": fixed}));
        post(&server, format!("{topic}/publish"), json!({"body": ""}));
        let poll = |server: &Server, group: &str| {
            let request = json!({"lease": "2s", "wait": 30});
            post(server, format!("{topic}/groups/{group}/poll"), request)["messages"][0].clone()
        };
        poll(&server, "leased");
        let nack =
            json!({"receipts": [poll(&server, "failed")["receipt"]], "delay": "2s", "late": true});
        post(&server, format!("{topic}/groups/failed/nack"), nack);

        if restarts {
            server.terminate();
        }
        set_clock(0);
        if restarts {
            server = start();
        }
        hear(&server, vec!["leases, delays and backoffs begin again"]);
        post(&server, format!("{queue}/extend"), json!({"ids": ["leased"]}));
        let job = |id: &str| server.api(&format!("GET {queue}/messages/{id}"), "");
        for (id, end) in
            [("leased", "lease_expires_at"), ("failed", "deliver_at"), ("delayed", "deliver_at")]
        {
            let end: Timestamp = job(id)[end].as_str().expect(id).parse().unwrap();
            let minutes_left = end.since(SystemTime::now().into()).as_secs() / 60;
            assert!((55..=60).contains(&minutes_left), "{id} has {minutes_left} minutes left");
        }
        assert_eq!(job("fixed")["deliver_at"], fixed);
        for group in ["leased", "failed"] {
            assert_eq!(poll(&server, group)["offset"], 0, "group {group} stands still");
        }
    }
}

fn a_topic_goes_by_the_present(start: &dyn Fn() -> Server, set_clock: &dyn Fn(i64)) {
    let mut server = start();
    let publish =
        |server: &Server| drop(server.api("POST /api/topics/t/publish", r#"{"body":""}"#));
    let read = |server: &Server, from: &str| {
        server.api(&format!("GET /api/topics/t/messages?from={from}"), "")["messages"].clone()
    };
    set_clock(365);
    publish(&server);
    set_clock(0);
    publish(&server);
    server.terminate();
    server = start();
    (0..5).for_each(|_| publish(&server));

    let events = read(&server, "start");
    let times: Vec<_> =
        events.as_array().unwrap().iter().map(|event| &event["created_at"]).collect();
    assert_eq!(times.iter().filter(|time| is_after_tomorrow(time).unwrap()).count(), 1);
    assert_eq!(read(&server, times[2].as_str().unwrap())[0]["offset"], 2);
    let copy = Server::start_with(std::env::temp_dir(), &["--memory"], &[]);
    copy.cli_with(&["import"], server.cli(&["export"]).ok().as_bytes()).ok();
    assert_eq!(read(&copy, "start"), events);

    server.api("PUT /api/topics/t", r#"{"retain_for":"1s"}"#);
    eventually("all expire", || server.api("GET /api/topics/t", "")["start_offset"] == 7);
}

fn a_clock_that_was_behind_ends_nothing_early(start: &dyn Fn() -> Server, set_clock: &dyn Fn(i64)) {
    let server = start();
    let post =
        |path: &str, request: Value| server.api(&format!("POST /api/{path}"), &request.to_string());
    post("queues/q/send", json!({"body": "", "id": "leased"}));
    let leased = post("queues/q/receive", json!({"lease": "1h"}))["messages"][0].clone();
    post("queues/q/send", json!({"body": "", "id": "delayed", "delay": "1h"}));
    post("topics/t/publish", json!({"body": ""}));
    let poll = || post("topics/t/groups/g/poll", json!({"max": 1}))["messages"].clone();
    post("topics/t/groups/g/nack", json!({"receipts": [poll()[0]["receipt"]], "delay": "1h"}));
    let poll_held =
        || post("topics/t/groups/held/poll", json!({"lease": "1h"}))["messages"].clone();
    let held = json!({"receipts": [poll_held()[0]["receipt"]]});
    post("topics/unread/publish", json!({"body": ""}));

    set_clock(-365);
    hear(&server, vec!["leases, delays and backoffs begin again"]);
    assert_eq!([poll(), poll_held()], [json!([]), json!([])]);
    for days in [-365, -1, 0] {
        set_clock(days);
        assert_eq!(server.api("GET /api/topics/unread", "")["start_offset"], 0);
        post("topics/unread/publish", json!({"body": ""}));
    }
    assert_eq!(post("topics/t/groups/held/ack", held)["results"][0], "ok");
    assert_eq!(post("queues/q/receive", json!({}))["messages"], json!([]));
    assert_eq!(post("queues/q/ack", json!({"receipts": [leased["receipt"]]}))["results"][0], "ok");
    assert_eq!(poll(), json!([]));
    assert_eq!(server.api("GET /api/topics/unread", "")["start_offset"], 0);
}

#[cfg(target_os = "linux")]
fn in_a_directory(story: Story) {
    let dir = scratch();
    let clock = FakeClock::new(dir.path());
    let start = || {
        let mut command = millpond(dir.path());
        clock.give_to(&mut command);
        Server::spawn(command.args(["serve", "--http", "0"]).stderr(Stdio::piped()))
    };
    story(&start, &|days| clock.set_ahead_by(days * 86_400));
}

fn on_postgres(story: Story) {
    let (dir, database) = (scratch(), millpond_testing::Database::new());
    let start = || {
        let arguments = ["serve", "--http", "0", "--postgres", &database.url];
        Server::spawn(millpond(dir.path()).args(arguments).stderr(Stdio::piped()))
    };
    run(millpond(dir.path()).args(["migrate", "--url", &database.url]), b"").ok();
    story(&start, &|days| {
        let clock = format!(
            "create or replace function millpond._now() returns bigint language sql
             return floor((date_part('epoch', clock_timestamp()) + ({days}) * 86400) * 1000)::bigint"
        );
        millpond_testing::psql(&database.url, &[&clock]).unwrap();
    });
}

macro_rules! on_each_engine {
    ($($story:ident),*) => {$(
        mod $story {
            #[test]
            #[cfg(target_os = "linux")]
            fn directory() {
                super::in_a_directory(super::$story);
            }

            #[test]
            fn postgres() {
                super::on_postgres(super::$story);
            }
        }
    )*};
}

on_each_engine!(
    schedules_and_rates_go_on,
    leases_and_waits_begin_again,
    a_topic_goes_by_the_present,
    a_clock_that_was_behind_ends_nothing_early
);
