//! A moment of wall-clock time, exact to the millisecond.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::check::quote;
use crate::time::{LATEST_MILLIS, millis};
use crate::{Error, Limit, Result};

/// A moment of wall-clock time, from 1970 to 9999. As text it is RFC 3339.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// Returns the moment this many milliseconds after the start of 1970.
    pub fn from_unix_millis(millis: u64) -> Self {
        Self(millis.min(LATEST_MILLIS))
    }

    /// Returns the milliseconds since the start of 1970.
    pub fn unix_millis(self) -> u64 {
        self.0
    }

    /// Returns the time from `earlier` to this moment, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub(crate) fn to_jiff(self) -> jiff::Timestamp {
        jiff::Timestamp::from_millisecond(self.0 as i64).unwrap_or(jiff::Timestamp::MAX)
    }

    pub(crate) fn from_jiff(time: jiff::Timestamp) -> Self {
        Self::from_unix_millis(time.as_millisecond().try_into().unwrap_or(0))
    }
}

#[easy_ext::ext(TimestampInternals)]
pub impl Timestamp {
    /// The deadline of something that never ends. It fits in the six bytes that a time is stored
    /// in.
    const NEVER: Self = Self((1 << 48) - 1);

    /// Returns the moment `length` later, or [`Self::NEVER`] if `length` is unlimited.
    fn after(self, length: Limit<Duration>) -> Self {
        length.finite().map_or(Self::NEVER, |length| self + length)
    }

    fn before(self, length: Duration) -> Self {
        Self(self.0.saturating_sub(millis(length)))
    }

    fn unless_never(self) -> Option<Timestamp> {
        (self != Self::NEVER).then_some(self)
    }

    fn to_bytes(self) -> [u8; 6] {
        let [a, b, c, d, e, f, ..] = self.0.to_le_bytes();
        [a, b, c, d, e, f]
    }

    fn from_bytes([a, b, c, d, e, f]: [u8; 6]) -> Self {
        Self(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
    }
}

impl std::ops::Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, length: Duration) -> Self {
        Self::from_unix_millis(self.0.saturating_add(millis(length)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
        Self::from_unix_millis(since_epoch.as_millis().try_into().unwrap_or(u64::MAX))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        UNIX_EPOCH + Duration::from_millis(time.0)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}", self.to_jiff())
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Timestamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().parse().map(Self::from_jiff).map_err(|_| {
            Error::invalid(format!(
                "{} is not a time; write RFC 3339 with an offset, such as \"2027-01-31T09:00:00Z\"",
                quote(text)
            ))
        })
    }
}
