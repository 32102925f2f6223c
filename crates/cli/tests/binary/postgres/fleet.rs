//! Three servers on one database, under load, while something dies.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use millpond::*;
use millpond_testing::Cluster;
use rustix::process::{Pid, Signal, kill_process};
use tokio::task::JoinSet;

use super::*;
use crate::harness::{Server, scratch};

const KEYS: usize = 8;
const CONCURRENCY: usize = 5;
const RATE: (usize, Duration) = (40, Duration::from_millis(500));

#[derive(Default)]
struct History {
    is_ending: bool,
    /// The key and number of each job whose send was confirmed.
    confirmed: BTreeSet<(String, u32)>,
    /// Each delivery, with the time at which its worker finished it.
    deliveries: Vec<(Message, Timestamp)>,
    acked: BTreeSet<String>,
}

/// Clients that go on to the next server when one fails them.
#[derive(Clone)]
struct Load {
    servers: Vec<Broker>,
    history: Arc<Mutex<History>>,
}

impl Load {
    fn history(&self) -> std::sync::MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }

    async fn on_any<T, F: Future<Output = Result<T>>>(
        &self,
        first: usize,
        call: impl Fn(Broker) -> F,
    ) -> T {
        for server in self.servers.iter().cycle().skip(first % 3) {
            match call(server.clone()).await {
                Ok(answer) => return answer,
                Err(error) => assert!(error.is_retryable(), "{error}"),
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        unreachable!("it goes round for ever")
    }

    async fn produce(self, index: usize) {
        let key = format!("k{index}");
        for number in (0..).take_while(|_| !self.history().is_ending) {
            let job = &NewMessage::new(number.to_string()).key(&key).id(format!("{key}-{number}"));
            self.on_any(index + number as usize, |server| async move {
                server.send(Q, job.clone()).await
            })
            .await;
            self.history().confirmed.insert((key.clone(), number));
            tokio::time::sleep(Duration::from_millis(150)).await;
        }
    }

    async fn work(self, index: usize) {
        let request = &Receive::new().max(2).wait(Duration::from_secs(1));
        loop {
            let jobs = self
                .on_any(index, |server| async move { server.receive(Q, request.clone()).await })
                .await;
            tokio::time::sleep(Duration::from_millis(5)).await;
            for Delivery { message, receipt, .. } in jobs {
                let id = message.id.clone();
                let receipt = &receipt;
                self.history().deliveries.push((message, SystemTime::now().into()));
                let outcome = self
                    .on_any(index + 1, |server| async move { server.ack(Q, [receipt]).await })
                    .await;
                assert!(outcome != [Outcome::Ok] || self.history().acked.insert(id), "acked twice");
            }
        }
    }

    async fn let_jobs_pass(&self) {
        let target = self.history().acked.len() + 80;
        eventually("jobs pass", async || (self.history().acked.len() >= target).then_some(()))
            .await;
    }
}

/// Runs a load with `disaster` in the middle, and checks its history.
async fn survive(url: &str, disaster: impl AsyncFnOnce(&mut Vec<Server>, &Load)) {
    let dir = scratch();
    let mut servers: Vec<_> =
        (0..3).map(|_| Server::start_with(&dir, &["--postgres", url], &[])).collect();
    let mut load = Load { servers: Vec::new(), history: Arc::default() };
    for server in &servers {
        load.servers
            .push(Options::new().retry_for(Duration::ZERO).open(server.url()).await.unwrap());
    }
    let last = load.servers[2].clone();
    let limits = SettingsChange::new().concurrency(CONCURRENCY as u64);
    let limits = limits.rate(Rate::new(RATE.0 as u64, RATE.1)).lease(Duration::from_secs(2));
    last.configure(Q, limits.backoff(Duration::ZERO, Duration::ZERO)).await.unwrap();
    let ticks = NewSchedule::new(Timing::cron("* * * * * *"), "ticks", "");
    last.set_schedule("s", ticks).await.unwrap();

    let mut producers = JoinSet::new();
    let mut workers = JoinSet::new();
    for index in 0..KEYS {
        producers.spawn(load.clone().produce(index));
    }
    for index in 0..9 {
        workers.spawn(load.clone().work(index));
    }
    load.let_jobs_pass().await;
    disaster(&mut servers, &load).await;
    load.let_jobs_pass().await;
    load.history().is_ending = true;
    producers.join_all().await;
    let is_empty =
        async || (last.queue(Q).await.unwrap().counts == Counts::default()).then_some(());
    eventually("the queue drains", is_empty).await;
    assert!(workers.try_join_next().is_none(), "a worker failed");

    let schedule = last.pause_schedule("s").await.unwrap();
    assert!(
        schedule.runs >= 2
            && schedule.history.windows(2).all(|runs| runs[0].due_at > runs[1].sent_at)
    );
    assert_eq!(last.queue("ticks").await.unwrap().counts.ready, schedule.runs);
    check(&mut load.history());
}

fn check(History { confirmed, deliveries, .. }: &mut History) {
    deliveries.sort_by_key(|(job, _)| job.leased_at);
    let mut delivered = BTreeSet::new();
    let mut last_of_key = BTreeMap::new();
    for (index, (job, _)) in deliveries.iter().enumerate() {
        let key = job.key.clone().unwrap();
        let began = job.leased_at.unwrap();
        let number: u32 = std::str::from_utf8(&job.body).unwrap().parse().unwrap();
        let earlier = &deliveries[..index];
        let is_leased = |other: &Message| other.lease_expires_at.unwrap() > began;
        assert!(
            !earlier.iter().any(|(other, _)| other.id == job.id && is_leased(other)),
            "leased twice"
        );
        let running: Vec<_> =
            earlier.iter().filter(|(other, end)| *end > began && is_leased(other)).collect();
        assert!(
            running.len() < CONCURRENCY && running.iter().all(|(other, _)| other.key != job.key)
        );
        let limit_ago = index.checked_sub(RATE.0).map(|at| deliveries[at].0.leased_at.unwrap());
        assert!(limit_ago.is_none_or(|then| began.since(then) >= RATE.1), "the rate was exceeded");
        assert!(last_of_key.insert(key.clone(), number) <= Some(number), "out of order");
        delivered.insert((key, number));
    }
    assert_eq!(delivered, *confirmed);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_server_frozen_and_then_killed_loses_and_repeats_nothing() {
    let database = Database::new();
    survive(&database.url, async |servers, load| {
        let pid = Pid::from_child(&servers[0].child);
        let others = &load.servers[2];
        kill_process(pid, Signal::STOP).unwrap();
        let target = others.schedule("s").await.unwrap().runs + 2;
        eventually("two ticks", async || {
            (others.schedule("s").await.unwrap().runs >= target).then_some(())
        })
        .await;
        kill_process(pid, Signal::CONT).unwrap();
        load.let_jobs_pass().await;
        drop(servers.remove(0));
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_failover_to_a_synchronous_standby_loses_and_repeats_nothing() {
    let primary = Cluster::start(&[]);
    let standby = primary.start_standby();
    make_synchronous(&primary).await;
    let url = format!("postgres://app@127.0.0.1:{},127.0.0.1:{}/app", standby.port, primary.port);
    survive(&url, async |_, _| {
        primary.control("kill");
        standby.control("promote");
    })
    .await;
}
