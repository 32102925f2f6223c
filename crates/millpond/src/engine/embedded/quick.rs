//! Quick syncs: the syncs that a server runs on its runtime's own thread.
//!
//! Waking the committer and being woken by it can take as long as a fast disk's sync. So while
//! syncs are fast and have few callers, the server runs them in the committer's place. No caller's
//! task runs it, so if it stalls after all, the server can move all tasks to another thread.

use std::sync::{Arc, Weak};

use millpond_log::raw::Store;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::committer::Answers;
use super::shared::Shared;

/// Hands a server the syncs to run on its own thread, for the broker that was last opened with
/// this. The server has to keep calling `next` and run each sync, or callers are kept waiting.
#[derive(Default)]
pub struct QuickSyncs {
    broker: Mutex<(Weak<Shared>, Weak<Store>)>,
    pub(super) wakeup: Arc<Notify>,
}

/// A sync that callers are waiting for.
#[must_use]
pub struct QuickSync(Arc<Shared>, Arc<Store>);

impl QuickSyncs {
    pub(super) fn attach(&self, shared: &Arc<Shared>, store: &Arc<Store>) {
        *self.broker.lock() = (Arc::downgrade(shared), Arc::downgrade(store));
    }

    /// Waits until a quick sync is wanted.
    pub async fn next(&self) -> QuickSync {
        loop {
            self.wakeup.notified().await;
            let (shared, store) = self.broker.lock().clone();
            // Closing a broker answers all who wait, so one that is gone needs nothing.
            if let Some((shared, store)) = shared.upgrade().zip(store.upgrade())
                && shared.committer.claim_quick_sync().await
            {
                return QuickSync(shared, store);
            }
        }
    }
}

impl QuickSync {
    /// Runs the sync, and blocks until it is done. Send the answers from within the runtime, where
    /// waking the callers takes no system call.
    pub fn run(self) -> Answers {
        self.0.committer.sync_for_waiters(&self.1, || self.0.commit())
    }
}
