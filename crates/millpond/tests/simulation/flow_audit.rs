//! Checks all that the broker holds of flows against their model, and runs them to their end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millpond::{Exchange, Filter, Message, Outcome, Receive, Redrive, State};

use crate::body::{self, Serial};
use crate::flow_calls::{Action, Settling, begin_sweep, deliver};
use crate::flows::{LETTERS, MOVING, QUEUES, Step, Sweep, id_of, is_waiting};
use crate::world::Client;

/// The steps that are unfinished or dead, each with the queue that it is in.
type Found = BTreeMap<Serial, (&'static str, Message)>;

/// Lists the queues until two rounds agree. The timer may still be catching up, and could otherwise
/// move a dead letter between the listings of its two queues.
fn find_all(Client { world, broker }: &Client) -> Found {
    let list = || {
        world.let_threads_finish();
        let of_queue = |queue| {
            let all = Filter::new().limit(10_000);
            let page = world.finish_retrying(async || broker.messages(queue, all.clone()).await);
            page.into_iter().flat_map(|page| page.items).map(move |job| (queue, job))
        };
        let jobs = QUEUES.into_iter().flat_map(of_queue);
        jobs.filter(|(_, job)| !matches!(job.state, State::Done | State::Canceled)).collect()
    };
    let mut last: Vec<_> = list();
    while std::mem::replace(&mut last, list()) != last {}
    let mut found = Found::new();
    for (queue, job) in last {
        let twin = found.insert(body::serial_in(&job.body), (queue, job));
        assert_eq!(twin, None, "this step is also in {queue}");
    }
    found
}

/// Checks the flows after a start of the broker, which has synced all that it found. So those that
/// have ended can leave the model.
pub fn audit(client: &Client) {
    let found = check_all(client);
    let mut flows = client.world.flows.borrow_mut();
    let open: BTreeSet<_> = found.keys().map(|serial| flows.steps[serial].flow).collect();
    flows.steps.retain(|_, step| open.contains(&step.flow));
    // The other receipts are kept, since they have to work after a restart if their leases do.
    flows.leases.retain(|lease| found.contains_key(&lease.step));
    flows.audited_at = client.world.moment();
}

fn check_all(client: &Client) -> Found {
    let world = &client.world;
    let began = world.moment();
    let found = find_all(client);
    let mut flows = world.flows.borrow_mut();
    flows.sweeps.clear();
    // What has gone for no reason was never stored, and has to leave the model before it can be
    // taken for a member.
    flows.steps.retain(|serial, step| {
        let is_missing = !found.contains_key(serial) && !step.may_be_done && !step.may_be_lost;
        assert!(!is_missing || step.stored_at.is_none(), "step {serial} is lost: {step:?}");
        !is_missing
    });
    for (serial, step) in &mut flows.steps {
        if found.contains_key(serial) {
            step.stored_at.get_or_insert(began);
            (step.may_be_done, step.may_be_lost) = (false, false);
        } else {
            step.gone_at.get_or_insert(began);
        }
    }
    for (queue, job) in found.values() {
        flows.see(world, queue, job, world.moment());
    }
    drop(flows);

    for (serial, (queue, job)) in &found {
        let flows = world.flows.borrow();
        let step = &flows.steps[serial];
        check_story(client, *serial, step, queue);
        if is_waiting(job) {
            check_waiting(client, *serial, step, &found);
        }
    }
    found
}

fn check_story(Client { world, broker }: &Client, serial: Serial, step: &Step, queue: &str) {
    let read = |queue| world.finish_retrying(async || broker.message(queue, &id_of(serial)).await);
    if !step.story.is_empty() {
        step.story.check(world, &read(queue).unwrap());
    }
    if queue == LETTERS {
        world.count("dead letters in one queue");
        // The trace goes after the `dedupe_window`, or with a purge.
        if let Some(trace) = read(MOVING) {
            let address = trace.moved_to().map(|to| (&*to.queue, to.id.clone()));
            assert_eq!((trace.state, address), (State::Dead, Some((LETTERS, id_of(serial)))));
        }
    }
}

/// Checks that a follower has a reason to wait, and that its bundles have what it will need.
fn check_waiting(Client { world, broker }: &Client, serial: Serial, step: &Step, found: &Found) {
    let flows = world.flows.borrow();
    let holds = |(queue, member): &(&str, Message)| {
        !step.takes_any || *queue != LETTERS && member.state != State::Dead
    };
    let is_held = flows.members(step).any(|(member, _)| found.get(&member).is_some_and(holds));
    assert!(is_held, "step {serial} is stranded: {step:?}");
    world.count("waiting followers checked");

    let pages = step.after.iter().filter_map(|name| {
        world.finish_retrying(async || broker.bundle_results(name, None, 1000).await)
    });
    let listed: Vec<_> = pages.flat_map(|page| page.items).collect();
    // While a follower was dead, the bundles that it waits for may have been removed.
    let may_have_been_dead = step.may_be_redriven && flows.may_have_lost_a_member(step);
    for awaited in flows.awaited(world, step) {
        let member = &flows.steps[&awaited];
        let Some(shown) = listed.iter().find(|shown| shown.id == id_of(awaited)) else {
            let may_have_gone = may_have_been_dead || step.may_be_late_for_its_bundles(world);
            assert!(may_have_gone, "the bundles of step {serial} lack step {awaited}: {member:?}");
            continue;
        };
        let state = match found.get(&awaited) {
            Some((LETTERS, _)) => State::Dead,
            Some((_, job)) => job.state,
            None => State::Done,
        };
        assert_eq!(shown.state, state, "step {serial} waits for step {awaited}: {member:?}");
        if member.result.is_some() {
            assert_eq!(shown.result, member.result, "the result of step {awaited}");
            world.count("members' results checked");
        }
    }
}

/// Checks that every flow comes to its end once the faults are over, however full the disk is. At
/// first only followers that dead members hold may be left, and after redrives nothing at all.
pub fn drain(client: &Client) {
    let Client { world, broker } = client;
    let mut idle_rounds = 0;
    let mut queues = &QUEUES[..2];
    loop {
        let began = world.moment();
        // A receive would make a queue that is missing, for which a full disk has no room.
        let exists =
            |name: &&str| world.finish_retrying(async || broker.queue(name).await).is_some();
        let existing: Vec<_> = queues.iter().copied().filter(exists).collect();
        let next = Exchange::new(existing.clone(), Receive::new().max(100));
        let got = match existing.is_empty() {
            true => Default::default(),
            false => world.finish_retrying(async || broker.exchange(next.clone()).await).unwrap(),
        };
        world.flows.borrow_mut().leases.clear();
        idle_rounds = if got.messages.is_empty() { idle_rounds + 1 } else { 0 };
        deliver(world, got.messages, began);
        let leases = std::mem::take(&mut world.flows.borrow_mut().leases);
        for lease in leases {
            let ack = Settling::begin(world, lease.clone(), Action::Ack);
            let call = async || broker.ack_with(lease.queue, [&lease.receipt], ack.json()).await;
            assert_eq!(world.finish_retrying(call), Some(vec![Outcome::Ok]), "{lease:?}");
            ack.confirm(world);
        }
        if idle_rounds == 0 {
            continue;
        }
        let left = check_all(client);
        if left.is_empty() {
            return;
        }
        assert!(idle_rounds < 10, "these steps are stuck: {left:?}");
        let is_at_rest = |(queue, job): &(&str, Message)| {
            *queue == LETTERS || job.state == State::Dead || is_waiting(job)
        };
        if left.values().all(is_at_rest) {
            queues = &QUEUES;
            for queue in QUEUES {
                begin_sweep(world, Sweep::Redrive(queue));
                world.finish_retrying(async || broker.redrive(queue, Redrive::All).await);
            }
        }
        world.pass(Duration::from_secs(10));
    }
}
