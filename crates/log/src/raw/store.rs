//! The state of a raw log that its writer, its readers and background threads share: the segments,
//! how far they are synced, and any failure.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::format::Position;
use super::manifest::Manifest;
use super::segment::Segment;
use super::spares::Spares;
use crate::disk::{Disk, File, Lock};
use crate::error::Context;
use crate::{Error, Result};

pub struct Store {
    pub(super) disk: Arc<dyn Disk>,
    pub(super) dir: PathBuf,
    pub(super) chain: Mutex<Chain>,
    pub(super) spares: Spares,
    pub(super) manifest: Mutex<Manifest>,
    /// Locked throughout a sync. Linux reports a write error only once, so syncs must not overlap.
    pub(super) syncing: Mutex<()>,
    /// The `Position` before which everything is on the disk.
    pub(super) synced: AtomicU64,
    /// The `Position` at which the zeros from `Appender::zero_ahead` end, or 0 once a sync has
    /// included them.
    pub(super) unsynced_zeros: AtomicU64,
    /// The number of syncs and failures so far, so that the writer can watch for both with one
    /// load.
    pub(super) events: AtomicU32,
    pub(super) failure: OnceLock<Error>,
    /// How far pages have been faulted in for a writer that appends through the mapping.
    pub(super) populated: Mutex<Position>,
    pub(super) _lock: Option<Lock>,
}

/// The segments in use, oldest first. The last is being written.
pub(super) struct Chain {
    pub segments: VecDeque<Arc<Segment>>,
    /// The segments that may need a sync, with their files. No other segment keeps its file open.
    pub unsynced: Vec<(Arc<Segment>, Arc<dyn File>)>,
}

impl Store {
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn segments(&self) -> Vec<Arc<Segment>> {
        self.chain.lock().segments.iter().cloned().collect()
    }

    pub fn first_segment(&self) -> Arc<Segment> {
        self.chain.lock().segments[0].clone()
    }

    /// Returns the segment with this number, or `None` if it was removed or has not been started.
    pub fn segment(&self, number: u32) -> Option<Arc<Segment>> {
        let segments = &self.chain.lock().segments;
        segments.get(number.checked_sub(segments[0].number())? as usize).cloned()
    }

    /// Returns the size of the log, without its reserved space.
    pub fn used_bytes(&self) -> usize {
        self.chain.lock().segments.iter().map(|segment| segment.used_bytes()).sum()
    }

    /// Returns the end of the last whole batch.
    pub fn end(&self) -> Position {
        self.chain.lock().segments.back().expect("a log has a segment").end()
    }

    /// Returns the position before which everything is on the disk.
    #[inline]
    pub fn synced(&self) -> Position {
        Position(self.synced.load(Ordering::Acquire))
    }

    /// Syncs all that was written before this call, and returns the position that is then synced.
    pub fn sync(&self) -> Result<Position> {
        let _syncing = self.syncing.lock();
        self.check()?;
        let mut synced = self.synced();
        let unsynced = self.chain.lock().unsynced.clone();
        let zeros = Position(self.unsynced_zeros.swap(0, Ordering::Relaxed));
        for (segment, file) in &unsynced {
            let end = segment.end();
            if end > synced {
                let from = if synced.segment() == segment.number() { synced.byte() } else { 0 };
                let to = if zeros.segment() == segment.number() { zeros.max(end) } else { end };
                let result = segment.mapping.sync(&**file, from..to.byte());
                result.cannot("sync", &segment.path).map_err(|error| self.fail(error))?;
                synced = end;
            }
        }
        if unsynced.len() > 1 {
            self.chain.lock().unsynced.drain(..unsynced.len() - 1);
        }
        self.synced.store(synced.0, Ordering::Release);
        self.events.fetch_add(1, Ordering::Release);
        Ok(synced)
    }

    /// Records in the manifest how far syncs have reached. The next append records that in the
    /// segment too, so call this when no append follows, or to shorten the next recovery, which
    /// starts reading at the manifest's position.
    pub fn checkpoint(&self) -> Result<()> {
        self.update_manifest(0)
    }

