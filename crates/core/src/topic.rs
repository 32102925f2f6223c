//! What calls on topics take and return.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::fields::with_fields;
use crate::json::values::{Keep, Size, Switch, present};
use crate::{Error, ErrorCode, Group, Limit, Result};

with_fields! {
    RetentionFields,
    /// How long a topic keeps its messages.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(from = "RetentionJson", into = "RetentionJson")]
    #[non_exhaustive]
    pub struct Retention {
        /// The age up to which messages are kept. 7 days by default.
        pub retain_for: Limit<Duration>,
        /// How many bytes of the newest messages are kept on disk. Unlimited by default. Older
        /// messages are dropped whether they were read or not.
        pub retain_bytes: Limit<u64>,
        /// Whether `retain_for` also drops messages that some group has not acked. False by
        /// default.
        pub drop_unread: bool,
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            retain_for: Duration::from_hours(7 * 24).into(),
            retain_bytes: Limit::Unlimited,
            drop_unread: false,
        }
    }
}

#[easy_ext::ext(RetentionInternals)]
pub impl Retention {
    /// Returns `drop_unread` for a topic stored in format version 1, which had no such setting and
    /// dropped old messages even if unread. Only a topic with a non-default `retain_for` still
    /// does.
    fn drop_unread_of_version_1(retain_for: Limit<Duration>) -> bool {
        retain_for != Duration::from_hours(7 * 24).into()
    }
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Retention))]
struct RetentionJson {
    retain_for: Keep,
    retain_bytes: Size,
    #[serde(default)]
    drop_unread: bool,
}

impl From<RetentionJson> for Retention {
    fn from(json: RetentionJson) -> Self {
        Self {
            retain_for: json.retain_for.0,
            retain_bytes: json.retain_bytes.0,
            drop_unread: json.drop_unread,
        }
    }
}

impl From<Retention> for RetentionJson {
    fn from(retention: Retention) -> Self {
        Self {
            retain_for: Keep(retention.retain_for),
            retain_bytes: Size(retention.retain_bytes),
            drop_unread: retention.drop_unread,
        }
    }
}

/// The parts of a [`Retention`] to change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields, expecting = "a topic's retention")]
#[must_use]
pub struct RetentionChange {
    /// Keeps messages younger than this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) retain_for: Option<Keep>,
    /// Keeps the newest messages that cover this many bytes on disk.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub(crate) retain_bytes: Option<Size>,
    /// Lets `retain_for` also drop messages that some group has not acked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) drop_unread: Option<Switch>,
}

impl RetentionChange {
    /// Returns a change that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`Retention::retain_for`].
    pub fn retain_for(self, age: impl Into<Limit<Duration>>) -> Self {
        Self { retain_for: Some(Keep(age.into())), ..self }
    }

    /// Sets [`Retention::retain_bytes`].
    pub fn retain_bytes(self, bytes: impl Into<Limit<u64>>) -> Self {
        Self { retain_bytes: Some(Size(bytes.into())), ..self }
    }

    /// Sets [`Retention::drop_unread`].
    pub fn drop_unread(self, drop_unread: bool) -> Self {
        Self { drop_unread: Some(Switch(drop_unread)), ..self }
    }
}

#[easy_ext::ext(RetentionChangeInternals)]
pub impl RetentionChange {
    /// Returns the new `retain_for`, `retain_bytes` and `drop_unread`, each if it changes.
    fn parts(&self) -> (Option<Limit<Duration>>, Option<Limit<u64>>, Option<bool>) {
        let drop_unread = self.drop_unread.map(|switch| switch.0);
        (self.retain_for.map(|age| age.0), self.retain_bytes.map(|size| size.0), drop_unread)
    }

    /// Fills in `drop_unread` for a topic in an export of version 1, which leaves it out.
    fn upgraded(self) -> Self {
        match (self.drop_unread, self.retain_for) {
            (None, Some(age)) => self.drop_unread(Retention::drop_unread_of_version_1(age.0)),
            _ => self,
        }
    }

