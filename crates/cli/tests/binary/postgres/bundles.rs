//! Results, bundles and `replace` in an application's own transactions.

use millpond::postgres::{ack, receive, send};
use millpond::*;

use super::transactions::{bodies, broker_and_client, commit_once_waited_for, take};
use super::*;

#[tokio::test]
async fn a_follower_runs_once_after_its_last_two_members_are_acked_side_by_side() {
    let (database, broker, first) = broker_and_client().await;
    let second = connect(&database.url).await;
    for level in ["read committed", "repeatable read"] {
        let name = level.replace(' ', "-");
        broker
            .send_batch("parts", ["a", "b"].map(|it| NewMessage::new(it).bundle(&name)))
            .await
            .unwrap();
        broker.send(Q, NewMessage::new(level).after(&name)).await.unwrap();
        let members = broker.receive("parts", Receive::new().max(2)).await.unwrap();
        // Neither transaction sees the other's ack, and neither may wait for the other.
        for (client, member) in [&first, &second].into_iter().zip(&members) {
            sql(client, &format!("begin isolation level {level}; set local lock_timeout = 1"))
                .await;
            ack(client, "parts", &member.receipt).await.unwrap();
        }
        sql(&first, "commit").await;
        sql(&first, "select millpond.maintain()").await;
        assert!(bodies(&broker).await.is_empty(), "a member's ack has not committed");
        sql(&second, "commit").await;
        assert_eq!(take(&broker).await.body, level.as_bytes());
        assert!(bodies(&broker).await.is_empty());
    }
}

#[tokio::test]
async fn a_follower_that_commits_after_its_last_member_has_ended_still_runs() {
    let (_database, broker, client) = broker_and_client().await;
    broker.send("parts", NewMessage::new("a").bundle("b")).await.unwrap();
    let member = broker.receive("parts", Receive::new()).await.unwrap().remove(0);
    sql(&client, "begin").await;
    send(&client, Q, NewMessage::new("follower").after("b")).await.unwrap();
    broker.ack("parts", [member.receipt]).await.unwrap();
    sql(&client, "commit").await;
    assert_eq!(take(&broker).await.body, b"follower");
}

#[tokio::test]
async fn an_open_replace_keeps_workers_off_the_old_job_until_it_ends() {
    let (_database, broker, client) = broker_and_client().await;
    let version = |body: &str| NewMessage::new(body).key("document").replace();
    for (end, runs) in [("commit", "new"), ("rollback", "old")] {
        broker.send(Q, version("old")).await.unwrap();
        sql(&client, "begin").await;
        assert!(send(&client, Q, version("new")).await.unwrap().replaced);
        assert!(bodies(&broker).await.is_empty());
        sql(&client, end).await;
        let job = take(&broker).await;
        assert_eq!(job.body, runs.as_bytes());
        broker.ack(Q, [job.receipt]).await.unwrap();
        assert!(bodies(&broker).await.is_empty());
    }
}

#[tokio::test]
async fn a_replace_adds_a_job_if_a_worker_is_starting_the_old_one() {
    let (database, broker, worker) = broker_and_client().await;
    let application = connect(&database.url).await;
    let version = |body: &str| NewMessage::new(body).key("document").replace();
    broker.send(Q, version("old")).await.unwrap();
    sql(&worker, "begin").await;
    let old = receive(&worker, Q, Receive::new()).await.unwrap().remove(0);
    sql(&application, "begin").await;
    assert!(!send(&application, Q, version("new")).await.unwrap().replaced);
    ack(&worker, Q, &old.receipt).await.unwrap();
    sql(&worker, "commit").await;
    sql(&application, "commit").await;
    assert_eq!(take(&broker).await.body, b"new");
}

#[tokio::test]
async fn sql_alone_runs_a_fan_in_and_reads_its_results() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    let run = async |statement: &str| sql(&client, statement).await;
    run("set search_path = millpond;
         select send('parts', id, id => id, bundle => 'b') from unnest('{x,y}'::text[]) id;
         select send('jobs', 'sum'::text, id => 'sum', after => 'b')")
    .await;
    run("select nack('parts', receipt, error => 'boom', dead => true) from receive('parts')").await;
    run("select ack('parts', receipt, result => '2') from receive('parts')").await;
    assert_eq!(run("select * from bundle('b')").await, ["0|0|1|1|0"]);
    run("select maintain()").await;
    assert!(run("select id from receive('jobs')").await.is_empty());

    assert_eq!(run("select retry('parts', 'x'), retry('parts', 'y')").await, ["t|f"]);
    run("select ack('parts', receipt, result => '1') from receive('parts')").await;
    run("select maintain()").await;
    assert_eq!(run("select id from receive('jobs')").await, ["sum"]);
    let results = run("select id, state, result from bundle_results('b')").await;
    assert_eq!(results, ["x|done|1", "y|done|2"]);
    let story = "select state, result, attempts -> 0 ->> 'error', attempts -> 1 ->> 'outcome'";
    assert_eq!(run(&format!("{story} from job('parts', 'x')")).await, ["done|1|boom|done"]);
    assert_eq!(run(&format!("{story} from jobs where id = 'x'")).await, ["done|1|boom|done"]);

    run("select send('parts', 'z'::text, bundle => 'c'), send('jobs', 'z'::text, after => 'c')")
        .await;
    assert_eq!(run("select cancel_bundle('c')").await, ["2"]);
}

