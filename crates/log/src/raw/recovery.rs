//! Opens a log, and finds its end after a crash.
//!
//! Writes past the last sync may be torn, with any of their pages missing, and are cut off. Damage
//! before that point is an error, because a caller was told that the data was safe.
//!
//! | found                                                         | outcome                      |
//! |---------------------------------------------------------------|------------------------------|
//! | a bad frame, not known to have been synced                    | cut off, with its batch      |
//! | a bad frame that the manifest or a later mark says was synced | corruption                   |
//! | a segment in use that is missing or has a bad header          | corruption                   |
//! | files past the end                                            | wiped and reused, or removed |
//! | files before the manifest's first segment                     | removed                      |
//! | segments, but no manifest                                     | corruption                   |
//!
//! No data is changed until every check has passed.
//!
//! After a failed sync Linux can keep pages that look clean but never reached the disk. So whatever
//! recovery reads and goes on to rely on, it writes again before it syncs.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::appender::Appender;
use super::format::{
    Frame, Framing, MARK_BYTES, Position, SEAL_BYTES, SEGMENT_HEADER_BYTES, segment_name,
    segment_number,
};
use super::manifest::{self, Manifest};
use super::mapping::{Mapping, Tail};
use super::segment::Segment;
use super::spares::{SegmentSizes, Spare, Spares};
use super::store::{Chain, Store};
use crate::disk::{self, Disk, File, Lock, OsDisk};
use crate::error::Context;
use crate::{Error, Result};

const CHUNK: usize = 64 << 10;

/// Opens the log in `dir`, or creates one. When this returns, all of the log's contents are on the
/// disk.
pub fn open(disk: Arc<dyn Disk>, dir: &Path, sizes: SegmentSizes) -> Result<Appender> {
    disk::create_dir(&*disk, dir).cannot("create the directory", dir)?;
    let lock = lock(&*disk, dir)?;
    recover(disk, dir, sizes, Some(lock))
}

/// Opens a log as [`open`] does, but without locking `dir`, which the caller must protect with a
/// lock of its own. The log then keeps only one file descriptor open.
pub fn open_unlocked(disk: Arc<dyn Disk>, dir: &Path, sizes: SegmentSizes) -> Result<Appender> {
    disk::create_dir(&*disk, dir).cannot("create the directory", dir)?;
    recover(disk, dir, sizes, None)
}

pub fn lock(disk: &dyn Disk, dir: &Path) -> Result<Lock> {
    disk.lock(dir).cannot("lock", dir)?.ok_or_else(|| Error::Locked { path: dir.to_owned() })
}

/// Locks `dir` as [`lock`] does, but creates no lock file. It is for callers that change nothing in
/// `dir`.
pub fn lock_to_read(dir: &Path) -> Result<Lock> {
    let lock = OsDisk.lock_to_read(dir).cannot("lock", dir)?;
    lock.ok_or_else(|| Error::Locked { path: dir.to_owned() })
}

/// Returns whether `dir` contains no log, or one that never had an entry. Such a log may fail to
/// open, if its creation or removal was interrupted.
pub fn is_unused(disk: &dyn Disk, dir: &Path) -> bool {
    let is_blank = |name: &String| match segment_number(name) {
        Some(_) => disk::read_start(disk, &dir.join(name), CHUNK).is_ok_and(|bytes| {
            let mut entries = bytes.iter().skip(SEGMENT_HEADER_BYTES + MARK_BYTES);
            bytes.len() < CHUNK && entries.all(|byte| *byte == 0)
        }),
        None if name == manifest::NAME => {
            Manifest::open(disk, dir).is_ok_and(|found| found.synced_offset == 0)
        }
        None => true,
    };
    disk.list(dir).is_ok_and(|names| names.iter().all(is_blank))
}

