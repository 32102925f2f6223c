//! The log's error type.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The result of a call on a log.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong with a log.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused a call.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was attempted.
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The operating system's error.
        cause: Arc<io::Error>,
    },
    /// The disk has no room. Nothing was written, and the call can be tried again.
    #[error("the disk that holds {} is full; free some space and try again", path.display())]
    #[non_exhaustive]
    Full {
        /// The file or directory that could not grow.
        path: PathBuf,
    },
    /// The directory is locked by another process, or by another open log in this one.
    #[error(
        "{} is in use by another millpond; stop that one, or choose another directory",
        path.display()
    )]
    #[non_exhaustive]
    Locked {
        /// The directory.
        path: PathBuf,
    },
    /// Data that had reached the disk is damaged or missing.
    #[error(
        "{} is damaged at byte offset {byte}: {reason}; restore it from a backup, or save the rest with `millpond check --repair`",
        path.display()
    )]
    #[non_exhaustive]
    Corrupt {
        /// The file.
        path: PathBuf,
        /// Where in the file the damage starts.
        byte: u64,
        /// A description of the damage.
        reason: &'static str,
    },
    /// A later release wrote this file.
    #[error(
        "{} has format version {found}, but this release reads up to {supported}; upgrade millpond",
        path.display()
    )]
    #[non_exhaustive]
    NewerFormat {
        /// The file.
        path: PathBuf,
        /// The file's version.
        found: u32,
        /// The newest version that this release reads.
        supported: u32,
    },
    /// A payload or batch is too large. Nothing was written.
    #[error("{bytes} bytes are too many for one append; the limit is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// The size that was asked for.
        bytes: u64,
        /// The largest size that is allowed.
        limit: u64,
    },
    /// The offset is not one that this call can take.
    #[error(
        "offset {offset} is out of range; use one from {start} up to, but not including, {end}"
    )]
    #[non_exhaustive]
    OutOfRange {
        /// The offset that was given.
        offset: u64,
        /// The lowest valid offset.
        start: u64,
        /// One past the highest valid offset.
        end: u64,
    },
    /// The group is open already. It has one reader at a time.
    #[error("the group {name:?} is open already; drop that handle first, or share it")]
    #[non_exhaustive]
    GroupInUse {
        /// The group's name.
        name: String,
    },
    /// An option or a name is out of range.
    #[error("{message}")]
    #[non_exhaustive]
    Invalid {
        /// What is wrong with the option or name.
        message: String,
    },
    /// A write or sync failed, so nobody knows what the disk holds. The log takes no more writes.
    #[error("writes are refused until the log is opened again, after this failure: {cause}")]
    #[non_exhaustive]
    Failed {
        /// The failure that stopped the log.
        cause: Arc<Error>,
    },
}

impl Error {
    /// Clones the error out of line, to keep the hot paths that check for a failure short.
    #[cold]
    #[inline(never)]
    pub(crate) fn cloned(&self) -> Self {
        self.clone()
    }

    pub(crate) fn corrupt(path: &Path, byte: usize, reason: &'static str) -> Self {
        Self::Corrupt { path: path.to_owned(), byte: byte as u64, reason }
    }
}

/// Adds the action and the path to an I/O error.
pub(crate) trait Context<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Error::Full { path: path.to_owned() }
            }
            _ => Error::Io { action, path: path.to_owned(), cause: Arc::new(cause) },
        })
    }
}
