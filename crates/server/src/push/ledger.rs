//! A connection's subscriptions, and the deliveries that it has not settled.
//!
//! Deliveries are numbered from 1. Each takes one of its subscription's `prefetch` until it leaves
//! the ledger, which bounds the ledger too.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Context;

use millpond::{Error, Result};
use millpond_core::check::{MAX_BATCH, quote, too_large};
use tokio::time::Instant;

use super::feed::Outlet;
use super::mailbox::Mailbox;
use super::source::{Lease, Source};
use super::{Claim, Hub, Mode, Output, Parcel, Protocol, Unsubscribe};

const MOST_SUBSCRIPTIONS: usize = 1000;
/// A lease is renewed after one part in this of its length.
const RENEWALS_PER_LEASE: u32 = 3;

#[derive(Default)]
pub struct Ledger {
    mailbox: Arc<Mailbox>,
    subscriptions: BTreeMap<u64, Subscription>,
    /// Those that may have room for more.
    changed: BTreeSet<u64>,
    held: BTreeMap<u64, Held>,
    last_number: u64,
    /// Message ids and numbers. It is made when a client first names a delivery by its id.
    by_id: Option<BTreeSet<(String, u64)>>,
    /// The numbers of [`Mode::Auto`] that are on their way out, and where each ends in the output.
    unwritten: VecDeque<(u64, u64)>,
    /// No lease is due for renewal before this.
    pub next_renewal: Option<Instant>,
}

pub struct Subscription {
    name: String,
    destination: String,
    mode: Mode,
    label: Vec<u8>,
    pub source: Arc<Source>,
    /// `None` once deliveries have stopped.
    outlet: Option<Outlet>,
    /// Room that its feed has not been told of.
    freed: usize,
    /// For [`Mode::Cumulative`]: what a later verdict covers, be it held or lost.
    unsettled: BTreeSet<u64>,
}

pub struct Held {
    pub subscription: u64,
    pub source: Arc<Source>,
    pub is_auto: bool,
    pub lease: Option<Lease>,
    /// Where it begins and ends in the connection's output.
    pub span: std::ops::Range<u64>,
    id: String,
    renewed_at: Instant,
}

impl Subscription {
    pub fn new(
        name: String,
        destination: String,
        mode: Mode,
        label: Vec<u8>,
        source: Source,
    ) -> Self {
        let (source, unsettled) = (source.into(), BTreeSet::new());
        Self { name, destination, mode, label, source, outlet: None, freed: 0, unsettled }
    }
}

