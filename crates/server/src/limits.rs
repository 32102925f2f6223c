//! Server-wide limits on what clients can use: connections, waiting receivers, memory and time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use millpond::{Error, ErrorCode, Result};
use tokio::time::Instant;

/// Up to this size, a request, a reply or a connection's frames do not count against
/// `max_bytes_in_flight`. So acks and small jobs still work when large ones have used it up.
pub const FREE_BYTES: usize = 16 << 10;
/// The slowest rate allowed, in bytes a second. Each time that a client sends this much of a
/// request, its deadline moves by a second.
const SLOWEST_RATE: usize = 16 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    /// The most subscriptions and waiting receives, polls and reads, all counted together.
    pub waiting_receivers: usize,
    pub bytes_in_flight: usize,
    pub slow_client_timeout: Duration,
    /// How many queues get series of their own in `/metrics`.
    pub queues_in_metrics: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 20_000,
            waiting_receivers: 100_000,
            bytes_in_flight: 512 << 20,
            slow_client_timeout: Duration::from_secs(30),
            queues_in_metrics: 1000,
        }
    }
}

impl Limits {
    /// Returns when to give up on a request or frame that started at `began`, of which `bytes` have
    /// arrived, the last of them at `heard_at`.
    pub(crate) fn deadline_to_send(
        &self,
        began: Instant,
        heard_at: Instant,
        bytes: usize,
    ) -> Instant {
        let earned = Duration::from_secs((bytes / SLOWEST_RATE) as u64);
        (began + earned).min(heard_at) + self.slow_client_timeout
    }
}

pub fn too_slow() -> Error {
    let message = "this connection was too slow, and is closed; use a faster link, or raise `slow_client_timeout`";
    Error::new(ErrorCode::TooSlow, message)
}

/// A counter of how much of one limit is in use.
pub struct Meter {
    /// The name of the limit's setting, without its `max_` prefix.
    pub name: &'static str,
    pub most: usize,
    used: AtomicUsize,
    refusals: AtomicU64,
}

/// A reservation of part of a [`Meter`], which is released when it is dropped.
pub struct Reservation {
    meter: Arc<Meter>,
    amount: usize,
}

impl Meter {
    pub fn new(name: &'static str, most: usize) -> Arc<Self> {
        Arc::new(Self { name, most, used: 0.into(), refusals: 0.into() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    pub fn has_room_for(&self, amount: usize) -> bool {
        self.used().saturating_add(amount) <= self.most
    }

    /// Counts a refusal, and returns its error.
    pub fn refuse(&self) -> Error {
        self.refusals.fetch_add(1, Relaxed);
        self.refusal()
    }

    /// Returns the error for exceeding this limit, without counting a refusal.
    pub fn refusal(&self) -> Error {
        let Self { name, most, .. } = self;
        let message = format!(
            "this would pass the server's limit of {most} {}; try again later, or raise `max_{name}`",
            name.replace('_', " ")
        );
        Error::new(ErrorCode::Overloaded, message)
    }

    /// Returns an empty reservation. Grow it with `try_set` or `set`.
    pub fn empty_reservation(self: &Arc<Self>) -> Reservation {
        Reservation { meter: self.clone(), amount: 0 }
    }

    /// Reserves `amount`, even if that exceeds the limit.
    pub fn force(self: &Arc<Self>, amount: usize) -> Reservation {
        let mut hold = self.empty_reservation();
        hold.set(amount);
        hold
    }

    /// Reserves `amount`, or fails if that would exceed the limit.
    pub fn take(self: &Arc<Self>, amount: usize) -> Result<Reservation> {
        let mut hold = self.empty_reservation();
        hold.try_set(amount).map(|()| hold)
    }
}

impl Reservation {
    /// Resizes the reservation, or fails if growing it would exceed the limit. Shrinking always
    /// succeeds.
    pub fn try_set(&mut self, amount: usize) -> Result<()> {
        let Some(more @ 1..) = amount.checked_sub(self.amount) else {
            self.set(amount);
            return Ok(());
        };
        let grow = |used: usize| used.checked_add(more).filter(|used| *used <= self.meter.most);
        self.meter.used.try_update(Relaxed, Relaxed, grow).map_err(|_| self.meter.refuse())?;
        self.amount = amount;
        Ok(())
    }

    /// Resizes the reservation, even beyond the limit. Use it for data that is in memory already.
    pub fn set(&mut self, amount: usize) {
        if amount != self.amount {
            self.meter.used.fetch_add(amount.wrapping_sub(self.amount), Relaxed);
            self.amount = amount;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0);
    }
}
