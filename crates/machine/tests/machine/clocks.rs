//! Tests of leases, waits and retentions that began by a clock that was ahead.

use std::time::Duration;

use millpond_core::*;

use crate::pond::{Pond, QUEUE, secs};

const MILLI: Duration = Duration::from_millis(1);
const YEAR: Duration = Duration::from_hours(365 * 24);

/// Steps the clock back, and lets the timer act on that.
fn put_right(pond: &mut Pond, step: Duration) {
    pond.step_back(step);
    assert!(pond.machine.has_clock_stepped_back(pond.now));
    pond.run(|machine, cx| machine.tick(cx)).unwrap();
    pond.advance(secs(0));
}

#[test]
fn waits_begin_again_in_their_order_through_compaction_and_restarts() {
    for step in [secs(600), YEAR] {
        let mut pond = Pond::new(SettingsChange::new());
        let delayed = |_| {
            pond.advance(MILLI);
            pond.send(NewMessage::new("job").delay(secs(60))).id
        };
        let ids: Vec<_> = (0..1500).map(delayed).collect();
        for _ in 0..10 {
            pond.compact(true);
        }
        pond.restart();
        put_right(&mut pond, step);
        assert_eq!(pond.machine.take_waits_warning().is_some(), step == YEAR);

        pond.advance(secs(60) - MILLI);
        pond.restart();
        assert_eq!(pond.receive_all(), []);
        pond.advance(MILLI);
        assert!(pond.receive_all().iter().map(|job| &job.id).eq(&ids));
    }
}

#[test]
fn a_given_time_and_a_wait_from_before_the_clock_was_ahead_stay_as_they_are() {
    let mut pond = Pond::new(SettingsChange::new());
    let due = pond.now + 2 * YEAR;
    let early = pond.send(NewMessage::new("").delay(2 * YEAR));
    pond.advance(YEAR);
    let given = pond.send(NewMessage::new("").deliver_at(due));
    pond.send(NewMessage::new("").delay(secs(1)));
    put_right(&mut pond, YEAR);
    assert_eq!([early, given].map(|job| pond.message(&job.id).unwrap().deliver_at), [Some(due); 2]);
}

#[test]
fn a_lease_keeps_its_receipt_and_its_length_whenever_it_is_extended() {
    let mut pond = Pond::new(SettingsChange::new().lease(secs(30)));
    pond.commit(Commit::new().send_batch(QUEUE, ["early", "late", "never"])).unwrap();
    let [early, late, never] = [(); 3].map(|()| pond.receive());
    pond.step_back(YEAR);
    assert_eq!(pond.settle(&early, Settlement::Extend(None, None)), Outcome::Ok);
    put_right(&mut pond, secs(0));

    pond.advance(secs(30) - MILLI);
    assert_eq!(pond.counts().leased, 3);
    assert_eq!(pond.settle(&late, Settlement::Extend(None, None)), Outcome::Ok);
    pond.advance(MILLI);
    let states = [early, late, never].map(|job| pond.message(&job.id).unwrap().state);
    assert_eq!(states, [State::Scheduled, State::Leased, State::Scheduled]);
}

#[test]
fn a_timeout_moves_with_its_lease() {
    for (lease, is_extended_first) in [
        (secs(2).into(), false),
        (secs(2).into(), true),
        (secs(3600).into(), false),
        (Limit::Unlimited, false),
    ] {
        let mut pond = Pond::new(SettingsChange::new().lease(lease).timeout(secs(3)));
        pond.send("job");
        let job = pond.receive();
        pond.step_back(YEAR);
        if is_extended_first {
            pond.settle(&job, Settlement::Extend(None, None));
        }
        pond.run(|machine, cx| machine.tick(cx)).unwrap();
        pond.advance(secs(1));
        assert_eq!(pond.settle(&job, Settlement::Extend(Some(secs(60).into()), None)), Outcome::Ok);
        assert_eq!(
            pond.message(&job.id).unwrap().lease_expires_at,
            Some(pond.now + secs(2)),
            "{lease:?}"
        );
    }
}

#[test]
fn a_clock_that_is_behind_for_a_moment_ends_nothing_early() {
    let mut pond = Pond::new(SettingsChange::new().lease(secs(300)));
    pond.send("leased");
    let leased = pond.receive();
    let delayed = pond.send(NewMessage::new("").delay(secs(3600)));
    let began = pond.now;
    put_right(&mut pond, YEAR);
    put_right(&mut pond, YEAR);
    for _ in 0..60 {
        drop(pond.commit(Commit::new().send("other", "")));
    }
    pond.compact(true);
    pond.restart();

    pond.advance(2 * YEAR + secs(4));
    assert_eq!(pond.message(&leased.id).unwrap().lease_expires_at, Some(began + secs(300)));
    assert_eq!(pond.message(&delayed.id).unwrap().deliver_at, Some(began + secs(3600)));
    assert_eq!(pond.settle(&leased, Settlement::ACK), Outcome::Ok);
}

