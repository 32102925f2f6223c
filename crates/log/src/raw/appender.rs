//! The raw log's one writer, which frames entries, writes them, and moves on to new segments.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::format::{
    FRAME_HEADER_BYTES, Kind, MARK_BYTES, MAX_BATCH_BYTES, Mark, Position, SEAL_BYTES, segment_name,
};
use super::mapping::Tail;
use super::segment::Segment;
use super::spares::Spare;
use super::store::Store;
use crate::error::Context;
use crate::{Error, Result};

/// The most bytes between two marks (frames that record an offset), unless a batch is longer. It
/// keeps a search for a mark short.
const MARK_INTERVAL: usize = 64 << 10;
/// The room that a batch needs besides its entries: for a mark (a frame that records an offset)
/// before it, and for a seal (the frame that ends a segment) after it.
const OVERHEAD: usize = MARK_BYTES + SEAL_BYTES;
/// A segment with more unused bytes than this is truncated when the writer leaves it for the next
/// one.
const TRIM_ABOVE: usize = 64 << 10;
/// The most capacity that the write buffer keeps after a commit.
const MAX_IDLE_BUFFER_BYTES: usize = 1 << 20;
/// How much [`Appender::zero_ahead`] writes at a time.
const ZEROED_BYTES: usize = 512 << 10;
/// `zero_ahead` writes zeros only if syncs are so small that at least this many fit in
/// `ZEROED_BYTES`, and only after this many such syncs in a row.
const MIN_SYNCS_PER_ZEROING: u32 = 16;
/// The buffer for one write of zeros. It is small because Linux caches a large write as one large
/// page, and each later sync of a few bytes in that page would have to process all of it.
static ZEROS: [u8; 16 << 10] = [0; _];

/// A writer of batches: [`reserve`](Self::reserve) begins one, [`push`](Self::push) adds its
/// entries, and [`commit`](Self::commit) writes all the batches that have gathered.
pub struct Appender {
    store: Arc<Store>,
    segment: Arc<Segment>,
    tail: Tail,
    next_offset: u64,
    /// Where this segment's last `Mark` frame starts, and the synced position that it records.
    marked: (usize, Position),
    /// The byte up to which `try_append` may write, or 0 if it must refuse every entry.
    fast_until: usize,
    /// The store's count of syncs and failures at the last `open_fast_path`. Once the count
    /// differs, `try_append` refuses, so that the slow path records the sync or returns the error.
    seen_events: u32,
    /// The batches that are not written yet.
    staged: Vec<u8>,
    /// Where the newest entry starts in `staged`. Its header is filled in once it is known whether
    /// the entry ends its batch.
    open_entry: Option<usize>,
    /// The position up to which `zero_ahead` has written zeros.
    zeroed: Position,
    /// How many syncs in a row were small enough for `zero_ahead` to be worthwhile.
    small_syncs: u32,
}

