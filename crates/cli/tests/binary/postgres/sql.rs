//! The SQL functions, with no broker running.

use millpond::*;
use millpond_testing::psql;

use super::*;

#[tokio::test]
async fn the_manuals_sql_works_for_a_role_with_only_its_grants() {
    let database = migrated().await;
    psql(&database.url_as("postgres"), &["create role shop login"]).unwrap();
    let shop = connect(&database.url_as("shop")).await;
    assert!(
        try_sql(&shop, "select millpond.send('q', '')").await.unwrap_err().starts_with("42501")
    );

    let manual = include_str!("../../../../../docs/sql.md");
    let blocks = manual.split("```").filter_map(|block| block.strip_prefix("sql\n"));
    let (for_owner, for_shop): (Vec<_>, Vec<_>) =
        blocks.partition(|block| block.contains("grant ") || block.contains("set_defaults"));
    let tables = "create table orders (id int); create table receipts (order_id int);
                  grant all on orders, receipts to shop";
    psql(&database.url, &[&[tables], &for_owner[..]].concat()).unwrap();
    let dir = crate::harness::scratch();
    let script = dir.path().join("manual.sql");
    std::fs::write(&script, for_shop.concat()).unwrap();
    psql(&database.url_as("shop"), &[&format!("\\i {}", script.display())]).unwrap();

    assert_eq!(sql(&shop, "table receipts").await, ["42"]);
    for forbidden in ["table millpond.messages", "select millpond.set_defaults(max_attempts => 1)"]
    {
        assert!(try_sql(&shop, forbidden).await.unwrap_err().starts_with("42501"), "{forbidden}");
    }
}

#[tokio::test]
async fn bodies_and_options_pass_between_sql_and_a_broker() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    sql(
        &client,
        r#"select millpond.send('jobs', 'é''s text'), millpond.send('jobs', '{"a":1}'::jsonb),
            millpond.send('jobs', '\xff00'::bytea, id => 'x', key => 'k', priority => 2, ttl => '1 day',
                max_attempts => -1, lease => '90 s', content_type => 'a/b', headers => '{"h":"v"}'),
            millpond.send('jobs', 'later', deliver_at => now() + '1 hour')"#,
    )
    .await;
    let broker = Broker::open(&database.url).await.unwrap();
    let jobs = broker.receive(Q, Receive::new().max(9)).await.unwrap();
    let [bytes, text, json] = &jobs[..] else { panic!("{jobs:?}") };
    assert_eq!((&*text.body, &text.content_type), ("é's text".as_bytes(), &None));
    assert_eq!(json.content_type.as_deref(), Some("application/json"));
    assert_eq!((&*bytes.id, &*bytes.body, &*bytes.headers["h"]), ("x", &[0xff, 0][..], "v"));
    assert_eq!(
        (bytes.max_attempts, bytes.lease),
        (Limit::Unlimited, Duration::from_secs(90).into())
    );
    assert_eq!(bytes.expires_at, Some(bytes.created_at + Duration::from_hours(24)));
    sql(&client, &format!("select millpond.ack('jobs', '{}')", text.receipt)).await;

    let odd = [NewMessage::new("a\0b").header("h", "\0"), NewMessage::new([0xff]), "é".into()];
    broker.send_batch(Q, odd).await.unwrap();
    let columns =
        "body, body_bytes, headers, attempt, max_attempts, lease_length, created_at <= now()";
    assert_eq!(
        sql(&client, &format!("select {columns} from millpond.receive('jobs', 9)")).await,
        [
            r#"null|\x610062|{"h":"\u0000"}|1|20|00:00:30|t"#,
            r"null|\xff|{}|1|20|00:00:30|t",
            r"é|\xc3a9|{}|1|20|00:00:30|t"
        ]
    );
}

#[tokio::test]
async fn a_job_goes_through_its_whole_life_with_no_server() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    sql(&client, "select millpond.set_defaults(lease => '1 hour', max_attempts => 3)").await;
    let ids =
        sql(&client, "select millpond.send_batch('jobs', array['a', 'b'], array['x', 'x'])").await;
    assert_eq!(ids, ["x", "x"]);
    let then = async |step: &str| {
        let query =
            format!("select attempt, last_error, millpond.{step} from millpond.receive('jobs')");
        eventually(step, async || sql(&client, &query).await.pop()).await
    };
    assert_eq!(then("release('jobs', receipt)").await, "1|null|");
    assert_eq!(then("extend('jobs', receipt, '1 ms')").await, "1|null|");
    assert_eq!(then("nack('jobs', receipt, repeat('é', 9000), '0 s')").await, "2|lease expired|");
    assert_eq!(then("nack('jobs', receipt)").await, format!("3|{0} ... {0}|", "é".repeat(1022)));
    let cancel = "select millpond.cancel('jobs', 'x')";
    assert_eq!([sql(&client, cancel).await, sql(&client, cancel).await], [["t"], ["f"]]);

    sql(&client, "select millpond.send_batch('jobs', array['1', '2', '3'], keys => '{k,k,null}')")
        .await;
    let batch = "select string_agg(body, ''), millpond.ack_batch('jobs', array_agg(receipt))
                 from millpond.receive('jobs', 9)";
    assert_eq!([sql(&client, batch).await, sql(&client, batch).await], [["13|"], ["2|"]]);

    sql(&client, "select millpond.publish('t', 'event'), millpond.maintain()").await;
    assert_eq!(sql(&client, "select number from millpond.events").await, ["0"]);
    // However many sends a transaction makes, it must not run out of locks.
    let many = "select count(millpond.send('jobs', n)) from generate_series(1, 20000) n";
    assert_eq!(sql(&client, many).await, ["20000"]);
}

