//! A connection's subscriptions, and the deliveries that it has not settled.
//!
//! Deliveries are numbered from 1. Each takes one of its subscription's `prefetch` until it leaves
//! the ledger, which bounds the ledger too. One whose lease is lost stays until the client answers
//! again, or a worker that hangs would use up the attempts of one job after another.

mod suspects;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use millpond::{Error, Result};
use millpond_core::Settlement;
use millpond_core::check::{quote, too_large};
use tokio::time::Instant;

use super::calls::{RELEASE, Settlements};
use super::feed::Outlet;
use super::mailbox::{Door, Mailbox};
use super::ring::Ring;
use super::source::{Lease, Source};
use super::transit::Transit;
use super::{Claim, Hub, Mode, Output, Parcel, Protocol, Subscribe, Unsubscribe};
use crate::limits::Hold;
use suspects::{GATHERING, Isolation, must_be_alone};

const MOST_SUBSCRIPTIONS: usize = 1000;
/// This is within the time that a broker leaves for lapsed leases after it has stalled, or its clock has stepped.
const LONGEST_RENEWAL_INTERVAL: Duration = Duration::from_secs(3);
/// The span of a suspect that waits to be written.
const UNWRITTEN: Range<u64> = u64::MAX..u64::MAX;

#[derive(Default)]
pub struct Ledger {
    mailbox: Arc<Mailbox>,
    subscriptions: BTreeMap<u64, Subscription>,
    /// Those whose feeds are due a grant.
    changed: BTreeSet<u64>,
    held: Ring<Held>,
    /// Message ids and numbers. It is made when a client first names a delivery by its id.
    by_id: Option<BTreeSet<(Box<str>, u64)>>,
    pub transit: Transit,
    /// The last delivery that came out of transit. While it is held, acks are waiting their turn.
    last_arrived: u64,
    /// How much of the output has left the socket's buffer.
    pub sent: u64,
    /// Releases of what was posted for a subscription that then closed.
    unsent: Settlements,
    /// A nack of a group's message is on its way. More deliveries would overtake that message.
    pub is_nacking_event: bool,
    isolation: Option<Isolation>,
    /// Unwritten suspects that the next renewal releases, since they could not be alone.
    put_off: Vec<u64>,
    /// No lease is due for renewal before this.
    pub next_renewal: Option<Instant>,
}

struct Subscription {
    terms: Subscribe,
    source: Arc<Source>,
    /// `None` once deliveries have stopped.
    outlet: Option<Outlet>,
    /// Room that its feed has not been told of.
    freed: usize,
    /// Its deliveries that a verdict on another can remove: all for [`Mode::Cumulative`], and the
    /// lost ones for [`Mode::Individual`].
    linked: BTreeSet<u64>,
    /// Among the server's waiting receivers.
    _place: Hold,
}

pub struct Held {
    pub subscription: u64,
    pub source: Arc<Source>,
    pub is_auto: bool,
    pub is_lost: bool,
    pub lease: Option<Lease>,
    /// Where it is in the connection's output.
    pub span: Range<u64>,
    id: Box<str>,
    /// Whether it counts against its subscription's prefetch.
    has_place: bool,
    renewed_at: Instant,
}

/// Subscriptions.
impl Ledger {
    pub fn check_room_for(&self, name: &str) -> Result<()> {
        if self.subscriptions.values().any(|subscription| subscription.terms.name == name) {
            let name = quote(name);
            return Err(Error::invalid(format!(
                "this connection already has the subscription {name}; UNSUBSCRIBE from it first"
            )));
        } else if self.subscriptions.len() >= MOST_SUBSCRIPTIONS {
            return Err(too_large(format!(
                "a connection has at most {MOST_SUBSCRIPTIONS} subscriptions; UNSUBSCRIBE from \
                 some, or open another"
            )));
        }
        Ok(())
    }

    pub fn subscribe(
        &mut self,
        hub: &Arc<Hub>,
        terms: Subscribe,
        source: Arc<Source>,
        _place: Hold,
    ) {
        let outlet = Outlet::open(hub, source.clone(), &terms, self.mailbox.clone());
        let (number, freed, linked) = (outlet.number, terms.prefetch, BTreeSet::new());
        let subscription =
            Subscription { terms, source, outlet: Some(outlet), freed, linked, _place };
        self.subscriptions.insert(number, subscription);
        self.changed.insert(number);
    }

    /// Returns its source, and the releases of what it held.
    pub fn unsubscribe(&mut self, which: &Unsubscribe) -> Result<(Arc<Source>, Settlements)> {
        let (Unsubscribe::Name(text) | Unsubscribe::ForGood(text) | Unsubscribe::Destination(text)) =
            which;
        let found = self.subscriptions.iter().find(|(_, Subscription { terms, .. })| match which {
            Unsubscribe::Destination(_) => terms.destination == *text,
            _ => terms.name == *text,
        });
        let Some((&number, _)) = found else {
            let text = quote(text);
            return Err(Error::invalid(format!(
                "this connection has no subscription {text}; name it as its SUBSCRIBE did"
            )));
        };
        self.close_outlet(number);
        let source = self.subscriptions.remove(&number).expect("it was just found").source;
        Ok((source, self.leave(|held| held.subscription == number)))
    }

