//! Fuzzes recovery: however a closed log's files are damaged, reading it gives all its entries or
//! an error.

#![no_main]

use std::path::Path;
use std::sync::Arc;

use arbitrary::Arbitrary;
use millpond_log::Result;
use millpond_log::disk::{Disk, MemoryDisk};
use millpond_log::raw::{self, Appender, FRAME_HEADER_BYTES, Reader, SegmentSizes};

#[derive(Arbitrary, Debug)]
enum Damage<'a> {
    Write(&'a [u8]),
    /// Copies bytes from elsewhere in the same file, so that the damage can contain well-formed
    /// frames.
    Copy {
        from: u16,
        bytes: u8,
    },
    Cut,
    Remove,
}

#[derive(Arbitrary, Debug)]
struct Case<'a> {
    batches: Vec<Vec<&'a [u8]>>,
    /// The damage to do, each with the index of its file and the byte in that file.
    damages: Vec<(u8, u16, Damage<'a>)>,
}

fn open(disk: &Arc<MemoryDisk>) -> Result<Appender> {
    raw::open(
        disk.clone(),
        Path::new("log"),
        SegmentSizes { first_bytes: 512, max_bytes: 512, growth: 1 },
    )
}

fn entries(log: Appender) -> Result<Vec<Vec<u8>>> {
    let mut reader = Reader::seek(log.store(), 0)?;
    let mut all = Vec::new();
    while let Some(run) = reader.read(log.store(), 7, u64::MAX)? {
        all.extend(run.iter().map(|(_, entry)| entry.to_vec()));
    }
    Ok(all)
}

fn apply_damage(disk: &MemoryDisk, path: &Path, at: usize, damage: &Damage) -> std::io::Result<()> {
    let file = disk.open(path)?;
    let at = at % file.size()?.max(1);
    match *damage {
        Damage::Write(bytes) => file.write_at(at, bytes),
        Damage::Copy { from, bytes } => {
            let mut buffer = vec![0; bytes.into()];
            file.read_at(from.into(), &mut buffer).and_then(|()| file.write_at(at, &buffer))
        }
        Damage::Cut => file.truncate(at),
        Damage::Remove => disk.remove(path),
    }
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let disk = Arc::new(MemoryDisk::default());
    let mut log = open(&disk).unwrap();
    for batch in &case.batches {
        log.reserve(batch.iter().map(|entry| FRAME_HEADER_BYTES + entry.len()).sum(), 0).unwrap();
        for entry in batch {
            log.push(|out| out.extend_from_slice(entry));
        }
        log.commit().and_then(|()| log.store().sync()).unwrap();
    }
    log.store().checkpoint().unwrap();
    drop(log);

    let names = disk.list(Path::new("log")).unwrap();
    let mut manifest_is_damaged = false;
    let mut segment_is_damaged = false;
    for (file, at, damage) in &case.damages {
        let name = &names[*file as usize % names.len()];
        if apply_damage(&disk, &Path::new("log").join(name), (*at).into(), damage).is_ok() {
            if name == "manifest" {
                manifest_is_damaged = true;
            } else {
                segment_is_damaged = true;
            }
        }
    }
    if let Ok(found) = open(&disk).and_then(entries) {
        let written = case.batches.concat();
        assert!(found.iter().eq(written.iter().take(found.len())));
        // If the manifest is damaged too, damage to the last synced batch can look like a torn
        // write.
        assert!(found.len() == written.len() || manifest_is_damaged && segment_is_damaged);
    }
});
