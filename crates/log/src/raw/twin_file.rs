//! A few numbers in a file, updated in place. The file holds two copies, on separate pages, and an
//! update overwrites the older one: a torn write leaves the previous values.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::format::{VERSION, check_version, ends_with_its_checksum, u32_at, u64_at};
use crate::disk::{Disk, File};
use crate::error::Context;
use crate::{Error, Result};

const PAGE: usize = 4096;
const VALUES_AT: usize = 20;

pub type Magic = &'static [u8; 8];

pub struct TwinFile<const N: usize> {
    file: Arc<dyn File>,
    path: PathBuf,
    magic: Magic,
    generation: u64,
    /// Which copy the next write goes to. The other one is the last that was synced.
    scratch: usize,
}

impl<const N: usize> TwinFile<N> {
    const COPY_BYTES: usize = VALUES_AT + 8 * N + 4;

    /// Creates the file durably, and whole or not at all.
    pub fn create(disk: &dyn Disk, path: &Path, magic: Magic, values: [u64; N]) -> Result<Self> {
        let draft = path.with_added_extension("new");
        let file = disk.create(&draft).cannot("create", &draft)?;
        file.allocate(PAGE + Self::COPY_BYTES).cannot("allocate", &draft)?;
        let mut twin = Self { file, path: path.to_owned(), magic, generation: 0, scratch: 1 };
        twin.write(values)?;
        twin.scratch = 0;
        twin.write(values)?;
        twin.sync()?;
        disk.rename(&draft, path).cannot("create", path)?;
        let dir = path.parent().unwrap_or(path);
        disk.sync_dir(dir).cannot("sync", dir)?;
        Ok(twin)
    }

    pub fn open(disk: &dyn Disk, path: &Path, magic: Magic) -> Result<(Self, [u64; N])> {
        let file = disk.open(path).cannot("open", path)?;
        let size = file.size().cannot("read", path)?;
        if size < PAGE + Self::COPY_BYTES {
            return Err(Error::corrupt(path, size, "the file is cut short"));
        }
        let mut copies = [vec![0; Self::COPY_BYTES], vec![0; Self::COPY_BYTES]];
        for (index, copy) in copies.iter_mut().enumerate() {
            file.read_at(index * PAGE, copy).cannot("read", path)?;
        }
        let ours = || copies.iter().enumerate().filter(|(_, copy)| copy.starts_with(magic));
        let valid = ours().filter(|(_, copy)| ends_with_its_checksum(copy));
        let Some((index, newest)) = valid.max_by_key(|(_, copy)| u64_at(copy, 12)) else {
            // A later format may keep its checksum elsewhere.
            ours().try_for_each(|(_, copy)| check_version(path, u32_at(copy, 8)))?;
            return Err(Error::corrupt(path, 0, "both of its copies fail their checksums"));
        };
        check_version(path, u32_at(newest, 8))?;
        // What was read may still be only in the page cache, and is about to be the fallback.
        file.sync().cannot("sync", path)?;
        let values = std::array::from_fn(|value| u64_at(newest, VALUES_AT + 8 * value));
        let generation = u64_at(newest, 12);
        Ok((Self { file, path: path.to_owned(), magic, generation, scratch: 1 - index }, values))
    }

    pub fn write(&mut self, values: [u64; N]) -> Result<()> {
        self.generation += 1;
        let mut copy = Vec::with_capacity(Self::COPY_BYTES);
        copy.extend(self.magic);
        copy.extend(VERSION.to_le_bytes());
        copy.extend([self.generation].iter().chain(&values).flat_map(|value| value.to_le_bytes()));
        copy.extend(crc32c::crc32c(&copy).to_le_bytes());
        self.file.write_at(self.scratch * PAGE, &copy).cannot("write", &self.path)
    }

    /// Makes the last write durable. There must have been one since the last sync.
    pub fn sync(&mut self) -> Result<()> {
        self.file.sync().cannot("sync", &self.path)?;
        self.scratch = 1 - self.scratch;
        Ok(())
    }
}
