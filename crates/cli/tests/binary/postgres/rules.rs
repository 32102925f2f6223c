//! Rules that applications meet in SQL, or that only a database can break.

use millpond::*;

use super::*;
use crate::harness::Server;

/// Starts a server on a new database, and connects to both. The server is the binary, so that these
/// tests can be run against another build.
pub async fn served() -> (Database, Server, Broker, Client) {
    let database = Database::new();
    let server = Server::start_with(std::env::temp_dir(), &["--postgres", &database.url], &[]);
    let is_ready = async || (server.http("GET /readyz", &[], "").status == 200).then_some(());
    eventually("it is ready", is_ready).await;
    let broker = Options::new().retry_for(Duration::ZERO).open(server.url()).await.unwrap();
    let client = connect(&database.url).await;
    (database, server, broker, client)
}

#[tokio::test]
async fn a_sender_in_sql_can_tell_a_duplicate() {
    let (_database, _server, _, client) = served().await;
    let send = "select * from millpond.send_returning('jobs', 'a', id => 'Z', delay => '1 hour')";
    assert_eq!(sql(&client, send).await, ["Z|scheduled|f|f"]);
    assert_eq!(sql(&client, send).await, ["Z|scheduled|t|f"]);
    let batch =
        "select * from millpond.send_batch_returning('jobs', array['a', 'b'], ids => '{Z,Y}')";
    assert_eq!(sql(&client, batch).await, ["Z|scheduled|t|f", "Y|ready|f|f"]);
    sql(&client, "select millpond.cancel('jobs', 'Z')").await;
    assert_eq!(sql(&client, send).await, ["Z|scheduled|f|f"]);
}

#[tokio::test]
async fn a_lapsed_receipt_counts_in_sql_only_if_it_says_late() {
    let (_database, _server, broker, client) = served().await;
    let long_error = "'Traceback' || repeat('é', 5000) || 'KeyError'";
    for (call, arguments, state) in [
        ("extend", "lease => '1 hour', ", State::Leased),
        ("nack", &*format!("error => {long_error}, "), State::Dead),
        ("release", "delay => '1 hour', ", State::Scheduled),
        ("ack", "", State::Done),
    ] {
        broker
            .configure(call, SettingsChange::new().max_attempts(1).keep_finished(TEST_TIMEOUT))
            .await
            .unwrap();
        broker.send(call, NewMessage::new("job").id("a")).await.unwrap();
        let receive = format!("select receipt from millpond.receive('{call}', lease => '1 ms')");
        let receipt = sql(&client, &receive).await.remove(0);
        let now = async || broker.message(call, "a").await.unwrap();
        eventually("it is dead", async || (now().await.state == State::Dead).then_some(())).await;
        let settle = |late| {
            format!("select millpond.{call}('{call}', '{receipt}', {arguments}late => {late})")
        };
        assert!(try_sql(&client, &settle(false)).await.unwrap_err().starts_with("MP409"));
        sql(&client, &settle(true)).await;
        assert_eq!(now().await.state, state);
    }
    let error = broker.message("nack", "a").await.unwrap().last_error.unwrap();
    assert_eq!(
        error,
        millpond_core::cause::shorten(format!("Traceback{}KeyError", "é".repeat(5000)))
    );
}

