//! A log's two background threads: the syncer and the maintenance thread. Both sleep while they
//! have nothing to do.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant, SystemTime};

use crate::shared::Shared;
use crate::{Durability, Result};

/// How long the log has to be idle before the position of its last sync is saved in the manifest.
const IDLE_DELAY: Duration = Duration::from_millis(200);
/// How far ahead of the writer pages are faulted in, at most.
pub const POPULATE_BYTES: usize = 8 << 20;
/// With `Flush`, the log is still synced once this many bytes are unsynced. That bounds what
/// recovery has to read.
const UNSYNCED_BYTES: u64 = 512 << 20;
/// With `Flush`, the log is still synced once more than this many full segments are unsynced. That
/// bounds the number of open files.
const UNSYNCED_SEGMENTS: u32 = 32;
/// The most room to reserve in spare segments (files created before they are needed). Creating a
/// file needs syncs, and on a busy disk the writer can append this much before they finish. So
/// small segments are created several at a time.
const SPARE_BYTES: usize = 64 << 20;

/// Runs the syncer thread, which syncs the log and the cursors whose durability is `Async`, and
/// records in the manifest how far syncs have reached.
///
/// The thread does not report a failed sync: that stops the log, and the writer's next call returns
/// the error.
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
        // Recovery reads from the synced position in the manifest. Save that at each new segment,
        // not only when idle, or recovery would read the whole of a log that was never idle.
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
            // Wait `commit_interval`, so that one sync covers more writes. Sleep on `closing`,
            // which only a close signals: on `syncer`, every append would wake this thread.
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

/// Runs the maintenance thread, which prepares pages and segments so that the writer does not stall
/// on them, and enforces retention.
///
/// The thread ignores errors. If it could not create a segment, the writer tries again when it
/// needs one, and returns the error. Failed retention is retried later.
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

/// Faults in the pages ahead of the writer, and creates spare segments.
fn prepare(shared: &Shared) {
    let store = &shared.store;
    // Pages that are faulted in get written to disk even if unused, so a small log gets few.
    let ahead = POPULATE_BYTES.min(store.used_bytes().max(64 << 10) * 8);
    if shared.options.durability != Durability::Sync {
        store.populate(ahead);
    }
    let (used, size) = store.fill();
    if used >= size / 16 {
        let _ = store.prepare(SPARE_BYTES.min(store.used_bytes()).min(4 * size));
    }
}

/// Removes the segments that retention no longer covers. Returns when the oldest remaining full
/// segment expires, if it does.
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
            // A full segment's age is measured from its file's modification time. Its seal (end
            // marker) is written last, so none of its messages is newer than that.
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
