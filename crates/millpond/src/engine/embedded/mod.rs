//! The embedded engine, which keeps queues in a directory: the state machine of `millpond-machine`
//! behind one lock, over one journal.
//!
//! A call runs on its caller's task: it takes the lock, lets the machine append its records, and
//! then waits, without the lock, for the committer's next sync. Four threads do the rest, and each
//! sleeps while it has nothing to do: the committer, the timer, the compactor and the topics'
//! maintenance thread.
//!
//! Memory mode is this engine on a disk made of memory.

mod bodies;
mod bundles;
mod calls;
mod catalog;
pub mod check;
mod committer;
mod compactor;
mod dead_letters;
mod directory;
mod fair_mutex;
mod inspect;
mod journal;
mod local;
mod pace;
mod queues;
mod quick;
mod receive;
mod recent;
mod replay;
mod shared;
mod sweeps;
mod timer;
mod topics;
mod transfer;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use millpond_core::Policy;
use millpond_core::backlogs::FutureBacklogs;
use millpond_log::disk::{Disk, Lock};
use parking_lot::Mutex;

use super::{blocking, closed};
use crate::engine::stage;
use crate::{Durability, Error, ErrorCode, Result};
pub use quick::QuickSyncs;
use shared::Shared;
use topics::Topics;

pub struct Config {
    pub disk: Arc<dyn Disk>,
    pub dir: PathBuf,
    pub durability: Durability,
    pub quick_syncs: Option<Arc<QuickSyncs>>,
    pub is_server: bool,
    pub segment_bytes: usize,
    pub clock: stage::Clock,
    pub policy: Policy,
}

/// One round of a background thread's work, which the simulation runs in place of the thread.
#[cfg(feature = "simulation")]
type ThreadStep = dyn FnMut(&Shared, &millpond_log::raw::Store);

pub struct Embedded(Arc<Running>);

struct Running {
    shared: Arc<Shared>,
    /// The background threads. The mutex stays locked through a close, so that a second close waits
    /// for the first.
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// The lock on the data directory.
    lock: Mutex<Option<Lock>>,
    max_message_bytes: usize,
    future_backlogs: Mutex<FutureBacklogs>,
}

impl Embedded {
    /// Opens the directory and starts the background threads. It blocks while it replays the
    /// journal.
    pub fn open(config: Config) -> Result<Self> {
        let (lock, mut machine, mut journal) = directory::open(&config)?;
        let place = (config.disk.clone(), &*config.dir, config.durability);
        let topics = Topics::open(place, &mut machine, &mut journal, config.clock.now())?;
        let store = journal.store().clone();
        // The next segments are made here, or the first send would wait for them. The compactor
        // reports any failure.
        let _ = store.prepare(journal.room_to_prepare());
        if config.is_server {
            machine.note_outage(config.clock.now());
        }
        let shared = Arc::new(Shared::new(machine, journal, topics, &config));
        if let Some(quick_syncs) = &config.quick_syncs {
            quick_syncs.attach(&shared, &store);
        }
        let running = Running {
            shared: shared.clone(),
            threads: Mutex::default(),
            lock: Some(lock).into(),
            max_message_bytes: config.policy.max_message_bytes(),
            future_backlogs: Mutex::default(),
        };
        #[cfg(feature = "simulation")]
        if let Some(director) = super::simulation::director() {
            let add_thread = |mut step: Box<ThreadStep>| {
                let shared = shared.clone();
                let store = store.clone();
                director.add_thread(Box::new(move || step(&shared, &store)));
            };
            let mut synced = store.synced().segment();
            add_thread(Box::new(|shared, store| shared.committer.step(store, || shared.commit())));
            add_thread(Box::new(|shared, _| timer::step(shared)));
            add_thread(Box::new(|shared, _| topics::maintenance::step(shared)));
            add_thread(Box::new(move |shared, store| compactor::step(shared, store, &mut synced)));
            return Ok(Self(Arc::new(running)));
        }
        let spawn = |name: &str, work: Box<dyn FnOnce(&Shared) + Send>| {
            let shared = shared.clone();
            let builder = std::thread::Builder::new();
            let thread = builder.name(format!("millpond-{name}")).spawn(move || work(&shared));
            thread.map(|thread| running.threads.lock().push(thread)).map_err(no_thread)
        };
        let for_compactor = store.clone();
        spawn("commit", Box::new(move |shared| shared.committer.run(&store, || shared.commit())))?;
        spawn("timer", Box::new(timer::run))?;
        spawn("topics", Box::new(topics::maintenance::run))?;
        spawn("compact", Box::new(move |shared| compactor::run(shared, &for_compactor)))?;
        Ok(Self(Arc::new(running)))
    }
}

impl Running {
    fn close(&self) -> Result<()> {
        let mut threads = self.threads.lock();
        let _no_topic_is_half_made = self.shared.topics.changing.lock();
        let Some((store, topic_logs)) = self.shared.stop() else { return Ok(()) };
        for thread in threads.drain(..) {
            // A thread that panicked has already printed its message, so the error is ignored.
            let _ = thread.join();
        }
        let journal = store.sync().and_then(|_| store.checkpoint()).map_err(storage_error);
        let closed = topic_logs.values().map(|log| log.close()).fold(journal, Result::and);
        *self.lock.lock() = None;
        closed
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::error!("the journal did not close cleanly: {error}");
        }
    }
}

fn no_thread(error: std::io::Error) -> Error {
    Error::new(ErrorCode::Unavailable, format!("cannot start a thread: {error}"))
}

fn storage_error(error: millpond_log::Error) -> Error {
    let code = match error {
        millpond_log::Error::Full { .. } => ErrorCode::DiskFull,
        millpond_log::Error::Locked { .. } => ErrorCode::Locked,
        millpond_log::Error::TooLarge { .. } => ErrorCode::TooLarge,
        _ => ErrorCode::Storage,
    };
    Error::new(code, error.to_string())
}
