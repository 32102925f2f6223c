//! Checks bodies against a schema.

use std::sync::OnceLock;

use jsonschema::PatternOptions;
use jsonschema::error::ValidationErrorKind;
use serde_json::Value;

use crate::check::{self, cut, quote};
use crate::{Commit, Error, ErrorCode, Result, Schema, Timestamp, json};

const MAX_OBJECTS: usize = 4096;
/// Bytes for each object that the library may have to pass through.
const COMPILING_STACK: usize = 32 << 10;
const CHECKING_STACK: usize = 2 << 10;
/// Saying where a body fails a recursive schema takes time that doubles with each level. Saying
/// whether it does, does not.
const MAX_EXPLAINED_LEVELS: usize = 10;

pub(super) fn check_schema(json: &str) -> Result<()> {
    compile(json).map(drop)
}

/// Nothing is fetched, and patterns take linear time, whatever a schema says.
fn compile(json: &str) -> Result<Compiled> {
    let schema: Value = serde_json::from_str(json)
        .map_err(|error| Error::invalid(format!("the schema is not valid JSON: {error}")))?;
    let options = jsonschema::options().offline().with_pattern_options(PatternOptions::regex());
    let objects = json.matches('{').count();
    if objects > MAX_OBJECTS {
        return Err(check::too_large(format!(
            "a schema has {MAX_OBJECTS} objects at most; split it"
        )));
    }
    let has_references =
        ["$ref", "$dynamicRef", "$recursiveRef", "\\u"].iter().any(|word| json.contains(word));
    let compiled = with_stack(objects * COMPILING_STACK, || {
        options.should_validate_formats(true).build(&schema)
    })
    .map_err(|error| {
        let (at, complaint) = (error.instance_path().to_string(), cut(&error.to_string()));
        Error::invalid(match error.kind() {
            ValidationErrorKind::Referencing(_) => format!(
                "the schema has a reference that leads nowhere in it, and nothing is fetched; \
                 put what it needs under `$defs` ({complaint})"
            ),
            ValidationErrorKind::Format { format } if format == "regex" => format!(
                "the schema's pattern at {} is malformed, or has look-around or a back-reference",
                place(&at)
            ),
            _ => format!("the schema is not a JSON Schema: at {}: {complaint}", place(&at)),
        })
    });
    Ok(Compiled { validator: compiled?, objects, has_references })
}

struct Compiled {
    validator: jsonschema::Validator,
    objects: usize,
    has_references: bool,
}

/// One way in which a value fails a schema. The value is left out, since errors reach logs and bodies
/// must not.
pub struct Fault {
    /// A JSON pointer.
    pub place: String,
    /// Such as `required`. It is empty if the place is not known.
    pub keyword: String,
    pub complaint: String,
}

impl Compiled {
    fn faults(&self, value: &Value, most: usize) -> Vec<Fault> {
        let describe = |error: jsonschema::ValidationError| Fault {
            place: error.instance_path().to_string(),
            keyword: error.kind().keyword().into(),
            complaint: cut(&error.masked_with("the value").to_string()),
        };
        // Through references, each level of a body can go through every object of the schema.
        let levels = if self.has_references { depth(value) + 1 } else { 1 };
        with_stack(levels * self.objects * CHECKING_STACK, || {
            if self.validator.is_valid(value) {
                Vec::new()
            } else if levels > MAX_EXPLAINED_LEVELS {
                let complaint = "it is nested too deeply to say where".into();
                vec![Fault { place: String::new(), keyword: String::new(), complaint }]
            } else if most == 1 {
                self.validator.validate(value).err().map(describe).into_iter().collect()
            } else {
                self.validator.iter_errors(value).take(most).map(describe).collect()
            }
        })
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Moves to a larger stack if need be. Only the pages that are used take memory.
fn with_stack<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    const BASE: usize = 256 << 10;
    stacker::maybe_grow(BASE + bytes, 2 * BASE + bytes, work)
}

fn place(pointer: &str) -> String {
    if pointer.is_empty() { "the top level".into() } else { quote(pointer) }
}

/// A registered schema, which is compiled on first use so that opening a broker stays quick.
pub struct Validator {
    pub schema: Schema,
    compiled: OnceLock<Result<Compiled>>,
}

impl Validator {
    pub fn new(name: &str, version: u32, created_at: Timestamp, json: &str) -> Self {
        let schema = Schema { name: name.into(), version, created_at, schema: json.into() };
        Self { schema, compiled: OnceLock::new() }
    }

    /// Checks the bodies that `commit` sends to `queue`.
    pub fn check(&self, commit: &Commit, queue: &str) -> Result<()> {
        let count = commit.messages().count();
        let all = commit.sends.iter().flat_map(|(to, run)| run.iter().map(move |new| (to, new)));
        for (index, (_, new)) in all.enumerate().filter(|(_, (to, _))| *to == queue) {
            self.check_body(&new.body).map_err(|error| error.at(index, count))?;
        }
        Ok(())
    }

    /// The first `most` ways in which `value` fails.
    pub fn faults(&self, value: &Value, most: usize) -> Result<Vec<Fault>> {
        let compiled = self.compiled.get_or_init(|| compile(&self.schema.schema));
        Ok(compiled.as_ref().map_err(Clone::clone)?.faults(value, most))
    }

    fn check_body(&self, body: &[u8]) -> Result<()> {
        let body = json::without_bom(body);
        let fault = match serde_json::from_slice::<Value>(body) {
            Err(error) => format!("it is not JSON ({error})"),
            Ok(value) => match self.faults(&value, 1)?.pop() {
                None => return Ok(()),
                Some(fault) if fault.keyword.is_empty() => fault.complaint,
                Some(fault) => format!("at {}, {}", place(&fault.place), fault.complaint),
            },
        };
        let Schema { name, version, .. } = &self.schema;
        let message = format!("the body does not match the schema {name}@{version}: {fault}");
        Err(Error::new(ErrorCode::SchemaMismatch, message))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(schema: Value, body: &str) -> Result<()> {
        Validator::new("s", 1, Timestamp::default(), &schema.to_string())
            .check_body(body.as_bytes())
    }

    fn nested(inside: &str) -> String {
        format!("{}{inside}{}", "[".repeat(120), "]".repeat(120))
    }

    /// The library recurses once for each link at each level, which overflowed a thread's stack.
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
        assert!(refusal.to_string().contains("nested too deeply"), "{refusal}");
    }
}
