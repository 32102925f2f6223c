//! The requests that STOMP and TTMP frames are translated into, and their results. They let one
//! `Session` type carry out the requests of both protocols.

use millpond::internals::*;
use millpond::{Json, NewMessage, Sent};
use millpond_core::Settlement;

use super::{Destination, Target};
use crate::access::{Credentials, Fallback};

/// A client's request, in a form that all push protocols share. Large payloads are boxed, since a
/// command is moved several times and thousands may wait.
pub enum Command {
    /// Logs the client in. No more frames are read until the login is answered.
    LogIn(Option<Box<Credentials>>, Fallback),
    Send(Box<(Destination, NewMessage)>),
    Settle(Settle),
    /// Extends the lease of the delivery with this number, and stores its progress if there is any.
    Touch(u64, Option<Json>),
    Commit(Box<Transaction>),
    Subscribe(Box<Subscribe>),
    Unsubscribe(Unsubscribe),
    /// Ends the connection in good order, and releases its unacked deliveries.
    Leave,
}

impl Command {
    /// Returns whether this command sends a message with this id to this queue.
    pub(super) fn sends(&self, queue: &str, id: &str) -> bool {
        let sends = match self {
            Self::Send(send) => std::slice::from_ref(&**send),
            Self::Commit(transaction) => &transaction.sends,
            _ => &[],
        };
        sends.iter().any(|(to, message)| {
            message.chosen_id() == Some(id) && matches!(to, Destination::Queue(to) if to == queue)
        })
    }
}

/// How the client learns of a command's success, and of its failure. To *close* is to write the
/// error and end the connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answering {
    OkOrError,
    OkOrClose,
    SilenceOrClose,
    /// The command is the server's own, and the protocol is not given its result.
    Never,
}

/// A client's ack or nack of the deliveries that `claim` names.
pub struct Settle {
    pub claim: Claim,
    /// The nack, or the ack with its result. `None` is a plain ack.
    pub how: Option<Box<Settlement>>,
}

impl Settle {
    pub fn is_nack(&self) -> bool {
        self.how.as_ref().is_some_and(|how| !how.is_ack())
    }

    /// Returns how to settle one of the deliveries. A cumulative ack covers several, and its result
    /// is only for the last, which is the one that it names.
    pub fn how(&self, is_last: bool) -> &Settlement {
        self.how.as_deref().filter(|_| is_last || self.is_nack()).unwrap_or(&Settlement::ACK)
    }
}

/// Identifies the deliveries of this connection that an ack or a nack applies to.
pub enum Claim {
    Number(u64),
    /// The oldest unacked delivery with this message id, within `subscription` if that is given.
    Id {
        id: Box<str>,
        subscription: Option<Box<str>>,
    },
    /// The numbers of [`Mode::Auto`] deliveries that have reached the client, which the server acks
    /// itself.
    Written(Vec<u64>),
}

/// The sends, acks and nacks that are to take effect together.
#[derive(Default)]
pub struct Transaction {
    pub sends: Vec<(Destination, NewMessage)>,
    pub settles: Vec<Settle>,
}

/// A request to open a subscription.
pub struct Subscribe {
    /// The subscription's name, which is unique on the connection.
    pub name: String,
    /// The destination's text, by which [`Unsubscribe::Destination`] finds the subscription.
    pub destination: String,
    pub target: Target,
    pub mode: Mode,
    /// The most unacked deliveries that the subscription may have at a time.
    pub prefetch: usize,
    /// The bytes with which the protocol begins each delivery frame of this subscription.
    pub label: Vec<u8>,
}

impl Subscribe {
    /// Returns whether the subscription's messages stay leased until the client acks or nacks them.
    pub fn needs_acks(&self) -> bool {
        self.mode != Mode::Auto && matches!(self.target, Target::Queue(_) | Target::Group { .. })
    }
}

/// A request to close a subscription, identified by its name or by its destination.
pub enum Unsubscribe {
    Name(String),
    /// Closes the subscription with this name, and deletes its consumer group if it has one.
    AndDeleteGroup(String),
    Destination(String),
}

/// How a subscription's deliveries are acknowledged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The server acks a delivery once the client's TCP has acknowledged its bytes.
    Auto,
    /// An ack or a nack also covers the subscription's earlier deliveries.
    Cumulative,
    Individual,
}

/// The result of a command that did not fail.
pub enum Done {
    /// The command succeeded, and has nothing to report.
    Plain,
    /// The delivery was unknown, already settled or had lost its lease, so nothing changed.
    Late,
    Sent(Sent),
    /// The message was published to a topic at this offset.
    Published(u64),
}
