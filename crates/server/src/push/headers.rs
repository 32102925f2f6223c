//! Reads and writes the message and subscription headers that STOMP and TTMP have in common.

use std::time::{Duration, SystemTime};

use millpond::{Error, Json, Limit, Nack, NewMessage, Result, Seek, Timestamp};
use millpond_core::Settlement;
use millpond_core::check::{self, MAX_AFTER, MAX_BATCH, number, quote};
use millpond_core::time::{parse_delay, parse_duration};

use super::source::{Details, Origin};
use super::{Destination, OutgoingMessage, Start, Target};

/// Returns whether a header describes only one frame or delivery. Such headers are neither stored
/// nor copied from a stored message, since clients often forward all the headers that they got.
pub fn is_transient(name: &str) -> bool {
    matches!(
        name,
        "ack"
            | "body-encoding"
            | "content-length"
            | "destination"
            | "message-id"
            | "receipt"
            | "redelivered"
            | "subscription"
            | "transaction"
            | "x-bundle"
            | "x-delivery-count"
            | "x-skipped"
            | "x-stream-offset"
    )
}

/// The header names that [`apply`] can treat as options of the message.
pub const OPTIONS: [&str; 16] = [
    "content-type",
    "id",
    "key",
    "priority",
    "delay",
    "deliver-at",
    "ttl",
    "expires",
    "max-attempts",
    "timeout",
    "backoff",
    "bundle",
    "after",
    "after-any",
    "replace",
    "max-delay",
];

/// The facts about a SEND that decide what its headers mean.
pub struct Sending {
    pub to: Destination,
    /// Whether the SEND has a `message-id`, and so may be forwarding a delivery's headers. An `id`
    /// among them is then the first sender's custom header. Taking it for an idempotency key would
    /// make different messages count as duplicates.
    pub is_forward: bool,
}

/// Applies a header to a message, as an option if it names one, or else as a custom header. The
/// caller leaves out those for which [`is_transient`] is true.
pub fn apply(
    message: NewMessage,
    sending: &Sending,
    name: &str,
    value: &str,
) -> Result<NewMessage> {
    // No delivery has these as options, so in a forwarded frame they are the first sender's own.
    let is_never_delivered = matches!(
        name,
        "timeout" | "backoff" | "bundle" | "after" | "after-any" | "replace" | "max-delay"
    );
    let is_option = match sending.to {
        _ if (name == "id" || is_never_delivered) && sending.is_forward => false,
        Destination::Queue(_) => true,
        _ if is_never_delivered => false,
        // These three may be forwarded from a queue's delivery, so a topic keeps them as custom
        // headers. The broker refuses the other options that a topic lacks.
        Destination::Topic(_) => !matches!(name, "priority" | "key" | "expires"),
        Destination::Reply(_) => false,
    };
    let about_it = |error| about(name, error);
    Ok(match name {
        "content-type" if value.is_empty() => message,
        "content-type" => message.content_type(value),
        _ if !is_option => message.header(name, value),
        "id" => message.id(value),
        "key" => message.key(value),
        "priority" => message.priority(number(name, value)?),
        "delay" => message.delay(parse_delay(value).map_err(about_it)?),
        "deliver-at" => message.deliver_at(value.parse::<Timestamp>().map_err(about_it)?),
        "ttl" => message.ttl(parse_duration(value).map_err(about_it)?),
        "expires" => match number(name, value)? {
            0 => message,
            at => match Timestamp::from_unix_millis(at).since(SystemTime::now().into()) {
                Duration::ZERO => {
                    return Err(Error::invalid(format!(
                        "`expires` is {}, which has passed, so the message could never be delivered; \
                         give a later time, in milliseconds since 1970, or a `ttl`",
                        Timestamp::from_unix_millis(at)
                    )));
                }
                left => message.ttl(left),
            },
        },
        "max-attempts" if value.trim() == "-1" => message.max_attempts(Limit::Unlimited),
        "max-attempts" => message.max_attempts(number::<u32>(name, value)?),
        "timeout" if value.trim().eq_ignore_ascii_case("none") => message.timeout(Limit::Unlimited),
        "timeout" => message.timeout(parse_duration(value).map_err(about_it)?),
        "backoff" => {
            let (min, max) = value.split_once(',').unwrap_or((value, value));
            let [min, max] = [min, max].map(|end| parse_duration(end.trim()).map_err(about_it));
            message.backoff(min?, max?)
        }
        "bundle" => message.bundle(value),
        // One name more than the limit is enough for the broker to refuse the list.
        "after" => value.splitn(MAX_AFTER + 1, ',').map(str::trim).fold(message, NewMessage::after),
        "after-any" if flag(name, value)? => message.after_any(),
        "replace" if flag(name, value)? => message.replace(),
        "after-any" | "replace" => message,
        "max-delay" => message.max_delay(parse_duration(value).map_err(about_it)?),
        _ => message.header(name, value),
    })
}

