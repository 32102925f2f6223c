//! Opens a log: recovers its files and cursors, and starts its threads.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::cursor::{self, Cursor};
use crate::error::Context;
use crate::log::Threads;
use crate::raw::{self, SegmentSizes};
use crate::shared::{GroupFile, Shared};
use crate::{Error, Log, Options, Result, Writer, background, barrier};

const FIRST_SEGMENT_BYTES: usize = 1 << 20;
/// Each segment is this many times the size of the one before, up to the maximum. The factor is
/// large because a fast writer fills a small segment sooner than the next can be created.
const GROWTH: usize = 8;

impl Log {
    /// Opens the log in `dir` with the default [`Options`], and creates it if need be.
    ///
    /// After a crash this drops a last batch that is incomplete. It reads only what was not known
    /// to be synced; older messages are verified as they are read.
    pub fn open(dir: impl AsRef<Path>) -> Result<(Self, Writer)> {
        Options::new().open(dir)
    }

    fn open_with(options: Options, dir: &Path) -> Result<(Self, Writer)> {
        if raw::is_half_repaired(dir) {
            return Err(Error::corrupt(dir, 0, "its repair was cut short"));
        }
        barrier::prepare_barriers();
        let max_bytes = options.segment_bytes;
        let sizes = SegmentSizes {
            first_bytes: FIRST_SEGMENT_BYTES.min(max_bytes),
            max_bytes,
            growth: GROWTH,
        };
        let appender = raw::open(options.disk.clone(), dir, sizes)?;
        let end = appender.next_offset();

        let mut groups = BTreeMap::new();
        for (number, path) in cursor::files(&*options.disk, dir)? {
            let saved = cursor::read(&*options.disk, &path)?;
            // Power loss can leave a cursor past the end of the log. Move it back before new
            // messages reuse the lost offsets.
            if saved.offset > end {
                let (cursor, _) = Cursor::open(&*options.disk, &path)?;
                cursor.reset(end)?;
            }
            groups.insert(saved.name, GroupFile { number, is_open: false });
        }

        let shared = Arc::new(Shared::new(options, appender.store().clone(), end, groups));
        let mut threads = Threads { shared: shared.clone(), handles: Vec::new() };
        for (name, work) in
            [("sync", background::run_syncer as fn(&Shared)), ("care", background::run_maintenance)]
        {
            let shared = shared.clone();
            let builder = std::thread::Builder::new();
            let thread = builder.name(format!("millpond-{name}")).spawn(move || work(&shared));
            threads.handles.push(thread.cannot("start a thread for", dir)?);
        }
        let log = Self { shared, _threads: Arc::new(threads) };
        Ok((log.clone(), Writer::new(log, appender)))
    }
}

impl Options {
    /// Opens a log: see [`Log::open`].
    pub fn open(self, dir: impl AsRef<Path>) -> Result<(Log, Writer)> {
        if !(4 << 10..=1 << 30).contains(&self.segment_bytes) {
            let message = format!("`segment_bytes` is {}; use 4 KiB to 1 GiB", self.segment_bytes);
            return Err(Error::Invalid { message });
        }
        Log::open_with(self, dir.as_ref())
    }
}
