//! The two things that millpond asks of the `jsonschema` library: whether a schema follows its
//! draft, and whether a text has a format.
//!
//! That library is large and generic, so each optimised crate that calls it compiles it again. This
//! crate is not optimised in the `release` profile, and keeps the library's generic types to
//! itself.
//!
//! This crate is internal to millpond and can change in any release.

use jsonschema::Draft;
use serde_json::Value;

/// A place where a schema breaks the rules of its draft.
pub struct Mistake {
    /// A JSON pointer into the schema.
    pub place: String,
    pub complaint: String,
}

#[inline(never)]
pub fn check_schema(schema: &Value) -> Result<(), Mistake> {
    jsonschema::meta::validate(schema).map_err(|error| Mistake {
        place: error.instance_path().to_string(),
        complaint: error.to_string(),
    })
}

/// The check of one format or encoding.
pub struct Format(Box<dyn Fn(&str) -> bool + Send + Sync>);

impl Format {
    #[inline(never)]
    pub fn is_known(draft: Draft, name: &str) -> bool {
        jsonschema::options().is_known_format(draft, name)
    }

    /// Builds the check from a schema that has only a `format` or a `contentEncoding`.
    #[inline(never)]
    pub fn new(draft: Draft, schema: &Value) -> Result<Self, String> {
        let options = jsonschema::options().offline().with_draft(draft);
        let built = options.should_validate_formats(true).build(schema);
        let validator = built.map_err(|error| error.to_string())?;
        Ok(Self(Box::new(move |text| validator.is_valid(&text.into()))))
    }

    pub fn matches(&self, text: &str) -> bool {
        self.0(text)
    }
}
