//! Keeps other sites' web pages from calling the server. A page that is open in a browser can reach
//! whatever that browser can, and the browser sends the passwords that it remembers.
//!
//! A page that calls the server directly sends its `Origin`. A page that points its own DNS name at
//! the server sends that name as `Host`. A proxy on this machine can rewrite `Host`, so a request
//! that it forwards for another machine does not count as local either.

use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN};
use axum::http::{HeaderValue, Request};
use millpond::{Error, ErrorCode, Result};
use millpond_core::check::quote;

use super::headers;
use crate::access::Fallback;
use crate::peers::Peer;

/// Refuses requests from other sites' pages. Otherwise returns the identity that the request gets
/// if it has no credentials.
pub fn check<B>(request: &Request<B>, peer: &Peer, is_public: bool) -> Result<Fallback> {
    let text = |value: &[u8]| quote(&String::from_utf8_lossy(value));
    let forbidden = |message| Err(Error::new(ErrorCode::Forbidden, message));
    // Browsers always send an authority or a `Host` header. Other clients may send neither.
    let authority = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    let host = authority.or(request.headers().get(HOST).map(HeaderValue::as_bytes));
    let foreign = host.filter(|host| !str::from_utf8(host).is_ok_and(is_loopback));
    if let Some(host) = foreign.filter(|_| !peer.server.security().users.admits_others()) {
        return forbidden(format!(
            "the Host header is {}; reach this server as localhost, 127.0.0.1 or [::1], or give it users",
            text(host)
        ));
    }
    let client = headers::forwarded_clients(request.headers()).find(|client| !is_loopback(client));
    if let Some(client) =
        client.filter(|_| !is_public && !peer.server.security().users.admits_others())
    {
        return forbidden(format!(
            "a proxy has forwarded this request for {}, but the server trusts only its own machine; give it users",
            quote(client)
        ));
    }
    let is_ours = |origin: &&[u8]| {
        let authority = origin.strip_prefix(b"http://").or(origin.strip_prefix(b"https://"));
        authority.zip(host).is_some_and(|(origin, host)| origin.eq_ignore_ascii_case(host))
    };
    let origin = request.headers().get(ORIGIN).map(HeaderValue::as_bytes);
    if let Some(origin) = origin.filter(|origin| !is_ours(origin)) {
        return forbidden(format!(
            "the Origin header is {}; pages from other sites may not call this server",
            text(origin)
        ));
    }
    Ok(match (foreign, origin) {
        (None, _) if client.is_none() => peer.fallback(),
        (None, _) | (Some(_), None) => Fallback::Anonymous,
        (Some(_), Some(_)) => Fallback::Nobody,
    })
}

fn is_loopback(authority: &str) -> bool {
    let is_port = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit());
    let host = authority.rsplit_once(':').filter(|(_, port)| is_port(port));
    let host = host.map_or(authority, |(host, _)| host);
    let address = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    // A proxy writes an IPv6 address without brackets.
    let address = address.parse::<IpAddr>().or_else(|_| authority.parse());
    host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}
