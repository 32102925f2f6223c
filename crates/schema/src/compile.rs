//! Turns a schema's text into rules. All references are resolved here, and nothing is ever fetched.

use std::collections::{HashMap, HashSet, VecDeque};

use millpond_core::check::{self, cut};
use millpond_core::{Error, Result};
use referencing::{Draft, Registry, Retrieve, Uri};
use serde_json::Value;

use crate::budget::Budget;
use crate::compiler::{Compiler, Origin, Site, dangling, not_a_schema, not_json};
use crate::rules::{Compiled, Id, Subschema, Test};
use crate::tree::Tree;
use crate::{choices, keywords};

const MAX_OBJECTS: usize = 4096;
/// The size of the stack for compiling, since the libraries recurse through a schema and its
/// patterns. Only the pages that are used take memory.
const STACK_BYTES: usize = 32 << 20;
/// How many references or `allOf`s are followed to find a branch's [`Subschema::tags`].
const MOST_HOPS_TO_TAGS: usize = 4;

/// Refuses a schema that its draft does not allow, or that cannot be compiled.
pub fn check(json: &str, origin: Origin) -> Result<()> {
    stacker::grow(STACK_BYTES, || check_against_draft(parse(json)?.0, ""))?;
    compile(json, origin).map(drop)
}

pub fn compile(json: &str, origin: Origin) -> Result<Compiled> {
    stacker::grow(STACK_BYTES, || {
        let (schema, draft) = parse(json)?;
        let tree = Tree::parse(json.as_bytes()).map_err(not_json)?;
        let resource = draft.create_resource_ref(&schema);
        let base = resource.id().unwrap_or("json-schema:///");
        let mut base = referencing::uri::from_str(base).map_err(dangling)?;
        base.set_fragment(None);
        let registry = Registry::new().add(base.as_str(), resource).map_err(dangling)?;
        let registry = registry.retriever(Offline).draft(draft).skip_ignored_conditionals();
        let registry = registry.prepare().map_err(dangling)?;
        let text = schema.to_string();
        let mut compiler = Compiler {
            ids: HashMap::new(),
            waiting: VecDeque::new(),
            tree: &tree,
            exact: HashMap::new(),
            patterns: HashMap::new(),
            formats: HashMap::new(),
            has_dynamic_anchors: text.contains("$dynamicAnchor")
                || text.contains("$recursiveAnchor"),
            budget: Budget::new(origin.max_compiled_bytes()),
            origin,
        };
        compiler.pair(&schema, tree.root());
        compiler.run(Site { schema: &schema, resolver: registry.resolver(base), draft })
    })
}

fn parse(json: &str) -> Result<(Value, Draft)> {
    if json.matches('{').count() > MAX_OBJECTS {
        return Err(check::too_large(format!(
            "a schema has {MAX_OBJECTS} objects at most; split it"
        )));
    }
    let schema: Value = serde_json::from_str(json).map_err(not_json)?;
    match Draft::default().detect(&schema) {
        Draft::Unknown => Err(Error::invalid(format!(
            "the schema's `$schema` is {}, and nothing is fetched; name draft 4, 6, 7, 2019-09 or \
             2020-12, or leave it out",
            cut(&schema["$schema"].to_string())
        ))),
        draft => Ok((schema, draft)),
    }
}

/// Validates a schema against its draft's meta-schema. A part that names a draft of its own is
/// validated against that draft alone.
fn check_against_draft(mut schema: Value, pointer: &str) -> Result<()> {
    /// Collects the subschemas that name another draft. What is in a `const` or in `examples` is
    /// data, even if it looks like a schema.
    fn find_foreign(schema: &Value, draft: Draft, found: &mut HashSet<*const Value>) {
        for part in draft.subresources_of(schema) {
            if [draft, Draft::Unknown].contains(&draft.detect(part)) {
                find_foreign(part, draft, found);
            } else {
                found.insert(part);
            }
        }
    }
    fn check_parts(
        value: &mut Value,
        foreign: &HashSet<*const Value>,
        pointer: &str,
    ) -> Result<()> {
        let parts: Vec<(String, &mut Value)> = match value {
            Value::Object(fields) => fields.iter_mut().map(|(name, it)| (cut(name), it)).collect(),
            Value::Array(items) => (0..).map(|at: usize| at.to_string()).zip(items).collect(),
            _ => return Ok(()),
        };
        for (name, part) in parts.into_iter().filter(|(_, it)| it.is_object() || it.is_array()) {
            let pointer = cut(&format!("{pointer}/{name}"));
            if foreign.contains(&std::ptr::from_ref(part)) {
                check_against_draft(std::mem::replace(part, serde_json::json!({})), &pointer)?;
            } else {
                check_parts(part, foreign, &pointer)?;
            }
        }
        Ok(())
    }
    let mut foreign = HashSet::new();
    find_foreign(&schema, Draft::default().detect(&schema), &mut foreign);
    check_parts(&mut schema, &foreign, pointer)?;
    millpond_drafts::check_schema(&schema).map_err(|mistake| {
        let at = super::place(&format!("{pointer}{}", mistake.place));
        not_a_schema(&format!("at {at}: {}", cut(&mistake.complaint)))
    })
}

/// A retriever that refuses every external reference. The library's default would fetch them, if
/// another crate of the application turned that feature on.
struct Offline;

impl Retrieve for Offline {
    fn retrieve(&self, _: &Uri<String>) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        Err("it is outside the schema".into())
    }
}

impl<'r> Compiler<'r> {
    fn run(mut self, root: Site<'r>) -> Result<Compiled> {
        self.id_of(root)?;
        let mut all: Vec<Subschema> = Vec::new();
        while let Some(site) = self.waiting.pop_front() {
            all.push(keywords::read(&mut self, &site)?);
        }
        for id in 0..all.len() {
            let extended = |id: &Id| {
                all[*id].rules.iter().rev().take(8).find_map(|rule| match &rule.test {
                    Test::All(parts) => parts.last().copied(),
                    _ => None,
                })
            };
            let mut chain = std::iter::successors(Some(id), extended).take(1 + MOST_HOPS_TO_TAGS);
            if let Some(tagged) = chain.find(|id| !all[*id].tags.is_empty()) {
                all[id].tags = all[tagged].tags.clone();
            }
        }
        for id in 0..all.len() {
            for at in 0..all[id].rules.len() {
                let Some(lookup) = choices::as_lookup(&all[id].rules[at].test, &all) else {
                    continue;
                };
                if let Test::Among { values, .. } = &lookup {
                    self.spend(values.iter().map(Vec::len).sum())?;
                }
                all[id].rules[at].test = lookup;
            }
        }
        Ok(Compiled(all))
    }
}
