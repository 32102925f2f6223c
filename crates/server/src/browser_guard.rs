//! Keeps web pages out. The server trusts whoever is on this machine, and that includes any page
//! open in a browser there.
//!
//! A page that calls us directly carries its `Origin`. One that points its own name at 127.0.0.1
//! carries that name as `Host`.

use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN};
use axum::http::{HeaderValue, Request};
use millpond::{Error, ErrorCode};
use millpond_core::check::quote;

pub fn check<B>(request: &Request<B>) -> Result<(), Error> {
    let text = |value: &HeaderValue| quote(&String::from_utf8_lossy(value.as_bytes()));
    // Browsers always send a Host, as they speak no HTTP/2 without TLS. Other clients may not.
    let host = request.headers().get(HOST);
    if let Some(host) = host.filter(|host| !host.to_str().is_ok_and(is_loopback)) {
        let message = format!(
            "the Host header is {}; reach this server as localhost, 127.0.0.1 or [::1]",
            text(host)
        );
        return Err(Error::new(ErrorCode::Forbidden, message));
    }
    let is_ours = |origin: &HeaderValue| {
        let authority = origin.as_bytes().strip_prefix(b"http://");
        authority
            .zip(host)
            .is_some_and(|(origin, host)| origin.eq_ignore_ascii_case(host.as_bytes()))
    };
    if let Some(origin) = request.headers().get(ORIGIN).filter(|origin| !is_ours(origin)) {
        let message = format!(
            "the Origin header is {}; pages from other sites may not call this server",
            text(origin)
        );
        return Err(Error::new(ErrorCode::Forbidden, message));
    }
    Ok(())
}

fn is_loopback(authority: &str) -> bool {
    let is_port = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit());
    let host = authority.rsplit_once(':').filter(|(_, port)| is_port(port));
    let host = host.map_or(authority, |(host, _)| host);
    let address = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    host.eq_ignore_ascii_case("localhost")
        || address.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
