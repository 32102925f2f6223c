//! A queue's row, which travels as JSON, and changes to the settings of topics and groups.

use std::convert::identity;

use millpond_core::internal::*;
use millpond_core::{
    Counts, Queue, Rate, Result, SettingField, SettingValue, Settings, SettingsChange,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{count, duration, limit, millis, stored, unreadable};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct QueueRow {
    id: i64,
    pub name: String,
    pub revision: i64,
    pub paused: bool,
    /// The other columns, by name. They hold the settings, even those of a later release.
    #[serde(flatten)]
    columns: Map<String, Value>,
    #[serde(default, skip_serializing)]
    counts: Counts,
}

impl QueueRow {
    pub fn into_queue(self) -> Result<Queue> {
        let settings = self.settings()?;
        Ok(QueueFields { name: self.name, settings, paused: self.paused, counts: self.counts }
            .build())
    }

    /// Returns false for the row that a missing queue would be created with.
    pub fn exists(&self) -> bool {
        self.revision != -1
    }

    pub fn change(&mut self, change: &SettingsChange) -> Result<()> {
        self.set_settings(change.applied_to(&self.settings()?)?);
        Ok(())
    }

    /// Writes each setting to the column of its name, with null for no limit. A backoff and a rate
    /// take two columns.
    pub fn set_settings(&mut self, mut settings: Settings) {
        for SettingField { name, value, .. } in settings.fields() {
            let mut set = |suffix: &str, value: Value| {
                self.columns.insert(format!("{name}{suffix}"), value);
            };
            match value {
                SettingValue::Duration(length) => set("", millis(*length).into()),
                SettingValue::DurationLimit(most) => set("", most.finite().map(millis).into()),
                SettingValue::AttemptLimit(most) => set("", most.finite().into()),
                SettingValue::CountLimit(most) => set("", most.finite().map(count).into()),
                SettingValue::RateLimit(rate) => {
                    set("_limit", rate.finite().map(|rate| count(rate.limit)).into());
                    set("_per", rate.finite().map(|rate| millis(rate.per)).into());
                }
                SettingValue::Backoff(wait) => {
                    set("_min", millis(wait.min).into());
                    set("_max", millis(wait.max).into());
                }
                SettingValue::Name(name) => set("", name.take().into()),
                SettingValue::Pairs(pairs) => set("", json!(pairs).to_string().into()),
            }
        }
    }

    /// Returns the columns that differ from those of `old`, as JSON. Writing only those keeps the
    /// columns that this release does not know.
    pub fn patch_over(&self, old: &Self) -> String {
        let mut patch = json!(self);
        let old = json!(old);
        let columns = patch.as_object_mut().expect("a row is an object");
        columns.retain(|name, value| old[name] != *value);
        patch.to_string()
    }

    pub fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        for SettingField { name, value, .. } in settings.fields() {
            let length = |suffix| self.column(name, suffix).map(duration);
            let bound = |suffix| self.column::<Option<i64>>(name, suffix);
            match value {
                SettingValue::Duration(value) => *value = length("")?,
                SettingValue::DurationLimit(most) => *most = limit(bound("")?, duration),
                SettingValue::AttemptLimit(most) => *most = limit(self.column(name, "")?, identity),
                SettingValue::CountLimit(most) => *most = limit(bound("")?, |most| most as u64),
                SettingValue::RateLimit(rate) => {
                    let given = bound("_limit")?.zip(bound("_per")?);
                    *rate = limit(given, |(most, per)| Rate::new(most as u64, duration(per)));
                }
                SettingValue::Backoff(wait) => {
                    wait.min = length("_min")?;
                    wait.max = length("_max")?;
                }
                SettingValue::Name(value) => *value = self.column(name, "")?,
                SettingValue::Pairs(pairs) => *pairs = stored(self.column(name, "")?)?,
            }
        }
        Ok(settings)
    }

    fn column<'a, T: Deserialize<'a>>(&'a self, name: &str, suffix: &str) -> Result<T> {
        let name = format!("{name}{suffix}");
        let value = self.columns.get(&name).ok_or_else(|| unreadable(format!("no `{name}`")))?;
        T::deserialize(value).map_err(unreadable)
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
