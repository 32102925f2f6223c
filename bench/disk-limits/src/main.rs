//! Measures how fast one thread can append to and sync a file by several methods, and prints the
//! median of five runs for each.
//!
//! usage: disk-limits DIR. Linux on x86-64 only.

use disk_limits::{Space, create, fill, map, rate};
use memmap2::{Advice, MmapMut};
use std::fs::OpenOptions;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

const FRAME: usize = 40; // 8 bytes of header, 32 of payload
const FRAMES: usize = 5_000_000;
const MIB: usize = 1 << 20;

fn report(name: &str, unit: &str, mut run: impl FnMut() -> f64) {
    let mut r: Vec<f64> = (0..5).map(|_| run()).collect();
    r.sort_by(f64::total_cmp);
    println!("{name:<58} {:>9.1} {unit}  ({:.1} to {:.1})", r[2], r[0], r[4]);
}

fn appends(path: &Path) {
    let len = FRAME * FRAMES;
    let mut warm = vec![1u8; len];
    for (name, inline) in [("memory, inlined CRC", true), ("memory, crc32c crate", false)] {
        report(name, "M/s", || rate(FRAMES, || fill::<32>(&mut warm, 0, inline)) / 1e6);
    }
    for (name, populate, timed) in [
        ("mmap, faulting page by page", false, true),
        ("mmap, populated ahead on the same thread", true, true),
        ("mmap, already populated (a helper thread's best case)", true, false),
    ] {
        report(name, "M/s", || {
            let mut map = map(path, len, Space::Allocated);
            if populate && !timed {
                map.advise(Advice::PopulateWrite).unwrap();
            }
            rate(FRAMES, || {
                if populate && timed {
                    map.advise(Advice::PopulateWrite).unwrap();
                }
                fill::<32>(&mut map, 0, true)
            }) / 1e6
        });
    }
    for per_write in [1, 1600] {
        let frames = if per_write == 1 { FRAMES / 20 } else { FRAMES };
        report(&format!("pwrite, {per_write} frames a call"), "M/s", || {
            let f = create(path, len, Space::Allocated);
            let mut buf = vec![0; FRAME * per_write];
            rate(frames, || {
                for at in (0..frames).step_by(per_write) {
                    fill::<32>(&mut buf, at, true);
                    f.write_all_at(&buf, (at * FRAME) as u64).unwrap();
                }
            }) / 1e6
        });
    }
}

fn syncs(path: &Path, size: usize) {
    const N: usize = 400;
    let len = (N * size).next_multiple_of(MIB);
    let data = vec![7u8; size];
    for (name, space) in [
        ("growing", Space::Growing),
        ("fallocated", Space::Allocated),
        ("zero-filled", Space::Zeroed),
    ] {
        report(&format!("{size} B: pwrite + fdatasync, {name} file"), "/s", || {
            let f = create(path, len, space);
            rate(N, || {
                for i in 0..N {
                    f.write_all_at(&data, (i * size) as u64).unwrap();
                    f.sync_data().unwrap();
                }
            })
        });
    }
    report(&format!("{size} B: mmap + msync, zero-filled file"), "/s", || {
        let mut map = map(path, len, Space::Zeroed);
        rate(N, || {
            for i in 0..N {
                map[i * size..][..size].copy_from_slice(&data);
                map.flush_range(i * size, size).unwrap();
            }
        })
    });
    report(&format!("{size} B: O_DIRECT | O_DSYNC, zero-filled file"), "/s", || {
        create(path, len, Space::Zeroed);
        let f = OpenOptions::new()
            .write(true)
            .custom_flags(libc::O_DIRECT | libc::O_DSYNC)
            .open(path)
            .unwrap();
        let aligned = MmapMut::map_anon(size.next_multiple_of(4096)).unwrap();
        rate(N, || {
            for i in 0..N {
                f.write_all_at(&aligned, (i * size / 4096 * 4096) as u64).unwrap()
            }
        })
    });
}

fn main() {
    let path = Path::new(&std::env::args().nth(1).expect("usage: disk-limits DIR"))
        .join("disk-limits.tmp");
    appends(&path);
    syncs(&path, 256);
    syncs(&path, 64 * 1024);
    std::fs::remove_file(path).unwrap();
}
