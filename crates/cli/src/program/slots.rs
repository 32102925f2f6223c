//! Numbers the commands that run at once, so that each can have, say, a GPU of its own.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Default)]
pub struct Slots(Mutex<Numbers>);

#[derive(Default)]
struct Numbers {
    highest: usize,
    free: BTreeSet<usize>,
}

/// A number that no other running command has. It is free again once this is dropped.
pub struct Slot<'a> {
    pub number: usize,
    slots: &'a Slots,
}

impl Slots {
    /// Takes the lowest free number, from 1.
    pub fn take(&self) -> Slot<'_> {
        let mut numbers = self.numbers();
        let number = numbers.free.pop_first().unwrap_or(numbers.highest + 1);
        numbers.highest = numbers.highest.max(number);
        Slot { number, slots: self }
    }

    fn numbers(&self) -> MutexGuard<'_, Numbers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.slots.numbers().free.insert(self.number);
    }
}
