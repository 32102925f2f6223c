//! Tests of the queue rules that depend on exact times.

use std::collections::BTreeSet;
use std::time::Duration;

use millpond_core::*;

use crate::pond::{Pond, QUEUE, secs};

const MILLI: Duration = Duration::from_millis(1);

fn no_backoff() -> SettingsChange {
    SettingsChange::new().backoff(secs(0), secs(0))
}

#[test]
fn a_receipt_works_until_the_last_millisecond_of_its_lease() {
    let mut pond = Pond::new(SettingsChange::new());
    pond.send("a");
    pond.send("b");
    let jobs = pond.receive_all();

    pond.now = pond.now + (secs(30) - MILLI);
    assert_eq!(pond.settle(&jobs[0], Settlement::ACK), Outcome::Ok);
    pond.now = pond.now + MILLI;
    assert_eq!(pond.settle(&jobs[1], Settlement::ACK), Outcome::LeaseLost);
}

#[test]
fn a_clock_that_steps_forward_and_back_revives_no_receipt() {
    let mut pond = Pond::new(SettingsChange::new());
    pond.commit(Commit::new().send_batch(QUEUE, vec!["job"; 5000])).unwrap();
    // There are more leases than one call catches up on, so the last is still marked as leased when
    // it is acked.
    let last = pond.receive_all().pop().unwrap();

    pond.now = pond.now + secs(3600);
    assert_eq!(pond.settle(&last, Settlement::ACK), Outcome::LeaseLost);
    pond.step_back(secs(3600));
    assert_eq!(pond.settle(&last, Settlement::ACK), Outcome::LeaseLost);
}

#[test]
fn a_clock_that_steps_back_keeps_the_order() {
    let mut pond = Pond::new(SettingsChange::new());
    pond.send("first");
    pond.step_back(secs(3600));
    pond.send("second");
    assert_eq!(
        [pond.receive().message.body, pond.receive().message.body],
        [&b"first"[..], b"second"]
    );
}

#[test]
fn a_job_that_heartbeats_runs_once_and_a_killed_one_returns_with_its_lease() {
    let mut pond = Pond::new(no_backoff().lease(secs(2)));
    pond.send("long");
    let killed = pond.send("killed");
    let long = pond.receive_all().remove(0);

    for second in 1..=20 {
        pond.advance(secs(1));
        assert_eq!(pond.settle(&long, Settlement::Extend(None, None)), Outcome::Ok);
        assert_eq!(pond.counts().ready, u64::from(second >= 2));
    }
    assert_eq!(pond.message(&long.id).unwrap().extensions, 20);
    assert_eq!(pond.settle(&long, Settlement::ACK), Outcome::Ok);
    let again = pond.receive();
    assert_eq!((&again.id, again.attempt), (&killed.id, 2));
    assert_eq!(again.last_error.as_deref(), Some("lease expired"));
}

#[test]
fn the_timeout_ends_a_hung_worker_that_still_heartbeats() {
    let mut pond = Pond::new(no_backoff().lease(secs(2)).timeout(secs(5)));
    pond.send("hung");
    let job = pond.receive();
    for second in 1..=5 {
        pond.advance(secs(1));
        let expected = if second < 5 { Outcome::Ok } else { Outcome::LeaseLost };
        assert_eq!(pond.settle(&job, Settlement::Extend(Some(Limit::Unlimited), None)), expected);
    }
    assert_eq!(pond.receive().last_error.as_deref(), Some("timed out"));
}

#[test]
fn a_lease_of_none_never_lapses() {
    let mut pond = Pond::new(SettingsChange::new().lease(Limit::Unlimited));
    pond.send("job");
    let job = pond.receive();
    assert_eq!((job.lease_expires_at, pond.machine.next_deadline()), (None, None));
    pond.advance(secs(10 * 365 * 86_400));
    assert_eq!(pond.settle(&job, Settlement::ACK), Outcome::Ok);
}

