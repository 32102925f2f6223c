//! Releases a receive's messages and receives again, if the receive has stalled. A receive leases
//! its messages before it waits for their sync or reads their bodies, so a slow disk can use up
//! those leases before any worker has seen them.

use std::time::Duration;

use millpond_core::Settlement;

use super::receive::receive;
use super::shared::Shared;
use crate::engine::Stop;
use crate::{Claims, Delivery, Outcome, Receive, Result, Timestamp};

/// The shortest wait that counts as a stall, however short the lease.
const STALL: Duration = Duration::from_millis(500);

/// Receives messages. If a stall has used up half of any lease, it releases them all and receives
/// once more.
pub async fn receive_with_time_left(
    shared: &Shared,
    queue: &str,
    request: &Receive,
    mut stop: Stop<'_>,
) -> Result<Vec<Delivery>> {
    let deliveries = receive(shared, queue, request, stop.as_mut()).await?;
    if !are_half_used(&deliveries, shared.clock.now()) {
        return Ok(deliveries);
    }
    // With `Claims::Late`, the release refunds the attempt even if the lease has lapsed.
    let receipts = Claims::Late(deliveries.into_iter().map(|it| it.receipt).collect());
    let release = Settlement::Release(Duration::ZERO);
    let outcomes = shared
        .locked(|state| state.run(|machine, cx| machine.settle(cx, queue, &receipts, &release)))?;
    // If nothing was released, the queue may have been deleted, and receiving would recreate it.
    if outcomes.iter().all(|settled| settled.outcome != Outcome::Ok) {
        return Ok(Vec::new());
    }
    receive(shared, queue, &request.clone().wait(Duration::ZERO), stop).await
}

fn are_half_used(deliveries: &[Delivery], now: Timestamp) -> bool {
    // One receive's leases all begin at the same time.
    let Some(began) = deliveries.first().and_then(|first| first.leased_at) else { return false };
    let waited = now.since(began);
    let mut ends = deliveries.iter().filter_map(|delivery| delivery.lease_expires_at);
    waited >= STALL && ends.any(|end| end.since(began) / 2 <= waited)
}