/// Runs a bundle `b` of one member up to its follower, and returns the follower's receipt.
async fn run_up_to_the_follower(broker: &Broker) -> String {
    let jobs = [NewMessage::new("old").bundle("b"), NewMessage::new("old").after("b")];
    broker.send_batch(Q, jobs).await.unwrap();
    broker.ack(Q, [take(broker).await.receipt]).await.unwrap();
    take(broker).await.receipt
}

#[tokio::test]
async fn an_exchange_does_not_wait_for_a_transaction_that_adopts_its_member() {
    let (_database, broker, client) = broker_and_client().await;
    broker.send(Q, NewMessage::new("member").bundle("b")).await.unwrap();
    let job = take(&broker).await;
    // Adopting locks the member's row in this way, and not its job.
    sql(&client, "begin; select from millpond.members for update").await;

    let exchange = || Exchange::new([Q], Receive::new().max(0)).ack(Q, &job.receipt, None);
    assert_eq!(broker.exchange(exchange()).await.unwrap().settled[0].outcome, Outcome::Locked);
    sql(&client, "rollback").await;
    assert_eq!(broker.exchange(exchange()).await.unwrap().settled[0].outcome, Outcome::Ok);
}

#[tokio::test]
async fn a_member_that_joins_as_its_name_is_used_again_is_in_the_new_bundle() {
    let (_database, broker, late) = broker_and_client().await;
    let old_follower = run_up_to_the_follower(&broker).await;
    sql(&late, "begin").await;
    send(&late, "late", NewMessage::new("late").bundle("b")).await.unwrap();
    broker.ack(Q, [old_follower]).await.unwrap();
    broker.send(Q, NewMessage::new("new").bundle("b")).await.unwrap();
    sql(&late, "commit").await;

    broker.send(Q, NewMessage::new("follower").after("b")).await.unwrap();
    broker.ack(Q, [take(&broker).await.receipt]).await.unwrap();
    assert!(bodies(&broker).await.is_empty(), "the late member has not run");
    let member = broker.receive("late", Receive::new()).await.unwrap().remove(0);
    broker.ack("late", [member.receipt]).await.unwrap();
    assert_eq!(take(&broker).await.body, b"follower");
    assert_eq!(broker.bundle("b").await.unwrap().counts.done, 2);
}

#[tokio::test]
async fn a_follower_whose_snapshot_has_an_earlier_bundle_waits_for_the_new_one() {
    let (_database, broker, late) = broker_and_client().await;
    broker.ack(Q, [run_up_to_the_follower(&broker).await]).await.unwrap();
    sql(&late, "begin isolation level repeatable read; select 1").await;
    broker.send("parts", NewMessage::new("new").bundle("b")).await.unwrap();
    send(&late, Q, NewMessage::new("follower").after("b")).await.unwrap();
    sql(&late, "commit").await;
    // A receive in SQL reviews the bundle, unless the broker has just done so.
    assert!(receive(&late, Q, Receive::new()).await.unwrap().is_empty());
    let member = broker.receive("parts", Receive::new()).await.unwrap().remove(0);
    broker.ack("parts", [member.receipt]).await.unwrap();
    assert_eq!(take(&broker).await.body, b"follower");
}

#[tokio::test]
async fn a_parent_that_is_adding_children_holds_its_follower_and_escapes_no_cancel() {
    let (database, broker, worker) = broker_and_client().await;
    let jobs = [NewMessage::new("parent").bundle("b"), NewMessage::new("follower").after("b")];
    broker.send_batch(Q, jobs).await.unwrap();
    let parent = take(&broker).await;
    sql(&worker, "begin").await;
    ack(&worker, Q, &parent.receipt).await.unwrap();
    assert!(receive(&worker, Q, Receive::new()).await.unwrap().is_empty());
    send(&worker, Q, NewMessage::new("child").bundle("b")).await.unwrap();

    let observer = connect(&database.url).await;
    let commit = commit_once_waited_for(&worker, "transactionid", &observer);
    assert_eq!(tokio::join!(broker.cancel_bundle("b"), commit).0, Ok(2));
    assert!(bodies(&broker).await.is_empty());
}

#[tokio::test]
async fn a_replace_whose_id_another_transaction_takes_first_leaves_the_old_job() {
    let (database, broker, first) = broker_and_client().await;
    let (second, observer) = (connect(&database.url).await, connect(&database.url).await);
    let version = |body: &str| NewMessage::new(body).key("document").replace();
    broker.send(Q, version("old")).await.unwrap();
    sql(&first, "begin").await;
    send(&first, Q, NewMessage::new("other").id("taken")).await.unwrap();
    let replacing = send(&second, Q, version("new").id("taken"));
    assert!(
        tokio::join!(replacing, commit_once_waited_for(&first, "transactionid", &observer))
            .0
            .is_err()
    );
    // PostgreSQL reports an error before it rolls back, and until then both jobs are locked.
    sql(&second, "select").await;
    assert_eq!(bodies(&broker).await, ["old", "other"]);
}
