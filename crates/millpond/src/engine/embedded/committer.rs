//! Group commit. The committer syncs as soon as somebody waits, and whoever arrives during that sync
//! shares the next. There is no timer to tune: the slower the disk, the larger the groups.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use millpond_core::machine::Location;
use millpond_log::raw::{Position, Store};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::{closed, storage_error};
use crate::{Durability, Result};

/// How long a write that nobody waits for stays unsynced, and how long a quiet journal waits
/// before its manifest records the last sync.
pub const BACKGROUND_DELAY: Duration = Duration::from_millis(200);

pub struct Committer {
    durability: Durability,
    /// How far the last sync is known to have reached.
    synced: AtomicU64,
    /// Set by writers, and cleared when there is nothing left to sync or record.
    is_active: AtomicBool,
    inbox: Mutex<Inbox>,
    wakeup: Condvar,
}

#[derive(Default)]
struct Inbox {
    waiters: Vec<(Position, oneshot::Sender<Result<()>>)>,
    is_stopped: bool,
}

impl Committer {
    pub fn new(durability: Durability, synced: Position) -> Self {
        let (inbox, wakeup) = Default::default();
        Self { durability, synced: synced.0.into(), is_active: false.into(), inbox, wakeup }
    }

    /// Whether [`Self::durable`] waits for a sync.
    pub fn is_awaited(&self) -> bool {
        self.durability == Durability::Sync
    }

    /// Returns once the journal up to `end` is as durable as promised.
    pub async fn durable(&self, end: Position) -> Result<()> {
        if !self.is_awaited() || end.0 <= self.synced.load(Ordering::Acquire) {
            return Ok(());
        }
        let (sender, answer) = oneshot::channel();
        {
            let mut inbox = self.inbox.lock();
            if inbox.is_stopped {
                return Err(closed());
            }
            inbox.waiters.push((end, sender));
        }
        self.wakeup.notify_one();
        answer.await.unwrap_or_else(|_| Err(closed()))
    }

    /// The same for one record. Syncs end between batches, so one that has passed a record's first
    /// byte has all its batch.
    pub async fn record_durable(&self, record: Location) -> Result<()> {
        self.durable(Position(record.0 + 1)).await
    }

    pub fn note_write(&self) {
        if self.durability != Durability::Flush && !self.is_active.swap(true, Ordering::AcqRel) {
            let _not_between_check_and_wait = self.inbox.lock();
            self.wakeup.notify_one();
        }
    }

    /// Ends the thread, once it has answered those who wait.
    pub fn stop(&self) {
        self.inbox.lock().is_stopped = true;
        self.wakeup.notify_one();
    }

    /// `commit` writes the records that callers have left for it.
    pub fn run(&self, store: &Store, commit: impl Fn()) {
        let mut answered = Vec::new();
        loop {
            let mut inbox = self.inbox.lock();
            if inbox.waiters.is_empty() {
                if inbox.is_stopped {
                    return;
                } else if !self.is_active.load(Ordering::Acquire) {
                    self.wakeup.wait(&mut inbox);
                } else if self.wakeup.wait_for(&mut inbox, BACKGROUND_DELAY).timed_out() {
                    drop(inbox);
                    self.tidy(store);
                }
                continue;
            }
            drop(inbox);

            commit();
            let result = self.sync(store);
            let reached = *result.as_ref().unwrap_or(&Position(u64::MAX));
            answered.extend(self.inbox.lock().waiters.extract_if(.., |(end, _)| *end <= reached));
            for (_, waiter) in answered.drain(..) {
                // The caller may have left.
                let _ = waiter.send(result.clone().map(drop));
            }
        }
    }

    fn sync(&self, store: &Store) -> Result<Position> {
        let synced = store.sync().map_err(storage_error)?;
        self.synced.store(synced.0, Ordering::Release);
        Ok(synced)
    }

    /// Nobody has waited for a while: syncs what was written since, or else records the last sync.
    fn tidy(&self, store: &Store) {
        // Cleared first: a write is then either seen below, or sets it again.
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
