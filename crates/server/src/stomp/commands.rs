//! Turns each STOMP frame into a command for the session.

use std::sync::Arc;
use std::time::Duration;

use millpond::internals::Inbox;
use millpond::{Error, NewMessage, Result};
use millpond_core::check::{self, quote};

use super::frame::Frame;
use super::write::Writer;
use super::{PendingAnswer, Stomp, Version, aliases};
use crate::push::headers::{self, Sending};
use crate::push::{
    Claim, Command, Destination, HeartBeats, Mode, Session, Settle, Subscribe, Target, Unsubscribe,
};

const TEMPORARY: &str = "/temp-queue/";
const SHORTEST_BEAT_MILLIS: u32 = 1000;

/// A `/temp-queue/` destination, which is STOMP's name for an inbox: a reply queue that is not
/// durable and belongs to this connection.
pub struct Temporary {
    inbox: Arc<Inbox>,
    /// The name of the subscription that reads the inbox.
    subscription: String,
    /// Whether the server made the subscription, because the client used the queue without one.
    is_implicit: bool,
}

impl Stomp {
    /// Returns the command for a frame, with the size of the frames that it came from. Returns
    /// `None` if there is nothing to carry out yet, as within a transaction.
    pub(super) fn command_for(
        &mut self,
        frame: &Frame,
        bytes: usize,
        session: &mut Session,
    ) -> Result<Option<(Command, usize)>> {
        if frame.command != "SEND" && !frame.body.trim_ascii().is_empty() {
            let command = quote(frame.command);
            return Err(Error::invalid(format!("{command} has a body; only SEND takes one")));
        }
        let command = match frame.command {
            "SEND" => {
                let send = self.message(frame, session)?;
                let Some(name) = frame.get("transaction") else {
                    return Ok(Some((Command::Send(send), bytes)));
                };
                self.transactions.grow(name, bytes)?.sends.push(*send);
                None
            }
            "ACK" | "NACK" => {
                let settle = self.ack_or_nack(frame)?;
                let Some(name) = frame.get("transaction") else {
                    return Ok(Some((Command::Settle(settle), bytes)));
                };
                self.transactions.grow(name, bytes)?.settles.push(settle);
                None
            }
            "SUBSCRIBE" => Some(self.subscribe(frame, session)?),
            "UNSUBSCRIBE" => Some(self.unsubscribe(frame)?),
            "BEGIN" => self.transactions.begin(frame.need("transaction")?).map(|()| None)?,
            "ABORT" => self.transactions.end(frame.need("transaction")?).map(|_| None)?,
            "COMMIT" => {
                let (transaction, bytes) = self.transactions.end(frame.need("transaction")?)?;
                return Ok(Some((Command::Commit(transaction.into()), bytes)));
            }
            "DISCONNECT" => Some(Command::Leave),
            "CONNECT" | "STOMP" => {
                return Err(Error::invalid("this connection has connected already"));
            }
            other => {
                return Err(Error::invalid(format!(
                    "{} is not a command; use SEND, SUBSCRIBE, UNSUBSCRIBE, ACK, NACK, BEGIN, COMMIT, \
                     ABORT or DISCONNECT",
                    quote(other)
                )));
            }
        };
        Ok(command.map(|command| (command, bytes)))
    }

    /// Agrees on the version and the heart-beats from a CONNECT frame. Returns the value of the
    /// server's `heart-beat` header.
    pub(super) fn connect(&mut self, frame: &Frame) -> Result<String> {
        if !matches!(frame.command, "CONNECT" | "STOMP") {
            return Err(Error::invalid("the first frame has to be CONNECT or STOMP"));
        }
        let offered = frame.get("accept-version").unwrap_or("1.0");
        let is_offered =
            |version: &Version| offered.split(',').any(|it| it.trim() == version.name());
        let version = Version::ALL.into_iter().rfind(is_offered).ok_or_else(|| {
            Error::invalid(format!("`accept-version` is {}; offer 1.0, 1.1 or 1.2", quote(offered)))
        })?;

        let offer = frame.get("heart-beat").filter(|_| version > Version::V1_0).unwrap_or("0,0");
        let millis = |text: &str| match text.trim().parse::<u64>().ok()? {
            0 => Some(0),
            millis => Some(u32::try_from(millis).unwrap_or(u32::MAX).max(SHORTEST_BEAT_MILLIS)),
        };
        let pair =
            offer.split_once(',').and_then(|(sends, wants)| millis(sends).zip(millis(wants)));
        let (sends, wants) = pair.ok_or_else(|| {
            Error::invalid(format!("`heart-beat` is {}; write it like 10000,10000", quote(offer)))
        })?;
        let interval = |millis: u32| (millis > 0).then(|| Duration::from_millis(millis.into()));
        self.heart_beats = HeartBeats {
            send_interval: interval(wants).map(|interval| interval / 2),
            read_timeout: interval(sends).map(|interval| interval * 5 / 2),
        };
        self.version = version;
        self.is_connected = true;
        self.client_id = frame.get("client-id").map(Into::into);
        Ok(format!("{wants},{sends}"))
    }

    fn message(
        &mut self,
        frame: &Frame,
        session: &mut Session,
    ) -> Result<Box<(Destination, NewMessage)>> {
        let to = match frame.need("destination")? {
            path if path.starts_with(TEMPORARY) => {
                Destination::Reply(self.inbox(path, session)?.address())
            }
            path => Destination::from_path(path)?,
        };
        let sending = Sending { to, is_forward: frame.get("message-id").is_some() };
        let mut message = NewMessage::new(frame.body);
        // The `persistent` header is dropped, since every message is persistent.
        let is_kept = |name: &str| name != "persistent" && !headers::is_transient(name);
        for (name, value) in frame.headers.iter().filter(|(name, _)| is_kept(name)) {
            message = if name == "reply-to" && value.starts_with(TEMPORARY) {
                message.header("reply-to", self.inbox(value, session)?.address().to_string())
            } else {
                aliases::apply(message, &sending, name, value)?
            };
        }
        Ok(Box::new((sending.to, message)))
    }

