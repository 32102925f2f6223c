//! What an open transaction has locked holds up nothing else.

use millpond::postgres::{ack, send};
use millpond::*;
use millpond_core::internal::CommitInternals;
use tokio::task::JoinSet;

use super::rules::served;
use super::transactions::{bodies, broker_and_client, take};
use super::*;

const HOUR: Duration = Duration::from_hours(1);

/// Waits until a broker's statement is locked out of a job. One that settles around locks waits for
/// none, so it shows only as its connection's last statement.
async fn until_locked_out(observer: &Client) {
    let locked_out = "select from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()
        and (wait_event = 'transactionid' or query like '%\\_around\\_locks%')";
    eventually("a statement is locked out", async || sql(observer, locked_out).await.pop()).await;
}

/// Sends and receives jobs with the ids 0, 1 and so on, and returns their receipts.
async fn running(broker: &Broker, count: usize) -> Vec<String> {
    broker.send_batch(Q, (0..count).map(|n| NewMessage::new("").id(n.to_string()))).await.unwrap();
    let jobs = broker.receive(Q, Receive::new().max(count).lease(HOUR)).await.unwrap();
    jobs.into_iter().map(|job| job.receipt).collect()
}

#[tokio::test]
async fn an_open_duplicate_of_a_running_job_holds_up_nothing() {
    let (_database, broker, mut client) = broker_and_client().await;
    let receipts = running(&broker, 8).await;
    let transaction = client.transaction().await.unwrap();
    assert!(send(&transaction, Q, NewMessage::new("").id("0")).await.unwrap().duplicate);
    assert_eq!(broker.extend(Q, &receipts, None).await.unwrap(), [Outcome::Ok; 8]);
    assert_eq!(broker.ack(Q, &receipts).await.unwrap(), [Outcome::Ok; 8]);
}

#[tokio::test]
async fn a_brokers_duplicate_does_not_wait_for_an_applications() {
    let (_database, broker, mut client) = broker_and_client().await;
    let job = || NewMessage::new("").id("x");
    broker.send(Q, job()).await.unwrap();
    let transaction = client.transaction().await.unwrap();
    assert!(send(&transaction, Q, job()).await.unwrap().duplicate);
    assert!(broker.send(Q, job()).await.unwrap().duplicate);
}

#[tokio::test]
async fn a_locked_lease_is_extended_with_the_others_and_outlasts_the_lock() {
    let (database, broker, mut client) = broker_and_client().await;
    let receipts = running(&broker, 8).await;
    let transaction = client.transaction().await.unwrap();
    ack(&transaction, Q, &receipts[3]).await.unwrap();
    assert_eq!(
        broker.extend(Q, &receipts, Some((3 * HOUR).into())).await.unwrap(),
        [Outcome::Ok; 8]
    );
    database.set_clock_ahead_by(2 * 3_600_000);
    // This goes by the extension before, since the lease in the row is over.
    assert_eq!(broker.extend(Q, &receipts, None).await.unwrap(), [Outcome::Ok; 8]);
    database.set_clock_ahead_by(4 * 3_600_000);
    transaction.rollback().await.unwrap();

    assert!(bodies(&broker).await.is_empty());
    assert_eq!(broker.queue(Q).await.unwrap().counts.leased, 8);
    let kept = "select extensions, lease_length from millpond.messages where chosen_id = '3'";
    assert_eq!(sql(&client, kept).await, ["2|10800000"]);
    assert_eq!(broker.ack(Q, &receipts).await.unwrap(), [Outcome::Ok; 8]);
}

#[tokio::test]
async fn a_locked_lease_that_is_over_is_lost_alone() {
    let (database, broker, mut client) = broker_and_client().await;
    let receipts = running(&broker, 2).await;
    broker.extend(Q, &receipts[1..], Some((3 * HOUR).into())).await.unwrap();
    let transaction = client.transaction().await.unwrap();
    ack(&transaction, Q, &receipts[0]).await.unwrap();
    database.set_clock_ahead_by(2 * 3_600_000);
    assert_eq!(broker.extend(Q, &receipts, None).await.unwrap(), [Outcome::LeaseLost, Outcome::Ok]);
}

