//! The virtual clock, and all that it has shown.
//!
//! It moves by up to a minute at a time, now and then backwards. In some runs it also *jumps* between two
//! settings a month apart, as a clock does that is wrong for a while.

use std::time::Duration;

use millpond::Timestamp;
use tokio::time::Instant;

use crate::world::Moment;

const START_MILLIS: u64 = 1_800_000_000_000;
const JUMP: Duration = Duration::from_hours(30 * 24);

pub struct Clock {
    /// Each time that it was set to, with the moment of that. The last is the present.
    readings: Vec<(Moment, Timestamp)>,
    /// A jump does not move this.
    pub instant: Instant,
    pub stepped_back_at: Moment,
    pub jumps_back: usize,
    /// When every sleeper will have seen the last jump or step back.
    step_is_seen_by: Instant,
}

/// Whether two times belong to the same setting. All the other moves of a run add up to much less than a jump.
pub fn are_of_one_setting(a: Timestamp, b: Timestamp) -> bool {
    a.since(b).max(b.since(a)) < JUMP / 2
}

impl Clock {
    pub fn new() -> Self {
        let (start, instant) = (Timestamp::from_unix_millis(START_MILLIS), Instant::now());
        Self {
            readings: vec![(0, start)],
            instant,
            stepped_back_at: 0,
            jumps_back: 0,
            step_is_seen_by: instant,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.readings.last().unwrap().1
    }

    /// What it would show under its other setting.
    pub fn after_a_jump(&self) -> Timestamp {
        match are_of_one_setting(self.now(), self.readings[0].1) {
            true => self.now() + JUMP,
            false => {
                Timestamp::from_unix_millis(self.now().unix_millis() - JUMP.as_millis() as u64)
            }
        }
    }

    pub fn set(&mut self, time: Timestamp, moment: Moment) {
        let (is_back, is_jump) = (time < self.now(), !are_of_one_setting(time, self.now()));
        if is_back || is_jump {
            self.step_is_seen_by = self.instant + Duration::from_secs(1);
        } else {
            self.instant += time.since(self.now());
        }
        if is_back {
            self.stepped_back_at = moment;
            self.jumps_back += usize::from(is_jump);
        }
        self.readings.push((moment, time));
    }

    pub fn has_just_stepped(&self) -> bool {
        self.instant < self.step_is_seen_by
    }

    /// The times that it showed from one moment to another. There is at least one.
    pub fn shown(&self, from: Moment, to: Moment) -> impl Iterator<Item = Timestamp> + Clone {
        let count_by = |moment| self.readings.partition_point(|(at, _)| *at <= moment);
        self.readings[count_by(from) - 1..count_by(to)].iter().map(|(_, time)| *time)
    }

    pub fn latest_since(&self, moment: Moment) -> Timestamp {
        self.shown(moment, Moment::MAX).max().unwrap()
    }

    /// The latest time that it has shown under its present setting.
    pub fn latest_of_this_setting(&self) -> Timestamp {
        self.shown(0, Moment::MAX)
            .filter(|time| are_of_one_setting(*time, self.now()))
            .max()
            .unwrap()
    }

    /// The greatest age that a broker can have given to something that was stored between these moments.
    pub fn greatest_age(&self, from: Moment, to: Moment) -> Duration {
        let by_the_clock = self.latest_since(from).since(self.shown(from, to).min().unwrap());
        let shown = self.shown(from, Moment::MAX);
        let (moves, jumps): (Vec<_>, Vec<_>) =
            shown.clone().zip(shown.skip(1)).partition(|(a, b)| are_of_one_setting(*a, *b));
        if jumps.is_empty() {
            return by_the_clock;
        }
        // After a jump back, ages count afresh under the other setting.
        by_the_clock.max(moves.iter().map(|(a, b)| b.since(*a)).sum())
    }
}
