//! What a job remembers: its attempts, its progress and its result.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::fields::with_fields;
use crate::{Error, Result, Timestamp};

/// How many attempts a job remembers: the first, and the latest of the others.
pub const KEPT_ATTEMPTS: usize = 20;

/// A JSON value, kept as it was written but on one line. Results and progress are of this type.
#[derive(Clone, Debug)]
pub struct Json(Arc<RawValue>);

impl Json {
    /// Returns `value` as JSON. It fails only on what JSON cannot express, such as a map whose keys
    /// are not text.
    pub fn new(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        let raw = serde_json::value::to_raw_value(value)
            .map_err(|error| Error::invalid(format!("the value cannot be JSON: {error}")))?;
        Ok(Self::on_one_line(raw))
    }

    /// Turns line breaks into spaces, so that the value fits a line of an export. In valid JSON a
    /// line break can only be white space.
    fn on_one_line(raw: Box<RawValue>) -> Self {
        if !raw.get().contains(['\n', '\r']) {
            return Self(raw.into());
        }
        let text = raw.get().replace(['\n', '\r'], " ");
        Self(RawValue::from_string(text).expect("only white space has changed").into())
    }

    /// Returns the text.
    pub fn as_str(&self) -> &str {
        self.0.get()
    }
}

#[easy_ext::ext(JsonInternals)]
pub impl Json {
    /// Returns the value, unless it is null. A result or a progress of null is none at all.
    fn unless_null(self) -> Option<Json> {
        (self.as_str() != "null").then_some(self)
    }
}

impl FromStr for Json {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_str(text)
            .map_err(|error| Error::invalid(format!("the text is not valid JSON: {error}")))
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Json {}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::<RawValue>::deserialize(deserializer).map(Self::on_one_line)
    }
}

with_fields! {
    AttemptFields,
    /// One attempt of a job. An attempt that was released does not count, and is not remembered.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Attempt {
        /// The attempt's number, from 1. It starts again after a redrive, and in a dead-letter queue.
        pub attempt: u32,
        /// The name that the receiver gave.
        pub worker: Option<String>,
        /// When the job was received.
        pub started_at: Timestamp,
        /// When the attempt ended, unless it is running.
        pub ended_at: Option<Timestamp>,
        /// How the attempt ended, unless it is running.
        pub outcome: Option<AttemptOutcome>,
        /// Why the attempt failed.
        pub error: Option<String>,
    }
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AttemptOutcome {
    /// The worker acked.
    Done,
    /// The worker nacked.
    Failed,
    /// The worker gave no answer: its lease ran out, or its connection dropped.
    Lapsed,
    /// The attempt reached its `timeout`.
    TimedOut,
    /// The job was canceled while it ran.
    Canceled,
    /// An outcome from a later release.
    #[serde(other)]
    Unknown,
}

/// Writes the outcome as it appears in JSON, such as `timed_out`.
impl fmt::Display for AttemptOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

with_fields! {
    JobAddressFields,
    /// Where to find a job.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct JobAddress {
        /// The job's queue.
        pub queue: String,
        /// The job's id in that queue.
        pub id: String,
    }
}

/// All that a job remembers. It is read only for a job that is asked for by its id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Story {
    pub attempts: Vec<Attempt>,
    pub progress: Option<Json>,
    pub result: Option<Json>,
    /// The id of the job that took this one's place.
    pub replaced_by: Option<String>,
    /// The job that this one became in a dead-letter queue.
    pub moved_to: Option<JobAddress>,
}

impl Story {
    /// Adds the latest attempt. If that makes too many, the oldest but the first is forgotten.
    pub fn add(&mut self, attempt: Attempt) {
        if self.attempts.len() >= KEPT_ATTEMPTS {
            self.attempts.remove(1);
        }
        self.attempts.push(attempt);
    }
}
