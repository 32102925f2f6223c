//! Limits over all workers, and what a waiting message says that it waits for.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use millpond::*;
use tokio::task::JoinSet;

use crate::conformance;
use crate::fixture::*;

async fn why(pond: &Fixture, id: &str) -> (Reason, String) {
    let waiting = pond.message(Q, id).await.unwrap().waiting.expect("it does not wait");
    (waiting.reason, waiting.detail)
}

conformance! {
    async fn concurrency_counts_all_workers_and_a_freed_slot_wakes_one(pond) {
        pond.set(SettingsChange::new().concurrency(2)).await;
        pond.send_batch(Q, ["1", "2", "3", "4", "5"]).await.unwrap();
        let jobs = pond.take_all().await;
        pond.restart().await;
        assert_eq!((jobs.len(), pond.take_all().await), (2, vec![]));

        let many = Receive::new().max(9).wait(TEST_TIMEOUT);
        let (woken, ()) = tokio::join!(pond.receive(Q, many.clone()), pond.finish(&jobs[0]));
        assert_eq!(bodies(&woken.unwrap()), ["3"]);
        let raise = pond.set(SettingsChange::new().concurrency(3));
        assert_eq!(bodies(&tokio::join!(pond.receive(Q, many), raise).0.unwrap()), ["4"]);
        pond.set(SettingsChange::new().concurrency(1)).await;
        pond.finish(&jobs[1]).await;
        assert_eq!(pond.take_all().await, []);
    }

    async fn a_rate_outlasts_a_restart_and_a_purge(pond) {
        pond.set(SettingsChange::new().rate(Rate::new(3, HOUR)).key_rate(Rate::new(1, HOUR))).await;
        let jobs = || ["a1", "a2", "b1"].map(|body| keyed(&body[..1], body));
        pond.send_batch(Q, jobs()).await.unwrap();
        assert_eq!(pond.drain().await, ["a1", "b1"]);
        pond.restart().await;
        pond.purge(Q, Purge::All).await.unwrap();
        pond.send_batch(Q, jobs()).await.unwrap();
        pond.send_batch(Q, ["1", "2"]).await.unwrap();
        assert_eq!(pond.drain().await, ["1"]);

        let raise = pond.set(SettingsChange::new().rate(Limit::Unlimited));
        assert_eq!(tokio::join!(pond.take(), raise).0.body, b"2");
        let shorten = pond.set(SettingsChange::new().key_rate(Rate::new(1, BRIEF)));
        assert!(tokio::join!(pond.take(), shorten).0.key.is_some());
    }

    async fn a_spent_rate_outlasts_its_queue(pond) {
        for delivered in [&["1"][..], &[]] {
            pond.set(SettingsChange::new().rate(Rate::new(1, HOUR)).key_rate(Rate::new(1, HOUR))).await;
            pond.send_batch(Q, [keyed("a", "1"), keyed("a", "2")]).await.unwrap();
            assert_eq!(pond.drain().await, delivered);
            pond.delete_queue(Q).await.unwrap();
        }
    }

    async fn all_four_limits_hold_together_among_many_workers(pond) {
        const JOBS: u64 = 120;
        let rate = Rate::new(15, BRIEF);
        let key_rate = Rate::new(4, BRIEF);
        let limits = SettingsChange::new().concurrency(5).key_concurrency(2);
        pond.set(limits.rate(rate).key_rate(key_rate)).await;
        pond.send_batch(Q, (0..JOBS).map(|n| keyed(&(n * 6 / JOBS).to_string(), ""))).await.unwrap();

        let done = Arc::new(AtomicU64::new(0));
        let mut workers = JoinSet::new();
        let (sender, mut deliveries) = tokio::sync::mpsc::unbounded_channel();
        for _ in 0..8 {
            let broker = pond.clone();
            let done = done.clone();
            let sender = sender.clone();
            workers.spawn(async move {
                while done.load(SeqCst) < JOBS {
                    for job in broker.receive(Q, Receive::new().max(3).wait(TEST_TIMEOUT)).await.unwrap() {
                        let leased = broker.messages(Q, Filter::new().state(State::Leased)).await;
                        let leased = leased.unwrap().items;
                        let with_key = leased.iter().filter(|other| other.key == job.key).count();
                        broker.ack(Q, [&job.receipt]).await.unwrap();
                        done.fetch_add(1, SeqCst);
                        sender.send((job, leased.len(), with_key)).unwrap();
                    }
                }
            });
        }
        let mut seen = Vec::new();
        while seen.len() < JOBS as usize {
            let next = tokio::time::timeout(TEST_TIMEOUT / 2, deliveries.recv()).await;
            let (job, leased, with_key) = next.expect("the workers sleep through work").unwrap();
            assert!(leased <= 5 && with_key <= 2, "{leased} leased, {with_key} with one key");
            seen.push((job.leased_at.unwrap(), job.message.key));
        }
        seen.sort();
        let keeps = |rate: Rate, times: Vec<Timestamp>| {
            let limit = rate.limit as usize;
            times.windows(limit + 1).all(|run| run[limit].since(run[0]) >= rate.per)
        };
        assert!(keeps(rate, seen.iter().map(|(time, _)| *time).collect()));
        for key in (0..6).map(|key| Some(key.to_string())) {
            assert!(keeps(key_rate, seen.iter().filter(|job| job.1 == key).map(|job| job.0).collect()));
        }
    }

    async fn limits_of_zero_are_refused(pond) {
        for (change, naming) in [
            (SettingsChange::new().concurrency(0), "`concurrency`"),
            (SettingsChange::new().key_concurrency(0), "`key_concurrency`"),
            (SettingsChange::new().rate(Rate::new(0, HOUR)), "`rate`"),
            (SettingsChange::new().key_rate(Rate::new(1, ZERO)), "`key_rate`"),
        ] {
            refused(pond.configure(Q, change).await, ErrorCode::InvalidRequest, naming);
        }
    }

    async fn a_waiting_message_says_what_it_waits_for(pond) {
        let delayed = pond.put(NewMessage::new("").delay(HOUR)).await;
        assert_eq!(why(&pond, &delayed).await.0, Reason::Delay);
        let first = pond.put(keyed("acme", "")).await;
        let second = pond.put(keyed("acme", "")).await;
        let plain = pond.put("").await;
        assert_eq!(why(&pond, &first).await.0, Reason::NoWorker);

        let job = pond.take().await;
        assert_eq!(pond.message(Q, &first).await.unwrap().waiting, None);
        assert_eq!(why(&pond, &plain).await.0, Reason::Backlog);
        pond.set(SettingsChange::new().concurrency(1)).await;
        assert_eq!(why(&pond, &plain).await.0, Reason::Concurrency);
        pond.fail(&job, Nack::new().error("boom").delay(HOUR)).await;
        let (reason, detail) = why(&pond, &first).await;
        assert!(reason == Reason::Backoff && detail.contains("boom"), "{detail}");
        let (reason, detail) = why(&pond, &second).await;
        let behind = format!("behind job {first} with key acme, which is on attempt 1 and retries in");
        assert!(reason == Reason::Key && detail.starts_with(&behind), "{detail}");
        pond.pause(Q).await.unwrap();
        assert_eq!(why(&pond, &second).await.0, Reason::Paused);
        pond.resume(Q).await.unwrap();

        pond.set(SettingsChange::new().rate(Rate::new(2, HOUR)).key_rate(Rate::new(1, HOUR))).await;
        pond.put(keyed("b", "")).await;
        let throttled = pond.put(keyed("b", "")).await;
        assert_eq!(pond.drain().await.len(), 2);
        let (reason, detail) = why(&pond, &throttled).await;
        assert!(reason == Reason::Rate && detail.contains("`key_rate` of 1 per 1h"), "{detail}");
        let (reason, detail) = why(&pond, &pond.put("").await).await;
        assert!(reason == Reason::Rate && detail.contains("`rate` of 2 per 1h"), "{detail}");
    }

    async fn a_contended_id_is_stored_once_for_each_time_that_it_is_free(pond) {
        pond.set(no_backoff().dedupe_window(ZERO).keep_last(0).max_attempts(Limit::Unlimited)).await;
        let mut producers = JoinSet::new();
        for _ in 0..20 {
            let broker = pond.clone();
            producers.spawn(async move {
                let mut created = 0;
                for _ in 0..25 {
                    let sent = broker.send(Q, keyed("k", "job").id("one")).await.unwrap();
                    assert_eq!(sent.id, "one");
                    created += u64::from(!sent.duplicate);
                }
                created
            });
        }
        let mut created = 0;
        let mut ended = 0;
        let mut random = fastrand::Rng::with_seed(11);
        while !producers.is_empty() {
            let jobs = pond.take_all().await;
            assert!(jobs.len() <= 1 && pond.counts().await.iter().sum::<u64>() <= 1);
            match (jobs.first(), random.u8(..5)) {
                (_, 0) => ended += pond.cancel(Q, ["one"]).await.unwrap(),
                (_, 1) => ended += pond.purge(Q, Purge::All).await.unwrap(),
                (Some(job), 2) => pond.fail(job, Nack::new()).await,
                (Some(job), _) => {
                    pond.finish(job).await;
                    ended += 1;
                }
                (None, _) => {}
            }
            created += producers.try_join_next().map_or(0, Result::unwrap);
        }
        assert_eq!(created, ended + pond.counts().await.iter().sum::<u64>());
    }
}
