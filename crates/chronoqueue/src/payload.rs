//! Converts between a ChronoQueue payload and a millpond message's body and headers.
//!
//! The payload's `data` becomes the body, as JSON. Metadata values that are text become headers.
//! The remaining metadata, and the message's fields that millpond lacks, are JSON in one header.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use millpond::NewMessage;
use millpond_core::check;
use millpond_core::text::without_bom;
use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::{Number, Value};

use crate::listing::MOST_BYTES;
use crate::proto::{self, Metadata, Payload};
use crate::refusal::{Answer, Refusal};

pub const JSON: &str = "application/json";
/// The header that stores, as JSON, the ChronoQueue fields that millpond lacks.
const OWN_HEADER: &str = "chronoqueue";
/// The header on a schedule's message that stores the schedule as ChronoQueue's client wrote it.
pub const SCHEDULE_HEADER: &str = "chronoqueue-schedule";
/// Metadata with these names does not become a header, and goes into the JSON of `OWN_HEADER`
/// instead. `body-encoding` belongs to the TTMP protocol, and is never stored as a header.
const RESERVED_HEADERS: [&str; 3] = [OWN_HEADER, SCHEDULE_HEADER, "body-encoding"];
/// The deepest nesting of a payload. Protobuf readers stop at 100 nested messages, and each level
/// of a JSON object takes three: a `Struct`, a map entry and a `Value`.
const MOST_LEVELS: usize = 28;
/// The bound up to which an `f64` represents every integer exactly.
const EXACT: f64 = (1u64 << 53) as f64;

/// Converts a float to a JSON number, or returns `None` if it is not finite. A whole number is
/// written as an integer, which is what its sender most likely had.
pub fn number(float: f64) -> Option<Number> {
    if float.fract() == 0.0 && float.abs() <= EXACT {
        Some((float as i64).into())
    } else {
        Number::from_f64(float)
    }
}

pub fn to_json(data: Struct) -> Answer<Value> {
    json_of(Kind::StructValue(data).into(), MOST_LEVELS)
}

fn json_of(value: prost_types::Value, levels: usize) -> Answer<Value> {
    let inner = |value| json_of(value, levels - 1);
    Ok(match value.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(truth)) => truth.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::NumberValue(float)) => {
            let fault = || Refusal::invalid(format!("the payload has {float}, which JSON has not"));
            number(float).ok_or_else(fault)?.into()
        }
        Some(_) if levels == 0 => {
            return Err(Refusal::invalid(format!(
                "the payload is nested over {MOST_LEVELS} levels deep"
            )));
        }
        Some(Kind::ListValue(list)) => list.values.into_iter().map(inner).collect::<Answer<_>>()?,
        Some(Kind::StructValue(object)) => {
            let fields = object.fields.into_iter().map(|(name, value)| Ok((name, inner(value)?)));
            Value::Object(fields.collect::<Answer<_>>()?)
        }
    })
}

/// Converts JSON to a protobuf value, or returns `None` if it is nested over `levels` deep.
fn value_of(json: Value, levels: usize) -> Option<prost_types::Value> {
    let inner = |json| value_of(json, levels - 1);
    let kind = match json {
        Value::Null => Kind::NullValue(0),
        Value::Bool(truth) => Kind::BoolValue(truth),
        Value::String(text) => Kind::StringValue(text),
        Value::Number(number) => Kind::NumberValue(number.as_f64()?),
        _ if levels == 0 => return None,
        Value::Array(items) => Kind::ListValue(ListValue {
            values: items.into_iter().map(inner).collect::<Option<_>>()?,
        }),
        Value::Object(fields) => {
            let fields = fields.into_iter().map(|(name, json)| Some((name, inner(json)?)));
            Kind::StructValue(Struct { fields: fields.collect::<Option<_>>()? })
        }
    };
    Some(kind.into())
}

/// Returns whether an `f64` represents every integer in this JSON exactly. It scans the text, since
/// parsing would round the largest integers.
fn has_exact_integers(json: &str) -> bool {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let ends_word = move |next: char| {
        is_quoted ^= next == '"' && !is_escaped;
        is_escaped = next == '\\' && !is_escaped;
        is_quoted || !(next.is_ascii_alphanumeric() || ".+-".contains(next))
    };
    let is_integer = |word: &&str| word.len() > 15 && !word.contains(['.', 'e', 'E']);
    let is_exact =
        |word: &str| word.parse::<f64>().is_ok_and(|float| format!("{float:.0}") == word);
    json.split(ends_word).filter(is_integer).all(is_exact)
}

