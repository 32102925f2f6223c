//! A queue that is used as SQS's are: it is created on purpose, its sends have deduplication keys,
//! its receives take runs or shares, and its `ttl` changes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millpond::internals::*;
use millpond::{Commit, Filter, Limit, NewMessage, Receive, SettingsChange, State};
use millpond_core::operations::{AmendQueue, CreateQueue};
use millpond_core::{Amendment, Batching};

use crate::body::{self, Serial};
use crate::world::{Answer, Call, Client};

pub const CALLS: &[Call] = &[
    (15, |client| Box::pin(send(client))),
    (4, |client| Box::pin(receive(client))),
    (3, |client| Box::pin(change_ttl(client))),
];

/// The queue for these checks. No other calls use it.
pub const QUEUE: &str = "deduped";
/// A time that no jump of the clock reaches.
const AGES: Duration = Duration::from_hours(24 * 365 * 200);

#[derive(Default)]
pub struct Deduped {
    /// The id of each job whose send was confirmed. Its serial is its deduplication key.
    ids: BTreeMap<Serial, String>,
    /// The jobs that a caller has tried to ack.
    acked: BTreeSet<Serial>,
    /// The latest `ttl` that was confirmed, if no later one is in doubt.
    ttl: Option<Duration>,
    is_changing_ttl: bool,
}

fn commit_of(serial: Serial) -> Commit {
    let key = (serial % 2).to_string();
    let message = NewMessage::new(body::of(serial)).key(key).dedupe_key(serial.to_string());
    Commit::new().send(QUEUE, message).needing_queues()
}

async fn send(Client { world, broker }: Client) {
    let settings =
        SettingsChange::new().dedupe_window(AGES).ttl(AGES).max_attempts(Limit::Unlimited);
    let settings = match world.one_in(3) {
        true => settings.key_concurrency(Limit::Unlimited).key_share(1),
        false => settings,
    };
    world.answer(broker.call(CreateQueue::new(QUEUE, settings)).await);
    for _ in 0..world.pick(&[1, 3]) {
        let serial = world.moment();
        let Answer::Done(sent) = world.answer(broker.commit(commit_of(serial)).await) else {
            return;
        };
        assert!(!sent[0].duplicate, "the new key {serial} is taken");
        world.deduped.borrow_mut().ids.insert(serial, sent[0].id.clone());
    }
}

async fn receive(Client { world, broker }: Client) {
    let request = Receive::new().max(3).batching(Batching::Runs).without_creating();
    let Answer::Done(jobs) = world.answer(broker.receive(QUEUE, request).await) else { return };
    for pair in jobs.windows(2).filter(|pair| pair[0].key == pair[1].key) {
        let [first, second] = [0, 1].map(|at| body::serial_in(&pair[at].body));
        assert!(first < second, "job {first} comes before {second} in its run");
        world.count("runs checked");
    }
    world.deduped.borrow_mut().acked.extend(jobs.iter().map(|job| body::serial_in(&job.body)));
    world.answer(broker.ack(QUEUE, jobs.into_iter().map(|job| job.receipt)).await);
}

async fn change_ttl(Client { world, broker }: Client) {
    let Answer::Done(queue) = world.answer(broker.queue(QUEUE).await) else { return };
    if std::mem::replace(&mut world.deduped.borrow_mut().is_changing_ttl, true) {
        return;
    }
    world.deduped.borrow_mut().ttl = None;
    let ttl = AGES + Duration::from_secs(world.moment());
    let amendment = Amendment { seen: queue.settings, change: SettingsChange::new().ttl(ttl) };
    let answer = world.answer(broker.call(AmendQueue::new(QUEUE, amendment)).await);
    let mut model = world.deduped.borrow_mut();
    model.ttl = matches!(answer, Answer::Done(true)).then_some(ttl);
    model.is_changing_ttl = matches!(answer, Answer::InDoubt);
}

/// Checks the keys, the jobs and their `ttl`, and then deletes the queue so that it does not fill
/// the disk.
pub fn audit(Client { world, broker }: &Client) {
    let Deduped { ids, acked, ttl, .. } = world.deduped.take();
    let all = Filter::new().limit(10_000);
    let page = world.finish_retrying(async || broker.messages(QUEUE, all.clone()).await);
    let jobs = page.map(|page| page.items).unwrap_or_default();
    for (serial, id) in &ids {
        assert!(acked.contains(serial) || jobs.iter().any(|job| job.id == *id), "{serial} is lost");
        let again =
            world.finish_retrying(async || broker.commit(commit_of(*serial)).await).unwrap();
        assert!(again[0].duplicate && again[0].id == *id, "the key {serial} is forgotten");
        world.count("deduplication keys checked");
    }
    for job in jobs.iter().filter(|job| ttl.is_some() && !job.state.is_finished()) {
        assert_eq!(job.expires_at, ttl.map(|ttl| job.created_at + ttl), "{job:?}");
        world.count("changed ttls checked");
    }
    if jobs.iter().any(|job| job.state == State::Ready)
        && jobs.iter().all(|job| !matches!(job.state, State::Leased | State::Scheduled))
    {
        let next = world.finish_retrying(async || broker.receive(QUEUE, Receive::new()).await);
        assert!(!next.unwrap().is_empty(), "these jobs are stuck: {jobs:?}");
    }
    world.finish_retrying(async || broker.delete_queue(QUEUE).await);
}
