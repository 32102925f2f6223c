//! The calls that go through many messages. Each takes the lock a step at a time, and reads the
//! messages' error texts from the journal without it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use millpond_core::cause::cause_of;
use millpond_core::check::MAX_BATCH;
use millpond_core::internal::*;
use millpond_machine::{DeadLetter, Listing, Records, Slot, Sweep};
use tokio::task::yield_now;

use super::blocking;
use super::bodies::Bodies;
use super::shared::Shared;
use crate::engine::shared_rules::needs_new_ttls;
use crate::{ErrorCount, Filter, Message, Page, Purge, Queue, Redrive, Result, SettingsChange};

pub async fn purge(shared: &Shared, queue: &str, which: &Purge) -> Result<u64> {
    let mut sweep = Sweep::default();
    let mut count = 0;
    while !sweep.is_done {
        count += shared.locked(|state| {
            state.run(|machine, cx| machine.purge_step(cx, queue, which, &mut sweep))
        })?;
        yield_now().await;
    }
    shared.durably(|_| Ok(count)).await
}

/// Passes a `ttl` that `change` has given on to the messages of `queue`, and returns the queue as it is
/// then.
pub async fn apply_ttl(shared: &Shared, queue: Queue, change: &SettingsChange) -> Result<Queue> {
    if !needs_new_ttls(&queue, change) {
        return Ok(queue);
    }
    let mut next = Some(Slot(0));
    while let Some(first) = next {
        next = shared
            .locked(|state| state.run(|machine, cx| machine.apply_ttl(cx, &queue.name, first)))?;
        yield_now().await;
    }
    shared.call(|machine, cx| machine.queue(cx, &queue.name)).await
}

pub async fn redrive(shared: &Shared, queue: &str, which: &Redrive) -> Result<u64> {
    let mut sweep = Sweep::default();
    let mut count = 0;
    while !sweep.is_done {
        let (bodies, mut letters) = dead_step(shared, queue, &mut sweep)?;
        if let Redrive::Error(text) | Redrive::ExactError(text) = which {
            let bodies = bodies.load().await?;
            for letter in std::mem::take(&mut letters) {
                let error = bodies.error(letter.error_at())?.unwrap_or_default();
                let is_chosen = match which {
                    Redrive::ExactError(_) => [&*error, cause_of(&error)].contains(&&**text),
                    _ => error.contains(text),
                };
                letters.extend(is_chosen.then_some(letter));
            }
        }
        count += shared.locked(|state| {
            state.run(|machine, cx| machine.redrive_letters(cx, queue, &letters))
        })?;
        yield_now().await;
    }
    shared.durably(|_| Ok(count)).await
}

/// Counts a queue's dead messages by cause. Only a hash of each cause is in memory, so the text is
/// read from the journal, for one message of each of the commonest causes.
pub async fn errors(shared: &Shared, queue: &str) -> Result<Vec<ErrorCount>> {
    let mut sweep = Sweep::default();
    let mut groups = HashMap::new();
    while !sweep.is_done {
        let (bodies, letters) = dead_step(shared, queue, &mut sweep)?;
        let bodies = Arc::new(bodies);
        for letter in letters {
            groups
                .entry(letter.cause())
                .or_insert_with(|| (0, bodies.clone(), letter.error_at()))
                .0 += 1;
        }
        yield_now().await;
    }
    shared.durably(|_| Ok(())).await?;
    blocking(move || {
        let mut commonest: Vec<_> =
            groups.iter().map(|(cause, (count, ..))| (Reverse(*count), *cause)).collect();
        commonest.sort_unstable();
        let read = |(_, cause): &(_, u64)| {
            let (count, bodies, example) = &groups[cause];
            Ok(ErrorCount::new(
                cause_of(&bodies.error(*example)?.unwrap_or_default()).into(),
                *count,
            ))
        };
        let mut counts: Vec<_> =
            commonest.iter().take(MAX_BATCH).map(read).collect::<Result<_>>()?;
        counts.sort_unstable_by(|a, b| b.count.cmp(&a.count).then_with(|| a.error.cmp(&b.error)));
        Ok(counts)
    })
    .await
}

fn dead_step(shared: &Shared, queue: &str, sweep: &mut Sweep) -> Result<(Bodies, Vec<DeadLetter>)> {
    shared.locked(|state| {
        let letters = state.run(|machine, cx| machine.dead_step(cx, queue, sweep))?;
        Ok((Bodies::pin(state, letters.iter().filter_map(DeadLetter::error_at)), letters))
    })
}

pub async fn messages(shared: &Shared, queue: &str, filter: &Filter) -> Result<Page<Message>> {
    let mut listing = Listing::new(filter)?;
    let mut messages = Vec::new();
    while !listing.is_done() {
        let (bodies, found) = shared.locked(|state| {
            let found = state.run(|machine, cx| machine.list_step(cx, queue, &mut listing))?;
            Ok((Bodies::pin(state, found.iter().flat_map(|it| it.message.locations())), found))
        })?;
        // Most candidates of a search are not chosen, so their bodies are left on the disk.
        let errors = found.iter().filter_map(|candidate| candidate.message.error_at);
        let errors = bodies.only(errors).load().await?;
        let chosen = listing.choose(found, |at| errors.error(at))?;
        let bodies =
            bodies.only(chosen.iter().flat_map(|message| message.locations())).load().await?;
        for message in chosen {
            messages.push(message.read(&bodies)?);
        }
        yield_now().await;
    }
    shared.durably(|_| Ok(Page::new(messages, listing.next()))).await
}
