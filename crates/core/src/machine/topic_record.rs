//! The journal's records of topics and groups, and their bytes.

use std::time::Duration;

use super::fields::{Decoded, Malformed, Reader, Writer};
use super::topics::TopicNumber;
use crate::Retention;
use crate::time::millis;

pub const TOPIC: u8 = 6;
const TOPIC_DELETED: u8 = 7;
pub const GROUP: u8 = 8;
const GROUP_DELETED: u8 = 9;

#[derive(Clone, Copy)]
pub enum TopicRecord<'a> {
    /// A topic was created or changed, or copied forward.
    Topic {
        number: TopicNumber,
        name: &'a str,
        retention: Retention,
    },
    TopicDeleted {
        number: TopicNumber,
    },
    /// A group was created, or its cursor moved, or it was copied forward.
    Group {
        topic: TopicNumber,
        name: &'a str,
        cursor: u64,
    },
    GroupDeleted {
        topic: TopicNumber,
        name: &'a str,
    },
}

impl Writer<'_> {
    pub(super) fn topic_record(&mut self, record: &TopicRecord) {
        match *record {
            TopicRecord::Topic { number, name, retention } => {
                self.byte(TOPIC)
                    .number(number.0)
                    .text(name)
                    .limit(Some(retention.retain_for), millis);
                self.limit(Some(retention.retain_bytes), |bytes| bytes.min(1 << 62))
            }
            TopicRecord::TopicDeleted { number } => self.byte(TOPIC_DELETED).number(number.0),
            TopicRecord::Group { topic, name, cursor } => {
                self.byte(GROUP).number(topic.0).text(name).number(cursor)
            }
            TopicRecord::GroupDeleted { topic, name } => {
                self.byte(GROUP_DELETED).number(topic.0).text(name)
            }
        };
    }
}

impl<'a> Reader<'a> {
    pub(super) fn topic_record(&mut self, tag: u8) -> Decoded<TopicRecord<'a>> {
        let number = TopicNumber(self.small()?);
        Ok(match tag {
            TOPIC => TopicRecord::Topic {
                number,
                name: self.text()?,
                retention: Retention {
                    retain_for: self.limit(Duration::from_millis)?.ok_or(Malformed)?,
                    retain_bytes: self.limit(|bytes| bytes)?.ok_or(Malformed)?,
                },
            },
            TOPIC_DELETED => TopicRecord::TopicDeleted { number },
            GROUP => {
                TopicRecord::Group { topic: number, name: self.text()?, cursor: self.number()? }
            }
            GROUP_DELETED => TopicRecord::GroupDeleted { topic: number, name: self.text()? },
            _ => return Err(Malformed),
        })
    }
}
