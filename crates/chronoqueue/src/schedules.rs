//! ChronoQueue's calls on schedules. Each is stored as a millpond schedule, and a header of its
//! message keeps the timing as the client wrote it.

use millpond::internals::*;
use millpond::{Limit, NewSchedule, Timing};
use millpond_core::operations::{
    DeleteSchedule, FindLease, ListSchedules, PauseSchedule, ResumeSchedule, SetSchedule,
};

use crate::calendar::{self, CalendarError};
use crate::listing::{self, PAGE, with_prefix};
use crate::messages::{MessageList, show};
use crate::payload::{self, SCHEDULE_HEADER};
use crate::proto::schedule::metadata::{ScheduleConfig, State as Status};
use crate::proto::*;
use crate::queues::saturated;
use crate::refusal::{Answer, Lookup, Refusal, not_negative, required, variant};
use crate::validation::Checker;
use crate::{Service, blocking, posting, proto, time};

const DEFAULT_PREVIEW: usize = 10;
const LONGEST_PREVIEW: usize = 100;

fn timing_of(written: &schedule::Metadata) -> Answer<Timing> {
    match required("cron_schedule` or `calendar_schedule", written.schedule_config.as_ref())? {
        ScheduleConfig::CronSchedule(cron) => {
            let cron = cron.trim();
            let zoned = cron.strip_prefix("CRON_TZ=").or(cron.strip_prefix("TZ="));
            let (zone, cron) =
                zoned.and_then(|rest| rest.split_once(' ')).unwrap_or((&written.timezone, cron));
            // In ChronoQueue `?` only means `*`, so it is replaced. Left in, it could suggest
            // Quartz's cron, which numbers the weekdays differently.
            let timing = Timing::cron(&cron.replace('?', "*")).with_either_day();
            Ok(timing.timezone(if zone.is_empty() { "UTC" } else { zone }))
        }
        ScheduleConfig::CalendarSchedule(given) => {
            let created_at = time::moment("created_at", written.created_at)?.unwrap_or_default();
            Ok(calendar::timing(given, &written.timezone, created_at)?)
        }
    }
}

/// Returns the message that a schedule sends, in ChronoQueue's form.
fn template(schedule: &millpond::Schedule) -> Metadata {
    let (body, content_type, headers, priority) = schedule.message.content();
    Metadata { priority: priority.into(), ..payload::read(body, content_type, headers) }
}

fn show_schedule(schedule: &millpond::Schedule) -> schedule::Metadata {
    let timing = &schedule.timing;
    let (_, _, headers, _) = schedule.message.content();
    let mut written: schedule::Metadata =
        headers.get(SCHEDULE_HEADER).and_then(|json| proto::from_json(json)).unwrap_or_default();
    // If the timing saved in the header differs from the schedule's real one, the schedule was set
    // through another protocol, so show the real one.
    if timing_of(&written).ok().as_ref() != Some(timing) {
        written.schedule_config =
            timing.as_cron().map(|cron| ScheduleConfig::CronSchedule(cron.into()));
        written.timezone = timing.timezone_name().into();
    }
    let (state, state_message) = match &schedule.last_error {
        Some(error) => (Status::Errored, &**error),
        None if schedule.paused => (Status::Paused, ""),
        None if Limit::Finite(schedule.runs) >= schedule.max_runs => {
            (Status::Paused, "it has had its `max_messages`")
        }
        None if schedule.next_runs.is_empty() => (Status::Scheduled, "its last run is past"),
        None => (Status::Scheduled, ""),
    };
    let message = template(schedule);
    let last_run = schedule.history.first().map(|run| time::timestamp(run.sent_at));
    let next_runs: Vec<_> = schedule.next_runs.iter().copied().map(time::timestamp).collect();
    let max_runs = schedule.max_runs.finite();
    let max_messages =
        max_runs.map_or(written.max_messages, |most| most.try_into().unwrap_or(i64::MAX));
    schedule::Metadata {
        payload: message.payload,
        priority: message.priority,
        lease_duration: message.lease_duration,
        state: state.into(),
        state_message: state_message.into(),
        queue_name: schedule.queue.clone(),
        message_ids: schedule.history.iter().rev().map(|run| run.id.clone()).collect(),
        next_run: next_runs.first().copied(),
        next_runs,
        last_run,
        updated_at: last_run.or(written.created_at),
        has_max_messages: max_messages > 0,
        max_messages,
        ..written
    }
}

