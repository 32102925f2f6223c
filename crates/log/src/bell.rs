//! A *bell* lets threads sleep until another thread has made progress and rings it. Ringing costs
//! almost nothing while no thread sleeps.
//!
//! The ringing thread stores its progress and then looks for sleepers. A sleeper announces itself
//! and then looks at the progress. With a barrier between the two steps of each, at least one
//! thread sees the other. The ringer's barrier is cheap and the sleeper's is costly: see
//! `barrier.rs`. `tests/handshake.rs` checks this file with loom.

use std::time::Instant;

use super::barrier::{
    AtomicBool, Condvar, Mutex, Ordering, heavy_barrier, light_barrier, unpoisoned,
};

#[derive(Default)]
pub struct Bell {
    /// Whether a thread may be asleep in `wait`. It changes only while `lock` is locked.
    has_sleepers: AtomicBool,
    lock: Mutex<()>,
    wakeup: Condvar,
}

impl Bell {
    /// Wakes all sleeping threads. Call this after storing what they may be waiting for.
    #[inline(always)]
    pub fn ring(&self) {
        light_barrier();
        if self.has_sleepers.load(Ordering::Relaxed) {
            self.wake_all();
        }
    }

    #[cold]
    fn wake_all(&self) {
        let guard = unpoisoned(self.lock.lock());
        self.has_sleepers.store(false, Ordering::Relaxed);
        drop(guard);
        self.wakeup.notify_all();
    }

    /// Sleeps until `is_ready` returns true or the deadline passes. Returns the last result of
    /// `is_ready`.
    pub fn wait(&self, deadline: Option<Instant>, is_ready: impl Fn() -> bool) -> bool {
        let mut guard = unpoisoned(self.lock.lock());
        while !is_ready() {
            if !self.has_sleepers.load(Ordering::Relaxed) {
                self.has_sleepers.store(true, Ordering::Relaxed);
                heavy_barrier();
                continue;
            }
            guard = match deadline.map(|deadline| deadline.checked_duration_since(Instant::now())) {
                None => unpoisoned(self.wakeup.wait(guard)),
                Some(Some(left)) => unpoisoned(self.wakeup.wait_timeout(guard, left)).0,
                Some(None) => return false,
            };
        }
        true
    }
}
