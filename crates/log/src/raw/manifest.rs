//! What a log knows about itself outside its segments, so that it notices when they are lost.

use std::path::Path;

use super::format::Position;
use super::twin_file::{Magic, TwinFile};
use crate::Result;
use crate::disk::Disk;

pub const NAME: &str = "manifest";
const MAGIC: Magic = b"mpondlog";

pub struct Manifest {
    file: TwinFile<3>,
    pub salt: u64,
    pub first_segment: u32,
    /// Everything before this was on the disk. Zero until the first segment exists.
    pub synced: Position,
}

impl Manifest {
    pub fn create(disk: &dyn Disk, dir: &Path) -> Result<Self> {
        let values = [fastrand::u64(..), 1, 0];
        Ok(Self::from_parts(TwinFile::create(disk, &dir.join(NAME), MAGIC, values)?, values))
    }

    pub fn open(disk: &dyn Disk, dir: &Path) -> Result<Self> {
        let (file, values) = TwinFile::open(disk, &dir.join(NAME), MAGIC)?;
        Ok(Self::from_parts(file, values))
    }

    fn from_parts(file: TwinFile<3>, [salt, first_segment, synced]: [u64; 3]) -> Self {
        Self { file, salt, first_segment: first_segment as u32, synced: Position(synced) }
    }

    pub fn update(&mut self, first_segment: u32, synced: Position) -> Result<()> {
        if (first_segment, synced) != (self.first_segment, self.synced) {
            self.file.write([self.salt, first_segment.into(), synced.0])?;
            self.file.sync()?;
            (self.first_segment, self.synced) = (first_segment, synced);
        }
        Ok(())
    }
}
