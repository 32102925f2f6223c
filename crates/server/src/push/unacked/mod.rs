//! A connection's subscriptions, and their unacked deliveries.
//!
//! Deliveries are numbered from 1. Each counts against its subscription's `prefetch`, which bounds
//! how many are kept here. A delivery that has lost its lease keeps counting until the client next
//! acks or nacks. Otherwise a worker that hangs would use up the attempts of one job after another.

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

use super::calls::Settlements;
use super::feed::FeedHandle;
use super::mailbox::{Admission, Mailbox};
use super::ring::Ring;
use super::source::{Lease, RELEASE, Source};
use super::transit::Transit;
use super::{Claim, Hub, Mode, OutgoingMessage, Output, Protocol, Subscribe, Unsubscribe};
use crate::limits::Reservation;
use suspects::{Isolation, RELEASE_WINDOW, must_be_alone};

const MOST_SUBSCRIPTIONS: usize = 1000;
/// The longest time between renewals of a lease. After a stall or a jump of its clock, a broker
/// briefly lets lapsed leases be renewed, and this is short enough to fall within that time.
const LONGEST_RENEWAL_INTERVAL: Duration = Duration::from_secs(3);
/// The `span` of a delivery that is held back from the output, because its job may crash workers
/// and has to run alone.
const UNWRITTEN: Range<u64> = u64::MAX..u64::MAX;

#[derive(Default)]
pub struct Unacked {
    /// Whether there has ever been a subscription. A connection that only sends skips all of this.
    has_subscribed: bool,
    mailbox: Arc<Mailbox>,
    subscriptions: BTreeMap<u64, Subscription>,
    /// The subscriptions that may have room for more messages, which their feeds have yet to be
    /// told.
    changed: BTreeSet<u64>,
    deliveries: Ring<UnackedDelivery>,
    /// An index of the deliveries by message id. It is built when a client first names one that
    /// way.
    by_id: Option<BTreeSet<(Box<str>, u64)>>,
    pub transit: Transit,
    /// The number of the last [`Mode::Auto`] delivery to arrive. While that is still in
    /// `deliveries`, automatic acks are waiting in the pipeline.
    last_arrived: u64,
    /// How many bytes of the output the socket has sent.
    pub sent: u64,
    /// The releases of messages that were still in the mailbox when their subscription closed.
    pending_releases: Settlements,
    /// Whether a nack of a consumer group's message is in progress. No more messages are asked for
    /// meanwhile, since they would overtake that message's redelivery.
    pub is_nacking_event: bool,
    /// Set while a suspect (a job that may crash workers) waits to run alone, or is running alone.
    isolation: Option<Isolation>,
    /// The unwritten suspects that could not run alone, which the next renewal releases.
    suspects_to_release: Vec<u64>,
    /// The earliest time at which a lease may need to be renewed, or a suspect released.
    pub next_renewal: Option<Instant>,
}

struct Subscription {
    request: Subscribe,
    source: Arc<Source>,
    /// The subscription's membership of its feed, or `None` once deliveries have stopped.
    feed_handle: Option<FeedHandle>,
    /// How many more messages the prefetch allows, beyond those already asked of the feed.
    freed: usize,
    /// The deliveries that an ack or nack of another one can remove too: all of them for
    /// [`Mode::Cumulative`], and those that have lost their leases for [`Mode::Individual`].
    linked: BTreeSet<u64>,
    /// Counts the subscription against the server's limit on waiting receivers.
    _receiver_slot: Reservation,
}

/// A message that was given to this connection and is not yet settled.
pub struct UnackedDelivery {
    pub subscription: u64,
    pub source: Arc<Source>,
    pub is_auto: bool,
    /// Whether a renewal has found that the lease is gone.
    pub is_lost: bool,
    pub lease: Option<Lease>,
    /// The byte positions of the delivery's frame in the connection's output.
    pub span: Range<u64>,
    pub id: Box<str>,
    /// Whether the delivery counts against its subscription's prefetch.
    uses_prefetch: bool,
    renewed_at: Instant,
}

