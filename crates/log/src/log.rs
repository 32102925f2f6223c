//! The handle on an open log: its offsets, syncing and closing it, and managing its groups.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use crate::error::Context;
use crate::shared::Shared;
use crate::{Error, Result, cursor};

/// A handle on an open log, for any number of threads. Clones are cheap.
///
/// The log is synced and closed when its last handle, its [`Writer`](crate::Writer) and its groups
/// are all dropped.
#[derive(Clone)]
pub struct Log {
    pub(crate) shared: Arc<Shared>,
    pub(crate) _threads: Arc<Threads>,
}

impl Log {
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
pub struct Threads {
    pub shared: Arc<Shared>,
    pub handles: Vec<JoinHandle<()>>,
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
