//! Checks bodies against a schema, each within a budget of work.

use std::sync::OnceLock;

use millpond_core::check::quote;
use millpond_core::internal::*;
use millpond_core::text::bytes_without_bom;
use millpond_core::{Commit, Error, ErrorCode, Result, Schema, Timestamp};

use crate::budget::{Budget, Exhausted};
use crate::compile::compile;
use crate::compiler::Origin;
use crate::evaluate::mismatches;
use crate::mismatch::Mismatch;
use crate::rules::Compiled;
use crate::tree::{Step, Tree};
use crate::{place, unusable};

/// The budget of one body, in the units of [`super::evaluate`]. Each MiB of the body adds as much
/// again.
const WORK: u64 = 48 << 20;
const WORK_PER_BYTE: u64 = WORK >> 20;
/// The bodies of one call share this many times [`WORK`], plus what their sizes add.
const COSTLY_BODIES_PER_CALL: u64 = 16;
/// The most work for a check on a thread that serves other calls: about half a millisecond.
const QUICK_WORK: u64 = 500_000;
/// The most bytes of bodies that are checked on a thread that serves other calls.
const QUICK_BYTES: usize = 32 << 10;

/// One way in which a value fails a schema. The value is left out, since errors reach logs and
/// bodies must not.
pub struct Violation {
    /// A JSON pointer to the value that fails.
    pub place: String,
    /// The keyword that the value fails, such as `required`. It is empty if the body is not JSON.
    pub keyword: String,
    pub complaint: String,
}

/// A registered schema, which is compiled on first use so that opening a broker stays quick.
pub struct Validator {
    pub schema: Schema,
    compiled: OnceLock<Result<Compiled>>,
}

/// The budget of work that is left for checking the bodies of one call.
#[derive(Clone, Copy)]
pub struct Allowance {
    left: u64,
    /// The work that each byte of a body adds to `left`.
    per_byte: u64,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { left: COSTLY_BODIES_PER_CALL * WORK, per_byte: WORK_PER_BYTE }
    }
}

impl Validator {
    pub fn new(name: &str, version: u32, created_at: Timestamp, json: &str) -> Self {
        let schema =
            SchemaFields { name: name.into(), version, created_at, schema: json.into() }.build();
        Self { schema, compiled: OnceLock::new() }
    }

    /// Checks one body. It can take long, so it needs a thread that may block.
    pub fn check_body(&self, body: &[u8]) -> Result<()> {
        self.check_within(body, &mut Allowance::default())
    }

    /// Checks each body of `commit` against the schema that `schema_of` gives for its queue.
    pub(crate) fn check_all<'a>(
        commit: &Commit,
        schema_of: impl Fn(&str) -> Option<&'a Self>,
    ) -> Result<()> {
        Self::check_each(commit, schema_of, Allowance::default())
    }

    /// Checks as [`Self::check_all`] does, but returns `None` if that would take more than a
    /// moment.
    pub(crate) fn check_all_quickly<'a>(
        commit: &Commit,
        schema_of: impl Fn(&str) -> Option<&'a Self>,
    ) -> Option<Result<()>> {
        let mut schemas = commit.parts().sends.iter().filter_map(|(queue, _)| schema_of(queue));
        if commit.body_bytes() > QUICK_BYTES || schemas.any(|it| it.compiled.get().is_none()) {
            return None;
        }
        match Self::check_each(commit, schema_of, Allowance { left: QUICK_WORK, per_byte: 0 }) {
            Err(error) if error.code() == ErrorCode::TooComplex => None,
            result => Some(result),
        }
    }

    fn check_each<'a>(
        commit: &Commit,
        schema_of: impl Fn(&str) -> Option<&'a Self>,
        mut allowance: Allowance,
    ) -> Result<()> {
        let count = commit.messages().count();
        let all =
            commit.parts().sends.iter().flat_map(|(to, run)| run.iter().map(move |new| (to, new)));
        for (index, (queue, new)) in all.enumerate() {
            if let Some(validator) = schema_of(queue) {
                let result = validator.check_within(&new.parts().body, &mut allowance);
                result.map_err(|error| error.at(index, count))?;
            }
        }
        Ok(())
    }

    fn check_within(&self, body: &[u8], allowance: &mut Allowance) -> Result<()> {
        let described = match self.violations(body, 1, allowance)?.pop() {
            None => return Ok(()),
            Some(violation) if violation.keyword.is_empty() => violation.complaint,
            Some(violation) => format!("at {}, {}", place(&violation.place), violation.complaint),
        };
        let Schema { name, version, .. } = &self.schema;
        let message = format!("the body does not match the schema {name}@{version}: {described}");
        Err(Error::new(ErrorCode::SchemaMismatch, message))
    }

    /// Returns the first `most` ways in which `body` fails the schema.
    pub fn violations(
        &self,
        body: &[u8],
        most: usize,
        allowance: &mut Allowance,
    ) -> Result<Vec<Violation>> {
        let compiled = self.compiled.get_or_init(|| compile(&self.schema.schema, Origin::Stored));
        let compiled = compiled.as_ref().map_err(|error| unusable(&self.schema, error))?;
        let tree = match Tree::parse(bytes_without_bom(body)) {
            Ok(tree) => tree,
            Err(cause) => {
                let complaint = format!("it is not JSON ({cause})");
                return Ok(vec![Violation {
                    place: String::new(),
                    keyword: String::new(),
                    complaint,
                }]);
            }
        };
        let own = WORK + WORK_PER_BYTE * body.len() as u64;
        allowance.left += allowance.per_byte * body.len() as u64;
        let granted = own.min(allowance.left);
        let mut budget = Budget::new(granted);
        let found = mismatches(compiled, &tree, most, &mut budget);
        allowance.left -= granted - budget.left();
        found
            .map(|found| describe(&tree, &found))
            .map_err(|Exhausted| self.too_complex(granted < own))
    }

    fn too_complex(&self, is_call_budget: bool) -> Error {
        let Schema { name, version, .. } = &self.schema;
        let (what, fix) = if is_call_budget {
            ("this call's bodies", "split the batch")
        } else {
            (
                "the body",
                "send a smaller or flatter one, or simplify the schema's choices and patterns",
            )
        };
        let message = format!(
            "checking {what} against the schema {name}@{version} takes too much work; {fix}"
        );
        Error::new(ErrorCode::TooComplex, message)
    }
}

