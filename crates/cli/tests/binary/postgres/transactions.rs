//! Jobs in an application's own transactions.

use millpond::postgres::{ack, receive, send};
use millpond::*;

use super::*;

const BRIEF: Duration = Duration::from_millis(50);

pub async fn take(broker: &Broker) -> Delivery {
    broker
        .receive(Q, Receive::new().wait(TEST_TIMEOUT))
        .await
        .unwrap()
        .pop()
        .expect("no message came")
}

pub async fn bodies(broker: &Broker) -> Vec<String> {
    let jobs = broker.receive(Q, Receive::new().max(10_000)).await.unwrap();
    jobs.into_iter().map(|job| String::from_utf8(job.message.body).unwrap()).collect()
}

/// Commits the transaction of `holder` as soon as somebody waits for a lock of this kind.
pub async fn commit_once_waited_for(holder: &Client, kind: &str, observer: &Client) {
    let blocked = format!(
        "select 1 from pg_stat_activity where datname = current_database() and wait_event = '{kind}'"
    );
    eventually("somebody waits", async || sql(observer, &blocked).await.pop()).await;
    sql(holder, "commit").await;
}

pub async fn broker_and_client() -> (Database, Broker, Client) {
    let database = Database::new();
    let broker = Broker::open(&database.url).await.unwrap();
    let client = connect(&database.url).await;
    (database, broker, client)
}

#[tokio::test]
async fn a_send_appears_with_its_commit_and_never_after_a_rollback() {
    let (_database, broker, mut client) = broker_and_client().await;
    let transaction = client.transaction().await.unwrap();
    send(&transaction, Q, "rolled back").await.unwrap();
    // The open transaction is creating the queue, and blocks nobody.
    broker.send(Q, "meanwhile").await.unwrap();
    assert_eq!(bodies(&broker).await, ["meanwhile"]);
    transaction.rollback().await.unwrap();

    let transaction = client.transaction().await.unwrap();
    send(&transaction, Q, "committed").await.unwrap();
    assert!(bodies(&broker).await.is_empty());
    let (job, committed) = tokio::join!(take(&broker), transaction.commit());
    assert!(job.body == b"committed" && committed.is_ok());
    assert_eq!(broker.queue(Q).await.unwrap().counts.ready, 0);
}

#[tokio::test]
async fn of_two_workers_with_one_job_only_the_leaseholders_writes_commit() {
    let (database, broker, mut cut_off) = broker_and_client().await;
    let mut successor = connect(&database.url).await;
    sql(&cut_off, "create table results (worker text)").await;
    broker.configure(Q, SettingsChange::new().backoff(BRIEF, BRIEF)).await.unwrap();
    broker.send(Q, "job").await.unwrap();
    let stale = receive(&cut_off, Q, Receive::new().lease(BRIEF)).await.unwrap().remove(0);
    // This transaction begins while the lease is valid, so by `now()` the lease would never end.
    let slow = cut_off.transaction().await.unwrap();
    slow.execute("insert into results values ('cut off')", &[]).await.unwrap();

    let job = take(&broker).await;
    let work = successor.transaction().await.unwrap();
    work.execute("insert into results values ('successor')", &[]).await.unwrap();
    assert_eq!(ack(&slow, Q, &stale.receipt).await.unwrap_err().code(), ErrorCode::LeaseLost);
    ack(&work, Q, &job.receipt).await.unwrap();
    slow.commit().await.unwrap();
    work.commit().await.unwrap();
    assert_eq!(sql(&successor, "table results").await, ["successor"]);
}

#[tokio::test]
async fn an_ack_after_the_lease_finishes_nothing_even_if_nobody_has_noticed() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    send(&client, Q, "job").await.unwrap();
    let job = receive(&client, Q, Receive::new().lease(BRIEF)).await.unwrap().remove(0);
    sql(&client, &format!("select pg_sleep_until('{}')", job.lease_expires_at.unwrap())).await;
    assert_eq!(ack(&client, Q, &job.receipt).await.unwrap_err().code(), ErrorCode::LeaseLost);
    assert_eq!(sql(&client, "select count(*) from millpond.messages").await, ["1"]);
}

