//! A log's two threads. Both sleep until they are called.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant, SystemTime};

use crate::shared::Shared;
use crate::{Durability, Result};

/// How long a quiet log waits before its manifest records the last sync.
const IDLE_DELAY: Duration = Duration::from_millis(200);
/// Pages are made ready at most this far ahead of the writer.
pub const POPULATE_BYTES: usize = 8 << 20;
/// With `Flush`, a sync comes once this many bytes or segments lack one. That bounds what recovery has
/// to read, and the open files.
const UNSYNCED_BYTES: u64 = 512 << 20;
const UNSYNCED_SEGMENTS: u32 = 32;
/// Making a file takes syncs, which can queue behind other writes for as long as it takes to fill
/// this much. So small segments are made several at a time.
const SPARE_BYTES: usize = 64 << 20;

/// Syncs the log and the cursors whose durability is `Async`, and records syncs in the manifest.
///
/// A failure here needs no report: it is final, and the writer's next call returns it.
pub fn run_syncer(shared: &Shared) {
    let is_async = shared.options.durability == Durability::Async;
    let log_needs_sync = || is_async && shared.written() > shared.durable();
    let has_work = || {
        let cursor_needs_sync =
            || shared.async_cursors.lock().iter().any(|cursor| !cursor.is_synced());
        log_needs_sync() || shared.sync_is_wanted.load(Acquire) || cursor_needs_sync()
    };
    let is_closing = || shared.is_closing.load(Acquire);
    let mut recorded = shared.durable();
    let mut recorded_segment = shared.store.synced().segment();
    let mut avoid_writer = shared.writers_core.avoider();
    while !is_closing() && shared.store.check().is_ok() {
        let seen = shared.durable();
        let segment = shared.store.synced().segment();
        // A log that is never idle must not leave its whole length for recovery to read.
        if segment > recorded_segment && shared.store.checkpoint().is_ok() {
            recorded_segment = segment;
        }
        let idle_at = (seen != recorded).then(|| Instant::now() + IDLE_DELAY);
        shared.wake_syncer_after_sync.swap(idle_at.is_none(), AcqRel);
        let has_unrecorded_sync = || idle_at.is_none() && shared.durable() != recorded;
        if !shared.syncer.wait(idle_at, || is_closing() || has_work() || has_unrecorded_sync()) {
            if shared.durable() == seen && shared.store.checkpoint().is_ok() {
                recorded = seen;
            }
        } else if has_work() {
            avoid_writer();
            let gathered = Instant::now().checked_add(shared.options.commit_interval);
            // Not on the bell that appends ring, or each of them would wake us.
            shared.closing.wait(gathered, is_closing);
            if shared.sync_is_wanted.swap(false, AcqRel) || log_needs_sync() {
                let _ = shared.sync_to(shared.written());
            }
            let cursors = shared.async_cursors.lock().clone();
            if let Err(error) = cursors.iter().try_for_each(|cursor| cursor.sync()) {
                shared.store.fail(error);
            }
        }
    }
}

/// Does what would otherwise stall the writer, and enforces retention.
///
/// If something fails here, the writer meets it again when it matters, and can report it.
pub fn run_maintenance(shared: &Shared) {
    let store = &shared.store;
    let mut next_expiry = None;
    let mut seen_segment = 0;
    let mut avoid_writer = shared.writers_core.avoider();
    let is_closing = || shared.is_closing.load(Acquire);
    let is_wanted = || is_closing() || shared.maintenance_is_wanted.load(Acquire);
    loop {
        let was_woken = shared.maintenance.wait(next_expiry, is_wanted);
        if is_closing() {
            return;
        }
        shared.maintenance_is_wanted.swap(false, AcqRel);
        avoid_writer();
        prepare(shared);

        let segment = store.end().segment();
        if std::mem::replace(&mut seen_segment, segment) != segment {
            let synced = store.synced();
            let is_far_behind = segment - synced.segment().min(segment) > UNSYNCED_SEGMENTS
                || synced < store.position_before_end(UNSYNCED_BYTES);
            shared.sync_is_wanted.fetch_or(is_far_behind, Release);
            shared.syncer.ring();
        } else if was_woken && shared.options.retain_bytes.is_none() {
            continue;
        }
        next_expiry =
            enforce_retention(shared).unwrap_or_else(|_| Some(Instant::now() + IDLE_DELAY * 5));
    }
}

/// Makes the next pages and the next segment ready.
fn prepare(shared: &Shared) {
    let store = &shared.store;
    // Pages that are made ready get written out, used or not, so a small log gets few.
    let ahead = POPULATE_BYTES.min(store.used_bytes().max(64 << 10) * 8);
    if shared.options.durability != Durability::Sync {
        store.populate(ahead);
    }
    let (used, size) = store.fill();
    if used >= size / 16 {
        let _ = store.prepare(SPARE_BYTES.min(store.used_bytes()).min(4 * size));
    }
}

/// Removes what retention no longer covers. Returns when the next segment will be too old.
fn enforce_retention(shared: &Shared) -> Result<Option<Instant>> {
    let store = &shared.store;
    let options = &shared.options;
    let by_size =
        options.retain_bytes.map_or(0, |bytes| store.position_before_end(bytes).segment());
    let segments = store.segments();
    let mut first = &segments[0];
    let mut next_expiry = None;
    for pair in segments.windows(2) {
        if pair[0].number() >= by_size {
            // The seal is a segment's last write, so none of its messages is younger than the file.
            let sealed_at = || options.disk.open(pair[0].path()).ok()?.modified();
            let expiry = options.retain_for.and_then(|age| sealed_at()?.checked_add(age));
            match expiry.map(|expiry| expiry.duration_since(SystemTime::now())) {
                Some(Err(_passed)) => {}
                Some(Ok(left)) => {
                    next_expiry = Instant::now().checked_add(left);
                    break;
                }
                None => break,
            }
        }
        first = &pair[1];
    }
    if first.number() > segments[0].number() {
        shared.start.store(first.base_offset(), Release);
        store.remove_before(first.number())?;
    }
    Ok(next_expiry)
}
