//! An import replaces settings, but must not thereby remove the messages that were there before it.

use crate::{Result, RetentionChange, Settings, SettingsChange, Topic};

/// `change`, but never keeping dead or finished messages for less time if the queue has some.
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
    }
    Ok(change)
}

/// `change`, but never retaining less than `topic` does.
pub fn sparing_events(change: RetentionChange, topic: &Topic) -> Result<RetentionChange> {
    let new = change.applied_to(topic.retention)?;
    let present = topic.retention;
    Ok(change
        .retain_for(new.retain_for.max(present.retain_for))
        .retain_bytes(new.retain_bytes.max(present.retain_bytes))
        .drop_unread(new.drop_unread && present.drop_unread))
}
