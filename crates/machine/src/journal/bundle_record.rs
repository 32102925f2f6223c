//! The records of bundles and their members, and their bytes.

use millpond_core::Timestamp;
use millpond_core::internal::*;

use super::fields::{Decoded, Malformed, Reader, Writer};
use super::numbers::{BundleNumber, Id};

pub const BUNDLE: u8 = 38;
pub const BUNDLE_DELETED: u8 = 39;
pub const MEMBERS: u8 = 40;
pub const MEMBER_DONE: u8 = 41;

/// The most members that one record names. Reading one member reads the whole record.
pub const MOST_LISTED: u8 = u64::BITS as u8;

const IS_FOLLOWED: u8 = 1;
const IS_IMPORTING: u8 = 2;

/// A change to a bundle. No record says that a member was canceled, purged or dropped: a member
/// that is not done, and whose job is gone, is lost. So no way of removing a job can forget it.
pub enum BundleRecord<'a> {
    /// A bundle was created or changed, or compaction copied its record.
    Bundle { number: BundleNumber, head: BundleHead },
    /// A bundle is gone, with all its members' records.
    Deleted { number: BundleNumber },
    /// Members were sent to one queue, or compaction copied their record. They have the positions from
    /// `first` on. `done` has a bit for each, which is set if it had been acked by then.
    Members { number: BundleNumber, first: u64, queue: &'a str, ids: MemberIds<'a>, done: u64 },
    /// A member was acked. Without a result the record is never copied, since its segment can go only
    /// after the member's own record has been copied, with its bit in `done`.
    MemberDone { number: BundleNumber, position: u64, result: &'a str },
}

/// The ids of the members in one record, as [`Writer::id`] has written them.
#[derive(Clone, Copy)]
pub struct MemberIds<'a> {
    pub count: u8,
    pub bytes: &'a [u8],
}

impl<'a> MemberIds<'a> {
    pub fn get(self, index: u8) -> Decoded<Id<'a>> {
        let mut input = Reader(self.bytes);
        (0..index).try_for_each(|_| input.id().map(drop))?;
        input.id()
    }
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
            BundleRecord::Members { number, first, queue, ids, done } => {
                self.byte(MEMBERS).number(number.0).number(*first).text(queue).byte(ids.count);
                // The bits take the same room whatever they are, so that a copy is no larger.
                self.bytes(&done.to_le_bytes()[..ids.count.div_ceil(8).into()]).bytes(ids.bytes);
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
            MEMBERS => {
                let (first, queue) = (self.number()?, self.text()?);
                let count = Some(self.byte()?).filter(|count| (1..=MOST_LISTED).contains(count));
                let count = count.ok_or(Malformed)?;
                let mut done = [0; 8];
                for byte in &mut done[..count.div_ceil(8).into()] {
                    *byte = self.byte()?;
                }
                let ids = MemberIds { count, bytes: std::mem::take(&mut self.0) };
                BundleRecord::Members { number, first, queue, ids, done: u64::from_le_bytes(done) }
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
