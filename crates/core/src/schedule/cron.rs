//! Cron expressions.

use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::tz::TimeZone;
use jiff::{RoundMode, Timestamp, TimestampRound, Unit};

use crate::check::{cut, quote};
use crate::{Error, Result};

const MAX_BYTES: usize = 1024;

/// When clocks change, a fixed time runs once, and just after the gap if it is missing. An
/// expression with `*` or `/` in its time keeps its pace.
pub fn runs(
    expression: &str,
    zone: TimeZone,
    after: Timestamp,
    count: usize,
) -> Result<Vec<Timestamp>> {
    let refuse = |fault: &str| {
        Error::invalid(format!(
            "{} is not a cron expression ({fault}); write minute, hour, day, month and weekday, \
             as in \"30 9 * * MON-FRI\", with seconds first if you like, or \"@hourly\"",
            quote(expression)
        ))
    };
    if expression.len() > MAX_BYTES {
        return Err(refuse("it is over 1024 bytes"));
    }
    let parser = CronParser::builder().year(Year::Disallowed).sloppy_ranges(true);
    let parser = parser.fixed_time_rule(FixedTimeRule::NoWildcard).build();
    let cron = parser.parse(expression);
    let cron = cron.map_err(|error| refuse(cut(&error.to_string()).trim_end_matches('.')))?;
    let whole = TimestampRound::new().smallest(Unit::Second).mode(RoundMode::Floor);
    let start = after.round(whole).unwrap_or(after).to_zoned_datetime(zone);
    let next = |last: &_| cron.find_next_occurrence(last, false).ok();
    let runs = std::iter::successors(Some(start), next).skip(1).take(count);
    Ok(runs.map(|run| run.timestamp()).collect())
}
