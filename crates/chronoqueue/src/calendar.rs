//! Translates ChronoQueue's calendar schedules into millpond's calendars, which compute the run
//! times.

use std::ops::RangeInclusive;

use jiff::ToSpan;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{TimeZone, TimeZoneDatabase};
use millpond::{Timestamp, Timing};
use serde_json::{Map, Value, json};

use crate::proto::calendar_exception::ExceptionType;
use crate::proto::calendar_rule::Rule;
use crate::proto::monthly_rule::DayType;
use crate::proto::*;
use crate::refusal::{Answer, Refusal, required, variant};
use crate::time;

const WEEKDAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

/// An error in a calendar, and the index of the rule that caused it, if one did.
pub struct CalendarError(pub Refusal, pub Option<usize>);

impl From<Refusal> for CalendarError {
    fn from(refusal: Refusal) -> Self {
        Self(refusal, None)
    }
}

impl From<CalendarError> for Refusal {
    fn from(CalendarError(refusal, rule): CalendarError) -> Self {
        match rule {
            Some(index) => refusal.prefixed(&format!("`rules[{index}]`")),
            None => refusal,
        }
    }
}

/// Translates a calendar into a `Timing`. `timezone` applies if the calendar names none. Intervals
/// with no start count from `created_at`.
pub fn timing(
    calendar: &CalendarSchedule,
    timezone: &str,
    created_at: Timestamp,
) -> Result<Timing, CalendarError> {
    let name =
        [&*calendar.timezone, timezone].into_iter().find(|name| !name.is_empty()).unwrap_or("UTC");
    let zone = Zone::named(name)?;
    if calendar.rules.is_empty() {
        return Err(Refusal::invalid("a calendar needs at least one rule").into());
    }
    let business = calendar.business_calendar.as_ref();
    let rules = calendar.rules.iter().enumerate().map(|(index, given)| {
        rule(given, business, &zone, zone.local(created_at).date())
            .map_err(|refusal| CalendarError(refusal, Some(index)))
    });
    let mut json = exceptions(&calendar.exceptions, &zone)?;
    json["rules"] = rules.collect::<Result<_, _>>()?;
    if let Some(business) = business {
        let zone =
            if business.timezone.is_empty() { zone } else { Zone::named(&business.timezone)? };
        json["holidays"] =
            business.holidays.iter().map(|day| holiday(day, &zone)).collect::<Answer<_>>()?;
        if !business.weekend_days.is_empty() {
            json["weekend"] = weekdays("weekend_days", &business.weekend_days)?;
        }
    }
    Ok(Timing::calendar(&json.to_string()).timezone(name))
}

struct Zone(TimeZone);

impl Zone {
    fn named(name: &str) -> Answer<Self> {
        // Check the name through `Timing` first, since its error suggests the zone that was meant.
        Timing::cron("@daily").timezone(name).runs_after(Timestamp::default(), 1)?;
        let zone = TimeZoneDatabase::bundled().get(name.trim());
        zone.map(Self).map_err(|error| Refusal::invalid(error.to_string()))
    }

    fn local(&self, time: Timestamp) -> DateTime {
        self.0.to_datetime(
            jiff::Timestamp::from_millisecond(time::millis(time)).unwrap_or(jiff::Timestamp::MAX),
        )
    }

    fn read(&self, field: &str, given: Option<prost_types::Timestamp>) -> Answer<Option<DateTime>> {
        Ok(time::moment(field, given)?.map(|time| self.local(time)))
    }
}

/// Returns `number` if it is in `range`, or else an error that names `field`.
fn within(field: &str, number: i32, range: RangeInclusive<i32>) -> Answer<i32> {
    if !range.contains(&number) {
        return Err(Refusal::invalid(format!(
            "`{field}` is {number}; use {} to {}",
            range.start(),
            range.end()
        )));
    }
    Ok(number)
}

fn weekday(field: &str, number: i32) -> Answer<&'static str> {
    Ok(WEEKDAYS[within(field, number, 1..=7)? as usize - 1])
}

