//! Group commit. The committer syncs as soon as somebody waits, and whoever arrives during that
//! sync shares the next. There is no timer to tune: the slower the disk, the larger the groups.
//!
//! In a server, [a task of its own](super::quick) begins each sync, after the tasks that are ready
//! have had a turn. It runs the small, fast syncs itself, and orders the others from the thread. It
//! also answers the callers, so that a sync wakes the server only once.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar};
use std::time::{Duration, Instant};

use millpond_core::vitals::{Histogram, SYNC_BOUNDS};
use millpond_log::raw::{Position, Store};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::fair_mutex::{self, FairMutex};
use super::{closed, storage_error};
use crate::engine::{Confirmation, stage};
use crate::{Durability, Result};

/// The delay beyond which the broker counts as having had an outage, after which jobs whose leases
/// have lapsed are briefly kept for their workers to settle.
pub const STALL: Duration = Duration::from_secs(1);
/// How long a write that nobody waits for stays unsynced, and how long a quiet journal waits
/// before its manifest records the last sync.
pub const BACKGROUND_DELAY: Duration = Duration::from_millis(200);

/// A server runs a sync on its own thread if it has at most this many bytes, and the last sync took
/// less than this time. With more to do, or longer to wait, it gains more by working on meanwhile
/// than two wake-ups cost.
const QUICK_BYTES: u64 = 8 << 10;
const QUICK_TIME: Duration = Duration::from_millis(2);

/// What waits for a sync.
#[derive(Clone, Copy)]
pub enum Waiter {
    /// Messages on their way to a receiver. These are answered first, so that a subscriber gets its
    /// next messages in the same write as the answers to its acks.
    Delivery,
    Call,
}

pub struct Committer {
    durability: Durability,
    /// The signal for the server's task, if there is one, that it has a sync to run or callers to
    /// answer.
    server: Option<Arc<Notify>>,
    /// The journal position that syncs are known to have reached.
    synced: AtomicU64,
    /// Whether there may be something to sync or to record in the manifest. Writers set it.
    is_active: AtomicBool,
    waiting: FairMutex<WaitList>,
    wakeup: Condvar,
    sync_times: Mutex<Histogram>,
    /// When the running sync began, if callers wait for it.
    syncing_since: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct WaitList {
    /// The callers that have no answer yet, in a list for each kind of [`Waiter`].
    waiters: [Vec<SyncWaiter>; 2],
    /// The furthest position that any caller has waited for. While it is not synced, the server's
    /// task or the thread has been told, and will look here again before it sleeps.
    wanted: Position,
    /// Whether the server's task has ordered a sync from the thread, which has not ended yet.
    is_ordered: bool,
    /// Whether the last sync was small and fast, so that the next is likely to be too.
    was_quick: bool,
    is_stopped: bool,
}

/// The position that a caller needs to be durable, and the channel for its answer.
type SyncWaiter = (Position, oneshot::Sender<Result<()>>);

impl Committer {
    pub fn new(durability: Durability, store: &Store, server: Option<Arc<Notify>>) -> Self {
        Self {
            durability,
            server,
            synced: store.synced().0.into(),
            is_active: false.into(),
            waiting: FairMutex::default(),
            wakeup: Condvar::new(),
            sync_times: Mutex::default(),
            syncing_since: Mutex::default(),
        }
    }

    /// Returns whether [`Self::confirm`] waits for a sync.
    pub fn is_awaited(&self) -> bool {
        self.durability == Durability::Sync
    }

    fn synced(&self) -> Position {
        Position(self.synced.load(Ordering::Acquire))
    }