#[test]
fn the_backoff_doubles_until_the_attempts_run_out() {
    let mut pond = Pond::new(SettingsChange::new().max_attempts(5).backoff(secs(10), secs(50)));
    let id = pond.send("job").id;
    for (low, high) in [(10, 15), (17, 30), (35, 50), (43, 50)] {
        let job = pond.receive();
        pond.settle(&job, Settlement::Nack(Nack::new()));
        let wait = pond.message(&id).unwrap().deliver_at.unwrap().since(pond.now);
        assert!((secs(low)..=secs(high)).contains(&wait), "{wait:?}");
        pond.advance(wait - MILLI);
        assert_eq!(pond.counts().ready, 0);
        pond.advance(MILLI);
    }
    let job = pond.receive();
    pond.settle(&job, Settlement::Nack(Nack::new()));
    assert_eq!((job.attempt, pond.counts().dead), (5, 1));
}

#[test]
fn jobs_that_fail_together_do_not_return_together() {
    let mut pond = Pond::new(SettingsChange::new());
    pond.commit(Commit::new().send_batch(QUEUE, vec!["job"; 10_000])).unwrap();
    let receipts: Claims = pond.receive_all().into_iter().map(|job| job.receipt).into();
    let nack = Settlement::Nack(Nack::new());
    pond.run(|machine, cx| machine.settle(cx, QUEUE, &receipts, &nack)).unwrap();

    let times: Vec<_> = pond.messages(QUEUE).iter().map(|job| job.deliver_at.unwrap()).collect();
    assert!(times.chunk_by(|a, b| a == b).all(|same_millisecond| same_millisecond.len() < 100));
}

#[test]
fn a_million_jobs_due_at_once_are_promoted_in_small_steps_and_in_order() {
    let mut pond = Pond::new(SettingsChange::new());
    for batch in 0..100 {
        let job = |index| NewMessage::new(format!("{batch}.{index}")).delay(secs(60));
        pond.commit(Commit::new().send_batch(QUEUE, (0..10_000).map(job))).unwrap();
    }
    let other = NewMessage::new("other").delay(secs(60) + MILLI);
    pond.commit(Commit::new().send("other", other)).unwrap();

    pond.now = pond.now + secs(61);
    let before = pond.journal.all.len();
    assert_eq!(pond.receive().body, b"0.0");
    pond.run(|machine, cx| machine.tick(cx)).unwrap();
    assert!(pond.journal.all.len() - before < 2000);
    assert!(
        pond.machine.take_queues_to_wake().any(|queue| &*queue == "other"),
        "other queues get a turn"
    );

    pond.advance(secs(0));
    assert_eq!((pond.counts().ready, pond.receive().message.body), (999_999, b"0.1".into()));
}

#[test]
fn no_expired_message_is_delivered_however_many_expire_at_once() {
    let mut pond = Pond::new(SettingsChange::new());
    // The first message in the queue expires last, so catching up reaches it last.
    let expiring = (0..3000).map(|index| NewMessage::new("stale").ttl(secs(4000 - index)));
    pond.commit(Commit::new().send_batch(QUEUE, expiring)).unwrap();
    pond.send("fresh");
    pond.now = pond.now + secs(4000);
    assert_eq!(pond.receive().body, b"fresh");
    assert_eq!(pond.counts().dead, 3000);
}

#[test]
fn a_ttl_lets_a_running_attempt_finish_but_starts_no_other() {
    let mut pond = Pond::new(no_backoff());
    for _ in 0..3 {
        pond.send(NewMessage::new("job").ttl(secs(10)));
    }
    let jobs = pond.receive_all();
    pond.advance(secs(20));

    assert_eq!(pond.settle(&jobs[0], Settlement::ACK), Outcome::Ok);
    pond.settle(&jobs[1], Settlement::Nack(Nack::new()));
    pond.settle(&jobs[2], Settlement::Release(secs(0)));
    for job in &jobs[1..] {
        let dead = pond.message(&job.id).unwrap();
        assert_eq!((dead.state, dead.last_error.as_deref()), (State::Dead, Some("expired")));
    }
}

#[test]
fn a_finished_message_is_kept_then_remembered_then_forgotten() {
    let mut pond = Pond::new(
        SettingsChange::new().keep_last(0).keep_finished(secs(60)).dedupe_window(secs(600)),
    );
    let message = NewMessage::new("job").id("once");
    pond.send(message.clone());
    let job = pond.receive();
    pond.settle(&job, Settlement::ACK);

    pond.advance(secs(59));
    assert_eq!(pond.message("once").unwrap().state, State::Done);
    pond.advance(secs(1));
    assert_eq!(pond.message("once"), None);
    pond.advance(secs(539));
    let again = pond.send(message.clone());
    assert_eq!((again.duplicate, again.state), (true, State::Done));
    pond.advance(secs(1));
    assert!(!pond.send(message).duplicate);
}

