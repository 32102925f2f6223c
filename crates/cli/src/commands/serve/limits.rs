//! Works out the server's limits from its configuration and from what the system allows.
//!
//! Connections get three quarters of the limit on open files, and topics a quarter. That way a
//! flood of clients cannot use up the descriptors that the journal needs for its next file, and a
//! flood of topics cannot use up those that the operator needs to connect.

use std::num::NonZeroUsize;
use std::time::Duration;

use millpond_core::Caps;
use millpond_core::check::DEFAULT_MESSAGE_BYTES;
use millpond_server::{Limits, MOST_SURPLUS};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::{Config, Text};
use crate::failure::Failure;

/// Returns the limits on the server's clients, or an error if a setting is out of range.
pub fn of_server(config: &Config) -> Result<Limits, Failure> {
    let default = Limits::default();
    let count = |given: &Option<Text<NonZeroUsize>>| given.as_ref().map(|given| given.0.get());
    let room = (open_files() / 4 * 3).saturating_sub(MOST_SURPLUS).max(8);
    let bytes = config
        .max_bytes_in_flight
        .as_ref()
        .map(|size| size.0.as_u64().try_into().unwrap_or(usize::MAX));
    let timeout =
        config.slow_client_timeout.as_ref().map_or(default.slow_client_timeout, |span| span.0);
    if !(Duration::from_millis(100)..=Duration::from_hours(24)).contains(&timeout) {
        return Err(Failure::Usage(
            "`slow_client_timeout` is out of range; use 100ms to 24h".into(),
        ));
    }
    let largest = config
        .max_message_size
        .as_ref()
        .map_or(DEFAULT_MESSAGE_BYTES as u64, |size| size.0.as_u64());
    if bytes.is_some_and(|bytes| (bytes as u64) < 2 * largest.max(1 << 20)) {
        let fault =
            "`max_bytes_in_flight` is too small; use twice `max_message_size`, and 2MiB at least";
        return Err(Failure::Usage(fault.into()));
    }
    Ok(Limits {
        connections: fit_to_open_files(
            "connections",
            count(&config.max_connections),
            default.connections,
            room,
        ),
        waiting_receivers: count(&config.max_waiting_receivers)
            .unwrap_or(default.waiting_receivers),
        bytes_in_flight: bytes.unwrap_or(default.bytes_in_flight),
        slow_client_timeout: timeout,
        queues_in_metrics: count(&config.max_queues_in_metrics)
            .unwrap_or(default.queues_in_metrics),
    })
}

/// Returns the limit on topics. Only a directory needs open files for its topics.
pub fn max_topics(config: &Config) -> Option<usize> {
    let given = config.max_topics.as_ref().map(|most| most.0);
    if config.postgres.is_some() || config.is_memory() {
        return given;
    }
    Some(fit_to_open_files("topics", given, Caps::default().topics, open_files() / 4))
}

/// Returns the given or default limit, cut down to `room`. It warns if that cuts a given limit, or
/// leaves less than a twentieth of the default.
fn fit_to_open_files(what: &str, given: Option<usize>, default: usize, room: usize) -> usize {
    if room < given.unwrap_or(default / 20) {
        tracing::warn!(
            "taking at most {room} {what}, to stay within the limit on open files; raise `ulimit -n`"
        );
    }
    given.unwrap_or(default).min(room)
}

/// Raises the limit on open files, which is usually 1,024, as far as is allowed, and returns it.
fn open_files() -> usize {
    /// The highest soft limit that macOS accepts, although it reports no hard limit.
    const OPEN_MAX: u64 = 10_240;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = maximum.or(current.map(|files| files.max(OPEN_MAX)));
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current, maximum }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
    getrlimit(Resource::Nofile)
        .current
        .and_then(|files| files.try_into().ok())
        .unwrap_or(usize::MAX)
}
