//! The wait before a retry.

use std::time::Duration;

use crate::fields::with_fields;
use crate::time::{Friendly, millis};
use crate::{Error, Result};

with_fields! {
    BackoffFields,
    /// The wait before a retry starts at `min` and doubles up to `max`, with jitter.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct Backoff {
        /// The shortest wait.
        pub min: Duration,
        /// The longest wait.
        pub max: Duration,
    }
}

#[easy_ext::ext(BackoffInternals)]
pub impl Backoff {
    /// Refuses a backoff whose `min` is above its `max`.
    fn check(self) -> Result<()> {
        if self.min > self.max {
            return Err(Error::invalid(format!(
                "the backoff's `min` ({}) is above its `max` ({}); give both, with the shorter as `min`",
                Friendly(self.min),
                Friendly(self.max)
            )));
        }
        Ok(())
    }

    /// The wait after this many attempts. Jitter keeps jobs that failed together from returning
    /// together, and stays within `min` and `max`.
    fn wait(self, attempts: u32, random: &mut fastrand::Rng) -> Duration {
        let (min, max) = (millis(self.min), millis(self.max));
        let doubled = min.max(1).saturating_mul(1 << attempts.saturating_sub(1).min(62)).min(max);
        let (low, high) = ((doubled - doubled / 8).max(min), (doubled + doubled / 2).min(max));
        Duration::from_millis(random.u64(low..=high))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn the_default_backoff_doubles_within_its_bounds_for_about_eight_hours() {
        let (backoff, mut random) = (Settings::default().backoff, fastrand::Rng::with_seed(1));
        let waits: Vec<_> = (1..20).map(|attempts| backoff.wait(attempts, &mut random)).collect();
        assert!(waits[..12].is_sorted());
        assert!(waits.iter().all(|wait| (backoff.min..=backoff.max).contains(wait)));
        assert!((7.5..8.5).contains(&(waits.iter().sum::<Duration>().as_secs_f64() / 3600.0)));
        assert!(backoff.wait(u32::MAX, &mut random) > backoff.max / 2);
    }
}
