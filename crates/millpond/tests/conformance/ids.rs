//! When an id or an idempotency key makes a send a duplicate, and when it does not.

use millpond::internals::*;
use millpond::*;

use crate::conformance;
use crate::fixture::*;

fn with_id_z(body: &str) -> NewMessage {
    NewMessage::new(body).id("Z")
}

async fn is_duplicate(pond: &Fixture, body: &str) -> bool {
    pond.send(Q, with_id_z(body)).await.unwrap().duplicate
}

conformance! {
    async fn cancelling_frees_an_id_at_once(pond) {
        for kept in [ZERO, HOUR] {
            pond.set(SettingsChange::new().keep_finished(kept)).await;
            pond.put(with_id_z("old").delay(HOUR)).await;
            assert_eq!(pond.cancel(Q, ["Z"]).await.unwrap(), 1);
            assert!(!is_duplicate(&pond, "new").await);
            pond.restart().await;
            assert_eq!(pond.drain().await, ["new"]);
            pond.purge(Q, Purge::All).await.unwrap();
        }
    }

    async fn a_kept_job_holds_its_id_for_the_dedupe_window_and_no_longer(pond) {
        pond.set(SettingsChange::new().keep_finished(HOUR).max_messages(1)).await;
        pond.put(with_id_z("old")).await;
        pond.drain().await;
        assert!(is_duplicate(&pond, "new").await);
        pond.set(SettingsChange::new().dedupe_window(ZERO)).await;
        pond.put("fills the queue").await;
        refused(pond.send(Q, with_id_z("new")).await, ErrorCode::QueueFull, "max_messages");
        pond.drain().await;
        let twice = pond.send_batch(Q, [with_id_z("new"), with_id_z("newer")]).await.unwrap();
        assert_eq!((twice[0].duplicate, twice[1].duplicate), (false, true));
        assert_eq!(pond.drain().await, ["new"]);
    }

    async fn a_generated_id_is_free_once_its_job_is_done_though_the_job_is_kept(pond) {
        for count in [1, 2] {
            let id = pond.send_batch(Q, vec!["old"; count]).await.unwrap().remove(0).id;
            pond.ack(Q, pond.take_all().await.into_iter().map(|job| job.receipt)).await.unwrap();
            assert!(!pond.send(Q, NewMessage::new("new").id(&id)).await.unwrap().duplicate);
            assert_eq!(crate::transfer::export(&pond).await.matches(&id).count(), 1);
            assert_eq!(pond.drain().await, ["new"]);
            assert_eq!(pond.job(&id).await.body, b"new");
        }
    }

    async fn a_dead_job_gives_up_its_id_and_stays_under_a_new_one(pond) {
        pond.put_dead(with_id_z("old").key("k").header("a", "b"), "boom").await;
        let old = pond.message(Q, "Z").await.unwrap();
        assert!(is_duplicate(&pond, "new").await);
        pond.set(SettingsChange::new().dedupe_window(ZERO)).await;
        assert!(!is_duplicate(&pond, "new").await);
        pond.restart().await;

        let mut dead = pond.messages(Q, Filter::new().state(State::Dead)).await.unwrap().items.remove(0);
        let by_id = pond.job(&dead.id).await;
        assert_eq!((without_story(&by_id), by_id.attempts()), (without_story(&dead), old.attempts()));
        let new_id = std::mem::replace(&mut dead.id, "Z".into());
        assert_eq!((new_id.len(), without_story(&dead)), (36, without_story(&old)));
        assert_eq!(pond.redrive(Q, Redrive::Ids(vec![new_id.clone()])).await.unwrap(), 1);
        let ids: Vec<_> = pond.take_all().await.into_iter().map(|job| job.message.id).collect();
        assert_eq!(ids, ["Z", &new_id]);
    }

    async fn by_chronoqueues_rule_a_kept_job_holds_its_id(pond) {
        pond.set(SettingsChange::new().dedupe_window(ZERO).keep_finished(HOUR)).await;
        let again = async || {
            let commit = Commit::new().send(Q, with_id_z("new")).deduping_kept_ids();
            let sent = pond.owner().commit(commit).await.unwrap().remove(0);
            (sent.duplicate, sent.state)
        };
        pond.put_dead(with_id_z("old"), "boom").await;
        assert_eq!(again().await, (true, State::Dead));
        pond.cancel(Q, ["Z"]).await.unwrap();
        assert_eq!(again().await, (true, State::Canceled));
    }

    async fn a_token_that_came_with_another_request_is_refused(pond) {
        let commit = |queue, message| Commit::new().send(queue, message).idempotency_key(Some("order-42".into()));
        let first = pond.commit(commit(Q, with_id_z("receipt"))).await.unwrap();
        pond.restart().await;
        let others = [
            commit("ship", with_id_z("receipt")),
            commit(Q, with_id_z("ship it")),
            commit(Q, with_id_z("receipt").id("Y")),
            commit(Q, with_id_z("receipt").delay(HOUR)),
            commit(Q, with_id_z("receipt").header("a", "b")),
        ];
        for other in others {
            refused(pond.commit(other).await, ErrorCode::IdempotencyMismatch, "Idempotency-Key");
        }
        assert_eq!(pond.commit(commit(Q, with_id_z("receipt"))).await.unwrap(), first);
        assert_eq!(pond.counts().await, [0, 1, 0, 0]);
        refused(pond.queue("ship").await, ErrorCode::NotFound, "ship");
    }
}
