//! Reviews the bundles that have changed: lets their followers go or makes them dead, and removes a
//! bundle a day after all its jobs have ended. The work is done in bounded steps.

use std::time::Duration;

use millpond_core::export::Following;
use millpond_core::internal::*;
use millpond_core::{BUNDLE_KEPT_FOR, Bundle, Result, State, Timestamp};

use super::state::{Bundles, Demand};
use crate::journal::Purpose;
use crate::journal::bundle_record::{BundleHead, BundleRecord};
use crate::journal::links::Follower;
use crate::journal::numbers::{BundleNumber, Slot};
use crate::journal::record::{Record, Status, Wait, bound};
use crate::queues::endings::Ending;
use crate::{Context, Machine, STEP};

/// What a bundle means for a follower at the moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Hold,
    /// A member is lost, so the follower can never run.
    Fail,
}

impl Bundles {
    pub fn verdict(&self, number: BundleNumber, demand: Demand) -> Verdict {
        let Some(bundle) = self.by_number.get(&number) else { return Verdict::Pass };
        let counts = &bundle.counts;
        let dead = if demand == Demand::AllEnded { 0 } else { counts.dead };
        if bundle.head.is_importing {
            Verdict::Hold
        } else if demand == Demand::AllDone && counts.lost() > 0 {
            Verdict::Fail
        } else if counts.waiting + counts.leased + dead > 0 {
            Verdict::Hold
        } else {
            Verdict::Pass
        }
    }

    #[inline]
    pub fn need_review(&self) -> bool {
        !self.changed.is_empty() || !self.round.is_empty()
    }

    /// Returns when the next bundle is to be removed.
    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.ended.first().map(|(time, _)| *time + BUNDLE_KEPT_FOR)
    }

    /// Returns the first follower that is parked under a bundle which no longer holds it.
    fn first_unheld(&self, number: BundleNumber) -> Option<Slot> {
        let unheld =
            Demand::ALL.into_iter().filter(|it| self.verdict(number, *it) != Verdict::Hold);
        let mut parked =
            unheld.flat_map(|it| self.parked.range((number, it, 0)..=(number, it, u64::MAX)));
        parked.next().map(|(_, slot)| *slot)
    }

    /// Returns the bundle to review next. It stays first until it is taken from `round`.
    fn next_to_review(&mut self) -> Option<BundleNumber> {
        if self.round.is_empty() {
            let name = |number: &_| self.by_number.get(number).map(|bundle| &bundle.head.name);
            self.changed.sort_unstable_by(|a, b| name(a).cmp(&name(b)));
            for number in self.changed.drain(..) {
                self.by_number.entry(number).and_modify(|bundle| bundle.is_changed = false);
                self.round.push_back(number);
            }
        }
        self.round.front().copied()
    }
}

impl Machine {
    /// Does a step of the work that follows from changes to bundles. The engine calls this after
    /// each call, so a caller who has acked the last member finds its follower ready. If the disk is
    /// full, the timer goes on later.
    #[inline]
    pub fn follow_up(&mut self, cx: &mut Context) {
        if self.bundles.need_review() {
            let _ = self.review_bundles(cx);
        }
    }

    pub(crate) fn review_bundles(&mut self, cx: &mut Context) -> Result<()> {
        for _ in 0..STEP {
            let Some(number) = self.bundles.next_to_review() else { break };
            match self.bundles.first_unheld(number) {
                Some(slot) => self.review_follower(cx, slot)?,
                None => {
                    self.note_whether_ended(cx, number)?;
                    self.bundles.round.pop_front();
                }
            }
        }
        Ok(())
    }

    /// Returns a follower's links if it is waiting for its bundles, or would after a redrive.
    pub(crate) fn unreleased(&self, slot: Slot) -> Option<&Follower> {
        self.links.get(slot)?.follower.as_deref().filter(|it| it.stage != Following::Released)
    }

