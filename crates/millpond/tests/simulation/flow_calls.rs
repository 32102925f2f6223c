//! The calls on flows, and what each answer means for [`Flows`](crate::flows::Flows).

use std::collections::BTreeSet;
use std::time::Duration;

use millpond::{
    Claims, Commit, Delivery, ErrorCode, Exchange, Json, Nack, NewMessage, Outcome, Purge, Receive,
    Redrive, Result, State,
};

use crate::body::{self, Serial};
use crate::flows::{LETTERS, Lease, MOVING, QUEUES, STAYING, Step, Sweep, id_of};
use crate::story::error_of;
use crate::world::{Answer, Call, Client, Moment, World};

pub const CALLS: &[Call] = &[
    (25, |client| Box::pin(start_a_flow(client))),
    (150, |client| Box::pin(work(client))),
    (8, |client| Box::pin(act_on_a_step(client))),
    (5, |client| Box::pin(sweep(client))),
];

/// No flow starts while so many have unfinished steps, so that workers get to the end of most.
const MOST_FLOWS: usize = 4;

/// Steps that are sent together.
#[derive(Default)]
struct Sending {
    commit: Commit,
    steps: Vec<Serial>,
}

impl Sending {
    fn add(mut self, world: &World, step: Step) -> Self {
        let serial = world.moment();
        let queue = world.pick(&[STAYING, MOVING]);
        let mut message = NewMessage::new(body::of(serial)).id(id_of(serial));
        message = step.bundle.iter().fold(message, NewMessage::bundle);
        message = step.after.iter().fold(message, NewMessage::after);
        if step.takes_any {
            message = message.after_any();
        }
        // A lapse can use up the attempts of such a step without any caller seeing it.
        let is_fragile = world.one_in(8);
        message = match world.below(8) {
            _ if is_fragile => message.max_attempts(1),
            0 => message.delay(Duration::from_millis(500)),
            1 => message.key("key"),
            _ => message,
        };
        let step = Step { queue, may_have_failed: is_fragile, ..step };
        world.note(format_args!("step {serial} is {step:?}"));
        let mut flows = world.flows.borrow_mut();
        flows.steps.insert(serial, Step::default());
        flows.change(serial, |new| *new = step);
        self.steps.push(serial);
        Self { commit: self.commit.send(queue, message), ..self }
    }

    async fn send(self, Client { world, broker }: &Client) -> Answer<()> {
        let answer = world.answer(broker.commit(self.commit).await.map(drop));
        let mut flows = world.flows.borrow_mut();
        for serial in self.steps {
            match answer {
                Answer::Done(()) => {
                    flows.change(serial, |step| _ = step.stored_at.get_or_insert(world.moment()))
                }
                Answer::Refused => {
                    let step = flows.steps.remove(&serial).unwrap();
                    assert_eq!(step.stored_at, None, "step {serial} was refused, and yet seen");
                }
                Answer::InDoubt => {}
            }
        }
        answer
    }
}

/// Sends the members of one or two bundles, in any number of requests, and then what follows them.
/// All followers go in one request, so none of them can meet a later bundle of the same name.
async fn start_a_flow(client: Client) {
    let world = &client.world;
    let open: BTreeSet<_> = (world.flows.borrow().steps.values())
        .filter_map(|step| step.gone_at.is_none().then_some(step.flow))
        .collect();
    if open.len() >= MOST_FLOWS {
        return;
    }
    let flow = world.moment();
    let [left, right, middle] = ["left", "right", "middle"].map(|name| format!("{name} {flow}"));
    let firsts = if world.one_in(2) { vec![left] } else { vec![left, right] };
    let mut sending = Sending::default();
    for name in &firsts {
        for _ in 0..world.pick(&[1, 1, 2, 3]) {
            sending =
                sending.add(world, Step { flow, bundle: Some(name.clone()), ..Step::default() });
            if world.one_in(4) {
                let Answer::Done(()) = std::mem::take(&mut sending).send(&client).await else {
                    return;
                };
            }
        }
    }
    let follower = |after: &[String], bundle: Option<&String>| Step {
        flow,
        bundle: bundle.cloned(),
        after: after.to_vec(),
        takes_any: world.one_in(4),
        ..Step::default()
    };
    if world.one_in(2) {
        sending = sending.add(world, follower(&firsts, None));
    } else {
        // The end of a chain is sent first, since any order works in one request.
        let last = [middle.clone(), firsts[firsts.len() - 1].clone()];
        sending = sending.add(world, follower(&last[..world.pick(&[1, 2])], None));
        for _ in 0..world.pick(&[1, 2]) {
            sending = sending.add(world, follower(&firsts[..1], Some(&middle)));
        }
    }
    sending.send(&client).await;
}

