//! The schemas that one commit has to match.

use std::collections::BTreeMap;
use std::sync::Arc;

use millpond_core::{Commit, Result};

use crate::Validator;

/// The schema of each queue that a commit sends to, where there is one.
#[derive(Clone, Default)]
pub struct Checks(BTreeMap<String, Arc<Validator>>);

impl Checks {
    /// Returns the checks for a commit that sends to one queue only.
    pub fn of(queue: &str, validator: Arc<Validator>) -> Self {
        Self([(queue.into(), validator)].into())
    }

    pub fn insert(&mut self, queue: &str, validator: Arc<Validator>) {
        self.0.insert(queue.into(), validator);
    }

    /// Checks the commit's bodies. That can take long, so it needs a thread that may block.
    pub fn run(&self, commit: &Commit) -> Result<()> {
        Validator::check_all(commit, |queue| self.0.get(queue).map(Arc::as_ref))
    }

    /// Checks the commit's bodies, or returns `None` if that would take more than a moment.
    pub fn run_quickly(&self, commit: &Commit) -> Option<Result<()>> {
        if self.0.is_empty() {
            return Some(Ok(()));
        }
        Validator::check_all_quickly(commit, |queue| self.0.get(queue).map(Arc::as_ref))
    }

    /// Returns whether all of these checks are in `passed`, so that a commit which has passed those
    /// needs no more checking.
    pub fn are_among(&self, passed: &Self) -> bool {
        let has_passed = |(queue, validator)| {
            passed.0.get::<String>(queue).is_some_and(|other| Arc::ptr_eq(validator, other))
        };
        self.0.iter().all(has_passed)
    }
}
