//! One task for each source fetches its messages, and deals them to its subscribers in turn.
//!
//! So a batch is shared out evenly, many subscribers cost the broker one waiting call, and a feed
//! never waits for a connection: one that has no room is passed over.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use millpond_core::Settlement;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::mailbox::Mailbox;
use super::source::Source;
use super::{Hub, Parcel};

const MOST_FETCHED: usize = 1024;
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
}

struct Taker {
    mailbox: Arc<Mailbox>,
    /// How many more parcels it takes.
    credit: usize,
    /// Credit that was set aside because its mailbox was full, until its next grant.
    parked: usize,
}

/// A subscription's place in a feed. Nothing is posted for it once this is dropped.
pub struct Outlet {
    hub: Arc<Hub>,
    feed: Arc<Feed>,
    pub number: u64,
}

impl Outlet {
    /// It starts with no credit.
    pub fn open(hub: &Arc<Hub>, source: Arc<Source>, mailbox: Arc<Mailbox>) -> Self {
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
        takers.all.insert(number, Taker { mailbox, credit: 0, parked: 0 });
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
        let (mut batch, mut skipped, mut was_failing) = (1, 0, false);
        while let Some(credit) = self.credit() {
            if credit == 0 {
                self.changed.notified().await;
                continue;
            }
            let most = credit.min(batch);
            let fetched = tokio::select! {
                biased;
                () = self.credit_falls_below(most) => continue,
                fetched = self.source.fetch(&hub.broker, most, &mut skipped) => fetched,
            };
            let is_first_failure = !std::mem::replace(&mut was_failing, fetched.is_err());
            match fetched {
                Ok(parcels) => {
                    if let Some(largest) = parcels.iter().map(Parcel::bytes).max() {
                        batch = (FETCH_BYTES / largest.max(1)).clamp(1, MOST_FETCHED);
                    }
                    let unwanted = self.takers.lock().deal(parcels);
                    self.release(&hub, unwanted).await;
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

    /// `None` if there are no takers.
    fn credit(&self) -> Option<usize> {
        let takers = self.takers.lock();
        (!takers.all.is_empty()).then_some(takers.credit)
    }

    async fn credit_falls_below(&self, wanted: usize) {
        while self.credit() >= Some(wanted) {
            self.changed.notified().await;
        }
    }

    /// Their takers left just now. If this fails, the leases lapse.
    async fn release(&self, hub: &Hub, parcels: Vec<Parcel>) {
        let receipts: Vec<_> =
            parcels.into_iter().filter_map(|parcel| Some(parcel.lease?.receipt)).collect();
        if !receipts.is_empty() {
            let release = Settlement::Release(Duration::ZERO);
            let _ = self.source.settle(&hub.broker, receipts, release).await;
        }
    }
}

impl Takers {
    /// Returns what nobody has credit for.
    fn deal(&mut self, parcels: Vec<Parcel>) -> Vec<Parcel> {
        let (mut parcels, mut served) = (parcels.into_iter(), Vec::new());
        while let Some(number) = self.next_in_turn()
            && let Some(parcel) = parcels.next()
        {
            let taker = self.all.get_mut(&number).expect("a willing taker is there");
            taker.mailbox.post(number, parcel);
            (taker.credit, self.credit) = (taker.credit - 1, self.credit - 1);
            if taker.credit == 0 {
                self.willing.remove(&number);
            }
            self.last_served = number;
            served.push(number);
        }
        served.sort_unstable();
        served.dedup();
        // Only after a post, since that is what makes its connection grant again.
        for number in served {
            if self.all[&number].mailbox.is_full() {
                self.park(number);
            }
        }
        parcels.collect()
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
