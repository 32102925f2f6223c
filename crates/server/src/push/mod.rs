//! Subscriptions, for the protocols that push messages down a connection.
//!
//! ```text
//!                      ┌ Pipeline: commands, run in batches and answered in order ┐
//! Wire ◀─▶ Protocol ◀─▶│                                                          ├─▶ Broker
//!                      └ Unacked: subscriptions, and their unsettled deliveries   ┘     │
//!                           ▲                                                           │
//!                           └─────── Mailbox ◀── Feed: one for each source ◀────────────┘
//! ```
//!
//! A connection is one task, and owns everything here except the feeds. A [`Protocol`] only turns
//! frames into [`Command`]s, and answers and deliveries into frames.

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
mod sends;
mod session;
mod source;
mod transit;
mod unacked;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use millpond::internals::Inbox;
use millpond::internals::*;
use millpond::{Broker, Error, Result};
use millpond_core::reply::ReplyAddress;
use tokio_util::task::TaskTracker;

pub use command::{
    Answering, Claim, Command, Done, Mode, Settle, Subscribe, Transaction, Unsubscribe,
};
pub use connection::{LOGIN_TIMEOUT, serve};
pub use destination::Destination;
pub use session::Session;
pub use source::{OutgoingMessage, Start, Target};
pub use wire::{Output, Wire};

/// What the connections of one server share.
pub struct Hub {
    /// The broker without access checks. Use it only for the feeds, leases and inboxes of
    /// connections: a subscription's rights are checked when it is opened.
    broker: Broker,
    feeds: feed::Feeds,
    tasks: TaskTracker,
}

impl Hub {
    pub fn new(broker: Broker, tasks: TaskTracker) -> Arc<Self> {
        Arc::new(Self { broker, feeds: Default::default(), tasks })
    }

    /// Returns false once the server is stopping, or its broker has failed for good.
    fn is_serving(&self) -> bool {
        !self.tasks.is_closed() && self.broker.check_alive().is_ok()
    }

    /// Opens a reply queue at a random address.
    pub fn open_inbox(&self) -> Arc<Inbox> {
        Arc::new(self.broker.open_inbox(ReplyAddress(random())))
    }
}

pub fn random() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    u128::from_le_bytes(bytes)
}

/// Translates between one connection's frames and its commands, answers and deliveries.
pub trait Protocol: Send {
    /// Handles the first frame of `input`, if all of it has arrived, and returns how many bytes
    /// were consumed. The next call gets the remaining bytes again, followed by any new ones.
    fn read(&mut self, input: &[u8], session: &mut Session) -> usize;

    /// Writes the answer to the oldest unanswered command. Returning false ends the connection, and
    /// drops the commands that have not begun.
    fn answer(&mut self, result: &Result<Done>, out: &mut Vec<u8>) -> bool;

    /// Writes the frame that delivers `message`. `label` is the subscription's
    /// [`Subscribe::label`], and `number` identifies the delivery on this connection.
    fn deliver(
        &self,
        label: &[u8],
        mode: Mode,
        number: u64,
        message: &OutgoingMessage,
        out: &mut Vec<u8>,
    );

    /// Writes the error that says why the connection ends, when no command's answer does.
    fn write_closing_error(&self, error: &Error, out: &mut Vec<u8>);

    fn is_logged_in(&self) -> bool;

    /// Returns the size of the frames that are kept for later, such as those of open transactions.
    fn kept_bytes(&self) -> usize {
        0
    }

    fn heart_beats(&self) -> HeartBeats {
        HeartBeats::default()
    }
}

/// The heart-beat timing that a client has agreed to. `None` turns that direction off.
#[derive(Clone, Copy, Default)]
pub struct HeartBeats {
    /// After writing nothing for this long, the server writes an end of line.
    pub send_interval: Option<Duration>,
    /// After reading nothing for this long, the server ends the connection.
    pub read_timeout: Option<Duration>,
}
