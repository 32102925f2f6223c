//! Limits on callers' arguments, and the checks for them. They run before any engine sees a call.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::time::Friendly;
use crate::{
    Claims, Commit, Due, Error, ErrorCode, Limit, NewMessage, Poll, Rate, Receive, Redrive, Result,
    Settlement, State, Timestamp,
};

pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_BATCH: usize = 10_000;
pub const MAX_BATCH_BYTES: usize = 64 << 20;
pub const DEFAULT_MESSAGE_BYTES: usize = 1 << 20;
/// The most messages that a topic's group can have delivered and not acked.
pub const MAX_OUTSTANDING: usize = 100_000;
pub const MAX_WAIT: Duration = Duration::from_hours(1);
/// How long a commit's idempotency key is remembered.
pub const IDEMPOTENCY_WINDOW: Duration = Duration::from_mins(2);
/// The largest count that is accepted. Larger numbers are not exact in JSON.
pub(crate) const MAX_COUNT: u64 = 1 << 53;
/// The largest number of attempts or extensions that an import accepts. It leaves these counts room
/// to grow in PostgreSQL's integers.
pub(crate) const MAX_IMPORTED_COUNT: u32 = i32::MAX as u32 / 2;
pub const MAX_PRIORITY: u32 = i32::MAX as u32;
/// The most headers that a message can have, and the most labels that a queue can have.
pub const MAX_PAIRS: usize = 128;
pub const MAX_PAIRS_BYTES: usize = 64 << 10;
/// The most headers in a STOMP or TTMP frame: a message's headers, plus room for the frame's own.
pub const MAX_FRAME_HEADERS: usize = MAX_PAIRS + 32;
/// The longest error that is stored. A longer one is cut, not refused, since a long stack trace
/// must not keep a job from failing.
pub const MAX_ERROR_BYTES: usize = 4096;

/// Checks a queue name, an id or a similar name. `what` says which kind it is, for the error.
pub fn name(what: &str, name: &str) -> Result<()> {
    let fault = if name.is_empty() {
        "is empty".into()
    } else if name.len() > MAX_NAME_BYTES {
        format!("is {} bytes long", name.len())
    } else if !is_printable_ascii(name) && name.chars().any(char::is_control) {
        format!("{name:?} has a control character")
    } else if matches!(name, "." | "..") {
        format!("is {name:?}")
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "the {what} {fault}; use 1 to {MAX_NAME_BYTES} bytes of text without control characters, \
         other than \".\" and \"..\""
    )))
}

