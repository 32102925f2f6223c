//! The model of the queues: what their callers know for sure. It does not predict the engine. It
//! keeps the facts that follow from the answers, and checks each later answer against them.

use std::collections::{BTreeMap, BTreeSet};

use millpond::{Delivery, Message, State, Timestamp};

use crate::body::{self, Serial};
use crate::plan::{CONCURRENCY, LIMITED, RATE};
use crate::waits::{Jumps, Wait};
use crate::world::{Moment, World};

#[derive(Default)]
pub struct Jobs {
    /// The jobs that may exist. A job that is not here is gone.
    pub all: BTreeMap<Serial, Job>,
    pub leases: Vec<Lease>,
    /// The commits since the last audit, by the moment at which each began.
    pub commits: BTreeMap<Moment, Commit>,
    /// The queue of each purge that is running or in doubt.
    pub purges: Vec<&'static str>,
    /// How many redrives are running or in doubt, and when the last one ended.
    pub redrives: (u32, Moment),
    /// The last moment at which a redrive or a power cut may have voided receipts without the model
    /// seeing it.
    pub voided_at: Moment,
    receipts: BTreeSet<String>,
    /// The times of recent deliveries from [`LIMITED`], for checking its rate.
    delivery_times: Vec<Timestamp>,
    audited_at: Moment,
}

#[derive(Debug, Default)]
pub struct Job {
    pub queue: &'static str,
    pub key: Option<String>,
    pub chosen_id: Option<String>,
    pub sent_at: Moment,
    pub stored_at: Option<Moment>,
    pub died_at: Option<Moment>,
    pub gone_at: Option<Moment>,
    /// How many calls may have removed the job.
    pub possible_removals: u32,
    pub may_be_purged: bool,
    /// Whether the job may have been made dead, and so have lost its place among the jobs of its
    /// key.
    pub may_have_left_its_line: bool,
}

#[derive(Debug)]
pub struct Lease {
    pub job: Serial,
    pub queue: &'static str,
    pub id: String,
    pub receipt: String,
    /// Whether a caller has tried to settle or extend the lease.
    pub was_tried: bool,
    pub is_settled: bool,
    /// Whether the job has been delivered again since this lease.
    pub is_superseded: bool,
    pub attempt: u32,
    pub asked_at: Moment,
    seen_at: Moment,
    /// How long the lease has to last. It is `None` if the lease may have lapsed, or been lost in a
    /// power cut.
    pub wait: Option<Wait>,
}

pub struct Commit {
    pub sends: Vec<Serial>,
    pub ack: Option<Serial>,
}

impl Job {
    pub fn must_exist(&self) -> bool {
        self.stored_at.is_some() && self.gone_at.is_none() && self.possible_removals == 0
    }
}

impl Jobs {
    pub fn change(&mut self, serial: Serial, change: impl FnOnce(&mut Job)) {
        if let Some(job) = self.all.get_mut(&serial) {
            change(job);
        }
    }

    pub fn was_gone(&self, serial: Serial, before: Moment) -> bool {
        self.all.get(&serial).is_none_or(|job| job.gone_at.is_some_and(|at| at < before))
    }

    /// Records that the commit that began at the moment `commit` has taken effect.
    pub fn confirm(&mut self, commit: Moment, now: Moment) {
        let Some(Commit { sends, ack }) = self.commits.get(&commit) else { return };
        for (serial, is_ack) in
            sends.iter().map(|sent| (sent, false)).chain(ack.iter().map(|ack| (ack, true)))
        {
            if let Some(job) = self.all.get_mut(serial) {
                if is_ack { &mut job.gone_at } else { &mut job.stored_at }.get_or_insert(now);
            }
        }
    }

    /// Records that the commit that began at the moment `commit` has changed nothing.
    pub fn refuse(&mut self, commit: Moment) {
        let Commit { sends, ack } = self.commits.remove(&commit).unwrap();
        for serial in sends {
            let job = self.all.remove(&serial).unwrap();
            assert_eq!(job.stored_at, None, "job {serial} was refused, and yet seen");
        }
        if let Some(serial) = ack {
            self.change(serial, |job| job.possible_removals -= 1);
        }
    }

    /// Checks and records a message that was shown by a call that started at `began`. A message
    /// that is shown is stored, and so is the rest of its commit.
    pub fn see(&mut self, world: &World, queue: &str, message: &Message, began: Moment) -> Serial {
        let serial = body::serial_in(&message.body);
        if !matches!(message.state, State::Done | State::Canceled) {
            self.see_unfinished(world, (queue, serial), message.state, began);
            assert_eq!(self.all[&serial].key, message.key, "job {serial}");
        }
        serial
    }

