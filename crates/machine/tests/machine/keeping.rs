//! Tests of exactly how long bundles, results and the latest finished jobs are kept.

use std::time::Duration;

use millpond_core::*;

use crate::pond::{Pond, QUEUE, secs};

const MILLI: Duration = Duration::from_millis(1);
const DAY: Duration = Duration::from_hours(24);

fn result() -> Option<Json> {
    Some(Json::new(&49).unwrap())
}

/// Sends a job and acks it, and returns its id.
fn finish(pond: &mut Pond, message: impl Into<NewMessage>, result: Option<Json>) -> String {
    pond.send(message);
    ack_next(pond, result)
}

fn ack_next(pond: &mut Pond, result: Option<Json>) -> String {
    let job = pond.receive();
    assert_eq!(pond.settle(&job, Settlement::Ack(result)), Outcome::Ok);
    job.message.id
}

fn kept_ids(pond: &mut Pond) -> Vec<String> {
    pond.messages(QUEUE).into_iter().map(|job| job.id).collect()
}

/// Checks that something stays for just `length` from now, with a restart on the way.
#[track_caller]
fn assert_stays_for(pond: &mut Pond, length: Duration, is_there: impl Fn(&mut Pond) -> bool) {
    pond.advance(length / 2);
    pond.restart();
    pond.advance(length / 2 - MILLI);
    assert!(is_there(pond), "it has gone early");
    pond.advance(MILLI);
    assert!(!is_there(pond), "it has stayed too long");
}

#[test]
fn a_bundle_and_its_results_go_a_day_after_its_last_follower_has_ended() {
    let mut pond = Pond::new(SettingsChange::new().keep_last(0).keep_results(secs(0)));
    let empty = pond.machine.usage().live_bytes();
    pond.send(NewMessage::new("member").bundle("b"));
    pond.send(NewMessage::new("follower").after("b"));
    ack_next(&mut pond, result());
    pond.advance(3 * DAY);
    ack_next(&mut pond, None);

    let has_result =
        |pond: &mut Pond| pond.bundle("b").is_some_and(|(_, all)| all[0].result == result());
    assert_stays_for(&mut pond, DAY, has_result);
    assert_eq!(pond.bundle("b"), None);
    assert_eq!((pond.machine.usage().live_bytes(), pond.machine.next_deadline()), (empty, None));
}

#[test]
fn a_redriven_member_keeps_its_bundle_until_a_day_after_it_ends_again() {
    let mut pond = Pond::new(SettingsChange::new());
    let id = pond.send(NewMessage::new("member").bundle("b")).id;
    let job = pond.receive();
    pond.settle(&job, Settlement::Nack(Nack::new().dead()));
    pond.advance(DAY - MILLI);
    pond.run(|machine, cx| machine.retry(cx, QUEUE, &id)).unwrap();
    pond.advance(2 * DAY);
    ack_next(&mut pond, None);
    assert_stays_for(&mut pond, DAY, |pond| pond.bundle("b").is_some());
}

#[test]
fn a_bundle_stays_while_a_dead_member_holds_its_follower() {
    let mut pond = Pond::new(SettingsChange::new());
    pond.send(NewMessage::new("member").bundle("b"));
    pond.send(NewMessage::new("follower").after("b"));
    let job = pond.receive();
    pond.settle(&job, Settlement::Nack(Nack::new().dead()));
    pond.advance(365 * DAY);
    assert_eq!((pond.bundle("b").unwrap().0.counts.dead, pond.counts().scheduled), (1, 1));
}

#[test]
fn keep_last_keeps_each_job_for_a_week() {
    let mut pond = Pond::new(SettingsChange::new());
    let first = finish(&mut pond, "first", None);
    pond.advance(DAY);
    let second = finish(&mut pond, "second", result());
    assert_stays_for(&mut pond, 6 * DAY, |pond| pond.message(&first).is_some());
    assert_stays_for(&mut pond, DAY, |pond| pond.message(&second).is_some());
}

