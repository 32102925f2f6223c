//! Checks on what is kept for a while: delayed jobs, finished jobs, their ids and the idempotency
//! keys of commits. None may go early, however the clock moves.

use std::time::Duration;

use millpond::internals::*;
use millpond::{Commit, ErrorCode, Nack, NewMessage, Outcome, Receive, SettingsChange, State};
use millpond_core::check::IDEMPOTENCY_WINDOW;

use crate::clock::Clock;
use crate::waits::{Jumps, Wait};
use crate::world::{Answer, Call, Client, Moment, World};

pub const CALLS: &[Call] = &[
    (10, |client| Box::pin(delay_a_job(client))),
    (20, |client| Box::pin(finish_a_job(client))),
    (40, |client| Box::pin(look_for_one(client))),
];

/// The queue for these checks. No other calls use it, so only time removes anything from it.
pub const QUEUE: &str = "kept";
const DELAY: Duration = Duration::from_mins(2);
const KEEP_JOBS: Duration = Duration::from_mins(2);
/// The queue's `dedupe_window`. Ids are kept for longer than jobs, so that they are also checked
/// once their jobs have gone.
const KEEP_IDS: Duration = Duration::from_mins(5);
const MOST_WATCHED: usize = 16;

pub fn settings() -> SettingsChange {
    // With `keep_last`, a job would still be there although its retention had ended early.
    let settings = SettingsChange::new().keep_last(0);
    settings.keep_finished(KEEP_JOBS).keep_dead(KEEP_JOBS).dedupe_window(KEEP_IDS)
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Delay,
    Job,
    Id,
    Token,
}

/// Something that must stay until its wait is over.
#[derive(Debug)]
struct WatchedItem {
    kind: Kind,
    /// The job's id, or the idempotency key.
    name: String,
    wait: Wait,
}

#[derive(Default)]
pub struct Kept {
    watched: Vec<WatchedItem>,
    audited_at: Moment,
}

impl WatchedItem {
    fn may_be_over(&self, clock: &Clock) -> bool {
        match self.kind {
            Kind::Delay => self.wait.may_be_over(clock),
            Kind::Job | Kind::Id | Kind::Token => self.wait.may_end_retention(clock),
        }
    }
}

impl Kept {
    pub fn forget_unsynced(&mut self) {
        self.watched.retain(|item| item.wait.since < self.audited_at);
    }
}

/// Starts watching an item. Its wait was begun by a call that started at `began`, and has just been
/// answered.
fn watch(world: &World, kind: Kind, name: String, began: Moment) {
    let length = match kind {
        Kind::Delay => DELAY,
        Kind::Job => KEEP_JOBS,
        Kind::Id => KEEP_IDS,
        Kind::Token => IDEMPOTENCY_WINDOW,
    };
    let clock = world.clock.borrow();
    let watched = &mut world.kept.borrow_mut().watched;
    let wait = Wait::of_call(&clock, began, world.moment(), length);
    watched.retain(|item| !item.may_be_over(&clock));
    if watched.len() < MOST_WATCHED {
        watched.push(WatchedItem { kind, name, wait });
    }
}

async fn delay_a_job(Client { world, broker }: Client) {
    let began = world.moment();
    let sent = broker.send(QUEUE, NewMessage::new("later").delay(DELAY)).await;
    if let Answer::Done(sent) = world.answer(sent) {
        watch(&world, Kind::Delay, sent.id, began);
    }
}

async fn finish_a_job(Client { world, broker }: Client) {
    let began = world.moment();
    let name = format!("kept {began}");
    let commit = Commit::new().send(QUEUE, NewMessage::new("first").id(&name));
    let Answer::Done(_) =
        world.answer(broker.commit(commit.idempotency_key(Some(name.clone()))).await)
    else {
        return;
    };
    watch(&world, Kind::Token, name, began);

    // Other callers may have left jobs behind.
    let Answer::Done(jobs) = world.answer(broker.receive(QUEUE, Receive::new().max(2)).await)
    else {
        return;
    };
    for job in jobs {
        let began = world.moment();
        let receipts = vec![job.receipt];
        let outcomes = match world.one_in(3) {
            true => broker.nack(QUEUE, receipts, Nack::new().dead()).await,
            false => broker.ack(QUEUE, receipts).await,
        };
        if matches!(world.answer(outcomes), Answer::Done(outcomes) if outcomes == [Outcome::Ok]) {
            // Checking an id can replace its job, so only one of the two is watched.
            let watches_id = job.message.id.starts_with("kept ") && world.one_in(2);
            watch(&world, if watches_id { Kind::Id } else { Kind::Job }, job.message.id, began);
        }
    }
}

async fn look_for_one(client: Client) {
    let count = client.world.kept.borrow().watched.len();
    if count > 0 {
        let at = client.world.below(count);
        let item = client.world.kept.borrow_mut().watched.remove(at);
        look_for(&client, item).await;
    }
}

/// Checks that an item is still there, unless its wait may be over. Checking an id or an
/// idempotency key that has gone stores it anew, so an item is watched again only if it is found.
async fn look_for(Client { world, broker }: &Client, item: WatchedItem) {
    let began = world.moment();
    let WatchedItem { kind, name, wait } = &item;
    // An id is free for as long as its job seems to have finished more than a window in the future.
    let may_be_free = || {
        let clock = world.clock.borrow();
        let latest_finish = clock.latest_since(wait.since);
        let mut shown = clock.shown(began, Moment::MAX);
        matches!(kind, Kind::Id) && shown.any(|time| time + KEEP_IDS <= latest_finish)
    };
    if may_be_free() {
        return world.kept.borrow_mut().watched.push(item);
    }
    let send = |message| Commit::new().send(QUEUE, message);
    let is_there = match kind {
        Kind::Delay | Kind::Job => match broker.message(QUEUE, name).await {
            Err(error) if error.code() == ErrorCode::NotFound => Ok(false),
            found => found.map(|job| !matches!(kind, Kind::Delay) || job.state == State::Scheduled),
        },
        Kind::Id => {
            let sent = broker.commit(send(NewMessage::new("again").id(name))).await;
            sent.map(|sent| sent[0].duplicate)
        }
        Kind::Token => {
            match broker.commit(send("again".into()).idempotency_key(Some(name.clone()))).await {
                Err(error) if error.code() == ErrorCode::IdempotencyMismatch => Ok(true),
                sent => sent.map(|_| false),
            }
        }
    };
    let Answer::Done(is_there) = world.answer(is_there) else { return };
    let clock = world.clock.borrow();
    if item.may_be_over(&clock) || may_be_free() {
        return;
    }
    assert!(is_there, "this has gone early: {item:?}");
    let jumps = wait.jumps(&clock);
    match (kind, jumps) {
        (_, Jumps::NoneBack) => {}
        (Kind::Delay, _) => world.count("delays kept through a jump back"),
        (Kind::Job, _) => world.count("jobs kept through a jump back"),
        (Kind::Id, _) => world.count("ids kept through a jump back"),
        (Kind::Token, _) => world.count("tokens kept through a jump back"),
    }
    if jumps == Jumps::BackAndForthInSteps {
        world.count("things kept through a return in steps");
    }
    world.kept.borrow_mut().watched.push(item);
}

pub fn audit(client: &Client) {
    let world = &client.world;
    let watched = std::mem::take(&mut world.kept.borrow_mut().watched);
    for item in watched {
        world.finish(look_for(client, item));
    }
    world.kept.borrow_mut().audited_at = world.moment();
}
