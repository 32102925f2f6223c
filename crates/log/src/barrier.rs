//! What `bell` is built from, gathered so that its test can put loom's versions in their place.
//!
//! A full fence would double the cost of an append. On Linux the sleeper, which is about to make a
//! system call anyway, has the kernel run a fence on every thread of the process instead, and the
//! ringer only has to keep the compiler from reordering.

pub use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::atomic::{compiler_fence, fence};
pub use std::sync::{Condvar, Mutex};
use std::sync::{LockResult, Once, PoisonError};

/// Settled before any bell exists.
static HAS_MEMBARRIER: AtomicBool = AtomicBool::new(false);

/// Call this before making a bell. The first call can take milliseconds.
pub fn prepare_barriers() {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| HAS_MEMBARRIER.store(membarrier(true), Ordering::Relaxed));
}

#[inline(always)]
pub fn light_barrier() {
    if HAS_MEMBARRIER.load(Ordering::Relaxed) {
        compiler_fence(Ordering::SeqCst)
    } else {
        fence(Ordering::SeqCst)
    }
}

pub fn heavy_barrier() {
    fence(Ordering::SeqCst);
    if HAS_MEMBARRIER.load(Ordering::Relaxed) {
        // Once registered, it cannot fail.
        membarrier(false);
    }
}

#[cfg(target_os = "linux")]
fn membarrier(register: bool) -> bool {
    use rustix::thread::MembarrierCommand::{PrivateExpedited, RegisterPrivateExpedited};
    rustix::thread::membarrier(if register { RegisterPrivateExpedited } else { PrivateExpedited })
        .is_ok()
}

#[cfg(not(target_os = "linux"))]
fn membarrier(_register: bool) -> bool {
    false
}

/// These locks guard nothing that a panic could leave half done.
pub fn unpoisoned<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}
