//! Those who wait for a topic's next message.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// A line of waiters for each group. Readers without one do not compete, and are all woken.
///
/// An event wakes the first of a line, and whoever leaves a line wakes the next. So one message wakes
/// two workers at most, a backlog wakes as many as it needs, and the last to look has seen when the
/// next lease ends.
#[derive(Default)]
pub struct Waiters {
    groups: Mutex<HashMap<String, Arc<Notify>>>,
    readers: Notify,
}

pub struct Waiter(Arc<Notify>);

impl Waiters {
    /// Call this before looking, so that no wake-up falls in between.
    pub fn join(&self, group: &str) -> Waiter {
        Waiter(self.groups.lock().entry_ref(group).or_default().clone())
    }

    /// For a reader. Likewise, call this before looking.
    pub fn next_event(&self) -> impl Future<Output = ()> {
        self.readers.notified()
    }

    pub fn wake(&self, group: &str) {
        if let Some(notify) = self.groups.lock().get(group) {
            notify.notify_one();
        }
    }

    /// Also forgets the lines that nobody is in.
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
