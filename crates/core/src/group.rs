//! A topic's consumer groups: their positions, and what they do with messages that fail.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::check::{self, MAX_NAME_BYTES};
use crate::fields::with_fields;
use crate::internal::*;
use crate::json::values::{Attempts, Span, present};
use crate::{Backoff, Limit, Result};

/// The headers that are added to a topic's message when it moves to a dead-letter queue.
pub const DEAD_LETTER_HEADERS: [&str; 4] = ["x-topic", "x-group", "x-offset", "x-error"];

/// The suffix of a default dead-letter queue's name.
pub const DEAD_LETTER_ENDING: &str = ".dead";

with_fields! {
    GroupFields,
    /// A reader of a topic, which any number of workers can share.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Group {
        /// The group's name.
        pub name: String,
        /// The lowest offset that the group has not acked.
        pub cursor: u64,
        /// How many of the topic's messages are at or after the cursor.
        pub lag: u64,
        /// How many messages the group has missed in all, because they were no longer retained.
        #[serde(default)]
        pub skipped: u64,
        /// How many messages from the cursor on are past `retain_for`, and kept because the group
        /// has not acked them.
        #[serde(default)]
        pub overdue: u64,
        /// The message at the cursor, if an attempt at that message has failed.
        #[serde(default)]
        pub stuck: Option<Stuck>,
        /// What the group does with a message that fails.
        #[serde(flatten)]
        #[cfg_attr(feature = "openapi", schema(value_type = GroupChange))]
        pub settings: GroupSettings,
    }
}

with_fields! {
    StuckFields,
    /// A message that has failed, and keeps its group's cursor where it is.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Stuck {
        /// The message's offset in the topic.
        pub offset: u64,
        /// How many attempts at the message have begun.
        pub attempt: u32,
        /// Why the last attempt failed.
        pub error: String,
    }
}

/// What a group does with a message that fails.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "SettingsJson", into = "GroupChange")]
#[non_exhaustive]
pub struct GroupSettings {
    /// A message goes to the dead-letter queue once this many attempts have failed. Unlimited by
    /// default.
    pub max_attempts: Limit<u32>,
    /// The wait before a retry. The first retry waits `min`, which is 0 by default. Later ones wait
    /// twice as long each time, from 100 ms at least up to `max`, which is 3 s by default.
    pub backoff: Backoff,
    /// The queue in which a message that is given up becomes a job. `TOPIC.GROUP.dead` by default.
    pub dead_letter_queue: String,
}

#[easy_ext::ext(GroupSettingsInternals)]
pub impl GroupSettings {
    /// Returns whether these are the settings that a new group of this name would have.
    fn are_default(&self, topic: &str, group: &str) -> bool {
        *self == Retries::default().shown(topic, group)
    }
}

/// The parts of [`GroupSettings`] to change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = GroupSettings))]
#[serde(default, deny_unknown_fields, expecting = "a group's settings")]
#[must_use]
pub struct GroupChange {
    /// A message goes to the dead-letter queue once this many attempts have failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) max_attempts: Option<Attempts>,
    /// The wait before a retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) backoff: Option<BackoffChange>,
    /// The queue in which a message that is given up becomes a job. Null is `TOPIC.GROUP.dead`.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub(crate) dead_letter_queue: Option<Option<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = GroupBackoff))]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"min":"1s","max":"1m"}"#)]
pub(crate) struct BackoffChange {
    pub min: Option<Span>,
    pub max: Option<Span>,
}

impl GroupChange {
    /// Returns a change that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`GroupSettings::max_attempts`].
    pub fn max_attempts(self, max_attempts: impl Into<Limit<u32>>) -> Self {
        Self { max_attempts: Some(Attempts(max_attempts.into())), ..self }
    }

    /// Sets [`GroupSettings::backoff`]. If both are zero, every retry is immediate.
    pub fn backoff(self, min: Duration, max: Duration) -> Self {
        Self { backoff: Some(BackoffChange { min: Some(Span(min)), max: Some(Span(max)) }), ..self }
    }

    /// Sets [`GroupSettings::dead_letter_queue`].
    pub fn dead_letter_queue(self, queue: impl Into<String>) -> Self {
        Self { dead_letter_queue: Some(Some(queue.into())), ..self }
    }
}

#[easy_ext::ext(GroupChangeInternals)]
pub impl GroupChange {
    fn new_max_attempts(&self) -> Option<Limit<u32>> {
        self.max_attempts.map(|attempts| attempts.0)
    }

    /// Returns the backoff's new `min` and `max`, each if it changes.
    fn new_backoff(&self) -> [Option<Duration>; 2] {
        let backoff = self.backoff.unwrap_or_default();
        [backoff.min, backoff.max].map(|wait| wait.map(|wait| wait.0))
    }

