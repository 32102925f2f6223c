//! No cost grows with the age of an open transaction, and its jobs are never passed over.

use super::costs::{maintain_fully, rows_read};
use super::*;

/// Passes a job for each of a hundred keys.
const KEYED_ROUND: &str = "
    select count(*) from send_batch('jobs', array_fill(''::text, '{100}'), keys => array(select generate_series(1, 100)::text));
    select ack_batch('jobs', array_agg(receipt)) from receive('jobs', 100)";
/// How many rows such a round reads at most, if it has floors. After sixty rounds it reads twice as
/// many without them.
const MOST_READ_IN_ROUND: u64 = 12_000;

/// Runs `statement` in a transaction that stays open, and then passes many jobs beside it.
async fn pass_jobs_beside(database: &Database, client: &Client, statement: &str) -> Client {
    let stalled = connect(&database.url).await;
    sql(client, "select send('other', ''), receive('jobs')").await;
    sql(&stalled, &format!("begin; set search_path = millpond; {statement}")).await;
    database.set_clock_ahead_by(1000);
    for _ in 0..60 {
        sql(client, KEYED_ROUND).await;
    }
    stalled
}

#[tokio::test]
async fn the_end_of_a_stalled_transaction_costs_other_queues_nothing() {
    for (queue, end) in [("other", "commit"), (Q, "rollback")] {
        let (database, client) = inside().await;
        let send = format!("select send('{queue}', 'stalled')");
        let stalled = pass_jobs_beside(&database, &client, &send).await;
        // This keeps the entries of the finished jobs from being marked as dead.
        let reader = connect(&database.url).await;
        sql(&reader, "begin isolation level repeatable read; select").await;
        sql(&client, "select maintain()").await;
        sql(&stalled, end).await;
        // Each look is rolled back, so that the second gains nothing by the first.
        for before in ["select", "select maintain()"] {
            sql(&client, before).await;
            let look = format!("savepoint look; {KEYED_ROUND}; rollback to look");
            let read = rows_read(&client, &look).await;
            assert!(read < MOST_READ_IN_ROUND, "after `{end}; {before}`, it read {read} rows");
        }
    }
}

#[tokio::test]
async fn a_stalled_job_is_next_whenever_maintenance_has_run() {
    let send = "select send('jobs', 'stalled', key => '1')";
    let maintain = "select maintain()";
    // Maintenance runs in the transaction itself, beside it, or after it.
    for (within, beside, after) in
        [("", "", maintain), ("", maintain, ""), ("", maintain, maintain), (maintain, "", maintain)]
    {
        let (database, client) = inside().await;
        let stalled = pass_jobs_beside(&database, &client, &format!("{send}; {within}")).await;
        sql(&client, &format!("select send('jobs', 'last', key => '1'); {beside}")).await;
        sql(&stalled, "commit").await;
        sql(&client, after).await;
        assert_eq!(sql(&client, "select body from receive('jobs', 2)").await, ["stalled"]);
    }
}

#[tokio::test]
async fn a_stalled_transaction_receives_its_own_job() {
    let (database, client) = inside().await;
    let send = "select send('jobs', 'stalled'), maintain()";
    let stalled = pass_jobs_beside(&database, &client, send).await;
    assert_eq!(sql(&stalled, "select body from receive('jobs')").await, ["stalled"]);
}

#[tokio::test]
async fn renewed_floors_spare_calls_the_scan_and_last_only_while_they_save_anything() {
    let (database, client) = inside().await;
    let stalled = pass_jobs_beside(&database, &client, "select send('other', '')").await;
    let renew = "select _call_renew_floors(100)";
    sql(&client, "select maintain()").await;
    database.set_clock_ahead_by(40_000);
    sql(&client, renew).await;
    database.set_clock_ahead_by(80_000);
    let read = rows_read(&client, KEYED_ROUND).await;
    assert!(read < MOST_READ_IN_ROUND, "it read {read} rows");

    sql(
        &client,
        "select send('jobs', 'by hand'); update messages set ticket = 1 where body = 'by hand'",
    )
    .await;
    sql(&client, renew).await;
    let work = "select body, ack('jobs', receipt) from receive('jobs')";
    assert_eq!(sql(&client, work).await, ["by hand|"]);

    sql(&stalled, "rollback").await;
    sql(&client, "truncate messages, turns").await;
    database.set_clock_ahead_by(120_000);
    sql(&client, renew).await;
    assert_eq!(sql(&client, "select count(*) from floors").await, ["0"]);
}

