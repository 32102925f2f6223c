//! The types of the journal's records. `codec` encodes and decodes them.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::check::pairs_bytes;
use millpond_core::export::Following;
use millpond_core::internal::*;
use millpond_core::{Limit, NewMessage, Settings, State, Story, Timestamp};

use super::RECORD_OVERHEAD;
use super::bundle_record::BundleRecord;
use super::links::{Links, Membership};
use super::numbers::{Id, Identity, QueueNumber, Slot};
use super::story::Part;
use super::topic_record::TopicRecord;

/// The position of a record in the journal. A later record has a greater one, and the top 32 bits
/// are the number of its segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location(pub u64);

impl Location {
    pub fn segment(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// The location of a record, and the bytes that it takes there.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    pub location: Location,
    pub bytes: u32,
}

pub enum Record<'a> {
    /// A queue was created or changed, or compaction copied its record.
    Queue {
        number: QueueNumber,
        name: &'a str,
        paused: bool,
        settings: Box<Settings>,
    },
    /// A queue is gone, with all its messages.
    QueueDeleted {
        number: QueueNumber,
    },
    /// A message was sent, or compaction copied its record. Its [`Content`] follows.
    Stored {
        slot: Slot,
        queue: QueueNumber,
        id: Id<'a>,
        key: Option<&'a str>,
        priority: u32,
        overrides: Overrides,
        /// The job's place in a bundle, and that bundle's name, since the job can outlive it.
        member: Option<(Membership, &'a str)>,
        links: Option<Arc<Links>>,
        status: Status<'a>,
        /// Whether this is a copy of a message whose error or story is in other records.
        is_copy: bool,
    },
    /// One part of a job's story has a new value, or compaction copied it. An empty value removes
    /// the part.
    Story {
        slot: Slot,
        part: Part,
        value: &'a [u8],
    },
    /// A follower has reached a new stage.
    Following {
        slot: Slot,
        stage: Following,
    },
    /// A message has a new status.
    Moved {
        slot: Slot,
        status: Status<'a>,
    },
    /// Compaction copied a message's last error out of an old segment.
    Error {
        slot: Slot,
        text: &'a str,
    },
    /// A new message has reused a dead message's id, so the dead one gets this generated id.
    Renamed {
        slot: Slot,
        identity: Identity,
    },
    /// Each of these messages begins an attempt, under a lease that ends at `until`.
    Leased {
        slots: Cow<'a, [Slot]>,
        lease: Arc<Lease>,
        until: Timestamp,
    },
    Removed {
        slot: Slot,
    },
    /// Each of these messages is removed, in this order.
    RemovedAll {
        slots: Cow<'a, [Slot]>,
    },
    /// Deliveries were counted against a rate. The bucket replaces the one with the same `first`.
    Delivered {
        owner: Identity,
        bucket: RateBucket,
    },
    /// The clock was set back, so a rate's deliveries that lie in the future count as made now. The
    /// bucket replaces each of the owner's buckets whose `last` is no earlier than its own.
    Rewound {
        owner: Identity,
        bucket: RateBucket,
    },
    Bundle(BundleRecord<'a>),
    Schedule(ScheduleRecord<'a>),
    Schema(SchemaRecord<'a>),
    Topic(TopicRecord<'a>),
}

/// A count of the deliveries from `first` to `last`, made under a rate with this `per`.
#[derive(Clone, Copy)]
pub struct RateBucket {
    pub first: Timestamp,
    pub last: Timestamp,
    pub per: Duration,
    pub count: u64,
}

/// A change to a schedule. The JSON stays text here, so that compaction copies even what this
/// release cannot read.
pub enum ScheduleRecord<'a> {
    Plan { name: &'a str, json: &'a str },
    Progress { name: &'a str, json: &'a str },
    Deleted { name: &'a str },
}

pub enum SchemaRecord<'a> {
    Version {
        name: &'a str,
        version: u32,
        created_at: Timestamp,
        json: &'a str,
    },
    /// A schema is gone, with all its versions.
    Deleted {
        name: &'a str,
    },
}

/// The queue's settings that a message overrides.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Overrides {
    pub max_attempts: Option<Limit<u32>>,
    pub lease: Option<Limit<Duration>>,
}

/// The fields of a message that change during its life.
pub struct Status<'a> {
    pub state: State,
    pub flags: Flags,
    pub time: Timestamp,
    pub ticket: u64,
    pub attempts: u32,
    /// The message's position among those with the same key: the `ticket` (sequence number) that it
    /// had when it first fell due.
    pub place: Option<u64>,
    pub expiry: Option<Expiry>,
    /// The original start and end of a wait, kept in case the clock is set back and the wait has to
    /// be restarted. It is set for a delay or a backoff, but not for a message due at a given time.
    /// A lease or a finished message has it only after such a restart. For the latter, both times
    /// are when the message finished.
    pub wait: Option<Wait>,
    /// The message's lease. With [`Flags::CAN_BE_LATE`], `None` keeps the lease that has lapsed.
    pub lease: Option<Arc<Lease>>,
    /// The message's new error. `None` keeps the old one, so that a long error is not written with
    /// each change.
    pub error: Option<&'a str>,
}

/// The end of a message's `ttl`.
#[derive(Clone, Copy, PartialEq)]
pub struct Expiry {
    pub at: Timestamp,
    /// When the `ttl` began to count, if it is the queue's, and so changes with that setting.
    pub from: Option<Timestamp>,
}

/// The start and the end of a lease, a delay or a backoff.
#[derive(Clone, Copy)]
pub struct Wait {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Status<'_> {
    /// Returns the status of a message that has had no attempt.
    pub fn new(state: State, time: Timestamp, ticket: u64) -> Self {
        Self {
            state,
            flags: Flags::default(),
            time,
            ticket,
            attempts: 0,
            place: None,
            expiry: None,
            wait: None,
            lease: None,
            error: None,
        }
    }
}

/// A worker's lease. Messages that were leased together share one, and their receipts differ by
/// their slots.
#[derive(Clone, PartialEq, Eq)]
pub struct Lease {
    pub token: u64,
    pub leased_at: Timestamp,
    pub length: Limit<Duration>,
    pub extensions: u32,
    pub worker: Option<Arc<str>>,
}

/// The part of a stored message that stays on disk.
#[derive(Clone, Copy)]
pub enum Content<'a> {
    New { message: &'a NewMessage, created_at: Timestamp },
    Encoded(&'a [u8]),
}

impl Content<'_> {
    pub const NONE: Self = Self::Encoded(&[]);
}

/// The yes-or-no facts of a message, as the bits that its records store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(pub u8);

impl Flags {
    /// The sender chose the id.
    pub const CHOSEN_ID: Self = Self(1);
    /// The message is gone, and only its id is kept, to refuse duplicates.
    pub const REMEMBERED: Self = Self(2);
    /// The message's last attempt ended with no answer. That worker may still be running it, or may
    /// have been crashed by it.
    pub const UNANSWERED: Self = Self(4);
    /// The chosen id is longer than `apply::SHORT_ID_BYTES`, which counts towards the record's
    /// size.
    pub const LONG_ID: Self = Self(8);
    /// The message is ready, but cannot be received yet: its key's order, `key_concurrency` or
    /// `key_rate` holds it back.
    pub const HELD: Self = Self(16);
    /// A worker has received the message and released it.
    pub const RELEASED: Self = Self(32);
    /// The message keeps its lapsed lease, which can still be settled late.
    pub const CAN_BE_LATE: Self = Self(64);
    /// A done or canceled message keeps the lease of the attempt that it ended in, for its story.
    pub const KEEPS_LEASE: Self = Self::CAN_BE_LATE;
    /// A done or canceled message is among those that `keep_last` keeps.
    pub const RECENT: Self = Self(128);
    /// A dead message is on its way to its dead-letter queue. With `REMEMBERED` it has arrived, and
    /// what is left here can still be read.
    pub const LEAVING: Self = Self::RECENT;

    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    pub fn is_only_an_id(self) -> bool {
        self.has(Self::REMEMBERED) && !self.has(Self::LEAVING)
    }

    pub fn set(&mut self, flag: Self, on: bool) {
        self.0 = if on { self.0 | flag.0 } else { self.0 & !flag.0 };
    }
}

/// Upper bounds on the sizes of records, for reserving room.
pub mod bound {
    use super::*;

    /// The size of any record, apart from its texts and its content.
    pub const RECORD: usize = RECORD_OVERHEAD + 154;

    pub const TOPIC_RECORD: usize = RECORD + millpond_core::check::MAX_NAME_BYTES;
    pub const MOVE: usize = crate::journal::MOVE_BYTES;

    /// The size of the record of a schedule's progress after a run.
    pub const PROGRESS: usize = TOPIC_RECORD + 4096;

    /// Returns the exact size of a record that has no content. It encodes the record to find out,
    /// so use it only for rare ones.
    pub fn exactly(record: &Record) -> usize {
        let mut bytes = Vec::new();
        record.encode(Content::NONE, &mut bytes);
        RECORD_OVERHEAD + bytes.len()
    }

    pub fn queue(name: &str, settings: &Settings) -> usize {
        RECORD + name.len() + 2048 + pairs_bytes(&settings.labels) + 6 * settings.labels.len()
    }

    pub fn stored(message: &NewMessage) -> usize {
        let texts = [&message.parts().id, &message.parts().key, &message.parts().content_type]
            .into_iter()
            .flatten()
            .map(String::len);
        let headers = pairs_bytes(&message.parts().headers) + 6 * message.parts().headers.len();
        let links = message.parts().options.as_ref().map_or(0, |it| Links::bound(it.bundles()));
        RECORD + texts.sum::<usize>() + headers + links + message.parts().body.len()
    }

    pub fn story(story: &Story) -> usize {
        let json = [&story.result, &story.progress].into_iter().flatten().map(|it| it.as_str());
        let attempts =
            story.attempts.iter().flat_map(|it| [it.worker.as_deref(), it.error.as_deref()]);
        let texts =
            attempts.map(Option::unwrap_or_default).chain(json).chain(story.replaced_by.as_deref());
        texts.map(|text| MOVE + text.len()).sum()
    }

    pub fn bundle<'a>(name: &str, queues: impl Iterator<Item = &'a str>) -> usize {
        MOVE + name.len() + queues.map(|queue| queue.len() + 2).sum::<usize>()
    }
}
