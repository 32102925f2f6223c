//! The part of a message that is kept in memory.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Limit, State, Timestamp};

use super::index::SortKey;
use crate::journal::numbers::{IdPrefix, Identity, QueueNumber, Slot, TICKET_BYTES};
use crate::journal::record::{Expiry, Flags, Lease, Location, Overrides, Status};

/// One message of a queue, without its body, headers and error, which stay in the journal.
pub struct Entry {
    pub id_prefix: IdPrefix,
    /// The location of the record that holds the message's body.
    pub location: Location,
    /// The approximate size that the record at `location` will have when it is next copied.
    pub bytes: u32,
    pub queue: QueueNumber,
    pub priority: u32,
    /// The number of attempts, up to 255. Any more are in `extra`.
    attempts: u8,
    ticket: [u8; TICKET_BYTES],
    time: [u8; 6],
    pub state: State,
    pub flags: Flags,
    /// The fields that most waiting messages do not need.
    extra: Option<Arc<Extra>>,
}

const _: () = assert!(size_of::<Option<Entry>>() <= 56);

/// The sort key from which the index of ready messages has those that their key holds back. It is
/// behind every priority, so a receive never has to skip them.
pub const HELD_FROM: SortKey = (1 << 32, 0);

/// The number that a key has for as long as it has messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeySlot(pub u32);

/// The fields of an [`Entry`] that most waiting messages do not need.
#[derive(Clone, Default, PartialEq)]
struct Extra {
    overrides: Overrides,
    key: Option<KeySlot>,
    place: Option<u64>,
    expiry: Option<Expiry>,
    lease: Option<Arc<Lease>>,
    more_attempts: u32,
}

