//! Reads TLQ's environment variables, and turns them into settings for the queue `tlq`.

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use millpond::{Broker, ErrorCode, Limit, Result, SettingsChange};
use tracing::Level;

use super::QUEUE;

const LOCK_DURATION: &str = "TLQ_LOCK_DURATION";
const MAX_RETRIES: &str = "TLQ_MAX_RETRIES";
const DEFAULT_LOCK_SECONDS: u64 = 60;
const DEFAULT_BODY_BYTES: usize = 65_536;

/// The values of TLQ's environment variables. `TLQ_WORKER_INTERVAL` has no field: leases expire on
/// time here, so there is no periodic sweep for it to set.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub port: Option<u16>,
    pub log_level: Option<Level>,
    pub max_message_size: Option<usize>,
    lock_seconds: Option<u64>,
    max_retries: Option<u32>,
    /// The variables whose values are invalid. As in TLQ, their defaults apply.
    pub ignored: Vec<&'static str>,
}

impl Config {
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let mut reader = Reader { variable: &variable, ignored: Vec::new() };
        Self {
            port: reader.read("TLQ_PORT", |text| text.parse().ok()),
            log_level: reader.read("TLQ_LOG_LEVEL", |text| {
                text.to_lowercase().replace("warning", "warn").parse().ok()
            }),
            max_message_size: reader.read("TLQ_MAX_MESSAGE_SIZE", |text| {
                let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |n| (n, 1024));
                digits.parse::<NonZeroUsize>().ok()?.get().checked_mul(unit)
            }),
            lock_seconds: reader.read(LOCK_DURATION, |text| text.parse().ok().map(NonZeroU64::get)),
            max_retries: reader.read(MAX_RETRIES, |text| text.parse().ok()),
            ignored: reader.ignored,
        }
    }

    pub(super) fn max_body_bytes(&self) -> usize {
        self.max_message_size.unwrap_or(DEFAULT_BODY_BYTES)
    }

    /// Returns the settings that the queue `tlq` is created with.
    pub fn queue_defaults(&self) -> SettingsChange {
        let change = self.change(BTreeMap::new()).backoff(Duration::ZERO, Duration::ZERO);
        change.lease(self.lease()).max_attempts(self.max_attempts()).keep_last(0)
    }

    /// Updates the queue `tlq` to match the variables, if it exists from an earlier run.
    pub async fn apply(&self, broker: &Broker) -> Result<()> {
        let labels = match broker.queue(QUEUE).await {
            Ok(queue) => queue.settings.labels,
            Err(error) if error.code() == ErrorCode::NotFound => return Ok(()),
            Err(error) => return Err(error),
        };
        let change = self.change(labels);
        if change != SettingsChange::new() {
            broker.configure(QUEUE, change).await?;
        }
        Ok(())
    }

    /// Returns the change that applies the variables to a queue that has `old_labels`.
    ///
    /// A label records each setting that came from a variable. So unsetting the variable restores
    /// the default, while a setting that somebody chose by hand is left alone.
    fn change(&self, old_labels: BTreeMap<String, String>) -> SettingsChange {
        let mut labels = old_labels.clone();
        let mut is_or_was_set = |name: &str, value: Option<String>| {
            let was_set = labels.remove(name).is_some();
            if let Some(value) = value {
                labels.insert(name.into(), value);
            }
            was_set || labels.contains_key(name)
        };
        let mut change = SettingsChange::new();
        if is_or_was_set(LOCK_DURATION, self.lock_seconds.map(|seconds| seconds.to_string())) {
            change = change.lease(self.lease());
        }
        if is_or_was_set(MAX_RETRIES, self.max_retries.map(|retries| retries.to_string())) {
            change = change.max_attempts(self.max_attempts());
        }
        if labels == old_labels { change } else { change.labels(labels) }
    }

    fn lease(&self) -> Duration {
        Duration::from_secs(self.lock_seconds.unwrap_or(DEFAULT_LOCK_SECONDS))
    }

    fn max_attempts(&self) -> Limit<u32> {
        self.max_retries.map_or(Limit::Unlimited, |retries| retries.saturating_add(1).into())
    }
}

struct Reader<'a> {
    variable: &'a dyn Fn(&str) -> Option<String>,
    ignored: Vec<&'static str>,
}

impl Reader<'_> {
    fn read<T>(&mut self, name: &'static str, parse: fn(&str) -> Option<T>) -> Option<T> {
        let value = parse((self.variable)(name)?.trim());
        if value.is_none() {
            self.ignored.push(name);
        }
        value
    }
}
