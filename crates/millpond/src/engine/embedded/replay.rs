//! Reads the journal into a machine. One thread verifies and decodes, while another applies.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use millpond_core::Policy;
use millpond_log::raw::{self, Entry, FRAME_HEADER_BYTES, Segment};
use millpond_machine::{Location, Machine, Placement, Record, Replay, Sorted, Sorting};

use super::{no_thread, storage_error};
use crate::engine::stage::random_seed;
use crate::{Error, ErrorCode, Result};

/// The number of records that the decoding thread hands over at once. It is enough that the threads
/// seldom wake each other, and few enough to stay in the cache.
const RUN_RECORDS: usize = 1024;
const RUNS_AHEAD: usize = 8;

type Run<'a> = Vec<(Record<'a>, Placement)>;

pub fn replay(segments: &[Arc<Segment>], policy: Policy) -> Result<Machine> {
    let mut replay = Replay::new(policy, random_seed());
    std::thread::scope(|scope| {
        let (sender, runs) = sync_channel(RUNS_AHEAD);
        // Sending fails only if the other thread has panicked.
        let read = move || decode(segments, |run| _ = sender.send(run));
        let reader = std::thread::Builder::new().spawn_scoped(scope, read).map_err(no_thread)?;
        for run in runs {
            for (record, placement) in run {
                replay.apply(record, placement);
            }
        }
        reader.join().unwrap_or_else(|panic| resume_unwind(panic))
    })?;
    Ok(replay.finish_with(run_both))
}

fn run_both(one: Sorting, other: Sorting) -> (Sorted, Sorted) {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, one);
        let sorted = other();
        match thread {
            Ok(thread) => (thread.join().unwrap_or_else(|panic| resume_unwind(panic)), sorted),
            Err(_) => (one(), sorted),
        }
    })
}

fn decode<'a>(segments: &'a [Arc<Segment>], hand_on: impl Fn(Run<'a>)) -> Result<()> {
    let mut run = Run::new();
    for segment in segments {
        for entry in segment.entries() {
            let Entry { position, payload, .. } = entry.map_err(storage_error)?;
            let (record, _) = Record::decode(payload).map_err(|_| unreadable(segment, position))?;
            let bytes = (FRAME_HEADER_BYTES + payload.len()) as u32;
            run.push((record, Placement { location: Location(position.0), bytes }));
            if run.len() == RUN_RECORDS {
                hand_on(std::mem::replace(&mut run, Run::with_capacity(RUN_RECORDS)));
            }
        }
    }
    hand_on(run);
    Ok(())
}

pub fn unreadable(segment: &raw::Segment, position: raw::Position) -> Error {
    Error::new(
        ErrorCode::Storage,
        format!(
            "{} has a record at byte offset {} that this release cannot read; upgrade millpond",
            segment.path().display(),
            position.byte()
        ),
    )
}
