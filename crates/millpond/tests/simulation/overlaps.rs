//! Checks on a schedule that skips overlapping runs, and is also run by request. Whatever fails, at
//! most one of its jobs is unfinished.

use millpond::{ErrorCode, Limit, NewSchedule, Overlap, Queue, Receive, SettingsChange, Timing};

use crate::world::{Answer, Call, Client};

pub const CALLS: &[Call] = &[(15, |client| Box::pin(act(client)))];

/// The name of the schedule, and of its queue.
pub const NAME: &str = "one-at-a-time";

pub fn settings() -> SettingsChange {
    SettingsChange::new().max_attempts(Limit::Unlimited)
}

/// The most runs that the schedule has shown.
#[derive(Default)]
pub struct Overlaps {
    runs_seen: u64,
}

fn unfinished(queue: &Queue) -> u64 {
    let count = queue.counts.ready + queue.counts.leased + queue.counts.scheduled;
    assert!(count <= 1, "runs overlap: {queue:?}");
    count
}

async fn act(Client { world, broker }: Client) {
    if world.one_in(2) {
        let Answer::Done(jobs) = world.answer(broker.receive(NAME, Receive::new().max(2)).await)
        else {
            return;
        };
        assert!(jobs.len() <= 1, "runs overlap: {jobs:?}");
        for job in jobs {
            world.answer(broker.ack(NAME, [job.receipt]).await);
        }
        return;
    }
    let runs_before = world.overlaps.borrow().runs_seen;
    let (result, more) = match broker.run_schedule(NAME).await {
        Err(error) if error.code() == ErrorCode::InUse => return world.count("overlaps refused"),
        Err(error) if error.code() == ErrorCode::NotFound => {
            let plan = NewSchedule::new(Timing::cron("*/5 * * * * *"), NAME, "");
            (broker.set_schedule(NAME, plan.overlap(Overlap::Skip)).await, 0)
        }
        result => (result.inspect(|_| world.count("runs by request")), 1),
    };
    if let Answer::Done(schedule) = world.answer(result) {
        assert!(schedule.runs >= runs_before + more, "runs are lost: {schedule:?}");
        let seen = &mut world.overlaps.borrow_mut().runs_seen;
        *seen = schedule.runs.max(*seen);
    }
}

pub fn audit(Client { world, broker }: &Client) {
    let queue = world.finish_retrying(async || broker.queue(NAME).await);
    let count = queue.as_ref().map_or(0, unfinished);
    let schedule = world.finish_retrying(async || broker.schedule(NAME).await);
    let (runs, skipped) = schedule.map(|it| (it.runs, it.skipped)).unwrap_or_default();
    assert!(runs >= world.overlaps.borrow().runs_seen.max(count), "runs are lost");
    if skipped > 0 {
        world.count("schedules that have skipped");
    }
}

/// Checks that the schedule runs again as soon as its last job is finished, and not before.
pub fn drain(Client { world, broker }: &Client) {
    world.make_room();
    let Some(schedule) = world.finish_retrying(async || broker.pause_schedule(NAME).await) else {
        return;
    };
    for run in schedule.history.iter().take(1) {
        world.finish_retrying(async || broker.cancel(NAME, [&run.id]).await);
    }
    let after = world.finish_retrying(async || broker.run_schedule(NAME).await).unwrap();
    assert_eq!(after.runs, schedule.runs + 1);
    assert_eq!(world.finish(broker.run_schedule(NAME)).unwrap_err().code(), ErrorCode::InUse);
    assert_eq!(unfinished(&world.finish(broker.queue(NAME)).unwrap()), 1);
}