#[tokio::test]
async fn what_sql_sends_is_checked_against_the_schema_of_its_time() {
    let (_database, server, broker, client) = served().await;
    let received = async || {
        let jobs = broker.receive(Q, Receive::new().max(2)).await.unwrap();
        jobs.into_iter().map(|job| String::from_utf8(job.message.body).unwrap()).collect::<Vec<_>>()
    };
    server.api("PUT /api/schemas/s", r#"{"type":"integer"}"#);
    server.api("PUT /api/queues/jobs", r#"{"schema":"s"}"#);
    sql(&client, "select millpond.send('jobs', 'true')").await;
    sql(&client, "select millpond.send_batch('jobs', array['false', '1'], keys => '{k,k}')").await;
    server.api("PUT /api/schemas/s", r#"{"type":"boolean"}"#);

    let export = server.http("GET /api/export", &[], "").body;
    assert_eq!(export.matches(r#""state":"dead""#).count(), 2, "{export}");
    assert_eq!(received().await, ["1"]);
    assert_eq!(received().await, [""; 0]);
    let dead = broker.messages(Q, Filter::new().state(State::Dead)).await.unwrap().items;
    let error = dead[0].last_error.as_deref().unwrap();
    assert!(dead.len() == 2 && error.contains("s@1") && error.contains("integer"), "{dead:?}");

    broker.redrive(Q, Redrive::Ids(vec![dead[0].id.clone()])).await.unwrap();
    postgres::send(&client, Q, "no JSON").await.unwrap();
    assert_eq!(received().await, ["true"]);
    assert_eq!(broker.queue(Q).await.unwrap().counts.dead, 2);
}

#[tokio::test]
async fn a_send_that_waits_for_a_cancellation_is_stored() {
    let (database, _server, broker, client) = served().await;
    broker.send(Q, NewMessage::new("old").id("Z")).await.unwrap();
    sql(&client, "begin; select millpond.cancel('jobs', 'Z')").await;
    let sender = connect(&database.url).await;
    let watcher = connect(&database.url).await;
    let commit = async {
        let waiting = "select 1 from pg_stat_activity where datname = current_database() and wait_event = 'transactionid'";
        eventually("the send waits", async || sql(&watcher, waiting).await.pop()).await;
        sql(&client, "commit").await;
    };
    tokio::join!(sql(&sender, "select millpond.send('jobs', 'new', id => 'Z')"), commit);
    assert_eq!(broker.message(Q, "Z").await.unwrap().body, b"new");
}

#[tokio::test]
async fn sql_shortens_an_error_as_a_broker_does() {
    let (_database, _server, _, client) = served().await;
    sql(&client, "set search_path = millpond").await;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let frames = "  File \"é.py\", line 1\n".repeat(random.usize(..300));
        let message = "€".repeat(random.usize(..2000));
        let notes = "\n  a note".repeat(random.usize(..2) * 400);
        let error = format!("Traceback:\n    raise KeyError: \n{frames}KeyError: {message}{notes}");
        let row = client.query_one("select _shorten($1)", &[&error]).await.unwrap();
        let short = millpond_core::cause::shorten(error);
        assert_eq!(row.get::<_, &str>(0), short);
        assert!(
            short.len() <= 4096 && millpond_core::cause::cause_of(&short).starts_with("KeyError:")
        );
    }
}

#[tokio::test]
async fn a_wait_is_rewound_even_if_its_transaction_was_open_when_the_clock_stepped_back() {
    let database = Database::new();
    postgres::migrate(&database.url).await.unwrap();
    let client = connect(&database.url).await;
    let sender = connect(&database.url).await;
    let clock = "create or replace function millpond._now() returns bigint language sql return
        floor(date_part('epoch', clock_timestamp()) * 1000)::bigint + current_setting('test.ahead')::bigint";
    sql(&client, &format!("set test.ahead = 0; {clock}")).await;
    sql(&sender, "set test.ahead = 86400000; select millpond.send('q', ''::text)").await;
    sql(&sender, "begin; select millpond.send('q', ''::text, id => 'job', delay => '1 hour')")
        .await;
    assert_eq!(sql(&client, "select millpond.maintain()").await, ["0"]);
    sql(&sender, "commit").await;

    // A locked message is not counted, or a caller that repeats `maintain()` until 0 would spin.
    sql(&sender, "begin; select from millpond.messages where chosen_id = 'job' for update").await;
    assert_eq!(sql(&client, "select millpond.maintain()").await, ["0"]);
    sql(&sender, "commit").await;
    assert_eq!(sql(&client, "select millpond.maintain()").await, ["1"]);
    let left = "select (at - millpond._now()) between 3000000 and 3600000 from millpond.messages where chosen_id = 'job'";
    assert_eq!(sql(&client, left).await, ["t"]);
}
