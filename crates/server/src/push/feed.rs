//! One task for each source fetches its messages, and deals them to its subscribers in turn.
//!
//! So a batch is shared out evenly, many subscribers cost the broker one waiting call, and a feed
//! never waits for a connection: one that has no room is passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::mailbox::{BACKED_UP_BYTES, Door, Mailbox, OVERFULL_BYTES};
use super::source::{Reading, Source};
use super::{Hub, Parcel, Subscribe};

const MOST_FETCHED: usize = 256;
const LONGEST_TURN: usize = 64;
/// What a fetch aims for, going by the sizes of the last.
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
    takers: Mutex<Takers>,
    /// The credit has risen from nothing, or a taker has left.
    changed: Notify,
}

#[derive(Default)]
struct Takers {
    all: HashMap<u64, Taker>,
    /// Those with credit, and its sum.
    willing: BTreeSet<u64>,
    credit: usize,
    last_served: u64,
    /// One for each taker that has left during this round. Dropping it ends that one's departure.
    departures: Vec<oneshot::Sender<()>>,
}

struct Taker {
    mailbox: Arc<Mailbox>,
    prefetch: usize,
    needs_answers: bool,
    /// How many more parcels it takes.
    credit: usize,
    /// Credit that was set aside because its mailbox was full or closed, until its next grant.
    parked: usize,
}

/// A subscription's place in a feed. Nothing is posted for it once this is dropped.
pub struct Outlet {
    hub: Arc<Hub>,
    feed: Arc<Feed>,
    pub number: u64,
}

/// Lasts until the feed has dealt out or put back all that it fetched for a closed outlet.
pub struct Departure(oneshot::Receiver<()>);

impl Departure {
    pub async fn over(self) {
        let _ = self.0.await;
    }
}

impl Outlet {
    /// It starts with no credit.
    pub fn open(
        hub: &Arc<Hub>,
        source: Arc<Source>,
        terms: &Subscribe,
        mailbox: Arc<Mailbox>,
    ) -> Self {
        let mut registry = hub.feeds.0.lock();
        registry.last_number += 1;
        let (number, name) = (registry.last_number, source.shared_name());
        let new = || Arc::new(Feed { source, takers: Mutex::default(), changed: Notify::new() });
        let feed = match name {
            Some(name) => registry.shared.entry(name).or_insert_with(new).clone(),
            None => new(),
        };
        let mut takers = feed.takers.lock();
        if takers.all.is_empty() {
            hub.tasks.spawn(feed.clone().run(hub.clone()));
        }
        let (prefetch, needs_answers) = (terms.prefetch, terms.needs_answers());
        takers.all.insert(number, Taker { mailbox, prefetch, needs_answers, credit: 0, parked: 0 });
        drop(takers);
        Self { hub: hub.clone(), feed, number }
    }

    /// Asks for `more` parcels, and for those that a full mailbox has put off.
    pub fn grant(&self, more: usize) {
        let Takers { all, willing, credit, .. } = &mut *self.feed.takers.lock();
        let taker = all.get_mut(&self.number).expect("an outlet has a taker");
        let more = more + std::mem::take(&mut taker.parked);
        if more > 0 {
            if *credit == 0 {
                self.feed.changed.notify_one();
            }
            (taker.credit, *credit) = (taker.credit + more, *credit + more);
            willing.insert(self.number);
        }
    }

    pub fn close(self) -> Departure {
        let (end, departure) = oneshot::channel();
        // Both happen under one lock, so that no later round counts this outlet's credit.
        let mut takers = self.feed.takers.lock();
        takers.park(self.number);
        takers.departures.push(end);
        Departure(departure)
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        let (mut registry, mut takers) = (self.hub.feeds.0.lock(), self.feed.takers.lock());
        takers.park(self.number);
        takers.all.remove(&self.number);
        if takers.all.is_empty() {
            self.feed.source.shared_name().map(|name| registry.shared.remove(&name));
        }
        self.feed.changed.notify_one();
    }
}