    /// Settles the chosen deliveries for a client that leaves in good order. One of [`Mode::Auto`] that
    /// is sent is acked now, since the answer follows it. One that is unsent stays until it has arrived.
    pub fn leave(&mut self, is_chosen: impl Fn(&Held) -> bool) -> Settlements {
        let sent = self.sent;
        self.give_back(|held| match held.is_auto {
            _ if !is_chosen(held) => None,
            true => (held.span.end <= sent).then_some(&Settlement::Ack),
            false => Some(&RELEASE),
        })
    }

    pub fn stop_deliveries(&mut self) {
        let numbers: Vec<_> = self.subscriptions.keys().copied().collect();
        numbers.into_iter().for_each(|number| self.close_outlet(number));
    }

    fn close_outlet(&mut self, number: u64) {
        let subscription = self.subscriptions.get_mut(&number).expect("the caller found it");
        if let Some(outlet) = subscription.outlet.take() {
            self.unsent.wait_for(outlet.close());
        }
        for lease in self.mailbox.withdraw(number).into_iter().filter_map(|parcel| parcel.lease) {
            self.unsent.add(0, &subscription.source, lease.receipt, &RELEASE);
        }
    }
}

/// Deliveries.
impl Ledger {
    /// Moves what the feeds have posted into the output. Returns when to call it again at the latest.
    pub fn deliver(
        &mut self,
        cx: &Context,
        protocol: &dyn Protocol,
        output: &mut Output,
        now: Instant,
    ) -> Option<Instant> {
        let (posted, door) = self.mailbox.take(cx);
        for (subscription, parcels) in posted {
            let its = self.subscriptions.get_mut(&subscription).expect("its outlet is open");
            let isolates = door == Door::Closed && its.terms.needs_answers();
            for mut parcel in parcels {
                let number = self.held.next_number();
                let mut held = Held {
                    subscription,
                    source: its.source.clone(),
                    is_auto: its.terms.mode == Mode::Auto,
                    is_lost: false,
                    lease: parcel.lease.take(),
                    span: UNWRITTEN,
                    id: Box::default(),
                    has_place: true,
                    renewed_at: now,
                };
                self.next_renewal = self.next_renewal.into_iter().chain(held.renewal()).min();
                if isolates && parcel.is_suspect() && self.isolation.is_none() {
                    self.isolation = Some(Isolation::new(number, &held, parcel, now));
                } else if must_be_alone(&parcel) && its.terms.needs_answers() {
                    self.put_off.push(number);
                    self.next_renewal =
                        self.next_renewal.into_iter().chain([now + GATHERING]).min();
                } else {
                    its.write(number, &mut held, parcel, protocol, output);
                    self.by_id
                        .iter_mut()
                        .for_each(|by_id| _ = by_id.insert((held.id.clone(), number)));
                }
                if held.is_auto {
                    self.transit.add(number, output.end(), held.lease.is_some());
                }
                self.held.push(held);
            }
        }
        (door != Door::Open).then(|| self.isolate(door, protocol, output, now))?
    }

    /// Asks the feeds for more, unless the output is backed up. Returns the deliveries of
    /// [`Mode::Auto`] that have arrived.
    pub fn note_written(&mut self, output: &Output) -> Vec<u64> {
        let arrived = self.transit.take_arrived(output);
        self.last_arrived = arrived.last().copied().unwrap_or(self.last_arrived);
        // While acks wait, no more are let in, or they could pile up without bound.
        while self.held.get(self.last_arrived).is_none()
            && let Some(number) = self.transit.next_sent(output)
        {
            if let Some(held) = self.held.get_mut(number)
                && let Some(its) = self.subscriptions.get_mut(&held.subscription)
            {
                held.has_place = false;
                its.freed += 1;
                self.changed.insert(held.subscription);
            }
        }
        if let Some(put_off) = self.mailbox.note_unwritten(output.len()) {
            self.changed.extend(put_off);
            while !self.is_nacking_event
                && let Some(number) = self.changed.pop_first()
            {
                if let Some(Subscription { outlet: Some(outlet), freed, terms, .. }) =
                    self.subscriptions.get_mut(&number)
                    && !(self.isolation.is_some() && terms.needs_answers())
                {
                    outlet.grant(std::mem::take(freed));
                }
            }
        }
        arrived
    }

    /// Appends the deliveries that `claim` covers to `numbers`, oldest first, but for those that are
    /// `covered` already. False if it names nothing that the client could settle.
    pub fn resolve(
        &mut self,
        claim: &Claim,
        covered: &BTreeSet<u64>,
        numbers: &mut Vec<u64>,
    ) -> bool {
        let (named, again) = match claim {
            Claim::Written(all) => {
                numbers.extend(all);
                return true;
            }
            Claim::Number(number) => (Some(*number), None),
            Claim::Id { id, subscription } => self.find(id, subscription.as_deref()),
        };
        let held =
            named.and_then(|number| self.held.get(number)).filter(|held| held.can_be_answered());
        let (Some(number), Some(held)) = (named, held) else { return false };
        let (its, start) = (&self.subscriptions[&held.subscription], numbers.len());
        if its.terms.mode == Mode::Cumulative {
            numbers
                .extend(its.linked.range(..=number).rev().take_while(|it| !covered.contains(it)));
            numbers[start..].reverse();
        } else if !covered.contains(&number) {
            numbers.push(number);
        }
        numbers.extend(again.filter(|again| !covered.contains(again)));
        true
    }