#[test]
fn a_full_disk_only_puts_the_rewinding_off() {
    let mut pond = Pond::new(SettingsChange::new());
    let job = pond.send(NewMessage::new("").delay(secs(60)));
    pond.step_back(YEAR);
    pond.journal.is_full = true;
    assert!(pond.run(|machine, cx| machine.tick(cx)).is_err());
    pond.journal.is_full = false;
    pond.advance(secs(0));
    assert_eq!(pond.message(&job.id).unwrap().deliver_at, Some(pond.now + secs(60)));
}

#[test]
fn a_clock_that_is_put_right_in_steps_ends_nothing_early() {
    let mut pond = Pond::new(SettingsChange::new());
    let due = pond.now + secs(60);
    let job = pond.send(NewMessage::new("").delay(secs(60)));
    put_right(&mut pond, YEAR);
    pond.advance(YEAR - secs(86_400));
    assert_eq!(pond.message(&job.id).unwrap().deliver_at, Some(pond.now + secs(60)));
    pond.advance(secs(86_400));
    assert_eq!(pond.message(&job.id).unwrap().deliver_at, Some(due));
}

#[test]
fn a_lease_that_only_looks_over_is_settled_before_its_turn_to_be_restored() {
    let mut pond = Pond::new(SettingsChange::new().lease(secs(30)).timeout(secs(60)));
    for _ in 0..2500 {
        pond.send("job");
    }
    let began = pond.now;
    let jobs = pond.receive_all();
    put_right(&mut pond, YEAR);
    // Each call catches up with a thousand leases at most.
    pond.now = began;
    let [.., acked, extended] = &jobs[..] else { unreachable!() };
    assert_eq!(pond.settle(acked, Settlement::ACK), Outcome::Ok);
    assert_eq!(
        pond.settle(extended, Settlement::Extend(Some(secs(600).into()), None)),
        Outcome::Ok
    );
    assert_eq!(pond.message(&extended.id).unwrap().lease_expires_at, Some(began + secs(60)));
}

#[test]
fn retention_begins_again_and_the_time_of_finishing_stays() {
    let mut pond = Pond::new(SettingsChange::new().keep_last(0).keep_finished(secs(60)));
    for _ in 0..1500 {
        pond.send("job");
    }
    let finished_at = pond.now;
    let jobs = pond.receive_all();
    for job in &jobs {
        assert_eq!(pond.settle(job, Settlement::ACK), Outcome::Ok);
    }
    put_right(&mut pond, YEAR);

    pond.advance(secs(60) - MILLI);
    for _ in 0..10 {
        pond.compact(true);
    }
    pond.restart();
    let times: Vec<_> = pond.messages(QUEUE).iter().map(|job| job.finished_at).collect();
    assert_eq!(times, [Some(finished_at); 1500]);
    pond.advance(MILLI);
    assert_eq!(pond.messages(QUEUE), []);
}

#[test]
fn a_finished_job_gets_its_first_retention_back_after_a_clock_that_was_behind() {
    let mut pond = Pond::new(SettingsChange::new().keep_last(0).keep_finished(secs(60)));
    pond.send("job");
    let job = pond.receive();
    pond.settle(&job, Settlement::ACK);
    put_right(&mut pond, YEAR);
    pond.advance(YEAR + secs(60) - MILLI);
    assert!(pond.message(&job.id).is_some());
    pond.advance(MILLI);
    assert_eq!(pond.message(&job.id), None);
}

#[test]
fn a_follower_that_was_sent_by_a_clock_that_was_ahead_waits_only_for_its_delay() {
    for delay in [secs(0), secs(60)] {
        let mut pond = Pond::new(SettingsChange::new());
        pond.send(NewMessage::new("member").bundle("b"));
        pond.send(NewMessage::new("follower").after("b").delay(delay));
        pond.step_back(YEAR);
        pond.restart();
        let member = pond.receive();
        pond.settle(&member, Settlement::ACK);
        pond.run(|machine, cx| machine.tick(cx)).unwrap();
        pond.advance(delay.saturating_sub(MILLI));
        assert_eq!(pond.counts().ready, u64::from(delay.is_zero()));
        pond.advance(MILLI);
        assert_eq!(pond.counts().ready, 1);
    }
}
