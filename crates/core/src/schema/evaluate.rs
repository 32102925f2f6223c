//! Applies a compiled schema to a value, and pays for every step.
//!
//! A unit of the budget is about a nanosecond of a release build, and no step keeps more than half
//! a byte for each unit. `bench/schema-costs` measures how true that is. A mismatch is a few
//! pointers until it is reported, so finding out where a body fails costs nothing extra.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use serde::de::IgnoredAny;

use super::budget::{Budget, Exhausted, search_steps};
use super::number::Number;
use super::pattern::Scratch;
use super::rules::{Compiled, Id, Rule, Subschema, Test, Type};
use super::tree::{Member, Node};

/// Subschemas inside one another. A check starts on its caller's stack, and starts again on a large one if it must.
const SHALLOW: usize = 48;
const DEEP: usize = 4096;
const STACK_BYTES_PER_LEVEL: usize = 8 << 10;
/// A verdict that cost this much is remembered, so branches that share a subschema do not multiply its work.
const WORTH_REMEMBERING: u64 = 2000;

/// A rule that a value has failed.
#[derive(Clone, Copy)]
pub struct Mismatch<'a> {
    pub rule: &'a Rule,
    pub at: &'a Node<'a>,
    /// The property that is not allowed, if that is the fault.
    pub member: Option<&'a Member<'a>>,
}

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

type Verdict<'a, T = ()> = Result<T, Stop<'a>>;

#[derive(Clone, Copy)]
struct Mode {
    /// Whether to note which children of the value have been evaluated.
    marks: bool,
    /// Whether to note a mismatch and go on. Inside a choice a mismatch is no fault, so never there.
    gathers: bool,
}

/// The first `most` mismatches, or as many as the budget finds once it has found one.
pub fn mismatches<'a>(
    schema: &'a Compiled,
    value: &'a Node<'a>,
    most: usize,
    budget: &mut Budget,
) -> Result<Vec<Mismatch<'a>>, Exhausted> {
    let run = |max_depth, budget: &mut Budget| {
        budget.spend(schema.0.len())?;
        let mut evaluation = Evaluation {
            subschemas: &schema.0,
            budget,
            depth_left: max_depth,
            entered: vec![0; schema.0.len()],
            remembered: HashMap::new(),
            evaluated: Vec::new(),
            gathered: Vec::new(),
            most,
            canonical: Vec::new(),
            scratch: Scratch::default(),
        };
        let verdict = evaluation.check(0, value, Mode { marks: false, gathers: most > 1 });
        let mut found = evaluation.gathered;
        match verdict {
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
        verdict => verdict,
    }
    .map_err(|_| Exhausted)
}

struct Evaluation<'a, 'b> {
    subschemas: &'a [Subschema],
    budget: &'b mut Budget,
    depth_left: usize,
    /// For each subschema, the address of the innermost value that it is being applied to.
    entered: Vec<usize>,
    remembered: HashMap<(Id, usize), Verdict<'a>>,
    /// The places of the children that have been evaluated. Each subschema that is under way owns those past
    /// where it began, and takes them back if it fails.
    evaluated: Vec<u32>,
    gathered: Vec<Mismatch<'a>>,
    most: usize,
    canonical: Vec<u8>,
    scratch: Scratch,
}

