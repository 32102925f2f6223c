//! Gives a directory a single owner, by locking both the directory and a file in it.
//!
//! On NFS a lock on a directory is local to its machine, and only a lock on a regular file reaches
//! the server. The directory is locked as well, because millpond's first release takes only that
//! lock, and because somebody may remove the file.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

use super::Lock;

/// The name of the lock file. The file is empty, and is never removed or replaced, so every process
/// locks the same one.
const FILE_NAME: &str = "lock";

pub struct DirLock(Vec<File>);

impl DirLock {
    /// Locks `dir`, or returns `None` if it is locked already. A missing lock file is created only
    /// if `may_create` is set.
    pub fn take(dir: &Path, may_create: bool) -> io::Result<Option<Lock>> {
        let mut lock = Self(Vec::new());
        if !lock.add(File::open(dir)?)? {
            return Ok(None);
        }
        let is_ours = open_file(dir, may_create)?.map_or(Ok(true), |file| lock.add(file))?;
        Ok(is_ours.then(|| Box::new(lock) as Lock))
    }

    /// Locks `file` and keeps it open. Returns false if it is locked already.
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
        // Closing the file may not unlock it: a child process between fork and exec shares the
        // descriptor, and so the lock.
        for file in self.0.iter().rev() {
            let _ = file.unlock();
        }
    }
}

/// Opens the lock file. Returns `None` if it is missing, and either `may_create` is false or the
/// disk is full.
fn open_file(dir: &Path, may_create: bool) -> io::Result<Option<File>> {
    // NFS gives an exclusive lock only to a file that is open for writing.
    let path = dir.join(FILE_NAME);
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    if may_create {
        match options.clone().create_new(true).open(&path) {
            Ok(file) => {
                // Give the file to the directory's owner, who could not open it if root had created
                // it. Only root may do that, so a failure is ignored.
                let _ = fchown(&file, Some(dir.metadata()?.uid()), None);
                return Ok(Some(file));
            }
            // A directory from the first release has no lock file, and must still open on a full
            // disk so that its messages can be consumed. So carry on without the file if there is
            // no room for it.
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
