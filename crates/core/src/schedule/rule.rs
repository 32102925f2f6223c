//! One rule of a calendar, and the days and times that it names.

use std::str::FromStr;

use jiff::ToSpan;
use jiff::civil::{Date, DateTime, Time};
use serde::Deserialize;

use super::business_days::BusinessDays;
use super::days::{Days, Kind, Month};
use super::words::{FromWords, Many, Parsed, from_words};
use crate::check::quote;

/// How many years ahead a rule's days are searched. The rarest day, a fifth Monday of February,
/// comes within 40 years.
const HORIZON_YEARS: i16 = 50;
const MAX_OFFSET: i16 = 365;
const MAX_DAYS: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a rule such as {"every":"day","at":"09:00"}"#)]
pub struct Rule {
    every: Parsed<Period>,
    #[serde(default)]
    on: Many<Days>,
    #[serde(default, rename = "in")]
    months: Many<Month>,
    #[serde(default)]
    at: Many<Time>,
    from: Option<Parsed<Bound>>,
    until: Option<Parsed<Bound>>,
    /// Whether a date that is not a business day moves to the next business day or the previous.
    roll: Option<Parsed<Roll>>,
    /// How many business days later each run is, or earlier if negative.
    #[serde(default)]
    offset: i16,
}

/// A rule's `every`, such as `2 weeks`.
#[derive(Clone, Copy)]
pub struct Period {
    count: u16,
    unit: Unit,
}

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Day(Kind),
    Week,
    Month,
    Year,
}

/// A date, with or without a time of day.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bound(pub Date, pub Option<Time>);

/// The direction in which a date moves to a business day: 1 is forward, and -1 is back.
#[derive(Clone, Copy)]
pub struct Roll(i16);

impl Rule {
    /// Sorts the rule's times of day, and refuses a rule that is incomplete or over the limits.
    pub fn prepare(&mut self) -> Result<(), &'static str> {
        self.at.0.sort();
        self.at.0.dedup();
        if self.at.0.is_empty() {
            self.at.0.push(Time::midnight());
        }
        let Period { count, unit } = self.every.0;
        let lacks_month = self.months.0.is_empty() && !self.on.0.iter().all(|on| on.has_month());
        Err(match unit {
            Unit::Week | Unit::Month | Unit::Year if self.on.0.is_empty() => {
                "say `on` which days, as in \"mon\", 15, \"last fri\" or \"dec 25\""
            }
            Unit::Year if lacks_month => "say in which month, as in \"on\":\"dec 25\"",
            _ if count > 1 && self.from.is_none() => "give the date to count `from`",
            _ if self.offset.unsigned_abs() > MAX_OFFSET as u16 => "use an `offset` of -365 to 365",
            _ if self.on.0.len() > MAX_DAYS => "give `on` 64 days at most",
            _ => return Ok(()),
        })
    }

    /// Returns whether the rule matches any day, past or future.
    pub fn ever_runs(&self, today: Date, business_days: &BusinessDays) -> bool {
        let starts = [today, today.saturating_sub(HORIZON_YEARS.years())];
        starts.into_iter().any(|start| self.days(start, business_days).next().is_some())
    }

    pub fn runs_on(&self, date: Date, business_days: &BusinessDays) -> bool {
        self.days_within(date, date, business_days).next().is_some()
    }

    /// Returns the rule's days from `start` on, in order. A day can appear more than once.
    pub fn days(&self, start: Date, business_days: &BusinessDays) -> impl Iterator<Item = Date> {
        let start = self.from.as_ref().map_or(start, |from| from.0.0.max(start));
        self.days_within(start, start.saturating_add(HORIZON_YEARS.years()), business_days)
    }

    fn days_within(
        &self,
        start: Date,
        end: Date,
        business_days: &BusinessDays,
    ) -> impl Iterator<Item = Date> {
        let from = self.from.as_ref().map_or(start, |from| from.0.0);
        let until = self.until.as_ref().map_or(end, |until| until.0.0.min(end));
        let start = start.max(from);
        // `offset` and `roll` can move a day from outside the range into it, so the search covers a
        // wider range.
        let moves = self.offset != 0 || self.roll.is_some();
        let unmoved = |date, margin| {
            moves.then(|| business_days.add(date, margin - self.offset)).flatten().unwrap_or(date)
        };
        let last = unmoved(until, 2);
        let days = unmoved(start, -2).series(1.day()).take_while(move |date| *date <= last);
        let days = days.filter(move |date| self.names(*date, from, business_days));
        let mut add_offset = business_days.adder(self.offset);
        days.map_while(move |date| {
            let rolled = self.roll.as_ref().map(|roll| business_days.nearest(date, roll.0.0));
            add_offset(rolled.unwrap_or(Some(date))?)
        })
        .filter(move |date| (start..=until).contains(date))
    }

    /// Returns the rule's times on `date`, which is one of its days.
    pub fn times(&self, date: Date) -> impl Iterator<Item = DateTime> {
        let bound = |bound: &Option<Parsed<Bound>>, whole_day| {
            bound
                .as_ref()
                .map(|Parsed(Bound(date, time))| date.to_datetime(time.unwrap_or(whole_day)))
        };
        let from = bound(&self.from, Time::MIN).unwrap_or(DateTime::MIN);
        let until = bound(&self.until, Time::MAX).unwrap_or(DateTime::MAX);
        let times = self.at.0.iter().map(move |time| date.to_datetime(*time));
        times.filter(move |time| (from..=until).contains(time))
    }

    /// Returns whether the rule matches `date`, before `roll` and `offset` are applied.
    fn names(&self, date: Date, from: Date, business_days: &BusinessDays) -> bool {
        let contain = |days: &Days| days.contain(date, &|date| business_days.contain(date));
        let Period { count, unit } = self.every.0;
        let is_of_kind = match unit {
            Unit::Day(kind) => contain(&Days::Kind { kind, nth: None, month: None }),
            _ => true,
        };
        is_of_kind
            && (count == 1 || (unit.number(date) - unit.number(from)) % i64::from(count) == 0)
            && (self.months.0.is_empty() || self.months.0.contains(&Month(date.month())))
            && (self.on.0.is_empty() || self.on.0.iter().any(contain))
    }
}

