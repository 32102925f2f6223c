//! Tracks the leases of a worker's running and waiting jobs: when to extend each, and when it is
//! lost. An *exclusive* job has a key or is under `concurrency`, so its runs must not overlap.
//!
//! | when | the job |
//! |---|---|
//! | its lease ends with no word from the broker | runs on; it can be extended and settled late |
//! | it is exclusive, and its lease is about to end that way | is lost a little before the end |
//! | it is exclusive, and may have been delivered long ago | starts only after an extension |
//! | an extension is refused | is lost |
//! | its `timeout` passes | is lost, unless it is not exclusive and one last extension succeeds |
//! | its lease lapsed, and the next attempt comes to this same worker | runs on as that attempt |

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::job::LeaseStatus;
use super::{Job, Lost};
use crate::{Delivery, Outcome, Timestamp};

/// The longest time between extensions, even of a long lease. Extensions are how a cancel is
/// noticed. Also, after an outage a broker keeps lapsed jobs for their workers only briefly, and an
/// extension has to arrive in that time.
const LONGEST_INTERVAL: Duration = Duration::from_secs(3);
/// The pause before an extension that got no answer is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How long to wait before telling a job that it is lost, after its `timeout` or a refused
/// extension. An extension's answer, or the job's next attempt, may still arrive and let it run on.
const LAST_CHANCE: Duration = Duration::from_millis(250);
/// How long before its lease ends an exclusive job is told to stop, unless a third of the lease is
/// less.
const NOTICE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Leases {
    by_receipt: HashMap<String, Lease>,
    /// The current receipt of each job that has continued as a later attempt, by the receipt that
    /// it began with.
    renamed: HashMap<String, String>,
    /// When to call [`Self::check`] next. It is no later than the next extension or loss.
    pub next_check: Option<Instant>,
    /// Whether some lease has ended as far as we know, and the broker has not said if it is still
    /// ours.
    pub is_in_doubt: bool,
}

/// The identity of one attempt of one job, whatever its receipt.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Attempt {
    pub queue: Arc<str>,
    pub id: String,
    created_at: Timestamp,
    number: u32,
}

impl Attempt {
    fn of(queue: &Arc<str>, delivery: &Delivery) -> Self {
        let (queue, id) = (queue.clone(), delivery.id.clone());
        Self { queue, id, created_at: delivery.created_at, number: delivery.attempt }
    }

    /// Returns the attempt that came before `delivery`.
    pub fn before(queue: &Arc<str>, delivery: &Delivery) -> Self {
        Self { number: delivery.attempt.saturating_sub(1), ..Self::of(queue, delivery) }
    }
}

/// What is needed to settle a job, once its lease is no longer tracked.
pub struct Ended {
    pub receipt: String,
    pub attempt: Attempt,
    /// Whether the lease may have lapsed, although the job was never told that it is lost.
    pub is_overdue: bool,
}

struct Lease {
    attempt: Attempt,
    length: Option<Duration>,
    is_exclusive: bool,
    /// When the lease ends, as far as we know.
    ends: Option<Instant>,
    /// The earliest time at which the broker can have begun or last extended the lease.
    renewed_at: Instant,
    /// Whether the lease may have lapsed before its delivery was read. The job then starts only
    /// after an extension.
    is_unconfirmed: bool,
    /// When the queue's `timeout` passes for this attempt.
    times_out: Option<Instant>,
    /// When the broker first refused to extend the lease after it had lapsed.
    refused_at: Option<Instant>,
    extend_at: Instant,
    status: watch::Sender<LeaseStatus>,
}

impl Lease {
    fn new(
        queue: &Arc<str>,
        delivery: &Delivery,
        status: watch::Sender<LeaseStatus>,
        now: Instant,
    ) -> Self {
        // Both times are by the broker's clock, which may differ from ours, so only their
        // difference is used.
        let span = delivery.lease_expires_at.zip(delivery.leased_at);
        let mut lease = Self {
            attempt: Attempt::of(queue, delivery),
            length: delivery.lease.finite(),
            is_exclusive: delivery.is_exclusive,
            ends: span.map(|(end, start)| now + end.since(start)),
            times_out: delivery.timeout.map(|timeout| now + timeout),
            renewed_at: now,
            is_unconfirmed: false,
            refused_at: None,
            extend_at: now,
            status,
        };
        lease.extend_after(lease.interval(), now);
        lease
    }