#[tokio::test]
async fn an_open_ack_keeps_its_job_and_holds_up_no_other() {
    let (_database, broker, mut client) = broker_and_client().await;
    broker
        .configure(Q, SettingsChange::new().backoff(Duration::ZERO, Duration::ZERO))
        .await
        .unwrap();
    broker.send_batch(Q, ["acked", "lapses"]).await.unwrap();
    let jobs = receive(&client, Q, Receive::new().max(2).lease(20 * BRIEF)).await.unwrap();
    let transaction = client.transaction().await.unwrap();
    ack(&transaction, Q, &jobs[0].receipt).await.unwrap();
    assert_eq!(take(&broker).await.body, b"lapses");
    assert!(bodies(&broker).await.is_empty());
    transaction.rollback().await.unwrap();
    assert_eq!(take(&broker).await.body, b"acked");
}

#[tokio::test]
async fn a_receive_is_undone_with_its_transaction_and_under_a_limit_holds_others_back() {
    let (_database, broker, mut client) = broker_and_client().await;
    broker.configure(Q, SettingsChange::new().concurrency(1)).await.unwrap();
    broker.send_batch(Q, ["first", "second"]).await.unwrap();
    let transaction = client.transaction().await.unwrap();
    assert_eq!(receive(&transaction, Q, Receive::new()).await.unwrap().len(), 1);
    assert!(bodies(&broker).await.is_empty());
    transaction.rollback().await.unwrap();
    let job = take(&broker).await;
    assert_eq!((&*job.body, job.attempt), (&b"first"[..], 1));

    sql(&client, "begin isolation level repeatable read").await;
    let refusal = receive(&client, Q, Receive::new()).await.unwrap_err();
    assert!(refusal.to_string().contains("READ COMMITTED"), "{refusal}");
}

#[tokio::test]
async fn a_duplicate_waits_for_its_original_and_holds_up_no_other_send() {
    let (_database, broker, mut client) = broker_and_client().await;
    broker.configure(Q, SettingsChange::new()).await.unwrap();
    let once = || NewMessage::new("once").id("x");
    let transaction = client.transaction().await.unwrap();
    send(&transaction, Q, once()).await.unwrap();
    let others = async {
        broker.send(Q, "other").await.unwrap();
        transaction.commit().await.unwrap();
    };
    assert!(tokio::join!(broker.send(Q, once()), others).0.unwrap().duplicate);

    // The job must not run before the data that a duplicate was sent for has committed.
    let transaction = client.transaction().await.unwrap();
    assert!(send(&transaction, Q, once()).await.unwrap().duplicate);
    assert_eq!(bodies(&broker).await, ["other"]);
    transaction.commit().await.unwrap();
    assert_eq!(take(&broker).await.id, "x");
}

#[tokio::test]
async fn a_commit_with_two_spellings_of_one_receipt_is_refused() {
    let (_database, broker, _client) = broker_and_client().await;
    broker.send(Q, "job").await.unwrap();
    let job = take(&broker).await;
    // The last 12 digits only say where the message's row was.
    let respelled = format!("{}{}", &job.receipt[..48], "0".repeat(12));
    let commit = Commit::new().send(Q, "next").ack(Q, &job.receipt);
    for twice in
        [commit.clone().nack(Q, &respelled, Nack::new().error("failed")), commit.ack(Q, &respelled)]
    {
        let refusal = broker.commit(twice).await.unwrap_err();
        assert_eq!(refusal.code(), ErrorCode::InvalidRequest);
        assert!(refusal.to_string().contains("settled twice"), "{refusal}");
    }
    assert!(bodies(&broker).await.is_empty());
    assert_eq!(broker.ack(Q, [job.receipt]).await.unwrap(), [Outcome::Ok]);
}

