//! The embedded engine in memory, on the test's own thread and clock.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use millpond::internals::simulation::{self, Director};
use millpond::{Broker, Options, Timestamp};
use tokio::time::Instant;

pub struct Embedded {
    stage: Rc<Stage>,
    broker: Broker,
}

/// The clock, and the work that the engine would give to threads.
#[derive(Default)]
struct Stage {
    now: Cell<Timestamp>,
    threads: RefCell<Vec<Box<dyn FnMut()>>>,
    deferred: RefCell<Vec<Box<dyn FnOnce()>>>,
}

impl Embedded {
    /// Opens the engine. From now on its clock is also that of every other broker on this thread.
    pub fn open(now: Timestamp, options: Options) -> Self {
        let stage = Rc::new(Stage { now: now.into(), ..Stage::default() });
        simulation::direct(Some(stage.clone()));
        Self { broker: stage.answer(options.open("memory:")).unwrap(), stage }
    }

    pub fn broker(&self) -> Broker {
        self.broker.clone()
    }

    pub fn answer<T>(&self, call: impl Future<Output = T>) -> T {
        self.stage.answer(call)
    }

    /// Moves the clock on, and does all that has fallen due.
    pub fn advance(&self, length: Duration) {
        self.stage.now.set(self.stage.now.get() + length);
        // Each round of the timer serves one queue.
        for _ in 0..8 {
            self.answer(async { self.stage.run_threads() });
        }
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        simulation::direct(None);
    }
}

impl Stage {
    /// Runs a call to its end, and the engine's threads whenever it waits.
    fn answer<T>(&self, call: impl Future<Output = T>) -> T {
        // Tokio would stop a task that makes this many calls without yielding to it.
        let mut call = pin!(tokio::task::unconstrained(call));
        loop {
            if let Poll::Ready(answer) = call.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return answer;
            }
            self.run_threads();
        }
    }

    fn run_threads(&self) {
        for work in self.deferred.take() {
            work();
        }
        for step in self.threads.borrow_mut().iter_mut() {
            step();
        }
    }
}

impl Director for Stage {
    fn now(&self) -> Timestamp {
        self.now.get()
    }

    fn instant(&self) -> Instant {
        Instant::now()
    }

    fn seed(&self) -> u64 {
        1
    }

    fn add_thread(&self, step: Box<dyn FnMut()>) {
        self.threads.borrow_mut().push(step);
    }

    fn defer(&self, work: Box<dyn FnOnce()>) {
        self.deferred.borrow_mut().push(work);
    }

    fn interlude(&self) {}
}
