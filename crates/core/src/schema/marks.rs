//! Which children of a value have been evaluated, for `unevaluatedItems` and `unevaluatedProperties`.

use std::ops::Range;

use super::budget::{Budget, Exhausted};

/// Each subschema that is under way owns the marks since it began, and takes them back if it fails.
#[derive(Default)]
pub struct Marks {
    /// Children are mostly marked one after another, so their places are kept as runs.
    runs: Vec<Range<u32>>,
    /// The first run of the innermost subschema.
    first: usize,
}

/// The first run of the subschema around the one that has begun.
pub struct Outer(usize);

impl Marks {
    pub fn begin(&mut self) -> Outer {
        Outer(std::mem::replace(&mut self.first, self.runs.len()))
    }

    /// Ends the innermost subschema, which either passes its marks on to the one around it or takes them back.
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

    /// The places among `count` children that the innermost subschema has not marked.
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