fn with_id(schedule: millpond::Schedule) -> Schedule {
    Schedule { metadata: Some(show_schedule(&schedule)), schedule_id: schedule.name }
}

/// Returns the calendar's next `count` runs.
fn preview(
    given: Option<CalendarSchedule>,
    count: usize,
) -> Result<PreviewCalendarScheduleResponse, CalendarError> {
    let now = time::now();
    let timing = calendar::timing(&required("calendar_schedule", given)?, "", now)?;
    let runs = timing.runs_after(now, count).map_err(Refusal::from)?;
    Ok(PreviewCalendarScheduleResponse {
        total_count: saturated(runs.len()),
        execution_times: runs.into_iter().map(time::timestamp).collect(),
        timezone: timing.timezone_name().into(),
        preview_start: Some(time::timestamp(now)),
    })
}

impl Service {
    pub(super) async fn all_schedules(&self, prefix: &str) -> Answer<Vec<millpond::Schedule>> {
        let page = |after: String| async move {
            self.caller.list::<ListSchedules>(Some(&after), PAGE).await
        };
        with_prefix(prefix, |schedule: &millpond::Schedule| &schedule.name, page).await
    }

    async fn stored_schedule(&self, id: &str) -> Answer<millpond::Schedule> {
        self.caller.schedule(id).await.or_missing("schedule", id)
    }

    pub(super) async fn create_schedule(
        &self,
        request: CreateScheduleRequest,
    ) -> Answer<CreateScheduleResponse> {
        let Schedule { schedule_id: id, metadata } = required("schedule", request.schedule)?;
        let given = required("metadata", metadata)?;
        let _creating = self.shared.creating.lock().await;
        let queue = self.queue_config(&given.queue_name).await?;
        if self.caller.schedule(&id).await.if_any()?.is_some() {
            return Err(Refusal::exists("schedule", &id));
        } else if !given.exclusivity_key.is_empty() {
            queue.check_key(&given.exclusivity_key)?;
        }
        let is_paused = match variant("state", given.state)? {
            Status::Scheduled => false,
            Status::Paused => true,
            _ => return Err(Refusal::invalid("a new schedule's `state` is SCHEDULED or PAUSED")),
        };
        let most = not_negative("max_messages", given.max_messages)?;
        if given.has_max_messages != (most > 0) {
            return Err(Refusal::invalid(
                "give `has_max_messages` with a `max_messages` above 0, or neither",
            ));
        }
        // A `max_messages` of 1 sets no limit on runs, since ChronoQueue's command line always
        // sends 1, meaning one message for each run.
        let max_runs = if most > 1 { Limit::Finite(most) } else { Limit::Unlimited };
        let written = schedule::Metadata {
            schedule_config: given.schedule_config,
            timezone: given.timezone,
            exclusivity_key: given.exclusivity_key,
            max_messages: (most == 1).into(),
            created_at: Some(time::timestamp(time::now())),
            ..Default::default()
        };
        let timing = timing_of(&written)?;
        let message = Metadata {
            payload: Some(given.payload.unwrap_or_default()),
            priority: given.priority,
            lease_duration: given.lease_duration,
            ..Metadata::default()
        };
        let message = posting::prepare(message, &queue, &mut Checker::new(self)).await?;
        let message =
            message.header(SCHEDULE_HEADER, proto::to_json(&written).map_err(Refusal::invalid)?);
        let schedule =
            NewSchedule::new(timing, &queue.name, message).max_runs(max_runs).paused(is_paused);
        self.caller.call(SetSchedule::new(&id, schedule)).await?;
        Ok(CreateScheduleResponse { success: true })
    }

    pub(super) async fn delete_schedule(
        &self,
        request: DeleteScheduleRequest,
    ) -> Answer<DeleteScheduleResponse> {
        self.caller
            .call(DeleteSchedule::new(&request.schedule_id))
            .await
            .or_missing("schedule", &request.schedule_id)?;
        Ok(DeleteScheduleResponse { success: true })
    }

