//! Replies, and the addresses of the connections that wait for them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::check::{pairs_bytes, quote};
use crate::internal::*;
use crate::{Error, NewMessage, Result};

/// The most replies that can wait in one inbox.
pub const INBOX_REPLIES: usize = 10_000;
/// An inbox takes no more replies once those that wait in it have this many bytes.
pub const INBOX_BYTES: usize = 8 << 20;

/// The address of a connection's inbox. As text it is `/session/` and 32 hex digits. It can also be
/// parsed from a `ttmp://` URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReplyAddress(pub u128);

impl ReplyAddress {
    /// Returns the address as 32 hex digits, without `/session/`.
    pub fn key(self) -> String {
        format!("{:032x}", self.0)
    }

    pub fn from_key(key: &str) -> Option<Self> {
        let is_key = key.len() == 32 && key.bytes().all(|byte| byte.is_ascii_hexdigit());
        u128::from_str_radix(key, 16).ok().filter(|_| is_key).map(Self)
    }
}

impl fmt::Display for ReplyAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/session/{}", self.key())
    }
}

impl FromStr for ReplyAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let path = ttmp_path(text).unwrap_or(text);
        path.strip_prefix("/session/").and_then(Self::from_key).ok_or_else(|| {
            Error::invalid(format!(
                "{} is not a reply address; give the `reply-to` header of the request, which ends \
                 in /session/ and 32 hex digits",
                quote(text)
            ))
        })
    }
}

/// Returns the path of a `ttmp://` URL. The host is ignored, since millpond never relays.
pub fn ttmp_path(url: &str) -> Option<&str> {
    let (scheme, rest) = url.split_at_checked("ttmp://".len())?;
    scheme.eq_ignore_ascii_case("ttmp://").then(|| rest.find('/').map_or("", |at| &rest[at..]))
}

pub struct Reply {
    pub body: Vec<u8>,
    pub content_type: Option<String>,
    pub headers: BTreeMap<String, String>,
}

impl Reply {
    pub fn bytes(&self) -> usize {
        self.body.len() + pairs_bytes(&self.headers)
    }
}

impl Reply {
    pub fn new(message: NewMessage) -> Self {
        let MessageParts { body, content_type, headers, .. } = message.into_parts();
        Self { body, content_type, headers }
    }
}
