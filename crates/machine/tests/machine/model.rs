//! Checks random histories against a naive model of the rules, which scans every message for each
//! answer.

use std::time::Duration;

use millpond_core::*;
use millpond_machine::Sweep;

use crate::pond::{Pond, QUEUE, secs};

const LEASE: Duration = Duration::from_secs(8);
const PER: Duration = Duration::from_secs(5);
const MAX_ATTEMPTS: u32 = 3;

#[derive(Debug)]
struct Job {
    id: String,
    key: Option<String>,
    priority: u32,
    state: State,
    /// When the job falls due, or loses its lease.
    time: Timestamp,
    attempts: u32,
    /// The job's place in its key's line.
    place: Option<i64>,
    /// The step at which the job joined the back of the queue.
    joined: Option<u64>,
    /// The job's delivery, while it is leased or its lapsed lease can be settled late.
    delivery: Option<Delivery>,
    /// Whether the job's last attempt got no answer.
    is_suspect: bool,
}

#[derive(Default)]
struct Model {
    jobs: Vec<Job>,
    settings: Settings,
    paused: bool,
    /// The key and time of each delivery that a rate counted. The queue's own `rate` has the key
    /// `None`.
    counted: Vec<(Option<String>, Timestamp)>,
    places: i64,
    step: u64,
}

impl Model {
    fn in_line<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a Job> {
        self.jobs.iter().filter(move |job| job.key.as_deref() == Some(key) && job.place.is_some())
    }

    fn allows(&self, rate: Limit<Rate>, key: Option<&str>, now: Timestamp) -> bool {
        let recent = self.counted.iter().filter(|(k, at)| k.as_deref() == key && *at + PER > now);
        rate.finite().is_none_or(|rate| (recent.count() as u64) < rate.limit)
    }

    fn is_allowed_by_key(&self, job: &Job) -> bool {
        let is_below = |count: usize| Limit::Finite(count as u64) < self.settings.key_concurrency;
        job.key.as_deref().is_none_or(|key| {
            is_below(self.in_line(key).filter(|other| other.place < job.place).count())
                && is_below(self.in_line(key).filter(|job| job.state == State::Leased).count())
        })
    }

    fn has_turn(&self, job: &Job, now: Timestamp) -> bool {
        let key_rate_allows = |key| self.allows(self.settings.key_rate, Some(key), now);
        job.state == State::Ready
            && self.is_allowed_by_key(job)
            && job.key.as_deref().is_none_or(key_rate_allows)
    }

    fn count(&self, state: State) -> u64 {
        self.jobs.iter().filter(|job| job.state == state).count() as u64
    }

    fn deliverable(&self, now: Timestamp) -> Vec<&Job> {
        let is_open = !self.paused
            && Limit::Finite(self.count(State::Leased)) < self.settings.concurrency
            && self.allows(self.settings.rate, None, now);
        self.jobs.iter().filter(|job| is_open && self.has_turn(job, now)).collect()
    }

    fn fail(&mut self, index: usize, due: Timestamp) {
        let job = &mut self.jobs[index];
        job.state = State::Scheduled;
        job.time = due;
        job.joined = None;
        if job.attempts >= MAX_ATTEMPTS {
            job.state = State::Dead;
            job.place = None;
        }
    }

    /// Does all that is due, and records which jobs have got their turn.
    fn catch_up(&mut self, now: Timestamp) {
        self.step += 1;
        for index in 0..self.jobs.len() {
            if self.jobs[index].state == State::Leased && self.jobs[index].time <= now {
                self.fail(index, now);
                self.jobs[index].is_suspect = true;
            }
            let job = &mut self.jobs[index];
            if job.state == State::Scheduled && job.time <= now {
                self.places += 1;
                job.state = State::Ready;
                job.place = job.place.or(Some(self.places));
            }
        }
        for index in 0..self.jobs.len() {
            if self.has_turn(&self.jobs[index], now) {
                self.jobs[index].joined.get_or_insert(self.step);
            }
        }
    }
}

struct History {
    pond: Pond,
    model: Model,
    random: fastrand::Rng,
    /// Whether the rules fix the whole order of deliveries. They do only while no `key_rate` or new
    /// `key_concurrency` interferes.
    is_order_exact: bool,
    /// Whether a receiver found nothing, and has not been woken since.
    is_asleep: bool,
    delivered: usize,
}

impl History {
    fn change_limits(&mut self) {
        let mut limit = |most| Some(self.random.u64(..=most)).filter(|limit| *limit > 0);
        let count = |limit: Option<u64>| limit.map_or(Limit::Unlimited, Limit::Finite);
        let rate =
            |limit: Option<u64>| limit.map_or(Limit::Unlimited, |n| Rate::new(n, PER).into());
        let mut change = SettingsChange::new().concurrency(count(limit(6))).rate(rate(limit(8)));
        if !self.is_order_exact || self.model.jobs.is_empty() {
            change = change.key_concurrency(count(limit(3)));
        }
        if !self.is_order_exact {
            change = change.key_rate(rate(limit(3)));
        }
        let queue = self.pond.run(|machine, cx| machine.configure(cx, QUEUE, &change)).unwrap();
        self.model.settings = queue.settings;
    }