impl Appender {
    pub(super) fn new(store: Arc<Store>, segment: Arc<Segment>, tail: Tail, offset: u64) -> Self {
        let marked = (0, Position::default());
        Self {
            store,
            segment,
            tail,
            next_offset: offset,
            marked,
            fast_until: 0,
            seen_events: 0,
            staged: vec![],
            open_entry: None,
            zeroed: Position::default(),
            small_syncs: 0,
        }
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    /// Returns the position after the last entry that was pushed, committed or not.
    #[inline(always)]
    pub fn end(&self) -> Position {
        Position::new(self.segment.number(), self.tail.end() + self.staged.len())
    }

    /// Returns the offset that the next entry will get.
    #[inline(always)]
    pub fn next_offset(&self) -> u64 {
        self.next_offset
    }

    /// Writes zeros ahead of the log's end while syncs are small. Call this between a commit and
    /// its sync.
    ///
    /// The first write to a reserved block makes the sync commit the file system's own journal too,
    /// which doubles its time. Writing zeros to many blocks at once makes one sync pay that cost,
    /// and spares the later syncs that fill those blocks.
    pub fn zero_ahead(&mut self) {
        let end = Position::new(self.segment.number(), self.tail.end());
        let unsynced = end.0.saturating_sub(self.store.synced().0);
        let is_small = unsynced <= ZEROED_BYTES as u64 / u64::from(MIN_SYNCS_PER_ZEROING);
        self.small_syncs = if is_small { self.small_syncs.saturating_add(1) } else { 0 };
        if end > self.zeroed && self.small_syncs >= MIN_SYNCS_PER_ZEROING {
            let (from, to) = (end.byte(), end.byte() + self.tail.room().min(ZEROED_BYTES));
            for at in (from..to).step_by(ZEROS.len()) {
                // The room reads as zeros already, so a failure changes nothing.
                let _ = self.tail.file().write_at(at, &ZEROS[..ZEROS.len().min(to - at)]);
            }
            self.zeroed = Position::new(end.segment(), to);
            self.store.unsynced_zeros.store(self.zeroed.0, Ordering::Relaxed);
        }
    }

    /// Returns the size of the current segment, before any trimming.
    pub fn segment_bytes(&self) -> usize {
        self.segment.mapping.size()
    }

    /// Ends the open batch, and begins one of at most `bytes`, frame headers included.
    ///
    /// It also reserves `headroom` more bytes after the new batch, and fails without beginning the
    /// batch if it cannot. A later batch can use the whole headroom, even if that is spread over
    /// several files.
    pub fn reserve(&mut self, bytes: usize, headroom: usize) -> Result<()> {
        self.close_entry(Kind::Last);
        self.fast_until = 0;
        self.store.check()?;
        if bytes > MAX_BATCH_BYTES {
            return Err(Error::TooLarge { bytes: bytes as u64, limit: MAX_BATCH_BYTES as u64 });
        }
        let needed = bytes + OVERHEAD;
        if let Some(left) = self.tail.room().checked_sub(self.staged.len() + needed) {
            return self.store.spares.provide(headroom.saturating_sub(left));
        }
        self.commit()?;
        let spares = &self.store.spares;
        let needed = MARK_BYTES + needed;
        let unused = self.tail.room().saturating_sub(SEAL_BYTES);
        // Cut off the unused end if it exceeds `TRIM_ABOVE` or a quarter of the segment. Callers
        // rely on even a small finished segment wasting no more than a quarter of its size.
        let trimmed = if unused > TRIM_ABOVE.min(self.segment_bytes() / 4) { unused } else { 0 };
        spares.check_space((needed + headroom).saturating_sub(trimmed))?;
        if trimmed > 0 {
            // Trim this segment first, since the next one may need the space.
            self.tail.trim(SEAL_BYTES).cannot("shorten", &self.segment.path)?;
        }
        spares.fit_next(needed)?;
        spares.provide(needed + headroom)?;
        self.roll().map_err(|error| self.store.fail(error))
    }

    /// Returns the room to ask of [`Store::prepare`], if [`Self::reserve`] would otherwise have to
    /// create a file, which takes syncs. Call this again after preparing. Returns `None` if no file
    /// is needed, or if the disk is too full.
    #[inline]
    pub fn room_to_prepare(&self, bytes: usize, headroom: usize) -> Option<usize> {
        let spares = &self.store.spares;
        let needed = bytes + OVERHEAD;
        let (room, in_all) = match self.tail.room().checked_sub(self.staged.len() + needed) {
            Some(left) => (headroom.saturating_sub(left), headroom.saturating_sub(left)),
            // The batch goes into the next spare (a segment file made in advance). Growing that
            // needs no sync, so ask for a new file only if there is no spare or too little
            // headroom.
            None => {
                let needed = MARK_BYTES + needed;
                (
                    spares.next_room().map_or(1, |next| headroom + next.min(needed)),
                    headroom + needed,
                )
            }
        };
        (spares.room() < room && spares.check_space(in_all).is_ok()).then_some(room)
    }

    /// Adds an entry to the batch: `encode` appends its payload to the buffer. Returns where the
    /// entry will lie, and its size there.
    #[inline]
    pub fn push(&mut self, encode: impl FnOnce(&mut Vec<u8>)) -> (Position, usize) {
        if self.open_entry.is_none() && self.mark_is_due() {
            let mark = self.next_mark();
            self.staged.extend(mark);
        }
        self.close_entry(Kind::Part);
        let start = self.staged.len();
        self.staged.extend([0; FRAME_HEADER_BYTES]);
        encode(&mut self.staged);
        self.open_entry = Some(start);
        self.next_offset += 1;
        (Position::new(self.segment.number(), self.tail.end() + start), self.staged.len() - start)
    }

    /// Ends the open batch, hands all batches to the operating system, and shows them to readers.
    pub fn commit(&mut self) -> Result<()> {
        if self.staged.is_empty() {
            return Ok(());
        }
        self.store.check()?;
        self.close_entry(Kind::Last);
        assert!(self.staged.len() + SEAL_BYTES <= self.tail.room(), "a batch outgrew its room");
        let written = self.tail.write(&self.staged).cannot("write", &self.segment.path);
        self.staged.clear();
        self.staged.shrink_to(MAX_IDLE_BUFFER_BYTES);
        written.map_err(|error| self.store.fail(error))
    }

    /// Appends a whole batch through the mapping, with no system call. `bytes` is its size, frame
    /// headers included. All pushed entries must have been committed.
    pub fn append_mapped(&mut self, batch: &[&[u8]], bytes: usize) -> Result<()> {
        debug_assert!(self.staged.is_empty());
        self.reserve(bytes, 0)?;
        if self.mark_is_due() {
            let mark = self.next_mark();
            self.tail.put(mark, &[]);
        }
        for (index, payload) in batch.iter().enumerate() {
            self.put_entry(if index + 1 < batch.len() { Kind::Part } else { Kind::Last }, payload);
        }
        self.tail.publish();
        Ok(())
    }

    /// Opens the fast path, which lets [`Self::try_append`] write up to `bytes`. The path closes
    /// early when a mark is due, the segment is full, the log is synced or fails, or `reserve` is
    /// called.
    pub fn open_fast_path(&mut self, bytes: usize) {
        self.seen_events = self.store.events();
        let until_mark = (self.marked.0 + MARK_INTERVAL).saturating_sub(self.tail.end());
        let bytes = bytes.min(until_mark).min(self.tail.room().saturating_sub(OVERHEAD));
        let may_open = self.store.check().is_ok() && !self.mark_is_due();
        self.fast_until = if may_open { self.tail.end() + bytes } else { 0 };
    }

    /// Appends a batch of one entry through the mapping. Returns false, and writes nothing, if the
    /// fast path is closed or the entry does not fit in it.
    #[inline(always)]
    pub fn try_append(&mut self, payload: &[u8]) -> bool {
        let fits = self.tail.end() + FRAME_HEADER_BYTES + payload.len() <= self.fast_until;
        if !fits || self.store.events() != self.seen_events {
            return false;
        }
        self.put_entry(Kind::Last, payload);
        self.tail.publish();
        true
    }

    #[inline(always)]
    fn put_entry(&mut self, kind: Kind, payload: &[u8]) {
        self.next_offset += 1;
        self.tail.put(self.segment.framing.header(self.tail.end(), kind, payload), payload);
    }

    /// Ends the current segment and starts a new one, so that the old one can be removed.
    pub fn start_segment(&mut self) -> Result<()> {
        self.commit()?;
        self.store.check()?;
        self.store.spares.fit_next(MARK_BYTES + OVERHEAD)?;
        self.roll().map_err(|error| self.store.fail(error))
    }

    /// Leaves a gap in the offsets, for entries that a repair has lost or an import leaves out.
    pub fn skip_to(&mut self, offset: u64) -> Result<()> {
        if offset > self.next_offset {
            self.reserve(0, 0)?;
            self.commit()?;
            self.next_offset = offset;
            self.write_mark()?;
        }
        Ok(())
    }

    /// Fills in the header of the newest staged entry, if it has none yet.
    #[inline]
    fn close_entry(&mut self, kind: Kind) {
        if let Some(start) = self.open_entry.take() {
            let (header, payload) = self.staged[start..].split_at_mut(FRAME_HEADER_BYTES);
            let byte = self.tail.end() + start;
            header.copy_from_slice(&self.segment.framing.header(byte, kind, payload));
        }
    }

    /// Returns whether the next batch needs a mark (a frame that records the offset and the synced
    /// position) before it: after a sync, or `MARK_INTERVAL` bytes after the last mark.
    #[inline(always)]
    fn mark_is_due(&self) -> bool {
        let (byte, synced) = self.marked;
        self.store.synced() > synced || self.end().byte() - byte >= MARK_INTERVAL
    }

    fn next_mark(&mut self) -> [u8; MARK_BYTES] {
        let mark = Mark { offset: self.next_offset, synced: self.store.synced() };
        self.marked = (self.end().byte(), mark.synced);
        self.segment.framing.mark(self.end().byte(), mark)
    }

    pub(super) fn write_mark(&mut self) -> Result<()> {
        let mark = self.next_mark();
        self.tail.write(&mark).cannot("write", &self.segment.path)
    }

    /// Writes this segment's seal (its end frame), and continues in the next pre-made segment file.
    fn roll(&mut self) -> Result<()> {
        let store = self.store.clone();
        let Spare { framing, mut tail } = store.spares.take();
        let next = Arc::new(Segment {
            framing,
            mapping: tail.mapping().clone(),
            path: store.dir.join(segment_name(framing.segment)),
            base_offset: self.next_offset,
            found_sealed: false,
        });
        // Write the next segment's first frame before this one's seal. A seal sends readers to the
        // next segment, so if this write fails, there must be no seal yet.
        let byte = tail.end();
        let mark = Mark { offset: self.next_offset, synced: store.synced() };
        tail.write(&framing.mark(byte, mark)).cannot("write", &next.path)?;
        // Write the seal under the lock, so that readers and syncs see it and the next segment
        // together.
        let mut chain = store.chain.lock();
        let seal = self.segment.framing.seal(self.tail.end());
        self.tail.write(&seal).cannot("write", &self.segment.path)?;
        self.tail = tail;
        self.fast_until = 0;
        self.marked = (byte, mark.synced);
        self.segment = next.clone();
        chain.unsynced.push((next.clone(), self.tail.file().clone()));
        chain.segments.push_back(next);
        Ok(())
    }
}
