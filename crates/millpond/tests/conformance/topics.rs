//! Topics and their groups.

use std::collections::BTreeSet;

use millpond::internals::*;
use millpond::*;
use millpond_core::operations::StartGroup;
use tokio::task::{JoinHandle, JoinSet};

use crate::conformance;
use crate::fixture::*;

const T: &str = "orders";
const G: &str = "billing";

async fn publish(pond: &Broker, offsets: std::ops::Range<u64>) {
    let published =
        pond.publish_batch(T, offsets.clone().map(|offset| format!("{offset:0>100}"))).await;
    assert_eq!(published.unwrap(), offsets);
}

async fn poll(pond: &Broker, max: usize) -> Vec<Event> {
    pond.poll(T, G, Poll::new().max(max).lease(HOUR)).await.unwrap().messages
}

/// Returns the events' offsets, and checks that each has the body that was published at its offset.
fn offsets(events: &[Event]) -> Vec<u64> {
    assert!(events.iter().all(|event| event.body == format!("{:0>100}", event.offset).as_bytes()));
    events.iter().map(|event| event.offset).collect()
}

async fn ack<'a>(pond: &Broker, events: impl IntoIterator<Item = &'a Event>) -> Vec<Outcome> {
    pond.ack_events(T, G, events.into_iter().map(|event| &event.receipt)).await.unwrap()
}

async fn cursor_and_lag(pond: &Broker) -> (u64, u64) {
    let group = pond.group(T, G).await.unwrap();
    (group.cursor, group.lag)
}

/// Starts a poll that waits, and gives it the time to begin waiting.
async fn park(pond: &Fixture, group: &'static str) -> JoinHandle<Vec<Event>> {
    let broker = Broker::clone(pond);
    let request = Poll::new().wait(TEST_TIMEOUT).lease(HOUR);
    let parked =
        tokio::spawn(async move { broker.poll(T, group, request).await.unwrap().messages });
    pond.let_pass(BRIEF).await;
    parked
}

