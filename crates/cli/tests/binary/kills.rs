//! Kills the server with SIGKILL at random moments under load, and checks what survives.
//! `MILLPOND_TEST_KILLS` sets the number of kills.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millpond::internals::*;
use millpond::*;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::harness::*;

const QUEUES: [&str; 2] = ["first", "second"];

/// What the clients were told. A job is sent to `first`, and a commit moves it to `second`.
#[derive(Default)]
struct History {
    serial: u64,
    jobs: HashMap<String, Job>,
    receipts: HashSet<String>,
    confirmations: usize,
}

#[derive(Default)]
struct Job {
    /// How far the job is known to have come: 0 is unconfirmed, 1 in `first`, 2 in `second`, and 3
    /// acked.
    stage: usize,
    /// The furthest stage that a call with no answer may have taken the job to.
    may_be_at: usize,
    /// The last attempt that was seen at this stage.
    attempt: u32,
    /// The receipt of a lease that nobody has tried to settle.
    open_receipt: Option<String>,
    /// The ids of all the jobs that were sent in the same batch.
    batch: Vec<String>,
}

struct Load {
    broker: Broker,
    history: Arc<Mutex<History>>,
    progress: Arc<Notify>,
}

fn body_of(id: &str) -> String {
    id.repeat(1 + id.parse::<usize>().unwrap() % 2000)
}

impl Load {
    fn with_history<T>(&self, action: impl FnOnce(&mut History) -> T) -> T {
        action(&mut self.history.lock().unwrap())
    }

    fn confirm(&self, id: &str, stage: usize) {
        self.with_history(|history| {
            history.confirmations += 1;
            let job = history.jobs.get_mut(id).unwrap();
            if stage > job.stage {
                job.stage = stage;
                job.attempt = 0;
            }
        });
        self.progress.notify_one();
    }

