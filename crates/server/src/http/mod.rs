//! Routes each HTTP request to its front end, after the browser guard, the login and the limits.

mod body;
mod browser_guard;
pub mod connection;
pub mod front_end;
mod headers;
mod signed;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::body::Body;
use axum::http::header::{AUTHORIZATION, CONNECTION};
use axum::http::{HeaderValue, Method, Request};
use axum::response::Response;
use hyper::body::Incoming;
use millpond::{Error, ErrorCode, Result};
use tower_service::Service;

use crate::access::{Caller, Fallback};
use crate::stomp::websocket;
use crate::{api, dashboard, push, reply, sqs, tlq};
use connection::{CachedLogin, ConnectionState};
use front_end::{Endpoint, FrontEnd};

/// How many times its size a request takes as a tree, which has a node for every few bytes.
const TREE_GROWTH: usize = 32;

/// The front ends on the HTTP port.
pub struct Http {
    pub hub: Arc<push::Hub>,
    pub tlq: tlq::App,
    pub sqs: sqs::App,
    pub added: Vec<Box<dyn FrontEnd>>,
    pub api: Router,
}

/// The front end that a request is for.
#[derive(Clone, Copy)]
enum Route<'a> {
    Api,
    Tlq(tlq::Route),
    Sqs(sqs::Protocol),
    Added(&'a dyn Endpoint),
    WebSocket,
}

impl<'a> Route<'a> {
    fn of<B>(request: &Request<B>, added: &'a [Box<dyn FrontEnd>]) -> Self {
        let path = request.uri().path();
        let other = || if path == websocket::PATH { Self::WebSocket } else { Self::Api };
        let endpoint = added.iter().find_map(|added| added.endpoint(path, request.headers()));
        (sqs::protocol_of(request).map(Self::Sqs))
            .or(endpoint.map(Self::Added))
            .or_else(|| tlq::Route::of(path).map(Self::Tlq))
            .unwrap_or_else(other)
    }

    /// Returns whether the route needs no login, in which case it runs as a user with no rights. An
    /// unknown route needs a login.
    fn is_public(self, path: &str) -> bool {
        match self {
            Self::Api => api::is_public(path) || dashboard::has(path),
            Self::Tlq(route) => route == tlq::Route::Hello,
            Self::Sqs(_) => false,
            Self::Added(endpoint) => endpoint.is_public(),
            // A WebSocket client logs in with its first STOMP frame.
            Self::WebSocket => true,
        }
    }

    fn refuse(self, error: Error) -> Response {
        match self {
            Self::Api | Self::WebSocket => reply::error(error),
            Self::Tlq(_) => tlq::refuse(error),
            Self::Sqs(protocol) => protocol.refuse(error.into()),
            Self::Added(endpoint) => endpoint.refuse(error),
        }
    }
}

/// A guard that counts a request as running on its connection until it is dropped.
struct Running<'a>(&'a ConnectionState);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.requests_running.fetch_sub(1, Relaxed);
    }
}

impl Http {
    async fn answer(&self, state: &ConnectionState, request: Request<Incoming>) -> Response {
        state.requests_running.fetch_add(1, Relaxed);
        let _running = Running(state);
        let route = Route::of(&request, &self.added);
        let is_http1 = request.version() < axum::http::Version::HTTP_2;
        let answered = self.try_answer(state, route, request).await;
        let is_last = state.peer.is_surplus
            || answered.as_ref().is_err_and(|error| error.code() == ErrorCode::TooSlow);
        let mut response = answered.unwrap_or_else(|error| route.refuse(error));
        headers::add_advice(&mut response);
        if is_last && is_http1 {
            response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
        }
        response
    }

