//! How long a lease, a delay or a retention has to last, given every time that the clock has shown
//! since it began.
//!
//! The broker may have looked at the clock at any of its readings, or at none of them. So this
//! module does not say when a wait ends, only whether some choice of readings could have ended it
//! by the rules that the manual gives.

use std::time::Duration;

use millpond::Timestamp;

use crate::clock::{Clock, are_of_one_setting};
use crate::world::Moment;

/// A lease, a delay or a retention, as far as the model knows it.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    /// The earliest moment at which the wait can have begun.
    pub since: Moment,
    /// The earliest time on the clock at which the wait can have begun.
    pub start: Timestamp,
    pub length: Duration,
}

/// How the clock has jumped since a wait began.
#[derive(Clone, Copy, PartialEq)]
pub enum Jumps {
    NoneBack,
    Back,
    /// The clock has jumped back, and then forward at least twice.
    BackAndForthInSteps,
}

impl Wait {
    /// Returns a wait that began at some moment of a call.
    pub fn of_call(clock: &Clock, began: Moment, answered: Moment, length: Duration) -> Self {
        Self { since: began, start: clock.shown(began, answered).min().unwrap(), length }
    }

    /// Returns whether a retention may be over, which it is once the clock has shown its end. After
    /// a step back it may have begun again, and is then over once its whole length has passed. A
    /// jump is not time that has passed.
    pub fn may_end_retention(self, clock: &Clock) -> bool {
        let moves = self.moves(clock).skip_while(|(from, to)| from <= to);
        // Each of these is how far the clock has risen above its lowest reading since it first
        // stepped back.
        let rises = moves.filter(|(from, to)| are_of_one_setting(*from, *to)).scan(
            Duration::ZERO,
            |rise, (from, to)| {
                *rise = (*rise + to.since(from)).saturating_sub(from.since(to));
                Some(*rise)
            },
        );
        let passed = rises.max().unwrap_or_default();
        passed >= self.length || clock.latest_since(self.since) >= self.start + self.length
    }

    /// Returns whether a lease or a delay may be over. It can end as a retention does, and also
    /// when a clock that was behind comes back by less than half the way.
    pub fn may_be_over(self, clock: &Clock) -> bool {
        self.may_end_retention(clock)
            || clock.longest_short_return(self.since, self.start) >= self.length
    }

    pub fn jumps(self, clock: &Clock) -> Jumps {
        let jumps = self.moves(clock).filter(|(from, to)| !are_of_one_setting(*from, *to));
        let mut jumps = jumps.skip_while(|(from, to)| from < to).peekable();
        match (jumps.peek().is_some(), jumps.filter(|(from, to)| from < to).count()) {
            (false, _) => Jumps::NoneBack,
            (true, 0 | 1) => Jumps::Back,
            (true, _) => Jumps::BackAndForthInSteps,
        }
    }

    fn moves(self, clock: &Clock) -> impl Iterator<Item = (Timestamp, Timestamp)> {
        let shown = clock.shown(self.since, Moment::MAX);
        shown.clone().zip(shown.skip(1))
    }
}