fn is_printable_ascii(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

pub fn queue(queue: &str) -> Result<()> {
    name("queue name", queue)
}

pub fn batch(what: &str, count: usize) -> Result<()> {
    if count > MAX_BATCH {
        return Err(too_large(format!("a call takes at most {MAX_BATCH} {what}; split the batch")));
    }
    Ok(())
}

/// Checks the number of items that a caller asks for. `what` names the parameter, for the error.
pub fn count(what: &str, count: usize) -> Result<()> {
    if !(1..=MAX_BATCH).contains(&count) {
        return Err(Error::invalid(format!("`{what}` is {count}; use 1 to {MAX_BATCH}")));
    }
    Ok(())
}

pub fn ids(ids: &[String]) -> Result<()> {
    batch("ids", ids.len())?;
    ids.iter().try_for_each(|id| name("id", id))
}

pub fn commit(commit: &Commit) -> Result<()> {
    if let Some(token) = &commit.idempotency_key {
        name("Idempotency-Key", token)?;
    }
    batch("receipts", commit.settlements.len())?;
    commit.sends.iter().try_for_each(|(name, _)| queue(name))?;
    commit.settlements.iter().try_for_each(|(name, ..)| queue(name))?;
    messages(commit.messages().count(), commit.messages())
}

pub fn schedule(schedule: &str) -> Result<()> {
    name("schedule name", schedule)
}

pub fn topic(topic: &str) -> Result<()> {
    name("topic name", topic)
}

pub fn group(topic_name: &str, group: &str) -> Result<()> {
    topic(topic_name)?;
    name("group name", group)
}

pub fn body_size(size: usize, limit: usize) -> Result<()> {
    if size > limit {
        return Err(too_large(format!(
            "the body is {size} bytes, but the limit is {limit}; \
             send less, or raise `max_message_size`"
        )));
    }
    Ok(())
}

pub fn publish(batch: &[NewMessage]) -> Result<()> {
    plain("a topic's messages", batch)
}

pub fn replies(batch: &[NewMessage]) -> Result<()> {
    plain("replies", batch)
}

/// Checks messages that may have only a body, a content type and headers.
fn plain(what: &str, batch: &[NewMessage]) -> Result<()> {
    for (index, new) in batch.iter().enumerate() {
        let given = [
            ("`id`", new.id.is_some()),
            ("`key`", new.key.is_some()),
            ("`priority`", new.priority != 0),
            ("`delay` or `deliver_at`", new.due.is_some()),
            ("`ttl`", new.ttl.is_some()),
            ("`max_attempts`", new.max_attempts.is_some()),
            ("`lease`", new.lease.is_some()),
        ];
        if let Some((field, _)) = given.into_iter().find(|(_, is_given)| *is_given) {
            let message = format!("{what} take no {field}; leave it out, or use a queue");
            return Err(Error::invalid(message).at(index, batch.len()));
        }
    }
    messages(batch.len(), batch.iter())
}

pub fn poll(request: &Poll) -> Result<()> {
    count("max", request.max)?;
    wait(request.wait)?;
    positive("lease", request.lease)
}

fn wait(wait: Duration) -> Result<()> {
    if wait > MAX_WAIT {
        return Err(Error::invalid("`wait` is over an hour; wait less, and ask again"));
    }
    Ok(())
}

fn messages<'a>(count: usize, all: impl Iterator<Item = &'a NewMessage>) -> Result<()> {
    batch("messages", count)?;
    let (mut body_bytes, mut header_bytes) = (0, 0);
    for (index, new) in all.enumerate() {
        message(new).map_err(|error| error.at(index, count))?;
        body_bytes += new.body.len();
        header_bytes += pairs_bytes(&new.headers);
    }
    for (what, bytes) in [("bodies", body_bytes), ("headers", header_bytes)] {
        if bytes > MAX_BATCH_BYTES {
            return Err(too_large(format!(
                "the {what} come to {bytes} bytes, but a call takes at most {MAX_BATCH_BYTES}; \
                 split the batch"
            )));
        }
    }
    Ok(())
}

pub fn message(message: &NewMessage) -> Result<()> {
    if let Some(id) = &message.id {
        name("id", id)?;
    }
    if let Some(key) = &message.key {
        name("key", key)?;
    }
    if let Some(content_type) = &message.content_type {
        name("content type", content_type)?;
    }
    pairs("header", &message.headers)?;
    if message.priority > MAX_PRIORITY {
        return Err(bad_priority(message.priority.into()));
    }
    positive("ttl", message.ttl.map(Limit::Finite))?;
    positive("lease", message.lease)?;
    attempts(message.max_attempts)
}

/// Refuses a message whose `ttl` would end before it falls due. Engines call this, since it needs
/// their clock. Imports do not, since they restore messages that were accepted before.
pub fn can_run(message: &NewMessage, now: Timestamp) -> Result<()> {
    let (Some(due), Some(ttl)) = (message.due, message.ttl) else { return Ok(()) };
    let due = match due {
        Due::After(delay) => now + delay,
        Due::At(time) => time,
    };
    if due >= now + ttl {
        return Err(Error::invalid(format!(
            "the message could never run: it is due in {}, but its `ttl` of {} counts from the send; \
             make the `ttl` longer than the wait",
            Friendly(due.since(now)),
            Friendly(ttl)
        )));
    }
    Ok(())
}

pub fn receive(request: &Receive) -> Result<()> {
    count("max", request.max)?;
    wait(request.wait)?;
    if let Some(worker) = &request.worker {
        name("worker name", worker)?;
    }
    positive("lease", request.lease)
}

