//! The times of a schedule: a cron expression or a calendar, in a time zone.

use jiff::tz::{TimeZone, TimeZoneDatabase};

use super::calendar::Calendar;
use super::cron;
use crate::check::quote;
use crate::json::nearest;
use crate::text::without_bom;
use crate::{Error, Result, Timestamp};

const MAX_PREVIEW: usize = 1000;

/// The times at which a schedule runs. A timing is checked when it is used, not when it is built.
///
/// ```
/// # use millpond_core::Timing;
/// let timing = Timing::cron("30 9 * * MON-FRI").timezone("Europe/Berlin");
/// let runs = timing.runs_after("2027-01-01T12:00:00Z".parse()?, 1)?;
/// assert_eq!(runs, ["2027-01-04T08:30:00Z".parse()?]);
/// # Ok::<(), millpond_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timing {
    pub(crate) times: Times,
    pub(crate) timezone: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Times {
    Cron(String),
    /// A calendar's JSON. Valid JSON is normalized, so that equal calendars have equal text.
    Calendar(String),
}

impl Timing {
    /// Returns the timing of a cron expression, in UTC. The expression has five fields as in a
    /// crontab, or six with seconds first, or is a name such as `@hourly`.
    pub fn cron(expression: &str) -> Self {
        Self { times: Times::Cron(expression.trim().into()), timezone: "UTC".into() }
    }

    /// Returns the timing of a calendar in JSON, in UTC. An example is
    /// `{"rules":[{"every":"month","on":"last fri"}]}`.
    pub fn calendar(json: &str) -> Self {
        let json = without_bom(json);
        // Parsed JSON takes many times the memory of its text, so text is not parsed if it is too
        // long for a calendar even with indentation.
        let is_plausible = json.len() <= 8 * super::calendar::MAX_BYTES;
        let value =
            is_plausible.then(|| serde_json::from_str::<serde_json::Value>(json).ok()).flatten();
        let json = value.map_or_else(|| json.into(), |value| value.to_string());
        Self { times: Times::Calendar(json), timezone: "UTC".into() }
    }

    /// Sets the IANA time zone of the times, such as `Europe/Berlin`.
    pub fn timezone(self, timezone: &str) -> Self {
        Self { timezone: timezone.trim().into(), ..self }
    }

    /// Returns the cron expression, if this timing is one.
    pub fn as_cron(&self) -> Option<&str> {
        if let Times::Cron(expression) = &self.times { Some(expression) } else { None }
    }

    /// Returns the calendar's JSON, if this timing is a calendar.
    pub fn as_calendar(&self) -> Option<&str> {
        if let Times::Calendar(json) = &self.times { Some(json) } else { None }
    }

    /// Returns the name of the time zone.
    pub fn timezone_name(&self) -> &str {
        &self.timezone
    }

    /// Returns the first `count` times after `after`, or fewer if the timing ends. `count` is from
    /// 1 to 1,000. It fails if the timing is malformed, or has no such time.
    pub fn runs_after(&self, after: Timestamp, count: usize) -> Result<Vec<Timestamp>> {
        if !(1..=MAX_PREVIEW).contains(&count) {
            return Err(Error::invalid(format!("`count` is {count}; use 1 to {MAX_PREVIEW}")));
        }
        let runs = self.search(after, count, true)?;
        if runs.is_empty() {
            return Err(Error::invalid(format!(
                "the schedule would never run after {after}; check its days, months and dates"
            )));
        }
        Ok(runs)
    }

    /// Returns up to `count` times after `after`, and never fails. It is for a timing that was
    /// accepted earlier, and may have ended since.
    pub(super) fn following(&self, after: Timestamp, count: usize) -> Vec<Timestamp> {
        self.search(after, count, false).unwrap_or_default()
    }

    /// Finds up to `count` times after `after`. With `is_new`, it also refuses likely mistakes,
    /// which a stored timing is allowed to have.
    fn search(&self, after: Timestamp, count: usize, is_new: bool) -> Result<Vec<Timestamp>> {
        let zone = zone(&self.timezone)?;
        let after = after.to_jiff();
        let runs = match &self.times {
            Times::Cron(expression) => {
                let runs = cron::runs(expression, zone, after, count)?;
                if is_new {
                    cron::check_intent(expression)?;
                }
                runs
            }
            Times::Calendar(json) => {
                let calendar = Calendar::parse(json)?;
                if is_new {
                    calendar.check_rules(zone.to_datetime(after).date())?;
                }
                calendar.runs(&zone, after, count)
            }
        };
        Ok(runs.into_iter().map(Timestamp::from_jiff).collect())
    }
}

#[easy_ext::ext(TimingInternals)]
pub impl Timing {
    /// Refuses a timing that is malformed, but not one that has ended.
    fn check(&self) -> Result<()> {
        self.search(Timestamp::default(), 0, false).map(drop)
    }

    /// Returns whether this is a cron expression whose day of the month and weekday must both
    /// match. Version 1 of the stored and export formats took either, so later ones flag such
    /// expressions.
    fn needs_both_days(&self) -> bool {
        self.as_cron().is_some_and(cron::needs_both_days)
    }

    /// Converts a cron expression from version 1 of the formats or from ChronoQueue, so that it
    /// keeps its times. There, either day field may match even if one starts with `*/`.
    fn with_either_day(self) -> Self {
        let Times::Cron(expression) = &self.times else { return self };
        Self { times: Times::Cron(cron::with_either_day(expression)), ..self }
    }

    /// Formats `time` as a local time in this timing's zone.
    fn local(&self, time: Timestamp) -> String {
        let zone = zone(&self.timezone).unwrap_or(TimeZone::UTC);
        time.to_jiff().to_zoned_datetime(zone).strftime("%a %F %T %:z").to_string()
    }
}

/// Looks up a time zone. The zones' rules are built in, so that every server of a release agrees on
/// them.
fn zone(name: &str) -> Result<TimeZone> {
    let zones = TimeZoneDatabase::bundled();
    zones.get(name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        let names: Vec<_> = zones.available().map(|name| name.as_str().to_owned()).collect();
        let city = format!("/{}", name.to_lowercase().replace(' ', "_"));
        let by_city = names.iter().map(|s| &**s).find(|s| s.to_lowercase().ends_with(&city));
        let meant = by_city.or_else(|| nearest(name, names.iter().map(|s| &**s)));
        let meant = meant.unwrap_or("Europe/Berlin");
        Error::invalid(format!(
            "{} is not a time zone; use an IANA name such as {meant:?}",
            quote(name)
        ))
    })
}
