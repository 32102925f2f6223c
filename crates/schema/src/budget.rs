//! Limits the work of checking a body against a schema. Work is counted, not timed, so a body gets
//! the same result on every machine.

/// The units of work that are left. Code that allocates or loops spends from it first.
pub struct Budget(u64);

/// The budget has run out.
#[derive(Clone, Copy, Debug)]
pub struct Exhausted;

impl Budget {
    pub fn new(units: u64) -> Self {
        Self(units)
    }

    pub fn left(&self) -> u64 {
        self.0
    }

    #[inline]
    pub fn spend(&mut self, units: usize) -> Result<(), Exhausted> {
        let left = self.0.checked_sub(units as u64);
        self.0 = left.unwrap_or(0);
        left.map(drop).ok_or(Exhausted)
    }
}

/// Returns how many comparisons a binary search among `count` items takes.
pub fn search_steps(count: usize) -> usize {
    (usize::BITS - count.leading_zeros()) as usize
}