    pub fn see_unfinished(
        &mut self,
        world: &World,
        (queue, serial): (&str, Serial),
        state: State,
        began: Moment,
    ) {
        assert!(!self.was_gone(serial, began), "job {serial} is back: {:?}", self.all.get(&serial));
        let job = &self.all[&serial];
        assert_eq!(job.queue, queue, "job {serial}");
        let was_dead = job.died_at.is_some_and(|at| at < began);
        assert!(!was_dead || state == State::Dead, "job {serial} was dead");
        self.confirm(job.sent_at, world.moment());
    }

    fn is_surely_leased(&self, lease: &Lease) -> bool {
        let is_untouched =
            !lease.was_tried && self.all.get(&lease.job).is_some_and(Job::must_exist);
        is_untouched && lease.wait.is_some()
    }

    /// Returns the jobs of `queue` that have surely been leased all the time since `began`.
    fn leased_since(&self, queue: &str, began: Moment) -> Vec<Serial> {
        let throughout = |lease: &&Lease| {
            lease.queue == queue && lease.seen_at < began && self.is_surely_leased(lease)
        };
        self.leases.iter().filter(throughout).map(|lease| lease.job).collect()
    }

    /// Checks the limits on concurrency after a call that started at `began` has extended a lease,
    /// perhaps one that had lapsed.
    pub fn check_limits_of_extended(&self, serial: Serial, began: Moment) {
        let Some(job) = self.all.get(&serial) else { return };
        let leased = self.leased_since(job.queue, began);
        assert!(
            job.queue != LIMITED || leased.len() < CONCURRENCY,
            "job {serial} goes on beside {leased:?}"
        );
        let shares_key = |other| job.key.is_some() && self.all[other].key == job.key;
        assert!(!leased.iter().any(shares_key), "job {serial} goes on beside another of its key");
    }

    /// Checks and records the jobs that were returned by a receive that started at `began`.
    pub fn deliver(
        &mut self,
        world: &World,
        queue: &'static str,
        got: Vec<Delivery>,
        began: Moment,
    ) {
        let mut leased = self.leased_since(queue, began);
        let is_clock_steady = world.clock.borrow().stepped_back_at < began;
        for job in &got {
            let has_lapsed =
                matches!(job.last_error.as_deref(), Some("lease expired" | "timed out"));
            let must_be_alone =
                job.is_suspect || (has_lapsed && job.attempt > 1 && !job.was_released);
            assert!(got.len() == 1 || !must_be_alone, "a suspect is not alone: {job:?}");
            if must_be_alone {
                world.count("suspects");
            }
        }
        for Delivery { message, receipt, .. } in got {
            let serial = self.see(world, queue, &message, began);
            world.note(format_args!("job {serial} is delivered with {receipt}"));
            assert!(self.receipts.insert(receipt.clone()), "receipt {receipt} is issued again");
            assert!(!leased.contains(&serial), "job {serial} is leased twice");
            leased.push(serial);
            self.check_key(serial, &leased);
            if queue == LIMITED {
                assert!(leased.len() <= CONCURRENCY, "too many are leased: {leased:?}");
                self.delivery_times.extend(message.leased_at.filter(|_| is_clock_steady));
                self.delivery_times.sort();
                let crowd = self
                    .delivery_times
                    .windows(RATE.0 + 1)
                    .find(|run| run[RATE.0].since(run[0]) < RATE.1);
                assert_eq!(crowd, None, "the rate is exceeded");
            }
            for earlier in self.leases.iter_mut().filter(|lease| lease.job == serial) {
                earlier.is_superseded |= earlier.seen_at < began;
            }
            let start = message.leased_at.unwrap();
            let wait = Wait {
                since: began,
                start,
                length: message.lease_expires_at.unwrap().since(start),
            };
            self.leases.push(Lease {
                job: serial,
                queue,
                id: message.id,
                attempt: message.attempt,
                receipt,
                was_tried: false,
                is_settled: false,
                is_superseded: false,
                asked_at: began,
                seen_at: world.moment(),
                wait: Some(wait).filter(|wait| !wait.may_be_over(&world.clock.borrow())),
            });
        }
    }

