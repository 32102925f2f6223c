//! Queues whose jobs move to a dead-letter queue when they have failed for good.

use millpond::*;

use crate::conformance;
use crate::fixture::*;

const DEAD: &str = "dead";

fn to(queue: &str) -> SettingsChange {
    no_backoff().dead_letter_queue(Some(queue))
}

async fn letter(pond: &Fixture) -> Delivery {
    pond.receive(DEAD, Receive::new().wait(TEST_TIMEOUT))
        .await
        .unwrap()
        .pop()
        .expect("no job has moved")
}

conformance! {
    async fn a_job_that_is_out_of_attempts_moves_with_its_story_whatever_the_targets_limits(pond) {
        pond.register_schema("nothing", "false").await.unwrap();
        pond.configure(DEAD, SettingsChange::new().max_messages(0).schema(Some("nothing@1")).max_attempts(7)).await.unwrap();
        pond.set(to(DEAD).keep_dead(ZERO)).await;
        let id = pond.put(keyed("k", "job").header("a", "\0").priority(3).max_attempts(2).ttl(HOUR)).await;
        pond.fail(&pond.take().await, Nack::new().error("first")).await;
        let lapsing = pond.take_with(Receive::new().lease(BRIEF)).await;
        assert_eq!(pond.ended(&id).await.state, State::Dead);

        let job = letter(&pond).await;
        assert_eq!((&job.id, &*job.body, job.key.as_deref(), job.priority), (&id, &b"job"[..], Some("k"), 3));
        assert_eq!((job.attempt, job.max_attempts, job.expires_at), (1, 7.into(), None));
        assert_eq!(job.headers, [("a".into(), "\0".into()), ("x-source-queue".into(), Q.into())].into());
        pond.restart().await;
        let moved = pond.message(DEAD, &id).await.unwrap();
        let errors: Vec<_> = moved.attempts().iter().map(|it| it.error.as_deref()).collect();
        assert_eq!(errors, [Some("first"), Some("lease expired"), None]);
        let trace = pond.ended(&id).await;
        assert_eq!((trace.state, trace.moved_to().map(|to| (&*to.queue, &to.id))), (State::Dead, Some((DEAD, &id))));
        assert_eq!((pond.counts().await, pond.redrive(Q, Redrive::All).await.unwrap()), ([0; 4], 0));
        assert_eq!(pond.ack(Q, Claims::Late(vec![lapsing.receipt])).await.unwrap(), [Outcome::Gone]);
    }

    async fn a_dead_letter_whose_id_is_taken_gets_a_new_one(pond) {
        pond.set(to(DEAD)).await;
        pond.send(DEAD, NewMessage::new("other").id("x").delay(HOUR)).await.unwrap();
        pond.put_dead(NewMessage::new("job").id("x"), "boom").await;
        let job = pond.receive(DEAD, Receive::new()).await.unwrap().remove(0);
        assert_eq!((&*job.body, job.last_error.as_deref()), (&b"job"[..], Some("boom")));
        assert_eq!(pond.job("x").await.moved_to().unwrap().id, job.id);
        assert_eq!(pond.message(DEAD, "x").await.unwrap().body, b"other");
        assert!(pond.send(Q, NewMessage::new("again").id("x")).await.unwrap().duplicate);
    }

    async fn a_commits_sends_go_before_the_job_that_it_makes_a_dead_letter(pond) {
        pond.set(to(DEAD)).await;
        pond.configure(DEAD, SettingsChange::new().max_messages(1)).await.unwrap();
        pond.put(NewMessage::new("job").id("x")).await;
        let commit = Commit::new().nack(Q, pond.take().await.receipt, Nack::new().dead());
        let sent = pond.commit(commit.send(DEAD, NewMessage::new("report").id("x"))).await.unwrap();
        assert!(!sent[0].duplicate);
        assert_eq!(bodies(&[letter(&pond).await, letter(&pond).await]), ["report", "job"]);
        assert_eq!(pond.counts().await, [0; 4]);
    }

    async fn a_job_stays_dead_if_it_expired_or_its_target_cannot_be_made(pond) {
        pond.set(to(DEAD)).await;
        pond.ended(&pond.put(NewMessage::new("expired").ttl(BRIEF)).await).await;
        refused(pond.queue(DEAD).await, ErrorCode::NotFound, DEAD);

        pond.reset(Options::new().max_queues(1)).await;
        pond.set(to(DEAD)).await;
        pond.put_dead("no room", "boom").await;
        assert_eq!(pond.counts().await, [0, 0, 0, 1]);
        refused(pond.queue(DEAD).await, ErrorCode::NotFound, DEAD);
    }

    async fn circles_of_dead_letter_queues_are_refused(pond) {
        pond.set(to("second")).await;
        pond.configure("second", to("third")).await.unwrap();
        for queue in [Q, "third"] {
            refused(pond.configure("third", to(queue)).await, ErrorCode::InvalidRequest, "come back");
        }
        pond.set(SettingsChange::new().dead_letter_queue(None)).await;
        pond.configure("third", to(Q)).await.unwrap();

        // Defaults that name a dead-letter queue also reach that queue, whose own jobs then stay.
        pond.reset(Options::new().defaults(to(DEAD))).await;
        pond.put_dead("job", "boom").await;
        pond.nack(DEAD, [letter(&pond).await.receipt], Nack::new().dead()).await.unwrap();
        assert_eq!(pond.queue(DEAD).await.unwrap().counts.dead, 1);
    }

    async fn a_dead_letter_is_dead_to_its_bundle_and_strands_no_follower(pond) {
        pond.set(to(DEAD)).await;
        let id = pond.put_dead(NewMessage::new("member").bundle("b"), "boom").await;
        let followers = [NewMessage::new("").id("strict").after("b"), NewMessage::new("any").after("b").after_any()];
        pond.send_batch(Q, followers).await.unwrap();
        pond.restart().await;
        assert_eq!(pond.drain().await, ["any"]);
        let job = letter(&pond).await;
        assert_eq!(pond.bundle("b").await.unwrap().counts.dead, 1);
        let detail = pond.job("strict").await.waiting.unwrap().detail;
        assert!(detail.contains(&format!("member {id} in queue dead is dead with \"boom\"")), "{detail}");

        // An ack there may only mean that the failure was logged, so it does not count as done.
        pond.ack(DEAD, [job.receipt]).await.unwrap();
        assert_eq!(pond.ended("strict").await.state, State::Dead);
        pond.retry(Q, "strict").await.unwrap();
        assert_eq!(pond.take().await.id, "strict");
    }
}
