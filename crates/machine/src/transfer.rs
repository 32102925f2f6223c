//! Takes a snapshot for an export, and puts back what an import brings.

use std::sync::Arc;

use millpond_core::export::{ExportedStatus, LeaseLine, MessageLine};
use millpond_core::internal::*;
use millpond_core::stored::StoredSchedule;
use millpond_core::{NewMessage, Queue, Result, Schema, State, Timestamp, Topic};
use millpond_schema::Validator;

use crate::journal::Purpose;
use crate::journal::codec::read_event;
use crate::journal::fields::Malformed;
use crate::journal::numbers::{Identity, Slot, TopicNumber};
use crate::journal::record::{
    Content, Flags, Id, Lease, Location, Overrides, Record, SchemaRecord, Status, bound,
};
use crate::topics::registry::Extent;
use crate::{Context, Machine};

/// The states in the order of export. An import numbers messages as it reads them, so this order
/// keeps the messages of each key in sequence.
const STATES: [State; 6] =
    [State::Leased, State::Scheduled, State::Ready, State::Dead, State::Done, State::Canceled];

/// The state of the whole machine at one moment, without the bodies of messages.
pub struct Snapshot {
    pub schemas: Vec<Arc<Validator>>,
    pub queues: Vec<(Queue, Vec<SnapshotEntry>)>,
    /// The topics, whose offsets the engine has to fill in.
    pub topics: Vec<(TopicNumber, Topic)>,
    pub schedules: Vec<StoredSchedule>,
}

/// The part of a message that was in memory when the snapshot was taken. It is small, since a
/// snapshot has one for each message.
pub struct SnapshotEntry {
    pub location: Location,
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
    expires_at: Option<Timestamp>,
    error_at: Option<Location>,
    lease: Option<Arc<Lease>>,
}

