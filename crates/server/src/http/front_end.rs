//! The traits by which another crate adds a protocol to the HTTP port. That crate depends on this
//! one, so the server's build does not wait for it. The server still applies the browser guard, the
//! login and the limits to its requests.

use axum::body::Body;
use axum::http::{HeaderMap, Request};
use axum::response::Response;
use futures_util::future::BoxFuture;
use millpond::Error;

use crate::access::Caller;

pub trait FrontEnd: Send + Sync {
    /// Returns the part of this protocol that a request is for, or `None` if it is for another.
    fn endpoint(&self, path: &str, headers: &HeaderMap) -> Option<&dyn Endpoint>;
}

pub trait Endpoint: Sync {
    /// Returns whether requests need no login. They then run as a user with no rights.
    fn is_public(&self) -> bool;
    /// Returns the size limit for a request. A large request counts against `max_bytes_in_flight`
    /// at several times its size, since parsing it may take that much memory.
    fn most_request_bytes(&self, caller: &Caller) -> usize;
    /// Words an error as the protocol's clients expect it.
    fn refuse(&self, error: Error) -> Response;
    fn answer(&self, caller: Caller, request: Request<Body>) -> BoxFuture<'_, Response>;
}
