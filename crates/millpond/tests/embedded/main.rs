//! Tests of what only the embedded engine has to get right: power cuts, a full disk, damage and
//! compaction.

mod damage;
mod panics;
mod queues;
mod space;
mod topics;

use std::sync::Arc;
use std::time::{Duration, Instant};

use millpond::internals::*;
use millpond::*;
use millpond_log::disk::UnreliableDisk;

const KIB: usize = 1024;
const YEAR: Duration = Duration::from_hours(365 * 24);

async fn open(disk: &UnreliableDisk, segment_bytes: usize, durability: Durability) -> Broker {
    open_with(Options::new(), disk, segment_bytes, durability).await
}

async fn open_with(
    options: Options,
    disk: &UnreliableDisk,
    segment_bytes: usize,
    durability: Durability,
) -> Broker {
    let options = options.disk(Arc::new(disk.clone()), segment_bytes).durability(durability);
    let defaults = SettingsChange::new().backoff(Duration::ZERO, Duration::ZERO).lease(YEAR);
    options.defaults(defaults.max_attempts(Limit::Unlimited)).open("data").await.unwrap()
}

/// Waits for background work, which has no event to wait on.
async fn eventually(what: &str, mut check: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !check().await {
        assert!(start.elapsed() < Duration::from_secs(20), "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
