//! Tests of keys and rates, at exact times and at scale.

use std::time::Duration;

use millpond_core::*;
use millpond_machine::Sweep;

use crate::pond::{Pond, QUEUE, secs};

const MILLI: Duration = Duration::from_millis(1);

fn keyed(key: &str, body: impl ToString) -> NewMessage {
    NewMessage::new(body.to_string()).key(key)
}

fn send_all(pond: &mut Pond, messages: impl IntoIterator<Item = NewMessage>) {
    pond.commit(Commit::new().send_batch(QUEUE, messages)).unwrap();
}

#[test]
fn no_window_has_more_than_the_limit_and_little_of_it_goes_unused() {
    let rate = Rate::new(500, secs(10));
    for settings in [SettingsChange::new().rate(rate), SettingsChange::new().key_rate(rate)] {
        let mut pond =
            Pond::new(settings.key_concurrency(Limit::Unlimited).lease(Limit::Unlimited));
        let mut random = fastrand::Rng::with_seed(1);
        let mut times = Vec::new();
        send_all(&mut pond, (0..4000).map(|n| keyed("a", n)));
        let end = pond.now + secs(60);
        while pond.now < end {
            let jobs = pond.receive_from(QUEUE, Receive::new().max(random.usize(1..3))).unwrap();
            times.extend(jobs.iter().map(|job| job.leased_at.unwrap()));
            pond.advance(MILLI * random.u32(..8));
            match random.u16(..1000) {
                0 => pond.restart(),
                1..20 => pond.compact(true),
                _ => {}
            }
        }
        assert!(times.windows(501).all(|run| run[500].since(run[0]) >= secs(10)));
        assert_eq!(times.len(), 3000);
    }
}

#[test]
fn a_rate_wakes_a_receiver_on_the_millisecond_that_it_opens() {
    let rate = Rate::new(1, secs(60));
    for settings in [SettingsChange::new().rate(rate), SettingsChange::new().key_rate(rate)] {
        let mut pond = Pond::new(settings);
        send_all(&mut pond, [keyed("a", 1), keyed("a", 2)]);
        let first = pond.receive();
        pond.machine.take_queues_to_wake().for_each(drop);
        pond.settle(&first, Settlement::ACK);
        pond.advance(secs(60) - MILLI);
        assert_eq!((pond.machine.take_queues_to_wake().count(), pond.receive_all().len()), (0, 0));
        pond.advance(MILLI);
        assert_eq!((pond.machine.take_queues_to_wake().count(), pond.receive_all().len()), (1, 1));
    }
}

#[test]
fn a_shorter_per_applies_at_once_and_a_longer_one_to_later_deliveries() {
    let mut pond = Pond::new(SettingsChange::new().rate(Rate::new(1, secs(3600))));
    send_all(&mut pond, (0..9).map(|_| NewMessage::new("")));
    pond.receive();
    for (per, wait) in [(2, 2), (9, 2), (9, 9)] {
        pond.configure(SettingsChange::new().rate(Rate::new(1, secs(per))));
        pond.advance(secs(wait) - MILLI);
        assert_eq!(pond.receive_all().len(), 0);
        pond.advance(MILLI);
        assert_eq!(pond.receive_all().len(), 1);
    }
}

#[test]
fn a_key_without_messages_leaves_nothing_once_its_window_has_passed() {
    let mut pond = Pond::new(SettingsChange::new().keep_last(0).key_rate(Rate::new(5, secs(60))));
    let empty = pond.machine.usage().live_bytes();
    send_all(&mut pond, (0..3000).map(|n| keyed(&n.to_string(), "")));
    for job in pond.receive_all() {
        pond.settle(&job, Settlement::ACK);
    }
    pond.advance(secs(59));
    assert!(pond.machine.usage().live_bytes() > empty);
    pond.advance(secs(1));
    assert_eq!((pond.machine.usage().live_bytes(), pond.machine.next_deadline()), (empty, None));
}

