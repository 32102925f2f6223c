//! Encodes and decodes journal records and topic entries, as `docs/file-format.md` describes them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::stored::settings::SettingsV1;
use millpond_core::time::millis;
use millpond_core::{Event, NewMessage, Settings, State};

use super::bundle_record::{BUNDLE, BUNDLE_DELETED, MEMBER_DONE, MEMBERS};
use super::event_time::{EventTime, Rewound};
use super::fields::{Decoded, HAS_FIELDS, Malformed, Reader, Writer};
use super::numbers::{Identity, QueueNumber, Slot};
use super::record::{
    Content, Expiry, Flags, Lease, Overrides, RateBucket, Record, ScheduleRecord, SchemaRecord,
    Status, Wait, bound,
};
use super::story::Part;
use super::topic_record::{GROUP, TOPIC};

const QUEUE: u8 = 1;
const QUEUE_DELETED: u8 = 2;
const STORED: u8 = 3;
const MOVED: u8 = 4;
const REMOVED: u8 = 5;
// 6 to 9 are the tags of `topic_record`.
const DELIVERED: u8 = 10;
const SCHEDULE: u8 = 11;
const PROGRESS: u8 = 12;
const SCHEDULE_DELETED: u8 = 13;
const SCHEMA: u8 = 14;
const SCHEMA_DELETED: u8 = 15;
const LEASED: u8 = 16;
const COPIED: u8 = 32;
const ERROR: u8 = 33;
const RENAMED: u8 = 34;
const REWOUND: u8 = 35;
const STORY: u8 = 36;
const FOLLOWING: u8 = 37;
// 38 to 41 are the tags of `bundle_record`.
const REMOVED_ALL: u8 = 42;
const QUEUE_WITH_FIELDS: u8 = QUEUE | HAS_FIELDS;
const STORED_WITH_LINKS: u8 = STORED | HAS_FIELDS;
const COPIED_WITH_LINKS: u8 = COPIED | HAS_FIELDS;
/// The bit that is added to a content's count of headers if tagged fields follow the headers.
const CONTENT_HAS_FIELDS: u64 = 1024;
/// The tag of the only field that a content can have: the clock's times for a topic's message that
/// was published after the clock was set far back. See `event_time`.
const REWOUND_TIME: u8 = 1;

// A status starts with a byte that has its state in the low three bits. The other bits say which
// optional fields follow.
const STATE_MASK: u8 = 7;
const HAS_EXPIRY: u8 = 8;
const HAS_LEASE: u8 = 16;
const HAS_ERROR: u8 = 32;
const HAS_PLACE: u8 = 64;
const HAS_WAIT: u8 = 128;
/// A bit above a status's attempts, which says that its expiry has the time that it counts from.
const HAS_TTL_START: u64 = 1 << 32;

impl<'a> Record<'a> {
    pub fn encode(&self, content: Content, out: &mut Vec<u8>) {
        let mut out = Writer(out);
        match self {
            Self::Queue { number, name, paused, settings } => {
                out.byte(QUEUE_WITH_FIELDS).settings(settings);
                out.number(number.0).text(name).byte((*paused).into());
            }
            Self::QueueDeleted { number } => _ = out.byte(QUEUE_DELETED).number(number.0),
            Self::Stored {
                slot,
                queue,
                id,
                key,
                priority,
                overrides,
                member,
                links,
                status,
                is_copy,
            } => {
                let tag = if *is_copy { COPIED } else { STORED };
                if member.is_some() || links.is_some() {
                    out.byte(tag | HAS_FIELDS).links(*member, links.as_deref());
                } else {
                    out.byte(tag);
                }
                out.number(slot.0).number(queue.0).number(*priority);
                out.id(*id).text(key.unwrap_or_default());
                out.limit(overrides.max_attempts, u64::from)
                    .limit(overrides.lease, millis)
                    .status(status);
                out.content(content);
            }
            Self::Moved { slot, status } => out.byte(MOVED).number(slot.0).status(status),
            Self::Story { slot, part, value } => {
                out.byte(STORY).number(slot.0).number(part.0).bytes(value);
            }
            Self::Following { slot, stage } => _ = out.byte(FOLLOWING).number(slot.0).stage(*stage),
            Self::Bundle(record) => out.bundle_record(record),
            Self::Error { slot, text } => _ = out.byte(ERROR).number(slot.0).text(text),
            Self::Renamed { slot, identity } => {
                _ = out.byte(RENAMED).number(slot.0).bytes(&identity.0)
            }
            Self::Leased { slots, lease, until } => {
                out.byte(LEASED).time(*until).lease(lease);
                out.slots(slots);
            }
            Self::Removed { slot } => _ = out.byte(REMOVED).number(slot.0),
            Self::RemovedAll { slots } => out.byte(REMOVED_ALL).slots(slots),
            Self::Delivered { owner, bucket } => out.byte(DELIVERED).bytes(&owner.0).bucket(bucket),
            Self::Rewound { owner, bucket } => out.byte(REWOUND).bytes(&owner.0).bucket(bucket),
            Self::Schedule(ScheduleRecord::Plan { name, json }) => {
                out.byte(SCHEDULE).text(name).bytes(json.as_bytes());
            }
            Self::Schedule(ScheduleRecord::Progress { name, json }) => {
                out.byte(PROGRESS).text(name).bytes(json.as_bytes());
            }
            Self::Schedule(ScheduleRecord::Deleted { name }) => {
                out.byte(SCHEDULE_DELETED).text(name);
            }
            Self::Schema(SchemaRecord::Version { name, version, created_at, json }) => {
                out.byte(SCHEMA).text(name).number(*version).time(*created_at).text(json);
            }
            Self::Schema(SchemaRecord::Deleted { name }) => _ = out.byte(SCHEMA_DELETED).text(name),
            Self::Topic(record) => out.topic_record(record),
        }
    }

