//! Moves a dead message to another queue.

use millpond_core::{Commit, Result, Sent, State};

use super::endings::Ending;
use crate::journal::record::bound;
use crate::{Context, Machine};

impl Machine {
    /// Makes `commit`, which sends one message to another queue, and removes the dead message `id`
    /// in the same batch of records. If the new message is a duplicate, the dead one stays. If
    /// there is no such dead message, nothing is sent, and the answer is empty.
    pub fn move_dead(
        &mut self,
        cx: &mut Context,
        name: &str,
        id: &str,
        commit: &Commit,
    ) -> Result<Vec<Sent>> {
        let number = self.look_at(cx, name)?;
        let dead = self.lookup(number, id).filter(|slot| self.entries[*slot].state == State::Dead);
        let Some(slot) = dead.filter(|slot| !self.entries[*slot].is_gone()) else {
            return Ok(Vec::new());
        };
        self.commit_with(cx, commit, bound::MOVE, |machine, cx, sent| {
            if !sent[0].duplicate {
                machine.end(cx, slot, Ending::Purged);
                machine.after_change(cx, number);
            }
        })
    }
}
