//! Places in a topic.

use std::str::FromStr;

use crate::check::quote;
use crate::{Error, Result, Timestamp};

/// A place in a topic. As text it is `start`, `end`, an offset or an RFC 3339 time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seek {
    /// The oldest message.
    Start,
    /// After the newest message.
    End,
    /// This offset.
    Offset(u64),
    /// The first message that was published at or after this time.
    Time(Timestamp),
}

impl FromStr for Seek {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "start" => Ok(Self::Start),
            "end" => Ok(Self::End),
            other => other.parse().map(Self::Offset).or_else(|_| text.parse().map(Self::Time)),
        }
        .map_err(|_| {
            Error::invalid(format!(
                "{} is not a place in a topic; give \"start\", \"end\", an offset, or a time such as \
                 \"2027-01-31T09:00:00Z\"",
                quote(text)
            ))
        })
    }
}
