//! What a protocol can ask for, and what it is answered.

use millpond::{Nack, NewMessage, Sent};
use millpond_core::Settlement;

use super::{Destination, Target};
use crate::access::{Credentials, Fallback};

/// What is large is boxed, since an order is moved several times and thousands may wait.
pub enum Command {
    /// Nothing more is read until it is answered.
    LogIn(Option<Box<Credentials>>, Fallback),
    Send(Box<(Destination, NewMessage)>),
    Settle(Settle),
    /// Extends the lease of the delivery with this number.
    Touch(u64),
    Commit(Box<Transaction>),
    Subscribe(Box<Subscribe>),
    Unsubscribe(Unsubscribe),
    /// Releases all that the connection holds.
    Leave,
}

/// An ack or a nack.
pub struct Settle {
    pub claim: Claim,
    pub nack: Option<Box<Nack>>,
}

impl Settle {
    pub fn how(&self) -> Settlement {
        self.nack.as_deref().cloned().map_or(Settlement::Ack, Settlement::Nack)
    }
}

/// Names deliveries of this connection.
pub enum Claim {
    Number(u64),
    /// The oldest with this message id.
    Id {
        id: Box<str>,
        subscription: Option<Box<str>>,
    },
    /// Those of [`Mode::Auto`] that have gone out.
    Written(Vec<u64>),
}

#[derive(Default)]
pub struct Transaction {
    pub sends: Vec<(Destination, NewMessage)>,
    pub settles: Vec<Settle>,
}

pub struct Subscribe {
    /// Unique on the connection.
    pub name: String,
    /// As the client wrote it.
    pub destination: String,
    pub target: Target,
    pub mode: Mode,
    /// The most deliveries that it holds at a time.
    pub prefetch: usize,
    /// How the protocol begins each of its deliveries.
    pub label: Vec<u8>,
}

impl Subscribe {
    /// Whether its messages are leased until the client answers.
    pub fn needs_acks(&self) -> bool {
        self.mode != Mode::Auto && matches!(self.target, Target::Queue(_) | Target::Group { .. })
    }
}

pub enum Unsubscribe {
    Name(String),
    /// The same, and its group is deleted.
    AndDeleteGroup(String),
    Destination(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// A delivery is acked once the client's host has it.
    Auto,
    /// A verdict also covers the subscription's earlier deliveries.
    Cumulative,
    Individual,
}

pub enum Done {
    Plain,
    /// The delivery was no longer held, so nothing changed.
    Late,
    Sent(Sent),
    Published(u64),
}
