//! Ack, nack, release and extend.

use std::sync::Arc;
use std::time::Duration;

use super::entry::Flags;
use super::ids::Receipt;
use super::queue::QueueNumber;
use super::record::{Lease, Record, Status, bound};
use super::slab::Slot;
use super::transition::{Failure, NACKED};
use super::{Context, Machine, Purpose};
use crate::check::MAX_NAME_BYTES;
use crate::{Claims, Limit, Outcome, Result, Settlement, State};

/// A settlement, with an error that all the messages of a call can share.
pub enum Action {
    Ack,
    Nack { error: Arc<str>, delay: Option<Duration>, dead: Option<bool> },
    Release(Duration),
    Extend(Option<Limit<Duration>>),
}

impl Action {
    pub fn new(settlement: &Settlement) -> Self {
        match settlement {
            Settlement::Ack => Self::Ack,
            Settlement::Nack(nack) => {
                let error = nack.error.as_deref().unwrap_or(NACKED).into();
                Self::Nack { error, delay: nack.delay, dead: nack.dead }
            }
            Settlement::Release(delay) => Self::Release(*delay),
            Settlement::Extend(length) => Self::Extend(*length),
        }
    }

    pub fn bound(&self) -> usize {
        match self {
            Self::Nack { error, .. } => bound::MOVE + error.len(),
            // The lease is written again, with its worker's name.
            Self::Extend(_) => bound::RECORD + MAX_NAME_BYTES,
            Self::Ack | Self::Release(_) => bound::MOVE,
        }
    }
}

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
    ) -> Result<Vec<Outcome>> {
        let claims: Vec<Claim> = match claims {
            Claims::Ids(ids) => ids.iter().map(|id| Claim::Id(id)).collect(),
            Claims::Receipts(texts) => texts
                .iter()
                .map(|text| Receipt::parse(text).map(Claim::Receipt))
                .collect::<Result<_>>()?,
        };
        let Some(number) = self.find(name) else {
            self.policy.allow(name)?;
            return Ok(vec![Outcome::Gone; claims.len()]);
        };
        self.catch_up(cx, number)?;
        let action = Action::new(settlement);
        cx.journal.reserve(claims.len() * action.bound(), Purpose::Drain)?;
        let outcomes = claims.into_iter().map(|claim| {
            let claimed = match claim {
                Claim::Receipt(receipt) => self.claim(cx, number, receipt),
                Claim::Id(id) => self.claim_by_id(cx, number, id, &action),
            };
            claimed.map(|slot| self.perform(cx, slot, &action)).err().unwrap_or(Outcome::Ok)
        });
        let outcomes = outcomes.collect();
        self.review(cx, number);
        Ok(outcomes)
    }

    /// The message whose present lease `receipt` names.
    pub(super) fn claim(
        &mut self,
        cx: &mut Context,
        queue: QueueNumber,
        receipt: Receipt,
    ) -> Result<Slot, Outcome> {
        let entry = self.entries.get(receipt.slot).filter(|entry| {
            entry.queue == queue && entry.stem.tag() == receipt.tag && !entry.is_gone()
        });
        match entry.ok_or(Outcome::Gone)?.lease() {
            Some(lease) if lease.token == receipt.token => self.unless_over(cx, receipt.slot),
            _ => Err(Outcome::LeaseLost),
        }
    }

    fn claim_by_id(
        &mut self,
        cx: &mut Context,
        queue: QueueNumber,
        id: &str,
        action: &Action,
    ) -> Result<Slot, Outcome> {
        let slot = self.lookup(queue, id).filter(|slot| !self.entries[*slot].is_gone());
        let slot = slot.ok_or(Outcome::Gone)?;
        let entry = &self.entries[slot];
        let is_leased = entry.state == State::Leased;
        match action {
            // Otherwise a job that is slower than its lease would run for ever.
            Action::Ack if is_leased || entry.flags.has(Flags::LAPSED) => Ok(slot),
            _ if is_leased => self.unless_over(cx, slot),
            _ => Err(Outcome::LeaseLost),
        }
    }

    /// A lease that is found to be over is ended there and then, so that a clock that steps back
    /// cannot revive it. That takes the room of the settlement that it refuses.
    fn unless_over(&mut self, cx: &mut Context, slot: Slot) -> Result<Slot, Outcome> {
        if self.entries[slot].time() > cx.now {
            return Ok(slot);
        }
        self.lapse(cx, slot);
        Err(Outcome::LeaseLost)
    }

    pub(super) fn perform(&mut self, cx: &mut Context, slot: Slot, action: &Action) {
        if let Action::Ack | Action::Nack { .. } = action {
            let entry = &self.entries[slot];
            let ran = entry.lease().map(|lease| cx.now.since(lease.leased_at));
            self.queue_mut(entry.queue).activity().note_verdict(matches!(action, Action::Ack), ran);
        }
        match *action {
            Action::Ack => self.finish(cx, slot, State::Done),
            Action::Nack { ref error, delay, dead } => {
                let failure =
                    Failure { at: cx.now, error: error.clone(), delay, dead, lapsed: false };
                self.fail(cx, slot, failure);
            }
            Action::Release(delay) => {
                let entry = &self.entries[slot];
                let mut status =
                    Status { attempts: entry.attempts().saturating_sub(1), ..entry.status() };
                status.flags.set(Flags::RELEASED, true);
                self.wait(cx, slot, status, cx.now + delay);
            }
            Action::Extend(length) => {
                let entry = &self.entries[slot];
                let old = Lease::clone(entry.lease().expect("it was claimed"));
                let latest = old.leased_at.after(self.settings_of(slot).timeout);
                let length = length.unwrap_or(old.length);
                let lease = Lease { length, extensions: old.extensions.saturating_add(1), ..old };
                let time = cx.now.after(length).min(latest);
                let status = Status { time, lease: Some(lease.into()), ..entry.status() };
                self.emit(cx, Record::Moved { slot, status });
            }
        }
    }
}
