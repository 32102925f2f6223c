//! A *feed* is the task that fetches one source's messages and deals them to its subscribers in
//! turn. Each subscriber grants it *credit*: the number of messages that it has room for.
//!
//! So a batch is shared out evenly, and many subscribers cost the broker one waiting call. A feed
//! never waits for a connection, but passes over one that has no room.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::calls::{Departure, Retry, Settlements};
use super::mailbox::{Admission, BACKED_UP_BYTES, Mailbox, OVERFULL_BYTES};
use super::source::{RELEASE, ReadState, Source};
use super::{Hub, OutgoingMessage, Subscribe};

const MOST_FETCHED: usize = 1024;
/// The most messages that one subscriber is dealt before the next has its turn.
const LONGEST_TURN: usize = 64;
/// The size that a fetch aims for, estimated from the largest message of the previous fetch.
const FETCH_BYTES: usize = 1 << 20;
const RETRY_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Feeds(Mutex<Registry>);

#[derive(Default)]
struct Registry {
    shared: HashMap<(String, Option<String>), Arc<Feed>>,
    last_number: u64,
}

struct Feed {
    source: Arc<Source>,
    subscribers: Mutex<Subscribers>,
    /// Notified when the total credit rises from zero, or a subscriber leaves.
    changed: Notify,
}

#[derive(Default)]
struct Subscribers {
    all: HashMap<u64, Subscriber>,
    /// The numbers of the subscribers that have credit.
    with_credit: BTreeSet<u64>,
    /// The sum of all subscribers' credit.
    credit: usize,
    last_served: u64,
    /// One sender for each subscriber that has left during the current round of fetching and
    /// dealing. Dropping it ends that subscriber's [`Departure`].
    departures: Vec<oneshot::Sender<()>>,
}

struct Subscriber {
    mailbox: Arc<Mailbox>,
    prefetch: usize,
    needs_acks: bool,
    /// How many more messages the subscriber can take.
    credit: usize,
    /// Credit that may not be used until the next `grant`, because the connection had too much to
    /// write or its mailbox was closed.
    parked: usize,
}

/// A subscription's membership of a feed. Once this is dropped, the feed posts nothing more to it.
pub struct FeedHandle {
    hub: Arc<Hub>,
    feed: Arc<Feed>,
    pub number: u64,
}

impl FeedHandle {
    /// Joins the source's feed, and starts the feed if need be. The subscriber has no credit yet.
    pub fn open(
        hub: &Arc<Hub>,
        source: Arc<Source>,
        request: &Subscribe,
        mailbox: Arc<Mailbox>,
    ) -> Self {
        let mut registry = hub.feeds.0.lock();
        registry.last_number += 1;
        let number = registry.last_number;
        let name = source.shared_name();
        let new =
            || Arc::new(Feed { source, subscribers: Mutex::default(), changed: Notify::new() });
        let feed = match name {
            Some(name) => registry.shared.entry(name).or_insert_with(new).clone(),
            None => new(),
        };
        let mut subscribers = feed.subscribers.lock();
        if subscribers.all.is_empty() {
            hub.tasks.spawn(feed.clone().run(hub.clone()));
        }
        let prefetch = request.prefetch;
        let needs_acks = request.needs_acks();
        subscribers
            .all
            .insert(number, Subscriber { mailbox, prefetch, needs_acks, credit: 0, parked: 0 });
        drop(subscribers);
        Self { hub: hub.clone(), feed, number }
    }

    /// Lets the feed send this subscriber `more` further messages, and restores any credit that was
    /// suspended while the connection could accept none.
    pub fn grant(&self, more: usize) {
        let Subscribers { all, with_credit, credit, .. } = &mut *self.feed.subscribers.lock();
        let subscriber = all.get_mut(&self.number).expect("a handle has a subscriber");
        let more = more + std::mem::take(&mut subscriber.parked);
        if more > 0 {
            if *credit == 0 {
                self.feed.changed.notify_one();
            }
            subscriber.credit += more;
            *credit += more;
            with_credit.insert(self.number);
        }
    }

    /// Leaves the feed. The result tells when the feed has nothing left for this subscriber.
    pub fn close(self) -> Departure {
        let (end, departure) = oneshot::channel();
        // The credit is suspended and the departure is added under one lock, so that no fetch after
        // the departure ends counts this subscriber's credit.
        let mut subscribers = self.feed.subscribers.lock();
        subscribers.park(self.number);
        subscribers.departures.push(end);
        Departure(departure)
    }
}

impl Drop for FeedHandle {
    fn drop(&mut self) {
        let mut registry = self.hub.feeds.0.lock();
        let mut subscribers = self.feed.subscribers.lock();
        subscribers.park(self.number);
        subscribers.all.remove(&self.number);
        if subscribers.all.is_empty()
            && let Some(name) = self.feed.source.shared_name()
        {
            registry.shared.remove(&name);
        }
        self.feed.changed.notify_one();
    }
}

