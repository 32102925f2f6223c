//! Deduplication keys, whose window counts from the first send.

use millpond::internals::*;
use millpond::*;

use crate::conformance;
use crate::fixture::*;

async fn send(pond: &Fixture, keys: &[&str]) -> Vec<Sent> {
    let messages = keys.iter().map(|key| NewMessage::new(*key).dedupe_key(*key));
    pond.owner().send_batch(Q, messages).await.unwrap()
}

conformance! {
    async fn a_repeat_gets_the_first_id_whatever_has_become_of_that_message(pond) {
        pond.set(SettingsChange::new().max_messages(2)).await;
        let sent = send(&pond, &["a", "b", "a"]).await;
        assert_eq!(Vec::from_iter(sent.iter().map(|it| it.duplicate)), [false, false, true]);
        assert_eq!(sent[2].id, sent[0].id);
        assert!(send(&pond, &["b"]).await[0].duplicate);
        assert_eq!(pond.drain().await, ["a", "b"]);

        pond.restart().await;
        let again = send(&pond, &["b", "c"]).await;
        assert_eq!((&again[0].id, again[0].duplicate), (&sent[1].id, true));
        assert_eq!(pond.take().await.id, again[1].id);
        assert_eq!(pond.counts().await, [0, 0, 1, 0]);
    }

    async fn a_key_is_free_after_its_window_or_a_purge_though_the_first_message_waits(pond) {
        pond.set(SettingsChange::new().dedupe_window(HOUR / 2)).await;
        let first = send(&pond, &["a"]).await.remove(0);
        pond.set_clock(1);
        let second = send(&pond, &["a"]).await.remove(0);
        assert!(!second.duplicate && second.id != first.id);
        assert_eq!(send(&pond, &["a"]).await[0].id, second.id);
        assert_eq!(pond.purge(Q, Purge::All).await.unwrap(), 2);
        assert!(!send(&pond, &["a"]).await[0].duplicate);
    }

    async fn the_ids_of_messages_with_such_keys_rise(pond) {
        let mut ids = Vec::new();
        for n in 0..100 {
            let sent = send(&pond, &[&format!("a{n}"), &format!("b{n}")]).await;
            ids.extend(sent.into_iter().map(|it| it.id));
        }
        assert!(ids.is_sorted_by(|a, b| a < b), "{ids:?}");
    }

    async fn a_key_goes_with_no_id(pond) {
        let both = NewMessage::new("").id("x").dedupe_key("a");
        refused(pond.owner().send(Q, both).await, ErrorCode::InvalidRequest, "takes no `id`");
    }
}