#[tokio::test]
async fn renewed_floors_do_not_pass_a_lease_that_is_resuming() {
    let (database, client) = inside().await;
    let stalled = connect_in_schema(&database).await;
    let resuming = connect_in_schema(&database).await;
    let reader = connect(&database.url).await;
    sql(&reader, "begin isolation level repeatable read; select").await;
    sql(&client, "update defaults set key_concurrency = 2").await;
    sql(&client, "select send('jobs', 'late', key => 'k', max_attempts => 1)").await;
    let late = sql(&client, "select receipt from receive('jobs', 1, '1 s')").await.remove(0);
    database.set_clock_ahead_by(2000);
    sql(&client, "select maintain()").await;
    sql(&stalled, "begin; select send('jobs', 'stalled', key => 'k')").await;
    database.set_clock_ahead_by(3000);
    let pass =
        "select send('jobs', '', key => 'k'); select ack('jobs', receipt) from receive('jobs')";
    for _ in 0..60 {
        sql(&client, pass).await;
    }
    sql(&client, "select _raise_floors(_floors(_id_of('jobs'), _now()), '{}', '{k}')").await;
    sql(&stalled, "commit").await;

    database.set_clock_ahead_by(35_000);
    let running = sql(&client, "select receipt from receive('jobs')").await.remove(0);
    sql(&resuming, &format!("begin; select extend('jobs', '{late}', '1 h', late => true)")).await;
    sql(&client, &format!("select ack('jobs', '{running}')")).await;
    sql(&client, "select _call_renew_floors(100)").await;
    sql(&resuming, "commit").await;
    sql(&client, "select send_batch('jobs', '{a,b}'::text[], keys => '{k,k}')").await;
    assert_eq!(sql(&client, "select body from receive('jobs', 2)").await, ["a"]);
}

#[tokio::test]
async fn renewed_floors_do_not_pass_a_job_that_is_being_imported() {
    let (database, client) = inside().await;
    let _stalled = pass_jobs_beside(&database, &client, "select send('other', '')").await;
    let importer = connect_in_schema(&database).await;
    let import = "begin; select _call_restore(100, 'jobs',
        '[{\"state\": \"scheduled\", \"at\": 1, \"created_at\": 1, \"attempts\": 0, \"extensions\": 0, \"has_lapsed\": false}]',
        '{overdue}', '{true}', '{id}', null, null, null, null, null, null)";
    database.set_clock_ahead_by(35_000);
    sql(&importer, import).await;
    sql(&client, "select _call_renew_floors(100)").await;
    sql(&importer, "commit").await;
    assert_eq!(sql(&client, "select body from receive('jobs')").await, ["overdue"]);
}

#[tokio::test]
async fn a_stalled_send_slows_no_queue_and_is_still_next_when_it_commits() {
    for (queue, end, next) in
        [("other", "commit", "last"), (Q, "commit", "stalled"), (Q, "rollback", "last")]
    {
        let (database, client) = inside().await;
        let stalled = connect(&database.url).await;
        sql(&client, "select send('jobs', ''), publish('t', '')").await;
        let open = format!(
            "begin; select millpond.send('{queue}', 'stalled'), millpond.publish('t', 'stalled')"
        );
        sql(&stalled, &open).await;
        database.set_clock_ahead_by(1000);
        for _ in 0..8 {
            sql(&client, "select count(*) from send_batch('jobs', array_fill(''::text, '{999}'))")
                .await;
            sql(&client, "select ack_batch('jobs', array_agg(receipt)) from receive('jobs', 1000)")
                .await;
            sql(&client, "select count(publish('t', '')) from generate_series(1, 1100)").await;
            sql(&client, "select _call_topic('t')").await;
        }
        for call in ["select from receive('jobs', 1000)", "select _has_events('t', null, 0)"] {
            // The first call passes the last batch, and raises the floors.
            sql(&client, call).await;
            let read = rows_read(&client, call).await;
            assert!(read < 200, "{call} read {read} rows");
        }

        sql(&client, "select send('jobs', 'last')").await;
        sql(&stalled, end).await;
        assert_eq!(sql(&client, "select body from receive('jobs')").await, [next]);
        let events = "select _call_topic('t')::json -> 'end_offset'";
        assert_eq!(sql(&client, events).await, [if end == "commit" { "8802" } else { "8801" }]);
    }
}