fn recover(
    disk: Arc<dyn Disk>,
    dir: &Path,
    sizes: SegmentSizes,
    lock: Option<Lock>,
) -> Result<Appender> {
    let names = disk.list(dir).cannot("list", dir)?;
    let numbers: BTreeSet<u32> = names.iter().filter_map(|name| segment_number(name)).collect();
    let manifest = if names.iter().any(|name| name == manifest::NAME) {
        let manifest = Manifest::open(&*disk, dir)?;
        // Write and sync the manifest again. What was read may be only in the page cache, and it is
        // about to decide which files are removed.
        manifest.save(&*manifest.file(&*disk)?)?;
        manifest
    } else if numbers.is_empty() {
        Manifest::create(&*disk, dir)?
    } else {
        return Err(missing(&dir.join(manifest::NAME)));
    };

    let found = LogFiles { disk: &*disk, dir, salt: manifest.salt, numbers };
    let (mut segments, spares, end) = if manifest.synced == Position::default() {
        let spares = Spares::new(disk.clone(), dir, sizes, (found.framing(0), 0), vec![]);
        spares.provide(1)?;
        let Spare { framing, tail } = spares.take();
        (VecDeque::new(), spares, End { framing, tail, base_offset: 0, offset: 0 })
    } else {
        let scan = found.scan(&manifest)?;
        let sealed = (manifest.first_segment..scan.end.segment()).map(|n| found.sealed(n));
        let sealed = sealed.collect::<Result<_>>()?;
        let end = found.keep_prefix(&scan)?;
        let ready = found.clear_the_rest(manifest.first_segment, scan.end.segment())?;
        let (last, tail) = ready.last().map_or((end.framing, &end.tail), |s| (s.framing, &s.tail));
        let last = (last, tail.end() + tail.room());
        (sealed, Spares::new(disk.clone(), dir, sizes, last, ready), end)
    };

    let End { framing, tail, base_offset, offset } = end;
    let mapping = tail.mapping().clone();
    let path = found.path(framing.segment);
    let active = Arc::new(Segment { framing, mapping, path, base_offset, found_sealed: false });
    segments.push_back(active.clone());
    let store = Arc::new(Store {
        disk,
        dir: dir.to_owned(),
        chain: Mutex::new(Chain {
            segments,
            unsynced: vec![(active.clone(), tail.file().clone())],
        }),
        spares,
        manifest: Mutex::new(manifest),
        syncing: Mutex::default(),
        synced: active.end().0.into(),
        unsynced_zeros: 0.into(),
        events: 0.into(),
        failure: Default::default(),
        populated: Mutex::default(),
        _lock: lock,
    });
    let is_blank = tail.end() == SEGMENT_HEADER_BYTES;
    let mut appender = Appender::new(store.clone(), active, tail, offset);
    if is_blank {
        appender.write_mark()?;
        store.sync()?;
    }
    // The manifest has two copies, and a checkpoint writes one, so checkpoint twice. Otherwise a
    // new log would keep a copy that says that no segment exists, and if the other copy were
    // damaged, recovery would create the log anew.
    store.checkpoint()?;
    store.checkpoint()?;
    Ok(appender)
}

/// The files in a log's directory.
struct LogFiles<'a> {
    disk: &'a dyn Disk,
    dir: &'a Path,
    salt: u64,
    numbers: BTreeSet<u32>,
}

/// The result of reading the log forward from the position that the manifest says was synced.
struct Scan {
    /// The end of the last whole batch.
    end: Position,
    /// The offset after the last whole batch.
    offset: u64,
    /// The first offset of the segment that contains `end`.
    base_offset: u64,
    /// How far the log is known to have been synced.
    synced: Position,
}

/// The segment and the offset at which writing resumes after recovery.
struct End {
    framing: Framing,
    tail: Tail,
    base_offset: u64,
    offset: u64,
}