/// Opening and closing subscriptions.
impl Unacked {
    pub fn check_room_for(&self, name: &str) -> Result<()> {
        if self.subscriptions.values().any(|subscription| subscription.request.name == name) {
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
        request: Subscribe,
        source: Arc<Source>,
        _receiver_slot: Reservation,
    ) {
        let feed_handle = FeedHandle::open(hub, source.clone(), &request, self.mailbox.clone());
        let number = feed_handle.number;
        let freed = request.prefetch;
        let linked = BTreeSet::new();
        let subscription = Subscription {
            request,
            source,
            feed_handle: Some(feed_handle),
            freed,
            linked,
            _receiver_slot,
        };
        self.has_subscribed = true;
        self.subscriptions.insert(number, subscription);
        self.changed.insert(number);
    }

    /// Closes a subscription. Returns its source, and the settlements of its unacked deliveries.
    pub fn unsubscribe(&mut self, which: &Unsubscribe) -> Result<(Arc<Source>, Settlements)> {
        let (Unsubscribe::Name(text)
        | Unsubscribe::AndDeleteGroup(text)
        | Unsubscribe::Destination(text)) = which;
        let found =
            self.subscriptions.iter().find(|(_, Subscription { request, .. })| match which {
                Unsubscribe::Destination(_) => request.destination == *text,
                _ => request.name == *text,
            });
        let Some((&number, _)) = found else {
            let text = quote(text);
            return Err(Error::invalid(format!(
                "this connection has no subscription {text}; name it as its SUBSCRIBE did"
            )));
        };
        self.leave_feed(number);
        let source = self.subscriptions.remove(&number).expect("it was just found").source;
        Ok((source, self.leave(|delivery| delivery.subscription == number)))
    }

    /// Removes the chosen deliveries when a client unsubscribes or disconnects cleanly, and returns
    /// their settlements. Most are released. A [`Mode::Auto`] delivery that the socket has sent is
    /// acked, since the client reads it before the answer. An unsent one stays until it arrives.
    pub fn leave(&mut self, is_chosen: impl Fn(&UnackedDelivery) -> bool) -> Settlements {
        let sent = self.sent;
        self.give_back(|delivery| match delivery.is_auto {
            _ if !is_chosen(delivery) => None,
            true => (delivery.span.end <= sent).then_some(&Settlement::ACK),
            false => Some(&RELEASE),
        })
    }

    pub fn stop_deliveries(&mut self) {
        let numbers: Vec<_> = self.subscriptions.keys().copied().collect();
        for number in numbers {
            self.leave_feed(number);
        }
    }

    fn leave_feed(&mut self, number: u64) {
        let subscription = self.subscriptions.get_mut(&number).expect("the caller found it");
        if let Some(feed_handle) = subscription.feed_handle.take() {
            self.pending_releases.wait_for(feed_handle.close());
        }
        for lease in self.mailbox.withdraw(number).into_iter().filter_map(|message| message.lease) {
            self.pending_releases.add(0, &subscription.source, lease.receipt, &RELEASE);
        }
    }
}

/// Writing, settling and renewing deliveries.
impl Unacked {
    /// Moves the messages that the feeds have posted into the output. Returns the latest time at
    /// which to call this again.
    pub fn deliver(
        &mut self,
        cx: &Context,
        protocol: &dyn Protocol,
        output: &mut Output,
        now: Instant,
    ) -> Option<Instant> {
        if !self.has_subscribed {
            return None;
        }
        let (posted, admission) = self.mailbox.take(cx);
        for (subscription, messages) in posted {
            let owner = self.subscriptions.get_mut(&subscription).expect("it is in its feed");
            let isolates = admission == Admission::Closed && owner.request.needs_acks();
            for mut message in messages {
                let number = self.deliveries.next_number();
                let mut delivery = UnackedDelivery {
                    subscription,
                    source: owner.source.clone(),
                    is_auto: owner.request.mode == Mode::Auto,
                    is_lost: false,
                    lease: message.lease.take(),
                    span: UNWRITTEN,
                    id: Box::default(),
                    uses_prefetch: true,
                    renewed_at: now,
                };
                self.next_renewal = self.next_renewal.into_iter().chain(delivery.renewal()).min();
                if isolates && message.is_suspect() && self.isolation.is_none() {
                    self.isolation = Some(Isolation::new(number, &delivery, message, now));
                } else if must_be_alone(&message) && owner.request.needs_acks() {
                    self.suspects_to_release.push(number);
                    self.next_renewal =
                        self.next_renewal.into_iter().chain([now + RELEASE_WINDOW]).min();
                } else {
                    owner.write(number, &mut delivery, message, protocol, output);
                    if let Some(by_id) = &mut self.by_id {
                        by_id.insert((delivery.id.clone(), number));
                    }
                }
                if delivery.is_auto {
                    self.transit.add(number, output.end(), delivery.lease.is_some());
                }
                self.deliveries.push(delivery);
            }
        }
        (admission != Admission::Open).then(|| self.isolate(admission, protocol, output, now))?
    }

