use std::fmt;
use std::str::FromStr;

/// How far a write has come when it is confirmed. All three survive `kill -9`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// It is on the disk, and survives power loss.
    Sync,
    /// The operating system has it, and a background sync follows shortly.
    Async,
    /// The operating system has it, and writes it out when it likes.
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

/// The text names no [`Durability`].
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
