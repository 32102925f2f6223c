//! Keeps the log's threads off the writer's core.
//!
//! Linux tends to run a thread that is woken on its waker's core, even while another is idle. A
//! helper there only takes turns with the writer, which halves the rate of appends.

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
    /// Call this on the writer's thread.
    pub fn record(&self) {
        self.0.store(rustix::thread::sched_getcpu(), Relaxed);
    }

    /// A function that restricts this thread to the other cores that it is allowed now, if any.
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
                // Failing costs only speed.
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
