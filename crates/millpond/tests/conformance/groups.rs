//! What a topic's group does with messages that fail, and with those that it has not read in time.

use std::ops::Range;

use millpond::internals::*;
use millpond::*;

use crate::conformance;
use crate::fixture::*;
use crate::transfer::{export, import};

const T: &str = "orders";
const G: &str = "billing";
const DEAD: &str = "orders.billing.dead";

async fn publish(pond: &Broker, offsets: Range<u64>) {
    pond.publish_batch(T, offsets.map(|offset| offset.to_string())).await.unwrap();
}

async fn poll(pond: &Broker, max: usize) -> Vec<Event> {
    pond.poll(T, G, Poll::new().max(max).lease(HOUR)).await.unwrap().messages
}

/// Waits for one message.
async fn next(pond: &Broker) -> Event {
    let polled = pond.poll(T, G, Poll::new().max(1).lease(HOUR).wait(TEST_TIMEOUT)).await;
    polled.unwrap().messages.remove(0)
}

/// Polls, and lets the leases lapse.
async fn let_lapse(pond: &Fixture, max: usize) -> Vec<Event> {
    let leased = pond.poll(T, G, Poll::new().max(max).lease(BRIEF)).await.unwrap().messages;
    pond.let_pass(BRIEF).await;
    leased
}

/// Returns each event's offset and attempt.
fn offsets_and_attempts(events: &[Event]) -> Vec<(u64, u32)> {
    events.iter().map(|event| (event.offset, event.attempt)).collect()
}

fn receipts(events: &[Event]) -> Vec<String> {
    events.iter().map(|event| event.receipt.clone()).collect()
}

async fn ack(pond: &Broker, events: &[Event]) {
    let outcomes = pond.ack_events(T, G, receipts(events)).await.unwrap();
    assert_eq!(outcomes, vec![Outcome::Ok; events.len()]);
}

async fn nack(pond: &Broker, event: &Event, nack: Nack) {
    assert_eq!(pond.nack_events_with(T, G, [&event.receipt], nack).await.unwrap(), [Outcome::Ok]);
}

async fn set(pond: &Broker, change: GroupChange) -> Group {
    pond.configure_group(T, G, change).await.unwrap()
}

async fn group(pond: &Broker) -> Group {
    pond.group(T, G).await.unwrap()
}

async fn stuck(pond: &Broker) -> Option<(u64, u32, String)> {
    group(pond).await.stuck.map(|stuck| (stuck.offset, stuck.attempt, stuck.error))
}

/// Returns the offset and the error of each dead letter in `queue`.
async fn dead_letters(pond: &Broker, queue: &str) -> Vec<String> {
    let jobs = pond.messages(queue, Filter::new().state(State::Ready)).await.unwrap().items;
    let told = |job: Message| format!("{} {}", job.headers["x-offset"], job.last_error.unwrap());
    jobs.into_iter().map(told).collect()
}

