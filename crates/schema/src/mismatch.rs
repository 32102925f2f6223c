//! A place where a body fails its schema.

use std::ptr::from_ref;

use crate::rules::Rule;
use crate::tree::{Member, Node};

/// A rule that a value has failed.
#[derive(Clone, Copy)]
pub struct Mismatch<'a> {
    pub rule: &'a Rule,
    pub at: &'a Node,
    /// The property that is not allowed, if that is the fault.
    pub member: Option<&'a Member>,
}

impl Mismatch<'_> {
    /// Returns whether two mismatches are about the very same rule and place.
    pub fn is(&self, other: &Self) -> bool {
        let addresses = |it: &Self| (from_ref(it.rule), it.at.address(), it.member.map(from_ref));
        addresses(self) == addresses(other)
    }
}
