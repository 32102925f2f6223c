//! Order by key, and fairness between keys.

use millpond::*;

use crate::conformance;
use crate::fixture::*;

conformance! {
    async fn a_key_with_a_backlog_holds_up_only_itself(pond) {
        for batch in 0..10 {
            let jobs = (0..10_000).map(|n| keyed("a", format!("a{}", batch * 10_000 + n)));
            pond.send_batch(Q, jobs).await.unwrap();
        }
        pond.put(keyed("b", "b0")).await;
        let jobs = pond.receive(Q, Receive::new().max(10)).await.unwrap();
        assert_eq!(bodies(&jobs), ["a0", "b0"]);
        assert_eq!(jobs[0].key.as_deref(), Some("a"));

        pond.fail(&jobs[0], Nack::new().delay(BRIEF)).await;
        let retry = pond.take().await;
        assert_eq!((bodies([&retry]), retry.attempt), (vec!["a0"], 2));
        assert_eq!(pond.counts().await, [0, 99_999, 2, 0]);
        pond.fail(&retry, Nack::new().dead()).await;
        assert_eq!(bodies(&pond.take_all().await), ["a1"]);
    }

    async fn a_retry_holds_its_place_and_a_redrive_joins_at_the_end(pond) {
        let dead = pond.put_dead(keyed("a", "dead"), "boom").await;
        pond.send_batch(Q, ["1", "2", "3", "4"].map(|body| keyed("a", body))).await.unwrap();
        assert_eq!(pond.redrive(Q, Redrive::Ids(vec![dead])).await.unwrap(), 1);
        let first = pond.take().await;
        pond.fail(&first, Nack::new().delay(HOUR)).await;
        pond.restart().await;
        assert_eq!(pond.take_all().await, []);

        pond.cancel(Q, [&first.id]).await.unwrap();
        let second = pond.take().await;
        pond.release(Q, [&second.receipt], ZERO).await.unwrap();
        assert_eq!(pond.drain().await, ["2", "3", "4", "dead"]);
    }

    async fn a_message_whose_turn_comes_joins_the_back_of_the_queue(pond) {
        let jobs = ["a1", "a2", "a3", "b1", "b2"].map(|body| keyed(&body[..1], body));
        pond.send_batch(Q, jobs).await.unwrap();
        pond.put("plain").await;
        assert_eq!(pond.drain().await, ["a1", "b1", "plain", "a2", "b2", "a3"]);
    }

    async fn a_line_goes_by_when_messages_fell_due_and_not_by_priority(pond) {
        pond.put(keyed("a", "never").delay(HOUR)).await;
        pond.put(keyed("a", "low")).await;
        pond.put(keyed("a", "high").priority(9)).await;
        pond.put(keyed("a", "delayed").delay(BRIEF)).await;
        pond.put("plain").await;
        pond.let_pass(BRIEF).await;
        pond.put(keyed("a", "last")).await;
        assert_eq!(pond.drain().await, ["low", "high", "plain", "delayed", "last"]);
    }

    async fn every_way_of_leaving_a_line_wakes_a_receiver_for_the_next(pond) {
        pond.set(no_backoff().max_attempts(1)).await;
        pond.put(keyed("a", "lapses").lease(BRIEF)).await;
        pond.put(keyed("a", "expires").ttl(BRIEF)).await;
        pond.put(keyed("a", "purged")).await;
        pond.put(keyed("a", "committed")).await;
        pond.put(keyed("a", "last")).await;
        let mut job = pond.take().await;
        while job.body != b"purged" {
            job = pond.take().await;
        }
        let (job, _) = tokio::join!(pond.take(), pond.purge(Q, Purge::State(State::Leased)));
        let (job, _) = tokio::join!(pond.take(), pond.commit(Commit::new().ack(Q, job.receipt)));
        assert_eq!(job.body, b"last");
    }

    async fn key_concurrency_can_change_while_messages_wait(pond) {
        pond.send_batch(Q, (1..=6).map(|n| keyed("a", n.to_string()))).await.unwrap();
        let first = pond.take().await;
        let (second, ()) = tokio::join!(pond.take(), pond.set(SettingsChange::new().key_concurrency(4)));
        assert_eq!(bodies([&first, &second]), ["1", "2"]);

        pond.set(SettingsChange::new().key_concurrency(1)).await;
        pond.finish(&first).await;
        assert_eq!(pond.take_all().await, []);
        pond.finish(&second).await;
        assert_eq!(bodies(&pond.take_all().await), ["3"]);
        pond.set(SettingsChange::new().key_concurrency(Limit::Unlimited)).await;
        assert_eq!(bodies(&pond.take_all().await), ["4", "5", "6"]);
    }

    async fn lowering_key_concurrency_on_a_backlog_lets_other_keys_through(pond) {
        pond.set(SettingsChange::new().key_concurrency(Limit::Unlimited)).await;
        pond.send_batch(Q, vec![keyed("a", "a"); 10_000]).await.unwrap();
        pond.put(keyed("b", "b")).await;
        pond.set(SettingsChange::new().key_concurrency(1)).await;
        for expected in [vec!["a"], vec!["b"], vec![]] {
            assert_eq!(bodies(&pond.receive(Q, Receive::new()).await.unwrap()), expected);
        }
    }

    async fn a_receive_goes_past_messages_that_have_lost_their_turn(pond) {
        pond.set(SettingsChange::new().key_concurrency(3)).await;
        pond.send_batch(Q, ["a1", "a2", "a3", "b1"].map(|body| keyed(&body[..1], body))).await.unwrap();
        pond.set(SettingsChange::new().key_concurrency(1)).await;
        assert_eq!(bodies(&pond.receive(Q, Receive::new().max(2)).await.unwrap()), ["a1", "b1"]);
    }

    async fn turns_are_given_in_the_order_in_which_they_came(pond) {
        let jobs = ["a1", "b1", "a2", "b2", "b3", "a3"].map(|body| keyed(&body[..1], body));
        pond.send_batch(Q, jobs).await.unwrap();
        let firsts = pond.take_all().await;
        let commit = Commit::new().ack(Q, &firsts[1].receipt).ack(Q, &firsts[0].receipt);
        pond.commit(commit.send(Q, "plain")).await.unwrap();
        assert_eq!(bodies(&pond.take_all().await), ["plain", "b2", "a2"]);
        pond.set(SettingsChange::new().key_concurrency(2)).await;
        assert_eq!(bodies(&pond.take_all().await), ["b3", "a3"]);
    }

    async fn a_key_does_not_put_a_message_behind_those_that_become_ready_with_it(pond) {
        let jobs = [keyed("a", "keyed"), "plain".into()];
        pond.send_batch(Q, jobs.map(|job| job.delay(BRIEF))).await.unwrap();
        pond.let_pass(BRIEF).await;
        let jobs = pond.take_all().await;
        assert_eq!(bodies(&jobs), ["keyed", "plain"]);
        pond.nack(Q, jobs.iter().map(|job| &job.receipt), Nack::new().dead()).await.unwrap();
        pond.redrive(Q, Redrive::All).await.unwrap();
        assert_eq!(pond.drain().await, ["keyed", "plain"]);
    }

    async fn keys_belong_to_their_queue_and_are_checked(pond) {
        pond.put(keyed("a", "here")).await;
        pond.take().await;
        pond.send("other", keyed("a", "there")).await.unwrap();
        assert_eq!(pond.receive("other", Receive::new()).await.unwrap().len(), 1);
        assert_eq!(pond.purge(Q, Purge::All).await.unwrap(), 1);
        pond.put(keyed("a", "afresh")).await;
        assert_eq!(pond.drain().await, ["afresh"]);
        refused(pond.send(Q, keyed("", "")).await, ErrorCode::InvalidRequest, "the key is empty");
        refused(pond.publish("t", keyed("a", "")).await, ErrorCode::InvalidRequest, "`key`");
    }

    async fn an_incident_is_listed_by_key_and_redriven_by_error(pond) {
        pond.set(SettingsChange::new().key_concurrency(Limit::Unlimited)).await;
        let jobs = (0..3000).map(|n| keyed(["a", "b", "c"][n % 3], n.to_string()));
        pond.send_batch(Q, jobs).await.unwrap();
        let jobs = pond.take_all().await;
        for (part, error) in [(&jobs[..2400], "smtp: refused"), (&jobs[2400..], "bad address")] {
            let receipts = part.iter().map(|job| &job.receipt);
            pond.nack(Q, receipts, Nack::new().error(error).dead()).await.unwrap();
        }
        pond.set(SettingsChange::new().key_concurrency(1)).await;
        pond.restart().await;

        let filter = Filter::new().key("b").error("address").limit(150);
        let page = pond.messages(Q, filter.clone()).await.unwrap();
        let rest = pond.messages(Q, filter.after(page.next.unwrap())).await.unwrap();
        assert_eq!((page.items.len(), rest.items.len(), rest.next), (150, 50, None));
        assert!(page.items.iter().all(|message| message.key.as_deref() == Some("b")));
        assert_eq!(pond.messages(Q, Filter::new().key("z")).await.unwrap().items, []);

        assert_eq!(pond.redrive(Q, Redrive::Error("smtp".into())).await.unwrap(), 2400);
        assert_eq!(bodies(&pond.take_all().await), ["0", "1", "2"]);
        assert_eq!(pond.purge(Q, Purge::State(State::Ready)).await.unwrap(), 2397);
    }
}
