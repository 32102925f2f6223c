//! All that makes one run of an engine differ from the next: the clock, random numbers and threads.
//! With the `simulation` feature, a test can take charge of each.

use std::hash::{BuildHasher, RandomState};
#[cfg(feature = "simulation")]
use std::sync::{Arc, atomic::AtomicI64, atomic::Ordering};
use std::time::SystemTime;

use tokio::time::{Instant, timeout_at};

#[cfg(feature = "simulation")]
use super::simulation;
use crate::Timestamp;

/// The wall clock that one broker's rules go by. A test on real threads can set it wrong, through
/// any clone.
#[derive(Clone, Default)]
pub struct Clock {
    #[cfg(feature = "simulation")]
    millis_ahead: Arc<AtomicI64>,
}

#[cfg(not(feature = "simulation"))]
impl Clock {
    pub fn now(&self) -> Timestamp {
        now()
    }
}

#[cfg(feature = "simulation")]
impl Clock {
    pub fn now(&self) -> Timestamp {
        let ahead = self.millis_ahead.load(Ordering::Relaxed);
        Timestamp::from_unix_millis(now().unix_millis().saturating_add_signed(ahead))
    }

    /// Sets the clock this far ahead of the right time, or behind if the number is negative.
    pub fn set_ahead_by(&self, millis: i64) {
        self.millis_ahead.store(millis, Ordering::Relaxed);
    }
}

pub fn is_simulated() -> bool {
    #[cfg(feature = "simulation")]
    if simulation::director().is_some() {
        return true;
    }
    false
}

pub fn now() -> Timestamp {
    #[cfg(feature = "simulation")]
    if let Some(director) = simulation::director() {
        return director.now();
    }
    SystemTime::now().into()
}

pub fn instant() -> Instant {
    #[cfg(feature = "simulation")]
    if let Some(director) = simulation::director() {
        return director.instant();
    }
    Instant::now()
}

/// Waits for `event`, but not past `deadline`, and returns whether it came.
pub async fn wait_until(deadline: Instant, event: impl Future<Output = ()>) -> bool {
    #[cfg(feature = "simulation")]
    if is_simulated() {
        return simulation::wait_until(deadline, event).await;
    }
    timeout_at(deadline, event).await.is_ok()
}

/// Returns a number from the operating system's randomness, by way of the standard library's hash
/// keys.
pub fn random_seed() -> u64 {
    #[cfg(feature = "simulation")]
    if let Some(director) = simulation::director() {
        return director.seed();
    }
    RandomState::new().hash_one(())
}

/// Marks a point at which a simulation may run other threads' work. Otherwise it does nothing.
#[inline]
pub fn interlude() {
    #[cfg(feature = "simulation")]
    simulation::interlude();
}

/// Starts work that may block, and that nobody waits for.
pub fn detach(work: impl FnOnce() + Send + 'static) {
    // With a box, Tokio's code for a task is compiled once for all callers.
    let work: Box<dyn FnOnce() + Send> = Box::new(work);
    #[cfg(feature = "simulation")]
    if let Some(director) = simulation::director() {
        return director.defer(work);
    }
    tokio::task::spawn_blocking(work);
}