#[tokio::test]
async fn the_extension_of_a_job_whose_ack_then_commits_is_forgotten() {
    let (_database, broker, mut client) = broker_and_client().await;
    let receipts = running(&broker, 1).await;
    let transaction = client.transaction().await.unwrap();
    ack(&transaction, Q, &receipts[0]).await.unwrap();
    assert_eq!(broker.extend(Q, &receipts, None).await.unwrap(), [Outcome::Ok]);
    transaction.commit().await.unwrap();
    let is_gone = "select where not exists (table millpond.postponed_extensions)";
    eventually("it is removed", async || sql(&client, is_gone).await.pop()).await;
    assert_eq!(broker.extend(Q, &receipts, None).await.unwrap(), [Outcome::Gone]);
}

#[tokio::test]
async fn a_batch_is_settled_around_a_locked_job_which_follows() {
    for (end, outcome) in [("rollback", Outcome::Ok), ("commit", Outcome::Gone)] {
        let (_database, broker, client) = broker_and_client().await;
        let receipts = running(&broker, 3).await;
        sql(&client, "begin").await;
        ack(&client, Q, &receipts[1]).await.unwrap();
        let unlock = async {
            let leased = async || broker.queue(Q).await.unwrap().counts.leased;
            eventually("the others are acked", async || (leased().await == 1).then_some(())).await;
            sql(&client, end).await;
        };
        let outcomes = tokio::join!(broker.ack(Q, &receipts), unlock).0.unwrap();
        assert_eq!(outcomes, [Outcome::Ok, outcome, Outcome::Ok]);
        assert_eq!(broker.queue(Q).await.unwrap().counts, Counts::default());
    }
}

#[tokio::test]
async fn an_exchange_says_which_jobs_are_locked_and_goes_on() {
    let (_database, broker, mut client) = broker_and_client().await;
    let receipts = running(&broker, 3).await;
    broker.send(Q, "next").await.unwrap();
    let transaction = client.transaction().await.unwrap();
    ack(&transaction, Q, &receipts[1]).await.unwrap();
    ack(&transaction, Q, &receipts[2]).await.unwrap();
    let exchange = Exchange::new([Q], Receive::new())
        .ack(Q, &receipts[0], None)
        .ack(Q, &receipts[1], None)
        .nack(Q, &receipts[2], Nack::new());
    let answer = broker.exchange(exchange).await.unwrap();
    let outcomes: Vec<_> = answer.settled.iter().map(|settled| settled.outcome).collect();
    assert_eq!(outcomes, [Outcome::Ok, Outcome::Locked, Outcome::Locked]);
    assert_eq!(answer.messages[0].1.body, b"next");
}

#[tokio::test]
async fn an_ack_that_keeps_being_locked_out_keeps_its_lease() {
    let (database, broker, mut client) = broker_and_client().await;
    let receipt = running(&broker, 1).await.remove(0);
    let transaction = client.transaction().await.unwrap();
    ack(&transaction, Q, &receipt).await.unwrap();
    let try_ack = async || {
        let exchange = Exchange::new([Q], Receive::new().max(0)).ack(Q, &receipt, None);
        broker.exchange(exchange).await.unwrap().settled[0].outcome
    };
    for minutes in [0, 40, 41, 80] {
        database.set_clock_ahead_by(minutes * 60_000);
        assert_eq!(try_ack().await, Outcome::Locked);
    }
    transaction.rollback().await.unwrap();
    assert!(bodies(&broker).await.is_empty());
    assert_eq!(try_ack().await, Outcome::Ok);
}

#[tokio::test]
async fn a_settlement_that_waits_for_a_locked_job_holds_up_no_other_key() {
    for is_commit in [true, false] {
        let (database, broker, mut client) = broker_and_client().await;
        let worker = connect(&database.url).await;
        broker.send(Q, NewMessage::new("locked").key("one")).await.unwrap();
        let job = take(&broker).await;
        let keyed = |body| NewMessage::new(body).key("other");
        broker.send_batch(Q, ["first", "second"].map(keyed)).await.unwrap();
        let first = take(&broker).await;
        let transaction = client.transaction().await.unwrap();
        transaction
            .batch_execute("select from millpond.messages where body = 'locked' for update")
            .await
            .unwrap();
        // This ack leaves a turn to be given, which is due work that needs the queue's gate.
        ack(&worker, Q, &first.receipt).await.unwrap();

        let settle = async {
            if is_commit {
                broker.commit(Commit::new().ack(Q, &job.receipt).send(Q, "next")).await.unwrap();
            } else {
                let outcomes = broker.release(Q, [&job.receipt], Duration::ZERO).await.unwrap();
                assert_eq!(outcomes, [Outcome::Ok]);
            }
        };
        let others = async {
            until_locked_out(&worker).await;
            assert_eq!(take(&broker).await.body, b"second");
            transaction.commit().await.unwrap();
        };
        tokio::join!(settle, others);
        assert_eq!(bodies(&broker).await, [if is_commit { "next" } else { "locked" }]);
    }
}

