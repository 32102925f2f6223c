//! Lets a new job take the place of a waiting one with the same key and task.

use millpond_core::internal::*;
use millpond_core::{NewMessage, State, TASK_HEADER, Timestamp};

use super::endings::Ending;
use crate::journal::links::Replaceable;
use crate::journal::numbers::{Identity, QueueNumber, Slot};
use crate::journal::record::{Flags, Status};
use crate::journal::story::Part;
use crate::{Context, Machine};

/// What a new job inherits from the one that it replaces.
pub struct Replaced {
    /// When the first of the replaced jobs was sent.
    pub since: Timestamp,
    /// The old job's position in its queue and in its key's line, if it was ready and had the new
    /// one's priority. Without it, a job that is replaced often would never reach the front.
    pub place: Option<Status<'static>>,
}

/// Returns the hash of a message's key and task, if it was sent with `replace`.
pub fn subject_of(message: &NewMessage) -> Option<Identity> {
    let key = message.parts().key.as_deref().filter(|_| message.options().replace)?;
    let task = message.parts().headers.get(TASK_HEADER).map_or("", String::as_str);
    Some(Identity::of_pair(key, task))
}

impl Machine {
    /// Returns the job that `message` would replace in this queue.
    pub(crate) fn job_to_replace(&self, queue: QueueNumber, message: &NewMessage) -> Option<Slot> {
        self.replaceable.get(&(queue, subject_of(message)?)).copied()
    }

    /// Cancels the job in `slot` in favour of `message`, which is about to be stored with `id`.
    pub(crate) fn replace(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        message: &NewMessage,
        id: &str,
    ) -> Replaced {
        let entry = &self.entries[slot];
        let has_place = entry.state == State::Ready && entry.priority == message.parts().priority;
        let place = has_place.then(|| {
            let mut status = entry.status();
            status.flags = Flags::default();
            status.flags.set(Flags::HELD, entry.is_held());
            status
        });
        // If the clock has stepped back, `max_delay` counts from now.
        let since = self.links[slot].replaceable.expect("it is listed as one").since.min(cx.now);
        self.tell(cx, slot, Part::REPLACED_BY, id.as_bytes());
        self.end(cx, slot, Ending::Canceled);
        Replaced { since, place }
    }

    /// Returns what makes a job replaceable, if it still is.
    pub(crate) fn still_replaceable(&self, slot: Slot) -> Option<Replaceable> {
        let replaceable = self.links.get(slot)?.replaceable?;
        let listed = self.replaceable.get(&(self.entries[slot].queue, replaceable.subject));
        (listed == Some(&slot)).then_some(replaceable)
    }

    /// Lists or unlists a job that was sent with `replace`, after it has changed or as it goes. It
    /// is listed from its send until its first delivery or its end.
    pub(crate) fn list_replaceable(&mut self, slot: Slot, subject: Identity, exists: bool) {
        let entry = &self.entries[slot];
        let is_untouched = matches!(entry.state, State::Ready | State::Scheduled)
            && entry.attempts() == 0
            && !entry.flags.has(Flags::RELEASED)
            && self.error_location(slot).is_none();
        let key = (entry.queue, subject);
        if exists && is_untouched {
            self.replaceable.entry(key).or_insert(slot);
        } else if self.replaceable.get(&key) == Some(&slot) {
            self.replaceable.remove(&key);
        }
    }
}
