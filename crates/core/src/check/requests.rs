//! The checks of whole requests.

use std::collections::HashSet;
use std::time::Duration;

use super::values::*;
use crate::internal::*;
use crate::time::Friendly;
use crate::{
    Backoff, Bundle, Claims, Commit, Due, Error, Exchange, Filter, JobOptions, Json, Limit,
    NewMessage, Poll, Purge, Receive, Redrive, Result, Settlement, State, Timestamp,
};

pub fn commit(commit: &Commit) -> Result<()> {
    if let Some(token) = &commit.parts().idempotency_key {
        name("Idempotency-Key", token)?;
        if commit.messages().any(|message| message.options().dedupe_key.is_some()) {
            return Err(Error::invalid("give an Idempotency-Key or deduplication keys, not both"));
        }
    }
    batch("receipts", commit.parts().settlements.len())?;
    commit.parts().sends.iter().try_for_each(|(name, _)| queue(name))?;
    commit.parts().settlements.iter().try_for_each(|(name, ..)| queue(name))?;
    results(commit.parts().settlements.iter().map(|(.., how)| (how, 1)))?;
    let mut seen = HashSet::new();
    for (queue, receipt, _) in &commit.parts().settlements {
        if !seen.insert((queue, receipt)) {
            return Err(Commit::settled_twice(receipt));
        }
    }
    messages(commit.messages().count(), commit.messages())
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
            ("`id`", new.parts().id.is_some()),
            ("`key`", new.parts().key.is_some()),
            ("`priority`", new.parts().priority != 0),
            ("`delay` or `deliver_at`", new.parts().due.is_some()),
            ("`ttl`", new.parts().ttl.is_some()),
            ("`max_attempts`", new.parts().max_attempts.is_some()),
            ("`lease`", new.parts().lease.is_some()),
            ("`timeout`, `backoff`, `bundle`, `after` or `replace`", new.parts().options.is_some()),
        ];
        if let Some((field, _)) = given.into_iter().find(|(_, is_given)| *is_given) {
            let message = format!("{what} take no {field}; leave it out, or use a queue");
            return Err(Error::invalid(message).at(index, batch.len()));
        }
    }
    messages(batch.len(), batch.iter())
}

pub fn poll(request: &Poll) -> Result<()> {
    count("max", request.parts().max)?;
    wait(request.parts().wait)?;
    positive("lease", request.parts().lease)
}

pub fn wait(wait: Duration) -> Result<()> {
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
        body_bytes += new.parts().body.len();
        header_bytes += pairs_bytes(&new.parts().headers);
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
    if let Some(id) = &message.parts().id {
        name("id", id)?;
    }
    if let Some(key) = &message.parts().key {
        name("key", key)?;
    }
    if let Some(content_type) = &message.parts().content_type {
        name("content type", content_type)?;
    }
    headers(&message.parts().headers)?;
    if message.parts().priority > MAX_PRIORITY {
        return Err(bad_priority(message.parts().priority.into()));
    }
    positive("ttl", message.parts().ttl.map(Limit::Finite))?;
    positive("lease", message.parts().lease)?;
    if let Some(given) = &message.parts().options {
        options(given, message.parts())?;
    }
    attempts(message.parts().max_attempts)
}