    /// Asks the feeds for more, unless the output is backed up. Returns the deliveries of
    /// [`Mode::Auto`] that have arrived.
    pub fn note_written(&mut self, output: &Output) -> Vec<u64> {
        if !self.has_subscribed {
            return Vec::new();
        }
        let arrived = self.transit.take_arrived(output);
        self.last_arrived = arrived.last().copied().unwrap_or(self.last_arrived);
        // Sent deliveries free no prefetch while automatic acks are waiting, or those acks could
        // pile up without bound.
        while self.deliveries.get(self.last_arrived).is_none()
            && let Some(number) = self.transit.next_sent(output)
        {
            if let Some(delivery) = self.deliveries.get_mut(number)
                && let Some(owner) = self.subscriptions.get_mut(&delivery.subscription)
            {
                delivery.uses_prefetch = false;
                owner.freed += 1;
                self.changed.insert(delivery.subscription);
            }
        }
        if let Some(deferred) = self.mailbox.note_unwritten(output.len()) {
            self.changed.extend(deferred);
            while !self.is_nacking_event
                && let Some(number) = self.changed.pop_first()
            {
                if let Some(Subscription { feed_handle: Some(feed_handle), freed, request, .. }) =
                    self.subscriptions.get_mut(&number)
                    && !(self.isolation.is_some() && request.needs_acks())
                {
                    feed_handle.grant(std::mem::take(freed));
                }
            }
        }
        arrived
    }

    /// Appends to `numbers` the deliveries that `claim` covers, oldest first, except those already
    /// in `covered`. Returns false if the claim names nothing that the client could settle.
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
        let delivery = named
            .and_then(|number| self.deliveries.get(number))
            .filter(|delivery| delivery.can_be_settled());
        let (Some(number), Some(delivery)) = (named, delivery) else { return false };
        let owner = &self.subscriptions[&delivery.subscription];
        let start = numbers.len();
        if owner.request.mode == Mode::Cumulative {
            numbers
                .extend(owner.linked.range(..=number).rev().take_while(|it| !covered.contains(it)));
            numbers[start..].reverse();
        } else if !covered.contains(&number) {
            numbers.push(number);
        }
        numbers.extend(again.filter(|again| !covered.contains(again)));
        true
    }

    /// Returns the oldest delivery with this message id, and the newest if the same subscription
    /// has had the message again. The client may mean either, so a cumulative ack or nack must not
    /// cover what came between them.
    fn find(&mut self, id: &str, subscription: Option<&str>) -> (Option<u64>, Option<u64>) {
        let all = || {
            self.deliveries.iter().map(|(number, delivery)| (delivery.id.clone(), number)).collect()
        };
        let found =
            self.by_id.get_or_insert_with(all).range((id.into(), 0)..=(id.into(), u64::MAX));
        let mut found = found
            .filter_map(|(_, number)| Some((*number, self.deliveries.get(*number)?)))
            .filter(|(_, delivery)| {
                let owner = || &self.subscriptions[&delivery.subscription].request.name;
                delivery.can_be_settled() && subscription.is_none_or(|name| name == owner())
            });
        let Some((oldest, first)) = found.next() else { return (None, None) };
        let newest = found.rfind(|(_, delivery)| delivery.subscription == first.subscription);
        (Some(oldest), newest.map(|(number, _)| number))
    }

    pub fn get(&self, number: u64) -> Option<&UnackedDelivery> {
        self.deliveries.get(number)
    }

