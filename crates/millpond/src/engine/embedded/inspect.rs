//! Reads one message with its story, at once or when its job has ended.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::hash_map::Entry;
use millpond_machine::{Context, Inspected, Machine, Slot};
use tokio::sync::Semaphore;

use super::bodies::Bodies;
use super::shared::Shared;
use crate::engine::stage;
use crate::{Message, Result};

/// Reads the message that `find` returns under the lock.
pub async fn read(
    shared: &Shared,
    find: impl FnOnce(&mut Machine, &mut Context) -> Result<Inspected>,
) -> Result<Message> {
    let found = shared.durably(|state| {
        let message = state.run(find)?;
        Ok((Bodies::pin(state, message.locations()), message))
    });
    // The records can be read only once they are written, which they are by the time they are durable.
    let (bodies, message) = found.await?;
    message.read(&bodies.load().await?)
}

/// Returns once a job has ended or is gone, or after `wait`.
pub async fn wait_for_end(shared: &Shared, queue: &str, id: &str, wait: Duration) -> Result<()> {
    let deadline = stage::instant() + wait;
    let joined = shared.locked(|state| {
        let slot = state.run(|machine, cx| machine.await_end(cx, queue, id))?;
        Ok(slot.map(|slot| {
            let signal = state.end_waiters.entry(slot).or_insert_with(|| Semaphore::new(0).into());
            EndWaiter { shared, slot, signal: signal.clone() }
        }))
    })?;
    if let Some(waiter) = joined {
        stage::wait_until(deadline, async { _ = waiter.signal.acquire().await }).await;
    }
    Ok(())
}

/// A caller that waits for a job's end. The last to leave takes the job's signal away.
struct EndWaiter<'a> {
    shared: &'a Shared,
    slot: Slot,
    signal: Arc<Semaphore>,
}

impl Drop for EndWaiter<'_> {
    fn drop(&mut self) {
        if self.signal.is_closed() {
            return;
        }
        let mut state = self.shared.state.lock();
        // The reference is dropped under the lock, or two that leave together could each count the
        // other's.
        self.signal = Semaphore::new(0).into();
        if let Some(Entry::Occupied(listed)) =
            state.as_mut().map(|it| it.end_waiters.entry(self.slot))
            && Arc::strong_count(listed.get()) == 1
        {
            listed.remove();
        }
    }
}
