//! Bounds the work of a check. Work is counted, not timed, so a body has the same fate on every machine.

/// What is left to spend. Whoever allocates or loops pays first.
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

/// The comparisons of a binary search among `count` items.
pub fn search_steps(count: usize) -> usize {
    (usize::BITS - count.leading_zeros()) as usize
}
