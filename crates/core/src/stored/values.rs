//! Durations and limits as stored JSON writes them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Limit;
use crate::time::millis;

/// A duration, as whole numbers with units: `1500ms`, or `1s 500ms`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Length(pub Duration);

/// A [`Length`], or `none` or `forever` for no limit.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LengthLimit(pub Limit<Duration>);

/// A number of attempts, or -1 for no limit.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(from = "i64", into = "i64")]
pub struct Attempts(pub Limit<u32>);

/// Converts a stored bound to a limit. Null stands for no limit.
pub fn limit<T>(bound: Option<T>) -> Limit<T> {
    bound.map_or(Limit::Unlimited, Limit::Finite)
}

impl TryFrom<String> for Length {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const UNITS: [(&str, u64); 5] =
            [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
        let read = |part: &str| {
            UNITS.iter().find_map(|(unit, size)| {
                part.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(*size)
            })
        };
        let total = text.split(' ').try_fold(0, |sum, part| read(part)?.checked_add(sum));
        let total = total.ok_or_else(|| format!("{text:?} is not a duration"))?;
        Ok(Self(Duration::from_millis(total)))
    }
}

impl From<Length> for String {
    fn from(Length(length): Length) -> Self {
        format!("{}ms", millis(length))
    }
}

impl TryFrom<String> for LengthLimit {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(Self(match &*text {
            "none" | "forever" => Limit::Unlimited,
            _ => Limit::Finite(Length::try_from(text)?.0),
        }))
    }
}

impl From<LengthLimit> for String {
    fn from(LengthLimit(limit): LengthLimit) -> Self {
        limit.finite().map_or_else(|| "none".into(), |length| Length(length).into())
    }
}

impl From<i64> for Attempts {
    fn from(number: i64) -> Self {
        Self(limit(number.try_into().ok()))
    }
}

impl From<Attempts> for i64 {
    fn from(Attempts(limit): Attempts) -> Self {
        limit.finite().map_or(-1, i64::from)
    }
}
