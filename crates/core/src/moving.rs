//! The argument and the outcome of moving a dead message to another queue.

use crate::internal::*;
use crate::{Commit, Error, NewMessage, Result, check};

/// The queue that a dead message goes to, and the message that it becomes there.
pub struct Destination(Commit);

impl Destination {
    /// The message's id counts as taken while `queue` keeps any message that has it, even a
    /// finished one.
    pub fn new(queue: &str, message: NewMessage) -> Self {
        Self(Commit::new().send(queue, message).deduping_kept_ids())
    }

    pub fn queue(&self) -> &str {
        self.0.queues().next().expect("it has one send")
    }

    /// Returns the commit that sends the message, and does nothing else.
    pub fn into_commit(self) -> Commit {
        self.0
    }

    pub(crate) fn check(&self, source: &str) -> Result<()> {
        if self.queue() == source {
            return Err(Error::invalid("a message cannot move to its own queue; redrive it"));
        }
        check::commit(&self.0)
    }
}

/// The outcome of a move. Only [`Moved::Done`] changes anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moved {
    Done,
    /// The source queue has no dead message with the id.
    NotDead,
    /// The other queue has a message with the new message's id.
    IdTaken,
}
