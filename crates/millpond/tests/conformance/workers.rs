//! `Worker`, which runs a handler for each job, and bodies that are typed as JSON.

use std::sync::Arc;
use std::time::Duration;

use millpond::*;
use serde::{Deserialize, Serialize};
use tokio::sync::{Barrier, mpsc, oneshot};

use crate::conformance;
use crate::fixture::*;

#[derive(Debug, thiserror::Error)]
#[error("no luck")]
struct NoLuck(#[source] std::fmt::Error);

/// A stream of the jobs that a worker starts, each with a sender that ends its handler.
type Started = mpsc::UnboundedReceiver<(Job, oneshot::Sender<Result<(), JobError>>)>;

fn start(worker: Worker) -> (tokio::task::JoinHandle<Result<()>>, Started) {
    let (sender, started) = mpsc::unbounded_channel();
    let running = tokio::spawn(worker.run(move |job| {
        let (end, ended) = oneshot::channel();
        sender.send((job, end)).unwrap();
        async { ended.await? }
    }));
    (running, started)
}

async fn wait_for_state(broker: &Broker, id: &str, state: State) -> Message {
    let reached = async {
        loop {
            let job = broker.message(Q, id).await.unwrap();
            if job.state == state {
                return job;
            }
            tokio::time::sleep(BRIEF / 5).await;
        }
    };
    tokio::time::timeout(TEST_TIMEOUT, reached).await.expect("it reaches that state")
}

conformance! {
    async fn a_worker_settles_each_job_as_its_handler_ends(pond) {
        #[derive(Serialize, Deserialize)]
        struct Task {
            to: String,
        }
        pond.set(no_backoff().max_attempts(2).keep_last(0)).await;
        let task = |to: &str| NewMessage::json(&Task { to: to.into() }).unwrap().id(to);
        let tasks = ["succeed", "fail", "panic", "give up", "release", "retry"].map(task);
        pond.send_batch(Q, tasks.into_iter().chain([NewMessage::new(r#"{"to":7}"#).id("bad")])).await.unwrap();
        let has_released = Arc::new(std::sync::atomic::AtomicU32::new(0));
        let worker = Worker::new(&pond, Q).concurrency(3).until_empty().run(move |job| {
            let releases = has_released.clone();
            async move {
                let task: Task = job.json().map_err(|error| JobError::dead(format!("{error} in {} bytes", job.body.len())))?;
                match &*task.to {
                    "fail" => Err(NoLuck(std::fmt::Error).into()),
                    "panic" => panic!("at attempt {}", job.attempt),
                    "give up" => Err(JobError::dead("hopeless")),
                    "release" if releases.fetch_add(1, std::sync::atomic::Ordering::Relaxed) < 3 => Err(JobError::release(ZERO)),
                    "retry" if job.attempt == 1 => Err(JobError::retry_after(BRIEF, "later")),
                    _ => Ok(()),
                }
            }
        });
        worker.await.unwrap();
        let mut left = pond.messages(Q, Filter::new()).await.unwrap().items;
        left.sort_by(|a, b| a.id.cmp(&b.id));
        let left: Vec<_> = left.iter().map(|job| (job.state, job.attempt, job.last_error.as_deref().unwrap())).collect();
        let bad = "the body does not decode: to: invalid type: integer `7`, expected a string at line 1 column 7 in 8 bytes";
        let dead = [(1, bad), (2, "no luck: an error occurred when formatting an argument"), (1, "hopeless"), (2, "the handler panicked: at attempt 2")];
        assert_eq!(left, dead.map(|(attempts, error)| (State::Dead, attempts, error)));
    }

    async fn a_worker_runs_as_many_as_it_may_and_leases_no_more(pond) {
        pond.send_batch(Q, vec!["job"; 40]).await.unwrap();
        let all_four = Arc::new(Barrier::new(4));
        let broker = Broker::clone(&pond);
        let worker = Worker::new(&pond, Q).concurrency(4).until_empty();
        let (most, mut seen) = mpsc::unbounded_channel();
        let running = worker.run(move |job| {
            let all_four = all_four.clone();
            let broker = broker.clone();
            let most = most.clone();
            async move {
                all_four.wait().await;
                most.send((job.attempt, broker.queue(Q).await?.counts.ready % 4))?;
                all_four.wait().await;
                Ok(())
            }
        });
        running.await.unwrap();
        assert_eq!(std::iter::from_fn(|| seen.try_recv().ok()).collect::<Vec<_>>(), [(1, 0); 40]);
    }

    async fn a_job_outlasts_its_lease_until_it_is_canceled_or_times_out(pond) {
        let lease = Duration::from_millis(900);
        pond.set(SettingsChange::new().lease(lease)).await;
        let id = pond.put("long").await;
        let (running, mut started) = start(Worker::new(&pond, Q).concurrency(2).name("me"));
        let (job, end) = started.recv().await.unwrap();
        pond.let_pass(lease + lease / 4).await;
        let leased = pond.message(Q, &id).await.unwrap();
        assert_eq!((leased.state, leased.attempt, leased.worker.as_deref(), job.is_lost()), (State::Leased, 1, Some("me"), false));
        pond.cancel(Q, [id]).await.unwrap();
        assert_eq!(job.lost().await, Lost::Canceled);
        end.send(Ok(())).unwrap();

        pond.set(SettingsChange::new().timeout(lease / 2).max_attempts(1)).await;
        pond.put("hung").await;
        let (job, end) = started.recv().await.unwrap();
        assert_eq!(job.lost().await, Lost::LeaseOver);
        end.send(Ok(())).unwrap();
        pond.close().await.unwrap();
        pond.owner().close().await.unwrap();
        refused(running.await.unwrap(), ErrorCode::Unavailable, "closed");
    }

    async fn a_job_whose_last_attempt_had_no_answer_runs_alone(pond) {
        pond.set(no_backoff()).await;
        let id = pond.put("suspect").await;
        pond.receive(Q, Receive::new().lease(BRIEF)).await.unwrap();
        pond.let_pass(2 * BRIEF).await;
        pond.send(Q, NewMessage::new("before").priority(1)).await.unwrap();
        pond.put("after").await;
        let (running, mut started) = start(Worker::new(&pond, Q).concurrency(4).until_empty());
        let (before, end) = started.recv().await.unwrap();
        wait_for_state(&pond, &id, State::Leased).await;
        let waiting = wait_for_state(&pond, &id, State::Ready).await;
        assert_eq!((&*before.body, waiting.state, waiting.attempt), (&b"before"[..], State::Ready, 1));
        assert!(started.is_empty());
        end.send(Ok(())).unwrap();
        let (suspect, end) = started.recv().await.unwrap();
        pond.let_pass(BRIEF).await;
        assert_eq!((&suspect.id, pond.counts().await), (&id, [0, 1, 1, 0]));
        end.send(Ok(())).unwrap();
        started.recv().await.unwrap().1.send(Ok(())).unwrap();
        running.await.unwrap().unwrap();
    }

    async fn a_suspect_behind_a_long_job_idles_no_slot_for_long_and_runs_after_it(pond) {
        pond.set(no_backoff().max_attempts(2)).await;
        let id = pond.put("suspect").await;
        pond.receive(Q, Receive::new().lease(BRIEF)).await.unwrap();
        pond.let_pass(2 * BRIEF).await;
        pond.send(Q, NewMessage::new("long").priority(1)).await.unwrap();
        pond.put("short").await;
        let (running, mut started) = start(Worker::new(&pond, Q).concurrency(4).until_empty());
        let mut next = async |body: &str| {
            let (job, end) = tokio::time::timeout(TEST_TIMEOUT, started.recv()).await.expect(body).unwrap();
            assert_eq!(&*job.body, body.as_bytes());
            end
        };
        let long = next("long").await;
        next("short").await.send(Ok(())).unwrap();
        assert_eq!(wait_for_state(&pond, &id, State::Scheduled).await.attempt, 1);
        long.send(Ok(())).unwrap();
        next("suspect").await.send(Ok(())).unwrap();
        running.await.unwrap().unwrap();
    }

    async fn a_delivery_tells_its_worker_when_to_give_it_up(pond) {
        pond.send_batch(Q, ["a", "b"]).await.unwrap();
        let timeout_and_exclusivity = async || {
            let job = pond.receive(Q, Receive::new()).await.unwrap().remove(0);
            (job.timeout, job.is_exclusive)
        };
        assert_eq!(timeout_and_exclusivity().await, (None, false));
        let hour = Duration::from_secs(3600);
        pond.set(SettingsChange::new().timeout(hour).concurrency(9)).await;
        assert_eq!(timeout_and_exclusivity().await, (Some(hour), true));
    }

    async fn a_worker_that_is_stopped_in_mid_receive_costs_no_job_an_attempt(pond) {
        pond.send_batch(Q, vec!["job"; 400]).await.unwrap();
        for _ in 0..10 {
            let stop = Arc::new(tokio::sync::Notify::new());
            let worker = Worker::new(&pond, Q).concurrency(4).stop_on(stop.clone().notified_owned());
            let handler = move |_| {
                stop.notify_one();
                async { Ok(()) }
            };
            worker.run(handler).await.unwrap();
            assert_eq!(pond.counts().await[2], 0, "leased");
        }
    }

    async fn a_worker_that_is_stopped_finishes_what_runs_and_releases_the_rest(pond) {
        pond.send_batch(Q, ["a", "b", "c", "d"]).await.unwrap();
        let (stop, stopped) = oneshot::channel();
        let (running, mut started) = start(Worker::new(&pond, Q).prefetch(2).stop_on(stopped));
        let (job, end) = started.recv().await.unwrap();
        assert_eq!((&*job.body, pond.counts().await), (&b"a"[..], [0, 1, 3, 0]));
        stop.send(()).unwrap();
        end.send(Ok(())).unwrap();
        running.await.unwrap().unwrap();
        let rest = pond.take_all().await;
        assert_eq!(bodies(&rest), ["b", "c", "d"]);
        assert!(rest.iter().all(|job| job.attempt == 1) && pond.counts().await == [0, 0, 3, 0]);
        refused(Worker::new(&pond, Q).concurrency(0).run(async |_| Ok(())).await, ErrorCode::InvalidRequest, "concurrency");
    }
}
