//! The changes of a message's state. Each emits its records into room that its caller has reserved.

use std::time::Duration;

use millpond_core::cause::{EXPIRED, LAPSED, TIMED_OUT};
use millpond_core::internal::*;
use millpond_core::{Limit, Settings, State, Timestamp};

use super::endings::Ending;
use super::turns::Arrival;
use crate::journal::numbers::Slot;
use crate::journal::record::{Flags, Record, Status, Wait};
use crate::{Context, Machine};

/// The details of a failed attempt.
pub struct Failure<'a> {
    /// When the attempt ended. The backoff counts from this time.
    pub at: Timestamp,
    pub error: &'a str,
    pub delay: Option<Duration>,
    /// Whether the message becomes dead. With `None`, its `max_attempts` decides.
    pub dead: Option<bool>,
    pub is_unanswered: bool,
    /// The time before which no other worker gets the job, if its own worker may still settle it
    /// late.
    pub reports_by: Option<Timestamp>,
}

impl Machine {
    pub(crate) fn settings_of(&self, slot: Slot) -> &Settings {
        &self.queues[&self.entries[slot].queue].settings
    }

    /// Returns the longest that an attempt of this message can last.
    pub(crate) fn timeout_of(&self, slot: Slot) -> Limit<Duration> {
        self.own_timeout(slot).unwrap_or(self.settings_of(slot).timeout)
    }

    #[inline]
    pub(crate) fn own_timeout(&self, slot: Slot) -> Option<Limit<Duration>> {
        self.links.get(slot)?.timeout
    }

    /// Returns a message's status with nothing left out but its error, to write it again as it is.
    pub(crate) fn whole_status(&self, slot: Slot) -> Status<'static> {
        let entry = &self.entries[slot];
        let lease = entry.last_lease().cloned();
        Status { flags: entry.flags, wait: self.waits.get(slot), lease, ..entry.status() }
    }

    /// Sends a message to the back of the queue, now or when it falls due.
    pub(crate) fn enqueue(&mut self, cx: &mut Context, slot: Slot, status: Status, due: Timestamp) {
        let ticket = self.take_ticket();
        self.wait(cx, slot, Status { ticket, ..status }, due);
    }

    /// Makes a message ready, or scheduled until `due`, or dead if its `ttl` is over. It keeps its
    /// position in the queue (`status.ticket`), unless its key holds it back.
    pub(crate) fn wait(&mut self, cx: &mut Context, slot: Slot, status: Status, due: Timestamp) {
        if status.expiry.is_some_and(|expiry| expiry.at <= cx.now) {
            return self.expire(cx, slot, status);
        }
        let state = waiting_state(due, cx.now);
        let wait = (state == State::Scheduled).then_some(Wait { start: cx.now, end: due });
        let entry = &self.entries[slot];
        let mut status = Status { state, time: due, wait, ..status };
        if let (Some(key), State::Ready) = (entry.key(), state) {
            let queue = &self.queues[&entry.queue];
            let line = &queue.keys[key];
            let arrival = Arrival {
                was_leased: entry.state == State::Leased && entry.place_in_line().is_some(),
                was_offered: entry.state == State::Ready && !entry.is_held(),
                ..Arrival::new(&line.name, Some(line))
            };
            self.line_up(queue, arrival, &mut status, cx.now);
            if status.flags.has(Flags::HELD) {
                status.ticket = self.take_ticket();
            }
        }
        self.emit(cx, Record::Moved { slot, status });
    }

    pub(crate) fn expire(&mut self, cx: &mut Context, slot: Slot, status: Status) {
        self.end(cx, slot, Ending::Dead(Status { error: Some(EXPIRED), ..status }));
    }

    pub(crate) fn is_out_of_attempts(&self, slot: Slot) -> bool {
        let entry = &self.entries[slot];
        let most = entry.overrides().max_attempts.unwrap_or(self.settings_of(slot).max_attempts);
        Limit::Finite(entry.attempts()) >= most
    }

    /// Uses up the attempt: the message is retried, or dead.
    pub(crate) fn fail(&mut self, cx: &mut Context, slot: Slot, failure: Failure) {
        self.tell_failure(cx, slot, failure.at, failure.error, failure.is_unanswered);
        let own_backoff = self.links.get(slot).and_then(|links| links.backoff);
        let backoff = own_backoff.unwrap_or(self.settings_of(slot).backoff);
        let mut status = self.entries[slot].settled_status();
        status.flags.set(Flags::UNANSWERED, failure.is_unanswered);
        status.flags.set(Flags::CAN_BE_LATE, failure.reports_by.is_some());
        status.error = Some(failure.error);
        if failure.dead.unwrap_or_else(|| self.is_out_of_attempts(slot)) {
            return self.end(cx, slot, Ending::Failed(status));
        }
        let wait = failure.delay.unwrap_or_else(|| backoff.wait(status.attempts, &mut self.random));
        self.enqueue(
            cx,
            slot,
            status,
            (failure.at + wait).max(failure.reports_by.unwrap_or_default()),
        );
    }

    /// Ends a lease whose time is over.
    pub(crate) fn lapse(&mut self, cx: &mut Context, slot: Slot) {
        let reports_by = (!self.has_timed_out(slot)).then(|| self.reports_by(slot, cx.now));
        let at = self.entries[slot].time();
        let error = reports_by.map_or(TIMED_OUT, |_| LAPSED);
        let failure =
            Failure { at, error, delay: None, dead: None, is_unanswered: true, reports_by };
        self.fail(cx, slot, failure);
    }

    /// Returns whether a lease, once it is over, has reached its `timeout`.
    pub(crate) fn has_timed_out(&self, slot: Slot) -> bool {
        let entry = &self.entries[slot];
        let leased_at = entry.lease().expect("it is leased").leased_at;
        entry.time() >= leased_at.after(self.timeout_of(slot))
    }
}

pub fn waiting_state(due: Timestamp, now: Timestamp) -> State {
    if due > now { State::Scheduled } else { State::Ready }
}