#[test]
fn dead_messages_stay_until_keep_dead_is_over() {
    let mut pond = Pond::new(SettingsChange::new().max_attempts(1));
    pond.send("job");
    pond.receive();
    pond.advance(secs(30));
    pond.advance(secs(365 * 86_400));
    assert_eq!(pond.counts().dead, 1);
    pond.configure(SettingsChange::new().keep_dead(secs(86_400)));
    assert_eq!(pond.counts().dead, 0);
}

#[test]
fn a_receipt_whose_record_was_lost_is_not_issued_again() {
    let mut pond = Pond::new(SettingsChange::new());
    pond.send("job");
    let synced = pond.journal.clone();
    let mut receipts = BTreeSet::new();
    for _ in 0..100 {
        let lost = pond.receive();
        assert!(receipts.insert(lost.receipt.clone()));
        pond.journal = synced.clone();
        pond.restart();
        assert_eq!(pond.settle(&lost, Settlement::ACK), Outcome::LeaseLost);
    }
}

#[test]
fn generated_ids_are_uuids_of_version_7_in_the_order_of_sending() {
    let mut pond = Pond::new(SettingsChange::new());
    let sent = pond.commit(Commit::new().send_batch(QUEUE, vec!["job"; 5000])).unwrap();
    assert!(sent.is_sorted_by(|a, b| a.id < b.id));
    let id = uuid::Uuid::parse_str(&sent[0].id).unwrap();
    assert_eq!((id.get_version_num(), id.get_variant()), (7, uuid::Variant::RFC4122));
    assert_eq!(id.get_timestamp().unwrap().to_unix().0 * 1000, pond.now.unix_millis());
}

#[test]
fn only_attempts_that_ran_through_an_outage_get_a_moment_to_report() {
    let mut pond = Pond::new(no_backoff().lease(secs(4)));
    let before = pond.send("before").id;
    let after = pond.send("after").id;
    pond.receive();
    pond.now = pond.now + secs(6);
    pond.machine.note_outage(pond.now);
    assert_eq!(pond.receive().id, after);

    pond.advance(secs(4));
    assert_eq!(pond.receive().id, after);
    pond.advance(secs(1) - MILLI);
    assert_eq!(pond.receive_all(), []);
    pond.advance(MILLI);
    assert_eq!(pond.receive().id, before);
}

#[test]
fn after_the_clock_steps_back_a_rate_waits_for_its_per_and_says_so() {
    let rate = Rate::new(1, secs(60));
    for step in [secs(600), secs(365 * 86_400)] {
        for change in [SettingsChange::new().rate(rate), SettingsChange::new().key_rate(rate)] {
            let mut pond = Pond::new(change);
            let job = NewMessage::new("job").key("k");
            pond.send(job.clone());
            let second = pond.send(job);
            let first = pond.receive();
            pond.settle(&first, Settlement::ACK);
            pond.step_back(step);
            pond.restart();
            pond.run(|machine, cx| machine.tick(cx)).unwrap();
            assert_eq!(pond.machine.take_rates_warning().is_some(), step > secs(3600));

            pond.advance(secs(20));
            pond.restart();
            let why = pond.message(&second.id).unwrap().waiting.unwrap().detail;
            assert!(why.ends_with("in 40s"), "{why}");
            pond.advance(secs(40) - MILLI);
            assert_eq!(pond.receive_all(), []);
            pond.advance(MILLI);
            assert_eq!(pond.receive().id, second.id);
        }
    }
}

#[test]
fn an_id_that_was_finished_by_a_clock_far_ahead_swallows_nothing() {
    let mut pond = Pond::new(SettingsChange::new());
    let message = NewMessage::new("job").id("daily");
    pond.send(message.clone());
    let job = pond.receive();
    pond.settle(&job, Settlement::ACK);
    pond.step_back(secs(60));
    assert!(pond.send(message.clone()).duplicate);
    pond.step_back(secs(365 * 86_400));
    assert!(!pond.send(message).duplicate);
}
