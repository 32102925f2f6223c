//! The names and versions of JSON Schemas. `millpond-schema` applies them.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::fields::with_fields;
use crate::{Error, ErrorCode, Result, Timestamp, check};

with_fields! {
    SchemaFields,
    /// One version of a schema in the registry.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = SchemaVersion))]
    #[non_exhaustive]
    pub struct Schema {
        /// The schema's name.
        pub name: String,
        /// The version's number, from 1.
        pub version: u32,
        /// When this version was registered.
        pub created_at: Timestamp,
        /// The JSON Schema, as it was written.
        #[serde(with = "raw")]
        #[cfg_attr(feature = "openapi", schema(value_type = serde_json::Value))]
        pub schema: String,
    }
}

/// Serializes a string of JSON as the value that it holds, not as a quoted string.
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

/// A reference to a schema: a name such as `orders`, or a name and a version such as `orders@2`.
#[derive(Clone, Copy)]
pub struct SchemaName<'a> {
    pub name: &'a str,
    /// The version, or `None` for the latest.
    pub version: Option<u32>,
}

impl<'a> SchemaName<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        // The version's length is limited, or leading zeros could make the text longer than any
        // name may be.
        let parts = text.rsplit_once('@').filter(|(_, version)| version.len() <= 10);
        let versioned = parts
            .and_then(|(name, version)| Some(Self { name, version: Some(version.parse().ok()?) }));
        let parsed = versioned.unwrap_or(Self { name: text, version: None });
        check::name("schema name", parsed.name).map(|()| parsed)
    }

    /// Checks a name that stands for all versions of a schema. It must not have a version, nor be
    /// `none`.
    pub fn check_bare(text: &str) -> Result<()> {
        if SchemaName::parse(text)?.version.is_some() || Self::is_none(text) {
            return Err(Error::invalid(format!(
                "{text:?} cannot be a schema's name; give one without a version, other than \"none\""
            )));
        }
        Ok(())
    }

    /// Returns whether `text` means no schema. Flags and environment variables say `none`, since
    /// they have no null.
    pub fn is_none(text: &str) -> bool {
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
