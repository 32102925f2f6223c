//! Writes the output of an action in either protocol: as JSON, or as XML.
//!
//! It goes straight into the reply's bytes. A tree of values would take several allocations for each message.

use millpond_core::json::fast::Out;

use super::parameters::is_allowed;

/// Room for the reply to a batch of sends, so that most replies are never moved as they grow.
const USUAL_BYTES: usize = 2048;
const NAMESPACE: &str = "http://queue.amazonaws.com/doc/2012-11-05/";

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Json,
    Query,
}

pub struct Output {
    protocol: Protocol,
    out: Out,
}

/// These write the members of a record. An empty text, list or map is left out, since some clients fail on it.
impl Output {
    pub fn text(&mut self, name: &str, text: &str) {
        if !text.is_empty() {
            self.member(name, |out| out.string(text));
        }
    }

    pub fn number(&mut self, name: &str, number: u64) {
        self.member(name, |this| _ = this.out.value(&number));
    }

    pub fn flag(&mut self, name: &str, flag: bool) {
        self.member(name, |this| _ = this.out.value(&flag));
    }

    pub fn md5(&mut self, name: &str, md5: Option<[u8; 16]>) {
        if let Some(md5) = md5 {
            // A UUID's simple form is 16 bytes in lowercase hex.
            self.text(name, uuid::Uuid::from_bytes(md5).simple().encode_lower(&mut [0; 32]));
        }
    }

    /// Writes a list. In XML it has no element of its own, and each item has one named `item_name`.
    pub fn list<T>(
        &mut self,
        [name, item_name]: [&str; 2],
        items: impl IntoIterator<Item = T>,
        value: impl FnMut(&mut Self, T),
    ) {
        let mut items = items.into_iter().peekable();
        if items.peek().is_some() {
            self.list_even_empty([name, item_name], items, value);
        }
    }

    pub fn list_even_empty<T>(
        &mut self,
        [name, item_name]: [&str; 2],
        items: impl IntoIterator<Item = T>,
        mut value: impl FnMut(&mut Self, T),
    ) {
        match self.protocol {
            Protocol::Query => {
                items.into_iter().for_each(|item| self.member(item_name, |out| value(out, item)));
            }
            Protocol::Json => self.member(name, |this| {
                this.out.raw("[");
                items.into_iter().for_each(|item| value(this.separate(), item));
                this.out.raw("]");
            }),
        }
    }

    /// Writes a map. In XML it is a list of `entry_name`, each with a `key_name` and a `Value`.
    pub fn map<T>(
        &mut self,
        [name, entry_name, key_name]: [&str; 3],
        entries: impl IntoIterator<Item = (impl AsRef<str>, T)>,
        mut value: impl FnMut(&mut Self, T),
    ) {
        let mut entries = entries.into_iter().peekable();
        match self.protocol {
            Protocol::Query => self.list([name, entry_name], entries, |out, (key, entry)| {
                out.text(key_name, key.as_ref());
                out.member("Value", |out| value(out, entry));
            }),
            Protocol::Json if entries.peek().is_none() => {}
            Protocol::Json => self.member(name, |out| {
                out.record(|out| {
                    for (key, entry) in entries {
                        out.separate().out.text(key.as_ref()).raw(":");
                        value(out, entry);
                    }
                });
            }),
        }
    }

    /// Writes a queue's attributes, or a message's system attributes.
    pub fn attributes<'a>(&mut self, pairs: impl IntoIterator<Item = (&'a str, String)>) {
        self.map(["Attributes", "Attribute", "Name"], pairs, |out, value| out.string(&value));
    }

    /// Writes a member. Its name is never a user's text, so it needs no escapes.
    pub fn member(&mut self, name: &str, value: impl FnOnce(&mut Self)) {
        match self.protocol {
            Protocol::Json => _ = self.separate().out.raw("\"").raw(name).raw("\":"),
            Protocol::Query => _ = self.out.raw("<").raw(name).raw(">"),
        }
        value(self);
        if self.protocol == Protocol::Query {
            self.out.raw("</").raw(name).raw(">");
        }
    }

    /// Writes JSON's comma, unless an object or a list has only just begun.
    fn separate(&mut self) -> &mut Self {
        if !matches!(self.out.0.last(), Some(b'{' | b'[')) {
            self.out.raw(",");
        }
        self
    }
}

/// These write a whole document, or the value of a member, of a list's item or of a map's entry.
impl Output {
    /// Returns a document that is one record. In XML, its element is named `kind` and then `Response`.
    pub fn document(protocol: Protocol, kind: &str, members: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut this = Self { protocol, out: Out(Vec::with_capacity(USUAL_BYTES)) };
        match protocol {
            Protocol::Json => this.record(members),
            Protocol::Query => {
                this.out
                    .raw(&format!(r#"<?xml version="1.0"?><{kind}Response xmlns="{NAMESPACE}">"#));
                members(&mut this);
                this.out.raw("</").raw(kind).raw("Response>");
            }
        }
        this.out.0
    }

    pub fn record(&mut self, members: impl FnOnce(&mut Self)) {
        let (open, close) = if self.protocol == Protocol::Json { ("{", "}") } else { ("", "") };
        self.out.raw(open);
        members(self);
        self.out.raw(close);
    }

    pub fn string(&mut self, text: &str) {
        if self.protocol == Protocol::Json {
            self.out.text(text);
            return;
        }
        // A parser would turn a plain CR into LF, and would refuse the whole document for a character
        // that XML lacks, as a label can have.
        for character in text.chars() {
            match character {
                '<' => self.out.raw("&lt;"),
                '>' => self.out.raw("&gt;"),
                '&' => self.out.raw("&amp;"),
                '\r' => self.out.raw("&#xD;"),
                _ if is_allowed(character) => self.out.raw(character.encode_utf8(&mut [0; 4])),
                _ => self.out.raw("\u{fffd}"),
            };
        }
    }
}
