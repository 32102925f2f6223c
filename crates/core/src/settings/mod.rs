//! A queue's settings, each declared once in the table below.
//!
//! A row gives the setting's name, its type, its type in JSON, its default, its tag in the journal
//! and, if it has one, the check of a new value. The structs, the setters, the JSON, the journal's
//! bytes and the columns of PostgreSQL all follow from it.

mod kinds;
mod table;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::json::values::{Attempts, Count, Keep, Length, Pairs, RateJson, Span};
use crate::{Backoff, Limit, Rate, Result, SchemaName};
pub(crate) use kinds::BackoffChange;
use kinds::{Kind, checks};
pub use kinds::{SettingField, SettingValue};
use table::{setter, settings};

/// The most bytes of a queue's jobs that `keep_last` keeps, with their stories.
pub const KEEP_LAST_BYTES: u64 = 16 << 20;
/// The longest that `keep_last` keeps a job.
pub const KEEP_LAST_FOR: Duration = Duration::from_hours(7 * 24);

settings! {
    /// The time to finish an attempt. 30 s by default.
    lease: Limit<Duration> as Length = Duration::from_secs(30).into(), tag 1, check positive;
    /// The longest that an attempt can last, however often it is extended. Unlimited by default.
    timeout: Limit<Duration> as Option<Length> = Limit::Unlimited, tag 2, check positive;
    /// A message is dead once this many attempts have failed. 20 by default.
    max_attempts: Limit<u32> as Attempts = 20.into(), tag 3, check attempts;
    /// The wait before a retry. From 1 s to 1 h by default.
    backoff: Backoff as BackoffChange =
        Backoff { min: Duration::from_secs(1), max: Duration::from_hours(1) }, tag 4, check backoff;
    /// How long a chosen id is remembered after its message is finished. 10 minutes by default.
    /// Each remembered id takes as much memory as a waiting message.
    dedupe_window: Duration as Span = Duration::from_mins(10), tag 5;
    /// How long done and canceled messages stay readable. 0 by default.
    keep_finished: Limit<Duration> as Keep = Duration::ZERO.into(), tag 6;
    /// How long dead messages stay. For ever by default.
    keep_dead: Limit<Duration> as Keep = Limit::Unlimited, tag 7;
    /// The most scheduled, ready and leased messages before sends are refused. Unlimited by
    /// default.
    max_messages: Limit<u64> as Count = Limit::Unlimited, tag 8;
    /// The most messages that are leased at once, over all workers. Unlimited by default.
    concurrency: Limit<u64> as Count = Limit::Unlimited, tag 9, check concurrency;
    /// How many of a key's unfinished messages can be delivered, from the first on. 1 by default,
    /// which keeps each key's messages in order.
    key_concurrency: Limit<u64> as Count = 1.into(), tag 10, check concurrency;
    /// The most deliveries in a stretch of time, over all workers. Unlimited by default.
    rate: Limit<Rate> as RateJson = Limit::Unlimited, tag 11, check rate;
    /// The most deliveries of one key's messages in a stretch of time. Unlimited by default.
    key_rate: Limit<Rate> as RateJson = Limit::Unlimited, tag 12, check rate;
    /// The schema that bodies must match: `name` for its latest version, or `name@2`. There is none
    /// by default, which JSON writes as null or "none".
    schema: Option<String> as Option<String> = None, tag 13, check schema;
    /// Text pairs that millpond stores and never reads. A change replaces them all.
    labels: BTreeMap<String, String> as Pairs = BTreeMap::new(), tag 14, check labels;
    /// How long a job with a result stays readable. A day by default.
    keep_results: Limit<Duration> as Keep = Duration::from_hours(24).into(), tag 15;
    /// So many of the latest done and canceled jobs stay readable, up to 16 MiB and a week. 1,000 by
    /// default, and 10,000 at most.
    keep_last: Limit<u64> as Count = 1000.into(), tag 16, check keep_last;
    /// The queue that a job moves to when it is out of attempts, or nacked as dead. There is none by
    /// default, which JSON writes as null or "none".
    dead_letter_queue: Option<String> as Option<String> = None, tag 17, check queue;
    /// How long a new message waits, unless it has its own `delay` or `deliver_at`. 0 by default.
    delay: Duration as Span = Duration::ZERO, tag 18;
    /// The `ttl` of a message that has none of its own. Unlimited by default.
    ttl: Limit<Duration> as Option<Length> = Limit::Unlimited, tag 19, check positive;
    /// How many of a key's messages go into the queue at a time, while the rest wait for those to be
    /// received. It makes keys take turns without limiting them. Unlimited by default.
    key_share: Limit<u64> as Count = Limit::Unlimited, tag 20, check concurrency;
}

impl SettingsChange {
    /// Returns the dead-letter queue that the change names, if any.
    pub(crate) fn new_dead_letter_queue(&self) -> Option<&str> {
        self.dead_letter_queue.as_ref()?.as_deref().filter(|name| !SchemaName::is_none(name))
    }
}

/// A change that is to be made only if a queue's settings are still as they were `seen`.
pub struct Amendment {
    pub seen: Settings,
    pub change: SettingsChange,
}

impl Serialize for Settings {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        SettingsChange::from(self).serialize(serializer)
    }
}

/// Ignores unknown settings and checks no limit, so that a client can read the queues of a server
/// from a later release.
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
        let change = SettingsChange::deserialize(fields).map_err(D::Error::custom)?;
        Ok(change.applied_unchecked(Self::default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
