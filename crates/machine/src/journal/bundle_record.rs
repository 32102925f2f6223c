//! The records of bundles and their members, and their bytes.

use millpond_core::Timestamp;
use millpond_core::internal::*;

use super::fields::{Decoded, Malformed, Reader, Writer};
use super::numbers::BundleNumber;

pub const BUNDLE: u8 = 38;
pub const BUNDLE_DELETED: u8 = 39;
pub const MEMBER: u8 = 40;
pub const MEMBER_DONE: u8 = 41;

const IS_FOLLOWED: u8 = 1;
const IS_IMPORTING: u8 = 2;

/// A change to a bundle. No record says that a member was canceled, purged or dropped: a member
/// that is not done, and whose job is gone, is lost. So no way of removing a job can forget it.
pub enum BundleRecord<'a> {
    /// A bundle was created or changed, or compaction copied its record.
    Bundle { number: BundleNumber, head: BundleHead },
    /// A bundle is gone, with all its members' records.
    Deleted { number: BundleNumber },
    /// A member was sent.
    Member { number: BundleNumber, position: u64, queue: &'a str, id: &'a str },
    /// A member was acked. `result` is empty if it has none.
    MemberDone { number: BundleNumber, position: u64, result: &'a str },
}

/// All that is stored of a bundle itself.
#[derive(Clone)]
pub struct BundleHead {
    pub name: std::sync::Arc<str>,
    pub created_at: Timestamp,
    /// The queues that its members and followers were sent to, in the order of their names.
    pub queues: Vec<String>,
    /// Whether it has had a follower. Until then it takes new members even if all have ended, since
    /// workers can be quicker than the sender.
    pub is_followed: bool,
    /// Whether an import has yet to bring all its jobs.
    pub is_importing: bool,
    /// When the last of its members and followers ended, if all have.
    pub ended_at: Option<Timestamp>,
}

impl Writer<'_> {
    pub(super) fn bundle_record(&mut self, record: &BundleRecord) {
        match record {
            BundleRecord::Bundle { number, head } => {
                let flags = u8::from(head.is_followed) * IS_FOLLOWED
                    + u8::from(head.is_importing) * IS_IMPORTING;
                self.byte(BUNDLE).number(number.0).text(&head.name).time(head.created_at);
                self.byte(flags).time(head.ended_at.unwrap_or(Timestamp::NEVER));
                for queue in &head.queues {
                    self.text(queue);
                }
            }
            BundleRecord::Deleted { number } => _ = self.byte(BUNDLE_DELETED).number(number.0),
            BundleRecord::Member { number, position, queue, id } => {
                self.byte(MEMBER).number(number.0).number(*position).text(queue).text(id);
            }
            BundleRecord::MemberDone { number, position, result } => {
                self.byte(MEMBER_DONE).number(number.0).number(*position).text(result);
            }
        }
    }
}

impl<'a> Reader<'a> {
    pub(super) fn bundle_record(&mut self, tag: u8) -> Decoded<BundleRecord<'a>> {
        let number = BundleNumber(self.ticket()?);
        Ok(match tag {
            BUNDLE => BundleRecord::Bundle { number, head: self.bundle_head()? },
            BUNDLE_DELETED => BundleRecord::Deleted { number },
            MEMBER => {
                let position = self.number()?;
                BundleRecord::Member { number, position, queue: self.text()?, id: self.text()? }
            }
            _ => {
                BundleRecord::MemberDone { number, position: self.number()?, result: self.text()? }
            }
        })
    }

    fn bundle_head(&mut self) -> Decoded<BundleHead> {
        let (name, created_at, flags) = (self.text()?.into(), self.time()?, self.byte()?);
        if flags & !(IS_FOLLOWED | IS_IMPORTING) != 0 {
            return Err(Malformed);
        }
        Ok(BundleHead {
            name,
            created_at,
            is_followed: flags & IS_FOLLOWED != 0,
            is_importing: flags & IS_IMPORTING != 0,
            ended_at: self.time()?.unless_never(),
            queues: std::iter::from_fn(|| {
                (!self.0.is_empty()).then(|| self.text().map(Into::into))
            })
            .collect::<Decoded<_>>()?,
        })
    }
}
