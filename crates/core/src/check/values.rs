//! The limits on names, counts and sizes, and the checks of single values against them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Error, ErrorCode, Limit, Rate, Result};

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
pub const MAX_COUNT: u64 = 1 << 53;
/// The largest number of attempts or extensions that an import accepts. It leaves these counts room
/// to grow in PostgreSQL's integers.
pub const MAX_IMPORTED_COUNT: u32 = i32::MAX as u32 / 2;
pub const MAX_PRIORITY: u32 = i32::MAX as u32;
/// The most headers that a message can have, and the most labels that a queue can have.
pub const MAX_PAIRS: usize = 128;
pub const MAX_PAIRS_BYTES: usize = 64 << 10;
/// The header in which a protocol keeps those of a message's attributes that cannot be headers of
/// their own. It has a size limit of its own.
pub const ATTRIBUTES_HEADER: &str = "x-attributes";
/// The size limit of [`ATTRIBUTES_HEADER`], which leaves room for 1 MiB of values as JSON.
pub const MAX_ATTRIBUTES_BYTES: usize = 3 << 20;
/// The most headers in a STOMP or TTMP frame: a message's headers, plus room for the frame's own.
pub const MAX_FRAME_HEADERS: usize = MAX_PAIRS + 32;
/// The longest error that is stored. A longer one is cut, not refused, since a long stack trace
/// must not keep a job from failing.
pub const MAX_ERROR_BYTES: usize = 4096;

pub const MAX_RESULT_BYTES: usize = 1 << 20;
pub const MAX_PROGRESS_BYTES: usize = 4 << 10;
/// The most bundles that one job can follow.
pub const MAX_AFTER: usize = 100;
/// The most queues that the members and the followers of one bundle can be sent to.
pub const MAX_BUNDLE_QUEUES: usize = 100;
/// The most queues that one receive can take from.
pub const MAX_RECEIVE_QUEUES: usize = 100;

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

pub fn schedule(schedule: &str) -> Result<()> {
    name("schedule name", schedule)
}

pub fn bundle(bundle: &str) -> Result<()> {
    name("bundle name", bundle)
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

pub fn positive(what: &str, length: Option<Limit<Duration>>) -> Result<()> {
    if length == Some(Limit::Finite(Duration::ZERO)) {
        return Err(Error::invalid(format!("`{what}` is 0; give a length such as \"30s\"")));
    }
    Ok(())
}

pub fn attempts(max_attempts: Option<Limit<u32>>) -> Result<()> {
    if max_attempts == Some(Limit::Finite(0)) {
        return Err(Error::invalid("`max_attempts` is 0; use 1 or more, or -1 for no limit"));
    }
    Ok(())
}

pub fn concurrency(what: &str, limit: Limit<u64>) -> Result<()> {
    if limit == Limit::Finite(0) {
        return Err(Error::invalid(format!(
            "`{what}` is 0; use 1 or more, or \"none\" for no limit, or pause the queue"
        )));
    }
    Ok(())
}

pub fn rate(what: &str, rate: Limit<Rate>) -> Result<()> {
    if rate.finite().is_some_and(|rate| rate.limit == 0 || rate.per.is_zero()) {
        return Err(Error::invalid(format!(
            "`{what}` has a `limit` or `per` of 0; give more, or \"none\" for no limit, or pause \
             the queue"
        )));
    }
    Ok(())
}

pub fn headers(headers: &BTreeMap<String, String>) -> Result<()> {
    let attributes = headers.get(ATTRIBUTES_HEADER).map_or(0, String::len);
    pairs_but("header", headers, attributes.min(MAX_ATTRIBUTES_BYTES))
}

pub fn pairs(what: &str, pairs: &BTreeMap<String, String>) -> Result<()> {
    pairs_but(what, pairs, 0)
}

/// Checks headers or labels, of whose size `free_bytes` do not count.
fn pairs_but(what: &str, pairs: &BTreeMap<String, String>, free_bytes: usize) -> Result<()> {
    if pairs.len() > MAX_PAIRS || pairs_bytes(pairs) - free_bytes > MAX_PAIRS_BYTES {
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

pub fn bad_priority(priority: i64) -> Error {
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
