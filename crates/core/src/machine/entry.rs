//! What memory holds of one message.

use std::sync::Arc;
use std::time::Duration;

use super::ids::{IdPrefix, Identity};
use super::index::SortKey;
use super::keys::KeySlot;
use super::queue::QueueNumber;
use super::record::{Lease, Location, Overrides, Status};
use super::slab::Slot;
use crate::{Limit, State, Timestamp};

pub struct Entry {
    pub id_prefix: IdPrefix,
    /// The record that holds its body.
    pub location: Location,
    /// About the size of that record's next copy.
    pub bytes: u32,
    pub queue: QueueNumber,
    pub priority: u32,
    /// Any more are in `extra`.
    attempts: u8,
    ticket: [u8; TICKET_BYTES],
    time: [u8; 6],
    pub state: State,
    pub flags: Flags,
    /// What most waiting messages lack.
    extra: Option<Arc<Extra>>,
}

const _: () = assert!(size_of::<Option<Entry>>() <= 56);

/// At a million a second, tickets last two thousand years.
const TICKET_BYTES: usize = 7;
pub const TICKETS: u64 = 1 << (8 * TICKET_BYTES);

/// Where held messages begin among the ready ones: behind every priority.
pub const HELD_FROM: SortKey = (1 << 32, 0);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(pub u8);

impl Flags {
    /// The sender chose the id.
    pub const CHOSEN_ID: Self = Self(1);
    /// The message is gone, and only its id is kept, to refuse duplicates.
    pub const REMEMBERED: Self = Self(2);
    /// Its last attempt ended with no answer. That worker may still be at it, or have died of it.
    pub const UNANSWERED: Self = Self(4);
    pub const LONG_ID: Self = Self(8);
    /// It is ready, but it is not its turn within its key.
    pub const HELD: Self = Self(16);
    /// A worker has had it and given it back.
    pub const RELEASED: Self = Self(32);
    /// It keeps the lease that has lapsed, which can still be settled late.
    pub const CAN_BE_LATE: Self = Self(64);
    pub const ALL: Self = Self(127);

    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    pub fn set(&mut self, flag: Self, on: bool) {
        self.0 = if on { self.0 | flag.0 } else { self.0 & !flag.0 };
    }
}

#[derive(Clone, Default, PartialEq)]
struct Extra {
    overrides: Overrides,
    key: Option<KeySlot>,
    place: Option<u64>,
    expires_at: Option<Timestamp>,
    lease: Option<Arc<Lease>>,
    more_attempts: u32,
}

/// The last one that was made. The messages of a batch mostly need the same, such as its lease, and share it.
#[derive(Default)]
pub struct LastExtra(Option<Arc<Extra>>);

impl LastExtra {
    #[inline]
    fn share(&mut self, extra: Extra) -> Arc<Extra> {
        self.0.take_if(|last| **last != extra);
        self.0.get_or_insert_with(|| extra.into()).clone()
    }
}

impl Entry {
    /// An entry that still needs its status.
    pub fn new(
        id_prefix: IdPrefix,
        queue: QueueNumber,
        priority: u32,
        overrides: Overrides,
        key: Option<KeySlot>,
    ) -> Self {
        let has_extra = overrides != Overrides::default() || key.is_some();
        Self {
            id_prefix,
            location: Location::default(),
            bytes: 0,
            queue,
            priority,
            attempts: 0,
            ticket: [0; _],
            time: [0; 6],
            state: State::Ready,
            flags: Flags::default(),
            extra: has_extra.then(|| Arc::new(Extra { overrides, key, ..Extra::default() })),
        }
    }

    /// When it falls due, became ready, loses its lease, or began to be kept as finished, as its state says.
    #[inline]
    pub fn time(&self) -> Timestamp {
        Timestamp::from_bytes(self.time)
    }

    #[inline]
    pub fn ticket(&self) -> u64 {
        let mut bytes = [0; 8];
        bytes[..TICKET_BYTES].copy_from_slice(&self.ticket);
        u64::from_le_bytes(bytes)
    }

    #[inline]
    pub fn attempts(&self) -> u32 {
        u32::from(self.attempts) + self.extra.as_ref().map_or(0, |extra| extra.more_attempts)
    }

    /// Its place in the line of its state.
    #[inline]
    pub fn sort_key(&self) -> SortKey {
        match self.state {
            State::Ready if self.is_held() => (HELD_FROM.0, self.ticket()),
            State::Ready => (u64::from(u32::MAX - self.priority), self.ticket()),
            _ => (self.time().unix_millis(), self.ticket()),
        }
    }

