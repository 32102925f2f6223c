//! A queue's settings, as version 1 of the journal has them. Later versions write tagged fields.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::values::{Attempts, Length, LengthLimit, limit};
use crate::{Backoff, Limit, Rate, Settings};

#[derive(Deserialize)]
pub struct SettingsV1 {
    lease: LengthLimit,
    timeout: Option<Length>,
    max_attempts: Attempts,
    backoff: BackoffV1,
    dedupe_window: Length,
    keep_finished: LengthLimit,
    keep_dead: LengthLimit,
    max_messages: Option<u64>,
    concurrency: Option<u64>,
    key_concurrency: Option<u64>,
    rate: Option<RateV1>,
    key_rate: Option<RateV1>,
    schema: Option<String>,
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct BackoffV1 {
    min: Length,
    max: Length,
}

#[derive(Deserialize)]
struct RateV1 {
    limit: u64,
    per: Length,
}

fn rate(stored: Option<RateV1>) -> Limit<Rate> {
    limit(stored.map(|rate| Rate::new(rate.limit, rate.per.0)))
}

impl From<SettingsV1> for Settings {
    fn from(stored: SettingsV1) -> Self {
        Self {
            lease: stored.lease.0,
            timeout: limit(stored.timeout.map(|length| length.0)),
            max_attempts: stored.max_attempts.0,
            backoff: Backoff { min: stored.backoff.min.0, max: stored.backoff.max.0 },
            dedupe_window: stored.dedupe_window.0,
            keep_finished: stored.keep_finished.0,
            keep_dead: stored.keep_dead.0,
            max_messages: limit(stored.max_messages),
            concurrency: limit(stored.concurrency),
            key_concurrency: limit(stored.key_concurrency),
            rate: rate(stored.rate),
            key_rate: rate(stored.key_rate),
            schema: stored.schema,
            labels: stored.labels,
            // Version 1 kept no such jobs, and a queue goes on as its user knows it.
            keep_last: 0.into(),
            ..Self::default()
        }
    }
}
