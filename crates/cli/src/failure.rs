//! The error type of the commands, which decides the exit status.

use std::io;

/// Why a command ended early.
#[derive(Clone, Debug)]
pub enum Failure {
    /// The command has failed. The exit status is 1.
    Failed(String),
    /// The arguments or the configuration are wrong. The exit status is 2.
    Usage(String),
    /// The reader of our output has closed it, as `head` does. The exit status is 0.
    PipeClosed,
}

impl From<millpond::Error> for Failure {
    fn from(error: millpond::Error) -> Self {
        Self::Failed(match error.code() {
            millpond::ErrorCode::Unauthorized => {
                format!("{error}\nto log in, set MILLPOND_TOKEN, or put NAME:PASSWORD@ in the URL")
            }
            _ => error.to_string(),
        })
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::PipeClosed,
            _ => Self::Failed(error.to_string()),
        }
    }
}
