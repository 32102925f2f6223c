//! Mapped files: the only code that touches memory through pointers.
//!
//! # Safety argument
//!
//! A mapping is split at its `published` length, which only grows.
//!
//! - Below it nothing is ever written, so anybody may hold `&[u8]` for as long as they hold the
//!   [`Mapping`], which keeps the memory mapped even after its file is removed.
//! - From it on, only the one [`Tail`] writes, behind `&mut self`, and nobody holds a reference.
//! - The tail publishes with `Release` and readers look with `Acquire`, so they see the bytes.
//! - The file is allocated to the mapped size before it is mapped, and only the tail cuts it,
//!   beyond all that it has written or will write. So no access lies past the end of the file.
//! - Other logs are kept out by the directory's lock. Recovery changes a file only while it has no
//!   [`Mapping`] of it. A program that changes the files regardless is beyond any mapping's reach.
//!
//! This argument covers the documented API. The feature `internals` exposes `raw` and `disk`, whose
//! caller has to uphold it. Only millpond uses that feature.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::MmapRaw;

use crate::disk::File;

/// A mapped file, of which readers see only the published part: the bytes that are final.
pub struct Mapping {
    raw: Arc<MmapRaw>,
    published: AtomicUsize,
}

impl Mapping {
    /// Maps a file that nobody will write.
    pub fn whole(file: &dyn File) -> io::Result<Arc<Self>> {
        Self::up_to(file, file.size()?)
    }

    /// Maps a file that nobody will write, and lets readers see all of it but its trailing zeros.
    pub fn without_padding(file: &dyn File) -> io::Result<Arc<Self>> {
        let written = Self::up_to(file, file.written_size()?)?;
        Self::up_to(file, super::format::without_padding(written.bytes()).len())
    }

    fn up_to(file: &dyn File, published: usize) -> io::Result<Arc<Self>> {
        let raw = file.map()?;
        let published = AtomicUsize::new(published.min(raw.len()));
        Ok(Arc::new(Self { raw, published }))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let len = self.published.load(Ordering::Acquire);
        // SAFETY: published bytes are mapped, backed by the file and never written again.
        unsafe { std::slice::from_raw_parts(self.raw.as_ptr(), len) }
    }

    /// Faults in the pages of `range` for writing, so that the writer does not fault on each. It
    /// changes no byte and is only advice, so the error for a range that the file no longer has is
    /// ignored.
    pub fn populate(&self, range: Range<usize>) {
        let _len = range.end.min(self.raw.len()).saturating_sub(range.start);
        #[cfg(target_os = "linux")]
        if _len > 0 {
            let _ = self.raw.advise_range(memmap2::Advice::PopulateWrite, range.start, _len);
        }
    }

    /// Sets the lowest bit of each of `flags` if its page is in memory, starting with the page
    /// `first`. Flags for pages past the end, and all of them if the system cannot tell, are left
    /// as they are.
    pub fn find_cached_pages(&self, first: usize, flags: &mut [u8]) {
        let page = rustix::param::page_size();
        let len = self.raw.len().saturating_sub(first * page).min(flags.len() * page);
        let start = self.raw.as_mut_ptr().wrapping_add(first * page);
        // SAFETY: `mincore` reads no memory, and writes one byte for each page of `len`, for which
        // `flags` has room.
        unsafe { libc::mincore(start.cast(), len, flags.as_mut_ptr().cast()) };
    }

    /// Returns the size of the whole mapping, including the part that is not published.
    pub fn size(&self) -> usize {
        self.raw.len()
    }

    pub fn sync(&self, file: &dyn File, range: Range<usize>) -> io::Result<()> {
        file.sync_range(&self.raw, range)
    }
}

/// The end of a mapped file that readers cannot see yet, and the exclusive right to write it.
pub struct Tail {
    mapping: Arc<Mapping>,
    file: Arc<dyn File>,
    /// The byte at which the next write starts. It is never below the published length.
    end: usize,
    size: usize,
}