impl Feed {
    /// Fetches and deals messages, one round at a time, until the last subscriber has left.
    async fn run(self: Arc<Self>, hub: Arc<Hub>) {
        let mut batch = 1;
        let mut read_state = ReadState::default();
        let mut was_failing = false;
        let mut pace = Pace { since: Instant::now(), dealt: 0, turn: 1 };
        while let Some(credit) = self.begin_round() {
            if credit == 0 {
                self.changed.notified().await;
                continue;
            }
            let most = credit.min(batch);
            let stop = self.subscriber_leaves(most);
            let fetched = self.source.fetch(&hub.broker, most, &mut read_state, stop).await;
            let is_first_failure = !std::mem::replace(&mut was_failing, fetched.is_err());
            match fetched {
                Ok(messages) => {
                    if let Some(largest) = messages.iter().map(OutgoingMessage::bytes).max() {
                        batch = (FETCH_BYTES / largest.max(1)).clamp(1, MOST_FETCHED);
                    }
                    let turn = pace.turn(messages.len());
                    let unwanted = self.subscribers.lock().deal(messages, turn);
                    let mut releases = Settlements::default();
                    for lease in self.source.put_back(unwanted, &mut read_state) {
                        releases.add(0, &self.source, lease.receipt, &RELEASE);
                    }
                    if releases.calls() > 0 {
                        // If releasing them fails, their leases lapse.
                        drop(releases.run_unconfirmed(&hub, Retry::Never).await);
                    }
                    tokio::task::yield_now().await;
                }
                Err(error) => {
                    if is_first_failure {
                        tracing::warn!("subscribers get nothing for now: {error}");
                    }
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
        }
    }

    /// Returns the total credit, or `None` if there are no subscribers. Also wakes whoever waits on
    /// a `Departure`, since the feed holds no messages between fetches.
    fn begin_round(&self) -> Option<usize> {
        let mut subscribers = self.subscribers.lock();
        subscribers.departures.clear();
        (!subscribers.all.is_empty()).then_some(subscribers.credit)
    }

    /// Completes when the current fetch should stop: a subscriber has left, or the rest have room
    /// for fewer than the `counted_on` messages that it asked for.
    async fn subscriber_leaves(&self, counted_on: usize) {
        let all_stay = |subscribers: &Subscribers| {
            subscribers.departures.is_empty() && subscribers.credit >= counted_on
        };
        while all_stay(&self.subscribers.lock()) {
            self.changed.notified().await;
        }
    }
}

impl Subscribers {
    /// Deals messages to the subscribers in rotation, up to `turn` at a time. Returns the messages
    /// that none of them can take.
    fn deal(&mut self, messages: Vec<OutgoingMessage>, turn: usize) -> Vec<OutgoingMessage> {
        if messages.first().is_some_and(OutgoingMessage::is_suspect) {
            self.turn_to_least_busy();
        }
        let mut messages = messages.into_iter();
        let mut shares = BTreeMap::<u64, Vec<_>>::new();
        while let Some(number) = self.next_in_turn().filter(|_| messages.len() > 0) {
            self.last_served = number;
            let subscriber = self.all.get_mut(&number).expect("a subscriber with credit is there");
            if !shares.contains_key(&number)
                && subscriber.mailbox.defer_if_full(number, OVERFULL_BYTES)
            {
                self.park(number);
                continue;
            }
            let count = turn.min(subscriber.credit).min(messages.len());
            shares.entry(number).or_default().extend(messages.by_ref().take(count));
            subscriber.credit -= count;
            self.credit -= count;
            if subscriber.credit == 0 {
                self.with_credit.remove(&number);
            }
        }
        let mut unwanted = Vec::new();
        for (number, share) in shares {
            let Subscriber { mailbox, needs_acks, parked, .. } =
                self.all.get_mut(&number).expect("a subscriber with credit is there");
            let refused = mailbox.post(number, share, *needs_acks);
            *parked += refused.len();
            unwanted.extend(refused);
            if (*needs_acks && mailbox.admission() == Admission::Closed)
                || mailbox.defer_if_full(number, BACKED_UP_BYTES)
            {
                self.park(number);
            }
        }
        unwanted.extend(messages);
        unwanted
    }

    /// Makes the subscriber with the fewest unacked messages next in turn. This is for a suspect (a
    /// job that may crash workers), which has to wait until its subscriber has settled all else.
    fn turn_to_least_busy(&mut self) {
        let in_turn = self
            .with_credit
            .range(self.last_served + 1..)
            .chain(self.with_credit.range(..=self.last_served));
        let unacked_count =
            |subscriber: &Subscriber| subscriber.prefetch.saturating_sub(subscriber.credit);
        if let Some(number) = in_turn.min_by_key(|number| unacked_count(&self.all[*number])) {
            self.last_served = number - 1;
        }
    }

    fn next_in_turn(&self) -> Option<u64> {
        self.with_credit.range(self.last_served + 1..).next().or(self.with_credit.first()).copied()
    }

    /// Sets a subscriber's credit aside until its next grant, so that it is dealt nothing.
    fn park(&mut self, number: u64) {
        let subscriber = self.all.get_mut(&number).expect("a handle has a subscriber");
        self.credit -= subscriber.credit;
        subscriber.parked += std::mem::take(&mut subscriber.credit);
        self.with_credit.remove(&number);
    }
}

/// Chooses how many messages a subscriber is dealt in one turn. That is one, unless messages flow
/// fast: then several save both sides system calls, and none waits long behind the others.
struct Pace {
    since: Instant,
    dealt: usize,
    turn: usize,
}

impl Pace {
    const WINDOW: Duration = Duration::from_millis(10);

    /// Counts `dealing` more messages, and returns the size of a turn: the number of messages that
    /// were dealt per millisecond in the last window.
    fn turn(&mut self, dealing: usize) -> usize {
        let elapsed = self.since.elapsed();
        if elapsed >= Self::WINDOW {
            self.turn = (self.dealt / elapsed.as_millis() as usize).clamp(1, LONGEST_TURN);
            self.since = Instant::now();
            self.dealt = 0;
        }
        self.dealt += dealing;
        self.turn
    }
}
