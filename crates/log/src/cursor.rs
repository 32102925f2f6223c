//! A group's cursor, in a mapped file, so that saving it takes a few stores and survives `kill -9`.
//!
//! Saves rotate through four checksummed copies, two in each 4 KiB block, and the newest valid copy
//! is the cursor. So a torn write leaves the previous cursor, and a block that the kernel writes
//! out in the middle of a save still contains a whole copy.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;

use crate::disk::{self, Disk, File};
use crate::error::Context;
use crate::raw::format::{VERSION, check_version, ends_with_its_checksum, u32_at, u64_at};
use crate::raw::{checksum, mapping};
use crate::{Error, Result};

pub const MAX_NAME_BYTES: usize = 256;
const MAGIC: &[u8; 8] = b"mpondcur";
const HEADER_BYTES: usize = 16 + MAX_NAME_BYTES + 4;
const COPY_BYTES: usize = 20;
/// The byte at which each copy starts. Consecutive saves go to different blocks.
const COPIES: [usize; 4] = [512, 4096, 576, 4160];
const FILE_BYTES: usize = 4160 + COPY_BYTES;

/// The contents of a cursor file: the group's name and its newest saved offset.
pub struct Saved {
    pub name: String,
    pub offset: u64,
    generation: u64,
}

/// An open cursor file. Only the group's one reader saves to it, but any thread may sync it.
pub struct Cursor {
    path: PathBuf,
    file: Arc<dyn File>,
    map: Arc<MmapRaw>,
    /// The number of the latest save. Each copy stores its own, which tells which copy is newest.
    generation: AtomicU64,
    synced_generation: AtomicU64,
}

pub fn path(dir: &Path, number: u32) -> PathBuf {
    dir.join(format!("{number}.cursor"))
}

/// Lists the cursor files in a log's directory, by number.
pub fn files(disk: &dyn Disk, dir: &Path) -> Result<BTreeMap<u32, PathBuf>> {
    let names = disk.list(dir).cannot("list", dir)?;
    let number = |name: &String| name.strip_suffix(".cursor")?.parse().ok();
    Ok(names.iter().filter_map(|name| Some((number(name)?, dir.join(name)))).collect())
}

pub fn create(disk: &dyn Disk, path: &Path, name: &str, offset: u64) -> Result<()> {
    let mut contents =
        [&MAGIC[..], &VERSION.to_le_bytes(), &(name.len() as u32).to_le_bytes()].concat();
    contents.extend(name.as_bytes());
    contents.resize(HEADER_BYTES - 4, 0);
    contents.extend(crc32c::crc32c(&contents).to_le_bytes());
    contents.resize(FILE_BYTES, 0);
    contents[COPIES[0]..][..COPY_BYTES].copy_from_slice(&encode(0, offset));
    disk::create_whole(disk, path, &contents).cannot("create", path)
}

pub fn read(disk: &dyn Disk, path: &Path) -> Result<Saved> {
    let contents = disk::read_start(disk, path, FILE_BYTES).cannot("read", path)?;
    if contents.len() < FILE_BYTES {
        return Err(Error::corrupt(path, contents.len(), "the file is cut short"));
    }
    let header = &contents[..HEADER_BYTES];
    let name = header[16..].get(..u32_at(header, 12) as usize).map(String::from_utf8_lossy);
    let Some(name) = name.filter(|_| header.starts_with(MAGIC) && ends_with_its_checksum(header))
    else {
        return Err(Error::corrupt(path, 0, "the header fails its checksum"));
    };
    check_version(path, u32_at(header, 8))?;
    let copies = COPIES.map(|at| &contents[at..][..COPY_BYTES]).into_iter();
    let valid = copies.filter_map(|copy| {
        let generation = u64_at(copy, 0);
        let offset = u64_at(copy, 8);
        (encode(generation, offset) == copy).then_some((generation, offset))
    });
    let no_copy = || Error::corrupt(path, COPIES[0], "all its copies fail their checksums");
    let (generation, offset) = valid.max().ok_or_else(no_copy)?;
    Ok(Saved { name: name.into(), offset, generation })
}

fn encode(generation: u64, offset: u64) -> Vec<u8> {
    let sum = sum(generation, offset).to_le_bytes();
    [&generation.to_le_bytes()[..], &offset.to_le_bytes(), &sum].concat()
}

#[inline(always)]
fn sum(generation: u64, offset: u64) -> u32 {
    checksum::frame(generation, 0, &offset.to_le_bytes())
}

impl Cursor {
    /// Opens a cursor file, and returns it with its saved offset. The caller must ensure that the
    /// file is not open already.
    pub fn open(disk: &dyn Disk, path: &Path) -> Result<(Self, u64)> {
        let Saved { offset, generation, .. } = read(disk, path)?;
        let file = disk.open(path).cannot("open", path)?;
        file.allocate(FILE_BYTES).cannot("allocate", path)?;
        let map = file.map().cannot("map", path)?;
        let path = path.to_owned();
        let (generation, synced_generation) = (generation.into(), generation.into());
        Ok((Self { path, file, map, generation, synced_generation }, offset))
    }

    #[inline(always)]
    pub fn save(&self, offset: u64) {
        let generation = self.generation.load(Ordering::Relaxed) + 1;
        let at = COPIES[generation as usize % COPIES.len()];
        // Write each field straight to the map. Copying them from a buffer would be slower, because
        // the processor stalls when one wide load reads several narrow stores it has just made.
        mapping::copy_in(&self.map, at + 16, &sum(generation, offset).to_le_bytes());
        mapping::copy_in(&self.map, at + 8, &offset.to_le_bytes());
        mapping::copy_in(&self.map, at, &generation.to_le_bytes());
        self.generation.store(generation, Ordering::Release);
    }

    /// Saves and syncs `offset` in every copy, so that the old offset cannot come back if the
    /// newest copy is later damaged and `read` uses an older one.
    pub fn reset(&self, offset: u64) -> Result<()> {
        for _ in COPIES {
            self.save(offset);
            self.sync()?;
        }
        Ok(())
    }

    pub fn is_synced(&self) -> bool {
        self.generation.load(Ordering::Acquire) == self.synced_generation.load(Ordering::Acquire)
    }

    pub fn sync(&self) -> Result<()> {
        let generation = self.generation.load(Ordering::Acquire);
        if !self.is_synced() {
            self.file.sync_range(&self.map, 0..FILE_BYTES).cannot("sync", &self.path)?;
            self.synced_generation.fetch_max(generation, Ordering::AcqRel);
        }
        Ok(())
    }
}