#[tokio::test]
async fn a_key_gets_its_turn_whichever_of_a_send_and_an_ack_commits_first() {
    let (database, broker, mut client) = broker_and_client().await;
    let mut other = connect(&database.url).await;
    let keyed = |body| NewMessage::new(body).key("k");
    broker.send(Q, keyed("first")).await.unwrap();
    let mut job = take(&broker).await;
    for is_send_first in [true, false] {
        let sending = client.transaction().await.unwrap();
        let acking = other.transaction().await.unwrap();
        send(&sending, Q, keyed("next")).await.unwrap();
        ack(&acking, Q, &job.receipt).await.unwrap();
        for transaction in if is_send_first { [sending, acking] } else { [acking, sending] } {
            assert!(bodies(&broker).await.is_empty());
            transaction.commit().await.unwrap();
        }
        job = take(&broker).await;
    }

    // Two senders that cannot see each other both take their message for the first of its key.
    let one = client.transaction().await.unwrap();
    let two = other.transaction().await.unwrap();
    send(&one, Q, NewMessage::new("one").key("new")).await.unwrap();
    send(&two, Q, NewMessage::new("two").key("new")).await.unwrap();
    two.commit().await.unwrap();
    one.commit().await.unwrap();
    assert_eq!(bodies(&broker).await, ["one"]);
}

/// Scans start past the messages that are finished, and must not start past one that is yet to
/// commit.
#[tokio::test]
async fn a_send_that_commits_after_thousands_have_passed_it_is_next() {
    let database = migrated().await;
    let mut client = connect(&database.url).await;
    let worker = connect(&database.url).await;
    let pass_jobs = async || {
        for _ in 0..20 {
            sql(&worker, "select millpond.send_batch('jobs', array_fill(''::text, '{900}'))").await;
            let work = "select millpond.ack_batch('jobs', array_agg(receipt)) from millpond.receive('jobs', 999)";
            sql(&worker, work).await;
        }
    };
    pass_jobs().await;
    let transaction = client.transaction().await.unwrap();
    send(&transaction, Q, "late").await.unwrap();
    send(&transaction, Q, NewMessage::new("delayed").delay(Duration::from_millis(1)))
        .await
        .unwrap();
    pass_jobs().await;
    transaction.commit().await.unwrap();
    assert_eq!(
        sql(&worker, "select bool_and(tickets[2] > 10000) from millpond.floors").await,
        ["t"]
    );
    assert_eq!(
        sql(&worker, "select body from millpond.receive('jobs', 9)").await,
        ["late", "delayed"]
    );
}

#[tokio::test]
async fn a_topics_reader_neither_waits_for_an_open_publisher_nor_misses_it() {
    let (database, broker, a) = broker_and_client().await;
    let other = connect(&database.url).await;
    sql(&a, "begin; select millpond.publish('t', 'A')").await;
    sql(&other, "select millpond.publish('t', 'B')").await;
    sql(&other, "begin; select millpond.publish('t', 'C'); rollback").await;
    let poll = async |group| {
        let events =
            broker.poll("t", group, Poll::new().max(10_000).wait(TEST_TIMEOUT)).await.unwrap();
        events.messages.into_iter().map(|event| (event.offset, event.body)).collect::<Vec<_>>()
    };
    assert_eq!(poll("one").await, [(0, b"B".into())]);
    sql(&other, "select millpond.publish('t', 'more') from generate_series(1, 2000)").await;
    assert_eq!(poll("one").await.len(), 2000);
    let (last, _) = tokio::join!(poll("one"), sql(&a, "commit"));
    assert_eq!(last, [(2001, b"A".into())]);
    let all = poll("two").await;
    assert_eq!((all.len(), &all[0].1[..], &all[2001]), (2002, &b"B"[..], &last[0]));
}

