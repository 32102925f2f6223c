//! A `Disk` whose files are in anonymous memory, for a log that leaves nothing behind.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;

use super::{Disk, File, Lock, sealed::Sealed};
use crate::raw::mapping;

#[derive(Default)]
pub struct MemoryDisk {
    files: Mutex<BTreeMap<PathBuf, Arc<MemoryFile>>>,
    locked: Arc<Mutex<BTreeSet<PathBuf>>>,
}

impl Sealed for MemoryDisk {}

impl Disk for MemoryDisk {
    fn make_dirs(&self, _: &Path) -> io::Result<usize> {
        Ok(0)
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        self.files.lock().retain(|path, _| !path.starts_with(dir));
        Ok(())
    }

    fn lock(&self, dir: &Path) -> io::Result<Option<Lock>> {
        let free = self.locked.lock().insert(dir.to_owned());
        Ok(free.then(|| Box::new(DirLock(self.locked.clone(), dir.to_owned())) as Lock))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let files = self.files.lock();
        let inside =
            files.range(dir.to_owned()..).map_while(|(path, _)| path.strip_prefix(dir).ok());
        let names: BTreeSet<_> = inside.filter_map(|path| path.iter().next()).collect();
        Ok(names.into_iter().map(|name| name.to_string_lossy().into()).collect())
    }

    fn sync_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn available_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(u64::MAX)
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let file = Arc::new(MemoryFile(Mutex::new(Contents::zeros(0)?)));
        self.files.lock().insert(path.to_owned(), file.clone());
        Ok(file)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        Ok(self.files.lock().get(path).ok_or(ErrorKind::NotFound)?.clone())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut files = self.files.lock();
        let file = files.remove(from).ok_or(ErrorKind::NotFound)?;
        files.insert(to.to_owned(), file);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let removed = self.files.lock().remove(path);
        removed.map(drop).ok_or(ErrorKind::NotFound.into())
    }
}

struct DirLock(Arc<Mutex<BTreeSet<PathBuf>>>, PathBuf);

impl Drop for DirLock {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

struct MemoryFile(Mutex<Contents>);

struct Contents {
    map: Arc<MmapRaw>,
    size: usize,
}

impl Contents {
    fn zeros(size: usize) -> io::Result<Self> {
        Ok(Self { map: Arc::new(MmapMut::map_anon(size)?.into()), size })
    }

    /// Returns the mapping, or an error if the file does not have `len` bytes at `at`.
    fn map_covering(&self, at: usize, len: usize) -> io::Result<&MmapRaw> {
        if at + len <= self.size { Ok(&self.map) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

impl Sealed for MemoryFile {}

impl File for MemoryFile {
    fn size(&self) -> io::Result<usize> {
        Ok(self.0.lock().size)
    }

    fn allocate(&self, size: usize) -> io::Result<()> {
        let mut contents = self.0.lock();
        if size > contents.size {
            let grown = Contents::zeros(size)?;
            let mut kept = vec![0; contents.size];
            mapping::copy_out(&contents.map, 0, &mut kept);
            mapping::copy_in(&grown.map, 0, &kept);
            *contents = grown;
        }
        Ok(())
    }

    fn truncate(&self, size: usize) -> io::Result<()> {
        let mut contents = self.0.lock();
        contents.size = contents.size.min(size);
        Ok(())
    }

    fn read_at(&self, at: usize, buffer: &mut [u8]) -> io::Result<()> {
        mapping::copy_out(self.0.lock().map_covering(at, buffer.len())?, at, buffer);
        Ok(())
    }

    fn write_at(&self, at: usize, bytes: &[u8]) -> io::Result<()> {
        mapping::copy_in(self.0.lock().map_covering(at, bytes.len())?, at, bytes);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn map(&self) -> io::Result<Arc<MmapRaw>> {
        Ok(self.0.lock().map.clone())
    }
}
