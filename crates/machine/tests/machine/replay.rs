//! Tests that replay and compaction rebuild exactly the state that the calls made.

use millpond_core::*;
use millpond_machine::{Record, Sweep};
use millpond_schema::NewSchema;

use crate::pond::{Pond, secs};

const QUEUES: [&str; 2] = ["jobs", "other"];

type Snapshot = (Vec<(Queue, Vec<Message>)>, Vec<Schedule>, Vec<Schema>);

fn snapshot(pond: &mut Pond) -> Snapshot {
    let queues = pond.machine.queues(None, 100).items;
    let queues = queues.into_iter().map(|queue| (queue.clone(), pond.messages(&queue.name)));
    let queues = queues.collect();
    let schedules = pond.machine.schedules(None, 100).items.into_iter();
    let schedules = schedules.map(|planned| planned.describe(pond.now)).collect();
    (queues, schedules, pond.machine.schemas(None, 100).items)
}

fn new_message(random: &mut fastrand::Rng) -> NewMessage {
    let mut message = NewMessage::new(vec![random.u8(..); random.usize(..40)]);
    for _ in 0..random.u8(..4) {
        message = match random.u8(..10) {
            7.. => message.key(random.choice(["a", "b", "c"]).unwrap().repeat(256)),
            0 => message.id(format!("id-{}", random.u8(..20))),
            1 => message.priority(random.u32(..3)),
            2 => message.delay(secs(random.u64(..20))),
            3 => message.ttl(secs(random.u64(1..60))),
            4 => message.max_attempts(random.u32(1..3)),
            5 => message.lease(secs(random.u64(1..9))),
            _ => message.header("name", "value").content_type("text/plain"),
        };
    }
    if check::can_run(&message, Timestamp::default()).is_ok() {
        message
    } else {
        new_message(random)
    }
}

