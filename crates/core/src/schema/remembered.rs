//! The verdicts that took much work, so that branches which share a subschema do not multiply that work.

use hashbrown::HashMap;

use super::evaluate::Mismatch;

/// The id of a subschema, and the place in its tree of the value that it was applied to.
pub type Key = (u32, u32);

/// One check can remember a million verdicts, so each takes only twelve bytes.
#[derive(Default)]
pub struct Remembered<'a> {
    /// A verdict is 0 if the value has passed, and otherwise one more than an index into `mismatches`.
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
        // One mismatch fails each subschema around it in turn.
        if !self.mismatches.last().is_some_and(|last| last.is(&mismatch)) {
            self.mismatches.push(mismatch);
        }
        self.results.insert(key, self.mismatches.len() as u32);
    }
}