/// Calls `write` with each header of a delivery, except those that identify it, such as
/// `message-id` and `ack`. The server's headers win over stored ones with the same name.
#[inline]
pub fn each(message: &OutgoingMessage, mut write: impl FnMut(&str, &str)) {
    let Details { content_type, headers, origin, .. } = message.details();
    let mut ours = Vec::new();
    let mut put = |name: &'static str, value: &str| {
        write(name, value);
        if !headers.is_empty() {
            ours.push(name);
        }
    };
    let mut digits = itoa::Buffer::new();
    if let Some(text) = content_type {
        put("content-type", text);
    }
    match origin {
        Origin::Queue { priority, key, bundle, expires_at, failures, was_delivered } => {
            if *priority > 0 {
                put("priority", digits.format(*priority));
            }
            if let Some(key) = key {
                put("key", key);
            }
            if let Some(bundle) = bundle {
                put("x-bundle", bundle);
            }
            if let Some(at) = expires_at {
                put("expires", digits.format(at.unix_millis()));
            }
            put("redelivered", if *was_delivered { "true" } else { "false" });
            if *failures > 0 {
                put("x-delivery-count", digits.format(*failures));
            }
        }
        Origin::Topic { offset, skipped, attempt } => {
            put("x-stream-offset", digits.format(*offset));
            if *skipped > 0 {
                put("x-skipped", digits.format(*skipped));
            }
            if *attempt > 1 {
                put("redelivered", "true");
                put("x-delivery-count", digits.format(*attempt - 1));
            }
        }
        Origin::Inbox => {}
    }
    for (name, value) in headers {
        if !is_transient(name) && !ours.contains(&&**name) {
            write(name, value);
        }
    }
}

/// Returns what a subscription to a queue or a topic reads. Without `from`, a new group starts at
/// the beginning of the topic, and a subscriber with no group at its end.
pub fn target(to: Destination, group: Option<String>, from: Option<Start>) -> Result<Target> {
    match (to, group) {
        (Destination::Queue(queue), None) if from.is_none() => Ok(Target::Queue(queue.into())),
        (Destination::Queue(_), _) => Err(Error::invalid(
            "a queue has no groups or offsets; leave that header out, or subscribe to /topic/NAME",
        )),
        (Destination::Topic(topic), None) => {
            Ok(Target::Topic { topic, from: from.unwrap_or(Start::At(Seek::End)) })
        }
        (Destination::Topic(topic), Some(group)) => {
            Ok(Target::Group { topic, group, from: from.unwrap_or(Start::At(Seek::Start)) })
        }
        (Destination::Reply(_), _) => Err(Error::invalid(
            "that reply queue is another connection's; only its owner may subscribe to it",
        )),
    }
}

/// Parses the `from` header of a SUBSCRIBE.
pub fn start(text: &str) -> Result<Start> {
    text.parse().map(Start::At).map_err(|error| about("from", error))
}

/// Parses a prefetch header. Zero, or anything over [`MAX_BATCH`], means [`MAX_BATCH`].
pub fn prefetch(name: &str, text: &str) -> Result<usize> {
    Ok(match number::<u64>(name, text)? {
        0 => MAX_BATCH,
        count => count.min(MAX_BATCH as u64) as usize,
    })
}

/// Builds an ack from an ACK frame's `result` header, or returns `None` if it has none.
pub fn ack<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Result<Option<Settlement>> {
    let result = json("result", header)?;
    check::result(result.as_ref())?;
    Ok(result.map(|result| Settlement::Ack(Some(result))))
}

/// Reads a header whose value is JSON.
pub fn json<'a>(name: &str, header: impl Fn(&str) -> Option<&'a str>) -> Result<Option<Json>> {
    header(name).map(|text| text.parse().map_err(|error| about(name, error))).transpose()
}

/// Builds a nack from a NACK frame's `error`, `delay` and `requeue` headers.
pub fn nack<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Result<Settlement> {
    let mut nack = Nack::new();
    if let Some(error) = header("error") {
        nack = nack.error(error);
    }
    if let Some(delay) = header("delay") {
        nack = nack.delay(parse_delay(delay).map_err(|error| about("delay", error))?);
    }
    let requeues = header("requeue").map(|text| flag("requeue", text)).transpose()?;
    Ok(Settlement::Nack(if requeues == Some(false) { nack.dead() } else { nack }))
}

pub fn flag(name: &str, text: &str) -> Result<bool> {
    let not_flag = |_| Error::invalid(format!("`{name}` is {}; give true or false", quote(text)));
    text.trim().to_ascii_lowercase().parse().map_err(not_flag)
}

/// Adds the name of the header to an error about its value.
fn about(name: &str, error: Error) -> Error {
    Error::invalid(format!("in `{name}`: {error}"))
}
