//! Topics on a disk: power cuts, failed syncs, retention and a full disk.

use std::time::Duration;

use millpond::internals::*;
use millpond::*;
use millpond_core::operations::Import;
use millpond_log::disk::{Fault, UnreliableDisk};

use crate::{KIB, eventually, open};

const T: &str = "orders";

async fn end_offset(broker: &Broker) -> u64 {
    broker.topic(T).await.map_or(0, |topic| topic.end_offset)
}

#[tokio::test(flavor = "multi_thread")]
async fn power_cuts_take_back_nothing_that_was_confirmed_or_seen() {
    let disk = UnreliableDisk::new(256 << 20);
    let broker = open(&disk, 8 * KIB, Durability::Sync).await;
    let mut publishers = tokio::task::JoinSet::new();
    for _ in 0..4 {
        let broker = broker.clone();
        publishers
            .spawn(async move { while broker.publish_batch(T, ["a", "b", "c"]).await.is_ok() {} });
    }
    for seed in 0..100 {
        let confirmed = broker.publish_batch(T, ["a", "b", "c"]).await.unwrap().end;
        let events = broker.poll(T, "g", Poll::new().max(10_000)).await.unwrap().messages;
        let acked = events.last().unwrap().offset + 1;
        broker.ack_events(T, "g", events.into_iter().map(|event| event.receipt)).await.unwrap();
        let seen = end_offset(&broker).await;

        let after = open(&disk.after_power_cut(seed).unwrap(), 8 * KIB, Durability::Sync).await;
        let topic = after.topic(T).await.unwrap();
        assert!(
            topic.end_offset >= confirmed.max(seen) && topic.end_offset.is_multiple_of(3),
            "seed {seed}"
        );
        assert_eq!(topic.groups[0].cursor, acked, "seed {seed}");
    }
}

#[tokio::test]
async fn a_message_whose_sync_failed_is_never_seen() {
    let disk = UnreliableDisk::new(64 << 20);
    let broker = open(&disk, 64 * KIB, Durability::Sync).await;
    broker.publish(T, "safe").await.unwrap();
    disk.fail_syncs(true);
    assert_eq!(broker.publish(T, "unsafe").await.unwrap_err().code(), ErrorCode::Storage);
    assert_eq!(broker.read(T, Seek::Start, Poll::new()).await.unwrap().messages.len(), 1);
}

#[tokio::test]
async fn a_cursor_past_the_end_of_a_recovered_log_is_pulled_back() {
    let disk = UnreliableDisk::new(64 << 20);
    let broker = open(&disk, 64 * KIB, Durability::Flush).await;
    broker.publish_batch(T, ["a", "b"]).await.unwrap();
    broker.seek(T, "g", Seek::End).await.unwrap();
    // Making a topic syncs the journal, and with it the cursor.
    broker.publish("other", "").await.unwrap();
    let mut ends = Vec::new();
    for seed in 0..20 {
        let after = open(&disk.after_power_cut(seed).unwrap(), 64 * KIB, Durability::Sync).await;
        ends.push(end_offset(&after).await);
        after.publish(T, "new").await.unwrap();
        assert_eq!(after.poll(T, "g", Poll::new()).await.unwrap().messages[0].body, b"new");
    }
    assert!(ends.contains(&0), "this disk must be able to forget");
}

