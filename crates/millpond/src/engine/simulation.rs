//! Lets a test take charge of the clock, random numbers and threads, so that the embedded engine
//! runs on one thread, and the same way each time. Only the `simulation` feature builds this.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use tokio::time::Instant;

use crate::Timestamp;

/// A simulation test, which supplies the engine's time and randomness, and runs its background
/// work.
pub trait Director {
    /// Returns the time of the wall clock.
    fn now(&self) -> Timestamp;
    /// Returns the time of the clock that never steps back.
    fn instant(&self) -> Instant;
    /// Returns another random number.
    fn seed(&self) -> u64;
    /// Registers `step` in place of a background thread. Each call of it does a round of that
    /// thread's work, if there is any.
    fn add_thread(&self, step: Box<dyn FnMut()>);
    /// Queues `work` for the test to run later, in place of a detached task.
    fn defer(&self, work: Box<dyn FnOnce()>);
    /// Says that the engine holds no lock just now, so that anything else may run.
    fn interlude(&self);
}

thread_local! {
    static DIRECTOR: RefCell<Option<Rc<dyn Director>>> = const { RefCell::new(None) };
    /// Whether the thread is in work that may block, which keeps its locks throughout.
    static IS_ALONE: Cell<bool> = const { Cell::new(false) };
}

/// Puts `director` in charge of the brokers that this thread opens from now on.
pub fn direct(director: Option<Rc<dyn Director>>) {
    DIRECTOR.set(director);
    IS_ALONE.set(false);
}

pub(crate) fn director() -> Option<Rc<dyn Director>> {
    // A broker can be dropped by the destructor of another thread-local.
    DIRECTOR.try_with(|director| director.borrow().clone()).ok().flatten()
}

pub(crate) fn interlude() {
    if let Some(director) = director().filter(|_| !IS_ALONE.get()) {
        director.interlude();
    }
}

/// Runs work that may block, and lets nothing else run meanwhile.
pub(crate) fn alone<T>(work: impl FnOnce() -> T) -> T {
    IS_ALONE.set(true);
    let result = work();
    IS_ALONE.set(false);
    result
}

/// Waits for `event` until the director's clock reaches `deadline`, and returns whether it came. A
/// director polls its tasks again and again, so this needs no timer.
pub(crate) async fn wait_until(deadline: Instant, event: impl Future<Output = ()>) -> bool {
    let is_early = || director().is_some_and(|director| director.instant() < deadline);
    let mut event = pin!(event);
    let look = poll_fn(|cx| match event.as_mut().poll(cx) {
        Poll::Pending if is_early() => Poll::Pending,
        polled => Poll::Ready(polled.is_ready()),
    });
    look.await
}
