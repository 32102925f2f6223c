//! The virtual clock, and the history of the times that it has shown.
//!
//! It moves by up to a minute at a time, now and then backwards. In some runs it also *jumps*
//! between *settings* that are days apart, as a clock does that is wrong for a while and is put
//! right at once or in steps.

use std::time::Duration;

use millpond::Timestamp;
use millpond::internals::simulation::Director;
use tokio::time::Instant;

use crate::world::{Moment, World};

const START_MILLIS: u64 = 1_800_000_000_000;
const DAY_MILLIS: u64 = 24 * 3_600_000;

pub struct Clock {
    /// Each time that the clock was set to, with the moment at which that happened. The last is the
    /// present.
    readings: Vec<(Moment, Timestamp)>,
    /// The monotonic time. Jumps and steps back do not move it.
    pub instant: Instant,
    pub stepped_back_at: Moment,
    pub jumps_back: usize,
    /// The present setting, which is one of the plan's `clock_settings`.
    setting: u64,
    /// The settings that the clock's next moves go to, in reverse order.
    way_back: Vec<u64>,
    /// The instant by which every waiting call will have noticed the last jump or step back.
    step_is_seen_by: Instant,
}

/// Returns whether two times belong to the same setting of the clock. All the moves of a run other
/// than jumps add up to much less than a day.
pub fn are_of_one_setting(a: Timestamp, b: Timestamp) -> bool {
    a.since(b).max(b.since(a)) < Duration::from_hours(3 * 24)
}

impl Clock {
    pub fn new() -> Self {
        let start = Timestamp::from_unix_millis(START_MILLIS);
        let instant = Instant::now();
        Self {
            readings: vec![(0, start)],
            instant,
            stepped_back_at: 0,
            jumps_back: 0,
            setting: 0,
            way_back: Vec::new(),
            step_is_seen_by: instant,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.readings.last().unwrap().1
    }

    fn set(&mut self, time: Timestamp, moment: Moment) {
        let is_back = time < self.now();
        let is_jump = !are_of_one_setting(time, self.now());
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

    /// Returns the times that the clock showed from one moment to another. There is at least one.
    pub fn shown(&self, from: Moment, to: Moment) -> impl Iterator<Item = Timestamp> + Clone {
        let count_by = |moment| self.readings.partition_point(|(at, _)| *at <= moment);
        self.readings[count_by(from) - 1..count_by(to)].iter().map(|(_, time)| *time)
    }

    pub fn latest_since(&self, moment: Moment) -> Timestamp {
        self.shown(moment, Moment::MAX).max().unwrap()
    }

    /// Returns whether the clock has shown two settings that are ahead of its present one.
    pub fn may_have_gone_back_twice(&self) -> bool {
        let is_ahead =
            |time: &Timestamp| *time > self.now() && !are_of_one_setting(*time, self.now());
        let mut ahead = self.shown(0, Moment::MAX).filter(is_ahead);
        ahead.next().is_some_and(|one| ahead.any(|other| !are_of_one_setting(one, other)))
    }

    /// Returns the latest time that the clock has shown under its present setting.
    fn latest_of_this_setting(&self) -> Timestamp {
        self.shown(0, Moment::MAX)
            .filter(|time| are_of_one_setting(*time, self.now()))
            .max()
            .unwrap()
    }

    /// Returns the greatest age that a broker can have given to something that was stored between
    /// these moments.
    pub fn greatest_age(&self, from: Moment, to: Moment) -> Duration {
        let by_the_clock = self.latest_since(from).since(self.shown(from, to).min().unwrap());
        let shown = self.shown(from, Moment::MAX);
        let (moves, jumps): (Vec<_>, Vec<_>) =
            shown.clone().zip(shown.skip(1)).partition(|(a, b)| are_of_one_setting(*a, *b));
        if jumps.is_empty() {
            return by_the_clock;
        }
        // After a jump back, ages count afresh under the new setting.
        let passed = moves.iter().map(|(a, b)| b.since(*a)).sum();
        by_the_clock.max(passed).max(self.longest_short_return(from, self.latest_since(0)))
    }

    /// Returns the furthest that the clock has jumped forward since `moment`, while it stayed short
    /// of halfway back to `start`. A broker can take such a jump for time that has passed.
    pub fn longest_short_return(&self, moment: Moment, start: Timestamp) -> Duration {
        let mut settings = Vec::<Timestamp>::new();
        let mut longest = Duration::ZERO;
        for time in self.shown(moment, Moment::MAX) {
            let returns = settings
                .iter()
                .filter(|from| !are_of_one_setting(**from, time))
                .map(|from| time.since(*from));
            longest =
                returns.filter(|step| *step <= start.since(time)).fold(longest, Duration::max);
            if !settings.iter().any(|from| are_of_one_setting(*from, time)) {
                settings.push(time);
            }
        }
        longest
    }
}

impl World {
    pub fn move_clock(&self) {
        let on_the_way_back = self.clock.borrow_mut().way_back.pop();
        if let Some(setting) = on_the_way_back {
            return self.jump_to(setting);
        } else if self.plan.clock_settings.len() > 1 && self.one_in(12) {
            return self.jump();
        }
        let now = self.now().unix_millis();
        let reach = self.pick(&[50, 50, 500, 500, 3000, 60_000]);
        let length = self.below(reach) as u64;
        let millis = if self.one_in(20) { now - length } else { now + length };
        self.set_clock(Timestamp::from_unix_millis(millis));
    }

    /// Jumps to another setting. Half of the jumps back stand for a clock that is only behind for a
    /// while. It then returns with its next moves, since few waits would last until it returned by
    /// chance.
    fn jump(&self) {
        let from = self.clock.borrow().setting;
        let settings = self.plan.clock_settings.iter().copied();
        let to = self.pick(&settings.clone().filter(|days| *days != from).collect::<Vec<_>>());
        if to < from && self.one_in(2) {
            let is_a_stop =
                |days: &u64| *days == from || (to + 1..from).contains(days) && self.one_in(2);
            let way_back = settings.clone().rev().filter(is_a_stop).collect();
            self.clock.borrow_mut().way_back = way_back;
        }
        self.jump_to(to);
    }

    fn jump_to(&self, to: u64) {
        self.count("clock jumps");
        let from = std::mem::replace(&mut self.clock.borrow_mut().setting, to);
        let millis = self.now().unix_millis() - from * DAY_MILLIS + to * DAY_MILLIS;
        self.set_clock(Timestamp::from_unix_millis(millis));
    }

    /// Moves the clock to `length` past the latest time that it has shown under its present
    /// setting, and lets the engine's threads run. A jump back is not undone, so the broker has to
    /// recover from it by itself.
    pub fn pass(&self, length: Duration) {
        let latest = self.clock.borrow().latest_of_this_setting();
        self.set_clock(latest + length);
        self.let_threads_finish();
    }

    fn set_clock(&self, time: Timestamp) {
        self.note(format_args!("the time is {time}"));
        let is_back = time < self.now();
        if is_back {
            self.count("clock steps back");
        }
        self.clock.borrow_mut().set(time, self.moment());
        self.jobs.borrow_mut().note_time(self, is_back);
    }
}
