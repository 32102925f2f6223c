//! Reads a calendar's values, each of which is a few words, from JSON.

use jiff::civil::{Date, Weekday};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::days::{self, Days, Month};
use crate::check::quote;

pub trait FromWords: Sized {
    fn from_words(text: &str) -> Result<Self, String>;
}

/// Implements [`FromWords`] for each type, with the function that parses it.
macro_rules! from_words {
    ($($type:ty: $parse:expr),* $(,)?) => {$(
        impl FromWords for $type {
            fn from_words(text: &str) -> Result<Self, String> {
                $parse(text)
            }
        }
    )*};
}

pub(super) use from_words;

from_words! {
    Days: str::parse,
    Date: days::date,
    Month: |text: &str| match text.trim().parse() {
        Ok(number @ 1..=12) => Ok(Month(number)),
        _ => text.parse(),
    },
    Weekday: |text| days::weekday(text)
        .ok_or_else(|| format!("{} is not a day of the week; write it like \"sat\"", quote(text))),
}

/// A value that is read from text, or from a number's text.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Parsed<T>(pub T);

/// A list of values that are read as [`Parsed`] reads them. A single value counts as a list.
pub struct Many<T>(pub Vec<T>);

impl<T> Default for Many<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

fn parse<T: FromWords>(value: &Value) -> Result<T, String> {
    value.as_str().map_or_else(|| T::from_words(&value.to_string()), T::from_words)
}

impl<'de, T: FromWords> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse(&Value::deserialize(deserializer)?).map(Self).map_err(D::Error::custom)
    }
}

impl<'de, T: FromWords> Deserialize<'de> for Many<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let values = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        values.iter().map(parse).collect::<Result<_, _>>().map(Self).map_err(D::Error::custom)
    }
}
