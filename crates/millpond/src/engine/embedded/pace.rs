//! Spreads compaction out while callers are busy.
//!
//! Copies make callers' syncs longer, and removing a file holds up the disk for milliseconds. So
//! compaction goes only as much faster than callers write as it takes to keep the journal's size in
//! bounds. While they write nothing, it goes on by itself.

use std::time::Duration;

use super::shared::Shared;
use crate::Result;
use crate::engine::stage;

/// The bytes that compaction clears for each byte that callers write.
pub const LEAD: u64 = 4;
/// How far compaction gets ahead of that before it pauses.
const AHEAD_BYTES: i64 = 128 << 10;
/// The length of a pause. Callers that write nothing during one are not waited for.
const PAUSE: Duration = Duration::from_millis(2);
/// The most pauses in a row, so that callers who write very little hold nothing up for long.
const MOST_PAUSES: usize = 500;

#[derive(Default)]
pub struct Pace {
    /// The bytes that compaction has cleared beyond what the callers' writes ask of it.
    ahead_by: i64,
    /// The bytes that have been copied since the last removal.
    copied: u64,
    /// The journal's count of appended bytes, as far as those have been accounted for.
    seen: Option<u64>,
}

impl Pace {
    pub fn count_copied(&mut self, bytes: u64) {
        self.ahead_by += bytes as i64;
        self.copied += bytes;
        self.seen = self.seen.map(|seen| seen + bytes);
    }

    /// Counts the bytes of removed segments, except those that were counted as copies.
    pub fn count_removed(&mut self, bytes: u64) {
        self.ahead_by += bytes.saturating_sub(std::mem::take(&mut self.copied)) as i64;
    }

    pub fn is_ahead(&self) -> bool {
        self.ahead_by >= AHEAD_BYTES
    }

    /// Pauses for as long as compaction is ahead, and callers go on writing.
    pub fn wait_for_callers(&mut self, shared: &Shared) -> Result<()> {
        self.count_callers(shared)?;
        for _ in 0..MOST_PAUSES {
            if !self.is_ahead() {
                return Ok(());
            } else if stage::is_simulated() {
                break;
            }
            std::thread::sleep(PAUSE);
            if self.count_callers(shared)? == 0 {
                break;
            }
        }
        self.ahead_by = 0;
        Ok(())
    }

    /// Counts what callers have written since the last call, and returns that.
    fn count_callers(&mut self, shared: &Shared) -> Result<u64> {
        let state = shared.state.lock();
        let appended = state.as_ref().ok_or_else(super::closed)?.journal.appended_bytes();
        let written = appended - self.seen.replace(appended).unwrap_or(appended);
        self.ahead_by -= (LEAD * written) as i64;
        Ok(written)
    }
}
