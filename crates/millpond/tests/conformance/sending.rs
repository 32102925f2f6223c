//! Sends, order, ids and commits.

use millpond::*;

use crate::conformance;
use crate::fixture::*;

conformance! {
    async fn a_message_comes_back_as_it_was_sent(pond) {
        let queue = "a/b ?#%é";
        let id = "id/with spaces?&";
        let body: Vec<u8> = (0..=255).collect();
        let message = NewMessage::new(body.clone())
            .id(id)
            .content_type("image/png")
            .header("trace", "a\n\"b\"")
            .priority(2_147_483_647)
            .max_attempts(Limit::Unlimited)
            .lease(HOUR);
        let sent = pond.send(queue, message).await.unwrap();
        assert_eq!((&*sent.id, sent.state, sent.duplicate), (id, State::Ready, false));
        pond.restart().await;

        let job = pond.receive(queue, Receive::new().worker("w1")).await.unwrap().remove(0);
        assert_eq!((&*job.id, &job.body, job.content_type.as_deref()), (id, &body, Some("image/png")));
        assert_eq!(job.headers, [("trace".into(), "a\n\"b\"".into())].into());
        assert_eq!((job.priority, job.attempt, job.max_attempts), (2_147_483_647, 1, Limit::Unlimited));
        assert_eq!((job.state, job.worker.as_deref(), job.lease), (State::Leased, Some("w1"), HOUR.into()));
        assert_eq!(job.lease_expires_at, Some(job.leased_at.unwrap() + HOUR));
        assert!(job.created_at <= job.leased_at.unwrap());
        assert_eq!(without_story(&pond.message(queue, id).await.unwrap()), without_story(&job));
    }

    async fn higher_priority_goes_first_and_equals_keep_their_order(pond) {
        for (body, priority) in [("low 1", 0), ("high 1", 9), ("", 5), ("low 2", 0), ("high 2", 9)] {
            pond.put(NewMessage::new(body).priority(priority)).await;
        }
        pond.restart().await;
        assert_eq!(bodies(&pond.take_all().await), ["high 1", "high 2", "", "low 1", "low 2"]);
    }

    async fn a_delayed_message_joins_the_back_when_it_falls_due(pond) {
        let far = pond.send(Q, NewMessage::new("far").delay(HOUR)).await.unwrap();
        assert_eq!(far.state, State::Scheduled);
        let past = NewMessage::new("past").deliver_at(Timestamp::from_unix_millis(1));
        pond.send_batch(Q, [NewMessage::new("soon").delay(BRIEF), "now".into(), past]).await.unwrap();
        pond.let_pass(BRIEF).await;
        pond.put("after").await;
        pond.restart().await;
        assert_eq!(bodies(&pond.take_all().await), ["now", "past", "soon", "after"]);
        let far = pond.message(Q, &far.id).await.unwrap();
        assert_eq!(far.deliver_at, Some(far.created_at + HOUR));
    }

    async fn a_known_id_stores_nothing_in_any_state(pond) {
        let again = async |pond: &Broker| {
            let sent = pond.send(Q, NewMessage::new("second").id("once")).await.unwrap();
            (sent.duplicate, sent.state)
        };
        let twice = ["first", "second"].map(|body| NewMessage::new(body).id("once"));
        let sent = pond.send_batch(Q, twice).await.unwrap();
        assert_eq!((sent[0].duplicate, sent[1].duplicate), (false, true));
        let job = pond.take().await;
        assert_eq!((&*job.body, again(&pond).await), (&b"first"[..], (true, State::Leased)));
        pond.finish(&job).await;
        pond.restart().await;
        assert_eq!(again(&pond).await, (true, State::Done));
        assert!(!pond.send("other", NewMessage::new("").id("once")).await.unwrap().duplicate);

        pond.set(SettingsChange::new().dedupe_window(ZERO)).await;
        assert_eq!(again(&pond).await, (false, State::Ready));
    }

    async fn calls_with_nothing_in_them_do_nothing(pond) {
        let none = Vec::<String>::new;
        assert_eq!(pond.commit(Commit::new()).await.unwrap(), []);
        assert_eq!(pond.send_batch(Q, none()).await.unwrap(), []);
        assert_eq!(pond.ack(Q, none()).await.unwrap(), []);
        assert_eq!(pond.nack(Q, none(), Nack::new()).await.unwrap(), []);
        assert_eq!(pond.cancel(Q, none()).await.unwrap(), 0);
        assert_eq!(pond.redrive(Q, Redrive::Ids(none())).await.unwrap(), 0);
        assert_eq!(pond.publish_batch("t", none()).await.unwrap().count(), 0);
        assert_eq!(pond.ack_events("t", "g", none()).await.unwrap(), []);
        assert_eq!(pond.counts().await, [0; 4]);
    }

    async fn a_generated_id_is_known_too(pond) {
        let id = pond.put("job").await;
        assert!(pond.send(Q, NewMessage::new("").id(&id)).await.unwrap().duplicate);
        assert!(!pond.send("other", NewMessage::new("").id(&id)).await.unwrap().duplicate);
        refused(pond.message(Q, &id.to_uppercase()).await, ErrorCode::NotFound, "keep_finished");
    }

    async fn a_batch_with_one_bad_message_stores_nothing(pond) {
        let bad = [
            (NewMessage::new(vec![0; (1 << 20) + 1]), ErrorCode::TooLarge, "max_message_size"),
            (NewMessage::new("").id(""), ErrorCode::InvalidRequest, "id is empty"),
            (NewMessage::new("").id("a\nb"), ErrorCode::InvalidRequest, "control character"),
            (NewMessage::new("").priority(1 << 31), ErrorCode::InvalidRequest, "priority"),
            (NewMessage::new("").max_attempts(0), ErrorCode::InvalidRequest, "max_attempts"),
            (NewMessage::new("").lease(ZERO), ErrorCode::InvalidRequest, "lease"),
            (NewMessage::new("").header("h", "x".repeat(70_000)), ErrorCode::TooLarge, "headers"),
        ];
        for (message, code, naming) in bad {
            let result = pond.send_batch(Q, ["good".into(), message]).await;
            refused(result.clone(), code, naming);
            refused(result, code, "message 2 of 2");
        }
        refused(pond.send_batch(Q, vec![""; 10_001]).await, ErrorCode::TooLarge, "10000");
        for name in ["", ".", "..", "a\0", &"x".repeat(257)] {
            refused(pond.send(name, "").await, ErrorCode::InvalidRequest, "queue name");
        }
        assert_eq!(pond.queues(None, 10).await.unwrap().items, []);
    }

    async fn a_receive_stays_within_the_bytes_of_a_batch(pond) {
        pond.reset(Options::new().max_message_size(64 << 20)).await;
        let large = || vec![b'x'; 33 << 20];
        refused(pond.send_batch(Q, [large(), large()]).await, ErrorCode::TooLarge, "split");
        for _ in 0..2 {
            pond.put(large()).await;
        }
        for _ in 0..2 {
            let jobs = pond.take_all().await;
            assert!(jobs.len() == 1 && jobs[0].body == large());
        }
    }

    async fn a_full_queue_refuses_sends_and_drops_nothing(pond) {
        pond.set(SettingsChange::new().max_messages(2)).await;
        pond.put(NewMessage::new("a").id("a")).await;
        refused(pond.send_batch(Q, ["b", "c"]).await, ErrorCode::QueueFull, "max_messages");
        pond.put(NewMessage::new("b").delay(HOUR)).await;
        assert!(pond.send(Q, NewMessage::new("a").id("a")).await.unwrap().duplicate);
        let job = pond.take().await;
        assert!(pond.send(Q, "c").await.unwrap_err().is_retryable());

        pond.commit(Commit::new().ack(Q, &job.receipt).send(Q, "successor")).await.unwrap();
        pond.fail(&pond.take().await, Nack::new().dead()).await;
        pond.put("c").await;
        assert_eq!(pond.counts().await, [1, 1, 0, 1]);
    }

    async fn a_commit_settles_and_sends_together(pond) {
        pond.set(SettingsChange::new().dedupe_window(ZERO)).await;
        pond.send_batch(Q, [NewMessage::new("a").id("chain"), "b".into()]).await.unwrap();
        let jobs = pond.take_all().await;
        let commit = Commit::new()
            .send("next", "one")
            .send(Q, NewMessage::new("again").id("chain"))
            .ack(Q, &jobs[0].receipt)
            .nack(Q, &jobs[1].receipt, Nack::new().error("no").delay(HOUR));
        let sent = pond.commit(commit).await.unwrap();
        assert_eq!((sent.len(), sent[1].duplicate), (2, false));
        pond.restart().await;
        assert_eq!(pond.counts().await, [1, 1, 0, 0]);
        assert_eq!(pond.message("next", &sent[0].id).await.unwrap().body, b"one");
    }

    async fn a_nack_that_ends_a_job_makes_room_for_the_sends_of_its_commit(pond) {
        pond.set(SettingsChange::new().max_messages(1)).await;
        pond.put("job").await;
        let job = pond.take().await;
        let commit = |nack| Commit::new().nack(Q, &job.receipt, nack).send(Q, "next");
        refused(pond.commit(commit(Nack::new())).await, ErrorCode::QueueFull, "holds 1 unfinished");
        pond.commit(commit(Nack::new().dead())).await.unwrap();
        assert_eq!(pond.counts().await, [0, 1, 0, 1]);
    }

    async fn a_commit_that_is_refused_changes_nothing(pond) {
        pond.send_batch(Q, ["held", "lost"]).await.unwrap();
        let jobs = pond.take_all().await;
        pond.fail(&jobs[1], Nack::new().delay(HOUR)).await;
        pond.configure("full", SettingsChange::new().max_messages(0)).await.unwrap();

        let good = Commit::new().ack(Q, &jobs[0].receipt).send("next", "one");
        let bad = [
            (good.clone().ack(Q, &jobs[1].receipt), ErrorCode::LeaseLost, "nothing was changed"),
            (good.clone().ack("nowhere", &jobs[1].receipt), ErrorCode::LeaseLost, "nowhere"),
            (good.clone().ack(Q, &jobs[0].receipt), ErrorCode::InvalidRequest, "twice"),
            (Commit::new().ack(Q, &jobs[1].receipt).ack(Q, &jobs[1].receipt), ErrorCode::InvalidRequest, "twice"),
            (good.clone().send("full", "two"), ErrorCode::QueueFull, "full"),
        ];
        for (commit, code, naming) in bad {
            refused(pond.commit(commit).await, code, naming);
        }
        assert_eq!(pond.counts().await, [1, 0, 1, 0]);
        refused(pond.queue("next").await, ErrorCode::NotFound, "next");
        pond.commit(good).await.unwrap();
    }

    async fn queues_start_with_the_defaults_and_only_if_allowed(pond) {
        let defaults = SettingsChange::new().lease(HOUR).max_attempts(3);
        pond.reset(Options::new().defaults(defaults).allowed_queues([Q, "mail.*"])).await;
        pond.send("mail.out", "").await.unwrap();
        assert_eq!(pond.receive(Q, Receive::new()).await.unwrap(), []);
        for name in [Q, "mail.out"] {
            let settings = pond.queue(name).await.unwrap().settings;
            assert_eq!((settings.lease, settings.max_attempts), (HOUR.into(), 3.into()));
        }
        let code = ErrorCode::QueueNotAllowed;
        refused(pond.send("mail", "").await, code, "allowed_queues");
        refused(pond.receive("Jobs", Receive::new()).await, code, "Jobs");
        refused(pond.configure("x", SettingsChange::new()).await, code, "allowed_queues");
        refused(pond.commit(Commit::new().send(Q, "").send("x", "")).await, code, "allowed_queues");
        assert_eq!(pond.counts().await, [0; 4]);
    }
}
