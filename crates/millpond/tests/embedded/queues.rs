//! Queues on a disk: their syncs, and the calls that wait for those or for a message.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use millpond::internals::*;
use millpond::*;
use millpond_core::operations::ShowStorage;
use millpond_log::disk::UnreliableDisk;
use tokio::task::JoinSet;

use crate::{KIB, YEAR, eventually, open, open_with};

pub const Q: &str = "jobs";

pub async fn take(broker: &Broker, queue: &str, max: usize) -> Vec<String> {
    let jobs = broker.receive(queue, Receive::new().max(max)).await.unwrap();
    jobs.into_iter().map(|job| job.receipt).collect()
}

/// Returns the bodies of a queue's jobs that are not done or canceled.
pub async fn bodies(broker: &Broker, queue: &str) -> Vec<String> {
    let page = broker.messages(queue, Filter::new().limit(10_000)).await;
    let mut messages = page.map(|page| page.items).unwrap_or_default();
    messages.retain(|message| !matches!(message.state, State::Done | State::Canceled));
    messages.into_iter().map(|message| String::from_utf8(message.body).unwrap()).collect()
}

/// Returns options with which a Tokio task runs the journal's quick syncs, as in a server.
fn with_quick_syncs() -> Options {
    let syncs = Arc::<QuickSyncs>::default();
    let options = Options::new().quick_syncs(syncs.clone());
    tokio::spawn(async move {
        loop {
            syncs.next().await.run();
        }
    });
    options
}

#[tokio::test(flavor = "multi_thread")]
async fn power_cuts_lose_nothing_confirmed_and_split_no_commit() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut disk = UnreliableDisk::new(64 << 20);
        // Each job is sent to `first`, moved to `second` by a commit, and then acked.
        let mut first = BTreeSet::new();
        let mut second = BTreeSet::new();
        let mut serial = 0;
        for _ in 0..5 {
            let options = if seed % 2 == 0 { Options::new() } else { with_quick_syncs() };
            let broker = open_with(options, &disk, 8 * KIB, Durability::Sync).await;
            assert_eq!(BTreeSet::from_iter(bodies(&broker, "first").await), first, "seed {seed}");
            assert_eq!(BTreeSet::from_iter(bodies(&broker, "second").await), second, "seed {seed}");
            for _ in 0..random.usize(..150) {
                let queue = ["first", "second"][random.usize(..2)];
                let job = broker.receive(queue, Receive::new()).await.unwrap().pop();
                if let Some(job) = job.filter(|_| random.u8(..10) > 0) {
                    let body = String::from_utf8(job.message.body).unwrap();
                    let mut commit = Commit::new().ack(queue, job.receipt);
                    if !second.remove(&body) {
                        commit = commit.send("second", &*body);
                        second.insert(first.take(&body).unwrap());
                    }
                    broker.commit(commit).await.unwrap();
                }
                if random.bool() {
                    serial += 1;
                    let body = format!("{serial:0>300}");
                    broker.send("first", &*body).await.unwrap();
                    first.insert(body);
                }
            }
            disk = disk.after_power_cut(random.u64(..)).unwrap();
        }
    }
}

#[tokio::test]
async fn nothing_is_confirmed_or_delivered_on_a_sync_that_failed() {
    fail_a_sync(Options::new()).await;
    fail_a_sync(with_quick_syncs()).await;
}

async fn fail_a_sync(options: Options) {
    let disk = UnreliableDisk::new(64 << 20);
    let broker = open_with(options, &disk, 1024 * KIB, Durability::Sync).await;
    broker.send("other", "safe").await.unwrap();
    disk.fail_syncs(true);
    let message = NewMessage::new("unsafe").id("id");
    let (original, duplicate, delivery) = tokio::join!(
        broker.send(Q, message.clone()),
        broker.send(Q, message),
        broker.receive(Q, Receive::new())
    );
    for error in [original.unwrap_err(), duplicate.unwrap_err(), delivery.unwrap_err()] {
        assert_eq!(error.code(), ErrorCode::Storage);
    }
    disk.fail_syncs(false);
    assert_eq!(broker.send(Q, "later").await.unwrap_err().code(), ErrorCode::Storage);
    assert!(broker.close().await.is_err());
    assert_eq!(bodies(&open(&disk, 1024 * KIB, Durability::Sync).await, "other").await, ["safe"]);
}

