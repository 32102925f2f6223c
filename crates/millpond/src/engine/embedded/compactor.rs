//! Keeps the journal's size in step with its live data, and its next segments ready.
//!
//! Segments are removed oldest first, so a record that ends a message's life is never removed
//! before the record that began it. What is still live in the oldest is copied forward, a little at
//! a time.

use std::sync::Arc;

use millpond_log::raw::{Segment, Store};
use millpond_machine::{Location, Record};

use super::pace::{LEAD, Pace};
use super::shared::{EngineState, Shared};
use super::{fair_mutex, storage_error};
use crate::{ErrorCode, Result};

/// The most records and bytes that one step examines under the lock.
const STEP_RECORDS: usize = 256;
const STEP_BYTES: usize = 128 << 10;
/// The garbage that is always tolerated, in segments. Given some time, most messages finish and
/// need no copying.
const SLACK_SEGMENTS: u64 = 2;

/// One in this many of the unneeded segments is removed at a time, unless the disk is full.
const REMOVED_ONE_IN: usize = 32;

/// The compactor's next action.
enum Plan {
    /// Removes the segments before this number, which have so many bytes.
    RemoveBefore(u32, usize),
    CopyForward(Arc<Segment>),
    Rest,
}

/// Runs the compactor thread until the broker is closed.
pub fn run(shared: &Shared, store: &Store) {
    let mut synced_segment = store.synced().segment();
    let mut was_failing = false;
    while wait_until_wanted(shared) {
        let result = round(shared, store, &mut synced_segment);
        // An error is logged once for each run of failures, and not at all if the broker is
        // closing.
        let error = result.err().filter(|error| error.code() != ErrorCode::Unavailable);
        if let Some(error) = error.as_ref().filter(|_| !was_failing) {
            tracing::error!("compaction has stopped: {error}");
        }
        was_failing = error.is_some();
    }
}

/// Does one round of [`run`] without sleeping, for the simulation.
#[cfg(feature = "simulation")]
pub fn step(shared: &Shared, store: &Store, synced_segment: &mut u32) {
    let take = |state: &mut EngineState| std::mem::take(&mut state.compactor_is_wanted);
    if shared.state.lock().as_mut().is_some_and(take) {
        let _ = round(shared, store, synced_segment);
    }
}

fn round(shared: &Shared, store: &Store, synced_segment: &mut u32) -> Result<()> {
    compact(shared, store)?;
    // A full segment is synced even in flush mode, so that open files and the next recovery's work
    // stay bounded.
    if store.end().segment() > *synced_segment {
        *synced_segment = store.sync().map_err(storage_error)?.segment();
        store.checkpoint().map_err(storage_error)?;
    }
    Ok(())
}

/// Waits until there is work for the compactor. Returns false once the broker is closed.
fn wait_until_wanted(shared: &Shared) -> bool {
    loop {
        let mut guard = shared.state.lock();
        let Some(state) = guard.as_mut() else { return false };
        if std::mem::take(&mut state.compactor_is_wanted) {
            return true;
        }
        fair_mutex::wait(&shared.compactor_wakeup, guard);
    }
}

fn compact(shared: &Shared, store: &Store) -> Result<()> {
    let mut pace = Pace::default();
    loop {
        let is_full = make_room(shared, store)?;
        let segments = store.segments();
        let plan = shared.locked(|state| Ok(plan(state, &segments, is_full)))?;
        // A removed file keeps its space until nothing maps it, so these handles are dropped first.
        drop(segments);
        if !is_full && !matches!(plan, Plan::Rest) {
            pace.wait_for_callers(shared)?;
        }
        match plan {
            Plan::RemoveBefore(number, bytes) => {
                store.remove_before(number).map_err(storage_error)?;
                pace.count_removed(bytes as u64);
            }
            Plan::CopyForward(segment) => copy_forward(shared, store, &segment, &mut pace)?,
            Plan::Rest => return Ok(()),
        }
    }
}

/// Makes the journal's next segments, and returns whether the disk is too full for that.
fn make_room(shared: &Shared, store: &Store) -> Result<bool> {
    let room = shared.locked(|state| Ok(state.journal.room_to_prepare()))?;
    let is_full = match store.prepare(room) {
        Err(millpond_log::Error::Full { .. }) => true,
        result => result.map(|()| false).map_err(storage_error)?,
    };
    shared.locked(|state| {
        state.run(|machine, cx| machine.set_disk_full(cx, is_full));
        Ok(is_full)
    })
}

fn plan(state: &mut EngineState, segments: &[Arc<Segment>], is_full: bool) -> Plan {
    let usage = state.machine.usage();
    state.journal.measure(usage);
    let [sealed @ .., _active] = segments else { return Plan::Rest };
    let unneeded = sealed.iter().take_while(|old| usage.live_bytes_in(old.number()) == 0).count();
    let going = &sealed[..if is_full { unneeded } else { unneeded.div_ceil(REMOVED_ONE_IN) }];
    if let Some(last) = going.last() {
        return Plan::RemoveBefore(last.number() + 1, going.iter().map(|it| it.used_bytes()).sum());
    }
    let live = usage.live_bytes();
    let slack = SLACK_SEGMENTS * state.journal.segment_bytes() as u64;
    let garbage = (state.journal.store().used_bytes() as u64).saturating_sub(live);
    // Copying starts early by as much as callers may write while all that is live is copied. So the
    // garbage never grows much beyond the live data.
    let mut tolerated = live - live / LEAD + slack;
    if is_full {
        tolerated = tolerated.min(state.journal.garbage_worth_collecting() as u64);
    }
    match sealed.first() {
        // A deleted queue's messages count as live until the timer thread has freed them, so
        // copying waits. The compactor is woken when that is done.
        Some(_) if state.machine.is_freeing() => Plan::Rest,
        Some(oldest) if garbage > tolerated => Plan::CopyForward(oldest.clone()),
        _ => Plan::Rest,
    }
}

fn copy_forward(shared: &Shared, store: &Store, segment: &Segment, pace: &mut Pace) -> Result<()> {
    let mut entries = segment.entries();
    let mut step = Vec::new();
    loop {
        let mut bytes = 0;
        step.clear();
        while step.len() < STEP_RECORDS && bytes < STEP_BYTES {
            let Some(entry) = entries.next() else { break };
            let entry = entry.map_err(|damage| storage_error(store.fail(damage)))?;
            if Record::can_be_live(entry.payload) {
                bytes += entry.payload.len();
                step.push((Location(entry.position.0), entry.payload));
            }
        }
        let (left, copied) = shared.locked(|state| {
            let start = state.journal.appended_bytes();
            state.run(|machine, cx| machine.copy_forward(cx, &step))?;
            let copied = state.journal.appended_bytes() - start;
            Ok((state.machine.usage().live_bytes_in(segment.number()), copied))
        })?;
        pace.count_copied(copied);
        if left == 0 || step.is_empty() {
            return Ok(());
        }
        // A paced copy is slow, so the disk can fill during it.
        if pace.is_ahead() && !make_room(shared, store)? {
            pace.wait_for_callers(shared)?;
        }
    }
}
