//! A JSON document as a tree that borrows its text. `serde_json::Value` rounds numbers, and can
//! take a hundred times the room of its text.
//!
//! Touching fresh memory can take longer than the whole check, above all on a virtual machine. So a
//! node takes nine bytes, and all nodes are in one allocation that never grows, ordered by nesting
//! level. Only one container of a level is open at a time, which puts its children next to each
//! other.

use std::ops::Range;

use serde::de::IgnoredAny;

use crate::budget::{Budget, Exhausted, search_steps};
use crate::names::{self, Entry, Name};
use crate::number::Number;
use crate::tokens::{Token, Tokens};

const MAX_LEVELS: usize = 128;
/// The largest object whose members are sorted by name, so that the work of a check does not depend
/// on the order that the sender chose. A larger object keeps the order of the text, since walking
/// it by name would miss the processor's cache at each step.
const MOST_SORTED_MEMBERS: usize = 1024;
/// The longest document. Positions in the text and in its unescaped strings have to fit in a
/// [`Span`] together.
const MAX_BYTES: usize = u32::MAX as usize / 2;

pub struct Tree<'t> {
    texts: Texts<'t>,
    nodes: Vec<Node>,
    /// For each object, an index that finds its members by name. It starts at half the position in
    /// `nodes` of the object's first child. A member is two nodes, so no two indexes overlap.
    indexes: Vec<Entry>,
}

struct Texts<'t> {
    json: &'t str,
    /// The strings that have escapes, decoded and joined. Their positions continue from the end of
    /// `json`.
    unescaped: String,
}

#[derive(Clone, Copy)]
pub enum Node {
    Null,
    Bool(bool),
    /// [`Tree::text`] gives its digits.
    Number(Span),
    /// [`Tree::text`] gives its characters.
    String(Span),
    /// [`Tree::items`] gives its items.
    Array(Span),
    /// [`Tree::members`] gives its members.
    Object(Span),
}

/// A property's name and its value. The name is a node so that `propertyNames` can check it.
pub type Member = [Node; 2];

/// A range of a tree's text or of its nodes.
#[derive(Clone, Copy)]
#[repr(Rust, packed)]
pub struct Span {
    start: u32,
    end: u32,
}

/// One step of a path into a document: an array's index, or a property's name.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    Index(usize),
    Name(&'a str),
}

