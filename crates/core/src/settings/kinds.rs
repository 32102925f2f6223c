//! The kinds of value that a setting can have: how each is read from JSON, checked and stored.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

use crate::json::values::{Attempts, Count, Keep, Length, Pairs, RateJson, Span, present};
use crate::{Backoff, Limit, Rate, SchemaName};

/// One of a queue's settings, as an engine stores it.
pub struct SettingField<'a> {
    /// The setting's name, which is also that of its column in PostgreSQL.
    pub name: &'static str,
    /// The number that identifies the setting in the journal on disk. It can never change, nor be
    /// given to another setting.
    pub tag: u8,
    pub value: SettingValue<'a>,
}

macro_rules! values {
    ($($variant:ident($type:ty),)*) => {
        /// The value of a setting, by its type.
        pub enum SettingValue<'a> {
            $($variant(&'a mut $type),)*
        }

        $(impl<'a> From<&'a mut $type> for SettingValue<'a> {
            fn from(value: &'a mut $type) -> Self {
                Self::$variant(value)
            }
        })*
    };
}

values! {
    Duration(Duration),
    DurationLimit(Limit<Duration>),
    AttemptLimit(Limit<u32>),
    CountLimit(Limit<u64>),
    RateLimit(Limit<Rate>),
    Backoff(Backoff),
    Name(Option<String>),
    Pairs(BTreeMap<String, String>),
}

/// A setting's type in JSON.
pub trait Kind: Sized + for<'de> Deserialize<'de> {
    type Value;
    /// Whether null is a value, such as no limit. Otherwise null leaves the setting as it is.
    const TAKES_NULL: bool;

    fn of(value: Self::Value) -> Self;
    fn apply(self, value: &mut Self::Value);

    /// Reads a field of a change. `None` leaves the setting as it is.
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Self>, D::Error> {
        if Self::TAKES_NULL { present(deserializer) } else { Option::deserialize(deserializer) }
    }
}

/// Implements [`Kind`] for types that only wrap their value.
macro_rules! wrappers {
    ($($json:ident($value:ty), takes_null: $takes_null:literal;)*) => {$(
        impl Kind for $json {
            type Value = $value;
            const TAKES_NULL: bool = $takes_null;

            fn of(value: $value) -> Self {
                Self(value)
            }

            fn apply(self, value: &mut $value) {
                *value = self.0;
            }
        }
    )*};
}

wrappers! {
    Span(Duration), takes_null: false;
    Length(Limit<Duration>), takes_null: false;
    Keep(Limit<Duration>), takes_null: false;
    Attempts(Limit<u32>), takes_null: false;
    Pairs(BTreeMap<String, String>), takes_null: false;
    Count(Limit<u64>), takes_null: true;
    RateJson(Limit<Rate>), takes_null: true;
}

/// A duration, or null for no limit.
impl Kind for Option<Length> {
    type Value = Limit<Duration>;
    const TAKES_NULL: bool = true;

    fn of(value: Self::Value) -> Self {
        value.finite().map(|length| Length(length.into()))
    }

    fn apply(self, value: &mut Self::Value) {
        *value = self.map_or(Limit::Unlimited, |length| length.0);
    }
}

/// A name, or null or `"none"` for none.
impl Kind for Option<String> {
    type Value = Self;
    const TAKES_NULL: bool = true;

    fn of(value: Self) -> Self {
        value
    }

    fn apply(self, value: &mut Self) {
        *value = self.filter(|name| !SchemaName::is_none(name));
    }
}

/// The ends of a backoff. One that is left out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Backoff))]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"min":"1s","max":"1h"}"#)]
pub struct BackoffChange {
    min: Option<Span>,
    max: Option<Span>,
}

impl BackoffChange {
    /// Returns the backoff of one message, which has no earlier one to take a missing end from.
    pub(crate) fn into_backoff(self) -> crate::Result<Backoff> {
        let both = self.min.zip(self.max).map(|(min, max)| Backoff { min: min.0, max: max.0 });
        both.ok_or_else(|| {
            crate::Error::invalid(
                r#"a message's `backoff` needs both ends: {"min":"1s","max":"1h"}"#,
            )
        })
    }
}

impl From<Backoff> for BackoffChange {
    fn from(backoff: Backoff) -> Self {
        Self::of(backoff)
    }
}

impl Kind for BackoffChange {
    type Value = Backoff;
    const TAKES_NULL: bool = false;

    fn of(Backoff { min, max }: Backoff) -> Self {
        Self { min: Some(Span(min)), max: Some(Span(max)) }
    }

    fn apply(self, value: &mut Backoff) {
        value.min = self.min.map_or(value.min, |new| new.0);
        value.max = self.max.map_or(value.max, |new| new.0);
    }
}

/// The checks that a row of the table can name. Each takes the setting's name and its new value.
pub mod checks {
    use super::*;
    use crate::internal::*;
    use crate::{Result, check};

    pub fn positive(name: &str, length: &Limit<Duration>) -> Result<()> {
        check::positive(name, Some(*length))
    }

    pub fn attempts(_: &str, most: &Limit<u32>) -> Result<()> {
        check::attempts(Some(*most))
    }

    pub fn concurrency(name: &str, most: &Limit<u64>) -> Result<()> {
        check::concurrency(name, *most)
    }

    pub fn rate(name: &str, rate: &Limit<Rate>) -> Result<()> {
        check::rate(name, *rate)
    }

    pub fn backoff(_: &str, backoff: &Backoff) -> Result<()> {
        backoff.check()
    }

    pub fn schema(_: &str, name: &Option<String>) -> Result<()> {
        name.as_deref().map_or(Ok(()), |name| SchemaName::parse(name).map(drop))
    }

    pub fn keep_last(_: &str, count: &Limit<u64>) -> Result<()> {
        if *count > Limit::Finite(check::MAX_BATCH as u64) {
            return Err(crate::Error::invalid(
                "`keep_last` takes a number from 0 to 10000; to keep more, set `keep_finished`",
            ));
        }
        Ok(())
    }

    pub fn queue(_: &str, name: &Option<String>) -> Result<()> {
        name.as_deref().map_or(Ok(()), check::queue)
    }

    pub fn labels(_: &str, labels: &BTreeMap<String, String>) -> Result<()> {
        check::pairs("label", labels)
    }
}
