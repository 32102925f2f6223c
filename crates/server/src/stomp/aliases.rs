//! The headers of SEND and SUBSCRIBE, with the spellings of RabbitMQ, ActiveMQ and Artemis.

use std::time::Duration;

use millpond::{Error, NewMessage, Result, Seek, Timestamp};
use millpond_core::check::{number, quote};
use millpond_core::time::check_bare_delay;

use super::frame::Frame;
use crate::push::headers::{self, Sending, flag};
use crate::push::{Destination, Mode, Start, Target};

pub const DEFAULT_PREFETCH: usize = 64;

/// Applies a SEND's header to a message. Handles other brokers' names for options, and passes the
/// rest to [`headers::apply`].
pub fn apply(
    message: NewMessage,
    sending: &Sending,
    name: &str,
    value: &str,
) -> Result<NewMessage> {
    let millis = || number(name, value).map(Duration::from_millis);
    Ok(match name {
        _ if matches!(sending.to, Destination::Reply(_)) => {
            headers::apply(message, sending, name, value)?
        }
        "expiration" => message.ttl(millis()?.max(Duration::from_millis(1))),
        "x-delay" | "AMQ_SCHEDULED_DELAY" => match millis()? {
            Duration::ZERO => message,
            delay => {
                check_bare_delay(delay.as_secs_f64())?;
                message.delay(delay)
            }
        },
        "AMQ_SCHEDULED_TIME" => {
            message.deliver_at(Timestamp::from_unix_millis(number(name, value)?))
        }
        "AMQ_SCHEDULED_CRON" | "AMQ_SCHEDULED_PERIOD" | "AMQ_SCHEDULED_REPEAT" => {
            return Err(Error::invalid(format!(
                "`{name}` is not supported; for a message that repeats, see `millpond schedule`"
            )));
        }
        "x-deduplication-header" | "_AMQ_DUPL_ID" if !sending.is_forward => message.id(value),
        // These set the key, and also stay as headers because consumers read them back.
        "JMSXGroupID" | "_AMQ_GROUP_ID" if matches!(sending.to, Destination::Queue(_)) => {
            message.key(value).header(name, value)
        }
        _ => headers::apply(message, sending, name, value)?,
    })
}

pub fn mode(frame: &Frame) -> Result<Mode> {
    match frame.get("ack").unwrap_or("auto") {
        "auto" => Ok(Mode::Auto),
        "client" => Ok(Mode::Cumulative),
        "client-individual" => Ok(Mode::Individual),
        other => Err(Error::invalid(format!(
            "`ack` is {}; use auto, client or client-individual",
            quote(other)
        ))),
    }
}

pub fn prefetch(frame: &Frame) -> Result<usize> {
    match first(frame, &["prefetch", "prefetch-count", "activemq.prefetchSize"]) {
        None => Ok(DEFAULT_PREFETCH),
        // In ActiveMQ, 0 means one message at a time, on request.
        Some(("activemq.prefetchSize", "0")) => Ok(1),
        Some((name, text)) => headers::prefetch(name, text),
    }
}

/// Returns what a SUBSCRIBE reads. `client_id` is the `client-id` header of CONNECT.
pub fn target(frame: &Frame, to: Destination, client_id: Option<&str>) -> Result<Target> {
    let mut group = frame.get("group").map(String::from);
    let mut from = start(frame)?;
    if let (Destination::Topic(_), None) = (&to, &group)
        && let Some(name) = durable_name(frame, client_id)?
    {
        group = Some(name);
        // As in other brokers, a durable subscription gets what is published after it was made.
        from = from.or(Some(Start::At(Seek::End)));
    }
    let target = headers::target(to, group, from)?;
    check_lifetime(frame, &target).map(|()| target)
}

/// Refuses headers that ask for a queue or a group to be removed automatically, since both last
/// until they are deleted. A client that made one per user would use up the server's limit.
fn check_lifetime(frame: &Frame, target: &Target) -> Result<()> {
    let (kind, advice) = match target {
        Target::Queue(_) => {
            ("queue", "subscribe to /temp-queue/NAME, which ends with its subscription")
        }
        Target::Group { .. } => ("group", "subscribe with no group, which leaves nothing behind"),
        Target::Topic { .. } | Target::Inbox(_) => return Ok(()),
    };
    for name in ["auto-delete", "exclusive", "x-expires"] {
        let Some(text) = frame.get(name) else { continue };
        if name == "x-expires" || flag(name, text)? {
            return Err(Error::invalid(format!(
                "`{name}` is not supported, since a {kind} lasts until it is deleted; leave it out, \
                 or {advice}"
            )));
        }
    }
    Ok(())
}

/// Returns the consumer group for a durable subscription, if the frame's headers ask for one.
pub fn durable_name(frame: &Frame, client_id: Option<&str>) -> Result<Option<String>> {
    let is_set = |name| frame.get(name).map_or(Ok(false), |text| flag(name, text));
    let names = ["activemq.subscriptionName", "durable-subscription-name"];
    if let Some((_, name)) = first(frame, &names) {
        return Ok(Some(client_id.map_or(name.into(), |client| format!("{client}.{name}"))));
    } else if !is_set("durable")? || is_set("auto-delete")? {
        return Ok(None);
    }
    Ok(Some(frame.get("x-queue-name").map_or_else(|| frame.need("id"), Ok)?.into()))
}

fn start(frame: &Frame) -> Result<Option<Start>> {
    const NAME: &str = "x-stream-offset";
    let Some(text) = frame.get(NAME) else {
        return frame.get("from").map(headers::start).transpose();
    };
    Ok(Some(Start::At(match text.split_once('=').unwrap_or((text, "")) {
        ("first", "") => Seek::Start,
        ("last", "") => return Ok(Some(Start::Last)),
        ("next", "") => Seek::End,
        ("offset", offset) => Seek::Offset(number(NAME, offset)?),
        ("timestamp", seconds) => Seek::Time(Timestamp::from_unix_millis(
            number::<u64>(NAME, seconds)?.saturating_mul(1000),
        )),
        _ => Seek::Offset(text.parse().map_err(|_| {
            Error::invalid(format!(
                "`{NAME}` is {}; use first, last, next, offset=N or timestamp=SECONDS",
                quote(text)
            ))
        })?),
    })))
}

/// Returns the first of `names` that the frame has as a header, with its value.
fn first<'a>(frame: &'a Frame, names: &[&'a str]) -> Option<(&'a str, &'a str)> {
    names.iter().find_map(|name| Some((*name, frame.get(name)?)))
}
