//! Settings, listings, cancel, redrive, purge, pause and delete.

use millpond::internals::*;
use millpond::*;
use millpond_core::operations::{ListVitals, ShowStorage};

use crate::conformance;
use crate::fixture::*;

/// Leaves one message in each state, with the state's name as its id and body. Returns the leased
/// one.
async fn one_of_each(pond: &Fixture) -> Delivery {
    pond.set(SettingsChange::new().keep_finished(Limit::Unlimited).lease(HOUR)).await;
    let named = |name| NewMessage::new(name).id(name);
    pond.put_dead(named("dead"), "boom").await;
    pond.send_batch(Q, ["done", "leased", "canceled", "ready"].map(named)).await.unwrap();
    pond.finish(&pond.take().await).await;
    pond.put(named("scheduled").delay(HOUR)).await;
    pond.cancel(Q, ["canceled"]).await.unwrap();
    pond.take().await
}

/// Returns the ids of all the messages that match `filter`, over all pages.
async fn ids(pond: &Broker, filter: Filter) -> Vec<String> {
    let mut ids = Vec::new();
    let mut filter = Some(filter);
    while let Some(current) = filter.take() {
        let page = pond.messages(Q, current.clone()).await.unwrap();
        assert!(page.items.len() == current.parts().limit || page.next.is_none());
        ids.extend(page.items.into_iter().map(|message| message.id));
        filter = page.next.map(|next| current.after(next));
    }
    ids
}

