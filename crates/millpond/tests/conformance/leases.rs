//! Attempts, receipts and what ends them.

use std::collections::HashSet;

use millpond::*;

use crate::conformance;
use crate::fixture::*;

/// Tries a receipt in every way, expecting `outcome` each time and no change to the message.
async fn assert_stale(pond: &Broker, job: &Delivery, outcome: Outcome) {
    let read = async || {
        let mut message = pond.message(Q, &job.id).await;
        if let Ok(message) = &mut message {
            // `waiting` says how long ago things happened, so it differs from read to read.
            message.waiting = None;
        }
        message
    };
    let before = read().await;
    let receipt = [&job.receipt];
    let outcomes = [
        pond.ack(Q, receipt).await.unwrap(),
        pond.nack(Q, receipt, Nack::new().dead()).await.unwrap(),
        pond.extend(Q, receipt, Some(HOUR.into())).await.unwrap(),
        pond.release(Q, receipt, ZERO).await.unwrap(),
    ];
    assert_eq!(outcomes.concat(), [outcome; 4]);
    assert_eq!(read().await, before);
}

conformance! {
    async fn an_acked_message_is_gone_for_good(pond) {
        pond.put("job").await;
        let job = pond.take().await;
        let twice = pond.ack(Q, [&job.receipt, &job.receipt]).await.unwrap();
        assert_eq!(twice, [Outcome::Ok, Outcome::Gone]);
        pond.restart().await;
        assert_eq!(pond.counts().await, [0; 4]);

        pond.put("takes its place").await;
        let successor = pond.take().await;
        assert_stale(&pond, &job, Outcome::Gone).await;
        assert_eq!(pond.ack("other", [&successor.receipt]).await.unwrap(), [Outcome::Gone]);
        pond.finish(&successor).await;
    }

    async fn a_stale_worker_changes_nothing(pond) {
        pond.set(no_backoff()).await;
        let id = pond.put("job").await;
        let stale = pond.take_with(Receive::new().worker("same").lease(BRIEF)).await;
        pond.let_pass(BRIEF).await;
        assert_stale(&pond, &stale, Outcome::LeaseLost).await;

        let second = pond.take_with(Receive::new().worker("same").lease(HOUR)).await;
        assert_eq!((second.attempt, second.last_error.as_deref()), (2, Some("lease expired")));
        assert_stale(&pond, &stale, Outcome::LeaseLost).await;
        pond.restart().await;
        assert_stale(&pond, &stale, Outcome::LeaseLost).await;

        pond.fail(&second, Nack::new().dead()).await;
        assert_eq!(pond.redrive(Q, Redrive::Ids(vec![id])).await.unwrap(), 1);
        let third = pond.take_with(Receive::new().worker("same").lease(HOUR)).await;
        assert_eq!(third.attempt, 1);
        assert_stale(&pond, &stale, Outcome::LeaseLost).await;
        assert_stale(&pond, &second, Outcome::LeaseLost).await;
        pond.finish(&third).await;
    }

    async fn an_ack_that_races_expiry_wins_or_loses_but_not_both(pond) {
        pond.set(no_backoff().max_attempts(Limit::Unlimited)).await;
        pond.send_batch(Q, vec!["job"; 200]).await.unwrap();
        let mut receipts = HashSet::new();
        let mut acked = HashSet::new();
        // The lease shrinks after a win and grows after a loss, so the race stays close on a
        // machine of any speed.
        let mut lease_millis = 1;
        for round in 0u64.. {
            let lease = std::time::Duration::from_millis(lease_millis);
            let job = pond.take_with(Receive::new().lease(lease)).await;
            assert!(receipts.insert(job.receipt.clone()) && !acked.contains(&job.id));
            // The sleep varies, so that the ack lands on either side of the deadline.
            tokio::time::sleep(lease.mul_f64((round % 4) as f64 / 4.0)).await;
            match pond.ack(Q, [&job.receipt]).await.unwrap()[0] {
                Outcome::Ok => {
                    assert!(acked.insert(job.message.id));
                    lease_millis = (lease_millis - 1).max(1);
                }
                outcome => {
                    assert_eq!(outcome, Outcome::LeaseLost);
                    lease_millis += 1;
                }
            }
            if acked.len() == 200 {
                break;
            }
        }
        assert_eq!(pond.counts().await, [0; 4]);
    }

    async fn a_lease_outlives_a_restart(pond) {
        pond.put("job").await;
        let job = pond.take_with(Receive::new().lease(HOUR)).await;
        pond.restart().await;
        assert_eq!(pond.take_all().await, []);
        assert_eq!(without_story(&pond.job(&job.id).await), without_story(&job));
        pond.finish(&job).await;
    }

    async fn a_failed_message_rejoins_at_the_back_and_a_released_one_keeps_its_place(pond) {
        pond.set(no_backoff()).await;
        pond.send_batch(Q, ["failed", "released", "put off", "waiting"]).await.unwrap();
        let jobs = pond.receive(Q, Receive::new().max(3)).await.unwrap();
        pond.fail(&jobs[0], Nack::new().error("boom")).await;
        pond.release(Q, [&jobs[1].receipt], ZERO).await.unwrap();
        pond.release(Q, [&jobs[2].receipt], HOUR).await.unwrap();
        pond.restart().await;

        let again = pond.take_all().await;
        assert_eq!(bodies(&again), ["released", "waiting", "failed"]);
        assert_eq!(again.iter().map(|job| job.attempt).collect::<Vec<_>>(), [1, 1, 2]);
        assert_eq!(again[2].last_error.as_deref(), Some("boom"));
        let put_off = pond.message(Q, &jobs[2].id).await.unwrap();
        assert_eq!((put_off.state, put_off.attempt), (State::Scheduled, 0));
    }

    async fn a_release_is_remembered_although_it_is_no_attempt(pond) {
        pond.put("job").await;
        let job = pond.take().await;
        assert!(!job.was_released);
        pond.release(Q, [job.receipt], ZERO).await.unwrap();
        pond.restart().await;
        let again = pond.owner().receive(Q, Receive::new()).await.unwrap().remove(0);
        assert_eq!((again.attempt, again.was_released), (1, true));
    }

    async fn a_nack_waits_for_the_backoff_unless_it_gives_a_delay(pond) {
        pond.set(SettingsChange::new().backoff(HOUR, HOUR)).await;
        pond.send_batch(Q, ["backs off", "at once"]).await.unwrap();
        let jobs = pond.take_all().await;
        pond.fail(&jobs[0], Nack::new().error("é".repeat(5000))).await;
        pond.fail(&jobs[1], Nack::new().delay(ZERO)).await;
        assert_eq!(bodies(&pond.take_all().await), ["at once"]);
        let waiting = pond.message(Q, &jobs[0].id).await.unwrap();
        assert!(waiting.deliver_at >= Some(jobs[0].leased_at.unwrap() + HOUR));
        assert_eq!(waiting.last_error, Some(format!("{0} ... {0}", "é".repeat(1022))));
    }

    async fn the_last_attempt_ends_in_death_with_its_error(pond) {
        pond.set(no_backoff().max_attempts(3)).await;
        let id = pond.put("kills its worker").await;
        for attempt in 1..=3 {
            assert_eq!(pond.take_with(Receive::new().lease(BRIEF)).await.attempt, attempt);
            pond.restart().await;
        }
        pond.let_pass(BRIEF).await;
        let dead = pond.message(Q, &id).await.unwrap();
        assert_eq!((dead.state, dead.last_error.as_deref()), (State::Dead, Some("lease expired")));
        assert!(dead.finished_at.is_some());
        assert_eq!(pond.take_all().await, []);
    }

    async fn a_nack_can_overrule_the_attempt_limit(pond) {
        pond.put(NewMessage::new("job").max_attempts(1)).await;
        pond.fail(&pond.take().await, Nack::new().retry_past_limit().delay(ZERO)).await;
        let job = pond.take().await;
        assert_eq!((job.attempt, job.max_attempts), (2, 1.into()));
        pond.fail(&job, Nack::new()).await;
        assert_eq!(pond.counts().await, [0, 0, 0, 1]);
    }

    async fn extending_moves_the_deadline_but_not_past_the_timeout(pond) {
        pond.set(no_backoff().timeout(2 * HOUR)).await;
        let id = pond.put("job").await;
        let job = pond.take().await;
        pond.extend(Q, [&job.receipt], Some(HOUR.into())).await.unwrap();
        let extended = pond.message(Q, &id).await.unwrap();
        assert!(extended.lease_expires_at >= Some(job.leased_at.unwrap() + HOUR));

        pond.extend(Q, [&job.receipt], Some(Limit::Unlimited)).await.unwrap();
        let capped = pond.message(Q, &id).await.unwrap();
        assert_eq!((capped.lease_expires_at, capped.extensions), (Some(job.leased_at.unwrap() + 2 * HOUR), 2));

        pond.set(SettingsChange::new().timeout(BRIEF)).await;
        while pond.extend(Q, [&job.receipt], None).await.unwrap() == [Outcome::Ok] {}
        assert_eq!(pond.take().await.last_error.as_deref(), Some("timed out"));
    }

    async fn a_message_that_outlives_its_ttl_is_dead_until_redriven(pond) {
        pond.put(NewMessage::new("ready").ttl(BRIEF)).await;
        pond.put(NewMessage::new("scheduled").ttl(BRIEF).delay(BRIEF / 2)).await;
        pond.put(NewMessage::new("fresh").ttl(HOUR)).await;
        pond.let_pass(BRIEF).await;
        assert_eq!(bodies(&pond.take_all().await), ["fresh"]);
        let errors = pond.errors(Q).await.unwrap();
        assert_eq!((&*errors[0].error, errors[0].count), ("expired", 2));
        pond.redrive(Q, Redrive::All).await.unwrap();
        assert_eq!(bodies(&pond.take_all().await), ["ready", "scheduled"]);
    }

    async fn an_extension_with_no_limit_has_no_end(pond) {
        let id = pond.put("job").await;
        let receipt = pond.take().await.receipt;
        pond.extend(Q, [&receipt, &receipt], Some(Limit::Unlimited)).await.unwrap();
        pond.let_upkeep_run().await;
        let running = pond.message(Q, &id).await.unwrap();
        assert_eq!((running.state, running.lease_expires_at, running.extensions), (State::Leased, None, 2));
    }

    async fn a_message_that_would_expire_before_it_falls_due_is_refused(pond) {
        let job = NewMessage::new("job").ttl(HOUR);
        let from_now = |wait| Timestamp::from(std::time::SystemTime::now() + wait);
        for never in [job.clone().delay(HOUR), job.clone().deliver_at(from_now(2 * HOUR))] {
            let sent = pond.send_batch(Q, [job.clone(), never]).await;
            refused(sent.clone(), ErrorCode::InvalidRequest, "2 of 2: the message could never run");
            refused(sent, ErrorCode::InvalidRequest, "its `ttl` of 1h counts");
        }
        let plan = NewSchedule::new(Timing::cron("@daily"), Q, job.clone().delay(3 * HOUR));
        refused(pond.set_schedule("s", plan).await, ErrorCode::InvalidRequest, "could never run");
        pond.put(job.clone().delay(HOUR - BRIEF)).await;
        pond.put(job.clone().deliver_at(from_now(HOUR / 2))).await;
        pond.put(job.deliver_at(Timestamp::default())).await;
        assert_eq!(pond.counts().await, [2, 1, 0, 0]);
    }

    async fn an_id_settles_whichever_lease_there_is_and_finishes_a_lapsed_one(pond) {
        pond.set(no_backoff()).await;
        let id = pond.put("job").await;
        let by_id = || Claims::Ids(vec![id.clone()]);
        assert_eq!(pond.ack(Q, by_id()).await.unwrap(), [Outcome::LeaseLost]);
        pond.take().await;
        assert_eq!(pond.extend(Q, by_id(), None).await.unwrap(), [Outcome::Ok]);
        assert_eq!(pond.nack(Q, by_id(), Nack::new()).await.unwrap(), [Outcome::Ok]);
        assert_eq!(pond.ack(Q, by_id()).await.unwrap(), [Outcome::LeaseLost]);

        pond.take_with(Receive::new().lease(BRIEF)).await;
        pond.let_pass(BRIEF).await;
        pond.restart().await;
        assert_eq!(pond.nack(Q, by_id(), Nack::new()).await.unwrap(), [Outcome::LeaseLost]);
        assert_eq!(pond.ack(Q, by_id()).await.unwrap(), [Outcome::Ok]);
        assert_eq!(pond.ack(Q, by_id()).await.unwrap(), [Outcome::Gone]);
    }

    async fn what_is_not_a_receipt_is_refused_and_spoils_nothing(pond) {
        pond.put("job").await;
        let job = pond.take().await;
        refused(pond.ack(Q, [&job.receipt, &job.id]).await, ErrorCode::InvalidRequest, "not a receipt");
        refused(pond.receive(Q, Receive::new().max(0)).await, ErrorCode::InvalidRequest, "max");
        pond.finish(&job).await;
    }
}
