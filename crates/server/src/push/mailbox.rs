//! A connection's mailbox, where feeds (the tasks that fetch from the broker) leave its messages,
//! so that they never wait for a slow connection.

use std::task::{Context, Waker};

use parking_lot::Mutex;

use super::OutgoingMessage;

/// No more messages are fetched for a connection that has this many bytes to write.
pub const BACKED_UP_BYTES: usize = 256 << 10;
/// A connection with this many bytes to write is not given even messages that are already fetched.
/// They go to other subscribers, or back to the broker.
pub const OVERFULL_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Mailbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    /// The posted batches of messages, each with the number of its subscription.
    messages: Vec<(u64, Vec<OutgoingMessage>)>,
    message_bytes: usize,
    /// How many bytes the connection has taken out of the mailbox and not yet written.
    unwritten_bytes: usize,
    /// The subscriptions that get no more messages until the connection has written its backlog.
    deferred: Vec<u64>,
    admission: Admission,
    waker: Option<Waker>,
}

/// Whether a mailbox accepts messages that the client has to ack. It closes so that a suspect, a
/// job that may crash workers, runs alone: see `unacked/suspects.rs`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Admission {
    /// Messages are accepted, and posting a suspect closes the mailbox.
    #[default]
    Open,
    Closed,
    /// Messages are accepted, and even a suspect does not close the mailbox.
    ForcedOpen,
}

impl Mailbox {
    /// Adds messages for a subscription, and wakes the connection. If they need acks and the
    /// mailbox is closed, returns them instead. The connection grants credit again when it reopens.
    pub fn post(
        &self,
        subscription: u64,
        messages: Vec<OutgoingMessage>,
        needs_acks: bool,
    ) -> Vec<OutgoingMessage> {
        let mut contents = self.0.lock();
        match contents.admission {
            Admission::Closed if needs_acks => return messages,
            Admission::Open if needs_acks && messages.iter().any(OutgoingMessage::is_suspect) => {
                contents.admission = Admission::Closed;
            }
            _ => {}
        }
        contents.message_bytes += bytes(&messages);
        contents.messages.push((subscription, messages));
        let waker = contents.waker.take();
        drop(contents);
        if let Some(waker) = waker {
            waker.wake();
        }
        Vec::new()
    }

    pub fn admission(&self) -> Admission {
        self.0.lock().admission
    }

    pub fn set_admission(&self, admission: Admission) {
        self.0.lock().admission = admission;
    }

    /// Returns whether the connection has at least `bytes` to write. If so, records the
    /// subscription, so that fetching for it resumes once the backlog is written.
    pub fn defer_if_full(&self, subscription: u64, bytes: usize) -> bool {
        let mut contents = self.0.lock();
        let is_full = contents.message_bytes + contents.unwritten_bytes >= bytes;
        if is_full {
            contents.deferred.push(subscription);
        }
        is_full
    }

    /// Removes all posted messages, and returns them with whether the mailbox is now open or
    /// closed. The next post wakes the caller.
    pub fn take(&self, cx: &Context) -> (Vec<(u64, Vec<OutgoingMessage>)>, Admission) {
        let mut contents = self.0.lock();
        contents.waker.get_or_insert_with(|| cx.waker().clone());
        contents.unwritten_bytes += std::mem::take(&mut contents.message_bytes);
        (std::mem::take(&mut contents.messages), contents.admission)
    }

    /// Takes out the messages that were posted for a subscription that is closing.
    pub fn withdraw(&self, subscription: u64) -> Vec<OutgoingMessage> {
        let Contents { messages, message_bytes, deferred, .. } = &mut *self.0.lock();
        deferred.retain(|number| *number != subscription);
        let withdrawn = messages.extract_if(.., |(number, _)| *number == subscription);
        let withdrawn: Vec<_> = withdrawn.flat_map(|(_, messages)| messages).collect();
        *message_bytes -= bytes(&withdrawn);
        withdrawn
    }

    /// Records how many bytes the connection has yet to write. If there is room for more, returns
    /// the subscriptions that were deferred.
    pub fn note_unwritten(&self, bytes: usize) -> Option<Vec<u64>> {
        let mut contents = self.0.lock();
        contents.unwritten_bytes = bytes;
        let has_room = contents.message_bytes + bytes < BACKED_UP_BYTES;
        has_room.then(|| std::mem::take(&mut contents.deferred))
    }
}

fn bytes(messages: &[OutgoingMessage]) -> usize {
    messages.iter().map(OutgoingMessage::bytes).sum()
}
