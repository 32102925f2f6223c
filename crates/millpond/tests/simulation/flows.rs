//! The model of *flows*: sets of jobs, called *steps*, that are tied to each other by bundles. Like
//! [`Jobs`](crate::jobs::Jobs), it keeps the facts that follow from the answers, and checks each
//! later answer against them.

use std::collections::BTreeMap;
use std::time::Duration;

use millpond::{Json, Limit, Message, SettingsChange, State};
use millpond_core::SOURCE_HEADER;

use crate::body::{self, Serial};
use crate::clock::are_of_one_setting;
use crate::story::Story;
use crate::world::{Moment, World};

/// A queue whose dead jobs stay in it.
pub const STAYING: &str = "steps";
/// A queue whose dead jobs move to [`LETTERS`].
pub const MOVING: &str = "moving-steps";
pub const LETTERS: &str = "dead-steps";
/// The queues for these checks. No other calls use them.
pub const QUEUES: [&str; 3] = [STAYING, MOVING, LETTERS];

pub fn settings() -> SettingsChange {
    SettingsChange::new()
        .max_attempts(Limit::Unlimited)
        .dedupe_window(Duration::from_mins(2))
        .keep_results(Duration::from_secs(10))
}

pub fn id_of(serial: Serial) -> String {
    format!("step {serial}")
}

#[derive(Default)]
pub struct Flows {
    /// The steps of each flow that may still have an unfinished one.
    pub steps: BTreeMap<Serial, Step>,
    /// The leases that nobody has tried to end yet.
    pub leases: Vec<Lease>,
    /// The calls on many steps that are running or in doubt, by the moment at which each began.
    pub sweeps: BTreeMap<Moment, Sweep>,
    pub audited_at: Moment,
}

#[derive(Debug, Default)]
pub struct Step {
    /// The moment at which the step's flow began.
    pub flow: Moment,
    pub queue: &'static str,
    pub bundle: Option<String>,
    pub after: Vec<String>,
    pub takes_any: bool,
    /// The member that added this one while it ran.
    pub parent: Option<Serial>,
    /// Whether this step was sent in the commit that acked its parent.
    pub came_with_an_ack: bool,
    /// Whether this step was stored before its parent's lease was accepted for an ack.
    pub came_before_an_ack: bool,

    pub stored_at: Option<Moment>,
    pub released_at: Option<Moment>,
    pub moved_at: Option<Moment>,
    /// When the step was known to be acked in its own queue.
    pub done_at: Option<Moment>,
    /// When the step was known to be done, canceled or removed.
    pub gone_at: Option<Moment>,
    pub result: Option<Json>,
    pub story: Story,

    pub may_be_done: bool,
    /// Whether the step may have been canceled or purged, or acked as a dead letter.
    pub may_be_lost: bool,
    /// Whether the step may have failed for good at some time.
    pub may_have_failed: bool,
    pub may_be_redriven: bool,
}

#[derive(Clone, Debug)]
pub struct Lease {
    pub step: Serial,
    pub queue: &'static str,
    pub receipt: String,
}