fn weekdays(field: &str, numbers: &[i32]) -> Answer<Value> {
    numbers.iter().map(|number| weekday(field, *number)).collect()
}

fn month(number: i32) -> Answer<&'static str> {
    Ok(MONTHS[within("month", number, 1..=12)? as usize - 1])
}

fn day_of_year(month_number: i32, day: i32) -> Answer<String> {
    Ok(format!("{} {}", month(month_number)?, within("day", day, 1..=31)?))
}

fn time_of_day(time: &TimeOfDay) -> Answer<String> {
    let hour = within("hour", time.hour, 0..=23)?;
    let minute = within("minute", time.minute, 0..=59)?;
    Ok(format!("{hour:02}:{minute:02}:{:02}", within("second", time.second, 0..=59)?))
}

fn datetime_text(time: DateTime) -> String {
    time.strftime("%F %T").to_string()
}

/// Translates one calendar rule into millpond's JSON for it.
fn rule(
    given: &CalendarRule,
    business: Option<&BusinessCalendar>,
    zone: &Zone,
    today: Date,
) -> Answer<Value> {
    let mut from = zone.read("valid_from", given.valid_from)?;
    let mut count = |field, interval, start: Option<DateTime>, unit: Unit| -> Answer<i32> {
        let interval = within(field, interval, 0..=10_000)?.max(1);
        let start = start.map(|start| start.date());
        let start =
            start.or_else(|| (interval > 1).then(|| from.map_or(today, |from| from.date())));
        from = start.map(|start| unit.first_run(start, interval, from)).or(from);
        Ok(interval)
    };
    let mut json = match required("rule", given.rule.as_ref())? {
        Rule::Daily(daily) => {
            let days = count(
                "day_interval",
                daily.day_interval,
                zone.read("start_date", daily.start_date)?,
                Unit::Day,
            )?;
            json!({"every": format!("{days} days"), "on": if daily.weekdays_only { "weekday" } else { "day" }})
        }
        Rule::Weekly(weekly) => {
            let weeks = count(
                "week_interval",
                weekly.week_interval,
                zone.read("start_week", weekly.start_week)?,
                Unit::Week,
            )?;
            let on = if weekly.days_of_week.is_empty() {
                "day".into()
            } else {
                weekdays("days_of_week", &weekly.days_of_week)?
            };
            json!({"every": format!("{weeks} weeks"), "on": on})
        }
        Rule::Monthly(monthly) => {
            let months: Value = monthly.months.iter().copied().map(month).collect::<Answer<_>>()?;
            json!({"every": "month", "on": day_of_month(monthly)?, "in": months})
        }
        Rule::Yearly(YearlyRule { month: 2, day: 29, adjust_for_leap_year: true }) => {
            json!({"every": "year", "on": "last day of feb"})
        }
        Rule::Yearly(yearly) => {
            json!({"every": "year", "on": day_of_year(yearly.month, yearly.day)?})
        }
        Rule::BusinessDays(days) => business_days(days, business)?,
        Rule::Custom(_) => {
            return Err(Refusal::invalid("there are no custom rules; use another kind"));
        }
    };
    if !given.execution_times.is_empty() {
        json["at"] = given.execution_times.iter().map(time_of_day).collect::<Answer<_>>()?;
    }
    json["from"] = from.map(datetime_text).into();
    json["until"] = zone.read("valid_until", given.valid_until)?.map(datetime_text).into();
    Ok(json)
}

/// The unit of a rule's interval. Its value is its length in days.
#[derive(Clone, Copy)]
enum Unit {
    Day = 1,
    Week = 7,
}