#[tokio::test]
async fn after_a_restart_unacked_events_come_again_and_old_receipts_are_void() {
    let disk = UnreliableDisk::new(64 << 20);
    let broker = open(&disk, 4 * KIB, Durability::Sync).await;
    broker.publish_batch(T, ["a", "b", "c"]).await.unwrap();
    let leased = broker.poll(T, "g", Poll::new()).await.unwrap().messages;
    for acked in [0, 2] {
        broker.ack_events(T, "g", [&leased[acked].receipt]).await.unwrap();
    }
    // These calls write enough for compaction to copy the topic's and the group's records forward.
    for _ in 0..500 {
        broker.seek("busy", "g", Seek::Start).await.unwrap();
        broker.configure("q", SettingsChange::new()).await.unwrap();
    }
    let first_segment = std::path::Path::new("data/journal/0000000001.seg");
    eventually("compaction", async || {
        millpond_log::disk::Disk::open(&disk, first_segment).is_err()
    })
    .await;

    let after = open(&disk.after_power_cut(0).unwrap(), 4 * KIB, Durability::Sync).await;
    assert_eq!(after.ack_events(T, "g", [&leased[1].receipt]).await.unwrap(), [Outcome::LeaseLost]);
    let again = after.poll(T, "g", Poll::new()).await.unwrap().messages;
    assert!(again.iter().map(|event| event.offset).eq([1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn retention_and_deletion_give_the_space_back() {
    let disk = UnreliableDisk::new(1 << 30);
    let broker = open(&disk, 64 * KIB, Durability::Flush).await;
    let fill = async || {
        for _ in 0..400 {
            broker.publish_batch(T, vec![[0; 1000]; 50]).await.unwrap();
        }
    };
    let shrinks_to =
        async |bytes| eventually("space comes back", async || disk.used_bytes() < bytes).await;
    broker.configure_topic(T, RetentionChange::new().retain_bytes(4 << 20)).await.unwrap();
    fill().await;
    shrinks_to(8 << 20).await;
    assert!(disk.used_bytes() > 4 << 20);

    let brief = RetentionChange::new().retain_for(Duration::from_millis(300));
    broker.configure_topic(T, brief.retain_bytes(Limit::Unlimited)).await.unwrap();
    fill().await;
    shrinks_to(2 << 20).await;

    broker.configure_topic(T, RetentionChange::new().retain_for(Limit::Unlimited)).await.unwrap();
    fill().await;
    assert_eq!(broker.delete_topic(T).await.unwrap().end_offset, 60_000);
    shrinks_to(2 << 20).await;
}

#[tokio::test]
async fn a_topic_whose_making_and_removal_are_cut_short_does_not_block_a_full_disk() {
    for (making, removal) in
        (0..16).flat_map(|making| (0..14).map(move |removal| (making, removal)))
    {
        let disk = UnreliableDisk::new(256 << 20);
        let try_open =
            || Options::new().disk(std::sync::Arc::new(disk.clone()), 256 * KIB).open("data");
        let broker = open(&disk, 256 * KIB, Durability::Sync).await;
        broker.send("q", "job").await.unwrap();
        disk.plan(Fault::Crash, making);
        let _ = broker.publish(T, "event").await;
        drop(broker);
        disk.set_capacity(0);
        disk.clear_faults();
        disk.plan(Fault::Crash, 10 + removal);
        drop(try_open().await);
        disk.clear_faults();
        assert_eq!(try_open().await.unwrap().queue("q").await.unwrap().counts.ready, 1);
    }
}

/// A topic must not take the space that compaction frees on a full disk, which the journal needs
/// for draining.
#[tokio::test]
async fn topics_leave_the_journal_its_reserve() {
    let disk = UnreliableDisk::new(8 << 20);
    let broker = open(&disk, 256 * KIB, Durability::Sync).await;
    broker.publish(T, "first").await.unwrap();
    let fill = async || while broker.send_batch("q", vec![[1; 1000]; 20]).await.is_ok() {};
    fill().await;
    // What is left is too little for another file, but one that grows could still use it.
    disk.set_capacity(disk.used_bytes());
    fill().await;
    // Draining eats into the reserve.
    let jobs = broker.receive("q", Receive::new().max(20)).await.unwrap();
    let receipts = jobs.into_iter().map(|job| job.receipt);
    broker.nack("q", receipts, Nack::new().error("e".repeat(4000))).await.unwrap();
    let line =
        r#"{"event":{"topic":"orders","offset":1,"created_at":"2030-01-01T00:00:00Z","body":""}}"#;
    let imported =
        broker.call(Import::new(vec![millpond_core::export::Line::parse(line).unwrap()])).await;
    assert_eq!(imported.unwrap_err().code(), ErrorCode::DiskFull);
    assert_eq!(broker.publish(T, "").await.unwrap_err().code(), ErrorCode::DiskFull);
}

#[tokio::test]
async fn no_fault_or_power_cut_loses_a_message_on_its_way_to_the_dead_letter_queue() {
    let mut seen = std::collections::BTreeSet::new();
    for changes in 0..4 {
        let disk = UnreliableDisk::new(64 << 20);
        let broker = open(&disk, 64 * KIB, Durability::Sync).await;
        broker.publish(T, vec![7; 3000]).await.unwrap();
        let leased = broker.poll(T, "g", Poll::new()).await.unwrap().messages.remove(0);
        disk.plan(Fault::Crash, changes);
        let nacked = broker.nack_events_with(T, "g", [leased.receipt], Nack::new().dead()).await;
        drop(broker);
        disk.clear_faults();
        for seed in 0..20 {
            let after =
                open(&disk.after_power_cut(seed).unwrap(), 64 * KIB, Durability::Sync).await;
            let jobs = after.queue("orders.g.dead").await.map_or(0, |queue| queue.counts.ready);
            assert_eq!(after.group(T, "g").await.unwrap().cursor, jobs, "{changes}, seed {seed}");
            assert!(jobs == 1 || nacked.is_err(), "{changes}, seed {seed}");
            seen.insert(jobs);
        }
    }
    assert_eq!(seen.len(), 2, "the cuts must fall on both sides");
}

#[tokio::test]
async fn a_message_that_crashes_the_brokers_own_process_runs_out_of_attempts() {
    let mut disk = UnreliableDisk::new(64 << 20);
    let mut broker = open(&disk, 64 * KIB, Durability::Sync).await;
    broker.configure_group(T, "g", GroupChange::new().max_attempts(2)).await.unwrap();
    broker.publish_batch(T, ["poison", "good"]).await.unwrap();
    for expected in [(0, 1), (0, 2), (1, 1)] {
        let poll =
            Poll::new().max(1).lease(Duration::from_millis(20)).wait(Duration::from_secs(30));
        let event = broker.poll(T, "g", poll).await.unwrap().messages.remove(0);
        assert_eq!((event.offset, event.attempt), expected);
        disk = disk.after_power_cut(0).unwrap();
        broker = open(&disk, 64 * KIB, Durability::Sync).await;
        // The lease outlasts the crash, and has to lapse.
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    assert_eq!(broker.queue("orders.g.dead").await.unwrap().counts.ready, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_names_the_group_that_fills_it_and_is_freed_with_that_group() {
    let disk = UnreliableDisk::new(8 << 20);
    let broker = open(&disk, 64 * KIB, Durability::Flush).await;
    broker.seek(T, "forgotten", Seek::Start).await.unwrap();
    let brief = RetentionChange::new().retain_for(Duration::from_millis(1));
    broker.configure_topic(T, brief).await.unwrap();
    while broker.publish_batch(T, vec![[0; 1000]; 50]).await.is_ok() {}
    let names_it = |error: Error| {
        error.code() == ErrorCode::DiskFull && error.to_string().contains(r#"group "forgotten""#)
    };
    eventually("a publish names it", async || {
        broker.publish_batch(T, vec![[0; 1000]; 50]).await.is_err_and(names_it)
    })
    .await;
    assert!(names_it(broker.send_batch("q", vec![vec![0; 1 << 20]; 8]).await.unwrap_err()));

    broker.delete_group(T, "forgotten").await.unwrap();
    eventually("space comes back", async || disk.used_bytes() < 4 << 20).await;
}