    fn applied_to(&self, old: Retention) -> Result<Retention> {
        let retain_for = self.retain_for.map_or(old.retain_for, |new| new.0);
        let retain_bytes = self.retain_bytes.map_or(old.retain_bytes, |new| new.0);
        // Refuse 0: a user may mean no limit by it, as in other systems, but it would drop every
        // message.
        if retain_for == Duration::ZERO.into() || retain_bytes == 0.into() {
            return Err(Error::invalid(
                "a retention of 0 would keep nothing; for no limit, set `retain_for` to \"forever\" \
                 or `retain_bytes` to \"none\"",
            ));
        }
        let drop_unread = self.drop_unread.map_or(old.drop_unread, |new| new.0);
        Ok(Retention { retain_for, retain_bytes, drop_unread })
    }
}

with_fields! {
    TopicFields,
    /// A topic, as it was when it was read.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Topic {
        /// The topic's name.
        pub name: String,
        /// How long the topic keeps its messages.
        #[serde(flatten)]
        #[cfg_attr(feature = "openapi", schema(value_type = RetentionJson))]
        pub retention: Retention,
        /// The offset of the oldest message.
        pub start_offset: u64,
        /// The offset that the next message gets.
        pub end_offset: u64,
        /// Why the topic takes no messages, if a write to it has failed. Only a restart clears
        /// this.
        #[serde(default)]
        pub fault: Option<String>,
        /// The topic's groups, sorted by name.
        pub groups: Vec<Group>,
    }
}

/// How to poll or read. By default: up to 256 messages, without waiting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Poll(PollParts);

/// The fields of a [`Poll`]. Users only get its setters, while millpond's crates read these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PollParts {
    /// The most messages to return.
    pub max: usize,
    /// How long to wait for the first message.
    pub wait: Duration,
    /// How long a group's messages are leased. By default, as long as a new queue's.
    pub lease: Option<Limit<Duration>>,
    /// Whether to create the topic or the group if it is missing. The native API does not carry
    /// this.
    pub creates: bool,
    /// Whether a poll that returns no messages still reports how many were skipped. HTTP does not
    /// carry this.
    pub reports_skipped_when_empty: bool,
}

impl Default for PollParts {
    fn default() -> Self {
        Self {
            max: 256,
            wait: Duration::ZERO,
            lease: None,
            creates: true,
            reports_skipped_when_empty: true,
        }
    }
}

impl Poll {
    /// Returns a request for up to 256 messages, without waiting.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns up to this many messages, from 1 to 10,000.
    pub fn max(self, max: usize) -> Self {
        Self(PollParts { max, ..self.0 })
    }

    /// Waits this long for a message, an hour at most, and returns as soon as there is one.
    pub fn wait(self, wait: Duration) -> Self {
        Self(PollParts { wait, ..self.0 })
    }

    /// Leases a group's messages for this long.
    pub fn lease(self, lease: impl Into<Limit<Duration>>) -> Self {
        Self(PollParts { lease: Some(lease.into()), ..self.0 })
    }
}

#[easy_ext::ext(PollInternals)]
pub impl Poll {
    fn from_parts(parts: PollParts) -> Self {
        Self(parts)
    }

    fn parts(&self) -> &PollParts {
        &self.0
    }

    fn parts_mut(&mut self) -> &mut PollParts {
        &mut self.0
    }

    fn into_parts(self) -> PollParts {
        self.0
    }

    /// Makes a poll of a missing group return nothing at once, and not create the group.
    fn if_it_exists(self) -> Self {
        Self(PollParts { creates: false, ..self.0 })
    }

    /// Reports skipped messages only along with a later message. A subscription needs this, since
    /// it can report them only in a message's header.
    fn skipped_only_with_messages(self) -> Self {
        Self(PollParts { reports_skipped_when_empty: false, ..self.0 })
    }
}

#[easy_ext::ext(TopicInternals)]
pub impl Topic {
    fn not_found(name: &str) -> Error {
        let message = format!("there is no topic {name:?}; a topic is created on first use");
        Error::new(ErrorCode::NotFound, message)
    }

    fn into_group(self, name: &str) -> Result<Group> {
        self.groups.into_iter().find(|group| group.name == name).ok_or_else(|| {
            let topic = self.name;
            let message =
                format!("topic {topic:?} has no group {name:?}; its first poll creates it");
            Error::new(ErrorCode::NotFound, message)
        })
    }
}
