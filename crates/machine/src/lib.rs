//! The state machine that holds every queue and group rule of the embedded and memory engines.
//!
//! A call checks its input, reserves room in the [`Journal`], and then changes stored state only by
//! emitting [`Record`]s, each of which is appended and applied. Nothing fails after the
//! reservation. Recovery applies the same records with the same code. Records hold what was
//! decided, so replay needs no clock, no randomness and no settings.
//!
//! Bodies, errors and stories stay in the journal. In memory a message takes one 56-byte entry and a
//! position in an index.
//!
//! Nothing here does I/O, reads a clock or starts a thread: time and randomness are arguments.
//! This crate is internal to millpond and can change in any release.

mod apply;
mod bundles;
mod catalog;
mod copying;
mod export;
mod import;
mod journal;
mod linking;
mod queues;
mod replay;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bundles::state::Bundles;
use catalog::schedules::Schedules;
use catalog::schemas::Schemas;
use hashbrown::HashMap;
use journal::links::{Links, Membership};
use journal::numbers::{Identity, QueueNumber};
use millpond_core::internal::*;
use millpond_core::{Policy, Queue, Result, Settings, Timestamp};
use queues::memory::entry::{Entry, LastExtra};
use queues::memory::errors::{LastCause, StoredError};
use queues::memory::ids::ChosenIds;
use queues::memory::names::Names;
use queues::memory::queue::{DeletedQueue, QueueState};
use queues::memory::slab::Slab;
use queues::memory::stories::Stories;
use queues::rates::Windows;
use queues::rewind::Waits;

pub use bundles::reading::{BundleWalk, UnreadMember};
pub use export::{Snapshot, SnapshotEntry};
pub use journal::codec::{encode_event, event_bound, read_event};
pub use journal::event_time::{EventTime, Rewinding, time_for_search};
pub use journal::fields::Malformed;
pub use journal::numbers::{Slot, TopicNumber};
pub use journal::record::{Content, Location, Placement, Record};
pub use journal::usage::Usage;
pub use journal::{ATTEMPT_END_BYTES, Journal, Purpose, RECORD_OVERHEAD};
pub use queues::admin::Sweep;
pub use queues::answers::repeated_answer;
pub use queues::memory::ids::Receipt;
pub use queues::reading::listing::{Candidate, Listing};
pub use queues::reading::unread::{Records, Unread};
pub use queues::reading::why::Inspected;
pub use queues::receive::Leased;
pub use queues::redrive::DeadLetter;
pub use replay::{Replay, Sorted, Sorting};
pub use topics::group::{GroupKey, Polled};
pub use topics::group_state::EventLease;
use topics::registry::Topics;
pub use topics::registry::{Extent, TopicInfo};

/// The most messages that one step of a long operation touches, so that other calls get the lock.
const STEP: usize = 512;

/// The clock and the journal, which the engine supplies to each call.
pub struct Context<'a> {
    pub now: Timestamp,
    pub journal: &'a mut dyn Journal,
}

/// The state of all queues, bundles, topics, groups, schedules and schemas.
pub struct Machine {
    policy: Policy,
    entries: Slab<Entry>,
    errors: Slab<StoredError>,
    stories: Stories,
    memberships: Slab<Membership>,
    links: Slab<Arc<Links>>,
    bundles: Bundles,
    /// The jobs that a later one can replace, by their queue and the hash of their key and task.
    replaceable: HashMap<(QueueNumber, Identity), Slot>,
    /// The dead jobs that are on their way to a dead-letter queue, by their tickets.
    leaving: BTreeMap<u64, Slot>,
    /// The jobs that have ended, so that the engine should wake whoever waits for them.
    ended_jobs: Vec<Slot>,
    is_disk_full: bool,
    last_cause: LastCause,
    last_extra: LastExtra,
    chosen_ids: ChosenIds,
    /// The states are boxed, since they are large and up to half of the table is empty.
    queues: HashMap<QueueNumber, Box<QueueState>>,
    names: Names,
    /// Whether the queues' indexes are kept up to date. It is false during a [`Replay`].
    has_indexes: bool,
    /// The messages of deleted queues, which are freed a step at a time.
    deleted_queues: Vec<DeletedQueue>,
    /// The queues that have a deadline, each with a time to check it. That time may be earlier than
    /// the queue's next deadline, but never later.
    timers: BTreeSet<(Timestamp, QueueNumber)>,
    /// The queues that have a message to deliver, so that the engine should wake a receiver.
    queues_to_wake: Vec<Arc<str>>,
    waits: Waits,
    windows: Windows,
    schedules: Schedules,
    schemas: Schemas,
    topics: Topics,
    usage: Usage,
    /// When the broker last came back after workers could not reach it.
    resumed_at: Timestamp,
    next_queue: QueueNumber,
    /// The next ticket: the number that orders messages which tie on priority or time.
    next_ticket: u64,
    /// The counter for lease tokens, which go into receipts. It starts at random, so that a receipt
    /// whose record was lost in a crash is not issued again.
    next_token: u64,
    /// The counter that goes into generated message ids.
    next_id: u64,
    random: fastrand::Rng,
}