/// What a worker does with a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Ack,
    Fail,
    MakeDead,
    Release,
    Report,
}

/// A settlement that is about to be made.
pub struct Settling {
    lease: Lease,
    action: Action,
    began: Moment,
}

impl Settling {
    pub fn begin(world: &World, lease: Lease, action: Action) -> Self {
        let began = world.moment();
        world.note(format_args!("{action:?} {lease:?}"));
        let mut flows = world.flows.borrow_mut();
        flows.change(lease.step, |step| match action {
            Action::Ack if lease.queue == LETTERS => step.may_be_lost = true,
            Action::Ack => step.may_be_done = true,
            Action::MakeDead => step.may_have_failed = true,
            _ => {}
        });
        Self { lease, action, began }
    }

    /// Returns the result of an ack, or the progress of a report.
    pub fn json(&self) -> Json {
        Json::new(&self.began).unwrap()
    }

    fn nack(&self) -> Nack {
        let nack = Nack::new().error(error_of(self.began));
        if self.action == Action::MakeDead { nack.dead() } else { nack }
    }

    fn add_to(&self, exchange: Exchange) -> Exchange {
        let Lease { queue, receipt, .. } = &self.lease;
        match self.action {
            Action::Ack => exchange.ack(queue, receipt, Some(self.json())),
            Action::Fail | Action::MakeDead => exchange.nack(queue, receipt, self.nack()),
            Action::Release => exchange.release(queue, receipt, Duration::ZERO),
            Action::Report => exchange.extend(queue, receipt, None, Some(self.json())),
        }
    }

    async fn make(&self, Client { world, broker }: &Client) -> Result<Outcome> {
        let Lease { queue, receipt, .. } = &self.lease;
        let claims = world.pick(&[Claims::Late, Claims::Receipts])(vec![receipt.clone()]);
        Ok(match self.action {
            Action::Ack => broker.ack_with(queue, claims, self.json()).await?[0],
            Action::Fail | Action::MakeDead => broker.nack(queue, claims, self.nack()).await?[0],
            Action::Release => broker.release(queue, claims, Duration::ZERO).await?[0],
            Action::Report => broker.report_progress(queue, claims, self.json()).await?[0].outcome,
        })
    }

    /// Records that the settlement has been accepted.
    pub fn confirm(&self, world: &World) {
        let Self { lease, action, began } = self;
        world.note(format_args!("{action:?} of step {} is confirmed", lease.step));
        let mut flows = world.flows.borrow_mut();
        let step = flows.steps.get_mut(&lease.step).expect("a step that has gone is settled");
        assert!(step.gone_at.is_none_or(|at| at > *began), "{lease:?} outlives its step: {step:?}");
        match action {
            Action::Ack => {
                step.gone_at.get_or_insert(world.moment());
                if lease.queue != LETTERS {
                    step.done_at.get_or_insert(world.moment());
                    let earlier = step.result.replace(self.json());
                    assert_eq!(earlier, None, "step {} is acked twice", lease.step);
                }
            }
            Action::Fail | Action::MakeDead => step.story.failures.push(*began),
            // The lease is offered again only now, so that a step's reports are made in order.
            Action::Report => {
                step.story.reports.push(*began);
                flows.leases.push(lease.clone());
            }
            Action::Release => {}
        }
    }
}

fn take_lease(world: &World) -> Option<Lease> {
    let leases = &mut world.flows.borrow_mut().leases;
    (!leases.is_empty()).then(|| leases.swap_remove(world.below(leases.len())))
}

