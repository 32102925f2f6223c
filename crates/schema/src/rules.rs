//! A compiled schema: the same few tests, whichever draft it was written in.

use std::cmp::Ordering;
use std::ops::RangeInclusive;
use std::sync::Arc;

use millpond_drafts::Format;

use crate::names::Name;
use crate::number::Divisor;
use crate::pattern::Pattern;

/// A subschema's index in its [`Compiled`].
pub type Id = usize;

/// All the subschemas of a schema. The first is the root.
pub struct Compiled(pub Vec<Subschema>);

#[derive(Default)]
pub struct Subschema {
    /// The rules, with the cheap ones first, and those for unevaluated items and properties last.
    pub rules: Vec<Rule>,
    /// Properties that must be a certain string if they are present. An `anyOf` or `oneOf` skips a
    /// branch whose tags do not match the value, and never reports that branch's mismatch.
    pub tags: Arc<[Tag]>,
}

pub struct Tag {
    pub name: Name,
    pub value: String,
}

pub struct Rule {
    pub test: Test,
    pub keyword: &'static str,
    /// The error text for a value that fails the test itself, and not one of the test's subschemas.
    pub complaint: String,
}

/// One check on a value. A test that applies to one type of value lets all other types pass.
pub enum Test {
    Never,
    Type(Vec<Type>),
    /// The value is one of `values`, the sorted canonical forms of an `enum` or a `const`.
    Among {
        values: Vec<Vec<u8>>,
        longest: usize,
    },
    /// A minimum or a maximum. `allows` says which results of comparing a number with `limit` pass.
    Bound {
        limit: String,
        allows: fn(Ordering) -> bool,
    },
    MultipleOf(Divisor),
    Characters(RangeInclusive<u64>),
    ItemCount(RangeInclusive<u64>),
    PropertyCount(RangeInclusive<u64>),
    Pattern(Arc<Pattern>),
    /// A format or an encoding, which the `jsonschema` library checks. That takes time in
    /// proportion to the string's length.
    Format {
        validator: Arc<Format>,
        cost_per_byte: usize,
    },
    /// A string holds JSON.
    JsonText,
    UniqueItems,
    Required {
        name: Name,
        if_present: Option<Name>,
    },
    /// An object that has the property matches the subschema.
    Dependent(Name, Id),
    Properties {
        /// The subschemas of `properties`, sorted by name.
        named: Vec<(String, Id)>,
        patterns: Vec<(Arc<Pattern>, Id)>,
        rest: Option<Id>,
    },
    PropertyNames(Id),
    Items {
        first: Vec<Id>,
        rest: Option<Id>,
    },
    Contains {
        subschema: Id,
        count: RangeInclusive<u64>,
        /// Whether the items that match count as evaluated, as they do from draft 2020-12 on.
        evaluates: bool,
    },
    /// `allOf`, or a reference.
    All(Vec<Id>),
    Any(Vec<Id>),
    One(Vec<Id>),
    Not(Id),
    If {
        condition: Id,
        then: Option<Id>,
        otherwise: Option<Id>,
    },
    UnevaluatedItems(Id),
    UnevaluatedProperties(Id),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Null,
    Boolean,
    Number,
    Integer,
    /// In draft 4, `1.0` is not an integer.
    WrittenInteger,
    String,
    Array,
    Object,
}

impl Subschema {
    /// Returns the target, if this subschema does nothing but refer to one other.
    pub fn alias(&self) -> Option<Id> {
        match &self.rules[..] {
            [Rule { test: Test::All(all), .. }] if all.len() == 1 => Some(all[0]),
            _ => None,
        }
    }

    pub fn is_false(&self) -> bool {
        matches!(self.rules[..], [Rule { test: Test::Never, .. }])
    }

    pub fn looks_at_unevaluated(&self) -> bool {
        let last = self.rules.last().map(|rule| &rule.test);
        matches!(last, Some(Test::UnevaluatedItems(_) | Test::UnevaluatedProperties(_)))
    }
}
