//! Verifies a whole log, and rebuilds a damaged one from every entry that is intact.
//!
//! A repair changes no file: it writes a new log beside the old one, and then swaps their names.
//! Entries keep their offsets, so the new log has gaps.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::format::{
    FRAME_HEADER_BYTES, Frame, Framing, Position, SEGMENT_HEADER_BYTES, segment_name,
    segment_number, u64_at, without_padding,
};
use super::manifest::{self, Manifest};
use super::mapping::Mapping;
use super::spares::SegmentSizes;
use crate::disk::{self, Disk, OsDisk};
use crate::error::Context;
use crate::{Error, Result, cursor};

#[derive(Debug, Default)]
pub struct Report {
    /// The intact entries.
    pub entries: u64,
    pub damage: Vec<Damage>,
    /// The log ends with a write that was never confirmed, which opening it drops.
    pub has_torn_tail: bool,
}

#[derive(Debug)]
pub struct Damage {
    pub path: PathBuf,
    pub bytes: Range<u64>,
    pub reason: &'static str,
    /// The offsets of the entries that were there. `None` if nothing after them tells.
    pub lost: Option<Range<u64>>,
}

/// Calls `intact` with each good entry and its offset, and `progress` with each count of bytes read.
/// The caller holds the directory's lock.
pub fn check(
    dir: &Path,
    progress: &mut dyn FnMut(u64),
    intact: &mut dyn FnMut(u64, &[u8]) -> Result<()>,
) -> Result<Report> {
    Ok(survey(dir, progress, intact)?.0)
}

