//! Builds JSON replies over HTTP, and maps each error to its HTTP status.

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use millpond::{Error, ErrorCode};
use millpond_core::json::api::ErrorReply;
use serde::Serialize;

pub fn json(value: &impl Serialize) -> Response {
    written(millpond_core::json::write(value))
}

/// Returns a reply whose body is JSON that is already serialized.
pub fn written(json: Vec<u8>) -> Response {
    let mut response = Response::new(Body::from(json));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

pub fn error(error: Error) -> Response {
    let status = status_of(&error);
    let mut response = json(&ErrorReply { error });
    *response.status_mut() = status;
    response
}

/// Returns a complete HTTP/1.1 error response as bytes, for a connection that hyper is not serving.
pub fn raw_error(error: Error) -> Vec<u8> {
    let status = status_of(&error);
    let body = serde_json::json!(ErrorReply { error }).to_string() + "\n";
    let headers = format!("content-type: application/json\r\ncontent-length: {}", body.len());
    format!("HTTP/1.1 {status}\r\n{headers}\r\nconnection: close\r\n\r\n{body}").into()
}

pub fn status_of(error: &Error) -> StatusCode {
    match error.code() {
        ErrorCode::InvalidRequest | ErrorCode::SchemaMismatch | ErrorCode::TooComplex => {
            StatusCode::BAD_REQUEST
        }
        ErrorCode::IdempotencyMismatch => StatusCode::UNPROCESSABLE_ENTITY,
        ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorCode::NotFound => StatusCode::NOT_FOUND,
        ErrorCode::QueueNotAllowed | ErrorCode::Forbidden => StatusCode::FORBIDDEN,
        ErrorCode::Unauthorized => StatusCode::UNAUTHORIZED,
        ErrorCode::TooSlow => StatusCode::REQUEST_TIMEOUT,
        ErrorCode::QueueFull | ErrorCode::Overloaded => StatusCode::TOO_MANY_REQUESTS,
        ErrorCode::LeaseLost | ErrorCode::InUse => StatusCode::CONFLICT,
        ErrorCode::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        ErrorCode::UnsupportedMediaType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        ErrorCode::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
        ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
