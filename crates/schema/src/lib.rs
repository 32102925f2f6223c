//! Checks bodies against JSON Schemas, within a budget of work.
//!
//! Libraries check a schema against its draft, resolve its references, build its patterns and check
//! its formats. Applying a schema to a body is done here, since no library can be stopped after a
//! given amount of work.
//!
//! This crate is internal to millpond and can change in any release.

mod assertions;
mod budget;
mod canonical;
mod checks;
mod choices;
mod compile;
mod compiler;
mod evaluate;
mod keywords;
mod marks;
mod mismatch;
mod names;
mod number;
mod pattern;
mod remembered;
mod rules;
mod tokens;
mod tree;
mod unique;
mod validator;

use millpond_core::text::without_bom;
use millpond_core::{Error, Result, Schema, check};

pub use checks::Checks;
use compiler::Origin;
pub use validator::{Allowance, Validator, Violation};

const MAX_SCHEMA_BYTES: usize = 256 << 10;

/// The text of a schema that is known to work.
pub struct NewSchema(String);

impl NewSchema {
    pub fn parse(json: &str) -> Result<Self> {
        Self::checked(json, Origin::New)
    }

    /// Checks a version from an export. It was accepted once, so the looser limits on stored
    /// schemas apply.
    pub fn restore(schema: &Schema) -> Result<Self> {
        Self::checked(&schema.schema, Origin::Stored).map_err(|error| unusable(schema, &error))
    }

    fn checked(json: &str, origin: Origin) -> Result<Self> {
        if json.len() > MAX_SCHEMA_BYTES {
            return Err(check::too_large(format!(
                "the schema is {} bytes, but the limit is {MAX_SCHEMA_BYTES}",
                json.len()
            )));
        }
        let json = without_bom(json).trim();
        compile::check(json, origin).map(|()| Self(json.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns whether this schema equals `latest` as JSON, so that registering it would add
    /// nothing.
    pub fn repeats(&self, latest: &Schema) -> bool {
        canonical::of_json(&self.0) == canonical::of_json(&latest.schema)
    }
}

/// Adds a stored schema's name and version to an error about it, since the caller did not supply
/// that schema.
fn unusable(Schema { name, version, .. }: &Schema, error: &Error) -> Error {
    Error::new(error.code(), format!("the schema {name}@{version} cannot be used: {error}"))
}

/// Formats a JSON pointer for an error message.
fn place(pointer: &str) -> String {
    if pointer.is_empty() { "the top level".into() } else { check::quote(pointer) }
}
