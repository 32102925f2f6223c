//! The journal's records of topics and groups, and their encoding.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::time::millis;
use millpond_core::{Backoff, Limit, Retention, Retries, Timestamp};

use super::fields::{Decoded, HAS_FIELDS, Malformed, Reader, Writer};
use super::numbers::TopicNumber;

pub const TOPIC: u8 = 6;
const TOPIC_DELETED: u8 = 7;
pub const GROUP: u8 = 8;
const GROUP_DELETED: u8 = 9;
const TOPIC_WITH_FIELDS: u8 = TOPIC | HAS_FIELDS;
const GROUP_WITH_FIELDS: u8 = GROUP | HAS_FIELDS;

// The tags of a topic's fields.
const DROP_UNREAD: u8 = 1;
const IMPORTED_AT: u8 = 2;

// The tags of a group's fields.
const MAX_ATTEMPTS: u8 = 1;
const BACKOFF: u8 = 2;
const DEAD_LETTER_QUEUE: u8 = 3;
const SKIPPED: u8 = 4;
const FINISHED: u8 = 5;
const HEAD: u8 = 6;

pub enum TopicRecord<'a> {
    /// A topic was created or changed, or compaction copied its record.
    Topic {
        number: TopicNumber,
        name: &'a str,
        retention: Retention,
        imported_at: Option<Timestamp>,
    },
    TopicDeleted {
        number: TopicNumber,
    },
    /// A group was created, its settings or progress changed, or compaction copied its record.
    Group {
        topic: TopicNumber,
        name: &'a str,
        stored: Box<StoredGroup>,
    },
    GroupDeleted {
        topic: TopicNumber,
        name: &'a str,
    },
}

/// The part of a group's state that outlasts a restart.
#[derive(Clone, Default, PartialEq)]
pub struct StoredGroup {
    pub cursor: u64,
    pub retries: Retries,
    pub skipped: Skipped,
    /// Some of the finished offsets above the cursor, in order.
    pub finished: Vec<Range<u64>>,
    pub head: Option<Head>,
}

/// How many messages left the topic, usually through retention, before a group finished them.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Skipped {
    pub total: u64,
    /// How many of the `total` no poll has reported yet.
    pub unreported: u64,
}

/// The attempts at the message at a group's cursor.
#[derive(Clone, PartialEq)]
pub struct Head {
    pub attempt: u32,
    pub leases: Option<Leases>,
    pub error: Option<Arc<str>>,
}

/// The leases of `count` messages from a group's cursor on. They differ only in their tokens, which
/// count up from `token`.
#[derive(Clone, Copy, PartialEq)]
pub struct Leases {
    pub count: u64,
    pub token: u64,
    pub due: Timestamp,
    pub length: Limit<Duration>,
}

impl Writer<'_> {
    pub(crate) fn topic_record(&mut self, record: &TopicRecord) {
        match record {
            TopicRecord::Topic { number, name, retention, imported_at } => {
                self.byte(TOPIC_WITH_FIELDS);
                self.field(DROP_UNREAD, |out| _ = out.byte(retention.drop_unread.into()));
                if let Some(time) = imported_at {
                    self.field(IMPORTED_AT, |out| _ = out.time(*time));
                }
                self.end_fields().number(number.0).text(name);
                self.limit(Some(retention.retain_for), millis);
                self.limit(Some(retention.retain_bytes), |bytes| bytes.min(1 << 62))
            }
            TopicRecord::TopicDeleted { number } => self.byte(TOPIC_DELETED).number(number.0),
            TopicRecord::Group { topic, name, stored } => {
                self.byte(GROUP_WITH_FIELDS).group_fields(stored);
                self.number(topic.0).text(name).number(stored.cursor)
            }
            TopicRecord::GroupDeleted { topic, name } => {
                self.byte(GROUP_DELETED).number(topic.0).text(name)
            }
        };
    }

    /// Writes a group's tagged fields. Each ack writes this record, so a field that has its default
    /// is left out.
    fn group_fields(&mut self, stored: &StoredGroup) {
        let Retries { max_attempts, backoff, dead_letter_queue } = &stored.retries;
        if let Some(most) = max_attempts.finite() {
            self.field(MAX_ATTEMPTS, |out| _ = out.number(most));
        }
        if *backoff != Retries::default().backoff {
            let Backoff { min, max, .. } = *backoff;
            self.field(BACKOFF, |out| _ = out.number(millis(min)).number(millis(max)));
        }
        if let Some(queue) = dead_letter_queue {
            self.field(DEAD_LETTER_QUEUE, |out| _ = out.text(queue));
        }
        if let Skipped { total: total @ 1.., unreported } = stored.skipped {
            self.field(SKIPPED, |out| _ = out.number(total).number(unreported));
        }
        if !stored.finished.is_empty() {
            self.field(FINISHED, |out| {
                for run in &stored.finished {
                    out.number(run.start).number(run.end - run.start);
                }
            });
        }
        if let Some(Head { attempt, leases, error }) = &stored.head {
            self.field(HEAD, |out| {
                out.number(*attempt).number(leases.map_or(0, |leases| leases.count));
                if let Some(Leases { token, due, length, .. }) = *leases {
                    out.bytes(&token.to_le_bytes()).time(due).limit(Some(length), millis);
                }
                if let Some(error) = error {
                    out.text(error);
                }
            });
        }
        self.end_fields();
    }
}

