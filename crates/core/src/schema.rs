//! JSON Schemas, and checking bodies against them.

use std::fmt;
use std::sync::OnceLock;

use jsonschema::PatternOptions;
use jsonschema::error::ValidationErrorKind;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::check::{self, cut, quote};
use crate::{Commit, Error, ErrorCode, Result, Timestamp};

pub const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_OBJECTS: usize = 4096;
/// Bytes for each object that the library may have to pass through.
const COMPILING_STACK: usize = 32 << 10;
const CHECKING_STACK: usize = 2 << 10;
/// Saying where a body fails a recursive schema takes time that doubles with each level. Saying
/// whether it does, does not.
const MAX_EXPLAINED_LEVELS: usize = 10;

/// One version of a schema in the registry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = SchemaVersion))]
#[non_exhaustive]
pub struct Schema {
    /// Its name.
    pub name: String,
    /// From 1.
    pub version: u32,
    /// When this version was registered.
    pub created_at: Timestamp,
    /// The JSON Schema, as it was written.
    #[serde(with = "raw")]
    #[cfg_attr(feature = "openapi", schema(value_type = serde_json::Value))]
    pub schema: String,
}

/// JSON text that stands in JSON as itself, not as a string.
mod raw {
    use super::*;

    pub fn serialize<S: serde::Serializer>(json: &str, serializer: S) -> Result<S::Ok, S::Error> {
        let json: &RawValue = serde_json::from_str(json).map_err(serde::ser::Error::custom)?;
        json.serialize(serializer)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
        Box::<RawValue>::deserialize(input).map(|json| json.get().into())
    }
}

/// A schema's name, and with `@2` after it one of its versions.
#[derive(Clone, Copy)]
pub struct SchemaName<'a> {
    pub name: &'a str,
    /// `None` is the latest.
    pub version: Option<u32>,
}

impl<'a> SchemaName<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        // A version with any number of leading zeros would pass the limit on names.
        let parts = text.rsplit_once('@').filter(|(_, version)| version.len() <= 10);
        let versioned = parts
            .and_then(|(name, version)| Some(Self { name, version: Some(version.parse().ok()?) }));
        let parsed = versioned.unwrap_or(Self { name: text, version: None });
        check::name("schema name", parsed.name).map(|()| parsed)
    }

    /// For a name that stands for all versions.
    pub fn check_bare(text: &str) -> Result<()> {
        if SchemaName::parse(text)?.version.is_some() || Self::is_none(text) {
            return Err(Error::invalid(format!(
                "{text:?} cannot be a schema's name; give one without a version, other than \"none\""
            )));
        }
        Ok(())
    }

    /// Flags and variables have no null.
    pub(crate) fn is_none(text: &str) -> bool {
        text.eq_ignore_ascii_case("none")
    }

    pub fn not_found(self) -> Error {
        let message = format!("there is no schema {:?}; register it first", self.to_string());
        Error::new(ErrorCode::NotFound, message)
    }

    pub fn in_use(self, queue: &str) -> Error {
        let message = format!(
            "queue {queue:?} has the schema {:?}; set its `schema` to \"none\" first",
            self.name
        );
        Error::new(ErrorCode::InUse, message)
    }
}

impl fmt::Display for SchemaName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.version.map_or(Ok(()), |version| write!(f, "@{version}"))
    }
}

/// The text of a schema that is known to work.
pub struct NewSchema(String);

impl NewSchema {
    pub fn parse(json: &str) -> Result<Self> {
        if json.len() > MAX_SCHEMA_BYTES {
            return Err(check::too_large(format!(
                "the schema is {} bytes, but the limit is {MAX_SCHEMA_BYTES}",
                json.len()
            )));
        }
        let json = json.trim_start_matches('\u{feff}').trim();
        compile(json).map(|_| Self(json.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether registering it after `latest` would add nothing.
    pub fn repeats(&self, latest: &Schema) -> bool {
        let value = |json| serde_json::from_str::<Value>(json).ok();
        value(&self.0) == value(&latest.schema)
    }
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
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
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
