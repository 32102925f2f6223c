//! Durations, and how people write them. They are exact to the millisecond.

use std::fmt;
use std::time::Duration;

use crate::check::quote;
use crate::{Error, Result};

/// The last moment that can be written as text, in milliseconds since the start of 1970.
pub(crate) const LATEST_MILLIS: u64 = 253_402_207_200_000;

/// The longest duration. Longer ones are cut to this, which keeps every duration printable and
/// every sum in range.
const LONGEST: Duration = Duration::from_secs(1000 * 365 * 86_400);

/// If the clock is set back by no more than this, millpond just waits for it to catch up. So the
/// clock's routine small corrections cause no work.
pub const WAITED_STEP: Duration = Duration::from_secs(1);

/// Returns `length` in milliseconds, rounded up so that a duration above zero stays above zero.
#[inline]
pub fn millis(length: Duration) -> u64 {
    let length = length.min(LONGEST);
    length.as_secs() * 1000 + u64::from(length.subsec_nanos().div_ceil(1_000_000))
}

/// Reads `"250ms"`, `"1h 30m"`, `"7d"` and the like, or a number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let trimmed = text.trim();
    let parsed = match trimmed.parse::<f64>() {
        Ok(seconds) => from_seconds(seconds),
        // "1M" could mean a minute or a month, so it is not lowercased, and is then refused.
        Err(_) if trimmed.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") => {
            from_span(trimmed)
        }
        Err(_) => from_span(&trimmed.to_lowercase()),
    };
    parsed.ok_or_else(|| not_a_duration(quote(text)))
}

/// Parses a duration as [`parse_duration`] does, but refuses a bare number that is plainly a Unix
/// time.
pub fn parse_delay(text: &str) -> Result<Duration> {
    text.trim().parse().map_or(Ok(()), check_bare_delay)?;
    parse_duration(text)
}

/// Refuses a delay of a billion seconds or more that has no unit. That is 31 years, so it is
/// probably a Unix time. A caller who means it can give a unit.
pub fn check_bare_delay(seconds: f64) -> Result<()> {
    if seconds.is_finite() && seconds >= 1e9 {
        return Err(Error::invalid(
            "the delay looks like a time since 1970, but a delay counts from now; give how long to \
             wait, such as \"90s\", or give the time as `deliver_at`",
        ));
    }
    Ok(())
}

pub(crate) fn from_seconds(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok().filter(|length| *length <= LONGEST)
}

fn from_span(text: &str) -> Option<Duration> {
    let span: jiff::Span = text.parse().ok()?;
    let length = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
    Duration::try_from(length).ok().filter(|length| *length <= LONGEST)
}

pub(crate) fn not_a_duration(shown: impl fmt::Display) -> Error {
    Error::invalid(format!(
        "{shown} is not a duration from 0 to 1000 years; write a number of seconds, or use \
         ms, s, m, h, d and w, as in \"250ms\" or \"1h 30m\""
    ))
}

/// Shows a duration as [`parse_duration`] reads it.
pub struct Friendly(pub Duration);

impl fmt::Display for Friendly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [(u64, &str); 5] =
            [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")];
        let mut left = millis(self.0);
        let mut gap = "";
        if left == 0 {
            return f.write_str("0s");
        }
        for (size, unit) in UNITS {
            if left >= size {
                write!(f, "{gap}{}{unit}", left / size)?;
                left %= size;
                gap = " ";
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Timestamp;

    #[test]
    fn durations_read_as_people_write_them() {
        let cases = [
            ("250ms", 250),
            ("30", 30_000),
            ("0.5", 500),
            (" 1h 30m ", 5_400_000),
            ("1H30m", 5_400_000),
            ("7d", 604_800_000),
            ("2 Minutes", 120_000),
            ("PT1M", 60_000),
        ];
        for (text, expected) in cases {
            assert_eq!(parse_duration(text).map(millis), Ok(expected), "{text}");
        }
        for text in ["", "-1", "-5s", "1 month", "1M", "NaN", "inf", "1e300", "soon", "5s ago"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn what_is_shown_reads_back() {
        for length in [0, 1, 999, 61_000, 90_061_001, millis(Duration::MAX)] {
            let length = Duration::from_millis(length);
            assert_eq!(parse_duration(&Friendly(length).to_string()), Ok(length));
        }
        for time in [0, 1_798_000_000_120, u64::MAX].map(Timestamp::from_unix_millis) {
            assert_eq!(time.to_string().parse(), Ok(time));
        }
    }
}