    pub(super) async fn get_schedule(
        &self,
        request: GetScheduleRequest,
    ) -> Answer<GetScheduleResponse> {
        Ok(GetScheduleResponse {
            schedule: Some(with_id(self.stored_schedule(&request.schedule_id).await?)),
        })
    }

    pub(super) async fn list_schedules(
        &self,
        request: ListSchedulesRequest,
    ) -> Answer<ListSchedulesResponse> {
        let all = self.all_schedules(&request.prefix).await?;
        Ok(ListSchedulesResponse { schedules: all.into_iter().map(with_id).collect() })
    }

    pub(super) async fn get_schedule_history(
        &self,
        request: GetScheduleHistoryRequest,
    ) -> Answer<GetScheduleHistoryResponse> {
        let limit = listing::limit(request.limit)?;
        let schedule = self.stored_schedule(&request.schedule_id).await?;
        let queue = self.caller.settings(&schedule.queue).await.if_any()?;
        let mut listed = MessageList::up_to(limit);
        let queue =
            queue.map(|settings| super::queues::QueueConfig::new(schedule.queue.clone(), settings));
        for run in schedule.history.iter().take(limit) {
            let kept = self.caller.call(FindLease::new(&schedule.queue, &run.id)).await.if_any()?;
            listed.push_if_room(match kept.zip(queue.as_ref()) {
                Some(((message, _), queue)) => show(message, queue),
                None => {
                    let metadata =
                        Metadata { state: State::Completed.into(), ..template(&schedule) };
                    Message { message_id: run.id.clone(), metadata: Some(metadata) }
                }
            });
        }
        let schedule::Metadata { next_run, last_run, created_at, updated_at, .. } =
            show_schedule(&schedule);
        let messages = listed.messages;
        let schedule_id = schedule.name;
        let history =
            ScheduleHistory { messages, schedule_id, next_run, last_run, created_at, updated_at };
        Ok(GetScheduleHistoryResponse { schedule_history: Some(history) })
    }

    pub(super) async fn pause_schedule(
        &self,
        request: PauseScheduleRequest,
    ) -> Answer<PauseScheduleResponse> {
        self.caller
            .call(PauseSchedule::new(&request.schedule_id))
            .await
            .or_missing("schedule", &request.schedule_id)?;
        Ok(PauseScheduleResponse { success: true })
    }

    pub(super) async fn resume_schedule(
        &self,
        request: ResumeScheduleRequest,
    ) -> Answer<ResumeScheduleResponse> {
        let id = &request.schedule_id;
        let state = show_schedule(&self.stored_schedule(id).await?).state();
        if state != Status::Paused {
            return Err(Refusal::wrong_state(format!(
                "schedule {id:?} is {}, not PAUSED",
                state.as_str_name()
            )));
        }
        self.caller.call(ResumeSchedule::new(id)).await.or_missing("schedule", id)?;
        Ok(ResumeScheduleResponse { success: true })
    }

    pub(super) async fn validate_calendar_schedule(
        &self,
        request: ValidateCalendarScheduleRequest,
    ) -> Answer<ValidateCalendarScheduleResponse> {
        let Some(error) = blocking(|| Ok(preview(request.calendar_schedule, 1).err())).await?
        else {
            return Ok(ValidateCalendarScheduleResponse { valid: true, ..Default::default() });
        };
        let rule_index = error.1.map_or(-1, saturated);
        let message = error.0.message.clone();
        let issue =
            ValidationIssue { severity: "error".into(), rule_index, message, ..Default::default() };
        let error_message = Refusal::from(error).message;
        Ok(ValidateCalendarScheduleResponse {
            valid: false,
            error_message,
            validation_issues: vec![issue],
        })
    }

    pub(super) async fn preview_calendar_schedule(
        &self,
        request: PreviewCalendarScheduleRequest,
    ) -> Answer<PreviewCalendarScheduleResponse> {
        let count = Some(not_negative::<usize>("count", request.count)?).filter(|count| *count > 0);
        let count = count.unwrap_or(DEFAULT_PREVIEW).min(LONGEST_PREVIEW);
        blocking(move || Ok(preview(request.calendar_schedule, count)?)).await
    }
}