    fn send(&mut self) {
        let key = self.random.choice(["a", "a", "b", "c", ""]).filter(|key| !key.is_empty());
        let priority = self.random.u32(..5) / 3;
        let delay = secs(self.random.u64(..12) / 4);
        let message = NewMessage::new("").priority(priority).delay(delay);
        let message = key.into_iter().fold(message, NewMessage::key);
        self.model.jobs.push(Job {
            id: self.pond.send(message).id,
            key: key.map(Into::into),
            priority,
            state: State::Scheduled,
            time: self.pond.now + delay,
            attempts: 0,
            place: None,
            joined: None,
            delivery: None,
            is_suspect: false,
        });
    }

    fn receive(&mut self) {
        let now = self.pond.now;
        let max = self.random.usize(1..4);
        let jobs = self.pond.receive_from(QUEUE, Receive::new().max(max)).unwrap();
        self.is_asleep = jobs.is_empty();
        let count = jobs.len();
        let has_suspect = jobs.iter().any(|job| job.is_suspect);
        assert!(count == 1 || !has_suspect, "a suspect was not delivered alone");
        for delivery in jobs {
            let allowed = self.model.deliverable(now);
            let rank = |job: &Job| (u32::MAX - job.priority, job.joined);
            let job = allowed.iter().find(|job| job.id == delivery.id).expect("it is not its turn");
            assert!(!self.is_order_exact || allowed.iter().all(|other| rank(job) <= rank(other)));

            let Model { jobs, settings, counted, .. } = &mut self.model;
            let job = jobs.iter_mut().find(|job| job.id == delivery.id).unwrap();
            job.state = State::Leased;
            job.time = now + LEASE;
            job.attempts += 1;
            assert_eq!((job.attempts, &job.key), (delivery.attempt, &delivery.key));
            assert_eq!(job.is_suspect, delivery.is_suspect);
            counted.extend(settings.rate.finite().map(|_| (None, now)));
            let key = settings.key_rate.finite().and(job.key.clone());
            counted.extend(key.map(|key| (Some(key), now)));
            job.delivery = Some(delivery);
            self.delivered += 1;
        }
        let left = self.model.deliverable(now);
        let is_cut_short = has_suspect || left.iter().any(|job| job.is_suspect);
        let must_be_drained = count == 0 || (self.is_order_exact && count < max && !is_cut_short);
        assert!(!must_be_drained || left.is_empty(), "not delivered: {left:?}");
    }

    fn pick(&mut self, state: Option<State>) -> Option<usize> {
        let jobs = self.model.jobs.iter().enumerate();
        let fitting = jobs.filter(|(_, job)| state.is_none_or(|state| job.state == state));
        self.random.choice(fitting.map(|(index, _)| index).collect::<Vec<_>>())
    }

    fn settle(&mut self, index: usize) {
        let now = self.pond.now;
        let delay = secs(self.random.u64(..3));
        let job = &mut self.model.jobs[index];
        let delivery = job.delivery.take().unwrap();
        let how = match self.random.u8(..6) {
            0 | 1 => {
                job.is_suspect = false;
                self.model.fail(index, now + delay);
                Settlement::Nack(Nack::new().delay(delay))
            }
            2 => {
                job.state = State::Scheduled;
                job.time = now + delay;
                job.attempts -= 1;
                job.joined = job.joined.filter(|_| delay.is_zero());
                Settlement::Release(delay)
            }
            _ => {
                self.model.jobs.remove(index);
                Settlement::ACK
            }
        };
        assert_eq!(self.pond.settle(&delivery, how), Outcome::Ok);
    }

