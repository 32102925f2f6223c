//! STOMP 1.0, 1.1 and 1.2. Every ERROR ends the connection, as 1.2 demands.

mod aliases;
mod commands;
mod frame;
mod transactions;
mod version;
pub mod websocket;
mod write;

use std::collections::{HashMap, VecDeque};

use millpond::{Error, Result};

use crate::access::{Credentials, Fallback};
use crate::push::{self, Done, Mode, Order, Parcel, Protocol, Pulse, Session, headers};
use frame::{Fault, Frame, Read, Reader};
use version::Version;
use write::Writer;

pub struct Stomp {
    reader: Reader,
    version: Version,
    is_connected: bool,
    /// Those of a WebSocket's request, for a CONNECT that has none.
    credentials: Option<Credentials>,
    fallback: Fallback,
    pulse: Pulse,
    client_id: Option<String>,
    /// Begins each `ack` header. It is random, so that an ACK from before a client connected again
    /// cannot finish another message.
    ack_prefix: String,
    /// One for each order that has had no answer.
    tickets: VecDeque<Ticket>,
    transactions: transactions::Transactions,
    /// By path.
    temporaries: HashMap<String, commands::Temporary>,
}

enum Ticket {
    /// With the server's `heart-beat`.
    Connected(String),
    Receipt(Option<String>),
}

impl Stomp {
    pub fn new(credentials: Option<Credentials>, fallback: Fallback) -> Box<Self> {
        Box::new(Self {
            reader: Reader::default(),
            version: Version::V1_0,
            is_connected: false,
            credentials,
            fallback,
            pulse: Pulse::default(),
            client_id: None,
            ack_prefix: format!("{:012x}-", push::random() >> 80),
            tickets: VecDeque::new(),
            transactions: Default::default(),
            temporaries: HashMap::new(),
        })
    }

    fn take(&mut self, frame: &Frame, bytes: usize, session: &mut Session) {
        let receipt = frame.get("receipt").map(String::from);
        if !self.is_connected {
            return match self.connect(frame) {
                Ok(beats) => {
                    let given = Credentials::of(frame.get("login"), frame.get("passcode"));
                    let login = Order::LogIn(
                        given.or(self.credentials.take()).map(Box::new),
                        self.fallback,
                    );
                    self.give(login, bytes, Ticket::Connected(beats), session)
                }
                Err(error) => self.refuse(Fault(error, receipt), session),
            };
        }
        match self.order_for(frame, bytes, session) {
            Ok(Some((order, bytes))) => self.give(order, bytes, Ticket::Receipt(receipt), session),
            Ok(None) if receipt.is_some() => self.confirm(Ticket::Receipt(receipt), bytes, session),
            Ok(None) => {}
            Err(error) => self.refuse(Fault(error, receipt), session),
        }
    }

    fn give(&mut self, order: Order, bytes: usize, ticket: Ticket, session: &mut Session) {
        self.tickets.push_back(ticket);
        session.order(order, bytes);
    }

    fn confirm(&mut self, ticket: Ticket, bytes: usize, session: &mut Session) {
        self.tickets.push_back(ticket);
        session.answer_in_turn(Ok(Done::Plain), bytes);
    }

    fn refuse(&mut self, Fault(error, receipt): Fault, session: &mut Session) {
        self.tickets.push_back(Ticket::Receipt(receipt));
        session.answer_in_turn(Err(error), 0);
        session.stop();
    }

    fn write_error(&self, error: &Error, receipt: Option<&str>, out: &mut Vec<u8>) {
        let (text, mut frame) = (error.to_string(), Writer::new(out, self.version, b"ERROR\n"));
        frame.header("message", &text).header("code", &error.code().to_string());
        receipt.map(|receipt| frame.header("receipt-id", receipt));
        if !self.is_connected {
            frame.header("version", &Version::ALL.map(Version::name).join(","));
        }
        frame.header("content-type", "text/plain;charset=utf-8").end_with(text.as_bytes());
    }
}

impl Protocol for Stomp {
    fn read(&mut self, input: &[u8], session: &mut Session) -> usize {
        // Until CONNECT has settled the version, values stand as they are.
        let (version, most_body) = match self.is_connected {
            true => (self.version, session.caller().max_message_size()),
            false => (Version::V1_1, frame::HEAD_BYTES),
        };
        match self.reader.read(input, version, most_body) {
            Ok(Read::More) => 0,
            Ok(Read::Gap(bytes)) => bytes,
            Ok(Read::Frame(frame, bytes)) => {
                self.take(&frame, bytes, session);
                bytes
            }
            Err(fault) => {
                self.refuse(fault, session);
                input.len()
            }
        }
    }

    fn answer(&mut self, result: Result<Done>, out: &mut Vec<u8>) -> bool {
        match (self.tickets.pop_front().expect("each order has a ticket"), &result) {
            (Ticket::Connected(_), Err(error)) => self.write_error(error, None, out),
            (Ticket::Connected(beats), Ok(_)) => {
                // Nothing in it is escaped.
                Writer::new(out, Version::V1_0, b"CONNECTED\n")
                    .header("version", self.version.name())
                    .header("session", self.ack_prefix.trim_end_matches('-'))
                    .header("server", concat!("millpond/", env!("CARGO_PKG_VERSION")))
                    .header("heart-beat", &beats)
                    .end();
            }
            (Ticket::Receipt(receipt), Err(error)) => {
                self.write_error(error, receipt.as_deref(), out)
            }
            // A late ACK is no error, which would disconnect a healthy worker.
            (Ticket::Receipt(Some(receipt)), Ok(_)) => {
                Writer::new(out, self.version, b"RECEIPT\n").header("receipt-id", &receipt).end();
            }
            (Ticket::Receipt(None), Ok(_)) => {}
        }
        result.is_ok()
    }

    fn deliver(&self, label: &[u8], mode: Mode, number: u64, parcel: &Parcel, out: &mut Vec<u8>) {
        let mut frame = Writer::new(out, self.version, label);
        frame.header("message-id", &parcel.id);
        if mode != Mode::Auto {
            let mut digits = itoa::Buffer::new();
            for part in ["ack:", &self.ack_prefix, digits.format(number), "\n"] {
                frame.out.extend_from_slice(part.as_bytes());
            }
        }
        headers::each(parcel, |name, value| _ = frame.header(name, value));
        frame.end_with(&parcel.body);
    }

    fn say_farewell(&self, error: &Error, out: &mut Vec<u8>) {
        self.write_error(error, None, out);
    }

    fn is_logged_in(&self) -> bool {
        self.is_connected
    }

    fn kept_bytes(&self) -> usize {
        self.transactions.bytes()
    }

    fn pulse(&self) -> Pulse {
        self.pulse
    }
}
