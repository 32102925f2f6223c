//! Implements the machine's journal on a segmented log, and holds back room so that a full disk can
//! be drained.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::check::MAX_BATCH;
use millpond_log::raw::{Appender, FRAME_HEADER_BYTES, Position, SegmentSizes, Store};
use millpond_machine::{Content, Location, Placement, Purpose, Record, Usage};

use super::recent::Recent;
use super::storage_error;
use crate::engine::overdue::Overdue;
use crate::{Error, ErrorCode, Result, Timestamp};

const _: () = assert!(FRAME_HEADER_BYTES <= millpond_machine::RECORD_OVERHEAD);

const FIRST_SEGMENT_BYTES: usize = 256 << 10;
/// The bytes that an ack of the largest batch reserves.
const LARGEST_ACK_BYTES: usize = MAX_BATCH * millpond_machine::ATTEMPT_END_BYTES;
/// The age below which a record is read without checking that it is in the page cache.
const SURELY_CACHED: Duration = Duration::from_millis(250);

pub fn sizes(max_bytes: usize) -> SegmentSizes {
    SegmentSizes { first_bytes: FIRST_SEGMENT_BYTES.min(max_bytes), max_bytes, growth: 2 }
}

pub struct Journal {
    appender: Appender,
    /// The topics that keep old messages for a group, to name in the error for a full disk.
    pub overdue: Arc<Overdue>,
    /// The most bytes that freeing one segment would have to copy, at the last [`Self::measure`].
    copy_bytes: usize,
    /// The size of the log at the last [`Self::measure`].
    used_bytes: usize,
    /// The number of the active segment, and the machine's freed bytes, at the last
    /// [`Self::measure`].
    measured_at: (u32, u64),
    /// Whether a caller's write has been refused since the last [`Self::measure`].
    was_refused: bool,
    appended_bytes: u64,
    recent: Recent,
    may_make_files: bool,
    /// The bytes of new files that a send needs, if it was refused while `may_make_files` was off.
    lacking_room: Option<usize>,
}

impl Journal {
    pub fn new(appender: Appender, usage: &Usage) -> Self {
        let mut journal = Self {
            appender,
            overdue: Arc::default(),
            copy_bytes: 0,
            used_bytes: 0,
            measured_at: (0, 0),
            was_refused: false,
            appended_bytes: 0,
            recent: Recent::new(SURELY_CACHED),
            may_make_files: true,
            lacking_room: None,
        };
        journal.measure(usage);
        journal
    }

    pub fn store(&self) -> &Arc<Store> {
        self.appender.store()
    }

    pub fn end(&self) -> Position {
        self.appender.end()
    }

    /// Returns the bytes appended since the journal was opened.
    pub fn appended_bytes(&self) -> u64 {
        self.appended_bytes
    }

    pub fn segment_bytes(&self) -> usize {
        self.appender.segment_bytes()
    }

    pub fn note_time(&mut self, now: Timestamp) {
        self.recent.note(now, self.end().0);
    }

    /// Returns whether a record was written shortly before the last [`Self::note_time`] or since,
    /// and so is surely in the page cache.
    pub fn is_recent(&self, record: Location) -> bool {
        record.0 >= self.recent.start()
    }

    /// Makes writes that add data fail if they need another file, until
    /// [`Self::resume_making_files`].
    pub fn stop_making_files(&mut self) {
        self.may_make_files = false;
    }

    /// Undoes [`Self::stop_making_files`]. Returns the room to prepare, if a write was refused
    /// meanwhile.
    pub fn resume_making_files(&mut self) -> Option<usize> {
        self.may_make_files = true;
        self.lacking_room.take()
    }

    pub fn commit(&mut self) -> Result<()> {
        self.appender.commit().map_err(storage_error)
    }

    pub fn prepare_sync(&mut self) -> Result<()> {
        self.commit().map(|()| self.appender.zero_ahead())
    }

    /// Returns whether enough has happened since [`Self::measure`] to wake the compactor.
    pub fn has_changed(&self, usage: &Usage) -> bool {
        let (segment, freed) = self.measured_at;
        let has_freed = usage.freed_bytes() - freed > self.segment_bytes() as u64 / 2;
        self.end().segment() != segment || has_freed || self.was_refused
    }

    pub fn measure(&mut self, usage: &Usage) {
        self.copy_bytes = usage.most_in_one_segment() as usize;
        self.used_bytes = self.store().used_bytes();
        self.measured_at = (self.end().segment(), usage.freed_bytes());
        self.was_refused = false;
    }

    /// Returns the free room that a write of `bytes` has to leave.
    ///
    /// Compaction can always free the oldest segment, because all other writes leave it room for
    /// the copies. Sends leave further room for draining (receives and acks), whose records are
    /// garbage to compaction. So by the time that draining has used up that room, the garbage has
    /// reached [`Self::garbage_worth_collecting`], and compaction starts.
    fn headroom(&self, bytes: usize, purpose: Purpose) -> usize {
        // Copies take more room than the live bytes: a third is added for the unused ends of
        // segments, and one small file for the last copies.
        let to_copy = |live: usize| live + live / 3 + FIRST_SEGMENT_BYTES;
        match purpose {
            Purpose::Reclaim => 0,
            Purpose::Drain => to_copy(self.copy_bytes),
            Purpose::Grow => {
                let to_drain = 2 * self.garbage_worth_collecting() + LARGEST_ACK_BYTES;
                to_copy(self.copy_bytes.max(self.segment_bytes()).max(bytes)) + to_drain
            }
        }
    }

    /// Returns the garbage above which compaction starts on a full disk. It is more than the log's
    /// own frames, which no compaction removes.
    pub fn garbage_worth_collecting(&self) -> usize {
        self.segment_bytes() / 2 + self.used_bytes / 1024
    }

    /// Returns the spare room to keep ready, so that no send has to wait for a file to be made.
    pub fn room_to_prepare(&self) -> usize {
        self.headroom(0, Purpose::Grow)
    }
}

impl millpond_machine::Journal for Journal {
    fn reserve(&mut self, bytes: usize, purpose: Purpose) -> Result<()> {
        let headroom = self.headroom(bytes, purpose);
        if purpose == Purpose::Grow && !self.may_make_files {
            self.lacking_room = self.appender.room_to_prepare(bytes, headroom);
            if self.lacking_room.is_some() {
                return Err(Error::new(
                    ErrorCode::Unavailable,
                    "the journal's next file is not ready",
                ));
            }
        }
        self.appender.reserve(bytes, headroom).map_err(|error| {
            self.was_refused |= purpose != Purpose::Reclaim;
            self.overdue.explain(storage_error(error))
        })
    }

    #[inline]
    fn append(&mut self, record: &Record, content: Content) -> Placement {
        let (position, bytes) = self.appender.push(|out| record.encode(content, out));
        self.appended_bytes += bytes as u64;
        Placement { location: Location(position.0), bytes: bytes as u32 }
    }
}
