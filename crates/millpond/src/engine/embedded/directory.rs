//! Opens a data directory, and replays its journal.

use std::io::{self, ErrorKind};
use std::path::Path;

use millpond_core::machine::{Location, Machine, Placement};
use millpond_log::disk::{self, Disk};
use millpond_log::raw::{self, FRAME_HEADER_BYTES, SegmentSizes};

use super::journal::{FIRST_SEGMENT_BYTES, Journal};
use super::{Config, storage_error};
use crate::{Error, ErrorCode, Result};

/// Covers the directory's layout and the journal's records. The log's files have their own.
const FORMAT_VERSION: u32 = 1;
const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "millpond data directory, format ";
const JOURNAL_DIR: &str = "journal";

pub fn open(config: &Config) -> Result<(Machine, Journal)> {
    let (disk, dir) = (&*config.disk, &config.dir);
    let journal_dir = dir.join(JOURNAL_DIR);
    let is_new = !check_format(disk, dir)?;
    // The format file is written last, so with it there, an empty journal has been lost.
    if !is_new && disk.list(&journal_dir).map_or_else(|e| is_missing(&e), |names| names.is_empty())
    {
        let path = journal_dir.display();
        return Err(storage(format!("{path} is missing or empty; restore it from a backup")));
    }
    let first_bytes = FIRST_SEGMENT_BYTES.min(config.segment_bytes);
    let sizes = SegmentSizes { first_bytes, max_bytes: config.segment_bytes, growth: 2 };
    let appender = raw::open(config.disk.clone(), &journal_dir, sizes).map_err(storage_error)?;
    if is_new {
        write_format(disk, dir).map_err(|error| failed("write", &dir.join(FORMAT_FILE), &error))?;
    }

    let mut machine = Machine::new(config.policy.clone(), random_seed());
    for segment in appender.store().segments() {
        for entry in segment.entries() {
            let raw::Entry { position, payload, .. } = entry.map_err(storage_error)?;
            let bytes = (FRAME_HEADER_BYTES + payload.len()) as u32;
            let placement = Placement { location: Location(position.0), bytes };
            machine.replay(payload, placement).map_err(|_| unreadable(&segment, position))?;
        }
    }
    machine.finish_replay();
    let journal = Journal::new(appender, machine.usage());
    Ok((machine, journal))
}

/// From the operating system, by way of the standard library's hash keys.
fn random_seed() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

pub fn unreadable(segment: &raw::Segment, position: raw::Position) -> Error {
    storage(format!(
        "{} has a record at byte offset {} that this release cannot read; upgrade millpond",
        segment.path().display(),
        position.byte()
    ))
}

/// Whether the directory has a format file. It is an error if that is not one that we can read.
fn check_format(disk: &dyn Disk, dir: &Path) -> Result<bool> {
    let path = dir.join(FORMAT_FILE);
    let text = match disk::read_start(disk, &path, 256) {
        Ok(text) => String::from_utf8_lossy(&text).into_owned(),
        Err(error) if is_missing(&error) => return Ok(false),
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            return Err(storage(format!("{} is not a directory; choose another", dir.display())));
        }
        Err(error) => return Err(failed("read", &path, &error)),
    };
    let path = path.display();
    match text.strip_prefix(FORMAT_PREFIX).and_then(|rest| rest.trim().parse::<u32>().ok()) {
        Some(..=FORMAT_VERSION) => Ok(true),
        Some(found) => Err(storage(format!(
            "{path} has format version {found}, but this release reads up to {FORMAT_VERSION}; \
             upgrade millpond"
        ))),
        None => Err(storage(format!(
            "{path} is damaged at byte offset 0, or is not millpond's: it should read \
             \"{FORMAT_PREFIX}{FORMAT_VERSION}\""
        ))),
    }
}

fn write_format(disk: &dyn Disk, dir: &Path) -> io::Result<()> {
    let text = format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n");
    disk::create_whole(disk, &dir.join(FORMAT_FILE), text.as_bytes())
}

fn is_missing(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
}

fn failed(action: &str, path: &Path, error: &io::Error) -> Error {
    storage(format!("cannot {action} {}: {error}", path.display()))
}

fn storage(message: String) -> Error {
    Error::new(ErrorCode::Storage, message)
}
