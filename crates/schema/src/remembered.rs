//! Caches the results of costly subschemas, so that branches which share a subschema do not repeat
//! its work.

use hashbrown::HashMap;

use crate::mismatch::Mismatch;

/// The id of a subschema, and the place in its tree of the value that it was applied to.
pub type Key = (u32, u32);

/// The cached results of one check. There can be a million, so each takes only twelve bytes.
#[derive(Default)]
pub struct Remembered<'a> {
    /// The result for each key: 0 if the value passed, and otherwise one more than an index into
    /// `mismatches`.
    results: HashMap<Key, u32>,
    mismatches: Vec<Mismatch<'a>>,
}

impl<'a> Remembered<'a> {
    pub fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    pub fn get(&self, key: Key) -> Option<Result<(), Mismatch<'a>>> {
        Some(match *self.results.get(&key)? {
            0 => Ok(()),
            number => Err(self.mismatches[number as usize - 1]),
        })
    }

    pub fn note_pass(&mut self, key: Key) {
        self.results.insert(key, 0);
    }

    pub fn note_mismatch(&mut self, key: Key, mismatch: Mismatch<'a>) {
        // One mismatch fails each enclosing subschema in turn, so it is stored only once.
        if !self.mismatches.last().is_some_and(|last| last.is(&mismatch)) {
            self.mismatches.push(mismatch);
        }
        self.results.insert(key, self.mismatches.len() as u32);
    }
}
