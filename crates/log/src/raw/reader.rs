//! Reads entries across segments, and finds an entry without a scan.
//!
//! There is no index to keep in step with the data: marks (frames that record the next entry's
//! offset) recur at short intervals, so a search can bisect a segment's bytes.

use std::ops::Range;
use std::sync::Arc;

use super::cache::CacheProbe;
use super::format::{FRAME_HEADER_BYTES, Framing, MARK_BYTES};
use super::segment::{Entry, Place, Segment, Step};
use super::store::Store;
use crate::Result;

/// A search stops bisecting once this few bytes remain, because reading through them is cheaper.
const BISECT_ABOVE: usize = 32 << 10;

/// A read position between two entries. It keeps its segment readable, even after the segment is
/// removed.
#[derive(Clone)]
pub struct Reader {
    segment: Arc<Segment>,
    place: Place,
}

/// Verified entries with consecutive offsets.
#[derive(Clone)]
pub struct Run {
    segment: Arc<Segment>,
    first_byte: usize,
    offsets: Range<u64>,
}

impl Reader {
    fn start_of(segment: Arc<Segment>) -> Self {
        Self { place: segment.start(), segment }
    }

    /// Returns a reader that is just before the first entry for which `is_before` is false.
    /// `is_before` must be true for all entries up to some point, and false for the rest.
    pub fn search(store: &Store, is_before: impl Fn(&Entry) -> bool) -> Result<Self> {
        let starts_before = |segment: &Segment, mut place: Place| -> Result<bool> {
            let step = segment.step(segment.mapping.bytes(), &mut place)?;
            Ok(step.entry().is_some_and(|entry| is_before(&entry)))
        };
        let segments = store.segments();
        let (mut low, mut high) = (0, segments.len());
        while high - low > 1 {
            let middle = low.midpoint(high);
            let is_low = starts_before(&segments[middle], segments[middle].start())?;
            (low, high) = if is_low { (middle, high) } else { (low, middle) };
        }

        let mut reader = Self::start_of(segments[low].clone());
        let segment = &segments[low];
        let file = segments[low].mapping.bytes();
        let mut high = file.len();
        while high - reader.place.byte > BISECT_ABOVE {
            let middle = reader.place.byte.midpoint(high);
            let mark = segment.framing.marks_from(&file[..high], middle).next();
            match mark.map(|(byte, mark)| Place { byte, offset: mark.offset }) {
                Some(place) if starts_before(segment, place)? => reader.place = place,
                _ => high = middle,
            }
        }
        reader.skip_while(store, is_before)?;
        Ok(reader)
    }

    /// Returns a reader that is just before the first entry whose offset is `offset` or higher.
    pub fn seek(store: &Store, offset: u64) -> Result<Self> {
        Self::search(store, |entry| entry.offset < offset)
    }

    fn skip_while(&mut self, store: &Store, is_before: impl Fn(&Entry) -> bool) -> Result<()> {
        loop {
            match self.segment.step(self.segment.mapping.bytes(), &mut self.place)? {
                Step::Entry(entry) if is_before(&entry) => {}
                Step::Entry(Entry { offset, position, .. }) => {
                    self.place = Place { byte: position.byte(), offset };
                    return Ok(());
                }
                Step::CaughtUp => return Ok(()),
                Step::Sealed => self.move_to_next_segment(store),
            }
        }
    }

    /// Returns the offset of the next entry, or a lower one if the log skips offsets there, as it
    /// may after a repair.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.place.offset
    }

    /// Returns whether the entries from here to the offset `end` are all in this segment and in
    /// memory.
    pub fn is_cached_until(&self, end: u64) -> bool {
        let mut probe = CacheProbe::default();
        let mut place = self.place;
        while place.offset < end {
            let Some((is_entry, byte)) = probe.pass_frame(&self.segment, place.byte) else {
                return false;
            };
            place = Place { byte, offset: place.offset + u64::from(is_entry) };
        }
        true
    }

    /// Reads up to `max` entries below the offset `end`, stopping where offsets are skipped or at
    /// the end of a segment. Returns `None` if there is no entry yet. Damage is an error only once
    /// it is the next thing to read.
    #[inline(always)]
    pub fn read(&mut self, store: &Store, max: usize, end: u64) -> Result<Option<Run>> {
        while self.place.offset < end {
            let file = self.segment.mapping.bytes();
            let mut place = self.place;
            let first = match self.segment.step(file, &mut place)? {
                Step::Entry(first) if first.offset < end => first,
                Step::Entry(Entry { offset, position, .. }) => {
                    self.place = Place { byte: position.byte(), offset };
                    break;
                }
                Step::CaughtUp => {
                    self.place = place;
                    break;
                }
                Step::Sealed => {
                    self.move_to_next_segment(store);
                    continue;
                }
            };
            let end = end.min(first.offset.saturating_add(max as u64));
            while place.offset < end {
                let (count, byte) =
                    self.segment.framing.pass_entries(file, place.byte, end - place.offset);
                place = Place { byte, offset: place.offset + count };
                match (place.offset < end)
                    .then(|| self.segment.framing.mark_at(file, byte))
                    .flatten()
                {
                    Some(mark) if mark.offset == place.offset => place.byte += MARK_BYTES,
                    _ => break,
                }
            }
            self.place = place;
            let first_byte = first.position.byte();
            let offsets = first.offset..place.offset;
            return Ok(Some(Run { segment: self.segment.clone(), first_byte, offsets }));
        }
        Ok(None)
    }

    /// Moves to the start of the next segment, or of the oldest one if the next has been removed.
    #[cold]
    fn move_to_next_segment(&mut self, store: &Store) {
        let next = store.segment(self.segment.number() + 1);
        *self = Self::start_of(next.unwrap_or_else(|| store.first_segment()));
    }
}

impl Run {
    #[inline]
    pub fn offsets(&self) -> Range<u64> {
        self.offsets.clone()
    }

    #[inline(always)]
    pub fn iter(&self) -> Payloads<'_> {
        Payloads { rest: &self.segment.mapping.bytes()[self.first_byte..], offsets: self.offsets() }
    }
}

/// An iterator over the offsets and payloads of a [`Run`].
#[derive(Default)]
pub struct Payloads<'a> {
    rest: &'a [u8],
    offsets: Range<u64>,
}

impl<'a> Iterator for Payloads<'a> {
    type Item = (u64, &'a [u8]);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let offset = self.offsets.next()?;
        loop {
            let (is_entry, len) = Framing::peek(self.rest, 0)?;
            let frame = self.rest.split_off(..len)?;
            if is_entry {
                return Some((offset, &frame[FRAME_HEADER_BYTES..]));
            }
        }
    }
}