/// The commit locks its first job and then needs the second, while the application goes the other way.
#[tokio::test]
async fn a_broker_gives_way_before_an_application_would_lose_a_deadlock() {
    let (database, broker, client) = broker_and_client().await;
    let observer = connect(&database.url).await;
    let receipts = running(&broker, 2).await;
    let extend = |n: usize| format!("select millpond.extend('jobs', '{}')", receipts[n]);
    sql(&client, &format!("begin; {}", extend(1))).await;
    let other_way = async {
        until_locked_out(&observer).await;
        // PostgreSQL ends a deadlock by failing whoever looks for it first, which is once in a wait.
        sql(&client, &format!("select pg_sleep(1.1); {}; commit", extend(0))).await;
    };
    let commit = Commit::new().ack(Q, &receipts[0]).ack(Q, &receipts[1]).send(Q, "next");
    tokio::join!(broker.commit(commit), other_way).0.unwrap();
    assert_eq!(bodies(&broker).await, ["next"]);
}

#[tokio::test]
async fn sends_that_wait_for_an_open_original_leave_the_connections_to_others() {
    let (database, server, broker, client) = served().await;
    let observer = connect(&database.url).await;
    sql(&client, "begin; select millpond.send('jobs', 'original', id => 'x')").await;
    let mut blocked = JoinSet::new();
    for n in 0..40 {
        let commit = Commit::new().send(Q, NewMessage::new("again").id("x"));
        let commit = commit.idempotency_key((n % 4 > 0).then(|| n.to_string()));
        let broker = broker.clone();
        blocked.spawn(async move { broker.commit(commit).await });
    }
    until_locked_out(&observer).await;
    for queue in ["other", Q].repeat(10) {
        broker.send(queue, "passes").await.unwrap();
        assert_eq!(server.http("GET /readyz", &[], "").status, 200);
    }
    assert!(blocked.try_join_next().is_none(), "a send has not waited for its original");
    sql(&client, "commit").await;
    assert!(blocked.join_all().await.into_iter().all(|sent| sent.unwrap()[0].duplicate));
}

