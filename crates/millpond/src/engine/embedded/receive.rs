//! Receives, and waiting for something to receive.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::Settlement;
use millpond_core::machine::Leased;
use tokio::sync::Notify;

use super::bodies::Bodies;
use super::shared::Shared;
use crate::{Delivery, Receive, Result, stage};

enum Attempt {
    Got(Leased, Bodies),
    Again,
    Wait(Arc<Notify>),
    Nothing,
}

/// A queue wakes one waiter at a time. `Notify` keeps a wake-up that comes before the wait, and
/// passes on one whose waiter leaves, so none is lost.
pub async fn receive(shared: &Shared, queue: &str, request: &Receive) -> Result<Vec<Delivery>> {
    let deadline = (!request.wait.is_zero()).then(|| stage::instant() + request.wait);
    let mut woken_by: Option<Arc<Notify>> = None;
    loop {
        // Waiting must not bring back a queue that was deleted meanwhile.
        let attempt = attempt(shared, queue, request, woken_by.is_none());
        match attempt.inspect_err(|_| woken_by.iter().for_each(|waiters| waiters.notify_one()))? {
            Attempt::Got(leased, bodies) => return deliver(shared, queue, leased, bodies).await,
            Attempt::Again => tokio::task::yield_now().await,
            Attempt::Nothing => return Ok(Vec::new()),
            Attempt::Wait(waiters) => {
                let deadline = deadline.expect("only a receive with a wait waits");
                if !stage::wait_until(deadline, waiters.notified()).await {
                    return Ok(Vec::new());
                }
                woken_by = Some(waiters);
            }
        }
    }
}

fn attempt(shared: &Shared, queue: &str, request: &Receive, create: bool) -> Result<Attempt> {
    shared.locked(|state| {
        let leased = state.run(|machine, cx| machine.receive(cx, queue, request, create))?;
        Ok(if !leased.messages.is_empty() {
            let bodies = Bodies::pin(state, leased.messages.iter().map(|(message, _)| message));
            Attempt::Got(leased, bodies)
        } else if leased.try_again {
            Attempt::Again
        } else if request.wait.is_zero() {
            Attempt::Nothing
        } else {
            Attempt::Wait(state.waiters.entry_ref(queue).or_default().clone())
        })
    })
}

async fn deliver(
    shared: &Shared,
    queue: &str,
    leased: Leased,
    bodies: Bodies,
) -> Result<Vec<Delivery>> {
    let deliveries = Vec::with_capacity(leased.messages.len());
    let mut unseen = Unseen { shared, queue, deliveries };
    for (message, receipt) in leased.messages {
        unseen.deliveries.push(Delivery::new(bodies.read(message)?, receipt));
    }
    drop(bodies);
    shared.record_durable(leased.depends_on).await?;
    Ok(std::mem::take(&mut unseen.deliveries))
}

/// Leases that no worker has seen. If the caller leaves now, they cost no attempt.
struct Unseen<'a> {
    shared: &'a Shared,
    queue: &'a str,
    deliveries: Vec<Delivery>,
}

impl Drop for Unseen<'_> {
    fn drop(&mut self) {
        if !self.deliveries.is_empty() {
            let receipts = self.deliveries.drain(..).map(|delivery| delivery.receipt).into();
            let release = Settlement::Release(Duration::ZERO);
            // If this fails, the leases lapse.
            let _ = self.shared.locked(|state| {
                state.run(|machine, cx| machine.settle(cx, self.queue, &receipts, &release))
            });
        }
    }
}
