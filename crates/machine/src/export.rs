//! Takes a snapshot for an export.

use std::sync::Arc;

use millpond_core::export::{BundleLine, ExportedLinks, ExportedStatus, LeaseLine, MessageLine};
use millpond_core::internal::*;
use millpond_core::stored::StoredSchedule;
use millpond_core::{JobOptions, NewMessage, Queue, Result, State, Story, Ties, Timestamp, Topic};
use millpond_schema::Validator;

use crate::Machine;
use crate::bundles::reading::UnreadMember;
use crate::journal::codec::read_event;
use crate::journal::fields::Malformed;
use crate::journal::links::Links;
use crate::journal::numbers::{Id, Identity, Slot, TopicNumber};
use crate::journal::record::{Expiry, Flags, Lease, Location, Overrides, Record};
use crate::queues::reading::story::UnreadStory;
use crate::queues::reading::unread::{Records, ties_of};
use crate::topics::registry::Extent;

/// The states in the order of export. An import numbers messages as it reads them, so this order
/// keeps the messages of each key in sequence.
const STATES: [State; 6] =
    [State::Leased, State::Scheduled, State::Ready, State::Dead, State::Done, State::Canceled];

/// The state of the whole machine at one moment, without the bodies of messages.
pub struct Snapshot {
    pub schemas: Vec<Arc<Validator>>,
    pub bundles: Vec<(BundleLine, Vec<UnreadMember>)>,
    pub queues: Vec<(Queue, Vec<SnapshotEntry>)>,
    /// The topics, whose offsets the engine has to fill in.
    pub topics: Vec<(TopicNumber, Topic)>,
    pub schedules: Vec<StoredSchedule>,
}

/// The part of a message that was in memory when the snapshot was taken. It is small, since a
/// snapshot has one for each message.
pub struct SnapshotEntry {
    location: Location,
    generated_id: Option<Identity>,
    time: Timestamp,
    place: Option<u64>,
    attempts: u32,
    state: State,
    flags: Flags,
    rare: Option<Box<RareFields>>,
}

/// The fields of a [`SnapshotEntry`] that most messages do not have.
#[derive(Default, PartialEq)]
struct RareFields {
    expiry: Option<Expiry>,
    error_at: Option<Location>,
    lease: Option<Arc<Lease>>,
    story: UnreadStory,
    links: ExportedLinks,
}

impl SnapshotEntry {
    fn of(machine: &Machine, slot: Slot) -> Self {
        let entry = &machine.entries[slot];
        let rare = RareFields {
            expiry: entry.expiry(),
            error_at: machine.error_location(slot),
            lease: entry.lease().cloned(),
            story: machine.unread_story(slot).without_running_attempt(),
            links: machine.exported_links(slot),
        };
        let parked = machine.unreleased(slot).filter(|_| entry.state == State::Scheduled);
        Self {
            location: entry.location,
            generated_id: entry.generated_id(slot),
            time: parked.map_or(machine.shown_time(slot), |follower| follower.not_before),
            place: entry.place_in_line().map(|(_, place)| place),
            attempts: entry.attempts(),
            state: entry.state,
            flags: entry.flags,
            rare: (rare != RareFields::default()).then(|| rare.into()),
        }
    }

    /// Sorts the messages that their keys hold back into the order in which each key delivers them.
    /// It needs no lock.
    pub fn sort(messages: &mut [Self]) {
        let is_held = |message: &Self| message.flags.has(Flags::HELD);
        let runs = messages.chunk_by_mut(|a, b| is_held(a) == is_held(b));
        for run in runs.filter(|run| is_held(&run[0])) {
            run.sort_unstable_by_key(|message| message.place);
        }
    }

    /// Builds the message's line of the export.
    pub fn read(mut self, queue: &str, records: &impl Records) -> Result<MessageLine> {
        let rare = self.rare.take().map(|rare| *rare).unwrap_or_default();
        let texts = (records.error(rare.error_at)?, rare.story.read(records)?);
        records.decode(self.location, |record| self.build(queue, record, rare, texts))
    }

