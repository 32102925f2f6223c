//! What a log's handles and its two threads share.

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
    /// The offset up to which a sync has reached.
    pub durable: AtomicU64,
    pub readers: Bell,
    pub syncer: Bell,
    pub maintenance: Bell,
    /// Rung only on closing, for sleeps that nothing else should end.
    pub closing: Bell,
    pub writers_core: WritersCore,
    pub maintenance_is_wanted: AtomicBool,
    /// Set so that the syncer syncs once, although the durability is `Flush`.
    pub sync_is_wanted: AtomicBool,
    /// The syncer has recorded every sync, and sleeps until it hears of another.
    pub wake_syncer_after_sync: AtomicBool,
    pub is_closing: AtomicBool,
    pub groups: parking_lot::Mutex<BTreeMap<String, GroupFile>>,
    /// The cursors that the syncer looks after.
    pub async_cursors: parking_lot::Mutex<Vec<Arc<Cursor>>>,
    rounds: Mutex<Rounds>,
    /// For those who wait for an even round, and for an odd one.
    round_ended: [Condvar; 2],
}

/// On a cache line of its own, so that changing it does not slow those who read its neighbours.
#[repr(align(128))]
pub struct CachePadded<T>(pub T);

pub struct GroupFile {
    pub number: u32,
    pub is_open: bool,
}

#[derive(Default)]
struct Rounds {
    /// How many syncs have begun.
    count: usize,
    /// The offset that the running one will reach.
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

    /// The offset up to which readers may see. With `Sync`, never what power loss could take back.
    #[inline(always)]
    pub fn visible(&self) -> u64 {
        if self.options.durability == Durability::Sync { self.durable() } else { self.written() }
    }

    /// Returns once all before the offset `end`, which has been written, is on the disk.
    ///
    /// Whoever finds no sync running does one for all. The others wait for that round if it covers
    /// them, and otherwise for the next, which one of them is woken to begin.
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

    pub fn wake_maintenance(&self) {
        self.writers_core.record();
        self.maintenance_is_wanted.store(true, Ordering::Release);
        self.maintenance.ring();
    }
}
