//! The quickest way to make records durable: direct, synchronous writes over a file that was filled
//! with zeros beforehand, and is used as a ring.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

const FILE_BYTES: usize = 256 << 20;
const BUFFER_BYTES: usize = 16 << 20;
/// A direct write's address, length and place in the file are multiples of this.
const BLOCK: usize = 4096;

pub struct Journal {
    file: File,
    buffer: &'static mut [u8],
    gathered: usize,
    offset: usize,
}

impl Journal {
    pub fn create(path: &str) -> Self {
        std::fs::write(path, vec![0; FILE_BYTES]).unwrap();
        let flags = libc::O_DIRECT | libc::O_DSYNC;
        let file = OpenOptions::new().write(true).custom_flags(flags).open(path).unwrap();
        file.sync_all().unwrap();
        let memory = vec![0; BUFFER_BYTES + BLOCK].leak();
        let start = memory.as_ptr().align_offset(BLOCK);
        Self { file, buffer: &mut memory[start..][..BUFFER_BYTES], gathered: 0, offset: 0 }
    }

    /// Adds a record that has `overhead` bytes besides its body.
    pub fn append(&mut self, overhead: usize, body: &[u8]) {
        self.buffer[self.gathered + overhead..][..body.len()].copy_from_slice(body);
        self.gathered += overhead + body.len();
    }

    /// Writes what has gathered, and returns once it is on the disk.
    pub fn sync(&mut self) {
        let length = std::mem::take(&mut self.gathered).next_multiple_of(BLOCK);
        let offset = if self.offset + length > FILE_BYTES { 0 } else { self.offset };
        self.file.write_all_at(&self.buffer[..length], offset as u64).unwrap();
        self.offset = offset + length;
    }
}