    /// Returns whether an encoded record is of a kind that compaction may have to copy forward.
    /// Other records never outlive their segment.
    pub fn can_be_live(bytes: &[u8]) -> bool {
        let mut input = Reader(bytes);
        match input.byte().map(|tag| tag & !HAS_FIELDS) {
            Ok(MOVED) => {
                input.number().and(input.byte()).is_ok_and(|fields| fields & HAS_ERROR != 0)
            }
            Ok(STORED | COPIED | ERROR | DELIVERED | REWOUND) => true,
            Ok(STORY | BUNDLE | MEMBERS) => true,
            Ok(MEMBER_DONE) => {
                let result_bytes = input.number().and(input.number()).and(input.number());
                result_bytes.is_ok_and(|bytes| bytes > 0)
            }
            Ok(QUEUE | TOPIC | GROUP | SCHEDULE | PROGRESS | SCHEMA) => true,
            _ => false,
        }
    }

    /// Returns the slot of an encoded [`Self::Stored`], or `None` for any other record.
    #[inline]
    pub(crate) fn stored_slot(bytes: &[u8]) -> Option<Slot> {
        let mut input = Reader(bytes);
        match input.byte().ok()? {
            STORED | COPIED => {}
            STORED_WITH_LINKS | COPIED_WITH_LINKS => input.fields(|_, _| Ok(())).ok()?,
            _ => return None,
        }
        input.small().ok().map(Slot)
    }

    /// Returns the slot of a message and the error that this record gives it, if the record has an
    /// error.
    pub(crate) fn error(&self) -> Option<(Slot, &'a str)> {
        match self {
            Self::Stored { slot, status, .. } | Self::Moved { slot, status } => {
                Some((*slot, status.error?))
            }
            Self::Error { slot, text } => Some((*slot, text)),
            _ => None,
        }
    }

    /// Decodes a record, and returns it with its content, which stays encoded. An unknown field is
    /// refused, since compaction would drop it.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Decoded<(Self, &'a [u8])> {
        let mut input = Reader(bytes);
        let record = match input.byte()? {
            QUEUE => Self::Queue {
                number: QueueNumber(input.small()?),
                name: input.text()?,
                paused: input.byte()? != 0,
                settings: Box::new(settings_of_version_1(input.rest_as_text()?)?),
            },
            QUEUE_WITH_FIELDS => Self::Queue {
                settings: Box::new(input.settings()?),
                number: QueueNumber(input.small()?),
                name: input.text()?,
                paused: input.byte()? != 0,
            },
            QUEUE_DELETED => Self::QueueDeleted { number: QueueNumber(input.small()?) },
            tag @ (STORED | COPIED | STORED_WITH_LINKS | COPIED_WITH_LINKS) => {
                let (member, links) =
                    if tag & HAS_FIELDS != 0 { input.links()? } else { (None, None) };
                Self::Stored {
                    member,
                    links,
                    slot: Slot(input.small()?),
                    queue: QueueNumber(input.small()?),
                    priority: input.small()?,
                    id: input.id()?,
                    key: input.optional_text()?,
                    overrides: Overrides {
                        max_attempts: input.limit(|attempts| attempts as u32)?,
                        lease: input.limit(Duration::from_millis)?,
                    },
                    status: input.status()?,
                    is_copy: tag & !HAS_FIELDS == COPIED,
                }
            }
            STORY => Self::Story {
                slot: Slot(input.small()?),
                part: Some(Part(input.small()?)).filter(|part| part.is_known()).ok_or(Malformed)?,
                value: std::mem::take(&mut input.0),
            },
            FOLLOWING => Self::Following { slot: Slot(input.small()?), stage: input.stage()? },
            tag @ (BUNDLE | BUNDLE_DELETED | MEMBERS | MEMBER_DONE) => {
                Self::Bundle(input.bundle_record(tag)?)
            }
            ERROR => Self::Error { slot: Slot(input.small()?), text: input.text()? },
            RENAMED => {
                Self::Renamed { slot: Slot(input.small()?), identity: Identity(input.array()?) }
            }
            MOVED => Self::Moved { slot: Slot(input.small()?), status: input.status()? },
            LEASED => Self::Leased {
                until: input.time()?,
                lease: input.lease()?,
                slots: input.slots()?.into(),
            },
            REMOVED => Self::Removed { slot: Slot(input.small()?) },
            REMOVED_ALL => Self::RemovedAll { slots: input.slots()?.into() },
            DELIVERED => {
                Self::Delivered { owner: Identity(input.array()?), bucket: input.bucket()? }
            }
            REWOUND => Self::Rewound { owner: Identity(input.array()?), bucket: input.bucket()? },
            SCHEDULE => Self::Schedule(ScheduleRecord::Plan {
                name: input.text()?,
                json: input.rest_as_text()?,
            }),
            PROGRESS => Self::Schedule(ScheduleRecord::Progress {
                name: input.text()?,
                json: input.rest_as_text()?,
            }),
            SCHEDULE_DELETED => Self::Schedule(ScheduleRecord::Deleted { name: input.text()? }),
            SCHEMA => Self::Schema(SchemaRecord::Version {
                name: input.text()?,
                version: input.small()?,
                created_at: input.time()?,
                json: input.text()?,
            }),
            SCHEMA_DELETED => Self::Schema(SchemaRecord::Deleted { name: input.text()? }),
            tag => Self::Topic(input.topic_record(tag)?),
        };
        Ok((record, input.0))
    }
}

