//! A message's body in JSON, where it is text, a JSON value or base64.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::value::RawValue;

use crate::{Error, Result};

/// Returns the body from whichever of `body`, `json` and `body_base64` was given.
pub(crate) fn body(
    text: Option<String>,
    json: Option<Box<RawValue>>,
    base64: Option<String>,
) -> Result<Vec<u8>> {
    match (text, json, base64) {
        (Some(text), None, None) => Ok(text.into_bytes()),
        (None, Some(json), None) => Ok(Box::<str>::from(json).into_boxed_bytes().into_vec()),
        (None, None, Some(base64)) => BASE64_STANDARD.decode(base64).map_err(|error| {
            Error::invalid(format!("`body_base64` is not standard base64 with padding: {error}"))
        }),
        _ => Err(Error::invalid("a message needs exactly one of `body`, `json` and `body_base64`")),
    }
}

/// Returns the `body` and `body_base64` fields for a stored body. Exactly one of them is set.
pub(crate) fn split_body(bytes: &[u8]) -> (Option<Cow<'_, str>>, Option<String>) {
    match std::str::from_utf8(bytes) {
        Ok(text) => (Some(text.into()), None),
        Err(_) => (None, Some(BASE64_STANDARD.encode(bytes))),
    }
}
