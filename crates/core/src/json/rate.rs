//! Reads and writes a rate limit in JSON and TOML.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::values::{Count, Span};
use crate::check::quote;
use crate::time::parse_duration;
use crate::{Limit, Rate};

const DESCRIBED: &str =
    r#"a rate such as {"limit":100,"per":"1m"} or "100/1m", or null or "none" for no limit"#;

/// A rate, or null or `"none"` for no limit. Flags and environment variables give it as text, such
/// as `100/1m`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateJson(pub Limit<Rate>);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    limit: Count,
    per: Span,
}

impl Serialize for RateJson {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = |rate: Rate| Fields { limit: Count(rate.limit.into()), per: Span(rate.per) };
        self.0.finite().map(fields).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RateJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Limit::Unlimited))
    }
}

impl<'de> Visitor<'de> for RateJson {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(DESCRIBED)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self, E> {
        Ok(Self(Limit::Unlimited))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        if text.trim().eq_ignore_ascii_case("none") {
            return self.visit_unit();
        }
        let rate = text.split_once('/').and_then(|(limit, per)| {
            let per = parse_duration(per).or_else(|_| parse_duration(&format!("1{}", per.trim())));
            Some(Rate::new(limit.trim().parse().ok()?, per.ok()?))
        });
        let rate = rate.filter(|_| !text.trim().ends_with('/'));
        let fault = || E::custom(format!("{} is not {DESCRIBED}", quote(text)));
        rate.map(|rate| Self(rate.into())).ok_or_else(fault)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        let Fields { limit, per } = Fields::deserialize(MapAccessDeserializer::new(map))?;
        Ok(Self(limit.0.finite().map_or(Limit::Unlimited, |limit| Rate::new(limit, per.0).into())))
    }
}

#[cfg(feature = "openapi")]
impl utoipa::PartialSchema for RateJson {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        use utoipa::openapi::schema::{ObjectBuilder, SchemaType, Type};
        ObjectBuilder::new()
            .schema_type(SchemaType::from_iter([Type::Object, Type::String, Type::Null]))
            .property("limit", u64::schema())
            .property("per", Span::schema())
            .description(Some(DESCRIBED))
            .into()
    }
}

#[cfg(feature = "openapi")]
impl utoipa::ToSchema for RateJson {}
