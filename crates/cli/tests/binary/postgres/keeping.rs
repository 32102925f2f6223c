//! The finished jobs that `keep_last` keeps, while an ack's batch still shares one row.

use millpond::*;

use super::transactions::{broker_and_client, commit_once_waited_for};
use super::*;

const SEND_THREE: &str = "select millpond.send_batch('jobs', '{a,b,c}'::text[])";
const ACK_THREE: &str =
    "select millpond.ack_batch('jobs', array_agg(receipt)) from millpond.receive('jobs', 3)";

#[tokio::test]
async fn sql_alone_reads_the_jobs_of_a_batch_before_and_after_maintenance() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    let run = async |statement: &str| sql(&client, statement).await;
    let ids = run(SEND_THREE).await;
    run(ACK_THREE).await;
    for packs in ["1", "0"] {
        assert_eq!(run("select count(*) from millpond.packs").await, [packs]);
        let story = "select body, state, attempts -> 0 ->> 'outcome'";
        let all = run(&format!("{story} from millpond.jobs order by 1")).await;
        assert_eq!(all, ["a|done|done", "b|done|done", "c|done|done"]);
        let one = run(&format!("{story} from millpond.job('jobs', '{}')", ids[1])).await;
        assert_eq!(one, ["b|done|done"]);
        run("select millpond.maintain()").await;
    }
}

#[tokio::test]
async fn maintenance_leaves_only_the_latest_of_many_batches() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    let run = async |statement: &str| sql(&client, statement).await;
    run(SEND_THREE).await;
    run(&format!("{ACK_THREE}; update millpond.queues set keep_last = 4")).await;
    // These are more packs than one step removes.
    run(&format!("{SEND_THREE}; {ACK_THREE};").repeat(1100)).await;
    while run("select millpond.maintain()").await != ["0"] {}
    let left = "select (select count(*) from millpond.packs), count(*) from millpond.messages";
    assert_eq!(run(left).await, ["0|4"]);
}

#[tokio::test]
async fn a_batch_whose_ack_commits_late_is_kept_only_if_it_is_still_among_the_latest() {
    let (_database, broker, late) = broker_and_client().await;
    broker.configure("jobs", SettingsChange::new().keep_last(5)).await.unwrap();
    for (later_jobs, is_kept) in [(2, true), (6, false)] {
        let ids = sql(&late, SEND_THREE).await;
        sql(&late, &format!("begin; {ACK_THREE}")).await;
        broker.send_batch("jobs", vec![""; later_jobs]).await.unwrap();
        let jobs = broker.receive("jobs", Receive::new().max(later_jobs)).await.unwrap();
        broker.ack("jobs", jobs.into_iter().map(|job| job.receipt)).await.unwrap();
        assert_eq!(broker.message("jobs", &ids[0]).await.unwrap().state, State::Ready);
        sql(&late, "commit").await;
        assert_eq!(broker.message("jobs", &ids[0]).await.is_ok(), is_kept);
    }
}

#[tokio::test]
async fn a_job_is_found_at_every_moment_of_its_ack() {
    let (_database, broker, worker) = broker_and_client().await;
    for _ in 0..200 {
        let id = sql(&worker, SEND_THREE).await.remove(0);
        let watch =
            async { while broker.message("jobs", &id).await.unwrap().state != State::Done {} };
        tokio::join!(watch, sql(&worker, ACK_THREE));
    }
}

#[tokio::test]
async fn maintenance_says_that_more_is_due_until_it_has_been_through_all_queues() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    for queue in 0..250 {
        for statement in [SEND_THREE, ACK_THREE] {
            sql(&client, &statement.replace("jobs", &queue.to_string())).await;
        }
    }
    assert_eq!(sql(&client, "select count(*) from millpond.packs").await, ["250"]);
    while sql(&client, "select millpond.maintain()").await != ["0"] {}
    assert_eq!(sql(&client, "select count(*) from millpond.packs").await, ["0"]);
}

#[tokio::test]
async fn a_purge_removes_the_jobs_that_another_transaction_is_unpacking() {
    let (database, broker, tidying) = broker_and_client().await;
    let observer = connect(&database.url).await;
    // This lock keeps the broker's own maintenance from unpacking the jobs first.
    sql(&tidying, "begin; set local search_path = millpond; select _lock('maintain', 0)").await;
    sql(&observer, SEND_THREE).await;
    sql(&observer, ACK_THREE).await;
    sql(&tidying, "select maintain()").await;
    let commit = commit_once_waited_for(&tidying, "advisory", &observer);
    assert_eq!(tokio::join!(broker.purge("jobs", Purge::All), commit).0, Ok(3));
    assert_eq!(sql(&observer, "select count(*) from millpond.jobs").await, ["0"]);
}
