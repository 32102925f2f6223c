//! Parses the destinations that clients name: queues, topics and reply queues.

use millpond::{Error, Result};
use millpond_core::check::{self, quote};
use millpond_core::reply::{ReplyAddress, ttmp_path};
use percent_encoding::percent_decode_str;
use smol_str::SmolStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    /// A queue. Every send has its name, which is mostly short enough to need no allocation.
    Queue(SmolStr),
    Topic(String),
    Reply(ReplyAddress),
}

impl Destination {
    /// Parses a path, which is not percent-decoded, or a whole `ttmp://` URL, which is. A
    /// `reply-to` header can have either form.
    pub fn from_path(text: &str) -> Result<Self> {
        match ttmp_path(text) {
            Some(_) => Self::from_url(text),
            None => Self::new(text, text),
        }
    }

    /// Parses a `ttmp://` URL or its path, and percent-decodes the name.
    pub fn from_url(text: &str) -> Result<Self> {
        let path = percent_decode_str(ttmp_path(text).unwrap_or(text)).decode_utf8();
        let not_text = |_| {
            Error::invalid(format!("{} is not UTF-8 once decoded; write % as %25", quote(text)))
        };
        Self::new(&path.map_err(not_text)?, text)
    }

    fn new(path: &str, given: &str) -> Result<Self> {
        if let Some(queue) = path.strip_prefix("/queue/") {
            check::queue(queue).map(|()| Self::Queue(queue.into()))
        } else if let Some(topic) = path.strip_prefix("/topic/") {
            check::topic(topic).map(|()| Self::Topic(topic.into()))
        } else if path.starts_with("/session/") {
            path.parse().map(Self::Reply)
        } else {
            Err(Error::invalid(format!(
                "{} is not a destination; give /queue/NAME, /topic/NAME or the `reply-to` of a request",
                quote(given)
            )))
        }
    }
}
