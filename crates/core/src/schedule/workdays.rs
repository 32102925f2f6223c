//! Business days: those outside a calendar's weekend and holidays.

use std::cell::RefCell;
use std::collections::HashMap;

use jiff::ToSpan;
use jiff::civil::{Date, Weekday};

use super::days::Days;

/// The longest break that a search for a business day crosses.
const LONGEST_BREAK: usize = 366;

pub struct Workdays {
    weekend: Vec<Weekday>,
    holidays: Vec<Days>,
    /// Rules ask about the same days again and again.
    known: RefCell<HashMap<Date, bool>>,
}

impl Workdays {
    pub fn new(weekend: Vec<Weekday>, holidays: Vec<Days>) -> Self {
        Self { weekend, holidays, known: RefCell::default() }
    }

    pub fn contain(&self, date: Date) -> bool {
        let is_open = || !self.holidays.iter().any(|days| days.contain(date, &|_| false));
        !self.weekend.contains(&date.weekday())
            && *self.known.borrow_mut().entry(date).or_insert_with(is_open)
    }

    /// The first from `date` on, going in the direction of `step`'s sign.
    pub fn nearest(&self, date: Date, step: i16) -> Option<Date> {
        date.series(step.signum().days()).take(LONGEST_BREAK).find(|date| self.contain(*date))
    }

    /// The one that is `count` business days after `date`, or before it.
    pub fn add(&self, date: Date, count: i16) -> Option<Date> {
        let next = |date: Date| self.nearest(date.checked_add(count.signum().days()).ok()?, count);
        (0..count.abs()).try_fold(date, |date, _| next(date))
    }
}
