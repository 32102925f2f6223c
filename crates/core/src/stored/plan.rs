//! The stored JSON of a schedule's plan: its times, its queue and its message.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::values::{Attempts, Length, LengthLimit, limit};
use crate::check::MAX_COUNT;
use crate::internal::*;
use crate::schedule::Times;
use crate::{Backoff, Due, JobOptions, NewMessage, NewSchedule, Overlap, Timing};

/// A schedule's plan as it is stored. An unknown field makes it unreadable, since a run that
/// ignored the field would be wrong.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredPlan {
    #[serde(skip_serializing_if = "Option::is_none")]
    cron: Option<String>,
    /// Whether a run must match both the cron expression's day of the month and its weekday, when
    /// one of them starts with `*/`. If false, either is enough, as in version 1 of the format.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    both_days: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    calendar: Option<Box<RawValue>>,
    timezone: String,
    queue: String,
    message: StoredMessage,
    max_runs: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paused: Option<bool>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    skips_overlap: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_type: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    headers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay: Option<Length>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<Length>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_attempts: Option<Attempts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<LengthLimit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timeout: Option<LengthLimit>,
    /// The shortest and the longest wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    backoff: Option<[Length; 2]>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    replace: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_delay: Option<Length>,
}

impl StoredPlan {
    /// Converts a plan that has passed its checks. So its calendar is valid JSON, and its message
    /// has no id, `deliver_at` or bundle.
    pub fn new(plan: NewSchedule) -> Self {
        let both_days = plan.parts().timing.needs_both_days();
        let ScheduleParts {
            timing: Timing { times, timezone },
            queue,
            message,
            max_runs,
            paused,
            overlap,
        } = plan.into_parts();
        let (cron, calendar) = match times {
            Times::Cron(expression) => (Some(expression), None),
            Times::Calendar(json) => (None, RawValue::from_string(json).ok()),
        };
        let max_runs = max_runs.finite().map(|runs| runs.min(MAX_COUNT));
        Self {
            cron,
            both_days,
            calendar,
            timezone,
            queue,
            message: StoredMessage::new(message),
            max_runs,
            paused,
            skips_overlap: overlap == Overlap::Skip,
        }
    }

    pub fn read(self) -> Result<NewSchedule, String> {
        let timing = match (self.cron, self.calendar) {
            (Some(expression), None) if self.both_days => Timing::cron(&expression),
            (Some(expression), None) => Timing::cron(&expression).with_either_day(),
            (None, Some(json)) => Timing::calendar(json.get()),
            _ => return Err("it needs exactly one of `cron` and `calendar`".into()),
        };
        let timing = timing.timezone(&self.timezone);
        // Without this check, a malformed timing would look like a schedule that has ended.
        timing.check().map_err(|error| error.to_string())?;
        let message = self.message.read()?;
        let max_runs = limit(self.max_runs);
        Ok(NewSchedule::from_parts(ScheduleParts {
            timing,
            queue: self.queue,
            message,
            max_runs,
            paused: self.paused,
            overlap: if self.skips_overlap { Overlap::Skip } else { Overlap::Allow },
        }))
    }
}

impl StoredMessage {
    fn new(message: NewMessage) -> Self {
        let MessageParts {
            body,
            id: _,
            key,
            content_type,
            headers,
            priority,
            due,
            ttl,
            max_attempts,
            lease,
            options,
        } = message.into_parts();
        let options = options.unwrap_or_default();
        let (body, body_base64) = match String::from_utf8(body) {
            Ok(text) => (Some(text), None),
            Err(binary) => (None, Some(BASE64_STANDARD.encode(binary.as_bytes()))),
        };
        Self {
            body,
            body_base64,
            key,
            content_type,
            headers,
            priority: (priority > 0).then_some(priority),
            delay: if let Some(Due::After(delay)) = due { Some(Length(delay)) } else { None },
            ttl: ttl.map(Length),
            max_attempts: max_attempts.map(Attempts),
            lease: lease.map(LengthLimit),
            timeout: options.timeout.map(LengthLimit),
            backoff: options.backoff.map(|wait| [wait.min, wait.max].map(Length)),
            replace: options.replace,
            max_delay: options.max_delay.map(Length),
        }
    }

    fn read(self) -> Result<NewMessage, String> {
        let body = match (self.body, self.body_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => {
                BASE64_STANDARD.decode(encoded).map_err(|error| error.to_string())?
            }
            _ => return Err("its message needs exactly one of `body` and `body_base64`".into()),
        };
        let options = JobOptions {
            timeout: self.timeout.map(|timeout| timeout.0),
            backoff: self.backoff.map(|[min, max]| Backoff { min: min.0, max: max.0 }),
            replace: self.replace,
            max_delay: self.max_delay.map(|length| length.0),
            ..JobOptions::default()
        };
        Ok(NewMessage::from_parts(MessageParts {
            body,
            id: None,
            key: self.key,
            content_type: self.content_type,
            headers: self.headers,
            priority: self.priority.unwrap_or(0),
            due: self.delay.map(|delay| Due::After(delay.0)),
            ttl: self.ttl.map(|ttl| ttl.0),
            max_attempts: self.max_attempts.map(|attempts| attempts.0),
            lease: self.lease.map(|lease| lease.0),
            options: options.boxed(),
        }))
    }
}
