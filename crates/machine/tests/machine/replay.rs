//! Tests that replay and compaction rebuild exactly the state that the calls made.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use millpond_core::internal::*;
use millpond_core::*;
use millpond_machine::{BundleWalk, Record, Slot, Sweep};
use millpond_schema::NewSchema;

use crate::pond::{Pond, secs};

/// Some names are as long as names can be, so that the reservations are put to the test.
static LONG_NAME: LazyLock<String> = LazyLock::new(|| "n".repeat(check::MAX_NAME_BYTES));
const IDS: u8 = 20;
/// Words from the errors for the invalid requests that a random history can make.
const REFUSALS: [&str; 4] =
    ["no longer than the `delay` of queue", "wait for itself", "is not in bundle", "dead letters"];

fn queues() -> [&'static str; 3] {
    ["jobs", "other", &LONG_NAME]
}

fn bundles() -> [&'static str; 4] {
    ["first", "second", "third", &LONG_NAME]
}

fn chosen_id(number: u8) -> String {
    let length = if number < 4 { check::MAX_NAME_BYTES } else { 4 };
    format!("{number:-<length$}")
}

#[derive(Debug, PartialEq)]
struct Snapshot {
    queues: Vec<(Queue, Vec<Message>)>,
    /// The messages as they are read by their ids, which gives their stories, and also finds the
    /// traces of dead letters. With each is whether it waits for a bundle.
    stories: Vec<(Message, bool)>,
    bundles: Vec<(Bundle, Vec<Member>)>,
    schedules: Vec<Schedule>,
    schemas: Vec<Schema>,
}

fn snapshot(pond: &mut Pond) -> Snapshot {
    // Each look at a bundle frees the jobs of one deleted queue, which can change the bundle.
    for _ in 0..8 {
        pond.run(|machine, _| machine.bundle("none")).unwrap_err();
    }
    let queues = pond.machine.queues(None, 100).items;
    let queues = queues.into_iter().map(|queue| (queue.clone(), pond.messages(&queue.name)));
    let queues: Vec<_> = queues.collect();
    let mut stories = Vec::new();
    for (queue, messages) in &queues {
        let listed = messages.iter().map(|message| message.id.clone());
        for id in BTreeSet::from_iter(listed.chain((0..IDS).map(chosen_id))) {
            // The other reasons for a wait depend on when a receiver last asked, which is not stored.
            stories.extend(pond.message_in(&queue.name, &id).map(|mut message| {
                let follows = message.waiting.take().is_some_and(|why| why.reason == Reason::After);
                (message, follows)
            }));
        }
    }
    let bundles = bundles().into_iter().filter_map(|name| pond.bundle(name)).collect();
    let schedules = pond.machine.schedules(None, 100).items.into_iter();
    let schedules = schedules.map(|planned| planned.describe(pond.now)).collect();
    Snapshot { queues, stories, bundles, schedules, schemas: pond.machine.schemas(None, 100).items }
}

impl Snapshot {
    /// Checks that two snapshots are equal, a part at a time so that a failure can be read.
    fn assert_is(&self, other: &Self, when: &str) {
        for (old, new) in self.stories.iter().zip(&other.stories) {
            assert_eq!(old, new, "{when}");
        }
        assert_eq!(self.bundles, other.bundles, "{when}");
        assert_eq!(self, other, "{when}");
    }

    /// Adds the rarer things that the snapshot has to `seen`.
    fn note_cases(&self, seen: &mut BTreeSet<&str>) {
        for (job, follows) in &self.stories {
            let cases = [
                ("waiting follower", *follows),
                ("done follower", !job.after().is_empty() && job.state == State::Done),
                ("dead follower", job.last_error.as_ref().is_some_and(|it| it.contains("bundle"))),
                ("result", job.result().is_some()),
                ("progress", job.progress().is_some()),
                ("full story", job.attempts().len() == KEPT_ATTEMPTS),
                ("replaced", job.replaced_by().is_some()),
                ("trace", job.moved_to().is_some()),
                ("moved member", job.headers.contains_key(SOURCE_HEADER) && job.bundle().is_some()),
            ];
            seen.extend(cases.into_iter().filter(|case| case.1).map(|case| case.0));
        }
        let mut members = self.bundles.iter().flat_map(|(_, members)| members);
        seen.extend(members.any(|member| member.result.is_some()).then_some("member's result"));
        seen.extend(self.schedules.iter().any(|it| it.skipped > 0).then_some("skipped run"));
    }
}

fn some_json(random: &mut fastrand::Rng) -> Option<Json> {
    let text = "j".repeat(random.usize(..4000));
    [None, Some(None), Some(Some(&text)), Some(Some(&text))][random.usize(..4)]
        .map(|value| Json::new(&value).unwrap())
}

