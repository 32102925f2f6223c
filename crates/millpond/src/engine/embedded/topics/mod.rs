//! The embedded engine's topics. Each has a log of its own, so that it keeps its messages in place
//! and drops whole files. Names, retention and cursors are in the journal, and share its syncs.
//!
//! A topic's log is made before its record, and removed after the record of its deletion is synced.
//! So a record without a log is damage. A log without a record is left over from a crash, or has
//! lost its record in a repair of the journal.

mod calls;
mod dead_letters;
mod log;
pub mod maintenance;
mod operations;
mod reading;
pub mod registry;
mod search;
mod visits;
mod waiters;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millpond_log::disk::Disk;
use millpond_log::raw;
use millpond_machine::{Context, Machine, TopicNumber};
use parking_lot::Mutex;

use super::directory::{failed, is_missing, storage};
use super::journal::Journal;
use super::storage_error;
use crate::engine::overdue::Overdue;
use crate::{Durability, Result, Timestamp};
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
    pub visits: visits::Visits,
    overdue: Arc<Overdue>,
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
        // A killed process may have removed a topic's log without syncing the directory. It is
        // synced now, or a power cut could bring the log back once its deletion record is
        // compacted.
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
                // The log has lost its tail, so cursors past its end were moved back. That has to
                // be durable before new messages reuse the lost offsets, or groups could skip them.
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
