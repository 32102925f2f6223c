//! Tells whether reading an entry would have to wait for the disk, without reading it.

use std::ops::Range;

use super::format::{FRAME_HEADER_BYTES, Framing, Position};
use super::segment::Segment;

/// How many pages one system call asks about. Entries that are read together mostly lie together.
const WINDOW_PAGES: usize = 32;

/// A check of which entries of one log are in the page cache. It remembers its last result, which
/// goes stale, so use it only briefly.
#[derive(Default)]
pub struct CacheProbe {
    /// The segment number and the first page that `flags` describes.
    window: Option<(u32, usize)>,
    /// The output of `mincore`: the lowest bit of each byte says whether that page is in memory.
    flags: [u8; WINDOW_PAGES],
    /// The segment number and the byte range of the pages that were last found in memory. The next
    /// entry usually lies there too.
    found: (u32, Range<usize>),
}

impl CacheProbe {
    /// Returns whether the entry at `position` is wholly in memory.
    #[inline]
    pub fn has_entry(&mut self, segment: &Segment, position: Position) -> bool {
        self.pass_frame(segment, position.byte()).is_some()
    }

    /// Returns whether the frame at `byte` is an entry, and where it ends. Returns `None` unless
    /// there is a frame that is wholly in memory.
    #[inline]
    pub(super) fn pass_frame(&mut self, segment: &Segment, byte: usize) -> Option<(bool, usize)> {
        if !self.has_bytes(segment, byte..byte + FRAME_HEADER_BYTES) {
            return None;
        }
        let frame = Framing::peek(segment.mapping.bytes(), byte);
        frame.filter(|(_, end)| self.has_bytes(segment, byte..*end))
    }

    #[inline]
    fn has_bytes(&mut self, segment: &Segment, bytes: Range<usize>) -> bool {
        let (number, found) = &self.found;
        (*number == segment.number() && found.start <= bytes.start && bytes.end <= found.end)
            || self.look_up(segment, bytes)
    }

    fn look_up(&mut self, segment: &Segment, bytes: Range<usize>) -> bool {
        let page_bytes = rustix::param::page_size();
        let pages = bytes.start / page_bytes..bytes.end.div_ceil(page_bytes);
        let has_all = pages.clone().all(|page| {
            let first = page - page % WINDOW_PAGES;
            if self.window != Some((segment.number(), first)) {
                self.window = Some((segment.number(), first));
                self.flags.fill(0);
                segment.mapping.find_cached_pages(first, &mut self.flags);
            }
            self.flags[page - first] & 1 == 1
        });
        if has_all {
            self.found = (segment.number(), pages.start * page_bytes..pages.end * page_bytes);
        }
        has_all
    }
}