impl Machine {
    /// Returns an empty machine. `seed` has to differ each time that a journal is opened.
    pub fn new(policy: Policy, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            policy,
            entries: Slab::default(),
            errors: Slab::default(),
            stories: Stories::default(),
            memberships: Slab::default(),
            links: Slab::default(),
            bundles: Bundles::default(),
            replaceable: HashMap::new(),
            leaving: BTreeMap::new(),
            ended_jobs: Vec::new(),
            is_disk_full: false,
            last_cause: LastCause::default(),
            last_extra: LastExtra::default(),
            chosen_ids: ChosenIds::default(),
            queues: HashMap::new(),
            names: Names::default(),
            has_indexes: true,
            deleted_queues: Vec::new(),
            timers: BTreeSet::new(),
            queues_to_wake: Vec::new(),
            waits: Waits::default(),
            windows: Windows::default(),
            schedules: Schedules::default(),
            schemas: Schemas::default(),
            topics: Topics::default(),
            usage: Usage::default(),
            resumed_at: Timestamp::default(),
            next_queue: QueueNumber(0),
            next_ticket: 0,
            next_token: random.u64(..),
            next_id: random.u64(..1 << 41),
            random,
        }
    }

    /// Takes the queues on which one waiting receiver should be woken. A receive that leaves a
    /// message lists its queue again, so a backlog wakes as many receivers as it needs, one after
    /// another.
    pub fn take_queues_to_wake(&mut self) -> impl Iterator<Item = Arc<str>> {
        self.queues_to_wake.drain(..)
    }

    fn find(&self, name: &str) -> Option<QueueNumber> {
        self.names.get(name)
    }

    /// Returns the number of a queue that is known to exist.
    fn number_of(&self, name: &str) -> QueueNumber {
        self.find(name).expect("the queue exists")
    }

    fn existing(&self, name: &str) -> Result<QueueNumber> {
        self.find(name).ok_or_else(|| Queue::not_found(name))
    }

    fn queue_mut(&mut self, number: QueueNumber) -> &mut QueueState {
        self.queues.get_mut(&number).expect("the queue exists")
    }

    /// Returns a queue's settings, or those that it would be created with.
    fn settings_for(&self, name: &str) -> &Settings {
        let queue = self.find(name).map(|number| &self.queues[&number]);
        queue.map_or_else(|| self.policy.defaults_for(name), |queue| &queue.settings)
    }

    fn take_ticket(&mut self) -> u64 {
        self.next_ticket += 1;
        self.next_ticket - 1
    }

    /// Makes receivable the messages that their key no longer holds back, lets go of finished ones
    /// beyond `keep_last`, sets the queue's timer, and has a receiver woken. Every call that changes
    /// a queue ends with this, after writing its records. If the disk is full, the timer does the
    /// rest later.
    fn after_change(&mut self, cx: &mut Context, number: QueueNumber) {
        let _ = self.try_after_change(cx, number);
    }

    /// Does the work of [`Self::after_change`], and returns the error if the journal has no room.
    fn try_after_change(&mut self, cx: &mut Context, number: QueueNumber) -> Result<()> {
        let has_turns = self.queues[&number].keys.next_due().is_some();
        let turns = if has_turns { self.give_turns(cx, number) } else { Ok(()) };
        let trimmed = self.trim_recent(cx, number);
        self.arm_timer(number, cx.now);
        let queue = &self.queues[&number];
        if self.deliverable(queue, cx.now) > 0 {
            self.queues_to_wake.push(queue.name.clone());
        }
        turns.and(trimmed)
    }
}
