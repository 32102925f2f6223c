//! The URLs and ARNs of queues. Only the name in one counts, so any account and region will do.

use std::str::FromStr;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::Uri;
use axum::http::header::HOST;
use axum::http::request::Parts;
use millpond_core::check::{self, quote};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::refusal::{Answer, invalid};
use crate::peers::Peer;

pub const ACCOUNT: &str = "000000000000";
const DEFAULT_REGION: &str = "us-east-1";
/// The characters that are percent-encoded in a URL's path or query.
pub const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// The scheme and the host under which clients reach the server, if a proxy hides them.
pub struct PublicUrl(String);

impl FromStr for PublicUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_fit = |url: Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.path_and_query().is_none_or(|rest| rest == "/")
        };
        if !text.parse().is_ok_and(is_fit) || text.contains(['@', '#']) {
            return Err(
                "give a scheme and a host alone, such as \"https://queues.example.org\"".into()
            );
        }
        Ok(Self(text.trim_end_matches('/').into()))
    }
}

/// What a request says of how its client reaches the server. Many clients connect to the host in a
/// queue's URL, so that has to be one which they can reach.
pub struct Addresses<'a> {
    pub public_url: Option<&'a PublicUrl>,
    pub head: &'a Parts,
    pub peer: &'a Peer,
    /// The region that the request was signed for.
    pub region: Option<&'a str>,
}

impl Addresses<'_> {
    pub fn url(&self, queue: &str) -> String {
        let path = format!("/{ACCOUNT}/{}", utf8_percent_encode(queue, RESERVED));
        if let Some(PublicUrl(origin)) = self.public_url {
            return format!("{origin}{path}");
        }
        let forwarded = self.head.headers.get("x-forwarded-proto");
        let has_tls =
            self.peer.is_encrypted.load(Relaxed) || forwarded.is_some_and(|it| it == "https");
        let scheme = if has_tls { "https" } else { "http" };
        format!("{scheme}://{}{path}", host_of(self.head).unwrap_or("localhost"))
    }

    pub fn arn(&self, queue: &str) -> String {
        format!("arn:aws:sqs:{}:{ACCOUNT}:{queue}", self.region.unwrap_or(DEFAULT_REGION))
    }
}

/// Returns a request's `Host` header, or what HTTP/2 has in its place.
pub fn host_of(head: &Parts) -> Option<&str> {
    let header = head.headers.get(HOST).and_then(|host| host.to_str().ok());
    header.or(head.uri.authority().map(|authority| authority.as_str()))
}

/// Returns the name in a queue's URL or ARN. A bare name stands for itself.
pub fn queue_in(address: &str) -> Answer<String> {
    let name = match address.strip_prefix("arn:") {
        Some(rest) => rest.splitn(5, ':').nth(4).map(String::from),
        None => {
            let last = address.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
            percent_decode_str(last).decode_utf8().ok().map(String::from)
        }
    };
    name.filter(|name| check::queue(name).is_ok()).ok_or_else(|| {
        invalid(format!("{} names no queue; give a queue's URL or ARN", quote(address)))
    })
}

pub fn is_fifo(queue: &str) -> bool {
    queue.ends_with(".fifo")
}
