//! Sleeps until the machine's next deadline, and lets it act.

use std::time::Duration;

use super::shared::{Shared, State, now};

/// Deadlines are wall-clock time and sleeps are not, so this bounds the lateness after a clock step.
pub const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// After a failure, such as a full disk.
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub fn run(shared: &Shared) {
    loop {
        let mut guard = shared.state.lock();
        let Some(state) = guard.as_mut() else { return };
        state.machine.watch_clock(now());
        state.timer_target = state.machine.next_deadline();
        match state.timer_target.map(|deadline| deadline.since(now())) {
            None if state.machine.has_schedules() => {
                _ = shared.timer_wakeup.wait_for(&mut guard, LONGEST_SLEEP);
            }
            None => shared.timer_wakeup.wait(&mut guard),
            Some(Duration::ZERO) => {
                let checks = state.machine.due_checks(now());
                // Fairly, so that callers get their turn between the steps of a long job.
                parking_lot::MutexGuard::unlock_fair(guard);
                for check in checks {
                    // The run reports a refusal.
                    let _ = check.run();
                }
                let tick = |state: &mut State| {
                    state.run(|machine, cx| machine.tick(cx))?;
                    Ok(state.machine.take_schedules_warning())
                };
                match shared.locked(tick) {
                    Ok(Some(warning)) => tracing::warn!("{warning}"),
                    Ok(None) => {}
                    Err(_) => std::thread::sleep(RETRY_DELAY),
                }
            }
            Some(wait) => _ = shared.timer_wakeup.wait_for(&mut guard, wait.min(LONGEST_SLEEP)),
        }
    }
}

/// A round of [`run`], without its sleep.
pub fn step(shared: &Shared) {
    let _ = shared.locked(|state| match state.machine.next_deadline() {
        Some(deadline) if deadline <= now() => state.run(|machine, cx| machine.tick(cx)),
        _ => Ok(()),
    });
}