/// The [`Extra`] that was made last. The messages of a batch mostly need an equal one, for example
/// for their lease, so they share it.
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
    /// Returns an entry that is incomplete until [`Self::set_status`] is called.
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

    /// Returns the time that belongs to the message's state: when it falls due, when it became
    /// ready, when its lease ends, or when its retention began.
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

    /// Returns the message's sort key in the index of its state.
    #[inline]
    pub fn sort_key(&self) -> SortKey {
        match self.state {
            State::Ready if self.is_held() => (HELD_FROM.0, self.ticket()),
            State::Ready => (u64::from(u32::MAX - self.priority), self.ticket()),
            _ => (self.time().unix_millis(), self.ticket()),
        }
    }

    /// Returns the message's sort key among those that can expire. A leased message has none, since
    /// a running attempt is left to finish.
    #[inline]
    pub fn expiry_sort_key(&self) -> Option<SortKey> {
        let waits = matches!(self.state, State::Ready | State::Scheduled);
        self.expires_at().filter(|_| waits).map(|time| (time.unix_millis(), self.ticket()))
    }

    /// Returns the id that millpond gave the message, or `None` if the sender chose one.
    #[inline]
    pub fn generated_id(&self, slot: Slot) -> Option<Identity> {
        (!self.flags.has(Flags::CHOSEN_ID)).then(|| self.id_prefix.with_slot(slot))
    }

    pub fn key(&self) -> Option<KeySlot> {
        self.extra.as_ref()?.key
    }

    /// Returns the message's key and its position among that key's messages. A message has a
    /// position from when it first falls due until it is finished.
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

    /// Returns whether `keep_last` keeps this message, which has to be done or canceled.
    #[inline]
    pub fn is_recent(&self) -> bool {
        self.flags.has(Flags::RECENT)
    }

    /// Returns whether the message is dead, and on its way to a dead-letter queue.
    #[inline]
    pub fn is_leaving(&self) -> bool {
        self.state == State::Dead && self.flags.has(Flags::LEAVING) && !self.is_remembered()
    }

    /// Returns whether the message's content, error and story are gone. They stay with the id of a
    /// job that has moved to a dead-letter queue, so that a caller can still learn of its end.
    #[inline]
    pub fn is_only_an_id(&self) -> bool {
        self.flags.is_only_an_id()
    }

    /// Returns whether nothing more will happen to the message but its removal.
    pub fn is_gone(&self) -> bool {
        self.is_remembered() || matches!(self.state, State::Done | State::Canceled)
    }

    pub fn overrides(&self) -> Overrides {
        self.extra.as_ref().map(|extra| extra.overrides).unwrap_or_default()
    }

    #[inline]
    pub fn expires_at(&self) -> Option<Timestamp> {
        Some(self.expiry()?.at)
    }

    #[inline]
    pub fn expiry(&self) -> Option<Expiry> {
        self.extra.as_ref()?.expiry
    }

    /// Returns the lease of the attempt that is running.
    #[inline]
    pub fn lease(&self) -> Option<&Arc<Lease>> {
        self.last_lease().filter(|_| self.state == State::Leased)
    }

    /// Returns the running lease, one that has lapsed and can still be settled late, or the one that
    /// a done or canceled message ended in.
    #[inline]
    pub fn last_lease(&self) -> Option<&Arc<Lease>> {
        self.extra.as_ref()?.lease.as_ref()
    }

    /// Returns the bytes that the worker's name adds to a copy of the message's record.
    #[inline]
    pub fn worker_bytes(&self) -> u32 {
        self.last_lease()
            .and_then(|lease| lease.worker.as_ref())
            .map_or(0, |name| name.len() as u32)
    }

    pub fn lease_length(&self, queue_default: Limit<Duration>) -> Limit<Duration> {
        self.lease().map(|lease| lease.length).or(self.overrides().lease).unwrap_or(queue_default)
    }

    /// Returns the present status, as a base for the next one. The `HELD` flag is cleared, and
    /// `wait`, `lease` and `error` are `None`.
    pub fn status(&self) -> Status<'static> {
        Status {
            state: self.state,
            flags: Flags(self.flags.0 & !Flags::HELD.0),
            time: self.time(),
            ticket: self.ticket(),
            attempts: self.attempts(),
            place: self.place_in_line().map(|(_, place)| place),
            expiry: self.expiry(),
            wait: None,
            lease: None,
            error: None,
        }
    }

    /// Returns [`Self::status`] for a change after which a lapsed lease can no longer be settled
    /// late, and a dead message no longer moves to a dead-letter queue.
    pub fn settled_status(&self) -> Status<'static> {
        let mut status = self.status();
        status.flags.set(Flags::CAN_BE_LATE, false);
        status.flags.set(Flags::LEAVING, false);
        status
    }

    #[inline]
    pub fn set_status(&mut self, status: Status, last: &mut LastExtra) {
        let Status { state, flags, time, ticket, attempts, place, expiry, lease, .. } = status;
        let keeps_lease = lease.is_none() && flags.has(Flags::CAN_BE_LATE);
        self.state = state;
        self.flags = flags;
        self.time = time.to_bytes();
        self.ticket.copy_from_slice(&ticket.to_le_bytes()[..TICKET_BYTES]);
        self.attempts = attempts.try_into().unwrap_or(u8::MAX);
        let more_attempts = attempts - u32::from(self.attempts);
        let needs_extra = expiry.is_some() || lease.is_some() || more_attempts > 0;
        if self.is_remembered() {
            self.extra = None;
        } else if let Some(extra) = &mut self.extra {
            // A batch that is acked goes on sharing its lease.
            let rest = (place, expiry, more_attempts);
            if keeps_lease && (extra.place, extra.expiry, extra.more_attempts) == rest {
                return;
            }
            let change = |extra: &mut Extra| {
                (extra.place, extra.expiry, extra.more_attempts) = rest;
                if !keeps_lease {
                    extra.lease = lease;
                }
            };
            match Arc::get_mut(extra) {
                Some(own) => change(own),
                // Messages that change together go on sharing, as a batch with a `ttl` does when it is leased.
                None => {
                    let mut copy = Extra::clone(extra);
                    change(&mut copy);
                    *extra = last.share(copy);
                }
            }
            self.extra.take_if(|extra| !needs_extra && **extra == Extra::default());
        } else if needs_extra {
            let extra = Extra { expiry, lease, more_attempts, ..Extra::default() };
            self.extra = Some(last.share(extra));
        }
    }
}
