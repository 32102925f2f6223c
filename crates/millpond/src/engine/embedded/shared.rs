//! The state that calls and background threads share: the lock around the machine, and the work
//! that follows every call on it.

use std::sync::{Arc, Condvar};

use hashbrown::HashMap;
use millpond_log::raw::{Position, Store};
use millpond_machine::{Context, Location, Machine, Purpose, Slot};
use tokio::sync::{Notify, Semaphore};

use super::committer::{Committer, STALL, Waiter};
use super::fair_mutex::FairMutex;
use super::journal::Journal;
use super::topics::{Logs, Topics};
use super::{Config, blocking, closed, storage_error};
use crate::engine::stage::{self, Clock};
use crate::{Result, Timestamp};

pub struct Shared {
    /// The engine's one lock. It holds `None` once the broker is closed.
    pub state: FairMutex<Option<EngineState>>,
    pub clock: Clock,
    pub committer: Committer,
    pub topics: Topics,
    pub timer_wakeup: Condvar,
    pub compactor_wakeup: Condvar,
    /// A lock that lets only one call at a time have a thread make the journal's next file.
    preparing: tokio::sync::Mutex<()>,
}

/// Everything that the engine's lock protects.
pub struct EngineState {
    clock: Clock,
    pub machine: Machine,
    pub journal: Journal,
    pub topic_logs: Logs,
    /// The waiting receivers of each queue. They are kept by the queue's name, since they outlive
    /// its deletion.
    pub waiters: HashMap<String, Arc<Notify>>,
    /// The signals of the jobs whose ends callers wait for. Each has no permits, and is closed when
    /// its job ends.
    pub end_waiters: HashMap<Slot, Arc<Semaphore>>,
    /// The deadline that the timer sleeps towards, or `None` if there is no deadline.
    pub timer_target: Option<Timestamp>,
    /// When the timer is to wake at the latest. If a call finds this time long past, the process
    /// was frozen or the clock jumped forward, and the call records an outage in the machine.
    pub timer_wakes_by: Option<Timestamp>,
    pub compactor_is_wanted: bool,
}

impl EngineState {
    /// Runs a call of the machine.
    pub fn run<T>(&mut self, call: impl FnOnce(&mut Machine, &mut Context) -> T) -> T {
        let now = self.clock.now();
        self.journal.note_time(now);
        if self.timer_wakes_by.take_if(|time| now.since(*time) > STALL).is_some() {
            self.machine.note_outage(now);
        }
        let cx = &mut Context { now, journal: &mut self.journal };
        let answer = call(&mut self.machine, cx);
        self.machine.follow_up(cx);
        answer
    }

    /// Returns the signal that wakes one of a queue's waiting receivers.
    pub fn waiters_of(&mut self, queue: &str) -> Arc<Notify> {
        self.waiters.entry_ref(queue).or_default().clone()
    }

    /// Fails if the journal could not grow. The journal has the first claim on free space, or
    /// topics could take the room that queues need to drain.
    pub fn check_room_for_topics(&mut self) -> Result<()> {
        self.run(|_, cx| cx.journal.reserve(0, Purpose::Grow))
    }
}

impl Shared {
    pub fn new(
        machine: Machine,
        journal: Journal,
        (topics, topic_logs): (Topics, Logs),
        config: &Config,
    ) -> Self {
        let quick_wakeup = config.quick_syncs.as_ref().map(|syncs| syncs.wakeup.clone());
        let committer = Committer::new(config.durability, journal.store(), quick_wakeup);
        let waiters = HashMap::new();
        let state = EngineState {
            clock: config.clock.clone(),
            machine,
            journal,
            topic_logs,
            waiters,
            end_waiters: HashMap::new(),
            timer_target: None,
            timer_wakes_by: None,
            compactor_is_wanted: true,
        };
        Self {
            state: FairMutex::new(Some(state)),
            clock: config.clock.clone(),
            committer,
            topics,
            timer_wakeup: Condvar::new(),
            compactor_wakeup: Condvar::new(),
            preparing: Default::default(),
        }
    }

