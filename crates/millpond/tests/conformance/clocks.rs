//! A clock that was wrong for a while, and has been put right.

use millpond::internals::*;
use millpond::*;
use millpond_core::operations::ListVitals;

use crate::conformance;
use crate::fixture::*;
use crate::transfer::{export, import};

const T: &str = "orders";
/// A year in hours, the unit that `set_clock` takes.
const YEAR: i64 = 365 * 24;

/// Puts the clock right, while the broker either runs or is closed.
async fn put_right(pond: &mut Fixture, restarts: bool) {
    match restarts {
        true => pond.restart_around(|pond| pond.set_clock(0)).await,
        false => pond.set_clock(0),
    }
}

/// Polls until `holds` returns true. A broker takes up to a second to notice a step of its clock,
/// and no call waits for that.
async fn eventually(pond: &Fixture, what: &str, holds: impl AsyncFn() -> bool) {
    let wait = async {
        while !holds().await {
            pond.let_pass(BRIEF).await;
        }
    };
    tokio::time::timeout(TEST_TIMEOUT, wait).await.expect(what);
}

/// Returns when the job's lease, delay or backoff ends.
async fn end_of(pond: &Fixture, id: &str) -> Timestamp {
    let job = pond.message(Q, id).await.unwrap();
    job.lease_expires_at.or(job.deliver_at).expect(id)
}

/// Waits until the job's lease, delay or backoff of an hour has begun again, and checks that it
/// lasts the whole hour.
async fn begins_again(pond: &Fixture, id: &str, stepped_at: Timestamp) {
    eventually(pond, id, async || end_of(pond, id).await <= pond.now() + HOUR).await;
    assert!(end_of(pond, id).await >= stepped_at + HOUR, "{id} is cut short");
}

async fn poll(pond: &Fixture, group: &str) -> Vec<Event> {
    pond.poll(T, group, Poll::new().max(1).lease(HOUR)).await.unwrap().messages
}

/// Publishes a message that two groups then wait an hour for: `failed` has nacked it, and `leased`
/// has leased it. Returns the receipt of that lease.
async fn hold_up_two_groups(pond: &Fixture) -> String {
    pond.publish(T, "event").await.unwrap();
    let failed = poll(pond, "failed").await.remove(0);
    pond.nack_events_with(T, "failed", [failed.receipt], Nack::new().delay(HOUR)).await.unwrap();
    poll(pond, "leased").await.remove(0).receipt
}

async fn both_groups_wait(pond: &Fixture) {
    assert_eq!([poll(pond, "failed").await, poll(pond, "leased").await], [[], []]);
}

/// Leaves a done, a dead and a canceled job that are each kept for two hours, and a commit's
/// idempotency key. Returns the jobs.
async fn finish_in_every_way(pond: &Fixture) -> Vec<Message> {
    let kept = SettingsChange::new().keep_finished(2 * HOUR).keep_dead(2 * HOUR).keep_last(0);
    pond.set(kept.dedupe_window(HOUR)).await;
    assert_eq!(repeat_all(pond).await, [false; 2]);
    pond.finish(&pond.take().await).await;
    pond.put_dead("dead", "broken").await;
    let canceled = pond.put("canceled").await;
    pond.cancel(Q, [canceled]).await.unwrap();
    let finished = pond.messages(Q, Filter::new()).await.unwrap().items;
    assert_eq!(finished.len(), 3);
    finished
}

/// Sends a job whose id is a duplicate for as long as any trace of it is kept, and makes a commit
/// with an idempotency key. Returns whether the id and the key were known.
async fn repeat_all(pond: &Fixture) -> [bool; 2] {
    let with_id = Commit::new().send(Q, NewMessage::new("done").id("id")).deduping_kept_ids();
    let id_is_known = pond.owner().commit(with_id).await.unwrap()[0].duplicate;
    let ready = async || pond.queue("other").await.map_or(0, |queue| queue.counts.ready);
    let before = ready().await;
    pond.commit(Commit::new().send("other", "").idempotency_key(Some("token".into())))
        .await
        .unwrap();
    [id_is_known, ready().await == before]
}

async fn all_events(pond: &Fixture) -> Vec<Event> {
    pond.read(T, Seek::Start, Poll::new()).await.unwrap().messages
}

