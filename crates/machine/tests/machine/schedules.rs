//! Tests of schedules through downtime, clock steps and refusals.

use millpond_core::*;

use crate::pond::{Pond, QUEUE, secs};

fn hourly() -> NewSchedule {
    NewSchedule::new(Timing::cron("@hourly"), QUEUE, "tick")
}

fn set(pond: &mut Pond, plan: NewSchedule) {
    pond.run(|machine, cx| machine.set_schedule(cx, "s", plan)).unwrap();
}

fn pause(pond: &mut Pond, paused: bool) {
    pond.run(|machine, cx| machine.pause_schedule(cx, "s", paused)).unwrap();
}

fn read(pond: &Pond) -> Schedule {
    pond.machine.schedule("s").unwrap().describe(pond.now)
}

fn at(time: &str) -> Timestamp {
    format!("2027-01-01T{time}:00Z").parse().unwrap()
}

#[test]
fn runs_missed_while_down_are_made_up_for_once() {
    let mut pond = Pond::new(SettingsChange::new());
    set(&mut pond, hourly());
    pond.now = at("03:30");
    pond.restart();
    // A program sets its schedules again when it starts.
    set(&mut pond, hourly());
    pond.advance(secs(0));
    let schedule = read(&pond);
    assert_eq!((pond.counts().ready, schedule.next_runs[0]), (1, at("04:00")));
    assert_eq!((schedule.history[0].due_at, schedule.history[0].sent_at), (at("01:00"), pond.now));
    assert_eq!(pond.receive().id, schedule.history[0].id);
}

#[test]
fn a_clock_that_steps_back_repeats_no_run() {
    let mut pond = Pond::new(SettingsChange::new());
    set(&mut pond, hourly());
    pond.advance(secs(3600));
    let disturbances: [fn(&mut Pond); 4] = [
        |_| {},
        Pond::restart,
        |pond| {
            pause(pond, true);
            pause(pond, false);
        },
        |pond| set(pond, NewSchedule::new(Timing::cron("0 * * * *"), QUEUE, "tick")),
    ];
    for disturb in disturbances {
        pond.step_back(secs(600));
        disturb(&mut pond);
        pond.advance(secs(600));
        assert_eq!(pond.counts().ready, 1);
    }
}

#[test]
fn a_schedule_goes_on_after_the_clock_was_far_ahead() {
    let year = secs(365 * 86_400);
    let until_june =
        Timing::calendar(r#"{"rules":[{"every":"day","at":"01:00","until":"2027-06-01"}]}"#);
    let while_ahead: [fn(&mut Pond); 3] = [
        |pond| pond.advance(secs(0)),
        |pond| {
            pause(pond, true);
            pause(pond, false);
        },
        |pond| {
            pond.advance(secs(0));
            pond.configure(SettingsChange::new().max_messages(0));
            pond.advance(secs(3600));
            pond.step_back(secs(3600));
            pond.configure(SettingsChange::new().max_messages(Limit::Unlimited));
        },
    ];
    for plan in [hourly(), NewSchedule::new(until_june, QUEUE, "tick")] {
        for (ahead, restarts) in while_ahead.iter().flat_map(|it| [(it, false), (it, true)]) {
            let mut pond = Pond::new(SettingsChange::new());
            set(&mut pond, plan.clone());
            pond.now = pond.now + year;
            ahead(&mut pond);
            pond.step_back(year);
            if restarts {
                pond.restart();
            }
            pond.machine.watch_clock(pond.now);
            pond.advance(secs(0));
            assert!(pond.machine.take_schedules_warning().unwrap().contains("stepped back"));
            assert_eq!(read(&pond).next_runs[0], at("01:00"));
            let before = pond.counts().ready;
            pond.advance(secs(3600));
            assert_eq!(
                (pond.counts().ready - before, read(&pond).history[0].due_at),
                (1, at("01:00"))
            );
        }
    }
}

#[test]
fn a_step_back_of_an_hour_is_waited_out_and_a_longer_one_is_not() {
    for (step, next_run) in [(3600, "03:01"), (3721, "01:58")] {
        let mut pond = Pond::new(SettingsChange::new());
        set(&mut pond, NewSchedule::new(Timing::cron("* * * * *"), QUEUE, "tick"));
        pond.advance(secs(3 * 3600));
        pond.step_back(secs(step));
        pond.restart();
        pond.machine.watch_clock(pond.now);
        pond.advance(secs(0));
        assert_eq!(read(&pond).next_runs[0], at(next_run));
        assert_eq!(pond.machine.take_schedules_warning().is_some(), step > 3600);
    }
}

#[test]
fn a_run_and_its_message_are_one_batch() {
    let mut pond = Pond::new(SettingsChange::new());
    set(&mut pond, NewSchedule::new(Timing::cron("@hourly"), QUEUE, NewMessage::new("").key("k")));
    let batches = pond.journal.batches;
    let records = pond.journal.all.len();
    pond.advance(secs(3600));
    assert_eq!((pond.journal.batches - batches, pond.journal.all.len() - records), (1, 2));
}

#[test]
fn the_history_is_bounded_and_survives_compaction() {
    let mut pond = Pond::new(SettingsChange::new());
    let name = "n".repeat(256);
    pond.run(|machine, cx| machine.set_schedule(cx, &name, hourly())).unwrap();
    set(&mut pond, hourly().max_runs(150));
    for _ in 0..200 {
        pond.advance(secs(3600));
        pond.compact(true);
        let before = read(&pond);
        pond.restart();
        assert_eq!(read(&pond), before);
    }
    let schedule = read(&pond);
    assert_eq!((schedule.runs, schedule.history.len(), schedule.next_runs.len()), (150, 20, 0));
    assert_eq!(pond.counts().ready, 350);
}

#[test]
fn a_paused_schedule_passes_over_its_times() {
    let mut pond = Pond::new(SettingsChange::new());
    set(&mut pond, hourly().paused(true));
    pond.advance(secs(9000));
    pause(&mut pond, false);
    pond.advance(secs(0));
    assert_eq!((pond.counts().ready, read(&pond).next_runs[0]), (0, at("03:00")));
}

#[test]
fn a_run_that_is_refused_stays_due_until_it_can_be_sent() {
    let mut pond = Pond::new(SettingsChange::new().max_messages(0));
    set(&mut pond, hourly());
    pond.journal.is_full = true;
    pond.advance(secs(3600));
    pond.journal.is_full = false;
    pond.advance(secs(1));
    assert!(read(&pond).last_error.unwrap().contains("max_messages"));

    let written = pond.journal.all.len();
    for _ in 0..10 {
        pond.advance(secs(1));
    }
    assert_eq!(pond.journal.all.len(), written);
    pond.configure(SettingsChange::new().max_messages(1));
    pond.advance(secs(1));
    let schedule = read(&pond);
    assert_eq!((schedule.runs, schedule.last_error, pond.counts().ready), (1, None, 1));
}