    /// Checks that a delivered job neither runs beside nor overtakes another of its key.
    fn check_key(&self, serial: Serial, leased: &[Serial]) {
        let job = &self.all[&serial];
        let shares_key = |other: &Job| job.key.is_some() && other.key == job.key;
        let running = leased.iter().filter(|other| shares_key(&self.all[other])).count();
        assert!(running <= 1, "job {serial} runs beside another of its key: {leased:?}");
        let ahead = self.all.range(..serial).find(|(_, other)| {
            let was_first = other.sent_at == job.sent_at || other.stored_at < Some(job.sent_at);
            shares_key(other) && other.must_exist() && was_first && !other.may_have_left_its_line
        });
        assert!(ahead.is_none(), "job {serial} overtakes {ahead:?}");
    }

    /// Updates the model after the clock has moved.
    pub fn note_time(&mut self, world: &World, is_step_back: bool) {
        let clock = world.clock.borrow();
        for lease in &mut self.leases {
            lease.wait.take_if(|wait| wait.may_be_over(&clock));
            match lease.wait.filter(|_| !lease.was_tried).map(|wait| wait.jumps(&clock)) {
                Some(Jumps::Back) => world.count("leases held through a jump back"),
                Some(Jumps::BackAndForthInSteps) => {
                    world.count("leases held through a return in steps")
                }
                _ => {}
            }
        }
        if is_step_back {
            self.delivery_times.clear();
        }
    }

    /// Drops the facts that a power cut may have undone. The latest leases can be lost in any
    /// durability mode.
    pub fn lose_power(&mut self, is_all_synced: bool) {
        self.delivery_times.clear();
        for lease in &mut self.leases {
            self.voided_at = self.voided_at.max(lease.seen_at);
            lease.wait = None;
            lease.is_superseded = false;
            lease.is_settled &= is_all_synced;
        }
        for job in self.all.values_mut().filter(|_| !is_all_synced) {
            for fact in [&mut job.stored_at, &mut job.died_at, &mut job.gone_at] {
                fact.take_if(|at| *at > self.audited_at);
            }
        }
    }

    /// Checks the model against `messages`, which are all that the queues hold while no call runs.
    /// The messages also show whether each call that was in doubt took effect.
    pub fn audit(&mut self, world: &World, messages: &[(&str, Message)]) {
        let began = world.moment();
        let mut found = BTreeMap::new();
        for (queue, message) in messages {
            let serial = self.see(world, queue, message, began);
            assert!(found.insert(serial, message.state).is_none(), "job {serial} is there twice");
        }
        found.retain(|_, state| !matches!(state, State::Done | State::Canceled));
        for (serial, job) in &self.all {
            assert!(
                !job.must_exist() || found.contains_key(serial),
                "job {serial} is lost: {job:?}"
            );
        }
        // Seeing one part of a commit has confirmed all of it. What is left to check is a commit
        // whose ack took effect while its sends are missing.
        for Commit { sends, ack } in std::mem::take(&mut self.commits).into_values() {
            let only_it_removes = |job: &Job| {
                job.possible_removals == 1
                    && job.stored_at.is_some()
                    && job.gone_at.is_none_or(|at| at > self.audited_at)
            };
            let is_acked = ack.is_some_and(|ack| {
                self.all.get(&ack).is_some_and(only_it_removes) && !found.contains_key(&ack)
            });
            let missing = sends
                .iter()
                .find(|sent| self.all[sent].possible_removals == 0 && !found.contains_key(sent));
            assert!(
                !is_acked || missing.is_none(),
                "a commit acked {ack:?} without sending {missing:?}"
            );
        }
        for (serial, state) in &found {
            assert!(
                !self.was_gone(*serial, world.moment()),
                "job {serial} is not acked with its commit"
            );
            let is_surely_leased = self
                .leases
                .iter()
                .any(|lease| lease.job == *serial && self.is_surely_leased(lease));
            assert!(
                !is_surely_leased || *state == State::Leased,
                "the lease of job {serial} is lost"
            );
        }

        self.all.retain(|serial, job| {
            job.possible_removals = 0;
            job.gone_at = (!found.contains_key(serial)).then_some(began);
            job.gone_at.is_none() || job.chosen_id.is_some() && job.stored_at.is_some()
        });
        self.leases.drain(..self.leases.len().saturating_sub(40));
        self.delivery_times.drain(..self.delivery_times.len().saturating_sub(RATE.0));
        if self.redrives.0 > 0 {
            self.voided_at = began;
        }
        self.purges = Vec::new();
        self.redrives = (0, began);
        self.audited_at = world.moment();
    }
}
