//! Verifies a directory that no broker has open, and repairs it. The directory is a data directory,
//! or that of a single log of `millpond-log`.

#![allow(missing_docs, reason = "it is hidden, for the command line alone")]

use std::path::{Path, PathBuf};
use std::sync::Arc;

use millpond_core::Policy;
use millpond_log::disk::{Disk, Lock, OsDisk};
use millpond_log::raw;
use millpond_machine::{Location, Placement, Record, Replay};

use super::directory::{self, FORMAT_FILE, JOURNAL_DIR, failed, storage};
use super::{journal, storage_error, topics};
use crate::options::SEGMENT_BYTES;
use crate::{Error, Result};
pub use millpond_log::raw::Damage;

/// The kind of data that a checked log holds.
pub enum LogKind {
    Journal,
    Topic(String),
    /// The directory is a log of `millpond-log`'s.
    Messages,
}

/// The result of checking one log.
pub struct Finding {
    pub dir: PathBuf,
    pub kind: LogKind,
    pub report: raw::Report,
    /// The path to which a repair moved the damaged log, if there was one to keep.
    pub original: Option<PathBuf>,
}

/// Returns the total of bytes that [`check`] reports as its progress, without a repair.
pub fn size(dir: &Path) -> u64 {
    let topics_dir = dir.join(topics::DIR);
    let numbers = topics::numbers(&OsDisk, &topics_dir).unwrap_or_default().into_iter();
    let logs = numbers.map(|number| topics_dir.join(number.0.to_string()));
    let files =
        logs.chain([dir.to_owned(), dir.join(JOURNAL_DIR)]).flat_map(std::fs::read_dir).flatten();
    let segments = files.flatten().filter(|file| file.path().extension() == Some("seg".as_ref()));
    segments.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
}

/// Checks each log in `dir`, and blocks until that is done. Without `repair` it changes nothing.
pub fn check(dir: &Path, repair: bool, progress: &mut dyn FnMut(u64)) -> Result<Vec<Finding>> {
    let mut checker = Checker { repair, progress };
    checker.resume(dir)?;
    let names = OsDisk.list(dir).map_err(|error| failed("read", dir, &error))?;
    if names.iter().any(|name| name == "manifest" || name.ends_with(".seg")) {
        // This log may belong to a data directory, whose logs have no locks of their own. If so,
        // the data directory is locked instead.
        let absolute = dir.canonicalize().map_err(|error| failed("find", dir, &error))?;
        let owner = absolute
            .ancestors()
            .take(3)
            .find(|dir| dir.join(FORMAT_FILE).is_file() && dir.join(JOURNAL_DIR).is_dir());
        let _lock = checker.lock(owner.unwrap_or(dir))?;
        return Ok(vec![checker.log(dir, LogKind::Messages, &mut |_| Ok(()))?]);
    } else if !names.iter().any(|name| name == FORMAT_FILE || name == JOURNAL_DIR) {
        return Err(Error::invalid(format!(
            "{} is not a millpond data directory or log",
            dir.display()
        )));
    }

    let _lock = checker.lock(dir)?;
    let format_is_damaged = directory::read_format(&OsDisk, dir)? == directory::Format::Damaged;
    let journal_dir = dir.join(JOURNAL_DIR);
    let mut replay = Replay::new(Policy::default(), 0);
    let mut count = 0;
    let mut journal = checker.log(&journal_dir, LogKind::Journal, &mut |record| {
        count += 1;
        let placement = Placement { location: Location(count), bytes: record.len() as u32 };
        let unreadable = || {
            storage(format!("{} has a record that this release cannot read", journal_dir.display()))
        };
        Record::decode(record)
            .map(|(record, _)| replay.apply(record, placement))
            .map_err(|_| unreadable())
    })?;
    let mut machine = replay.finish();
    if format_is_damaged {
        let path = dir.join(FORMAT_FILE);
        let reason = "it does not name a format";
        if repair {
            let kept = OsDisk.rename(&path, &path.with_extension("damaged"));
            kept.and_then(|()| directory::write_format(&OsDisk, dir))
                .map_err(|e| failed("write", &path, &e))?;
        }
        journal.report.damage.push(Damage { path, bytes: 0..0, reason, lost: Some(0..0) });
    }

    let topics_dir = dir.join(topics::DIR);
    for number in topics::numbers(&OsDisk, &topics_dir)? {
        if machine.topic_info(number).is_none() && !machine.was_topic_deleted(number) {
            machine.adopt_topic(number);
        }
    }
    let mut findings = vec![journal];
    for (name, number) in machine.topic_names(None) {
        let dir = topics_dir.join(number.0.to_string());
        findings.push(checker.log(&dir, LogKind::Topic(name.into()), &mut |_| Ok(()))?);
    }
    Ok(findings)
}

struct Checker<'a> {
    repair: bool,
    progress: &'a mut dyn FnMut(u64),
}

impl Checker<'_> {
    fn lock(&self, dir: &Path) -> Result<Lock> {
        let lock = if self.repair { raw::lock(&OsDisk, dir) } else { raw::lock_to_read(dir) };
        lock.map_err(storage_error)
    }

    /// Finishes a repair that was cut short, or fails if this run is not to repair.
    fn resume(&self, dir: &Path) -> Result<()> {
        match raw::is_half_repaired(dir) {
            true if self.repair => raw::finish_repair(dir).map_err(storage_error),
            true => {
                Err(storage(format!("the repair of {} was cut short; add --repair", dir.display())))
            }
            false => Ok(()),
        }
    }

    fn log(
        &mut self,
        dir: &Path,
        kind: LogKind,
        each: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<Finding> {
        let sizes = match kind {
            LogKind::Topic(_) => topics::SIZES,
            _ => journal::sizes(SEGMENT_BYTES),
        };
        self.resume(dir)?;
        let mut finding =
            Finding { dir: dir.to_owned(), kind, report: Default::default(), original: None };
        if !dir.exists() {
            let reason = "the directory is missing";
            finding.report.damage.push(Damage {
                path: dir.to_owned(),
                bytes: 0..0,
                reason,
                lost: None,
            });
            if self.repair {
                raw::open(Arc::new(OsDisk), dir, sizes).map_err(storage_error)?;
            }
            return Ok(finding);
        }

        let mut result = Ok(());
        let mut intact = |_, entry: &[u8]| {
            result = std::mem::replace(&mut result, Ok(())).and_then(|()| each(entry));
            Ok(())
        };
        finding.report = raw::check(dir, self.progress, &mut intact).map_err(storage_error)?;
        result?;
        if self.repair && !finding.report.damage.is_empty() {
            finding.original = Some(raw::repair(dir, sizes).map_err(storage_error)?);
        }
        Ok(finding)
    }
}

/// Returns whether a broker has ever been opened on `dir`.
pub fn is_data_directory(dir: &Path) -> bool {
    dir.join(JOURNAL_DIR).exists()
}
