//! Applies a compiled schema to a value, and charges every step to a budget.
//!
//! A unit of the budget is about a nanosecond in a release build, and no step keeps more than half
//! a byte of memory for each unit. `bench/schema-costs` measures both. A mismatch is only a few
//! pointers until it is reported, so finding where a body fails costs nothing extra.

use std::ops::RangeInclusive;

use crate::assertions::{self, Buffers};
use crate::budget::{Budget, Exhausted, search_steps};
use crate::marks::Marks;
use crate::mismatch::Mismatch;
use crate::names::Name;
use crate::remembered::Remembered;
use crate::rules::{Compiled, Id, Rule, Subschema, Test};
use crate::tree::{Member, Node, Tree};

/// How deeply subschemas may nest on the caller's stack. A check that goes deeper starts again on a
/// large stack, where the limit is [`DEEP`].
const SHALLOW: usize = 48;
const DEEP: usize = 4096;
const STACK_BYTES_PER_LEVEL: usize = 8 << 10;
/// The result of applying a subschema to a value is cached if it cost at least this many units.
const WORTH_REMEMBERING: u64 = 2000;

/// Why applying a subschema ended without a pass.
#[derive(Clone, Copy)]
enum Stop<'a> {
    Mismatch(Mismatch<'a>),
    Exhausted,
    TooDeep,
}

impl From<Exhausted> for Stop<'_> {
    fn from(_: Exhausted) -> Self {
        Self::Exhausted
    }
}

type CheckResult<'a, T = ()> = Result<T, Stop<'a>>;

#[derive(Clone, Copy)]
struct Mode {
    /// Whether to record which children of the value have been evaluated.
    marks: bool,
    /// Whether to record a mismatch and keep checking for more. It is false inside a choice such as
    /// `anyOf`, where a branch may fail without the body being at fault.
    gathers: bool,
}

/// Returns the first `most` mismatches. If the budget runs out after one has been found, it returns
/// those found so far.
pub fn mismatches<'a>(
    schema: &'a Compiled,
    tree: &'a Tree,
    most: usize,
    budget: &mut Budget,
) -> Result<Vec<Mismatch<'a>>, Exhausted> {
    let run = |max_depth, budget: &mut Budget| {
        budget.spend(schema.0.len())?;
        let mut evaluation = Evaluation {
            subschemas: &schema.0,
            tree,
            budget,
            depth_left: max_depth,
            entered: vec![0; schema.0.len()],
            remembered: Remembered::default(),
            evaluated: Marks::default(),
            gathered: Vec::new(),
            most,
            buffers: Buffers::default(),
        };
        let result = evaluation.check(0, tree.root(), Mode { marks: false, gathers: most > 1 });
        let mut found = evaluation.gathered;
        match result {
            Err(Stop::Mismatch(last)) => found.push(last),
            Err(stop) if found.is_empty() => return Err(stop),
            _ => {}
        }
        Ok(found)
    };
    let small = SHALLOW * STACK_BYTES_PER_LEVEL;
    match stacker::maybe_grow(small, 2 * small, || run(SHALLOW, budget)) {
        Err(Stop::TooDeep) => {
            budget.spend(30_000)?;
            stacker::grow(DEEP * STACK_BYTES_PER_LEVEL, || run(DEEP, budget))
        }
        result => result,
    }
    .map_err(|_| Exhausted)
}

struct Evaluation<'a, 'b> {
    subschemas: &'a [Subschema],
    tree: &'a Tree<'a>,
    budget: &'b mut Budget,
    depth_left: usize,
    /// For each subschema, the address of the innermost value that it is being applied to.
    entered: Vec<usize>,
    remembered: Remembered<'a>,
    evaluated: Marks,
    gathered: Vec<Mismatch<'a>>,
    most: usize,
    buffers: Buffers,
}

