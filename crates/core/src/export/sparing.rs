//! An import replaces settings, but must not thereby remove the messages that were there before it.

use crate::internal::*;
use crate::{Counts, Result, RetentionChange, Settings, SettingsChange, Topic};

/// Returns `change`, adjusted so that it does not shorten the `ttl` if the queue has unfinished
/// messages, nor `keep_dead` if it has dead ones, nor any of the settings that keep finished ones if it has those.
pub fn sparing_messages(
    mut change: SettingsChange,
    present: &Settings,
    counts: Counts,
    has_finished: bool,
) -> Result<SettingsChange> {
    let new = change.applied_to(present)?;
    if counts.scheduled + counts.ready + counts.leased > 0 {
        change = change.ttl(new.ttl.max(present.ttl));
    }
    if counts.dead > 0 {
        change = change.keep_dead(new.keep_dead.max(present.keep_dead));
    }
    if has_finished {
        change = change.keep_finished(new.keep_finished.max(present.keep_finished));
        change = change.keep_results(new.keep_results.max(present.keep_results));
        change = change.keep_last(new.keep_last.max(present.keep_last));
    }
    Ok(change)
}

/// Returns `change`, adjusted so that it retains at least as much as `topic` already does.
pub fn sparing_events(change: RetentionChange, topic: &Topic) -> Result<RetentionChange> {
    let new = change.applied_to(topic.retention)?;
    let present = topic.retention;
    Ok(change
        .retain_for(new.retain_for.max(present.retain_for))
        .retain_bytes(new.retain_bytes.max(present.retain_bytes))
        .drop_unread(new.drop_unread && present.drop_unread))
}
