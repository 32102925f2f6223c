//! Group commit. The committer syncs as soon as somebody waits, and whoever arrives during that
//! sync shares the next. There is no timer to tune: the slower the disk, the larger the groups.
//!
//! While syncs are fast and have few callers, a server runs them as *quick syncs*,
//! [on its own thread](super::quick).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use millpond_core::vitals::{Histogram, SYNC_BOUNDS};
use millpond_log::raw::{Position, Store};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, oneshot};

use super::{closed, storage_error};
use crate::engine::stage;
use crate::{Durability, Result};

/// The delay beyond which the broker counts as having had an outage, after which jobs whose leases
/// have lapsed are briefly kept for their workers to settle.
pub const STALL: Duration = Duration::from_secs(1);
/// How long a write that nobody waits for stays unsynced, and how long a quiet journal waits
/// before its manifest records the last sync.
pub const BACKGROUND_DELAY: Duration = Duration::from_millis(200);

/// If a sync stays within these limits on its callers, bytes and time, the next may be a quick
/// sync, which runs on the server's thread instead of the committer's.
const TINY_GROUP: usize = 16;
const TINY_BYTES: u64 = 32 << 10;
const QUICK_SYNC: Duration = Duration::from_millis(5);

/// The most times that a quick sync yields to wait for more callers. Each yield lets the runtime
/// poll its sockets, and takes a microsecond or two.
const SPIN_TURNS: usize = 32;
/// The number of syncs that do not spin, after a spin in which the expected callers did not arrive.
const SYNCS_WITHOUT_SPIN: usize = 16;

pub struct Committer {
    durability: Durability,
    /// The signal that asks for a quick sync, if a server runs those.
    quick_wakeup: Option<Arc<Notify>>,
    /// How many callers have asked for a sync since the last one began.
    group: AtomicUsize,
    /// How many callers a quick sync spins (yields) for: the most that one sync has had since a
    /// spin last ran out, up to [`TINY_GROUP`].
    recent_peak_waiters: AtomicUsize,
    /// How many more syncs have to pass before one may spin again.
    syncs_until_next_spin: AtomicUsize,
    /// Whether the last sync was quick and had a tiny group, and no sync is running.
    allows_quick_sync: AtomicBool,
    /// The journal position that syncs are known to have reached.
    synced: AtomicU64,
    /// Whether there may be something to sync or to record in the manifest. Writers set it.
    is_active: AtomicBool,
    waiting: Mutex<WaitList>,
    wakeup: Condvar,
    sync_times: Mutex<Histogram>,
    /// When the running sync began, if callers wait for it.
    syncing_since: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct WaitList {
    waiters: Vec<SyncWaiter>,
    is_stopped: bool,
}

/// The position that a caller needs to be durable, and the channel for its answer.
type SyncWaiter = (Position, oneshot::Sender<Result<()>>);

/// The outcome of a sync, and the callers that it covers.
#[must_use]
pub struct Answers(Result<()>, Vec<SyncWaiter>);

impl Answers {
    /// Wakes the callers.
    pub fn send(self) {
        for (_, waiter) in self.1 {
            // The caller may have left.
            let _ = waiter.send(self.0.clone());
        }
    }
}

impl Committer {
    pub fn new(durability: Durability, store: &Store, quick_wakeup: Option<Arc<Notify>>) -> Self {
        Self {
            durability,
            quick_wakeup,
            group: AtomicUsize::new(0),
            recent_peak_waiters: AtomicUsize::new(0),
            syncs_until_next_spin: AtomicUsize::new(0),
            allows_quick_sync: false.into(),
            synced: store.synced().0.into(),
            is_active: false.into(),
            waiting: Mutex::default(),
            wakeup: Condvar::new(),
            sync_times: Mutex::default(),
            syncing_since: Mutex::default(),
        }
    }

    /// Returns whether [`Self::durable`] waits for a sync.
    pub fn is_awaited(&self) -> bool {
        self.durability == Durability::Sync
    }

    /// Returns once the journal up to `end` is as durable as promised.
    pub async fn durable(&self, end: Position) -> Result<()> {
        if !self.is_awaited() || end.0 <= self.synced.load(Ordering::Acquire) {
            return Ok(());
        }
        self.group.fetch_add(1, Ordering::Relaxed);
        let (sender, answer) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            if waiting.is_stopped {
                return Err(closed());
            }
            waiting.waiters.push((end, sender));
        }
        match &self.quick_wakeup {
            Some(quick) if self.allows_quick_sync.load(Ordering::Relaxed) => quick.notify_one(),
            _ => _ = self.wakeup.notify_one(),
        }
        answer.await.unwrap_or_else(|_| Err(closed()))
    }