#[tokio::test]
async fn brokers_share_work_settings_and_schemas() {
    let (database, one, client) = broker_and_client().await;
    let two = Broker::open(&database.url).await.unwrap();
    let (job, _) = tokio::join!(take(&one), two.send(Q, "1"));
    let (again, _) = tokio::join!(take(&two), one.release(Q, [job.receipt], Duration::ZERO));
    assert_eq!(one.ack(Q, [again.receipt]).await.unwrap(), [Outcome::Ok]);

    for (schema, is_accepted) in [("false", false), ("true", true), ("false", false)] {
        two.register_schema("s", schema).await.unwrap();
        two.configure(Q, SettingsChange::new().schema(Some("s"))).await.unwrap();
        assert_eq!(one.send(Q, "1").await.is_ok(), is_accepted);
    }
    // The manual says that sends on an application's connection bypass `max_messages` and the
    // schema.
    two.configure(Q, SettingsChange::new().max_messages(0)).await.unwrap();
    send(&client, Q, "not JSON").await.unwrap();

    Options::new().allowed_queues([Q]).open(&database.url).await.unwrap();
    let plain = Broker::open(&database.url).await.unwrap();
    assert_eq!(plain.send("other", "").await.unwrap_err().code(), ErrorCode::QueueNotAllowed);
}

#[tokio::test]
async fn calls_that_arrive_together_share_statements_but_not_refusals() {
    let (_database, broker, client) = broker_and_client().await;
    let mut sends = tokio::task::JoinSet::new();
    for _ in 0..200 {
        let broker = broker.clone();
        sends.spawn(async move { broker.send(Q, "").await.unwrap() });
    }
    sends.join_all().await;
    let transactions =
        sql(&client, "select count(distinct xmin::text) from millpond.messages").await;
    assert!(transactions[0].parse::<u32>().unwrap() < 10, "{transactions:?}");

    let (good, bad) = tokio::join!(broker.send(Q, ""), broker.send(Q, vec![0; 2 << 20]));
    assert!(good.is_ok() && bad.unwrap_err().code() == ErrorCode::TooLarge);
}

#[tokio::test]
async fn a_due_message_that_is_locked_is_not_passed_within_its_key() {
    let database = migrated().await;
    let mut client = connect(&database.url).await;
    let worker = connect(&database.url).await;
    let delayed = |id| NewMessage::new(id).id(id).key("k").delay(BRIEF);
    for id in ["first", "second"] {
        send(&client, Q, delayed(id)).await.unwrap();
    }
    let transaction = client.transaction().await.unwrap();
    send(&transaction, Q, delayed("first")).await.unwrap();
    let take = "select pg_sleep(0.05); select id from millpond.receive('jobs', 9)";
    assert_eq!(sql(&worker, take).await, [""]);
    transaction.commit().await.unwrap();
    assert_eq!(sql(&worker, take).await, ["", "first"]);
}

#[tokio::test]
async fn purging_and_deleting_leave_open_transactions_their_messages() {
    let (_database, broker, mut client) = broker_and_client().await;
    let keyed = |body| NewMessage::new(body).key("k");
    broker.send_batch(Q, ["running", "purged"].map(keyed)).await.unwrap();
    let job = take(&broker).await;
    let transaction = client.transaction().await.unwrap();
    ack(&transaction, Q, &job.receipt).await.unwrap();
    send(&transaction, Q, keyed("late")).await.unwrap();
    assert_eq!(broker.purge(Q, Purge::All).await.unwrap(), 1);
    broker.delete_queue(Q).await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(take(&broker).await.body, b"late");
}

#[tokio::test]
async fn a_purge_that_waits_for_a_locked_job_spares_what_is_sent_meanwhile() {
    let (database, broker, mut client) = broker_and_client().await;
    database.set_clock_ahead_by(86_400_000);
    broker.send_batch(Q, ["locked", "purged"].map(|id| NewMessage::new(id).id(id))).await.unwrap();
    database.set_clock_ahead_by(0);
    // This trigger stands for a sender that gets in between the purge's tries, and uses an id that
    // has just been freed.
    let sender = "create function meanwhile() returns trigger language plpgsql
            as $$ begin perform millpond.send('jobs', 'meanwhile'::text, 'purged'); return null; end $$;
        create trigger meanwhile after delete on millpond.messages execute function meanwhile()";
    sql(&client, sender).await;
    let transaction = client.transaction().await.unwrap();
    let lock = "select from millpond.messages where body = 'locked' for update";
    transaction.batch_execute(lock).await.unwrap();
    assert_eq!(broker.purge(Q, Purge::All).await.unwrap(), 1);
    transaction.rollback().await.unwrap();
    assert_eq!(bodies(&broker).await, ["locked", "meanwhile"]);
}