/// Turns mismatches into violations. One walk through the body finds the JSON pointers of them all.
fn describe(tree: &Tree, found: &[Mismatch]) -> Vec<Violation> {
    let violation = |Mismatch { rule, member, .. }: &Mismatch| Violation {
        place: String::new(),
        keyword: rule.keyword.into(),
        complaint: match member {
            Some(member) => format!("{} ({})", rule.complaint, quote(tree.name(member))),
            None => rule.complaint.clone(),
        },
    };
    let mut violations: Vec<_> = found.iter().map(violation).collect();
    let mut wanted: Vec<_> = found.iter().map(|it| it.at.address()).zip(0..).collect();
    wanted.sort();
    if !wanted.is_empty() {
        tree.walk(tree.root(), &mut Vec::new(), &mut |node, path| {
            let first = wanted.partition_point(|(address, _)| *address < node.address());
            for (_, index) in wanted[first..].iter().take_while(|it| it.0 == node.address()) {
                violations[*index].place = pointer(path);
            }
        });
    }
    violations
}

/// Returns the JSON pointer for `path`. Very long names are cut, since each violation has its own
/// copy.
fn pointer(path: &[Step]) -> String {
    const MOST_NAME_BYTES: usize = 256;
    let segment = |step: &Step| match *step {
        Step::Index(index) => format!("/{index}"),
        Step::Name(name) => {
            let name = &name[..name.floor_char_boundary(MOST_NAME_BYTES)];
            format!("/{}", name.replace('~', "~0").replace('/', "~1"))
        }
    };
    path.iter().map(segment).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check(schema: Value, body: &str) -> Result<()> {
        Validator::new("s", 1, Timestamp::default(), &schema.to_string())
            .check_body(body.as_bytes())
    }

    fn nested(inside: &str) -> String {
        format!("{}{inside}{}", "[".repeat(120), "]".repeat(120))
    }

    /// Recursing once for each `$ref` at each level of the body would overflow a thread's stack.
    #[test]
    fn the_longest_chain_of_references_checks_the_deepest_body() {
        let link = |to: usize| json!({"$ref": format!("#/$defs/{to}")});
        for (links, wraps) in [(2000, true), (4000, false)] {
            let wrap = |link| if wraps { json!({"allOf": [link]}) } else { link };
            let mut defs: serde_json::Map<_, _> =
                (0..links).map(|at| (at.to_string(), wrap(link(at + 1)))).collect();
            defs.insert(links.to_string(), json!({"type": "array", "items": link(0)}));
            let schema = json!({"$defs": defs, "$ref": "#/$defs/0"});
            assert_eq!(check(schema.clone(), &nested("")), Ok(()));
            assert_eq!(
                check(schema, "[[[[[[[[1]]]]]]]]").unwrap_err().code(),
                ErrorCode::SchemaMismatch
            );
        }
    }

    #[test]
    fn a_deep_body_that_fails_a_recursive_choice_is_refused_quickly() {
        let branch = |most| json!({"type": "array", "items": {"$ref": "#"}, "maxItems": most});
        let refusal = check(json!({"anyOf": [branch(2), branch(5)]}), &nested("1")).unwrap_err();
        assert!(refusal.to_string().contains("none of the schemas in `anyOf`"), "{refusal}");
    }
}
