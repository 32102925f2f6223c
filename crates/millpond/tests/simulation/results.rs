//! Checks on finished jobs: their results and stories, the callers that wait for them, and
//! `keep_last`.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use millpond::internals::simulation::Director;
use millpond::{
    AttemptOutcome, Filter, Json, Limit, Message, Nack, Outcome, Receive, SettingsChange, State,
};
use millpond_core::time::WAITED_STEP;

use crate::story::{Story, error_of};
use crate::waits::Wait;
use crate::world::{Answer, Call, Client, Moment, World};

pub const CALLS: &[Call] =
    &[(12, |client| Box::pin(send_and_wait(client))), (30, |client| Box::pin(run_a_job(client)))];

/// The queue for these checks. No other calls use it.
pub const QUEUE: &str = "results";
const KEEP_RESULTS: Duration = Duration::from_mins(2);
const KEEP_LAST: usize = 4;
const MOST_WATCHED: usize = 12;

pub fn settings() -> SettingsChange {
    SettingsChange::new()
        .max_attempts(Limit::Unlimited)
        .keep_results(KEEP_RESULTS)
        .keep_last(KEEP_LAST as u64)
}

#[derive(Default)]
pub struct Results {
    watched: Vec<Finished>,
    /// The moment at which each ack began, whatever became of it.
    acks: Vec<Moment>,
    /// The jobs that callers are waiting for now, each with whether its ack has been confirmed.
    awaited: Vec<(String, bool)>,
    /// The jobs that are kept by `keep_results`, or may be.
    may_be_results: BTreeSet<String>,
    audited_at: Moment,
}

/// A job whose ack was confirmed.
#[derive(Debug)]
struct Finished {
    id: String,
    result: Option<Json>,
    story: Story,
    /// The retention of a result, which begins with the ack.
    wait: Wait,
}

impl Results {
    pub fn forget_unsynced(&mut self) {
        self.watched.retain(|job| job.wait.since < self.audited_at);
    }
}

/// A guard that keeps a job in [`Results::awaited`] until it is dropped.
struct Waiter(Rc<World>, String);

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.results.borrow_mut().awaited.retain(|(id, _)| *id != self.1);
    }
}

async fn send_and_wait(Client { world, broker }: Client) {
    let Answer::Done(sent) = world.answer(broker.send(QUEUE, "job").await) else { return };
    let _waiter = Waiter(world.clone(), sent.id.clone());
    world.results.borrow_mut().awaited.push((sent.id.clone(), false));
    world.results.borrow_mut().may_be_results.insert(sent.id.clone());
    let wait = Duration::from_millis(world.pick(&[100, 2000]));
    let deadline = world.instant() + wait;
    let Answer::Done(job) = world.answer(broker.wait_for(QUEUE, &sent.id, wait).await) else {
        return;
    };
    if job.state == State::Done {
        world.count("ends waited for");
    } else {
        assert!(world.instant() >= deadline, "the wait for this job has ended early: {job:?}");
    }
}

/// Checks that nobody waits for a job that is done. Call this when no caller and no thread has
/// anything left to do.
pub fn audit_waiters(world: &World) {
    for (id, is_done) in &world.results.borrow().awaited {
        assert!(!is_done, "a caller still waits for job {id}, which is done");
    }
}

