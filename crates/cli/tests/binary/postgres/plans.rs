//! A connection keeps the plans that it made while the tables were nearly empty.

use super::*;

/// Runs a few jobs of each kind through the queue `jobs`.
const ROUND: &str = "
    select send_batch('jobs', '{a,b}'::text[]);
    select ack_batch('jobs', array_agg(receipt)) from receive('jobs', 9);
    select send_batch('jobs', '{a,b}'::text[], bundle => 'b'), send('jobs', 'c'::text, after => 'b');
    select ack_batch('jobs', array_agg(receipt)) from receive('jobs', 9);
    select cancel_bundle('b');
    select send('jobs', n::text, key => 'k', replace => true) from generate_series(1, 2) n;
    select ack('jobs', receipt, result => '1') from receive('jobs');
    select send('jobs', 'a'::text, id => gen_random_uuid()::text);
    select nack('jobs', receipt, delay => '0') from receive('jobs');
    select ack('jobs', receipt) from receive('jobs');";

#[tokio::test]
async fn plans_for_empty_tables_do_not_read_a_later_backlog() {
    for keep_last in [0, 1000] {
        let database = migrated().await;
        let client = connect(&database.url).await;
        let run = async |statement: &str| sql(&client, statement).await;
        run(&format!("set search_path = millpond; update defaults set keep_last = {keep_last}"))
            .await;
        run("vacuum analyze").await;
        run(ROUND).await;

        // In one transaction, autovacuum cannot see the backlog and have the plans made again.
        run("begin;
             select send_batch('other', array_fill('x'::text, '{2000}'), bundle => 'other');
             select send_batch('other', array_fill('x'::text, '{2000}'), after => 'other')")
        .await;
        let count = "select sum(pg_stat_get_xact_tuples_returned(oid)) from pg_class
                     where relnamespace = 'millpond'::regnamespace";
        let rows_read = async || run(count).await[0].parse::<u64>().unwrap();
        let before = rows_read().await;
        run(ROUND).await;
        let read = rows_read().await - before;
        assert!(read < 2000, "with a keep_last of {keep_last}, a round read {read} rows");
    }
}
