//! A *suspect* is a job whose previous attempt ended with no ack or nack. It may be what crashes
//! workers, so a connection runs it alone, and a crash costs no other job an attempt.
//!
//! Posting a suspect closes the connection's mailbox. The suspect waits, with its lease renewed,
//! until the client has settled everything else. The mailbox reopens when the client has settled
//! the suspect too. Messages that need no ack still pass, since a job may be waiting for a reply.

use std::time::Duration;

use millpond_core::Settlement;
use tokio::time::Instant;

use super::{Unacked, UnackedDelivery};
use crate::push::calls::Settlements;
use crate::push::mailbox::Admission;
use crate::push::source::RELEASE;
use crate::push::{OutgoingMessage, Output, Protocol};

/// After this many lease lengths with no ack or nack, the mailbox is forced open until the client
/// has settled all its deliveries. Otherwise a client that acks only in batches would wait for
/// ever.
const SETTLE_TIMEOUT_IN_LEASES: u32 = 10;
/// A suspect that could not run alone is released with this delay, or its lease length if less.
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// How long a suspect that could not run alone may wait for its release, so that several share one
/// call. Releases go with lease renewals, and a session drops its oldest renewal call when too many
/// are in progress.
pub const RELEASE_WINDOW: Duration = Duration::from_millis(500);

/// Returns whether the message is a suspect on its last attempt, which is never delivered beside
/// other jobs, even when the mailbox is forced open. A silent client may be working on a job that
/// will crash it, and that crash would make the suspect dead.
pub fn must_be_alone(message: &OutgoingMessage) -> bool {
    message.suspicion().is_some_and(|it| it.is_last_attempt)
}

/// The state of a connection whose mailbox is closed so that a suspect can run alone.
pub struct Isolation {
    /// The suspect and its delivery number, until it is written or released.
    waiting: Option<(u64, OutgoingMessage)>,
    /// When to release the suspect if it is still waiting, since its `timeout` is running.
    give_back_at: Option<Instant>,
    /// How long the client may go without an ack or a nack before the mailbox is forced open.
    settle_timeout: Duration,
    /// When `settle_timeout` last started: at the latest ack or nack, or when the suspect arrived
    /// or stopped waiting.
    settled_at: Instant,
}

impl Isolation {
    pub fn new(
        number: u64,
        delivery: &UnackedDelivery,
        suspect: OutgoingMessage,
        now: Instant,
    ) -> Self {
        let longest_wait = suspect.suspicion().and_then(|it| it.longest_wait);
        let lease = delivery.lease.as_ref().map(|lease| lease.length).unwrap_or_default();
        Self {
            waiting: Some((number, suspect)),
            give_back_at: longest_wait.map(|wait| now + wait),
            settle_timeout: lease * SETTLE_TIMEOUT_IN_LEASES,
            settled_at: now,
        }
    }

    pub fn note_settlement(&mut self) {
        self.settled_at = Instant::now();
    }
}

impl Unacked {
    /// Advances the isolation while the mailbox is closed or forced open: writes the suspect when
    /// it may run, and reopens the mailbox afterwards. Returns when to call this again.
    pub(super) fn isolate(
        &mut self,
        admission: Admission,
        protocol: &dyn Protocol,
        output: &mut Output,
        now: Instant,
    ) -> Option<Instant> {
        let is_idle = !self
            .deliveries
            .iter()
            .any(|(_, delivery)| delivery.can_be_settled() && delivery.lease.is_some());
        let Some(mut isolation) = self.isolation.take() else {
            // No suspect is here: either the mailbox is forced open, or the subscription whose
            // suspect closed it has ended. Reopen it, in the first case only once the client is
            // idle.
            if is_idle || admission == Admission::Closed {
                self.reopen_mailbox(Admission::Open);
            }
            return None;
        };
        let is_leased =
            |number| self.deliveries.get(number).is_some_and(|delivery| delivery.lease.is_some());
        if let Some((lost, _)) = isolation.waiting.take_if(|(number, _)| !is_leased(*number)) {
            self.remove(lost);
        }
        let has_waited = isolation.settled_at + isolation.settle_timeout <= now;
        let suspect = isolation.waiting.take_if(|_| is_idle || has_waited);
        let is_over = is_idle && suspect.is_none();
        if let Some((number, message)) = suspect {
            if is_idle || !must_be_alone(&message) {
                self.write_suspect(number, message, protocol, output);
            } else {
                self.suspects_to_release.push(number);
                self.next_renewal =
                    self.next_renewal.into_iter().chain([now + RELEASE_WINDOW]).min();
            }
            isolation.settled_at = now;
        }
        if is_over || (has_waited && !is_idle) {
            self.reopen_mailbox(if is_over { Admission::Open } else { Admission::ForcedOpen });
            return None;
        }
        let give_back_at = isolation.give_back_at.filter(|_| isolation.waiting.is_some());
        self.next_renewal = self.next_renewal.into_iter().chain(give_back_at).min();
        let isolation = self.isolation.insert(isolation);
        Some(isolation.settled_at + isolation.settle_timeout)
    }

    /// Adds to `calls` the release of a suspect that has spent too much of its `timeout` waiting.
    /// The mailbox stays closed until the client is idle, so the job can start at once next time.
    ///
    /// Also releases the suspects that could not run alone, delayed so that other jobs run first.
    pub(super) fn give_back_suspects(&mut self, calls: &mut Settlements, now: Instant) {
        for number in std::mem::take(&mut self.suspects_to_release) {
            if let Some(UnackedDelivery { source, lease: Some(lease), .. }) = self.remove(number) {
                let how = Settlement::Release(lease.length.min(LONGEST_DELAY));
                calls.add(number, &source, lease.receipt, &how);
            }
        }
        if let Some(isolation) = &mut self.isolation
            && isolation.give_back_at.is_some_and(|at| at <= now)
            && let Some((number, _)) = isolation.waiting.take()
            && let Some(UnackedDelivery { source, lease: Some(lease), .. }) = self.remove(number)
        {
            calls.add(number, &source, lease.receipt, &RELEASE);
        }
    }

    fn write_suspect(
        &mut self,
        number: u64,
        message: OutgoingMessage,
        protocol: &dyn Protocol,
        output: &mut Output,
    ) {
        let delivery = self.deliveries.get_mut(number).expect("it is still leased");
        let owner =
            self.subscriptions.get_mut(&delivery.subscription).expect("it holds a delivery");
        // Once deliveries have stopped, the suspect stays unwritten and is released at the end.
        if owner.feed_handle.is_some() {
            owner.write(number, delivery, message, protocol, output);
            if let Some(by_id) = &mut self.by_id {
                by_id.insert((delivery.id.clone(), number));
            }
        }
    }

    fn reopen_mailbox(&mut self, admission: Admission) {
        self.mailbox.set_admission(admission);
        self.changed.extend(self.subscriptions.keys());
    }
}
