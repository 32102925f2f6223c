//! A message's attributes: their checks, their checksum, and how they are kept in headers.
//!
//! A short `String` attribute is a header of its own, so that workers of any protocol can read it.
//! All others share the header `x-attributes`, as JSON of the form `{"name":["Type","value"]}`.

use std::collections::BTreeMap;

use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;
use base64::prelude::Engine;
use md5::{Digest, Md5};
use millpond_core::SOURCE_HEADER;
use millpond_core::check::{ATTRIBUTES_HEADER, MAX_PAIRS_BYTES, quote};
use serde::Deserialize;

use super::output::Output;
use super::parameters::{Content, allowed_text};
use super::refusal::{Answer, invalid};

/// The header that has a message's `AWSTraceHeader`.
pub const TRACE_HEADER: &str = "x-amzn-trace-id";
/// The header that has a FIFO message's `MessageDeduplicationId`.
pub const DEDUPLICATION_HEADER: &str = "x-deduplication-id";
/// The headers that mean something else than an attribute of their name. TTMP uses the last.
const RESERVED: [&str; 5] =
    [ATTRIBUTES_HEADER, SOURCE_HEADER, TRACE_HEADER, DEDUPLICATION_HEADER, "body-encoding"];
const MOST_ATTRIBUTES: usize = 10;
/// The longest value that gets a header of its own. Ten of them leave room for the other headers.
const LONGEST_IN_HEADER: usize = MAX_PAIRS_BYTES / 16;

type Headers = BTreeMap<String, String>;
/// The attributes of a message as they are sent, by name.
pub type Given = BTreeMap<String, GivenValue>;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct GivenValue {
    data_type: Option<String>,
    string_value: Option<Content>,
    binary_value: Option<String>,
}

/// Attributes that have passed their checks, by name. Each has its type and its value, which is base64
/// if it is binary.
#[derive(Default)]
pub struct Attributes(BTreeMap<String, (String, String)>);

/// Returns how much attributes add to the size of their message.
pub fn size_of(given: &Given) -> usize {
    let size = |(name, value): (&String, &GivenValue)| {
        let text = value.string_value.as_ref().map_or(0, |text| text.0.len());
        let binary =
            value.binary_value.as_ref().map_or(0, |it| it.trim_end_matches('=').len() * 3 / 4);
        name.len() + value.data_type.as_ref().map_or(0, String::len) + text + binary
    };
    given.iter().map(size).sum()
}

impl Attributes {
    pub fn checked(given: Given) -> Answer<Self> {
        if given.len() > MOST_ATTRIBUTES {
            return Err(invalid(format!("a message takes at most {MOST_ATTRIBUTES} attributes")));
        }
        let mut all = BTreeMap::new();
        for (name, GivenValue { data_type, string_value, binary_value }) in given {
            let what = format!("the attribute {}", quote(&name));
            let data_type = data_type.unwrap_or_default();
            let value = match (is_binary(&data_type), string_value, binary_value) {
                (true, None, Some(base64)) => base64,
                (false, Some(content), None) => content.text(&what)?.into(),
                _ => String::new(),
            };
            check(&name, &data_type, &value).map_err(|fault| invalid(format!("{what} {fault}")))?;
            all.insert(name, (data_type, value));
        }
        Ok(Self(all))
    }

    /// Returns the attributes that a message's headers stand for, if their names are `wanted`. Another
    /// protocol can have sent headers that SQS forbids, and those are left out.
    pub fn in_headers(headers: &Headers, wanted: impl Fn(&str) -> bool) -> Self {
        let shared =
            headers.get(ATTRIBUTES_HEADER).and_then(|json| serde_json::from_str(json).ok());
        let mut all: BTreeMap<String, (String, String)> = shared.unwrap_or_default();
        let own = headers.iter().filter(|(name, _)| !RESERVED.contains(&name.as_str()));
        all.extend(own.map(|(name, value)| (name.clone(), ("String".into(), value.clone()))));
        all.retain(|name, (data_type, value)| {
            wanted(name) && check(name, data_type, value).is_ok()
        });
        Self(all)
    }

