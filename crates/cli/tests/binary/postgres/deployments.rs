//! Tests of what is done to real databases: poolers, reindexing, dumps, moves and late starts.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use millpond::*;
use millpond_testing::{Cluster, dump_schema, free_port, psql};

use super::*;
use crate::harness::{JSON, Server};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_left_on_a_poolers_sessions() {
    let cluster = Cluster::start(&["default_transaction_isolation = serializable"]);
    let pooler = cluster.start_pooler();
    cli(&["migrate", "--postgres", &pooler.url()]).ok();
    assert!(cli(&["check", &pooler.url()]).out.contains("notifications: DANGER"));

    // Only read committed can keep a key's order, and a receive that waits makes the broker want to
    // listen.
    let broker = Broker::open(pooler.url()).await.unwrap();
    broker.send(Q, NewMessage::new("job").key("k").delay(Duration::from_secs(1))).await.unwrap();
    let log = || std::fs::read_to_string(pooler.dir().join("log")).unwrap();
    let departures = || log().matches("closing because: client").count();
    let before = departures();
    let job = broker.receive(Q, Receive::new().wait(TEST_TIMEOUT)).await.unwrap().remove(0);
    assert_eq!(broker.ack(Q, [&job.receipt]).await.unwrap(), [Outcome::Ok]);
    assert_eq!(broker.queue("missing").await.unwrap_err().code(), ErrorCode::NotFound);
    // The broker looks for a pooler with two connections. It closes both if it finds one, and
    // otherwise listens on one.
    let has_closed_both = async || (departures() >= before + 2).then_some(());
    eventually("the broker has decided not to listen", has_closed_both).await;
    broker.close().await.unwrap();

    // Open transactions hold all four sessions at once.
    let mut holders = Vec::new();
    for _ in 0..4 {
        let client = connect(&pooler.url()).await;
        let state = "begin; select current_setting('transaction_isolation'), array(select pg_listening_channels()),
            array(select name from pg_settings where source = 'session' and name not in
                ('application_name', 'client_encoding', 'DateStyle', 'TimeZone'))";
        assert_eq!(sql(&client, state).await, ["serializable|{}|{}"]);
        holders.push(client);
    }
}

#[tokio::test]
async fn a_broker_goes_on_when_the_default_isolation_is_raised_under_it() {
    let cluster = Cluster::start(&[]);
    let broker = Broker::open(cluster.url()).await.unwrap();
    cluster.admin(&[
        "alter system set default_transaction_isolation = serializable",
        "select pg_reload_conf()",
    ]);
    let is_raised =
        async || (cluster.admin(&["show transaction_isolation"]) == "serializable").then_some(());
    eventually("the default is raised", is_raised).await;
    for key in ["a", "b", "c"] {
        broker.send(Q, NewMessage::new("job").key(key)).await.unwrap();
        assert_eq!(broker.receive(Q, Receive::new()).await.unwrap().len(), 1);
    }
}

#[tokio::test]
async fn receives_still_raise_their_floors_after_a_reindex() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    let old_snapshot = connect(&database.url).await;
    let work = async |rounds| {
        for _ in 0..rounds {
            sql(&client, "select count(*) from millpond.send_batch('jobs', array_fill('job'::text, '{500}'))").await;
            sql(&client, "select millpond.ack_batch('jobs', array_agg(receipt)) from millpond.receive('jobs', 500)").await;
        }
    };
    work(2).await;
    sql(&client, "reindex table concurrently millpond.messages").await;
    sql(&client, "reindex table concurrently millpond.turns").await;
    sql(&old_snapshot, "begin isolation level repeatable read; select").await;
    work(20).await;

    // This receive finds nothing but dead index entries, and so raises the floors, where scans
    // start, past them.
    sql(&client, "select millpond.receive('jobs')").await;
    let passed = "select pg_stat_get_xact_tuples_returned('millpond.messages_ready'::regclass)";
    let counts = sql(
        &client,
        &format!("begin; {passed}; select millpond.receive('jobs'); {passed}; commit"),
    )
    .await;
    let passed = counts[1].parse::<u64>().unwrap() - counts[0].parse::<u64>().unwrap();
    assert!(passed < 2000, "a receive passes over {passed} dead entries");
}

#[tokio::test]
async fn a_dump_of_the_schema_works_with_no_migration_and_no_broker() {
    let source = migrated().await;
    let database = Database::new();
    apply(&database.url, &dump_schema(&source.url)).unwrap();
    let client = connect(&database.url).await;
    // An application's tests roll back, or truncate all tables.
    for end in [
        "rollback",
        "commit; truncate millpond.policy, millpond.defaults, millpond.version, millpond.queues",
        "commit",
    ] {
        sql(
            &client,
            "begin; select millpond.send('jobs', 'a'), millpond.send('jobs', 'b', key => 'k')",
        )
        .await;
        let received = sql(&client, "select body, max_attempts, lease_length from millpond.receive('jobs', 9) r, millpond.ack('jobs', r.receipt)").await;
        assert_eq!(received, ["a|20|00:00:30", "b|20|00:00:30"]);
        sql(&client, &format!("select millpond.publish('news', 'event'); {end}")).await;
    }
    let too_large = try_sql(&client, "select millpond.send('jobs', repeat('x', 2000000))").await;
    assert!(too_large.unwrap_err().starts_with("MP413"));
    sql(&client, "select millpond.set_defaults(max_attempts => 7)").await;

    assert!(cli(&["check", &database.url]).out.contains("schema: ok"));
    assert!(!millpond::postgres::migrate(&database.url).await.unwrap());
    let broker = Broker::open(&database.url).await.unwrap();
    assert_eq!(broker.pause("new").await.unwrap().settings.max_attempts, 7.into());
    let topic = broker.topic("news").await.unwrap();
    assert_eq!((topic.end_offset, topic.retention), (2, Retention::default()));
}

