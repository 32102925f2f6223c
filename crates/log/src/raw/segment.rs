//! Reads the entries of one segment file. Each frame (a record with its length and checksum) is
//! verified every time it is read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checksum;
use super::format::{Frame, Framing, Position, SEGMENT_HEADER_BYTES};
use super::mapping::Mapping;
use crate::{Error, Result};

pub struct Segment {
    pub(crate) framing: Framing,
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) path: PathBuf,
    /// The offset of the segment's first entry.
    pub(crate) base_offset: u64,
    /// Whether the segment was already complete when the log was opened. If so, reaching its end
    /// without finding a seal (the end-of-segment frame) means that it is damaged.
    pub(crate) found_sealed: bool,
}

/// A payload, and where it lies.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub offset: u64,
    pub position: Position,
    pub payload: &'a [u8],
}

/// A frame boundary in a segment, and the offset of the entry after it.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub byte: usize,
    pub offset: u64,
}

/// What a read finds next in a segment.
pub(crate) enum Step<'a> {
    Entry(Entry<'a>),
    /// The end of what has been written so far.
    CaughtUp,
    /// The end of the segment. The log continues in the next one.
    Sealed,
}

impl<'a> Step<'a> {
    pub fn entry(self) -> Option<Entry<'a>> {
        match self {
            Self::Entry(entry) => Some(entry),
            Self::CaughtUp | Self::Sealed => None,
        }
    }
}

impl Segment {
    #[inline(always)]
    pub fn number(&self) -> u32 {
        self.framing.segment
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn base_offset(&self) -> u64 {
        self.base_offset
    }

    pub fn used_bytes(&self) -> usize {
        self.mapping.bytes().len()
    }

    pub fn end(&self) -> Position {
        Position::new(self.number(), self.used_bytes())
    }

    /// Verifies and returns the payload of the entry at `position`.
    #[inline]
    pub fn read(&self, position: Position) -> Result<&[u8]> {
        checksum::prefetch_ahead(self.mapping.bytes(), position.byte());
        match self.framing.decode(self.mapping.bytes(), position.byte()) {
            Some((Frame::Entry { payload, .. }, _)) => Ok(payload),
            _ => Err(self.damage_at(position.byte())),
        }
    }

    /// Iterates over the entries that the segment has now, and stops after the first error.
    pub fn entries(&self) -> impl Iterator<Item = Result<Entry<'_>>> {
        let file = self.mapping.bytes();
        let mut place = Some(self.start());
        std::iter::from_fn(move || {
            checksum::prefetch_ahead(file, place?.byte);
            let step = self.step(file, place.as_mut()?);
            place.take_if(|_| step.is_err());
            step.map(Step::entry).transpose()
        })
    }

    /// Returns the offset of the next entry at `byte`, which must be a frame boundary.
    pub(crate) fn offset_at(&self, byte: usize) -> u64 {
        let file = &self.mapping.bytes()[..byte];
        let mark =
            self.framing.last_mark(file).map(|(byte, mark)| Place { byte, offset: mark.offset });
        let start = mark.unwrap_or(self.start());
        let frames = std::iter::successors(Some((false, start.byte)), |(_, byte)| {
            Framing::peek(file, *byte)
        });
        start.offset + frames.filter(|(is_entry, _)| *is_entry).count() as u64
    }

    pub(crate) fn start(&self) -> Place {
        Place { byte: SEGMENT_HEADER_BYTES, offset: self.base_offset }
    }

    /// Reads the next entry at `place` in `file`, this segment's bytes, and moves `place` past it.
    #[inline(always)]
    pub(crate) fn step<'a>(&self, file: &'a [u8], place: &mut Place) -> Result<Step<'a>> {
        loop {
            match self.framing.decode(file, place.byte) {
                Some((Frame::Entry { payload, .. }, byte)) => {
                    let position = Position::new(self.number(), place.byte);
                    let entry = Entry { offset: place.offset, position, payload };
                    *place = Place { byte, offset: entry.offset + 1 };
                    return Ok(Step::Entry(entry));
                }
                Some((Frame::Mark(mark), byte)) => *place = Place { byte, offset: mark.offset },
                Some((Frame::Seal, _)) => return Ok(Step::Sealed),
                None if place.byte == file.len() && !self.found_sealed => {
                    return Ok(Step::CaughtUp);
                }
                None => return Err(self.damage_at(place.byte)),
            }
        }
    }

    #[cold]
    pub(crate) fn damage_at(&self, byte: usize) -> Error {
        Error::corrupt(&self.path, byte, "the frame there is cut short or fails its checksum")
    }
}