    /// The oldest delivery with this id, and the newest if its subscription has had it again. The
    /// client may mean either, so a cumulative verdict must not cover what came between them.
    fn find(&mut self, id: &str, subscription: Option<&str>) -> (Option<u64>, Option<u64>) {
        let all = || self.held.iter().map(|(number, held)| (held.id.clone(), number)).collect();
        let found =
            self.by_id.get_or_insert_with(all).range((id.into(), 0)..=(id.into(), u64::MAX));
        let mut found = found
            .filter_map(|(_, number)| Some((*number, self.held.get(*number)?)))
            .filter(|(_, held)| {
                let its = || &self.subscriptions[&held.subscription].terms.name;
                held.can_be_answered() && subscription.is_none_or(|name| name == its())
            });
        let Some((oldest, first)) = found.next() else { return (None, None) };
        let newest = found.rfind(|(_, held)| held.subscription == first.subscription);
        (Some(oldest), newest.map(|(number, _)| number))
    }

    pub fn get(&self, number: u64) -> Option<&Held> {
        self.held.get(number)
    }

    /// Takes out a delivery that the client has answered.
    #[inline]
    pub fn settle(&mut self, number: u64) -> Option<Held> {
        let held = self.remove(number)?;
        if let Some(isolation) = self.isolation.as_mut().filter(|_| !held.is_auto) {
            isolation.note_answer();
        }
        if let Some(its) = self.subscriptions.get_mut(&held.subscription)
            && its.terms.mode == Mode::Individual
        {
            std::mem::take(&mut its.linked).into_iter().for_each(|lost| drop(self.remove(lost)));
        }
        Some(held)
    }

    pub fn lose(&mut self, number: u64) {
        let Some(held) = self.held.get_mut(number) else { return };
        (held.is_lost, held.lease) = (true, None);
        if let Some(its) = self.subscriptions.get_mut(&held.subscription) {
            its.linked.insert(number);
        }
    }

    /// Takes out those for which `how` has a settlement, oldest first.
    pub fn give_back<'a>(&mut self, how: impl Fn(&Held) -> Option<&'a Settlement>) -> Settlements {
        let chosen = self.held.iter().filter_map(|(number, held)| Some((number, how(held)?)));
        let mut settlements = std::mem::take(&mut self.unsent);
        for (number, how) in chosen.collect::<Vec<_>>() {
            if let Some(Held { source, lease: Some(lease), .. }) = self.remove(number) {
                settlements.add(0, &source, lease.receipt, how);
            }
        }
        settlements
    }

    #[inline]
    fn remove(&mut self, number: u64) -> Option<Held> {
        let mut held = self.held.remove(number)?;
        if let Some(by_id) = &mut self.by_id {
            by_id.remove(&(std::mem::take(&mut held.id), number));
        }
        if let Some(its) = self.subscriptions.get_mut(&held.subscription) {
            its.linked.remove(&number);
            its.freed += usize::from(held.has_place);
            self.changed.insert(held.subscription);
        }
        Some(held)
    }

    /// The extensions of those that are due, and of those that are halfway there, by number.
    pub fn renew(&mut self, now: Instant) -> Settlements {
        let mut calls = Settlements::default();
        self.give_back_suspects(&mut calls, now);
        for (number, held) in self.held.iter_mut() {
            if let Some(lease) = &held.lease
                && held.renewed_at + renewal_interval(lease) / 2 <= now
            {
                held.renewed_at = now;
                let how = Settlement::Extend(Some(lease.length.into()));
                calls.add(number, &held.source, lease.receipt.clone(), &how);
            }
        }
        self.next_renewal = self.held.iter().filter_map(|(_, held)| held.renewal()).min();
        calls
    }
}

impl Subscription {
    #[inline]
    fn write(
        &mut self,
        number: u64,
        held: &mut Held,
        parcel: Parcel,
        protocol: &dyn Protocol,
        output: &mut Output,
    ) {
        let (Subscribe { label, mode, .. }, start) = (&self.terms, output.end());
        output.frame(|out| protocol.deliver(label, *mode, number, &parcel, out));
        if *mode == Mode::Cumulative {
            self.linked.insert(number);
        }
        (held.span, held.id) = (start..output.end(), parcel.id);
    }
}

impl Held {
    pub fn can_be_answered(&self) -> bool {
        !self.is_auto && self.span != UNWRITTEN
    }

    fn renewal(&self) -> Option<Instant> {
        self.lease.as_ref().map(|lease| self.renewed_at + renewal_interval(lease))
    }
}

fn renewal_interval(lease: &Lease) -> Duration {
    LONGEST_RENEWAL_INTERVAL.min(lease.lasts / 3)
}