    /// Reserves `bytes` of room in later segments, so that the writer need not stop to do it.
    pub fn prepare(&self, bytes: usize) -> Result<()> {
        self.spares.provide(bytes)
    }

    /// Returns the free space on the log's disk.
    pub fn available_bytes(&self) -> Option<u64> {
        self.disk.available_bytes(&self.dir).ok()
    }

    /// Returns the used bytes and the size of the segment being written.
    pub fn fill(&self) -> (usize, usize) {
        let chain = self.chain.lock();
        let active = chain.segments.back().expect("a log has a segment");
        (active.used_bytes(), active.mapping.size())
    }

    /// Caps the size of the segments that are made from now on.
    pub fn limit_segments(&self, bytes: usize) {
        self.spares.limit(bytes);
    }

    /// Faults in the pages for the next `bytes` of appends, as far as the current segment and the
    /// next pre-made one reach.
    pub fn populate(&self, mut bytes: usize) {
        let mut populated = self.populated.lock();
        let active = self.chain.lock().segments.back().expect("a log has a segment").clone();
        let mut from = active.end();
        let spare = self.spares.next_mapping().filter(|(number, _)| *number == active.number() + 1);
        for (number, mapping) in
            [(active.number(), active.mapping.clone())].into_iter().chain(spare)
        {
            from = from.max(Position::new(number, 0));
            let to = Position::new(number, (from.byte() + bytes).min(mapping.size()));
            bytes -= to.byte() - from.byte();
            if to > from.max(*populated) {
                mapping.populate(from.max(*populated).byte()..to.byte());
                *populated = to;
            }
        }
    }

    /// Returns the position that is `bytes` before the log's end, or the zero position if the log
    /// is not that long.
    pub fn position_before_end(&self, mut bytes: u64) -> Position {
        for segment in self.chain.lock().segments.iter().rev() {
            let used = segment.used_bytes() as u64;
            match bytes.checked_sub(used) {
                Some(left) => bytes = left,
                None => return Position::new(segment.number(), (used - bytes) as usize),
            }
        }
        Position::default()
    }

    /// Removes the segments before `number`, but never the one being written. The log is synced
    /// first, so any entries that the caller has copied out of them to the log's end are on the
    /// disk before the files are removed.
    pub fn remove_before(&self, number: u32) -> Result<()> {
        let number = number.min(self.sync()?.segment());
        self.update_manifest(number)?;
        let removed: Vec<_> = {
            let segments = &mut self.chain.lock().segments;
            let count = number.saturating_sub(segments[0].number());
            segments.drain(..count as usize).collect()
        };
        for segment in removed {
            self.disk.remove(&segment.path).cannot("remove", &segment.path)?;
        }
        self.disk.sync_dir(&self.dir).cannot("sync", &self.dir)
    }

    fn update_manifest(&self, first_segment: u32) -> Result<()> {
        let mut manifest = self.manifest.lock();
        self.check()?;
        let first_segment = first_segment.max(manifest.first_segment);
        let synced = self.synced();
        if manifest.is_current(first_segment, synced) {
            return Ok(());
        }
        let file = manifest.file(&*self.disk)?;
        let segment = self.segment(synced.segment()).expect("the manifest moves on before it goes");
        let synced = (synced, segment.offset_at(synced.byte()));
        manifest.update(&*file, first_segment, synced).map_err(|error| self.fail(error))
    }

    /// Returns an error if the log has failed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.cloned()))
    }

    /// Stops all further writes, because of a failure outside the log that `reason` describes.
    pub fn abandon(&self, reason: &'static str) {
        let cause = Arc::new(std::io::Error::other(reason));
        self.fail(Error::Io { action: "go on with", path: self.dir.clone(), cause });
    }

    /// Stops all further writes. A failed sync cannot be retried: the kernel may have discarded the
    /// unwritten pages, and a second sync would then falsely report success.
    pub fn fail(&self, cause: Error) -> Error {
        let failure = self.failure.get_or_init(|| Error::Failed { cause: Arc::new(cause) }).clone();
        self.events.fetch_add(1, Ordering::Release);
        failure
    }

    #[inline(always)]
    pub(super) fn events(&self) -> u32 {
        self.events.load(Ordering::Acquire)
    }
}
