//! Calendars: rules, business days and exceptions. `docs/schedules.md` describes their JSON.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Weekday};
use jiff::tz::{AmbiguousOffset, TimeZone};
use serde::Deserialize;
use serde_json::Value;

use super::business_days::BusinessDays;
use super::days::{DaySet, Days};
use super::rule::{Bound, Rule};
use super::words::{Many, Parsed};
use crate::check::too_large;
use crate::json::explain;
use crate::{Error, Result};

pub const MAX_BYTES: usize = 32 << 10;
const MAX_RULES: usize = 32;
/// The most recurring entries, such as `dec 25`, in `holidays` or in `skip`. The search for the
/// next run tests each of them against every date that it tries.
const MAX_RECURRING: usize = 64;
const MAX_MOVES: usize = 64;

pub struct Calendar {
    rules: Vec<Rule>,
    business_days: BusinessDays,
    skip: DaySet,
    moves: BTreeMap<Date, Bound>,
    extra: Vec<Bound>,
}

/// A calendar as its JSON gives it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[serde(expecting = r#"a calendar such as {"rules":[{"every":"day","at":"09:00"}]}"#)]
struct Fields {
    rules: Vec<Rule>,
    weekend: Option<Many<Weekday>>,
    holidays: Many<Days>,
    skip: Many<Days>,
    #[serde(rename = "move")]
    moves: BTreeMap<Parsed<Date>, Parsed<Bound>>,
    extra: Many<Bound>,
}

impl Calendar {
    pub fn parse(json: &str) -> Result<Self> {
        if json.len() > MAX_BYTES {
            return Err(too_large(format!("a calendar is {MAX_BYTES} bytes at most; split it")));
        }
        let refuse = |fault: String| Error::invalid(format!("in the calendar: {fault}"));
        let value: Value = serde_json::from_str(json)
            .map_err(|error| refuse(format!("it is not valid JSON: {error}")))?;
        if value.is_array() {
            return Err(refuse(r#"it is an array; write {"rules":[…]}"#.into()));
        }
        let mut fields: Fields = serde_path_to_error::deserialize(value).map_err(|error| {
            let path = Some(error.path().to_string()).filter(|path| path != ".");
            refuse(explain(path.as_deref(), &error.inner().to_string()))
        })?;
        for (index, rule) in fields.rules.iter_mut().enumerate() {
            rule.prepare().map_err(|fault| refuse(format!("`rules[{index}]`: {fault}")))?;
        }
        let holidays = DaySet::new(fields.holidays.0);
        let skip = DaySet::new(fields.skip.0);
        if fields.rules.len() > MAX_RULES || fields.moves.len() > MAX_MOVES {
            return Err(refuse(format!("give {MAX_RULES} rules and {MAX_MOVES} moves at most")));
        } else if holidays.recurring.len().max(skip.recurring.len()) > MAX_RECURRING {
            return Err(refuse(format!(
                "`holidays` and `skip` take {MAX_RECURRING} recurring days at most"
            )));
        } else if holidays.recurring.iter().any(|days| days.needs_business_days()) {
            return Err(refuse("`holidays` decide the business days, so cannot name them".into()));
        } else if fields.extra.0.iter().any(|Bound(_, time)| time.is_none()) {
            return Err(refuse("`extra` needs times of day, as in \"2027-01-31 09:00\"".into()));
        }
        let weekend = fields.weekend.map_or(vec![Weekday::Saturday, Weekday::Sunday], |own| own.0);
        Ok(Self {
            rules: fields.rules,
            business_days: BusinessDays::new(weekend, holidays),
            skip,
            moves: fields.moves.into_iter().map(|(from, to)| (from.0, to.0)).collect(),
            extra: fields.extra.0,
        })
    }

    /// Refuses a rule that never matches a day. The other rules' runs would hide that mistake.
    pub fn check_rules(&self, today: Date) -> Result<()> {
        let is_idle = |rule: &Rule| !rule.ever_runs(today, &self.business_days);
        self.rules.iter().position(is_idle).map_or(Ok(()), |index| {
            Err(Error::invalid(format!(
                "in the calendar: `rules[{index}]` would never run; check its days and months"
            )))
        })
    }

    /// Returns the first `count` runs after `after`.
    pub fn runs(&self, zone: &TimeZone, after: Timestamp, count: usize) -> Vec<Timestamp> {
        let today = zone.to_datetime(after).date();
        // Start from yesterday: a time that is skipped when the clocks go forward runs at the end
        // of the gap, which can be on the next day.
        let start = today.yesterday().unwrap_or(today);
        let coming = |time| instant(zone, time).filter(|run| *run > after);
        let mut runs: BTreeSet<_> = self.exceptions(start).filter_map(coming).collect();
        for rule in &self.rules {
            let days = self.days(rule, start).filter(|date| !self.moves.contains_key(date));
            let mut latest = after;
            let own = days.flat_map(|date| rule.times(date)).filter_map(coming).filter(|run| {
                let is_new = *run > latest;
                latest = latest.max(*run);
                is_new
            });
            runs.extend(own.take(count));
        }
        runs.into_iter().take(count).collect()
    }

    fn days(&self, rule: &Rule, start: Date) -> impl Iterator<Item = Date> {
        let is_skipped = |date| self.skip.contain(date, &|date| self.business_days.contain(date));
        rule.days(start, &self.business_days).filter(move |date| !is_skipped(*date))
    }

    /// Returns the extra runs, and the moved runs that land on `start` or later.
    fn exceptions(&self, start: Date) -> impl Iterator<Item = DateTime> {
        let moves = self.moves.iter().filter(move |(_, to)| to.0 >= start);
        let moved = moves.flat_map(move |(&from, &Bound(date, time))| {
            let runs_then = move |rule: &&Rule| rule.runs_on(from, &self.business_days);
            let times = self.rules.iter().filter(runs_then).flat_map(move |rule| rule.times(from));
            times.map(move |old| date.to_datetime(time.unwrap_or(old.time())))
        });
        moved.chain(
            self.extra.iter().filter_map(|Bound(date, time)| Some(date.to_datetime((*time)?))),
        )
    }
}

/// Converts a local time to an instant. If a clock change repeats the time, this is its first
/// occurrence. If a clock change skips it, this is the end of the gap.
fn instant(zone: &TimeZone, time: DateTime) -> Option<Timestamp> {
    let ambiguous = zone.to_ambiguous_timestamp(time);
    let earlier = ambiguous.earlier().ok()?;
    match ambiguous.offset() {
        AmbiguousOffset::Gap { .. } => Some(zone.following(earlier).next()?.timestamp()),
        _ => Some(earlier),
    }
}
