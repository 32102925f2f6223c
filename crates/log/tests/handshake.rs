//! Checks with loom that a reader which goes to sleep is always woken, and then sees the bytes.
//!
//! The test uses the real `Bell`, the type that wakes sleeping readers. Both barriers are full
//! fences here, which is the effect of `membarrier`. An `UnsafeCell` stands for the mapped bytes,
//! which loom cannot see. A lost wake-up shows as a deadlock, since loom's timeouts never fire.

#![allow(unsafe_code)]

#[path = "../src/bell.rs"]
mod bell;

mod barrier {
    pub use loom::sync::atomic::{AtomicBool, Ordering};
    pub use loom::sync::{Condvar, Mutex};

    loom::thread_local! {
        pub static SKIPS_BARRIER: std::cell::Cell<bool> = std::cell::Cell::new(false);
    }

    pub fn light_barrier() {
        if !SKIPS_BARRIER.with(|skips| skips.get()) {
            heavy_barrier();
        }
    }

    pub fn heavy_barrier() {
        loom::sync::atomic::fence(Ordering::SeqCst);
    }

    pub fn unpoisoned<T>(result: std::sync::LockResult<T>) -> T {
        result.unwrap()
    }
}

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicUsize, Ordering};

#[derive(Default)]
struct Log {
    bytes: [UnsafeCell<u8>; 2],
    written: AtomicUsize,
    bell: bell::Bell,
}

fn model(readers: usize, messages: usize, skips_barrier: bool) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(3);
    checker.check(move || {
        #[allow(clippy::arc_with_non_send_sync, reason = "loom runs all its threads on one")]
        let log = Arc::new(Log::default());
        let readers: Vec<_> = (0..readers)
            .map(|_| {
                let log = log.clone();
                loom::thread::spawn(move || {
                    for offset in 0..messages {
                        assert!(
                            log.bell.wait(None, || log.written.load(Ordering::Acquire) > offset)
                        );
                        // SAFETY: the byte is published, and loom fails the test if this read races
                        // with the write.
                        assert_eq!(log.bytes[offset].with(|byte| unsafe { *byte }), 7);
                    }
                })
            })
            .collect();
        barrier::SKIPS_BARRIER.with(|skips| skips.set(skips_barrier));
        for offset in 0..messages {
            // SAFETY: the byte is not published yet, so no reader touches it.
            log.bytes[offset].with_mut(|byte| unsafe { *byte = 7 });
            log.written.store(offset + 1, Ordering::Release);
            log.bell.ring();
        }
        for reader in readers {
            reader.join().unwrap();
        }
    });
}

#[test]
fn a_reader_misses_neither_of_two_messages() {
    model(1, 2, false);
}

#[test]
fn both_of_two_readers_are_woken() {
    model(2, 1, false);
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_the_writers_barrier_a_wake_up_is_lost() {
    model(1, 1, true);
}