#[tokio::test]
async fn async_mode_syncs_by_itself_and_closing_syncs_in_any_mode() {
    let survives = async |disk: &UnreliableDisk| {
        for seed in 0..20 {
            let after =
                open(&disk.after_power_cut(seed).unwrap(), 64 * KIB, Durability::Sync).await;
            if bodies(&after, Q).await != ["job"] {
                return false;
            }
        }
        true
    };
    let disk = UnreliableDisk::new(64 << 20);
    let broker = open(&disk, 64 * KIB, Durability::Async).await;
    broker.send(Q, "job").await.unwrap();
    eventually("the background sync", async || survives(&disk).await).await;

    let disk = UnreliableDisk::new(64 << 20);
    let broker = open(&disk, 64 * KIB, Durability::Flush).await;
    broker.send(Q, "job").await.unwrap();
    assert!(!survives(&disk).await, "this disk must be able to forget");
    broker.close().await.unwrap();
    assert!(survives(&disk).await);
}

#[tokio::test]
async fn in_a_server_the_calls_of_all_ready_tasks_share_a_sync() {
    let disk = UnreliableDisk::new(1 << 30);
    let broker = open_with(with_quick_syncs(), &disk, 16 << 20, Durability::Sync).await;
    let syncs = async || broker.call(ShowStorage::new()).await.unwrap().syncs.unwrap().count();
    // This is too large for a quick sync, so the next one is the committer thread's.
    broker.send(Q, vec![0; 20 * KIB]).await.unwrap();
    let before = syncs().await;
    let mut sends = JoinSet::new();
    // Tokio ends a turn after 61 tasks.
    for _ in 0..20 {
        let broker = broker.clone();
        sends.spawn(async move {
            // This stands for a task's work, during which that thread could begin a sync.
            std::thread::sleep(Duration::from_millis(2));
            broker.send(Q, vec![0; KIB]).await.unwrap()
        });
    }
    sends.join_all().await;
    // One more can come from the background, if the compactor has written.
    assert!(syncs().await - before <= 2);
}

#[derive(Default)]
struct WakeCount(AtomicUsize);

