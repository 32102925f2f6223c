//! Receives from a queue, and waits while there is nothing to receive.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::Settlement;
use millpond_core::internal::*;
use millpond_log::raw::Position;
use millpond_machine::Leased;
use tokio::sync::Notify;

use super::bodies::Bodies;
use super::shared::Shared;
use crate::engine::{Stop, stage, unless};
use crate::{Claims, Delivery, Receive, Result, Timestamp};

/// The shortest wait for the disk that counts as a stall, however short the lease.
const STALL: Duration = Duration::from_millis(500);

/// The result of one try at a receive, under the lock.
enum ReceiveStep {
    /// Messages were leased, and the records of their leases end at this position in the journal.
    Got(Leased, Bodies, Position),
    /// Nothing was leased, but the queue has overdue work left that may make messages ready, so the
    /// receive should try again at once.
    Again,
    Wait(Arc<Notify>),
    Nothing,
}

/// Receives messages, and waits for some if the request says so. A queue wakes one waiter at a
/// time. `Notify` keeps a wake-up that comes before the wait, and passes on one whose waiter
/// leaves, so none is lost.
///
/// Messages are leased before their sync is waited for and their bodies are read. If a stall of the
/// disk then uses up half of a lease, they are released and received once more.
pub async fn receive(
    shared: &Shared,
    queue: &str,
    request: &Receive,
    mut stop: Stop<'_>,
) -> Result<Vec<Delivery>> {
    let deadline =
        (!request.parts().wait.is_zero()).then(|| stage::instant() + request.parts().wait);
    let mut woken_by: Option<Arc<Notify>> = None;
    let mut has_stalled = false;
    loop {
        // Waiting must not bring back a queue that was deleted meanwhile.
        let creates = request.parts().creates && woken_by.is_none() && !has_stalled;
        let step = try_receive(shared, queue, request, creates);
        if step.is_err()
            && let Some(waiters) = &woken_by
        {
            waiters.notify_one();
        }
        match step? {
            ReceiveStep::Got(leased, bodies, end) => {
                let mut unseen = Unseen { shared, queue, leased };
                let deliveries = read(shared, &unseen.leased, bodies, end).await?;
                if has_stalled || !are_half_used(&deliveries, shared.clock.now()) {
                    unseen.leased.messages.clear();
                    return Ok(deliveries);
                }
                has_stalled = true;
            }
            ReceiveStep::Again => tokio::task::yield_now().await,
            ReceiveStep::Nothing => return Ok(Vec::new()),
            ReceiveStep::Wait(waiters) => {
                let deadline = deadline.expect("only a receive with a wait waits");
                let woken = stage::wait_until(deadline, waiters.notified());
                if unless(stop.as_mut(), woken).await != Some(true) {
                    return Ok(Vec::new());
                }
                woken_by = Some(waiters);
                has_stalled = false;
            }
        }
    }
}

fn try_receive(
    shared: &Shared,
    queue: &str,
    request: &Receive,
    create: bool,
) -> Result<ReceiveStep> {
    let (step, _) = shared.begin(|state| {
        let start = state.journal.end();
        let leased = match state.run(|machine, cx| machine.receive(cx, queue, request, create)) {
            Ok(leased) if !leased.messages.is_empty() => {
                let records = leased.messages.iter().flat_map(|(message, _)| message.locations());
                let bodies = Bodies::pin(state, records);
                return Ok(ReceiveStep::Got(leased, bodies, state.journal.end()));
            }
            nothing => nothing,
        };
        if state.journal.end() > start {
            state.journal.commit()?;
        }
        Ok(if leased?.try_again {
            ReceiveStep::Again
        } else if request.parts().wait.is_zero() {
            ReceiveStep::Nothing
        } else {
            ReceiveStep::Wait(state.waiters_of(queue))
        })
    })?;
    step
}

/// Reads leased messages, once they may be handed out. The records of their leases end at `end`.
async fn read(
    shared: &Shared,
    leased: &Leased,
    bodies: Bodies,
    end: Position,
) -> Result<Vec<Delivery>> {
    // The messages must be durable, but their leases need only be written. Waiting comes first,
    // since the sync of newly sent messages usually writes the leases too, which saves a write.
    shared.record_durable(leased.depends_on).await?;
    shared.write_up_to(end)?;
    let bodies = bodies.load().await?;
    let mut deliveries = Vec::with_capacity(leased.messages.len());
    for &(end, timeout) in &leased.timeouts {
        let start = deliveries.len();
        for (message, receipt) in &leased.messages[start..end] {
            deliveries.push(Delivery::new(message.read(&bodies)?, receipt.to_text()));
        }
        deliveries[start..].iter_mut().for_each(|it| it.put_under(timeout, leased.has_concurrency));
    }
    Ok(deliveries)
}

fn are_half_used(deliveries: &[Delivery], now: Timestamp) -> bool {
    // One receive's leases all begin at the same time.
    let Some(began) = deliveries.first().and_then(|first| first.leased_at) else { return false };
    let waited = now.since(began);
    let mut ends = deliveries.iter().filter_map(|delivery| delivery.lease_expires_at);
    waited >= STALL && ends.any(|end| end.since(began) / 2 <= waited)
}

/// Leases that no worker has seen. Dropping this releases them, so a caller that leaves early uses
/// up no attempt.
struct Unseen<'a> {
    shared: &'a Shared,
    queue: &'a str,
    leased: Leased,
}

impl Drop for Unseen<'_> {
    fn drop(&mut self) {
        if !self.leased.messages.is_empty() {
            let receipts = self.leased.messages.iter().map(|(_, receipt)| receipt.to_text());
            // A late release gives the attempt back even if the lease has lapsed.
            let receipts = Claims::Late(receipts.collect());
            let release = Settlement::Release(Duration::ZERO);
            // If this fails, the leases lapse.
            let _ = self.shared.locked(|state| {
                state.run(|machine, cx| machine.settle(cx, self.queue, &receipts, &release))
            });
        }
    }
}