impl SnapshotEntry {
    fn of(machine: &Machine, slot: Slot) -> Self {
        let entry = &machine.entries[slot];
        let rare = RareFields {
            expires_at: entry.expires_at(),
            error_at: machine.error_location(slot),
            lease: entry.lease().cloned(),
        };
        Self {
            location: entry.location,
            generated_id: entry.generated_id(slot),
            time: machine.shown_time(slot),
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

    /// Returns the location of the record that holds the message's last error.
    pub fn error_at(&self) -> Option<Location> {
        self.rare.as_ref()?.error_at
    }

    /// Builds the message's line of the export. `record` is the record at `location`, and
    /// `last_error` the text at [`Self::error_at`].
    pub fn read(
        self,
        queue: &str,
        record: &[u8],
        last_error: Option<String>,
    ) -> Result<MessageLine, Malformed> {
        let (Record::Stored { id, key, priority, overrides, .. }, content) =
            Record::decode(record)?
        else {
            return Err(Malformed);
        };
        let id = Some(self.generated_id.map_or(id, Id::Generated).to_text());
        let key = key.map(Into::into);
        let Overrides { max_attempts, lease } = overrides;
        let mut message = NewMessage::from_parts(MessageParts {
            id,
            key,
            priority,
            max_attempts,
            lease,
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
        let RareFields { expires_at, lease, .. } = self.rare.map(|rare| *rare).unwrap_or_default();
        let exported = ExportedStatus {
            state: self.state,
            is_remembered,
            is_held: self.flags.has(Flags::HELD),
            is_in_line: self.place.is_some(),
            is_suspect: self.flags.has(Flags::UNANSWERED),
            attempt: self.attempts,
            created_at,
            time: self.time.unless_never(),
            expires_at,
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
    /// Takes a snapshot for an export. Only this call goes through every message in one step, since
    /// a backup that was taken in several could miss a job that a commit moves from one queue to
    /// another.
    pub fn snapshot(&self) -> Snapshot {
        let queues = self.users_queues(None).map(|queue| {
            let indexes =
                STATES.map(|state| queue.index(state)).into_iter().chain([&queue.remembered]);
            let mut messages = Vec::with_capacity(indexes.clone().map(|index| index.len()).sum());
            messages.extend(
                indexes.flat_map(|index| index.iter()).map(|slot| SnapshotEntry::of(self, slot)),
            );
            (queue.describe(), messages)
        });
        let topics = self.topic_names(None).filter_map(|(_, number)| {
            Some((number, self.describe_topic(number, Extent::default(), Timestamp::default())?))
        });
        Snapshot {
            schemas: self.schemas.all().cloned().collect(),
            queues: queues.collect(),
            topics: topics.collect(),
            schedules: self.all_schedules(None).collect(),
        }
    }

    /// Stores the imported messages whose ids the queue does not know, behind those that it has,
    /// and counts them. Limits and schemas are for new messages, and do not apply.
    pub fn restore(
        &mut self,
        cx: &mut Context,
        name: &str,
        messages: &[(NewMessage, ExportedStatus)],
    ) -> Result<u64> {
        let queue = self.existing(name)?;
        self.catch_up(cx, queue)?;
        let bytes = messages.iter().map(|(message, exported)| {
            let worker = exported.lease.as_ref().and_then(|lease| lease.worker.as_ref());
            bound::stored(message)
                + worker.into_iter().chain(&exported.last_error).map(String::len).sum::<usize>()
        });
        cx.journal.reserve(bytes.sum(), Purpose::Grow)?;
        let mut count = 0;
        for (message, exported) in messages {
            let Some(id) =
                message.parts().id.as_deref().filter(|id| self.lookup(queue, id).is_none())
            else {
                continue;
            };
            let record = Record::Stored {
                slot: self.entries.vacant(),
                queue,
                id: Id::Chosen(id),
                key: message.parts().key.as_deref(),
                priority: message.parts().priority,
                overrides: Overrides {
                    max_attempts: message.parts().max_attempts,
                    lease: message.parts().lease,
                },
                status: self.status_for(exported, cx.now),
                keeps_error: false,
            };
            self.emit_with(cx, record, Content::New { message, created_at: exported.created_at });
            count += 1;
        }
        self.after_change(cx, queue);
        Ok(count)
    }

    fn status_for<'a>(&mut self, exported: &'a ExportedStatus, now: Timestamp) -> Status<'a> {
        let ticket = self.take_ticket();
        let mut flags = Flags::default();
        flags.set(Flags::REMEMBERED, exported.is_remembered);
        flags.set(Flags::HELD, exported.is_held);
        flags.set(Flags::UNANSWERED, exported.is_suspect);
        let lease = exported.lease.as_ref().map(|lease| {
            self.next_token = self.next_token.wrapping_add(1);
            let worker = lease.worker.as_deref().map(Into::into);
            let extensions = lease.extensions;
            Arc::new(Lease {
                token: self.next_token,
                leased_at: lease.at,
                length: lease.length.0,
                extensions,
                worker,
            })
        });
        Status {
            state: exported.state,
            flags,
            time: exported.time.unwrap_or(if lease.is_some() { Timestamp::NEVER } else { now }),
            ticket,
            attempts: exported.attempt,
            place: exported.is_in_line.then_some(ticket),
            expires_at: exported.expires_at,
            wait: None,
            lease,
            error: exported.last_error.as_deref().filter(|_| !exported.is_remembered),
        }
    }

    /// Stores an imported version of a schema, unless that version exists.
    pub fn restore_schema(&mut self, cx: &mut Context, schema: &Schema) -> Result<()> {
        let Schema { name, version, created_at, schema: json, .. } = schema;
        if self.schema(&format!("{name}@{version}")).is_ok() {
            return Ok(());
        }
        self.check_room_for_schema()?;
        let record =
            SchemaRecord::Version { name, version: *version, created_at: *created_at, json };
        self.write(cx, Record::Schema(record), Purpose::Grow)
    }
}
