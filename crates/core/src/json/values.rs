//! Wrappers that say how durations, counts, sizes and lists are written in JSON and TOML.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use super::rate::RateJson;
use crate::check::{MAX_AFTER, MAX_BATCH, MAX_COUNT, MAX_PAIRS, quote};
use crate::time::{
    Friendly, check_bare_delay, from_seconds, not_a_duration, parse_delay, parse_duration,
};
use crate::{Error, Limit, Result, Seek, Timestamp};

/// A duration, written as text such as `"30s"` or as a number of seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span(pub Duration);

/// A duration that counts from now. A bare number that looks like a Unix time is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Delay(pub Duration);

/// A duration, or `"none"` for no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Length(pub Limit<Duration>);

/// How long to keep something, or `"forever"`. Unlike `Length`, it refuses `"none"`, which a user
/// could take to mean keeping nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Keep(pub Limit<Duration>);

/// A number of attempts, or -1 for no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attempts(pub Limit<u32>);

/// A count, or null or `"none"` for no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count(pub Limit<u64>);

/// A number of bytes, with or without a unit; or null or `"none"` for no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub Limit<u64>);

/// True or false. Environment variables give it as text.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Switch(pub bool);

/// Headers or labels. Parsing keeps at most one pair more than the limit, which is enough for the
/// later check to refuse them.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Pairs(pub BTreeMap<String, String>);

/// A list in a request. Parsing keeps at most one item more than the limit, which is enough for the
/// later check to refuse it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Batch<T>(pub Vec<T>);

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

/// One name, or a list of names. A name that is repeated counts once.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = NameOrNames))]
pub struct Names(pub Vec<String>);

#[cfg(feature = "openapi")]
#[derive(Serialize, utoipa::ToSchema)]
#[serde(untagged)]
#[allow(dead_code, reason = "it only describes `Names`")]
enum NameOrNames {
    One(String),
    Many(Vec<String>),
}

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Names {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name, or a list of names")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Self, E> {
        Ok(Self(vec![name.into()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut names: A) -> Result<Self, A::Error> {
        while let Some(name) = names.next_element()? {
            // One name more than the limit is enough for the later check to refuse the list.
            if self.0.len() <= MAX_AFTER && !self.0.contains(&name) {
                self.0.push(name);
            }
        }
        Ok(self)
    }
}

/// Deserializes a field that is present as `Some`, so that null can be told from absent.
pub fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

enum Scalar<'a> {
    Null,
    Number(f64),
    Text(&'a str),
}

impl Scalar<'_> {
    fn is(&self, word: &str) -> bool {
        matches!(self, Self::Text(text) if text.trim().eq_ignore_ascii_case(word))
    }

    fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => (*text).into(),
            other => other.to_string().into(),
        }
    }

    fn duration(&self) -> Result<Duration> {
        match self {
            Self::Text(text) => parse_duration(text),
            Self::Number(seconds) => from_seconds(*seconds).ok_or_else(|| not_a_duration(self)),
            Self::Null => Err(not_a_duration(self)),
        }
    }

    /// Returns the value as a duration, or as no limit if its text equals `unlimited`.
    fn duration_or(&self, unlimited: &str) -> Result<Limit<Duration>> {
        if self.is(unlimited) {
            return Ok(Limit::Unlimited);
        }
        let length = self.duration().map(Limit::Finite);
        length.map_err(|error| Error::invalid(format!("{error}, or {unlimited:?}")))
    }

    /// Returns the value as a whole number. Text counts too, since flags and environment variables
    /// give numbers that way.
    fn integer(&self) -> Option<i64> {
        match *self {
            Self::Number(n) => {
                (n.fract() == 0.0 && n.abs() <= MAX_COUNT as f64).then_some(n as i64)
            }
            Self::Text(text) => Self::Number(text.trim().parse().ok()?).integer(),
            Self::Null => None,
        }
    }
}

impl fmt::Display for Scalar<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Number(number) if number.abs() < 1e21 => write!(f, "{number}"),
            Self::Number(number) => write!(f, "{number:e}"),
            Self::Text(text) => f.write_str(&quote(text)),
        }
    }
}

struct ScalarVisitor<T>(&'static str, fn(Scalar) -> Result<T>);

impl<T> Visitor<'_> for ScalarVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_unit<E: de::Error>(self) -> Result<T, E> {
        self.1(Scalar::Null).map_err(E::custom)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.1(Scalar::Text(text)).map_err(E::custom)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.1(Scalar::Number(number)).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_f64(number as f64)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_f64(number as f64)
    }
}

/// Implements `Deserialize`, `Serialize` and the OpenAPI schema for a scalar type.
macro_rules! scalar {
    ($name:ident, [$($json_type:ident),+], $described:literal, $read:expr,
     |$value:ident, $serializer:ident| $write:expr) => {
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(ScalarVisitor($described, $read))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, $serializer: S) -> Result<S::Ok, S::Error> {
                let $value = *self;
                $write
            }
        }

        #[cfg(feature = "openapi")]
        impl utoipa::PartialSchema for $name {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                use utoipa::openapi::schema::{ObjectBuilder, SchemaType, Type};
                let types = SchemaType::from_iter([$(Type::$json_type),+]);
                ObjectBuilder::new().schema_type(types).description(Some($described)).into()
            }
        }

        #[cfg(feature = "openapi")]
        impl utoipa::ToSchema for $name {}
    };
}

