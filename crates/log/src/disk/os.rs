//! The `Disk` that uses the operating system's files.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use memmap2::MmapRaw;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::lock::DirLock;
use super::{Disk, File, Lock, named_ancestors, sealed::Sealed};

pub struct OsDisk;

impl OsDisk {
    /// Locks a directory as [`Disk::lock`] does, but never creates the lock file.
    pub fn lock_to_read(&self, dir: &Path) -> io::Result<Option<Lock>> {
        DirLock::take(dir, false)
    }
}

impl Sealed for OsDisk {}

impl Disk for OsDisk {
    fn make_dirs(&self, dir: &Path) -> io::Result<usize> {
        let missing = named_ancestors(dir).take_while(|path| !path.exists()).count();
        fs::create_dir_all(dir).map(|()| missing)
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        fs::remove_dir_all(dir)
    }

    fn lock(&self, dir: &Path) -> io::Result<Option<Lock>> {
        DirLock::take(dir, true)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        fs::File::open(dir)?.sync_all()
    }

    fn available_bytes(&self, dir: &Path) -> io::Result<u64> {
        let stats = rustix::fs::statvfs(dir)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        // Messages are often private, so only their owner may read the files.
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(true).mode(0o600);
        Ok(Arc::new(OsFile(options.open(path)?)))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(OsFile(OpenOptions::new().read(true).write(true).open(path)?)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }
}

struct OsFile(fs::File);

impl Sealed for OsFile {}

impl File for OsFile {
    fn size(&self) -> io::Result<usize> {
        usize::try_from(self.0.metadata()?.len()).map_err(io::Error::other)
    }

    fn allocate(&self, size: usize) -> io::Result<()> {
        // On macOS, allocating adds `size` bytes to the space that the file already has. So skip it
        // if the file is large enough.
        if cfg!(target_vendor = "apple") && size <= self.size()? {
            return Ok(());
        }
        match rustix::fs::fallocate(&self.0, FallocateFlags::empty(), 0, size as u64) {
            Err(error) if [Errno::OPNOTSUPP, Errno::NOTSUP].contains(&error) => {
                let zeros = vec![0; 1 << 16];
                (self.size()?..size)
                    .step_by(zeros.len())
                    .try_for_each(|at| self.write_at(at, &zeros[..zeros.len().min(size - at)]))
            }
            result => Ok(result?),
        }
    }

    fn truncate(&self, size: usize) -> io::Result<()> {
        self.0.set_len(size as u64)
    }

    fn read_at(&self, at: usize, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(buffer, at as u64)
    }

    fn write_at(&self, at: usize, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, at as u64)
    }

    fn sync(&self) -> io::Result<()> {
        // On macOS the standard library makes this F_FULLFSYNC.
        self.0.sync_data()
    }

    fn map(&self) -> io::Result<Arc<MmapRaw>> {
        MmapRaw::map_raw(&self.0).map(Arc::new)
    }

    fn modified(&self) -> Option<std::time::SystemTime> {
        self.0.metadata().and_then(|metadata| metadata.modified()).ok()
    }

    /// Syncs `range` with `msync`. Unlike `fdatasync`, that does not write out the pages that were
    /// faulted in ahead of the writer.
    fn sync_range(&self, map: &MmapRaw, range: std::ops::Range<usize>) -> io::Result<()> {
        // Writing a page out write-protects it, which interrupts the writer's core once for each
        // page. Unmapping the pages first interrupts it only once.
        #[cfg(target_os = "linux")]
        if range.len() >= 256 << 10 {
            crate::raw::mapping::unmap_pages(map, range.clone());
        }
        map.flush_range(range.start, range.len())?;
        // Only on Linux does `msync` also flush the drive's write cache, so other systems need a
        // full sync as well.
        if cfg!(target_os = "linux") { Ok(()) } else { self.sync() }
    }

    /// Returns the end of the file's last data that is not a hole. This is for Linux only: on other
    /// systems a reported hole may contain data that is not written out yet.
    #[cfg(target_os = "linux")]
    fn written_size(&self) -> io::Result<usize> {
        use rustix::fs::SeekFrom;
        let mut end = 0;
        loop {
            let hole = rustix::fs::seek(&self.0, SeekFrom::Data(end))
                .and_then(|data| rustix::fs::seek(&self.0, SeekFrom::Hole(data)));
            match hole {
                Ok(hole) => end = hole,
                Err(Errno::NXIO) => return Ok(end as usize),
                // This file system cannot report holes.
                Err(_) => return self.size(),
            }
        }
    }
}
