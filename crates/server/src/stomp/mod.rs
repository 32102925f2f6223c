//! STOMP 1.0, 1.1 and 1.2. Every ERROR ends the connection, as 1.2 demands.

mod aliases;
mod commands;
mod frame;
mod scan;
mod transactions;
mod version;
pub mod websocket;
mod write;

use std::collections::{HashMap, VecDeque};

use millpond::{Error, Result};
use smol_str::SmolStr;

use crate::access::{Credentials, Fallback};
use crate::push::{
    self, Answering, Command, Done, HeartBeats, Mode, OutgoingMessage, Protocol, Session, headers,
};
use frame::{Frame, FrameError, Read, Reader};
use version::Version;
use write::Writer;

/// The STOMP state of one connection.
pub struct Stomp {
    reader: Reader,
    version: Version,
    is_connected: bool,
    /// The credentials of the WebSocket's HTTP request, which are used if CONNECT has none.
    credentials: Option<Credentials>,
    fallback: Fallback,
    heart_beats: HeartBeats,
    client_id: Option<String>,
    /// The start of each `ack` header. It is random, so that an ACK left over from a client's
    /// earlier connection cannot finish another message.
    ack_prefix: String,
    /// What to write for each unanswered command, oldest first.
    pending_answers: VecDeque<PendingAnswer>,
    transactions: transactions::Transactions,
    /// The connection's temporary queues, by their `/temp-queue/` paths.
    temporaries: HashMap<String, commands::Temporary>,
}

enum PendingAnswer {
    /// A CONNECTED frame, with this value for its `heart-beat` header.
    Connected(String),
    /// A RECEIPT frame with this id, or nothing if the client asked for no receipt.
    Receipt(Option<SmolStr>),
}

impl Stomp {
    pub fn new(credentials: Option<Credentials>, fallback: Fallback) -> Box<Self> {
        Box::new(Self {
            reader: Reader::default(),
            version: Version::V1_0,
            is_connected: false,
            credentials,
            fallback,
            heart_beats: HeartBeats::default(),
            client_id: None,
            ack_prefix: format!("{:012x}-", push::random() >> 80),
            pending_answers: VecDeque::new(),
            transactions: Default::default(),
            temporaries: HashMap::new(),
        })
    }

    fn handle_frame(&mut self, frame: &Frame, bytes: usize, session: &mut Session) {
        let receipt = frame.get("receipt").map(SmolStr::new);
        if !self.is_connected {
            return match self.connect(frame) {
                Ok(beats) => {
                    let given = Credentials::of(frame.get("login"), frame.get("passcode"));
                    let login = Command::LogIn(
                        given.or(self.credentials.take()).map(Box::new),
                        self.fallback,
                    );
                    self.submit(login, bytes, PendingAnswer::Connected(beats), session)
                }
                Err(error) => self.refuse(error, receipt, session),
            };
        }
        match self.command_for(frame, bytes, session) {
            Ok(Some((command, bytes))) => {
                self.submit(command, bytes, PendingAnswer::Receipt(receipt), session)
            }
            Ok(None) if receipt.is_some() => {
                self.confirm(PendingAnswer::Receipt(receipt), bytes, session)
            }
            Ok(None) => {}
            Err(error) => self.refuse(error, receipt, session),
        }
    }

    fn submit(
        &mut self,
        command: Command,
        bytes: usize,
        pending: PendingAnswer,
        session: &mut Session,
    ) {
        let answering = match pending {
            PendingAnswer::Receipt(None) => Answering::SilenceOrClose,
            _ => Answering::OkOrClose,
        };
        self.pending_answers.push_back(pending);
        session.submit(command, bytes, answering);
    }

    /// Queues a successful answer for a frame that needs no work.
    fn confirm(&mut self, pending: PendingAnswer, bytes: usize, session: &mut Session) {
        self.pending_answers.push_back(pending);
        session.answer_in_turn(Ok(Done::Plain), bytes, Answering::OkOrClose);
    }

