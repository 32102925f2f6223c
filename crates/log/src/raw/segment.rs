//! Reading one segment. Every frame is verified each time it is read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::format::{Frame, Framing, Position, SEGMENT_HEADER_BYTES};
use super::mapping::Mapping;
use crate::{Error, Result};

pub struct Segment {
    pub(crate) framing: Framing,
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) path: PathBuf,
    /// The offset of its first entry.
    pub(crate) base_offset: u64,
    /// It was complete when the log was opened, so it has to end with a seal.
    pub(crate) found_sealed: bool,
}

/// A payload, and where it lies.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub position: Position,
    pub payload: &'a [u8],
}

impl Segment {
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

    /// The payload of the entry that was written at `position`.
    #[inline]
    pub fn read(&self, position: Position) -> Result<&[u8]> {
        match self.framing.decode(self.mapping.bytes(), position.byte()) {
            Some((Frame::Entry { payload, .. }, _)) => Ok(payload),
            _ => Err(self.damage_at(position.byte())),
        }
    }

    /// The entries that the segment holds now. An error ends them.
    pub fn entries(&self) -> impl Iterator<Item = Result<Entry<'_>>> {
        let (file, mut next) = (self.mapping.bytes(), Some(SEGMENT_HEADER_BYTES));
        std::iter::from_fn(move || {
            loop {
                let byte = next.take().filter(|byte| *byte < file.len() || self.found_sealed)?;
                match self.framing.decode(file, byte) {
                    Some((Frame::Entry { payload, .. }, after)) => {
                        next = Some(after);
                        let position = Position::new(self.number(), byte);
                        return Some(Ok(Entry { position, payload }));
                    }
                    Some((Frame::Mark(_), after)) => next = Some(after),
                    Some((Frame::Seal, _)) => return None,
                    None => return Some(Err(self.damage_at(byte))),
                }
            }
        })
    }

    #[cold]
    pub(crate) fn damage_at(&self, byte: usize) -> Error {
        Error::corrupt(&self.path, byte, "the frame there is cut short or fails its checksum")
    }
}