conformance! {
    async fn a_follower_that_was_sent_by_a_clock_that_was_ahead_waits_only_for_its_own_delay(pond) {
        pond.send("parts", NewMessage::new("member").bundle("b")).await.unwrap();
        pond.set_clock(YEAR);
        pond.put(NewMessage::new("at once").after("b")).await;
        pond.put(NewMessage::new("delayed").id("delayed").after("b").delay(HOUR)).await;
        pond.set_clock(0);
        let stepped_at = pond.now();
        let member = pond.receive("parts", Receive::new().wait(TEST_TIMEOUT)).await.unwrap().remove(0);
        pond.ack("parts", [member.receipt]).await.unwrap();
        let follower = pond.receive(Q, Receive::new().wait(TEST_TIMEOUT)).await.unwrap().remove(0);
        assert_eq!(follower.body, b"at once");
        begins_again(&pond, "delayed", stepped_at).await;
    }

    async fn the_time_since_a_receive_does_not_depend_on_whose_clock_is_right(pond) {
        pond.set_clock(24);
        assert_eq!(pond.take_all().await, []);
        let sent = pond.send_batch(Q, ["first", "second"]).await.unwrap();
        let waiting = pond.message(Q, &sent[1].id).await.unwrap().waiting.unwrap();
        assert_eq!(waiting.reason, Reason::Backlog, "{}", waiting.detail);
    }

    async fn leases_delays_and_backoffs_begin_again_after_a_clock_that_was_ahead(pond) {
        for restarts in [false, true] {
            pond.set_clock(YEAR);
            pond.set(SettingsChange::new().lease(2 * HOUR).timeout(HOUR).backoff(HOUR, HOUR)).await;
            pond.put(NewMessage::new("").id("leased")).await;
            let leased = pond.take().await;
            pond.put(NewMessage::new("").id("failed")).await;
            pond.fail(&pond.take().await, Nack::new()).await;
            pond.put(NewMessage::new("").id("delayed").delay(HOUR)).await;
            let given_time = pond.now() + HOUR;
            pond.put(NewMessage::new("").id("given").deliver_at(given_time)).await;

            let stepped_at = std::time::SystemTime::now().into();
            put_right(&mut pond, restarts).await;
            for id in ["leased", "failed", "delayed"] {
                begins_again(&pond, id, stepped_at).await;
            }
            assert_eq!(end_of(&pond, "given").await, given_time);
            // The timeout has moved with the lease, so it still bounds an extension.
            let times_out_at = end_of(&pond, "leased").await;
            assert_eq!(pond.extend(Q, [&leased.receipt], None).await.unwrap(), [Outcome::Ok]);
            assert_eq!(end_of(&pond, "leased").await, times_out_at);
            pond.delete_queue(Q).await.unwrap();
        }
    }

    async fn a_group_waits_only_once_more_after_a_clock_that_was_ahead(pond) {
        pond.set_clock(YEAR);
        hold_up_two_groups(&pond).await;
        let witness = pond.put(NewMessage::new("").delay(HOUR)).await;
        pond.set_clock(0);
        eventually(&pond, "the step is noticed", async || end_of(&pond, &witness).await <= pond.now() + HOUR).await;
        both_groups_wait(&pond).await;

        pond.set_clock(2);
        for group in ["failed", "leased"] {
            let polled = pond.poll(T, group, Poll::new().wait(TEST_TIMEOUT)).await.unwrap();
            assert_eq!(polled.messages.first().map(|event| event.attempt), Some(2), "group {group}");
        }
    }

    async fn a_group_goes_on_after_a_clock_that_was_put_right_during_a_restart(pond) {
        pond.set_clock(YEAR);
        pond.publish(T, "event").await.unwrap();
        // A directory stores a group's leases only if the group has a `max_attempts`.
        pond.configure_group(T, "g", GroupChange::new().max_attempts(5)).await.unwrap();
        pond.poll(T, "g", Poll::new().lease(20 * BRIEF)).await.unwrap();
        put_right(&mut pond, true).await;
        let polled = pond.poll(T, "g", Poll::new().wait(TEST_TIMEOUT)).await.unwrap();
        assert_eq!(polled.messages.first().map(|event| event.attempt), Some(2));
    }

    async fn a_clock_that_was_behind_ends_nothing_early(pond) {
        pond.put("leased").await;
        let leased = pond.take_with(Receive::new().lease(HOUR)).await;
        let delayed = pond.put(NewMessage::new("").delay(HOUR)).await;
        let event_receipt = hold_up_two_groups(&pond).await;

        // The clock is put right in two steps.
        for hours_ahead in [-YEAR, -24, 0] {
            pond.set_clock(hours_ahead);
            for id in [&leased.id, &delayed] {
                eventually(&pond, id, async || end_of(&pond, id).await <= pond.now() + HOUR).await;
            }
            assert_eq!(pond.take_all().await, []);
            both_groups_wait(&pond).await;
        }
        pond.finish(&leased).await;
        assert_eq!(pond.ack_events(T, "leased", [event_receipt]).await.unwrap(), [Outcome::Ok]);
    }

    async fn what_finished_by_a_clock_that_was_ahead_is_kept_for_its_retention_and_no_longer(pond) {
        for restarts in [false, true] {
            pond.reset(Options::new()).await;
            pond.set_clock(YEAR);
            let finished = finish_in_every_way(&pond).await;
            put_right(&mut pond, restarts).await;
            pond.let_upkeep_run().await;
            assert_eq!(pond.messages(Q, Filter::new()).await.unwrap().items, finished);
            assert_eq!(repeat_all(&pond).await, [true; 2]);

            pond.set_clock(3);
            let are_gone = async || pond.messages(Q, Filter::new()).await.unwrap().items.is_empty();
            eventually(&pond, "the jobs are gone", are_gone).await;
            pond.let_upkeep_run().await;
            assert_eq!(repeat_all(&pond).await, [false; 2]);
        }
    }

    async fn a_clock_that_was_behind_forgets_no_job_id_or_token_early(pond) {
        let finished = finish_in_every_way(&pond).await;
        for hours_ahead in [-YEAR, -YEAR + 48, -24, 0] {
            pond.set_clock(hours_ahead);
            pond.let_upkeep_run().await;
            assert_eq!(pond.messages(Q, Filter::new()).await.unwrap().items, finished);
            assert_eq!(repeat_all(&pond).await, [true; 2]);
        }
    }

    async fn an_id_outlasts_its_job_after_a_clock_that_was_behind(pond) {
        pond.set(SettingsChange::new().keep_finished(HOUR).keep_last(0).dedupe_window(24 * HOUR)).await;
        pond.put(NewMessage::new("").id("id")).await;
        pond.finish(&pond.take().await).await;
        for (hours_ahead, kept) in [(-YEAR, 1), (2, 0)] {
            pond.set_clock(hours_ahead);
            pond.let_upkeep_run().await;
            assert_eq!(pond.messages(Q, Filter::new()).await.unwrap().items.len(), kept);
        }
        assert!(pond.send(Q, NewMessage::new("").id("id")).await.unwrap().duplicate);
    }

    async fn jobs_that_expire_as_the_clock_comes_back_die_at_that_time(pond) {
        // These are more jobs than the broker expires in one step.
        pond.send_batch(Q, vec![NewMessage::new("").ttl(HOUR); 1500]).await.unwrap();
        let receipts: Vec<_> = pond.take_all().await.into_iter().map(|job| job.receipt).collect();
        pond.nack(Q, receipts, Nack::new().delay(5 * HOUR)).await.unwrap();
        pond.set_clock(-YEAR);
        pond.let_upkeep_run().await;
        pond.set_clock(2);
        eventually(&pond, "all are dead", async || pond.counts().await == [0, 0, 0, 1500]).await;
        let first = pond.messages(Q, Filter::new().limit(1000)).await.unwrap();
        let rest = pond.messages(Q, Filter::new().limit(1000).after(first.next.unwrap())).await.unwrap();
        let latest = first.items.iter().chain(&rest.items).filter_map(|job| job.finished_at).max();
        assert!(latest.unwrap() < pond.now() + HOUR);
    }

    async fn a_backlog_from_the_future_grows_older(pond) {
        pond.set_clock(YEAR);
        pond.put("").await;
        pond.set_clock(0);
        let age = async || {
            let queues = pond.owner().call(ListVitals::new(None)).await.unwrap().items;
            queues.iter().find(|queue| queue.name == Q).unwrap().oldest_ready.unwrap()
        };
        age().await;
        pond.let_pass(BRIEF).await;
        let age = age().await;
        assert!((BRIEF..HOUR).contains(&age), "the age is {age:?}");
    }

    async fn a_clock_that_was_behind_expires_no_event_even_if_it_is_put_right_in_steps(pond) {
        pond.publish(T, "").await.unwrap();
        for hours_ahead in [-YEAR, -24, 0] {
            pond.set_clock(hours_ahead);
            assert_eq!(pond.topic(T).await.unwrap().start_offset, 0);
            pond.publish(T, "").await.unwrap();
        }
        assert_eq!(all_events(&pond).await.len(), 4);
    }

    async fn jobs_from_the_future_are_listed_redriven_purged_and_deleted_like_any_others(pond) {
        pond.set_clock(YEAR);
        for id in ["redriven", "dead"] {
            pond.put_dead(NewMessage::new("").id(id), id).await;
        }
        pond.put(NewMessage::new("").delay(HOUR)).await;
        pond.put("ready").await;
        pond.set_clock(0);

        assert_eq!(pond.messages(Q, Filter::new()).await.unwrap().items.len(), 4);
        assert_eq!(pond.redrive(Q, Redrive::Error("redriven".into())).await.unwrap(), 1);
        assert_eq!(pond.purge(Q, Purge::State(State::Ready)).await.unwrap(), 2);
        assert_eq!(pond.counts().await, [1, 0, 0, 1]);
        pond.delete_queue(Q).await.unwrap();
        pond.put("new").await;
        assert_eq!(pond.counts().await, [0, 1, 0, 0]);
    }

    async fn a_rate_goes_on_after_a_clock_that_was_ahead(pond) {
        let rate = Rate::new(1, 10 * BRIEF);
        for (change, restarts) in [(SettingsChange::new().rate(rate), false), (SettingsChange::new().key_rate(rate), true)] {
            pond.reset(Options::new()).await;
            pond.set(change).await;
            pond.send_batch(Q, [keyed("k", "first"), keyed("k", "second")]).await.unwrap();
            pond.set_clock(YEAR);
            pond.finish(&pond.take().await).await;
            put_right(&mut pond, restarts).await;
            assert_eq!(pond.take().await.body, b"second");
        }
    }

    async fn a_schedule_goes_on_after_a_clock_that_was_ahead(pond) {
        for restarts in [false, true] {
            pond.set_clock(YEAR);
            pond.set_schedule("s", NewSchedule::new(Timing::cron("* * * * * *"), Q, "")).await.unwrap();
            pond.take().await;
            put_right(&mut pond, restarts).await;
            while pond.take().await.created_at > pond.now() + HOUR {}
            pond.reset(Options::new()).await;
        }
    }

    async fn a_topic_goes_by_the_present_after_a_clock_that_was_ahead(pond) {
        pond.set_clock(YEAR);
        pond.publish(T, "ahead").await.unwrap();
        pond.set_clock(0);
        pond.publish(T, "before the restart").await.unwrap();
        pond.restart().await;
        pond.let_pass(BRIEF).await;
        pond.publish(T, "after it").await.unwrap();

        let events = all_events(&pond).await;
        let are_ahead: Vec<_> = events.iter().map(|event| event.created_at > pond.now() + HOUR).collect();
        assert_eq!(are_ahead, [true, false, false]);
        assert_eq!(pond.seek(T, "g", Seek::Time(events[2].created_at)).await.unwrap().cursor, 2);
        let lines = export(&pond).await;
        pond.configure_topic(T, RetentionChange::new().retain_for(BRIEF).drop_unread(true)).await.unwrap();
        pond.let_pass(BRIEF).await;
        assert_eq!(pond.topic(T).await.unwrap().start_offset, 3);

        pond.reset(Options::new()).await;
        import(&pond, lines.lines()).await.unwrap();
        assert_eq!(all_events(&pond).await, events);
    }

    async fn events_show_the_present_after_a_clock_that_was_put_back_twice(pond) {
        for hours_ahead in [YEAR, 30 * 24, 0] {
            pond.set_clock(hours_ahead);
            pond.publish_batch(T, ["one", "two"]).await.unwrap();
        }
        pond.restart().await;
        let events = all_events(&pond).await;
        let lines = export(&pond).await;
        let are_ahead: Vec<_> = events.iter().map(|event| event.created_at > pond.now() + HOUR).collect();
        assert_eq!(are_ahead, [true, true, true, true, false, false]);

        pond.reset(Options::new()).await;
        import(&pond, lines.lines()).await.unwrap();
        assert_eq!(all_events(&pond).await, events);
    }

    async fn a_clock_that_was_ahead_and_later_behind_expires_no_event(pond) {
        for hours_ahead in [YEAR, 0, -30 * 24, -20 * 24, -10 * 24, 0] {
            pond.set_clock(hours_ahead);
            pond.publish(T, "").await.unwrap();
            assert_eq!(pond.topic(T).await.unwrap().start_offset, 0);
        }
    }

    async fn an_import_by_a_clock_that_was_ahead_keeps_no_space_from_being_freed(pond) {
        pond.configure_topic(T, RetentionChange::new()).await.unwrap();
        pond.set_clock(YEAR);
        let event = r#"{"event":{"topic":"orders","offset":0,"created_at":"2020-01-01T00:00:00Z","body":""}}"#;
        import(&pond, [event]).await.unwrap();
        pond.set_clock(0);
        // A longer retention brings back an event that has expired, until it is really removed.
        eventually(&pond, "the event is removed", async || {
            pond.configure_topic(T, RetentionChange::new().retain_for(HOUR)).await.unwrap();
            pond.let_pass(4 * BRIEF).await;
            let longer = RetentionChange::new().retain_for(Limit::Unlimited);
            pond.configure_topic(T, longer).await.unwrap().start_offset == 1
        })
        .await;
    }
}
