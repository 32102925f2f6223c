//! The calls on queues, and what each answer means for [`Jobs`](crate::jobs::Jobs).

use std::time::Duration;

use millpond::internals::simulation::Director;
use millpond::internals::*;
use millpond::{
    Broker, Claims, Commit, Filter, Message, Nack, NewMessage, Outcome, Purge, Receive, Redrive,
    Result, State,
};

use crate::body::{self, Serial};
use crate::jobs::{self, Job};
use crate::plan::{KEEP_FINISHED, KEYED, LIMITED, PLAIN, QUEUES};
use crate::repeats;
use crate::settings::{self, Name};
use crate::waiting::{self, Source};
use crate::world::{Answer, Call, Client, Moment, World};

pub const CALLS: &[Call] = &[
    (200, |client| Box::pin(commit(client))),
    (20, |client| Box::pin(repeats::send_again(client))),
    (20, |client| Box::pin(repeats::reuse_an_id(client))),
    (5, |client| Box::pin(repeats::reuse_a_token(client))),
    (200, |client| Box::pin(receive(client))),
    (300, |client| Box::pin(settle(client))),
    (20, |client| Box::pin(finish_by_id(client))),
    (20, |client| Box::pin(list(client))),
    (10, |client| Box::pin(redrive(client))),
    (3, |client| Box::pin(purge(client))),
];

fn some_time(world: &World) -> Duration {
    Duration::from_millis(1 + world.below(4000) as u64)
}

pub fn add_job(world: &World, mut job: Job) -> (Serial, NewMessage) {
    let serial = world.moment();
    let mut jobs = world.jobs.borrow_mut();
    job.may_be_purged = jobs.purges.contains(&job.queue);
    job.possible_removals = job.may_be_purged.into();
    jobs.all.insert(serial, job);
    (serial, NewMessage::new(body::of(serial)))
}

fn new_job(world: &World, queue: &'static str, sent_at: Moment) -> (Serial, NewMessage) {
    let key = (queue == KEYED).then(|| format!("key {}", world.below(5)));
    let chosen_id = (queue == PLAIN && world.one_in(4)).then(|| format!("id {}", world.moment()));
    let job =
        Job { queue, key: key.clone(), chosen_id: chosen_id.clone(), sent_at, ..Job::default() };
    let (serial, message) = add_job(world, job);
    let message = message.priority(world.below(3) as u32);
    let message = match (key, chosen_id, world.below(8)) {
        (Some(key), ..) => message.key(key),
        (_, Some(id), _) => message.id(id),
        (.., 0) => message.delay(some_time(world)),
        (.., 1) => message.ttl(some_time(world)),
        (.., 2) => message.header("serial", serial.to_string()).lease(some_time(world)),
        _ => message,
    };
    (serial, message)
}

/// A lease that is about to be settled.
struct Tried {
    index: usize,
    job: Serial,
    queue: &'static str,
    receipt: String,
    is_void: bool,
    is_fresh: bool,
}

/// Picks a lease and marks it as tried. Mostly it is one that nobody has tried yet, and now and
/// then any.
fn try_lease(world: &World) -> Option<Tried> {
    let mut jobs = world.jobs.borrow_mut();
    let takes_any = world.one_in(6);
    let fit: Vec<_> =
        (0..jobs.leases.len()).filter(|at| takes_any || !jobs.leases[*at].was_tried).collect();
    let index = world.random().choice(fit)?;
    let is_fresh = !std::mem::replace(&mut jobs.leases[index].was_tried, true);
    let lease = &jobs.leases[index];
    let is_void =
        lease.is_settled || lease.is_superseded || jobs.was_gone(lease.job, world.moment());
    if is_void {
        world.count("void receipts tried");
    }
    Some(Tried {
        index,
        job: lease.job,
        queue: lease.queue,
        receipt: lease.receipt.clone(),
        is_void,
        is_fresh,
    })
}