scalar!(
    Span,
    [String, Number],
    r#"a duration such as "250ms" or "1h 30m", or a number of seconds"#,
    |scalar| scalar.duration().map(Span),
    |span, serializer| serializer.collect_str(&Friendly(span.0))
);

scalar!(
    Delay,
    [String, Number],
    r#"a duration such as "250ms" or "1h 30m", or a number of seconds below a billion"#,
    |scalar| match scalar {
        Scalar::Text(text) => parse_delay(text).map(Delay),
        Scalar::Number(seconds) => check_bare_delay(seconds).and(scalar.duration()).map(Delay),
        Scalar::Null => Err(not_a_duration(scalar)),
    },
    |delay, serializer| Span(delay.0).serialize(serializer)
);

scalar!(
    Length,
    [String, Number],
    r#"a duration such as "30s", a number of seconds, or "none""#,
    |scalar| scalar.duration_or("none").map(Length),
    |length, serializer| write_duration_or("none", length.0, serializer)
);

scalar!(
    Keep,
    [String, Number],
    r#"a duration such as "7d", a number of seconds, or "forever""#,
    |scalar| scalar.duration_or("forever").map(Keep),
    |keep, serializer| write_duration_or("forever", keep.0, serializer)
);

scalar!(
    Attempts,
    [Integer],
    "a number of attempts, or -1 for no limit",
    |scalar| match scalar.integer().map(|number| (number, u32::try_from(number))) {
        Some((-1, _)) => Ok(Attempts(Limit::Unlimited)),
        None if scalar.is("none") => Ok(Attempts(Limit::Unlimited)),
        Some((_, Ok(attempts))) => Ok(Attempts(attempts.into())),
        _ => Err(Error::invalid(format!(
            "{scalar} is not a number of attempts; use 1 or more, or -1 for no limit"
        ))),
    },
    |attempts, serializer| serializer.serialize_i64(attempts.0.finite().map_or(-1, i64::from))
);

scalar!(
    Count,
    [Integer, String, Null],
    r#"a count, or null or "none" for no limit"#,
    |scalar| match scalar.integer().map(u64::try_from) {
        Some(Ok(count)) => Ok(Count(count.into())),
        _ if scalar.is("none") || matches!(scalar, Scalar::Null) => Ok(Count(Limit::Unlimited)),
        _ => Err(Error::invalid(format!(
            "{scalar} is not a count; use a whole number, or \"none\" for no limit"
        ))),
    },
    |count, serializer| count.0.finite().map(|count| count.min(MAX_COUNT)).serialize(serializer)
);

scalar!(
    Timestamp,
    [String],
    r#"an RFC 3339 time such as "2027-01-31T09:00:00Z""#,
    |scalar| scalar.text().parse(),
    |time, serializer| serializer.collect_str(&time)
);

scalar!(
    Size,
    [Integer, String, Null],
    r#"a number of bytes, a size such as "10GiB", or null or "none" for no limit"#,
    |scalar| match (scalar.integer().map(u64::try_from), &scalar) {
        (Some(Ok(bytes)), _) => Ok(Size(bytes.into())),
        _ if scalar.is("none") || matches!(scalar, Scalar::Null) => Ok(Size(Limit::Unlimited)),
        (None, Scalar::Text(text)) if let Ok(size) = text.trim().parse::<bytesize::ByteSize>() => {
            Ok(Size(size.as_u64().into()))
        }
        _ => Err(Error::invalid(format!(
            "{scalar} is not a size; write it like 1000000 or \"10GiB\", or \"none\" for no limit"
        ))),
    },
    |size, serializer| Count(size.0).serialize(serializer)
);

scalar!(
    Seek,
    [Integer, String],
    r#""start", "end", an offset, or an RFC 3339 time"#,
    |scalar| scalar.text().parse(),
    |seek, serializer| match seek {
        Seek::Start => serializer.serialize_str("start"),
        Seek::End => serializer.serialize_str("end"),
        Seek::Offset(offset) => serializer.serialize_u64(offset),
        Seek::Time(time) => time.serialize(serializer),
    }
);

impl<'de> Deserialize<'de> for Switch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected true or false")]
        enum Given {
            Flag(bool),
            Text(String),
        }
        match Given::deserialize(deserializer)? {
            Given::Flag(flag) => Ok(Self(flag)),
            Given::Text(text) => text.trim().parse().map(Self).map_err(de::Error::custom),
        }
    }
}

fn write_duration_or<S: Serializer>(
    unlimited: &str,
    length: Limit<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match length {
        Limit::Finite(length) => Span(length).serialize(serializer),
        Limit::Unlimited => serializer.serialize_str(unlimited),
    }
}

impl<'de> Deserialize<'de> for Pairs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Pairs {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object whose values are strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry()? {
            if self.0.len() <= MAX_PAIRS {
                self.0.insert(name, value);
            }
        }
        Ok(self)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Batch<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(BatchVisitor(PhantomData))
    }
}

struct BatchVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for BatchVisitor<T> {
    type Value = Batch<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Batch<T>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = seq.next_element()? {
            items.push(item);
            if items.len() > MAX_BATCH {
                while seq.next_element::<IgnoredAny>()?.is_some() {}
                break;
            }
        }
        Ok(Batch(items))
    }
}

#[cfg(feature = "openapi")]
impl utoipa::PartialSchema for Pairs {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        BTreeMap::<String, String>::schema()
    }
}

#[cfg(feature = "openapi")]
impl utoipa::ToSchema for Pairs {}