/// Leaves floors and a backlog in `source`, and copies its rows into `target` by logical
/// replication.
async fn fill_and_move(source: &Cluster, target: &Cluster) {
    let broker = Broker::open(source.url()).await.unwrap();
    let client = connect(&source.url()).await;
    sql(&client, "select millpond.publish('news', 'old') from generate_series(1, 2000)").await;
    // The second look passes the entries that the first has left in the inbox, and raises its floor.
    for _ in 0..2 {
        assert_eq!(broker.topic("news").await.unwrap().end_offset, 2000);
    }
    broker.send_batch(Q, ["taken", "old"]).await.unwrap();
    broker.receive(Q, Receive::new().lease(Limit::Unlimited)).await.unwrap();
    broker.close().await.unwrap();
    let is_marked = "select from millpond.maintain(); select count(distinct queue_id) from millpond.ticket_mark, millpond.floors where tickets[2] > 0";
    assert_eq!(sql(&client, is_marked).await.last().unwrap(), "1");

    source.admin(&["create publication everything for all tables"]);
    let from = source.url_of("postgres", "app");
    target
        .admin(&[&format!("create subscription move connection '{from}' publication everything")]);
    let is_copied = "select bool_and(srsubstate in ('s', 'r')) from pg_subscription_rel";
    eventually("the rows are copied", async || (target.admin(&[is_copied]) == "t").then_some(()))
        .await;
    target.admin(&["drop subscription move"]);
}

fn cluster_for_a_move() -> Cluster {
    Cluster::start(&["fsync = off", "wal_level = logical", "wal_retrieve_retry_interval = 10ms"])
}

#[tokio::test]
async fn after_a_move_by_logical_replication_nothing_overtakes_or_vanishes() {
    let source = cluster_for_a_move();
    let target = cluster_for_a_move();
    millpond::postgres::migrate(&source.url()).await.unwrap();
    apply(&target.url(), &dump_schema(&source.url())).unwrap();
    fill_and_move(&source, &target).await;

    let client = connect(&target.url()).await;
    sql(&client, "select millpond.send('jobs', 'new'), millpond.publish('news', 'new')").await;
    assert_eq!(sql(&client, "select body from millpond.receive('jobs', 9)").await, ["old", "new"]);
    let broker = Broker::open(target.url()).await.unwrap();
    assert_eq!(
        broker.read("news", Seek::Offset(2000), Poll::new()).await.unwrap().messages[0].body,
        b"new"
    );
}

#[tokio::test]
async fn a_move_into_a_database_that_was_used_earlier_strands_nothing() {
    let source = cluster_for_a_move();
    let target = cluster_for_a_move();
    millpond::postgres::migrate(&source.url()).await.unwrap();
    apply(&target.url(), &dump_schema(&source.url())).unwrap();
    psql(&target.url(), &["begin; select millpond.send('trial', ''); rollback"]).unwrap();
    fill_and_move(&source, &target).await;

    let client = connect(&target.url()).await;
    sql(&client, "select millpond.send('jobs', 'early'), millpond.publish('news', 'early')").await;
    sql(&client, "select millpond.maintain()").await;
    sql(&client, "select millpond.send('jobs', 'new')").await;
    assert_eq!(
        sql(&client, "select body from millpond.receive('jobs', 9)").await,
        ["early", "old", "new"]
    );
    assert_eq!(sql(&client, "select end_offset from millpond.topics").await, ["2001"]);
}

#[test]
fn a_server_waits_for_a_late_database_but_not_for_a_wrong_one() {
    let cluster = Cluster::start(&[]);
    let port = free_port();
    for (role, database, fault) in [("nobody", "app", "role"), ("app", "missing", "database")] {
        cli(&["serve", "--http", "0", "--postgres", &cluster.url_of(role, database)])
            .fails(1, fault);
    }
    let pooler = cluster.start_pooler();
    cli(&["serve", "--http", "0", "--postgres", &pooler.url_of("nobody", "app")])
        .fails(1, "cannot connect");
    cluster.control("stop");
    let launch = || {
        let mut command = millpond(&std::env::temp_dir());
        command.args(["serve", "--http", &port.to_string(), "--postgres", &cluster.url()]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert!(said.contains("waiting for the database"), "{said}");
        let server =
            Server { child, port, banner: String::new(), log: std::sync::mpsc::channel().1.into() };
        assert_eq!(server.http("GET /healthz", &[], "").status, 200);
        for (route, body) in [("GET /readyz", ""), ("POST /api/queues/q/send", r#"{"body":""}"#)] {
            let reply = server.http(route, &[JSON], body);
            assert!(reply.status == 503 && reply.body.contains("cannot connect"), "{}", reply.body);
        }
        server
    };
    assert_eq!(launch().terminate(), 0);

    let mut server = launch();
    cluster.control("start");
    let banner =
        BufReader::new(server.child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(banner.starts_with("millpond"));
    assert_eq!(server.http("GET /readyz", &[], "").status, 200);
    server.api("POST /api/queues/q/send", r#"{"body":""}"#);
}

#[test]
fn check_knows_that_neon_does_not_rely_on_fsync() {
    let cluster =
        Cluster::start(&["fsync = off", "full_page_writes = off", "neon.timeline_id = 'b1946ac9'"]);
    cli(&["migrate", "--postgres", &cluster.url()]).ok();
    assert!(cli(&["check", &cluster.url()]).ok().contains("durability: ok"));
    cluster.admin(&["alter role app set synchronous_commit = off"]);
    assert!(cli(&["check", &cluster.url()]).out.contains("`synchronous_commit` is off"));
}