fn settle_somehow(world: &World, lease: Lease) -> Settling {
    use Action::*;
    let action = world.pick(&[Ack, Ack, Ack, Ack, Ack, Fail, MakeDead, Release, Report, Report]);
    Settling::begin(world, lease, action)
}

/// Checks and records the steps that were returned by a receive that started at `began`.
pub fn deliver(world: &World, got: Vec<(String, Delivery)>, began: Moment) {
    let mut flows = world.flows.borrow_mut();
    for (queue, Delivery { message, receipt, .. }) in got {
        let queue = QUEUES.into_iter().find(|name| *name == queue).unwrap();
        let step = flows.see(world, queue, &message, began);
        world.note(format_args!("step {step} is delivered from {queue} with {receipt}"));
        flows.leases.push(Lease { step, queue, receipt });
    }
}

async fn work(client: Client) {
    let world = &client.world;
    match take_lease(world) {
        Some(lease) if world.one_in(6) => add_a_member(&client, lease).await,
        Some(lease) if world.one_in(2) => _ = settle(&client, settle_somehow(world, lease)).await,
        lease => exchange(&client, lease).await,
    }
}

/// Makes one settlement, and returns whether it was accepted.
async fn settle(client: &Client, settling: Settling) -> bool {
    let answer = client.world.answer(settling.make(client).await);
    let is_accepted = matches!(answer, Answer::Done(Outcome::Ok));
    if is_accepted {
        settling.confirm(&client.world);
    }
    is_accepted
}

async fn exchange(Client { world, broker }: &Client, lease: Option<Lease>) {
    let began = world.moment();
    let leases = lease.into_iter().chain(take_lease(world));
    let settlings: Vec<_> = leases.map(|lease| settle_somehow(world, lease)).collect();
    // Dead letters are mostly left alone, so that they hold their followers for a while.
    let queues = &QUEUES[..world.pick(&[2, 2, 2, 3])];
    let wait = Duration::from_millis(if world.one_in(10) { 100 } else { 0 });
    let most = world.pick(&[1, 2, 4]);
    let exchange = Exchange::new(queues.iter().copied(), Receive::new().max(most).wait(wait));
    let exchange = settlings.iter().fold(exchange, |all, settling| settling.add_to(all));
    let exchange = if world.one_in(2) { exchange.late() } else { exchange };
    // Even an exchange that is refused may have made some of its settlements.
    let Answer::Done(answer) = world.answer(broker.exchange(exchange).await) else { return };
    world.count("exchanges");
    assert!(answer.settled.len() == settlings.len() && answer.messages.len() <= most, "{answer:?}");
    for (settling, settled) in settlings.iter().zip(answer.settled) {
        if settled.outcome == Outcome::Ok {
            settling.confirm(world);
        }
    }
    deliver(world, answer.messages, began);
}

/// Has a running member add another to its bundle, with its ack or before it.
async fn add_a_member(client: &Client, lease: Lease) {
    let world = &client.world;
    let child = world.flows.borrow().steps.get(&lease.step).map(|parent| Step {
        flow: parent.flow,
        bundle: parent.bundle.clone(),
        parent: Some(lease.step),
        came_with_an_ack: world.one_in(2),
        ..Step::default()
    });
    let Some(child) = child.filter(|child| child.bundle.is_some() && lease.queue != LETTERS) else {
        settle(client, Settling::begin(world, lease, Action::Ack)).await;
        return;
    };
    let goes_first = !child.came_with_an_ack;
    let mut sending = Sending::default().add(world, child);
    if goes_first {
        let serial = sending.steps[0];
        if let Answer::Done(()) = sending.send(client).await
            && settle(client, Settling::begin(world, lease, Action::Ack)).await
        {
            world.flows.borrow_mut().change(serial, |child| child.came_before_an_ack = true);
        }
    } else {
        let ack = Settling::begin(world, lease.clone(), Action::Ack);
        sending.commit = sending.commit.ack_with(lease.queue, lease.receipt, ack.json());
        if let Answer::Done(()) = sending.send(client).await {
            ack.confirm(world);
        }
    }
}

