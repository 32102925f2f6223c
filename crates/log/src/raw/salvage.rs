//! Verifies a whole log, and rebuilds a damaged one from every entry that is intact.
//!
//! A repair changes no file: it writes a new log beside the old one, and then swaps their names.
//! Entries keep their offsets, so the new log has gaps.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::format::FRAME_HEADER_BYTES;
use super::spares::SegmentSizes;
use super::survey::{Report, survey};
use crate::disk::{self, Disk, OsDisk};
use crate::error::Context;
use crate::{Result, cursor};

/// Verifies the log in `dir`, and reports its damage. Calls `intact` with the offset and payload of
/// each good entry, and `progress` with the size of each segment. The caller must have locked the
/// directory.
pub fn check(
    dir: &Path,
    progress: &mut dyn FnMut(u64),
    intact: &mut dyn FnMut(u64, &[u8]) -> Result<()>,
) -> Result<Report> {
    Ok(survey(dir, progress, intact)?.0)
}

/// Replaces the log with a copy of its intact entries, and returns the path that the original was
/// moved to. The caller must have locked the directory.
pub fn repair(dir: &Path, sizes: SegmentSizes) -> Result<PathBuf> {
    let dir = &dir.canonicalize().cannot("find", dir)?;
    let draft = draft_of(dir);
    if draft.exists() {
        OsDisk.remove_dir(&draft).cannot("remove", &draft)?;
    }
    let mut log = super::open(Arc::new(OsDisk), &draft, sizes)?;
    let (_, end) = survey(dir, &mut |_| {}, &mut |offset, payload| {
        log.skip_to(offset)?;
        log.append_mapped(&[payload], FRAME_HEADER_BYTES + payload.len())
    })?;
    log.skip_to(end)?;
    log.store().sync()?;
    log.store().checkpoint()?;
    for path in cursor::files(&OsDisk, dir)?.into_values() {
        if cursor::read(&OsDisk, &path).is_ok() {
            let copy = draft.join(path.file_name().unwrap_or_default());
            let contents = disk::read_start(&OsDisk, &path, usize::MAX).cannot("read", &path)?;
            disk::create_whole(&OsDisk, &copy, &contents).cannot("write", &copy)?;
        }
    }

    let mut names = (1..).map(|number| dir.with_added_extension(format!("damaged-{number}")));
    let original = names.find(|name| !name.exists()).expect("some name is free");
    OsDisk.rename(dir, &original).cannot("rename", dir)?;
    finish_repair(dir)?;
    Ok(original)
}

/// Returns whether a repair was interrupted between its two renames. The new log is then complete,
/// and [`finish_repair`] moves it into place.
pub fn is_half_repaired(dir: &Path) -> bool {
    !dir.exists() && draft_of(dir).exists()
}

/// Renames the repaired log to `dir`, which is the last step of a repair.
pub fn finish_repair(dir: &Path) -> Result<()> {
    let dir = &std::path::absolute(dir).cannot("find", dir)?;
    OsDisk.rename(&draft_of(dir), dir).cannot("rename a repaired log to", dir)?;
    let parent = dir.parent().unwrap_or(dir);
    OsDisk.sync_dir(parent).cannot("sync", parent)
}

/// Returns the directory in which a repair of `dir` builds the new log.
fn draft_of(dir: &Path) -> PathBuf {
    dir.with_added_extension("millpond-repair-draft")
}