#[test]
fn keep_last_keeps_just_so_many_jobs() {
    let mut pond = Pond::new(SettingsChange::new().keep_last(3));
    let ids: Vec<_> = (0..5).map(|_| finish(&mut pond, "job", None)).collect();
    assert_eq!(kept_ids(&mut pond), ids[2..]);
    pond.configure(SettingsChange::new().keep_last(1));
    assert_eq!(kept_ids(&mut pond), ids[4..]);
}

#[test]
fn keep_last_keeps_16_mib_of_bodies_and_results() {
    let mut pond = Pond::new(SettingsChange::new().keep_results(secs(0)));
    // With its records, each job takes a little under 1 MiB.
    let half = "x".repeat((512 << 10) - 200);
    let finish_one = |pond: &mut Pond| finish(pond, &*half, Some(Json::new(&half).unwrap()));
    let mut ids: Vec<_> = (0..16).map(|_| finish_one(&mut pond)).collect();
    assert_eq!(kept_ids(&mut pond), ids);
    pond.restart();
    ids.push(finish(&mut pond, vec![0; 8 << 10], None));
    assert_eq!(kept_ids(&mut pond), ids[1..]);
}

#[test]
fn a_result_stays_for_keep_results_or_keep_finished_whichever_is_longer() {
    for (keep_finished, length) in [(secs(0), DAY), (secs(60), DAY), (2 * DAY, 2 * DAY)] {
        let mut pond = Pond::new(SettingsChange::new().keep_last(0).keep_finished(keep_finished));
        let id = finish(&mut pond, "job", result());
        let has_result = |pond: &mut Pond| {
            pond.message(&id).is_some_and(|job| job.result().cloned() == result())
        };
        assert_stays_for(&mut pond, length, has_result);
    }
}

#[test]
fn a_result_that_newer_jobs_push_out_counts_its_time_from_its_ack() {
    let mut pond = Pond::new(SettingsChange::new().keep_last(1).keep_results(secs(60)));
    let id = finish(&mut pond, "job", result());
    pond.advance(secs(20));
    finish(&mut pond, "newer", None);
    assert_stays_for(&mut pond, secs(40), |pond| pond.message(&id).is_some());
}

#[test]
fn a_job_that_somebody_has_waited_for_stays_like_one_with_a_result() {
    let mut pond = Pond::new(SettingsChange::new().keep_last(0));
    let id = pond.send("job").id;
    pond.run(|machine, cx| machine.await_end(cx, QUEUE, &id)).unwrap();
    ack_next(&mut pond, None);
    assert_stays_for(&mut pond, DAY, |pond| pond.message(&id).is_some());
}

#[test]
fn a_full_disk_gives_up_the_jobs_that_only_keep_last_keeps() {
    let mut pond = Pond::new(SettingsChange::new());
    finish(&mut pond, "before", None);
    let with_result = finish(&mut pond, "result", result());
    pond.run(|machine, cx| machine.set_disk_full(cx, true));
    let used = pond.machine.usage().live_bytes();
    pond.advance(secs(0));
    assert!(pond.machine.usage().live_bytes() < used, "the timer frees them without a call");
    finish(&mut pond, "meanwhile", None);
    assert_eq!(kept_ids(&mut pond), [&*with_result]);

    pond.run(|machine, cx| machine.set_disk_full(cx, false));
    let after = finish(&mut pond, "after", None);
    assert_eq!(kept_ids(&mut pond), [with_result, after]);
}

/// The timer pauses after each step of freeing. If a step freed only one queue, deletions could
/// come faster than they are freed.
#[test]
fn one_step_frees_many_small_queues() {
    let mut pond = Pond::new(SettingsChange::new());
    for name in (0..100).map(|number| format!("tenant-{number}")) {
        pond.commit(Commit::new().send(&name, "job")).unwrap();
        pond.run(|machine, cx| machine.delete_queue(cx, &name)).unwrap();
    }
    assert!(pond.machine.is_freeing());
    pond.run(|machine, cx| machine.tick(cx)).unwrap();
    assert!(!pond.machine.is_freeing());
}