    /// Queues an ERROR behind the earlier answers, and stops reading.
    fn refuse(&mut self, error: Error, receipt: Option<SmolStr>, session: &mut Session) {
        self.pending_answers.push_back(PendingAnswer::Receipt(receipt));
        session.answer_in_turn(Err(error), 0, Answering::OkOrClose);
        session.stop();
    }

    fn write_error(&self, error: &Error, receipt: Option<&str>, out: &mut Vec<u8>) {
        let text = error.to_string();
        let mut frame = Writer::new(out, self.version, b"ERROR\n");
        frame.header("message", &text).header("code", &error.code().to_string());
        if let Some(receipt) = receipt {
            frame.header("receipt-id", receipt);
        }
        if !self.is_connected {
            frame.header("version", &Version::ALL.map(Version::name).join(","));
        }
        frame.header("content-type", "text/plain;charset=utf-8").end_with(text.as_bytes());
    }
}

impl Protocol for Stomp {
    fn read(&mut self, input: &[u8], session: &mut Session) -> usize {
        if input.is_empty() {
            return 0;
        }
        // The version is unknown until CONNECT is parsed. Read that as 1.1, since 1.0 would strip a
        // value's leading space and 1.2 its trailing CR.
        let (version, most_body) = match self.is_connected {
            true => (self.version, session.caller().max_message_size()),
            false => (Version::V1_1, frame::HEAD_BYTES),
        };
        match self.reader.read(input, version, most_body) {
            Ok(Read::More) => 0,
            Ok(Read::Gap(bytes)) => bytes,
            Ok(Read::Frame(frame, bytes)) => {
                self.handle_frame(&frame, bytes, session);
                bytes
            }
            Err(FrameError(error, receipt)) => {
                self.refuse(error, receipt.map(Into::into), session);
                input.len()
            }
        }
    }

    fn answer(&mut self, result: &Result<Done>, out: &mut Vec<u8>) -> bool {
        match (self.pending_answers.pop_front().expect("each command has a pending answer"), result)
        {
            (PendingAnswer::Connected(_), Err(error)) => self.write_error(error, None, out),
            (PendingAnswer::Connected(beats), Ok(_)) => {
                // CONNECTED has no escapes in any version, so it is written as 1.0.
                Writer::new(out, Version::V1_0, b"CONNECTED\n")
                    .header("version", self.version.name())
                    .header("session", self.ack_prefix.trim_end_matches('-'))
                    .header("server", concat!("millpond/", env!("CARGO_PKG_VERSION")))
                    .header("heart-beat", &beats)
                    .end();
            }
            (PendingAnswer::Receipt(receipt), Err(error)) => {
                self.write_error(error, receipt.as_deref(), out)
            }
            // An ACK that came after its lease was lost gets its receipt too, since an ERROR would
            // disconnect a healthy worker.
            (PendingAnswer::Receipt(Some(receipt)), Ok(_)) => {
                Writer::new(out, self.version, b"RECEIPT\n").header("receipt-id", &receipt).end();
            }
            (PendingAnswer::Receipt(None), Ok(_)) => {}
        }
        result.is_ok()
    }

    fn deliver(
        &self,
        label: &[u8],
        mode: Mode,
        number: u64,
        message: &OutgoingMessage,
        out: &mut Vec<u8>,
    ) {
        let mut frame = Writer::new(out, self.version, label);
        frame.header("message-id", &message.id);
        if mode != Mode::Auto {
            let mut digits = itoa::Buffer::new();
            for part in ["ack:", &self.ack_prefix, digits.format(number), "\n"] {
                frame.out.extend_from_slice(part.as_bytes());
            }
        }
        headers::each(message, |name, value| _ = frame.header(name, value));
        frame.end_with(&message.body);
    }

    fn write_closing_error(&self, error: &Error, out: &mut Vec<u8>) {
        self.write_error(error, None, out);
    }

    fn is_logged_in(&self) -> bool {
        self.is_connected
    }

    fn kept_bytes(&self) -> usize {
        self.transactions.bytes()
    }

    fn heart_beats(&self) -> HeartBeats {
        self.heart_beats
    }
}