#[tokio::test]
async fn a_busy_key_reads_neither_its_finished_jobs_nor_its_backlog() {
    for (key_concurrency, left) in [("100", 0), ("null", 2000)] {
        let (database, client) = inside().await;
        let stalled = connect(&database.url).await;
        sql(&client, &format!("update defaults set key_concurrency = {key_concurrency}")).await;
        let fill = |count| {
            format!(
                "select count(*) from send_batch('jobs', array_fill(''::text, '{{{count}}}'),
                keys => array_fill('k'::text, '{{{count}}}'))"
            )
        };
        let work = "select ack_batch('jobs', array_agg(receipt)) from receive('jobs', 100)";
        sql(&stalled, "begin; select millpond.send('jobs', 'stalled', key => 'k')").await;
        sql(&client, &fill(3000 + left)).await;
        database.set_clock_ahead_by(1000);
        for _ in 0..30 {
            sql(&client, work).await;
        }
        let lines = "select _line_effort()";
        let rows =
            sql(&client, &format!("begin; {lines}; {}; {work}; {lines}; commit", fill(1))).await;
        let read = rows[3].parse::<u64>().unwrap() - rows[0].parse::<u64>().unwrap();
        assert!(read < 4000, "with a key_concurrency of {key_concurrency}, it read {read} rows");

        sql(&stalled, "commit").await;
        assert_eq!(sql(&client, "select body from receive('jobs')").await, ["stalled"]);
    }
}

#[tokio::test]
async fn hundreds_of_busy_keys_do_not_read_their_finished_jobs() {
    let (database, client) = inside().await;
    let stalled = connect(&database.url).await;
    sql(&stalled, "begin; select millpond.send('other', '')").await;
    database.set_clock_ahead_by(1000);
    sql(&client, "update defaults set key_concurrency = 100").await;
    // This passes `each` jobs for each of a hundred keys.
    let work = |hundred: usize, each: usize| {
        format!(
            "select count(*) from send_batch('jobs', array_fill(''::text, array[100 * {each}]),
                keys => array(select '{hundred} ' || generate_series(1, 100 * {each}) % 100));
            select ack_batch('jobs', array_agg(receipt)) from receive('jobs', 100 * {each})"
        )
    };
    // The second round passes the jobs of the first, and raises the floors.
    for each in [80, 1] {
        for hundred in 0..3 {
            sql(&client, &work(hundred, each)).await;
        }
    }
    for hundred in 0..3 {
        let read = rows_read(&client, &work(hundred, 1)).await;
        assert!(read < 10_000, "a hundred jobs read {read} rows");
    }
}

#[tokio::test]
async fn a_queues_concurrency_holds_beside_a_stalled_send_and_reads_no_finished_jobs() {
    let (database, client) = inside().await;
    let stalled = connect(&database.url).await;
    sql(&client, "update defaults set concurrency = 1000; select receive('jobs')").await;
    sql(&stalled, "begin; select millpond.send('other', '')").await;
    database.set_clock_ahead_by(1000);
    sql(&client, "select count(*) from send_batch('jobs', array_fill(''::text, '{9000}'))").await;
    for _ in 0..6 {
        sql(&client, "select ack_batch('jobs', array_agg(receipt)) from receive('jobs', 1000)")
            .await;
    }
    assert_eq!(sql(&client, "select count(*) from receive('jobs', 999)").await, ["999"]);
    sql(&client, "select maintain()").await;
    let read =
        rows_read(&client, "select _room(_queue('jobs'), _floors(_id_of('jobs'), _now()), _now())")
            .await;
    assert!(read < 200, "it read {read} rows");
    assert_eq!(sql(&client, "select count(*) from receive('jobs', 999)").await, ["1"]);
}

#[tokio::test]
async fn a_receive_that_finds_nothing_holds_no_floor_back() {
    let (_database, client) = inside().await;
    sql(&client, "select receive('jobs')").await;
    let idle = "begin; select receive('jobs'); select count(*) from _pinning_transactions()";
    assert_eq!(sql(&client, idle).await, ["0"]);
}

#[tokio::test]
async fn only_a_busy_topic_gets_floors_for_brokers_to_renew() {
    let (_database, client) = inside().await;
    for (events, floors) in [(1, "0"), (3000, "1")] {
        sql(&client, &format!("select count(publish('t', '')) from generate_series(1, {events})"))
            .await;
        sql(&client, "select _call_topic('t')").await;
        sql(&client, "select _call_topic('t')").await;
        assert_eq!(sql(&client, "select count(*) from floors").await, [floors]);
    }
}

#[tokio::test]
async fn a_topic_does_not_read_what_it_has_removed_beside_an_open_transaction() {
    for retention in ["retain_bytes = 1000", "retain_for = 1000"] {
        let (database, client) = inside().await;
        let stalled = connect(&database.url).await;
        sql(&stalled, "begin; select pg_current_xact_id()").await;
        sql(
            &client,
            &format!("update policy set retain_bytes = 1000000; update policy set {retention}"),
        )
        .await;
        sql(
            &client,
            "select count(publish('t', '')) from generate_series(1, 4000); select maintain()",
        )
        .await;
        database.set_clock_ahead_by(2000);
        maintain_fully(&client).await;
        let read = rows_read(
            &client,
            "select _call_read('t', 'start', 0, 1), _maintain_topic(_topic('t'))",
        )
        .await;
        assert!(read < 200, "with {retention}, it read {read} rows");
    }
}