conformance! {
    async fn retention_by_age_spares_what_some_group_has_not_acked(pond) {
        let start = async |pond: &Broker| pond.topic(T).await.unwrap().start_offset;
        pond.seek(T, G, Seek::Start).await.unwrap();
        pond.seek(T, "other", Seek::Start).await.unwrap();
        pond.configure_topic(T, RetentionChange::new().retain_for(BRIEF)).await.unwrap();
        publish(&pond, 0..10).await;
        pond.seek(T, "other", Seek::Offset(6)).await.unwrap();
        pond.let_pass(BRIEF).await;
        pond.restart().await;
        let Group { lag, overdue, skipped, .. } = group(&pond).await;
        assert_eq!((start(&pond).await, lag, overdue, skipped), (0, 10, 10, 0));

        let leased = poll(&pond, 10).await;
        assert_eq!(leased.len(), 10);
        ack(&pond, &leased[1..]).await;
        assert_eq!(start(&pond).await, 0);
        ack(&pond, &leased[..1]).await;
        assert_eq!((start(&pond).await, group(&pond).await.overdue), (6, 0));
        assert_eq!(pond.read(T, Seek::Start, Poll::new()).await.unwrap().messages[0].offset, 6);
        pond.delete_group(T, "other").await.unwrap();
        assert_eq!(start(&pond).await, 10);
    }

    async fn what_a_group_has_missed_is_counted_at_once_and_for_good(pond) {
        let skipped = async |pond: &Broker| group(pond).await.skipped;
        pond.seek(T, G, Seek::Start).await.unwrap();
        pond.configure_topic(T, RetentionChange::new().retain_bytes(1)).await.unwrap();
        publish(&pond, 0..10).await;
        assert_eq!(skipped(&pond).await, 9);
        pond.seek(T, G, Seek::Offset(4)).await.unwrap();
        assert_eq!(skipped(&pond).await, 9);
        let polled = pond.poll(T, G, Poll::new()).await.unwrap();
        assert_eq!((polled.skipped, offsets_and_attempts(&polled.messages)), (5, vec![(9, 1)]));
        ack(&pond, &polled.messages).await;

        pond.configure_topic(T, RetentionChange::new().retain_for(BRIEF).drop_unread(true)).await.unwrap();
        publish(&pond, 10..13).await;
        pond.let_pass(BRIEF).await;
        let idle = pond.owner().poll(T, G, Poll::new().skipped_only_with_messages()).await.unwrap();
        assert_eq!((idle.messages.len(), idle.skipped), (0, 0));
        pond.restart().await;
        assert_eq!(skipped(&pond).await, 12);
        assert_eq!(pond.poll(T, G, Poll::new()).await.unwrap().skipped, 3);
        pond.seek(T, G, Seek::End).await.unwrap();
        assert_eq!(skipped(&pond).await, 12);
    }

    async fn a_message_that_keeps_failing_backs_off_and_a_lone_reader_stays_in_order(pond) {
        publish(&pond, 0..4).await;
        nack(&pond, &next(&pond).await, Nack::new()).await;
        assert_eq!(stuck(&pond).await, Some((0, 1, "nacked".into())));
        let second = poll(&pond, 1).await;
        assert_eq!(offsets_and_attempts(&second), [(0, 2)]);
        let began = std::time::Instant::now();
        nack(&pond, &second[0], Nack::new().error("boom")).await;
        let third = next(&pond).await;
        assert!(began.elapsed() > BRIEF);
        assert_eq!((third.offset, third.attempt), (0, 3));

        set(&pond, GroupChange::new().backoff(HOUR, HOUR)).await;
        nack(&pond, &third, Nack::new().error("bang")).await;
        assert_eq!(poll(&pond, 10).await, []);
        pond.restart().await;
        assert_eq!(stuck(&pond).await, Some((0, 3, "bang".into())));

        // A lower backoff counts at once.
        set(&pond, GroupChange::new().backoff(ZERO, ZERO)).await;
        let all = poll(&pond, 10).await;
        assert_eq!(offsets_and_attempts(&all), [(0, 4), (1, 1), (2, 1), (3, 1)]);
        ack(&pond, &all[..1]).await;
        assert_eq!(stuck(&pond).await, None);
    }

    async fn a_lower_backoff_also_frees_messages_that_the_group_has_passed(pond) {
        set(&pond, GroupChange::new().backoff(HOUR, HOUR)).await;
        publish(&pond, 0..3).await;
        let leased = poll(&pond, 3).await;
        nack(&pond, &leased[0], Nack::new()).await;
        ack(&pond, &leased[1..2]).await;
        nack(&pond, &leased[2], Nack::new()).await;
        set(&pond, GroupChange::new().backoff(ZERO, ZERO)).await;
        assert_eq!(offsets_and_attempts(&poll(&pond, 10).await), [(0, 2), (2, 2)]);
    }

    async fn nothing_waits_behind_a_message_once_a_later_one_is_skipped(pond) {
        set(&pond, GroupChange::new().backoff(HOUR, HOUR)).await;
        publish(&pond, 0..2).await;
        let leased = poll(&pond, 2).await;
        nack(&pond, &leased[0], Nack::new()).await;
        pond.release_events(T, G, [&leased[1].receipt], ZERO).await.unwrap();
        pond.configure_topic(T, RetentionChange::new().retain_bytes(1)).await.unwrap();
        publish(&pond, 2..3).await;
        assert_eq!(offsets_and_attempts(&poll(&pond, 10).await), [(2, 1)]);
    }

    async fn giving_up_a_dropped_message_leaves_no_empty_queue(pond) {
        publish(&pond, 0..1).await;
        let leased = next(&pond).await;
        pond.configure_topic(T, RetentionChange::new().retain_for(BRIEF).drop_unread(true)).await.unwrap();
        // Retention gets time to remove the message.
        pond.let_pass(BRIEF * 25).await;
        nack(&pond, &leased, Nack::new().dead()).await;
        assert_eq!(pond.queue(DEAD).await.is_err(), group(&pond).await.skipped == 1);
    }

    async fn messages_come_again_by_offset_and_a_release_uses_no_attempt(pond) {
        publish(&pond, 0..4).await;
        let leased = poll(&pond, 3).await;
        pond.release_events(T, G, [&leased[2].receipt], ZERO).await.unwrap();
        pond.let_pass(BRIEF).await;
        nack(&pond, &leased[1], Nack::new()).await;
        pond.let_pass(BRIEF).await;
        pond.release_events(T, G, [&leased[0].receipt], ZERO).await.unwrap();
        for expected in [(0, 1), (1, 2), (2, 1), (3, 1)] {
            assert_eq!(offsets_and_attempts(&poll(&pond, 1).await), [expected]);
        }
    }

    async fn a_group_that_has_acked_past_a_failure_is_not_held_back_by_it(pond) {
        set(&pond, GroupChange::new().backoff(HOUR, HOUR)).await;
        publish(&pond, 0..5).await;
        let leased = poll(&pond, 2).await;
        nack(&pond, &leased[0], Nack::new()).await;
        assert_eq!(poll(&pond, 1).await, []);
        let broker = Broker::clone(&pond);
        let waiting = tokio::spawn(async move { next(&broker).await });
        pond.let_pass(BRIEF).await;
        ack(&pond, &leased[1..]).await;
        let woken = waiting.await.unwrap();
        assert_eq!(woken.offset, 2);
        ack(&pond, &[woken]).await;

        pond.restart().await;
        let later: Vec<_> = poll(&pond, 10).await.iter().map(|event| event.offset).filter(|offset| *offset > 0).collect();
        assert_eq!(later, [3, 4]);
    }

    async fn acks_out_of_order_outlast_a_restart(pond) {
        publish(&pond, 0..4).await;
        let mut events = poll(&pond, 3).await;
        ack(&pond, &events.split_off(1)).await;
        pond.release_events(T, G, [&events[0].receipt], Default::default()).await.unwrap();
        pond.restart().await;
        assert_eq!(offsets_and_attempts(&poll(&pond, 10).await), [(0, 1), (3, 1)]);
    }

    async fn a_dead_letter_queue_can_be_worked_before_its_first_job(pond) {
        pond.reset(Options::new().allowed_queues([T])).await;
        let refusal = pond.receive(DEAD, Receive::new()).await.unwrap_err();
        assert_eq!(refusal.code(), ErrorCode::QueueNotAllowed);
        set(&pond, GroupChange::new().max_attempts(2)).await;
        assert_eq!(pond.receive(DEAD, Receive::new()).await.unwrap(), []);
    }

    async fn a_message_that_is_given_up_becomes_a_job(pond) {
        pond.reset(Options::new().allowed_queues([T, "clock"])).await;
        let settings = set(&pond, GroupChange::new().max_attempts(2)).await.settings;
        assert_eq!((settings.max_attempts, &*settings.dead_letter_queue), (2.into(), DEAD));
        let odd = NewMessage::new([0xff, 0]).content_type("x/y").header("trace", "\0").header("x-offset", "7");
        pond.publish(T, odd).await.unwrap();
        publish(&pond, 1..4).await;

        for error in ["boom", "bang"] {
            nack(&pond, &next(&pond).await, Nack::new().error(error)).await;
        }
        let poison = next(&pond).await;
        nack(&pond, &poison, Nack::new().error("poison").dead()).await;
        assert_eq!(pond.ack_events(T, G, [poison.receipt]).await.unwrap(), [Outcome::Gone]);
        assert_eq!(offsets_and_attempts(&let_lapse(&pond, 1).await), [(2, 1)]);
        assert_eq!(stuck(&pond).await, Some((2, 1, "lease expired".into())));
        assert_eq!(offsets_and_attempts(&let_lapse(&pond, 1).await), [(2, 2)]);
        assert_eq!(offsets_and_attempts(&poll(&pond, 1).await), [(3, 1)]);

        pond.restart().await;
        assert_eq!(group(&pond).await.cursor, 3);
        assert_eq!(dead_letters(&pond, DEAD).await, ["0 bang", "1 poison", "2 lease expired"]);
        let job = pond.receive(DEAD, Receive::new()).await.unwrap().remove(0).message;
        assert_eq!((&*job.body, job.content_type.as_deref(), job.attempt), (&[0xff, 0][..], Some("x/y"), 1));
        let headers: Vec<_> = job.headers.iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(headers, ["trace=\0", "x-error=bang", "x-group=billing", "x-offset=0", "x-topic=orders"]);
    }

    async fn a_message_that_crashes_its_reader_takes_no_other_with_it(pond) {
        set(&pond, GroupChange::new().max_attempts(2).dead_letter_queue(Q)).await;
        publish(&pond, 0..3).await;
        let_lapse(&pond, 10).await;
        let alone = poll(&pond, 10).await;
        assert_eq!((offsets_and_attempts(&alone), poll(&pond, 10).await), (vec![(0, 2)], vec![]));
        pond.extend_events(T, G, receipts(&alone), Some(BRIEF.into())).await.unwrap();
        for offset in 1..3 {
            let event = next(&pond).await;
            assert_eq!(event.offset, offset);
            ack(&pond, &[event]).await;
        }
        assert_eq!(dead_letters(&pond, Q).await, ["0 lease expired"]);
    }

    async fn last_attempts_run_alone_whatever_has_been_acked(pond) {
        set(&pond, GroupChange::new().max_attempts(2)).await;
        publish(&pond, 0..5).await;
        let leased = let_lapse(&pond, 5).await;
        let late = |index: usize| Claims::Late(vec![leased[index].receipt.clone()]);
        assert_eq!(pond.ack_events(T, G, late(4)).await.unwrap(), [Outcome::Ok]);
        pond.release_events(T, G, late(0), ZERO).await.unwrap();
        publish(&pond, 5..6).await;
        let first = poll(&pond, 10).await;
        assert_eq!(offsets_and_attempts(&first), [(0, 1)]);
        let poison = poll(&pond, 10).await;
        assert_eq!(offsets_and_attempts(&poison), [(1, 2)]);
        assert_eq!(offsets_and_attempts(&poll(&pond, 10).await), [(5, 1)]);
        assert_eq!(poll(&pond, 10).await, []);

        pond.extend_events(T, G, receipts(&poison), Some(BRIEF.into())).await.unwrap();
        for offset in 2..4 {
            let event = next(&pond).await;
            assert_eq!((event.offset, event.attempt, poll(&pond, 10).await), (offset, 2, vec![]));
            ack(&pond, &[event]).await;
        }
        assert_eq!(dead_letters(&pond, DEAD).await, ["1 lease expired"]);
    }

    async fn a_restart_gives_up_no_message_whose_lease_has_time_left(pond) {
        set(&pond, GroupChange::new().max_attempts(1)).await;
        publish(&pond, 0..3).await;
        let leased = poll(&pond, 3).await;
        for unacked in [&leased[..1], &leased[1..]] {
            pond.restart().await;
            assert_eq!((poll(&pond, 10).await, stuck(&pond).await), (vec![], None));
            ack(&pond, unacked).await;
        }
        assert_eq!(group(&pond).await.cursor, 3);

        publish(&pond, 3..4).await;
        let endless = pond.poll(T, G, Poll::new().lease(Limit::Unlimited)).await.unwrap().messages;
        pond.restart().await;
        assert_eq!(poll(&pond, 10).await, []);
        ack(&pond, &endless).await;
        refused(pond.queue(DEAD).await, ErrorCode::NotFound, DEAD);
    }

    async fn a_refused_dead_letter_backs_off_and_is_not_overtaken(pond) {
        pond.reset(Options::new().max_queues(1)).await;
        pond.put("").await;
        set(&pond, GroupChange::new().backoff(HOUR, HOUR)).await;
        publish(&pond, 0..2).await;
        let leased = poll(&pond, 1).await;
        let dead = Nack::new().error("boom").dead();
        refused(pond.nack_events_with(T, G, receipts(&leased), dead).await, ErrorCode::TooLarge, "max_queues");
        assert_eq!((poll(&pond, 10).await, stuck(&pond).await), (vec![], Some((0, 1, "boom".into()))));
        set(&pond, GroupChange::new().backoff(ZERO, ZERO)).await;
        assert_eq!(offsets_and_attempts(&poll(&pond, 10).await), [(0, 2), (1, 1)]);
    }

    async fn an_import_configures_only_a_group_that_has_the_defaults(pond) {
        set(&pond, GroupChange::new().max_attempts(3)).await;
        let text = export(&pond).await;
        for (chosen, kept) in [(Limit::Finite(9), 9), (Limit::Unlimited, 3)] {
            set(&pond, GroupChange::new().max_attempts(chosen)).await;
            import(&pond, text.lines()).await.unwrap();
            assert_eq!(group(&pond).await.settings.max_attempts, Limit::Finite(kept));
        }
    }

    async fn a_topic_whose_messages_are_all_overdue_notices_a_new_one(pond) {
        pond.seek(T, G, Seek::Start).await.unwrap();
        pond.configure_topic(T, RetentionChange::new().retain_for(HOUR)).await.unwrap();
        let old = format!(r#"{{"event":{{"topic":"{T}","offset":0,"created_at":"2020-01-01T00:00:00Z","body":""}}}}"#);
        import(&pond, [&*old]).await.unwrap();
        assert_eq!(group(&pond).await.overdue, 1);
        publish(&pond, 1..2).await;
        let Group { lag, overdue, .. } = group(&pond).await;
        assert_eq!((lag, overdue), (2, 1));
    }

    async fn a_message_that_cannot_become_a_job_stays_in_its_group(pond) {
        pond.reset(Options::new().max_queues(1)).await;
        set(&pond, GroupChange::new().max_attempts(1)).await;
        publish(&pond, 0..1).await;
        let_lapse(&pond, 1).await;
        let again = pond.poll(T, G, Poll::new().lease(BRIEF * 20)).await.unwrap().messages;
        assert_eq!(offsets_and_attempts(&again), [(0, 2)]);
        let late = Claims::Late(receipts(&again));
        refused(pond.nack_events_with(T, G, late, Nack::new().dead()).await, ErrorCode::TooLarge, "max_queues");
        assert_eq!(group(&pond).await.cursor, 0);
        let again = next(&pond).await;
        pond.delete_queue("clock").await.unwrap();
        nack(&pond, &again, Nack::new()).await;
        assert_eq!(dead_letters(&pond, DEAD).await, ["0 nacked"]);
    }

    async fn a_late_receipt_counts_until_the_next_attempt_begins(pond) {
        publish(&pond, 0..4).await;
        let leased = let_lapse(&pond, 4).await;
        let late = |index: usize| Claims::Late(vec![leased[index].receipt.clone()]);
        assert_eq!(pond.ack_events(T, G, receipts(&leased)).await.unwrap(), [Outcome::LeaseLost; 4]);
        assert_eq!(offsets_and_attempts(&poll(&pond, 1).await), [(0, 2)]);
        assert_eq!(pond.ack_events(T, G, late(0)).await.unwrap(), [Outcome::LeaseLost]);
        assert_eq!(pond.ack_events(T, G, late(1)).await.unwrap(), [Outcome::Ok]);
        assert_eq!(pond.extend_events(T, G, late(2), Some(HOUR.into())).await.unwrap(), [Outcome::Ok]);
        assert_eq!(pond.nack_events(T, G, late(3), ZERO).await.unwrap(), [Outcome::Ok]);
        assert_eq!(pond.ack_events(T, G, late(3)).await.unwrap(), [Outcome::LeaseLost]);
        assert_eq!(offsets_and_attempts(&poll(&pond, 10).await), [(3, 2)]);
        ack(&pond, &leased[2..3]).await;
    }

    async fn a_groups_settings_are_checked_and_outlast_a_seek(pond) {
        pond.reset(Options::new().allowed_queues([T, Q, "é*"])).await;
        let bad = [
            (GroupChange::new().max_attempts(0), ErrorCode::InvalidRequest, "`max_attempts`"),
            (GroupChange::new().backoff(HOUR, BRIEF), ErrorCode::InvalidRequest, "(1h) is above its `max` (50ms)"),
            (GroupChange::new().dead_letter_queue(""), ErrorCode::InvalidRequest, "`dead_letter_queue`"),
            (GroupChange::new().dead_letter_queue("other"), ErrorCode::QueueNotAllowed, "other"),
        ];
        for (change, code, naming) in bad {
            refused(pond.configure_group(T, G, change).await, code, naming);
        }
        assert_eq!(pond.topics(None, 1).await.unwrap().items, []);

        set(&pond, GroupChange::new().backoff(BRIEF, HOUR).dead_letter_queue(Q)).await;
        set(&pond, GroupChange::new().max_attempts(7)).await;
        pond.seek(T, G, Seek::End).await.unwrap();
        let long = "é".repeat(128);
        let cut = pond.configure_group(&long, G, GroupChange::new()).await.unwrap().settings;
        assert_eq!(cut.dead_letter_queue, "é".repeat(125) + ".dead");
        pond.restart().await;
        let GroupSettings { max_attempts, backoff, dead_letter_queue, .. } = group(&pond).await.settings;
        assert_eq!((max_attempts, backoff.min, backoff.max, &*dead_letter_queue), (7.into(), BRIEF, HOUR, Q));
    }

    async fn an_export_carries_a_groups_settings_losses_and_dead_letters(pond) {
        set(&pond, GroupChange::new().max_attempts(1).backoff(BRIEF, HOUR)).await;
        pond.configure_topic(T, RetentionChange::new().retain_bytes(1).drop_unread(true)).await.unwrap();
        publish(&pond, 0..2).await;
        let full = (0..128).fold(NewMessage::new(""), |message, n| message.header(n.to_string(), ""));
        pond.publish(T, full).await.unwrap();
        nack(&pond, &next(&pond).await, Nack::new()).await;
        publish(&pond, 3..7).await;
        let before = pond.topic(T).await.unwrap();
        let text = export(&pond).await;
        assert_eq!(before.groups[0].skipped, 5);

        pond.reset(Options::new().allowed_queues([T])).await;
        import(&pond, text.lines()).await.unwrap();
        assert_eq!(pond.topic(T).await.unwrap(), before);
        assert_eq!(dead_letters(&pond, DEAD).await, ["2 nacked"]);
    }

    async fn an_old_backup_keeps_unread_messages_unless_its_user_chose_their_age(pond) {
        for (topic, age, lag) in [(T, "7d", 1), ("chosen", "6d", 0)] {
            let lines = [
                format!(r#"{{"topic":{{"name":"{topic}","retention":{{"retain_for":"{age}"}},"start_offset":0}}}}"#),
                format!(r#"{{"event":{{"topic":"{topic}","offset":0,"created_at":"2020-01-01T00:00:00Z","body":""}}}}"#),
                format!(r#"{{"group":{{"topic":"{topic}","name":"{G}","cursor":0}}}}"#),
            ];
            import(&pond, [&*lines[0], &lines[1]]).await.unwrap();
            // Retention gets time to run before the group is imported.
            pond.restart().await;
            pond.let_pass(BRIEF * 25).await;
            import(&pond, [&*lines[2]]).await.unwrap();
            let topic = pond.topic(topic).await.unwrap();
            assert_eq!((topic.retention.drop_unread, topic.groups[0].lag), (lag == 0, lag));
        }
        assert_eq!(offsets_and_attempts(&poll(&pond, 1).await), [(0, 1)]);
    }
}
