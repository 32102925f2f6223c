//! The memory barriers and locks that `bell` uses to wake sleeping threads. They are in one module
//! so that `tests/handshake.rs` can replace them with loom's.
//!
//! A full fence would double the cost of an append. So on Linux the thread that goes to sleep,
//! which is about to make a system call anyway, has the kernel run a fence on every thread of the
//! process. The waking thread then only has to keep the compiler from reordering.

pub use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::atomic::{compiler_fence, fence};
pub use std::sync::{Condvar, Mutex};
use std::sync::{LockResult, Once, PoisonError};

/// Whether the `membarrier` system call is available. It is set before any `Bell` exists.
static HAS_MEMBARRIER: AtomicBool = AtomicBool::new(false);

/// Registers the process for `membarrier`. Call this before creating a `Bell`. The first call can
/// take milliseconds.
pub fn prepare_barriers() {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| HAS_MEMBARRIER.store(membarrier(true), Ordering::Relaxed));
}

/// Runs the waking thread's barrier, which is only a compiler fence if `membarrier` is available.
#[inline(always)]
pub fn light_barrier() {
    if HAS_MEMBARRIER.load(Ordering::Relaxed) {
        compiler_fence(Ordering::SeqCst)
    } else {
        fence(Ordering::SeqCst)
    }
}

/// Runs the sleeping thread's barrier: a full fence, on every thread of the process if `membarrier`
/// is available.
pub fn heavy_barrier() {
    fence(Ordering::SeqCst);
    if HAS_MEMBARRIER.load(Ordering::Relaxed) {
        // `membarrier` cannot fail once the process has registered for it.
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

/// Returns a lock's guard even if the lock is poisoned. The locks that this is used on guard
/// nothing that a panic could leave half done.
pub fn unpoisoned<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}
