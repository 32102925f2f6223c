//! A queue's settings.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::json::values::{Attempts, Count, Keep, Length, Pairs, RateJson, Span, present};
use crate::time::{Friendly, millis};
use crate::{Backoff, Limit, Rate};
use crate::{Error, Result, SchemaName, check};

/// How a queue treats its messages. A change applies to those that it holds already.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The time to finish an attempt. 30 s by default.
    pub lease: Limit<Duration>,
    /// The longest that an attempt can last, however often it is extended. Unlimited by default.
    pub timeout: Limit<Duration>,
    /// A message is dead once this many attempts have failed. 20 by default.
    pub max_attempts: Limit<u32>,
    /// The wait before a retry. From 1 s to 1 h by default.
    pub backoff: Backoff,
    /// How long a chosen id is remembered after its message is finished. 10 minutes by default.
    /// Each remembered id takes as much memory as a waiting message.
    pub dedupe_window: Duration,
    /// How long done and canceled messages stay readable. 0 by default.
    pub keep_finished: Limit<Duration>,
    /// How long dead messages stay. For ever by default.
    pub keep_dead: Limit<Duration>,
    /// The most scheduled, ready and leased messages before sends are refused. Unlimited by default.
    pub max_messages: Limit<u64>,
    /// The most messages that are leased at once, over all workers. Unlimited by default.
    pub concurrency: Limit<u64>,
    /// How many of a key's unfinished messages can be delivered, from the first on. 1 by default,
    /// which keeps each key's messages in order.
    pub key_concurrency: Limit<u64>,
    /// The most deliveries in a stretch of time, over all workers. Unlimited by default.
    pub rate: Limit<Rate>,
    /// The same for each key. Unlimited by default.
    pub key_rate: Limit<Rate>,
    /// The schema that bodies must match: `name` for its latest version, or `name@2`.
    pub schema: Option<String>,
    /// Text pairs that millpond stores and never reads.
    pub labels: BTreeMap<String, String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(30).into(),
            timeout: Limit::Unlimited,
            max_attempts: 20.into(),
            backoff: Backoff { min: Duration::from_secs(1), max: Duration::from_hours(1) },
            dedupe_window: Duration::from_mins(10),
            keep_finished: Duration::ZERO.into(),
            keep_dead: Limit::Unlimited,
            max_messages: Limit::Unlimited,
            concurrency: Limit::Unlimited,
            key_concurrency: 1.into(),
            rate: Limit::Unlimited,
            key_rate: Limit::Unlimited,
            schema: None,
            labels: BTreeMap::new(),
        }
    }
}

#[easy_ext::ext(BackoffInternals)]
pub impl Backoff {
    /// The wait after this many attempts. Jitter keeps jobs that failed together from returning
    /// together, and stays within `min` and `max`.
    fn wait(self, attempts: u32, random: &mut fastrand::Rng) -> Duration {
        let (min, max) = (millis(self.min), millis(self.max));
        let doubled = min.max(1).saturating_mul(1 << attempts.saturating_sub(1).min(62)).min(max);
        let (low, high) = ((doubled - doubled / 8).max(min), (doubled + doubled / 2).min(max));
        Duration::from_millis(random.u64(low..=high))
    }
}

/// The settings to change. All others stay as they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Settings))]
#[serde(default, deny_unknown_fields, expecting = "queue settings")]
#[must_use]
pub struct SettingsChange {
    /// The time to finish an attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<Length>,
    /// The longest that an attempt can last, however often it is extended.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    timeout: Option<Option<Length>>,
    /// A message is dead once this many attempts have failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_attempts: Option<Attempts>,
    /// The wait before a retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    backoff: Option<BackoffChange>,
    /// How long a chosen id is remembered after its message is finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    dedupe_window: Option<Span>,
    /// How long done and canceled messages stay readable.
    #[serde(skip_serializing_if = "Option::is_none")]
    keep_finished: Option<Keep>,
    /// How long dead messages stay.
    #[serde(skip_serializing_if = "Option::is_none")]
    keep_dead: Option<Keep>,
    /// The most scheduled, ready and leased messages before sends are refused.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    max_messages: Option<Count>,
    /// The most messages that are leased at once, over all workers.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    concurrency: Option<Count>,
    /// How many of a key's unfinished messages can be delivered, from the first on.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    key_concurrency: Option<Count>,
    /// The most deliveries in a stretch of time, over all workers.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    rate: Option<RateJson>,
    /// The same for each key.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    key_rate: Option<RateJson>,
    /// The schema that bodies must match: `name`, or `name@2`; or null or "none".
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    schema: Option<Option<String>>,
    /// Text pairs that millpond stores and never reads. They replace the old ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Option<Pairs>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Backoff))]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"min":"1s","max":"1h"}"#)]
struct BackoffChange {
    min: Option<Span>,
    max: Option<Span>,
}

impl SettingsChange {
    /// No change.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`Settings::lease`].
    pub fn lease(self, lease: impl Into<Limit<Duration>>) -> Self {
        Self { lease: Some(Length(lease.into())), ..self }
    }

