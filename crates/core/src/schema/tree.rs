//! A JSON document as a tree that borrows its text. `serde_json::Value` rounds numbers, and can take
//! a hundred times the room of its text.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::budget::{Budget, Exhausted, search_steps};
use super::number::Number;

const MAX_LEVELS: usize = 128;
/// From this many items on, copies are avoided. Touching fresh memory for them can take longer than the whole check.
const MANY_ITEMS: usize = 1 << 14;

pub enum Node<'a> {
    Null,
    Bool(bool),
    Number(&'a str),
    String(Cow<'a, str>),
    Array(Box<[Node<'a>]>),
    /// In the order of their names. Of two with one name the last counts, as in most parsers.
    Object(Box<[Member<'a>]>),
}

pub struct Member<'a> {
    /// A string. It is a node so that `propertyNames` can check it.
    pub key: Node<'a>,
    pub value: Node<'a>,
}

impl Member<'_> {
    pub fn name(&self) -> &str {
        if let Node::String(name) = &self.key { name } else { "" }
    }
}

impl<'a> Node<'a> {
    /// The error says why it is not JSON.
    pub fn parse(json: &'a [u8]) -> Result<Self, String> {
        let text = std::str::from_utf8(json).map_err(|error| error.to_string())?;
        serde_json::from_str::<IgnoredAny>(text).map_err(|error| error.to_string())?;
        Builder { text, at: 0, items: Vec::new(), members: Vec::new() }.value(0)
    }

    /// Tells nodes apart for as long as their tree lives.
    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub fn member(&self, name: &str, budget: &mut Budget) -> Result<Option<&Self>, Exhausted> {
        let Self::Object(members) = self else { return Ok(None) };
        budget.spend(search_steps(members.len()) * (10 + name.len() / 16))?;
        let found = members.binary_search_by(|member| member.name().cmp(name));
        Ok(found.ok().map(|at| &members[at].value))
    }

    /// Writes bytes that are equal exactly if two values are. It gives up once `out` is longer than `most`.
    pub fn write_canonical(
        &self,
        out: &mut Vec<u8>,
        most: usize,
        budget: &mut Budget,
    ) -> Result<(), Exhausted> {
        let mut open = |kind: u8, length: usize| {
            out.push(kind);
            out.extend_from_slice(&(length as u32).to_le_bytes());
        };
        budget.spend(20)?;
        match self {
            Self::Null => out.push(b'n'),
            Self::Bool(truth) => out.push(u8::from(*truth)),
            Self::Number(text) => {
                budget.spend(20 + 3 * text.len())?;
                Number::new(text).write_canonical(out);
            }
            Self::String(text) => {
                open(b'"', text.len());
                let needed = &text.as_bytes()[..text.len().min(most)];
                budget.spend(2 * needed.len())?;
                out.extend_from_slice(needed);
            }
            Self::Array(items) => {
                open(b'[', items.len());
                for item in items {
                    if out.len() > most {
                        break;
                    }
                    item.write_canonical(out, most, budget)?;
                }
            }
            Self::Object(members) => {
                open(b'{', members.len());
                for Member { key, value } in members {
                    if out.len() > most {
                        break;
                    }
                    key.write_canonical(out, most, budget)?;
                    value.write_canonical(out, most, budget)?;
                }
            }
        }
        Ok(())
    }

    /// For a part of a schema, which is small.
    pub fn canonical(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.write_canonical(&mut out, usize::MAX, &mut Budget::new(u64::MAX))
            .expect("the budget has no end");
        out
    }

    /// Calls `visit` with each node and the steps that lead to it.
    pub fn walk<'n>(
        &'n self,
        path: &mut Vec<Step<'n>>,
        visit: &mut impl FnMut(&'n Self, &[Step<'n>]),
    ) {
        visit(self, path);
        let mut descend = |step, child: &'n Self| {
            path.push(step);
            child.walk(path, visit);
            path.pop();
        };
        match self {
            Self::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    descend(Step::Index(index), item);
                }
            }
            Self::Object(members) => {
                for member in members {
                    descend(Step::Name(member.name()), &member.value);
                }
            }
            _ => {}
        }
    }
}

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Index(usize),
    Name(&'a str),
}