#[derive(Debug)]
pub enum Sweep {
    Purge(&'static str),
    Redrive(&'static str),
    CancelBundle(String),
}

impl Step {
    pub fn is_tied_to(&self, bundle: &String) -> bool {
        self.bundle.as_ref() == Some(bundle) || self.after.contains(bundle)
    }

    /// Returns whether the clock jumped before this follower came. A bundle whose members had all
    /// ended may then have been removed, and its name given to a new one.
    pub fn may_be_late_for_its_bundles(&self, world: &World) -> bool {
        let clock = world.clock.borrow();
        let mut shown = clock.shown(self.flow, self.stored_at.unwrap_or(Moment::MAX));
        let start = shown.next().unwrap();
        shown.any(|time| !are_of_one_setting(start, time))
    }

    /// Notes what a sweep may do to the step.
    pub fn undergo(&mut self, sweep: &Sweep) {
        match sweep {
            Sweep::Redrive(queue) => self.may_be_redriven |= self.queue == *queue,
            _ if self.done_at.is_some() => {}
            Sweep::Purge(LETTERS) => {
                self.may_be_lost |= self.queue == MOVING && self.may_have_failed
            }
            Sweep::Purge(queue) => self.may_be_lost |= self.queue == *queue,
            Sweep::CancelBundle(name) => self.may_be_lost |= self.is_tied_to(name),
        }
    }
}

impl Flows {
    /// Changes a step, if the model still has it. Sweeps that are running meet it as it is then.
    pub fn change(&mut self, serial: Serial, change: impl FnOnce(&mut Step)) {
        if let Some(step) = self.steps.get_mut(&serial) {
            change(step);
            for sweep in self.sweeps.values() {
                step.undergo(sweep);
            }
        }
    }

    /// Returns the steps that were sent to any of the bundles that `follower` follows.
    pub fn members<'a>(&'a self, follower: &'a Step) -> impl Iterator<Item = (Serial, &'a Step)> {
        let all = self.steps.range(follower.flow..).take_while(|_| !follower.after.is_empty());
        all.map(|(serial, step)| (*serial, step)).filter(|(_, step)| {
            step.bundle.as_ref().is_some_and(|own| follower.after.contains(own))
        })
    }

    /// Returns whether a follower may have been made dead because a member was lost.
    pub fn may_have_lost_a_member(&self, follower: &Step) -> bool {
        !follower.takes_any && self.members(follower).any(|(_, member)| member.may_be_lost)
    }

    pub fn may_have_died(&self, step: &Step) -> bool {
        step.may_have_failed || self.may_have_lost_a_member(step)
    }

    /// Returns the members that have to be done before a follower is let go.
    pub fn awaited(&self, world: &World, follower: &Step) -> Vec<Serial> {
        // A follower that was dead no longer minds lost members. And while it was dead its bundles
        // may have been removed, with their dead members.
        let may_have_been_dead = follower.may_be_redriven && self.may_have_lost_a_member(follower);
        let is_lenient = follower.takes_any || may_have_been_dead;
        let may_be_renewed = follower.may_be_late_for_its_bundles(world);
        let mut awaited = Vec::new();
        for (serial, member) in self.members(follower) {
            let may_have_ended = || member.may_be_lost || self.may_have_died(member);
            // If the follower was dead, the parent's ack may have ended the bundle, and a step in the
            // same commit then began a new one.
            let joined =
                member.came_before_an_ack || member.came_with_an_ack && !may_have_been_dead;
            let came_in_time = member.parent.is_none_or(|it| joined && awaited.contains(&it));
            let is_excused = (is_lenient || may_be_renewed) && may_have_ended();
            if member.stored_at.is_some() && came_in_time && !is_excused {
                awaited.push(serial);
            }
        }
        awaited
    }

    /// Checks and records an unfinished or dead step that was shown by a call that started at
    /// `began`.
    pub fn see(&mut self, world: &World, queue: &str, job: &Message, began: Moment) -> Serial {
        let serial = body::serial_in(&job.body);
        let now = world.moment();
        let is_known = |fact: Option<Moment>| fact.is_some_and(|at| at < began);
        let step = self.steps.get_mut(&serial).unwrap_or_else(|| panic!("step {serial} is back"));
        assert!(!is_known(step.gone_at), "step {serial} is back: {step:?}");
        assert_eq!((&job.id, job.bundle()), (&id_of(serial), step.bundle.as_deref()));
        step.stored_at.get_or_insert(now);
        if queue == LETTERS {
            assert!(step.queue == MOVING && step.may_have_failed, "step {serial} moved: {step:?}");
            assert_eq!(job.headers[SOURCE_HEADER], MOVING);
            step.moved_at.get_or_insert(now);
        } else {
            assert_eq!((queue, job.after()), (step.queue, &step.after[..]), "step {serial}");
            assert!(!is_known(step.moved_at), "step {serial} is back from its dead-letter queue");
        }

        if is_waiting(job) || has_lost_a_member(job) {
            assert!(!is_known(step.released_at), "step {serial} was let go, and waits again");
            let step = &self.steps[&serial];
            let may_be_dead = self.may_have_lost_a_member(step);
            assert!(is_waiting(job) || may_be_dead, "step {serial} has lost no member: {step:?}");
        } else if !step.after.is_empty() && step.released_at.is_none() {
            step.released_at = Some(now);
            self.note_release(world, serial);
        }
        serial
    }

    /// Checks that a follower was not let go early. Having seen it go, a caller can rely on the acks
    /// of its members, whether or not those have been confirmed.
    fn note_release(&mut self, world: &World, follower: Serial) {
        world.note(format_args!("step {follower} has been let go"));
        world.count("followers let go");
        for serial in self.awaited(world, &self.steps[&follower]) {
            let member = self.steps.get_mut(&serial).unwrap();
            assert!(member.may_be_done, "step {follower} runs before step {serial}: {member:?}");
            member.done_at.get_or_insert(world.moment());
            member.gone_at.get_or_insert(world.moment());
            if member.parent.is_some() {
                world.count("added members awaited");
            }
        }
    }

    /// Drops the facts that a power cut may have undone.
    pub fn forget_unsynced(&mut self) {
        for step in self.steps.values_mut() {
            for fact in [&mut step.stored_at, &mut step.done_at, &mut step.gone_at] {
                fact.take_if(|at| *at > self.audited_at);
            }
            // The timer may have done these between the start of the broker and the audit.
            step.released_at.take_if(|_| step.done_at.is_none());
            step.moved_at = None;
            step.result.take_if(|_| step.done_at.is_none());
            step.story.forget_since(self.audited_at);
        }
    }
}

/// Returns whether a job waits for its bundles, which is the only wait that has no end.
pub fn is_waiting(job: &Message) -> bool {
    job.state == State::Scheduled && job.deliver_at.is_none()
}

/// Returns whether a follower is dead without ever having been let go.
fn has_lost_a_member(job: &Message) -> bool {
    job.state == State::Dead && job.last_error.as_ref().is_some_and(|text| text.contains("bundle"))
}
