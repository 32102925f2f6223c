//! The leases of jobs that run or wait to: when to extend each, and when it is lost.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::{Job, Lost};
use crate::{Delivery, Limit, Outcome};

/// Even a long lease is extended this often, since that is how a cancel is noticed.
const LONGEST_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Leases {
    by_receipt: HashMap<String, Lease>,
    /// No later than the next extension or end.
    pub next_check: Option<Instant>,
}

struct Lease {
    began: Instant,
    length: Option<Duration>,
    /// As far as we know.
    ends: Option<Instant>,
    extend_at: Instant,
    loss: watch::Sender<Option<Lost>>,
}

impl Lease {
    fn interval(&self) -> Duration {
        self.length.map_or(LONGEST_INTERVAL, |length| LONGEST_INTERVAL.min(length / 3))
    }

    fn is_held(&self) -> bool {
        self.loss.borrow().is_none()
    }

    fn next_check(&self) -> Instant {
        self.ends.map_or(self.extend_at, |ends| ends.min(self.extend_at))
    }
}

impl Leases {
    pub fn len(&self) -> usize {
        self.by_receipt.len()
    }

    pub fn add(&mut self, delivery: Delivery, now: Instant) -> Job {
        let (sender, loss) = watch::channel(None);
        // Both are by the broker's clock, which may not be ours.
        let ends = delivery
            .lease_expires_at
            .zip(delivery.leased_at)
            .map(|(end, start)| now + end.since(start));
        let mut lease = Lease {
            began: now,
            length: delivery.lease.finite(),
            ends,
            extend_at: now,
            loss: sender,
        };
        lease.extend_at += lease.interval();
        self.next_check = self.next_check.into_iter().chain([lease.next_check()]).min();
        self.by_receipt.insert(delivery.receipt.clone(), lease);
        Job { delivery, loss }
    }

    /// Returns when it ends, if ever.
    pub fn remove(&mut self, receipt: &str) -> Option<Instant> {
        self.by_receipt.remove(receipt)?.ends
    }

    /// Tells the jobs whose leases have ended, and returns the receipts to extend: those that are due,
    /// and so that they share the call, those that are half way there.
    pub fn check(&mut self, now: Instant) -> Vec<String> {
        let mut due = Vec::new();
        for (receipt, lease) in self.by_receipt.iter_mut().filter(|(_, lease)| lease.is_held()) {
            if lease.ends.is_some_and(|ends| ends <= now) {
                lease.loss.send_replace(Some(Lost::LeaseOver));
            } else if lease.extend_at <= now + lease.interval() / 2 {
                lease.extend_at = now + lease.interval();
                due.push(receipt.clone());
            }
        }
        self.next_check =
            self.by_receipt.values().filter(|lease| lease.is_held()).map(Lease::next_check).min();
        due
    }

    /// Takes the answer to an extension that was asked for at `asked`.
    pub fn note(
        &mut self,
        receipt: &str,
        outcome: Outcome,
        asked: Instant,
        timeout: Limit<Duration>,
    ) {
        let Some(lease) = self.by_receipt.get_mut(receipt).filter(|lease| lease.is_held()) else {
            return;
        };
        match outcome {
            Outcome::Ok => {
                let ends = [
                    lease.length.map(|length| asked + length),
                    timeout.finite().map(|most| lease.began + most),
                ];
                lease.ends = ends.into_iter().flatten().min();
                self.next_check = self.next_check.into_iter().chain([lease.next_check()]).min();
            }
            Outcome::Gone => _ = lease.loss.send_replace(Some(Lost::Canceled)),
            _ => _ = lease.loss.send_replace(Some(Lost::LeaseOver)),
        }
    }
}
