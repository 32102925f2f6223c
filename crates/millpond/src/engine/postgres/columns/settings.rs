//! A queue's row, which travels as JSON, and changes to the settings of topics and groups.

use millpond_core::internal::*;
use millpond_core::{Counts, Queue, Rate, Result, Settings, SettingsChange};
use serde::{Deserialize, Serialize};

use super::{count, duration, limit, millis, stored};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct QueueRow {
    id: i64,
    pub name: String,
    pub revision: i64,
    pub paused: bool,
    #[serde(flatten)]
    settings: SettingsRow,
    #[serde(default, skip_serializing)]
    counts: Counts,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct SettingsRow {
    lease: Option<i64>,
    timeout: Option<i64>,
    max_attempts: Option<u32>,
    backoff_min: i64,
    backoff_max: i64,
    dedupe_window: i64,
    keep_finished: Option<i64>,
    keep_dead: Option<i64>,
    max_messages: Option<i64>,
    concurrency: Option<i64>,
    key_concurrency: Option<i64>,
    rate_limit: Option<i64>,
    rate_per: Option<i64>,
    key_rate_limit: Option<i64>,
    key_rate_per: Option<i64>,
    schema: Option<String>,
    labels: String,
}

impl QueueRow {
    pub fn into_queue(self) -> Result<Queue> {
        let settings = self.settings()?;
        Ok(QueueFields { name: self.name, settings, paused: self.paused, counts: self.counts }
            .build())
    }

    pub fn take_settings_of(&mut self, other: &Self) {
        self.settings = other.settings.clone();
    }

    pub fn change(&mut self, change: &SettingsChange) -> Result<()> {
        let new = change.applied_to(&self.settings()?)?;
        let rate = new.rate.finite();
        let key_rate = new.key_rate.finite();
        self.settings = SettingsRow {
            lease: new.lease.finite().map(millis),
            timeout: new.timeout.finite().map(millis),
            max_attempts: new.max_attempts.finite(),
            backoff_min: millis(new.backoff.min),
            backoff_max: millis(new.backoff.max),
            dedupe_window: millis(new.dedupe_window),
            keep_finished: new.keep_finished.finite().map(millis),
            keep_dead: new.keep_dead.finite().map(millis),
            max_messages: new.max_messages.finite().map(count),
            concurrency: new.concurrency.finite().map(count),
            key_concurrency: new.key_concurrency.finite().map(count),
            rate_limit: rate.map(|rate| count(rate.limit)),
            rate_per: rate.map(|rate| millis(rate.per)),
            key_rate_limit: key_rate.map(|rate| count(rate.limit)),
            key_rate_per: key_rate.map(|rate| millis(rate.per)),
            schema: new.schema,
            labels: serde_json::json!(new.labels).to_string(),
        };
        Ok(())
    }

    /// Returns the columns that differ from those of `old`, as JSON. Writing only those keeps the
    /// columns that this release does not know.
    pub fn patch_over(&self, old: &Self) -> String {
        let mut patch = serde_json::json!(self);
        let old = serde_json::json!(old);
        let columns = patch.as_object_mut().expect("a row is an object");
        columns.retain(|name, value| old[name] != *value);
        patch.to_string()
    }

    pub fn settings(&self) -> Result<Settings> {
        let row = &self.settings;
        let count = |bound: Option<i64>| limit(bound, |bound| bound as u64);
        let rate = |most: Option<i64>, per: Option<i64>| {
            limit(most.zip(per), |(most, per)| Rate::new(most as u64, duration(per)))
        };
        let mut settings = Settings::default();
        settings.lease = limit(row.lease, duration);
        settings.timeout = limit(row.timeout, duration);
        settings.max_attempts = limit(row.max_attempts, |attempts| attempts);
        settings.backoff =
            BackoffFields { min: duration(row.backoff_min), max: duration(row.backoff_max) }
                .build();
        settings.dedupe_window = duration(row.dedupe_window);
        settings.keep_finished = limit(row.keep_finished, duration);
        settings.keep_dead = limit(row.keep_dead, duration);
        settings.max_messages = count(row.max_messages);
        settings.concurrency = count(row.concurrency);
        settings.key_concurrency = count(row.key_concurrency);
        settings.rate = rate(row.rate_limit, row.rate_per);
        settings.key_rate = rate(row.key_rate_limit, row.key_rate_per);
        settings.schema = row.schema.clone();
        settings.labels = stored(&row.labels)?;
        Ok(settings)
    }
}

/// Checks a change of retention, and returns `[retain_for, retain_bytes]` and `drop_unread`. `None`
/// leaves a setting as it is, and -1 removes a limit.
pub fn retention_change(
    change: &millpond_core::RetentionChange,
) -> Result<([Option<i64>; 2], Option<bool>)> {
    change.applied_to(millpond_core::Retention::default())?;
    let (age, bytes, drop_unread) = change.parts();
    let bytes = bytes.map(|bytes| bytes.finite().map_or(-1, count));
    Ok(([super::overriding(age), bytes], drop_unread))
}

/// Returns a group's new `[max_attempts, backoff min, backoff max]` and dead-letter queue. `None`
/// leaves a setting as it is, -1 removes the limit on attempts, and an empty name selects the
/// default queue.
pub fn group_change<'a>(
    change: &'a millpond_core::GroupChange,
    topic: &str,
    group: &str,
) -> ([Option<i64>; 3], Option<&'a str>) {
    let attempts = change.new_max_attempts().map(|most| most.finite().map_or(-1, i64::from));
    let [min, max] = change.new_backoff().map(|wait| wait.map(millis));
    let queue =
        change.changes_queue().then(|| change.chosen_queue(topic, group).unwrap_or_default());
    ([attempts, min, max], queue)
}
