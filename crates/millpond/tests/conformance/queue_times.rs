//! A queue's own `delay` and `ttl`.

use std::time::Duration;

use millpond::internals::*;
use millpond::*;
use millpond_core::export::Line;
use millpond_core::operations::Import;

use crate::conformance;
use crate::fixture::*;

fn ttl(length: impl Into<Limit<Duration>>) -> SettingsChange {
    SettingsChange::new().ttl(length)
}

/// Returns how long after its send a job expires.
async fn life_of(pond: &Fixture, id: &str) -> Option<Duration> {
    let job = pond.job(id).await;
    Some(job.expires_at?.since(job.created_at))
}

conformance! {
    async fn a_queues_delay_is_for_messages_that_have_none_of_their_own(pond) {
        pond.set(SettingsChange::new().delay(HOUR)).await;
        let waiting = pond.job(&pond.put("waits").await).await;
        assert_eq!(waiting.deliver_at, Some(waiting.created_at + HOUR));
        pond.put(NewMessage::new("no delay").delay(ZERO)).await;
        pond.put(NewMessage::new("a time").deliver_at(waiting.created_at)).await;
        assert_eq!(pond.drain().await, ["no delay", "a time"]);
        for doomed in [NewMessage::new(""), keyed("k", "").replace()] {
            refused(pond.send(Q, doomed.ttl(HOUR)).await, ErrorCode::InvalidRequest, "could never run");
        }
    }

    async fn a_new_ttl_counts_from_each_send_and_leaves_a_messages_own(pond) {
        pond.set(ttl(HOUR)).await;
        let own = pond.put(NewMessage::new("").ttl(HOUR).delay(HOUR / 2)).await;
        let mut ids = vec![pond.put(keyed("k", "leased")).await, pond.put(keyed("k", "held")).await];
        let leased = pond.take().await;
        ids.push(pond.put(NewMessage::new("scheduled").delay(HOUR / 2)).await);
        ids.extend(pond.send_batch(Q, vec![""; 1500]).await.unwrap().pop().map(|last| last.id));
        assert_eq!(life_of(&pond, &ids[0]).await, Some(HOUR));

        for length in [Some(3 * HOUR), Some(2 * HOUR), None] {
            pond.restart().await;
            pond.set(ttl(length.map_or(Limit::Unlimited, Limit::Finite))).await;
            for id in &ids {
                assert_eq!(life_of(&pond, id).await, length);
            }
            assert_eq!(life_of(&pond, &own).await, Some(HOUR));
        }
        pond.finish(&leased).await;
        assert_eq!(pond.counts().await, [2, 1501, 0, 0]);
    }

    async fn a_shorter_ttl_expires_what_is_older_and_a_first_one_counts_from_then(pond) {
        let id = pond.put("job").await;
        pond.set_clock(2);
        pond.set(ttl(3 * HOUR)).await;
        pond.set_clock(4);
        assert_eq!(pond.counts().await, [0, 1, 0, 0]);
        assert_eq!(pond.configure(Q, ttl(HOUR)).await.unwrap().counts.dead, 1);
        assert_eq!(pond.job(&id).await.last_error.as_deref(), Some("expired"));
    }

    async fn a_queues_ttl_ends_no_job_before_it_is_due_or_has_arrived(pond) {
        pond.set(ttl(HOUR).dead_letter_queue(Some("dead"))).await;
        let late = pond.put(NewMessage::new("").delay(5 * HOUR)).await;
        assert_eq!(life_of(&pond, &late).await, Some(6 * HOUR));
        let soon = pond.put(NewMessage::new("").delay(HOUR / 2)).await;
        pond.set(ttl(HOUR / 4)).await;
        assert_eq!(life_of(&pond, &soon).await, Some(HOUR / 2 + HOUR / 4));

        pond.configure("dead", ttl(2 * HOUR)).await.unwrap();
        pond.put_dead("letter", "boom").await;
        let letter = pond.receive("dead", Receive::new().wait(TEST_TIMEOUT)).await.unwrap().remove(0);
        assert!(letter.expires_at >= Some(letter.created_at + 2 * HOUR));
    }

    async fn setting_the_same_ttl_again_changes_no_message(pond) {
        pond.set(ttl(HOUR)).await;
        let id = pond.put("job").await;
        let job = pond.take().await;
        pond.release(Q, [&job.receipt], 2 * HOUR).await.unwrap();
        pond.set(ttl(HOUR)).await;
        assert_eq!(life_of(&pond, &id).await, Some(HOUR));
    }

    async fn messages_have_the_last_of_several_ttls_that_are_set_at_once(pond) {
        pond.set(ttl(HOUR)).await;
        let id = pond.send_batch(Q, vec![""; 300]).await.unwrap().remove(0).id;
        for _ in 0..10 {
            tokio::join!(pond.set(ttl(2 * HOUR)), pond.set(ttl(HOUR)));
            assert_eq!(life_of(&pond, &id).await, pond.queue(Q).await.unwrap().settings.ttl.finite());
        }
    }

    async fn an_imported_message_goes_on_following_its_queues_ttl(pond) {
        pond.set(ttl(HOUR)).await;
        let id = pond.owner().send(Q, NewMessage::new("job").dedupe_key("a")).await.unwrap().id;
        let (mut export, mut text) = (pond.owner().export(), Vec::new());
        while let Some(chunk) = export.next().await.unwrap() {
            text.extend(chunk);
        }
        let lines = str::from_utf8(&text).unwrap().lines().map(|line| Line::parse(line).unwrap());
        let messages: Vec<_> = lines.filter(|line| matches!(line, Line::Message(_))).collect();
        assert_eq!(messages.len(), 1);
        pond.purge(Q, Purge::All).await.unwrap();
        pond.call(Import::new(messages)).await.unwrap();
        pond.set(ttl(2 * HOUR)).await;
        assert_eq!(life_of(&pond, &id).await, Some(2 * HOUR));
    }
}