    /// Runs a call of the machine, and answers once all that it wrote or saw is durable.
    pub async fn call<T>(
        &self,
        call: impl FnOnce(&mut Machine, &mut Context) -> Result<T>,
    ) -> Result<T> {
        self.durably(|state| state.run(call)).await
    }

    /// Runs `work` under the lock, and returns its result once the journal up to that point is
    /// durable. Errors wait too, since one may be caused by a change that a crash would undo.
    pub async fn durably<T>(&self, work: impl FnOnce(&mut EngineState) -> Result<T>) -> Result<T> {
        let (result, end) = self.begin(work)?;
        self.durable(end).await?;
        result
    }

    /// Passes on the result of [`Self::begin`]: at once, unless it is an error. That waits until the
    /// journal is durable up to `end`, since it may be caused by a change that a crash would undo.
    pub async fn unless_refused<T>(&self, result: Result<T>, end: Position) -> Result<T> {
        if result.is_err() {
            self.durable(end).await?;
        }
        result
    }

    /// Returns once the journal up to `end` is as durable as promised.
    pub async fn durable(&self, end: Position) -> Result<()> {
        self.committer.confirm(end, Waiter::Call)?.await
    }

    /// Returns once one record is as durable as promised. Syncs end between batches, so a sync that
    /// has passed a record's first byte covers its whole batch.
    pub async fn record_durable(&self, record: Location) -> Result<()> {
        self.committer.confirm(Position(record.0 + 1), Waiter::Delivery)?.await
    }

    /// Runs `work` under the lock. Returns its result, and the position that has to be durable
    /// before a caller gets that result.
    pub fn begin<T>(&self, work: impl FnOnce(&mut EngineState) -> T) -> Result<(T, Position)> {
        // If callers wait for syncs, the write is left to the committer, which writes all callers'
        // records in one system call before it syncs.
        let commit = !self.committer.is_awaited();
        self.under_lock(commit, |state| Ok(work(state)))
    }

    /// Does what [`Self::begin`] does, for work that adds data and changes nothing if it is
    /// refused. If the journal's next file is not ready, `work` is refused, and runs again once the
    /// file is made. Making a file takes syncs, which must not run under the lock.
    pub async fn begin_growing<T>(
        &self,
        mut work: impl FnMut(&mut EngineState) -> Result<T>,
    ) -> Result<(Result<T>, Position)> {
        loop {
            let ((result, lacking), end) = self.begin(|state| {
                state.journal.stop_making_files();
                let result = work(state);
                let room = state.journal.resume_making_files();
                (result, room.map(|room| (room, state.journal.store().clone())))
            })?;
            let Some((room, store)) = lacking else { return Ok((result, end)) };
            let _one_thread_at_a_time = self.preparing.lock().await;
            if blocking(move || store.prepare(room).map_err(storage_error)).await.is_err() {
                // The file could not be made, perhaps on a full disk. `work` runs once more with
                // file-making allowed, so the journal either finds room or returns the right error.
                return self.begin(work);
            }
        }
    }

    /// Runs `work` under the lock, hands all records to the operating system, and wakes whoever
    /// the changes concern.
    pub fn locked<T>(&self, work: impl FnOnce(&mut EngineState) -> Result<T>) -> Result<T> {
        Ok(self.under_lock(true, work)?.0)
    }

    /// Hands the records before `end` to the operating system, unless that has been done.
    pub fn write_up_to(&self, end: Position) -> Result<()> {
        let mut guard = self.state.lock();
        // If the broker is closed, `stop` has written the records.
        let Some(EngineState { journal, .. }) = &mut *guard else { return Ok(()) };
        if journal.store().end() >= end {
            return Ok(());
        }
        // After a failed write there is nothing left to commit, so `commit` alone would miss it.
        journal.store().check().map_err(storage_error)?;
        journal.commit()?;
        drop(guard);
        // The committer may have looked meanwhile, found nothing written, and gone to sleep.
        self.committer.note_write();
        Ok(())
    }

