//! ChronoQueue's calls on queues. Metadata for which millpond has a setting is read from that
//! setting, and the rest from a label.

use std::collections::BTreeMap;
use std::time::Duration;

use millpond::{Filter, Limit, Settings, SettingsChange};
use millpond_core::check;
use millpond_core::operations::{
    ConfigureQueue, CountFinished, DeleteQueue, DeleteSchedule, ListMessages, ListQueues, ShowQueue,
};
use tonic::Code;

use crate::content_types::check_content_type;
use crate::listing::{PAGE, with_prefix};
use crate::policy::Policy;
use crate::proto::message_retention_policy::Mode;
use crate::proto::*;
use crate::refusal::{Answer, Lookup, Refusal, not_negative, variant};
use crate::{Service, proto, time};

/// The label that stores a queue's ChronoQueue metadata, as JSON.
const METADATA: &str = "chronoqueue";
const CREATED_AT: &str = "chronoqueue-created-at";
const DEFAULT_LEASE: Duration = Duration::from_secs(30);
const DEFAULT_ATTEMPTS: u32 = 3;

/// A queue's name, settings and ChronoQueue metadata, which the calls on its messages need.
pub struct QueueConfig {
    pub name: String,
    pub settings: Settings,
    /// The metadata as `CreateQueue` stored it, or the default for a queue that was made another
    /// way.
    pub metadata: QueueMetadata,
}

impl QueueConfig {
    pub fn new(name: String, settings: Settings) -> Self {
        let metadata = settings.labels.get(METADATA).and_then(|json| proto::from_json(json));
        Self { name, settings, metadata: metadata.unwrap_or_default() }
    }

    pub fn created_at(&self) -> Option<millpond::Timestamp> {
        self.settings.labels.get(CREATED_AT)?.parse().ok()
    }

    pub fn check_key(&self, key: &str) -> Answer<()> {
        if self.metadata.r#type() == QueueType::Exclusive && key != self.metadata.exclusivity_key {
            let message = format!("queue {:?} is EXCLUSIVE; give its `exclusivity_key`", self.name);
            return Err(Refusal::new(Code::PermissionDenied, message));
        }
        Ok(())
    }

    fn show(self) -> Queue {
        let Self { name, settings, mut metadata } = self;
        metadata.default_max_attempts = show_attempts(settings.max_attempts);
        let lease = settings.lease.finite().map(time::duration);
        match metadata.lease_policy.as_mut().filter(|policy| policy.base_lease.is_some()) {
            Some(policy) => policy.base_lease = lease,
            None => metadata.lease_duration = lease,
        }
        let (mode, retention_seconds) = match settings.keep_finished.finite() {
            None => (Mode::RetainForever, 0),
            Some(Duration::ZERO) => (Mode::DeleteImmediately, 0),
            Some(length) => (Mode::RetainDuration, length.as_secs() as i64),
        };
        metadata.message_retention_policy =
            Some(MessageRetentionPolicy { mode: mode.into(), retention_seconds });
        Queue { name, metadata: Some(metadata) }
    }
}

/// Reads a ChronoQueue limit on attempts: -1 is unlimited, and 0 gives `None`, meaning the default.
pub fn attempts(field: &str, number: i32) -> Answer<Option<Limit<u32>>> {
    match number {
        0 => Ok(None),
        -1 => Ok(Some(Limit::Unlimited)),
        1.. => Ok(Some(Limit::Finite(number as u32))),
        _ => Err(Refusal::invalid(format!(
            "`{field}` is {number}; use 1 or more, or -1 for no limit"
        ))),
    }
}

pub fn show_attempts(limit: Limit<u32>) -> i32 {
    limit.finite().map_or(-1, saturated)
}

/// Converts a count to `i32`, giving `i32::MAX` if it does not fit.
pub fn saturated(count: impl TryInto<i32>) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

fn settings_for(metadata: &QueueMetadata) -> Answer<SettingsChange> {
    let policy = metadata.priority_config.as_ref().map_or(0, |config| config.policy);
    let policy: FairnessPolicy = variant("priority_config.policy", policy)?;
    if policy != FairnessPolicy::Strict {
        let message =
            format!("the priority policy {} is not offered; use STRICT", policy.as_str_name());
        return Err(Refusal::new(Code::Unimplemented, message));
    }
    if metadata.priority_config.as_ref().is_some_and(|config| {
        !config.priority_weights.is_empty()
            || config.age_boost_threshold.unwrap_or_default() != Default::default()
            || config.age_boost_multiplier != 0
    }) {
        let message = "priority weights and age boosts are not offered; leave them out";
        return Err(Refusal::new(Code::Unimplemented, message));
    }
    not_negative::<usize>("max_payload_size", metadata.max_payload_size)?;
    for kind in &metadata.allowed_content_types {
        check_content_type(kind, &[])?;
    }
    if !metadata.dead_letter_queue_name.is_empty() {
        check::queue(&metadata.dead_letter_queue_name)?;
    }
    let retention = metadata.message_retention_policy.unwrap_or_default();
    let keep = match variant("message_retention_policy.mode", retention.mode)? {
        Mode::DeleteImmediately if retention.retention_seconds != 0 => {
            return Err(Refusal::invalid("`retention_seconds` needs the mode RETAIN_DURATION"));
        }
        Mode::DeleteImmediately => Duration::ZERO.into(),
        Mode::RetainForever => Limit::Unlimited,
        Mode::RetainDuration => {
            Duration::from_secs(not_negative("retention_seconds", retention.retention_seconds)?)
                .into()
        }
    };
    let labels = BTreeMap::from([
        (METADATA.into(), proto::to_json(metadata).map_err(Refusal::invalid)?),
        (CREATED_AT.into(), time::now().to_string()),
    ]);
    let lease = Policy::read(metadata.lease_policy, metadata.lease_duration)?.base;
    let attempts = attempts("default_max_attempts", metadata.default_max_attempts)?;
    let change = SettingsChange::new()
        .lease(lease.unwrap_or(DEFAULT_LEASE))
        .max_attempts(attempts.unwrap_or(DEFAULT_ATTEMPTS.into()))
        .backoff(Duration::ZERO, Duration::ZERO)
        .dedupe_window(Duration::ZERO)
        .keep_finished(keep)
        .keep_last(0)
        .labels(labels);
    match variant("type", metadata.r#type)? {
        QueueType::Simple => Ok(change),
        QueueType::Exclusive if metadata.exclusivity_key.is_empty() => {
            Err(Refusal::invalid("an EXCLUSIVE queue needs an `exclusivity_key`"))
        }
        QueueType::Exclusive => Ok(change.concurrency(1)),
    }
}

