//! A disk for tests, which fills up, fails, and forgets what was not synced.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::MmapRaw;
use parking_lot::{Mutex, MutexGuard};

use super::{Disk, File, Lock, MemoryDisk, named_ancestors, parent_of, sealed::Sealed};

const SECTOR: usize = 512;

#[derive(Clone)]
pub struct UnreliableDisk(Arc<Shared>);

struct Shared {
    /// The files as a running process sees them. It stands for the page cache.
    cache: MemoryDisk,
    /// The disk's state. It is locked throughout each change, so that a power cut sees none half
    /// done.
    state: Mutex<State>,
    /// Locked for as long as a test stalls the syncs of files.
    stall: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// The files that exist now.
    names: BTreeMap<PathBuf, Arc<Inode>>,
    /// The files that existed when their directories were last synced.
    synced_names: BTreeMap<PathBuf, Arc<Inode>>,
    /// Each directory, and whether its parent has been synced since it was made.
    dirs: BTreeMap<PathBuf, bool>,
    capacity: usize,
    syncs_fail: bool,
    /// The fault to inject, and the number of changes that succeed before it.
    planned: Option<(Fault, u32)>,
    /// The last fault that was injected.
    last_fault: Option<Fault>,
}

/// A failure to inject into a change to the disk. If the change is a write, half of its bytes are
/// written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// One change fails, and later ones succeed.
    Error,
    /// The process dies, so no later change happens either.
    Crash,
    /// One change fails, and then the process dies. Unlike with `Crash`, if that change is a sync,
    /// its sectors count as clean without having been written, so later syncs skip them.
    ErrorAndCrash,
}

/// A file's contents, both as cached and as last synced.
struct Inode {
    cached: Arc<dyn File>,
    synced: Mutex<Vec<u8>>,
    /// The sectors that a failed sync did not write. As in Linux, they can still be read, but count
    /// as clean: no later sync writes them unless they are changed again.
    dropped: Mutex<BTreeSet<usize>>,
}

impl UnreliableDisk {
    pub fn new(capacity: usize) -> Self {
        let state = Mutex::new(State { capacity, ..State::default() });
        Self(Arc::new(Shared { cache: MemoryDisk::default(), state, stall: Mutex::default() }))
    }

    pub fn set_capacity(&self, capacity: usize) {
        self.0.state.lock().capacity = capacity;
    }

    /// Lets `changes` more changes succeed, and injects `fault` into the next.
    pub fn plan(&self, fault: Fault, changes: u32) {
        self.0.state.lock().planned = Some((fault, changes));
    }

    /// Returns the last fault that was injected since [`Self::clear_faults`].
    pub fn last_fault(&self) -> Option<Fault> {
        self.0.state.lock().last_fault
    }

    /// Clears planned and injected faults, as if a new process had started. The page cache stays as
    /// it was.
    pub fn clear_faults(&self) {
        let mut state = self.0.state.lock();
        state.planned = None;
        state.last_fault = None;
    }

    pub fn fail_syncs(&self, fail: bool) {
        self.0.state.lock().syncs_fail = fail;
    }

    /// Runs `work`, during which no sync of a file can begin.
    pub fn with_stalled_syncs<T>(&self, work: impl FnOnce() -> T) -> T {
        let _stall = self.0.stall.lock();
        work()
    }

    pub fn used_bytes(&self) -> usize {
        self.0.state.lock().used_bytes()
    }