/// A queue catches up on 512 due messages at a time, and a send in between must not pass the rest.
#[test]
fn a_message_does_not_pass_those_of_its_key_that_fell_due_before_it() {
    let mut pond = Pond::new(SettingsChange::new());
    let dead = pond.send(keyed("a", 5001)).id;
    let job = pond.receive();
    pond.settle(&job, Settlement::Nack(Nack::new().dead()));
    send_all(&mut pond, (0..5000).map(|n| keyed("a", n).delay(secs(1))));
    pond.now = pond.now + secs(2);
    pond.send(keyed("a", 5000));
    pond.run(|machine, cx| machine.redrive_ids(cx, QUEUE, &[dead])).unwrap();
    for expected in 0..5002 {
        let job = pond.receive();
        assert_eq!(job.body, expected.to_string().as_bytes());
        pond.settle(&job, Settlement::ACK);
    }
}

#[test]
fn new_limits_reach_every_key_a_step_at_a_time() {
    let mut pond = Pond::new(SettingsChange::new());
    send_all(&mut pond, (0..9000).map(|n| keyed(&(n % 3000).to_string(), n)));
    let written = pond.journal.all.len();
    pond.configure(SettingsChange::new().key_concurrency(3));
    assert!(pond.journal.all.len() - written < 1000);
    pond.advance(secs(0));
    pond.configure(SettingsChange::new().key_concurrency(2));

    let mut bodies = Vec::new();
    while let jobs @ [_, ..] = &pond.receive_all()[..] {
        bodies.extend(
            jobs.iter().map(|job| std::str::from_utf8(&job.body).unwrap().parse::<u32>().unwrap()),
        );
    }
    bodies.sort();
    assert_eq!(bodies, (0..6000).collect::<Vec<_>>());
}

#[test]
fn a_turn_that_finds_the_disk_full_is_given_once_there_is_room() {
    let mut pond = Pond::new(SettingsChange::new().key_rate(Rate::new(1, secs(1))));
    send_all(&mut pond, [keyed("a", 1), keyed("a", 2)]);
    let first = pond.receive();
    pond.settle(&first, Settlement::ACK);
    pond.now = pond.now + secs(1);
    pond.journal.is_full = true;
    assert!(pond.run(|machine, cx| machine.tick(cx)).is_err());
    pond.journal.is_full = false;
    pond.advance(secs(0));
    assert_eq!(pond.receive().body, b"2");
}

#[test]
fn purging_the_ready_takes_those_whose_turn_comes_meanwhile() {
    let mut pond = Pond::new(SettingsChange::new());
    send_all(&mut pond, (0..3000).map(|n| keyed(&(n % 700).to_string(), n)));
    let mut running = pond.receive_all();
    let mut sweep = Sweep::default();
    let ready = Purge::State(State::Ready);
    let mut count = 0;
    while !sweep.is_done {
        count += pond.run(|machine, cx| machine.purge_step(cx, QUEUE, &ready, &mut sweep)).unwrap();
        if let Some(job) = running.pop() {
            pond.settle(&job, Settlement::ACK);
        }
    }
    assert_eq!((count, pond.counts().ready), (2300, 0));
}

#[test]
fn a_message_behind_its_key_names_what_it_waits_for() {
    let mut pond = Pond::new(SettingsChange::new());
    send_all(&mut pond, ["one", "two", "three"].map(|id| keyed("acme", "").id(id)));
    let detail = |pond: &mut Pond, id| pond.message(id).unwrap().waiting.unwrap().detail;
    let first = pond.receive_from(QUEUE, Receive::new().worker("w1")).unwrap().remove(0);
    pond.advance(secs(5));
    assert_eq!(
        detail(&mut pond, "two"),
        "behind job one with key acme, which has been on attempt 1 with worker w1 for 5s"
    );
    pond.settle(&first, Settlement::Nack(Nack::new().error("boom").delay(secs(40))));
    assert_eq!(detail(&mut pond, "one"), "attempt 1 failed with \"boom\"; it retries in 40s");
    assert_eq!(
        detail(&mut pond, "three"),
        "behind job one with key acme, which is on attempt 1 and retries in 40s; \
         2 jobs with that key go first"
    );
}