    /// Runs `work` under the lock, writes its records if `commit` is set, and wakes whoever the
    /// changes concern. Returns the result and the end of the journal.
    fn under_lock<T>(
        &self,
        commit: bool,
        work: impl FnOnce(&mut EngineState) -> Result<T>,
    ) -> Result<(T, Position)> {
        let mut work = Some(work);
        let mut result = None;
        let end = self.run_under_lock(commit, &mut |state| {
            result = work.take().map(|work| work(state));
        })?;
        Ok((result.expect("the work has run")?, end))
    }

    /// The part of [`Self::under_lock`] that is not generic, so that it is compiled only once.
    fn run_under_lock(
        &self,
        commit: bool,
        work: &mut dyn FnMut(&mut EngineState),
    ) -> Result<Position> {
        let mut guard = self.state.lock();
        let state = guard.as_mut().ok_or_else(closed)?;
        state.journal.store().check().map_err(storage_error)?;
        let start = state.journal.end();
        let was_freeing = state.machine.is_freeing();
        let mut poison = FailOnPanic { state, has_returned: false };
        work(poison.state);
        let state = &mut *poison.state;
        let committed = if commit { state.journal.commit() } else { Ok(()) };
        let end = state.journal.end();

        let queues = state.machine.take_queues_to_wake();
        let receivers: Vec<_> =
            queues.filter_map(|name| state.waiters.get(&*name).cloned()).collect();
        let ended = state.machine.take_ended_jobs();
        let end_waiters: Vec<_> =
            ended.filter_map(|slot| state.end_waiters.remove(&slot)).collect();
        let deadline = state.machine.next_deadline();
        if deadline.is_some_and(|next| state.timer_target.is_none_or(|target| next < target)) {
            state.timer_target = deadline;
            self.timer_wakeup.notify_one();
        }
        let has_freed = was_freeing && !state.machine.is_freeing();
        if has_freed || state.journal.has_changed(state.machine.usage()) {
            state.journal.measure(state.machine.usage());
            state.compactor_is_wanted = true;
            self.compactor_wakeup.notify_one();
        }
        poison.has_returned = true;
        drop(poison);
        drop(guard);

        for waiters in &receivers {
            waiters.notify_one();
        }
        for signal in end_waiters {
            signal.close();
        }
        if end != start {
            self.committer.note_write();
        }
        stage::interlude();
        committed.map(|()| end)
    }

    /// Hands all records to the operating system, for a sync. If that fails, so does the sync.
    pub fn commit(&self) {
        if let Some(state) = &mut *self.state.lock() {
            let _ = state.journal.prepare_sync();
        }
        stage::interlude();
    }

    /// Ends all calls and tells the threads to end. Returns the logs, unless it was stopped before.
    pub fn stop(&self) -> Option<(Arc<Store>, Logs)> {
        let mut guard = self.state.lock();
        let mut state = guard.take()?;
        // The records are written for the calls that wait for the committer. If that fails, so does
        // their sync.
        let _ = state.journal.commit();
        drop(guard);
        // Waking one receiver per queue is enough: it finds the broker closed, and wakes the next.
        for waiters in state.waiters.values() {
            waiters.notify_one();
        }
        for signal in state.end_waiters.values() {
            signal.close();
        }
        for log in state.topic_logs.values() {
            log.stop();
        }
        self.topics.visits.stop();
        self.committer.stop();
        self.timer_wakeup.notify_one();
        self.compactor_wakeup.notify_one();
        Some((state.journal.store().clone(), state.topic_logs))
    }
}

/// A guard that stops the journal if a call panics. Such a panic is a bug of ours and leaves half a
/// batch, which the next call must not commit.
///
/// It uses a flag instead of `thread::panicking`, which is also true when a destructor calls the
/// broker during the application's own panic.
struct FailOnPanic<'a> {
    state: &'a mut EngineState,
    has_returned: bool,
}

impl Drop for FailOnPanic<'_> {
    fn drop(&mut self) {
        if !self.has_returned {
            self.state.journal.store().abandon("a call panicked");
        }
    }
}
