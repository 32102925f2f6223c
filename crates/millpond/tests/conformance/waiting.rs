//! Long polls: receives that wait for a message, and what wakes them.

use std::collections::HashSet;

use millpond::*;
use tokio::task::{JoinHandle, JoinSet};

use crate::conformance;
use crate::fixture::*;

/// Starts a receive that finds nothing, and gives it the time to begin waiting.
pub async fn park(pond: &Fixture) -> JoinHandle<Delivery> {
    let broker = Broker::clone(pond);
    let parked = tokio::spawn(async move {
        let woken = broker.receive(Q, Receive::new().wait(TEST_TIMEOUT).lease(HOUR)).await;
        woken.unwrap().pop().expect("it slept through its message")
    });
    pond.let_pass(BRIEF).await;
    parked
}

conformance! {
    async fn a_wait_that_finds_nothing_ends_empty(pond) {
        let start = std::time::Instant::now();
        assert_eq!(pond.receive(Q, Receive::new().wait(BRIEF)).await.unwrap(), []);
        assert!(start.elapsed() >= BRIEF);
    }

    async fn every_way_of_becoming_ready_wakes_a_waiter(pond) {
        pond.set(no_backoff()).await;
        let parked = park(&pond).await;
        pond.put("sent").await;
        let job = parked.await.unwrap();

        let parked = park(&pond).await;
        pond.fail(&job, Nack::new()).await;
        let job = parked.await.unwrap();

        let parked = park(&pond).await;
        pond.fail(&job, Nack::new().delay(BRIEF)).await;
        let job = parked.await.unwrap();

        let parked = park(&pond).await;
        pond.release(Q, [&job.receipt], ZERO).await.unwrap();
        let job = parked.await.unwrap();

        let parked = park(&pond).await;
        pond.extend(Q, [&job.receipt], Some(BRIEF.into())).await.unwrap();
        let job = parked.await.unwrap();
        assert_eq!(job.last_error.as_deref(), Some("lease expired"));

        pond.fail(&job, Nack::new().dead()).await;
        let parked = park(&pond).await;
        pond.redrive(Q, Redrive::All).await.unwrap();
        let job = parked.await.unwrap();

        let parked = park(&pond).await;
        pond.commit(Commit::new().ack(Q, job.receipt).send(Q, "committed")).await.unwrap();
        assert_eq!(parked.await.unwrap().body, b"committed");

        let parked = park(&pond).await;
        pond.put(NewMessage::new("delayed").delay(BRIEF)).await;
        assert_eq!(parked.await.unwrap().body, b"delayed");

        pond.pause(Q).await.unwrap();
        pond.put("resumed").await;
        let parked = park(&pond).await;
        pond.resume(Q).await.unwrap();
        assert_eq!(parked.await.unwrap().body, b"resumed");
    }

    async fn a_waiter_outlives_a_purge_and_a_delete(pond) {
        pond.set(no_backoff()).await;
        let parked = park(&pond).await;
        pond.purge(Q, Purge::All).await.unwrap();
        pond.delete_queue(Q).await.unwrap();
        pond.put("after").await;
        assert_eq!(parked.await.unwrap().body, b"after");
    }

    async fn a_waiter_that_leaves_takes_no_message_with_it(pond) {
        let left = park(&pond).await;
        let stayed = park(&pond).await;
        left.abort();
        pond.let_pass(BRIEF).await;
        pond.put("job").await;
        assert_eq!(stayed.await.unwrap().attempt, 1);
    }

    async fn one_batch_reaches_as_many_waiters_as_it_has_messages(pond) {
        let mut waiters = JoinSet::new();
        for _ in 0..100 {
            let broker = Broker::clone(&pond);
            waiters.spawn(async move { broker.receive(Q, Receive::new().wait(TEST_TIMEOUT)).await });
        }
        pond.let_pass(BRIEF).await;
        pond.send_batch(Q, vec!["job"; 100]).await.unwrap();
        let got = waiters.join_all().await.into_iter().flat_map(Result::unwrap);
        assert_eq!(got.map(|job| job.message.id).collect::<HashSet<_>>().len(), 100);
    }
}