    /// Sets [`Settings::timeout`].
    pub fn timeout(self, timeout: impl Into<Limit<Duration>>) -> Self {
        Self { timeout: Some(timeout.into().finite().map(|length| Length(length.into()))), ..self }
    }

    /// Sets [`Settings::max_attempts`].
    pub fn max_attempts(self, max_attempts: impl Into<Limit<u32>>) -> Self {
        Self { max_attempts: Some(Attempts(max_attempts.into())), ..self }
    }

    /// Sets [`Settings::backoff`]. Two zeros retry at once.
    pub fn backoff(self, min: Duration, max: Duration) -> Self {
        Self { backoff: Some(BackoffChange { min: Some(Span(min)), max: Some(Span(max)) }), ..self }
    }

    /// Sets [`Settings::dedupe_window`].
    pub fn dedupe_window(self, window: Duration) -> Self {
        Self { dedupe_window: Some(Span(window)), ..self }
    }

    /// Sets [`Settings::keep_finished`].
    pub fn keep_finished(self, keep: impl Into<Limit<Duration>>) -> Self {
        Self { keep_finished: Some(Keep(keep.into())), ..self }
    }

    /// Sets [`Settings::keep_dead`].
    pub fn keep_dead(self, keep: impl Into<Limit<Duration>>) -> Self {
        Self { keep_dead: Some(Keep(keep.into())), ..self }
    }

    /// Sets [`Settings::max_messages`].
    pub fn max_messages(self, max_messages: impl Into<Limit<u64>>) -> Self {
        Self { max_messages: Some(Count(max_messages.into())), ..self }
    }

    /// Sets [`Settings::concurrency`].
    pub fn concurrency(self, concurrency: impl Into<Limit<u64>>) -> Self {
        Self { concurrency: Some(Count(concurrency.into())), ..self }
    }

    /// Sets [`Settings::key_concurrency`].
    pub fn key_concurrency(self, key_concurrency: impl Into<Limit<u64>>) -> Self {
        Self { key_concurrency: Some(Count(key_concurrency.into())), ..self }
    }

    /// Sets [`Settings::rate`].
    pub fn rate(self, rate: impl Into<Limit<Rate>>) -> Self {
        Self { rate: Some(RateJson(rate.into())), ..self }
    }

    /// Sets [`Settings::key_rate`].
    pub fn key_rate(self, key_rate: impl Into<Limit<Rate>>) -> Self {
        Self { key_rate: Some(RateJson(key_rate.into())), ..self }
    }

    /// Sets [`Settings::schema`].
    pub fn schema(self, schema: Option<&str>) -> Self {
        Self { schema: Some(schema.map(Into::into)), ..self }
    }

    /// Replaces [`Settings::labels`].
    pub fn labels(self, labels: BTreeMap<String, String>) -> Self {
        Self { labels: Some(Pairs(labels)), ..self }
    }

    fn over(&self, settings: &Settings) -> Settings {
        let (change, old) = (self.clone(), settings.clone());
        let backoff = change.backoff.unwrap_or_default();
        let timeout = change.timeout.map(|length| length.map_or(Limit::Unlimited, |new| new.0));
        Settings {
            lease: change.lease.map_or(old.lease, |new| new.0),
            timeout: timeout.unwrap_or(old.timeout),
            max_attempts: change.max_attempts.map_or(old.max_attempts, |new| new.0),
            backoff: Backoff {
                min: backoff.min.map_or(old.backoff.min, |new| new.0),
                max: backoff.max.map_or(old.backoff.max, |new| new.0),
            },
            dedupe_window: change.dedupe_window.map_or(old.dedupe_window, |new| new.0),
            keep_finished: change.keep_finished.map_or(old.keep_finished, |new| new.0),
            keep_dead: change.keep_dead.map_or(old.keep_dead, |new| new.0),
            max_messages: change.max_messages.map_or(old.max_messages, |new| new.0),
            concurrency: change.concurrency.map_or(old.concurrency, |new| new.0),
            key_concurrency: change.key_concurrency.map_or(old.key_concurrency, |new| new.0),
            rate: change.rate.map_or(old.rate, |new| new.0),
            key_rate: change.key_rate.map_or(old.key_rate, |new| new.0),
            schema: change.schema.unwrap_or(old.schema).filter(|name| !SchemaName::is_none(name)),
            labels: change.labels.map_or(old.labels, |new| new.0),
        }
    }
}

#[easy_ext::ext(SettingsChangeInternals)]
pub impl SettingsChange {
    /// `settings` with this change made, unless the change makes no sense. What it leaves alone is not
    /// checked, since an earlier release may have allowed more.
    fn applied_to(&self, settings: &Settings) -> Result<Settings> {
        let new = self.over(settings);
        check::positive("lease", self.lease.and(Some(new.lease)))?;
        check::positive("timeout", self.timeout.and(Some(new.timeout)))?;
        check::attempts(self.max_attempts.and(Some(new.max_attempts)))?;
        if let Some(Pairs(labels)) = &self.labels {
            check::pairs("label", labels)?;
        }
        for (name, count) in
            [("concurrency", self.concurrency), ("key_concurrency", self.key_concurrency)]
        {
            count.map(|Count(count)| check::concurrency(name, count)).transpose()?;
        }
        for (name, rate) in [("rate", self.rate), ("key_rate", self.key_rate)] {
            rate.map(|RateJson(rate)| check::rate(name, rate)).transpose()?;
        }
        self.schema.as_ref().and(new.schema.as_deref()).map(SchemaName::parse).transpose()?;
        if self.backoff.is_some() && new.backoff.min > new.backoff.max {
            let (min, max) = (Friendly(new.backoff.min), Friendly(new.backoff.max));
            return Err(Error::invalid(format!(
                "the backoff's `min` ({min}) is above its `max` ({max}); give both"
            )));
        }
        Ok(new)
    }
}

impl From<&Settings> for SettingsChange {
    fn from(settings: &Settings) -> Self {
        Self::new()
            .lease(settings.lease)
            .timeout(settings.timeout)
            .max_attempts(settings.max_attempts)
            .backoff(settings.backoff.min, settings.backoff.max)
            .dedupe_window(settings.dedupe_window)
            .keep_finished(settings.keep_finished)
            .keep_dead(settings.keep_dead)
            .max_messages(settings.max_messages)
            .concurrency(settings.concurrency)
            .key_concurrency(settings.key_concurrency)
            .rate(settings.rate)
            .key_rate(settings.key_rate)
            .schema(settings.schema.as_deref())
            .labels(settings.labels.clone())
    }
}

impl Serialize for Settings {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        SettingsChange::from(self).serialize(serializer)
    }
}

