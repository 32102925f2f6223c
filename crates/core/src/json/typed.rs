//! Converts bodies, results and progress to and from the caller's own types, as JSON.

use serde::{Deserialize, Serialize};

use crate::check::cut;
use crate::text::bytes_without_bom;
use crate::{Error, Event, Json, Message, NewMessage, Result};

impl NewMessage {
    /// Returns a message whose body is `value` as JSON, with the content type `application/json`.
    /// It fails only on what JSON cannot express, such as a map whose keys are not text.
    pub fn json(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        let body = serde_json::to_vec(value);
        let body =
            body.map_err(|error| Error::invalid(format!("the value cannot be JSON: {error}")))?;
        Ok(Self::new(body).content_type("application/json"))
    }
}

impl Message {
    /// Reads the body as JSON. The error names the field at fault, and the body stays as it is.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        decode("body", &self.body)
    }
}

impl Event {
    /// Reads the body as JSON, as [`Message::json`] does.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        decode("body", &self.body)
    }
}

impl Json {
    /// Reads the value as your own type.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        decode("value", self.as_str().as_bytes())
    }
}

/// Reads JSON as a caller's type. The error calls it `what`.
fn decode<'a, T: Deserialize<'a>>(what: &str, body: &'a [u8]) -> Result<T> {
    let body = bytes_without_bom(body);
    serde_json::from_slice(body).map_err(|error| {
        let again = serde_path_to_error::deserialize::<_, T>(
            &mut serde_json::Deserializer::from_slice(body),
        );
        let fault = again.err().map_or_else(|| error.to_string(), |error| error.to_string());
        Error::invalid(format!("the {what} does not decode: {}", cut(&fault)))
    })
}