    pub fn into_headers(self) -> Headers {
        let mut shared = self.0;
        let own = shared.extract_if(.., |name, (data_type, value)| {
            data_type == "String"
                && value.len() <= LONGEST_IN_HEADER
                && !RESERVED.contains(&&**name)
        });
        let mut headers: Headers = own.map(|(name, (_, value))| (name, value)).collect();
        if !shared.is_empty() {
            headers.insert(ATTRIBUTES_HEADER.into(), serde_json::json!(shared).to_string());
        }
        headers
    }

    /// Returns the `AWSTraceHeader` of a message's system attributes, of which no other can be sent.
    pub fn into_trace(mut self) -> Answer<Option<String>> {
        match self.0.remove("AWSTraceHeader") {
            None if self.0.is_empty() => Ok(None),
            Some((data_type, trace)) if self.0.is_empty() && data_type == "String" => {
                Ok(Some(trace))
            }
            _ => Err(invalid(
                "the only system attribute that can be sent is `AWSTraceHeader`, as a `String`",
            )),
        }
    }

    /// Returns the checksum that SDKs verify, or `None` if there are no attributes.
    pub fn md5(&self) -> Option<[u8; 16]> {
        let mut md5 = (!self.0.is_empty()).then(Md5::new)?;
        let add = |md5: &mut Md5, bytes: &[u8]| {
            md5.update((bytes.len() as u32).to_be_bytes());
            md5.update(bytes);
        };
        for (name, (data_type, value)) in &self.0 {
            add(&mut md5, name.as_bytes());
            add(&mut md5, data_type.as_bytes());
            if is_binary(data_type) {
                md5.update([2]);
                add(&mut md5, &BASE64.decode(value).expect("it has been checked"));
            } else {
                md5.update([1]);
                add(&mut md5, value.as_bytes());
            }
        }
        Some(md5.finalize().into())
    }

    pub fn write(&self, out: &mut Output) {
        let names = ["MessageAttributes", "MessageAttribute", "Name"];
        out.map(names, &self.0, |out, (data_type, value)| {
            out.record(|out| {
                out.text(if is_binary(data_type) { "BinaryValue" } else { "StringValue" }, value);
                out.text("DataType", data_type);
            });
        });
    }
}

pub fn md5_of(body: &[u8]) -> [u8; 16] {
    Md5::digest(body).into()
}

/// Returns a type without the suffix that an application can add, as in `Number.float`.
fn base_of(data_type: &str) -> &str {
    data_type.split('.').next().unwrap_or_default()
}

fn is_binary(data_type: &str) -> bool {
    base_of(data_type) == "Binary"
}

/// Says what is wrong with an attribute, if anything is.
fn check(name: &str, data_type: &str, value: &str) -> Result<(), &'static str> {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
    };
    let is_amazons = name.split_once('.').is_some_and(|(first, _)| {
        first.eq_ignore_ascii_case("aws") || first.eq_ignore_ascii_case("amazon")
    });
    let is_allowed = |text: &str| allowed_text(text.as_bytes()).is_some();
    let is_decimal = || value.parse::<f64>().is_ok_and(f64::is_finite);
    Err(match base_of(data_type) {
        _ if name.len() > 256 || !name.split('.').all(is_word) || is_amazons => {
            "needs a name of up to 256 letters, digits, hyphens, underscores and single inner dots, \
             which does not begin with `AWS.` or `Amazon.`"
        }
        base if !matches!(base, "String" | "Number" | "Binary")
            || data_type.len() > 256
            || !is_allowed(data_type) =>
        {
            "needs a `DataType` of up to 256 bytes that begins with String, Number or Binary"
        }
        "Binary" if !BASE64.decode(value).is_ok_and(|bytes| !bytes.is_empty()) => {
            "needs a `BinaryValue` in base64 that is not empty, and no `StringValue`"
        }
        "Number" if !is_decimal() => "needs a decimal number as its `StringValue`",
        _ if value.is_empty() || !is_allowed(value) => {
            "needs a `StringValue` that is not empty, and no `BinaryValue`"
        }
        _ => return Ok(()),
    })
}
