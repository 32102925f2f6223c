//! A disk for tests, which fills up, fails, and forgets what was not synced.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::MmapRaw;
use parking_lot::Mutex;

use super::{Disk, File, Lock, MemoryDisk, sealed::Sealed};

const SECTOR: usize = 512;

#[derive(Clone)]
pub struct UnreliableDisk(Arc<Shared>);

struct Shared {
    cache: MemoryDisk,
    capacity: usize,
    /// Held through every change, so that a power cut sees one moment.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    names: BTreeMap<PathBuf, Arc<Inode>>,
    synced_names: BTreeMap<PathBuf, Arc<Inode>>,
    syncs_fail: bool,
}

struct Inode {
    cached: Arc<dyn File>,
    synced: Mutex<Vec<u8>>,
}

impl UnreliableDisk {
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Shared { cache: MemoryDisk::default(), capacity, state: Mutex::default() }))
    }

    pub fn fail_syncs(&self, fail: bool) {
        self.0.state.lock().syncs_fail = fail;
    }

    pub fn used_bytes(&self) -> usize {
        self.0.state.lock().used_bytes()
    }

    /// The disk as it would be found if power failed now: each unsynced sector, creation and
    /// removal has happened or not, as `seed` decides.
    pub fn after_power_cut(&self, seed: u64) -> io::Result<Self> {
        let (state, after) = (self.0.state.lock(), Self::new(self.0.capacity));
        let mut random = fastrand::Rng::with_seed(seed);
        let kept_share = [0.0, 0.5, 0.95, 1.0][random.usize(..4)];
        let mut happened = || random.f64() < kept_share;

        let mut names = state.synced_names.clone();
        names.retain(|path, _| state.names.contains_key(path) || !happened());
        names.extend(state.names.clone().into_iter().filter(|_| happened()));
        for (path, inode) in names {
            let (cached, mut bytes) = (inode.cached_bytes()?, inode.synced.lock().clone());
            if happened() {
                bytes.resize(cached.len(), 0);
            }
            for (old, new) in bytes.chunks_mut(SECTOR).zip(cached.chunks(SECTOR)) {
                let len = old.len().min(new.len());
                if old[..len] != new[..len] && happened() {
                    old[..len].copy_from_slice(&new[..len]);
                }
            }
            let cached = after.0.cache.create(&path)?;
            cached.allocate(bytes.len())?;
            cached.write_at(0, &bytes)?;
            let inode = Arc::new(Inode { cached, synced: Mutex::new(bytes) });
            let mut found = after.0.state.lock();
            found.names.insert(path.clone(), inode.clone());
            found.synced_names.insert(path, inode);
        }
        Ok(after)
    }
}

impl State {
    fn used_bytes(&self) -> usize {
        self.names.values().map(|inode| inode.cached.size().unwrap_or(0)).sum()
    }

    fn check_sync(&self) -> io::Result<()> {
        if self.syncs_fail { Err(io::Error::other("injected sync failure")) } else { Ok(()) }
    }
}

impl Inode {
    fn cached_bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.cached.size()?];
        self.cached.read_at(0, &mut bytes)?;
        Ok(bytes)
    }
}

impl Sealed for UnreliableDisk {}

impl Disk for UnreliableDisk {
    fn create_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.state.lock().names.retain(|path, _| !path.starts_with(dir));
        self.0.cache.remove_dir(dir)
    }

    fn lock(&self, dir: &Path) -> io::Result<Option<Lock>> {
        self.0.cache.lock(dir)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.0.cache.list(dir)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let state = &mut *self.0.state.lock();
        state.check_sync()?;
        let live_dirs: BTreeSet<_> = state.names.keys().filter_map(|path| path.parent()).collect();
        let is_settled =
            |parent: &Path| parent == dir || parent.starts_with(dir) && !live_dirs.contains(parent);
        state.synced_names.retain(|path, _| !path.parent().is_some_and(is_settled));
        let inside = state.names.iter().filter(|(path, _)| path.parent() == Some(dir));
        state.synced_names.extend(inside.map(|(path, inode)| (path.clone(), inode.clone())));
        Ok(())
    }

    fn available_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(self.0.capacity.saturating_sub(self.used_bytes()) as u64)
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let inode =
            Arc::new(Inode { cached: self.0.cache.create(path)?, synced: Mutex::default() });
        self.0.state.lock().names.insert(path.to_owned(), inode.clone());
        Ok(Arc::new(Handle { disk: self.0.clone(), inode }))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let inode = self.0.state.lock().names.get(path).ok_or(ErrorKind::NotFound)?.clone();
        Ok(Arc::new(Handle { disk: self.0.clone(), inode }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.0.state.lock();
        let inode = state.names.remove(from).ok_or(ErrorKind::NotFound)?;
        state.names.insert(to.to_owned(), inode);
        self.0.cache.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.0.state.lock().names.remove(path);
        self.0.cache.remove(path)
    }
}

struct Handle {
    disk: Arc<Shared>,
    inode: Arc<Inode>,
}

impl Sealed for Handle {}

impl File for Handle {
    fn size(&self) -> io::Result<usize> {
        self.inode.cached.size()
    }

    fn allocate(&self, size: usize) -> io::Result<()> {
        let state = self.disk.state.lock();
        let available = self.disk.capacity.saturating_sub(state.used_bytes());
        if size.saturating_sub(self.size()?) > available {
            return Err(ErrorKind::StorageFull.into());
        }
        self.inode.cached.allocate(size)
    }

    fn truncate(&self, size: usize) -> io::Result<()> {
        let _moment = self.disk.state.lock();
        self.inode.cached.truncate(size)
    }

    fn read_at(&self, at: usize, buffer: &mut [u8]) -> io::Result<()> {
        self.inode.cached.read_at(at, buffer)
    }

    fn write_at(&self, at: usize, bytes: &[u8]) -> io::Result<()> {
        let _moment = self.disk.state.lock();
        self.inode.cached.write_at(at, bytes)
    }

    fn sync(&self) -> io::Result<()> {
        let state = self.disk.state.lock();
        state.check_sync()?;
        *self.inode.synced.lock() = self.inode.cached_bytes()?;
        Ok(())
    }

    fn map(&self) -> io::Result<Arc<MmapRaw>> {
        self.inode.cached.map()
    }
}