impl LogFiles<'_> {
    fn framing(&self, segment: u32) -> Framing {
        Framing { salt: self.salt, segment }
    }

    fn path(&self, number: u32) -> PathBuf {
        self.dir.join(segment_name(number))
    }

    fn file(&self, number: u32) -> Result<Arc<dyn File>> {
        let path = self.path(number);
        if !self.numbers.contains(&number) {
            return Err(missing(&path));
        }
        self.disk.open(&path).cannot("open", &path)
    }

    /// Maps a segment that has to exist and to have a good header.
    fn map(&self, number: u32) -> Result<Arc<Mapping>> {
        let path = self.path(number);
        let mapping = Mapping::whole(&*self.file(number)?).cannot("map", &path)?;
        self.framing(number).check_segment_header(&path, mapping.bytes())?;
        Ok(mapping)
    }

    /// Opens a finished segment, reading only its start and its end. It ends with a seal frame,
    /// whose last byte is not zero, so dropping the trailing zeros gives the length that the
    /// segment had before the log was closed.
    fn sealed(&self, number: u32) -> Result<Arc<Segment>> {
        drop(self.map(number)?);
        let framing = self.framing(number);
        let path = self.path(number);
        let mapping = Mapping::without_padding(&*self.file(number)?).cannot("map", &path)?;
        let base_offset = self.base_offset(number, mapping.bytes())?;
        Ok(Arc::new(Segment { framing, mapping, path, base_offset, found_sealed: true }))
    }

    fn base_offset(&self, number: u32, file: &[u8]) -> Result<u64> {
        let mark = self.framing(number).mark_at(file, SEGMENT_HEADER_BYTES);
        Ok(mark.ok_or_else(|| self.damage(Position::new(number, SEGMENT_HEADER_BYTES)))?.offset)
    }

    /// Finds the end of the last whole batch. Fails if a frame that was known to be synced is
    /// damaged.
    fn scan(&self, manifest: &Manifest) -> Result<Scan> {
        let mut framing = self.framing(manifest.synced.segment());
        let mut mapping = self.map(framing.segment)?;
        let base_offset = self.base_offset(framing.segment, mapping.bytes())?;
        let known = &mapping.bytes()[..manifest.synced.byte().min(mapping.bytes().len())];
        let mut byte = framing.last_mark(known).map_or(SEGMENT_HEADER_BYTES, |(byte, _)| byte);

        let end = Position::new(framing.segment, byte);
        let mut scan = Scan { end, offset: base_offset, base_offset, synced: manifest.synced };
        let mut offset = base_offset;
        while let Some((frame, after)) = framing.decode(mapping.bytes(), byte) {
            byte = after;
            match frame {
                Frame::Entry { ends_batch, .. } => {
                    offset += 1;
                    if !ends_batch {
                        continue;
                    }
                }
                Frame::Mark(mark) => {
                    offset = mark.offset;
                    scan.synced = mark.synced.max(scan.synced);
                }
                Frame::Seal => {
                    framing = self.framing(framing.segment + 1);
                    mapping = self.map(framing.segment)?;
                    byte = SEGMENT_HEADER_BYTES;
                    scan.base_offset = offset;
                }
            }
            scan.end = Position::new(framing.segment, byte);
            scan.offset = offset;
        }

        let stop = Position::new(framing.segment, byte);
        if scan.synced.max(self.synced_by_marks_after(stop)?) > scan.end {
            return Err(self.damage(stop));
        }
        Ok(scan)
    }

    /// Returns the furthest position that any `Mark` frame after `start` records as synced. This
    /// tells whether a bad frame at `start` is damage to synced data or only a torn write.
    fn synced_by_marks_after(&self, start: Position) -> Result<Position> {
        let mut synced = Position::default();
        for &number in self.numbers.range(start.segment()..) {
            let file = self.file(number)?;
            let path = self.path(number);
            let written = file.written_size().cannot("read", &path)?;
            let mapping = Mapping::whole(&*file).cannot("map", &path)?;
            let bytes = &mapping.bytes()[..(written + MARK_BYTES).min(mapping.bytes().len())];
            let from = if number == start.segment() { start.byte() } else { 0 };
            let marks = self.framing(number).marks_from(bytes, from);
            synced = marks.fold(synced, |synced, (_, mark)| synced.max(mark.synced));
        }
        Ok(synced)
    }

    /// Makes the valid prefix durable, and wipes what follows it in its last segment.
    fn keep_prefix(&self, scan: &Scan) -> Result<End> {
        for number in scan.synced.segment()..=scan.end.segment() {
            let file = self.file(number)?;
            let path = self.path(number);
            let from = if number == scan.synced.segment() { scan.synced.byte() } else { 0 };
            let written = file.written_size().cannot("read", &path)?;
            let end = if number == scan.end.segment() { scan.end.byte() } else { written };
            rewrite(&*file, from..end, |_| true).cannot("write", &path)?;
            wipe(&*file, end).cannot("write", &path)?;
            file.sync().cannot("sync", &path)?;
        }
        let file = self.file(scan.end.segment())?;
        let path = self.path(scan.end.segment());
        // Allocate the file again, since it may have been truncated, or copied without its reserved
        // space. Grow it only enough for its first frame and its closing seal frame, for which the
        // writer assumes room: asking for more could keep the log from opening on a full disk.
        let needed = scan.end.byte().max(SEGMENT_HEADER_BYTES + MARK_BYTES) + SEAL_BYTES;
        let size = file.size().cannot("read", &path)?.max(needed);
        file.allocate(size).cannot("allocate", &path)?;
        let tail = Tail::new(file, scan.end.byte()).cannot("map", &path)?;
        let framing = self.framing(scan.end.segment());
        Ok(End { framing, tail, base_offset: scan.base_offset, offset: scan.offset })
    }

    /// Empties the segment files that directly follow `last`, for reuse as spares (segments made in
    /// advance), and removes all others outside `first..=last`.
    fn clear_the_rest(&self, first: u32, last: u32) -> Result<Vec<Spare>> {
        let mut spares = Vec::new();
        for &number in self.numbers.iter().filter(|number| !(first..=last).contains(number)) {
            let path = self.path(number);
            if number == last + 1 + spares.len() as u32 && self.map(number).is_ok() {
                let file = self.file(number)?;
                rewrite(&*file, 0..SEGMENT_HEADER_BYTES, |_| true).cannot("write", &path)?;
                wipe(&*file, SEGMENT_HEADER_BYTES).cannot("write", &path)?;
                file.size().and_then(|size| file.allocate(size)).cannot("allocate", &path)?;
                file.sync().cannot("sync", &path)?;
                spares.push(Spare::new(self.dir, self.framing(number), file)?);
            } else {
                self.disk.remove(&path).cannot("remove", &path)?;
            }
        }
        self.disk.sync_dir(self.dir).cannot("sync", self.dir)?;
        Ok(spares)
    }

    fn damage(&self, at: Position) -> Error {
        let reason = "the frame there was synced, and is now cut short or fails its checksum";
        Error::corrupt(&self.path(at.segment()), at.byte(), reason)
    }
}

