//! Tracks which children of a value have been evaluated, for `unevaluatedItems` and
//! `unevaluatedProperties`.

use std::ops::Range;

use crate::budget::{Budget, Exhausted};

/// A stack of the children that are marked as evaluated. Each subschema that is being applied owns
/// the marks made since it began, and they are dropped if it fails.
#[derive(Default)]
pub struct Marks {
    /// The indexes of the marked children, as runs, since children are mostly marked one after
    /// another.
    runs: Vec<Range<u32>>,
    /// The index in `runs` of the innermost subschema's first run.
    first: usize,
}

/// The enclosing subschema's first run, which [`Marks::begin`] saves and [`Marks::end`] restores.
pub struct Outer(usize);

impl Marks {
    pub fn begin(&mut self) -> Outer {
        Outer(std::mem::replace(&mut self.first, self.runs.len()))
    }

    /// Ends the innermost subschema. Its marks go to the enclosing subschema if `passes_on`, and
    /// are otherwise dropped.
    pub fn end(&mut self, outer: Outer, passes_on: bool) {
        if !passes_on {
            self.runs.truncate(self.first);
        }
        self.first = outer.0;
    }

    pub fn mark(&mut self, place: usize, budget: &mut Budget) -> Result<(), Exhausted> {
        let place = place as u32;
        match self.runs[self.first..].last_mut() {
            Some(run) if run.end == place => run.end += 1,
            _ => {
                budget.spend(60)?;
                self.runs.push(place..place + 1);
            }
        }
        Ok(())
    }

    /// Returns the indexes, among `count` children, that the innermost subschema has not marked.
    pub fn unmarked(
        &self,
        count: usize,
        budget: &mut Budget,
    ) -> Result<impl Iterator<Item = usize> + use<>, Exhausted> {
        budget.spend(40 + 2 * count)?;
        let mut is_marked = vec![false; count];
        for run in &self.runs[self.first..] {
            budget.spend(2 * run.len())?;
            is_marked[run.start as usize..run.end as usize].fill(true);
        }
        Ok((0..count).filter(move |place| !is_marked[*place]))
    }
}