    /// Returns a copy of the disk as it would be if power failed now. `seed` decides which unsynced
    /// sectors, creations and removals have reached it. A few sectors are torn.
    pub fn after_power_cut(&self, seed: u64) -> io::Result<Self> {
        let state = self.0.state.lock();
        let after = Self::new(state.capacity);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut tearing = random.fork();
        let kept_share = [0.0, 0.5, 0.95, 1.0][random.usize(..4)];
        let mut happened = || random.f64() < kept_share;

        let mut names = state.synced_names.clone();
        names.retain(|path, _| state.names.contains_key(path) || !happened());
        names.extend(state.names.clone().into_iter().filter(|_| happened()));
        let mut dirs = state.dirs.clone();
        let lost: Vec<_> = dirs.extract_if(.., |_, is_synced| !*is_synced && !happened()).collect();
        let is_kept = |path: &Path| !lost.iter().any(|(dir, _)| path.starts_with(dir));
        names.retain(|path, _| is_kept(path));
        let kept =
            dirs.keys().map(PathBuf::as_path).chain(names.keys().map(|path| parent_of(path)));
        let kept = kept.filter(|dir| is_kept(dir)).flat_map(named_ancestors);
        after.0.state.lock().dirs = kept.map(|dir| (dir.to_owned(), true)).collect();
        for (path, inode) in names {
            let cached = inode.cached_bytes()?;
            let mut bytes = inode.synced.lock().clone();
            if happened() {
                bytes.resize(cached.len(), 0);
            }
            let dropped = inode.dropped.lock();
            for (at, (old, new)) in bytes.chunks_mut(SECTOR).zip(cached.chunks(SECTOR)).enumerate()
            {
                let len = old.len().min(new.len());
                if old[..len] != new[..len] && !dropped.contains(&at) && happened() {
                    let len = if tearing.u8(..32) == 0 { tearing.usize(..len) } else { len };
                    old[..len].copy_from_slice(&new[..len]);
                }
            }
            let cached = after.0.cache.create(&path)?;
            cached.allocate(bytes.len())?;
            cached.write_at(0, &bytes)?;
            let inode = Inode::new(cached, bytes);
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

    fn available_bytes(&self) -> usize {
        self.capacity.saturating_sub(self.used_bytes())
    }

    fn has_crashed(&self) -> bool {
        self.last_fault.is_some_and(|fault| fault != Fault::Error)
    }

    /// Counts a change, and fails it if the planned fault is due or the process has crashed.
    fn check_change(&mut self) -> io::Result<()> {
        let has_crashed = self.has_crashed();
        match &mut self.planned {
            _ if has_crashed => {}
            None => return Ok(()),
            Some((_, 0)) => self.last_fault = self.planned.take().map(|(fault, _)| fault),
            Some((_, changes)) => {
                *changes -= 1;
                return Ok(());
            }
        }
        Err(io::Error::other("injected failure"))
    }

    fn check_sync(&mut self) -> io::Result<()> {
        if self.syncs_fail {
            return Err(io::Error::other("injected sync failure"));
        }
        self.check_change()
    }
}

impl Shared {
    /// Locks the state for one change, or fails if a fault hits that change.
    fn change(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        state.check_change().map(|()| state)
    }
}

impl Inode {
    fn new(cached: Arc<dyn File>, synced: Vec<u8>) -> Arc<Self> {
        Arc::new(Self { cached, synced: synced.into(), dropped: Mutex::default() })
    }

    fn cached_bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.cached.size()?];
        self.cached.read_at(0, &mut bytes)?;
        Ok(bytes)
    }
}

impl Sealed for UnreliableDisk {}

impl Disk for UnreliableDisk {
    /// Returns a salt from `fastrand`, which a simulation can seed.
    fn salt(&self) -> u64 {
        fastrand::u64(..)
    }

    fn make_dirs(&self, dir: &Path) -> io::Result<usize> {
        let dirs = &mut self.0.state.lock().dirs;
        let missing: Vec<_> =
            named_ancestors(dir).take_while(|path| !dirs.contains_key(*path)).collect();
        dirs.extend(missing.iter().map(|path| (path.to_path_buf(), false)));
        Ok(missing.len())
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        let mut names: Vec<_> = self.0.state.lock().names.keys().cloned().collect();
        names.retain(|path| path.starts_with(dir));
        for path in &names {
            self.remove(path)?;
        }
        self.0.state.lock().dirs.retain(|path, _| !path.starts_with(dir));
        Ok(())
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
        for (path, is_synced) in &mut state.dirs {
            *is_synced |= parent_of(path) == dir;
        }
        let live_dirs: BTreeSet<_> = state.names.keys().filter_map(|path| path.parent()).collect();
        let is_settled =
            |parent: &Path| parent == dir || parent.starts_with(dir) && !live_dirs.contains(parent);
        state.synced_names.retain(|path, _| !path.parent().is_some_and(is_settled));
        let inside = state.names.iter().filter(|(path, _)| path.parent() == Some(dir));
        state.synced_names.extend(inside.map(|(path, inode)| (path.clone(), inode.clone())));
        Ok(())
    }

