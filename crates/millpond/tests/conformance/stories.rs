//! What a job remembers: results, progress and attempts; waiting for its end; and retrying it now.

use std::time::Duration;

use millpond::AttemptOutcome::*;
use millpond::*;

use crate::conformance;
use crate::fixture::*;
use crate::transfer::{export, import};

/// Returns the number, the outcome and the error of each of a job's attempts.
fn attempts(job: &Message) -> Vec<(u32, Option<AttemptOutcome>, Option<&str>)> {
    job.attempts().iter().map(|it| (it.attempt, it.outcome, it.error.as_deref())).collect()
}

fn text_of_size(bytes: usize) -> Json {
    Json::new(&"x".repeat(bytes - 2)).unwrap()
}

conformance! {
    async fn a_job_tells_every_attempt_and_its_result_after_a_restart_and_an_export(pond) {
        pond.set(no_backoff()).await;
        let id = pond.put("job").await;
        assert_eq!(pond.job(&id).await.attempts(), []);
        pond.fail(&pond.take_with(Receive::new().worker("first")).await, Nack::new().error("boom")).await;
        pond.take_with(Receive::new().lease(BRIEF)).await;
        pond.release(Q, [pond.take().await.receipt], ZERO).await.unwrap();
        let last = pond.take_with(Receive::new().worker("last").lease(HOUR)).await;
        let extended = pond.report_progress(Q, [&last.receipt, &"0".repeat(last.receipt.len())], json("0.5")).await.unwrap();
        let extended: Vec<_> = extended.iter().map(|it| (it.outcome, it.remaining)).collect();
        assert_eq!(extended, [(Outcome::Ok, Some(HOUR.into())), (Outcome::Gone, None)]);
        pond.extend(Q, [&last.receipt], None).await.unwrap();
        let running = pond.job(&id).await;
        assert_eq!((running.progress(), running.result()), (Some(&json("0.5")), None));
        assert_eq!((attempts(&running)[2], running.attempts()[2].ended_at), ((3, None, None), None));

        // The digits and the escape are kept as they were written.
        let result = json(r#"{"big": 12345678901234567890123, "nul": "\u0000"}"#);
        assert_eq!(pond.ack_with(Q, [&last.receipt], result.clone()).await.unwrap(), [Outcome::Ok]);
        pond.restart().await;
        let done = pond.job(&id).await;
        assert_eq!((done.state, done.result()), (State::Done, Some(&result)));
        let told = [(1, Some(Failed), Some("boom")), (2, Some(Lapsed), Some("lease expired")), (3, Some(Done), None)];
        assert_eq!(attempts(&done), told);
        let [first, lapsed, third] = done.attempts() else { unreachable!() };
        assert_eq!([&first.worker, &lapsed.worker, &third.worker], [&Some("first".into()), &None, &Some("last".into())]);
        assert_eq!(lapsed.ended_at, Some(lapsed.started_at + BRIEF));
        assert_eq!((Some(third.started_at), third.ended_at), (last.leased_at, done.finished_at));

        let text = export(&pond).await;
        pond.reset(Options::new()).await;
        import(&pond, text.lines()).await.unwrap();
        assert_eq!((serde_json::json!(pond.job(&id).await), export(&pond).await), (serde_json::json!(done), text));
    }

    async fn a_story_keeps_the_first_attempt_and_the_last_nineteen(pond) {
        pond.set(no_backoff().max_attempts(Limit::Unlimited)).await;
        let id = pond.put("job").await;
        for _ in 0..25 {
            pond.fail(&pond.take().await, Nack::new()).await;
        }
        pond.restart().await;
        let numbers = async || pond.job(&id).await.attempts().iter().map(|it| it.attempt).collect::<Vec<_>>();
        assert_eq!(numbers().await, Vec::from_iter([1].into_iter().chain(7..=25)));
        pond.finish(&pond.take().await).await;
        assert_eq!(numbers().await, Vec::from_iter([1].into_iter().chain(8..=26)));
    }

    async fn a_late_settlement_takes_the_place_of_its_lapse_in_the_story(pond) {
        pond.set(SettingsChange::new().lease(BRIEF).backoff(HOUR, HOUR)).await;
        pond.send_batch(Q, ["acked", "nacked"]).await.unwrap();
        let jobs = pond.take_all().await;
        pond.let_pass(BRIEF).await;
        assert_eq!(attempts(&pond.job(&jobs[0].id).await), [(1, Some(Lapsed), Some("lease expired"))]);
        let late = |job: &Delivery| Claims::Late(vec![job.receipt.clone()]);
        pond.ack(Q, late(&jobs[0])).await.unwrap();
        pond.nack(Q, late(&jobs[1]), Nack::new().error("slow")).await.unwrap();
        assert_eq!(attempts(&pond.job(&jobs[0].id).await), [(1, Some(Done), None)]);
        assert_eq!(attempts(&pond.job(&jobs[1].id).await), [(1, Some(Failed), Some("slow"))]);
    }

    async fn a_job_can_have_its_own_timeout_and_backoff(pond) {
        pond.set(no_backoff()).await;
        let own = NewMessage::new("own").timeout(BRIEF).backoff(HOUR, HOUR);
        pond.send_batch(Q, ["before".into(), own, "after".into()]).await.unwrap();
        let jobs = pond.receive(Q, Receive::new().max(3).lease(HOUR)).await.unwrap();
        assert_eq!(jobs.iter().map(|job| job.timeout).collect::<Vec<_>>(), [None, Some(BRIEF), None]);
        pond.let_pass(BRIEF).await;
        pond.restart().await;
        let job = pond.job(&jobs[1].id).await;
        assert_eq!(attempts(&job), [(1, Some(TimedOut), Some("timed out"))]);
        assert_eq!(job.deliver_at, Some(jobs[1].leased_at.unwrap() + BRIEF + HOUR));
        assert_eq!(pond.counts().await, [1, 0, 2, 0]);
    }

    async fn a_result_or_a_progress_past_its_limit_changes_nothing(pond) {
        let id = pond.put("job").await;
        let receipt = pond.take().await.receipt;
        refused(pond.report_progress(Q, [&receipt], text_of_size(4097)).await, ErrorCode::TooLarge, "4096");
        refused(pond.ack_with(Q, [&receipt], text_of_size((1 << 20) + 1)).await, ErrorCode::TooLarge, "1048576");
        refused(pond.ack_with(Q, [&receipt; 65], text_of_size(1 << 20)).await, ErrorCode::TooLarge, "split the batch");
        pond.report_progress(Q, [&receipt], text_of_size(4096)).await.unwrap();
        let commit = Commit::new().ack_with(Q, receipt, text_of_size(1 << 20)).send("next", "");
        pond.commit(commit).await.unwrap();
        let job = pond.job(&id).await;
        assert_eq!((job.progress(), job.result()), (Some(&text_of_size(4096)), Some(&text_of_size(1 << 20))));
    }

    async fn waiters_learn_of_every_kind_of_end_even_if_the_queue_keeps_nothing(pond) {
        pond.set(SettingsChange::new().keep_last(0)).await;
        pond.send_batch(Q, ["done", "dead", "canceled", "purged"]).await.unwrap();
        let jobs = pond.take_all().await;
        for job in &jobs {
            assert_eq!(pond.wait_for(Q, &job.id, BRIEF).await.unwrap().state, State::Leased);
        }
        let waiters = [0, 0, 1, 2, 3].map(|index| {
            let (broker, id) = (pond.clone(), jobs[index].id.clone());
            tokio::spawn(async move { broker.wait_for(Q, &id, HOUR).await.map(|job| job.state).map_err(|it| it.code()) })
        });
        pond.let_pass(BRIEF).await;
        pond.finish(&jobs[0]).await;
        pond.fail(&jobs[1], Nack::new().dead()).await;
        pond.cancel(Q, [&jobs[2].id]).await.unwrap();
        pond.purge(Q, Purge::State(State::Leased)).await.unwrap();
        let ends = [Ok(State::Done), Ok(State::Done), Ok(State::Dead), Ok(State::Canceled), Err(ErrorCode::NotFound)];
        for (waiter, end) in waiters.into_iter().zip(ends) {
            assert_eq!(tokio::time::timeout(TEST_TIMEOUT, waiter).await.unwrap().unwrap(), end);
        }
        assert_eq!(attempts(&pond.job(&jobs[2].id).await), [(1, Some(Canceled), None)]);
        refused(pond.wait_for(Q, "unknown", HOUR).await, ErrorCode::NotFound, "unknown");
        refused(pond.wait_for(Q, "x", HOUR + Duration::from_secs(1)).await, ErrorCode::InvalidRequest, "`wait`");
    }

    async fn a_waiter_learns_that_its_jobs_queue_is_deleted(pond) {
        let (broker, id) = (pond.clone(), pond.put("job").await);
        let waiter = tokio::spawn(async move { broker.wait_for(Q, &id, HOUR).await });
        pond.let_pass(BRIEF).await;
        pond.delete_queue(Q).await.unwrap();
        refused(tokio::time::timeout(TEST_TIMEOUT, waiter).await.unwrap().unwrap(), ErrorCode::NotFound, Q);
    }

    async fn a_retry_makes_a_scheduled_or_dead_job_ready_with_its_story(pond) {
        pond.set(SettingsChange::new().backoff(HOUR, HOUR).max_attempts(2)).await;
        let id = pond.put(NewMessage::new("job").delay(HOUR)).await;
        for (attempt, state) in [(1, State::Scheduled), (2, State::Dead)] {
            assert_eq!(pond.retry(Q, &id).await.unwrap().state, State::Ready);
            refused(pond.retry(Q, &id).await, ErrorCode::InUse, "is ready");
            let job = pond.take().await;
            assert_eq!((&job.id, job.attempt), (&id, attempt));
            pond.fail(&job, Nack::new().error("boom")).await;
            assert_eq!(pond.job(&id).await.state, state);
        }
        assert_eq!(pond.retry(Q, &id).await.unwrap().attempts().len(), 2);
        pond.finish(&pond.take().await).await;
        assert_eq!(attempts(&pond.job(&id).await)[1..], [(2, Some(Failed), Some("boom")), (1, Some(Done), None)]);
        refused(pond.retry(Q, &id).await, ErrorCode::InUse, "is done");
        refused(pond.retry(Q, "unknown").await, ErrorCode::NotFound, "unknown");
    }

    async fn a_retry_voids_a_lapsed_receipt(pond) {
        pond.set(SettingsChange::new().lease(BRIEF).backoff(HOUR, HOUR)).await;
        let id = pond.put("job").await;
        let receipt = pond.take().await.receipt;
        pond.let_pass(BRIEF).await;
        pond.retry(Q, &id).await.unwrap();
        assert_eq!(pond.ack(Q, Claims::Late(vec![receipt])).await.unwrap(), [Outcome::LeaseLost]);
    }

    async fn a_worker_serves_several_queues_and_stores_results_and_progress(pond) {
        let mut sent = Vec::new();
        for (queue, body) in [("a", "1"), ("b", "2"), ("a", "3"), ("b", "0")] {
            sent.push((queue, pond.send(queue, body).await.unwrap().id));
        }
        let worker = Worker::new(&pond, "a").and_queue("b").concurrency(3).until_empty();
        let worked = worker.run_with_results(async |job| {
            let count: usize = job.json()?;
            job.report_progress(&count).await?;
            Ok(job.queue().repeat(if count == 0 { 1 << 20 } else { count }))
        });
        worked.await.unwrap();
        for ((queue, id), (progress, result)) in sent.iter().zip([("1", r#""a""#), ("2", r#""bb""#), ("3", r#""aaa""#)]) {
            let job = pond.message(queue, id).await.unwrap();
            assert_eq!((job.progress(), job.result()), (Some(&json(progress)), Some(&json(result))));
        }
        let too_large = pond.message("b", &sent[3].1).await.unwrap();
        assert_eq!(too_large.state, State::Dead);
        assert!(too_large.last_error.unwrap().contains("the result is 1048578 bytes"));
    }
}