/// Passes over unknown settings and checks no limit, so that a client can read the queues of a later server.
impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde::de::Error;
        use serde_json::Value;
        static KNOWN: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| {
            let rate = Rate::new(1, Duration::ZERO).into();
            serde_json::json!(Settings { rate, key_rate: rate, ..Settings::default() })
        });

        let mut fields = serde_json::Map::deserialize(deserializer)?;
        fields.retain(|name, _| KNOWN.get(name).is_some());
        for (name, value) in fields.iter_mut().filter(|(name, _)| *name != "labels") {
            if let Value::Object(parts) = value {
                parts.retain(|part, _| KNOWN[name].get(part).is_some());
            }
        }
        Ok(SettingsChange::deserialize(fields).map_err(D::Error::custom)?.over(&Self::default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_backoff_doubles_within_its_bounds_for_about_eight_hours() {
        let (backoff, mut random) = (Settings::default().backoff, fastrand::Rng::with_seed(1));
        let waits: Vec<_> = (1..20).map(|attempts| backoff.wait(attempts, &mut random)).collect();
        assert!(waits[..12].is_sorted());
        assert!(waits.iter().all(|wait| (backoff.min..=backoff.max).contains(wait)));
        assert!((7.5..8.5).contains(&(waits.iter().sum::<Duration>().as_secs_f64() / 3600.0)));
        assert!(backoff.wait(u32::MAX, &mut random) > backoff.max / 2);
    }

    #[test]
    fn settings_survive_json_even_with_fields_from_a_later_release() {
        let change = r#"{"lease":"none","timeout":90,"max_attempts":-1,"backoff":{"max":"2s"},
                         "keep_finished":"forever","max_messages":5,"labels":{"a":"b"},
                         "rate":{"limit":9,"per":60},"key_rate":"2/s","schema":"order@2"}"#;
        let change: SettingsChange = serde_json::from_str(change).unwrap();
        let settings = change.applied_to(&Settings::default()).unwrap();
        assert_eq!(settings.timeout, Duration::from_secs(90).into());
        assert_eq!(settings.lease, Limit::Unlimited);
        assert_eq!(settings.rate, Rate::new(9, Duration::from_secs(60)).into());
        assert_eq!(settings.key_rate, Rate::new(2, Duration::from_secs(1)).into());

        let mut json = serde_json::json!(settings);
        json["colour"] = "blue".into();
        json["backoff"]["factor"] = 3.into();
        json["rate"]["burst"] = 5.into();
        assert_eq!(serde_json::from_value::<Settings>(json).unwrap(), settings);
    }

    #[test]
    fn only_what_changes_is_checked() {
        let old: Settings = serde_json::from_str(r#"{"concurrency":0,"max_attempts":0}"#).unwrap();
        let new = SettingsChange::new().max_messages(5).applied_to(&old).unwrap();
        assert_eq!((new.concurrency, new.max_messages), (0.into(), 5.into()));
        assert!(SettingsChange::new().concurrency(0).applied_to(&old).is_err());
    }

    #[test]
    fn keeping_none_is_not_taken_for_keeping_for_ever() {
        assert!(serde_json::from_str::<SettingsChange>(r#"{"keep_dead":"none"}"#).is_err());
    }
}
