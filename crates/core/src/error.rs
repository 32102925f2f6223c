//! The error that calls on a broker return, and its stable codes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The result of a call on a broker.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed: a stable code for programs, and a sentence for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Error {
    code: ErrorCode,
    /// The cause and the fix.
    message: String,
}

/// The kinds of error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// The request is malformed, or a value in it is out of range.
    InvalidRequest,
    /// A body, batch or request is over its limit, or there are too many queues, topics or groups.
    TooLarge,
    /// There is no such queue, topic, group, message, bundle, schedule, schema or route.
    NotFound,
    /// The name is outside `allowed_queues`.
    QueueNotAllowed,
    /// The queue holds `max_messages`.
    QueueFull,
    /// A body does not match its queue's schema.
    SchemaMismatch,
    /// Checking a body against its schema, or compiling a schema, takes more work than is allowed.
    TooComplex,
    /// The present state rules the call out: a queue still uses the schema, the job cannot be
    /// retried, or the schedule's last run is unfinished.
    InUse,
    /// The `Idempotency-Key` was used before with a different request.
    IdempotencyMismatch,
    /// A commit named a lease that is over.
    LeaseLost,
    /// The credentials are missing or wrong.
    Unauthorized,
    /// The user may not do this, or the request's `Host` or `Origin` is not trusted.
    Forbidden,
    /// The route does not take this method.
    MethodNotAllowed,
    /// The request does not say that it is JSON.
    UnsupportedMediaType,
    /// The request arrived too slowly.
    TooSlow,
    /// The server is at one of its limits, and did nothing.
    Overloaded,
    /// The disk has no room for this call.
    DiskFull,
    /// The broker cannot be reached, or is closing. A write may or may not have been stored.
    Unavailable,
    /// Another broker has the directory open.
    Locked,
    /// Storage is damaged, unreadable or failing. A write may or may not have been stored.
    Storage,
    /// A code from a later release.
    #[serde(other)]
    Unknown,
}

impl Error {
    /// Returns an error of this kind. `message` gives the cause and the fix.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// Returns an error of the kind [`ErrorCode::InvalidRequest`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidRequest, message)
    }

    /// Returns the kind of error.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// Returns whether the same call can succeed later. Give a message an id to make repeating a
    /// send safe.
    pub fn is_retryable(&self) -> bool {
        use ErrorCode::*;
        matches!(self.code, QueueFull | DiskFull | Unavailable | Overloaded | TooSlow)
    }

    /// Returns whether the call may have taken effect despite this error.
    pub fn is_in_doubt(&self) -> bool {
        matches!(self.code, ErrorCode::Unavailable | ErrorCode::Storage)
    }
}

#[easy_ext::ext(ErrorInternals)]
pub impl Error {
    /// Prefixes the error with the position of the message at fault, if its batch has several.
    fn at(mut self, index: usize, of: usize) -> Self {
        if of > 1 {
            self.message = format!("message {} of {of}: {}", index + 1, self.message);
        }
        self
    }
}

/// Writes the code as it appears in JSON, such as `queue_full`.
impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
