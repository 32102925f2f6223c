//! The server's threads.
//!
//! The runtime runs a directory's quick syncs itself, which saves two wake-ups for each. A *standby*
//! thread watches those, and keeps the tasks running through one that stalls.

use std::io;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

use millpond::QuickSyncs;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

/// How long the standby waits between two looks. It acts if both find the same sync.
const STALL_INTERVAL: Duration = Duration::from_millis(25);

/// Starts a runtime whose tasks run on threads of its own. `syncs` is given if callers wait for syncs.
///
/// In that case one core is left to the committer and the kernel. A sync that has to queue for a core
/// holds up everybody: on two cores this cuts the 99th percentile to a third.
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

/// A task runs the syncs, and so blocks one worker.
fn with_workers(workers: usize, syncs: Arc<QuickSyncs>) -> io::Result<Arc<Runtime>> {
    let runtime = Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let handle = runtime.handle().clone();
    // The other workers may all be asleep, with nobody watching the sockets and timers. A task from
    // outside wakes one, which then takes that on.
    let standby = Standby::start(move |_| drop(handle.spawn(async {})))?;
    runtime.spawn(async move {
        loop {
            let sync = syncs.next().await;
            standby.watch(|| sync.run()).send();
        }
    });
    Ok(Arc::new(runtime))
}

/// Such a runtime is run by whichever thread is in `block_on`. Its own thread leaves that for each sync,
/// so the standby can step in.
fn with_one_thread(syncs: Arc<QuickSyncs>) -> io::Result<Arc<Runtime>> {
    let runtime = Arc::new(Builder::new_current_thread().enable_all().build()?);
    let for_standby = runtime.clone();
    let for_thread = runtime.clone();
    let standby =
        Standby::start(move |starts_and_ends| _ = for_standby.block_on(starts_and_ends.changed()))?;
    thread::Builder::new().name("millpond-serve".into()).spawn(move || {
        let mut sync = for_thread.block_on(syncs.next());
        loop {
            let answers = standby.watch(|| sync.run());
            sync = for_thread.block_on(async {
                answers.send();
                syncs.next().await
            });
        }
    })?;
    Ok(runtime)
}

struct Standby {
    /// Counts the starts and the ends of syncs, so it is odd during one.
    starts_and_ends: watch::Sender<u64>,
    thread: Thread,
}

impl Standby {
    /// `step_in` is called during a stall, with a receiver that changes when the stall is over.
    fn start(step_in: impl Fn(&mut watch::Receiver<u64>) + Send + 'static) -> io::Result<Self> {
        let (starts_and_ends, mut seen) = watch::channel(0);
        let thread = thread::Builder::new().name("millpond-standby".into()).spawn(move || {
            loop {
                // An idle server does not wake it, and a busy one finds it asleep on its timer.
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

    fn watch<T>(&self, sync: impl FnOnce() -> T) -> T {
        self.starts_and_ends.send_modify(|starts_and_ends| *starts_and_ends += 1);
        self.thread.unpark();
        let result = sync();
        self.starts_and_ends.send_modify(|starts_and_ends| *starts_and_ends += 1);
        result
    }
}
