//! Opens a data directory, and replays its journal.

use std::io::{self, ErrorKind};
use std::path::Path;

use millpond_log::disk::{self, Disk, Lock};
use millpond_log::raw;
use millpond_machine::Machine;

use super::journal::{self, Journal};
use super::replay::replay;
use super::{Config, storage_error};
use crate::engine::NOTICE;
use crate::{Error, ErrorCode, Result};

/// The version of the directory's layout and the journal's records. The log's files have a version
/// of their own.
const FORMAT_VERSION: u32 = 2;
pub const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "millpond data directory, format ";
pub const JOURNAL_DIR: &str = "journal";

/// The state of a directory's format file.
#[derive(PartialEq)]
pub enum Format {
    /// The file names this version, which this release can read.
    Readable(u32),
    Missing,
    Damaged,
}

/// Opens or creates the data directory, and replays its journal. The returned lock covers all the
/// logs in the directory.
pub fn open(config: &Config) -> Result<(Lock, Machine, Journal)> {
    let disk = &*config.disk;
    let dir = &config.dir;
    disk::create_dir(disk, dir).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            storage(format!("{} is not a directory; choose another", dir.display()))
        }
        _ => failed("create the directory", dir, &error),
    })?;
    let lock = raw::lock(disk, dir).map_err(storage_error)?;
    let journal_dir = dir.join(JOURNAL_DIR);
    let format = read_format(disk, dir)?;
    if format == Format::Damaged {
        return Err(storage(format!(
            "{} is damaged at byte offset 0, or is not millpond's: it should read \
             \"{FORMAT_PREFIX}{FORMAT_VERSION}\"",
            dir.join(FORMAT_FILE).display()
        )));
    }
    let is_new = format == Format::Missing;
    // The format file is written last, so if it exists, an empty journal means lost data.
    if !is_new && disk.list(&journal_dir).map_or_else(|e| is_missing(&e), |names| names.is_empty())
    {
        let path = journal_dir.display();
        return Err(storage(format!("{path} is missing or empty; restore it from a backup")));
    }
    let sizes = journal::sizes(config.segment_bytes);
    let appender =
        raw::open_unlocked(config.disk.clone(), &journal_dir, sizes).map_err(storage_error)?;
    let machine = replay(&appender.store().segments(), config.policy.clone())?;
    // The format is written after the replay, so that a journal that cannot be read keeps its
    // version. It is written before any new record, which an earlier release might not understand.
    let written = if is_new { write_format(disk, dir) } else { raise_format(disk, dir) };
    written.map_err(|error| failed("write", &dir.join(FORMAT_FILE), &error))?;
    if let Format::Readable(old @ ..FORMAT_VERSION) = format {
        tracing::info!(target: NOTICE, "upgraded {} from format {old} to {FORMAT_VERSION}", dir.display());
    }
    for error in machine.unreadable_schedules() {
        tracing::error!("{error}");
    }
    let journal = Journal::new(appender, machine.usage());
    Ok((lock, machine, journal))
}

/// Reads the format file. Fails if it names a newer format than this release reads.
pub fn read_format(disk: &dyn Disk, dir: &Path) -> Result<Format> {
    let path = dir.join(FORMAT_FILE);
    let text = match disk::read_start(disk, &path, 256) {
        Ok(text) => String::from_utf8_lossy(&text).into_owned(),
        Err(error) if is_missing(&error) => return Ok(Format::Missing),
        Err(error) => return Err(failed("read", &path, &error)),
    };
    match text.strip_prefix(FORMAT_PREFIX).and_then(|rest| rest.trim().parse::<u32>().ok()) {
        Some(found @ ..=FORMAT_VERSION) => Ok(Format::Readable(found)),
        Some(found) => Err(storage(format!(
            "{} has format version {found}, but this release reads up to {FORMAT_VERSION}; \
             upgrade millpond",
            path.display()
        ))),
        None => Ok(Format::Damaged),
    }
}

fn format_text() -> String {
    format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n")
}

pub fn write_format(disk: &dyn Disk, dir: &Path) -> io::Result<()> {
    disk::create_whole(disk, &dir.join(FORMAT_FILE), format_text().as_bytes())
}

/// Writes this release's format version to the format file and syncs it, so that earlier releases
/// refuse the directory.
///
/// It writes even if the file reads right, since the last process may have died before its sync. It
/// writes in place, which works on a full disk, and cannot tear because only one byte changes.
fn raise_format(disk: &dyn Disk, dir: &Path) -> io::Result<()> {
    let path = dir.join(FORMAT_FILE);
    let text = format_text();
    let old = disk::read_start(disk, &path, text.len() + 1)?;
    let changed_bytes = old.iter().zip(text.as_bytes()).filter(|(old, new)| old != new).count();
    if old.len() != text.len() || changed_bytes > 1 {
        return write_format(disk, dir);
    }
    let file = disk.open(&path)?;
    file.write_at(0, text.as_bytes())?;
    file.sync()?;
    disk.sync_dir(dir)
}

pub fn is_missing(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
}

pub fn failed(action: &str, path: &Path, error: &io::Error) -> Error {
    storage(format!("cannot {action} {}: {error}", path.display()))
}

pub fn storage(message: String) -> Error {
    Error::new(ErrorCode::Storage, message)
}
