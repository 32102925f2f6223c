//! The server's part in the journal's syncs.
//!
//! The server begins each sync, since only it knows whether more calls are about to be made.
//!
//! Waking the committer and being woken by it can take as long as a fast disk's sync. So the server
//! runs the small, fast ones itself, as *quick syncs*. No caller's task runs one, so if it stalls
//! after all, the server can move all tasks to another thread.

use std::sync::{Arc, Weak};

use millpond_log::raw::Store;
use parking_lot::Mutex;
use tokio::sync::Notify;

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

    /// Answers the callers of finished syncs and orders the next ones, until one is quick.
    pub async fn next(&self) -> QuickSync {
        loop {
            let (shared, store) = self.broker.lock().clone();
            // Closing a broker answers all who wait, so one that is gone needs nothing.
            if let Some((shared, store)) = shared.upgrade().zip(store.upgrade()) {
                shared.committer.answer();
                if shared.committer.is_sync_due() {
                    // The tasks that are ready run first, so that their calls share the sync.
                    tokio::task::yield_now().await;
                    if shared.committer.keep_or_order_sync() {
                        return QuickSync(shared, store);
                    }
                }
            }
            self.wakeup.notified().await;
        }
    }
}

impl QuickSync {
    /// Runs the sync, and blocks until it is done. The next call of [`QuickSyncs::next`] answers
    /// its callers.
    pub fn run(self) {
        self.0.committer.sync_for_waiters(&self.1, || self.0.commit());
    }
}