    /// Has the worker of a lapsed lease ack it or extend it.
    fn settle_late(&mut self) {
        let jobs = self.model.jobs.iter().enumerate();
        // A job that was on offer can lose its turn to one that goes on, which the rules leave
        // unordered.
        let lapsed = jobs.filter(|(_, job)| {
            job.state != State::Leased
                && job.delivery.is_some()
                && !(self.is_order_exact && job.key.is_some())
        });
        let Some((index, job)) = self.random.choice(lapsed.collect::<Vec<_>>()) else { return };
        let claims = Claims::Late(vec![job.delivery.as_ref().unwrap().receipt.clone()]);
        let Model { settings, .. } = &self.model;
        let has_room = Limit::Finite(self.model.count(State::Leased)) < settings.concurrency
            && self.model.is_allowed_by_key(job);
        let (how, expected) = match self.random.bool() {
            true => (Settlement::ACK, Outcome::Ok),
            false if has_room => (Settlement::Extend(None, None), Outcome::Ok),
            false => (Settlement::Extend(None, None), Outcome::LeaseLost),
        };
        let outcomes = self.pond.run(|machine, cx| machine.settle(cx, QUEUE, &claims, &how));
        assert_eq!(outcomes.unwrap()[0].outcome, expected, "{how:?} of {job:?}");
        if how.is_ack() {
            self.model.jobs.remove(index);
        } else if has_room {
            let front = self.model.jobs.iter().filter_map(|job| job.place).min().unwrap_or(0) - 1;
            let job = &mut self.model.jobs[index];
            job.state = State::Leased;
            job.time = self.pond.now + LEASE;
            job.is_suspect = false;
            job.place.get_or_insert(front);
            // The job's place in the queue is the one that it got when it lapsed, which this model
            // does not keep.
            job.joined = None;
        }
    }

    fn act(&mut self) {
        match self.random.u8(..100) {
            0..18 if self.model.jobs.len() < 30 => self.send(),
            18..45 => self.receive(),
            45..47 => self.settle_late(),
            47..70 => {
                if let Some(index) = self.pick(Some(State::Leased)) {
                    self.settle(index);
                }
            }
            70..85 => self.pond.advance(secs(1)),
            85..88 if let Some(index) = self.pick(None) => {
                let ids = [self.model.jobs.remove(index).id];
                assert_eq!(self.pond.run(|machine, cx| machine.cancel(cx, QUEUE, &ids)), Ok(1));
            }
            88..91 if let Some(index) = self.pick(Some(State::Dead)) => {
                let job = &mut self.model.jobs[index];
                job.state = State::Scheduled;
                job.time = self.pond.now;
                job.attempts = 0;
                job.delivery = None;
                job.is_suspect = false;
                let ids = [job.id.clone()];
                assert_eq!(
                    self.pond.run(|machine, cx| machine.redrive_ids(cx, QUEUE, &ids)),
                    Ok(1)
                );
            }
            91 | 92 => self.change_limits(),
            93 => {
                self.model.paused = self.random.u8(..4) == 0;
                let paused = self.model.paused;
                self.pond.run(|machine, cx| machine.set_paused(cx, QUEUE, paused)).unwrap();
            }
            94 if self.random.u8(..4) == 0 => {
                let which = self.random.choice([Purge::All, Purge::State(State::Ready)]).unwrap();
                let mut sweep = Sweep::default();
                while !sweep.is_done {
                    self.pond.run(|m, cx| m.purge_step(cx, QUEUE, &which, &mut sweep)).unwrap();
                }
                self.model.jobs.retain(|job| which != Purge::All && job.state != State::Ready);
            }
            95..98 => self.pond.compact(self.random.bool()),
            98 => {
                self.pond.restart();
                self.is_asleep = false;
            }
            _ => {}
        }
    }

    fn compare(&mut self) {
        self.pond.advance(secs(0));
        self.model.catch_up(self.pond.now);
        self.is_asleep &= self.pond.machine.take_queues_to_wake().count() == 0;
        let deliverable = self.model.deliverable(self.pond.now);
        assert!(!self.is_asleep || deliverable.is_empty(), "slept through {deliverable:?}");

        let Counts { scheduled, ready, leased, dead, .. } = self.pond.counts();
        let states = [State::Scheduled, State::Ready, State::Leased, State::Dead];
        assert_eq!([scheduled, ready, leased, dead], states.map(|state| self.model.count(state)));
        if let Some(index) = self.pick(Some(State::Ready)) {
            let job = &self.model.jobs[index];
            let reason = self.pond.message(&job.id).unwrap().waiting.unwrap().reason;
            let is_free = matches!(reason, Reason::Backlog | Reason::NoWorker);
            let is_deliverable =
                self.model.deliverable(self.pond.now).iter().any(|j| j.id == job.id);
            assert!(is_free == is_deliverable || (!self.is_order_exact && !is_free), "{reason:?}");
        }
    }
}

#[test]
fn random_histories_agree_with_a_naive_model() {
    for seed in 0..200 {
        let settings = SettingsChange::new().lease(LEASE).max_attempts(MAX_ATTEMPTS);
        let mut history = History {
            pond: Pond::new(settings.backoff(secs(0), secs(0))),
            model: Model::default(),
            random: fastrand::Rng::with_seed(seed),
            is_order_exact: seed % 2 == 0,
            is_asleep: false,
            delivered: 0,
        };
        println!("seed {seed}");
        history.change_limits();
        for _ in 0..1500 {
            history.act();
            history.compare();
        }
        assert!(history.delivered > 20);
    }
}
