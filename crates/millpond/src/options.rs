//! The options for opening a broker.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::{Caps, Policy, check};
use millpond_log::disk::{Disk, OsDisk};

use crate::engine::stage::Clock;
use crate::{Durability, Result, RetentionChange, SettingsChange};

/// The size of a segment of the journal. It is small enough that the few segments kept in reserve
/// are no burden, and large enough that making and removing them costs little.
pub const SEGMENT_BYTES: usize = 16 << 20;

/// How to open a [`Broker`](crate::Broker). A server has its own configuration, so with a server's
/// URL only [`Options::token`], [`Options::ca_cert`] and [`Options::retry_for`] apply.
///
/// On PostgreSQL, the options that are given are stored in the database and apply to everybody who
/// uses it. The others keep their stored values. Durability is the database's own.
///
/// ```
/// use std::time::Duration;
/// use millpond::{Durability, Options, SettingsChange};
///
/// # #[tokio::main]
/// # async fn main() -> millpond::Result<()> {
/// # let dir = tempfile::tempdir().unwrap();
/// let broker = Options::new()
///     .durability(Durability::Async)
///     .defaults(SettingsChange::new().lease(Duration::from_secs(300)))
///     .allowed_queues(["emails", "images.*"])
///     .open(&dir)
///     .await?;
/// assert!(broker.send("emials", "hello").await.is_err());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) durability: Durability,
    pub(crate) policy: PolicyChange,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) segment_bytes: usize,
    pub(crate) clock: Clock,
    #[cfg(feature = "embedded")]
    pub(crate) quick_syncs: Option<Arc<crate::engine::embedded::QuickSyncs>>,
    pub(crate) is_server: bool,
    pub(crate) client: ClientOptions,
}

/// The options that apply to a directory or a database. On a database, an option that is not given
/// keeps its stored value.
#[derive(Clone, Debug, Default)]
pub struct PolicyChange {
    pub defaults: SettingsChange,
    /// The defaults for single queues, with the last one given first, so that it wins.
    pub queue_defaults: Vec<(String, SettingsChange)>,
    pub topic_defaults: RetentionChange,
    pub allowed_queues: Option<Vec<String>>,
    pub max_message_bytes: Option<usize>,
    pub max_queues: Option<usize>,
    pub max_topics: Option<usize>,
    pub max_groups: Option<usize>,
    pub max_schedules: Option<usize>,
    pub max_schema_versions: Option<usize>,
}

/// The options that apply to a server's URL.
#[derive(Clone)]
pub struct ClientOptions {
    pub retry_for: Duration,
    pub token: Option<String>,
    pub ca_cert: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            durability: Durability::Sync,
            policy: PolicyChange::default(),
            disk: Arc::new(OsDisk),
            segment_bytes: SEGMENT_BYTES,
            clock: Clock::default(),
            #[cfg(feature = "embedded")]
            quick_syncs: None,
            is_server: false,
            client: ClientOptions {
                retry_for: Duration::from_secs(30),
                token: None,
                ca_cert: None,
            },
        }
    }
}

impl Options {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how durable a write is when it is confirmed. By default, [`Durability::Sync`].
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// Sets the settings that new queues start with.
    pub fn defaults(mut self, defaults: SettingsChange) -> Self {
        self.policy.defaults = defaults;
        self
    }

    /// Sets the settings that one queue starts with, on top of [`Options::defaults`].
    pub fn queue_defaults(mut self, queue: &str, defaults: SettingsChange) -> Self {
        self.policy.queue_defaults.insert(0, (queue.into(), defaults));
        self
    }

    /// Sets the retention that new topics start with.
    pub fn topic_defaults(mut self, topic_defaults: RetentionChange) -> Self {
        self.policy.topic_defaults = topic_defaults;
        self
    }