    async fn try_answer(
        &self,
        state: &ConnectionState,
        route: Route<'_>,
        request: Request<Incoming>,
    ) -> Result<Response> {
        let peer = &state.peer;
        let is_read = request.method() == Method::GET;
        let mut reservation = None;
        let is_public = route.is_public(request.uri().path());
        let fallback = browser_guard::check(&request, peer, is_public)?;
        if let Route::Sqs(protocol) = route {
            return Box::pin(signed::answer(&self.sqs, state, (protocol, fallback), request)).await;
        }
        // At `max_bytes_in_flight`, a large reply to a GET is replaced with an error. `/metrics` is
        // exempt, since it is most needed under overload.
        let can_be_dropped = is_read && request.uri().path() != "/metrics";
        let (caller, request) = if is_public {
            (peer.as_nobody(), request.map(Body::new))
        } else {
            let may_be_nobody = || {
                is_read
                    && request.uri().path() == api::WHO_AM_I
                    && headers::credentials(request.headers()).is_none()
            };
            let mut caller = match log_in(state, request.headers(), fallback).await {
                Err(error) if error.code() == ErrorCode::Unauthorized && may_be_nobody() => {
                    peer.as_nobody()
                }
                caller => caller?,
            };
            caller.trace = headers::trace(request.headers());
            let (head, incoming) = request.into_parts();
            let most = match route {
                Route::Tlq(_) => self.tlq.most_request_bytes(),
                Route::Added(endpoint) => endpoint.most_request_bytes(&caller),
                _ => api::MOST_REQUEST_BYTES,
            };
            let bytes = body::read(incoming, most, state, &mut reservation).await?;
            if let Route::Added(_) = route {
                body::count_as_parsed(bytes.len(), TREE_GROWTH, &peer.server, &mut reservation)?;
            }
            (caller, Request::from_parts(head, bytes.into()))
        };
        let response = match route {
            Route::Added(endpoint) => endpoint.answer(caller, request).await,
            Route::Tlq(route) => self.tlq.answer(route, &caller, request).await,
            Route::WebSocket => {
                let response = websocket::accept(&request)?;
                let credentials = headers::credentials(request.headers());
                *state.upgrade.lock() = Some(websocket::Upgrade { credentials, fallback });
                response
            }
            Route::Api if let Some(shortcut) = api::Shortcut::of(&request) => {
                // The future is boxed, or it would make every request's future larger.
                Box::pin(shortcut.answer(caller, request)).await
            }
            Route::Sqs(_) => unreachable!("it has been answered"),
            Route::Api => {
                let mut request = request;
                request.extensions_mut().insert(caller);
                let Ok(response) = self.api.clone().call(request).await;
                response
            }
        };
        drop(reservation);
        // Replies that need no login do not count against `max_bytes_in_flight`: the large ones are
        // static files, and a stranger must not be able to use up that limit.
        if is_public { Ok(response) } else { body::count(response, state, can_be_dropped) }
    }
}

/// Returns the caller for a request's credentials, reusing the connection's last login if possible.
async fn log_in(
    state: &ConnectionState,
    headers: &axum::http::HeaderMap,
    fallback: Fallback,
) -> Result<Caller> {
    let given =
        headers.get(AUTHORIZATION).or_else(|| headers::all(headers, headers::API_KEY).next());
    let forwarded_for = given.and_then(|_| headers::forwarded_for(headers));
    let failures = state.peer.server.logins.failures();
    if let Some(last) = &*state.login.lock()
        && headers::are_same(last.given.as_ref(), given)
        && (last.fallback, last.forwarded_for, last.failures) == (fallback, forwarded_for, failures)
        && !last.user.is_revoked()
    {
        return Ok(state.peer.as_caller(last.user.clone()));
    }
    let caller =
        Box::pin(state.peer.clone().log_in(headers::credentials(headers), fallback)).await?;
    // Copy the header, or it would keep alive the whole buffer that it was read into.
    let given = given.and_then(|given| HeaderValue::from_bytes(given.as_bytes()).ok());
    *state.login.lock() =
        Some(CachedLogin { given, fallback, forwarded_for, failures, user: caller.user.clone() });
    Ok(caller)
}
