//! No cost grows with a backlog, or with what is idle. These tests count the index entries that
//! calls read, which unlike their time is the same in every run.

use millpond::*;

use super::transactions::broker_and_client;
use super::*;

/// Returns how many rows and index entries a statement reads, dead ones included.
pub async fn rows_read(client: &Client, statement: &str) -> u64 {
    counted(client, "tuples_returned", statement).await
}

/// Returns what a statement adds to one of PostgreSQL's counters, over all tables and indexes.
async fn counted(client: &Client, counter: &str, statement: &str) -> u64 {
    let count = format!(
        "select sum(pg_stat_get_xact_{counter}(oid)) from pg_class where relnamespace = 'millpond'::regnamespace"
    );
    let rows = sql(client, &format!("begin; {count}; {statement}; {count}; commit")).await;
    let [before, after] = [rows.first(), rows.last()].map(|it| it.unwrap().parse::<u64>().unwrap());
    after - before
}

/// Calls `maintain()` until all that is due is done, and nothing is left to look at again.
pub async fn maintain_fully(client: &Client) {
    let step = "select maintain(); select exists (table changes) or exists (select from agenda where due_at < _now() + 2)";
    eventually("it is quiet", async || (sql(client, step).await == ["0", "f"]).then_some(())).await;
}

#[tokio::test]
async fn counts_metrics_and_a_full_queue_read_no_backlog() {
    let (_database, client) = inside().await;
    for options in ["", ", delay => '1 day'", ", keys => array_fill('k'::text, '{3000}')"] {
        let batch = format!("send_batch('jobs', array_fill(''::text, '{{3000}}'){options})");
        sql(&client, &format!("select count(*) from {batch}")).await;
    }
    sql(&client, "update queues set max_messages = 9001").await;
    maintain_fully(&client).await;
    let send = format!(
        "select from _call_commit(20, '{{jobs}}', '{{1}}', '{{0}}', '{{x}}', '{{t}}'{})",
        ", null".repeat(16)
    );
    let work = "select ack('jobs', receipt) from receive('jobs')";
    let calls = [&send, work, &send, "select _call_queue('jobs')", "select _call_vitals('', 9)"];
    for call in calls {
        let read = rows_read(&client, call).await;
        assert!(read < 200, "{call} read {read} rows");
    }
    assert!(try_sql(&client, &send).await.unwrap_err().contains("holds 9001 unfinished"));
}

#[tokio::test]
async fn counts_take_in_a_transaction_that_was_open_while_they_were_added_up() {
    let (database, client) = inside().await;
    let sender = connect(&database.url).await;
    let ready = "select ready from _tallied(array[_id_of('jobs')])";
    sql(&sender, "begin; select millpond.send('jobs', 'late')").await;
    for _ in 0..2 {
        sql(&client, "select send('jobs', 'prompt')").await;
        maintain_fully(&client).await;
    }
    assert_eq!(sql(&client, ready).await, ["2"]);
    sql(&sender, "commit").await;
    assert_eq!(sql(&client, ready).await, ["3"]);
    maintain_fully(&client).await;
    assert_eq!(sql(&client, "select ready from tallies").await, ["3"]);
}

#[tokio::test]
async fn a_tally_is_corrected_after_rows_were_deleted_by_hand() {
    let (database, client) = inside().await;
    sql(&client, "select send_batch('jobs', '{a,b,c}'::text[])").await;
    maintain_fully(&client).await;
    sql(&client, "delete from messages where body <> 'c'").await;
    database.set_clock_ahead_by(3_600_001);
    let broker = Broker::open(&database.url).await.unwrap();
    let ready = async || broker.queue(Q).await.unwrap().counts.ready;
    eventually("it is counted again", async || (ready().await == 1).then_some(())).await;
}