/// Reads text whose grammar has been checked, so it only has to find where each value ends.
struct Builder<'a> {
    text: &'a str,
    at: usize,
    /// The children of the containers that are open. Each takes its own when it closes, in an allocation that fits.
    items: Vec<Node<'a>>,
    members: Vec<Member<'a>>,
}

impl<'a> Builder<'a> {
    fn value(&mut self, level: usize) -> Result<Node<'a>, String> {
        match self.peek() {
            b'[' | b'{' if level == MAX_LEVELS => Err(format!("it has over {MAX_LEVELS} levels")),
            b'[' => self.array(level),
            b'{' => self.object(level),
            b'"' => self.string(),
            _ => self.word(),
        }
    }

    fn array(&mut self, level: usize) -> Result<Node<'a>, String> {
        let first = self.items.len();
        self.at += 1;
        while self.peek() != b']' {
            let item = self.value(level + 1)?;
            if self.items.len() >= MANY_ITEMS && self.items.len() == self.items.capacity() {
                // Each item that is still to come follows a comma, or is the first of an open array.
                let commas = self.text[self.at..].bytes().filter(|byte| *byte == b',').count();
                self.items.reserve_exact(commas + MAX_LEVELS + 1);
            }
            self.items.push(item);
        }
        self.at += 1;
        if self.items.len() - first > MANY_ITEMS.max(self.items.capacity() / 2) {
            // This array fills most of the stack, so it keeps that and the outer arrays get a new one.
            let mut own = std::mem::take(&mut self.items);
            self.items = own.drain(..first).collect();
            return Ok(Node::Array(own.into()));
        }
        Ok(Node::Array(self.items.drain(first..).collect()))
    }

    fn object(&mut self, level: usize) -> Result<Node<'a>, String> {
        let first = self.members.len();
        self.at += 1;
        while self.peek() != b'}' {
            let member = Member { key: self.string()?, value: self.value(level + 1)? };
            self.members.push(member);
        }
        self.at += 1;
        let mut members: Vec<_> = self.members.drain(first..).rev().collect();
        members.sort_by(|one, other| one.name().cmp(other.name()));
        members.dedup_by(|one, other| one.name() == other.name());
        Ok(Node::Object(members.into()))
    }

    fn string(&mut self) -> Result<Node<'a>, String> {
        let (start, bytes) = (self.at, self.text.as_bytes());
        let (mut end, mut has_escapes) = (start + 1, false);
        while bytes[end] != b'"' {
            let is_escape = bytes[end] == b'\\';
            has_escapes |= is_escape;
            end += 1 + usize::from(is_escape);
        }
        self.at = end + 1;
        if !has_escapes {
            return Ok(Node::String(self.text[start + 1..end].into()));
        }
        let unescaped = serde_json::from_str::<String>(&self.text[start..=end]);
        let unescaped = unescaped
            .map_err(|_| format!("the string at byte {start} has half a surrogate pair"))?;
        Ok(Node::String(unescaped.into()))
    }

    fn word(&mut self) -> Result<Node<'a>, String> {
        let (start, rest) = (self.at, &self.text[self.at..]);
        let length = rest.bytes().position(|byte| matches!(byte, b',' | b']' | b'}' | ..=b' '));
        let word = &rest[..length.unwrap_or(rest.len())];
        self.at += word.len();
        match word {
            "null" => Ok(Node::Null),
            "true" => Ok(Node::Bool(true)),
            "false" => Ok(Node::Bool(false)),
            _ if Number::is_in_range(word) => Ok(Node::Number(word)),
            _ => Err(format!("the number at byte {start} is out of range")),
        }
    }

    /// Moves on to the first byte of the next value, or to a closing bracket.
    fn peek(&mut self) -> u8 {
        while matches!(self.text.as_bytes()[self.at], b',' | b':' | ..=b' ') {
            self.at += 1;
        }
        self.text.as_bytes()[self.at]
    }
}
