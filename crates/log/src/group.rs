//! Consumer groups: polling, acking, nacking and seeking.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::acks::Acks;
use crate::cursor::{self, Cursor};
use crate::raw::{Reader, Run};
use crate::shared::GroupFile;
use crate::{Batch, Durability, Error, Log, Poll, Result};

/// How long a poll spins before it sleeps. Without the spin, a busy writer would have to wake the
/// reader every few messages.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(20);

/// A named reader with a cursor that survives restarts. Every group reads all of the log, at its
/// own pace; send it to a thread of its own.
///
/// The cursor is the lowest offset that is not acked. After a restart the group resumes there, so
/// messages that were acked out of order beyond it come again.
pub struct Group {
    name: String,
    durability: Durability,
    cursor: Arc<Cursor>,
    reader: Reader,
    /// The offset after the last message that was delivered or skipped.
    delivered: u64,
    acks: Acks,
    nacked: BTreeSet<u64>,
    /// The number of skipped messages that no batch has reported yet.
    skipped: u64,
    log: Log,
}

impl Log {
    /// Opens a group, which resumes at its first unacked message. A new one starts at the
    /// beginning.
    ///
    /// The name is any 1 to 256 bytes. `durability` says how safe the cursor is when an ack
    /// returns.
    pub fn group(&self, name: &str, durability: Durability) -> Result<Group> {
        if !(1..=cursor::MAX_NAME_BYTES).contains(&name.len()) {
            let message = format!("the group's name is {} bytes long; use 1 to 256", name.len());
            return Err(Error::Invalid { message });
        }
        let disk = &*self.shared.options.disk;
        let dir = self.shared.store.dir();
        let mut groups = self.shared.groups.lock();
        if !groups.contains_key(name) {
            let number = groups.values().map(|file| file.number + 1).max().unwrap_or(0);
            cursor::create(disk, &cursor::path(dir, number), name, self.start_offset())?;
            groups.insert(name.into(), GroupFile { number, is_open: false });
        }
        let file = groups.get_mut(name).filter(|file| !file.is_open);
        let file = file.ok_or_else(|| Error::GroupInUse { name: name.into() })?;
        let (cursor, offset) = Cursor::open(disk, &cursor::path(dir, file.number))?;
        let group = Group::new(self.clone(), name, durability, cursor, offset)?;
        file.is_open = true;
        Ok(group)
    }
}

impl Group {
    pub(crate) fn new(
        log: Log,
        name: &str,
        durability: Durability,
        cursor: Cursor,
        offset: u64,
    ) -> Result<Self> {
        let reader = Reader::seek(&log.shared.store, offset)?;
        let cursor = Arc::new(cursor);
        if durability == Durability::Async {
            log.shared.async_cursors.lock().push(cursor.clone());
        }
        let name = name.into();
        let acks = Acks::new(offset);
        let nacked = BTreeSet::new();
        Ok(Self {
            name,
            durability,
            cursor,
            reader,
            delivered: offset,
            acks,
            nacked,
            skipped: 0,
            log,
        })
    }

    /// Returns the lowest offset that is not acked.
    pub fn cursor(&self) -> u64 {
        self.acks.cursor()
    }

    /// Returns the next messages: first those that were nacked, and then those not yet delivered.
    /// The batch is empty only if the wait has timed out. It can have fewer messages than are
    /// available.
    #[inline(always)]
    pub fn poll(&mut self, poll: Poll) -> Result<Batch> {
        let run = match self.next_run(poll.max.max(1))? {
            None if !poll.wait.is_zero() => self.wait_for_run(poll)?,
            run => run,
        };
        Ok(Batch { run, skipped: std::mem::take(&mut self.skipped) })
    }

    /// Acks a message that was delivered. Messages can be acked in any order, and more than once.
    #[inline(always)]
    pub fn ack(&mut self, offset: u64) -> Result<()> {
        self.check_delivered(offset)?;
        self.finish(offset..offset + 1)
    }

    /// Acks all the messages of a batch, at the cost of a single ack.
    #[inline]
    pub fn ack_batch(&mut self, batch: &Batch) -> Result<()> {
        let offsets = batch.offsets();
        if let Some(last) = offsets.clone().next_back() {
            self.check_delivered(last)?;
        }
        self.finish(offsets)
    }

    /// Makes the next poll deliver a message again, unless the message is acked.
    pub fn nack(&mut self, offset: u64) -> Result<()> {
        self.check_delivered(offset)?;
        if !self.acks.contains(offset) {
            self.nacked.insert(offset);
        }
        Ok(())
    }

    /// Moves the cursor to any offset from the log's start to its end, and forgets all acks and
    /// nacks. It reads a few pages, however long the log is.
    pub fn seek(&mut self, offset: u64) -> Result<()> {
        let (start, end) = (self.log.start_offset(), self.log.shared.visible() + 1);
        if !(start..end).contains(&offset) {
            return Err(Error::OutOfRange { offset, start, end });
        }
        self.move_to(offset)
    }

    /// Moves the cursor to the oldest message that is retained.
    pub fn seek_to_start(&mut self) -> Result<()> {
        self.move_to(self.log.start_offset())
    }

