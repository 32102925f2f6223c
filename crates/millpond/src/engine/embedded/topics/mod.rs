//! The embedded engine's topics. Each has a log of its own, so that it keeps its messages in place
//! and drops whole files. Names, retention and cursors are in the journal, and share its syncs.
//!
//! A topic's log is made before its record, and removed after the record of its deletion is synced.
//! So a record without a log is damage, and a log without a record is left over from a crash.

mod calls;
mod dead_letters;
mod log;
pub mod maintenance;
mod operations;
mod reading;
mod waiters;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millpond_core::internal::*;
use millpond_log::disk::Disk;
use millpond_log::raw;
use millpond_machine::{Context, Extent, Machine, TopicInfo, TopicNumber};
use parking_lot::Mutex;

use super::directory::{failed, is_missing, storage};
use super::journal::Journal;
use super::shared::{EngineState, Shared};
use super::storage_error;
use crate::engine::overdue::Overdue;
use crate::{Durability, Result, RetentionChange, Timestamp, Topic};
pub use log::{SIZES, TopicLog};

pub const DIR: &str = "topics";

pub type Logs = BTreeMap<TopicNumber, Arc<TopicLog>>;

pub struct Topics {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    durability: Durability,
    /// A lock that is taken while a topic is made or removed, which takes syncs, and while the
    /// broker closes.
    pub changing: Mutex<()>,
    pub visits: maintenance::Visits,
    overdue: Arc<Overdue>,
}

/// A topic as it was looked up. It may be deleted at any moment.
pub struct Found {
    pub info: TopicInfo,
    pub log: Arc<TopicLog>,
}

impl Topics {
    /// Opens the log of each topic that the machine knows. Any other log is removed if it is empty
    /// or its topic was deleted, and otherwise becomes a topic again.
    pub fn open(
        (disk, dir, durability): (Arc<dyn Disk>, &Path, Durability),
        machine: &mut Machine,
        journal: &mut Journal,
        now: Timestamp,
    ) -> Result<(Self, Logs)> {
        let (changing, visits) = Default::default();
        let overdue = journal.overdue.clone();
        let topics = Self { disk, dir: dir.join(DIR), durability, changing, visits, overdue };
        let mut logs = Logs::new();
        // A removal that a kill left unsynced must not outlast the record of the deletion.
        match topics.disk.sync_dir(&topics.dir) {
            Err(error) if !is_missing(&error) => return Err(failed("sync", &topics.dir, &error)),
            _ => {}
        }
        for number in numbers(&*topics.disk, &topics.dir)? {
            let is_known = machine.topic_info(number).is_some();
            let is_unused = || raw::is_unused(&*topics.disk, &topics.path(number));
            if !is_known && (machine.was_topic_deleted(number) || is_unused()) {
                topics.remove_log(number)?;
                continue;
            }
            if is_known
                && topics.disk.list(&topics.path(number)).is_ok_and(|names| names.is_empty())
            {
                continue;
            }
            let log = topics.open_log(number)?;
            if !is_known && log.end() == 0 {
                topics.remove_log(number)?;
                continue;
            } else if !is_known {
                machine.adopt_topic(number);
            }
            if machine.pull_back_cursors(&mut Context { now, journal }, number, log.end())? {
                // The cursors have to be durable before new messages take the offsets of those that
                // were lost.
                journal.commit()?;
                journal.store().sync().map_err(storage_error)?;
            }
            log.fit_segments(machine.topic_info(number).expect("known or adopted").retention);
            topics.visits.plan(number, std::time::Duration::ZERO);
            logs.insert(number, log);
        }
        match machine.topic_names(None).find(|(_, number)| !logs.contains_key(number)) {
            Some((name, number)) => Err(storage(format!(
                "{}, which holds topic {name:?}, is missing or empty; restore it from a backup, or \
                 go on without it after `millpond check --repair`",
                topics.path(number).display()
            ))),
            None => Ok((topics, logs)),
        }
    }

    fn path(&self, number: TopicNumber) -> PathBuf {
        self.dir.join(number.0.to_string())
    }

    fn open_log(&self, number: TopicNumber) -> Result<Arc<TopicLog>> {
        TopicLog::open(self.disk.clone(), &self.path(number), self.durability).map(Arc::new)
    }

    fn remove_log(&self, number: TopicNumber) -> Result<()> {
        let path = self.path(number);
        let removed = self.disk.remove_dir(&path).and_then(|()| self.disk.sync_dir(&self.dir));
        removed.map_err(|error| failed("remove", &path, &error))
    }
}

/// Returns the numbers of the topics that have a directory in `dir`.
pub fn numbers(disk: &dyn Disk, dir: &Path) -> Result<Vec<TopicNumber>> {
    match disk.list(dir) {
        Ok(names) => {
            let number = |name: &String| name.parse().ok().filter(|n: &u32| n.to_string() == *name);
            Ok(names.iter().filter_map(number).map(TopicNumber).collect())
        }
        Err(error) if is_missing(&error) => Ok(Vec::new()),
        Err(error) => Err(failed("list", dir, &error)),
    }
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
    fn extent(&self, now: Timestamp) -> Extent {
        self.log.extent(self.info.retention, now)
    }
}

/// Changes a topic, creating it if need be. It blocks.
fn configure(shared: &Shared, name: &str, change: &RetentionChange) -> Result<Found> {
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
    // The journal is synced in every durability mode, since a topic's log must not outlive the
    // record of its name.
    journal.sync().map_err(storage_error)?;
    found.log.fit_segments(found.info.retention);
    if !is_new {
        topics.visits.plan(number, std::time::Duration::ZERO);
    }
    Ok(found)
}

/// Deletes a topic and its log, and returns the topic as it was. It blocks.
fn delete(shared: &Shared, name: &str) -> Result<Topic> {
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