impl<'a> Evaluation<'a, '_> {
    fn check(&mut self, mut id: Id, value: &'a Node<'a>, mode: Mode) -> Verdict<'a> {
        self.budget.spend(20)?;
        for _ in 0..self.subschemas.len() {
            let Some(target) = self.subschemas[id].alias() else { break };
            self.budget.spend(10)?;
            id = target;
        }
        // A subschema that leads back to itself on the same value adds nothing.
        if self.entered[id] == value.address() {
            return Ok(());
        }
        let key = (id, value.address());
        if !self.remembered.is_empty() {
            self.budget.spend(30)?;
            match self.remembered.get(&key) {
                Some(Ok(())) if !mode.marks => return Ok(()),
                Some(&Err(stop)) if !mode.gathers => return Err(stop),
                _ => {}
            }
        }
        self.depth_left = self.depth_left.checked_sub(1).ok_or(Stop::TooDeep)?;
        let outer = std::mem::replace(&mut self.entered[id], value.address());
        let (before, faults) = (self.budget.left(), self.gathered.len());
        let verdict = self.apply_all(&self.subschemas[id], value, mode);
        self.entered[id] = outer;
        self.depth_left += 1;
        if before - self.budget.left() >= WORTH_REMEMBERING && self.gathered.len() == faults {
            self.budget.spend(400)?;
            self.remembered.insert(key, verdict);
        }
        verdict
    }

    fn apply_all(
        &mut self,
        subschema: &'a Subschema,
        value: &'a Node<'a>,
        mode: Mode,
    ) -> Verdict<'a> {
        let first_mark = self.evaluated.len();
        let inner = Mode { marks: mode.marks || subschema.looks_at_unevaluated(), ..mode };
        let verdict = subschema.rules.iter().try_for_each(|rule| {
            let verdict = self.apply(rule, value, inner, first_mark);
            self.gather(verdict, mode)
        });
        if verdict.is_err() || !mode.marks {
            self.evaluated.truncate(first_mark);
        }
        verdict
    }

    fn apply(
        &mut self,
        rule: &'a Rule,
        value: &'a Node<'a>,
        mode: Mode,
        first_mark: usize,
    ) -> Verdict<'a> {
        self.budget.spend(10)?;
        let passes = match (&rule.test, value) {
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
            (Test::Dependent(name, subschema), _) if value.member(name, self.budget)?.is_some() => {
                return self.check(*subschema, value, mode);
            }
            (Test::Properties { .. } | Test::PropertyNames(_), Node::Object(members)) => {
                return members.iter().enumerate().try_for_each(|(index, member)| {
                    let verdict = self.check_member(rule, value, index, member, mode);
                    self.gather(verdict, mode)
                });
            }
            (Test::Items { first, rest }, Node::Array(items)) => {
                let subschemas = first.iter().chain(rest.iter().cycle());
                let mut pairs = subschemas.zip(items).enumerate();
                return pairs
                    .try_for_each(|(at, (id, item))| self.check_child(*id, at, item, mode));
            }
            (Test::Contains { subschema, count, evaluates }, Node::Array(items)) => {
                self.contains(*subschema, count, items, mode.marks && *evaluates)?
            }
            (Test::UnevaluatedItems(subschema), Node::Array(items)) => {
                let mut rest = self.unevaluated(items.len(), first_mark)?;
                return rest.try_for_each(|at| self.check_child(*subschema, at, &items[at], mode));
            }
            (Test::UnevaluatedProperties(_), Node::Object(members)) => {
                return self.unevaluated(members.len(), first_mark)?.try_for_each(|at| {
                    let verdict = self.check_member(rule, value, at, &members[at], mode);
                    self.gather(verdict, mode)
                });
            }
            (test, _) => self.passes(test, value)?,
        };
        if passes {
            Ok(())
        } else {
            Err(Stop::Mismatch(Mismatch { rule, at: value, member: None }))
        }
    }

    /// The tests that have no subschema.
    fn passes(&mut self, test: &Test, value: &Node) -> Result<bool, Exhausted> {
        let budget = &mut *self.budget;
        Ok(match (test, value) {
            (Test::Never, _) => false,
            (Test::Type(types), _) => {
                let digits = if let Node::Number(text) = value { text.len() } else { 0 };
                budget.spend(types.len() * (4 + 2 * digits))?;
                types.iter().any(|wanted| is_of_type(value, *wanted))
            }
            (Test::Among { values, longest }, _) => {
                self.canonical.clear();
                value.write_canonical(&mut self.canonical, *longest, budget)?;
                budget.spend(search_steps(values.len()) * (10 + self.canonical.len() / 16))?;
                values.binary_search(&self.canonical).is_ok()
            }
            (Test::Bound { limit, allows }, Node::Number(text)) => {
                budget.spend(20 + 3 * (text.len() + limit.len()))?;
                allows(Number::new(text).compare(Number::new(limit)))
            }
            (Test::MultipleOf(divisor), Node::Number(text)) => {
                budget.spend(20 * (text.len() + divisor.bits()))?;
                Number::new(text).is_multiple_of(divisor)
            }
            (Test::Characters(range), Node::String(text)) => {
                budget.spend(10 + text.len() / 4)?;
                range.contains(&(text.chars().count() as u64))
            }
            (Test::ItemCount(range), Node::Array(items)) => range.contains(&(items.len() as u64)),
            (Test::PropertyCount(range), Node::Object(all)) => range.contains(&(all.len() as u64)),
            (Test::Pattern(pattern), Node::String(text)) => {
                pattern.is_match(text, &mut self.scratch, budget)?
            }
            (Test::Format { validator, cost_per_byte }, Node::String(text)) => {
                budget.spend((10 + text.len()) * cost_per_byte)?;
                validator.is_valid(&(**text).into())
            }
            (Test::JsonText, Node::String(text)) => {
                budget.spend(100 + 10 * text.len())?;
                serde_json::from_str::<IgnoredAny>(text).is_ok()
            }
            (Test::UniqueItems, Node::Array(items)) => are_unique(items, budget)?,
            (Test::Required { name, if_present }, Node::Object(_)) => match if_present {
                Some(other) if value.member(other, budget)?.is_none() => true,
                _ => value.member(name, budget)?.is_some(),
            },
            _ => true,
        })
    }

    /// If the value's type and tags leave one branch that could have been meant, the mismatch is that branch's.
    fn choose(
        &mut self,
        rule: &'a Rule,
        branches: &[Id],
        value: &'a Node<'a>,
        marks: bool,
    ) -> Verdict<'a> {
        let wants_one = matches!(rule.test, Test::One(_));
        let (mut matched, mut meant, mut blamed, mut last_lookup) = (0, 0, None, None);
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

    /// The branches of a choice mostly have the same property as their tag, so the last one is kept.
    fn fits_tags(
        &mut self,
        branch: Id,
        value: &'a Node<'a>,
        last_lookup: &mut Option<(&'a str, Option<&'a Node<'a>>)>,
    ) -> Result<bool, Exhausted> {
        for tag in &*self.subschemas[branch].tags {
            self.budget.spend(15 + (tag.name.len() + tag.value.len()) / 16)?;
            let found = match *last_lookup {
                Some((name, found)) if name == tag.name => found,
                _ => last_lookup.insert((&tag.name, value.member(&tag.name, self.budget)?)).1,
            };
            if found.is_some_and(|it| !matches!(it, Node::String(text) if *text == tag.value)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Applies a subschema that the value is free to fail.
    fn attempt(
        &mut self,
        id: Id,
        value: &'a Node<'a>,
        marks: bool,
    ) -> Verdict<'a, Option<Mismatch<'a>>> {
        match self.check(id, value, Mode { marks, gathers: false }) {
            Err(Stop::Mismatch(mismatch)) => Ok(Some(mismatch)),
            verdict => verdict.map(|()| None),
        }
    }

    fn check_member(
        &mut self,
        rule: &'a Rule,
        object: &'a Node<'a>,
        index: usize,
        member: &'a Member<'a>,
        mode: Mode,
    ) -> Verdict<'a> {
        let unwanted = Err(Stop::Mismatch(Mismatch { rule, at: object, member: Some(member) }));
        // The members of a large object miss the processor's cache on each walk.
        self.budget.spend(25)?;
        let rest = match &rule.test {
            Test::PropertyNames(names) => {
                return self.attempt(*names, &member.key, false)?.map_or(Ok(()), |_| unwanted);
            }
            Test::Properties { named, patterns, rest } => {
                let name = member.name();
                self.budget.spend(5 + search_steps(named.len()) * (10 + name.len() / 16))?;
                let mut is_known = false;
                if let Ok(at) = named.binary_search_by(|(other, _)| other.as_str().cmp(name)) {
                    is_known = true;
                    self.check_child(named[at].1, index, &member.value, mode)?;
                }
                for (pattern, subschema) in patterns {
                    if pattern.is_match(name, &mut self.scratch, self.budget)? {
                        is_known = true;
                        self.check_child(*subschema, index, &member.value, mode)?;
                    }
                }
                rest.filter(|_| !is_known)
            }
            Test::UnevaluatedProperties(subschema) => Some(*subschema),
            _ => None,
        };
        match rest {
            Some(rest) if self.subschemas[rest].is_false() => unwanted,
            Some(rest) => self.check_child(rest, index, &member.value, mode),
            None => Ok(()),
        }
    }

    fn check_child(
        &mut self,
        id: Id,
        index: usize,
        child: &'a Node<'a>,
        mode: Mode,
    ) -> Verdict<'a> {
        if mode.marks {
            self.evaluated.push(index as u32);
        }
        self.check(id, child, Mode { marks: false, ..mode })
    }

    fn contains(
        &mut self,
        subschema: Id,
        count: &RangeInclusive<u64>,
        items: &'a [Node<'a>],
        marks: bool,
    ) -> Verdict<'a, bool> {
        let mut found = 0;
        for (index, item) in items.iter().enumerate() {
            if !marks && found >= *count.start() && *count.end() == u64::MAX {
                break;
            }
            if self.attempt(subschema, item, false)?.is_none() {
                found += 1;
                self.evaluated.extend(marks.then_some(index as u32));
            }
        }
        Ok(count.contains(&found))
    }

    /// The places among `count` children that have not been marked since `first_mark`.
    fn unevaluated(
        &mut self,
        count: usize,
        first_mark: usize,
    ) -> Result<impl Iterator<Item = usize> + use<>, Exhausted> {
        let marks = &self.evaluated[first_mark..];
        self.budget.spend(40 + 2 * (count + marks.len()))?;
        let mut is_evaluated = vec![false; count];
        for index in marks {
            is_evaluated[*index as usize] = true;
        }
        Ok((0..count).filter(move |index| !is_evaluated[*index]))
    }

    fn gather(&mut self, verdict: Verdict<'a>, mode: Mode) -> Verdict<'a> {
        match verdict {
            Err(Stop::Mismatch(found)) if mode.gathers && self.gathered.len() + 1 < self.most => {
                self.gathered.push(found);
                Ok(())
            }
            _ => verdict,
        }
    }
}

fn is_of_type(value: &Node, wanted: Type) -> bool {
    match (value, wanted) {
        (Node::Number(text), Type::Integer | Type::WrittenInteger) => {
            !text.bytes().any(|byte| matches!(byte, b'.' | b'e' | b'E'))
                || wanted == Type::Integer && Number::new(text).is_integer()
        }
        (Node::Null, Type::Null)
        | (Node::Bool(_), Type::Boolean)
        | (Node::Number(_), Type::Number)
        | (Node::String(_), Type::String)
        | (Node::Array(_), Type::Array)
        | (Node::Object(_), Type::Object) => true,
        _ => false,
    }
}

fn are_unique(items: &[Node], budget: &mut Budget) -> Result<bool, Exhausted> {
    budget.spend(100 + 120 * items.len())?;
    let (mut all, mut bounds) = (Vec::new(), vec![0]);
    for item in items {
        item.write_canonical(&mut all, usize::MAX, budget)?;
        bounds.push(all.len());
    }
    let mut seen = HashSet::with_capacity(items.len());
    Ok(bounds.windows(2).all(|bounds| seen.insert(&all[bounds[0]..bounds[1]])))
}
