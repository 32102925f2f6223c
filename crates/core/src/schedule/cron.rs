//! Parses cron expressions, and finds the times that they name.

use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::tz::TimeZone;
use jiff::{RoundMode, Timestamp, TimestampRound, Unit};

use crate::check::{cut, quote};
use crate::{Error, Result};

const MAX_BYTES: usize = 1024;
const WEEKDAYS: [&str; 7] = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"];
/// The unit of each cron field, and the count after which the field starts again, from the last
/// field to the first.
const CYCLES: [(&str, u32); 6] = [
    ("weekdays", 7),
    ("months", 12),
    ("days", 31),
    ("hours", 24),
    ("minutes", 60),
    ("seconds", 60),
];

/// Returns the first `count` times of `expression` after `after`. When the clocks change, a fixed
/// time runs once, just after the gap if it is skipped. An expression with `*` or `/` in its time
/// of day keeps its interval.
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
    let parser = parser.dom_and_dow(needs_both_days(expression));
    let parser = parser.fixed_time_rule(FixedTimeRule::NoWildcard).build();
    let cron = parser.parse(expression);
    let cron = cron.map_err(|error| refuse(cut(&error.to_string()).trim_end_matches('.')))?;
    let whole = TimestampRound::new().smallest(Unit::Second).mode(RoundMode::Floor);
    let start = after.round(whole).unwrap_or(after).to_zoned_datetime(zone);
    let next = |last: &_| cron.find_next_occurrence(last, false).ok();
    let runs = std::iter::successors(Some(start), next).skip(1).take(count);
    Ok(runs.map(|run| run.timestamp()).collect())
}

/// Returns whether a run must match both the day of the month and the weekday. In a crontab either
/// is enough, unless one of them starts with `*`. A plain `*` matches every day anyway, so this is
/// true only for a step such as `*/2` beside a restricted field.
pub fn needs_both_days(expression: &str) -> bool {
    let Some(days) = day_fields(expression) else { return false };
    let is_open = |field: &&str| matches!(field.split(',').next(), Some("*" | "?"));
    days.iter().any(|field| field.starts_with("*/"))
        && !days.iter().any(is_open)
        // With a leading `+`, the parser already requires both fields.
        && !days[1].starts_with('+')
}

/// Rewrites an expression from version 1 of the formats or from ChronoQueue, so that it keeps its
/// times here. There, either day field may match even if one starts with `*/`.
pub fn with_either_day(expression: &str) -> String {
    if !needs_both_days(expression) {
        return expression.into();
    }
    let mut fields: Vec<_> = expression.split_whitespace().map(String::from).collect();
    for (from_end, range) in [(3, "1-31"), (1, "0-7")] {
        let at = fields.len() - from_end;
        if fields[at].starts_with("*/") {
            fields[at].replace_range(..1, range);
        }
    }
    fields.join(" ")
}

/// Refuses an expression that is well formed, but would not run when its author expects.
pub fn check_intent(expression: &str) -> Result<()> {
    let refuse = |fault: String| Err(Error::invalid(format!("{} {fault}", quote(expression))));
    for (field, (unit, cycle)) in expression.split_whitespace().rev().zip(CYCLES) {
        let mut steps = field.split(',').filter_map(|item| item.split_once('/')?.1.parse().ok());
        if let Some(step) = steps.find(|step: &u32| *step > cycle) {
            return refuse(format!(
                "has a step of {step} {unit}, but a step starts afresh after {cycle}; move it to the next \
                 larger field, as in \"0 */2 * * *\" for every two hours, or list the times in a calendar"
            ));
        }
    }
    let Some(["?", weekdays]) = day_fields(expression) else { return Ok(()) };
    // A number after `/` or `#` is a count, not a weekday.
    let days = weekdays.split(',').flat_map(|item| item.split(['/', '#']).take(1));
    let mut numbers = days.flat_map(|days| days.split(|c: char| !c.is_ascii_digit()));
    let Some(number) = numbers.find_map(|number| number.parse::<usize>().ok()) else {
        return Ok(());
    };
    let meaning = match number {
        0 => "is SUN in a crontab, but Quartz counts from 1".into(),
        1..=7 => format!(
            "is {} to Quartz and {} in a crontab",
            WEEKDAYS[number - 1],
            WEEKDAYS[number % 7]
        ),
        _ => "does not exist".into(),
    };
    refuse(format!(
        "has `?` beside the weekday {number}, which {meaning}; write the day's name, as in \
         \"? * MON-FRI\" or \"? * FRI#L\" for the last Friday"
    ))
}

/// Returns the expression's fields for the day of the month and the day of the week.
fn day_fields(expression: &str) -> Option<[&str; 2]> {
    let mut fields = expression.split_whitespace();
    let weekdays = fields.next_back()?;
    Some([fields.nth_back(1)?, weekdays])
}