    /// Removes a delivery that is being acked or nacked. For [`Mode::Individual`], also removes the
    /// subscription's deliveries that have lost their leases.
    #[inline]
    pub fn settle(&mut self, number: u64) -> Option<UnackedDelivery> {
        let delivery = self.remove(number)?;
        if let Some(isolation) = self.isolation.as_mut().filter(|_| !delivery.is_auto) {
            isolation.note_settlement();
        }
        if let Some(owner) = self.subscriptions.get_mut(&delivery.subscription)
            && owner.request.mode == Mode::Individual
            && !owner.linked.is_empty()
        {
            for lost in std::mem::take(&mut owner.linked) {
                self.remove(lost);
            }
        }
        Some(delivery)
    }

    /// Records that a delivery's lease is gone. The delivery still counts against the prefetch.
    pub fn lose(&mut self, number: u64) {
        let Some(delivery) = self.deliveries.get_mut(number) else { return };
        delivery.is_lost = true;
        delivery.lease = None;
        if let Some(owner) = self.subscriptions.get_mut(&delivery.subscription) {
            owner.linked.insert(number);
        }
    }

    /// Removes the deliveries for which `how` returns a settlement, oldest first. Returns those
    /// settlements, along with any pending releases.
    pub fn give_back<'a>(
        &mut self,
        how: impl Fn(&UnackedDelivery) -> Option<&'a Settlement>,
    ) -> Settlements {
        let chosen =
            self.deliveries.iter().filter_map(|(number, delivery)| Some((number, how(delivery)?)));
        let mut settlements = std::mem::take(&mut self.pending_releases);
        for (number, how) in chosen.collect::<Vec<_>>() {
            if let Some(UnackedDelivery { source, lease: Some(lease), .. }) = self.remove(number) {
                settlements.add(0, &source, lease.receipt, how);
            }
        }
        settlements
    }

    #[inline]
    fn remove(&mut self, number: u64) -> Option<UnackedDelivery> {
        let mut delivery = self.deliveries.remove(number)?;
        if let Some(by_id) = &mut self.by_id {
            let entry = (delivery.id, number);
            by_id.remove(&entry);
            delivery.id = entry.0;
        }
        if let Some(owner) = self.subscriptions.get_mut(&delivery.subscription) {
            owner.linked.remove(&number);
            owner.freed += usize::from(delivery.uses_prefetch);
            self.changed.insert(delivery.subscription);
        }
        Some(delivery)
    }

    /// Returns extensions for the leases that are at least halfway to their next renewal, and
    /// releases for the suspects that cannot wait. Each is tagged with its delivery's number.
    pub fn renew(&mut self, now: Instant) -> Settlements {
        let mut calls = Settlements::default();
        self.give_back_suspects(&mut calls, now);
        for (number, delivery) in self.deliveries.iter_mut() {
            if let Some(lease) = &delivery.lease
                && delivery.renewed_at + renewal_interval(lease) / 2 <= now
            {
                delivery.renewed_at = now;
                let how = Settlement::Extend(Some(lease.length.into()), None);
                calls.add(number, &delivery.source, lease.receipt.clone(), &how);
            }
        }
        self.next_renewal =
            self.deliveries.iter().filter_map(|(_, delivery)| delivery.renewal()).min();
        calls
    }
}

impl Subscription {
    #[inline]
    fn write(
        &mut self,
        number: u64,
        delivery: &mut UnackedDelivery,
        message: OutgoingMessage,
        protocol: &dyn Protocol,
        output: &mut Output,
    ) {
        let Subscribe { label, mode, .. } = &self.request;
        let start = output.end();
        output.frame(|out| protocol.deliver(label, *mode, number, &message, out));
        if *mode == Mode::Cumulative {
            self.linked.insert(number);
        }
        delivery.span = start..output.end();
        delivery.id = message.id;
    }
}

impl UnackedDelivery {
    pub fn can_be_settled(&self) -> bool {
        !self.is_auto && self.span != UNWRITTEN
    }

    /// Returns when the lease is next due for renewal, if there is a lease.
    fn renewal(&self) -> Option<Instant> {
        self.lease.as_ref().map(|lease| self.renewed_at + renewal_interval(lease))
    }
}

fn renewal_interval(lease: &Lease) -> Duration {
    LONGEST_RENEWAL_INTERVAL.min(lease.lasts / 3)
}
