//! The parameters of a request, and the checks that several actions share.

use std::borrow::Cow;
use std::fmt;
use std::ops::RangeInclusive;

use axum::http::request::Parts;
use millpond_core::check::{cut, quote};
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::query;
use super::refusal::{Answer, Kind, Refusal, invalid};
use crate::limits::FREE_BYTES;

/// A request's parameters, from which each action reads those that it knows.
pub enum Parameters<'a> {
    Json(&'a [u8]),
    Query(Value),
}

impl<'a> Parameters<'a> {
    pub fn of_json(json: &'a [u8]) -> Answer<Self> {
        if json.len() > FREE_BYTES && count_values(json) > query::MOST_PARAMETERS {
            return Err(invalid(query::too_many_parameters()));
        }
        Ok(Self::Json(json))
    }

    pub fn of_query(head: &Parts, body: &[u8]) -> Answer<Self> {
        let in_url = head.uri.query().unwrap_or_default().as_bytes();
        query::parse(&[in_url, body]).map(Self::Query).map_err(invalid)
    }

    pub fn read<T: Deserialize<'a>>(&'a self) -> Answer<T> {
        let read = match self {
            Self::Json([]) => serde_json::from_str("{}"),
            Self::Json(json) => serde_json::from_slice(json),
            Self::Query(tree) => T::deserialize(tree),
        };
        read.map_err(|error| {
            invalid(format!("cannot read the request: {}", cut(&error.to_string())))
        })
    }
}

/// Returns about how many values some JSON has. A parsed value can take a hundred times the bytes of its
/// text, so a large request has to be mostly the text of its messages.
fn count_values(json: &[u8]) -> usize {
    let (mut count, mut is_in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// Returns a parameter that has to be given. One that is empty counts as missing.
pub fn required<T: AsRef<[u8]>>(name: &str, value: Option<T>) -> Answer<T> {
    value.filter(|value| !value.as_ref().is_empty()).ok_or_else(|| missing(name))
}

pub fn missing(name: &str) -> Refusal {
    Kind::MissingParameter.because(format!("the request must contain the parameter `{name}`"))
}

/// Text that is borrowed from the request, unless it has an escape. Serde always copies an optional `Cow`.
#[derive(Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A number or a text, as text. The Query protocol has only text, and clients of both protocols
/// differ in which of the two they send.
pub struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            scalar @ (Value::Number(_) | Value::Bool(_)) => scalar.to_string(),
            _ => return Err(D::Error::custom("expected a string or a number")),
        }))
    }
}

/// Reads a whole number within a range, or says what is wrong with it.
pub fn number_in(name: &str, text: &str, range: RangeInclusive<u64>) -> Result<u64, String> {
    text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
        let (least, most) = range.into_inner();
        format!("`{name}` is {}; give a whole number from {least} to {most}", quote(text))
    })
}

/// Reads an optional parameter that is a whole number within a range.
pub fn number(
    name: &str,
    given: &Option<Scalar>,
    range: RangeInclusive<u64>,
) -> Answer<Option<u64>> {
    given.as_ref().map(|given| number_in(name, &given.0, range).map_err(invalid)).transpose()
}

/// Returns whether `name` is fit for a queue, for a batch's entry or for a permission.
pub fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=80).contains(&name.len()) && name.bytes().all(is_plain)
}

/// Checks an optional id of a group, of a deduplication or of a receive attempt.
pub fn token(name: &str, given: Option<String>) -> Answer<Option<String>> {
    match &given {
        Some(id)
            if !(1..=128).contains(&id.len()) || !id.bytes().all(|it| it.is_ascii_graphic()) =>
        {
            let rule = "use 1 to 128 ASCII letters, digits and punctuation marks";
            Err(invalid(format!("`{name}` is {}; {rule}", quote(id))))
        }
        _ => Ok(given),
    }
}

/// Returns whether a message can have this character. These are the characters of XML.
pub fn is_allowed(character: char) -> bool {
    matches!(character, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}

/// Returns the text that `bytes` are, if a message can have it.
pub fn allowed_text(bytes: &[u8]) -> Option<&str> {
    // This first look has no branch, so it takes many bytes at a time.
    let is_plain = bytes.iter().fold(true, |all, byte| all & (b' '..0x80).contains(byte));
    str::from_utf8(bytes).ok().filter(|text| is_plain || text.chars().all(is_allowed))
}

/// A body, or an attribute's text, before it is checked. It is read as bytes, so that half a surrogate
/// pair fails only its own message, and not the whole request.
#[derive(Default)]
pub struct Content(pub Vec<u8>);

impl Content {
    pub fn text(&self, what: &str) -> Answer<&str> {
        allowed_text(&self.0).ok_or_else(|| {
            Kind::InvalidMessageContents.because(format!(
                "{what} has a character that SQS does not allow, such as a control character; \
                 encode it as base64"
            ))
        })
    }
}

impl AsRef<[u8]> for Content {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Self::default())
    }
}

impl Visitor<'_> for Content {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self, E> {
        Ok(Self(bytes.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self(text.into()))
    }
}