fn settings_of_version_1(json: &str) -> Decoded<Settings> {
    serde_json::from_str::<SettingsV1>(json).map(Into::into).or(Err(Malformed))
}

/// Encodes an entry of a topic's log, which is a message's content with no record around it.
pub fn encode_event(message: &NewMessage, time: EventTime, out: &mut Vec<u8>) {
    Writer(out).new_content(message, time);
}

/// Returns the most bytes that a message can take in a topic's log, including its frame.
pub fn event_bound(message: &NewMessage) -> usize {
    bound::stored(message)
}

impl EventTime {
    /// Reads the time of an entry of a topic's log. A malformed entry gets the earliest time, so
    /// that a search can go on. [`read_event`] reports the damage.
    pub fn read(entry: &[u8]) -> Self {
        Reader(entry).content_head(|_, _| ()).map(|(time, _)| time).unwrap_or_default()
    }
}

#[inline(always)]
pub fn read_event(offset: u64, entry: &[u8]) -> Decoded<Event> {
    let mut input = Reader(entry);
    let mut headers = BTreeMap::new();
    let (time, content_type) =
        input.content_head(|name, value| _ = headers.insert(name.into(), value.into()))?;
    Ok(EventFields {
        offset,
        body: input.0.to_vec(),
        content_type: content_type.map(Into::into),
        headers,
        created_at: time.shown(),
        receipt: String::new(),
        attempt: 0,
    }
    .build())
}

impl Writer<'_> {
    fn status(&mut self, status: &Status) {
        let bit = |bit, present: bool| if present { bit } else { 0 };
        let fields = bit(HAS_EXPIRY, status.expiry.is_some())
            | bit(HAS_LEASE, status.lease.is_some())
            | bit(HAS_ERROR, status.error.is_some())
            | bit(HAS_PLACE, status.place.is_some())
            | bit(HAS_WAIT, status.wait.is_some());
        self.byte(status.state as u8 | fields).byte(status.flags.0);
        let ttl_start = status.expiry.and_then(|expiry| expiry.from);
        let attempts = u64::from(status.attempts) | ttl_start.map_or(0, |_| HAS_TTL_START);
        self.time(status.time).number(status.ticket).number(attempts);
        if let Some(place) = status.place {
            self.number(place);
        }
        if let Some(expiry) = status.expiry {
            self.time(expiry.at);
        }
        if let Some(time) = ttl_start {
            self.time(time);
        }
        if let Some(Wait { start, end }) = status.wait {
            self.time(start).time(end);
        }
        if let Some(lease) = &status.lease {
            self.lease(lease);
        }
        if let Some(error) = &status.error {
            self.text(error);
        }
    }

    fn bucket(&mut self, bucket: &RateBucket) {
        self.time(bucket.first).time(bucket.last).number(millis(bucket.per)).number(bucket.count);
    }

    fn lease(&mut self, lease: &Lease) {
        self.bytes(&lease.token.to_le_bytes()).time(lease.leased_at);
        self.limit(Some(lease.length), millis).number(lease.extensions);
        self.text(lease.worker.as_deref().unwrap_or_default());
    }

    fn slots(&mut self, slots: &[Slot]) {
        for slot in slots {
            self.number(slot.0);
        }
    }

    fn content(&mut self, content: Content) {
        match content {
            Content::Encoded(bytes) => _ = self.bytes(bytes),
            Content::New { message, created_at } => self.new_content(message, created_at.into()),
        }
    }

    #[inline]
    fn new_content(&mut self, message: &NewMessage, time: EventTime) {
        self.time(time.stamp).text(message.parts().content_type.as_deref().unwrap_or_default());
        self.number(
            message.parts().headers.len() as u64 + time.rewound.map_or(0, |_| CONTENT_HAS_FIELDS),
        );
        for (name, value) in &message.parts().headers {
            self.text(name).text(value);
        }
        if let Some(Rewound { since, at, shown }) = time.rewound {
            self.field(REWOUND_TIME, |out| _ = out.time(since).time(at).time(shown)).end_fields();
        }
        self.bytes(&message.parts().body);
    }
}