    async fn produce(self, mut random: fastrand::Rng) -> Result<()> {
        loop {
            // The backlog is kept small, since each check reads all of it, and only finished jobs
            // give compaction work.
            while self
                .with_history(|history| history.jobs.values().filter(|job| job.stage < 3).count())
                > 200
            {
                // This ends the loop once the server has been killed.
                self.broker.check_ready().await?;
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            let ids = self.with_history(|history| {
                let first = history.serial;
                history.serial += random.u64(1..6);
                let ids: Vec<_> = (first..history.serial).map(|n| n.to_string()).collect();
                let job = || Job { may_be_at: 1, batch: ids.clone(), ..Job::default() };
                history.jobs.extend(ids.iter().map(|id| (id.clone(), job())));
                ids
            });
            let batch = ids.iter().map(|id| NewMessage::new(body_of(id)).id(id));
            self.broker.send_batch(QUEUES[0], batch).await?;
            for id in &ids {
                self.confirm(id, 1);
            }
        }
    }

    async fn work(self, stage: usize, mut random: fastrand::Rng) -> Result<()> {
        let queue = QUEUES[stage - 1];
        loop {
            let request = Receive::new().max(4).wait(Duration::from_secs(1));
            let deliveries = self.broker.receive(queue, request).await?;
            for delivery in &deliveries {
                assert_eq!(delivery.body, body_of(&delivery.id).as_bytes());
                self.confirm(&delivery.id, stage);
                self.with_history(|history| {
                    assert!(
                        history.receipts.insert(delivery.receipt.clone()),
                        "a receipt came twice"
                    );
                    let job = history.jobs.get_mut(&delivery.id).unwrap();
                    assert_eq!(job.stage, stage, "an acked job came back");
                    assert!(job.open_receipt.is_none(), "a job was leased twice");
                    assert!(delivery.attempt > job.attempt, "an attempt was forgotten");
                    job.attempt = delivery.attempt;
                    job.open_receipt = Some(delivery.receipt.clone());
                });
            }
            for delivery in deliveries {
                self.settle(&delivery.id, stage, random.u8(..4) > 0).await?;
            }
        }
    }

    async fn settle(&self, id: &str, stage: usize, succeeds: bool) -> Result<()> {
        let receipt = self.with_history(|history| {
            let job = history.jobs.get_mut(id).unwrap();
            job.may_be_at = stage + usize::from(succeeds);
            job.open_receipt.take().unwrap()
        });
        let queue = QUEUES[stage - 1];
        let commit = Commit::new();
        let commit = match (succeeds, stage) {
            (false, _) => commit.nack(queue, receipt, Nack::new()),
            (true, 1) => {
                commit.ack(queue, receipt).send(QUEUES[1], NewMessage::new(body_of(id)).id(id))
            }
            (true, _) => commit.ack(queue, receipt),
        };
        self.broker.commit(commit).await?;
        self.confirm(id, stage + usize::from(succeeds));
        Ok(())
    }

    /// Compares the restarted server with the history, and brings the history up to date.
    async fn check(&self) {
        let mut found = HashMap::new();
        for (stage, queue) in (1..).zip(QUEUES) {
            let mut filter = Some(Filter::new().limit(10_000));
            while let Some(current) = filter.take() {
                let page = self.broker.messages(queue, current.clone()).await.unwrap();
                for message in page.items.into_iter().filter(|it| it.state != State::Done) {
                    assert!(
                        found.insert(message.id.clone(), (stage, message)).is_none(),
                        "half a commit"
                    );
                }
                filter = page.next.map(|next| current.after(next));
            }
        }
        let mut leased = Vec::new();
        self.with_history(|history| {
            assert!(found.keys().all(|id| history.jobs.contains_key(id)), "an acked job came back");
            let was_seen = |id: &String| history.jobs.get(id).is_none_or(|job| job.stage > 0);
            let stored: HashSet<_> = history
                .jobs
                .keys()
                .filter(|id| was_seen(id) || found.contains_key(*id))
                .cloned()
                .collect();
            history.jobs.retain(|id, job| {
                let batch = std::mem::take(&mut job.batch);
                assert!(
                    batch.iter().all(|other| stored.contains(other) == stored.contains(id)),
                    "half a batch"
                );
                let Some((stage, message)) = found.get(id) else {
                    assert!(job.stage == 0 || job.may_be_at == 3, "job {id} was lost");
                    return false;
                };
                assert!(
                    (job.stage..=job.may_be_at).contains(stage),
                    "job {id} is at the wrong stage"
                );
                assert!(
                    *stage > job.stage || message.attempt >= job.attempt,
                    "an attempt was forgotten"
                );
                assert!(
                    job.open_receipt.is_none() || message.state == State::Leased,
                    "a lease was forgotten"
                );
                job.stage = *stage;
                job.may_be_at = *stage;
                job.attempt = message.attempt;
                if message.state == State::Leased {
                    leased.push((id.clone(), *stage, job.open_receipt.is_some()));
                }
                true
            });
        });
        for (id, stage, has_receipt) in leased {
            if has_receipt {
                self.settle(&id, stage, true).await.expect("a receipt outlives a kill");
            } else {
                // A reply about this lease was lost with the server, so the job is nacked by its
                // id.
                self.broker
                    .nack(QUEUES[stage - 1], Claims::Ids(vec![id]), Nack::new())
                    .await
                    .unwrap();
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_under_load_lose_nothing_and_bring_nothing_back() {
    let kills = std::env::var("MILLPOND_TEST_KILLS").map_or(60, |kills| kills.parse().unwrap());
    let dir = scratch();
    let mut random = fastrand::Rng::with_seed(1);
    let history = Arc::new(Mutex::new(History::default()));
    let progress = Arc::new(Notify::new());
    for round in 0..=kills {
        let durability = ["sync", "async", "flush"][round % 3];
        let server = Server::start_with(&dir, &["--durability", durability], &[]);
        let broker = Options::new().retry_for(Duration::ZERO).open(server.url()).await.unwrap();
        let load = || Load {
            broker: broker.clone(),
            history: history.clone(),
            progress: progress.clone(),
        };
        if round == 0 {
            let settings = SettingsChange::new()
                .lease(Limit::Unlimited)
                .max_attempts(Limit::Unlimited)
                .dedupe_window(Duration::ZERO)
                .keep_last(50)
                .backoff(Duration::ZERO, Duration::ZERO);
            for queue in QUEUES {
                broker.configure(queue, settings.clone()).await.unwrap();
            }
        }
        load().check().await;

        let mut clients = JoinSet::new();
        clients.spawn(load().produce(random.fork()));
        clients.spawn(load().produce(random.fork()));
        for worker in 0..12 {
            clients.spawn(load().work(1 + worker % 2, random.fork()));
        }
        let confirmations = || history.lock().unwrap().confirmations;
        let target = confirmations() + random.usize(..1500);
        while confirmations() < target {
            tokio::select! {
                () = progress.notified() => {}
                ended = clients.join_next() => panic!("a client ended early: {ended:?}"),
            }
        }
        drop(server);
        for ended in clients.join_all().await {
            assert_eq!(ended.unwrap_err().code(), ErrorCode::Unavailable);
        }
    }
    let first_segment = dir.path().join("millpond-data/journal/0000000001.seg");
    assert!(!first_segment.exists(), "the load is meant to be enough for compaction to run");
}