    /// Its place among the messages that can expire. A running attempt is left to finish.
    #[inline]
    pub fn expiry_sort_key(&self) -> Option<SortKey> {
        let waits = matches!(self.state, State::Ready | State::Scheduled);
        self.expires_at().filter(|_| waits).map(|time| (time.unix_millis(), self.ticket()))
    }

    /// The id that millpond gave the message. It is `None` if the sender chose one.
    #[inline]
    pub fn generated_id(&self, slot: Slot) -> Option<Identity> {
        (!self.flags.has(Flags::CHOSEN_ID)).then(|| self.id_prefix.with_slot(slot))
    }

    pub fn key(&self) -> Option<KeySlot> {
        self.extra.as_ref()?.key
    }

    /// Its key and its place in that key's line, from when it first fell due until it is finished.
    #[inline]
    pub fn place_in_line(&self) -> Option<(KeySlot, u64)> {
        let extra = self.extra.as_ref()?;
        let is_unfinished = matches!(self.state, State::Ready | State::Leased | State::Scheduled);
        extra.key.zip(extra.place).filter(|_| is_unfinished)
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.flags.has(Flags::HELD)
    }

    pub fn is_remembered(&self) -> bool {
        self.flags.has(Flags::REMEMBERED)
    }

    /// Whether nothing more will happen to the message but its removal.
    pub fn is_gone(&self) -> bool {
        self.is_remembered() || matches!(self.state, State::Done | State::Canceled)
    }

    pub fn overrides(&self) -> Overrides {
        self.extra.as_ref().map(|extra| extra.overrides).unwrap_or_default()
    }

    #[inline]
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.extra.as_ref()?.expires_at
    }

    /// The lease of the attempt that is running.
    #[inline]
    pub fn lease(&self) -> Option<&Arc<Lease>> {
        self.last_lease().filter(|_| self.state == State::Leased)
    }

    /// The lease that it has, or one that has lapsed and can still be settled late.
    #[inline]
    pub fn last_lease(&self) -> Option<&Arc<Lease>> {
        self.extra.as_ref()?.lease.as_ref()
    }

    /// What its worker's name adds to a copy of its record.
    #[inline]
    pub fn worker_bytes(&self) -> u32 {
        self.last_lease()
            .and_then(|lease| lease.worker.as_ref())
            .map_or(0, |name| name.len() as u32)
    }

    pub fn lease_length(&self, queue_default: Limit<Duration>) -> Limit<Duration> {
        self.lease().map(|lease| lease.length).or(self.overrides().lease).unwrap_or(queue_default)
    }

    /// The start of its next status: not held, with no new lease and no new error.
    pub fn status(&self) -> Status<'static> {
        Status {
            state: self.state,
            flags: Flags(self.flags.0 & !Flags::HELD.0),
            time: self.time(),
            ticket: self.ticket(),
            attempts: self.attempts(),
            place: self.place_in_line().map(|(_, place)| place),
            expires_at: self.expires_at(),
            wait: None,
            lease: None,
            error: None,
        }
    }

    /// The start of its next status, for a move that voids the receipt of a lease that has lapsed.
    pub fn settled_status(&self) -> Status<'static> {
        let mut status = self.status();
        status.flags.set(Flags::CAN_BE_LATE, false);
        status
    }

    #[inline]
    pub fn set_status(&mut self, status: Status, last: &mut LastExtra) {
        let Status { state, flags, time, ticket, attempts, place, expires_at, lease, .. } = status;
        let lease =
            lease.or_else(|| self.last_lease().filter(|_| flags.has(Flags::CAN_BE_LATE)).cloned());
        self.state = state;
        self.flags = flags;
        self.time = time.to_bytes();
        self.ticket.copy_from_slice(&ticket.to_le_bytes()[..TICKET_BYTES]);
        self.attempts = attempts.try_into().unwrap_or(u8::MAX);
        let more_attempts = attempts - u32::from(self.attempts);
        let needs_extra = expires_at.is_some() || lease.is_some() || more_attempts > 0;
        if self.is_remembered() {
            self.extra = None;
        } else if let Some(extra) = self.extra.as_mut().map(Arc::make_mut) {
            extra.place = place;
            extra.expires_at = expires_at;
            extra.lease = lease;
            extra.more_attempts = more_attempts;
            self.extra.take_if(|extra| !needs_extra && **extra == Extra::default());
        } else if needs_extra {
            let extra = Extra { expires_at, lease, more_attempts, ..Extra::default() };
            self.extra = Some(last.share(extra));
        }
    }
}