impl<'a> Reader<'a> {
    /// Reads a content up to its body, and returns its time and its content type.
    #[inline(always)]
    fn content_head(
        &mut self,
        mut on_header: impl FnMut(&'a str, &'a str),
    ) -> Decoded<(EventTime, Option<&'a str>)> {
        let mut time = EventTime::from(self.time()?);
        let content_type = self.optional_text()?;
        let count = self.number()?;
        for _ in 0..count & !CONTENT_HAS_FIELDS {
            on_header(self.text()?, self.text()?);
        }
        if count & CONTENT_HAS_FIELDS != 0 {
            // Unknown fields are skipped. That loses nothing, since compaction copies a content's
            // bytes unchanged.
            self.fields(|tag, mut value| {
                if tag == REWOUND_TIME {
                    let since = value.time()?;
                    let at = value.time()?;
                    let shown = value.time()?;
                    time.rewound = Some(Rewound { since, at, shown });
                }
                Ok(())
            })?;
        }
        Ok((time, content_type))
    }

    #[inline(always)]
    fn status(&mut self) -> Decoded<Status<'a>> {
        let [fields, flags] = self.array()?;
        let state = *State::ALL.get(usize::from(fields & STATE_MASK)).ok_or(Malformed)?;
        let has = |field| fields & field != 0;
        let is_unknown = (Flags(flags).has(Flags::RECENT) && !state.is_finished())
            || (has(HAS_WAIT) && state == State::Ready);
        let has_fitting_lease = match Flags(flags).has(Flags::CAN_BE_LATE) {
            true => state != State::Leased,
            false => has(HAS_LEASE) == (state == State::Leased),
        };
        let cannot_be_held = state != State::Ready || !has(HAS_PLACE);
        if is_unknown || !has_fitting_lease || (cannot_be_held && Flags(flags).has(Flags::HELD)) {
            return Err(Malformed);
        }
        let (time, ticket, attempts) = (self.time()?, self.ticket()?, self.number()?);
        let has_ttl_start = attempts & HAS_TTL_START != 0;
        Ok(Status {
            state,
            flags: Flags(flags),
            time,
            ticket,
            attempts: (attempts & !HAS_TTL_START).try_into().map_err(|_| Malformed)?,
            place: has(HAS_PLACE).then(|| self.number()).transpose()?,
            expiry: has(HAS_EXPIRY).then(|| self.expiry(has_ttl_start)).transpose()?,
            wait: has(HAS_WAIT).then(|| self.wait()).transpose()?,
            lease: has(HAS_LEASE).then(|| self.lease()).transpose()?,
            error: has(HAS_ERROR).then(|| self.text()).transpose()?,
        })
    }

    fn expiry(&mut self, has_start: bool) -> Decoded<Expiry> {
        Ok(Expiry { at: self.time()?, from: has_start.then(|| self.time()).transpose()? })
    }

    /// Reads slots up to the end of the record.
    fn slots(&mut self) -> Decoded<Vec<Slot>> {
        std::iter::from_fn(|| (!self.0.is_empty()).then(|| self.small().map(Slot))).collect()
    }

    fn wait(&mut self) -> Decoded<Wait> {
        Ok(Wait { start: self.time()?, end: self.time()? })
    }

    fn bucket(&mut self) -> Decoded<RateBucket> {
        Ok(RateBucket {
            first: self.time()?,
            last: self.time()?,
            per: Duration::from_millis(self.number()?),
            count: self.number()?,
        })
    }

    fn lease(&mut self) -> Decoded<Arc<Lease>> {
        Ok(Arc::new(Lease {
            token: u64::from_le_bytes(self.array()?),
            leased_at: self.time()?,
            length: self.limit(Duration::from_millis)?.ok_or(Malformed)?,
            extensions: self.small()?,
            worker: self.optional_text()?.map(Into::into),
        }))
    }
}
