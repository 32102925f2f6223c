//! The options for opening a log and for polling it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::Durability;
use crate::disk::{Disk, OsDisk};

/// How to open a log. Options are not stored, so they can differ from one run to the next.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) segment_bytes: usize,
    pub(crate) durability: Durability,
    pub(crate) commit_interval: Duration,
    pub(crate) retain_bytes: Option<u64>,
    pub(crate) retain_for: Option<Duration>,
    pub(crate) disk: Arc<dyn Disk>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            segment_bytes: 256 << 20,
            durability: Durability::Async,
            commit_interval: Duration::from_micros(50),
            retain_bytes: None,
            retain_for: None,
            disk: Arc::new(OsDisk),
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("segment_bytes", &self.segment_bytes)
            .field("durability", &self.durability)
            .field("commit_interval", &self.commit_interval)
            .field("retain_bytes", &self.retain_bytes)
            .field("retain_for", &self.retain_for)
            .finish()
    }
}

impl Options {
    /// Returns the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the size that segment files grow to, from 4 KiB to 1 GiB. The default is 256 MiB. It is
    /// also the largest size of a payload or a batch, counting eight extra bytes for each payload.
    pub fn segment_bytes(self, segment_bytes: usize) -> Self {
        Self { segment_bytes, ..self }
    }

    /// Sets how safe a message is when its append returns. The default is [`Durability::Async`].
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// Sets how long a background sync waits for more writes. The default is 50 µs. An idle log
    /// does no work.
    pub fn commit_interval(self, commit_interval: Duration) -> Self {
        Self { commit_interval, ..self }
    }

    /// Removes a segment, read or not, once this many bytes follow it. By default all is kept.
    pub fn retain_bytes(self, bytes: u64) -> Self {
        Self { retain_bytes: Some(bytes), ..self }
    }

    /// Removes a segment, read or not, this long after it was filled. By default all is kept.
    pub fn retain_for(self, age: Duration) -> Self {
        Self { retain_for: Some(age), ..self }
    }

    /// Replaces the file system, for millpond's own tests.
    #[cfg(feature = "simulation")]
    pub fn disk(self, disk: Arc<dyn Disk>) -> Self {
        Self { disk, ..self }
    }
}

/// How to poll. By default: up to 256 messages, sleeping for up to 1 ms until there is one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Poll {
    pub(crate) max: usize,
    pub(crate) wait: Duration,
    pub(crate) spin: bool,
}

impl Default for Poll {
    fn default() -> Self {
        Self::new()
    }
}

impl Poll {
    /// Returns the defaults.
    pub const fn new() -> Self {
        Self { max: 256, wait: Duration::from_millis(1), spin: false }
    }

    /// Sets the most messages that a poll returns. 0 counts as 1.
    pub const fn max(self, max: usize) -> Self {
        Self { max, ..self }
    }

    /// Sets how long a poll waits for the first message. [`Duration::MAX`] means no limit.
    pub const fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Sets whether a poll waits by spinning, which takes a core and saves the microseconds of a
    /// wake-up. Otherwise the poll sleeps until the writer wakes it.
    pub const fn spin(self, spin: bool) -> Self {
        Self { spin, ..self }
    }
}
