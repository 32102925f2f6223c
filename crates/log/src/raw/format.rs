//! The bytes of segment files, as `docs/file-format.md` describes them.

use std::path::Path;

use memchr::memmem;

use super::checksum;
use crate::{Error, Result};

pub const VERSION: u32 = 1;

pub const SEGMENT_HEADER_BYTES: usize = 32;
const SEGMENT_MAGIC: &[u8; 8] = b"mpondseg";

pub const FRAME_HEADER_BYTES: usize = 8;
pub const MARK_BYTES: usize = FRAME_HEADER_BYTES + 17;
pub const SEAL_BYTES: usize = FRAME_HEADER_BYTES + 1;

const LENGTH_BITS: u32 = 30;
pub const MAX_BATCH_BYTES: usize = (1 << LENGTH_BITS) - 1;

const MARK_TAG: u8 = 1;
const SEAL_TAG: u8 = 2;

/// A place in the log: a segment's number and a byte in its file. Later is greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u64);

impl Position {
    #[inline]
    pub fn new(segment: u32, byte: usize) -> Self {
        Self(u64::from(segment) << 32 | byte as u64)
    }

    #[inline]
    pub fn segment(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline]
    pub fn byte(self) -> usize {
        self.0 as u32 as usize
    }
}

/// The kind of a frame, stored in the top two bits of its first word. No kind is zero, so zeros are
/// never a frame.
#[derive(Clone, Copy)]
pub enum Kind {
    /// An entry that is not the last of its batch.
    Part = 1,
    /// The entry that ends a batch.
    Last = 2,
    /// A frame that is not an entry: a mark (which records an offset) or a seal (a segment's end).
    Control = 3,
}

pub enum Frame<'a> {
    Entry {
        payload: &'a [u8],
        ends_batch: bool,
    },
    Mark(Mark),
    /// The end of a segment. The log continues in the next one, whose file was durable before the
    /// seal was written.
    Seal,
}

/// A frame between batches that records the next offset and how far the log was synced. Seeks and
/// recovery start reading at marks.
#[derive(Clone, Copy)]
pub struct Mark {
    /// The offset of the entry that follows.
    pub offset: u64,
    /// The position that completed syncs had reached when the mark was written.
    pub synced: Position,
}

/// The encoder and decoder of one segment's frames.
///
/// A checksum covers the frame's position and the log's random salt. So a frame is valid only where
/// it was written: neither stale bytes from another file nor a payload that imitates a frame is
/// accepted as one.
#[derive(Clone, Copy)]
pub struct Framing {
    pub salt: u64,
    pub segment: u32,
}

impl Framing {
    #[inline(always)]
    fn seed(self, byte: usize) -> u64 {
        self.salt ^ Position::new(self.segment, byte).0
    }

    /// Returns the header of a frame that starts at `byte`.
    #[inline(always)]
    pub fn header(self, byte: usize, kind: Kind, payload: &[u8]) -> [u8; FRAME_HEADER_BYTES] {
        let word = (kind as u32) << LENGTH_BITS | payload.len() as u32;
        let sum = checksum::frame(self.seed(byte), word, payload);
        (u64::from(sum) << 32 | u64::from(word)).to_le_bytes()
    }

    pub fn mark(self, byte: usize, mark: Mark) -> [u8; MARK_BYTES] {
        let mut frame = [MARK_TAG; MARK_BYTES];
        frame[9..17].copy_from_slice(&mark.offset.to_le_bytes());
        frame[17..].copy_from_slice(&mark.synced.0.to_le_bytes());
        self.control(byte, frame)
    }

    pub fn seal(self, byte: usize) -> [u8; SEAL_BYTES] {
        self.control(byte, [SEAL_TAG; SEAL_BYTES])
    }

    fn control<const N: usize>(self, byte: usize, mut frame: [u8; N]) -> [u8; N] {
        let (header, payload) = frame.split_at_mut(FRAME_HEADER_BYTES);
        header.copy_from_slice(&self.header(byte, Kind::Control, payload));
        frame
    }

    /// Decodes the frame at `byte` of a segment file. Returns it and the byte after it, or `None`
    /// if there is no valid frame.
    #[inline(always)]
    pub fn decode(self, file: &[u8], byte: usize) -> Option<(Frame<'_>, usize)> {
        let (header, rest) = file.get(byte..)?.split_first_chunk()?;
        let header = u64::from_le_bytes(*header);
        let (word, sum) = (header as u32, (header >> 32) as u32);
        let payload = rest.get(..word as usize & MAX_BATCH_BYTES)?;
        if checksum::frame(self.seed(byte), word, payload) != sum {
            return None;
        }
        let frame = match (word >> LENGTH_BITS, payload) {
            (kind @ (1 | 2), _) => Frame::Entry { payload, ends_batch: kind == Kind::Last as u32 },
            (3, [SEAL_TAG]) => Frame::Seal,
            (3, [MARK_TAG, fields @ ..]) if fields.len() == 16 => {
                Frame::Mark(Mark { offset: u64_at(fields, 0), synced: Position(u64_at(fields, 8)) })
            }
            _ => return None,
        };
        Some((frame, byte + FRAME_HEADER_BYTES + payload.len()))
    }