/// Picks a step that may be unfinished, and returns it with the queue that it was last seen in.
fn pick_step(world: &World) -> Option<(Serial, &'static str)> {
    let flows = world.flows.borrow();
    let open = flows.steps.iter().filter(|(_, step)| step.gone_at.is_none());
    let (serial, step) = world.random().choice(open.collect::<Vec<_>>())?;
    Some((*serial, if step.moved_at.is_some() { LETTERS } else { step.queue }))
}

/// Cancels one step, or retries it.
async fn act_on_a_step(Client { world, broker }: Client) {
    let Some((serial, queue)) = pick_step(&world) else { return };
    let began = world.moment();
    if world.one_in(4) {
        world.note(format_args!("cancel step {serial} in {queue}"));
        world.flows.borrow_mut().change(serial, |step| step.may_be_lost = true);
        if let Answer::Done(1) = world.answer(broker.cancel(queue, [id_of(serial)]).await) {
            let mut flows = world.flows.borrow_mut();
            flows.change(serial, |step| _ = step.gone_at.get_or_insert(world.moment()));
        }
        return;
    }
    world.note(format_args!("retry step {serial} in {queue}"));
    world.flows.borrow_mut().change(serial, |step| step.may_be_redriven = true);
    let retried = match broker.retry(queue, &id_of(serial)).await {
        Err(error) if error.code() == ErrorCode::InUse => return,
        retried => retried,
    };
    if let Answer::Done(job) = world.answer(retried) {
        world.count("retries");
        assert!(matches!(job.state, State::Ready | State::Scheduled), "after a retry: {job:?}");
        world.flows.borrow_mut().see(&world, queue, &job, began);
    }
}

/// Notes that a sweep begins, and returns its key in the model.
pub fn begin_sweep(world: &World, sweep: Sweep) -> Moment {
    world.note(format_args!("{sweep:?}"));
    let mut flows = world.flows.borrow_mut();
    for step in flows.steps.values_mut() {
        step.undergo(&sweep);
    }
    let began = world.moment();
    flows.sweeps.insert(began, sweep);
    began
}

async fn sweep(client: Client) {
    let Client { world, broker } = &client;
    let queue = world.pick(&QUEUES);
    if world.one_in(3) {
        return cancel_a_bundle(&client).await;
    }
    let redrives = world.one_in(2);
    let began = begin_sweep(world, if redrives { Sweep::Redrive } else { Sweep::Purge }(queue));
    let states = [State::Dead, State::Ready, State::Scheduled];
    let result = match world.below(4) {
        _ if redrives => broker.redrive(queue, Redrive::All).await,
        0 => broker.delete_queue(queue).await.map(|_| 0),
        1 => broker.purge(queue, Purge::All).await,
        _ => broker.purge(queue, Purge::State(world.pick(&states))).await,
    };
    if !matches!(world.answer(result), Answer::InDoubt) {
        world.flows.borrow_mut().sweeps.remove(&began);
    }
}

async fn cancel_a_bundle(Client { world, broker }: &Client) {
    let Some((serial, _)) = pick_step(world) else { return };
    let Some(name) = world.flows.borrow().steps[&serial].bundle.clone() else { return };
    // A step that has been dead may belong to an earlier bundle of this name, and so may stay.
    let reached: Vec<_> = {
        let flows = world.flows.borrow();
        let is_reached = |step: &Step| {
            step.stored_at.is_some() && step.is_tied_to(&name) && !flows.may_have_died(step)
        };
        flows.steps.iter().filter(|(_, step)| is_reached(step)).map(|(serial, _)| *serial).collect()
    };
    let began = begin_sweep(world, Sweep::CancelBundle(name.clone()));
    match world.answer(broker.cancel_bundle(&name).await) {
        Answer::Done(_) => {
            world.count("bundles canceled");
            let mut flows = world.flows.borrow_mut();
            for serial in reached {
                flows.change(serial, |step| _ = step.gone_at.get_or_insert(world.moment()));
            }
        }
        Answer::Refused => {}
        Answer::InDoubt => return,
    }
    world.flows.borrow_mut().sweeps.remove(&began);
}