impl Wake for WakeCount {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[tokio::test]
async fn one_message_wakes_one_of_a_thousand_waiters() {
    let broker = Broker::open("memory:").await.unwrap();
    let wakes = Arc::new(WakeCount::default());
    let waker = Waker::from(wakes.clone());
    let mut context = Context::from_waker(&waker);
    let wait = || tokio::task::unconstrained(broker.receive(Q, Receive::new().wait(YEAR / 10_000)));
    let mut waiters: Vec<_> = (0..1000).map(|_| Box::pin(wait())).collect();
    assert!(waiters.iter_mut().all(|waiter| waiter.as_mut().poll(&mut context).is_pending()));

    for (sent, waiter) in waiters.iter_mut().enumerate().take(3) {
        broker.send(Q, "job").await.unwrap();
        assert!(
            matches!(waiter.as_mut().poll(&mut context), Poll::Ready(Ok(jobs)) if jobs.len() == 1)
        );
        assert_eq!(wakes.0.load(Relaxed), sent + 1);
    }
}

#[tokio::test]
async fn a_receive_that_is_dropped_before_it_answers_costs_no_attempt() {
    let dir = tempfile::tempdir().unwrap();
    let broker = Broker::open(&dir).await.unwrap();
    let mut context = Context::from_waker(Waker::noop());
    // The receive has to come before the send's sync has ended, which is nearly every time.
    eventually("a receive waits for a sync", async || {
        broker.purge(Q, Purge::All).await.ok();
        let _ = pin!(broker.send(Q, "job")).poll(&mut context);
        pin!(broker.receive(Q, Receive::new())).poll(&mut context).is_pending()
    })
    .await;
    assert_eq!(broker.receive(Q, Receive::new()).await.unwrap()[0].attempt, 1);
}

#[tokio::test]
async fn a_receive_that_keeps_waiting_after_one_stall_gets_a_whole_lease_after_the_next() {
    let (disk, clock) = (UnreliableDisk::new(64 << 20), Clock::default());
    let options = Options::new().clock(clock.clone());
    let broker = open_with(options, &disk, 64 * KIB, Durability::Sync).await;
    let mut context = Context::from_waker(Waker::noop());
    let mut receive = pin!(broker.receive(Q, Receive::new().wait(Duration::from_hours(1))));
    for (stalls, id) in [(1, "canceled"), (2, "delivered")] {
        let mut send = pin!(broker.send(Q, NewMessage::new("job").id(id)));
        disk.with_stalled_syncs(|| {
            assert!(send.as_mut().poll(&mut context).is_pending());
            assert!(receive.as_mut().poll(&mut context).is_pending());
            clock.set_ahead_by(stalls * (YEAR * 3 / 4).as_millis() as i64);
        });
        send.await.unwrap();
        if id == "canceled" {
            broker.cancel(Q, [id]).await.unwrap();
            assert!(receive.as_mut().poll(&mut context).is_pending());
        }
    }
    let job = receive.await.unwrap().remove(0);
    assert_eq!((&*job.id, job.attempt), ("delivered", 1));
    assert!(job.lease_expires_at.unwrap() > clock.now() + YEAR / 2);
}

#[tokio::test]
async fn a_receive_that_has_leased_delivers_although_the_broker_closes() {
    let mut context = Context::from_waker(Waker::noop());
    eventually("a receive waits for a sync", async || {
        let dir = tempfile::tempdir().unwrap();
        let broker = Broker::open(&dir).await.unwrap();
        let _ = pin!(broker.send(Q, "job")).poll(&mut context);
        let mut receive = pin!(broker.receive(Q, Receive::new()));
        let is_waiting = receive.as_mut().poll(&mut context).is_pending();
        broker.close().await.unwrap();
        is_waiting && receive.await.unwrap()[0].body == b"job"
    })
    .await;
}

#[tokio::test]
async fn closing_ends_waiting_receives_and_frees_the_directory() {
    let dir = tempfile::tempdir().unwrap();
    let broker = Broker::open(&dir).await.unwrap();
    assert_eq!(Broker::open(&dir).await.unwrap_err().code(), ErrorCode::Locked);
    let wait = || broker.receive(Q, Receive::new().wait(Duration::from_hours(1)));
    let (first, second, closed) = tokio::join!(wait(), wait(), broker.close());
    closed.unwrap();
    for result in [first, second, wait().await] {
        assert_eq!(result.unwrap_err().code(), ErrorCode::Unavailable);
    }
    drop(Broker::open(&dir).await.unwrap());
    Broker::open(&dir).await.unwrap();
}

/// If a stopped receive released its job, one subscriber that leaves would mark the jobs of the
/// others as delivered before.
#[tokio::test]
async fn a_receive_that_is_stopped_keeps_the_job_whose_sync_it_waits_for() {
    let dir = tempfile::tempdir().unwrap();
    let broker = Broker::open(&dir).await.unwrap();
    for _ in 0..20 {
        let receive =
            broker.receive_until(Q, Receive::new().wait(Duration::from_secs(30)), async {});
        let (_, jobs) = tokio::join!(biased; broker.send(Q, "job"), receive);
        assert!(matches!(&jobs.unwrap()[..], [job] if !job.was_released));
    }
    let nothing = broker.receive_until(Q, Receive::new().wait(Duration::from_hours(1)), async {});
    assert!(nothing.await.unwrap().is_empty());
}

#[tokio::test]
async fn a_lost_journal_or_a_newer_format_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    Broker::open(&dir).await.unwrap().close().await.unwrap();
    let refusal = async || Broker::open(&dir).await.unwrap_err().to_string();
    std::fs::remove_dir_all(dir.path().join("journal")).unwrap();
    assert!(refusal().await.contains("journal is missing"));
    std::fs::write(dir.path().join("format"), "millpond data directory, format 99\n").unwrap();
    assert!(refusal().await.contains("upgrade millpond"));
}

#[tokio::test]
async fn a_mistyped_url_does_not_become_a_directory() {
    let disk = UnreliableDisk::new(64 << 20);
    let open = |location| Options::new().disk(Arc::new(disk.clone()), 64 * KIB).open(location);
    for url in ["localhost:1337", "ada:secret@db:5432/shop", "http:/host", "postgres:shop"] {
        let refusal = open(url).await.unwrap_err().to_string();
        assert!(refusal.contains("http://host:port") && !refusal.contains("secret"), "{refusal}");
    }
    assert_eq!(disk.used_bytes(), 0);
    open("./localhost:1337").await.unwrap();
}

#[tokio::test]
async fn a_body_that_rots_on_disk_is_never_delivered() {
    use std::os::unix::fs::FileExt;
    let dir = tempfile::tempdir().unwrap();
    let broker = Broker::open(&dir).await.unwrap();
    broker.send(Q, "precious").await.unwrap();
    let path = dir.path().join("journal/0000000001.seg");
    let at = std::fs::read(&path).unwrap().windows(8).position(|bytes| bytes == b"precious");
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"P", at.unwrap() as u64).unwrap();

    let error = broker.receive(Q, Receive::new()).await.unwrap_err();
    assert!(error.to_string().contains("0000000001.seg is damaged at byte offset"), "{error}");
}
