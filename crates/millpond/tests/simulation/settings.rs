//! The calls on settings, schemas and schedules. Each is modeled as a register, which holds the
//! last confirmed write or one that is in doubt.

use std::collections::BTreeMap;
use std::time::Duration;

use millpond::internals::simulation::Director;
use millpond::{NewSchedule, Result, SettingsChange, Timing};

use crate::plan::QUEUES;
use crate::world::{Answer, Call, Client, Moment, World};

pub const CALLS: &[Call] = &[
    (10, |client| Box::pin(label(client))),
    (10, |client| Box::pin(pause(client))),
    (5, |client| Box::pin(set_schema(client))),
    (5, |client| Box::pin(set_schedule(client))),
    (10, |client| Box::pin(run_each_second(client))),
];

/// The name of a schedule, and of its queue, which nobody drains.
pub const TICKS: &str = "ticks";
/// The queue of the schedule that is set and deleted.
pub const HOURS: &str = "hours";

/// The name of a register.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Name {
    Label(&'static str),
    IsPaused(&'static str),
    Schema,
    Schedule,
}

/// The value of a register, where 0 stands for none.
type Value = u64;

#[derive(Default)]
pub struct Settings {
    writes: Vec<Write>,
    runs_seen: u64,
    runs_audited: u64,
}

#[derive(Debug)]
struct Write {
    name: Name,
    value: Value,
    began: Moment,
    confirmed_at: Option<Moment>,
    is_overwritten: bool,
}

impl Settings {
    pub fn set(&mut self, name: Name, value: Value) {
        self.writes.push(Write {
            name,
            value,
            began: 0,
            confirmed_at: Some(0),
            is_overwritten: false,
        });
    }

    pub fn forget_unsynced(&mut self) {
        for write in &mut self.writes {
            write.is_overwritten = false;
        }
        self.runs_seen = self.runs_audited;
    }
}

/// Runs `call`, and records it in the model as a write of `values`.
pub async fn write<T>(
    world: &World,
    values: &[(Name, Value)],
    call: impl Future<Output = Result<T>>,
) -> Answer<T> {
    let began = world.moment();
    world.note(format_args!("write {began}: {values:?}"));
    let write =
        |&(name, value)| Write { name, value, began, confirmed_at: None, is_overwritten: false };
    world.settings.borrow_mut().writes.extend(values.iter().map(write));
    let answer = world.answer(call.await);
    let writes = &mut world.settings.borrow_mut().writes;
    match answer {
        Answer::Done(_) => {
            world.note(format_args!("write {began} is confirmed"));
            for write in
                writes.iter_mut().filter(|write| values.iter().any(|(name, _)| *name == write.name))
            {
                write.is_overwritten |= write.confirmed_at.is_some_and(|at| at < began);
                write.confirmed_at =
                    write.confirmed_at.or((write.began == began).then(|| world.moment()));
            }
        }
        Answer::Refused => writes.retain(|write| write.began != began),
        Answer::InDoubt => {}
    }
    answer
}

async fn label(Client { world, broker }: Client) {
    let queue = world.pick(&QUEUES);
    let value = world.moment();
    let change = SettingsChange::new().labels(BTreeMap::from([("n".into(), value.to_string())]));
    write(&world, &[(Name::Label(queue), value)], broker.configure(queue, change)).await;
}

async fn pause(Client { world, broker }: Client) {
    let queue = world.pick(&QUEUES);
    let pauses = world.one_in(5);
    let call =
        async { if pauses { broker.pause(queue).await } else { broker.resume(queue).await } };
    write(&world, &[(Name::IsPaused(queue), pauses.into())], call).await;
}

async fn set_schema(Client { world, broker }: Client) {
    if world.one_in(3) {
        write(&world, &[(Name::Schema, 0)], broker.delete_schema("schema")).await;
    } else {
        let value = world.moment();
        let call = broker.register_schema("schema", format!(r#"{{"minimum":{value}}}"#));
        write(&world, &[(Name::Schema, value)], call).await;
    }
}

async fn set_schedule(Client { world, broker }: Client) {
    if world.one_in(3) {
        write(&world, &[(Name::Schedule, 0)], broker.delete_schedule("schedule")).await;
    } else {
        let value = world.moment();
        let schedule = NewSchedule::new(Timing::cron("@hourly"), HOURS, "").max_runs(value);
        write(&world, &[(Name::Schedule, value)], broker.set_schedule("schedule", schedule)).await;
    }
}

async fn run_each_second(Client { world, broker }: Client) {
    let result = match world.below(4) {
        0 => {
            broker
                .set_schedule(TICKS, NewSchedule::new(Timing::cron("* * * * * *"), TICKS, ""))
                .await
        }
        1 => broker.pause_schedule(TICKS).await,
        _ => broker.resume_schedule(TICKS).await,
    };
    if let Answer::Done(schedule) = world.answer(result) {
        let seen = &mut world.settings.borrow_mut().runs_seen;
        *seen = schedule.runs.max(*seen);
    }
}

pub fn audit(Client { world, broker }: &Client) {
    let schema = world.finish_retrying(async || broker.schema("schema").await);
    let minimum =
        |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap()["minimum"].as_u64();
    let schedule = world.finish_retrying(async || broker.schedule("schedule").await);
    let mut found = vec![
        (Name::Schema, schema.and_then(|schema| minimum(&schema.schema))),
        (Name::Schedule, schedule.and_then(|schedule| schedule.max_runs.finite())),
    ];
    for name in QUEUES {
        let queue = world.finish_retrying(async || broker.queue(name).await);
        let label = queue.as_ref().and_then(|queue| queue.settings.labels.get("n")?.parse().ok());
        found.extend([
            (Name::Label(name), label),
            (Name::IsPaused(name), queue.map(|queue| queue.paused.into())),
        ]);
    }
    let ticks = world.finish_retrying(async || broker.schedule(TICKS).await);
    let next_run = ticks.as_ref().and_then(|ticks| ticks.next_runs.first().copied());
    let is_stranded = next_run > Some(world.now() + Duration::from_hours(2));
    assert!(!is_stranded, "a schedule's next run is stranded in the future: {ticks:?}");
    let sent = world
        .finish_retrying(async || broker.queue(TICKS).await)
        .map_or(0, |queue| queue.counts.ready);

    let mut settings = world.settings.borrow_mut();
    let writes = std::mem::take(&mut settings.writes);
    for (name, value) in found {
        let value = value.unwrap_or(0);
        let possible: Vec<_> =
            writes.iter().filter(|write| write.name == name && !write.is_overwritten).collect();
        let is_first_life = writes.is_empty();
        assert!(
            possible.iter().any(|write| write.value == value) || is_first_life && value == 0,
            "{name:?} is {value}, and none of {possible:?}"
        );
        settings.set(name, value);
    }
    let (runs, history) = ticks.map(|ticks| (ticks.runs, ticks.history)).unwrap_or_default();
    assert_eq!(runs, sent, "each run sends one message");
    assert!(runs >= settings.runs_seen, "runs are lost");
    // After each jump back a schedule goes on from the present, which can be a time that has run.
    let turns_back = history.windows(2).filter(|runs| runs[0].due_at <= runs[1].due_at).count();
    assert!(turns_back <= world.clock.borrow().jumps_back, "a time has run twice: {history:?}");
    // The latest runs may have happened since the broker started, and so may not be synced.
    settings.runs_audited = settings.runs_seen;
    settings.runs_seen = runs;
}