    /// Returns true if the caller is to run [`Self::sync_for_waiters`] now. Otherwise the committer
    /// thread syncs for any callers that wait.
    pub async fn claim_quick_sync(&self) -> bool {
        self.spin_for_more_waiters().await;
        if !self.has_waiters() {
            return false;
        }
        let is_claimed = self.group.load(Ordering::Relaxed) <= TINY_GROUP
            && self.allows_quick_sync.swap(false, Ordering::Relaxed);
        if !is_claimed {
            self.wakeup.notify_one();
        }
        is_claimed
    }

    fn has_waiters(&self) -> bool {
        !self.waiting.lock().waiters.is_empty()
    }

    /// Yields for a moment if fewer callers wait than in recent syncs, so that the rest can join. A
    /// producer and a consumer that take turns call a few microseconds apart, and would otherwise
    /// each wait out the other's sync.
    async fn spin_for_more_waiters(&self) {
        let is_waiting = || {
            self.group.load(Ordering::Relaxed) < self.recent_peak_waiters.load(Ordering::Relaxed)
                && self.syncs_until_next_spin.load(Ordering::Relaxed) == 0
                && self.allows_quick_sync.load(Ordering::Relaxed)
                && self.has_waiters()
        };
        for _ in 0..SPIN_TURNS {
            if !is_waiting() {
                return;
            }
            tokio::task::yield_now().await;
        }
        self.recent_peak_waiters.store(0, Ordering::Relaxed);
        self.syncs_until_next_spin.store(SYNCS_WITHOUT_SPIN, Ordering::Relaxed);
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
            let mut waiting = self.waiting.lock();
            if waiting.waiters.is_empty() {
                if waiting.is_stopped {
                    return;
                } else if !self.is_active.load(Ordering::Acquire) {
                    self.wakeup.wait(&mut waiting);
                } else if self.wakeup.wait_for(&mut waiting, BACKGROUND_DELAY).timed_out() {
                    drop(waiting);
                    self.sync_or_checkpoint(store);
                }
                continue;
            }
            drop(waiting);
            self.sync_for_waiters(store, &commit).send();
        }
    }

    /// Does one round of [`Self::run`] without sleeping, for the simulation.
    #[cfg(feature = "simulation")]
    pub fn step(&self, store: &Store, commit: impl Fn()) {
        if self.has_waiters() {
            self.sync_for_waiters(store, commit).send();
        } else if self.is_active.load(Ordering::Acquire) {
            self.sync_or_checkpoint(store);
        }
    }

    /// Calls `commit` to write the appended records, syncs, and returns the answers for the callers
    /// that the sync covers.
    pub fn sync_for_waiters(&self, store: &Store, commit: impl Fn()) -> Answers {
        let result = self.sync_group(store, commit);
        let reached = *result.as_ref().unwrap_or(&Position(u64::MAX));
        let mut waiting = self.waiting.lock();
        let covered = waiting.waiters.extract_if(.., |(end, _)| *end <= reached);
        Answers(result.map(drop), covered.collect())
    }

    fn sync_group(&self, store: &Store, commit: impl Fn()) -> Result<Position> {
        self.allows_quick_sync.store(false, Ordering::Relaxed);
        let group = self.group.swap(0, Ordering::Relaxed);
        let began = Instant::now();
        self.recent_peak_waiters.fetch_max(group.min(TINY_GROUP), Ordering::Relaxed);
        self.syncs_until_next_spin
            .update(Ordering::Relaxed, Ordering::Relaxed, |left| left.saturating_sub(1));
        *self.syncing_since.lock() = Some(began);
        commit();
        let before = store.synced();
        let synced = self.sync(store);
        *self.syncing_since.lock() = None;
        let synced = synced?;
        let was_tiny = group <= TINY_GROUP && synced.0 - before.0 <= TINY_BYTES;
        let was_quick = began.elapsed() < QUICK_SYNC || stage::is_simulated();
        self.allows_quick_sync.store(was_tiny && was_quick, Ordering::Relaxed);
        Ok(synced)
    }

    fn sync(&self, store: &Store) -> Result<Position> {
        let began = Instant::now();
        let before = store.synced();
        let synced = store.sync().map_err(storage_error)?;
        stage::interlude();
        if synced > before {
            self.sync_times.lock().add(&SYNC_BOUNDS, began.elapsed());
        }
        self.synced.fetch_max(synced.0, Ordering::Release);
        Ok(synced)
    }

    /// Syncs what has been written since the last sync, or else records that sync in the manifest.
    /// It runs when nobody has waited for a while.
    fn sync_or_checkpoint(&self, store: &Store) {
        // The flag is cleared first, so a concurrent write is either seen below or sets it again.
        self.is_active.swap(false, Ordering::AcqRel);
        let result = if store.end() > store.synced() {
            self.sync(store).map(|_| self.is_active.store(true, Ordering::Release))
        } else {
            store.checkpoint().map_err(storage_error)
        };
        if let Err(error) = result {
            tracing::error!("{error}");
        }
    }
}
