//! The errors of ChronoQueue's API, which carry gRPC status codes, and helpers that check requests.

use millpond::{Error, ErrorCode};
use tonic::Code;

pub type Answer<T> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

impl Refusal {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub fn wrong_state(message: impl Into<String>) -> Self {
        Self::new(Code::FailedPrecondition, message)
    }

    /// Returns a `NotFound` error. Clients match on the words "not found", so keep them.
    pub fn not_found(what: &str, name: &str) -> Self {
        Self::new(Code::NotFound, format!("{what} not found: {name:?}"))
    }

    /// Returns an `AlreadyExists` error. Clients match on the words "already exists", so keep them.
    pub fn exists(what: &str, name: &str) -> Self {
        Self::new(Code::AlreadyExists, format!("{what} {name:?} already exists"))
    }

    pub fn prefixed(self, prefix: &str) -> Self {
        Self { message: format!("{prefix}: {}", self.message), ..self }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error.code() {
            ErrorCode::InvalidRequest
            | ErrorCode::SchemaMismatch
            | ErrorCode::TooComplex
            | ErrorCode::TooLarge => Code::InvalidArgument,
            ErrorCode::NotFound => Code::NotFound,
            ErrorCode::QueueNotAllowed | ErrorCode::Forbidden => Code::PermissionDenied,
            ErrorCode::Unauthorized => Code::Unauthenticated,
            ErrorCode::TooSlow => Code::DeadlineExceeded,
            ErrorCode::QueueFull | ErrorCode::DiskFull | ErrorCode::Overloaded => {
                Code::ResourceExhausted
            }
            ErrorCode::LeaseLost | ErrorCode::InUse => Code::FailedPrecondition,
            ErrorCode::Unavailable => Code::Unavailable,
            _ => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

/// Ways to handle a `NotFound` error from the broker.
pub trait Lookup<T> {
    /// Turns a `NotFound` error into `None`.
    fn if_any(self) -> Answer<Option<T>>;
    /// Rewords a `NotFound` error as ChronoQueue's clients expect it.
    fn or_missing(self, what: &str, name: &str) -> Answer<T>;
}

impl<T> Lookup<T> for millpond::Result<T> {
    fn if_any(self) -> Answer<Option<T>> {
        match self {
            Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    fn or_missing(self, what: &str, name: &str) -> Answer<T> {
        self.if_any()?.ok_or_else(|| Refusal::not_found(what, name))
    }
}

/// Reads an enum field, and refuses an unknown number. The generated getters would treat one as the
/// first variant.
pub fn variant<T: TryFrom<i32>>(field: &str, number: i32) -> Answer<T> {
    T::try_from(number).map_err(|_| Refusal::invalid(format!("`{field}` has no value {number}")))
}

pub fn required<T>(field: &str, value: Option<T>) -> Answer<T> {
    value.ok_or_else(|| Refusal::invalid(format!("`{field}` is missing")))
}

pub fn not_negative<T: TryFrom<i64>>(field: &str, number: impl Into<i64>) -> Answer<T> {
    let number = number.into();
    T::try_from(number)
        .map_err(|_| Refusal::invalid(format!("`{field}` is {number}; use 0 or more")))
}