impl Unit {
    /// Returns the serial number of the day, week, month or year that `date` is in. Weeks begin on
    /// Monday.
    fn number(self, date: Date) -> i64 {
        let days = || date.duration_since(Date::constant(2001, 1, 1)).as_hours() / 24;
        match self {
            Self::Day(_) => days(),
            Self::Week => days().div_euclid(7),
            Self::Month => i64::from(date.year()) * 12 + i64::from(date.month()),
            Self::Year => date.year().into(),
        }
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let counted = lower.split_once(' ').and_then(|(n, unit)| Some((n.parse().ok()?, unit)));
        let (count, unit) = counted.unwrap_or((1, &lower));
        let unit = match (count, unit.trim().trim_end_matches('s')) {
            (1.., "day") => Unit::Day(Kind::Day),
            (1.., "week") => Unit::Week,
            (1.., "month") => Unit::Month,
            (1.., "year") => Unit::Year,
            (1, "weekday") => Unit::Day(Kind::Weekday),
            (1, "business day") => Unit::Day(Kind::BusinessDay),
            (1, name) if let Some(day) = super::days::weekday(name) => Unit::Day(Kind::Named(day)),
            _ => {
                return Err(format!(
                    "{} is not a period; use \"day\", \"weekday\", \"business day\", \"monday\", \
                     \"week\", \"month\" or \"year\", or a count as in \"2 weeks\"",
                    quote(text)
                ));
            }
        };
        Ok(Self { count, unit })
    }
}

impl FromStr for Bound {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (date, time) =
            text.trim().split_once(['T', 't', ' ']).filter(|(_, time)| time.contains(':')).unzip();
        Ok(Self(super::days::date(date.unwrap_or(text))?, time.map(time_of_day).transpose()?))
    }
}

impl FromStr for Roll {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match &*text.trim().to_lowercase() {
            "next" => Ok(Self(1)),
            "previous" => Ok(Self(-1)),
            _ => Err(format!("{} is not a way to roll; use \"next\" or \"previous\"", quote(text))),
        }
    }
}

pub fn time_of_day(text: &str) -> Result<Time, String> {
    let parts: Option<Vec<i8>> = text.trim().splitn(4, ':').map(|part| part.parse().ok()).collect();
    let time = match parts.as_deref() {
        Some(&[hour, minute]) => Time::new(hour, minute, 0, 0).ok(),
        Some(&[hour, minute, second]) => Time::new(hour, minute, second, 0).ok(),
        _ => None,
    };
    time.ok_or_else(|| {
        format!(
            "{} is not a time of day; write it like \"09:00\" or \"17:30:15\", with no offset",
            quote(text)
        )
    })
}

from_words! {
    Period: str::parse,
    Bound: str::parse,
    Roll: str::parse,
    Time: time_of_day,
}