fn act(
    pond: &mut Pond,
    random: &mut fastrand::Rng,
    leased: &mut Vec<(&str, Delivery)>,
) -> Result<()> {
    let queue = QUEUES[random.usize(..2)];
    match random.u8(..100) {
        0..30 => drop(pond.commit(Commit::new().send(queue, new_message(random)))?),
        30..50 => {
            let jobs = pond.receive_from(queue, Receive::new().max(3).worker("w".repeat(256)))?;
            leased.extend(jobs.into_iter().map(|job| (queue, job)));
        }
        50..85 if !leased.is_empty() => {
            let (queue, job) = leased.swap_remove(random.usize(..leased.len()));
            let how = match random.u8(..7) {
                0 => Settlement::Nack(Nack::new().error("e".repeat(random.usize(..5000)))),
                1 => Settlement::Release(secs(random.u64(..2))),
                2 => Settlement::Extend(None, None),
                3 => {
                    return pond
                        .run(|machine, cx| machine.cancel(cx, queue, &[job.message.id]).map(drop));
                }
                4 => {
                    let next =
                        Commit::new().ack(queue, job.receipt).send("other", new_message(random));
                    return pond.commit(next).map(drop);
                }
                _ => Settlement::ACK,
            };
            let claims = [Claims::Receipts, Claims::Late][random.usize(..2)](vec![job.receipt]);
            pond.run(|machine, cx| machine.settle(cx, queue, &claims, &how))?;
        }
        85..89 => {
            let change = SettingsChange::new()
                .keep_finished(secs(random.u64(..2) * 20))
                .keep_dead(secs(random.u64(..100)))
                .dedupe_window(secs(random.u64(..60)))
                .key_concurrency(random.u64(1..3))
                .key_rate(Rate::new(random.u64(1..30), secs(20)))
                .rate(Rate::new(30, secs(9)))
                .lease(secs(10))
                .max_attempts(3);
            pond.run(|machine, cx| machine.configure(cx, queue, &change))?;
        }
        89..92 => drop(pond.run(|machine, cx| machine.set_paused(cx, queue, random.u8(..4) == 0))?),
        92..95 => {
            let dead =
                pond.run(|machine, cx| machine.dead_step(cx, queue, &mut Sweep::default()))?;
            pond.run(|machine, cx| machine.redrive_letters(cx, queue, &dead))?;
        }
        95 => {
            let which = &[Purge::All, Purge::State(State::Ready)][random.usize(..2)];
            pond.run(|machine, cx| machine.purge_step(cx, queue, which, &mut Sweep::default()))?;
        }
        96 if random.bool() => drop(pond.run(|machine, cx| machine.delete_queue(cx, queue))?),
        97 if random.bool() => drop(pond.run(|machine, cx| machine.delete_schedule(cx, queue))?),
        97 => {
            let plan = NewSchedule::new(Timing::cron("*/9 * * * * *"), queue, "tick");
            pond.run(|machine, cx| machine.set_schedule(cx, queue, plan))?;
        }
        98 if random.u8(..4) == 0 => {
            drop(pond.run(|machine, cx| machine.delete_schema(cx, queue))?)
        }
        98 => {
            let schema = NewSchema::parse(&format!(r#"{{"minimum":{}}}"#, random.u8(..3)))?;
            pond.run(|machine, cx| machine.register_schema(cx, queue, &schema))?;
        }
        _ => {}
    }
    Ok(())
}

#[test]
fn random_histories_survive_compaction_and_restarts() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pond = Pond::new(SettingsChange::new());
        let mut leased = Vec::new();
        let steps_back = seed % 3 == 0;
        for step in 0..1500 {
            pond.journal.is_full = random.u8(..30) == 0;
            let before = pond.journal.is_full.then(|| snapshot(&mut pond));
            if let Err(error) = act(&mut pond, &mut random, &mut leased) {
                let expected = [ErrorCode::DiskFull, ErrorCode::LeaseLost, ErrorCode::NotFound];
                assert!(expected.contains(&error.code()), "seed {seed}, step {step}: {error}");
            }
            assert!(before.is_none_or(|before| before == snapshot(&mut pond)), "seed {seed}");
            pond.journal.is_full = false;

            match random.u8(..40) {
                0..4 => pond.advance(secs(random.u64(..5))),
                7 if steps_back && random.u8(..8) == 0 => {
                    pond.step_back(secs(random.u64(..9)));
                    pond.run(|machine, cx| machine.tick(cx)).unwrap();
                }
                4 | 5 => {
                    pond.advance(secs(0));
                    let before = snapshot(&mut pond);
                    pond.compact(random.u8(..4) > 0);
                    assert_eq!(before, snapshot(&mut pond), "seed {seed}, step {step}");
                }
                6 => {
                    pond.advance(secs(0));
                    let before = (snapshot(&mut pond), pond.machine.usage().live_bytes());
                    pond.restart();
                    pond.advance(secs(0));
                    let after = (snapshot(&mut pond), pond.machine.usage().live_bytes());
                    assert_eq!(before.0, after.0, "seed {seed}, step {step}");
                    // A replay brings back the windows that were over only by the clock that was
                    // ahead.
                    assert!(before.1 == after.1 || steps_back, "seed {seed}, step {step}");
                }
                _ => {}
            }
        }
    }
}

#[test]
fn no_damage_to_a_record_makes_decoding_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut pond = Pond::new(SettingsChange::new());
    let mut leased = Vec::new();
    for _ in 0..300 {
        let _ = act(&mut pond, &mut random, &mut leased);
    }
    let mut refused = 0;
    for mut record in pond.journal.all {
        assert!(Record::decode(&record).is_ok());
        for at in 0..record.len().min(100) {
            refused += usize::from(Record::decode(&record[..at]).is_err());
            let old = std::mem::replace(&mut record[at], random.u8(..));
            refused += usize::from(Record::decode(&record).is_err());
            record[at] = old;
        }
    }
    assert!(refused > 1000);
}