    /// Verifies up to `max` consecutive entries from `byte` on. Returns how many were valid, and
    /// the byte after them.
    #[inline(never)]
    pub fn pass_entries(self, file: &[u8], mut byte: usize, max: u64) -> (u64, usize) {
        for count in 0..max {
            checksum::prefetch(file, byte + 2048);
            match self.decode(file, byte) {
                Some((Frame::Entry { .. }, after)) => byte = after,
                _ => return (count, byte),
            }
        }
        (max, byte)
    }

    /// Reads the header at `byte` without verifying anything. Returns whether the frame claims to
    /// be an entry, and where it claims to end.
    #[inline(always)]
    pub fn peek(file: &[u8], byte: usize) -> Option<(bool, usize)> {
        let word = u32::from_le_bytes(*file.get(byte..)?.first_chunk()?);
        let kind = word >> LENGTH_BITS;
        let after = byte + FRAME_HEADER_BYTES + (word as usize & MAX_BATCH_BYTES);
        (kind != 0).then_some((kind != Kind::Control as u32, after))
    }

    pub fn mark_at(self, file: &[u8], byte: usize) -> Option<Mark> {
        match self.decode(file, byte)? {
            (Frame::Mark(mark), _) => Some(mark),
            _ => None,
        }
    }

    /// Returns every `Mark` from `byte` on, with the byte where it starts. It searches for their
    /// bytes instead of following frame lengths, so it also finds those beyond a damaged frame.
    pub fn marks_from(self, file: &[u8], byte: usize) -> impl Iterator<Item = (usize, Mark)> {
        memmem::find_iter(file.get(byte..).unwrap_or_default(), &MARK_WORD)
            .filter_map(move |found| Some((byte + found, self.mark_at(file, byte + found)?)))
    }

    pub fn last_mark(self, file: &[u8]) -> Option<(usize, Mark)> {
        memmem::rfind_iter(file, &MARK_WORD)
            .find_map(|byte| Some((byte, self.mark_at(file, byte)?)))
    }

    pub fn segment_header(self) -> [u8; SEGMENT_HEADER_BYTES] {
        let mut header = [0; SEGMENT_HEADER_BYTES];
        header[..8].copy_from_slice(SEGMENT_MAGIC);
        header[8..12].copy_from_slice(&VERSION.to_le_bytes());
        header[12..16].copy_from_slice(&self.segment.to_le_bytes());
        header[16..24].copy_from_slice(&self.salt.to_le_bytes());
        let sum = crc32c::crc32c(&header[..28]);
        header[28..].copy_from_slice(&sum.to_le_bytes());
        header
    }

    pub fn check_segment_header(self, path: &Path, file: &[u8]) -> Result<()> {
        let Some(header) = file.first_chunk::<SEGMENT_HEADER_BYTES>() else {
            return Err(Error::corrupt(path, file.len(), "the file is cut short"));
        };
        if !header.starts_with(SEGMENT_MAGIC) || !ends_with_its_checksum(header) {
            return Err(Error::corrupt(path, 0, "the header fails its checksum"));
        }
        check_version(path, u32_at(header, 8))?;
        if *header != self.segment_header() {
            return Err(Error::corrupt(path, 12, "the file was renamed, or is from another log"));
        }
        Ok(())
    }
}

/// The first four bytes of every mark, which a search for marks looks for.
const MARK_WORD: [u8; 4] = ((Kind::Control as u32) << LENGTH_BITS
    | (MARK_BYTES - FRAME_HEADER_BYTES) as u32)
    .to_le_bytes();

pub fn check_version(path: &Path, found: u32) -> Result<()> {
    if found > VERSION {
        return Err(Error::NewerFormat { path: path.to_owned(), found, supported: VERSION });
    }
    Ok(())
}

pub fn ends_with_its_checksum(bytes: &[u8]) -> bool {
    bytes.split_last_chunk().is_some_and(|(data, sum)| crc32c::crc32c(data).to_le_bytes() == *sum)
}

/// Returns `file` without its trailing zeros.
pub fn without_padding(file: &[u8]) -> &[u8] {
    &file[..file.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)]
}

pub fn segment_name(number: u32) -> String {
    format!("{number:010}.seg")
}

pub fn segment_number(name: &str) -> Option<u32> {
    name.strip_suffix(".seg")?.parse().ok().filter(|number| segment_name(*number) == name)
}

pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|index| bytes[at + index]))
}

pub fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| bytes[at + index]))
}
