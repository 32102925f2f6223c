//! Reads a whole log past any damage, and works out the offsets of what is intact and what is lost.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::format::{
    FRAME_HEADER_BYTES, Frame, Framing, Position, SEGMENT_HEADER_BYTES, segment_name,
    segment_number, u64_at, without_padding,
};
use super::manifest::{self, Manifest};
use super::mapping::Mapping;
use crate::disk::{Disk, OsDisk};
use crate::error::Context;
use crate::{Error, Result, cursor};

/// The result of checking a whole log.
#[derive(Debug, Default)]
pub struct Report {
    /// The number of intact entries.
    pub entries: u64,
    pub damage: Vec<Damage>,
    /// Whether the log ends with an incomplete write that was never confirmed. Opening the log
    /// drops that write.
    pub has_torn_tail: bool,
}

#[derive(Debug)]
pub struct Damage {
    pub path: PathBuf,
    pub bytes: Range<u64>,
    pub reason: &'static str,
    /// The offsets of the entries that the damage destroyed. `None` if they cannot be worked out,
    /// and then the entries up to the next damage may have been given higher offsets than they had.
    pub lost: Option<Range<u64>>,
}

/// Reads the log in `dir`, and calls `intact` with each good entry. Returns the report, and the
/// offset at which the log ends.
pub fn survey(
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
        gaps: vec![],
        knows_offset: false,
        recorded: Default::default(),
    };
    for path in cursor::files(&OsDisk, dir)?.into_values() {
        walk.record_harmless(cursor::read(&OsDisk, &path))?;
    }

    let manifest = match dir.join(manifest::NAME) {
        path if path.exists() => Manifest::open(&OsDisk, dir),
        path => Err(Error::corrupt(&path, 0, "the file is missing")),
    };
    let manifest = walk.record_harmless(manifest)?;
    let salt = manifest.as_ref().map(|manifest| manifest.salt).or_else(|| salt_of(&files));
    let framing = |segment| Framing { salt: salt.unwrap_or_default(), segment };
    let first = manifest.as_ref().map(|manifest| manifest.first_segment);
    let first = first.or(files.keys().next().copied()).unwrap_or(1);
    // Find how far the log was synced. Each mark frame records that position as of its writing, and
    // the position only grows, so only the last mark is needed.
    let last_mark = files.iter().rev().find_map(|(number, file)| framing(*number).last_mark(file));
    let recorded = manifest.as_ref().map(|manifest| (manifest.synced, manifest.synced_offset));
    walk.recorded = recorded.unwrap_or_default();
    walk.knows_offset = first == 1;
    let mut synced =
        walk.recorded.0.max(last_mark.map(|(_, mark)| mark.synced).unwrap_or_default());
    if manifest.is_none() {
        // Without a manifest, the synced position is unknown, so treat all written bytes as synced.
        // And if segment 1 is absent, older segments may have been lost, so report an unknown loss.
        let ends =
            files.iter().map(|(number, file)| Position::new(*number, without_padding(file).len()));
        synced = ends.filter(|end| end.byte() > SEGMENT_HEADER_BYTES).max().unwrap_or_default();
        if let Some(damage) = walk.report.damage.last_mut().filter(|_| !files.contains_key(&1)) {
            damage.lost = None;
        }
    }

    let mut is_expected = synced != Position::default();
    for number in first.. {
        if !is_expected && number > synced.segment() {
            break;
        }
        let path = dir.join(segment_name(number));
        is_expected = match files.get(&number) {
            Some(file) => {
                walk.record_harmless(framing(number).check_segment_header(&path, file))?;
                progress(file.len() as u64);
                walk.segment(&path, framing(number), file, synced)?
            }
            None => walk.record_loss(&path, 0..0, "the file is missing", None).map(|()| false)?,
        };
    }
    // If damage destroyed the end of the log, the manifest may still have the end's offset.
    let (position, offset) = walk.recorded;
    let lost_the_end =
        walk.gaps.last().is_some_and(|gap| gap.after.is_empty()) && walk.offset <= offset;
    walk.close_gaps((lost_the_end && position == synced && offset > 0).then_some(offset))?;
    Ok((walk.report, walk.offset))
}

/// Returns the log's salt from the first segment whose header is intact.
fn salt_of(files: &BTreeMap<u32, &[u8]>) -> Option<u64> {
    files.iter().filter(|(_, file)| file.len() >= SEGMENT_HEADER_BYTES).find_map(
        |(number, file)| {
            let framing = Framing { salt: u64_at(file, 16), segment: *number };
            file.starts_with(&framing.segment_header()).then_some(framing.salt)
        },
    )
}

/// The state of one pass through a log's segments.
struct Walk<'a, 'f> {
    intact: &'a mut dyn FnMut(u64, &[u8]) -> Result<()>,
    report: Report,
    /// The offset after the last entry that was passed to `intact`.
    offset: u64,
    /// The entries of a batch whose end has not come yet.
    batch: Vec<&'f [u8]>,
    /// The damage found since the last mark (a frame that records the next entry's offset).
    gaps: Vec<Gap<'f>>,
    /// Whether `offset` is known to be right. If the log's oldest segments were removed, it is
    /// false until a mark (a frame that records the next offset) has been read.
    knows_offset: bool,
    /// The manifest's synced position and the offset there, which number the entries after damage
    /// just as an offset recorded in a segment does.
    recorded: (Position, u64),
}

