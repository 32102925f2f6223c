//! Lets a thread sleep until another has made progress, at no cost to that one while nobody sleeps.
//!
//! The ringer stores its progress and then looks for sleepers. A sleeper announces itself and then
//! looks at the progress. With a barrier in the middle of each, at least one sees the other. The two
//! barriers need not be alike: see `barrier`. `tests/handshake.rs` checks this file with loom.

use std::time::Instant;

use super::barrier::{
    AtomicBool, Condvar, Mutex, Ordering, heavy_barrier, light_barrier, unpoisoned,
};

#[derive(Default)]
pub struct Bell {
    /// Changed only under the lock.
    has_sleepers: AtomicBool,
    lock: Mutex<()>,
    wakeup: Condvar,
}

impl Bell {
    /// Call this after storing what sleepers may be waiting for.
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

    /// Sleeps until `is_ready` says so, or the deadline. Returns what it last said.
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