impl Unit {
    /// Returns the rule's `from`: the first moment, at or after `earliest`, in a day or week that
    /// is a whole number of intervals after that of `start`. In millpond, `from` is both a rule's
    /// lower bound and the point that its intervals count from.
    fn first_run(self, start: Date, interval: i32, earliest: Option<DateTime>) -> DateTime {
        let unit = self as i64;
        let period = self as i64 * i64::from(interval);
        let start = start
            .saturating_sub((i64::from(start.weekday().to_monday_zero_offset()) % unit).days());
        let start = start.to_datetime(Time::midnight());
        let Some(earliest) = earliest.filter(|earliest| *earliest > start) else { return start };
        let into_period = earliest.date().duration_since(start.date()).as_hours() / 24 % period;
        if into_period < unit {
            return earliest;
        }
        earliest.date().saturating_add((period - into_period).days()).to_datetime(Time::midnight())
    }
}

fn day_of_month(rule: &MonthlyRule) -> Answer<String> {
    let named = || weekday("day_value", rule.day_value);
    Ok(match variant("day_type", rule.day_type)? {
        DayType::DayOfMonth => within("day_value", rule.day_value, 1..=31)?.to_string(),
        DayType::WeekdayOfMonth => {
            format!("{} {}", within("occurrence", rule.occurrence, 1..=5)?, named()?)
        }
        DayType::LastWeekday => format!("last {}", named()?),
        DayType::LastDay => "last day".into(),
    })
}

fn business_days(rule: &BusinessDaysRule, calendar: Option<&BusinessCalendar>) -> Answer<Value> {
    let offset = within("day_offset", rule.day_offset, -365..=365)?;
    if calendar.is_some_and(|calendar| calendar.calendar_id == rule.business_calendar_id) {
        Ok(json!({"every": "business day", "offset": offset, "at": "09:00"}))
    } else if rule.business_calendar_id.is_empty() {
        // With no business calendar, the rule runs on every weekday. `day_offset` is ignored, since
        // moving each run by that many weekdays would give the same set of days.
        Ok(json!({"every": "weekday", "at": "09:00"}))
    } else {
        Err(Refusal::invalid(
            "`business_calendar_id` is not the `calendar_id` of the `business_calendar`",
        ))
    }
}

fn holiday(holiday: &Holiday, zone: &Zone) -> Answer<String> {
    use holiday_rule::Rule::{EasterOffset, Fixed, Relative};
    match holiday.rule.and_then(|rule| rule.rule) {
        Some(Fixed(date)) => day_of_year(date.month, date.day),
        Some(EasterOffset(easter)) => {
            Ok(format!("easter{:+}", within("days_offset", easter.days_offset, -365..=365)?))
        }
        Some(Relative(day)) => {
            let nth = if day.occurrence == -1 {
                "last".into()
            } else {
                within("occurrence", day.occurrence, 1..=5)?.to_string()
            };
            Ok(format!("{nth} {} of {}", weekday("weekday", day.weekday)?, month(day.month)?))
        }
        None => match required("a holiday's date", zone.read("date", holiday.date)?)?.date() {
            date if holiday.recurring_yearly => day_of_year(date.month().into(), date.day().into()),
            date => Ok(date.to_string()),
        },
    }
}

fn exceptions(given: &[CalendarException], zone: &Zone) -> Answer<Value> {
    let mut skip = Vec::new();
    let mut moves = Map::new();
    let mut extra = Vec::new();
    for exception in given {
        let date = required("an exception's date", zone.read("date", exception.date)?)?.date();
        match variant("type", exception.r#type)? {
            ExceptionType::Skip => skip.push(date.to_string()),
            ExceptionType::Reschedule => {
                let to = required(
                    "reschedule_to",
                    zone.read("reschedule_to", exception.reschedule_to)?,
                )?;
                let to = if to.time() == Time::midnight() {
                    to.date().to_string()
                } else {
                    datetime_text(to)
                };
                moves.insert(date.to_string(), to.into());
            }
            ExceptionType::Extra => {
                required("extra_times", exception.extra_times.first())?;
                for time in &exception.extra_times {
                    extra.push(format!("{date} {}", time_of_day(time)?));
                }
            }
        }
    }
    Ok(json!({"skip": skip, "move": moves, "extra": extra}))
}
