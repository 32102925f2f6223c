//! How calendars name days: `15`, `mon`, `last fri`, `dec 25`, `4th thu of nov`, `easter-2`.

use std::cell::RefCell;
use std::str::FromStr;

use hashbrown::{HashMap, HashSet};
use jiff::ToSpan;
use jiff::civil::{Date, Weekday};

use crate::check::quote;

const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
#[rustfmt::skip]
const MONTHS: [&str; 12] = [
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
];
const ORDINALS: [&str; 5] = ["first", "second", "third", "fourth", "fifth"];

/// A set of days.
#[derive(Clone, Copy, PartialEq)]
pub enum Days {
    Date(Date),
    /// The day this many days after Western Easter Sunday.
    Easter(i16),
    /// The days of a kind, or the `nth` of them in a month, where -1 is the last.
    Kind {
        kind: Kind,
        nth: Option<i8>,
        month: Option<Month>,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Day,
    Named(Weekday),
    /// Monday to Friday.
    Weekday,
    BusinessDay,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Month(pub i8);

/// A calendar's `holidays` or `skip` list. Every rule asks about the same dates, so the answers for
/// recurring days are cached.
pub struct DaySet {
    dates: HashSet<Date>,
    pub recurring: Vec<Days>,
    /// For each date that has been tested, whether it is among the `recurring` days.
    known: RefCell<HashMap<Date, bool>>,
}

impl DaySet {
    pub fn new(mut all: Vec<Days>) -> Self {
        let date = |days: &Days| if let Days::Date(date) = days { Some(*date) } else { None };
        let dates = all.iter().filter_map(date).collect();
        all.retain(|days| date(days).is_none());
        Self { dates, recurring: all, known: RefCell::default() }
    }

    pub fn contain(&self, date: Date, is_business_day: &dyn Fn(Date) -> bool) -> bool {
        let recurs = || self.recurring.iter().any(|days| days.contain(date, is_business_day));
        self.dates.contains(&date)
            || (!self.recurring.is_empty()
                && *self.known.borrow_mut().entry(date).or_insert_with(recurs))
    }
}

impl Days {
    pub fn contain(self, date: Date, is_business_day: &dyn Fn(Date) -> bool) -> bool {
        let (kind, nth) = match self {
            Self::Date(only) => return date == only,
            Self::Easter(offset) => {
                let sunday = date.saturating_sub(offset.days());
                return matches!(sunday.month(), 3 | 4) && sunday == easter(sunday.year());
            }
            Self::Kind { month: Some(month), .. } if month.0 != date.month() => return false,
            Self::Kind { kind, nth, .. } => (kind, nth),
        };
        let is_of_kind = |date: Date| match kind {
            Kind::Day => true,
            Kind::Named(weekday) => date.weekday() == weekday,
            Kind::Weekday => date.weekday().to_monday_zero_offset() < 5,
            Kind::BusinessDay => is_business_day(date),
        };
        let count = |days: std::ops::RangeInclusive<i8>| match kind {
            Kind::Day => days.len(),
            Kind::Named(_) => days.len().div_ceil(7),
            _ => {
                let dates = days.flat_map(|day| Date::new(date.year(), date.month(), day));
                dates.filter(|date| is_of_kind(*date)).count()
            }
        };
        is_of_kind(date)
            && nth.is_none_or(|nth| {
                let days = if nth > 0 { 1..=date.day() } else { date.day()..=date.days_in_month() };
                count(days) == usize::from(nth.unsigned_abs())
            })
    }

    /// Returns whether these days are tied to a time of the year, and do not recur in every month.
    pub fn has_month(self) -> bool {
        !matches!(self, Self::Kind { month: None, .. })
    }

    pub fn needs_business_days(self) -> bool {
        matches!(self, Self::Kind { kind: Kind::BusinessDay, .. })
    }

    fn from_words(words: &[&str]) -> Option<Self> {
        // The month can stand first or last: "dec 25", "25 dec", "4th thu of nov".
        let (month, words) = match *words {
            [first, ref rest @ ..] if let Ok(month) = first.parse() => (Some(month), rest),
            [ref rest @ .., last] if let Ok(month) = last.parse() => (Some(month), rest),
            _ => (None, words),
        };
        let (nth, words) = match *words {
            [nth, "last", ref rest @ ..] => (Some(-ordinal(nth)?), rest),
            ["last", ref rest @ ..] => (Some(-1), rest),
            [nth, ref rest @ ..] if let Some(nth) = ordinal(nth) => (Some(nth), rest),
            _ => (None, words),
        };
        let kind = match *words {
            [] if nth.is_some() || month.is_some() => Kind::Day,
            ["day" | "days"] => Kind::Day,
            ["weekday" | "weekdays"] => Kind::Weekday,
            ["business", "day" | "days"] => Kind::BusinessDay,
            [name] => Kind::Named(weekday(name)?),
            _ => return None,
        };
        Some(Self::Kind { kind, nth, month })
    }
}

impl FromStr for Days {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let days = if let Ok(only) = date(&lower) {
            Some(Self::Date(only))
        } else if let Some(offset) = lower.strip_prefix("easter") {
            let offset = if offset.is_empty() { Ok(0) } else { offset.replace(' ', "").parse() };
            offset.ok().filter(|offset| (-365..=365).contains(offset)).map(Self::Easter)
        } else {
            let is_filler = |word: &&str| matches!(*word, "the" | "of" | "in" | "to");
            let words = lower.split_whitespace().filter(|word| !is_filler(word));
            Self::from_words(&words.take(8).collect::<Vec<_>>())
        };
        let days = days.ok_or_else(|| {
            format!(
                "{} is not a day; write it like 15, \"mon\", \"last fri\", \"1st business day\", \
                 \"dec 25\", \"4th thu of nov\", \"easter-2\" or \"2027-01-31\"",
                quote(text)
            )
        })?;
        let Self::Kind { kind, nth: Some(nth), month } = days else { return Ok(days) };
        let longest = month.map_or(31, |month| Date::constant(2000, month.0, 1).days_in_month());
        match if matches!(kind, Kind::Named(_)) { 5 } else { longest } {
            most if nth.abs() > most => Err(format!("there is no such day as {}", quote(text))),
            _ => Ok(days),
        }
    }
}

impl FromStr for Month {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let month = position(&MONTHS, text).map(|index| Self(index + 1));
        month.ok_or_else(|| format!("{} is not a month; write it like \"jan\"", quote(text)))
    }
}