impl<'a> Evaluation<'a, '_> {
    fn check(&mut self, mut id: Id, value: &'a Node, mode: Mode) -> CheckResult<'a> {
        self.budget.spend(20)?;
        for _ in 0..self.subschemas.len() {
            let Some(target) = self.subschemas[id].alias() else { break };
            self.budget.spend(10)?;
            id = target;
        }
        // This subschema is already being applied to this value, so a reference has looped. Count
        // it as a pass, since the outer application checks the same rules.
        if self.entered[id] == value.address() {
            return Ok(());
        }
        let key = (id as u32, self.tree.place(value));
        if !self.remembered.is_empty() {
            self.budget.spend(30)?;
            match self.remembered.get(key) {
                Some(Ok(())) if !mode.marks => return Ok(()),
                Some(Err(mismatch)) if !mode.gathers => return Err(Stop::Mismatch(mismatch)),
                _ => {}
            }
        }
        self.depth_left = self.depth_left.checked_sub(1).ok_or(Stop::TooDeep)?;
        let outer = std::mem::replace(&mut self.entered[id], value.address());
        let before = self.budget.left();
        let faults = self.gathered.len();
        let result = self.apply_all(&self.subschemas[id], value, mode);
        self.entered[id] = outer;
        self.depth_left += 1;
        if before - self.budget.left() >= WORTH_REMEMBERING && self.gathered.len() == faults {
            self.budget.spend(400)?;
            match result {
                Ok(()) => self.remembered.note_pass(key),
                Err(Stop::Mismatch(mismatch)) => self.remembered.note_mismatch(key, mismatch),
                Err(Stop::Exhausted | Stop::TooDeep) => {}
            }
        }
        result
    }

    fn apply_all(
        &mut self,
        subschema: &'a Subschema,
        value: &'a Node,
        mode: Mode,
    ) -> CheckResult<'a> {
        let outer = self.evaluated.begin();
        let inner = Mode { marks: mode.marks || subschema.looks_at_unevaluated(), ..mode };
        let result = subschema.rules.iter().try_for_each(|rule| {
            let result = self.apply(rule, value, inner);
            self.gather(result, mode)
        });
        self.evaluated.end(outer, result.is_ok() && mode.marks);
        result
    }

    fn apply(&mut self, rule: &'a Rule, value: &'a Node, mode: Mode) -> CheckResult<'a> {
        self.budget.spend(10)?;
        let passes = match (&rule.test, *value) {
            (Test::All(parts), _) => {
                return parts.iter().try_for_each(|part| self.check(*part, value, mode));
            }
            (Test::Any(branches) | Test::One(branches), _) => {
                return self.choose(rule, branches, value, mode.marks);
            }
            (Test::Not(subschema), _) => self.attempt(*subschema, value, false)?.is_some(),
            (Test::If { condition, then, otherwise }, _) => {
                let holds = self.attempt(*condition, value, mode.marks)?.is_none();
                let branch = if holds { then } else { otherwise };
                return branch.map_or(Ok(()), |branch| self.check(branch, value, mode));
            }
            (Test::Dependent(name, subschema), _)
                if self.tree.property(value, name, self.budget)?.is_some() =>
            {
                return self.check(*subschema, value, mode);
            }
            (Test::Properties { .. } | Test::PropertyNames(_), Node::Object(span)) => {
                return self.tree.members(span).iter().enumerate().try_for_each(
                    |(index, member)| {
                        let result = self.check_member(rule, value, index, member, mode);
                        self.gather(result, mode)
                    },
                );
            }
            (Test::Items { first, rest }, Node::Array(span)) => {
                let subschemas = first.iter().chain(rest.iter().cycle());
                let mut pairs = subschemas.zip(self.tree.items(span)).enumerate();
                return pairs
                    .try_for_each(|(at, (id, item))| self.check_child(*id, at, item, mode));
            }
            (Test::Contains { subschema, count, evaluates }, Node::Array(span)) => {
                self.contains(*subschema, count, self.tree.items(span), mode.marks && *evaluates)?
            }
            (Test::UnevaluatedItems(subschema), Node::Array(span)) => {
                let items = self.tree.items(span);
                let mut rest = self.evaluated.unmarked(items.len(), self.budget)?;
                return rest.try_for_each(|at| self.check_child(*subschema, at, &items[at], mode));
            }
            (Test::UnevaluatedProperties(_), Node::Object(span)) => {
                let members = self.tree.members(span);
                return self.evaluated.unmarked(members.len(), self.budget)?.try_for_each(|at| {
                    let result = self.check_member(rule, value, at, &members[at], mode);
                    self.gather(result, mode)
                });
            }
            (test, _) => {
                assertions::passes(test, self.tree, value, &mut self.buffers, self.budget)?
            }
        };
        if passes {
            Ok(())
        } else {
            Err(Stop::Mismatch(Mismatch { rule, at: value, member: None }))
        }
    }

    /// Applies an `anyOf` or a `oneOf`. If no branch matches, and the value's type and tags
    /// (properties that a branch fixes to one string) rule out all but one, it returns that
    /// branch's mismatch, which says more than that none matched.
    fn choose(
        &mut self,
        rule: &'a Rule,
        branches: &[Id],
        value: &'a Node,
        marks: bool,
    ) -> CheckResult<'a> {
        let wants_one = matches!(rule.test, Test::One(_));
        let mut matched = 0;
        let mut meant = 0;
        let mut blamed = None;
        let mut last_lookup = None;
        for &branch in branches {
            if !self.fits_tags(branch, value, &mut last_lookup)? {
                continue;
            }
            match self.attempt(branch, value, marks)? {
                None => matched += 1,
                Some(Mismatch { rule, at, .. })
                    if at.address() == value.address()
                        && matches!(rule.test, Test::Type(_) | Test::Among { .. }) => {}
                mismatch => {
                    meant += 1;
                    blamed = mismatch;
                }
            }
            if matched > 1 && wants_one || matched > 0 && !wants_one && !marks {
                break;
            }
        }
        if matched == 1 || matched > 1 && !wants_one {
            return Ok(());
        }
        let blamed = blamed.filter(|_| matched == 0 && meant == 1);
        Err(Stop::Mismatch(blamed.unwrap_or(Mismatch { rule, at: value, member: None })))
    }

    /// Returns whether `value` agrees with each tag of `branch`: a property that the branch fixes
    /// to one string. Branches mostly fix the same property, so `last_lookup` caches the last
    /// look-up.
    fn fits_tags(
        &mut self,
        branch: Id,
        value: &'a Node,
        last_lookup: &mut Option<(&'a Name, Option<&'a Node>)>,
    ) -> Result<bool, Exhausted> {
        for tag in &*self.subschemas[branch].tags {
            self.budget.spend(15 + (tag.name.text.len() + tag.value.len()) / 16)?;
            let found = match *last_lookup {
                Some((name, found)) if *name == tag.name => found,
                _ => {
                    let found = self.tree.property(value, &tag.name, self.budget)?;
                    last_lookup.insert((&tag.name, found)).1
                }
            };
            let fits =
                |it: &Node| matches!(*it, Node::String(span) if self.tree.text(span) == tag.value);
            if !found.is_none_or(fits) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Applies a subschema that the value is allowed to fail, and returns the mismatch, if any.
    fn attempt(
        &mut self,
        id: Id,
        value: &'a Node,
        marks: bool,
    ) -> CheckResult<'a, Option<Mismatch<'a>>> {
        match self.check(id, value, Mode { marks, gathers: false }) {
            Err(Stop::Mismatch(mismatch)) => Ok(Some(mismatch)),
            result => result.map(|()| None),
        }
    }

    fn check_member(
        &mut self,
        rule: &'a Rule,
        object: &'a Node,
        index: usize,
        member: &'a Member,
        mode: Mode,
    ) -> CheckResult<'a> {
        let [name, value] = member;
        let unwanted = Err(Stop::Mismatch(Mismatch { rule, at: object, member: Some(member) }));
        self.budget.spend(25)?;
        let rest = match &rule.test {
            Test::PropertyNames(names) => {
                return self.attempt(*names, name, false)?.map_or(Ok(()), |_| unwanted);
            }
            Test::Properties { named, patterns, rest } => {
                let name = self.tree.name(member);
                self.budget.spend(5 + search_steps(named.len()) * (10 + name.len() / 16))?;
                let mut is_known = false;
                if let Ok(at) = named.binary_search_by(|(other, _)| other.as_str().cmp(name)) {
                    is_known = true;
                    self.check_child(named[at].1, index, value, mode)?;
                }
                for (pattern, subschema) in patterns {
                    if pattern.is_match(name, &mut self.buffers.patterns, self.budget)? {
                        is_known = true;
                        self.check_child(*subschema, index, value, mode)?;
                    }
                }
                rest.filter(|_| !is_known)
            }
            Test::UnevaluatedProperties(subschema) => Some(*subschema),
            _ => None,
        };
        match rest {
            Some(rest) if self.subschemas[rest].is_false() => unwanted,
            Some(rest) => self.check_child(rest, index, value, mode),
            None => Ok(()),
        }
    }

    fn check_child(
        &mut self,
        id: Id,
        index: usize,
        child: &'a Node,
        mode: Mode,
    ) -> CheckResult<'a> {
        if mode.marks {
            self.evaluated.mark(index, self.budget)?;
        }
        self.check(id, child, Mode { marks: false, ..mode })
    }

    fn contains(
        &mut self,
        subschema: Id,
        count: &RangeInclusive<u64>,
        items: &'a [Node],
        marks: bool,
    ) -> CheckResult<'a, bool> {
        let mut found = 0;
        for (index, item) in items.iter().enumerate() {
            if !marks && found >= *count.start() && *count.end() == u64::MAX {
                break;
            }
            if self.attempt(subschema, item, false)?.is_none() {
                found += 1;
                if marks {
                    self.evaluated.mark(index, self.budget)?;
                }
            }
        }
        Ok(count.contains(&found))
    }

    /// Records a mismatch and returns `Ok`, if `mode` gathers mismatches and more are wanted after
    /// this one.
    fn gather(&mut self, result: CheckResult<'a>, mode: Mode) -> CheckResult<'a> {
        match result {
            Err(Stop::Mismatch(found)) if mode.gathers && self.gathered.len() + 1 < self.most => {
                self.gathered.push(found);
                Ok(())
            }
            _ => result,
        }
    }
}
