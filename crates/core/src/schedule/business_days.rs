//! Business days: those outside a calendar's weekend and holidays.

use jiff::ToSpan;
use jiff::civil::{Date, Weekday};

use super::days::DaySet;

/// The longest run of days off, in days, that a search for a business day crosses.
const LONGEST_BREAK: usize = 366;

pub struct BusinessDays {
    weekend: Vec<Weekday>,
    holidays: DaySet,
}

impl BusinessDays {
    pub fn new(weekend: Vec<Weekday>, holidays: DaySet) -> Self {
        Self { weekend, holidays }
    }

    pub fn contain(&self, date: Date) -> bool {
        !self.weekend.contains(&date.weekday()) && !self.holidays.contain(date, &|_| false)
    }

    /// Returns a function that does [`Self::add`] for dates given in ascending order. It starts
    /// from its previous result, so it need not count all the days again.
    pub fn adder(&self, count: i16) -> impl FnMut(Date) -> Option<Date> {
        let mut last: Option<(Date, Date)> = None;
        move |date| {
            let sum = match last.filter(|_| count != 0) {
                None => self.add(date, count)?,
                Some((from, sum)) => {
                    let passed = from.series(1.day()).skip(usize::from(count > 0));
                    let passed =
                        passed.take_while(|day| *day < date || (*day == date && count > 0));
                    self.add(sum, passed.filter(|day| self.contain(*day)).count().try_into().ok()?)?
                }
            };
            last = Some((date, sum));
            Some(sum)
        }
    }

    /// Returns the first business day from `date` on, searching forward if `step` is positive and
    /// back if it is negative.
    pub fn nearest(&self, date: Date, step: i16) -> Option<Date> {
        date.series(step.signum().days()).take(LONGEST_BREAK).find(|date| self.contain(*date))
    }

    /// Returns the day that is `count` business days after `date`, or before it if `count` is
    /// negative.
    pub fn add(&self, date: Date, count: i16) -> Option<Date> {
        let next = |date: Date| self.nearest(date.checked_add(count.signum().days()).ok()?, count);
        (0..count.abs()).try_fold(date, |date, _| next(date))
    }
}