async fn commit(Client { world, broker }: Client) {
    let began = world.moment();
    let mut commit = Commit::new();
    let mut sends = Vec::new();
    let ack = if world.one_in(4) { try_lease(&world) } else { None };
    if let Some(tried) = &ack {
        commit = commit.ack(tried.queue, &tried.receipt);
        world.jobs.borrow_mut().change(tried.job, |job| job.possible_removals += 1);
    }
    let mut queue = world.pick(&QUEUES);
    for _ in 0..world.pick(&[1, 1, 1, 2, 3, 8]) {
        let (serial, message) = new_job(&world, queue, began);
        commit = commit.send(queue, message);
        sends.push(serial);
        queue = world.pick(&[queue, queue, world.pick(&QUEUES)]);
    }
    let acked = ack.as_ref().map(|tried| tried.job);
    world.note(format_args!("commit {began} sends {sends:?} and acks {acked:?}"));
    world.jobs.borrow_mut().commits.insert(began, jobs::Commit { sends, ack: acked });
    let commit = commit.idempotency_key(world.one_in(8).then(|| began.to_string()));

    let answer = world.answer(broker.commit(commit).await);
    let mut jobs = world.jobs.borrow_mut();
    match answer {
        Answer::Done(sent) => {
            world.note(format_args!("commit {began} is confirmed"));
            assert!(!ack.is_some_and(|tried| tried.is_void), "a commit takes a void receipt");
            assert!(sent.iter().all(|sent| !sent.duplicate), "a new id is taken for a known one");
            jobs.confirm(began, world.moment());
        }
        Answer::Refused => jobs.refuse(began),
        Answer::InDoubt => {}
    }
}

async fn receive(client: Client) {
    let queue = client.world.pick(&QUEUES);
    let (wait, _sleeper) = waiting::choose(&client.world, Source::Queue(queue));
    take(&client, queue, wait).await;
}

/// Receives from `queue`, checks the jobs against the model, and returns how many there were.
pub async fn take(Client { world, broker }: &Client, queue: &'static str, wait: Duration) -> usize {
    let began = world.moment();
    let request = Receive::new().max(world.pick(&[1, 1, 3, 8]));
    let Answer::Done(got) = world.answer(broker.receive(queue, request.wait(wait)).await) else {
        return 0;
    };
    let count = got.len();
    world.jobs.borrow_mut().deliver(world, queue, got, began);
    count
}

/// What a caller does with a lease.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Ack,
    Retry,
    MakeDead,
    Release,
    Extend,
}

async fn settle(Client { world, broker }: Client) {
    use Action::*;
    let Some(Tried { index, job: serial, queue, receipt, is_void, is_fresh }) = try_lease(&world)
    else {
        return;
    };
    let began = world.moment();
    let action = world.pick(&[Ack, Ack, Ack, Ack, Ack, Retry, MakeDead, Release, Extend]);
    world.note(format_args!("{action:?} job {serial} with {receipt}"));
    world.jobs.borrow_mut().change(serial, |job| {
        job.possible_removals += u32::from(action == Ack);
        job.may_have_left_its_line |= action == MakeDead;
    });
    let is_late = world.one_in(2);
    let length = some_time(&world);
    let receipts = if is_late { Claims::Late } else { Claims::Receipts }(vec![receipt.clone()]);
    let result = match action {
        Ack => broker.ack(queue, receipts).await,
        Retry => broker.nack(queue, receipts, Nack::new()).await,
        MakeDead => broker.nack(queue, receipts, Nack::new().error("no use").dead()).await,
        Release => broker.release(queue, receipts, world.pick(&[Duration::ZERO, length])).await,
        Extend => broker.extend(queue, receipts, Some(length.into())).await,
    };
    let answer = world.answer(result);
    let is_lost = matches!(&answer, Answer::Done(outcomes) if *outcomes == [Outcome::LeaseLost]);
    if is_lost && is_late && is_fresh && action != Extend {
        check_late_refusal(&Client { world: world.clone(), broker }, index).await;
    }
    let mut jobs = world.jobs.borrow_mut();
    match answer {
        Answer::Done(outcomes) if outcomes == [Outcome::Ok] => {
            world.note(format_args!("{receipt} is settled"));
            assert!(!is_void, "the void receipt {receipt} is taken: {:?}", jobs.leases[index]);
            jobs.leases[index].is_settled |= action != Extend;
            if action == Extend {
                jobs.check_limits_of_extended(serial, began);
            }
            if is_late && jobs.leases[index].wait.is_none() {
                world.count("late settlements");
            }
            let stays_dead = jobs.redrives < (0, began);
            jobs.change(serial, |job| match action {
                Ack => job.gone_at = Some(world.moment()),
                MakeDead if stays_dead => job.died_at = Some(world.moment()),
                _ => {}
            });
        }
        Answer::InDoubt => {}
        _ => jobs.change(serial, |job| job.possible_removals -= u32::from(action == Ack)),
    }
}