    fn build(
        &self,
        queue: &str,
        record: &[u8],
        RareFields { expiry, lease, links: exported_links, .. }: RareFields,
        (last_error, story): (Option<String>, Story),
    ) -> Result<MessageLine, Malformed> {
        let (Record::Stored { id, key, priority, overrides, member, links, .. }, content) =
            Record::decode(record)?
        else {
            return Err(Malformed);
        };
        let id = Some(self.generated_id.map_or(id, Id::Generated).to_text());
        let key = key.map(Into::into);
        let Overrides { max_attempts, lease: own_lease } = overrides;
        let Ties { bundle, after } = ties_of(member, links.as_deref());
        let Links { timeout, backoff, follower, .. } =
            links.map(Arc::unwrap_or_clone).unwrap_or_default();
        let after_any = follower.is_some_and(|follower| follower.takes_any);
        let options =
            JobOptions { timeout, backoff, bundle, after, after_any, ..JobOptions::default() }
                .boxed();
        let mut message = NewMessage::from_parts(MessageParts {
            options,
            id,
            key,
            priority,
            max_attempts,
            lease: own_lease,
            ..NewMessage::default().into_parts()
        });
        let is_remembered = self.flags.has(Flags::REMEMBERED);
        let mut created_at = Timestamp::default();
        if !is_remembered {
            let event = read_event(0, content)?;
            message.parts_mut().body = event.body;
            message.parts_mut().headers = event.headers;
            message.parts_mut().content_type = event.content_type;
            created_at = event.created_at;
        }
        let exported = ExportedStatus {
            state: self.state,
            is_remembered,
            is_held: self.flags.has(Flags::HELD),
            is_in_line: self.place.is_some(),
            is_suspect: self.flags.has(Flags::UNANSWERED),
            attempt: self.attempts,
            story,
            links: exported_links,
            created_at,
            time: self.time.unless_never(),
            expires_at: expiry.map(|expiry| expiry.at),
            ttl_from: expiry.and_then(|expiry| expiry.from),
            // An import requires a dead message to have an error. If a repair of the journal
            // dropped it, an empty one is exported.
            last_error: last_error
                .or((self.state == State::Dead && !is_remembered).then(String::new)),
            lease: lease.map(|lease| {
                LeaseLine::new(
                    lease.leased_at,
                    lease.length,
                    lease.worker.as_deref().map(Into::into),
                    lease.extensions,
                )
            }),
        };
        Ok(MessageLine::new(queue, message, exported))
    }
}

impl Machine {
    fn exported_links(&self, slot: Slot) -> ExportedLinks {
        let member = self.memberships.get(slot);
        let current = member.filter(|it| self.bundles.by_number.contains_key(&it.bundle));
        let follower = self.links.get(slot).and_then(|links| links.follower.as_ref());
        let follower = follower.filter(|_| !self.entries[slot].is_gone());
        ExportedLinks {
            position: current.map(|member| member.position),
            is_dead_letter: member.is_some_and(|member| member.is_dead_letter),
            following: follower.map(|follower| follower.stage).unwrap_or_default(),
            replacing_since: self.still_replaceable(slot).map(|it| it.since),
        }
    }

    /// Takes a snapshot for an export. Only this call goes through every message in one step, since
    /// a backup that was taken in several could miss a job that a commit moves from one queue to
    /// another.
    pub fn snapshot(&self) -> Snapshot {
        let queues = self.users_queues(None).map(|queue| {
            let indexes =
                STATES.map(|state| queue.index(state)).into_iter().chain([&queue.remembered]);
            let mut messages = Vec::with_capacity(indexes.clone().map(|index| index.len()).sum());
            let slots = indexes.flat_map(|index| index.iter());
            let slots = slots.filter(|slot| self.first_sent_with(*slot).is_none());
            messages.extend(slots.map(|slot| SnapshotEntry::of(self, slot)));
            (queue.describe(), messages)
        });
        let topics = self.topic_names(None).filter_map(|(_, number)| {
            Some((number, self.describe_topic(number, Extent::default(), Timestamp::default())?))
        });
        Snapshot {
            schemas: self.schemas.all().cloned().collect(),
            bundles: self.snapshot_of_bundles(),
            queues: queues.collect(),
            topics: topics.collect(),
            schedules: self.all_schedules(None).collect(),
        }
    }
}
