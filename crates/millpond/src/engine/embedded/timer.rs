//! The timer thread, which sleeps until the machine's next deadline and then lets the machine act.

use std::time::Duration;

use super::shared::{EngineState, Shared};
use super::{dead_letters, fair_mutex};
use crate::{Result, Timestamp};

/// The longest sleep towards a deadline. Deadlines are wall-clock time and sleeps are not, so this
/// bounds the lateness after a clock step.
pub const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// The pause after a tick has failed, for example on a full disk.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// The pause after a tick that only freed what was deleted. Without it, purging a large backlog
/// would keep the lock and a core from callers for milliseconds at a time.
const FREEING_PAUSE: Duration = Duration::from_micros(50);

pub fn run(shared: &Shared) {
    loop {
        let mut guard = shared.state.lock();
        let Some(state) = guard.as_mut() else { return };
        let now = check_clock(shared, state);
        state.timer_target = state.machine.next_deadline();
        let wait = match state.timer_target {
            _ if state.machine.has_clock_stepped_back(now) => Duration::ZERO,
            Some(deadline) => deadline.since(now).min(LONGEST_SLEEP),
            None if state.machine.has_schedules() => LONGEST_SLEEP,
            None => {
                state.timer_wakes_by = None;
                fair_mutex::wait(&shared.timer_wakeup, guard);
                continue;
            }
        };
        state.timer_wakes_by = Some(now + wait);
        if !wait.is_zero() {
            fair_mutex::wait_at_most(&shared.timer_wakeup, guard, wait);
            continue;
        }
        let is_urgent = state.machine.next_urgent_deadline().is_some_and(|next| next <= now);
        let checks = state.machine.due_checks(now);
        drop(guard);
        for check in checks {
            // This checks a due schedule's body against its schema, outside the lock. The result is
            // cached for the tick below, which handles any failure.
            let _ = check.run();
        }
        if tick(shared).is_err() {
            std::thread::sleep(RETRY_DELAY);
        } else if !is_urgent {
            std::thread::sleep(FREEING_PAUSE);
        }
    }
}

/// Does a step of the work that is due.
fn tick(shared: &Shared) -> Result<()> {
    let (ticked, has_leaving_jobs) = shared.locked(|state| {
        Ok((state.run(|machine, cx| machine.tick(cx)), state.machine.has_leaving_jobs()))
    })?;
    if has_leaving_jobs {
        dead_letters::move_some(shared)?;
    }
    ticked
}

/// Tells the machine of stalled syncs and clock steps, logs its warnings about them, and returns
/// the time.
fn check_clock(shared: &Shared, state: &mut EngineState) -> Timestamp {
    state.run(|machine, cx| {
        if shared.committer.is_stalled() {
            machine.note_outage(cx.now);
        }
        machine.watch_clock(cx.now);
        let warnings = [
            machine.take_schedules_warning(),
            machine.take_rates_warning(),
            machine.take_waits_warning(),
        ];
        for warning in warnings.into_iter().flatten() {
            tracing::warn!("{warning}");
        }
        cx.now
    })
}

/// Does one round of [`run`] without sleeping, for the simulation.
#[cfg(feature = "simulation")]
pub fn step(shared: &Shared) {
    let is_due = shared.locked(|state| {
        let now = shared.clock.now();
        state.machine.watch_clock(now);
        Ok(state.machine.has_clock_stepped_back(now)
            || state.machine.next_deadline().is_some_and(|deadline| deadline <= now))
    });
    if is_due == Ok(true) {
        let _ = tick(shared);
    }
}