impl<'a> Reader<'a> {
    pub(crate) fn topic_record(&mut self, tag: u8) -> Decoded<TopicRecord<'a>> {
        match tag {
            TOPIC | TOPIC_WITH_FIELDS => self.topic(tag == TOPIC_WITH_FIELDS),
            GROUP | GROUP_WITH_FIELDS => self.group(tag == GROUP_WITH_FIELDS),
            TOPIC_DELETED => Ok(TopicRecord::TopicDeleted { number: TopicNumber(self.small()?) }),
            GROUP_DELETED => Ok(TopicRecord::GroupDeleted {
                topic: TopicNumber(self.small()?),
                name: self.text()?,
            }),
            _ => Err(Malformed),
        }
    }

    fn topic(&mut self, has_fields: bool) -> Decoded<TopicRecord<'a>> {
        let mut drop_unread = None;
        let mut imported_at = None;
        if has_fields {
            self.fields(|tag, mut value| {
                match tag {
                    DROP_UNREAD => drop_unread = Some(value.byte()? != 0),
                    IMPORTED_AT => imported_at = Some(value.time()?),
                    _ => return Err(Malformed),
                }
                Ok(())
            })?;
        }
        let number = TopicNumber(self.small()?);
        let name = self.text()?;
        let retain_for = self.limit(Duration::from_millis)?.ok_or(Malformed)?;
        let retention = RetentionFields {
            retain_for,
            retain_bytes: self.limit(|bytes| bytes)?.ok_or(Malformed)?,
            drop_unread: drop_unread.unwrap_or(Retention::drop_unread_of_version_1(retain_for)),
        }
        .build();
        Ok(TopicRecord::Topic { number, name, retention, imported_at })
    }

    fn group(&mut self, has_fields: bool) -> Decoded<TopicRecord<'a>> {
        let mut stored = Box::<StoredGroup>::default();
        if has_fields {
            self.fields(|tag, value| value.group_field(tag, &mut stored))?;
        }
        let topic = TopicNumber(self.small()?);
        let name = self.text()?;
        stored.cursor = self.number()?;
        Ok(TopicRecord::Group { topic, name, stored })
    }

    fn group_field(mut self, tag: u8, stored: &mut StoredGroup) -> Decoded<()> {
        match tag {
            MAX_ATTEMPTS => stored.retries.max_attempts = self.small()?.into(),
            BACKOFF => {
                let min = Duration::from_millis(self.number()?);
                let max = Duration::from_millis(self.number()?);
                stored.retries.backoff = BackoffFields { min, max }.build();
            }
            DEAD_LETTER_QUEUE => stored.retries.dead_letter_queue = Some(self.text()?.into()),
            SKIPPED => {
                stored.skipped = Skipped { total: self.number()?, unreported: self.number()? };
            }
            FINISHED => {
                while !self.0.is_empty() {
                    let start = self.number()?;
                    stored.finished.push(start..start + self.number()?);
                }
            }
            HEAD => {
                let attempt = self.small()?;
                let count = self.number()?;
                let mut leases = None;
                if count > 0 {
                    let token = u64::from_le_bytes(self.array()?);
                    let due = self.time()?;
                    let length = self.limit(Duration::from_millis)?.ok_or(Malformed)?;
                    leases = Some(Leases { count, token, due, length });
                }
                let error = (!self.0.is_empty()).then(|| self.text()).transpose()?.map(Into::into);
                stored.head = Some(Head { attempt, leases, error });
            }
            _ => return Err(Malformed),
        }
        Ok(())
    }
}
