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
    lines: Mutex<HashMap<String, Arc<Notify>>>,
    readers: Notify,
}

pub struct Waiter(Arc<Notify>);

impl Waiters {
    /// Call this before looking, so that no wake-up falls in between.
    pub fn join(&self, line: &str) -> Waiter {
        Waiter(self.lines.lock().entry_ref(line).or_default().clone())
    }

    /// For a reader. Likewise, call this before looking.
    pub fn next_event(&self) -> impl Future<Output = ()> {
        self.readers.notified()
    }

    pub fn wake(&self, line: &str) {
        self.lines.lock().get(line).into_iter().for_each(|line| line.notify_one());
    }

    /// Also forgets the lines that nobody is in.
    pub fn wake_each_line(&self) {
        self.readers.notify_waiters();
        self.lines.lock().retain(|_, line| {
            line.notify_one();
            Arc::strong_count(line) > 1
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