/// Returns whether data fits a gRPC reply as text but not as a `Struct`, in which a single digit
/// can take 11 bytes. The arguments are its sizes in those two forms.
pub fn is_too_large_as_struct(as_text: usize, as_protobuf: usize) -> bool {
    as_text <= MOST_BYTES && as_protobuf > MOST_BYTES
}

/// Returns a content type in lowercase and without its parameters.
pub fn essence(content_type: &str) -> String {
    content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// Builds a message from a body and `own`, the ChronoQueue fields to store with it. The payload in
/// `own` must have had its `data` taken out.
pub fn write(body: Vec<u8>, mut own: Metadata) -> Answer<NewMessage> {
    let mut message = NewMessage::new(body).content_type(JSON);
    let mut payload = own.payload.take().unwrap_or_default();
    for (name, value) in std::mem::take(&mut payload.metadata) {
        let can_be_header = check::name("", &name).is_ok() && !RESERVED_HEADERS.contains(&&*name);
        match json_of(value, MOST_LEVELS)? {
            Value::String(text) if can_be_header => message = message.header(name, text),
            other => {
                payload.metadata.extend(value_of(other, MOST_LEVELS).map(|value| (name, value)))
            }
        }
    }
    if payload.content_type == JSON {
        payload.content_type.clear();
    }
    own.payload = (payload != Payload::default()).then_some(payload);
    if own == Metadata::default() {
        return Ok(message);
    }
    Ok(message.header(OWN_HEADER, proto::to_json(&own).map_err(Refusal::invalid)?))
}

/// Returns the ChronoQueue fields that [`write`] stored in the headers, if any.
pub fn own_fields(headers: &BTreeMap<String, String>) -> Option<Metadata> {
    proto::from_json(headers.get(OWN_HEADER)?)
}

/// Returns a message's stored ChronoQueue fields, with the payload rebuilt from its body and
/// headers.
pub fn read(
    body: &[u8],
    content_type: Option<&str>,
    headers: &BTreeMap<String, String>,
) -> Metadata {
    let own = own_fields(headers);
    let is_ours = |name: &str| name == SCHEDULE_HEADER || (name == OWN_HEADER && own.is_some());
    let theirs = headers.iter().filter(|(name, _)| !is_ours(name));
    let theirs: Vec<_> = theirs.map(|(name, text)| (name.clone(), text.clone().into())).collect();
    let mut own = own.unwrap_or_default();
    let payload = own.payload.get_or_insert_default();
    payload.metadata.extend(theirs);
    let (data, content_type) = data_of(body, content_type);
    payload.data = Some(data);
    if payload.content_type.is_empty() {
        payload.content_type = content_type.into();
    }
    own
}

/// Returns a body as a payload's `data`, with its content type. `data` has to be an object, so any
/// other body is wrapped in one.
fn data_of<'a>(body: &[u8], content_type: Option<&'a str>) -> (Struct, &'a str) {
    let wrapped = |name: &str, value| Struct { fields: [(name.into(), value)].into() };
    let Ok(text) = std::str::from_utf8(body) else {
        let data = wrapped("value_base64", BASE64_STANDARD.encode(body).into());
        return (data, content_type.unwrap_or("application/octet-stream"));
    };
    let is_json = content_type.map(|given| essence(given).ends_with("json"));
    let value = || {
        let value = value_of(serde_json::from_str(without_bom(text)).ok()?, MOST_LEVELS)?;
        value.kind.filter(|kind| {
            has_exact_integers(text) && !is_too_large_as_struct(text.len(), kind.encoded_len())
        })
    };
    match (is_json != Some(false)).then(value).flatten() {
        Some(Kind::StructValue(data)) => (data, content_type.unwrap_or(JSON)),
        Some(other) if let Some(given) = content_type => (wrapped("value", other.into()), given),
        _ => {
            let content_type = content_type.filter(|_| is_json == Some(false));
            (wrapped("value", text.into()), content_type.unwrap_or("text/plain"))
        }
    }
}