conformance! {
    async fn every_group_reads_everything_from_the_beginning(pond) {
        let message = NewMessage::new([0xff, 0]).content_type("x/y").header("trace", "1");
        assert_eq!(pond.publish("a/b", message).await.unwrap(), 0);
        assert_eq!(pond.publish("a/b", "").await.unwrap(), 1);
        pond.restart().await;
        for group in ["one", "t/wo"] {
            let polled = pond.poll("a/b", group, Poll::new()).await.unwrap();
            let [first, second] = &polled.messages[..] else { panic!("{polled:?}") };
            assert_eq!((first.offset, &*first.body, second.offset), (0, &[0xff, 0][..], 1));
            assert_eq!((first.content_type.as_deref(), &*first.headers["trace"]), (Some("x/y"), "1"));
            assert_eq!(polled.skipped, 0);
        }
        let topic = pond.topic("a/b").await.unwrap();
        assert_eq!((topic.start_offset, topic.end_offset, topic.groups.len()), (0, 2, 2));
        assert_eq!(topic.retention, Retention::default());
    }

    async fn a_group_resumes_at_its_lowest_unacked_offset(pond) {
        publish(&pond, 0..10).await;
        let first = poll(&pond, 3).await;
        let second = poll(&pond, 3).await;
        assert_eq!(offsets(&second), [3, 4, 5]);
        assert_eq!(ack(&pond, [&second[0], &second[0]]).await, [Outcome::Ok, Outcome::Gone]);
        assert_eq!(cursor_and_lag(&pond).await, (0, 10));
        ack(&pond, &first).await;
        assert_eq!(cursor_and_lag(&pond).await, (4, 6));
        pond.restart().await;
        assert_eq!(cursor_and_lag(&pond).await, (4, 6));
    }

    async fn nacked_and_lapsed_events_come_again_and_old_receipts_fail(pond) {
        publish(&pond, 0..5).await;
        let leased = poll(&pond, 4).await;
        pond.nack_events(T, G, [&leased[2].receipt], ZERO).await.unwrap();
        pond.nack_events(T, G, [&leased[3].receipt], HOUR).await.unwrap();
        let extended = pond.extend_events(T, G, [&leased[0].receipt], Some(BRIEF.into())).await;
        assert_eq!(extended.unwrap(), [Outcome::Ok]);
        pond.let_pass(BRIEF).await;
        assert_eq!(ack(&pond, [&leased[0]]).await, [Outcome::LeaseLost]);

        let again = poll(&pond, 10).await;
        assert_eq!(offsets(&again), [0, 2, 4]);
        assert_eq!(ack(&pond, [&leased[0], &leased[2]]).await, [Outcome::LeaseLost; 2]);
        assert_eq!(ack(&pond, again.iter().chain([&leased[1]])).await, [Outcome::Ok; 4]);
        assert_eq!(cursor_and_lag(&pond).await, (3, 2));
    }

    async fn events_that_are_due_together_come_again_by_offset(pond) {
        publish(&pond, 0..5).await;
        let leased = poll(&pond, 5).await;
        pond.nack_events(T, G, leased.iter().rev().map(|event| &event.receipt), ZERO).await.unwrap();
        assert_eq!(offsets(&poll(&pond, 1).await), [0]);
        assert_eq!(offsets(&poll(&pond, 2).await), [1, 2]);
        assert_eq!(offsets(&poll(&pond, 9).await), [3, 4]);
    }

    async fn a_seek_goes_by_offset_or_time_and_voids_receipts(pond) {
        publish(&pond, 0..3000).await;
        pond.let_pass(BRIEF).await;
        publish(&pond, 3000..6000).await;
        let later = pond.read(T, Seek::Offset(3000), Poll::new().max(1)).await.unwrap().messages[0].created_at;
        let places = [
            (Seek::Time(later), 3000),
            (Seek::Offset(4321), 4321),
            (Seek::Time(Timestamp::from_unix_millis(0)), 0),
            (Seek::Offset(5999), 5999),
            (Seek::Start, 0),
        ];
        let mut leased = poll(&pond, 1).await;
        for (place, offset) in places {
            assert_eq!(pond.seek(T, G, place).await.unwrap().cursor, offset);
            assert_eq!(ack(&pond, &leased).await, [Outcome::LeaseLost]);
            pond.restart().await;
            leased = poll(&pond, 1).await;
            assert_eq!(offsets(&leased), [offset]);
        }
        for place in [Seek::End, Seek::Time(later + HOUR)] {
            assert_eq!(pond.seek(T, "new", place).await.unwrap().cursor, 6000);
        }
        refused(pond.seek(T, G, Seek::Offset(6001)).await, ErrorCode::InvalidRequest, "past the end");
    }

    async fn retention_by_age_is_exact_and_a_group_is_told_what_it_missed(pond) {
        publish(&pond, 0..10).await;
        ack(&pond, &poll(&pond, 3).await).await;
        pond.configure_topic(T, RetentionChange::new().retain_for(BRIEF).drop_unread(true)).await.unwrap();
        pond.let_pass(BRIEF).await;
        let topic = pond.topic(T).await.unwrap();
        assert_eq!((topic.start_offset, topic.end_offset, topic.groups[0].lag), (10, 10, 0));
        for skipped in [7, 0] {
            let polled = pond.poll(T, G, Poll::new()).await.unwrap();
            assert_eq!((polled.messages.len(), polled.skipped), (0, skipped));
        }
        assert_eq!(pond.poll(T, "new", Poll::new()).await.unwrap().skipped, 0);
        pond.restart().await;
        assert_eq!(cursor_and_lag(&pond).await, (10, 0));
        publish(&pond, 10..11).await;
    }

    async fn retention_by_size_keeps_the_newest_read_or_not(pond) {
        pond.configure_topic(T, RetentionChange::new().retain_bytes(100_000)).await.unwrap();
        poll(&pond, 1).await;
        for first in (0..5000).step_by(100) {
            publish(&pond, first..first + 100).await;
        }
        pond.restart().await;
        let polled = pond.poll(T, G, Poll::new().max(10_000)).await.unwrap();
        assert!((650..=1000).contains(&polled.messages.len()), "{}", polled.messages.len());
        assert!(offsets(&polled.messages).into_iter().eq(polled.skipped..5000));
        let read = pond.read(T, Seek::Offset(5), Poll::new().max(2)).await.unwrap();
        assert_eq!((read.skipped + 5, read.next), (polled.skipped, Some(polled.skipped + 2)));
    }

    async fn a_group_has_a_bounded_number_outstanding(pond) {
        let mut last = Vec::new();
        for _ in 0..11 {
            pond.publish_batch(T, vec![""; 10_000]).await.unwrap();
            let polled = poll(&pond, 10_000).await;
            last = if polled.is_empty() { last } else { polled };
        }
        assert_eq!(last[9999].offset, 99_999);
        let parked = park(&pond, G).await;
        ack(&pond, &last[..2]).await;
        assert_eq!(parked.await.unwrap().len(), 2);
    }

    async fn a_poll_stays_within_the_bytes_of_a_batch(pond) {
        pond.reset(Options::new().max_message_size(64 << 20)).await;
        for _ in 0..2 {
            pond.publish(T, vec![b'x'; 33 << 20]).await.unwrap();
        }
        for offset in 0..2 {
            assert!(poll(&pond, 10).await.iter().map(|event| event.offset).eq([offset]));
        }
    }

    async fn every_way_of_becoming_available_wakes_a_poller(pond) {
        let parked = park(&pond, G).await;
        let other = park(&pond, "other").await;
        let broker = Broker::clone(&pond);
        let reader = tokio::spawn(async move { broker.read(T, Seek::Offset(0), Poll::new().wait(TEST_TIMEOUT)).await });
        publish(&pond, 0..1).await;
        assert_eq!(offsets(&other.await.unwrap()), [0]);
        assert_eq!(offsets(&reader.await.unwrap().unwrap().messages), [0]);
        let leased = parked.await.unwrap();

        let parked = park(&pond, G).await;
        pond.nack_events(T, G, [&leased[0].receipt], BRIEF).await.unwrap();
        let leased = parked.await.unwrap();

        let left = park(&pond, G).await;
        let parked = park(&pond, G).await;
        pond.extend_events(T, G, [&leased[0].receipt], Some((BRIEF * 4).into())).await.unwrap();
        left.abort();
        assert_eq!(offsets(&parked.await.unwrap()), [0]);

        let parked = park(&pond, G).await;
        pond.seek(T, G, Seek::Start).await.unwrap();
        assert_eq!(offsets(&parked.await.unwrap()), [0]);
    }

    async fn workers_share_a_group_while_publishers_share_a_topic(pond) {
        let mut tasks = JoinSet::new();
        let (seen, mut all) = tokio::sync::mpsc::unbounded_channel();
        for publisher in 0..8 {
            let broker = Broker::clone(&pond);
            let worker = Broker::clone(&pond);
            let seen = seen.clone();
            tasks.spawn(async move {
                for index in 0..100 {
                    broker.publish(T, vec![publisher, index]).await.unwrap();
                }
            });
            tasks.spawn(async move {
                loop {
                    let events = worker.poll(T, G, Poll::new().max(5).wait(TEST_TIMEOUT)).await.unwrap().messages;
                    assert!(!events.is_empty() && ack(&worker, &events).await.iter().all(|o| *o == Outcome::Ok));
                    for event in events {
                        seen.send((event.offset, event.body)).unwrap();
                    }
                }
            });
        }
        let mut events = BTreeSet::new();
        while events.len() < 800 {
            tokio::select! {
                event = all.recv() => assert!(events.insert(event.unwrap())),
                Some(ended) = tasks.join_next() => ended.unwrap(),
            }
        }
        assert!(events.iter().map(|(offset, _)| *offset).eq(0..800));
        for publisher in 0..8 {
            assert!(events.iter().filter(|(_, body)| body[0] == publisher).map(|(_, body)| body[1]).eq(0..100));
        }
        assert_eq!(cursor_and_lag(&pond).await, (800, 0));
    }

    async fn deleted_topics_and_groups_start_afresh(pond) {
        publish(&pond, 0..3).await;
        let leased = poll(&pond, 3).await;
        ack(&pond, &leased[..1]).await;
        assert_eq!(pond.delete_group(T, G).await.unwrap().cursor, 1);
        refused(pond.group(T, G).await, ErrorCode::NotFound, G);
        assert_eq!(ack(&pond, &leased[1..2]).await, [Outcome::Gone]);
        assert_eq!(offsets(&poll(&pond, 3).await), [0, 1, 2]);

        let parked = park(&pond, G).await;
        assert_eq!(pond.delete_topic(T).await.unwrap().end_offset, 3);
        drop(parked.await.unwrap());
        pond.delete_topic(T).await.ok();
        refused(pond.read(T, Seek::Start, Poll::new()).await, ErrorCode::NotFound, T);
        publish(&pond, 0..1).await;
        pond.publish("a", "").await.unwrap();
        pond.restart().await;
        let first = pond.topics(None, 1).await.unwrap();
        let second = pond.topics(first.next.as_deref(), 1).await.unwrap();
        assert_eq!((&*first.items[0].name, &*second.items[0].name, second.next), ("a", T, None));
        assert_eq!((second.items[0].end_offset, second.items[0].groups.len()), (1, 0));
    }

    async fn a_group_is_started_once_and_a_seek_creates_its_topic(pond) {
        refused(pond.owner().call(StartGroup::new(T, G, Seek::Offset(1))).await, ErrorCode::NotFound, T);
        let missing = async || pond.owner().poll(T, G, Poll::new().wait(HOUR).if_it_exists()).await;
        assert_eq!((missing().await.unwrap().messages, pond.topics(None, 1).await.unwrap().items), (vec![], vec![]));
        pond.owner().call(StartGroup::new(T, "early", Seek::End)).await.unwrap();
        assert_eq!(missing().await.unwrap().messages, []);
        assert_eq!(pond.seek("other", G, Seek::Start).await.unwrap().cursor, 0);
        publish(&pond, 0..5).await;
        pond.owner().call(StartGroup::new(T, G, Seek::Offset(3))).await.unwrap();
        let leased = poll(&pond, 1).await.remove(0);
        pond.owner().call(StartGroup::new(T, G, Seek::Start)).await.unwrap();
        assert_eq!(pond.ack_events(T, G, [leased.receipt]).await.unwrap(), [Outcome::Ok]);
        pond.restart().await;
        let groups = pond.topic(T).await.unwrap().groups;
        assert_eq!(groups.iter().map(|group| group.cursor).collect::<Vec<_>>(), [4, 0]);
    }

    async fn a_bad_publish_stores_nothing_and_makes_no_topic(pond) {
        let defaults = RetentionChange::new().retain_for(HOUR);
        pond.reset(Options::new().allowed_queues([T]).topic_defaults(defaults)).await;
        let bad = [
            (NewMessage::new("").delay(HOUR), ErrorCode::InvalidRequest, "`delay`"),
            (NewMessage::new("").id("x"), ErrorCode::InvalidRequest, "`id`"),
            (NewMessage::new(vec![0; 2 << 20]), ErrorCode::TooLarge, "max_message_size"),
        ];
        for (message, code, naming) in bad {
            refused(pond.publish_batch(T, ["good".into(), message]).await, code, naming);
        }
        refused(pond.publish("other", "").await, ErrorCode::QueueNotAllowed, "other");
        refused(pond.poll("other", G, Poll::new()).await, ErrorCode::QueueNotAllowed, "other");
        let nothing = RetentionChange::new().retain_bytes(0);
        refused(pond.configure_topic(T, nothing).await, ErrorCode::InvalidRequest, "keep nothing");
        assert_eq!(pond.topics(None, 10).await.unwrap().items, []);
        publish(&pond, 0..1).await;
        assert_eq!(pond.topic(T).await.unwrap().retention.retain_for, HOUR.into());
    }
}