    /// Allows creating and sending to only the queues and topics that match one of these names or
    /// globs (`*` and `?`).
    pub fn allowed_queues(mut self, globs: impl IntoIterator<Item: Into<String>>) -> Self {
        self.policy.allowed_queues = Some(globs.into_iter().map(Into::into).collect());
        self
    }

    /// Sets the largest body, in bytes: 1 MiB by default, and 64 MiB at most.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.policy.max_message_bytes = Some(bytes);
        self
    }

    /// Limits the number of queues: 100,000 by default.
    pub fn max_queues(mut self, most: usize) -> Self {
        self.policy.max_queues = Some(most);
        self
    }

    /// Limits the number of topics: 10,000 by default.
    pub fn max_topics(mut self, most: usize) -> Self {
        self.policy.max_topics = Some(most);
        self
    }

    /// Limits the number of groups of one topic: 1,000 by default.
    pub fn max_groups(mut self, most: usize) -> Self {
        self.policy.max_groups = Some(most);
        self
    }

    /// Limits the number of schedules: 100,000 by default.
    pub fn max_schedules(mut self, most: usize) -> Self {
        self.policy.max_schedules = Some(most);
        self
    }

    /// Limits the number of versions of all schemas together: 10,000 by default.
    pub fn max_schema_versions(mut self, most: usize) -> Self {
        self.policy.max_schema_versions = Some(most);
        self
    }

    /// Logs in to a server with this API token. A name and a password go in the URL instead.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.client.token = Some(token.into());
        self
    }

    /// Trusts the certificates in this PEM file for a server's `https://` URL, in place of the
    /// system's.
    pub fn ca_cert(mut self, file: impl Into<PathBuf>) -> Self {
        self.client.ca_cert = Some(file.into());
        self
    }

    /// Sets how long a send or a commit to a server is retried after its connection is lost, or
    /// while the server is down. It is stored once, however often it arrives. 30 s by default, and
    /// a minute at most.
    pub fn retry_for(mut self, length: Duration) -> Self {
        self.client.retry_for = length.min(check::IDEMPOTENCY_WINDOW / 2);
        self
    }
}

#[easy_ext::ext(OptionsInternals)]
pub impl Options {
    /// Leaves it to a server's runtime to begin the syncs that callers wait for, and to run the
    /// small, fast ones on its own thread.
    #[cfg(feature = "embedded")]
    fn quick_syncs(self, syncs: Arc<crate::engine::embedded::QuickSyncs>) -> Self {
        Self { quick_syncs: Some(syncs), ..self }
    }

    /// Marks the broker as millpond's own server. Workers keep running while a server restarts, so
    /// after a start, jobs whose leases have lapsed are briefly kept for their workers to settle.
    fn for_a_server(self) -> Self {
        Self { is_server: true, ..self }
    }

    /// Replaces the disk and the size of a segment.
    #[cfg(feature = "simulation")]
    fn disk(self, disk: Arc<dyn Disk>, segment_bytes: usize) -> Self {
        Self { disk, segment_bytes, ..self }
    }

    /// Replaces the clock. A database still uses its own clock.
    #[cfg(feature = "simulation")]
    fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }
}

/// Leaves out the access token, which is secret.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("durability", &self.durability)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}

impl PolicyChange {
    /// Returns the policy that these options give when applied to the built-in defaults.
    pub fn over_defaults(&self) -> Result<Policy> {
        let allowed = self.allowed_queues.as_deref();
        let size = self.max_message_bytes.unwrap_or(check::DEFAULT_MESSAGE_BYTES);
        let mut policy =
            Policy::new(&self.defaults, &self.queue_defaults, &self.topic_defaults, allowed, size)?;
        let Caps { queues, topics, groups, schedules, schema_versions } = &mut policy.caps;
        for (cap, given) in [
            (queues, self.max_queues),
            (topics, self.max_topics),
            (groups, self.max_groups),
            (schedules, self.max_schedules),
            (schema_versions, self.max_schema_versions),
        ] {
            *cap = given.unwrap_or(*cap);
        }
        Ok(policy)
    }
}
