//! The state that a log's handles and its two background threads share, and the group commit that
//! lets threads share a sync.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::affinity::WritersCore;
use crate::barrier::{Condvar, Mutex, unpoisoned};
use crate::bell::Bell;
use crate::cursor::Cursor;
use crate::raw::Store;
use crate::{Durability, Options, Result};

pub struct Shared {
    pub options: Options,
    pub store: Arc<Store>,
    /// The first offset that is retained.
    pub start: AtomicU64,
    /// The offset after the last append.
    pub written: CachePadded<AtomicU64>,
    /// The offset before which every message is synced.
    pub durable: AtomicU64,
    /// Wakes the groups that are waiting for messages.
    pub readers: Bell,
    /// Wakes the syncer thread.
    pub syncer: Bell,
    /// Wakes the maintenance thread.
    pub maintenance: Bell,
    /// Wakes threads only when the log closes, for sleeps that nothing else should end.
    pub closing: Bell,
    pub writers_core: WritersCore,
    pub maintenance_is_wanted: AtomicBool,
    /// Asks the syncer for one sync, even if the durability is `Flush`.
    pub sync_is_wanted: AtomicBool,
    /// Set while the syncer thread sleeps with no deadline. A thread that then syncs the log has to
    /// wake it, so that it saves the new synced position in the manifest.
    pub wake_syncer_after_sync: AtomicBool,
    pub is_closing: AtomicBool,
    pub groups: parking_lot::Mutex<BTreeMap<String, GroupFile>>,
    /// The cursors of open groups whose durability is `Async`, which the syncer syncs.
    pub async_cursors: parking_lot::Mutex<Vec<Arc<Cursor>>>,
    rounds: Mutex<Rounds>,
    /// Signals the end of a sync round. A thread that waits for round `n` waits on index `n % 2`.
    round_ended: [Condvar; 2],
}

/// A value on a cache line of its own, so that changing it does not slow threads that read the
/// neighbouring fields.
#[repr(align(128))]
pub struct CachePadded<T>(pub T);

/// The number in the name of a group's cursor file, and whether a `Group` has that file open.
pub struct GroupFile {
    pub number: u32,
    pub is_open: bool,
}

/// The progress of shared syncs. A round is one sync, shared by all the threads whose messages were
/// written before it began.
#[derive(Default)]
struct Rounds {
    /// How many syncs have begun.
    count: usize,
    /// The offset that the running sync will reach, if one is running.
    running: Option<u64>,
}

impl Shared {
    pub fn new(
        options: Options,
        store: Arc<Store>,
        end: u64,
        groups: BTreeMap<String, GroupFile>,
    ) -> Self {
        Self {
            options,
            start: store.first_segment().base_offset().into(),
            store,
            written: CachePadded(end.into()),
            durable: end.into(),
            readers: Bell::default(),
            syncer: Bell::default(),
            maintenance: Bell::default(),
            closing: Bell::default(),
            writers_core: WritersCore::default(),
            maintenance_is_wanted: true.into(),
            sync_is_wanted: false.into(),
            wake_syncer_after_sync: false.into(),
            is_closing: false.into(),
            groups: groups.into(),
            async_cursors: Default::default(),
            rounds: Mutex::default(),
            round_ended: Default::default(),
        }
    }

    #[inline(always)]
    pub fn written(&self) -> u64 {
        self.written.0.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub fn durable(&self) -> u64 {
        self.durable.load(Ordering::Acquire)
    }

    /// Returns the offset up to which readers may read. With `Sync`, that excludes messages that
    /// power loss could still undo.
    #[inline(always)]
    pub fn visible(&self) -> u64 {
        if self.options.durability == Durability::Sync { self.durable() } else { self.written() }
    }

    /// Returns once every message before the offset `end` is on the disk. Those messages must have
    /// been written already.
    ///
    /// A thread that finds no sync running starts one for all. Other threads wait for that round if
    /// it covers their messages. Otherwise they wait for the next round, and one of them is woken
    /// to start it.
    pub fn sync_to(&self, end: u64) -> Result<()> {
        let mut rounds = unpoisoned(self.rounds.lock());
        while self.durable() < end {
            self.store.check()?;
            if let Some(reach) = rounds.running {
                let round = rounds.count + usize::from(reach < end);
                rounds = unpoisoned(self.round_ended[round % 2].wait(rounds));
                continue;
            }
            let round = rounds.count + 1;
            let reach = self.written();
            *rounds = Rounds { count: round, running: Some(reach) };
            drop(rounds);

            let result = self.store.sync().map(|_| self.durable.store(reach, Ordering::Release));
            unpoisoned(self.rounds.lock()).running = None;
            self.round_ended[round % 2].notify_all();
            let next = &self.round_ended[(round + 1) % 2];
            if result.is_ok() {
                next.notify_one()
            } else {
                next.notify_all()
            }
            self.readers.ring();
            if self.wake_syncer_after_sync.swap(false, Ordering::AcqRel) {
                self.syncer.ring();
            }
            return result;
        }
        Ok(())
    }

    /// Wakes the maintenance thread. Only the writer calls this, since it also records the writer's
    /// core.
    pub fn wake_maintenance(&self) {
        self.writers_core.record();
        self.maintenance_is_wanted.store(true, Ordering::Release);
        self.maintenance.ring();
    }
}