pub fn weekday(text: &str) -> Option<Weekday> {
    let index = position(&WEEKDAYS, text).or_else(|| position(&WEEKDAYS, text.strip_suffix('s')?));
    Weekday::from_monday_zero_offset(index?).ok()
}

/// Parses a date. The year has to come first, since no other order means the same everywhere.
pub fn date(text: &str) -> Result<Date, String> {
    let parts: Vec<_> = text.trim().splitn(4, ['-', '/', '.']).collect();
    let date = || match parts[..] {
        [year, month, day] if year.len() == 4 => {
            Date::new(year.parse().ok()?, month.parse().ok()?, day.parse().ok()?).ok()
        }
        _ => None,
    };
    date().ok_or_else(|| format!("{} is not a date; write it like \"2027-01-31\"", quote(text)))
}

/// Returns the index of `text` in `names`. A name can be abbreviated to three letters or more.
fn position(names: &[&str], text: &str) -> Option<i8> {
    let text = text.trim().to_lowercase();
    names.iter().position(|name| text.len() >= 3 && name.starts_with(&text)).map(|at| at as i8)
}

fn ordinal(word: &str) -> Option<i8> {
    let spelled = ORDINALS.iter().position(|name| *name == word).map(|at| at as i8 + 1);
    let digits = ["st", "nd", "rd", "th"].iter().find_map(|end| word.strip_suffix(end));
    spelled.or_else(|| digits.unwrap_or(word).parse().ok()).filter(|nth| *nth > 0)
}

/// Returns Western Easter Sunday of `year`, by Gauss's method as Lichtenberg completed it.
fn easter(year: i16) -> Date {
    let number = i32::from(year);
    let century = i32::from(year) / 100;
    let solar = (3 * century + 3) / 4;
    let golden = number % 19;
    let epact = (19 * golden + 15 + solar - (8 * century + 13) / 25) % 30;
    let full_moon = 21 + epact - (epact + golden / 11) / 29;
    let first_sunday = 7 - (number + number / 4 + 2 - solar).rem_euclid(7);
    let day_of_march = full_moon + 7 - (full_moon - first_sunday) % 7;
    Date::constant(year, 3, 1).saturating_add((day_of_march - 1).days())
}