impl Service {
    pub(super) async fn queue_config(&self, name: &str) -> Answer<QueueConfig> {
        Ok(QueueConfig::new(
            name.into(),
            self.caller.settings(name).await.or_missing("queue", name)?,
        ))
    }

    pub(super) async fn all_queues(&self, prefix: &str) -> Answer<Vec<millpond::Queue>> {
        let page =
            |after: String| async move { self.caller.list::<ListQueues>(Some(&after), PAGE).await };
        with_prefix(prefix, |queue: &millpond::Queue| &queue.name, page).await
    }

    pub(super) async fn create_queue(
        &self,
        request: CreateQueueRequest,
    ) -> Answer<CreateQueueResponse> {
        let name = request.name;
        let mut metadata = request.metadata.unwrap_or_default();
        if metadata.auto_create_dlq && metadata.dead_letter_queue_name.is_empty() {
            metadata.dead_letter_queue_name = format!("{name}_dlq");
        }
        let settings = settings_for(&metadata)?;
        let _creating = self.shared.creating.lock().await;
        if self.caller.settings(&name).await.if_any()?.is_some() {
            return Err(Refusal::exists("queue", &name));
        }
        // Create the DLQ first, so that the call can be repeated if it fails half way.
        let dlq = &metadata.dead_letter_queue_name;
        if metadata.auto_create_dlq
            && *dlq != name
            && self.caller.settings(dlq).await.if_any()?.is_none()
        {
            self.caller
                .call(ConfigureQueue::new(dlq, settings_for(&QueueMetadata::default())?))
                .await?;
        }
        self.caller.call(ConfigureQueue::new(&name, settings)).await?;
        Ok(CreateQueueResponse { success: true })
    }

    pub(super) async fn delete_queue(
        &self,
        request: DeleteQueueRequest,
    ) -> Answer<DeleteQueueResponse> {
        let _creating = self.shared.creating.lock().await;
        let name = self.queue_config(&request.name).await?.name;
        // Delete the queue's schedules first, since a run would create the queue again.
        for schedule in self.all_schedules("").await? {
            if schedule.queue == name {
                self.caller.call(DeleteSchedule::new(&schedule.name)).await.if_any()?;
            }
        }
        self.caller.call(DeleteQueue::new(&name)).await.or_missing("queue", &name)?;
        Ok(DeleteQueueResponse { success: true })
    }

    pub(super) async fn list_queues(
        &self,
        request: ListQueuesRequest,
    ) -> Answer<ListQueuesResponse> {
        let queues = self.all_queues(&request.prefix).await?.into_iter();
        let queues = queues.map(|queue| QueueConfig::new(queue.name, queue.settings).show());
        Ok(ListQueuesResponse { queues: queues.collect() })
    }

    pub(super) async fn get_queue_state(
        &self,
        request: GetQueueStateRequest,
    ) -> Answer<GetQueueStateResponse> {
        let name = &request.queue_name;
        let counts = self.caller.call(ShowQueue::new(name)).await.or_missing("queue", name)?.counts;
        let [done, canceled] = self.caller.call(CountFinished::new(name)).await?;
        let mut deadlines = Vec::new();
        for state in [millpond::State::Leased, millpond::State::Scheduled] {
            let first = self
                .caller
                .call(ListMessages::new(name, Filter::new().state(state).limit(1)))
                .await?
                .items
                .pop();
            deadlines.extend(first.and_then(|first| first.lease_expires_at.or(first.deliver_at)));
        }
        let counts = [
            (State::Invisible, counts.scheduled),
            (State::Pending, counts.ready),
            (State::Running, counts.leased),
            (State::Completed, done),
            (State::Canceled, canceled),
            (State::Errored, counts.dead),
        ];
        Ok(GetQueueStateResponse {
            state_counts: counts
                .map(|(state, count)| (state.as_str_name().into(), saturated(count)))
                .into(),
            earliest_deadline: deadlines.into_iter().min().map(time::timestamp),
        })
    }
}
