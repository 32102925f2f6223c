use std::io;

/// Why a command ended early.
#[derive(Clone, Debug)]
pub enum Failure {
    /// Exit status 1.
    Failed(String),
    /// Exit status 2.
    Usage(String),
    /// Whoever reads our output has had enough, as `head` does.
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
