//! Tracks where the parts of each job's story are. Their values stay in the journal, as a body does.

use millpond_core::KEPT_ATTEMPTS;

use super::slab::Slab;
use crate::journal::numbers::Slot;
use crate::journal::record::{Location, Placement};
use crate::journal::story::Part;
use crate::journal::usage::Usage;

/// The stories of the jobs that have any, each in the order of its parts' numbers.
#[derive(Default)]
pub struct Stories(Slab<Box<[StoredPart]>>);

#[derive(Clone, Copy)]
pub struct StoredPart {
    pub part: Part,
    pub location: Location,
    bytes: u32,
}

impl StoredPart {
    fn placement(self) -> Placement {
        Placement { location: self.location, bytes: self.bytes }
    }
}

impl Stories {
    #[inline]
    pub fn of(&self, slot: Slot) -> &[StoredPart] {
        self.0.get(slot).map_or(&[], |parts| parts)
    }

    /// Returns whether the job has a result, or somebody has waited for its end.
    #[inline]
    pub fn has_result(&self, slot: Slot) -> bool {
        self.of(slot).first().is_some_and(|first| first.part == Part::RESULT)
    }

    #[inline]
    pub fn bytes(&self, slot: Slot) -> u32 {
        self.of(slot).iter().map(|stored| stored.bytes).sum()
    }

    pub fn last_attempt(&self, slot: Slot) -> Option<Part> {
        self.of(slot).last().map(|last| last.part).filter(|part| part.is_attempt())
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.0.iter().map(|(slot, _)| slot)
    }

    /// Sets a part, or removes it if `at` is `None`. Of too many attempts, the oldest but the first
    /// goes. The order of the calls does not matter for different parts, since compaction copies
    /// each by itself.
    pub fn set(&mut self, slot: Slot, part: Part, at: Option<Placement>, usage: &mut Usage) {
        let mut parts = self.0.remove(slot).unwrap_or_default().into_vec();
        let index = parts.partition_point(|stored| stored.part < part);
        if parts.get(index).is_some_and(|stored| stored.part == part) {
            usage.subtract(parts.remove(index).placement());
        }
        if let Some(placement @ Placement { location, bytes }) = at {
            usage.add(placement);
            parts.reserve_exact(1);
            parts.insert(index, StoredPart { part, location, bytes });
        }
        // Attempts are dropped by their numbers and not by their count, since a replay can get here
        // before the copies of some, and would then keep one that had been dropped.
        let is_dropped = |stored: &mut StoredPart| {
            stored.part > Part::FIRST_ATTEMPT
                && part.0.saturating_sub(stored.part.0) as usize >= KEPT_ATTEMPTS - 1
        };
        for stored in parts.extract_if(.., is_dropped) {
            usage.subtract(stored.placement());
        }
        if !parts.is_empty() {
            self.0.insert(slot, parts.into());
        }
    }

    #[inline(always)]
    pub fn clear(&mut self, slot: Slot, usage: &mut Usage) {
        for stored in self.0.remove(slot).iter().flatten() {
            usage.subtract(stored.placement());
        }
    }
}