impl Feed {
    /// Ends when its last taker has left.
    async fn run(self: Arc<Self>, hub: Arc<Hub>) {
        let (mut batch, mut reading, mut was_failing) = (1, Reading::default(), false);
        let mut pace = Pace { since: Instant::now(), dealt: 0, turn: 1 };
        while let Some(credit) = self.begin_round() {
            if credit == 0 {
                self.changed.notified().await;
                continue;
            }
            let most = credit.min(batch);
            let stop = self.taker_leaves(most);
            let fetched = self.source.fetch(&hub.broker, most, &mut reading, stop).await;
            let is_first_failure = !std::mem::replace(&mut was_failing, fetched.is_err());
            match fetched {
                Ok(parcels) => {
                    if let Some(largest) = parcels.iter().map(Parcel::bytes).max() {
                        batch = (FETCH_BYTES / largest.max(1)).clamp(1, MOST_FETCHED);
                    }
                    let turn = pace.turn(parcels.len());
                    let unwanted = self.takers.lock().deal(parcels, turn);
                    self.source.put_back(&hub.broker, unwanted, &mut reading).await;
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

    /// The feed holds no message between rounds, so this ends the departures. Returns the credit, or
    /// `None` if there are no takers.
    fn begin_round(&self) -> Option<usize> {
        let mut takers = self.takers.lock();
        takers.departures.clear();
        (!takers.all.is_empty()).then_some(takers.credit)
    }

    /// Ends when a departure waits for this round, or the credit that the round counts on is gone.
    async fn taker_leaves(&self, counted_on: usize) {
        let all_stay =
            |takers: &Takers| takers.departures.is_empty() && takers.credit >= counted_on;
        while all_stay(&self.takers.lock()) {
            self.changed.notified().await;
        }
    }
}

impl Takers {
    /// Gives each up to `turn` parcels at a time. Returns what nobody can take.
    fn deal(&mut self, parcels: Vec<Parcel>, turn: usize) -> Vec<Parcel> {
        if parcels.first().is_some_and(Parcel::is_suspect) {
            self.turn_to_least_busy();
        }
        let (mut parcels, mut shares) = (parcels.into_iter(), BTreeMap::<u64, Vec<_>>::new());
        while let Some(number) = self.next_in_turn().filter(|_| parcels.len() > 0) {
            self.last_served = number;
            let taker = self.all.get_mut(&number).expect("a willing taker is there");
            if !shares.contains_key(&number) && taker.mailbox.puts_off(number, OVERFULL_BYTES) {
                self.park(number);
                continue;
            }
            let count = turn.min(taker.credit).min(parcels.len());
            shares.entry(number).or_default().extend(parcels.by_ref().take(count));
            (taker.credit, self.credit) = (taker.credit - count, self.credit - count);
            if taker.credit == 0 {
                self.willing.remove(&number);
            }
        }
        let mut unwanted = Vec::new();
        for (number, share) in shares {
            let Taker { mailbox, needs_answers, parked, .. } =
                self.all.get_mut(&number).expect("a willing taker is there");
            let refused = mailbox.post(number, share, *needs_answers);
            *parked += refused.len();
            unwanted.extend(refused);
            if (*needs_answers && mailbox.door() == Door::Closed)
                || mailbox.puts_off(number, BACKED_UP_BYTES)
            {
                self.park(number);
            }
        }
        unwanted.extend(parcels);
        unwanted
    }

    /// A suspect waits until its subscriber has answered all else.
    fn turn_to_least_busy(&mut self) {
        let in_turn = self
            .willing
            .range(self.last_served + 1..)
            .chain(self.willing.range(..=self.last_served));
        let held = |taker: &Taker| taker.prefetch.saturating_sub(taker.credit);
        if let Some(number) = in_turn.min_by_key(|number| held(&self.all[*number])) {
            self.last_served = number - 1;
        }
    }

    fn next_in_turn(&self) -> Option<u64> {
        self.willing.range(self.last_served + 1..).next().or(self.willing.first()).copied()
    }

    fn park(&mut self, number: u64) {
        let taker = self.all.get_mut(&number).expect("an outlet has a taker");
        self.credit -= taker.credit;
        taker.parked += std::mem::take(&mut taker.credit);
        self.willing.remove(&number);
    }
}

/// A turn is one message, unless they are finished as fast as they come. Then several save both
/// sides system calls, and none waits long behind the others.
struct Pace {
    since: Instant,
    dealt: usize,
    turn: usize,
}

impl Pace {
    const WINDOW: Duration = Duration::from_millis(10);

    /// As many as were dealt in each millisecond of the last window.
    fn turn(&mut self, dealing: usize) -> usize {
        let elapsed = self.since.elapsed();
        if elapsed >= Self::WINDOW {
            self.turn = (self.dealt / elapsed.as_millis() as usize).clamp(1, LONGEST_TURN);
            (self.since, self.dealt) = (Instant::now(), 0);
        }
        self.dealt += dealing;
        self.turn
    }
}
