//! The offsets that a group is finished with: acked, dead-lettered or lost to retention.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Default)]
pub struct Finished {
    /// The lowest offset that is not finished.
    cursor: u64,
    /// The start and the end of each run above the cursor. No two of them touch.
    runs: BTreeMap<u64, u64>,
}

impl Finished {
    pub fn up_to(cursor: u64) -> Self {
        Self { cursor, runs: BTreeMap::new() }
    }

    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// Returns the offset after the highest finished one.
    pub fn end(&self) -> u64 {
        self.runs.last_key_value().map_or(self.cursor, |(_, end)| *end)
    }

    pub fn runs(&self) -> impl ExactSizeIterator<Item = Range<u64>> {
        self.runs.iter().map(|(start, end)| *start..*end)
    }

    pub fn add(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&first, &last)) = self.runs.range(..=end).next_back()
            && last >= start
        {
            self.runs.remove(&first);
            start = start.min(first);
            end = end.max(last);
        }
        if start <= self.cursor {
            self.cursor = self.cursor.max(end);
        } else {
            self.runs.insert(start, end);
        }
    }

    /// Returns the lowest offset from `from` on that is not finished.
    pub fn next_open(&self, from: u64) -> u64 {
        let run_end = self.runs.range(..=from).next_back().map_or(self.cursor, |(_, end)| *end);
        from.max(run_end)
    }

    /// Counts the `offsets` that are not finished. The first of them must not be finished.
    pub fn count_open(&self, offsets: Range<u64>) -> u64 {
        if offsets.is_empty() {
            return 0;
        }
        let runs = self.runs.range(offsets.clone());
        let finished: u64 = runs.map(|(start, end)| offsets.end.min(*end) - start).sum();
        offsets.end - offsets.start - finished
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_flag_for_each_offset() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut finished = Finished::default();
            let mut flags = [false; 50];
            for _ in 0..20 {
                let start = random.usize(..40);
                let end = start + random.usize(..5);
                finished.add(start as u64..end as u64);
                flags[start..end].fill(true);

                let open_from = |from| (from..).find(|at: &usize| !flags[*at]).unwrap();
                let open = open_from(random.usize(..40));
                let count = flags[open..open.max(30)].iter().filter(|flag| !**flag).count();
                let last = flags.iter().rposition(|flag| *flag);
                assert_eq!(finished.cursor(), open_from(0) as u64);
                assert_eq!(finished.next_open(start as u64), open_from(start) as u64);
                assert_eq!(finished.count_open(open as u64..30), count as u64);
                assert_eq!(finished.end(), last.map_or(0, |last| last as u64 + 1));
            }
        }
    }
}
