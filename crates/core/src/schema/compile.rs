//! Turns a schema's text into rules. All references are resolved here, and nothing is ever fetched.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use jsonschema::{Draft, Registry, Retrieve, Uri};
use referencing::{Resolved, Resolver};
use serde_json::Value;

use super::budget::{Budget, Exhausted};
use super::pattern::{BadPattern, Pattern};
use super::rules::{Compiled, Id, Subschema, Test};
use super::tree::{Node, Tree};
use super::{canonical, choices, keywords};
use crate::check::{self, cut, quote};
use crate::{Error, ErrorCode, Result};

const MAX_OBJECTS: usize = 4096;
/// The memory that each use of a subschema is charged to the budget of compiling.
const SUBSCHEMA_BYTES: usize = 256;
/// The size of the stack for compiling, since the libraries recurse through a schema and its
/// patterns. Only the pages that are used take memory.
const STACK_BYTES: usize = 32 << 20;
/// How many references or `allOf`s are followed to find a branch's [`Subschema::tags`].
const MOST_HOPS_TO_TAGS: usize = 4;

/// Whether a schema is being registered or was stored earlier. A stored schema has to go on
/// working, so its limits are looser.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    New,
    Stored,
}

impl Origin {
    /// Returns the budget for compiling, in bytes of memory. The time that compiling takes is in
    /// proportion to them.
    fn max_compiled_bytes(self) -> u64 {
        match self {
            Self::New => 64 << 20,
            Self::Stored => 1 << 30,
        }
    }
}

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
        let mut base = jsonschema::uri::from_str(base).map_err(dangling)?;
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
    jsonschema::meta::validate(&schema).map_err(|error| {
        let at = super::place(&format!("{pointer}{}", error.instance_path()));
        not_a_schema(&format!("at {at}: {}", cut(&error.to_string())))
    })
}

/// A subschema as it is written, and what its references are relative to.
pub struct Site<'r> {
    pub schema: &'r Value,
    pub resolver: Resolver<'r>,
    pub draft: Draft,
}

