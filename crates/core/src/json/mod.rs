//! The JSON of the native API. Unknown fields are refused in requests, and ignored in replies.

pub mod api;
pub(crate) mod body;
#[cfg(feature = "openapi")]
mod described;
pub mod exchange;
pub mod fast;
mod message;
mod new_message;
mod rate;
pub mod schedules;
pub mod topics;
mod typed;
pub mod values;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_path_to_error::Track;

use crate::check::cut;
use crate::text::bytes_without_bom;
use crate::{Error, Result};
pub use message::MessageJson;
pub use new_message::NewMessageJson;

/// Parses a request, which counts as `{}` if it is empty.
/// The error says where in the request the fault is.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    parse_as("request", or_empty_object(json))
}

/// Gives the same result as [`parse`], but tracks its place in the JSON only if there is a fault.
/// Use it only for frequent requests, since it compiles `T`'s parser a second time.
pub fn parse_quickly<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    parse_quickly_as("request", or_empty_object(json))
}

fn or_empty_object(json: &[u8]) -> &[u8] {
    if json.is_empty() { b"{}" } else { json }
}

/// Gives the same result as [`parse_as`], but tracks its place in the JSON only if there is a fault.
pub(crate) fn parse_quickly_as<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    let parsed = json.starts_with(b"{").then(|| serde_json::from_slice(json).ok());
    parsed.flatten().map_or_else(|| parse_as(what, json), Ok)
}

/// Parses a JSON object. The error calls it `what`, and says where in it the fault is.
fn parse_as<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    let json = bytes_without_bom(json);
    // Refuse arrays here, since serde would accept one and fill the struct's fields by position.
    if json.trim_ascii_start().first() == Some(&b'[') {
        return Err(Error::invalid(format!("the {what} is a JSON array, and has to be an object")));
    }
    let mut parser = serde_json::Deserializer::from_slice(json);
    let mut track = Track::new();
    let parsed = T::deserialize(serde_path_to_error::Deserializer::new(&mut parser, &mut track));
    parsed
        .and_then(|value| parser.end().map(|()| value))
        .map_err(|error| refuse(what, track, error))
}

fn refuse(what: &str, track: Track, error: serde_json::Error) -> Error {
    if !error.is_data() {
        return Error::invalid(format!("the {what} is not valid JSON: {error}"));
    }
    let path = Some(track.path().to_string()).filter(|path| path != ".");
    let text = error.to_string();
    let text = text.rsplit_once(" at line ").map_or(&*text, |(text, _)| text);
    Error::invalid(explain(path.as_deref(), text))
}

/// Rewrites serde's error about the value at `path` for users. It limits the length, and suggests
/// the nearest known name for an unknown field.
pub fn explain(path: Option<&str>, complaint: &str) -> String {
    let unknown =
        complaint.strip_prefix("unknown field `").and_then(|s| s.rsplit_once("`, expected"));
    let Some((name, known)) = unknown else {
        return path.map_or(cut(complaint), |path| format!("`{}`: {}", cut(path), cut(complaint)));
    };
    let shown = cut(path.unwrap_or(name));
    match nearest(name, known.split('`').skip(1).step_by(2)) {
        Some(nearest) => format!("unknown field `{shown}`; did you mean `{nearest}`?"),
        None => format!("unknown field `{shown}`; expected{known}"),
    }
}

/// Returns the known name that `name` is most likely a misspelling of, if any is close.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name[..name.floor_char_boundary(64)].to_lowercase();
    let scored =
        known.into_iter().map(|known| (strsim::jaro_winkler(&name, &known.to_lowercase()), known));
    let (score, nearest) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score >= 0.85).then_some(nearest)
}

/// Returns the JSON of a request or a reply.
pub fn write(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("the native API has only text keys")
}

pub fn write_query(value: &impl Serialize) -> String {
    serde_urlencoded::to_string(value).expect("a query has only plain values")
}

/// Parses a request's query. A field with an empty value counts as left out, since that is what a
/// form sends for it.
pub fn parse_query<T: DeserializeOwned>(query: &str) -> Result<T> {
    let is_given = |pair: &&str| pair.split_once('=').is_none_or(|(_, value)| !value.is_empty());
    let query = query.split('&').filter(is_given).collect::<Vec<_>>().join("&");
    let pairs = serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));
    serde_path_to_error::deserialize(pairs).map_err(|error| {
        let complaint = explain(Some(&error.path().to_string()), &error.inner().to_string());
        Error::invalid(format!("in the query: {complaint}"))
    })
}
