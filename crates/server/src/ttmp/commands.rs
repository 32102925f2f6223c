//! Turns each TTMP frame into a command for the session.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use millpond::internals::Inbox;
use millpond::{Error, ErrorCode, NewMessage, Result};
use millpond_core::check::quote;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::frame::Frame;
use super::{MOST_FAILED_LOGINS, ORIGIN, PendingAnswer, Ttmp};
use crate::access::{Credentials, Fallback};
use crate::push::headers::{self, Sending};
use crate::push::{
    Claim, Command, Destination, Mode, Session, Settle, Subscribe, Target, Unsubscribe,
};

const HOW_TO_LOG_IN: &str =
    "type LOGIN /, login: NAME and passcode: SECRET on three lines, and then Ctrl-@ and Enter";
/// The default prefetch with `ack: auto`, where deliveries do not wait for a person to ack them.
const AUTO_PREFETCH: usize = 64;
const ENCODED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b':').remove(b'/');

/// Returns whether a header is one of TTMP's own, which are never stored or forwarded.
pub fn is_reserved(name: &str) -> bool {
    ["session", "body-encoding", "content-length"].iter().any(|it| it.eq_ignore_ascii_case(name))
}

impl Ttmp {
    /// Returns how to answer a frame, and its command, or `None` if there is nothing to carry out.
    pub(super) fn command_for(
        &mut self,
        frame: &Frame,
        session: &Session,
    ) -> Result<(PendingAnswer, Option<Command>)> {
        let plain = |command| (PendingAnswer::Plain, Some(command));
        let settle = |number, how| {
            let settle = Settle { claim: Claim::Number(number), how };
            (PendingAnswer::Delivery(number), Some(Command::Settle(settle)))
        };
        let inbox = || self.check_session(frame);
        Ok(match &*frame.verb {
            "HELP" => (PendingAnswer::Help, None),
            "LOGOUT" if self.inbox.is_none() => plain(Command::Leave),
            "LOGOUT" => inbox().map(|_| plain(Command::Leave))?,
            "LOGIN" => {
                self.log_in(frame, session).map(|command| (PendingAnswer::Login, Some(command)))?
            }
            "SEND" => plain(send(frame, inbox()?)?),
            "SUBSCRIBE" => plain(subscribe(frame, inbox()?)?),
            "UNSUBSCRIBE" => {
                let path = path_of(&inbox().and(destination(frame))?);
                plain(Command::Unsubscribe(Unsubscribe::Name(path)))
            }
            "ACK" => {
                let number = inbox().and(number(frame))?;
                settle(number, headers::ack(|name| frame.get(name))?.map(Box::new))
            }
            "NACK" => {
                let number = inbox().and(number(frame))?;
                settle(number, Some(headers::nack(|name| frame.get(name))?.into()))
            }
            "TOUCH" => {
                let number = inbox().and(number(frame))?;
                let progress = headers::json("progress", |name| frame.get(name))?;
                millpond_core::check::progress(progress.as_ref())?;
                (PendingAnswer::Delivery(number), Some(Command::Touch(number, progress)))
            }
            "BEGIN" | "COMMIT" | "ABORT" => {
                return Err(Error::invalid("transactions need STOMP, on this same port"));
            }
            other => {
                let message =
                    format!("{} is not a command; type HELP, Ctrl-@ and Enter", quote(other));
                return Err(Error::invalid(message));
            }
        })
    }

    fn log_in(&mut self, frame: &Frame, session: &Session) -> Result<Command> {
        if self.inbox.is_some() {
            return Err(Error::invalid("you are logged in already; type HELP for what comes next"));
        }
        if let Some(missing) =
            ["login", "passcode"].into_iter().find(|name| frame.get(name).is_none())
        {
            let message = format!("LOGIN needs `{missing}`; {HOW_TO_LOG_IN}");
            return Err(self.fail_login(Error::new(ErrorCode::Unauthorized, message)));
        }
        self.inbox = Some(session.hub().open_inbox());
        let fallback = Some(session.caller().peer.fallback()).filter(|it| *it == Fallback::Local);
        let [name, secret] = ["login", "passcode"].map(|name| frame.get(name).unwrap_or_default());
        // Even an empty name and passcode count as credentials, so a login is never anonymous.
        let given =
            Credentials { name: name.trim().into(), secret: secret.into(), forwarded_for: None };
        Ok(Command::LogIn(Some(given.into()), fallback.unwrap_or(Fallback::Nobody)))
    }

    pub(super) fn fail_login(&mut self, error: Error) -> Error {
        self.failed_logins += 1;
        match self.failed_logins {
            MOST_FAILED_LOGINS => Error::new(
                error.code(),
                format!("{error}. That was the last try, so connect again"),
            ),
            _ => error,
        }
    }