pub struct Compiler<'r> {
    /// The id of each subschema seen so far. The key is its address, and the enclosing resources
    /// that decide where a dynamic reference leads.
    ids: HashMap<(*const Value, Vec<String>), Id>,
    /// The subschemas that have an id but no rules yet, in the order of their ids.
    waiting: VecDeque<Site<'r>>,
    /// A second parse of the schema, which keeps its numbers exactly as they are written.
    tree: &'r Tree<'r>,
    /// The node in `tree` of each of the schema's values.
    exact: HashMap<*const Value, &'r Node>,
    patterns: HashMap<&'r str, Arc<Pattern>>,
    formats: HashMap<(Draft, String), Arc<jsonschema::Validator>>,
    has_dynamic_anchors: bool,
    budget: Budget,
    pub origin: Origin,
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

    /// Returns the id of a subschema that is written inside `parent`.
    pub fn child(&mut self, parent: &Site<'r>, schema: &'r Value) -> Result<Id> {
        let draft = parent.draft.detect(schema);
        let resolver = parent.resolver.descend_into(draft.create_resource_ref(schema));
        self.id_of(Site { schema, resolver: resolver.map_err(dangling)?, draft })
    }

    /// Returns the id of the subschema that a reference leads to.
    pub fn target(&mut self, found: Result<Resolved<'r>, referencing::Error>) -> Result<Id> {
        let (schema, resolver, draft) = found.map_err(dangling)?.into_inner();
        self.id_of(Site { schema, resolver, draft })
    }

    fn id_of(&mut self, site: Site<'r>) -> Result<Id> {
        let base = site.resolver.base_uri();
        let scope = site.resolver.dynamic_scope();
        let around: Vec<_> =
            std::iter::once(base.as_str()).chain(scope.iter().map(Uri::as_str)).collect();
        self.spend(SUBSCHEMA_BYTES + base.as_str().len() + around.len())?;
        // A dynamic reference leads to the outermost resource that has its anchor. The drafts'
        // meta-schemas all have the same anchor, so only the first of them counts.
        let mut deciding = Vec::<String>::new();
        let mut has_draft = false;
        for uri in around.into_iter().rev() {
            let is_draft = uri.starts_with("https://json-schema.org/");
            if self.has_dynamic_anchors && !is_draft || is_draft && !has_draft {
                self.spend((1 + deciding.len()) * (8 + uri.len()))?;
                if !deciding.iter().any(|known| known == uri) {
                    deciding.push(uri.into());
                }
            }
            has_draft |= is_draft;
        }
        let next = self.ids.len();
        let id = *self.ids.entry((site.schema, deciding)).or_insert(next);
        if id == next {
            self.waiting.push_back(site);
        }
        Ok(id)
    }

    /// Records in `exact` the node for `value`, and for each value inside it.
    fn pair(&mut self, value: &Value, node: &'r Node) {
        self.exact.insert(value, node);
        match (value, *node) {
            (Value::Array(values), Node::Array(span)) => {
                for (value, node) in values.iter().zip(self.tree.items(span)) {
                    self.pair(value, node);
                }
            }
            (Value::Object(values), Node::Object(span)) => {
                for member @ [_, node] in self.tree.members(span) {
                    if let Some(value) = values.get(self.tree.name(member)) {
                        self.pair(value, node);
                    }
                }
            }
            _ => {}
        }
    }

    /// Returns a number exactly as the schema writes it. Any other value is returned as JSON.
    pub fn written(&self, number: &Value) -> String {
        match self.exact.get(&std::ptr::from_ref(number)) {
            Some(Node::Number(span)) => self.tree.text(*span).into(),
            _ => number.to_string(),
        }
    }

    pub fn canonical(&mut self, value: &Value) -> Result<Vec<u8>> {
        let canonical = match self.exact.get(&std::ptr::from_ref(value)) {
            Some(node) => canonical::of(self.tree, node),
            // A value that is not in the tree comes from a draft's meta-schema.
            None => canonical::of_json(&value.to_string()).map_err(not_json)?,
        };
        self.spend(32 + canonical.len()).map(|()| canonical)
    }

    pub fn pattern(&mut self, source: &'r str) -> Result<Arc<Pattern>> {
        self.spend(source.len())?;
        if !self.patterns.contains_key(source) {
            let pattern = Pattern::new(source, &mut self.budget).map_err(|bad| match bad {
                BadPattern::TooLarge => too_complex(self.origin),
                BadPattern::Malformed => Error::invalid(format!(
                    "the schema's pattern {} is malformed, or has a back-reference",
                    quote(source)
                )),
            })?;
            self.patterns.insert(source, pattern.into());
        }
        Ok(self.patterns[source].clone())
    }

    /// Returns the `jsonschema` library's validator for a schema that has only a format or an
    /// encoding.
    pub fn format(&mut self, draft: Draft, schema: &Value) -> Result<Arc<jsonschema::Validator>> {
        let key = (draft, schema.to_string());
        if !self.formats.contains_key(&key) {
            self.spend(4096)?;
            let options = jsonschema::options().offline().with_draft(draft);
            let built = options.should_validate_formats(true).build(schema);
            let built = built.map_err(|error| not_a_schema(&cut(&error.to_string())))?;
            self.formats.insert(key.clone(), built.into());
        }
        Ok(self.formats[&key].clone())
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.budget.spend(bytes).map_err(|Exhausted| too_complex(self.origin))
    }
}

/// A retriever that refuses every external reference. The library's default would fetch them, if
/// another crate of the application turned that feature on.
struct Offline;

impl Retrieve for Offline {
    fn retrieve(&self, _: &Uri<String>) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        Err("it is outside the schema".into())
    }
}

fn not_json(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the schema is not valid JSON: {cause}"))
}

pub fn not_a_schema(cause: &str) -> Error {
    Error::invalid(format!("the schema is not a JSON Schema: {cause}"))
}

fn dangling(cause: referencing::Error) -> Error {
    Error::invalid(format!(
        "the schema has a reference that leads nowhere in it, and nothing is fetched; \
         put what it needs under `$defs` ({})",
        cut(&cause.to_string())
    ))
}

fn too_complex(origin: Origin) -> Error {
    let message = format!(
        "the schema would take over {} MiB once compiled; use fewer or smaller patterns, \
         `maxLength` in place of large counts in them, or fewer dynamic references",
        origin.max_compiled_bytes() >> 20
    );
    Error::new(ErrorCode::TooComplex, message)
}