impl Tail {
    /// Maps `file`, of which `end` bytes are final. No other mapping of it may exist.
    pub fn new(file: Arc<dyn File>, end: usize) -> io::Result<Self> {
        let mapping = Mapping::up_to(&*file, end)?;
        let size = file.size()?.min(mapping.raw.len());
        assert!(end <= size, "the tail starts past the end of its file");
        Ok(Self { mapping, file, end, size })
    }

    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    pub fn file(&self) -> &Arc<dyn File> {
        &self.file
    }

    #[inline]
    pub fn end(&self) -> usize {
        self.end
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.size - self.end
    }

    /// Appends with a system call, and makes the bytes visible to readers.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        assert!(bytes.len() <= self.room(), "a write outgrew its reservation");
        self.file.write_at(self.end, bytes)?;
        self.end += bytes.len();
        self.publish();
        Ok(())
    }

    /// Appends through the mapping. Readers see it after [`Self::publish`].
    #[inline(always)]
    pub fn put<const N: usize>(&mut self, header: [u8; N], payload: &[u8]) {
        assert!(N + payload.len() <= self.room(), "a write outgrew its reservation");
        let at = self.mapping.raw.as_mut_ptr().wrapping_add(self.end);
        self.end += N + payload.len();
        // SAFETY: the range is mapped, backed by the file, and not published, so it is ours alone.
        // `payload` cannot overlap it, since no reference to it exists.
        let frame = unsafe { std::slice::from_raw_parts_mut(at, N + payload.len()) };
        frame[..N].copy_from_slice(&header);
        copy(&mut frame[N..], payload);
    }

    #[inline(always)]
    pub fn publish(&mut self) {
        self.mapping.published.store(self.end, Ordering::Release);
    }

    /// Truncates the file so that at most `room` unused bytes remain.
    pub fn trim(&mut self, room: usize) -> io::Result<()> {
        self.size = self.size.min(self.end + room);
        self.file.truncate(self.size)
    }
}

/// Takes the whole pages of `range` out of the page tables. The map has to be a shared one of a
/// file.
#[cfg(target_os = "linux")]
pub fn unmap_pages(map: &MmapRaw, range: Range<usize>) {
    // A multiple of every page size.
    const ALIGNMENT: usize = 64 << 10;
    let start = range.start.next_multiple_of(ALIGNMENT);
    let len = (range.end.min(map.len()) / ALIGNMENT * ALIGNMENT).saturating_sub(start);
    if len > 0 {
        // SAFETY: the pages stay in the page cache, dirty or not, and the next access maps them
        // again. So no byte changes under any reference. A failure costs only speed.
        let _ =
            unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
    }
}

/// Copies `from` into `to`. For 16 to 64 bytes it uses two overlapping moves, which cost half as
/// much as a call to `memcpy`.
#[inline(always)]
fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let tail = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[tail..][..N].copy_from_slice(&from[tail..]);
    }
    match from.len() {
        16..=32 => both_ends::<16>(to, from),
        33..=64 => both_ends::<32>(to, from),
        _ => to.copy_from_slice(from),
    }
}

/// Copies `bytes` into a raw memory map at `at`. No [`Mapping`] may show that range to readers.
/// This is how in-memory files and groups' cursor files are written.
#[inline(always)]
pub fn copy_in(map: &MmapRaw, at: usize, bytes: &[u8]) {
    assert!(at <= map.len() && bytes.len() <= map.len() - at);
    // SAFETY: the range is mapped, no reference to it exists, and each such file has one writer.
    unsafe { map.as_mut_ptr().add(at).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
}

/// Copies bytes out of the mapping of a file in memory, as `pread` does for a file on disk.
pub fn copy_out(map: &MmapRaw, at: usize, buffer: &mut [u8]) {
    assert!(at <= map.len() && buffer.len() <= map.len() - at);
    // SAFETY: the range is mapped, and the caller holds the lock that `copy_in` is called under.
    unsafe { map.as_ptr().add(at).copy_to_nonoverlapping(buffer.as_mut_ptr(), buffer.len()) }
}
