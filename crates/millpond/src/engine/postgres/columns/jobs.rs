//! The JSON in which a message's options, its `extra` and its story travel.

use millpond_core::export::{ExportedLinks, Following};
use millpond_core::internal::*;
use millpond_core::{Attempt, AttemptOutcome, JobAddress, JobOptions, Json, Result, Story};
use serde::{Deserialize, Serialize};

use super::{duration, millis, overriding, storable, stored, time};

/// A message's `extra`, and a new message's options. The migration and `joining.sql` describe them.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extra {
    #[serde(skip_serializing_if = "Option::is_none")]
    backoff: Option<[i64; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bundle: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    position: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    dead_letter: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    after_any: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    following: Option<Following>,
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replaced_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    moved_to: Option<JobAddress>,
}

/// The options of a new message, as `joining.sql` takes them.
#[derive(Serialize)]
struct OptionsRow<'a> {
    n: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    timeout: Option<i64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    replace: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_delay: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dedupe_key: Option<&'a str>,
    #[serde(flatten)]
    extra: Extra,
}

/// Returns the JSON of a new message's options. `n` is its place in the caller's order.
pub fn options_json(options: &JobOptions, n: usize) -> String {
    let row = OptionsRow {
        n,
        timeout: overriding(options.timeout),
        replace: options.replace,
        max_delay: options.max_delay.map(millis),
        dedupe_key: options.dedupe_key.as_deref(),
        extra: Extra::of(options),
    };
    serde_json::to_string(&row).expect("options have only text keys")
}

impl Extra {
    fn of(options: &JobOptions) -> Self {
        Self {
            backoff: options.backoff.map(|wait| [wait.min, wait.max].map(millis)),
            bundle: options.bundle.clone(),
            after: options.after.clone(),
            after_any: options.after_any,
            ..Self::default()
        }
    }

    /// Returns the `extra` of an imported message, or `None` if it needs none.
    pub fn imported(options: &JobOptions, links: ExportedLinks, story: &Story) -> Option<Self> {
        let extra = Self {
            position: links.position,
            dead_letter: links.is_dead_letter,
            following: Some(links.following).filter(|stage| *stage != Following::Released),
            since: links.replacing_since.map(|time| time.unix_millis() as i64),
            replaced_by: story.replaced_by.clone(),
            ..Self::of(options)
        };
        (extra != Self::default()).then_some(extra)
    }

    /// Returns the options that an export has, apart from the `timeout`, and how far the job has got
    /// with them.
    pub fn exported(self) -> (JobOptions, ExportedLinks) {
        let backoff =
            |[min, max]: [i64; 2]| BackoffFields { min: duration(min), max: duration(max) }.build();
        let Self { bundle, after, after_any, .. } = self;
        let backoff = self.backoff.map(backoff);
        let links = ExportedLinks {
            position: self.position,
            is_dead_letter: self.dead_letter,
            following: self.following.unwrap_or_default(),
            replacing_since: self.since.map(time),
        };
        (JobOptions { backoff, bundle, after, after_any, ..JobOptions::default() }, links)
    }

    /// Builds a story of this and the columns `story`, `progress` and `result`.
    pub fn story(
        &self,
        attempts: Vec<AttemptRow>,
        progress: Option<&str>,
        result: Option<&str>,
    ) -> Result<Story> {
        Ok(Story {
            attempts: attempts.into_iter().map(AttemptRow::into_attempt).collect(),
            progress: json(progress)?,
            result: json(result)?,
            replaced_by: self.replaced_by.clone(),
            moved_to: self.moved_to.clone(),
        })
    }
}

/// Reads a stored result or progress.
pub fn json(text: Option<&str>) -> Result<Option<Json>> {
    Ok(text.map(stored).transpose()?.flatten())
}

/// One attempt in the column `story`.
#[derive(Serialize, Deserialize)]
pub struct AttemptRow {
    attempt: u32,
    worker: Option<String>,
    started_at: i64,
    ended_at: Option<i64>,
    outcome: Option<AttemptOutcome>,
    error: Option<String>,
}

impl AttemptRow {
    pub fn new(attempt: &Attempt) -> Self {
        Self {
            attempt: attempt.attempt,
            worker: attempt.worker.clone(),
            started_at: attempt.started_at.unix_millis() as i64,
            ended_at: attempt.ended_at.map(|time| time.unix_millis() as i64),
            outcome: attempt.outcome,
            error: attempt.error.as_deref().map(storable),
        }
    }

    fn into_attempt(self) -> Attempt {
        let Self { attempt, worker, outcome, error, .. } = self;
        let (started_at, ended_at) = (time(self.started_at), self.ended_at.map(time));
        AttemptFields { attempt, worker, started_at, ended_at, outcome, error }.build()
    }
}
