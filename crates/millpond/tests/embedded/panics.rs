//! A panic in the application is no reason to stop the broker.

use futures_util::FutureExt;
use millpond::*;
use millpond_log::disk::UnreliableDisk;

use crate::{KIB, open};

/// Unwinding drops a receive that has leased a job, which releases the job under the engine's lock.
/// The engine must not take that for a panic of its own, and abandon the journal.
#[tokio::test]
async fn a_panic_that_drops_a_pending_receive_leaves_the_broker_working() {
    let broker = open(&UnreliableDisk::new(64 << 20), 1024 * KIB, Durability::Sync).await;
    // The receive has to be caught while it waits for the send's sync, which is a race.
    let mut rounds = 0..1000;
    let queue: String = loop {
        let round = rounds.next().expect("no receive ever had to wait");
        let broker = broker.clone();
        let queue = format!("jobs-{round}");
        let task = tokio::spawn(async move {
            broker.send(&queue, "job").now_or_never();
            let mut receive = Box::pin(broker.receive(&queue, Receive::new()));
            if receive.as_mut().now_or_never().is_none() {
                std::panic::panic_any(queue.clone());
            }
        });
        if let Err(panic) = task.await {
            break *panic.into_panic().downcast().unwrap();
        }
    };
    let jobs = broker.receive(&queue, Receive::new()).await.unwrap();
    assert_eq!((&*jobs[0].body, jobs[0].attempt), (&b"job"[..], 1));
    broker.close().await.unwrap();
}
