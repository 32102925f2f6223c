//! The rules that need nothing of an engine but its operations, and so are the same code on each
//! one that stores queues.

use millpond_core::internal::*;
use millpond_core::operations::{Perform, ShowMessage, ShowSchedule, ShowSettings};
use millpond_schema::Checks;

use super::{blocking, checking, stage};
use crate::{Commit, ErrorCode, Filter, Message, NewSchedule, Page, Queue, Result, SettingsChange};

/// Lists the message that `filter` names by its id, if it meets the rest of the filter.
pub async fn list_by_id<E>(engine: &E, queue: &str, filter: Filter) -> Result<Page<Message>>
where
    E: Perform<ShowMessage> + Perform<ShowSettings>,
{
    let FilterParts { id, state, key, error, .. } = filter.into_parts();
    let found = match engine
        .perform(ShowMessage::new(queue, &id.unwrap_or_default(), Default::default()))
        .await
    {
        // A missing message is an empty list, but a missing queue is an error.
        Err(missing) if missing.code() == ErrorCode::NotFound => {
            engine.perform(ShowSettings::new(queue)).await.map(|_| None)?
        }
        found => Some(found?),
    };
    let is_wanted = |message: &Message| {
        let last_error = message.last_error.as_deref().unwrap_or_default();
        state.is_none_or(|state| state == message.state)
            && (key.is_none() || key == message.key)
            && last_error.contains(error.as_deref().unwrap_or_default())
    };
    Ok(Page::new(found.into_iter().filter(is_wanted).collect(), None))
}

/// Returns whether `queue`, as `change` has left it, may have messages that need its `ttl`. That goes
/// even for a `ttl` that is as it was, so that repeating a change which was cut short finishes it.
pub fn needs_new_ttls(queue: &Queue, change: &SettingsChange) -> bool {
    change.has_ttl() && queue.counts.scheduled + queue.counts.ready + queue.counts.leased > 0
}

/// Refuses a schedule that would never run. One that is already stored with the same timing passes,
/// so that a program which sets its schedules can still start after one of them has ended.
pub async fn refuse_if_ended(
    engine: &impl Perform<ShowSchedule>,
    name: &str,
    plan: &NewSchedule,
) -> Result<()> {
    let timing = plan.timing().clone();
    let Err(refusal) = blocking(move || timing.runs_after(stage::now(), 1)).await else {
        return Ok(());
    };
    match engine.perform(ShowSchedule::new(name)).await {
        Ok(stored) if stored.timing == *plan.timing() => Ok(()),
        _ => Err(refusal),
    }
}

/// Checks a commit's bodies, off the caller's thread unless that takes only a moment.
pub async fn check_bodies(commit: Commit, checks: Checks) -> Result<Commit> {
    match checks.run_quickly(&commit) {
        Some(result) => result.map(|()| commit),
        None => checking(move || checks.run(&commit).map(|()| commit)).await,
    }
}
