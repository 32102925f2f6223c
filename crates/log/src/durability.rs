//! The durability modes, and their names as text.

use std::fmt;
use std::str::FromStr;

/// How safe a write is when it is confirmed. In all three modes it survives `kill -9`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// The write is on the disk, and survives power loss.
    Sync,
    /// The operating system has the write, and a background sync follows shortly.
    Async,
    /// The operating system has the write, and decides when to put it on the disk.
    Flush,
}

impl fmt::Display for Durability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sync => "sync",
            Self::Async => "async",
            Self::Flush => "flush",
        })
    }
}

/// The error from parsing text that is not the name of a [`Durability`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a durability; use sync, async or flush")]
pub struct ParseDurabilityError(String);

impl FromStr for Durability {
    type Err = ParseDurabilityError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Sync, Self::Async, Self::Flush]
            .into_iter()
            .find(|mode| mode.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| ParseDurabilityError(text.into()))
    }
}
