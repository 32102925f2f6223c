//! An import replaces settings, but must not thereby remove the messages that were there before it.

use crate::internal::*;
use crate::{Result, RetentionChange, Settings, SettingsChange, Topic};

/// Returns `change`, adjusted so that it does not shorten `keep_dead` if the queue has dead
/// messages, nor any of the settings that keep finished ones if it has those.
pub fn sparing_messages(
    mut change: SettingsChange,
    present: &Settings,
    has_dead: bool,
    has_finished: bool,
) -> Result<SettingsChange> {
    let new = change.applied_to(present)?;
    if has_dead {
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
