//! Extractors for the parts of a native API request. Unlike axum's own, they report errors in JSON.

use std::convert::Infallible;

use axum::body::Bytes;
use axum::extract::{self, FromRequest, FromRequestParts, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use http_body_util::BodyExt;
use millpond::{Error, ErrorCode};
use millpond_core::check::quote;
use millpond_core::json;
use serde::de::DeserializeOwned;

use super::Refusal;
use crate::access::Caller;

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(parts.extensions.remove().expect("each request comes with its caller"))
    }
}

/// A request's body, parsed as JSON. An empty body counts as `{}`.
pub struct Json<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        let bytes = read_json(request).await?;
        Ok(Self(json::parse_quickly(&bytes)?))
    }
}

pub async fn read_json(request: Request) -> Result<Bytes, Error> {
    check_content_type(&request)?;
    Ok(request.into_body().collect().await.expect("it has been read").to_bytes())
}

/// Fails unless the request is marked as JSON. A web page can post forms and plain text to any
/// address without a CORS preflight, but it cannot post JSON that way.
fn check_content_type(request: &Request) -> Result<(), Error> {
    let given = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let essence = given.and_then(|given| given.split(';').next()).unwrap_or_default().trim();
    if essence.eq_ignore_ascii_case("application/json") {
        return Ok(());
    }
    let found = given.map_or("has no content type".into(), |given| format!("is {}", quote(given)));
    let message = format!(
        "the request {found}, and must be JSON; with curl, add -H 'Content-Type: application/json'"
    );
    Err(Error::new(ErrorCode::UnsupportedMediaType, message))
}

/// The request's idempotency key, which makes it safe to repeat the request.
pub struct IdempotencyKey(pub Option<String>);

impl<S: Sync> FromRequestParts<S> for IdempotencyKey {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        let token = parts
            .headers
            .get(json::api::IDEMPOTENCY_HEADER)
            .map(|token| token.to_str().map(Into::into));
        Ok(Self(token.transpose().map_err(|_| Error::invalid("the Idempotency-Key is not ASCII"))?))
    }
}

pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refusal> {
        let path = extract::Path::from_request_parts(parts, state).await;
        let message = "a name in the path is not percent-encoded UTF-8";
        Ok(Self(path.map_err(|_| Error::invalid(message))?.0))
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        Ok(Self(json::parse_query(parts.uri.query().unwrap_or_default())?))
    }
}
