//! Which messages a receive takes together, and how keys share a queue that does not limit them.

use millpond::internals::*;
use millpond::*;
use millpond_core::Batching;

use crate::conformance;
use crate::fixture::*;

async fn take(pond: &Fixture, request: Receive) -> Vec<Delivery> {
    pond.owner().receive(Q, request).await.unwrap()
}

fn runs(max: usize) -> Receive {
    Receive::new().max(max).batching(Batching::Runs)
}

/// Sends a message for each of `names`, whose first letter is its key.
async fn put_all(pond: &Fixture, names: &[&str]) {
    pond.send_batch(Q, names.iter().map(|name| keyed(&name[..1], *name))).await.unwrap();
}

conformance! {
    async fn a_run_takes_what_fits_of_a_key_and_holds_the_rest_until_it_is_settled(pond) {
        pond.set(no_backoff()).await;
        put_all(&pond, &["a1", "b1", "a2", "b2", "a3", "b3", "c1"]).await;
        let first = take(&pond, runs(5)).await;
        assert_eq!(bodies(&first), ["a1", "a2", "a3", "b1", "b2"]);
        pond.restart().await;
        assert_eq!(bodies(&take(&pond, runs(5)).await), ["c1"]);

        pond.fail(&first[3], Nack::new()).await;
        assert_eq!(take(&pond, runs(5)).await, []);
        pond.finish(&first[4]).await;
        assert_eq!(bodies(&take(&pond, runs(5)).await), ["b1", "b3"]);
    }

    async fn a_run_that_lapses_comes_back_whole_and_in_order(pond) {
        pond.set(no_backoff()).await;
        put_all(&pond, &["a1", "a2", "a3"]).await;
        take(&pond, runs(2).lease(BRIEF)).await;
        let again = take(&pond, runs(5).wait(TEST_TIMEOUT)).await;
        assert_eq!(bodies(&again), ["a1", "a2", "a3"]);
        assert_eq!(Vec::from_iter(again.iter().map(|job| job.attempt)), [2, 2, 1]);
    }

    async fn a_run_passes_no_message_that_waits_and_no_limit(pond) {
        pond.set(no_backoff().concurrency(3)).await;
        put_all(&pond, &["a1", "a2", "a3", "a4"]).await;
        let first = take(&pond, runs(5)).await;
        assert_eq!(bodies(&first), ["a1", "a2", "a3"]);
        for (job, delay) in first.iter().zip([ZERO, HOUR, ZERO]) {
            pond.fail(job, Nack::new().delay(delay)).await;
        }
        assert_eq!(bodies(&take(&pond, runs(5)).await), ["a1"]);

        pond.set(SettingsChange::new().key_rate(Rate::new(1, HOUR))).await;
        put_all(&pond, &["b1", "b2"]).await;
        assert_eq!(bodies(&take(&pond, runs(5)).await), ["b1"]);
    }

    async fn receives_that_come_together_never_split_a_run(pond) {
        let keys = || (0..20).map(|key| key.to_string());
        pond.send_batch(Q, keys().flat_map(|key| vec![keyed(&key, ""); 5])).await.unwrap();
        let mut receives = tokio::task::JoinSet::new();
        for _ in keys() {
            let broker = pond.owner().clone();
            receives.spawn(async move { broker.receive(Q, runs(3).wait(TEST_TIMEOUT)).await });
        }
        for jobs in receives.join_all().await {
            let keys = Vec::from_iter(jobs.unwrap().into_iter().map(|job| job.message.key));
            assert_eq!(keys, vec![keys[0].clone(); 3]);
        }
        assert_eq!(pond.counts().await, [0, 40, 60, 0]);
    }

    async fn a_lease_of_zero_uses_an_attempt_hides_nothing_and_can_be_acked_late(pond) {
        pond.set(no_backoff()).await;
        pond.send_batch(Q, ["one", "two"]).await.unwrap();
        let peek = Receive::new().max(5).batching(Batching::Mixed).lease_even_zero(ZERO);
        take(&pond, peek.clone()).await;
        let again = take(&pond, peek).await;
        assert_eq!(Vec::from_iter(again.iter().map(|job| job.attempt)), [2, 2]);
        let late = Claims::Late(vec![again[0].receipt.clone()]);
        assert_eq!(pond.ack(Q, late).await.unwrap(), [Outcome::Ok]);
        assert_eq!(pond.drain().await, ["two"]);
    }

    async fn headers_count_towards_the_bytes_of_a_batch(pond) {
        let large = NewMessage::new("").header("x-attributes", "x".repeat(3 << 20));
        for _ in 0..2 {
            pond.owner().send_batch(Q, vec![large.clone(); 11]).await.unwrap();
        }
        assert_eq!(take(&pond, Receive::new().max(22)).await.len(), 21);
    }

    async fn keys_with_a_share_take_turns_and_have_no_limit(pond) {
        pond.set(SettingsChange::new().key_concurrency(Limit::Unlimited).key_share(2)).await;
        put_all(&pond, &["a1", "a2", "a3", "a4", "a5", "a6", "a7", "b1"]).await;
        pond.put("plain").await;
        assert_eq!(bodies(&pond.take_all().await), ["a1", "a2", "b1", "plain"]);
        pond.restart().await;
        assert_eq!(bodies(&pond.take_all().await), ["a3", "a4"]);
        pond.set(SettingsChange::new().key_share(Limit::Unlimited)).await;
        assert_eq!(bodies(&pond.take_all().await), ["a5", "a6", "a7"]);
    }
}