fn with_an_option(message: NewMessage, random: &mut fastrand::Rng) -> NewMessage {
    let bundle = random.choice(bundles()).unwrap();
    match random.u8(..13) {
        12 => message.dedupe_key(chosen_id(random.u8(..8))),
        0..5 => message.bundle(bundle),
        5..7 => message.after(bundle),
        7 => message.after(bundle).after_any(),
        8 => message.key("a".repeat(256)).replace(),
        9 => message.key("a".repeat(256)).replace().max_delay(secs(random.u64(1..9))),
        10 => message.timeout(secs(random.u64(1..9))),
        _ => message.backoff(secs(0), secs(random.u64(..9))),
    }
}

fn new_message(random: &mut fastrand::Rng) -> NewMessage {
    let mut message = NewMessage::new(vec![random.u8(..); random.usize(..40)]);
    for _ in 0..random.u8(..5) {
        message = match random.u8(..16) {
            10.. => with_an_option(message, random),
            7..10 => message.key(random.choice(["a", "b", "c"]).unwrap().repeat(256)),
            0 => message.id(chosen_id(random.u8(..IDS))),
            1 => message.priority(random.u32(..3)),
            2 => message.delay(secs(random.u64(..20))),
            3 => message.ttl(secs(random.u64(1..60))),
            4 => message.max_attempts(random.u32(1..3)),
            5 => message.lease(secs(random.u64(1..9))),
            _ => message.header("name", "value").content_type("text/plain"),
        };
    }
    let is_valid = check::commit(&Commit::new().send("jobs", message.clone())).is_ok();
    if is_valid && check::can_run(&message, Timestamp::default()).is_ok() {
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
    let queue = random.choice(queues()).unwrap();
    match random.u8(..115) {
        0..24 => drop(pond.commit(Commit::new().send(queue, new_message(random)))?),
        24..30 => {
            let add = |commit: Commit, _| {
                commit.send(random.choice(queues()).unwrap(), new_message(random))
            };
            pond.commit((0..3).fold(Commit::new(), add))?;
        }
        30..50 => {
            let batching = random.choice([Batching::SuspectsAlone, Batching::Runs]).unwrap();
            let request = Receive::new().max(3).worker("w".repeat(256)).batching(batching);
            let jobs = pond.receive_from(queue, request)?;
            leased.extend(jobs.into_iter().map(|job| (queue, job)));
        }
        50..85 if !leased.is_empty() => {
            let (queue, job) = leased.swap_remove(random.usize(..leased.len()));
            let how = match random.u8(..10) {
                0 => Settlement::Nack(Nack::new().error("e".repeat(random.usize(..5000)))),
                1 => Settlement::Release(secs(random.u64(..2))),
                2 => Settlement::Extend(None, some_json(random)),
                5 => Settlement::Nack(Nack::new().dead()),
                6 => {
                    let next = Commit::new().nack(queue, job.receipt, Nack::new().dead());
                    return pond.commit(next.send(queue, new_message(random))).map(drop);
                }
                3 => {
                    return pond
                        .run(|machine, cx| machine.cancel(cx, queue, &[job.message.id]).map(drop));
                }
                4 => {
                    let next = match some_json(random) {
                        Some(result) => Commit::new().ack_with(queue, job.receipt, result),
                        None => Commit::new().ack(queue, job.receipt),
                    };
                    return pond.commit(next.send("other", new_message(random))).map(drop);
                }
                _ => Settlement::Ack(some_json(random)),
            };
            if matches!(how, Settlement::Extend(..)) {
                leased.push((queue, job.clone()));
            }
            let claims = [Claims::Receipts, Claims::Late][random.usize(..2)](vec![job.receipt]);
            pond.run(|machine, cx| machine.settle(cx, queue, &claims, &how))?;
        }
        85..89 => {
            let change = SettingsChange::new()
                .keep_finished(secs(random.u64(..2) * 20))
                .keep_results(secs(random.u64(..3) * 15))
                .keep_last(random.choice([0, 2, 10]).unwrap())
                .dead_letter_queue(random.choice([None, Some("other"), Some(&LONG_NAME)]).unwrap())
                .keep_dead(secs(random.u64(..100)))
                .dedupe_window(secs(random.u64(..60)))
                .key_concurrency(random.u64(1..3))
                .key_rate(
                    [Rate::new(random.u64(1..30), secs(20)).into(), Limit::Unlimited]
                        [random.usize(..2)],
                )
                .key_share(random.u64(1..3))
                .delay(secs(random.u64(..2)))
                .ttl(random.choice([secs(40).into(), secs(400).into(), Limit::Unlimited]).unwrap())
                .rate(Rate::new(30, secs(9)))
                .lease(secs(10))
                .max_attempts(3);
            pond.run(|machine, cx| machine.configure(cx, queue, &change))?;
            pond.run(|machine, cx| machine.apply_ttl(cx, queue, Slot(0)))?;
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
            let tick = [NewMessage::new("tick"), NewMessage::new("tick").key("k").replace()];
            let tick = random.choice(tick).unwrap();
            let plan = NewSchedule::new(Timing::cron("*/9 * * * * *"), queue, tick)
                .overlap(random.choice([Overlap::Allow, Overlap::Skip]).unwrap());
            pond.run(|machine, cx| machine.set_schedule(cx, queue, plan))?;
        }
        98 if random.u8(..4) == 0 => {
            drop(pond.run(|machine, cx| machine.delete_schema(cx, queue))?)
        }
        98 => {
            let schema = NewSchema::parse(&format!(r#"{{"minimum":{}}}"#, random.u8(..3)))?;
            pond.run(|machine, cx| machine.register_schema(cx, queue, &schema))?;
        }
        99.. => act_on_what_jobs_remember(pond, random, queue)?,
        _ => {}
    }
    Ok(())
}

fn act_on_what_jobs_remember(
    pond: &mut Pond,
    random: &mut fastrand::Rng,
    queue: &str,
) -> Result<()> {
    pond.run(|machine, cx| machine.queue(cx, queue))?;
    let id = random.choice(pond.messages(queue)).map_or_else(|| chosen_id(0), |job| job.id);
    match random.u8(..16) {
        0..3 => pond.run(|machine, cx| machine.retry(cx, queue, &id))?,
        3..5 => drop(pond.run(|machine, cx| machine.await_end(cx, queue, &id))?),
        5 => drop(pond.run(|machine, cx| machine.cancel(cx, queue, &[id]))?),
        6 => drop(pond.run(|machine, cx| machine.purge_dead(cx, queue, &[id]))?),
        7 => drop(pond.run(|machine, cx| machine.redrive_ids(cx, queue, &[id]))?),
        8 => drop(pond.run(|machine, cx| machine.run_schedule_now(cx, queue))?),
        9 => {
            let (name, mut walk) = (random.choice(bundles()).unwrap(), BundleWalk::default());
            while !walk.is_done {
                pond.run(|machine, cx| machine.cancel_bundle_step(cx, name, None, &mut walk))?;
            }
        }
        10 => pond.run(|machine, cx| machine.set_disk_full(cx, random.u8(..4) == 0)),
        // One job fails more often than its story has room for.
        11 if random.u8(..4) == 0 => {
            let stubborn = NewMessage::new("stubborn").priority(9).max_attempts(30);
            pond.commit(Commit::new().send(queue, stubborn))?;
            let nack = Settlement::Nack(Nack::new().delay(secs(0)));
            for _ in 0..KEPT_ATTEMPTS + 3 {
                let jobs = pond.receive_from(queue, Receive::new())?;
                let claims = jobs.into_iter().map(|job| job.receipt).into();
                pond.run(|machine, cx| machine.settle(cx, queue, &claims, &nack))?;
            }
        }
        _ => pond.move_dead_letters()?,
    }
    Ok(())
}

/// Deletes all that can be deleted, and checks that in time nothing else is left either.
fn assert_nothing_stays(pond: &mut Pond, seed: u64) {
    for name in queues() {
        let _ = pond.run(|machine, cx| machine.delete_schedule(cx, name));
        let _ = pond.run(|machine, cx| machine.delete_schema(cx, name));
        let _ = pond.run(|machine, cx| machine.delete_queue(cx, name));
    }
    pond.advance(secs(0));
    pond.advance(BUNDLE_KEPT_FOR + secs(3600));
    for _ in 0..2 {
        let left = (pond.machine.usage().live_bytes(), pond.machine.next_deadline());
        assert_eq!(left, (0, None), "seed {seed}");
        pond.restart();
        pond.advance(secs(0));
    }
}

#[test]
fn random_histories_survive_compaction_and_restarts() {
    let mut seen = BTreeSet::new();
    let seeds = std::env::var("HISTORIES").map_or(60, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pond = Pond::new(SettingsChange::new());
        let mut leased = Vec::new();
        let steps_back = seed % 3 == 0;
        for step in 0..1500 {
            let when = &format!("seed {seed}, step {step}");
            pond.journal.is_full = random.u8(..30) == 0;
            let before = pond.journal.is_full.then(|| snapshot(&mut pond));
            if let Err(error) = act(&mut pond, &mut random, &mut leased) {
                use ErrorCode::*;
                let is_expected = matches!(error.code(), DiskFull | LeaseLost | NotFound | InUse)
                    || REFUSALS.iter().any(|words| error.to_string().contains(words));
                assert!(is_expected, "{when}: {error}");
            }
            before.inspect(|before| before.assert_is(&snapshot(&mut pond), when));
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
                    before.assert_is(&snapshot(&mut pond), when);
                }
                6 => {
                    pond.advance(secs(0));
                    let before = (snapshot(&mut pond), pond.machine.usage().live_bytes());
                    pond.restart();
                    pond.advance(secs(0));
                    let after = (snapshot(&mut pond), pond.machine.usage().live_bytes());
                    before.0.assert_is(&after.0, when);
                    after.0.note_cases(&mut seen);
                    // A replay brings back the windows that were over only by the clock that was
                    // ahead.
                    assert!(before.1 == after.1 || steps_back, "{when}: {} {}", before.1, after.1);
                }
                _ => {}
            }
        }
        assert_nothing_stays(&mut pond, seed);
    }
    assert_eq!(seen.len(), 11, "the histories reach only {seen:?}");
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
