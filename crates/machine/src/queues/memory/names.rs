//! The numbers of the queues, by their names.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::journal::numbers::QueueNumber;

/// Two maps with the same contents. Every call looks up a name, and among thousands of queues a
/// search of the ordered map would miss the cache at each step.
#[derive(Default)]
pub struct Names {
    hashed: HashMap<Arc<str>, QueueNumber>,
    ordered: BTreeMap<Arc<str>, QueueNumber>,
}

impl Names {
    #[inline]
    pub fn get(&self, name: &str) -> Option<QueueNumber> {
        self.hashed.get(name).copied()
    }

    pub fn in_order(&self) -> &BTreeMap<Arc<str>, QueueNumber> {
        &self.ordered
    }

    /// Gives a name to a queue, and returns the queue that had it before.
    pub fn insert(&mut self, name: Arc<str>, number: QueueNumber) -> Option<QueueNumber> {
        self.hashed.insert(name.clone(), number);
        self.ordered.insert(name, number)
    }

    pub fn remove(&mut self, name: &str) {
        self.hashed.remove(name);
        self.ordered.remove(name);
    }
}
