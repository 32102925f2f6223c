//! Counts the bytes of each journal segment that are still needed, for compaction.

use hashbrown::HashMap;

use super::record::Placement;

#[derive(Default)]
pub struct Usage {
    by_segment: HashMap<u32, u64>,
    freed: u64,
}

impl Usage {
    pub fn live_bytes(&self) -> u64 {
        self.by_segment.values().sum()
    }

    /// Returns the bytes that would have to be copied forward before this segment can be removed.
    pub fn live_bytes_in(&self, segment: u32) -> u64 {
        self.by_segment.get(&segment).copied().unwrap_or(0)
    }

    pub fn most_in_one_segment(&self) -> u64 {
        self.by_segment.values().copied().max().unwrap_or(0)
    }

    /// Returns the total of bytes that have ceased to be needed. It only grows.
    pub fn freed_bytes(&self) -> u64 {
        self.freed
    }

    #[inline]
    pub(crate) fn add(&mut self, Placement { location, bytes }: Placement) {
        *self.by_segment.entry(location.segment()).or_default() += u64::from(bytes);
    }

    #[inline]
    pub(crate) fn subtract(&mut self, Placement { location, bytes }: Placement) {
        if bytes > 0 {
            self.freed += u64::from(bytes);
            let live = self.by_segment.get_mut(&location.segment()).expect("it was added");
            *live -= u64::from(bytes);
            if *live == 0 {
                self.by_segment.remove(&location.segment());
            }
        }
    }
}
