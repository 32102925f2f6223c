//! Checks on `replace`. A confirmed send is followed by a run of it or of a later one, and a job
//! that has been replaced never runs.

use std::collections::BTreeSet;
use std::time::Duration;

use millpond::{Delivery, Filter, Limit, Message, NewMessage, Receive, SettingsChange, State};

use crate::body::{self, Serial};
use crate::world::{Answer, Call, Client, World};

pub const CALLS: &[Call] =
    &[(20, |client| Box::pin(replace(client))), (10, |client| Box::pin(run(client)))];

/// The queue for these checks. No other calls use it.
pub const QUEUE: &str = "latest";
const KEYS: [&str; 2] = ["one", "two"];

pub fn settings() -> SettingsChange {
    SettingsChange::new().max_attempts(Limit::Unlimited)
}

#[derive(Default)]
pub struct Latest {
    keys: [Key; KEYS.len()],
    /// The jobs that were replaced by a confirmed send.
    replaced: BTreeSet<Serial>,
}

/// What is known of one key's jobs. Only one is sent at a time, so their serials are in order.
#[derive(Debug, Default)]
struct Key {
    /// Whether a send is running or in doubt.
    is_sending: bool,
    /// The latest job that is known to have been stored.
    wanted: Option<Serial>,
    /// The value of `wanted` at the last audit.
    audited: Option<Serial>,
    /// The latest job that has been delivered.
    run: Option<Serial>,
}

impl Latest {
    pub fn forget_unsynced(&mut self) {
        for key in &mut self.keys {
            key.wanted = key.audited;
        }
        self.replaced.clear();
    }

    /// Checks an unfinished job, and returns its serial and what is known of its key.
    fn see(&mut self, job: &Message) -> (Serial, &mut Key) {
        let serial = body::serial_in(&job.body);
        assert!(!self.replaced.contains(&serial), "job {serial} was replaced, and is back");
        let index = KEYS.iter().position(|key| job.key.as_deref() == Some(key)).unwrap();
        (serial, &mut self.keys[index])
    }
}

async fn replace(Client { world, broker }: Client) {
    let index = world.below(KEYS.len());
    if std::mem::replace(&mut world.latest.borrow_mut().keys[index].is_sending, true) {
        return;
    }
    let serial = world.moment();
    let message = NewMessage::new(body::of(serial)).key(KEYS[index]).replace();
    let message = match world.below(4) {
        0 => message.delay(Duration::from_secs(1)),
        1 => message.delay(Duration::from_secs(1)).max_delay(Duration::from_secs(2)),
        _ => message,
    };
    let answer = world.answer(broker.send(QUEUE, message).await);
    let Latest { keys, replaced, .. } = &mut *world.latest.borrow_mut();
    keys[index].is_sending = matches!(answer, Answer::InDoubt);
    if let Answer::Done(sent) = answer {
        world.note(format_args!("job {serial} of key {index} is {sent:?}"));
        let earlier = keys[index].wanted.replace(serial);
        if sent.replaced {
            world.count("jobs replaced");
            replaced.insert(earlier.expect("there was no job to replace"));
        }
    }
}

fn note_run(world: &World, job: &Delivery) {
    let mut latest = world.latest.borrow_mut();
    let (serial, key) = latest.see(job);
    world.note(format_args!("job {serial} runs"));
    key.run = key.run.max(Some(serial));
}

async fn run(Client { world, broker }: Client) {
    let Answer::Done(jobs) = world.answer(broker.receive(QUEUE, Receive::new()).await) else {
        return;
    };
    for job in jobs {
        note_run(&world, &job);
        world.answer(broker.ack(QUEUE, [job.receipt]).await);
    }
}

fn unfinished(Client { world, broker }: &Client) -> Vec<Message> {
    let all = Filter::new().limit(10_000);
    let page = world.finish_retrying(async || broker.messages(QUEUE, all.clone()).await);
    let jobs = page.into_iter().flat_map(|page| page.items);
    jobs.filter(|job| !matches!(job.state, State::Done | State::Canceled)).collect()
}

pub fn audit(client: &Client) {
    let jobs = unfinished(client);
    let mut latest = client.world.latest.borrow_mut();
    for job in &jobs {
        latest.see(job);
    }
    for (name, key) in KEYS.into_iter().zip(&mut latest.keys) {
        let own = jobs.iter().filter(|job| job.key.as_deref() == Some(name));
        let untouched = own.clone().filter(|job| job.attempt == 0 && !job.was_released);
        assert!(untouched.count() <= 1, "a job of {name} has not been replaced: {jobs:?}");
        let waiting = own.map(|job| body::serial_in(&job.body)).max();
        assert!(waiting.max(key.run) >= key.wanted, "the latest of {name} is lost: {key:?}");
        key.wanted = key.wanted.max(waiting);
        key.audited = key.wanted;
        key.is_sending = false;
    }
}

/// Checks that the latest job of each key runs once the faults are over.
pub fn drain(client: &Client) {
    let Client { world, broker } = client;
    for round in 0.. {
        let left = unfinished(client);
        if left.is_empty() {
            break;
        }
        assert!(round < 100, "these jobs are stuck: {left:?}");
        world.pass(Duration::from_secs(10));
        let all = Receive::new().max(KEYS.len());
        for job in world.finish_retrying(async || broker.receive(QUEUE, all.clone()).await).unwrap()
        {
            note_run(world, &job);
            world.finish_retrying(async || broker.ack(QUEUE, [&job.receipt]).await);
        }
    }
    for key in &world.latest.borrow().keys {
        assert!(key.run >= key.wanted, "the latest job has not run: {key:?}");
    }
}