    fn available_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(self.0.state.lock().available_bytes() as u64)
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let mut state = self.0.change()?;
        let inode = Inode::new(self.0.cache.create(path)?, Vec::new());
        state.names.insert(path.to_owned(), inode.clone());
        Ok(Arc::new(Handle { disk: self.0.clone(), inode }))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let inode = self.0.state.lock().names.get(path).ok_or(ErrorKind::NotFound)?.clone();
        Ok(Arc::new(Handle { disk: self.0.clone(), inode }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.0.change()?;
        let inode = state.names.remove(from).ok_or(ErrorKind::NotFound)?;
        state.names.insert(to.to_owned(), inode);
        self.0.cache.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.0.change()?.names.remove(path);
        self.0.cache.remove(path)
    }
}

struct Handle {
    disk: Arc<Shared>,
    inode: Arc<Inode>,
}

impl Handle {
    fn sync_bytes(&self, range: Range<usize>) -> io::Result<()> {
        drop(self.disk.stall.lock());
        let mut state = self.disk.state.lock();
        let had_crashed = state.has_crashed();
        let result = state.check_sync();
        if had_crashed || state.last_fault == Some(Fault::Crash) {
            return result;
        }
        let mut synced = self.inode.synced.lock();
        let mut dropped = self.inode.dropped.lock();
        let size = self.size()?;
        let mut buffer = [0; SECTOR];
        if result.is_ok() {
            synced.resize(size, 0);
        }
        for start in (range.start / SECTOR * SECTOR..range.end.min(size)).step_by(SECTOR) {
            let bytes = start..size.min(start + SECTOR);
            let new = &mut buffer[..SECTOR.min(size - start)];
            self.read_at(start, new)?;
            if result.is_err() && synced.get(bytes.clone()) != Some(new) {
                dropped.insert(start / SECTOR);
            } else if result.is_ok() && !dropped.contains(&(start / SECTOR)) {
                synced[bytes].copy_from_slice(new);
            }
        }
        result
    }
}

impl Sealed for Handle {}

impl File for Handle {
    fn size(&self) -> io::Result<usize> {
        self.inode.cached.size()
    }

    fn allocate(&self, size: usize) -> io::Result<()> {
        let state = self.disk.change()?;
        if size.saturating_sub(self.size()?) > state.available_bytes() {
            return Err(ErrorKind::StorageFull.into());
        }
        self.inode.cached.allocate(size)
    }

    fn truncate(&self, size: usize) -> io::Result<()> {
        let _guard = self.disk.change()?;
        self.inode.cached.truncate(size)
    }

    fn read_at(&self, at: usize, buffer: &mut [u8]) -> io::Result<()> {
        self.inode.cached.read_at(at, buffer)
    }

    fn write_at(&self, at: usize, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.disk.state.lock();
        let had_crashed = state.has_crashed();
        let result = state.check_change();
        let written = if result.is_ok() { bytes } else { &bytes[..bytes.len() / 2] };
        if !had_crashed && !written.is_empty() {
            let sectors = at / SECTOR..(at + written.len()).div_ceil(SECTOR);
            self.inode.dropped.lock().retain(|sector| !sectors.contains(sector));
            self.inode.cached.write_at(at, written)?;
        }
        result
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_bytes(0..self.size()?)
    }

    fn sync_range(&self, _: &MmapRaw, range: Range<usize>) -> io::Result<()> {
        self.sync_bytes(range)
    }

    fn map(&self) -> io::Result<Arc<MmapRaw>> {
        self.inode.cached.map()
    }
}