#[tokio::test]
async fn a_queue_whose_creator_rolls_back_still_comes_to_be_listed() {
    let (_database, broker, mut client) = broker_and_client().await;
    let transaction = client.transaction().await.unwrap();
    send(&transaction, Q, "rolled back").await.unwrap();
    broker.send(Q, "kept").await.unwrap();
    transaction.rollback().await.unwrap();
    assert_eq!(
        eventually("it is listed", async || broker.queue(Q).await.ok()).await.counts.ready,
        1
    );
}

#[tokio::test]
async fn a_call_that_is_given_up_leaves_no_backend_waiting() {
    let (database, broker, locker) = broker_and_client().await;
    let watcher = connect(&database.url).await;
    broker.send(Q, "job").await.unwrap();
    sql(&locker, "begin; lock table millpond.messages").await;
    let reading = "select count(*) from pg_stat_activity
                   where datname = current_database() and wait_event_type = 'Lock' and query like '%\\_call\\_message%'";
    let waiting_are = async |count| (sql(&watcher, reading).await == [count]).then_some(());
    tokio::select! {
        read = broker.message(Q, "id") => panic!("{read:?}"),
        () = eventually("it waits", async || waiting_are("1").await) => {}
    }
    eventually("it is canceled", async || waiting_are("0").await).await;
}

#[tokio::test]
async fn a_publish_that_waited_for_its_topics_deletion_starts_a_new_topic() {
    let (database, broker, client) = broker_and_client().await;
    let watcher = connect(&database.url).await;
    broker.publish("events", "old").await.unwrap();
    sql(&client, "begin; select millpond._call_delete_topic(null, 'events')").await;
    let commit = async {
        let waiting = "select from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
        eventually("the publish waits", async || sql(&watcher, waiting).await.pop()).await;
        sql(&client, "commit").await;
    };
    assert_eq!(tokio::join!(broker.publish("events", "new"), commit).0.unwrap(), 0);
}

/// `millpond::postgres` compiles these statements into applications, which are upgraded later than
/// their database.
#[tokio::test]
async fn what_released_applications_call_is_still_there() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    let commit = "select id, state, duplicate from millpond._call_commit($1::int, $2::text[], $3::int[],
        $4::bigint[], $5::bytea[], $6::bool[], $7::text[], $8::text[], $9::text[], $10::text[], $11::int[],
        $12::bigint[], $13::bigint[], $14::bigint[], $15::bigint[], $16::bigint[], $17::text[], $18::text[],
        $19::text[], $20::bigint[], $21::text[], $22::bool[])";
    let receive =
        "select * from millpond._call_receive($1::int, $2::text, $3::bool, $4::bigint, $5::bigint,
        $6::int[], $7::text[])";
    let message = "id text, state text, body bytea, is_text bool, content_type text, headers text, \
        priority int4, key text, attempts int4, max_attempts int8, lease int8, created_at int8, at int8, \
        expires_at int8, last_error text, worker text, leased_at int8, extensions int4, was_released bool, \
        receipt text, waited int8";
    for (call, columns) in [(commit, "id text, state text, duplicate bool"), (receive, message)] {
        let statement = client.prepare(call).await.unwrap();
        let found = statement.columns().iter().map(|it| format!("{} {}", it.name(), it.type_()));
        let found = Vec::from_iter(found).join(", ");
        assert!(found.starts_with(columns), "{found}");
    }
}
