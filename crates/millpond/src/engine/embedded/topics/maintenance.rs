//! The maintenance thread, which does background syncs, records them in the manifest, and applies
//! retention, for all topics. It visits a topic shortly after a write, and when its oldest message
//! expires.

use std::sync::atomic::Ordering;
use std::time::Duration;

use millpond_machine::TopicNumber;

use super::super::committer::BACKGROUND_DELAY;
use super::super::shared::Shared;
use super::super::storage_error;
use super::registry::Found;
use crate::{Durability, ErrorCode, Result};

/// The shortest wait for a topic's next expiry, so that one whose messages expire all the time is
/// not visited constantly.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);
/// The longest wait for a topic's next expiry, since the clock may step or the computer may sleep.
const LONGEST_INTERVAL: Duration = Duration::from_hours(1);
/// How often a topic is visited while it keeps expired messages for a lagging group, so that their
/// files are removed soon after the group catches up.
const OVERDUE_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(10);

pub fn run(shared: &Shared) {
    for number in std::iter::from_fn(|| shared.topics.visits.next()).flatten() {
        maintain(shared, number);
    }
}

/// Makes every planned visit at once, whether it is due or not, for the simulation.
#[cfg(feature = "simulation")]
pub fn step(shared: &Shared) {
    let due = shared.topics.visits.take_all();
    let mut numbers: Vec<_> = due.into_keys().collect();
    numbers.sort_by_key(|number| number.0);
    for number in numbers {
        maintain(shared, number);
    }
}

fn maintain(shared: &Shared, number: TopicNumber) {
    let found = shared.locked(|state| {
        let found = state.machine.topic_info(number).zip(state.topic_logs.get(&number).cloned());
        Ok(found.map(|(info, log)| Found { info, log }))
    });
    let Ok(Some(found)) = found else { return };
    let again = visit(shared, &found).unwrap_or_else(|error| {
        if error.code() == ErrorCode::Storage && !found.log.is_stopped() {
            tracing::error!("{error}");
        }
        found.log.store.check().is_ok().then_some(RETRY_DELAY)
    });
    if let Some(delay) = again {
        shared.topics.visits.plan(number, delay);
    }
}

/// Syncs a topic and applies its retention. Returns how soon to visit it again.
fn visit(shared: &Shared, Found { info, log }: &Found) -> Result<Option<Duration>> {
    let durability = shared.topics.durability;
    log.is_dirty.swap(false, Ordering::AcqRel);
    let end = log.store.end();
    let synced = log.store.synced();
    // Even in flush mode a full segment is synced, so that open files and recovery stay bounded.
    if end > synced && (durability != Durability::Flush || end.segment() > synced.segment()) {
        log.sync()?;
    }
    log.store.checkpoint().map_err(storage_error)?;

    let now = shared.clock.now();
    let extent = log.extent(info.retention, now);
    let (topic, import_ends, journal) = shared.locked(|state| {
        let import_ends =
            state.machine.topic_info(info.number).and_then(|info| info.awaits_groups_until(now));
        let topic = state.machine.describe_topic(info.number, extent, now);
        // This runs under the lock, so that it cannot list a topic again after its deletion.
        if let Some(topic) = &topic {
            shared.topics.overdue.note(topic);
        }
        Ok((topic, import_ends, state.journal.store().clone()))
    })?;
    let Some(topic) = topic else { return Ok(None) };
    let start = if import_ends.is_some() { extent.first } else { topic.start_offset };
    // The journal is synced before files are removed. Otherwise a power cut could undo the acks of
    // messages that no longer exist.
    log.drop_before(start, info.retention, || journal.sync().map(drop).map_err(storage_error))?;

    let expiry = log.next_expiry(info.retention, now).into_iter().chain(import_ends).min();
    let delay = expiry.map(|expiry| expiry.since(now).clamp(EXPIRY_INTERVAL, LONGEST_INTERVAL));
    let is_overdue = topic.start_offset < extent.fresh;
    Ok(delay.into_iter().chain(is_overdue.then_some(OVERDUE_INTERVAL)).min())
}

impl Found {
    pub fn note_write(&self, shared: &Shared) {
        if !self.log.is_dirty.swap(true, Ordering::AcqRel) {
            shared.topics.visits.plan(self.info.number, BACKGROUND_DELAY);
        }
    }
}
