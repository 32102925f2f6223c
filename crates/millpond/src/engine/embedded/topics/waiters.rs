//! Wakes the polls and reads that wait for a topic's next message.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The waiters of one topic, by group. Readers without a group do not compete, and are all woken.
///
/// An event wakes the first waiter of each group, and a waiter that leaves wakes the next. So one
/// message wakes two of a group's workers at most, a backlog wakes as many as it needs, and the
/// last one woken knows when the next lease ends, and sleeps no longer than that.
#[derive(Default)]
pub struct Waiters {
    groups: Mutex<HashMap<String, Arc<Notify>>>,
    readers: Notify,
}

pub struct Waiter(Arc<Notify>);

impl Waiters {
    /// Joins a group's waiters. Call it before looking for messages, so that no wake-up is lost in
    /// between.
    pub fn join(&self, group: &str) -> Waiter {
        Waiter(self.groups.lock().entry_ref(group).or_default().clone())
    }

    /// Returns a future that ends at the next event, for a reader without a group. Call it before
    /// looking for messages, so that no wake-up is lost in between.
    pub fn next_event(&self) -> impl Future<Output = ()> {
        self.readers.notified()
    }

    pub fn wake(&self, group: &str) {
        if let Some(notify) = self.groups.lock().get(group) {
            notify.notify_one();
        }
    }

    /// Wakes all readers and one waiter of each group, and forgets the groups that have no waiters.
    pub fn wake_every_group(&self) {
        self.readers.notify_waiters();
        self.groups.lock().retain(|_, notify| {
            notify.notify_one();
            Arc::strong_count(notify) > 1
        });
    }
}

impl Waiter {
    pub async fn woken(&self) {
        self.0.notified().await;
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}
