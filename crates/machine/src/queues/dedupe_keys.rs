//! Deduplication keys, which make a repeated send a duplicate for a time from the first send.
//!
//! A key is kept as a *mark*: an id that its queue remembers, as if a message with that id had been
//! done at the moment of the send. So marks need no code of their own to expire, to be purged, to be
//! compacted or to be recovered.

use millpond_core::internal::*;
use millpond_core::{Commit, Sent, State, Timestamp};

use crate::journal::links::Links;
use crate::journal::numbers::{Id, Identity, QueueNumber, Slot};
use crate::journal::record::{Flags, Overrides, Record, Status, bound};
use crate::{Context, Machine};

/// Returns the id of a key's mark. It has a control character, so no caller can name it.
fn id_of_mark(key: &str) -> String {
    format!("\n{key}")
}

/// Returns the bytes to reserve for a key's mark, and for removing an outdated one.
pub fn mark_bound(key: &str) -> usize {
    bound::RECORD + key.len() + Links::bound(std::iter::empty()) + bound::MOVE
}

/// Returns the answer to a send that repeats the one whose message got the id `first`.
pub fn repeat_of(first: Identity) -> Sent {
    SentFields { id: first.to_uuid(), state: State::Done, duplicate: true, replaced: false }.build()
}

impl Machine {
    /// Returns the mark that makes a send with this key a duplicate, if there is one.
    pub(crate) fn mark_of(
        &self,
        queue: QueueNumber,
        key: &str,
        commit: &Commit,
        now: Timestamp,
    ) -> Option<Slot> {
        self.lookup(queue, &id_of_mark(key)).filter(|slot| self.holds_its_id(*slot, commit, now))
    }

    /// Returns the id of the message that a mark stands for, or `None` if `slot` has no mark.
    pub(crate) fn first_sent_with(&self, slot: Slot) -> Option<Identity> {
        self.links.get(slot)?.first_sent
    }

    /// Notes that the message `id` has just been stored with this key.
    pub(crate) fn mark(&mut self, cx: &mut Context, queue: QueueNumber, key: &str, id: Identity) {
        let own_id = id_of_mark(key);
        if let Some(outdated) = self.lookup(queue, &own_id) {
            self.free_id(cx, outdated);
        }
        let mut status = Status::new(State::Done, cx.now, self.take_ticket());
        status.flags.set(Flags::REMEMBERED, true);
        let record = Record::Stored {
            slot: self.entries.vacant(),
            queue,
            id: Id::Chosen(&own_id),
            key: None,
            priority: 0,
            overrides: Overrides::default(),
            status,
            member: None,
            links: Links { first_sent: Some(id), ..Links::default() }.shared(),
            is_copy: false,
        };
        self.emit(cx, record);
    }
}
