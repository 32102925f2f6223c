//! JSON replies, and the status of each error.

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use millpond::{Error, ErrorCode};
use millpond_core::json::api::ErrorReply;
use serde::Serialize;

pub fn json(value: &impl Serialize) -> Response {
    written(serde_json::to_vec(value).expect("replies have only text keys"))
}

/// A reply whose JSON is written already.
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

pub fn status_of(error: &Error) -> StatusCode {
    match error.code() {
        ErrorCode::InvalidRequest | ErrorCode::SchemaMismatch => StatusCode::BAD_REQUEST,
        ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorCode::NotFound => StatusCode::NOT_FOUND,
        ErrorCode::QueueNotAllowed | ErrorCode::Forbidden => StatusCode::FORBIDDEN,
        ErrorCode::QueueFull => StatusCode::TOO_MANY_REQUESTS,
        ErrorCode::LeaseLost | ErrorCode::InUse => StatusCode::CONFLICT,
        ErrorCode::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        ErrorCode::UnsupportedMediaType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        ErrorCode::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
        ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
