//! Which finished jobs stay readable, under `keep_last`, `keep_results` and `keep_finished`.

use millpond::*;

use crate::conformance;
use crate::fixture::*;

/// Runs a job with this id, and acks it with a result if the id begins with `r`.
async fn run(pond: &Fixture, id: &str) {
    pond.put(NewMessage::new("").id(id)).await;
    let result = json(if id.starts_with('r') { "1" } else { "null" });
    pond.ack_with(Q, [pond.take().await.receipt], result).await.unwrap();
}

async fn kept(pond: &Fixture) -> Vec<String> {
    let page = pond.messages(Q, Filter::new().limit(10_000)).await.unwrap();
    page.items.into_iter().map(|job| job.id).collect()
}

conformance! {
    async fn a_new_queue_keeps_its_last_thousand_jobs(pond) {
        let sent = pond.send_batch(Q, vec![""; 1200]).await.unwrap();
        pond.ack(Q, pond.take_all().await.into_iter().map(|job| job.receipt)).await.unwrap();
        pond.restart().await;
        assert!(kept(&pond).await.iter().eq(sent[200..].iter().map(|sent| &sent.id)));
        refused(pond.message(Q, &sent[199].id).await, ErrorCode::NotFound, "keep_last");
        for count in [10_001.into(), Limit::Unlimited] {
            refused(pond.configure(Q, SettingsChange::new().keep_last(count)).await, ErrorCode::InvalidRequest, "10000");
        }
    }

    async fn jobs_that_are_acked_together_and_alone_share_keep_last(pond) {
        pond.set(SettingsChange::new().keep_last(4).keep_results(ZERO)).await;
        let mut finished = Vec::new();
        for (count, result) in [(3, "null"), (1, "null"), (2, "1"), (2, "null"), (6, "null"), (1, "1")] {
            // The calls between two listings leave PostgreSQL to sort several batches out at once.
            for _ in 0..2 {
                finished.extend(pond.send_batch(Q, vec![""; count]).await.unwrap().into_iter().map(|sent| sent.id));
                pond.ack_with(Q, pond.take_all().await.into_iter().map(|job| job.receipt), json(result)).await.unwrap();
            }
            assert_eq!(kept(&pond).await, finished[finished.len() - 4..]);
        }
    }

    async fn a_job_that_is_acked_in_a_batch_keeps_all_that_it_had(pond) {
        let job = || NewMessage::new("body").header("h", "v").content_type("text/csv").priority(3).max_attempts(7).bundle("b");
        let sent = pond.send_batch(Q, [job(), job(), job()]).await.unwrap();
        let mut receipts = pond.take_all().await.into_iter().map(|job| job.receipt);
        pond.ack(Q, receipts.next()).await.unwrap();
        pond.ack(Q, receipts).await.unwrap();
        let exported = crate::transfer::export(&pond).await;
        let alone = pond.job(&sent[0].id).await;
        for Sent { id, .. } in &sent[1..] {
            assert!(exported.contains(&format!(r#""id":"{id}","state":"done""#)), "{exported}");
            let mut together = pond.job(id).await;
            assert_eq!(together.attempts()[0].started_at, alone.attempts()[0].started_at);
            (together.id, together.finished_at) = (alone.id.clone(), alone.finished_at);
            assert_eq!(without_story(&together), without_story(&alone));
        }
    }

    async fn a_finished_job_stays_while_any_setting_says_so(pond) {
        pond.set(SettingsChange::new().keep_last(2).keep_results(2 * HOUR).keep_finished(HOUR)).await;
        for id in ["p1", "r2", "p3", "r4", "p5"] {
            run(&pond, id).await;
        }
        pond.cancel(Q, [pond.put(NewMessage::new("").id("c6")).await]).await.unwrap();
        assert_eq!(kept(&pond).await, ["p1", "r2", "p3", "r4", "p5", "c6"]);
        pond.set(SettingsChange::new().keep_finished(ZERO)).await;
        pond.restart().await;
        assert_eq!(kept(&pond).await, ["r2", "r4", "p5", "c6"]);
        pond.set_clock(3);
        assert_eq!(kept(&pond).await, ["p5", "c6"]);
        pond.set_clock(7 * 24 + 1);
        assert_eq!(kept(&pond).await, [""; 0]);
    }

    async fn keeping_a_job_does_not_change_how_long_its_id_is_taken(pond) {
        pond.set(SettingsChange::new().keep_last(1).dedupe_window(HOUR)).await;
        for id in ["p1", "r2"] {
            run(&pond, id).await;
        }
        assert_eq!(kept(&pond).await, ["r2"]);
        assert!(pond.send(Q, NewMessage::new("").id("p1")).await.unwrap().duplicate);
        pond.set(SettingsChange::new().dedupe_window(ZERO)).await;
        assert!(!pond.send(Q, NewMessage::new("").id("r2")).await.unwrap().duplicate);
        let again = pond.job("r2").await;
        assert_eq!((again.result(), again.attempts()), (None, &[][..]));
    }

    async fn keep_last_keeps_sixteen_mebibytes_at_most(pond) {
        let sent = pond.send_batch(Q, vec![vec![b'x'; 1 << 20]; 20]).await.unwrap();
        pond.ack(Q, pond.take_all().await.into_iter().map(|job| job.receipt)).await.unwrap();
        assert!(kept(&pond).await.iter().eq(sent[5..].iter().map(|sent| &sent.id)));
    }
}
