//! The HTTP headers that all front ends share: credentials, proxy addresses and trace context.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, FORWARDED, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::Response;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use base64::prelude::Engine;
use subtle::ConstantTimeEq;

use crate::access::Credentials;

/// The header in which ChronoQueue's clients send an access token.
pub const API_KEY: HeaderName = HeaderName::from_static("api-key");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
/// The longest trace header that is kept, which is as much as W3C Trace Context asks to be passed
/// on. Each message of a batch gets a copy.
const MOST_TRACE_BYTES: usize = 512;

/// Returns the values of a header. Every request is searched for several that it seldom has, and
/// going through its few headers is quicker than hashing each of those names.
#[inline]
pub fn all(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &HeaderValue> {
    headers.iter().filter(move |(other, _)| **other == name).map(|(_, value)| value)
}

/// Returns the request's credentials, if it has any. A malformed `Authorization` header becomes an
/// empty access token, which matches no user.
pub fn credentials(headers: &HeaderMap) -> Option<Credentials> {
    let forwarded_for = forwarded_for(headers);
    let token = |secret: &[u8]| Credentials {
        name: String::new(),
        secret: secret.trim_ascii().into(),
        forwarded_for,
    };
    let Some(given) = headers.get(AUTHORIZATION).map(HeaderValue::as_bytes) else {
        return headers.get(API_KEY).filter(|key| !key.is_empty()).map(|key| token(key.as_bytes()));
    };
    let after = |scheme: &[u8]| {
        given
            .split_at_checked(scheme.len())
            .filter(|(start, _)| start.eq_ignore_ascii_case(scheme))
            .map(|(_, rest)| rest)
    };
    let basic = || {
        let pair = STANDARD_PAD_INDIFFERENT.decode(after(b"Basic ")?.trim_ascii()).ok()?;
        let (name, secret) = pair.split_at(memchr::memchr(b':', &pair)?);
        Some(Credentials {
            name: String::from_utf8_lossy(name).into(),
            secret: secret[1..].into(),
            forwarded_for,
        })
    };
    Some(basic().unwrap_or_else(|| token(after(b"Bearer ").unwrap_or_default())))
}

/// Returns the last address in `X-Forwarded-For`, which the nearest proxy added. The client can
/// forge the earlier ones.
pub fn forwarded_for(headers: &HeaderMap) -> Option<IpAddr> {
    let last = headers.get_all(FORWARDED_FOR).iter().next_back()?.to_str().ok()?;
    let last = last.rsplit(',').next()?.trim();
    let with_port = || last.parse::<SocketAddr>().ok().map(|address| address.ip());
    last.parse().ok().or_else(with_port).map(|address: IpAddr| address.to_canonical())
}

/// Returns every client address in `Forwarded`, `X-Forwarded-For` and `X-Real-IP`. Anybody can add
/// to these headers.
pub fn forwarded_clients(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let entries = |name| {
        let values = all(headers, name);
        values
            .flat_map(|value| value.to_str().unwrap_or("unknown").split([',', ';']))
            .map(str::trim)
    };
    let standard = entries(FORWARDED).filter_map(|pair| pair.split_once('='));
    let standard = standard.filter(|(name, _)| name.eq_ignore_ascii_case("for"));
    let standard = standard.map(|(_, client)| client.trim_matches('"'));
    standard
        .chain(entries(FORWARDED_FOR))
        .chain(entries(REAL_IP))
        .filter(|client| !client.is_empty())
}

/// Compares two credential headers in constant time, since a proxy puts several callers on one
/// connection.
pub fn are_same(one: Option<&HeaderValue>, other: Option<&HeaderValue>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) if one.len() == other.len() => {
            let pairs = one.as_bytes().iter().zip(other.as_bytes());
            pairs.fold(0u8, |difference, (a, b)| difference | (a ^ b)).ct_eq(&0).into()
        }
        _ => one.is_none() && other.is_none(),
    }
}

/// Returns the request's W3C trace headers, or `None` if `traceparent` is missing or malformed. The
/// standard says to ignore a malformed one.
pub fn trace(headers: &HeaderMap) -> Option<Arc<BTreeMap<String, String>>> {
    let text = |name: HeaderName| {
        all(headers, name).next()?.to_str().ok().filter(|text| text.len() <= MOST_TRACE_BYTES)
    };
    let parent = text(TRACEPARENT)?;
    let is_hex = |part: &&str| part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    if !parent.split('-').take(4).filter(is_hex).map(str::len).eq([2, 32, 16, 2]) {
        return None;
    }
    let pairs = [(TRACEPARENT, Some(parent)), (TRACESTATE, text(TRACESTATE))].into_iter();
    Some(Arc::new(
        pairs.filter_map(|(name, text)| Some((name.to_string(), text?.into()))).collect(),
    ))
}

/// Adds `WWW-Authenticate` to a 401 response, or `Retry-After` to a 429.
pub fn add_advice(response: &mut Response) {
    let (name, value) = match response.status() {
        StatusCode::UNAUTHORIZED => {
            (WWW_AUTHENTICATE, r#"Basic realm="millpond", charset="UTF-8""#)
        }
        StatusCode::TOO_MANY_REQUESTS => (RETRY_AFTER, "1"),
        _ => return,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
}
