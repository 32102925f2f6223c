//! Finds and reads a topic's messages.
//!
//! Retention is exact to the message, although files are removed whole: a message that it no longer
//! covers is hidden until its file can be removed.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use millpond_core::check::MAX_BATCH_BYTES;
use millpond_log::raw::{Entry, Position, Reader};
use millpond_machine::{Extent, Rewinding, read_event, time_for_search};

use super::super::directory::storage;
use super::super::{blocking, storage_error};
use super::TopicLog;
use super::search::{Oldest, RetentionLimits, Search};
use crate::engine::stage;
use crate::{Error, Event, Limit, Result, Retention, Seek, Timestamp};

/// The most readers that a topic keeps from earlier reads.
const BOOKMARKS: usize = 16;

/// The events that were read for some offsets, in order. An offset before `stopped_at` that has no
/// event is gone from the log. Offsets from `stopped_at` on were not read, to stay within the size
/// of a batch.
pub struct Fetched {
    pub events: Vec<Event>,
    pub stopped_at: u64,
}

/// Groups `offsets`, which must be sorted, into ranges of consecutive ones.
pub fn runs_of(offsets: &[u64]) -> Vec<Range<u64>> {
    offsets.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len() as u64).collect()
}

impl TopicLog {
    /// Returns the offsets that readers may see, and how far retention reaches among them.
    pub fn extent(&self, retention: Retention, now: Timestamp) -> Extent {
        let end = self.end();
        let offset_of =
            |oldest: Option<Oldest>| oldest.map_or(end, |oldest| oldest.offset.min(end));
        let first = self.oldest((Limit::Unlimited, retention.retain_bytes), now);
        let is_fresh = |first: Oldest| Limit::Finite(now.since(first.time)) < retention.retain_for;
        let fresh = match first.is_none_or(is_fresh) {
            true => first,
            false => self.oldest((retention.retain_for, retention.retain_bytes), now),
        };
        Extent { first: offset_of(first), fresh: offset_of(fresh).max(offset_of(first)), end }
    }

    /// Returns when the oldest message within the retention will pass `retain_for`.
    pub fn next_expiry(&self, retention: Retention, now: Timestamp) -> Option<Timestamp> {
        let age = retention.retain_for.finite()?;
        Some(self.oldest((retention.retain_for, retention.retain_bytes), now)?.time + age)
    }

    /// Returns the topic's [`Rewinding`], if the clock was set back so far that the last message's
    /// time is in the future. Also returns a function that gives each entry's time for a search,
    /// corrected for that.
    fn times(&self, now: Timestamp) -> (Option<Rewinding>, impl Fn(&Entry) -> Timestamp + use<>) {
        let (last, end) = *self.last_time.lock();
        let rewinding = last.rewinding(now);
        (rewinding, move |entry: &Entry| {
            time_for_search(entry.payload, rewinding.filter(|_| entry.offset < end))
        })
    }

    /// Finds the oldest message that `limits` cover, from the last search if that is still right.
    fn oldest(&self, limits: RetentionLimits, now: Timestamp) -> Option<Oldest> {
        let (retain_for, retain_bytes) = limits;
        let slot = usize::from(retain_for != Limit::Unlimited);
        let by_size = retain_bytes.finite().map(|bytes| self.store.position_before_end(bytes));
        let is_dropped = |message: &Oldest| {
            Limit::Finite(now.since(message.time)) >= retain_for || Some(message.end) <= by_size
        };
        let written = self.written.load(Ordering::Acquire);
        let still_holds = |last: &Search| match &last.found {
            Some(oldest) => !is_dropped(oldest),
            None => last.written == written && last.time <= now,
        };
        let (rewinding, time_of) = self.times(now);
        let last = self.oldest.lock()[slot]
            .filter(|last| (last.limits, last.rewinding) == (limits, rewinding));
        if let Some(last) = last.filter(still_holds) {
            return last.found;
        }
        // The search ends on the first message that is not dropped.
        let found = Cell::new(None);
        let search = Reader::search(&self.store, |entry @ &Entry { offset, position, payload }| {
            let end = Position(
                position.0 + (payload.len() + millpond_log::raw::FRAME_HEADER_BYTES) as u64,
            );
            let message = Oldest { offset, time: time_of(entry), end };
            found.set(Some(message).filter(|message| !is_dropped(message)));
            found.get().is_none()
        });
        if search.is_err() {
            // Damage is reported only to the reader that reaches it, so that listing, deleting and
            // other readers still work. Here the log's first message counts as the oldest retained.
            let offset = self.store.first_segment().base_offset();
            return Some(Oldest { offset, time: now, end: self.store.end() });
        }
        self.oldest.lock()[slot] =
            Some(Search { limits, rewinding, found: found.get(), written, time: now });
        found.get()
    }

