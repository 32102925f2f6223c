//! Starts the server's Tokio runtime.
//!
//! The runtime's own threads run a data directory's *quick syncs* (small, fast syncs of the
//! journal), which saves waking another thread and being woken by it. A sync that stalls would
//! block the runtime's tasks, so a *standby* thread watches for that and keeps them running.

use std::io;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

use millpond::internals::QuickSyncs;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

/// How long the standby thread waits between two checks. A sync that is running at both has
/// stalled.
const STALL_INTERVAL: Duration = Duration::from_millis(25);

/// Starts a runtime whose tasks run on threads of its own. `syncs` is given if clients are answered
/// only after a sync to disk. The runtime then begins each of those, and runs the quick ones itself.
///
/// With `syncs`, one core is left to the kernel and the committer thread, which writes the journal,
/// since a sync that has to wait for a core holds up every caller. On two cores this cuts the 99th
/// percentile of latency to a third.
pub fn start(syncs: Option<Arc<QuickSyncs>>) -> io::Result<Arc<Runtime>> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    match syncs {
        None => {
            Builder::new_multi_thread().worker_threads(cores).enable_all().build().map(Arc::new)
        }
        Some(syncs) if cores > 2 => with_workers(cores - 1, syncs),
        Some(syncs) => with_one_thread(syncs),
    }
}

/// Starts a multi-threaded runtime. One of its tasks runs the syncs, and so blocks one worker
/// thread during each.
fn with_workers(workers: usize, syncs: Arc<QuickSyncs>) -> io::Result<Arc<Runtime>> {
    let runtime = Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let handle = runtime.handle().clone();
    // During a stall the other workers may all be asleep, so that none polls the sockets and
    // timers. Spawning an empty task wakes one, which then does the polling.
    let standby = Standby::start(move |_| drop(handle.spawn(async {})))?;
    runtime.spawn(async move {
        loop {
            let sync = syncs.next().await;
            standby.watch(|| sync.run());
        }
    });
    Ok(Arc::new(runtime))
}

/// Starts a single-threaded runtime, which is driven by whichever thread is in `block_on`. Its own
/// thread leaves `block_on` for each sync, so the standby thread can take over in a stall.
fn with_one_thread(syncs: Arc<QuickSyncs>) -> io::Result<Arc<Runtime>> {
    let runtime = Arc::new(Builder::new_current_thread().enable_all().build()?);
    let for_standby = runtime.clone();
    let for_thread = runtime.clone();
    let standby =
        Standby::start(move |starts_and_ends| _ = for_standby.block_on(starts_and_ends.changed()))?;
    thread::Builder::new().name("millpond-serve".into()).spawn(move || {
        loop {
            let sync = for_thread.block_on(syncs.next());
            standby.watch(|| sync.run());
        }
    })?;
    Ok(runtime)
}

/// A handle to the thread that notices a stalled sync.
struct Standby {
    /// The number of starts and ends of syncs so far. It is odd while a sync runs.
    starts_and_ends: watch::Sender<u64>,
    thread: Thread,
}

impl Standby {
    /// Starts the standby thread. It calls `step_in` during a stall, with a receiver that changes
    /// when the stall is over.
    fn start(step_in: impl Fn(&mut watch::Receiver<u64>) + Send + 'static) -> io::Result<Self> {
        let (starts_and_ends, mut seen) = watch::channel(0);
        let thread = thread::Builder::new().name("millpond-standby".into()).spawn(move || {
            loop {
                // Each sync unparks this thread. That is cheap on a busy server, where the thread
                // is mostly in the sleep below, which an unpark does not interrupt.
                thread::park();
                let before = *seen.borrow_and_update();
                thread::sleep(STALL_INTERVAL);
                if before % 2 == 1 && *seen.borrow() == before {
                    step_in(&mut seen);
                }
            }
        })?;
        Ok(Self { starts_and_ends, thread: thread.thread().clone() })
    }

    /// Runs `sync` on the calling thread, while the standby thread watches for a stall.
    fn watch<T>(&self, sync: impl FnOnce() -> T) -> T {
        self.starts_and_ends.send_modify(|starts_and_ends| *starts_and_ends += 1);
        self.thread.unpark();
        let result = sync();
        self.starts_and_ends.send_modify(|starts_and_ends| *starts_and_ends += 1);
        result
    }
}
