//! All that makes one run of the embedded engine differ from the next: the clock, chance and threads.
//!
//! A simulation takes charge of these for its own thread, and the engine then runs on that thread alone.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::task::Poll;
use std::time::SystemTime;

use tokio::time::{Instant, timeout_at};

use crate::Timestamp;

/// A simulation.
pub trait Director {
    /// The wall clock.
    fn now(&self) -> Timestamp;
    /// The clock that never steps back.
    fn instant(&self) -> Instant;
    /// Another random number.
    fn seed(&self) -> u64;
    /// In place of a thread. Each call of `step` does a round of its work, if it has any.
    fn add_thread(&self, step: Box<dyn FnMut()>);
    /// In place of a task that nobody waits for.
    fn defer(&self, work: Box<dyn FnOnce()>);
    /// The engine holds no lock just now, so anything else may run.
    fn interlude(&self);
}

thread_local! {
    static DIRECTOR: RefCell<Option<Rc<dyn Director>>> = const { RefCell::new(None) };
    /// Within [`blocking`](super::blocking) work, which holds locks throughout.
    static IS_ALONE: Cell<bool> = const { Cell::new(false) };
}

/// Brokers that this thread opens from now on are the director's.
pub fn direct(director: Option<Rc<dyn Director>>) {
    DIRECTOR.set(director);
    IS_ALONE.set(false);
}

#[inline]
pub(crate) fn director() -> Option<Rc<dyn Director>> {
    // A broker can be dropped by the destructor of another thread-local.
    DIRECTOR.try_with(|director| director.borrow().clone()).ok().flatten()
}

pub(crate) fn now() -> Timestamp {
    director().map_or_else(|| SystemTime::now().into(), |director| director.now())
}

/// The wall clock that one broker's rules go by. A test on real threads can set it wrong, through any clone.
#[derive(Clone, Default)]
pub struct Clock {
    millis_ahead: Arc<AtomicI64>,
}

impl Clock {
    /// The time that it shows.
    pub fn now(&self) -> Timestamp {
        let ahead = self.millis_ahead.load(Ordering::Relaxed);
        Timestamp::from_unix_millis(now().unix_millis().saturating_add_signed(ahead))
    }

    /// Sets it this far ahead of the right time, or behind if the number is negative.
    pub fn set_ahead_by(&self, millis: i64) {
        self.millis_ahead.store(millis, Ordering::Relaxed);
    }
}

pub(crate) fn instant() -> Instant {
    director().map_or_else(Instant::now, |director| director.instant())
}

/// Waits for `event`, but not past `deadline`. True if it came.
pub(crate) async fn wait_until(deadline: Instant, event: impl Future<Output = ()>) -> bool {
    if director().is_none() {
        return timeout_at(deadline, event).await.is_ok();
    }
    // A director polls its tasks again and again, so none needs a timer.
    let mut event = pin!(event);
    let look = poll_fn(|cx| match event.as_mut().poll(cx) {
        Poll::Pending if instant() < deadline => Poll::Pending,
        polled => Poll::Ready(polled.is_ready()),
    });
    look.await
}

/// From the operating system, by way of the standard library's hash keys.
pub(crate) fn random_seed() -> u64 {
    director().map_or_else(|| RandomState::new().hash_one(()), |director| director.seed())
}

/// Marks a place where another thread could get in.
#[inline]
pub(crate) fn interlude() {
    director().filter(|_| !IS_ALONE.get()).inspect(|director| director.interlude());
}

pub(crate) fn alone<T>(work: impl FnOnce() -> T) -> T {
    IS_ALONE.set(true);
    let result = work();
    IS_ALONE.set(false);
    result
}

/// Starts work that may block.
pub(crate) fn detach(work: impl FnOnce() + Send + 'static) {
    match director() {
        Some(director) => director.defer(Box::new(work)),
        None => drop(tokio::task::spawn_blocking(work)),
    }
}
