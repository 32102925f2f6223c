//! Subscriptions, for the protocols that push messages down a connection.
//!
//! ```text
//!                      ┌ Pipeline: its orders, carried out in batches and answered in turn ┐
//! Wire ◀─▶ Protocol ◀─▶│                                                                   ├─▶ Broker
//!                      └ Ledger: its subscriptions, and the deliveries that it holds       ┘     │
//!                           ▲                                                                    │
//!                           └──────────── Mailbox ◀── Feed: one for each source ◀────────────────┘
//! ```
//!
//! A connection is one task, and owns all but the feeds. A [`Protocol`] only turns frames into
//! [`Command`]s, and answers and deliveries into frames.

mod atomic;
mod backlog;
mod calls;
mod command;
mod connection;
mod destination;
mod feed;
pub mod headers;
mod mailbox;
mod pipeline;
mod ring;
mod session;
mod source;
mod transit;
mod unacked;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use millpond::{Broker, Error, Inbox, Result};
use millpond_core::reply::ReplyAddress;
use tokio_util::task::TaskTracker;

pub use command::{Claim, Command, Done, Mode, Settle, Subscribe, Transaction, Unsubscribe};
pub use connection::{LOGIN_TIMEOUT, serve};
pub use destination::Destination;
pub use session::Session;
pub use source::{OutgoingMessage, Start, Target};
pub use wire::{Output, Wire};

/// What the connections of one server share.
pub struct Hub {
    /// Only for feeds and leases, whose subscriptions were allowed when they were opened.
    broker: Broker,
    feeds: feed::Feeds,
    tasks: TaskTracker,
}

impl Hub {
    pub fn new(broker: Broker, tasks: TaskTracker) -> Arc<Self> {
        Arc::new(Self { broker, feeds: Default::default(), tasks })
    }

    pub fn open_inbox(&self) -> Arc<Inbox> {
        Arc::new(self.broker.open_inbox(ReplyAddress(random())))
    }
}

pub fn random() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    u128::from_le_bytes(bytes)
}

pub trait Protocol: Send {
    /// Takes the first frame, if it is all there, and returns how many bytes it is done with. The
    /// rest comes again, with more after it.
    fn read(&mut self, input: &[u8], session: &mut Session) -> usize;

    /// Writes the answer to the oldest order that has had none. False ends the connection, and
    /// drops the orders that have not begun.
    fn answer(&mut self, result: Result<Done>, out: &mut Vec<u8>) -> bool;

    /// `label` is that of the subscription, and `number` names the delivery on this connection.
    fn deliver(
        &self,
        label: &[u8],
        mode: Mode,
        number: u64,
        message: &OutgoingMessage,
        out: &mut Vec<u8>,
    );

    /// Says why the connection ends, when no frame is to blame.
    fn write_closing_error(&self, error: &Error, out: &mut Vec<u8>);

    fn is_logged_in(&self) -> bool;

    /// The size of the frames that it keeps for later.
    fn kept_bytes(&self) -> usize {
        0
    }

    fn heart_beats(&self) -> HeartBeats {
        HeartBeats::default()
    }
}

#[derive(Clone, Copy, Default)]
pub struct HeartBeats {
    /// After writing nothing for this long, the server writes an end of line.
    pub send_interval: Option<Duration>,
    /// After reading nothing for this long, it ends the connection.
    pub read_timeout: Option<Duration>,
}
