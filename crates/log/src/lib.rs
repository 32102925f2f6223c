//! A segmented, checksummed, crash-safe log.

mod durability;
mod error;

#[doc(hidden)]
pub mod disk;
#[doc(hidden)]
pub mod raw;

pub use durability::Durability;
pub use error::{Error, Result};
