//! The operator's rules for a whole broker: defaults, allowed queue names and limits.

use std::time::Duration;

use wildmatch::WildMatch;

use crate::check::{self, DEFAULT_MESSAGE_BYTES, MAX_BATCH_BYTES};
use crate::internal::*;
use crate::{
    Error, ErrorCode, Limit, NewMessage, Result, Retention, RetentionChange, Settings,
    SettingsChange,
};

#[derive(Clone, Debug)]
pub struct Policy {
    defaults: Settings,
    /// Defaults for single queues, by name.
    presets: Vec<(String, Settings)>,
    retention: Retention,
    allowed: Option<Vec<WildMatch>>,
    max_message_bytes: usize,
    pub caps: Caps,
}

/// The most queues, topics and other named objects that a broker can have. Each takes only a name
/// to create, so a client's bug could otherwise create any number.
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    pub queues: usize,
    pub topics: usize,
    /// The most groups of one topic.
    pub groups: usize,
    pub schedules: usize,
    /// The most versions of all schemas together.
    pub schema_versions: usize,
}

impl Default for Caps {
    fn default() -> Self {
        Self {
            queues: 100_000,
            topics: 10_000,
            groups: 1_000,
            schedules: 100_000,
            schema_versions: 10_000,
        }
    }
}

impl Caps {
    pub fn check(what: &str, count: usize, most: usize) -> Result<()> {
        if count > most {
            return Err(check::too_large(format!(
                "there can be at most {most} {what}; delete some, or raise `max_{what}`"
            )));
        }
        Ok(())
    }
}

impl Default for Policy {
    fn default() -> Self {
        let max_message_bytes = DEFAULT_MESSAGE_BYTES;
        Self {
            defaults: Settings::default(),
            presets: vec![],
            retention: Retention::default(),
            allowed: None,
            max_message_bytes,
            caps: Caps::default(),
        }
    }
}

impl Policy {
    pub fn new(
        defaults: &SettingsChange,
        presets: &[(String, SettingsChange)],
        retention: &RetentionChange,
        allowed: Option<&[String]>,
        max_message_bytes: usize,
    ) -> Result<Self> {
        if !(1..=MAX_BATCH_BYTES).contains(&max_message_bytes) {
            return Err(Error::invalid(format!(
                "`max_message_size` is {max_message_bytes} bytes; use 1 byte to 64 MiB"
            )));
        }
        let defaults = defaults.applied_to(&Settings::default());
        let defaults =
            defaults.map_err(|error| Error::invalid(format!("in `defaults`: {error}")))?;
        let presets =
            presets.iter().map(|(name, set)| Ok((name.clone(), set.applied_to(&defaults)?)));
        let presets = presets.collect::<Result<_>>()?;
        let allowed = allowed.map(|globs| globs.iter().map(|glob| WildMatch::new(glob)).collect());
        Ok(Self {
            defaults,
            presets,
            retention: retention.applied_to(Retention::default())?,
            allowed,
            max_message_bytes,
            caps: Caps::default(),
        })
    }

    /// Returns the settings that a queue of this name starts with.
    pub fn defaults_for(&self, queue: &str) -> &Settings {
        self.presets.iter().find(|(name, _)| name == queue).map_or(&self.defaults, |(_, set)| set)
    }

    /// Returns the retention that a new topic starts with.
    pub fn retention(&self) -> Retention {
        self.retention
    }

    /// Returns the lease that new queues get, which is also the default for a topic's groups.
    pub fn default_lease(&self) -> Limit<Duration> {
        self.defaults.lease
    }

    /// Refuses a name that matches nothing in `allowed_queues`, if that is set.
    pub fn allow(&self, queue: &str) -> Result<()> {
        match &self.allowed {
            Some(globs) if !globs.iter().any(|glob| glob.matches(queue)) => Err(Error::new(
                ErrorCode::QueueNotAllowed,
                format!("{queue:?} is not in `allowed_queues`; check the name, or add it there"),
            )),
            _ => Ok(()),
        }
    }

    pub fn max_message_bytes(&self) -> usize {
        self.max_message_bytes
    }

    pub fn check_size(&self, message: &NewMessage) -> Result<()> {
        Self::check_size_against(message, self.max_message_bytes)
    }

    pub fn check_size_against(message: &NewMessage, limit: usize) -> Result<()> {
        check::body_size(message.parts().body.len(), limit)
    }
}