    /// Returns the inbox of a temporary queue. On first use this opens the inbox and subscribes to
    /// it, with its path as the subscription's name, as RabbitMQ does.
    fn inbox(&mut self, path: &str, session: &mut Session) -> Result<Arc<Inbox>> {
        if let Some(temporary) = self.temporaries.get(path) {
            return Ok(temporary.inbox.clone());
        }
        check::name("name of the temporary queue", &path[TEMPORARY.len()..])?;
        let inbox = session.hub().open_inbox();
        let subscribe = Subscribe {
            name: path.into(),
            destination: path.into(),
            target: Target::Inbox(inbox.clone()),
            mode: Mode::Auto,
            prefetch: aliases::DEFAULT_PREFETCH,
            label: self.label(path, Some(path)),
        };
        self.submit(
            Command::Subscribe(subscribe.into()),
            path.len(),
            PendingAnswer::Receipt(None),
            session,
        );
        let temporary =
            Temporary { inbox: inbox.clone(), subscription: path.into(), is_implicit: true };
        self.temporaries.insert(path.into(), temporary);
        Ok(inbox)
    }

    fn subscribe(&mut self, frame: &Frame, session: &mut Session) -> Result<Command> {
        let destination = frame.need("destination")?;
        let id =
            if self.version == Version::V1_0 { frame.get("id") } else { Some(frame.need("id")?) };
        if let Some(id) = id {
            check::name("`id` of the subscription", id)?;
        }
        if frame.get("selector").is_some_and(|selector| !selector.trim().is_empty()) {
            return Err(Error::invalid(
                "`selector` is not supported; leave it out, and use a destination for each kind of message",
            ));
        }
        let name = id.unwrap_or(destination);
        let mode = aliases::mode(frame)?;
        let prefetch = aliases::prefetch(frame)?;
        let target = if destination.starts_with(TEMPORARY) {
            Target::Inbox(self.take_over(destination, name, session)?)
        } else {
            aliases::target(frame, Destination::from_path(destination)?, self.client_id.as_deref())?
        };
        let name = name.into();
        let label = self.label(destination, id);
        let subscribe =
            Subscribe { name, destination: destination.into(), target, mode, prefetch, label };
        Ok(Command::Subscribe(subscribe.into()))
    }

    /// Returns the inbox of a temporary queue that the client subscribes to, and ends any
    /// subscription that the server made for it.
    fn take_over(&mut self, path: &str, name: &str, session: &mut Session) -> Result<Arc<Inbox>> {
        check::name("name of the temporary queue", &path[TEMPORARY.len()..])?;
        let inbox = match self.temporaries.remove(path) {
            None => session.hub().open_inbox(),
            Some(Temporary { inbox, subscription, is_implicit: true }) => {
                let command = Command::Unsubscribe(Unsubscribe::Name(subscription));
                self.submit(command, path.len(), PendingAnswer::Receipt(None), session);
                inbox
            }
            Some(_) => {
                let message = format!("{} has a subscription already; use that one", quote(path));
                return Err(Error::invalid(message));
            }
        };
        let temporary =
            Temporary { inbox: inbox.clone(), subscription: name.into(), is_implicit: false };
        self.temporaries.insert(path.into(), temporary);
        Ok(inbox)
    }

    fn unsubscribe(&mut self, frame: &Frame) -> Result<Command> {
        if let (None, Some(path)) = (frame.get("id"), frame.get("destination")) {
            self.temporaries.remove(path);
            return Ok(Command::Unsubscribe(Unsubscribe::Destination(path.into())));
        }
        let id = frame.need("id")?;
        self.temporaries.retain(|_, temporary| temporary.subscription != id);
        Ok(Command::Unsubscribe(match aliases::durable_name(frame, None)? {
            Some(_) => Unsubscribe::AndDeleteGroup(id.into()),
            None => Unsubscribe::Name(id.into()),
        }))
    }

    /// Reads an ACK or a NACK. In any version, it can name a delivery by its `ack` header or by its
    /// `message-id`.
    fn ack_or_nack(&self, frame: &Frame) -> Result<Settle> {
        let usual = if self.version == Version::V1_2 { "id" } else { "message-id" };
        let given = frame.get("id").or(frame.get("message-id"));
        let text = given.map_or_else(|| frame.need(usual), Ok)?;
        let claim = match text.strip_prefix(&self.ack_prefix).and_then(|number| number.parse().ok())
        {
            Some(number) => Claim::Number(number),
            // An `ack` value from an earlier connection matches no message id, so it does nothing.
            None => Claim::Id {
                id: text.into(),
                subscription: frame.get("subscription").map(Into::into),
            },
        };
        let how = match frame.command == "NACK" {
            true => Some(headers::nack(|name| frame.get(name))?),
            false => headers::ack(|name| frame.get(name))?,
        };
        Ok(Settle { claim, how: how.map(Box::new) })
    }

    /// Returns the bytes that begin each MESSAGE frame of a subscription.
    fn label(&self, destination: &str, subscription: Option<&str>) -> Vec<u8> {
        let mut label = Vec::new();
        let mut writer = Writer::new(&mut label, self.version, b"MESSAGE\n");
        writer.header("destination", destination);
        if let Some(id) = subscription {
            writer.header("subscription", id);
        }
        label
    }
}
