//! The space that queues take: compaction gives it back, and a full disk can be drained.

use millpond::internals::*;
use millpond::*;
use millpond_log::disk::UnreliableDisk;

use crate::queues::{Q, bodies, take};
use crate::{KIB, YEAR, eventually, open};

fn disk_use(dir: &std::path::Path) -> u64 {
    let files = std::fs::read_dir(dir.join("journal")).unwrap();
    files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum()
}

/// Fills the disk and drains it, three times. What is in the queue `pinned` stays, so the oldest
/// segments can be freed only by copying it.
async fn fill_and_drain(disk: UnreliableDisk, mut broker: Broker) {
    let pinned = bodies(&broker, "pinned").await;
    broker.send("pinned", NewMessage::new("").id("known")).await.unwrap();
    for _ in 0..3 {
        let mut sent = 0;
        // Until the compactor has caught up, a refusal may come early.
        eventually("the disk takes a backlog", async || {
            let refusal = loop {
                match broker.send_batch(Q, vec![[b'x'; 60]; 500]).await {
                    Ok(_) => sent += 500,
                    Err(error) => break error,
                }
            };
            assert!(refusal.code() == ErrorCode::DiskFull && refusal.is_retryable());
            sent > 40_000
        })
        .await;
        eventually("it is not ready", async || {
            while broker.send(Q, [b'x'; 60]).await.is_ok() {
                sent += 1;
            }
            broker.check_ready().await.is_err_and(|error| error.code() == ErrorCode::DiskFull)
        })
        .await;
        assert!(broker.send("pinned", NewMessage::new("").id("known")).await.unwrap().duplicate);
        broker.close().await.unwrap();
        broker = open(&disk, 16 << 20, Durability::Flush).await;
        assert_eq!(broker.queue(Q).await.unwrap().counts.ready, sent);

        // The records of draining can briefly outrun the compactor.
        while sent > 0 {
            let mut jobs = Vec::new();
            eventually("a receive", async || {
                jobs = broker.receive(Q, Receive::new().max(10_000)).await.unwrap_or_default();
                !jobs.is_empty()
            })
            .await;
            let receipts = || jobs.iter().map(|job| &job.receipt);
            eventually("an ack", async || broker.ack(Q, receipts()).await.is_ok()).await;
            sent -= jobs.len() as u64;
        }
        assert_eq!(broker.queue(Q).await.unwrap().counts, Counts::default());
    }
    broker.cancel("pinned", ["known"]).await.unwrap();
    assert_eq!(bodies(&broker, "pinned").await, pinned);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_refuses_sends_and_can_still_be_drained() {
    let disk = UnreliableDisk::new(16 << 20);
    let broker = open(&disk, 16 << 20, Durability::Flush).await;
    broker.send_batch("pinned", vec![vec![b'p'; 1000]; 1000]).await.unwrap();
    fill_and_drain(disk, broker).await;
}

/// The space that is reserved for compaction must fit the copy of one large message, which many
/// small files would not.
#[tokio::test(flavor = "multi_thread")]
async fn a_large_message_does_not_wedge_a_full_disk() {
    let disk = UnreliableDisk::new(16 << 20);
    let broker = open(&disk, 16 << 20, Durability::Flush).await;
    broker.send("pinned", NewMessage::new(vec![b'p'; 1 << 20]).delay(YEAR)).await.unwrap();
    fill_and_drain(disk, broker).await;
}

/// Compaction copies a message's error along with it, so the reserved space must count errors too.
/// Each is stored twice, as the last error and in the story, so they take a quarter of this disk.
#[tokio::test(flavor = "multi_thread")]
async fn long_errors_do_not_wedge_a_full_disk() {
    let disk = UnreliableDisk::new(32 << 20);
    let broker = open(&disk, 16 << 20, Durability::Flush).await;
    broker.send_batch("pinned", vec!["p"; 2000]).await.unwrap();
    for _ in 0..20 {
        let nack = Nack::new().error("e".repeat(2000)).dead();
        broker.nack("pinned", take(&broker, "pinned", 100).await, nack).await.unwrap();
    }
    fill_and_drain(disk, broker).await;
}

#[tokio::test]
async fn a_refused_send_takes_no_space() {
    let disk = UnreliableDisk::new(1 << 30);
    let broker = open(&disk, 16 << 20, Durability::Flush).await;
    broker.configure(Q, SettingsChange::new().max_messages(1)).await.unwrap();
    broker.send_batch(Q, vec![vec![0; 1 << 20]; 30]).await.unwrap_err();
    assert!(disk.used_bytes() < 5 << 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_few_old_jobs_do_not_pin_a_million_that_pass() {
    let dir = tempfile::tempdir().unwrap();
    let broker = Options::new().durability(Durability::Flush).open(&dir).await.unwrap();
    broker.send(Q, NewMessage::new("next year").id("delayed").delay(YEAR)).await.unwrap();
    broker.send(Q, NewMessage::new("failed").id("dead")).await.unwrap();
    broker.nack(Q, take(&broker, Q, 1).await, Nack::new().error("boom").dead()).await.unwrap();
    broker.send(Q, NewMessage::new("finished").id("remembered")).await.unwrap();
    broker.ack(Q, take(&broker, Q, 1).await).await.unwrap();
    let first_two = || Filter::new().limit(2);
    let before = broker.messages(Q, first_two()).await.unwrap().items;

    for _ in 0..1000 {
        broker.send_batch(Q, vec![[b'x'; 256]; 1000]).await.unwrap();
        broker.ack(Q, take(&broker, Q, 1000).await).await.unwrap();
    }
    eventually("seven segments or fewer", async || disk_use(dir.path()) <= 7 * (16 << 20)).await;
    broker.close().await.unwrap();

    let broker = Broker::open(&dir).await.unwrap();
    assert_eq!(broker.messages(Q, first_two()).await.unwrap().items, before);
    assert!(broker.send(Q, NewMessage::new("").id("remembered")).await.unwrap().duplicate);
}

#[tokio::test(flavor = "multi_thread")]
async fn endless_retries_and_purged_backlogs_give_their_space_back() {
    const SEGMENT: usize = 256 * KIB;
    let disk = UnreliableDisk::new(1 << 30);
    let broker = open(&disk, SEGMENT, Durability::Flush).await;
    // Each job has its body and 20 attempts.
    let bound = 2 * 1000 * (350 + 20 * 80) + 12 * SEGMENT;
    let jobs: Vec<_> = (0..1000).map(|index| format!("{index:0>256}")).collect();
    broker.send_batch(Q, jobs.clone()).await.unwrap();
    for _ in 0..1000 {
        broker.nack(Q, take(&broker, Q, 1000).await, Nack::new().error("again")).await.unwrap();
    }
    eventually("space comes back from retries", async || disk.used_bytes() <= bound).await;

    for _ in 0..100 {
        broker.send_batch("backlog", vec![[0; 1000]; 100]).await.unwrap();
    }
    broker.purge("backlog", Purge::All).await.unwrap();
    eventually("space comes back from a purge", async || disk.used_bytes() <= bound).await;
    broker.close().await.unwrap();

    let broker = open(&disk, SEGMENT, Durability::Sync).await;
    assert_eq!(bodies(&broker, Q).await, jobs);
    assert_eq!(broker.receive(Q, Receive::new()).await.unwrap()[0].attempt, 1001);
}

/// Callers write on while the live data is copied. So if copying began only once the garbage equals
/// that data, the journal would outgrow twice its size.
#[tokio::test(flavor = "multi_thread")]
async fn copying_begins_before_the_garbage_equals_the_live_data() {
    let disk = UnreliableDisk::new(1 << 30);
    let broker = open(&disk, 256 * KIB, Durability::Flush).await;
    for (queue, batches) in [("stays", 200), ("goes", 180)] {
        for _ in 0..batches {
            broker.send_batch(queue, vec![vec![0; 10 * KIB]; 6]).await.unwrap();
        }
    }
    let before = disk.used_bytes();
    broker.purge("goes", Purge::All).await.unwrap();
    eventually("space comes back", async || disk.used_bytes() < before - 512 * KIB).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_that_fills_during_a_copy_loses_nothing_and_gets_its_garbage_back() {
    let disk = UnreliableDisk::new(1 << 30);
    let broker = open(&disk, 1024 * KIB, Durability::Flush).await;
    let sent: Vec<_> = (0..400).map(|index| format!("{index:0>10000}")).collect();
    for body in &sent {
        broker.send("stays", &**body).await.unwrap();
    }
    for _ in 0..400 {
        broker.send("goes", vec![0; 20 * KIB]).await.unwrap();
    }
    // The oldest segments are all live, so their copies need a new file before any garbage is freed.
    let capacity = disk.used_bytes();
    disk.set_capacity(capacity);
    broker.purge("goes", Purge::All).await.unwrap();
    eventually("space comes back", async || disk.used_bytes() < capacity - 4096 * KIB).await;
    eventually("sends are taken", async || broker.send(Q, "job").await.is_ok()).await;
    broker.close().await.unwrap();
    assert!(bodies(&open(&disk, 1024 * KIB, Durability::Sync).await, "stays").await == sent);
}
