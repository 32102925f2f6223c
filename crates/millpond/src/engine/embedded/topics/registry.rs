//! Finds, creates, describes and deletes topics, keeping their records and their logs in step.

use std::sync::Arc;

use millpond_core::internal::*;
use millpond_machine::{Extent, TopicInfo};

use super::super::directory::storage;
use super::super::shared::{EngineState, Shared};
use super::super::storage_error;
use super::TopicLog;
use crate::{Result, RetentionChange, Timestamp, Topic};

/// A topic as it was looked up. It may be deleted at any moment.
pub struct Found {
    pub info: TopicInfo,
    pub log: Arc<TopicLog>,
}

impl EngineState {
    pub fn find_topic(&self, name: &str) -> Option<Found> {
        let info = self.machine.find_topic(name)?;
        Some(Found { info, log: self.topic_logs[&info.number].clone() })
    }

    /// Fails if some topic takes no more messages.
    pub fn check_topics(&self) -> Result<()> {
        let mut logs = self.topic_logs.iter();
        let Some((failed, fault)) = logs.find_map(|(number, log)| Some((*number, log.fault()?)))
        else {
            return Ok(());
        };
        let name = self.machine.topic_names(None).find(|(_, number)| *number == failed);
        let name = name.map(|(name, _)| name).unwrap_or_default();
        Err(storage(format!("topic {name:?} takes no messages: {fault}")))
    }
}

impl Found {
    /// Describes the topic, or returns `None` if it has been deleted.
    pub fn describe(&self, shared: &Shared) -> Result<Option<Topic>> {
        let now = shared.clock.now();
        let extent = self.extent(now);
        let mut topic = shared
            .locked(|state| Ok(state.machine.describe_topic(self.info.number, extent, now)))?;
        if let Some(topic) = &mut topic {
            topic.fault = self.log.fault();
        }
        Ok(topic)
    }

    /// Returns the log's extent under the retention that the topic had when it was looked up.
    pub fn extent(&self, now: Timestamp) -> Extent {
        self.log.extent(self.info.retention, now)
    }
}

/// Changes a topic, creating it if need be. It blocks.
pub fn configure(shared: &Shared, name: &str, change: &RetentionChange) -> Result<Found> {
    let topics = &shared.topics;
    let _changing = topics.changing.lock();
    let (number, existing) = shared.locked(|state| match state.find_topic(name) {
        Some(found) => Ok((found.info.number, Some(found.log))),
        None => Ok((state.machine.reserve_topic(name, change)?, None)),
    })?;
    let is_new = existing.is_none();
    let configured = existing.map_or_else(|| topics.open_log(number), Ok).and_then(|log| {
        shared.locked(|state| {
            if is_new || *change != RetentionChange::new() {
                state.run(|machine, cx| machine.configure_topic(cx, number, name, change))?;
                state.topic_logs.insert(number, log);
            }
            Ok((state.find_topic(name).expect("just made"), state.journal.store().clone()))
        })
    });
    let (found, journal) = configured.inspect_err(|error| {
        // After a storage failure the topic's record may have been written, so the log stays. If
        // this removal fails, the next start removes the log.
        if is_new && error.code() != crate::ErrorCode::Storage {
            let _ = topics.remove_log(number);
        }
    })?;
    // The journal is synced in every durability mode, or a power cut could leave a topic's log
    // without the record that names it.
    journal.sync().map_err(storage_error)?;
    found.log.fit_segments(found.info.retention);
    if !is_new {
        topics.visits.plan(number, std::time::Duration::ZERO);
    }
    Ok(found)
}

/// Deletes a topic and its log, and returns the topic as it was. It blocks.
pub fn delete(shared: &Shared, name: &str) -> Result<Topic> {
    let _changing = shared.topics.changing.lock();
    let found =
        shared.locked(|state| state.find_topic(name).ok_or_else(|| Topic::not_found(name)))?;
    let number = found.info.number;
    let topic = found.describe(shared)?.ok_or_else(|| Topic::not_found(name))?;
    let journal = shared.locked(|state| {
        state.run(|machine, cx| machine.delete_topic(cx, number))?;
        state.topic_logs.remove(&number);
        shared.topics.overdue.forget(name);
        Ok(state.journal.store().clone())
    })?;
    found.log.stop();
    journal.sync().map_err(storage_error)?;
    shared.topics.remove_log(number)?;
    Ok(topic)
}
