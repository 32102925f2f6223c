//! Export and import, and commits that are repeated with an idempotency key.

use std::time::Duration;

use millpond::internals::*;
use millpond::*;
use millpond_core::export::Line;
use millpond_core::operations::Import;

use crate::conformance;
use crate::fixture::*;

const FOREVER: Limit<Duration> = Limit::Unlimited;

pub async fn export(broker: &Broker) -> String {
    let mut export = broker.export();
    let mut text = Vec::new();
    while let Some(chunk) = export.next().await.unwrap() {
        text.extend(chunk);
    }
    String::from_utf8(text).unwrap()
}

pub async fn import<'a>(broker: &Broker, lines: impl IntoIterator<Item = &'a str>) -> Result<u64> {
    broker.call(Import::new(lines.into_iter().map(Line::parse).collect::<Result<_>>()?)).await
}

/// Stores something of every kind that an export carries. None of it changes by itself within an
/// hour.
async fn fill(pond: &Fixture) {
    for schema in [r#"{"type":"string"}"#, "{\n}"] {
        pond.register_schema("any", schema).await.unwrap();
    }
    let labels = [("team".into(), "é\n".into())].into();
    let settings = SettingsChange::new().lease(HOUR).keep_finished(FOREVER).labels(labels);
    pond.set(settings.backoff(HOUR, HOUR).timeout(2 * HOUR).rate(Rate::new(999, HOUR))).await;
    pond.put_dead("dead", "boom").await;
    pond.put("done").await;
    pond.finish(&pond.take().await).await;
    pond.cancel(Q, [pond.put("canceled").await]).await.unwrap();
    pond.put(keyed("retrying", "r1")).await;
    pond.fail(&pond.take().await, Nack::new().error("again").unanswered()).await;
    pond.put(keyed("running", "l1").id("leased")).await;
    let leased = pond.take_with(Receive::new().worker("w").lease(FOREVER)).await;
    pond.extend(Q, [&leased.receipt], Some(HOUR.into())).await.unwrap();
    let odd =
        NewMessage::new([0xff, 0]).header("a", "\0").content_type("x/y").priority(9).ttl(HOUR);
    let waiting = [
        keyed("running", "l2"),
        keyed("retrying", "r2"),
        keyed("free", "f1"),
        keyed("free", "f2").priority(5),
        keyed("running", "l3"),
        keyed("free", "later").delay(HOUR),
        "plain".into(),
        odd.max_attempts(Limit::Unlimited).lease(FOREVER).id("odd"),
    ];
    pond.send_batch(Q, waiting).await.unwrap();

    pond.configure(
        "ids",
        SettingsChange::new().schema(Some("any@2")).dedupe_window(HOUR).keep_last(0),
    )
    .await
    .unwrap();
    pond.send("ids", NewMessage::new("1").id("known")).await.unwrap();
    let known = pond.receive("ids", Receive::new()).await.unwrap().remove(0);
    pond.ack("ids", [known.receipt]).await.unwrap();
    pond.pause("ids").await.unwrap();
    let yearly =
        Timing::calendar(r#"{"rules":[{"every":"year","on":"jan 1","from":"2090-01-01"}]}"#);
    pond.set_schedule("s", NewSchedule::new(yearly, Q, "tick").max_runs(3)).await.unwrap();

    pond.publish_batch("t", [vec![b'x'; 5000], vec![b'y'; 5000], vec![0xff]]).await.unwrap();
    pond.seek("t", "behind", Seek::Start).await.unwrap();
    pond.seek("t", "done", Seek::End).await.unwrap();
    let topic = pond.configure_topic("t", RetentionChange::new().retain_bytes(1000)).await.unwrap();
    assert_eq!(topic.start_offset, 1);
}

conformance! {
    async fn an_export_comes_back_whole_from_wherever_its_import_was_cut(pond) {
        fill(&pond).await;
        let text = export(&pond).await;
        let counts = r#"{"schemas":2,"queues":2,"messages":13,"remembered_ids":1,"topics":1,"events":2,"groups":2,"schedules":1}"#;
        assert_eq!(text.lines().last(), Some(&*format!(r#"{{"end":{counts}}}"#)));

        pond.reset(Options::new()).await;
        let mut added = 0;
        for cut in (1..text.lines().count()).step_by(3).chain([usize::MAX]) {
            added += import(&pond, text.lines().take(cut)).await.unwrap();
        }
        pond.restart().await;
        assert_eq!((added, export(&pond).await), (16, text));

        assert!(pond.send("ids", NewMessage::new("1").id("known")).await.unwrap().duplicate);
        refused(pond.message("ids", "known").await, ErrorCode::NotFound, "no message");
        assert_eq!(pond.publish("t", "next").await.unwrap(), 3);
        let behind = pond.poll("t", "behind", Poll::new()).await.unwrap();
        assert_eq!((behind.skipped, behind.messages[0].offset), (1, 1));
        pond.cancel(Q, ["odd"]).await.unwrap();
        assert_eq!(pond.drain().await, ["f1", "f2", "plain"]);
        assert_eq!(pond.ack(Q, Claims::Ids(vec!["leased".into()])).await.unwrap(), [Outcome::Ok]);
        assert_eq!(pond.drain().await, ["l2", "l3"]);
    }

    async fn a_retry_that_waits_for_its_keys_rate_is_exported_before_its_successors(pond) {
        pond.set(no_backoff().key_rate(Rate::new(1, HOUR))).await;
        pond.send_batch(Q, ["a", "b", "c"].map(|body| keyed("k", body))).await.unwrap();
        pond.fail(&pond.take().await, Nack::new()).await;
        assert!(pond.take_all().await.is_empty());
        let text = export(&pond).await;
        pond.reset(Options::new()).await;
        import(&pond, text.lines()).await.unwrap();
        pond.set(SettingsChange::new().key_rate(Limit::Unlimited)).await;
        assert_eq!(pond.drain().await, ["a", "b", "c"]);
    }

    async fn what_fell_due_before_its_import_is_delivered(pond) {
        pond.set(no_backoff()).await;
        let start = r#"{"message":{"queue":"jobs","body":"","created_at":"#;
        let past = r#""2020-01-01T00:00:00Z""#;
        let due = format!(r#"{start}{past},"id":"due","state":"scheduled","deliver_at":{past}}}}}"#);
        let lease = format!(r#""attempt":1,"lease_expires_at":{past},"leased":{{"at":{past},"length":1,"extensions":0}}"#);
        let lapsed = format!(r#"{start}{past},"id":"lapsed","state":"leased",{lease}}}}}"#);
        import(&pond, [&*due, &lapsed]).await.unwrap();
        assert_eq!(pond.take().await.attempt + pond.take().await.attempt, 3);
        let odd = format!(r#"{start}{past},"id":"x","state":"leased"}}}}"#);
        refused(import(&pond, [&*odd]).await, ErrorCode::InvalidRequest, "`leased` is missing");
    }

    async fn an_import_does_not_pass_over_what_differs(pond) {
        fill(&pond).await;
        let text = export(&pond).await;
        for (old, new, naming) in [("yyy", "zzz", "offset 1"), (r#"\"string\""#, r#"\"array\""#, "version 1"), (r#"{"version":2}"#, r#"{"version":99}"#, "upgrade")] {
            refused(import(&pond, text.replace(old, new).lines()).await, ErrorCode::InvalidRequest, naming);
        }
        assert_eq!(export(&pond).await, text);
    }

    async fn unread_events_past_their_time_are_kept_all_through_an_import(pond) {
        pond.publish_batch("t", ["read", "unread", "also unread"]).await.unwrap();
        pond.seek("t", "away", Seek::Offset(1)).await.unwrap();
        pond.configure_topic("t", RetentionChange::new().retain_for(BRIEF)).await.unwrap();
        pond.let_pass(BRIEF).await;
        let text = export(&pond).await;

        pond.reset(Options::new()).await;
        let last_event = text.lines().position(|line| line.contains("also unread")).unwrap();
        import(&pond, text.lines().take(last_event + 1)).await.unwrap();
        let topic = pond.topic("t").await.unwrap();
        assert_eq!((topic.start_offset, topic.groups.len()), (1, 1));
        import(&pond, text.lines().skip(last_event + 1)).await.unwrap();
        let polled = pond.poll("t", "away", Poll::new()).await.unwrap();
        assert_eq!((polled.skipped, polled.messages.len()), (0, 2));
    }

    async fn an_event_from_the_future_stops_neither_seeks_nor_retention(pond) {
        pond.configure_topic("t", RetentionChange::new()).await.unwrap();
        let ahead = r#"{"event":{"topic":"t","offset":0,"created_at":"2090-01-01T00:00:00Z","body":""}}"#;
        import(&pond, [ahead]).await.unwrap();
        for body in ["first", "second"] {
            pond.let_pass(BRIEF).await;
            pond.publish("t", body).await.unwrap();
        }
        pond.restart().await;
        let second = pond.read("t", Seek::Offset(2), Poll::new()).await.unwrap().messages.remove(0);
        assert_eq!(pond.seek("t", "g", Seek::Time(second.created_at)).await.unwrap().cursor, 2);
        pond.configure_topic("t", RetentionChange::new().retain_for(BRIEF)).await.unwrap();
        pond.let_pass(BRIEF).await;
        assert_eq!(pond.topic("t").await.unwrap().start_offset, 2);
    }

    async fn an_import_removes_nothing_that_was_there(pond) {
        pond.set(SettingsChange::new().keep_finished(FOREVER)).await;
        let dead = pond.put_dead("dead", "boom").await;
        let canceled = pond.put("canceled").await;
        pond.cancel(Q, [&canceled]).await.unwrap();
        pond.publish_batch("t", ["first", "second"]).await.unwrap();
        pond.let_pass(BRIEF).await;

        let queue = r#"{"queue":{"name":"jobs","paused":false,"settings":{"lease":"1h","keep_dead":"1ms","keep_finished":0}}}"#;
        let topic = |start| format!(r#"{{"topic":{{"name":"t","retention":{{"retain_for":"1ms","retain_bytes":1}},"start_offset":{start}}}}}"#);
        refused(import(&pond, [&*topic(5)]).await, ErrorCode::InvalidRequest, "a different topic");
        import(&pond, [queue, &topic(0)]).await.unwrap();
        assert_eq!(pond.queue(Q).await.unwrap().settings.lease, HOUR.into());
        assert_eq!(pond.message(Q, &dead).await.unwrap().body, b"dead");
        assert_eq!(pond.message(Q, &canceled).await.unwrap().body, b"canceled");
        assert_eq!(pond.read("t", Seek::Start, Poll::new()).await.unwrap().messages.len(), 2);
    }

    async fn a_commit_with_a_token_is_made_once_and_gets_the_same_answer_again(pond) {
        pond.put(NewMessage::new("first").id("known")).await;
        let job = pond.take().await;
        let sends = ["a".into(), NewMessage::new("").id("known"), NewMessage::new("b").delay(HOUR).id("b")];
        let commit = Commit::new().ack(Q, &job.receipt).send("zebra", "z").send_batch(Q, sends).idempotency_key(Some("t".into()));
        let (first, second) = tokio::join!(pond.commit(commit.clone()), pond.commit(commit.clone()));
        assert_eq!((&first, first.as_ref().unwrap().len()), (&second, 4));
        assert_eq!(pond.drain().await, ["a"]);
        pond.restart().await;
        assert_eq!(pond.commit(commit).await, first);
        assert_eq!(pond.counts().await, [1, 0, 0, 0]);
        let names: Vec<_> = pond.queues(None, 10).await.unwrap().items.into_iter().map(|queue| (queue.name, queue.counts.ready)).collect();
        assert_eq!(names, [(Q.into(), 0), ("zebra".into(), 1)]);
        let other = Commit::new().send(Q, "other").idempotency_key(Some("t".into()));
        refused(pond.commit(other).await, ErrorCode::IdempotencyMismatch, "another request");
    }
}