    /// Lets a waiting follower go, or makes it dead, or parks it under just the bundles that hold it.
    /// All its bundles are asked again, since one that it has passed can have got new members.
    fn review_follower(&mut self, cx: &mut Context, slot: Slot) -> Result<()> {
        let links = self.links[slot].clone();
        let follower = links.follower.as_deref().expect("only followers are parked");
        let demand = Demand::of(follower);
        let queue = self.entries[slot].queue;
        let with = |wanted| {
            follower.bundles.iter().find(|it| self.bundles.verdict(it.number, demand) == wanted)
        };
        // A follower whose queue is deleted only waits to be freed.
        let exists = self.queues.contains_key(&queue);
        let failed = with(Verdict::Fail);
        if !exists || (failed.is_none() && with(Verdict::Hold).is_some()) {
            for bundle in &follower.bundles {
                let key = (bundle.number, demand, follower.ticket);
                match exists && self.bundles.verdict(bundle.number, demand) == Verdict::Hold {
                    true => self.bundles.parked.insert(key, slot),
                    false => self.bundles.parked.remove(&key),
                };
            }
            return Ok(());
        }
        let error = failed.map(|bundle| Bundle::lost_member(&bundle.name));
        let bytes = 2 * bound::MOVE + error.as_ref().map_or(0, String::len);
        cx.journal.reserve(bytes, Purpose::Drain)?;
        let status = self.entries[slot].status();
        if let Some(error) = error.as_deref() {
            self.end(cx, slot, Ending::Dead(Status { error: Some(error), ..status }));
        } else {
            // The job falls due like any other, which also gives it a place in its key's line.
            // The clock may have been ahead at the send, so what is left of a delay is a wait that
            // can be rewound.
            let is_due = follower.not_before <= cx.now || follower.delay == Some(Duration::ZERO);
            let (time, length) = match is_due {
                true => (cx.now, Some(Duration::ZERO)),
                false => (follower.not_before, follower.delay),
            };
            let wait = length.map(|length| Wait::ending(time, length));
            let status = Status { time, wait, ticket: self.take_ticket(), ..status };
            self.emit(cx, Record::Following { slot, stage: Following::Released });
            self.emit(cx, Record::Moved { slot, status });
        }
        self.arm_timer(queue, cx.now);
        Ok(())
    }

    /// Has a dead follower that was never let go wait for its bundles again, in room that the caller
    /// has reserved. It no longer minds lost members, or it would be dead again at once.
    pub(crate) fn follow_again(&mut self, cx: &mut Context, slot: Slot, status: Status) {
        let ticket = self.take_ticket();
        let status = Status { state: State::Scheduled, time: Timestamp::NEVER, ticket, ..status };
        self.emit(cx, Record::Following { slot, stage: Following::Forgiving });
        self.emit(cx, Record::Moved { slot, status });
    }

    /// Stores when a bundle's jobs have all ended, or that one of them has come back to life.
    fn note_whether_ended(&mut self, cx: &mut Context, number: BundleNumber) -> Result<()> {
        let Some(bundle) = self.bundles.by_number.get(&number) else { return Ok(()) };
        let has_ended = bundle.counts.open() == 0 && !bundle.head.is_importing;
        if has_ended == bundle.head.ended_at.is_some() || bundle.head.is_importing {
            return Ok(());
        }
        let head = BundleHead { ended_at: has_ended.then_some(cx.now), ..bundle.head.clone() };
        self.write(cx, Record::Bundle(BundleRecord::Bundle { number, head }), Purpose::Drain)
    }

    /// Removes a step's worth of the bundles that have been kept for long enough.
    pub(crate) fn expire_bundles(&mut self, cx: &mut Context) -> Result<()> {
        for _ in 0..STEP {
            let first = self.bundles.ended.first();
            let Some(&(_, number)) = first.filter(|(time, _)| *time + BUNDLE_KEPT_FOR <= cx.now)
            else {
                break;
            };
            let bundle = &self.bundles.by_number[&number];
            let record = match bundle.counts.open() == 0 && !bundle.head.is_importing {
                true => BundleRecord::Deleted { number },
                false => {
                    let head = BundleHead { ended_at: None, ..bundle.head.clone() };
                    BundleRecord::Bundle { number, head }
                }
            };
            self.write(cx, Record::Bundle(record), Purpose::Drain)?;
        }
        Ok(())
    }
}
