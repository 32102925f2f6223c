//! The `Disk` and `File` traits, through which the log reaches its files. Internal to millpond:
//! this module can change in any release.

mod lock;
mod memory;
mod os;
#[cfg(feature = "simulation")]
mod unreliable;

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::MmapRaw;
use rustix::io::Errno;

pub use memory::MemoryDisk;
pub use os::OsDisk;
#[cfg(feature = "simulation")]
pub use unreliable::{Fault, UnreliableDisk};

/// A guard that keeps a directory locked until it is dropped.
pub type Lock = Box<dyn Any + Send + Sync>;

mod sealed {
    /// A marker that keeps other crates from implementing `Disk` and `File`, because the memory
    /// safety of the mappings depends on how those behave.
    pub trait Sealed {}
}

/// A file system. Creating, renaming and removing are durable only after [`Disk::sync_dir`].
pub trait Disk: sealed::Sealed + Send + Sync {
    /// Creates a directory and its parents, unless they exist. Returns how many were missing.
    fn make_dirs(&self, dir: &Path) -> io::Result<usize>;
    /// Removes a directory and all that is in it.
    fn remove_dir(&self, dir: &Path) -> io::Result<()>;
    /// Locks a directory, or returns `None` if it is locked already.
    fn lock(&self, dir: &Path) -> io::Result<Option<Lock>>;
    /// Returns the names of the files and directories in `dir`.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    fn available_bytes(&self, dir: &Path) -> io::Result<u64>;
    /// Creates an empty file, in place of any with that name.
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Returns a random salt for a new log's checksums. The randomness comes from the operating
    /// system, by way of the standard library's hash keys.
    fn salt(&self) -> u64 {
        RandomState::new().hash_one(())
    }
}

/// An open file. Changes are durable only after [`File::sync`].
pub trait File: sealed::Sealed + Send + Sync {
    fn size(&self) -> io::Result<usize>;
    /// Grows the file to `size` with zeros, and reserves the space, so that later writes cannot
    /// find the disk full. Mappings made before this call must not be used after it.
    fn allocate(&self, size: usize) -> io::Result<()>;
    fn truncate(&self, size: usize) -> io::Result<()>;
    fn read_at(&self, at: usize, buffer: &mut [u8]) -> io::Result<()>;
    /// Overwrites allocated bytes.
    fn write_at(&self, at: usize, bytes: &[u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Returns a shared mapping of the whole file.
    fn map(&self) -> io::Result<Arc<MmapRaw>>;

    /// Returns when the file was last written, if the disk keeps track.
    fn modified(&self) -> Option<std::time::SystemTime> {
        None
    }

    /// Syncs at least `range`, which lies within `map`, and may have been written through it.
    fn sync_range(&self, _map: &MmapRaw, _range: Range<usize>) -> io::Result<()> {
        self.sync()
    }

    /// Returns a size past which the file is known to contain only zeros.
    fn written_size(&self) -> io::Result<usize> {
        self.size()
    }
}

/// Creates a directory and its parents durably, unless they exist.
pub fn create_dir(disk: &dyn Disk, dir: &Path) -> io::Result<()> {
    let made = disk.make_dirs(dir)?;
    // An earlier process may have created `dir` or its parents, and failed before it synced them.
    // `dir` would then be empty, so in that case sync every level.
    let levels_to_sync = if disk.list(dir)?.is_empty() { usize::MAX } else { 1 };
    for (level, path) in named_ancestors(dir)
        .take(levels_to_sync)
        .enumerate()
        .filter(|(_, it)| it.parent().is_some())
    {
        // Ignore these errors for a directory that this call did not change: it may be unreadable
        // to this user, or on a file system that cannot sync.
        let ignorable = [Errno::ACCESS, Errno::PERM, Errno::INVAL, Errno::ROFS, Errno::NOTSUP];
        let is_ignorable = |error: &io::Error| {
            level >= made && Errno::from_io_error(error).is_some_and(|is| ignorable.contains(&is))
        };
        disk.sync_dir(parent_of(path))
            .or_else(|error| if is_ignorable(&error) { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Returns `dir` and then its parents, as far as the path names them.
fn named_ancestors(dir: &Path) -> impl Iterator<Item = &Path> {
    dir.ancestors().filter(|path| !path.as_os_str().is_empty())
}

/// Creates a small file durably and atomically: a crash leaves all of it or none.
pub fn create_whole(disk: &dyn Disk, path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let file = disk.create(&draft)?;
    file.allocate(contents.len())?;
    file.write_at(0, contents)?;
    file.sync()?;
    disk.rename(&draft, path)?;
    disk.sync_dir(parent_of(path))
}

/// Reads a file, or its first `limit` bytes.
pub fn read_start(disk: &dyn Disk, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = disk.open(path)?;
    let mut contents = vec![0; file.size()?.min(limit)];
    file.read_at(0, &mut contents)?;
    Ok(contents)
}