    /// Checks that the client has logged in and that any `session` header matches, and returns its
    /// inbox. The session key is not a credential, since `reply-to` reveals it.
    fn check_session(&self, frame: &Frame) -> Result<&Arc<Inbox>> {
        let forbidden = |message: &str| Error::new(ErrorCode::Forbidden, message);
        let not_yet =
            || Error::new(ErrorCode::Unauthorized, format!("log in first: {HOW_TO_LOG_IN}"));
        let inbox = self.inbox.as_ref().ok_or_else(not_yet)?;
        match frame.get("session") {
            Some(key) if !key.trim().eq_ignore_ascii_case(&inbox.address().key()) => {
                Err(forbidden(
                    "`session` is not the key that this connection's LOGIN gave; leave the header out",
                ))
            }
            _ => Ok(inbox),
        }
    }
}

fn send(frame: &Frame, inbox: &Inbox) -> Result<Command> {
    let to = destination(frame)?;
    if to == Destination::Reply(inbox.address()) {
        return Err(Error::invalid(
            "your own reply queue is for receiving; give it as `reply-to`, and SUBSCRIBE to it",
        ));
    }
    let body = match frame.get("body-encoding").map(str::trim) {
        None => frame.body.to_vec(),
        Some(name) if name.eq_ignore_ascii_case("base64") => {
            // Ignore whitespace, since the `base64` command wraps its output in lines.
            let digits: Vec<_> =
                frame.body.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect();
            BASE64_STANDARD.decode(digits).map_err(|error| {
                Error::invalid(format!("the body is not standard base64 with padding: {error}"))
            })?
        }
        Some(other) => {
            let message =
                format!("`body-encoding` is {}; use base64, or leave it out", quote(other));
            return Err(Error::invalid(message));
        }
    };
    let sending = Sending { to, is_forward: frame.get("message-id").is_some() };
    let given =
        frame.headers.iter().filter(|(name, _)| !is_reserved(name) && !headers::is_transient(name));
    // Headers are applied in reverse, so that the first of several spellings of an option wins.
    let message = given.rev().try_fold(NewMessage::new(body), |message, (name, value)| {
        let option = headers::OPTIONS.into_iter().find(|option| option.eq_ignore_ascii_case(name));
        headers::apply(message, &sending, option.unwrap_or(name), value)
    });
    Ok(Command::Send(Box::new((sending.to, message?))))
}

fn subscribe(frame: &Frame, inbox: &Arc<Inbox>) -> Result<Command> {
    const KNOWN: [&str; 6] = ["ack", "prefetch", "group", "from", "session", "content-length"];
    let is_known = |name: &str| KNOWN.iter().any(|known| known.eq_ignore_ascii_case(name));
    if let Some((name, _)) = frame.headers.iter().find(|(name, _)| !is_known(name)) {
        let message =
            format!("SUBSCRIBE has no header {}; use ack, prefetch, group or from", quote(name));
        return Err(Error::invalid(message));
    }
    let to = destination(frame)?;
    let mode = match frame.get("ack").map(|text| text.trim().to_ascii_lowercase()).as_deref() {
        // A queue needs acks by default, so that looking at it consumes nothing.
        None if matches!(to, Destination::Queue(_)) => Mode::Individual,
        None | Some("auto") => Mode::Auto,
        Some("client" | "client-individual") => Mode::Individual,
        Some(other) => {
            return Err(Error::invalid(format!("`ack` is {}; use client or auto", quote(other))));
        }
    };
    let usual = if mode == Mode::Auto { AUTO_PREFETCH } else { 1 };
    let prefetch =
        frame.get("prefetch").map_or(Ok(usual), |text| headers::prefetch("prefetch", text))?;
    let group = frame.get("group");
    let from = frame.get("from").map(headers::start).transpose()?;
    let name = path_of(&to);
    let target = if to == Destination::Reply(inbox.address()) {
        Target::Inbox(inbox.clone())
    } else {
        headers::target(to, group.map(|group| group.trim().into()), from)?
    };
    let destination = name.clone();
    let label = format!("MESSAGE {ORIGIN}{name}").into_bytes();
    Ok(Command::Subscribe(Subscribe { name, destination, target, mode, prefetch, label }.into()))
}

fn destination(frame: &Frame) -> Result<Destination> {
    if frame.argument.is_empty() {
        let verb = &frame.verb;
        return Err(Error::invalid(format!("{verb} needs a destination; type {verb} /queue/jobs")));
    }
    Destination::from_url(frame.argument)
}

fn number(frame: &Frame) -> Result<u64> {
    frame.argument.parse().map_err(|_| {
        let verb = &frame.verb;
        Error::invalid(format!(
            "{verb} needs the number from the `ack` of a MESSAGE; type {verb} 1"
        ))
    })
}

fn path_of(destination: &Destination) -> String {
    match destination {
        Destination::Queue(name) => format!("/queue/{}", utf8_percent_encode(name, ENCODED)),
        Destination::Topic(name) => format!("/topic/{}", utf8_percent_encode(name, ENCODED)),
        Destination::Reply(address) => address.to_string(),
    }
}