/// Replaces the log with its intact entries, and returns where the original now is.
/// The caller holds the directory's lock.
pub fn repair(dir: &Path, sizes: SegmentSizes, progress: &mut dyn FnMut(u64)) -> Result<PathBuf> {
    let dir = &dir.canonicalize().cannot("find", dir)?;
    let draft = dir.with_added_extension("repaired");
    if draft.exists() {
        OsDisk.remove_dir(&draft).cannot("remove", &draft)?;
    }
    let mut log = super::open(Arc::new(OsDisk), &draft, sizes)?;
    let (_, end) = survey(dir, progress, &mut |offset, payload| {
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

    let names = (1..).map(|number| dir.with_added_extension(format!("damaged-{number}")));
    let original = names.into_iter().find(|name| !name.exists()).expect("some name is free");
    OsDisk.rename(dir, &original).cannot("rename", dir)?;
    OsDisk.rename(&draft, dir).cannot("rename", &draft)?;
    let parent = dir.parent().unwrap_or(dir);
    OsDisk.sync_dir(parent).cannot("sync", parent)?;
    Ok(original)
}

/// Also returns the offset that the log ends at.
fn survey(
    dir: &Path,
    progress: &mut dyn FnMut(u64),
    intact: &mut dyn FnMut(u64, &[u8]) -> Result<()>,
) -> Result<(Report, u64)> {
    let mut files = BTreeMap::new();
    for name in OsDisk.list(dir).cannot("list", dir)? {
        if let Some(number) = segment_number(&name) {
            let path = dir.join(name);
            let mapping = OsDisk.open(&path).and_then(|file| Mapping::whole(&*file));
            files.insert(number, mapping.cannot("read", &path)?);
        }
    }
    let files: BTreeMap<u32, &[u8]> =
        files.iter().map(|(n, mapping)| (*n, mapping.bytes())).collect();
    let mut walk = Walk {
        intact,
        report: Report::default(),
        offset: 0,
        batch: vec![],
        gap: None,
        recorded: Default::default(),
    };
    for path in cursor::files(&OsDisk, dir)?.into_values() {
        walk.note_harmless(cursor::read(&OsDisk, &path))?;
    }

    let manifest = match dir.join(manifest::NAME) {
        path if path.exists() => Manifest::open(&OsDisk, dir),
        path => Err(Error::corrupt(&path, 0, "the file is missing")),
    };
    let manifest = walk.note_harmless(manifest)?;
    let salt = manifest.as_ref().map(|manifest| manifest.salt).or_else(|| salt_of(&files));
    let framing = |segment| Framing { salt: salt.unwrap_or_default(), segment };
    let first = manifest.as_ref().map(|manifest| manifest.first_segment);
    let first = first.or(files.keys().next().copied()).unwrap_or(1);
    // Each mark vouches for at least as much as those before it.
    let last_mark = files.iter().rev().find_map(|(number, file)| framing(*number).last_mark(file));
    let recorded =
        manifest.map(|manifest| (manifest.synced, manifest.synced_offset)).unwrap_or_default();
    walk.recorded = recorded;
    let synced = recorded.0.max(last_mark.map(|(_, mark)| mark.synced).unwrap_or_default());

    let mut is_named = synced != Position::default();
    for number in first.. {
        if !is_named && number > synced.segment() {
            break;
        }
        let path = dir.join(segment_name(number));
        is_named = match files.get(&number) {
            Some(file) => {
                walk.note_harmless(framing(number).check_segment_header(&path, file))?;
                progress(file.len() as u64);
                walk.segment(&path, framing(number), file, synced)?
            }
            None => walk.lose(&path, 0..0, "the file is missing", None).map(|()| false)?,
        };
    }
    // If damage took the end of the log, the manifest may tell what it was.
    let lost_the_end =
        walk.gap.as_ref().is_some_and(|gap| gap.after.is_empty()) && walk.offset <= recorded.1;
    walk.close_gap(
        (lost_the_end && recorded.0 == synced && recorded.1 > 0).then_some(recorded.1),
        true,
    )?;
    Ok((walk.report, walk.offset))
}

fn salt_of(files: &BTreeMap<u32, &[u8]>) -> Option<u64> {
    files.iter().filter(|(_, file)| file.len() >= SEGMENT_HEADER_BYTES).find_map(
        |(number, file)| {
            let framing = Framing { salt: u64_at(file, 16), segment: *number };
            file.starts_with(&framing.segment_header()).then_some(framing.salt)
        },
    )
}

struct Walk<'a, 'f> {
    intact: &'a mut dyn FnMut(u64, &[u8]) -> Result<()>,
    report: Report,
    /// The offset after the last entry that was passed on.
    offset: u64,
    /// The entries of a batch whose end has not come yet.
    batch: Vec<&'f [u8]>,
    gap: Option<Gap<'f>>,
    /// The manifest's position and its offset, which serve as one more mark.
    recorded: (Position, u64),
}

/// Damage, and the entries after it. They get their offsets from the next mark.
struct Gap<'f> {
    damage: usize,
    /// How many entries the damage took, if that is plain.
    count: Option<u64>,
    after: Vec<&'f [u8]>,
}

impl<'f> Walk<'_, 'f> {
    /// True if the segment ends with a seal.
    fn segment(
        &mut self,
        path: &Path,
        framing: Framing,
        file: &'f [u8],
        synced: Position,
    ) -> Result<bool> {
        let (mut byte, mut batch_start) = (SEGMENT_HEADER_BYTES, SEGMENT_HEADER_BYTES);
        loop {
            if Position::new(framing.segment, byte) == self.recorded.0 {
                self.close_gap(Some(self.recorded.1), false)?;
            }
            let Some((frame, after)) = framing.decode(file, byte) else {
                let written = without_padding(file).len();
                if Position::new(framing.segment, batch_start) >= synced {
                    self.report.has_torn_tail = written > batch_start;
                    self.batch.clear();
                    return Ok(false);
                }
                let resume = next_frame(framing, file, byte, written);
                let end = resume.unwrap_or(written.max(byte));
                let is_one_frame =
                    Framing::peek(file, byte).filter(|(_, claimed)| Some(*claimed) == resume);
                let reason = "the frames there are cut short or fail their checksums";
                self.lose(
                    path,
                    byte..end,
                    reason,
                    is_one_frame.map(|(is_entry, _)| is_entry.into()),
                )?;
                let Some(resume) = resume else { return Ok(false) };
                (byte, batch_start) = (resume, resume);
                continue;
            };
            byte = after;
            match frame {
                Frame::Entry { payload, ends_batch } => {
                    self.batch.push(payload);
                    if !ends_batch {
                        continue;
                    }
                    self.keep_batch()?;
                }
                Frame::Mark(mark) => {
                    self.close_gap(Some(mark.offset), false)?;
                    self.offset = self.offset.max(mark.offset);
                }
                Frame::Seal => return Ok(true),
            }
            batch_start = byte;
        }
    }

    fn keep_batch(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        match &mut self.gap {
            Some(gap) => gap.after.extend(batch),
            None => self.pass_on(batch)?,
        }
        Ok(())
    }

    fn pass_on(&mut self, payloads: Vec<&[u8]>) -> Result<()> {
        for payload in payloads {
            (self.intact)(self.offset, payload)?;
            self.offset += 1;
            self.report.entries += 1;
        }
        Ok(())
    }

    /// What was confirmed is worth saving, even if the rest of its batch is lost.
    fn lose(
        &mut self,
        path: &Path,
        bytes: Range<usize>,
        reason: &'static str,
        count: Option<u64>,
    ) -> Result<()> {
        self.keep_batch()?;
        self.close_gap(None, false)?;
        self.gap = Some(Gap { damage: self.report.damage.len(), count, after: Vec::new() });
        let bytes = bytes.start as u64..bytes.end as u64;
        self.report.damage.push(Damage { path: path.to_owned(), bytes, reason, lost: None });
        Ok(())
    }

    /// `next` is the offset that follows the gap's entries, if a mark has told.
    fn close_gap(&mut self, next: Option<u64>, is_last: bool) -> Result<()> {
        let Some(gap) = self.gap.take() else { return Ok(()) };
        let damage = &mut self.report.damage[gap.damage];
        let told = next.map(|next| next.saturating_sub(self.offset + gap.after.len() as u64));
        let count = told.or(gap.count);
        damage.lost = count.map(|count| self.offset..self.offset + count);
        // At the end we can skip as many as would fit, so that no offset is used twice. Earlier on,
        // that could overtake the next mark.
        let most = (damage.bytes.end - damage.bytes.start) / FRAME_HEADER_BYTES as u64;
        self.offset += count.unwrap_or(if is_last { most } else { 0 });
        self.pass_on(gap.after)
    }

    /// Records damage that costs no entries.
    fn note_harmless<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(Error::Corrupt { path, byte, reason }) => {
                self.report.damage.push(Damage {
                    path,
                    bytes: byte..byte,
                    reason,
                    lost: Some(0..0),
                });
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

/// The first valid frame after the bad one at `bad`. The file has only zeros from `written` on.
///
/// Checksumming a candidate at every byte could take hours. So a candidate's lengths must first lead,
/// frame by frame, to the next mark, or else to the zeros.
fn next_frame(framing: Framing, file: &[u8], bad: usize, written: usize) -> Option<usize> {
    let is_valid = |byte: &usize| framing.decode(file, *byte).is_some();
    let claimed = Framing::peek(file, bad).map(|(_, end)| end);
    let mark = framing.marks_from(file, bad + 1).next().map(|(byte, _)| byte);
    let stop = mark.unwrap_or(written);
    let leads_to_stop = |&start: &usize| {
        let mut ends =
            std::iter::successors(Some(start), |byte| Some(Framing::peek(file, *byte)?.1));
        ends.find(|byte| *byte >= stop).is_some_and(|end| {
            end == stop || mark.is_none() && end <= file.len() && end - stop < 1 << 16
        })
    };
    let searched = (bad + 1..stop).filter(leads_to_stop).find(is_valid);
    [searched, claimed.filter(is_valid), mark].into_iter().flatten().min()
}
