//! Helpers that write checksummed frames straight to files, as a baseline for the log. Linux on
//! x86-64 only.

use memmap2::MmapMut;
use std::arch::x86_64::_mm_crc32_u64;
use std::fs::{File, OpenOptions};
use std::hint::black_box;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

/// How a file's space is prepared before it is written.
#[derive(Clone, Copy, PartialEq)]
pub enum Space {
    /// The file starts empty, and grows with each write.
    Growing,
    /// The space is reserved with `fallocate`.
    Allocated,
    /// The space is reserved, and then written with zeros.
    Zeroed,
}

pub fn create(path: &Path, len: usize, space: Space) -> File {
    let _ = std::fs::remove_file(path);
    let f = OpenOptions::new().create_new(true).read(true).write(true).open(path).unwrap();
    if space != Space::Growing {
        // SAFETY: the descriptor is open, and the call touches no memory of ours.
        assert_eq!(unsafe { libc::fallocate(f.as_raw_fd(), 0, 0, len as i64) }, 0);
    }
    if space == Space::Zeroed {
        // Write a page at a time. Larger writes make large folios, which are then synced whole.
        for at in (0..len).step_by(4096) {
            f.write_all_at(&[0; 4096], at as u64).unwrap();
        }
    }
    f.sync_all().unwrap();
    f
}

/// Maps a new file.
pub fn map(path: &Path, len: usize, space: Space) -> MmapMut {
    // SAFETY: the file was just made, and nothing else opens it.
    unsafe { MmapMut::map_mut(&create(path, len, space)) }.unwrap()
}

/// Fills `out` with frames of eight bytes of header and `N` of payload.
pub fn fill<const N: usize>(out: &mut [u8], first: usize, inline_crc: bool) {
    assert!(is_x86_feature_detected!("sse4.2"));
    // SAFETY: the processor has the feature.
    unsafe { fill_with_sse42::<N>(out, first, inline_crc) }
}

#[target_feature(enable = "sse4.2")]
fn fill_with_sse42<const N: usize>(out: &mut [u8], first: usize, inline_crc: bool) {
    for (i, frame) in out.chunks_exact_mut(8 + N).enumerate() {
        let payload = black_box(const { &[7u8; N] });
        let seed = (first + i) as u64;
        let crc = if inline_crc {
            let words = payload.chunks_exact(8).map(|w| u64::from_le_bytes(w.try_into().unwrap()));
            words.fold(_mm_crc32_u64(0, seed), |c, w| _mm_crc32_u64(c, w)) as u32
        } else {
            crc32c::crc32c_append(crc32c::crc32c(&seed.to_le_bytes()), payload)
        };
        frame[..4].copy_from_slice(&(N as u32).to_le_bytes());
        frame[4..8].copy_from_slice(&crc.to_le_bytes());
        frame[8..].copy_from_slice(payload);
    }
}

/// Runs `work`, which does `count` operations, and returns the operations per second.
pub fn rate(count: usize, work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    count as f64 / start.elapsed().as_secs_f64()
}
