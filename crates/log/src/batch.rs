//! The messages that a poll returns.

use std::fmt;
use std::ops::Range;

use crate::raw::Run;

/// The messages of one poll, with consecutive offsets. Their checksums have been verified.
///
/// The payloads are the log's mapped files, not copies. They stay valid for as long as the batch
/// lives, on any thread, even if retention removes their file; its disk space is freed after that.
#[derive(Clone)]
pub struct Batch {
    pub(crate) run: Option<Run>,
    pub(crate) skipped: u64,
}

/// A message of a [`Batch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message<'a> {
    /// The message's offset in the log.
    pub offset: u64,
    /// The bytes that were appended.
    pub payload: &'a [u8],
}

impl Batch {
    /// Iterates over the messages, in order.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Message<'_>> {
        self.run
            .as_ref()
            .map(Run::iter)
            .unwrap_or_default()
            .map(|(offset, payload)| Message { offset, payload })
    }

    /// Returns the offsets of the messages.
    #[inline]
    pub fn offsets(&self) -> Range<u64> {
        self.run.as_ref().map_or(0..0, Run::offsets)
    }

    /// Returns the number of messages.
    #[inline]
    pub fn len(&self) -> usize {
        (self.offsets().end - self.offsets().start) as usize
    }

    /// Returns whether the batch has no messages, which means that the poll timed out.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.run.is_none()
    }

    /// Returns how many messages the group has skipped since its last poll, because retention or a
    /// repair removed them before it read them. They count as acked.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("offsets", &self.offsets())
            .field("skipped", &self.skipped)
            .finish()
    }
}
