//! Settles the leases of a queue: ack, nack, release and extend.

use millpond_core::cause::NACKED;
use millpond_core::check::MAX_NAME_BYTES;
use millpond_core::internal::*;
use millpond_core::{Claims, Json, Limit, Outcome, Result, Settled, Settlement, State};

use super::endings::Ending;
use super::memory::ids::Receipt;
use super::transition::Failure;
use crate::journal::numbers::{QueueNumber, Slot};
use crate::journal::record::{Flags, Lease, Record, Status, bound};
use crate::journal::story::Part;
use crate::journal::{ATTEMPT_END_BYTES, Purpose};
use crate::{Context, Machine};

/// Returns the bytes to reserve for settling one message, apart from the name of its worker. An
/// error or a result is written twice: for the message, and for its story or its bundle.
pub fn settlement_bound(settlement: &Settlement) -> usize {
    let text = settlement.error().or(settlement.json().map(Json::as_str));
    let texts = text.map_or(0, |text| 2 * (bound::MOVE + text.len()));
    match settlement {
        // A late nack takes the lapse out of the story first.
        Settlement::Nack(_) => ATTEMPT_END_BYTES + bound::MOVE + texts,
        // The lease is written again, with its worker's name.
        Settlement::Extend(..) => ATTEMPT_END_BYTES + bound::RECORD + MAX_NAME_BYTES + texts,
        Settlement::Ack(_) | Settlement::Release(_) => ATTEMPT_END_BYTES + texts,
    }
}

/// The way in which a caller names the message that it settles.
enum Claim<'a> {
    Receipt(Receipt),
    Id(&'a str),
}

impl Machine {
    pub fn settle(
        &mut self,
        cx: &mut Context,
        name: &str,
        claims: &Claims,
        settlement: &Settlement,
    ) -> Result<Vec<Settled>> {
        let is_late = matches!(claims, Claims::Late(_));
        let claims: Vec<Claim> = if let Claims::Ids(ids) = claims {
            ids.iter().map(|id| Claim::Id(id)).collect()
        } else {
            let receipts = claims.texts().iter().map(|text| Receipt::parse(text));
            receipts.map(|receipt| receipt.map(Claim::Receipt)).collect::<Result<_>>()?
        };
        let Some(number) = self.find(name) else {
            self.allow_queue(name)?;
            return Ok(vec![Settled::new(Outcome::Gone, None); claims.len()]);
        };
        self.catch_up(cx, number)?;
        let workers = claims.iter().map(|claim| match claim {
            Claim::Receipt(receipt) => self.worker_bytes(receipt.slot),
            Claim::Id(id) => self.lookup(number, id).map_or(0, |slot| self.worker_bytes(slot)),
        });
        let bytes = claims.len() * settlement_bound(settlement) + workers.sum::<usize>();
        cx.journal.reserve(bytes, Purpose::Drain)?;
        let outcomes = claims.into_iter().map(|claim| {
            let claimed = match claim {
                Claim::Receipt(receipt) => self.claim(cx, number, receipt, is_late),
                Claim::Id(id) => self.claim_by_id(cx, number, id, settlement),
            };
            match claimed.and_then(|slot| self.settle_slot(cx, slot, settlement).map(|()| slot)) {
                Ok(slot) if matches!(settlement, Settlement::Extend(..)) => {
                    let left =
                        self.entries[slot].time().unless_never().map(|end| end.since(cx.now));
                    Settled::new(Outcome::Ok, Some(left.map_or(Limit::Unlimited, Limit::Finite)))
                }
                settled => Settled::new(settled.err().unwrap_or(Outcome::Ok), None),
            }
        });
        let outcomes = outcomes.collect();
        self.after_change(cx, number);
        Ok(outcomes)
    }

    /// Returns the bytes that a worker's name adds to the story of the job in `slot`, if any.
    #[inline]
    pub(crate) fn worker_bytes(&self, slot: Slot) -> usize {
        self.entries.get(slot).map_or(0, |entry| entry.worker_bytes() as usize)
    }

    /// Returns the slot of the message whose running lease `receipt` names. With `is_late`, a
    /// lapsed lease counts too.
    pub(crate) fn claim(
        &mut self,
        cx: &mut Context,
        queue: QueueNumber,
        receipt: Receipt,
        is_late: bool,
    ) -> Result<Slot, Outcome> {
        let entry = self.entries.get(receipt.slot).filter(|entry| {
            entry.queue == queue && entry.id_prefix.tag() == receipt.tag && !entry.is_gone()
        });
        match entry.ok_or(Outcome::Gone)?.lease() {
            _ if is_late && self.can_be_late(receipt.slot, receipt.token, cx.now) => {
                Ok(receipt.slot)
            }
            Some(lease) if lease.token == receipt.token => self.unless_over(cx, receipt.slot),
            _ => Err(Outcome::LeaseLost),
        }
    }

