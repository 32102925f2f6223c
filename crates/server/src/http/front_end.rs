//! The seam for a protocol on the HTTP port that has a crate of its own. Such a crate is built
//! beside the server, and not before it. The server still guards, logs in and limits its requests.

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
    /// Returns the size of the largest request. Each counts as in flight at several times its size,
    /// since it may be parsed into a tree.
    fn most_request_bytes(&self, caller: &Caller) -> usize;
    /// Words an error as the protocol's clients expect it.
    fn refuse(&self, error: Error) -> Response;
    fn answer(&self, caller: Caller, request: Request<Body>) -> BoxFuture<'_, Response>;
}