    fn changes_queue(&self) -> bool {
        self.dead_letter_queue.is_some()
    }

    /// Returns the dead-letter queue that this change names, unless it is the group's default one.
    fn chosen_queue(&self, topic: &str, group: &str) -> Option<&str> {
        let named = self.dead_letter_queue.as_ref()?.as_deref();
        named.filter(|queue| *queue != default_dead_letter_queue(topic, group))
    }

    /// Runs the checks that do not depend on the group's current settings.
    fn check(&self) -> Result<()> {
        check::attempts(self.max_attempts.map(|attempts| attempts.0))?;
        match &self.dead_letter_queue {
            Some(Some(queue)) => check::name("`dead_letter_queue`", queue),
            _ => Ok(()),
        }
    }
}

/// A group's settings as they are stored. `dead_letter_queue` is `None` for the default queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Retries {
    pub max_attempts: Limit<u32>,
    pub backoff: Backoff,
    pub dead_letter_queue: Option<String>,
}

impl Default for Retries {
    fn default() -> Self {
        Self {
            max_attempts: Limit::Unlimited,
            backoff: Backoff { min: Duration::ZERO, max: Duration::from_secs(3) },
            dead_letter_queue: None,
        }
    }
}

impl Retries {
    pub fn changed(&self, change: &GroupChange, topic: &str, group: &str) -> Result<Self> {
        let given = change.backoff.unwrap_or_default();
        let min = given.min.map_or(self.backoff.min, |new| new.0);
        let max = given.max.map_or(self.backoff.max, |new| new.0);
        let backoff = Backoff { min, max };
        backoff.check()?;
        Ok(Self {
            max_attempts: change.max_attempts.map_or(self.max_attempts, |new| new.0),
            backoff,
            dead_letter_queue: match change.dead_letter_queue {
                Some(_) => change.chosen_queue(topic, group).map(Into::into),
                None => self.dead_letter_queue.clone(),
            },
        })
    }

    /// Returns the settings as users see them, with the default dead-letter queue named.
    pub fn shown(&self, topic: &str, group: &str) -> GroupSettings {
        let chosen = self.dead_letter_queue.clone();
        GroupSettings {
            max_attempts: self.max_attempts,
            backoff: self.backoff,
            dead_letter_queue: chosen.unwrap_or_else(|| default_dead_letter_queue(topic, group)),
        }
    }

    pub fn is_last(&self, attempt: u32) -> bool {
        Limit::Finite(attempt) >= self.max_attempts
    }

    /// Returns the wait after `attempt` has failed. It has no jitter, so that messages which failed
    /// together are retried together.
    pub fn wait_after(&self, attempt: u32) -> Duration {
        const LEAST_TO_DOUBLE: Duration = Duration::from_millis(50);
        let Backoff { min, max } = self.backoff;
        match attempt {
            0 | 1 => min,
            _ => min.max(LEAST_TO_DOUBLE).saturating_mul(1 << (attempt - 1).min(31)).min(max),
        }
    }
}

/// Returns `TOPIC.GROUP.dead`. The part before `.dead` is cut if the name would be too long.
fn default_dead_letter_queue(topic: &str, group: &str) -> String {
    let mut name = format!("{topic}.{group}");
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES - DEAD_LETTER_ENDING.len()));
    name + DEAD_LETTER_ENDING
}

impl From<GroupSettings> for GroupChange {
    fn from(settings: GroupSettings) -> Self {
        Self::new()
            .max_attempts(settings.max_attempts)
            .backoff(settings.backoff.min, settings.backoff.max)
            .dead_letter_queue(settings.dead_letter_queue)
    }
}

/// A group's settings in a server's reply. Unlike [`GroupChange`], it ignores unknown fields, which
/// a later release may send.
#[derive(Deserialize)]
struct SettingsJson {
    max_attempts: Option<Attempts>,
    backoff: Option<BackoffJson>,
    #[serde(default)]
    dead_letter_queue: String,
}

#[derive(Default, Deserialize)]
struct BackoffJson {
    min: Span,
    max: Span,
}

impl From<SettingsJson> for GroupSettings {
    fn from(json: SettingsJson) -> Self {
        let BackoffJson { min, max } = json.backoff.unwrap_or_default();
        Self {
            max_attempts: json.max_attempts.map_or(Limit::Unlimited, |attempts| attempts.0),
            backoff: Backoff { min: min.0, max: max.0 },
            dead_letter_queue: json.dead_letter_queue,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_backoff_is_nothing_at_first_and_a_few_seconds_at_most() {
        let wait = |attempt| Retries::default().wait_after(attempt).as_millis();
        assert_eq!([1, 2, 3, 6, 7, u32::MAX].map(wait), [0, 100, 200, 1600, 3000, 3000]);
    }
}