    /// Asks for the journal up to `end` to be as durable as promised.
    pub fn confirm(&self, end: Position, waiter: Waiter) -> Result<Confirmation> {
        if !self.is_awaited() {
            return Ok(Confirmation::default());
        }
        let mut waiting = self.waiting.lock();
        let synced = self.synced();
        if end <= synced {
            return Ok(Confirmation::default());
        } else if waiting.is_stopped {
            return Err(closed());
        }
        let (sender, answer) = oneshot::channel();
        waiting.waiters[waiter as usize].push((end, sender));
        let is_first = waiting.wanted <= synced;
        waiting.wanted = waiting.wanted.max(end);
        drop(waiting);
        match &self.server {
            _ if !is_first => {}
            Some(server) => server.notify_one(),
            None => self.wakeup.notify_one(),
        }
        Ok(Confirmation::new(end.0, answer))
    }

    /// Returns whether callers wait, and the server's task has yet to begin a sync for them.
    pub fn is_sync_due(&self) -> bool {
        let waiting = self.waiting.lock();
        waiting.wanted > self.synced() && !waiting.is_ordered
    }

    /// Orders the sync that is due from the thread, unless it is likely to be quick. Returns true in
    /// that case, and the server's task then has to run [`Self::sync_for_waiters`].
    pub fn keep_or_order_sync(&self) -> bool {
        let mut waiting = self.waiting.lock();
        if waiting.was_quick && waiting.bytes_after(self.synced()) <= QUICK_BYTES {
            return true;
        }
        waiting.is_ordered = true;
        drop(waiting);
        self.wakeup.notify_one();
        false
    }

    /// Answers the callers whose positions have been synced.
    pub fn answer(&self) {
        let covered = self.waiting.lock().take(|end| end <= self.synced());
        tell(covered, Ok(()));
    }

    pub fn sync_times(&self) -> Histogram {
        self.sync_times.lock().clone()
    }

    /// Returns whether callers have been waiting for one sync for so long that it counts as an
    /// outage.
    pub fn is_stalled(&self) -> bool {
        self.syncing_since.lock().is_some_and(|began| began.elapsed() > STALL)
    }

    /// Tells the thread that the journal was written, so that it syncs even if nobody waits.
    pub fn note_write(&self) {
        if self.durability != Durability::Flush && !self.is_active.swap(true, Ordering::AcqRel) {
            let _not_between_check_and_wait = self.waiting.lock();
            self.wakeup.notify_one();
        }
    }

    /// Ends the thread, once it has answered those who wait.
    pub fn stop(&self) {
        self.waiting.lock().is_stopped = true;
        self.wakeup.notify_one();
    }

    /// Runs the committer thread until it is stopped. `commit` writes the records that callers have
    /// appended, before each sync.
    pub fn run(&self, store: &Store, commit: impl Fn()) {
        loop {
            let waiting = self.waiting.lock();
            if self.is_threads_turn(&waiting) {
                drop(waiting);
                self.sync_for_waiters(store, &commit);
                self.have_answered();
            } else if waiting.is_stopped {
                drop(waiting);
                return self.answer();
            } else if !self.is_active.load(Ordering::Acquire) {
                fair_mutex::wait(&self.wakeup, waiting);
            } else if !fair_mutex::wait_at_most(&self.wakeup, waiting, BACKGROUND_DELAY) {
                self.sync_or_checkpoint(store);
                self.have_answered();
            }
        }
    }

    /// Does one round of [`Self::run`] without sleeping, for the simulation.
    #[cfg(feature = "simulation")]
    pub fn step(&self, store: &Store, commit: impl Fn()) {
        if self.is_threads_turn(&self.waiting.lock()) {
            self.sync_for_waiters(store, commit);
        } else if self.is_active.load(Ordering::Acquire) {
            self.sync_or_checkpoint(store);
        } else {
            return;
        }
        self.have_answered();
    }

    fn is_threads_turn(&self, waiting: &WaitList) -> bool {
        let is_alone = self.server.is_none() || waiting.is_stopped;
        waiting.is_ordered || (is_alone && waiting.wanted > self.synced())
    }

