//! Jobs that take the place of waiting ones, and schedules that must not overlap or run now.

use millpond::*;

use crate::conformance;
use crate::fixture::*;
use crate::transfer::{export, import};

fn index(body: &str) -> NewMessage {
    keyed("doc", body).replace()
}

async fn replaces(pond: &Fixture, message: NewMessage) -> bool {
    pond.send(Q, message).await.unwrap().replaced
}

conformance! {
    async fn the_latest_job_takes_the_place_of_the_waiting_one(pond) {
        pond.set(SettingsChange::new().max_messages(2)).await;
        let first = pond.send(Q, index("v1")).await.unwrap();
        pond.put("other").await;
        pond.restart().await;
        let later = pond.send_batch(Q, [index("v2"), index("v3")]).await.unwrap();
        assert_eq!([first.replaced, later[0].replaced, later[1].replaced], [false, true, true]);
        let old = pond.job(&first.id).await;
        assert_eq!((old.state, old.replaced_by()), (State::Canceled, Some(&*later[0].id)));

        let text = export(&pond).await;
        pond.reset(Options::new()).await;
        import(&pond, text.lines()).await.unwrap();
        assert!(replaces(&pond, index("v4")).await);
        assert_eq!(pond.drain().await, ["v4", "other"]);
    }

    async fn changes_during_a_run_give_exactly_one_more_run(pond) {
        pond.put(index("v1")).await;
        let running = pond.take().await;
        assert_eq!([replaces(&pond, index("v2")).await, replaces(&pond, index("v3")).await], [false, true]);
        assert_eq!(pond.take_all().await, []);
        pond.finish(&running).await;
        assert_eq!(pond.drain().await, ["v3"]);
    }

    async fn no_other_job_is_ever_replaced(pond) {
        pond.set(no_backoff().key_concurrency(Limit::Unlimited)).await;
        pond.put(index("failed")).await;
        let failed = pond.take().await;
        pond.put(index("released")).await;
        pond.release(Q, [pond.take().await.receipt], ZERO).await.unwrap();
        pond.fail(&failed, Nack::new()).await;
        let others = [keyed("doc", "plain"), index("member").bundle("b"), index("task").header("task", "t"), keyed("x", "key").replace()];
        for other in others.into_iter().chain([index("last").id("last")]) {
            assert!(!replaces(&pond, other).await);
        }
        let repeat = pond.send(Q, index("repeat").id("last")).await.unwrap();
        assert_eq!((repeat.duplicate, repeat.replaced, pond.counts().await), (true, false, [0, 7, 0, 0]));
        refused(pond.send(Q, NewMessage::new("").replace()).await, ErrorCode::InvalidRequest, "needs a `key`");
        refused(pond.send(Q, keyed("k", "").max_delay(HOUR)).await, ErrorCode::InvalidRequest, "`replace`");
    }

    async fn a_later_job_of_the_same_call_can_take_the_id_of_a_replaced_one(pond) {
        pond.put(index("v1").id("old")).await;
        let jobs = [index("v2").id("new"), index("v3"), keyed("a", "").id("old").bundle("b"), keyed("b", "").id("new").bundle("b")];
        pond.set(SettingsChange::new().max_messages(2)).await;
        refused(pond.send_batch(Q, jobs.clone()).await, ErrorCode::QueueFull, "2 more");
        pond.set(SettingsChange::new().max_messages(3)).await;
        assert!(pond.send_batch(Q, jobs).await.unwrap().iter().all(|sent| !sent.duplicate));
        assert_eq!(pond.bundle("b").await.unwrap().counts.waiting, 2);
    }

    async fn max_delay_counts_from_now_after_a_clock_that_was_ahead(pond) {
        let debounced = || index("").delay(9 * HOUR).max_delay(HOUR);
        pond.set_clock(100);
        pond.put(debounced()).await;
        pond.set_clock(0);
        let job = pond.job(&pond.put(debounced()).await).await;
        assert_eq!(job.deliver_at, Some(job.created_at + HOUR));
    }

    async fn max_delay_bounds_how_long_a_debounce_puts_a_job_off(pond) {
        let first = pond.put(index("v1").delay(HOUR).max_delay(3 * HOUR)).await;
        let first = pond.job(&first).await;
        for (delay, is_bounded) in [(2 * HOUR, false), (4 * HOUR, true), (9 * HOUR, true)] {
            pond.let_pass(BRIEF).await;
            let job = pond.job(&pond.put(index("later").delay(delay).max_delay(3 * HOUR)).await).await;
            let due = if is_bounded { first.created_at + 3 * HOUR } else { job.created_at + delay };
            assert_eq!((job.deliver_at, pond.counts().await), (Some(due), [1, 0, 0, 0]));
        }
        pond.put(index("overdue").delay(HOUR).max_delay(BRIEF)).await;
        assert_eq!(pond.drain().await, ["overdue"]);
    }

    async fn a_schedule_can_run_now_and_skip_runs_that_would_overlap(pond) {
        let nightly = |cron| NewSchedule::new(Timing::cron(cron), Q, NewMessage::new("run").timeout(HOUR)).overlap(Overlap::Skip);
        let before = pond.set_schedule("s", nightly("0 0 29 2 *")).await.unwrap();
        let after = pond.run_schedule("s").await.unwrap();
        assert_eq!((after.runs, &after.next_runs, after.overlap), (1, &before.next_runs, Overlap::Skip));
        pond.restart().await;
        let job = pond.take_with(Receive::new().lease(HOUR)).await;
        assert_eq!((&job.id, job.timeout), (&after.history[0].id, Some(HOUR)));
        refused(pond.run_schedule("s").await, ErrorCode::InUse, &job.id);

        pond.set_schedule("s", nightly("* * * * * *")).await.unwrap();
        let skipping = async {
            while pond.schedule("s").await.unwrap().skipped == 0 {
                pond.let_pass(BRIEF).await;
            }
        };
        tokio::time::timeout(TEST_TIMEOUT, skipping).await.unwrap();
        assert_eq!(pond.counts().await, [0, 0, 1, 0]);
        pond.fail(&job, Nack::new().dead()).await;
        assert_ne!(pond.take().await.id, job.id);
        refused(pond.run_schedule("unknown").await, ErrorCode::NotFound, "unknown");
        let in_bundle = NewSchedule::new(Timing::cron("@daily"), Q, NewMessage::new("").bundle("b"));
        refused(pond.set_schedule("s", in_bundle).await, ErrorCode::InvalidRequest, "`bundle`");
    }
}
