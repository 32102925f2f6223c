//! SQS's errors. Each has two names, and SDKs need both: a type in JSON, and a code in the Query
//! protocol.

use axum::http::StatusCode;
use millpond::{Error, ErrorCode};

pub type Answer<T> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub kind: Kind,
    pub message: String,
}

/// The kinds of error. A variant's name is both its type and its code, unless [`Kind::type_name`] or
/// [`Kind::code`] says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    QueueDoesNotExist,
    QueueNameExists,
    InvalidAttributeName,
    InvalidAttributeValue,
    InvalidMessageContents,
    ReceiptHandleIsInvalid,
    ResourceNotFoundException,
    EmptyBatchRequest,
    TooManyEntriesInBatchRequest,
    BatchEntryIdsNotDistinct,
    InvalidBatchEntryId,
    BatchRequestTooLong,
    MissingParameter,
    InvalidParameterValue,
    InvalidAction,
    InvalidClientTokenId,
    SignatureDoesNotMatch,
    MissingAuthenticationToken,
    AccessDenied,
    RequestThrottled,
    RequestTimeout,
    InternalFailure,
    ServiceUnavailable,
}

impl Kind {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { kind: self, message: message.into() }
    }

    pub fn type_name(self) -> String {
        let of_all_services = match self {
            Self::MissingParameter => "MissingRequiredParameterException",
            Self::InvalidParameterValue => "InvalidParameterValueException",
            Self::InvalidAction => "UnknownOperationException",
            _ => return format!("com.amazonaws.sqs#{self:?}"),
        };
        format!("com.amazon.coral.service#{of_all_services}")
    }

    pub fn code(self) -> String {
        match self {
            Self::QueueDoesNotExist => "AWS.SimpleQueueService.NonExistentQueue".into(),
            Self::QueueNameExists => "QueueAlreadyExists".into(),
            Self::EmptyBatchRequest
            | Self::TooManyEntriesInBatchRequest
            | Self::BatchEntryIdsNotDistinct
            | Self::InvalidBatchEntryId
            | Self::BatchRequestTooLong => format!("AWS.SimpleQueueService.{self:?}"),
            _ => format!("{self:?}"),
        }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::ReceiptHandleIsInvalid | Self::ResourceNotFoundException => StatusCode::NOT_FOUND,
            Self::InvalidClientTokenId
            | Self::SignatureDoesNotMatch
            | Self::MissingAuthenticationToken
            | Self::AccessDenied => StatusCode::FORBIDDEN,
            Self::InternalFailure => StatusCode::INTERNAL_SERVER_ERROR,
            Self::ServiceUnavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        }
    }

    pub fn is_senders_fault(self) -> bool {
        self.status().is_client_error()
    }
}

pub fn invalid(message: impl Into<String>) -> Refusal {
    Kind::InvalidParameterValue.because(message)
}

impl Refusal {
    /// Turns the error for a missing queue into one of another kind, for a queue that the request
    /// names in `parameter` and not by its `QueueUrl`.
    pub fn about(self, parameter: &str, kind: Kind) -> Self {
        match self.kind {
            Kind::QueueDoesNotExist => kind.because(format!("`{parameter}`: {}", self.message)),
            _ => self,
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use ErrorCode::*;
        let kind = match error.code() {
            // The broker's own text says that a queue is created on first use, which is not so here.
            NotFound => {
                let message = "the specified queue does not exist; check its name, or create it";
                return Kind::QueueDoesNotExist.because(message);
            }
            InvalidRequest | TooLarge | SchemaMismatch | TooComplex => Kind::InvalidParameterValue,
            Unauthorized | Forbidden | QueueNotAllowed => Kind::AccessDenied,
            QueueFull | Overloaded => Kind::RequestThrottled,
            TooSlow => Kind::RequestTimeout,
            Unavailable | DiskFull => Kind::ServiceUnavailable,
            _ => Kind::InternalFailure,
        };
        kind.because(error.to_string())
    }
}
