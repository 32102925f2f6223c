//! A compiled schema: the same few tests, whichever draft it was written in.

use std::cmp::Ordering;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::names::Name;
use super::number::Divisor;
use super::pattern::Pattern;

/// A subschema's place in its [`Compiled`].
pub type Id = usize;

/// The first subschema is the root.
pub struct Compiled(pub Vec<Subschema>);

#[derive(Default)]
pub struct Subschema {
    /// The cheap ones come first, and those for what is unevaluated last.
    pub rules: Vec<Rule>,
    /// Properties that have to be a certain string if they are there. A choice passes over a branch
    /// whose tags do not fit, and never blames it.
    pub tags: Arc<[Tag]>,
}

pub struct Tag {
    pub name: Name,
    pub value: String,
}

pub struct Rule {
    pub test: Test,
    pub keyword: &'static str,
    /// What to say of a value that fails the test itself, and not a subschema of it.
    pub complaint: String,
}

/// A test of one kind of value lets all other kinds pass.
pub enum Test {
    Never,
    Type(Vec<Type>),
    /// The canonical forms of `enum` or `const`, in order.
    Among {
        values: Vec<Vec<u8>>,
        longest: usize,
    },
    /// A number compares with `limit` in a way that is allowed.
    Bound {
        limit: String,
        allows: fn(Ordering) -> bool,
    },
    MultipleOf(Divisor),
    Characters(RangeInclusive<u64>),
    ItemCount(RangeInclusive<u64>),
    PropertyCount(RangeInclusive<u64>),
    Pattern(Arc<Pattern>),
    /// A format or an encoding, which the library knows. Each takes time in proportion to its string.
    Format {
        validator: Arc<jsonschema::Validator>,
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
        /// In the order of their names.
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
    /// The subschema that this one only refers to.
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
