//! Replies, which an action builds once and either protocol can write: as JSON, or as XML.

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;
use millpond_core::json::fast::Out;

use super::parameters::is_allowed;
use super::refusal::Refusal;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-amzn-requestid");
const QUERY_ERROR: HeaderName = HeaderName::from_static("x-amzn-query-error");
const NAMESPACE: &str = "http://queue.amazonaws.com/doc/2012-11-05/";
/// Room for the reply to a batch of sends, so that most replies are never moved as they grow.
const USUAL_BYTES: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Json,
    Query,
}

/// The output of an action, or `None` for an action that never has any.
pub type Reply = Option<Record>;
/// Named members. Those that are empty are not written, since some clients fail on them.
pub type Record = Vec<(&'static str, Part)>;

pub enum Part {
    Text(String),
    Number(u64),
    Flag(bool),
    Record(Record),
    /// A list, after the name that each of its items has in XML.
    List(&'static str, Vec<Part>),
    /// A list that JSON has even if it is empty.
    RequiredList(&'static str, Vec<Part>),
    /// A map, after the names that each of its entries and each entry's key have in XML.
    Map([&'static str; 2], Vec<(String, Part)>),
}

impl Part {
    /// Returns a map of a queue's attributes, or of a message's system attributes.
    pub fn attributes<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> Self {
        let entries = pairs.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self::Map(["Attribute", "Name"], entries.collect())
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::List(_, items) => items.is_empty(),
            Self::Map(_, entries) => entries.is_empty(),
            _ => false,
        }
    }
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Option<String>> for Part {
    fn from(text: Option<String>) -> Self {
        Self::Text(text.unwrap_or_default())
    }
}

fn written(members: &Record) -> impl Iterator<Item = (&str, &Part)> {
    members.iter().filter(|(_, part)| !part.is_empty()).map(|(name, part)| (*name, part))
}

/// Returns the JSON of a record. It is written by hand, since serde looks at each byte of a body in turn.
fn json_of(members: Record) -> Vec<u8> {
    let mut out = Out(Vec::with_capacity(USUAL_BYTES));
    write_json(&mut out, &Part::Record(members));
    out.0
}

fn write_json(out: &mut Out, part: &Part) {
    match part {
        Part::Text(text) => out.text(text),
        Part::Number(number) => out.value(number),
        Part::Flag(flag) => out.value(flag),
        Part::Record(members) => write_object(out, written(members)),
        Part::List(_, items) | Part::RequiredList(_, items) => out.list(items, write_json),
        Part::Map(_, entries) => write_object(out, entries.iter().map(|(key, it)| (&**key, it))),
    };
}

fn write_object<'a, 'b>(
    out: &'a mut Out,
    members: impl Iterator<Item = (&'b str, &'b Part)>,
) -> &'a mut Out {
    out.raw("{");
    for (at, (name, part)) in members.enumerate() {
        write_json(out.raw(if at == 0 { "" } else { "," }).text(name).raw(":"), part);
    }
    out.raw("}")
}

struct Xml(String);

impl Xml {
    fn document(root: &str, members: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut xml = Self(format!(r#"<?xml version="1.0"?><{root} xmlns="{NAMESPACE}">"#));
        members(&mut xml);
        xml.0.extend(["</", root, ">"]);
        xml.0.into_bytes()
    }

    fn element(&mut self, name: &str, content: impl FnOnce(&mut Self)) {
        self.0.extend(["<", name, ">"]);
        content(self);
        self.0.extend(["</", name, ">"]);
    }

    /// Writes an element of text. A parser would turn a plain CR into LF, and would refuse the whole
    /// document for a character that XML lacks, as a label can have.
    fn text(&mut self, name: &str, text: &str) {
        self.element(name, |Self(out)| {
            for character in text.chars() {
                match character {
                    '<' => out.push_str("&lt;"),
                    '>' => out.push_str("&gt;"),
                    '&' => out.push_str("&amp;"),
                    '\r' => out.push_str("&#xD;"),
                    _ if is_allowed(character) => out.push(character),
                    _ => out.push(char::REPLACEMENT_CHARACTER),
                }
            }
        });
    }

    fn part(&mut self, name: &str, part: &Part) {
        match part {
            Part::Text(text) => self.text(name, text),
            Part::Number(number) => self.text(name, &number.to_string()),
            Part::Flag(flag) => self.text(name, &flag.to_string()),
            Part::Record(members) => self.element(name, |xml| {
                written(members).for_each(|(name, member)| xml.part(name, member));
            }),
            Part::List(name, items) | Part::RequiredList(name, items) => {
                items.iter().for_each(|item| self.part(name, item));
            }
            Part::Map([name, key_name], entries) => {
                for (key, value) in entries {
                    self.element(name, |xml| {
                        xml.text(key_name, key);
                        xml.part("Value", value);
                    });
                }
            }
        }
    }
}

/// Returns a random UUID, which need not be secret.
pub fn new_id() -> String {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid().to_string()
}

impl Protocol {
    pub fn reply(self, action: &str, reply: Reply) -> Response {
        let id = new_id();
        let body = match self {
            Self::Json => json_of(reply.unwrap_or_default()),
            Self::Query => Xml::document(&format!("{action}Response"), |xml| {
                if let Some(result) = reply {
                    xml.part(&format!("{action}Result"), &Part::Record(result));
                }
                xml.element("ResponseMetadata", |xml| xml.text("RequestId", &id));
            }),
        };
        self.response(id, body)
    }

    pub fn refuse(self, Refusal { kind, message }: Refusal) -> Response {
        let id = new_id();
        let fault = if kind.is_senders_fault() { "Sender" } else { "Receiver" };
        let body = match self {
            Self::Json => {
                json_of(vec![("__type", kind.type_name().into()), ("message", message.into())])
            }
            Self::Query => Xml::document("ErrorResponse", |xml| {
                xml.element("Error", |xml| {
                    xml.text("Type", fault);
                    xml.text("Code", &kind.code());
                    xml.text("Message", &message);
                });
                xml.text("RequestId", &id);
            }),
        };
        let mut response = self.response(id, body);
        *response.status_mut() = kind.status();
        if self == Self::Json {
            let code = format!("{};{fault}", kind.code()).try_into().expect("it is ASCII");
            response.headers_mut().insert(QUERY_ERROR, code);
        }
        response
    }

    fn response(self, id: String, body: Vec<u8>) -> Response {
        let content_type = match self {
            Self::Json => "application/x-amz-json-1.0",
            Self::Query => "text/xml",
        };
        let mut response = Response::new(Body::from(body));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response.headers_mut().insert(REQUEST_ID, id.try_into().expect("it is ASCII"));
        response
    }
}