impl Ledger {
    pub fn check_room_for(&self, name: &str) -> Result<()> {
        if self.find(|subscription| subscription.name == name).is_some() {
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

    pub fn subscribe(&mut self, hub: &Arc<Hub>, subscription: Subscription, prefetch: usize) {
        let outlet = Outlet::open(hub, subscription.source.clone(), self.mailbox.clone());
        let number = outlet.number;
        let subscription = Subscription { outlet: Some(outlet), freed: prefetch, ..subscription };
        self.subscriptions.insert(number, subscription);
        self.changed.insert(number);
    }

    /// Its deliveries stay in the ledger. Returns its number.
    pub fn unsubscribe(&mut self, which: &Unsubscribe) -> Result<(u64, Subscription)> {
        let (Unsubscribe::Name(text) | Unsubscribe::ForGood(text) | Unsubscribe::Destination(text)) =
            which;
        let number = self.find(|subscription| match which {
            Unsubscribe::Destination(_) => subscription.destination == *text,
            _ => subscription.name == *text,
        });
        let number = number.ok_or_else(|| {
            let text = quote(text);
            Error::invalid(format!(
                "this connection has no subscription {text}; name it as its SUBSCRIBE did"
            ))
        })?;
        self.close_outlet(number);
        Ok((number, self.subscriptions.remove(&number).expect("it was just found")))
    }

    pub fn stop_deliveries(&mut self) {
        let numbers: Vec<_> = self.subscriptions.keys().copied().collect();
        numbers.into_iter().for_each(|number| self.close_outlet(number));
    }

    /// What was posted and not yet taken is held, as something that never goes out.
    fn close_outlet(&mut self, subscription: u64) {
        self.subscriptions.entry(subscription).and_modify(|closing| closing.outlet = None);
        for parcel in self.mailbox.withdraw(subscription) {
            self.hold(subscription, parcel, u64::MAX..u64::MAX, false, Instant::now());
        }
    }

    fn find(&self, is_wanted: impl Fn(&Subscription) -> bool) -> Option<u64> {
        self.subscriptions.iter().find(|(_, each)| is_wanted(each)).map(|(number, _)| *number)
    }

    /// Moves what the feeds have posted into the output.
    pub fn deliver(
        &mut self,
        cx: &Context,
        protocol: &dyn Protocol,
        output: &mut Output,
        now: Instant,
    ) {
        for (from, parcel) in self.mailbox.take(cx) {
            let (number, start) = (self.last_number + 1, output.end());
            let subscription = self.subscriptions.get_mut(&from).expect("its outlet is open");
            let mode = subscription.mode;
            output.frame(|out| protocol.deliver(&subscription.label, mode, number, &parcel, out));
            match mode {
                Mode::Auto => self.unwritten.push_back((number, output.end())),
                Mode::Cumulative => _ = subscription.unsettled.insert(number),
                Mode::Individual => {}
            }
            self.hold(from, parcel, start..output.end(), mode == Mode::Auto, now);
            self.changed.insert(from);
        }
    }

    fn hold(
        &mut self,
        subscription: u64,
        Parcel { id, lease, .. }: Parcel,
        span: std::ops::Range<u64>,
        is_auto: bool,
        now: Instant,
    ) {
        self.last_number += 1;
        if let Some(by_id) = &mut self.by_id {
            by_id.insert((id.clone(), self.last_number));
        }
        let source = self.subscriptions[&subscription].source.clone();
        let held = Held { subscription, source, is_auto, lease, span, id, renewed_at: now };
        self.next_renewal = self.next_renewal.into_iter().chain(held.renewal()).min();
        self.held.insert(self.last_number, held);
    }

    /// Asks the feeds for more, unless the output is backed up. Returns the deliveries of
    /// [`Mode::Auto`] that have gone out.
    pub fn note_written(&mut self, output: &Output) -> Vec<u64> {
        self.mailbox.set_unwritten(output.len());
        if !self.changed.is_empty() && !self.mailbox.is_full() {
            while let Some(number) = self.changed.pop_first() {
                if let Some(Subscription { outlet: Some(outlet), freed, .. }) =
                    self.subscriptions.get_mut(&number)
                {
                    outlet.grant(std::mem::take(freed));
                }
            }
        }
        let count = self.unwritten.partition_point(|(_, end)| *end <= output.written());
        self.unwritten.drain(..count).map(|(number, _)| number).collect()
    }

    /// The numbers that `claim` covers, in order, but for those that are `covered` already. Some may
    /// no longer be held. `None` if it names nothing that the client could settle.
    pub fn resolve(&mut self, claim: &Claim, covered: &BTreeSet<u64>) -> Option<Vec<u64>> {
        let number = match claim {
            Claim::Written(numbers) => return Some(numbers.clone()),
            Claim::Number(number) => *number,
            Claim::Id { id, subscription } => self.number_of(id, subscription.as_deref())?,
        };
        let subscription = match self.held.get(&number) {
            Some(held) if held.is_auto || held.span.start == u64::MAX => return None,
            Some(held) => held.subscription,
            None => self.find(|subscription| subscription.unsettled.contains(&number))?,
        };
        let earlier =
            self.subscriptions.get(&subscription)?.unsettled.range(..number).rev().copied();
        let newest_first = std::iter::once(number).chain(earlier);
        let mut numbers: Vec<_> = newest_first.take_while(|it| !covered.contains(it)).collect();
        numbers.reverse();
        Some(numbers)
    }

    fn number_of(&mut self, id: &str, subscription: Option<&str>) -> Option<u64> {
        let all = || self.held.iter().map(|(number, held)| (held.id.clone(), *number)).collect();
        let found =
            self.by_id.get_or_insert_with(all).range((id.into(), 0)..=(id.into(), u64::MAX));
        found.map(|(_, number)| *number).find(|number| {
            let held = &self.held[number];
            let its = self.subscriptions.get(&held.subscription).map(|its| &*its.name);
            !held.is_auto && subscription.is_none_or(|name| Some(name) == its)
        })
    }

    pub fn get(&self, number: u64) -> Option<&Held> {
        self.held.get(&number)
    }

    /// Takes out the deliveries that one verdict covers, in order. Those that were lost are `None`.
    pub fn settle(&mut self, numbers: &[u64]) -> Vec<Option<Held>> {
        let taken: Vec<_> = numbers.iter().map(|number| self.remove(*number)).collect();
        let held_by = taken.iter().flatten().next().map(|held| held.subscription);
        let lost_by =
            || self.find(|each| numbers.last().is_some_and(|n| each.unsettled.contains(n)));
        if let Some(its) = held_by.or_else(lost_by).and_then(|its| self.subscriptions.get_mut(&its))
        {
            numbers.iter().for_each(|number| _ = its.unsettled.remove(number));
        }
        taken
    }

    /// Its lease is over, so its place is free. A cumulative verdict still finds that it was lost.
    pub fn lose(&mut self, number: u64) {
        let Some(held) = self.remove(number) else { return };
        if let Some(its) = self.subscriptions.get_mut(&held.subscription)
            && its.unsettled.len() > 2 * MAX_BATCH
        {
            its.unsettled.remove(&number);
        }
    }

    /// Takes out those that are `wanted`, oldest first.
    pub fn take(&mut self, is_wanted: impl Fn(&Held) -> bool) -> Vec<Held> {
        let numbers = self.held.iter().filter(|(_, held)| is_wanted(held));
        let numbers: Vec<_> = numbers.map(|(number, _)| *number).collect();
        numbers.into_iter().filter_map(|number| self.remove(number)).collect()
    }

    fn remove(&mut self, number: u64) -> Option<Held> {
        let mut held = self.held.remove(&number)?;
        if let Some(by_id) = &mut self.by_id {
            by_id.remove(&(std::mem::take(&mut held.id), number));
        }
        if let Some(subscription) = self.subscriptions.get_mut(&held.subscription) {
            subscription.freed += 1;
            self.changed.insert(held.subscription);
        }
        Some(held)
    }

    /// Counts as renewed those that are due, and with them those that are halfway there.
    pub fn renew(&mut self, now: Instant, mut extend: impl FnMut(u64, &Arc<Source>, &Lease)) {
        for (number, held) in &mut self.held {
            if let Some(lease) = &mut held.lease
                && held.renewed_at + lease.lasts / (2 * RENEWALS_PER_LEASE) <= now
            {
                held.renewed_at = now;
                if lease.lasts.is_zero() {
                    lease.lasts = lease.length;
                }
                extend(*number, &held.source, lease);
            }
        }
        self.next_renewal = self.held.values().filter_map(Held::renewal).min();
    }
}

impl Held {
    fn renewal(&self) -> Option<Instant> {
        self.lease.as_ref().map(|lease| self.renewed_at + lease.lasts / RENEWALS_PER_LEASE)
    }
}
