//! The handle on an open log: opening and closing it, syncing, and managing its groups.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use crate::cursor::{self, Cursor};
use crate::error::Context;
use crate::raw::{self, SegmentSizes};
use crate::shared::{GroupFile, Shared};
use crate::{Durability, Error, Group, Options, Result, Writer, background, barrier};

const FIRST_SEGMENT_BYTES: usize = 1 << 20;
/// Each segment is this many times the size of the one before, up to the maximum. The factor is
/// large because a fast writer fills a small segment sooner than the next can be created.
const GROWTH: usize = 8;

/// A handle on an open log, for any number of threads. Clones are cheap.
///
/// The log is synced and closed when its last handle, its [`Writer`] and its groups are all
/// dropped.
#[derive(Clone)]
pub struct Log {
    pub(crate) shared: Arc<Shared>,
    _threads: Arc<Threads>,
}

impl Log {
    /// Opens the log in `dir` with the default [`Options`], and creates it if need be.
    ///
    /// After a crash this drops a last batch that is incomplete. It reads only what was not known
    /// to be synced; older messages are verified as they are read.
    pub fn open(dir: impl AsRef<Path>) -> Result<(Self, Writer)> {
        Options::new().open(dir)
    }

    pub(crate) fn open_with(options: Options, dir: &Path) -> Result<(Self, Writer)> {
        if raw::is_half_repaired(dir) {
            return Err(Error::corrupt(dir, 0, "its repair was cut short"));
        }
        barrier::prepare_barriers();
        let max_bytes = options.segment_bytes;
        let sizes = SegmentSizes {
            first_bytes: FIRST_SEGMENT_BYTES.min(max_bytes),
            max_bytes,
            growth: GROWTH,
        };
        let appender = raw::open(options.disk.clone(), dir, sizes)?;
        let end = appender.next_offset();

        let mut groups = BTreeMap::new();
        for (number, path) in cursor::files(&*options.disk, dir)? {
            let saved = cursor::read(&*options.disk, &path)?;
            // Power loss can leave a cursor past the end of the log. Move it back before new
            // messages reuse the lost offsets.
            if saved.offset > end {
                let (cursor, _) = Cursor::open(&*options.disk, &path)?;
                cursor.reset(end)?;
            }
            groups.insert(saved.name, GroupFile { number, is_open: false });
        }

        let shared = Arc::new(Shared::new(options, appender.store().clone(), end, groups));
        let mut threads = Threads { shared: shared.clone(), handles: Vec::new() };
        for (name, work) in
            [("sync", background::run_syncer as fn(&Shared)), ("care", background::run_maintenance)]
        {
            let shared = shared.clone();
            let builder = std::thread::Builder::new();
            let thread = builder.name(format!("millpond-{name}")).spawn(move || work(&shared));
            threads.handles.push(thread.cannot("start a thread for", dir)?);
        }
        let log = Self { shared, _threads: Arc::new(threads) };
        Ok((log.clone(), Writer::new(log, appender)))
    }

    /// Returns the offset of the oldest message that is retained.
    pub fn start_offset(&self) -> u64 {
        self.shared.start.load(Ordering::Acquire)
    }

    /// Returns the offset that the next message will get.
    pub fn end_offset(&self) -> u64 {
        self.shared.written()
    }

    /// Returns the offset before which every message is on the disk.
    pub fn durable_offset(&self) -> u64 {
        self.shared.durable()
    }

    /// Returns once the message at `offset` and all before it are on the disk, whatever the log's
    /// durability. Threads that wait at the same time share one sync.
    ///
    /// ```
    /// use std::sync::Mutex;
    /// use millpond_log::{Durability, Options};
    ///
    /// # let dir = tempfile::tempdir().unwrap();
    /// let (log, writer) = Options::new().durability(Durability::Sync).open(&dir)?;
    /// let writer = Mutex::new(writer);
    /// std::thread::scope(|scope| {
    ///     for _ in 0..8 {
    ///         scope.spawn(|| {
    ///             let offset = writer.lock().unwrap().append_no_wait(b"payment")?;
    ///             log.wait_durable(offset) // outside the lock
    ///         });
    ///     }
    /// });
    /// assert_eq!(log.durable_offset(), 8);
    /// # Ok::<(), millpond_log::Error>(())
    /// ```
    pub fn wait_durable(&self, offset: u64) -> Result<()> {
        match self.end_offset() {
            end if offset >= end => Err(Error::OutOfRange { offset, start: 0, end }),
            _ => self.shared.sync_to(offset + 1),
        }
    }

    /// Syncs all appended messages to the disk. Closing the log does that too, but cannot report a
    /// failure.
    pub fn sync(&self) -> Result<()> {
        self.shared.sync_to(self.end_offset())
    }

    /// Opens a group, which resumes at its first unacked message. A new one starts at the
    /// beginning.
    ///
    /// The name is any 1 to 256 bytes. `durability` says how safe the cursor is when an ack
    /// returns.
    pub fn group(&self, name: &str, durability: Durability) -> Result<Group> {
        if !(1..=cursor::MAX_NAME_BYTES).contains(&name.len()) {
            let message = format!("the group's name is {} bytes long; use 1 to 256", name.len());
            return Err(Error::Invalid { message });
        }
        let disk = &*self.shared.options.disk;
        let dir = self.shared.store.dir();
        let mut groups = self.shared.groups.lock();
        if !groups.contains_key(name) {
            let number = groups.values().map(|file| file.number + 1).max().unwrap_or(0);
            cursor::create(disk, &cursor::path(dir, number), name, self.start_offset())?;
            groups.insert(name.into(), GroupFile { number, is_open: false });
        }
        let file = groups.get_mut(name).filter(|file| !file.is_open);
        let file = file.ok_or_else(|| Error::GroupInUse { name: name.into() })?;
        let (cursor, offset) = Cursor::open(disk, &cursor::path(dir, file.number))?;
        let group = Group::new(self.clone(), name, durability, cursor, offset)?;
        file.is_open = true;
        Ok(group)
    }

    /// Returns the names of the groups, sorted.
    pub fn groups(&self) -> Vec<String> {
        self.shared.groups.lock().keys().cloned().collect()
    }

    /// Deletes a group that is not open. Returns false if there is no group of that name.
    pub fn delete_group(&self, name: &str) -> Result<bool> {
        let disk = &*self.shared.options.disk;
        let dir = self.shared.store.dir();
        let mut groups = self.shared.groups.lock();
        let path = match groups.get(name) {
            None => return Ok(false),
            Some(file) if file.is_open => return Err(Error::GroupInUse { name: name.into() }),
            Some(file) => cursor::path(dir, file.number),
        };
        disk.remove(&path).cannot("remove", &path)?;
        groups.remove(name);
        disk.sync_dir(dir).cannot("sync", dir).map(|()| true)
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dir = self.shared.store.dir();
        let offsets = self.start_offset()..self.end_offset();
        f.debug_struct("Log").field("dir", &dir).field("offsets", &offsets).finish()
    }
}

/// The log's background threads. Dropping this stops them, and then syncs the log.
struct Threads {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
}

impl Drop for Threads {
    fn drop(&mut self) {
        let shared = &self.shared;
        shared.is_closing.store(true, Ordering::Release);
        for bell in [&shared.syncer, &shared.maintenance, &shared.closing] {
            bell.ring();
        }
        for handle in self.handles.drain(..) {
            // A thread that panicked has already printed its panic.
            let _ = handle.join();
        }
        let _ = shared.store.sync().and_then(|_| shared.store.checkpoint());
    }
}
