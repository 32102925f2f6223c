//! Copies a group's *dying* messages, those out of attempts or nacked as dead, from its topic's log
//! to its dead-letter queue.

use super::super::Embedded;
use super::reading::runs_of;
use super::registry::Found;
use crate::Result;

impl Embedded {
    /// Stores the messages that a group has given up on as jobs in its dead-letter queue. It does
    /// not wait for the journal's sync. If this fails, the group retries the messages. If the
    /// future is dropped half way, the group's next poll does the rest.
    pub(super) async fn store_dead_letters(&self, found: &Found, group: &str) -> Result<()> {
        let key = (found.info.number, group);
        let stored = self.try_dead_letters(found, group).await;
        if stored.is_err() {
            self.shared().locked(|state| {
                state.run(|machine, cx| machine.retry_dying(cx, key));
                Ok(())
            })?;
        }
        found.log.waiters.wake(group);
        stored
    }

    async fn try_dead_letters(&self, found: &Found, group: &str) -> Result<()> {
        let key = (found.info.number, group);
        loop {
            let mut offsets = self.shared().locked(|state| Ok(state.machine.dying(key)))?;
            if offsets.is_empty() {
                return Ok(());
            }
            let fetched = found.log.load(runs_of(&offsets)).await?;
            offsets.retain(|offset| *offset < fetched.stopped_at);
            let stored = self.shared().begin_growing(|state| {
                state.run(|machine, cx| machine.dead_letter(cx, key, &offsets, &fetched.events))
            });
            let (stored, end) = stored.await?;
            // The records are written here, since a poll does not wait for the journal and nothing
            // else may write them.
            self.shared().write_up_to(end).and(stored)?;
        }
    }
}
