//! Keeps a directory to one owner, with two locks.
//!
//! On NFS a lock on a directory stays on its own machine, and only one on a regular file reaches the
//! server. The directory is locked as well, since the first release knows only that lock, and since
//! somebody may remove the file.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

use super::Lock;

/// It is empty, and is never removed or replaced, so all who open it lock the same file.
const FILE_NAME: &str = "lock";

pub struct DirLock(Vec<File>);

impl DirLock {
    /// `None` if somebody else has the directory.
    pub fn take(dir: &Path, may_create: bool) -> io::Result<Option<Lock>> {
        let mut lock = Self(Vec::new());
        if !lock.add(File::open(dir)?)? {
            return Ok(None);
        }
        let is_ours = open_file(dir, may_create)?.map_or(Ok(true), |file| lock.add(file))?;
        Ok(is_ours.then(|| Box::new(lock) as Lock))
    }

    /// False if somebody else has locked `file`.
    fn add(&mut self, file: File) -> io::Result<bool> {
        match file.try_lock() {
            Ok(()) => self.0.push(file),
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        Ok(true)
    }
}

impl Drop for DirLock {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec shares the descriptor, and the lock.
        for file in self.0.iter().rev() {
            let _ = file.unlock();
        }
    }
}

/// `None` if the file is missing and is not made.
fn open_file(dir: &Path, may_create: bool) -> io::Result<Option<File>> {
    // NFS gives an exclusive lock only to a file that is open for writing.
    let path = dir.join(FILE_NAME);
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    if may_create {
        match options.clone().create_new(true).open(&path) {
            Ok(file) => {
                // A command that root runs must not lock the directory's owner out. Others may not
                // give a file away, and have no need to.
                let _ = fchown(&file, Some(dir.metadata()?.uid()), None);
                return Ok(Some(file));
            }
            // A directory of the first release has to open on a full disk too, so that it can drain.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::AlreadyExists | ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                ) => {}
            Err(error) => return Err(error),
        }
    }
    match options.open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}
