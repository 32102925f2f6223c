//! The state of a compilation: the subschemas seen so far, their references, and the budget.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use millpond_core::check::{cut, quote};
use millpond_core::{Error, ErrorCode, Result};
use millpond_drafts::Format;
use referencing::{Draft, Resolved, Resolver, Uri};
use serde_json::Value;

use crate::budget::{Budget, Exhausted};
use crate::canonical;
use crate::pattern::{BadPattern, Pattern};
use crate::rules::Id;
use crate::tree::{Node, Tree};

/// The bytes that are charged to the compilation's memory budget for each use of a subschema.
pub const SUBSCHEMA_BYTES: usize = 256;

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
    pub fn max_compiled_bytes(self) -> u64 {
        match self {
            Self::New => 64 << 20,
            Self::Stored => 1 << 30,
        }
    }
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
    pub ids: HashMap<(*const Value, Vec<String>), Id>,
    /// The subschemas that have an id but no rules yet, in the order of their ids.
    pub waiting: VecDeque<Site<'r>>,
    /// A second parse of the schema, which keeps its numbers exactly as they are written.
    pub tree: &'r Tree<'r>,
    /// The node in `tree` of each of the schema's values.
    pub exact: HashMap<*const Value, &'r Node>,
    pub patterns: HashMap<&'r str, Arc<Pattern>>,
    pub formats: HashMap<(Draft, String), Arc<Format>>,
    pub has_dynamic_anchors: bool,
    pub budget: Budget,
    pub origin: Origin,
}

impl<'r> Compiler<'r> {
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

    pub fn id_of(&mut self, site: Site<'r>) -> Result<Id> {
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
    pub fn pair(&mut self, value: &Value, node: &'r Node) {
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

    /// Returns the check for a schema that has only a format or an encoding.
    pub fn format(&mut self, draft: Draft, schema: &Value) -> Result<Arc<Format>> {
        let key = (draft, schema.to_string());
        if !self.formats.contains_key(&key) {
            self.spend(4096)?;
            let built = Format::new(draft, schema).map_err(|cause| not_a_schema(&cut(&cause)))?;
            self.formats.insert(key.clone(), built.into());
        }
        Ok(self.formats[&key].clone())
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.budget.spend(bytes).map_err(|Exhausted| too_complex(self.origin))
    }
}

pub fn not_a_schema(cause: &str) -> Error {
    Error::invalid(format!("the schema is not a JSON Schema: {cause}"))
}

pub fn dangling(cause: referencing::Error) -> Error {
    Error::invalid(format!(
        "the schema has a reference that leads nowhere in it, and nothing is fetched; \
         put what it needs under `$defs` ({})",
        cut(&cause.to_string())
    ))
}

pub fn too_complex(origin: Origin) -> Error {
    let message = format!(
        "the schema would take over {} MiB once compiled; use fewer or smaller patterns, \
         `maxLength` in place of large counts in them, or fewer dynamic references",
        origin.max_compiled_bytes() >> 20
    );
    Error::new(ErrorCode::TooComplex, message)
}

pub fn not_json(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the schema is not valid JSON: {cause}"))
}
