//! What an operator of the server relies on: metrics, traces, readiness and restarts.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use millpond::{Broker, Worker};
use millpond_testing::Database;
use tokio::sync::watch;
use tokio::task::{JoinSet, block_in_place};
use tokio_util::sync::CancellationToken;

use crate::frames::*;
use crate::harness::*;

#[test]
fn metrics_show_the_present_and_are_those_that_the_manual_and_the_alerts_name() {
    let dir = scratch();
    let server = Server::start(&dir);
    let name = r#"a"b\c"#;
    server.cli_with(&["send", name, "--lines", "-"], b"1\n2\n3\n").ok();
    server.cli(&["receive", name, "--ack"]).ok();
    server.cli(&["receive", name]).ok();
    server.cli(&["topic", "set", "t"]).ok();
    server.cli(&["topic", "seek", "t", "g", "start"]).ok();
    server.cli(&["publish", "t", "x"]).ok();
    for (series, value) in [
        (r#"messages{queue="a\"b\\c",state="ready"}"#, 1.0),
        (r#"messages{queue="a\"b\\c",state="leased"}"#, 1.0),
        (r#"sent_total{queue="a\"b\\c"}"#, 3.0),
        (r#"delivered_total{queue="a\"b\\c"}"#, 2.0),
        (r#"acked_total{queue="a\"b\\c"}"#, 1.0),
        (r#"run_seconds_count{queue="a\"b\\c"}"#, 1.0),
        (r#"group_lag{topic="t",group="g"}"#, 1.0),
    ] {
        assert_eq!(server.metric(&format!("millpond_{series}")), Some(value), "{series}");
    }
    for series in [
        "sync_seconds_count",
        "disk_used_bytes",
        "disk_free_bytes",
        "connections",
        r#"oldest_attempt_seconds{queue="a\"b\\c"}"#,
    ] {
        assert!(server.metric(&format!("millpond_{series}")) > Some(0.0), "{series}");
    }

    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| c != '_' && !c.is_ascii_alphanumeric());
        let bare = |word: &str| {
            ["_total", "_bucket", "_sum", "_count"]
                .into_iter()
                .fold(word, str::trim_end_matches)
                .to_owned()
        };
        words.filter_map(|word| word.strip_prefix("millpond_")).map(bare).collect()
    };
    let served = names(&server.http("GET /metrics", &[], "").body);
    assert_eq!(names(include_str!("../../../../docs/monitoring.md")), served);
    assert!(names(include_str!("../../../../deploy/alerts.yml")).is_subset(&served));
    server.cli(&["queue", "delete", name]).ok();
    assert!(!server.http("GET /metrics", &[], "").body.contains("queue=\""));
}

#[test]
fn metrics_of_many_queues_are_bounded_add_up_and_name_those_in_trouble() {
    let server = Server::start_with(std::env::temp_dir(), &["--memory"], &[]);
    let send_to_each = || {
        let sends = (0..3000).map(|n| serde_json::json!({"queue": format!("q{n:04}"), "body": ""}));
        let commit = serde_json::json!({"send": sends.collect::<Vec<_>>()});
        server.api("POST /api/commit", &commit.to_string());
    };
    // This returns how many series have the name and the label, and the sum of their values.
    let count_and_sum = |name: &str, label: &str| {
        let text = server.http("GET /metrics", &[], "").body;
        let series = text.lines().filter(|line| line.starts_with(name) && line.contains(label));
        let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.fold((0, 0.0), |(count, sum), value| (count + 1, sum + value))
    };
    send_to_each();
    assert_eq!(count_and_sum("millpond_messages{", "ready"), (1001, 3000.0));
    assert_eq!(count_and_sum("millpond_sent_total{", ""), (1001, 3000.0));

    let job = server.api("POST /api/queues/q2998/receive", "{}");
    let nack = serde_json::json!({"receipts": [job["messages"][0]["receipt"]], "dead": true});
    server.api("POST /api/queues/q2998/nack", &nack.to_string());
    server.api("POST /api/queues/q2997/receive", "{}");
    send_to_each();
    for series in [
        r#"messages{queue="q2998",state="dead"}"#,
        r#"nacked_total{queue="q2998"}"#,
        r#"messages{queue="q2997",state="leased"}"#,
    ] {
        assert_eq!(server.metric(&format!("millpond_{series}")), Some(1.0), "{series}");
    }
    assert_eq!(count_and_sum("millpond_messages{", ""), (4004, 6000.0));
    assert_eq!(count_and_sum("millpond_sent_total{", ""), (1002, 6000.0));
    assert_eq!(count_and_sum("millpond_wait_seconds_count{", ""), (1002, 2.0));

    // Deleting a queue must not lower a counter, since a fall would be taken for a restart.
    let others = server.metric(r#"millpond_sent_total{queue=""}"#);
    server.api("DELETE /api/queues/q2999", "");
    assert_eq!(server.metric(r#"millpond_sent_total{queue=""}"#), others);
    assert_eq!(server.metric("millpond_queues"), Some(2999.0));
}

#[test]
fn a_traceparent_travels_with_its_message() {
    let dir = scratch();
    let server = Server::start(&dir);
    let parent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let headers = [JSON, &format!("traceparent: {parent}"), "tracestate: a=b"];
    for (request, body) in [
        (
            "POST /api/queues/tlq/send",
            r#"{"messages":[{"body":""},{"body":"","headers":{"traceparent":"own"}}]}"#,
        ),
        ("POST /add", r#"{"body":""}"#),
        ("POST /v1/queues/tlq/messages", r#"{"messageId":"m","metadata":{"payload":{}}}"#),
        ("POST /api/topics/t/publish", r#"{"body":""}"#),
    ] {
        assert_eq!(server.http(request, &headers, body).status, 200);
    }
    server.http("POST /add", &[JSON, "traceparent: 00-junk"], r#"{"body":""}"#);
    let script = r#"echo "${TRACEPARENT-none} $TRACESTATE""#;
    let seen = server.cli(&["work", "tlq", "--until-empty", "--", "/bin/sh", "-c", script]).ok();
    assert_eq!(seen, format!("{parent} a=b\nown \n{parent} a=b\n{parent} a=b\nnone \n"));
    let mut client = Client::stomp(&server);
    client.call("SUBSCRIBE\ndestination:/topic/t\nid:0\ngroup:g");
    assert_eq!(&client.message()["traceparent"], parent);

    server.api("POST /api/queues/old/send", r#"{"body":"{}","id":"dead"}"#);
    server.api("POST /api/queues/old/receive", "");
    server.api("POST /api/queues/old/nack", r#"{"ids":["dead"],"dead":true}"#);
    let requeue = "POST /v1/dlq/old/messages/dead:requeue";
    assert_eq!(server.http(requeue, &headers, r#"{"targetQueue":"tlq"}"#).status, 200);
    let moved = server.api("GET /api/queues/tlq/messages/dead", "");
    assert_eq!(moved["headers"]["traceparent"], parent);
}

#[test]
fn a_server_is_not_ready_while_its_database_takes_no_writes() {
    let dir = scratch();
    let database = Database::new();
    let server = Server::start_with(&dir, &["--postgres", &database.url], &[]);
    let name = database.url.rsplit('/').next().unwrap();
    for (is_read_only, status) in [("on", 503), ("off", 200)] {
        let statements = [
            "set default_transaction_read_only = off",
            &format!("alter database {name} set default_transaction_read_only = {is_read_only}"),
            "select pg_terminate_backend(pid, 5000) from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()",
        ];
        millpond_testing::psql(&database.url_as("postgres"), &statements).unwrap();
        let cause = if status == 200 { "ok" } else { "writes" };
        eventually("readiness follows", || {
            let reply = server.http("GET /readyz", &[], "");
            reply.status == status && reply.body.contains(cause)
        });
        assert_eq!(server.http("GET /healthz", &[], "").status, 200);
    }
}

/// Stops and starts each server in turn, three times over, with producers and workers on all.
async fn roll(flags: &[&str], count: usize) {
    let dir = scratch();
    let mut servers: Vec<_> = (0..count).map(|_| Server::start_with(&dir, flags, &[])).collect();
    let confirmed = Arc::new(Mutex::new(BTreeSet::new()));
    let ran = Arc::new(Mutex::new(Vec::new()));
    let progress = watch::Sender::new(0);
    let ending = CancellationToken::new();
    let mut producers = JoinSet::new();
    let mut workers = JoinSet::new();
    let done = CancellationToken::new();
    servers[0].api("PUT /api/queues/q", r#"{"lease":"5s","backoff":{"min":0,"max":0}}"#);
    for server in &servers {
        let broker = Broker::open(server.url()).await.unwrap();
        broker.queue("q").await.unwrap();
        for _ in 0..4 {
            let broker = broker.clone();
            let confirmed = confirmed.clone();
            let ending = ending.clone();
            producers.spawn(async move {
                while !ending.is_cancelled() {
                    let sent = broker.send("q", "job").await.unwrap();
                    confirmed.lock().unwrap().insert(sent.id);
                }
            });
        }
        let ran = ran.clone();
        let progress = progress.clone();
        workers.spawn(
            Worker::new(&broker, "q").concurrency(16).stop_on(done.clone().cancelled_owned()).run(
                move |job| {
                    ran.lock().unwrap().push(job.id.clone());
                    progress.send_modify(|count| *count += 1);
                    async { Ok(()) }
                },
            ),
        );
    }
    for at in (0..count).cycle().take(3 * count) {
        let target = *progress.borrow() + 100;
        progress.subscribe().wait_for(|count| *count >= target).await.unwrap();
        block_in_place(|| {
            assert_eq!(servers[at].terminate(), 0);
            servers[at] = Server::spawn(
                millpond(dir.path())
                    .args(["serve", "--http", &servers[at].port.to_string()])
                    .args(flags),
            );
        });
    }
    ending.cancel();
    producers.join_all().await;
    let is_empty = || {
        servers[0].api("GET /api/queues/q", "")["counts"]
            .as_object()
            .unwrap()
            .values()
            .all(|count| count == 0)
    };
    block_in_place(|| eventually("the queue drains", is_empty));
    done.cancel();
    for result in workers.join_all().await {
        result.unwrap();
    }
    // Every confirmed job has run, and no job has run that was not confirmed.
    assert_eq!(BTreeSet::from_iter(ran.lock().unwrap().clone()), *confirmed.lock().unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn restarts_under_load_lose_no_confirmed_job() {
    roll(&[], 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rolling_restarts_on_postgres_lose_no_confirmed_job() {
    roll(&["--postgres", &Database::new().url], 2).await;
}
