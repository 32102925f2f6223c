//! Keeps the log's background threads off the writer's CPU core.
//!
//! Linux tends to run a woken thread on the core of the thread that woke it, even while another
//! core is idle. A background thread then takes turns with the writer, which halves the rate of
//! appends.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The core that the writer was last seen on.
pub struct WritersCore(AtomicUsize);

impl Default for WritersCore {
    fn default() -> Self {
        Self(usize::MAX.into())
    }
}

#[cfg(target_os = "linux")]
impl WritersCore {
    /// Records the current core as the writer's. Call this on the writer's thread.
    pub fn record(&self) {
        self.0.store(rustix::thread::sched_getcpu(), Relaxed);
    }

    /// Returns a function that keeps the calling thread off the writer's last recorded core. It
    /// chooses among the cores that this thread may use now, and does nothing if there is only one.
    pub fn avoider(&self) -> impl FnMut() {
        use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
        let allowed = sched_getaffinity(None).ok().filter(|set| set.count() > 1);
        let mut avoided = None;
        move || {
            let core = self.0.load(Relaxed);
            if let Some(mut others) = allowed.filter(|_| core < CpuSet::MAX_CPU)
                && avoided.replace(core) != Some(core)
            {
                others.unset(core);
                // If the affinity cannot be set, appends are only slower.
                let _ = sched_setaffinity(None, &others);
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
impl WritersCore {
    pub fn record(&self) {
        self.0.store(0, Relaxed);
    }

    pub fn avoider(&self) -> impl FnMut() {
        || {}
    }
}
