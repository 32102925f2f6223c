//! Requests and replies of the schedule and schema routes.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::value::RawValue;

use super::NewMessageJson;
use super::api::{replies, requests};
use super::values::Count;
use crate::internal::*;
use crate::schedule::{PREVIEW, Times};
use crate::{Error, Limit, NewSchedule, Overlap, Result, Run, Schedule, Schema, Timestamp, Timing};

requests! {
    /// Give `cron` or `calendar`.
    #[cfg_attr(feature = "openapi", schema(example = json!({"cron": "0 9 * * MON",
        "timezone": "Europe/Berlin", "queue": "reports", "message": {"body": "weekly"}})))]
    pub struct ScheduleRequest {
        /// Five fields, or six with seconds first, or `@hourly` and the like.
        #[serde(skip_serializing_if = "Option::is_none")]
        cron: Option<String>,
        /// Rules such as `{"rules":[{"every":"month","on":"last fri","at":"17:00"}]}`.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Object>))]
        calendar: Option<Box<RawValue>>,
        /// The IANA name of the time zone. UTC by default.
        timezone: Option<String>,
        queue: String,
        message: NewMessageJson,
        /// The schedule stops after this many runs.
        max_runs: Option<Count>,
        /// Pauses or resumes the schedule. If left out, a new schedule runs, and an existing one
        /// stays as it is.
        #[serde(skip_serializing_if = "Option::is_none")]
        paused: Option<bool>,
        /// With `skip`, no run is sent while the last one's job is unfinished.
        #[serde(skip_serializing_if = "Option::is_none")]
        overlap: Option<Overlap>,
    }

    /// Give `cron` or `calendar`.
    #[cfg_attr(feature = "openapi", schema(example = json!({"cron": "0 9 * * MON", "count": 3})))]
    pub struct PreviewRequest {
        cron: Option<String>,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Object>))]
        calendar: Option<Box<RawValue>>,
        /// The IANA name of the time zone. UTC by default.
        timezone: Option<String>,
        /// The time after which to list runs. Now by default.
        after: Option<Timestamp>,
        /// How many runs to list, from 1 to 1,000. 10 by default.
        count: Option<usize>,
    }
}

replies! {
    #[cfg_attr(feature = "openapi", schema(as = Schedule))]
    pub struct ScheduleJson {
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        cron: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Object>))]
        calendar: Option<Box<RawValue>>,
        timezone: String,
        queue: String,
        message: NewMessageJson,
        paused: bool,
        max_runs: Count,
        /// How many messages the schedule has sent.
        runs: u64,
        #[serde(default)]
        overlap: Overlap,
        /// How many runs were skipped because the last one's job was unfinished.
        #[serde(default)]
        skipped: u64,
        /// The next ten runs. There are none while the schedule is paused, or once it has ended.
        next_runs: Vec<Timestamp>,
        /// The last twenty runs, newest first.
        history: Vec<Run>,
        /// Why the run that is due could not be sent, or why the schedule cannot be read.
        last_error: Option<String>,
    }

    pub struct SchedulesReply {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<ScheduleJson>))]
        pub schedules: Vec<Schedule>,
        /// The `after` of the next page, or null.
        pub next: Option<String>,
    }

    pub struct PreviewReply {
        pub next_runs: Vec<Timestamp>,
    }

    pub struct SchemasReply {
        /// The latest version of each schema.
        pub schemas: Vec<Schema>,
        /// The `after` of the next page, or null.
        pub next: Option<String>,
    }
}

fn timing(
    cron: Option<String>,
    calendar: Option<Box<RawValue>>,
    timezone: Option<String>,
) -> Result<Timing> {
    let timing = match (cron, calendar) {
        (Some(cron), None) => Timing::cron(&cron),
        (None, Some(calendar)) => Timing::calendar(calendar.get()),
        _ => return Err(Error::invalid("give exactly one of `cron` and `calendar`")),
    };
    Ok(match timezone {
        Some(zone) => timing.timezone(&zone),
        None => timing,
    })
}

/// Returns the `cron` and `calendar` fields for times that have already been checked.
fn split(times: Times) -> (Option<String>, Option<Box<RawValue>>) {
    match times {
        Times::Cron(expression) => (Some(expression), None),
        Times::Calendar(json) => (None, RawValue::from_string(json).ok()),
    }
}

impl PreviewRequest {
    pub fn answer(self, now: Timestamp) -> Result<PreviewReply> {
        let timing = timing(self.cron, self.calendar, self.timezone)?;
        let runs = timing.runs_after(self.after.unwrap_or(now), self.count.unwrap_or(PREVIEW));
        Ok(PreviewReply { next_runs: runs? })
    }
}

impl ScheduleRequest {
    pub fn into_schedule(mut self) -> Result<NewSchedule> {
        Ok(NewSchedule::from_parts(ScheduleParts {
            timing: timing(self.cron, self.calendar, self.timezone)?,
            queue: self.queue,
            message: self.message.take_message()?,
            max_runs: self.max_runs.map_or(Limit::Unlimited, |most| most.0),
            paused: self.paused,
            overlap: self.overlap.unwrap_or_default(),
        }))
    }

    pub fn new(schedule: NewSchedule) -> Self {
        let ScheduleParts { timing, queue, message, max_runs, paused, overlap } =
            schedule.into_parts();
        let overlap = (overlap != Overlap::Allow).then_some(overlap);
        let (cron, calendar) = split(timing.times);
        let timezone = Some(timing.timezone);
        let message = NewMessageJson::of(message);
        let max_runs = Some(Count(max_runs));
        Self { cron, calendar, timezone, queue, message, max_runs, paused, overlap }
    }
}

impl Serialize for NewSchedule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        ScheduleRequest::new(self.clone()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for NewSchedule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ScheduleRequest::deserialize(deserializer)?.into_schedule().map_err(de::Error::custom)
    }
}

impl Serialize for Schedule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let schedule = self.clone();
        let (cron, calendar) = split(schedule.timing.times);
        let json = ScheduleJson {
            name: schedule.name,
            cron,
            calendar,
            timezone: schedule.timing.timezone,
            queue: schedule.queue,
            message: NewMessageJson::of(schedule.message),
            paused: schedule.paused,
            max_runs: Count(schedule.max_runs),
            runs: schedule.runs,
            overlap: schedule.overlap,
            skipped: schedule.skipped,
            next_runs: schedule.next_runs,
            history: schedule.history,
            last_error: schedule.last_error,
        };
        json.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Schedule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut json = ScheduleJson::deserialize(deserializer)?;
        let timing = timing(json.cron, json.calendar, Some(json.timezone));
        Ok(Self {
            name: json.name,
            timing: timing.map_err(de::Error::custom)?,
            queue: json.queue,
            message: json.message.take_message().map_err(de::Error::custom)?,
            paused: json.paused,
            max_runs: json.max_runs.0,
            runs: json.runs,
            overlap: json.overlap,
            skipped: json.skipped,
            next_runs: json.next_runs,
            history: json.history,
            last_error: json.last_error,
        })
    }
}