/// Checks that a late settlement was rightly refused. It should have been accepted if the job is
/// still as the lapse of this lease left it.
async fn check_late_refusal(Client { world, broker }: &Client, index: usize) {
    let (queue, id) = {
        let lease = &world.jobs.borrow().leases[index];
        (lease.queue, lease.id.clone())
    };
    let Answer::Done(message) = world.answer(broker.message(queue, &id).await) else { return };
    let jobs = world.jobs.borrow();
    let lease = &jobs.leases[index];
    let is_as_it_lapsed = body::serial_in(&message.body) == lease.job
        && matches!(message.state, State::Ready | State::Scheduled | State::Dead)
        && (message.attempt, message.last_error.as_deref())
            == (lease.attempt, Some("lease expired"))
        && !message.was_released;
    let may_be_void = jobs.voided_at >= lease.asked_at || jobs.redrives.0 > 0;
    assert!(!is_as_it_lapsed || may_be_void, "the late receipt of {lease:?} is refused");
}

async fn finish_by_id(Client { world, broker }: Client) {
    let Some(Tried { index, job: serial, queue, .. }) = try_lease(&world) else { return };
    let id = world.jobs.borrow().leases[index].id.clone();
    // A chosen id may have belonged to two jobs, so the model could not tell which is finished.
    if id.starts_with("id ") {
        return;
    }
    world.note(format_args!("finish job {serial} by its id"));
    world.jobs.borrow_mut().change(serial, |job| job.possible_removals += 1);
    let result = if world.one_in(2) {
        broker.cancel(queue, [id]).await.map(|count| count == 1)
    } else {
        broker.ack(queue, Claims::Ids(vec![id])).await.map(|outcomes| outcomes == [Outcome::Ok])
    };
    if let Answer::Done(true) = world.answer(result) {
        world.jobs.borrow_mut().change(serial, |job| _ = job.gone_at.get_or_insert(world.moment()));
    }
}

async fn list(Client { world, broker }: Client) {
    let began = world.moment();
    let queue = world.pick(&QUEUES);
    if let Answer::Done(page) = world.answer(broker.messages(queue, Filter::new().limit(20)).await)
    {
        for message in &page.items {
            world.jobs.borrow_mut().see(&world, queue, message, began);
        }
    }
}

async fn redrive(Client { world, broker }: Client) {
    let queue = world.pick(&QUEUES);
    let which = if world.one_in(2) { Redrive::All } else { Redrive::Error("use".into()) };
    world.note(format_args!("redrive {queue}"));
    world.jobs.borrow_mut().redrives.0 += 1;
    for job in world.jobs.borrow_mut().all.values_mut().filter(|job| job.queue == queue) {
        job.died_at = None;
    }
    world.answer(broker.redrive(queue, which).await);
    let mut jobs = world.jobs.borrow_mut();
    jobs.redrives = (jobs.redrives.0 - 1, world.moment());
    jobs.voided_at = world.moment();
}

async fn purge(Client { world, broker }: Client) {
    let began = world.moment();
    let queue = world.pick(&QUEUES);
    let which = world.pick(&[
        None,
        Some(Purge::All),
        Some(Purge::State(State::Dead)),
        Some(Purge::State(State::Ready)),
    ]);
    world.note(format_args!("purge {which:?} of {queue}"));
    world.jobs.borrow_mut().purges.push(queue);
    for job in world.jobs.borrow_mut().all.values_mut().filter(|job| job.queue == queue) {
        job.possible_removals += 1;
        job.may_be_purged = true;
    }
    let answer = match which.clone() {
        Some(which) => world.answer(broker.purge(queue, which).await.map(drop)),
        None => {
            let defaults = [(Name::Label(queue), 0), (Name::IsPaused(queue), 0)];
            settings::write(&world, &defaults, async { broker.delete_queue(queue).await.map(drop) })
                .await
        }
    };
    let mut jobs = world.jobs.borrow_mut();
    let running = jobs.purges.iter().position(|name| *name == queue).unwrap();
    jobs.purges.remove(running);
    if matches!((answer, which), (Answer::Done(()), None | Some(Purge::All))) {
        let was_there =
            |job: &&mut Job| job.queue == queue && job.stored_at.is_some_and(|at| at < began);
        for job in jobs.all.values_mut().filter(was_there) {
            job.gone_at.get_or_insert(world.moment());
        }
    }
}