pub fn settlement(claims: &Claims, settlement: &Settlement) -> Result<()> {
    match claims {
        Claims::Receipts(receipts) | Claims::Late(receipts) => batch("receipts", receipts.len())?,
        Claims::Ids(_) if matches!(settlement, Settlement::Release(_)) => {
            return Err(Error::invalid("a release takes receipts, not ids"));
        }
        Claims::Ids(list) => ids(list)?,
    }
    match settlement {
        Settlement::Extend(lease) => positive("lease", *lease),
        _ => Ok(()),
    }
}

/// Refuses [`State::Unknown`] in a request, since no stored message is ever in that state.
pub fn state(state: State) -> Result<()> {
    state.to_string().parse::<State>().map(drop)
}

pub fn redrive(which: &Redrive) -> Result<()> {
    match which {
        Redrive::Ids(list) => ids(list),
        // Empty text would match every error, and may come from an unset shell variable.
        Redrive::Error(text) if text.is_empty() => {
            Err(Error::invalid("the `error` to look for is empty; give some text, or ask for all"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn positive(what: &str, length: Option<Limit<Duration>>) -> Result<()> {
    if length == Some(Limit::Finite(Duration::ZERO)) {
        return Err(Error::invalid(format!("`{what}` is 0; give a length such as \"30s\"")));
    }
    Ok(())
}

pub(crate) fn attempts(max_attempts: Option<Limit<u32>>) -> Result<()> {
    if max_attempts == Some(Limit::Finite(0)) {
        return Err(Error::invalid("`max_attempts` is 0; use 1 or more, or -1 for no limit"));
    }
    Ok(())
}

pub(crate) fn concurrency(what: &str, limit: Limit<u64>) -> Result<()> {
    if limit == Limit::Finite(0) {
        return Err(Error::invalid(format!(
            "`{what}` is 0; use 1 or more, or \"none\" for no limit, or pause the queue"
        )));
    }
    Ok(())
}

pub(crate) fn rate(what: &str, rate: Limit<Rate>) -> Result<()> {
    if rate.finite().is_some_and(|rate| rate.limit == 0 || rate.per.is_zero()) {
        return Err(Error::invalid(format!(
            "`{what}` has a `limit` or `per` of 0; give more, or \"none\" for no limit, or pause \
             the queue"
        )));
    }
    Ok(())
}

pub(crate) fn pairs(what: &str, pairs: &BTreeMap<String, String>) -> Result<()> {
    if pairs.len() > MAX_PAIRS || pairs_bytes(pairs) > MAX_PAIRS_BYTES {
        return Err(too_large(format!(
            "the {what}s are over the limit of {MAX_PAIRS} pairs and {MAX_PAIRS_BYTES} bytes; \
             send fewer or shorter ones"
        )));
    }
    pairs.keys().try_for_each(|key| name(&format!("{what} name"), key))
}

pub fn pairs_bytes(pairs: &BTreeMap<String, String>) -> usize {
    pairs.iter().map(|(key, value)| key.len() + value.len()).sum()
}

pub(crate) fn bad_priority(priority: i64) -> Error {
    Error::invalid(format!("`priority` is {priority}; use 0 to {MAX_PRIORITY}"))
}

/// Parses `text`, the value of the header `name`, as a whole number.
pub fn number<T: std::str::FromStr>(name: &str, text: &str) -> Result<T> {
    text.trim().parse().map_err(|_| {
        Error::invalid(format!("`{name}` is {}; give a whole number, from 0 up", quote(text)))
    })
}

pub fn too_large(message: String) -> Error {
    Error::new(ErrorCode::TooLarge, message)
}

/// Quotes a caller's text in an error, cut short so that the error stays small.
pub fn quote(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(80)];
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}

/// Shortens an error message from another library, which may quote a caller's text at any length.
pub fn cut(text: &str) -> String {
    match text.floor_char_boundary(400) {
        end if end < text.len() => format!("{}…", &text[..end]),
        _ => text.to_owned(),
    }
}