/// A damaged range and the intact entries after it, whose offsets are worked out backwards from the
/// next mark (a frame that records an offset).
struct Gap<'f> {
    /// The index of the damage in `Report::damage`.
    damage: usize,
    /// How many entries the damage destroyed, if that is known.
    count: Option<u64>,
    after: Vec<&'f [u8]>,
}

impl<'f> Walk<'_, 'f> {
    /// Reads one segment, past any damage. Returns whether it ends with a seal, the frame that says
    /// that another segment follows.
    fn segment(
        &mut self,
        path: &Path,
        framing: Framing,
        file: &'f [u8],
        synced: Position,
    ) -> Result<bool> {
        let mut byte = SEGMENT_HEADER_BYTES;
        let mut batch_start = SEGMENT_HEADER_BYTES;
        loop {
            if Position::new(framing.segment, byte) == self.recorded.0 {
                self.close_gaps(Some(self.recorded.1))?;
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
                self.record_loss(
                    path,
                    byte..end,
                    reason,
                    is_one_frame.map(|(is_entry, _)| is_entry.into()),
                )?;
                let Some(resume) = resume else { return Ok(false) };
                byte = resume;
                batch_start = resume;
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
                    self.close_gaps(Some(mark.offset))?;
                    self.offset = self.offset.max(mark.offset);
                    self.knows_offset = true;
                }
                Frame::Seal => return Ok(true),
            }
            batch_start = byte;
        }
    }

    /// Calls `intact` with the entries in `batch`. If damage before them has left their offsets
    /// unknown, it stores them in the last `Gap` instead, for `close_gaps` to number.
    fn keep_batch(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        match self.gaps.last_mut() {
            Some(gap) => gap.after.extend(batch),
            None => self.emit(batch)?,
        }
        Ok(())
    }

    /// Passes each payload to `intact`, with the next offset.
    fn emit(&mut self, payloads: Vec<&[u8]>) -> Result<()> {
        for payload in payloads {
            (self.intact)(self.offset, payload)?;
            self.offset += 1;
            self.report.entries += 1;
        }
        Ok(())
    }

    /// Records damage that may have destroyed entries. The entries read so far of the current batch
    /// are kept: they were confirmed, even if the rest of the batch is lost.
    fn record_loss(
        &mut self,
        path: &Path,
        bytes: Range<usize>,
        reason: &'static str,
        count: Option<u64>,
    ) -> Result<()> {
        self.keep_batch()?;
        self.gaps.push(Gap { damage: self.report.damage.len(), count, after: Vec::new() });
        let bytes = bytes.start as u64..bytes.end as u64;
        self.report.damage.push(Damage { path: path.to_owned(), bytes, reason, lost: None });
        Ok(())
    }

    /// Gives offsets to the entries after each gap, and emits them. `next` is the offset that
    /// follows those entries, if a mark or the manifest has given it.
    ///
    /// `next` determines how many entries one gap lost. If several gaps have unknown counts, the
    /// first gets all the missing offsets: an offset that is too high makes a group read a message
    /// twice, but one too low could make it skip the message.
    fn close_gaps(&mut self, next: Option<u64>) -> Result<()> {
        let gaps = std::mem::take(&mut self.gaps);
        let known: u64 =
            gaps.iter().map(|gap| gap.count.unwrap_or(0) + gap.after.len() as u64).sum();
        if let Some(next) = next.filter(|_| !self.knows_offset) {
            self.offset = self.offset.max(next.saturating_sub(known));
        }
        let mut unexplained = next.map(|next| next.saturating_sub(self.offset + known));
        let is_exact =
            self.knows_offset && gaps.iter().filter(|gap| gap.count.is_none()).count() == 1;
        for gap in gaps {
            let damage = &mut self.report.damage[gap.damage];
            // If neither the gap's count nor `next` is known, assume that the damaged bytes held as
            // many entries as could fit, so that no offset is used twice.
            let most = (damage.bytes.end - damage.bytes.start) / FRAME_HEADER_BYTES as u64;
            let count =
                gap.count.unwrap_or_else(|| unexplained.as_mut().map_or(most, std::mem::take));
            if gap.count.is_some() || is_exact && next.is_some() {
                damage.lost = Some(self.offset..self.offset + count);
            }
            self.offset += count;
            self.emit(gap.after)?;
        }
        Ok(())
    }

    /// Records a corruption error in `result` as damage that destroyed no entries, and returns
    /// `None` for it. Other errors are returned.
    fn record_harmless<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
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

/// Returns the byte of the first valid frame after the bad one at `bad`. The file has only zeros
/// from `written` on.
///
/// Checksumming a candidate at every byte could take hours. So a candidate must be short, or its
/// lengths must lead, frame by frame, to the next mark or else to the zeros.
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
    let is_short =
        |byte: &usize| Framing::peek(file, *byte).is_some_and(|(_, end)| end - byte <= 8 << 10);
    let searched =
        (bad + 1..stop).filter(|byte| is_short(byte) || leads_to_stop(byte)).find(is_valid);
    [searched, claimed.filter(is_valid), mark].into_iter().flatten().min()
}
