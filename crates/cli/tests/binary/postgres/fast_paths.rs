//! The shortcuts that most calls take give the same results as the paths that they bypass.

use super::transactions::commit_once_waited_for;
use super::*;

#[tokio::test]
async fn an_applications_receive_leases_as_a_brokers_does() {
    let (_database, client) = inside().await;
    let jobs = "select send($q, 'plain'), send($q, 'own', lease => '7 s', max_attempts => 3),
        send($q, 'short', timeout => '2 s', max_attempts => -1), send($q, 'first', priority => 1)";
    let rows =
        "select to_jsonb(m) - '{queue_id,ticket,identity,token,created_at,leased_at,at}'::text[],
        case when at < _never() then at - leased_at end, token is null
        from messages m where queue_id = _id_of($q) order by ticket";
    let settings = ["lease = 30000", "lease = null, max_attempts = null", "timeout = 5000"];
    for (n, change) in settings.iter().enumerate() {
        sql(&client, &format!("update defaults set {change}")).await;
        for lease in ["null", "9000"] {
            let by_application = format!(
                "select body, max_attempts, lease_length, lease_expires_at is null
                from receive($q, 9, {lease} * interval '1 ms', 'worker')"
            );
            let by_broker = format!(
                "select convert_from(body, 'UTF8'), coalesce(max_attempts, -1), lease * interval '1 ms', at = _never()
                from _call_deliver(20, $q, true, 9, {lease}, null, '{{1}}', '{{worker}}')"
            );
            let mut results = Vec::new();
            for (side, receive) in [by_application, by_broker].iter().enumerate() {
                let queue = format!("'{n} {lease} {side}'");
                sql(&client, &jobs.replace("$q", &queue)).await;
                results
                    .push(sql(&client, &format!("{receive}; {rows}").replace("$q", &queue)).await);
            }
            assert_eq!(results[0].len(), 8);
            assert_eq!(results[0], results[1], "with {change}, and a lease of {lease}");
        }
    }
}

#[tokio::test]
async fn a_batch_with_a_repeated_or_malformed_receipt_acks_nothing() {
    for (keep_last, key) in [(0, "null"), (0, "n::text"), (1000, "null"), (1000, "n::text")] {
        let (_database, client) = inside().await;
        sql(&client, &format!("update defaults set keep_last = {keep_last}")).await;
        sql(
            &client,
            &format!("select send('jobs', '', key => {key}) from generate_series(1, 2) n"),
        )
        .await;
        let receipts = sql(&client, "select receipt from receive('jobs', 2)").await;
        let [first, second] = &receipts[..] else { panic!("{receipts:?}") };
        let ack = async |last: &str| {
            try_sql(&client, &format!("select ack_batch('jobs', array['{first}', '{last}'])")).await
        };
        assert!(ack(first).await.unwrap_err().contains("is not held"));
        for malformed in ["", "é", &second[..59], &format!("{second}0"), &second.to_uppercase()] {
            assert!(ack(malformed).await.unwrap_err().contains("is not a receipt"), "{malformed}");
        }
        ack(second).await.unwrap();
        assert_eq!(
            sql(&client, "select ready, leased from _tallied(array[_id_of('jobs')])").await,
            ["0|0"]
        );
    }
}

/// The sender has the gate from a receive, so it leaves no note for the key of the job that it holds.
#[tokio::test]
async fn a_job_that_is_held_under_the_gate_gets_the_turn_of_an_ack_that_it_could_not_see() {
    for is_send_first in [true, false] {
        let (database, sender) = inside().await;
        let worker = connect_in_schema(&database).await;
        sql(
            &worker,
            "select send('jobs', 'running', key => 'k'), send('jobs', 'other', key => 'other')",
        )
        .await;
        let receipts = sql(&worker, "select receipt from receive('jobs', 2)").await;
        sql(&worker, &format!("select ack('jobs', '{}')", receipts[1])).await;

        sql(&worker, &format!("begin; select ack('jobs', '{}')", receipts[0])).await;
        sql(&sender, "begin; select receive('jobs'); select send('jobs', 'held', key => 'k')")
            .await;
        assert_eq!(sql(&sender, "select count(*) from turns").await, ["0"]);
        for session in if is_send_first { [&sender, &worker] } else { [&worker, &sender] } {
            sql(session, "commit; select maintain()").await;
        }
        assert_eq!(sql(&worker, "select body from receive('jobs')").await, ["held"]);
    }
}

/// Sends and acks a job with a key, so that the next receive takes the gate to give that key a turn.
const LEAVE_A_TURN: &str =
    "select send('jobs', '', key => 'other'); select ack('jobs', receipt) from receive('jobs')";

#[tokio::test]
async fn a_job_that_is_held_under_the_gate_behind_a_duplicate_gets_its_turn() {
    let (database, sender) = inside().await;
    let [rival, observer] = [connect(&database.url).await, connect(&database.url).await];
    sql(&sender, LEAVE_A_TURN).await;
    sql(&rival, "begin; select millpond.send('jobs', 'original', id => 'x', delay => '1 day')")
        .await;
    let send = "select receive('jobs'); select send_batch('jobs', '{again,next}'::text[], '{x,y}', '{k,k}')";
    tokio::join!(sql(&sender, send), commit_once_waited_for(&rival, "transactionid", &observer));
    assert_eq!(sql(&sender, "select body from receive('jobs')").await, ["next"]);
}

#[tokio::test]
async fn a_job_that_is_held_under_the_gate_in_a_crowded_line_gets_its_turn() {
    let (_database, client) = inside().await;
    let crowd = "update defaults set key_concurrency = 5000, lease = null;
        select count(*) from array_fill('k'::text, array[_most_read_in_line()]) k, send_batch('jobs', k, keys => k);
        select count(*) from receive('jobs', 5000)";
    sql(&client, crowd).await;
    sql(&client, LEAVE_A_TURN).await;
    sql(&client, "select receive('jobs'); select send('jobs', 'next', key => 'k')").await;
    assert_eq!(sql(&client, "select body from receive('jobs')").await, ["next"]);
}

#[tokio::test]
async fn keys_that_are_acked_together_get_their_turns_in_that_order_over_several_steps() {
    let (_database, client) = inside().await;
    let send = "select count(*) from (select array_agg(n::text) keys from generate_series(1, 2345) n) listed,
        send_batch('jobs', keys, keys => keys)";
    sql(&client, send).await;
    let receive = "select array_agg(receipt order by key::integer desc) from receive('jobs', 9999)";
    let receipts = sql(&client, receive).await.remove(0);
    // This receive takes the notes of the send, so that only those of the ack are left.
    sql(
        &client,
        &format!("{send}; select receive('jobs'); select ack_batch('jobs', '{receipts}')"),
    )
    .await;
    let mut keys = Vec::new();
    for _ in 0..5 {
        keys.extend(sql(&client, "select key from receive('jobs', 9999)").await);
    }
    assert_eq!(keys, (1..=2345).rev().map(|n| n.to_string()).collect::<Vec<_>>());
}