#[tokio::test]
async fn bad_input_gets_a_clear_error_and_stores_nothing() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    sql(&client, "select millpond.receive('jobs'), millpond.receive('old')").await;
    sql(&client, r"select millpond.set_defaults(allowed_queues => '{jobs,mail_?.*}')").await;
    sql(&client, "select millpond.receive('mail_1.out')").await;
    let cases = [
        ("send('old', '')", "MP403: \"old\" is not in `allowed_queues`"),
        ("send('mailx1.out', '')", "MP403"),
        ("receive('Jobs')", "MP403"),
        ("publish('t', '')", "MP403"),
        ("send(null, '')", "MP400: the queue name is null"),
        (r"send(E'a\nb', '')", "MP400: the queue name"),
        ("send('jobs', 'ready'::millpond.state)", "MP400: the body has the type"),
        ("send_batch('jobs', '{ready}'::millpond.state[])", "MP400: the body has the type"),
        ("publish('jobs', 'ready'::millpond.state)", "MP400: the body has the type"),
        ("receive('jobs', lease => '-1 year 361 days')", "MP400: `lease`"),
        ("send('jobs', null)", "MP400: the body is null"),
        ("send('jobs', repeat('x', 1048577))", "MP413: the body is 1048577 bytes"),
        ("send('jobs', '', id => '')", "MP400: the id"),
        ("send('jobs', '', key => '..')", "MP400: the key"),
        ("send('jobs', '', priority => -1)", "MP400: `priority`"),
        ("send('jobs', '', delay => '-1 s')", "MP400: `delay`"),
        ("send('jobs', '', lease => '0 s')", "MP400: `lease`"),
        ("send('jobs', '', deliver_at => 'infinity')", "MP400: `deliver_at`"),
        ("send('jobs', '', max_attempts => 0)", "MP400: `max_attempts`"),
        ("send('jobs', '', headers => '{\"a\":1}')", "MP400: `headers`"),
        ("send('jobs', '', headers => '[]')", "MP400: `headers`"),
        ("send_batch('jobs', array['a', null])", "MP400: the body is null"),
        ("send_batch('jobs', array['a', 'b'], array['x'])", "MP400: give as many"),
        ("send_batch('jobs', array[['a'], ['b']])", "MP400: give the bodies as a plain array"),
        ("send_batch('jobs', array_fill('a'::text, '{10001}'))", "MP413"),
        ("receive('jobs', 0)", "MP400: `max`"),
        ("ack('jobs', 'nonsense')", "MP400: \"nonsense\" is not a receipt"),
        ("ack('jobs', null)", "MP400: null is not a receipt"),
        ("ack('jobs', repeat('f', 60))", "MP409"),
        ("ack('jobs', repeat('0', 60))", "MP409"),
    ];
    for (call, expected) in cases {
        let refusal = try_sql(&client, &format!("select millpond.{call}")).await.unwrap_err();
        assert!(refusal.starts_with(expected), "{call}: {refusal}");
    }
    assert_eq!(sql(&client, "select count(*) from millpond.messages").await, ["0"]);
}

/// Returns how many pages are fetched to receive and ack `rounds` batches of 100 messages.
async fn pages_for(client: &Client, rounds: usize) -> u64 {
    let pages = "select sum(pg_stat_get_xact_blocks_fetched(oid)) from pg_class
                 where relnamespace = 'millpond'::regnamespace";
    let mut total = 0;
    for _ in 0..rounds {
        sql(
            client,
            "select count(*) from millpond.send_batch('jobs', array_fill(''::text, '{100}'))",
        )
        .await;
        let work = "select count(*), millpond.ack_batch('jobs', array_agg(receipt))
                    from millpond.receive('jobs', 100, '2 s')";
        let counted = sql(client, &format!("{pages}; {work}; {pages}")).await;
        assert_eq!(counted[1], "100|");
        total += counted[2].parse::<u64>().unwrap() - counted[0].parse::<u64>().unwrap();
    }
    total
}

#[tokio::test]
async fn an_old_snapshot_leaves_the_cost_of_a_receive_nearly_flat() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    let holder = connect(&database.url).await;
    sql(&holder, "begin isolation level repeatable read; select pg_current_xact_id()").await;
    let first = pages_for(&client, 100).await;
    pages_for(&client, 800).await;
    let last = pages_for(&client, 100).await;
    assert!(last < first * 3 / 2, "{first} pages at first, and {last} at last");
}

#[tokio::test]
async fn a_backlog_leaves_the_cost_of_a_receive_nearly_flat() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    // Plans are made now, for tables that are known to be empty.
    sql(&client, "vacuum analyze millpond.messages").await;
    let empty = pages_for(&client, 20).await;
    for options in
        ["", ", delay => '1 hour'", ", keys => array_fill('k'::text, '{10000}'), delay => '1 day'"]
    {
        let batch =
            format!("millpond.send_batch('jobs', array_fill(n::text, '{{10000}}'){options})");
        sql(&client, &format!("select count(*) from generate_series(1, 4) n, {batch}")).await;
    }
    let full = pages_for(&client, 20).await;
    assert!(full < empty * 2, "{empty} pages when empty, and {full} with a backlog");
}