#[tokio::test]
async fn health_checks_and_extensions_have_connections_when_all_others_are_stuck() {
    let (_database, server, broker, client) = served().await;
    let receipts = running(&broker, 1).await;
    let trap = "create function stick() returns trigger language plpgsql set lock_timeout = 0
            as $$ begin perform pg_advisory_xact_lock_shared(1); return new; end $$;
        create trigger stick before insert on millpond.messages for each row execute function stick();
        select pg_advisory_lock(1)";
    sql(&client, trap).await;
    let mut stuck = JoinSet::new();
    for n in 0..30 {
        let broker = broker.clone();
        stuck.spawn(async move { broker.send(&n.to_string(), "").await });
    }
    let are_stuck = "select from pg_stat_activity where datname = current_database() and wait_event = 'advisory'
        having count(*) >= 14";
    eventually("the sends are stuck", async || sql(&client, are_stuck).await.pop()).await;

    assert_eq!(server.http("GET /readyz", &[], "").status, 200);
    assert_eq!(broker.extend(Q, &receipts, None).await.unwrap(), [Outcome::Ok]);
    assert!(stuck.try_join_next().is_none(), "a send has made room");
    sql(&client, "select pg_advisory_unlock(1)").await;
    assert!(stuck.join_all().await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_queue_is_paused_while_its_first_send_is_open() {
    for isolation in ["read committed", "repeatable read", "serializable"] {
        let (_database, broker, client) = broker_and_client().await;
        let first = format!(
            "begin isolation level {isolation}; select from millpond.send('jobs', 'first', id => 'x')"
        );
        sql(&client, &first).await;
        let own =
            "select body from millpond.job('jobs', 'x') union all select body from millpond.jobs";
        assert_eq!(sql(&client, own).await, ["first", "first"]);
        broker.pause(Q).await.unwrap();
        sql(&client, "commit").await;
        assert!(bodies(&broker).await.is_empty());
        broker.resume(Q).await.unwrap();
        assert_eq!(take(&broker).await.body, b"first");
    }
}

#[tokio::test]
async fn a_broker_starts_beside_an_open_transaction_that_has_maintained() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    sql(&client, "begin; select millpond.maintain()").await;
    let broker = Broker::open(&database.url).await.unwrap();
    broker.send(Q, "job").await.unwrap();
    assert_eq!(broker.queue(Q).await.unwrap().counts.ready, 1);
}

#[tokio::test]
async fn a_dead_letter_does_not_wait_for_an_open_send_of_its_id() {
    let (_database, broker, client) = broker_and_client().await;
    broker.configure(Q, SettingsChange::new().dead_letter_queue(Some("dead"))).await.unwrap();
    let receipts = running(&broker, 1).await;
    sql(&client, "begin; select millpond.send('dead', 'open', id => '0')").await;
    assert_eq!(broker.nack(Q, &receipts, Nack::new().dead()).await.unwrap(), [Outcome::Ok]);
    sql(&client, "commit").await;
    assert_eq!(broker.queue("dead").await.unwrap().counts.ready, 2);
}

#[tokio::test]
async fn maintenance_goes_on_past_a_queue_whose_work_is_locked() {
    let database = migrated().await;
    let [client, locker] = [connect(&database.url).await, connect(&database.url).await];
    let finish = "select millpond.send('jobs', ''); commit;
        select millpond.ack('jobs', receipt) from millpond.receive('jobs')";
    sql(&client, &format!("{finish}; select millpond.maintain()")).await;
    sql(&locker, "begin; select from millpond.keeping for update").await;
    sql(&client, &format!("{finish}; select millpond.publish('t', '')")).await;
    // A step that runs out of time leaves the other visits to the next.
    while sql(&client, "select has_more::text from millpond._call_maintain(1)").await == ["true"] {}
    assert_eq!(sql(&client, "select count(*) from millpond.events").await, ["1"]);
}

#[tokio::test]
async fn an_older_snapshot_does_not_end_a_lease_whose_extension_it_cannot_see() {
    let database = migrated().await;
    let [worker, locker, old] =
        [connect(&database.url).await, connect(&database.url).await, connect(&database.url).await];
    sql(&worker, "select millpond.send('jobs', '', id => 'x')").await;
    let job = postgres::receive(&worker, Q, Receive::new().lease(Duration::from_secs(3)))
        .await
        .unwrap()
        .remove(0);
    sql(&old, "begin isolation level repeatable read; select").await;
    sql(&locker, "begin; select millpond.cancel('jobs', 'x')").await;
    let extend = format!(
        "set search_path = millpond; select outcomes from _call_settle_around_locks(20, 'jobs', '{{{}}}', false, 'extend',
         3600000, null, null, false, null)",
        job.receipt
    );
    assert_eq!(sql(&worker, &extend).await, ["{ok}"]);
    sql(&locker, "rollback").await;
    let until_over = format!("select pg_sleep_until('{}')", job.lease_expires_at.unwrap());
    sql(&old, &format!("{until_over}; select millpond.receive('jobs'); commit")).await;
    ack(&worker, Q, &job.receipt).await.unwrap();
}

#[tokio::test]
async fn calls_do_not_take_turns_while_a_locked_lease_is_overdue() {
    let (database, client) = inside().await;
    let stalled = connect(&database.url).await;
    sql(&client, "select send('jobs', '')").await;
    let receipt = sql(&client, "select receipt from receive('jobs')").await.remove(0);
    sql(&stalled, &format!("begin; select millpond.ack('jobs', '{receipt}')")).await;
    database.set_clock_ahead_by(60_000);
    let send = format!(
        "begin; select from _call_commit(20, '{{jobs}}', '{{1}}', '{{0}}', '{{x}}', '{{t}}'{})",
        ", null".repeat(16)
    );
    sql(&client, &send).await;
    let is_free = "select millpond._try_lock('tidy', millpond._id_of('jobs'))";
    assert_eq!(sql(&stalled, is_free).await, ["t"]);
}