/// Runs a job to its end, perhaps with a failed attempt and a report of progress on the way.
async fn run_a_job(Client { world, broker }: Client) {
    if world.one_in(2) {
        world.answer(broker.send(QUEUE, "job").await);
    }
    let mut story = Story::default();
    let mut failed = None;
    let job = loop {
        let Answer::Done(mut jobs) = world.answer(broker.receive(QUEUE, Receive::new()).await)
        else {
            return;
        };
        let Some(job) = jobs.pop() else { return };
        if failed.is_some() || !world.one_in(3) {
            break job;
        }
        let began = world.moment();
        let nack = Nack::new().error(error_of(began)).delay(Duration::ZERO);
        if !is_accepted(&world, broker.nack(QUEUE, [&job.receipt], nack).await) {
            return;
        }
        failed = Some((job.message.id, began));
    };
    story.failures.extend(failed.filter(|(id, _)| *id == job.id).map(|(_, began)| began));
    if world.one_in(3) {
        let began = world.moment();
        let report = broker.report_progress(QUEUE, [&job.receipt], Json::new(&began).unwrap());
        if is_accepted(&world, report.await.map(|settled| vec![settled[0].outcome])) {
            story.reports.push(began);
        }
    }

    let began = world.moment();
    world.results.borrow_mut().acks.push(began);
    let result =
        world.one_in(2).then(|| Json::new(&(began, "r".repeat(world.below(500)))).unwrap());
    let acked = match &result {
        Some(result) => {
            world.results.borrow_mut().may_be_results.insert(job.id.clone());
            broker.ack_with(QUEUE, [&job.receipt], result.clone()).await
        }
        None => broker.ack(QUEUE, [&job.receipt]).await,
    };
    if is_accepted(&world, acked) {
        let wait = Wait::of_call(&world.clock.borrow(), began, world.moment(), KEEP_RESULTS);
        let Results { watched, awaited, .. } = &mut *world.results.borrow_mut();
        for (id, is_done) in awaited {
            *is_done |= *id == job.id;
        }
        if watched.len() == MOST_WATCHED {
            watched.remove(world.below(MOST_WATCHED));
        }
        watched.push(Finished { id: job.message.id, result, story, wait });
    }
}

fn is_accepted(world: &World, result: millpond::Result<Vec<Outcome>>) -> bool {
    matches!(world.answer(result), Answer::Done(outcomes) if outcomes == [Outcome::Ok])
}

impl Finished {
    /// Returns whether `keep_last` has to have kept the job.
    fn is_among_the_last(&self, world: &World) -> bool {
        let week = Wait { length: millpond_core::KEEP_LAST_FOR, ..self.wait };
        let from_it_on = world.results.borrow().acks.iter().filter(|at| **at >= week.since).count();
        from_it_on <= KEEP_LAST
            && world.has_had_room_since(week.since)
            && !week.may_end_retention(&world.clock.borrow())
    }

    fn check(&self, world: &World, job: &Message) {
        assert_eq!((job.state, job.result()), (State::Done, self.result.as_ref()), "{self:?}");
        let last = job.attempts().last().and_then(|attempt| attempt.outcome);
        assert_eq!(last, Some(AttemptOutcome::Done), "{job:?}");
        self.story.check(world, job);
    }
}

pub fn audit(Client { world, broker }: &Client) {
    let mut watched = std::mem::take(&mut world.results.borrow_mut().watched);
    watched.retain(|finished| {
        let job = world.finish_retrying(async || broker.message(QUEUE, &finished.id).await);
        if finished.result.is_some() && !finished.wait.may_end_retention(&world.clock.borrow()) {
            assert!(job.is_some(), "this result has gone early: {finished:?}");
            world.count("results checked");
        } else if finished.is_among_the_last(world) {
            assert!(job.is_some(), "`keep_last` has let this go: {finished:?}");
            world.count("last jobs checked");
        }
        job.inspect(|job| finished.check(world, job)).is_some()
    });

    let done = Filter::new().state(State::Done).limit(10_000);
    let page = world.finish_retrying(async || broker.messages(QUEUE, done.clone()).await);
    let mut results = world.results.borrow_mut();
    let mut plain: Vec<_> = page.into_iter().flat_map(|page| page.items).collect();
    // After a short step back of the clock, a job stays until the time at which it finished.
    let is_waited_out = |job: &Message| {
        job.finished_at.is_some_and(|at| at > world.now() && at <= world.now() + WAITED_STEP)
    };
    plain.retain(|job| !results.may_be_results.contains(&job.id) && !is_waited_out(job));
    assert!(plain.len() <= KEEP_LAST, "`keep_last` keeps too many: {plain:?}");
    results.watched = watched;
    results.audited_at = world.moment();
}