    /// Has the callers answered after a sync on the thread. Waking a task from outside its runtime
    /// can take a system call, so a server's task is left to wake them all from within.
    fn have_answered(&self) {
        match &self.server {
            Some(server) => server.notify_one(),
            None => self.answer(),
        }
    }

    /// Calls `commit` to write the appended records, and syncs. The callers are then to be
    /// [answered](Self::answer), unless it failed: that they hear at once.
    pub fn sync_for_waiters(&self, store: &Store, commit: impl Fn()) {
        let began = Instant::now();
        *self.syncing_since.lock() = Some(began);
        let before = store.synced();
        commit();
        let result = self.sync(store);
        *self.syncing_since.lock() = None;
        let was_fast = began.elapsed() < QUICK_TIME || stage::is_simulated();

        let mut waiting = self.waiting.lock();
        waiting.is_ordered = false;
        // A background sync or the compactor's can leave this one empty, and so fast on any disk.
        if store.synced() > before {
            waiting.was_quick = was_fast && waiting.bytes_after(before) <= QUICK_BYTES;
        }
        if let Err(error) = result {
            let synced = self.synced();
            waiting.wanted = synced;
            let failed = waiting.take(|end| end > synced);
            drop(waiting);
            tell(failed, Err(error));
        }
    }

    fn sync(&self, store: &Store) -> Result<()> {
        let began = Instant::now();
        let before = store.synced();
        let synced = store.sync().map_err(storage_error)?;
        stage::interlude();
        if synced > before {
            self.sync_times.lock().add(&SYNC_BOUNDS, began.elapsed());
        }
        self.synced.fetch_max(synced.0, Ordering::Release);
        Ok(())
    }

    /// Syncs what has been written since the last sync, or else records that sync in the manifest.
    /// It runs when nobody has waited for a while.
    fn sync_or_checkpoint(&self, store: &Store) {
        // The flag is cleared first, so a concurrent write is either seen below or sets it again.
        self.is_active.swap(false, Ordering::AcqRel);
        let result = if store.end() > store.synced() {
            self.sync(store).map(|()| self.is_active.store(true, Ordering::Release))
        } else {
            store.checkpoint().map_err(storage_error)
        };
        if let Err(error) = result {
            tracing::error!("{error}");
        }
    }
}

impl WaitList {
    /// Returns how much of the journal callers have waited for beyond `position`. Across segments
    /// that is far too much, which only makes the thread run the sync.
    fn bytes_after(&self, position: Position) -> u64 {
        self.wanted.0.saturating_sub(position.0)
    }

    /// Removes the callers whose positions `is_chosen` picks, in the order in which to answer them.
    fn take(&mut self, is_chosen: impl Fn(Position) -> bool) -> Vec<SyncWaiter> {
        let mut taken = Vec::with_capacity(self.waiters.iter().map(Vec::len).sum());
        for list in &mut self.waiters {
            taken.extend(list.extract_if(.., |(end, _)| is_chosen(*end)));
        }
        taken
    }
}

fn tell(waiters: Vec<SyncWaiter>, result: Result<()>) {
    for (_, waiter) in waiters {
        // The caller may have left.
        let _ = waiter.send(result.clone());
    }
}

#[cfg(test)]
mod tests {
    use millpond_log::disk::MemoryDisk;
    use millpond_log::raw;

    use super::super::journal::sizes;
    use super::*;

    /// If it did, the server would run the next sync on its own thread, however slow the disk.
    #[test]
    fn an_empty_sync_does_not_pass_for_a_quick_one() {
        let disk = Arc::new(MemoryDisk::default());
        let log = raw::open(disk, "journal".as_ref(), sizes(1 << 16)).unwrap();
        let store = log.store();
        let committer = Committer::new(Durability::Sync, store, Some(Arc::default()));
        store.sync().unwrap();
        committer.sync_for_waiters(store, || {});

        let end = Position(store.synced().0 + 100);
        let _confirmation = committer.confirm(end, Waiter::Call).unwrap();
        assert!(!committer.keep_or_order_sync());
    }
}
