//! Attempts that end with no answer, and settlements that come after the lease has lapsed.

use std::time::{Duration, SystemTime};

use millpond::Outcome::{Gone, LeaseLost, Ok};
use millpond::internals::*;
use millpond::*;

use crate::conformance;
use crate::fixture::*;

fn late(job: &Delivery) -> Claims {
    Claims::Late(vec![job.receipt.clone()])
}

/// Takes the next message, and lets its lease lapse.
async fn lapsed(pond: &Fixture) -> Delivery {
    let job = pond.take_with(Receive::new().lease(BRIEF).worker("slow")).await;
    pond.let_pass(BRIEF).await;
    assert_ne!(pond.message(Q, &job.id).await.unwrap().state, State::Leased);
    job
}

async fn extend_late(pond: &Fixture, job: &Delivery) -> Outcome {
    pond.extend(Q, late(job), Some(HOUR.into())).await.unwrap()[0]
}

conformance! {
    async fn a_late_ack_finishes_a_job_whatever_the_lapse_made_of_it(pond) {
        for (change, state) in [
            (no_backoff(), State::Ready),
            (SettingsChange::new().backoff(HOUR, HOUR), State::Scheduled),
            (SettingsChange::new().max_attempts(1), State::Dead),
        ] {
            pond.set(change).await;
            pond.put("job").await;
            let job = lapsed(&pond).await;
            pond.restart().await;
            let waiting = pond.message(Q, &job.id).await.unwrap();
            assert_eq!((waiting.state, waiting.worker, waiting.leased_at), (state, None, None));
            assert_eq!(pond.ack(Q, [&job.receipt]).await.unwrap(), [LeaseLost]);
            assert_eq!(pond.ack(Q, late(&job)).await.unwrap(), [Ok]);
            assert_eq!(pond.ack(Q, late(&job)).await.unwrap(), [Gone]);
            assert_eq!(pond.counts().await, [0; 4]);
        }
    }

    async fn a_late_extension_goes_on_with_the_same_attempt(pond) {
        pond.put(NewMessage::new("job").max_attempts(1)).await;
        let job = lapsed(&pond).await;
        assert_eq!(extend_late(&pond, &job).await, Ok);
        pond.restart().await;
        let running = pond.message(Q, &job.id).await.unwrap();
        assert_eq!((running.state, running.attempt, running.extensions), (State::Leased, 1, 1));
        assert_eq!((running.worker.as_deref(), running.leased_at), (Some("slow"), job.leased_at));
        pond.finish(&job).await;
    }

    async fn a_late_nack_or_release_counts_once_and_uses_no_second_attempt(pond) {
        pond.set(no_backoff().max_attempts(2)).await;
        pond.put("job").await;
        let first = lapsed(&pond).await;
        assert_eq!(pond.nack(Q, late(&first), Nack::new().error("boom")).await.unwrap(), [Ok]);
        assert_eq!(pond.ack(Q, late(&first)).await.unwrap(), [LeaseLost]);

        let second = lapsed(&pond).await;
        assert_eq!((second.attempt, second.last_error.as_deref(), second.is_suspect), (2, Some("boom"), false));
        assert_eq!(pond.counts().await, [0, 0, 0, 1]);
        assert_eq!(pond.release(Q, late(&second), ZERO).await.unwrap(), [Ok]);
        assert_eq!(pond.release(Q, late(&second), ZERO).await.unwrap(), [LeaseLost]);
        assert_eq!(pond.take().await.attempt, 2);
    }

    async fn a_late_release_goes_to_the_back(pond) {
        pond.set(no_backoff()).await;
        pond.put("released").await;
        let job = lapsed(&pond).await;
        pond.put("other").await;
        assert_eq!(pond.release(Q, late(&job), ZERO).await.unwrap(), [Ok]);
        assert_eq!(pond.drain().await, ["other", "released"]);
    }

    async fn a_commit_can_be_late(pond) {
        pond.put(NewMessage::new("job").max_attempts(1)).await;
        let commit = Commit::new().ack(Q, lapsed(&pond).await.receipt).send(Q, "next");
        refused(pond.commit(commit.clone()).await, ErrorCode::LeaseLost, "not held");
        pond.commit(commit.late()).await.unwrap();
        assert_eq!(pond.counts().await, [0, 1, 0, 0]);
    }

    async fn whatever_else_happens_to_a_job_voids_its_lapsed_receipt(pond) {
        pond.set(no_backoff().dedupe_window(ZERO)).await;
        let is_void = async |job: &Delivery| {
            let outcomes = [extend_late(&pond, job).await, pond.ack(Q, late(job)).await.unwrap()[0]];
            let counts = pond.counts().await;
            pond.purge(Q, Purge::All).await.unwrap();
            (!outcomes.contains(&Ok)).then_some(counts)
        };
        let once = || NewMessage::new("job").id("once").max_attempts(1);

        pond.put("is tried again").await;
        let job = lapsed(&pond).await;
        pond.release(Q, [pond.take().await.receipt], ZERO).await.unwrap();
        assert_eq!(is_void(&job).await, Some([0, 1, 0, 0]));

        pond.put(once()).await;
        let job = lapsed(&pond).await;
        pond.redrive(Q, Redrive::All).await.unwrap();
        assert_eq!(is_void(&job).await, Some([0, 1, 0, 0]));

        pond.put(once()).await;
        let job = lapsed(&pond).await;
        pond.put(once()).await;
        assert_eq!(is_void(&job).await, Some([0, 1, 0, 1]));

        pond.put(once()).await;
        let job = lapsed(&pond).await;
        pond.cancel(Q, [&job.id]).await.unwrap();
        assert_eq!(is_void(&job).await, Some([0; 4]));

        pond.set(SettingsChange::new().timeout(BRIEF)).await;
        pond.put(once()).await;
        assert_eq!(is_void(&lapsed(&pond).await).await, Some([0, 0, 0, 1]));
    }

    async fn a_late_extension_takes_its_place_under_a_key_back_or_is_refused(pond) {
        pond.set(SettingsChange::new().max_attempts(1)).await;
        pond.send_batch(Q, ["first", "second", "third"].map(|body| keyed("k", body))).await.unwrap();
        let first = lapsed(&pond).await;
        assert_eq!(extend_late(&pond, &first).await, Ok);
        assert_eq!(pond.take_all().await, []);
        pond.finish(&first).await;

        let second = lapsed(&pond).await;
        let third = pond.take().await;
        assert_eq!(extend_late(&pond, &second).await, LeaseLost);
        assert_eq!(pond.ack(Q, late(&second)).await.unwrap(), [Ok]);
        pond.finish(&third).await;
    }

    async fn a_late_extension_needs_room_under_concurrency(pond) {
        pond.set(SettingsChange::new().concurrency(1).backoff(HOUR, HOUR)).await;
        pond.send_batch(Q, ["first", "second"]).await.unwrap();
        let first = lapsed(&pond).await;
        let second = lapsed(&pond).await;
        let both = Claims::Late(vec![first.receipt.clone(), second.receipt.clone()]);
        assert_eq!(pond.extend(Q, both, Some(HOUR.into())).await.unwrap(), [Ok, LeaseLost]);
        pond.finish(&first).await;
        assert_eq!(extend_late(&pond, &second).await, Ok);
    }

    async fn thousands_of_jobs_go_on_in_one_call(pond) {
        pond.set(SettingsChange::new().backoff(HOUR, HOUR)).await;
        pond.send_batch(Q, vec!["job"; 3000]).await.unwrap();
        let jobs = pond.receive(Q, Receive::new().max(3000).lease(BRIEF)).await.unwrap();
        while pond.counts().await != [3000, 0, 0, 0] {}
        pond.set(SettingsChange::new().concurrency(2000)).await;
        let all = Claims::Late(jobs.into_iter().map(|job| job.receipt).collect());
        let outcomes = pond.extend(Q, all, Some(HOUR.into())).await.unwrap();
        assert_eq!(outcomes, [vec![Ok; 2000], vec![LeaseLost; 1000]].concat());
    }

    async fn a_job_that_crashes_its_worker_takes_no_other_with_it(pond) {
        pond.set(no_backoff().max_attempts(2)).await;
        pond.send_batch(Q, (0..100).map(|n| if n == 7 { "bad" } else { "good" })).await.unwrap();
        let mut done = 0;
        while done < 99 || pond.counts().await != [0, 0, 0, 1] {
            let request = Receive::new().max(64).lease(HOUR).wait(TEST_TIMEOUT);
            let jobs = pond.receive(Q, request).await.unwrap();
            assert!(jobs.len() == 1 || jobs.iter().all(|job| job.attempt == 1), "{:?}", bodies(&jobs));
            let receipts: Claims = jobs.iter().map(|job| &job.receipt).into();
            if bodies(&jobs).contains(&"bad") {
                pond.extend(Q, receipts, Some(BRIEF.into())).await.unwrap();
                pond.let_pass(BRIEF).await;
            } else {
                done += pond.ack(Q, receipts).await.unwrap().len();
            }
        }
        assert_eq!(done, 99);
    }

    async fn a_job_stays_a_suspect_until_an_attempt_is_answered(pond) {
        pond.set(no_backoff()).await;
        pond.put("suspect").await;
        let dropped = [pond.take().await.receipt];
        pond.put("before").await;
        pond.owner().nack(Q, dropped, Nack::new().unanswered()).await.unwrap();
        pond.put("after").await;
        pond.restart().await;
        assert_eq!(bodies(&pond.take_all().await), ["before"]);
        let alone = pond.take_all().await;
        pond.release(Q, [&alone[0].receipt], ZERO).await.unwrap();
        let alone = pond.take_all().await;
        assert_eq!((bodies(&alone), alone[0].is_suspect), (vec!["suspect"], true));
        pond.fail(&alone[0], Nack::new()).await;
        assert_eq!(bodies(&pond.take_all().await), ["after", "suspect"]);
    }

    async fn receives_that_come_together_each_get_a_suspect(pond) {
        pond.set(no_backoff()).await;
        pond.send_batch(Q, vec!["job"; 20]).await.unwrap();
        let receipts: Claims = pond.take_all().await.into_iter().map(|job| job.receipt).into();
        pond.owner().nack(Q, receipts, Nack::new().unanswered()).await.unwrap();
        let mut receives = tokio::task::JoinSet::new();
        for name in (0..20).map(|n| n.to_string()) {
            let broker = Broker::clone(&pond);
            let request = Receive::new().max(300).worker(&name).wait(TEST_TIMEOUT);
            receives.spawn(async move { (broker.receive(Q, request).await.unwrap(), name) });
        }
        for (jobs, name) in receives.join_all().await {
            assert_eq!(jobs.iter().map(|job| job.worker.as_ref()).collect::<Vec<_>>(), [Some(&name)]);
        }
    }
}

/// The memory engine is left out, since its queues do not outlive the server.
#[tokio::test]
async fn a_server_that_comes_back_leaves_workers_a_moment_to_report() {
    let second = Duration::from_secs(1);
    let story = async |engine| {
        let mut pond = Fixture::new(engine).await;
        pond.set(no_backoff()).await;
        pond.put("job").await;
        pond.take_with(Receive::new().lease(2 * second)).await;
        pond.owner().close().await.unwrap();
        // This sleeps, since no broker is open that could say when the lease is over.
        tokio::time::sleep(second.mul_f64(2.1)).await;
        let back_at = Timestamp::from(SystemTime::now());
        pond.reopen(Options::new().for_a_server()).await;
        assert!(pond.take().await.leased_at >= Some(back_at + 4 * second));
    };
    tokio::join!(story(Engine::Embedded), story(Engine::Postgres));
}
