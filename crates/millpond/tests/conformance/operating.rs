//! Settings, listings, cancel, redrive, purge, pause and delete.

use millpond::*;

use crate::conformance;
use crate::fixture::*;

/// One message in each state, named after it.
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

async fn ids(pond: &Broker, filter: Filter) -> Vec<String> {
    let (mut ids, mut filter) = (Vec::new(), Some(filter));
    while let Some(current) = filter.take() {
        let page = pond.messages(Q, current.clone()).await.unwrap();
        assert!(page.items.len() == current.limit || page.next.is_none());
        ids.extend(page.items.into_iter().map(|message| message.id));
        filter = page.next.map(|next| current.after(next));
    }
    ids
}

conformance! {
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
        (expected.lease, expected.max_messages, expected.labels) = (Limit::Unlimited, 7.into(), labels);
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
        pond.set(SettingsChange::new().keep_finished(BRIEF)).await;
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
            pond.nack(Q, receipts, Nack::new().error(error).dead(true)).await.unwrap();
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