fn options(options: &JobOptions, message: &MessageParts) -> Result<()> {
    if options.after.len() > MAX_AFTER {
        return Err(too_large(format!(
            "a job follows at most {MAX_AFTER} bundles; put their members in fewer"
        )));
    }
    options.bundles().try_for_each(bundle)?;
    options.dedupe_key.iter().try_for_each(|key| name("deduplication key", key))?;
    positive("timeout", options.timeout)?;
    options.backoff.map_or(Ok(()), Backoff::check)?;
    if options.bundle.as_ref().is_some_and(|own| options.after.contains(own)) {
        return Err(Bundle::circular());
    }
    let fault = if options.after_any && options.after.is_empty() {
        "`after_any` needs `after`; name the bundle to follow there"
    } else if options.replace && message.key.is_none() {
        "`replace` needs a `key`, which says what job to replace; give one"
    } else if options.max_delay.is_some() && !options.replace {
        "`max_delay` limits how long `replace` can put a job off; give that too, or use `delay`"
    } else if options.dedupe_key.is_some()
        && (message.id.is_some() || options.replace || options.bundles().next().is_some())
    {
        "a message with a deduplication key takes no `id`, `replace`, `bundle` or `after`"
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}

/// Refuses a message whose `ttl` would end before it falls due. Engines call this, since it needs
/// their clock. Imports do not, since they restore messages that were accepted before.
pub fn can_run(message: &NewMessage, now: Timestamp) -> Result<()> {
    let (Some(due), Some(ttl)) = (message.parts().due, message.parts().ttl) else { return Ok(()) };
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
    count("max", request.parts().max)?;
    wait(request.parts().wait)?;
    if let Some(worker) = &request.parts().worker {
        name("worker name", worker)?;
    }
    positive("lease", request.parts().lease.filter(|_| !request.parts().allows_zero_lease))
}

pub fn settlement(claims: &Claims, settlement: &Settlement) -> Result<()> {
    match claims {
        Claims::Receipts(receipts) | Claims::Late(receipts) => batch("receipts", receipts.len())?,
        Claims::Ids(_) if matches!(settlement, Settlement::Release(_)) => {
            return Err(Error::invalid("a release takes receipts, not ids"));
        }
        Claims::Ids(list) => ids(list)?,
    }
    results([(settlement, claims.texts().len())])
}

/// Checks the arguments of settlements, each of which comes with the number of its receipts.
fn results<'a>(all: impl IntoIterator<Item = (&'a Settlement, usize)>) -> Result<()> {
    let mut bytes = 0;
    for (how, receipts) in all {
        match how {
            Settlement::Ack(json) => result(json.as_ref())?,
            Settlement::Extend(lease, json) => {
                positive("lease", *lease)?;
                progress(json.as_ref())?;
            }
            _ => {}
        }
        bytes += how.json().map_or(0, |json| json.as_str().len()) * receipts;
    }
    if bytes > MAX_BATCH_BYTES {
        return Err(too_large(format!(
            "the results come to {bytes} bytes, but a call takes at most {MAX_BATCH_BYTES}; split \
             the batch"
        )));
    }
    Ok(())
}

pub fn exchange(exchange: &Exchange) -> Result<()> {
    let ExchangeParts { queues, receive: request, settlements, .. } = exchange.parts();
    if queues.len() > MAX_RECEIVE_QUEUES {
        return Err(too_large(format!(
            "a receive takes from at most {MAX_RECEIVE_QUEUES} queues; use several"
        )));
    } else if queues.is_empty() && settlements.is_empty() {
        return Err(Error::invalid("`queues` is empty; name a queue to receive from"));
    }
    batch("receipts", settlements.len())?;
    queues.iter().chain(settlements.iter().map(|(name, ..)| name)).try_for_each(|it| queue(it))?;
    results(settlements.iter().map(|(.., how)| (how, 1)))?;
    receive(&request.clone().max(request.parts().max.max(1)))
}

/// Refuses [`State::Unknown`] in a request, since no stored message is ever in that state.
fn state(state: State) -> Result<()> {
    state.to_string().parse::<State>().map(drop)
}

pub fn filter(filter: &Filter) -> Result<()> {
    let filter = filter.parts();
    count("limit", filter.limit)?;
    if let Some(id) = &filter.id {
        name("id", id)?;
    }
    filter.state.map_or(Ok(()), state)
}

pub fn purge(which: &Purge) -> Result<()> {
    match which {
        Purge::State(given) => state(*given),
        Purge::All => Ok(()),
    }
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

pub fn result(result: Option<&Json>) -> Result<()> {
    json_size("result", result, MAX_RESULT_BYTES)
}

pub fn progress(progress: Option<&Json>) -> Result<()> {
    json_size("progress", progress, MAX_PROGRESS_BYTES)
}

fn json_size(what: &str, json: Option<&Json>, limit: usize) -> Result<()> {
    match json.map(|json| json.as_str().len()) {
        Some(size) if size > limit => Err(too_large(format!(
            "the {what} is {size} bytes, but the limit is {limit}; store it elsewhere, and give its \
             address"
        ))),
        _ => Ok(()),
    }
}
