//! The values that settings are made of: limits and rates.

use std::time::Duration;

/// An upper bound, or none. A plain value converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit<T> {
    /// At most this.
    Finite(T),
    /// No bound: `"none"`, `"forever"` or -1 in JSON.
    Unlimited,
}

impl<T> Limit<T> {
    /// The bound, if there is one.
    pub fn finite(self) -> Option<T> {
        match self {
            Self::Finite(bound) => Some(bound),
            Self::Unlimited => None,
        }
    }
}

impl<T> From<T> for Limit<T> {
    fn from(bound: T) -> Self {
        Self::Finite(bound)
    }
}

/// No stretch of time of length `per` has more than `limit` deliveries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rate {
    /// The most deliveries.
    pub limit: u64,
    /// The length of the stretch.
    pub per: Duration,
}

impl Rate {
    /// At most `limit` deliveries in any `per`.
    pub fn new(limit: u64, per: Duration) -> Self {
        Self { limit, per }
    }
}