    fn claim_by_id(
        &mut self,
        cx: &mut Context,
        queue: QueueNumber,
        id: &str,
        settlement: &Settlement,
    ) -> Result<Slot, Outcome> {
        let slot = self.lookup(queue, id).filter(|slot| !self.entries[*slot].is_gone());
        let slot = slot.ok_or(Outcome::Gone)?;
        let entry = &self.entries[slot];
        let is_leased = entry.state == State::Leased;
        match settlement {
            // An ack by id counts after a lapse too, or a job that is slower than its lease would
            // run for ever.
            Settlement::Ack(_) if is_leased || entry.flags.has(Flags::UNANSWERED) => Ok(slot),
            _ if is_leased => self.unless_over(cx, slot),
            _ => Err(Outcome::LeaseLost),
        }
    }

    /// Returns `slot` if its lease is still running. A lease that is over is ended at once, so that
    /// a clock that steps back cannot revive it. That record takes the room reserved for the
    /// refused settlement.
    fn unless_over(&mut self, cx: &mut Context, slot: Slot) -> Result<Slot, Outcome> {
        if self.entries[slot].time() > cx.now || self.lease_goes_on_from(slot, cx.now).is_some() {
            return Ok(slot);
        }
        self.lapse(cx, slot);
        Err(Outcome::LeaseLost)
    }

    /// Settles a message that has been claimed. Only a late extension can still be refused here.
    pub(crate) fn settle_slot(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        settlement: &Settlement,
    ) -> Result<(), Outcome> {
        if let Settlement::Ack(_) | Settlement::Nack(_) = settlement {
            let entry = &self.entries[slot];
            let ran = entry.last_lease().map(|lease| cx.now.since(lease.leased_at));
            let is_ack = settlement.is_ack();
            self.queue_mut(entry.queue).activity().note_settlement(is_ack, ran);
        }
        match *settlement {
            Settlement::Ack(ref result) => self.end(cx, slot, Ending::Done(result.as_ref())),
            Settlement::Nack(ref nack) => {
                let NackParts { ref error, delay, dead, is_unanswered } = *nack.parts();
                let at = cx.now;
                let error = error.as_deref().unwrap_or(NACKED);
                self.fail(
                    cx,
                    slot,
                    Failure { at, error, delay, dead, is_unanswered, reports_by: None },
                );
            }
            Settlement::Release(delay) => {
                self.take_back_lapse(cx, slot);
                let entry = &self.entries[slot];
                let attempts = entry.attempts().saturating_sub(1);
                let mut status = Status { attempts, ..entry.settled_status() };
                status.flags.set(Flags::RELEASED, true);
                if entry.state != State::Leased {
                    // This release came after the lease lapsed, so the worker did not crash after
                    // all.
                    status.flags.set(Flags::UNANSWERED, false);
                }
                match entry.state {
                    State::Leased => self.wait(cx, slot, status, cx.now + delay),
                    // A message whose lease has lapsed has lost its old place in the queue.
                    _ => self.enqueue(cx, slot, status, cx.now + delay),
                }
            }
            Settlement::Extend(length, ref progress) => {
                let entry = &self.entries[slot];
                let mut status = entry.settled_status();
                if entry.state != State::Leased {
                    status.state = State::Leased;
                    status.place = self.place_to_go_on(cx, slot)?;
                    status.flags.set(Flags::UNANSWERED, false);
                }
                let mut old = Lease::clone(entry.last_lease().expect("it was claimed"));
                // If the clock was set back, the attempt's start may lie in the future, and is
                // moved to now. If the clock has since jumped forward again, the start moves
                // forward too. The queue's `timeout` counts from it.
                old.leased_at =
                    self.lease_goes_on_from(slot, cx.now).unwrap_or(old.leased_at.min(cx.now));
                let latest = old.leased_at.after(self.timeout_of(slot));
                let length = length.unwrap_or(old.length);
                let lease = Lease { length, extensions: old.extensions.saturating_add(1), ..old };
                let time = cx.now.after(length).min(latest).max(cx.now);
                let status = Status { time, lease: Some(lease.into()), ..status };
                self.take_back_lapse(cx, slot);
                if let Some(progress) = progress.as_ref().filter(|json| json.as_str() != "null") {
                    self.tell(cx, slot, Part::PROGRESS, progress.as_str().as_bytes());
                }
                self.emit(cx, Record::Moved { slot, status });
            }
        }
        Ok(())
    }
}