conformance! {
    async fn one_group_of_errors_is_redriven_and_one_id_is_listed(pond) {
        refused(pond.messages(Q, Filter::new().id("a")).await, ErrorCode::NotFound, "no queue");
        let short = pond.put_dead("a", "timeout").await;
        let long = pond.put_dead("b", "timeout again").await;
        assert_eq!(pond.redrive(Q, Redrive::ExactError("timeout".into())).await, Ok(1));
        let dead = async |id| pond.messages(Q, Filter::new().id(id).state(State::Dead)).await.unwrap().items.len();
        assert_eq!([dead(&*short).await, dead(&long).await, dead("other").await], [0, 1, 0]);
    }

    async fn queues_topics_and_groups_are_capped_and_those_there_go_on(pond) {
        pond.reset(Options::new().max_queues(2).max_topics(1).max_groups(1)).await;
        pond.put("a").await;
        let both = Commit::new().send("second", "b").send("third", "c");
        refused(pond.commit(both).await, ErrorCode::TooLarge, "max_queues");
        pond.send("second", "b").await.unwrap();
        refused(pond.send("third", "c").await, ErrorCode::TooLarge, "max_queues");
        refused(pond.receive("third", Receive::new()).await, ErrorCode::TooLarge, "max_queues");
        refused(pond.pause("third").await, ErrorCode::TooLarge, "max_queues");
        pond.set(no_backoff()).await;
        pond.purge(Q, Purge::All).await.unwrap();
        pond.delete_queue("second").await.unwrap();
        pond.send("third", "c").await.unwrap();

        pond.publish("t", "a").await.unwrap();
        refused(pond.publish("u", "a").await, ErrorCode::TooLarge, "max_topics");
        pond.poll("t", "g", Poll::new()).await.unwrap();
        refused(pond.poll("t", "h", Poll::new()).await, ErrorCode::TooLarge, "max_groups");
        refused(pond.seek("t", "h", Seek::End).await, ErrorCode::TooLarge, "max_groups");
        assert_eq!(pond.seek("t", "g", Seek::End).await.unwrap().cursor, 1);
    }

    async fn vitals_count_what_passed_and_age_what_waits(pond) {
        let vitals = async || pond.owner().call(ListVitals::new(None)).await.unwrap().items.into_iter().find(|queue| queue.name == Q).unwrap();
        pond.put(NewMessage::new("oldest").id("a")).await;
        pond.put(NewMessage::new("duplicate").id("a")).await;
        pond.put(NewMessage::new("later").delay(HOUR)).await;
        pond.let_pass(BRIEF).await;
        for _ in 0..4 {
            pond.put(NewMessage::new("urgent").priority(5)).await;
        }
        let before = vitals().await;
        assert!(before.oldest_ready >= Some(BRIEF) && before.oldest_attempt.is_none() && before.asked_at.is_none());

        let jobs = pond.take_all().await;
        pond.let_pass(BRIEF).await;
        pond.finish(&jobs[0]).await;
        pond.fail(&jobs[1], Nack::new().dead()).await;
        assert_eq!(pond.ack(Q, [&jobs[0].receipt]).await.unwrap(), [Outcome::Gone]);
        pond.commit(Commit::new().ack(Q, &jobs[2].receipt)).await.unwrap();
        let after = vitals().await;
        assert!(after.oldest_ready.is_none() && after.oldest_attempt >= Some(BRIEF) && after.asked_at.is_some());
        let seen = after.activity.unwrap();
        assert_eq!([seen.sent, seen.waits.count(), seen.acked, seen.nacked], [6, 5, 2, 1]);
        assert!(seen.waits.seconds >= BRIEF.as_secs_f64() && seen.runs.seconds >= 2.0 * BRIEF.as_secs_f64());
        // PostgreSQL acks these two by different paths, since only one has a chosen id.
        pond.ack(Q, [&jobs[4].receipt, &jobs[3].receipt]).await.unwrap();
        let runs = vitals().await.activity.unwrap().runs;
        assert_eq!(runs.count(), seen.runs.count() + 2);
        assert!(runs.seconds - seen.runs.seconds > 1.9 * BRIEF.as_secs_f64());
        assert!(pond.owner().call(ShowStorage::new()).await.unwrap().used_bytes > 0);
    }

    async fn settings_change_one_at_a_time_and_last(pond) {
        let fresh = pond.configure(Q, SettingsChange::new()).await.unwrap();
        assert_eq!((fresh.settings, fresh.paused), (Settings::default(), false));
        let labels = std::collections::BTreeMap::from([("team".into(), "billing".into())]);
        pond.set(SettingsChange::new().lease(Limit::Unlimited).max_messages(7).timeout(HOUR)).await;
        pond.set(SettingsChange::new().labels(labels.clone()).timeout(Limit::Unlimited)).await;
        let backwards = SettingsChange::new().lease(HOUR).backoff(HOUR, ZERO);
        refused(pond.configure(Q, backwards).await, ErrorCode::InvalidRequest, "backoff");
        pond.restart().await;

        let mut expected = Settings::default();
        expected.lease = Limit::Unlimited;
        expected.max_messages = 7.into();
        expected.labels = labels;
        assert_eq!(pond.queue(Q).await.unwrap().settings, expected);
    }

    async fn queues_are_listed_by_name_in_pages(pond) {
        for name in ["c", "a", "b"] {
            pond.send(name, "").await.unwrap();
        }
        let first = pond.queues(None, 2).await.unwrap();
        let second = pond.queues(first.next.as_deref(), 1).await.unwrap();
        let names: Vec<_> = first.items.iter().chain(&second.items).map(|queue| &queue.name).collect();
        assert_eq!(names, ["a", "b", "c"]);
        assert_eq!(second.next, None);
    }

    async fn listing_leases_nothing_and_pages_through_every_state(pond) {
        one_of_each(&pond).await;
        pond.restart().await;
        let all = ["ready", "leased", "scheduled", "dead", "done", "canceled"];
        for limit in [1, 4, 100] {
            assert_eq!(ids(&pond, Filter::new().limit(limit)).await, all);
        }
        for name in all {
            assert_eq!(ids(&pond, Filter::new().state(name.parse().unwrap())).await, [name]);
        }
        assert_eq!(pond.counts().await, [1, 1, 1, 1]);
        refused(pond.messages(Q, Filter::new().after("x")).await, ErrorCode::InvalidRequest, "next");
    }

    async fn finished_messages_are_readable_only_while_they_are_kept(pond) {
        one_of_each(&pond).await;
        assert!(pond.message(Q, "done").await.unwrap().finished_at.is_some());
        pond.set(SettingsChange::new().keep_finished(BRIEF).keep_last(0)).await;
        pond.let_pass(BRIEF).await;
        refused(pond.message(Q, "done").await, ErrorCode::NotFound, "keep_finished");
        assert_eq!(ids(&pond, Filter::new()).await, ["ready", "leased", "scheduled", "dead"]);
    }

    async fn cancel_works_in_every_unfinished_state(pond) {
        let leased = one_of_each(&pond).await;
        let all = ["ready", "ready", "leased", "scheduled", "dead", "done", "canceled", "unknown"];
        assert_eq!(pond.cancel(Q, all).await.unwrap(), 4);
        pond.restart().await;
        assert_eq!(pond.counts().await, [0; 4]);
        assert_eq!(ids(&pond, Filter::new().state(State::Done)).await, ["done"]);
        assert_eq!(pond.ack(Q, [leased.receipt]).await.unwrap(), [Outcome::Gone]);
    }

    async fn dead_messages_are_grouped_listed_and_redriven_by_error(pond) {
        pond.send_batch(Q, (0..3000).map(|n| NewMessage::new("").id(n.to_string()))).await.unwrap();
        let jobs = pond.take_all().await;
        for (part, error) in [(&jobs[..1000], "disk: full"), (&jobs[1000..], "smtp: 421")] {
            let receipts = part.iter().map(|job| &job.receipt);
            pond.nack(Q, receipts, Nack::new().error(error).dead()).await.unwrap();
        }
        let errors = pond.errors(Q).await.unwrap();
        let errors: Vec<_> = errors.iter().map(|row| (&*row.error, row.count)).collect();
        assert_eq!(errors, [("smtp: 421", 2000), ("disk: full", 1000)]);
        let smtp: Vec<_> = (1000..3000).map(|n| n.to_string()).collect();
        assert_eq!(ids(&pond, Filter::new().error("smtp").limit(700)).await, smtp);

        let waiting = pond.put("was here first").await;
        assert_eq!(pond.redrive(Q, Redrive::Ids(vec![waiting.clone()])).await.unwrap(), 0);
        assert_eq!(pond.redrive(Q, Redrive::Error("421".into())).await.unwrap(), 2000);
        let again = pond.take_all().await;
        assert!(again.iter().map(|job| &job.id).eq([&waiting].into_iter().chain(&smtp)));
        assert!(again.iter().all(|job| job.attempt == 1));
        assert_eq!(pond.redrive(Q, Redrive::All).await.unwrap(), 1000);
    }

    async fn purge_removes_one_state_or_all_and_forgets_their_ids(pond) {
        let leased = one_of_each(&pond).await;
        pond.send_batch(Q, vec![""; 1999]).await.unwrap();
        pond.pause(Q).await.unwrap();
        assert_eq!(pond.purge(Q, Purge::State(State::Ready)).await.unwrap(), 2000);
        assert_eq!(pond.counts().await, [1, 0, 1, 1]);
        assert!(!pond.send(Q, NewMessage::new("").id("ready")).await.unwrap().duplicate);

        assert_eq!(pond.purge(Q, Purge::All).await.unwrap(), 6);
        assert_eq!(pond.ack(Q, [leased.receipt]).await.unwrap(), [Outcome::Gone]);
        assert!(!pond.send(Q, NewMessage::new("").id("done")).await.unwrap().duplicate);
        pond.restart().await;
        assert_eq!(ids(&pond, Filter::new()).await, ["done"]);
        let queue = pond.queue(Q).await.unwrap();
        assert_eq!((queue.paused, queue.settings.lease), (true, HOUR.into()));
    }

    async fn a_paused_queue_takes_sends_and_acks_but_delivers_nothing(pond) {
        pond.put("before").await;
        let job = pond.take().await;
        assert!(pond.pause(Q).await.unwrap().paused);
        pond.put("during").await;
        pond.finish(&job).await;
        pond.restart().await;
        assert_eq!(pond.take_all().await, []);
        assert!(!pond.resume(Q).await.unwrap().paused);
        assert_eq!(bodies(&pond.take_all().await), ["during"]);
    }

    async fn a_deleted_queue_leaves_nothing_behind(pond) {
        let leased = one_of_each(&pond).await;
        assert_eq!(pond.delete_queue(Q).await.unwrap().counts.leased, 1);
        refused(pond.delete_queue(Q).await, ErrorCode::NotFound, Q);
        refused(pond.purge(Q, Purge::All).await, ErrorCode::NotFound, Q);
        assert_eq!(pond.ack(Q, [leased.receipt]).await.unwrap(), [Outcome::Gone]);
        pond.put(NewMessage::new("").id("dead")).await;
        pond.restart().await;
        assert_eq!(pond.counts().await, [0, 1, 0, 0]);
        assert_eq!(pond.queue(Q).await.unwrap().settings, Settings::default());
    }
}
