//! The lock for what callers share with the engine's threads.
//!
//! A thread that finds a `parking_lot` mutex taken first yields its core. On a machine that also
//! runs workers, that costs it their whole time slice, which is milliseconds. With the standard mutex
//! it sleeps, and runs as soon as it is woken. But that one is not fair, so fairness is added here.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A mutex in which a thread that lets go cannot get back in ahead of the one that is next. So callers
/// get in between the steps of a long operation. It ignores poisoning, since a panic in a call stops
/// the journal instead.
#[derive(Default)]
pub struct FairMutex<T> {
    value: Mutex<T>,
    /// Held by the thread that gets `value` next.
    next: Mutex<()>,
}

impl<T> FairMutex<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), next: Mutex::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let _next = self.next.lock();
        self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Lets go of a lock, and sleeps until `signal` is notified.
pub fn wait<T>(signal: &Condvar, guard: MutexGuard<T>) {
    drop(signal.wait(guard));
}

/// Does what [`wait`] does, but for no longer than `longest`. Returns false if that time has passed.
pub fn wait_at_most<T>(signal: &Condvar, guard: MutexGuard<T>, longest: Duration) -> bool {
    !signal.wait_timeout(guard, longest).unwrap_or_else(PoisonError::into_inner).1.timed_out()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::FairMutex;

    #[test]
    fn a_thread_that_waits_goes_before_the_one_that_has_just_let_go() {
        for _ in 0..100 {
            let has_had_turn = FairMutex::new(false);
            std::thread::scope(|scope| {
                let first_step = has_had_turn.lock();
                scope.spawn(|| *has_had_turn.lock() = true);
                let began = Instant::now();
                while has_had_turn.next.try_lock().is_ok() {
                    assert!(began.elapsed() < Duration::from_mins(1), "the thread never lined up");
                    std::thread::yield_now();
                }
                drop(first_step);
                assert!(*has_had_turn.lock());
            });
        }
    }
}