    /// Allows for the lease having begun at any time since the receive was sent at `asked`. That
    /// matters to an exclusive job, whose worker may have been frozen while the delivery lay
    /// unread.
    fn allow_for_receive(&mut self, asked: Instant, now: Instant) {
        let Some(length) = self.length.filter(|_| self.is_exclusive) else { return };
        let margin = (length / 3).saturating_sub(now - asked);
        self.is_unconfirmed = margin.is_zero();
        self.renewed_at = if self.is_unconfirmed { now } else { asked };
        self.extend_at = self.extend_at.min(now + margin);
    }

    /// Returns when an exclusive job is to be told that it is lost, and when its lease ends, if it
    /// gets no further extension.
    fn cut_off(&self) -> Option<(Instant, Instant)> {
        let length = self.length.filter(|_| self.is_exclusive)?;
        let ends = self.renewed_at + length;
        Some((ends - NOTICE.min(length / 3), ends))
    }

    /// Returns when an exclusive job must have stopped, since the next job may then take its place.
    fn stop_by(&self) -> Option<Instant> {
        let ends = [self.cut_off().map(|(_, ends)| ends), self.ends, self.times_out];
        ends.into_iter().flatten().min().filter(|_| self.is_exclusive)
    }

    fn tell_stop_by(&self) {
        if let stop_by @ Some(_) = self.stop_by() {
            self.status.send_modify(|status| status.stop_by = stop_by);
        }
    }

    /// Tells the job that the broker has ended its lease. An exclusive job must stop at once, since
    /// the next may be running already.
    fn lose(&self, why: Lost, now: Instant) {
        self.status.send_replace(LeaseStatus {
            lost: Some(why),
            stop_by: self.is_exclusive.then_some(now),
        });
    }

    fn interval(&self) -> Duration {
        self.length.map_or(LONGEST_INTERVAL, |length| LONGEST_INTERVAL.min(length / 3))
    }

    fn extend_after(&mut self, pause: Duration, now: Instant) {
        let times_out = self.times_out.filter(|times_out| *times_out > now);
        self.extend_at = times_out.map_or(now + pause, |times_out| times_out.min(now + pause));
    }

    fn is_ours(&self) -> bool {
        self.status.borrow().lost.is_none()
    }

    /// Returns whether the lease may have lapsed, although the job has not timed out or been told
    /// that it is lost.
    fn is_overdue(&self, now: Instant) -> bool {
        self.ends.is_some_and(|ends| ends <= now)
            && self.times_out.is_none_or(|times_out| times_out > now)
            && self.is_ours()
    }

    /// Is [`Self::is_overdue`] for when the broker has said that the lease is over. The broker's
    /// count began before the delivery arrived, so it ends a moment before ours.
    fn may_have_lapsed(&self, now: Instant) -> bool {
        self.is_overdue(now) || self.is_overdue(now + LAST_CHANCE)
    }

    /// Returns when the job will be told that it is lost, unless an extension succeeds first.
    fn lost_at(&self) -> Option<Instant> {
        let doubts = self.times_out.into_iter().chain(self.refused_at);
        let notice = self.cut_off().map(|(notice, _)| notice);
        doubts.map(|since| since + LAST_CHANCE).chain(self.stop_by()).chain(notice).min()
    }

    fn next_check(&self) -> Instant {
        self.lost_at().map_or(self.extend_at, |lost_at| lost_at.min(self.extend_at))
    }
}

impl Leases {
    pub fn len(&self) -> usize {
        self.by_receipt.len()
    }

    /// Starts tracking a lease that a receive which was sent at `asked` has brought. Returns what
    /// tells its job about it.
    pub fn add(
        &mut self,
        queue: &Arc<str>,
        delivery: &Delivery,
        asked: Instant,
        now: Instant,
    ) -> watch::Receiver<LeaseStatus> {
        let (sender, status) = watch::channel(LeaseStatus::default());
        let mut lease = Lease::new(queue, delivery, sender, now);
        lease.allow_for_receive(asked, now);
        self.insert(delivery.receipt.clone(), lease);
        status
    }

    pub fn is_confirmed(&self, job: &Job) -> bool {
        !job.is_exclusive
            || self.by_receipt.get(&job.receipt).is_none_or(|lease| !lease.is_unconfirmed)
    }