    fn move_to(&mut self, offset: u64) -> Result<()> {
        self.reader = Reader::seek(&self.log.shared.store, offset)?;
        self.delivered = offset;
        self.acks = Acks::new(offset);
        self.skipped = 0;
        self.nacked.clear();
        self.save()
    }

    #[inline(always)]
    fn next_run(&mut self, max: usize) -> Result<Option<Run>> {
        let start = self.log.shared.start.load(Ordering::Acquire);
        if (!self.nacked.is_empty() || self.delivered < start)
            && let Some(run) = self.next_nacked_run(max, start)?
        {
            return Ok(Some(run));
        }
        let shared = &*self.log.shared;
        let end = shared.visible();
        let run = self.reader.read(&shared.store, max, end)?;
        let offsets = run.as_ref().map_or(self.reader.offset()..self.reader.offset(), Run::offsets);
        if offsets.start > self.delivered {
            self.skip(self.delivered..offsets.start);
        }
        self.delivered = self.delivered.max(offsets.end);
        Ok(run)
    }

    /// Returns the first consecutive nacked messages that are still in the log, and counts removed
    /// ones as skipped. If retention has removed undelivered messages, it first moves the reader to
    /// `start`, the oldest retained offset.
    #[cold]
    fn next_nacked_run(&mut self, max: usize, start: u64) -> Result<Option<Run>> {
        let store = self.log.shared.store.clone();
        if self.delivered < start {
            self.reader = Reader::seek(&store, start)?;
        }
        while let Some(&first) = self.nacked.first() {
            let count =
                self.nacked.iter().zip(first..).take(max).take_while(|(a, b)| *a == b).count();
            match Reader::seek(&store, first)?.read(&store, count, first + count as u64)? {
                Some(run) if run.offsets().start == first => {
                    for offset in run.offsets() {
                        self.nacked.remove(&offset);
                    }
                    return Ok(Some(run));
                }
                _ => self.skip(first..first + 1),
            }
        }
        Ok(None)
    }

    /// Counts `offsets` as skipped, and acks them. It returns no error, because the caller would
    /// then discard the messages that it has just read, and the group would never get them.
    #[cold]
    fn skip(&mut self, offsets: Range<u64>) {
        self.skipped += offsets.end - offsets.start;
        self.delivered = self.delivered.max(offsets.end);
        // A failure to sync the cursor stops the log, so the next ack reports it.
        let _ = self.finish(offsets);
    }

    #[inline(never)]
    fn wait_for_run(&mut self, poll: Poll) -> Result<Option<Run>> {
        let began = Instant::now();
        let spin = if poll.spin { poll.wait } else { poll.wait.min(SPIN_BEFORE_SLEEP) };
        loop {
            let shared = &*self.log.shared;
            let delivered = self.delivered;
            let has_more = || shared.visible() > delivered;
            while !has_more() && began.elapsed() < spin {
                // Each check reads the end offset that the writer keeps updating, which slows the
                // writer by contending for that cache line. So pause between checks.
                for _ in 0..16 {
                    std::hint::spin_loop();
                }
            }
            let may_sleep = !poll.spin && poll.wait > spin;
            if !(has_more()
                || may_sleep && shared.readers.wait(began.checked_add(poll.wait), has_more))
            {
                return Ok(None);
            }
            if let Some(run) = self.next_run(poll.max.max(1))? {
                return Ok(Some(run));
            }
        }
    }

    #[inline(always)]
    fn check_delivered(&self, offset: u64) -> Result<()> {
        if offset >= self.delivered {
            return Err(Error::OutOfRange { offset, start: self.cursor(), end: self.delivered });
        }
        Ok(())
    }

    /// Marks `offsets` as acked, and saves the cursor if it has moved.
    #[inline(always)]
    fn finish(&mut self, offsets: Range<u64>) -> Result<()> {
        if !self.nacked.is_empty() {
            self.forget_nacks(offsets.clone());
        }
        let before = self.acks.cursor();
        self.acks.insert(offsets);
        if self.acks.cursor() == before { Ok(()) } else { self.save() }
    }

    #[inline(never)]
    fn forget_nacks(&mut self, offsets: Range<u64>) {
        self.nacked.extract_if(offsets, |_| true).for_each(drop);
    }

    #[inline(always)]
    fn save(&mut self) -> Result<()> {
        self.cursor.save(self.acks.cursor());
        match self.durability {
            Durability::Flush => {}
            Durability::Async => self.log.shared.syncer.ring(),
            Durability::Sync => return self.sync_cursor(),
        }
        Ok(())
    }

    #[inline(never)]
    fn sync_cursor(&self) -> Result<()> {
        let store = &self.log.shared.store;
        store.check()?;
        self.cursor.sync().map_err(|error| store.fail(error))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let shared = &self.log.shared;
        let _ = self.sync_cursor();
        shared.async_cursors.lock().retain(|cursor| !Arc::ptr_eq(cursor, &self.cursor));
        if let Some(file) = shared.groups.lock().get_mut(&self.name) {
            file.is_open = false;
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("name", &self.name).field("cursor", &self.cursor()).finish()
    }
}