fn missing(path: &Path) -> Error {
    Error::corrupt(path, 0, "the file is missing")
}

/// Zeroes the file from `byte` on, so that old frames beyond a torn one cannot be read as valid
/// later. The caller syncs the file.
///
/// If that sync fails, the next recovery reads zeros from the page cache and writes nothing,
/// although the disk may still have the frames. So the frames are first overwritten with nonzero
/// garbage and synced. If this first sync fails, the next recovery sees the garbage and wipes it
/// again.
fn wipe(file: &dyn File, byte: usize) -> std::io::Result<()> {
    let is_dirty = |chunk: &[u8]| chunk.iter().fold(0, |bits, byte| bits | byte) != 0;
    let range = byte..file.written_size()?;
    let mut has_spoiled = false;
    rewrite(file, range.clone(), |chunk| {
        let spoils = is_dirty(chunk);
        if spoils {
            // No valid frame consists only of 0xFF and zero bytes.
            for byte in chunk.iter_mut().filter(|byte| **byte != 0) {
                *byte = u8::MAX;
            }
            has_spoiled = true;
        }
        spoils
    })?;
    if !has_spoiled {
        return Ok(());
    }
    file.sync()?;
    rewrite(file, range, |chunk| {
        let was_dirty = is_dirty(chunk);
        chunk.fill(0);
        was_dirty
    })
}

/// Reads `range` in chunks, passes each to `edit`, and writes it back if `edit` returns true.
fn rewrite(
    file: &dyn File,
    range: std::ops::Range<usize>,
    mut edit: impl FnMut(&mut [u8]) -> bool,
) -> std::io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    for at in range.clone().step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min(range.end - at)];
        file.read_at(at, chunk)?;
        if edit(chunk) {
            file.write_at(at, chunk)?;
        }
    }
    Ok(())
}