    /// Returns the offset that `place` stands for. An offset that retention has passed is left as
    /// it is, so that the reader is told how many messages it missed.
    pub async fn resolve(
        self: &Arc<Self>,
        place: Seek,
        offsets: &Range<u64>,
        now: Timestamp,
    ) -> Result<u64> {
        match place {
            Seek::Start => Ok(offsets.start),
            Seek::Offset(offset) if offset <= offsets.end => Ok(offset),
            Seek::Offset(offset) => Err(Error::invalid(format!(
                "offset {offset} is past the end of the topic; use {} to {}, or \"end\"",
                offsets.start, offsets.end
            ))),
            Seek::Time(time) => {
                // The search can touch any page, and so wait for the disk.
                let store = self.store.clone();
                let (_, time_of) = self.times(now);
                let search = move || {
                    let reader = Reader::search(&store, |entry| time_of(entry) < time);
                    Ok(reader.map_err(storage_error)?.offset())
                };
                Ok(blocking(search).await?.clamp(offsets.start, offsets.end))
            }
            _ => Ok(offsets.end),
        }
    }

    /// Reads events as [`Self::fetch`] does, but on another thread if they may have to come from
    /// the disk.
    pub async fn load(self: &Arc<Self>, wanted: Vec<Range<u64>>) -> Result<Fetched> {
        if wanted.iter().all(|offsets| self.is_cached(offsets)) {
            return self.fetch(wanted);
        }
        let log = self.clone();
        blocking(move || log.fetch(wanted)).await
    }

    fn is_cached(&self, offsets: &Range<u64>) -> bool {
        let recent = *self.recent.lock();
        if offsets.start >= recent.start() && recent.is_current_at(stage::now()) {
            return true;
        }
        // Unless an earlier read left a reader (a bookmark) at this offset, finding it takes a
        // search that can touch any page, so it counts as not cached.
        let is_there = |reader: &&Reader| reader.offset() == offsets.start;
        let bookmark = self.bookmarks.lock().iter().find(is_there).cloned();
        bookmark.is_some_and(|reader| reader.is_cached_until(offsets.end))
    }

    /// Reads the events in the `wanted` ranges, which must be in order and not overlap. It may
    /// block.
    pub fn fetch(&self, wanted: impl IntoIterator<Item = Range<u64>>) -> Result<Fetched> {
        let mut events = Vec::new();
        let mut bytes = 0;
        for offsets in wanted {
            let mut reader = self.reader_at(offsets.start)?;
            // Entries are read in short runs, so that few are verified and then not used.
            while let Some(run) =
                reader.read(&self.store, 64, offsets.end).map_err(storage_error)?
            {
                for (offset, entry) in run.iter() {
                    bytes += entry.len();
                    if bytes > MAX_BATCH_BYTES && !events.is_empty() {
                        return Ok(Fetched { events, stopped_at: offset });
                    }
                    events.push(read_event(offset, entry).map_err(|_| {
                        let dir = self.store.dir().display();
                        storage(format!("this release cannot read message {offset} in {dir}"))
                    })?);
                }
            }
            let mut bookmarks = self.bookmarks.lock();
            bookmarks.truncate(BOOKMARKS - 1);
            bookmarks.push_front(reader);
        }
        Ok(Fetched { events, stopped_at: u64::MAX })
    }

    fn reader_at(&self, offset: u64) -> Result<Reader> {
        let mut bookmarks = self.bookmarks.lock();
        let index = bookmarks.iter().position(|reader| reader.offset() == offset);
        let bookmark = index.and_then(|index| bookmarks.remove(index));
        drop(bookmarks);
        bookmark.map_or_else(|| Reader::seek(&self.store, offset).map_err(storage_error), Ok)
    }
}