impl Node {
    /// Returns the node's address, which identifies it for as long as its tree lives.
    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Span {
    fn of(range: Range<usize>) -> Self {
        Self { start: range.start as u32, end: range.end as u32 }
    }

    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

impl<'t> Tree<'t> {
    /// Parses `json`, or returns why it is not JSON.
    pub fn parse(json: &'t [u8]) -> Result<Self, String> {
        if json.len() > MAX_BYTES {
            return Err(format!("it has over {MAX_BYTES} bytes"));
        }
        let json = std::str::from_utf8(json).map_err(|error| error.to_string())?;
        serde_json::from_str::<IgnoredAny>(json).map_err(|error| error.to_string())?;
        let (mut next_places, count) = level_starts(json)?;
        let mut texts = Texts { json, unescaped: String::new() };
        let mut nodes = vec![Node::Null; count];
        let mut indexes = Vec::new();
        // For each level, this is the place of the open container's first child.
        let mut first_places = next_places;
        let mut level = 0;
        for token in Tokens::new(json) {
            let children = first_places[level]..next_places[level];
            let node = match token {
                Token::Open => {
                    level += 1;
                    first_places[level] = next_places[level];
                    continue;
                }
                Token::CloseArray => {
                    level -= 1;
                    Node::Array(Span::of(children))
                }
                Token::CloseObject => {
                    level -= 1;
                    indexes.resize(count / 2, Entry::default());
                    let members = nodes[children.clone()].as_chunks_mut().0;
                    if members.len() <= MOST_SORTED_MEMBERS {
                        members.sort_by(|one, other| texts.name(one).cmp(texts.name(other)));
                    }
                    let kept = texts.index_members(members, &mut indexes[children.start / 2..]);
                    Node::Object(Span::of(children.start..children.start + 2 * kept))
                }
                Token::String { range, has_escapes: true } => texts.unescape(range)?,
                Token::String { range, .. } => {
                    Node::String(Span::of(range.start + 1..range.end - 1))
                }
                Token::Word(range) => match &json[range.clone()] {
                    "null" => Node::Null,
                    "true" => Node::Bool(true),
                    "false" => Node::Bool(false),
                    number if Number::is_in_range(number) => Node::Number(Span::of(range)),
                    _ => return Err(format!("the number at byte {} is out of range", range.start)),
                },
            };
            nodes[next_places[level]] = node;
            next_places[level] += 1;
        }
        Ok(Self { texts, nodes, indexes })
    }

    pub fn root(&self) -> &Node {
        &self.nodes[0]
    }

    /// Returns the node's index, which no other node of this tree has.
    pub fn place(&self, node: &Node) -> u32 {
        ((node.address() - self.root().address()) / size_of::<Node>()) as u32
    }

    pub fn text(&self, span: Span) -> &str {
        self.texts.get(span)
    }

    pub fn items(&self, span: Span) -> &[Node] {
        &self.nodes[span.range()]
    }

    pub fn members(&self, span: Span) -> &[Member] {
        self.items(span).as_chunks().0
    }

    /// Returns an object's members in an order that depends only on their names, even for a large
    /// object.
    pub fn sorted_members(&self, span: Span) -> impl Iterator<Item = &Member> {
        let members = self.members(span);
        self.index(span).iter().map(|entry| &members[entry.place()])
    }

    fn index(&self, span: Span) -> &[Entry] {
        &self.indexes[span.range().start / 2..][..span.range().len() / 2]
    }

    pub fn name(&self, member: &Member) -> &str {
        self.texts.name(member)
    }

    /// Returns the value of a property, if `object` is an object that has it.
    pub fn property(
        &self,
        object: &Node,
        name: &Name,
        budget: &mut Budget,
    ) -> Result<Option<&Node>, Exhausted> {
        let Node::Object(span) = *object else { return Ok(None) };
        let members = self.members(span);
        budget.spend(search_steps(members.len()) * (10 + name.text.len() / 16))?;
        let found = name.find(self.index(span), |at| self.name(&members[at]));
        Ok(found.map(|at| &members[at][1]))
    }

    /// Calls `visit` with `node` and each node below it, and with the steps that lead there.
    pub fn walk<'a>(
        &'a self,
        node: &'a Node,
        path: &mut Vec<Step<'a>>,
        visit: &mut impl FnMut(&'a Node, &[Step<'a>]),
    ) {
        visit(node, path);
        let mut descend = |step, child| {
            path.push(step);
            self.walk(child, path, visit);
            path.pop();
        };
        match *node {
            Node::Array(span) => {
                for (index, item) in self.items(span).iter().enumerate() {
                    descend(Step::Index(index), item);
                }
            }
            Node::Object(span) => {
                for member @ [_, value] in self.members(span) {
                    descend(Step::Name(self.name(member)), value);
                }
            }
            _ => {}
        }
    }
}

/// Returns the index of each nesting level's first node, and the count of all nodes.
fn level_starts(json: &str) -> Result<([usize; MAX_LEVELS + 1], usize), String> {
    let mut counts = [0; MAX_LEVELS + 1];
    let mut level = 0;
    for token in Tokens::new(json) {
        match token {
            Token::Open if level == MAX_LEVELS => {
                return Err(format!("it has over {MAX_LEVELS} levels"));
            }
            Token::Open => {
                counts[level] += 1;
                level += 1;
            }
            Token::CloseArray | Token::CloseObject => level -= 1,
            Token::String { .. } | Token::Word(_) => counts[level] += 1,
        }
    }
    let mut total = 0;
    let starts = counts.map(|count| {
        total += count;
        total - count
    });
    Ok((starts, total))
}

impl Texts<'_> {
    fn get(&self, span: Span) -> &str {
        let Range { start, end } = span.range();
        match start.checked_sub(self.json.len()) {
            None => &self.json[start..end],
            Some(start) => &self.unescaped[start..end - self.json.len()],
        }
    }

    fn name(&self, [name, _]: &Member) -> &str {
        if let Node::String(span) = *name { self.get(span) } else { "" }
    }

    fn unescape(&mut self, range: Range<usize>) -> Result<Node, String> {
        let string = serde_json::from_str::<String>(&self.json[range.clone()])
            .map_err(|_| format!("the string at byte {} has half a surrogate pair", range.start))?;
        let start = self.json.len() + self.unescaped.len();
        self.unescaped.push_str(&string);
        Ok(Node::String(Span::of(start..start + string.len())))
    }

    /// Fills the `index` of an object's members, and returns how many members are kept. Of two with
    /// the same name the last is kept, as in most parsers. The kept members are moved to the front.
    fn index_members(&self, members: &mut [Member], index: &mut [Entry]) -> usize {
        let repeated = names::fill(&mut index[..members.len()], |at| self.name(&members[at]));
        if repeated.is_empty() {
            return members.len();
        }
        for place in repeated {
            members[place as usize][0] = Node::Null;
        }
        let mut count = 0;
        for at in 0..members.len() {
            if let [Node::String(_), _] = members[at] {
                members[count] = members[at];
                count += 1;
            }
        }
        self.index_members(&mut members[..count], index)
    }
}
