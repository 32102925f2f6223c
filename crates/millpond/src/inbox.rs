//! In-memory inboxes, where replies wait for the connection that asked for them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use millpond_core::reply::{INBOX_BYTES, INBOX_REPLIES, Reply, ReplyAddress};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The inboxes that one broker has open.
#[derive(Default)]
pub struct Inboxes {
    open: Mutex<HashMap<ReplyAddress, Arc<ReplyBuffer>>>,
    /// Signalled when an inbox opens. It wakes the task that fetches replies from other brokers,
    /// which sleeps while no inbox is open.
    pub opened: Notify,
}

#[derive(Default)]
struct ReplyBuffer {
    /// The waiting replies, and the sum of their sizes.
    replies: Mutex<(VecDeque<Reply>, usize)>,
    filled: Notify,
}

/// A connection's inbox. Its address accepts replies until it is dropped.
pub struct Inbox {
    address: ReplyAddress,
    buffer: Arc<ReplyBuffer>,
    all: Arc<Inboxes>,
}

impl Inboxes {
    pub fn open(self: &Arc<Self>, address: ReplyAddress) -> Inbox {
        let buffer = Arc::<ReplyBuffer>::default();
        self.open.lock().insert(address, buffer.clone());
        self.opened.notify_one();
        Inbox { address, buffer, all: self.clone() }
    }

    #[cfg(feature = "postgres")]
    pub fn is_empty(&self) -> bool {
        self.open.lock().is_empty()
    }

    pub fn has(&self, address: ReplyAddress) -> bool {
        self.open.lock().contains_key(&address)
    }

    /// Adds replies to the inbox at `address`. They are dropped if there is no such inbox, or once
    /// it is full.
    pub fn put(&self, address: ReplyAddress, replies: impl IntoIterator<Item = Reply>) {
        let Some(buffer) = self.open.lock().get(&address).cloned() else { return };
        let (queued, bytes) = &mut *buffer.replies.lock();
        for reply in replies {
            if queued.len() < INBOX_REPLIES && *bytes < INBOX_BYTES {
                *bytes += reply.bytes();
                queued.push_back(reply);
            }
        }
        buffer.filled.notify_waiters();
    }
}

impl Inbox {
    /// Returns the address that senders reply to.
    pub fn address(&self) -> ReplyAddress {
        self.address
    }

    /// Waits for a reply, and takes up to `most`. Dropping the future loses no reply.
    pub async fn take(&self, most: usize) -> Vec<Reply> {
        loop {
            let filled = self.buffer.filled.notified();
            {
                let (queued, bytes) = &mut *self.buffer.replies.lock();
                if !queued.is_empty() {
                    let taken: Vec<Reply> = queued.drain(..most.min(queued.len())).collect();
                    *bytes -= taken.iter().map(Reply::bytes).sum::<usize>();
                    return taken;
                }
            }
            filled.await;
        }
    }

    /// Returns replies that were taken but not delivered to the front of the inbox, in order.
    pub fn put_back(&self, replies: impl DoubleEndedIterator<Item = Reply>) {
        let (queued, bytes) = &mut *self.buffer.replies.lock();
        for reply in replies.rev() {
            *bytes += reply.bytes();
            queued.push_front(reply);
        }
        self.buffer.filled.notify_waiters();
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.all.open.lock().remove(&self.address);
    }
}
