//! Spares: segment files that are created before they are needed. They are the log's reserved
//! space. Each is allocated and durable before an entry goes into it, so moving on to one costs no
//! sync and cannot run out of space.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::format::{Framing, SEGMENT_HEADER_BYTES, segment_name};
use super::mapping::{Mapping, Tail};
use crate::disk::{Disk, File};
use crate::error::Context;
use crate::{Error, Result};

/// A new segment takes at most the free space divided by this, but at least `first_bytes`. So a
/// small disk has many segments, and can free some while others are in use.
const SHARE_OF_FREE_SPACE: u64 = 16;

/// The sizes of a log's segments. Each is `growth` times the size of the one before, from
/// `first_bytes` up to `max_bytes`.
#[derive(Clone, Copy)]
pub struct SegmentSizes {
    pub first_bytes: usize,
    pub max_bytes: usize,
    pub growth: usize,
}

pub struct Spare {
    pub framing: Framing,
    pub tail: Tail,
}

impl Spare {
    pub fn new(dir: &Path, framing: Framing, file: Arc<dyn File>) -> Result<Self> {
        let path = dir.join(segment_name(framing.segment));
        Ok(Self { framing, tail: Tail::new(file, SEGMENT_HEADER_BYTES).cannot("map", &path)? })
    }
}

pub struct Spares {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    first_bytes: usize,
    max_bytes: AtomicUsize,
    growth: usize,
    /// The newest segment file. It is locked while the next is created, but the writer can take a
    /// finished spare from `ready` meanwhile.
    newest: Mutex<Newest>,
    ready: Mutex<VecDeque<Spare>>,
    /// The total free bytes of the spares in `ready`.
    room: AtomicUsize,
}

struct Newest {
    framing: Framing,
    size: usize,
}

impl Spares {
    /// Starts with the spares in `ready`. `last` and `last_size` describe the newest segment file
    /// that exists.
    pub fn new(
        disk: Arc<dyn Disk>,
        dir: &Path,
        sizes: SegmentSizes,
        (last, last_size): (Framing, usize),
        ready: Vec<Spare>,
    ) -> Self {
        let room = AtomicUsize::new(ready.iter().map(|spare| spare.tail.room()).sum());
        let newest = Mutex::new(Newest { framing: last, size: last_size });
        let first_bytes = sizes.first_bytes;
        let max_bytes = sizes.max_bytes.into();
        let dir = dir.to_owned();
        let ready = Mutex::new(ready.into());
        Self { disk, dir, first_bytes, max_bytes, growth: sizes.growth, newest, ready, room }
    }

    pub fn room(&self) -> usize {
        self.room.load(Relaxed)
    }

    /// Returns the free bytes of the next spare.
    pub fn next_room(&self) -> Option<usize> {
        self.ready.lock().front().map(|next| next.tail.room())
    }

    pub fn limit(&self, max_bytes: usize) {
        self.max_bytes.store(max_bytes, Relaxed);
    }

    /// Returns the segment number and the mapping of the next spare.
    pub fn next_mapping(&self) -> Option<(u32, Arc<Mapping>)> {
        self.ready.lock().front().map(|next| (next.framing.segment, next.tail.mapping().clone()))
    }

    /// Makes spares until they have `room` bytes between them.
    pub fn provide(&self, room: usize) -> Result<()> {
        while self.room() < room {
            let mut newest = self.newest.lock();
            if self.room() < room {
                self.add(&mut newest)?;
            }
        }
        Ok(())
    }

    /// Fails unless the spares and the free space have `room` bytes between them.
    pub fn check_space(&self, room: usize) -> Result<()> {
        match room.saturating_sub(self.room()) {
            0 => Ok(()),
            lacking => self.available_for(lacking).map(drop),
        }
    }

    /// Ensures that the next spare has `room` bytes. On a full disk, later spares are removed to
    /// free the space. Only the writer calls this and `take`.
    pub fn fit_next(&self, room: usize) -> Result<()> {
        self.provide(1)?;
        let had = self.next_room().expect("a spare was just provided");
        if had >= room {
            return Ok(());
        } else if self.available_for(room - had).is_err() {
            self.give_up_later_spares(room - had)?;
        }
        let mut ready = self.ready.lock();
        let next = ready[0].framing;
        let path = self.dir.join(segment_name(ready[0].framing.segment));
        let file = ready[0].tail.file().clone();
        // Grow the file without a sync: syncing the batch that needs the room makes the new size
        // durable too. If a power cut before then leaves the file short, recovery drops that batch
        // like any torn write.
        file.allocate(SEGMENT_HEADER_BYTES + room).cannot("allocate", &path)?;
        ready[0] = Spare::new(&self.dir, next, file)?;
        self.room.fetch_add(ready[0].tail.room() - had, Relaxed);
        Ok(())
    }

    /// Removes spares, but not the next one, until the disk has `bytes` free.
    fn give_up_later_spares(&self, bytes: usize) -> Result<()> {
        let mut newest = self.newest.lock();
        let mut ready = self.ready.lock();
        while self.available_for(bytes).is_err() && ready.len() > 1 {
            let last = ready.pop_back().expect("there are several");
            self.room.fetch_sub(last.tail.room(), Relaxed);
            newest.framing.segment = last.framing.segment - 1;
            let path = self.dir.join(segment_name(last.framing.segment));
            self.disk.remove(&path).cannot("remove", &path)?;
        }
        Ok(())
    }

    pub fn take(&self) -> Spare {
        let spare = self.ready.lock().pop_front().expect("`fit_next` provided a spare");
        self.room.fetch_sub(spare.tail.room(), Relaxed);
        spare
    }

    fn add(&self, newest: &mut Newest) -> Result<()> {
        let share = self.available_for(self.first_bytes)? / SHARE_OF_FREE_SPACE;
        let size = newest.size.saturating_mul(self.growth).min(self.max_bytes.load(Relaxed));
        let size = (size.min(share.try_into().unwrap_or(usize::MAX))).max(self.first_bytes);
        let framing = Framing { segment: newest.framing.segment + 1, ..newest.framing };
        let spare = self.create(framing, size).inspect_err(|_| {
            // Remove the partial file to free its space. If this fails, the next attempt or
            // recovery replaces the file.
            let _ = self.disk.remove(&self.dir.join(segment_name(framing.segment)));
        })?;
        *newest = Newest { framing, size };
        let mut ready = self.ready.lock();
        self.room.fetch_add(spare.tail.room(), Relaxed);
        ready.push_back(spare);
        Ok(())
    }

    fn create(&self, framing: Framing, size: usize) -> Result<Spare> {
        let path = self.dir.join(segment_name(framing.segment));
        let file = self.disk.create(&path).cannot("create", &path)?;
        file.allocate(size).cannot("allocate", &path)?;
        file.write_at(0, &framing.segment_header()).cannot("write", &path)?;
        file.sync().cannot("sync", &path)?;
        self.disk.sync_dir(&self.dir).cannot("sync", &self.dir)?;
        Spare::new(&self.dir, framing, file)
    }

    /// Returns the disk's free space, or `Error::Full` if that is less than `bytes`. Checking
    /// before a file is created makes a refusal quick.
    fn available_for(&self, bytes: usize) -> Result<u64> {
        let available = self.disk.available_bytes(&self.dir).cannot("measure", &self.dir)?;
        if available < bytes as u64 {
            return Err(Error::Full { path: self.dir.clone() });
        }
        Ok(available)
    }
}