async fn all_messages(broker: &Broker, queue: &str) -> Result<Vec<Message>> {
    let mut all = Vec::new();
    let mut filter = Some(Filter::new().limit(1000));
    while let Some(asked) = filter {
        let page = broker.messages(queue, asked.clone()).await?;
        filter = page.next.map(|next| asked.after(next));
        all.extend(page.items);
    }
    Ok(all)
}

pub fn audit(Client { world, broker }: &Client) {
    let of_queue = |queue| {
        let messages = world.finish_retrying(async || all_messages(broker, queue).await);
        messages.into_iter().flatten().map(move |message| (queue, message))
    };
    let messages: Vec<_> = QUEUES.into_iter().flat_map(of_queue).collect();
    world.jobs.borrow_mut().audit(world, &messages);
}

/// Checks that no lease or wait has much more left than twice its length, however far the clock has
/// stepped back.
pub fn audit_waits(Client { world, broker }: &Client) {
    // No lease or wait is longer than five seconds, and the broker may just wait out a step back of
    // up to six.
    let latest = world.now() + Duration::from_secs(11);
    let is_stranded =
        |message: &Message| message.deliver_at.or(message.lease_expires_at) > Some(latest);
    for queue in QUEUES {
        let find = || {
            let messages = world.finish_retrying(async || all_messages(broker, queue).await);
            messages.into_iter().flatten().find(is_stranded)
        };
        let mut rounds = 0;
        while let Some(stranded) = find() {
            rounds += 1;
            assert!(rounds < 10, "the clock has left this behind: {stranded:?}");
            world.let_threads_finish();
        }
    }
}

/// Checks that jobs that finished while the clock was ahead are kept for at most twice their
/// retention from now.
pub fn audit_retention(Client { world, broker }: &Client) {
    let from_the_future = || {
        let latest = Some(world.now() + 2 * KEEP_FINISHED);
        let mut jobs =
            world.finish_retrying(async || all_messages(broker, LIMITED).await).unwrap_or_default();
        jobs.retain(|job| job.state != State::Dead && job.finished_at > latest);
        jobs
    };
    let jobs = from_the_future();
    if !jobs.is_empty() {
        for _ in &jobs {
            world.count("jobs that finished in the future");
        }
        world.pass(2 * KEEP_FINISHED);
        assert_eq!(from_the_future(), [], "these have outlasted their retention");
    }
}

/// Checks that workers get every job once the faults are over, however full the disk is.
pub fn drain(Client { world, broker }: &Client) {
    for queue in QUEUES {
        let mut idle_rounds = 0;
        while let Some(found) = world.finish_retrying(async || broker.queue(queue).await) {
            let counts = found.counts;
            if counts.ready + counts.leased + counts.scheduled + counts.dead == 0 {
                break;
            } else if found.paused {
                world.finish_retrying(async || broker.resume(queue).await);
                world.settings.borrow_mut().set(Name::IsPaused(queue), 0);
            }
            for job in world.jobs.borrow_mut().all.values_mut() {
                job.died_at = None;
            }
            world.finish_retrying(async || broker.redrive(queue, Redrive::All).await);
            let began = world.moment();
            let got = world
                .finish_retrying(async || broker.receive(queue, Receive::new().max(100)).await)
                .unwrap();
            let (serials, receipts): (Vec<_>, Vec<_>) = got
                .iter()
                .map(|one| (body::serial_in(&one.message.body), one.receipt.clone()))
                .unzip();
            world.jobs.borrow_mut().deliver(world, queue, got, began);
            if serials.is_empty() {
                idle_rounds += 1;
                assert!(idle_rounds < 10, "{queue} is stuck with {counts:?}");
                world.pass(Duration::from_secs(10));
                continue;
            }
            idle_rounds = 0;
            let outcomes =
                world.finish_retrying(async || broker.ack(queue, receipts.clone()).await).unwrap();
            for (serial, outcome) in serials.into_iter().zip(outcomes) {
                assert_eq!(outcome, Outcome::Ok, "the ack of job {serial}");
                world.jobs.borrow_mut().change(serial, |job| {
                    job.possible_removals = 1;
                    job.gone_at = Some(world.moment());
                });
            }
        }
    }
    let left = world
        .jobs
        .borrow()
        .all
        .iter()
        .find(|(_, job)| job.gone_at.is_none())
        .map(|(serial, _)| *serial);
    assert_eq!(left, None, "a job was never delivered");
}
