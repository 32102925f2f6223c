//! The manifest file, which records a log's salt, its first segment and how far it was synced. With
//! it, recovery notices when segments are lost.
//!
//! The file holds two copies, in separate 4 KiB blocks, and an update overwrites the older one: a
//! torn write leaves the previous values.

use std::path::{Path, PathBuf};

use super::format::{Position, VERSION, check_version, ends_with_its_checksum, u32_at, u64_at};
use crate::disk::{self, Disk};
use crate::error::Context;
use crate::{Error, Result};

pub const NAME: &str = "manifest";
const MAGIC: &[u8; 8] = b"mpondlog";
const PAGE: usize = 4096;
const COPY_BYTES: usize = 56;

#[derive(Clone)]
pub struct Manifest {
    path: PathBuf,
    /// The number of updates so far. An even generation is stored on the first page, and an odd one
    /// on the second.
    generation: u64,
    pub salt: u64,
    pub first_segment: u32,
    /// The position before which everything was on the disk. It is zero until the first segment
    /// exists.
    pub synced: Position,
    /// The offset at `synced`. A repair uses it to number the entries that follow the last damage.
    pub synced_offset: u64,
}

impl Manifest {
    pub fn create(disk: &dyn Disk, dir: &Path) -> Result<Self> {
        let path = dir.join(NAME);
        let salt = disk.salt();
        let synced = Position::default();
        let manifest =
            Self { path, generation: 0, salt, first_segment: 1, synced, synced_offset: 0 };
        let mut contents = manifest.encode();
        contents.resize(PAGE + COPY_BYTES, 0);
        disk::create_whole(disk, &manifest.path, &contents).cannot("create", &manifest.path)?;
        Ok(manifest)
    }

    pub fn open(disk: &dyn Disk, dir: &Path) -> Result<Self> {
        let path = dir.join(NAME);
        let contents = disk::read_start(disk, &path, PAGE + COPY_BYTES).cannot("read", &path)?;
        if contents.len() < PAGE + COPY_BYTES {
            return Err(Error::corrupt(&path, contents.len(), "the file is cut short"));
        }
        let copies = [&contents[..COPY_BYTES], &contents[PAGE..]];
        let ours = || copies.into_iter().filter(|copy| copy.starts_with(MAGIC));
        let valid = ours().filter(|copy| ends_with_its_checksum(copy));
        let Some(newest) = valid.max_by_key(|copy| u64_at(copy, 12)) else {
            // A newer format may keep its checksum elsewhere, so check the version before calling
            // the file damaged.
            ours().try_for_each(|copy| check_version(&path, u32_at(copy, 8)))?;
            return Err(Error::corrupt(&path, 0, "both of its copies fail their checksums"));
        };
        check_version(&path, u32_at(newest, 8))?;
        let [generation, salt, first, synced, synced_offset] =
            [12, 20, 28, 36, 44].map(|at| u64_at(newest, at));
        Ok(Self {
            path,
            generation,
            salt,
            first_segment: first as u32,
            synced: Position(synced),
            synced_offset,
        })
    }

    /// Returns whether the manifest needs no update: it has these values, and both of its copies
    /// have been updated since the file was created.
    pub fn is_current(&self, first_segment: u32, synced: Position) -> bool {
        let has_blank_copy = self.generation < 2;
        !has_blank_copy && (first_segment, synced) == (self.first_segment, self.synced)
    }

    /// Opens the manifest's file. Callers close it after each use, so that an idle log keeps no
    /// descriptor for it.
    pub fn file(&self, disk: &dyn Disk) -> Result<std::sync::Arc<dyn disk::File>> {
        disk.open(&self.path).cannot("open", &self.path)
    }

    pub fn update(
        &mut self,
        file: &dyn disk::File,
        first_segment: u32,
        (synced, synced_offset): (Position, u64),
    ) -> Result<()> {
        let next = Self {
            generation: self.generation + 1,
            first_segment,
            synced,
            synced_offset,
            ..self.clone()
        };
        next.save(file)?;
        *self = next;
        Ok(())
    }

    pub fn save(&self, file: &dyn disk::File) -> Result<()> {
        let at = (self.generation % 2) as usize * PAGE;
        file.write_at(at, &self.encode()).cannot("write", &self.path)?;
        file.sync().cannot("sync", &self.path)
    }

    fn encode(&self) -> Vec<u8> {
        let mut copy = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        for field in [
            self.generation,
            self.salt,
            self.first_segment.into(),
            self.synced.0,
            self.synced_offset,
        ] {
            copy.extend(field.to_le_bytes());
        }
        copy.extend(crc32c::crc32c(&copy).to_le_bytes());
        copy
    }
}
