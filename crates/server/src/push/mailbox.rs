//! Where feeds leave parcels for a connection.

use std::task::{Context, Waker};

use parking_lot::Mutex;

use super::OutgoingMessage;

/// No more is fetched for a connection that has this much to write.
pub const BACKED_UP_BYTES: usize = 256 << 10;
/// With this much, it is not even given what its other subscriptions have fetched meanwhile.
pub const OVERFULL_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Mailbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    /// By the number of their subscription.
    messages: Vec<(u64, Vec<OutgoingMessage>)>,
    message_bytes: usize,
    /// What the connection has taken out and not written.
    unwritten_bytes: usize,
    /// The subscriptions that wait for it to write.
    deferred: Vec<u64>,
    admission: Admission,
    waker: Option<Waker>,
}

/// Whether parcels that the client has to answer are let in. See [`super::unacked`]'s suspects.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Admission {
    /// Until a suspect has passed.
    #[default]
    Open,
    Closed,
    /// Even a suspect does not close it.
    ForcedOpen,
}

impl Mailbox {
    /// Returns the parcels if the door is closed. The connection grants again when it opens that.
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

    /// True if the connection has `bytes` to write. It then grants again once it has written them.
    pub fn defer_if_full(&self, subscription: u64, bytes: usize) -> bool {
        let mut contents = self.0.lock();
        let is_full = contents.message_bytes + contents.unwritten_bytes >= bytes;
        if is_full {
            contents.deferred.push(subscription);
        }
        is_full
    }

    /// Also returns the door as these have left it. The next post wakes the caller.
    pub fn take(&self, cx: &Context) -> (Vec<(u64, Vec<OutgoingMessage>)>, Admission) {
        let mut contents = self.0.lock();
        contents.waker.get_or_insert_with(|| cx.waker().clone());
        contents.unwritten_bytes += std::mem::take(&mut contents.message_bytes);
        (std::mem::take(&mut contents.messages), contents.admission)
    }

    pub fn withdraw(&self, subscription: u64) -> Vec<OutgoingMessage> {
        let Contents { messages, message_bytes, deferred, .. } = &mut *self.0.lock();
        deferred.retain(|number| *number != subscription);
        let withdrawn = messages.extract_if(.., |(number, _)| *number == subscription);
        let withdrawn: Vec<_> = withdrawn.flat_map(|(_, messages)| messages).collect();
        *message_bytes -= bytes(&withdrawn);
        withdrawn
    }

    /// If there is room again, returns the subscriptions that were put off.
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
