//! TTMP, which a person can type into netcat. Each command gets one OK or ERROR, in order, and an
//! ERROR says what to type and leaves the connection open.

mod commands;
mod frame;
mod write;

use std::collections::VecDeque;
use std::sync::Arc;

use millpond::internals::Inbox;
use millpond::{Error, ErrorCode, Result};

use crate::push::{Answering, Done, Mode, OutgoingMessage, Protocol, Session, headers};
pub use frame::HEAD_BYTES;
use frame::{Frame, Reader};
use write::Writer;

/// The start of the URLs that the server writes. The host is only a placeholder.
const ORIGIN: &str = "ttmp://localhost";
const MOST_FAILED_LOGINS: u8 = 3;

const HELP: &str = "\
End each command with Ctrl-@ and Enter. Headers go on the lines after it, as name: value.

LOGIN /                  login: NAME and passcode: SECRET. It comes first.
SEND /queue/NAME         Headers, and then the body. Or /topic/NAME, or a reply-to.
                         priority: 5, delay: 10s, ttl: 1h, id: TEXT, key: TEXT, or your own.
SUBSCRIBE /queue/NAME    Or /topic/NAME, or your own reply-to.
                         ack: client or auto, prefetch: 10, group: NAME, from: start.
UNSUBSCRIBE /queue/NAME  Gives back what you have not answered.
ACK 1                    Finishes the delivery that came with ack: 1.
NACK 1                   Fails it. error: TEXT, delay: 10s, requeue: false.
TOUCH 1                  Extends its lease.
HELP
LOGOUT
";

#[derive(Default)]
pub struct Ttmp {
    reader: Reader,
    /// The connection's reply queue, which exists from the login on. Its address has the session
    /// key.
    inbox: Option<Arc<Inbox>>,
    failed_logins: u8,
    /// What to write for each unanswered command, oldest first.
    pending_answers: VecDeque<PendingAnswer>,
}

/// The kind of answer that a command is waiting for.
#[derive(Clone, Copy)]
enum PendingAnswer {
    Plain,
    Help,
    Login,
    /// The answer to an ACK, a NACK or a TOUCH of the delivery with this number.
    Delivery(u64),
}

impl Ttmp {
    fn handle_frame(&mut self, frame: Result<Frame>, bytes: usize, session: &mut Session) {
        let (pending, command) = match frame.and_then(|frame| self.command_for(&frame, session)) {
            Ok((pending, command)) => (pending, Ok(command)),
            Err(error) => (PendingAnswer::Plain, Err(error)),
        };
        self.pending_answers.push_back(pending);
        match command {
            Ok(Some(command)) => session.submit(command, bytes, Answering::OkOrError),
            done => session.answer_in_turn(done.map(|_| Done::Plain), 0, Answering::OkOrError),
        }
        if self.failed_logins == MOST_FAILED_LOGINS {
            session.stop();
        }
    }
}

impl Protocol for Ttmp {
    fn read(&mut self, input: &[u8], session: &mut Session) -> usize {
        // The limit allows for a body in base64, which is a third larger.
        let most_body = session.caller().max_message_size().div_ceil(3) * 4;
        let most = HEAD_BYTES + if self.is_logged_in() { most_body } else { 0 };
        let (bytes, frame) = self.reader.read(input, most);
        if let Some(frame) = frame {
            self.handle_frame(frame, bytes, session);
        }
        bytes
    }

    fn answer(&mut self, result: &Result<Done>, out: &mut Vec<u8>) -> bool {
        let pending = self.pending_answers.pop_front().expect("each command has a pending answer");
        let done = match (pending, result) {
            (PendingAnswer::Delivery(number), Ok(Done::Late)) => {
                let message = format!(
                    "delivery {number} is not yours to answer: it was answered, canceled or timed \
                     out, or came with ack: auto; type the number from the `ack` of a MESSAGE"
                );
                write_error(&Error::new(ErrorCode::LeaseLost, message), out);
                return true;
            }
            (PendingAnswer::Login, Err(error)) => {
                self.inbox = None;
                write_error(&self.fail_login(error.clone()), out);
                return self.failed_logins < MOST_FAILED_LOGINS;
            }
            (_, Err(error)) => {
                write_error(error, out);
                return true;
            }
            (_, Ok(done)) => done,
        };
        let mut frame = Writer::new(out, b"OK");
        match (pending, done, &self.inbox) {
            (PendingAnswer::Login, _, Some(inbox)) => {
                frame.header("session", &inbox.address().key());
                frame.header("reply-to", &format!("{ORIGIN}{}", inbox.address()));
            }
            (_, Done::Sent(sent), _) => {
                frame.header("message-id", &sent.id);
                if sent.duplicate {
                    frame.header("duplicate", "true");
                }
            }
            (_, Done::Published(offset), _) => _ = frame.header("offset", &offset.to_string()),
            _ => {}
        }
        frame.end_with(if let PendingAnswer::Help = pending { HELP.as_bytes() } else { b"" });
        true
    }

    fn deliver(
        &self,
        label: &[u8],
        _: Mode,
        number: u64,
        message: &OutgoingMessage,
        out: &mut Vec<u8>,
    ) {
        let mut frame = Writer::new(out, label);
        frame.header("message-id", &message.id).header("ack", itoa::Buffer::new().format(number));
        headers::each(message, |name, value| {
            if !commands::is_reserved(name) {
                frame.header(name, value);
            }
        });
        frame.end_with(&message.body);
    }

    fn write_closing_error(&self, error: &Error, out: &mut Vec<u8>) {
        write_error(error, out);
    }

    fn is_logged_in(&self) -> bool {
        self.inbox.is_some()
    }
}

fn write_error(error: &Error, out: &mut Vec<u8>) {
    let mut frame = Writer::new(out, format!("ERROR {error}").as_bytes());
    frame.header("code", &error.code().to_string()).end_with(b"");
}