#[tokio::test]
async fn maintenance_reads_nothing_that_is_idle_and_still_finds_what_falls_due() {
    let (database, client) = inside().await;
    let fill = "update policy set retain_for = 600000;
        select send('q' || n, '', ttl => '10 minutes'), publish('t' || n, '') from generate_series(1, 300) n";
    sql(&client, fill).await;
    maintain_fully(&client).await;
    for call in ["select maintain()", "select _call_overdue_topics()"] {
        let scans = counted(&client, "numscans", call).await;
        assert!(scans < 50, "{call} made {scans} scans");
    }

    let left = "select (select count(*) from events), count(*) from messages where state = 'ready'";
    assert_eq!(sql(&client, left).await, ["300|300"]);
    database.set_clock_ahead_by(600_001);
    while sql(&client, "select maintain()").await != ["0"] {}
    assert_eq!(sql(&client, left).await, ["0|0"]);
}

#[tokio::test]
async fn schedules_that_are_due_together_share_statements_but_not_refusals() {
    let (database, broker, client) = broker_and_client().await;
    broker.configure("full", SettingsChange::new().max_messages(0)).await.unwrap();
    let queue_of = |n: usize| if n == 40 { "full" } else { ["even", "odd"][n % 2] };
    for n in 0..100 {
        let yearly = NewSchedule::new(Timing::cron("0 0 1 1 *"), queue_of(n), n.to_string());
        broker.set_schedule(&n.to_string(), yearly).await.unwrap();
    }
    database.set_clock_ahead_by(366 * 86_400_000);
    let sent = "select count(distinct xmin::text) from millpond.messages having count(*) = 99";
    let statements = eventually("they have run", async || sql(&client, sent).await.pop()).await;
    assert!(statements.parse::<u32>().unwrap() <= 8, "they took {statements} statements");

    for n in (0..100).filter(|n| *n != 40) {
        let schedule = broker.schedule(&n.to_string()).await.unwrap();
        let id = &schedule.history[0].id;
        assert_eq!(broker.message(queue_of(n), id).await.unwrap().body, n.to_string().as_bytes());
    }
    let refusal = async || broker.schedule("40").await.unwrap().last_error;
    assert!(eventually("it is refused", refusal).await.contains("max_messages"));
}

#[tokio::test]
async fn the_ack_of_a_batch_reads_no_large_body() {
    let (_database, client) = inside().await;
    let send = "select send('jobs', (select string_agg(gen_random_uuid()::text, '') from generate_series(n, 999)))
        from generate_series(1, 2) n";
    sql(&client, send).await;
    let receipts =
        sql(&client, "select array_agg(receipt) from receive('jobs', 2)").await.remove(0);
    let fetched = "select pg_stat_get_xact_blocks_fetched(reltoastrelid) from pg_class where oid = 'messages'::regclass";
    let ack =
        format!("begin; {fetched}; select ack_batch('jobs', '{receipts}'); {fetched}; commit");
    let rows = sql(&client, &ack).await;
    assert_eq!(rows.first(), rows.last());
}

#[tokio::test]
async fn a_queue_that_was_emptied_is_left_alone() {
    let (database, client) = inside().await;
    sql(&client, "select send('jobs', '')").await;
    sql(&client, "select ack('jobs', receipt) from receive('jobs')").await;
    maintain_fully(&client).await;
    sql(&client, "select _call_purge(null, 'jobs', null)").await;
    database.set_clock_ahead_by(8 * 86_400_000);
    maintain_fully(&client).await;
    assert_eq!(sql(&client, "select due_at > _now() + 60000 from agenda").await, ["t"]);
}

#[tokio::test]
async fn truncating_the_messages_clears_their_counts() {
    let (_database, client) = inside().await;
    sql(&client, "select send('jobs', 'tallied')").await;
    maintain_fully(&client).await;
    sql(&client, "select send('jobs', 'noted'); truncate messages; select send('jobs', 'new')")
        .await;
    assert_eq!(sql(&client, "select ready from _tallied(array[_id_of('jobs')])").await, ["1"]);
}
