//! The log's writer, which appends messages in each durability mode.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering;

use crate::background::POPULATE_BYTES;
use crate::raw::{Appender, FRAME_HEADER_BYTES, Position};
use crate::{Durability, Error, Log, Result};

/// A log's one writer. It cannot be cloned; to append from several threads, put it in a mutex, and
/// see [`Log::wait_durable`].
pub struct Writer {
    appender: Appender,
    /// The position at which the writer next wakes the maintenance thread to prepare more room.
    wake_maintenance_at: Position,
    durability: Durability,
    max_batch_bytes: usize,
    /// The open log. This field is last, so that the appender is dropped before the log closes.
    log: Log,
}

impl Writer {
    pub(crate) fn new(log: Log, appender: Appender) -> Self {
        let durability = log.shared.options.durability;
        let max_batch_bytes = log.shared.options.segment_bytes;
        Self {
            appender,
            wake_maintenance_at: Position::default(),
            durability,
            max_batch_bytes,
            log,
        }
    }

    /// Appends a message, and returns its offset. Offsets count messages: 0, 1, 2.
    #[inline(always)]
    pub fn append(&mut self, payload: &[u8]) -> Result<u64> {
        let offset = self.appender.next_offset();
        if self.appender.try_append(payload) {
            self.announce();
        } else {
            self.append_batch(&[payload])?;
        }
        Ok(offset)
    }

    /// Appends a message as [`Writer::append`] does, but with [`Durability::Sync`] does not wait
    /// for the sync. The message is then neither safe nor visible to readers until a
    /// [`Log::wait_durable`] or a later append has synced it.
    pub fn append_no_wait(&mut self, payload: &[u8]) -> Result<u64> {
        Ok(self.write(&[payload])?.start)
    }

    /// Appends messages atomically, and returns their offsets. Readers and recovery see all of them
    /// or none.
    #[inline(never)]
    pub fn append_batch(&mut self, payloads: &[impl AsRef<[u8]>]) -> Result<Range<u64>> {
        // Call `as_ref` only once for each payload: a second call could return more bytes than were
        // reserved.
        let offsets = match payloads {
            [payload] => self.write(&[payload.as_ref()])?,
            _ => self.write(&payloads.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
        };
        if self.durability == Durability::Sync {
            self.log.sync()?;
        }
        Ok(offsets)
    }

    fn write(&mut self, payloads: &[&[u8]]) -> Result<Range<u64>> {
        let sizes = payloads.iter().map(|payload| FRAME_HEADER_BYTES + payload.len());
        let bytes = sizes.fold(0, usize::saturating_add);
        if bytes > self.max_batch_bytes {
            return Err(Error::TooLarge {
                bytes: bytes as u64,
                limit: self.max_batch_bytes as u64,
            });
        }
        let start = self.appender.next_offset();
        if self.durability == Durability::Sync {
            self.write_to_file(payloads, bytes)?;
        } else {
            self.appender.append_mapped(payloads, bytes)?;
            self.announce();
            self.appender.open_fast_path(self.max_batch_bytes / 8);
        }
        if self.appender.end() >= self.wake_maintenance_at {
            self.wake_maintenance();
        }
        Ok(start..self.appender.next_offset())
    }

    /// Publishes the log's new end, and wakes the threads that are waiting for it.
    #[inline(always)]
    fn announce(&self) {
        let shared = &*self.log.shared;
        shared.written.0.store(self.appender.next_offset(), Ordering::Release);
        shared.readers.ring();
        if self.durability == Durability::Async {
            shared.syncer.ring();
        }
    }

    /// Appends with a system call instead of through the memory map. The kernel write-protects the
    /// pages that it syncs, so with `Durability::Sync` each mapped append would cause a page fault.
    fn write_to_file(&mut self, payloads: &[&[u8]], bytes: usize) -> Result<()> {
        self.appender.reserve(bytes, 0)?;
        for payload in payloads {
            self.appender.push(|out| out.extend_from_slice(payload));
        }
        self.appender.commit()?;
        self.log.shared.written.0.store(self.appender.next_offset(), Ordering::Release);
        Ok(())
    }

    #[cold]
    fn wake_maintenance(&mut self) {
        let stride = (self.appender.segment_bytes() / 16).min(POPULATE_BYTES / 4);
        self.wake_maintenance_at = Position(self.appender.end().0 + stride as u64);
        self.log.shared.wake_maintenance();
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Writer").field(&self.log).finish()
    }
}