    fn insert(&mut self, receipt: String, lease: Lease) {
        lease.tell_stop_by();
        self.next_check = self.next_check.into_iter().chain([lease.next_check()]).min();
        self.by_receipt.insert(receipt, lease);
    }

    /// Moves a job to the lease of `delivery`, and returns true, if this worker still has the
    /// attempt before it and that attempt's lease has lapsed. This happens when a worker was frozen
    /// with a receive waiting.
    pub fn take_over(&mut self, queue: &Arc<str>, delivery: &Delivery, now: Instant) -> bool {
        let before = Attempt::before(queue, delivery);
        let is_before = |lease: &Lease| lease.attempt == before && lease.may_have_lapsed(now);
        let found = self.by_receipt.extract_if(|_, lease| is_before(lease)).next();
        let Some((old, lease)) = found else { return false };
        let first = self.renamed.extract_if(|_, present| *present == old).next();
        self.renamed.insert(first.map_or(old, |(first, _)| first), delivery.receipt.clone());
        let mut lease = Lease::new(queue, delivery, lease.status, now);
        // The delivery may have lain unread for longer than its own lease.
        lease.extend_at = now;
        self.insert(delivery.receipt.clone(), lease);
        true
    }

    /// Stops tracking the lease of a job that has ended. `receipt` is the one that the job began
    /// with.
    pub fn remove(&mut self, receipt: String, now: Instant) -> Ended {
        let receipt = self.renamed.remove(&receipt).unwrap_or(receipt);
        let lease = self.by_receipt.remove(&receipt).expect("each job has a lease");
        self.is_in_doubt &= !self.by_receipt.is_empty();
        Ended { receipt, is_overdue: lease.is_overdue(now), attempt: lease.attempt }
    }

    /// Notifies the jobs that are lost, and returns the queues and receipts to extend. Those are the leases
    /// that are due, and those that are halfway to being due, so that they share the call.
    pub fn check(&mut self, now: Instant) -> Vec<(Arc<str>, String)> {
        let mut due = Vec::new();
        for (receipt, lease) in self.by_receipt.iter_mut().filter(|(_, lease)| lease.is_ours()) {
            let is_early = Some(lease.extend_at) != lease.times_out
                && lease.extend_at <= now + lease.interval() / 2;
            if lease.lost_at().is_some_and(|lost_at| lost_at <= now) {
                lease.status.send_modify(|status| status.lost = Some(Lost::LeaseOver));
            } else if lease.extend_at <= now || is_early {
                lease.extend_after(lease.interval(), now);
                due.push((lease.attempt.queue.clone(), receipt.clone()));
            }
        }
        self.review(now);
        due
    }

    /// Records the outcomes of extensions that were sent at `asked`. `None` means that no answer
    /// came.
    pub fn note(&mut self, outcomes: Vec<(String, Option<Outcome>)>, asked: Instant) {
        let now = Instant::now();
        for (receipt, outcome) in outcomes {
            let ours = self.by_receipt.get_mut(&receipt).filter(|lease| lease.is_ours());
            let Some(lease) = ours else { continue };
            match outcome {
                None => lease.extend_at = lease.extend_at.min(now + RETRY_INTERVAL),
                Some(Outcome::Ok) => {
                    lease.ends = lease.length.map(|length| asked + length);
                    lease.renewed_at = asked;
                    lease.is_unconfirmed = false;
                    lease.times_out = lease.times_out.filter(|times_out| *times_out > asked);
                    lease.tell_stop_by();
                }
                Some(Outcome::Gone) => lease.lose(Lost::Canceled, now),
                // The job's next attempt may be on its way to this worker, so the job is not lost
                // yet.
                Some(_) if lease.may_have_lapsed(now) => _ = lease.refused_at.get_or_insert(now),
                Some(_) => lease.lose(Lost::LeaseOver, now),
            }
        }
        self.review(now);
    }

    /// Recomputes `next_check` and `is_in_doubt`.
    fn review(&mut self, now: Instant) {
        let ours = || self.by_receipt.values().filter(|lease| lease.is_ours());
        self.next_check = ours().map(Lease::next_check).min();
        self.is_in_doubt = ours().any(|lease| lease.is_overdue(now));
    }
}
