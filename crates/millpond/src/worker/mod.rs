//! Runs a handler on the jobs of one or more queues.

mod calls;
mod isolation;
mod job;
mod leases;
mod run;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use millpond_core::check;
use millpond_core::internal::*;
use serde::Serialize;

pub use job::{Job, JobError, JobErrorInternals, JobInternals, Lost};

use crate::{Broker, Error, Json, Limit, Receive, Result};

/// Receives a queue's jobs, and runs a handler on each, in a task of its own.
///
/// A job is acked if its handler returns `Ok`, and nacked with the error if it fails or panics. Its
/// lease is extended for as long as the handler runs, up to the queue's `timeout`. Receives, acks
/// and extensions are batched. While a server or a database is unreachable, the worker logs that
/// and keeps trying, and its jobs keep running. A job whose last lease lapsed with no ack or nack
/// runs alone, in case it is what crashes workers.
///
/// ```
/// use millpond::{Broker, Worker};
///
/// # #[tokio::main]
/// # async fn main() -> millpond::Result<()> {
/// # let broker = Broker::open("memory:").await?;
/// broker.send_batch("squares", ["2", "three"]).await?;
/// # broker.configure("squares", millpond::SettingsChange::new().max_attempts(1)).await?;
/// Worker::new(&broker, "squares").concurrency(8).until_empty().run(async |job| {
///     let number: u64 = job.json()?;
///     println!("{}", number * number);
///     Ok(())
/// }).await?;
/// assert!(broker.errors("squares").await?[0].error.contains("does not decode"));
/// # Ok(())
/// # }
/// ```
pub struct Worker {
    config: WorkerConfig,
    stop: BoxFuture<'static, ()>,
}

#[derive(Debug)]
struct WorkerConfig {
    broker: Broker,
    queues: Vec<Arc<str>>,
    concurrency: usize,
    prefetch: usize,
    receive: Receive,
    until_empty: bool,
    /// The count of jobs whose acks have taken effect.
    done: Arc<AtomicU64>,
}

impl Worker {
    /// Returns a worker that runs one job at a time, for ever.
    pub fn new(broker: &Broker, queue: &str) -> Self {
        let broker = broker.clone();
        let receive = Receive::new();
        let config = WorkerConfig {
            broker,
            queues: vec![queue.into()],
            concurrency: 1,
            prefetch: 0,
            receive,
            until_empty: false,
            done: Arc::default(),
        };
        Self { config, stop: std::future::pending().boxed() }
    }

    /// Also serves another queue, up to 100 in all. They get fair shares of the worker, and
    /// [`Job::queue`] says where a job is from.
    pub fn and_queue(mut self, queue: &str) -> Self {
        self.config.queues.push(queue.into());
        self
    }

    /// Runs up to this many jobs at once.
    pub fn concurrency(mut self, jobs: usize) -> Self {
        self.config.concurrency = jobs;
        self
    }

    /// Leases this many jobs more than it can run at once: none by default. That speeds up jobs
    /// that are quicker than a call to the broker, but a crash then uses up an attempt of these
    /// too.
    pub fn prefetch(mut self, jobs: usize) -> Self {
        self.config.prefetch = jobs;
        self
    }

    /// Names the worker, for whoever looks at the leased messages.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.config.receive = self.config.receive.worker(name);
        self
    }

    /// Overrides the lease of the messages and of the queue. Since leases are extended, this is how
    /// soon the jobs of a worker that has crashed come back.
    pub fn lease(mut self, lease: impl Into<Limit<Duration>>) -> Self {
        self.config.receive = self.config.receive.lease(lease);
        self
    }

    /// Makes the worker stop once its queues have no ready, leased or scheduled message. So it waits
    /// for retries, and for followers.
    pub fn until_empty(mut self) -> Self {
        self.config.until_empty = true;
        self
    }

    /// Shuts the worker down once `signal` is ready, such as `tokio::signal::ctrl_c()`. It finishes
    /// the jobs that are running, and releases the rest.
    pub fn stop_on(self, signal: impl Future + Send + 'static) -> Self {
        Self { stop: signal.map(drop).boxed(), ..self }
    }

    /// Runs the worker until it is stopped. On an error that retrying cannot fix, such as a closed
    /// broker, it shuts down and returns the error.
    ///
    /// Dropping the future aborts the handlers, and their leases lapse.
    pub async fn run<F>(self, handler: impl Fn(Job) -> F + Send + Sync + 'static) -> Result<()>
    where
        F: Future<Output = Result<(), JobError>> + Send + 'static,
    {
        self.run_boxed(Arc::new(move |job| handler(job).map(|done| done.map(|()| None)).boxed()))
            .await
    }

    /// Runs the worker as [`Worker::run`] does, and stores what the handler returns as its job's
    /// result. A job whose result is not JSON, or is over 1 MiB, is dead with that error.
    ///
    /// ```
    /// # use millpond::{Broker, Worker};
    /// # #[tokio::main]
    /// # async fn main() -> millpond::Result<()> {
    /// # let broker = Broker::open("memory:").await?;
    /// let sent = broker.send("squares", "7").await?;
    /// Worker::new(&broker, "squares").until_empty().run_with_results(async |job| {
    ///     let number: u64 = job.json()?;
    ///     Ok(number * number)
    /// }).await?;
    /// assert_eq!(broker.message("squares", &sent.id).await?.result().unwrap().as_str(), "49");
    /// # Ok(())
    /// # }
    /// ```
    pub async fn run_with_results<F, T>(
        self,
        handler: impl Fn(Job) -> F + Send + Sync + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Result<T, JobError>> + Send + 'static,
        T: Serialize,
    {
        let to_result = |done: Result<T, JobError>| {
            let result = Json::new(&done?).map_err(JobError::dead)?.unless_null();
            check::result(result.as_ref()).map_err(JobError::dead)?;
            Ok(result)
        };
        self.run_boxed(Arc::new(move |job| handler(job).map(to_result).boxed())).await
    }

    async fn run_boxed(self, handler: run::Handler) -> Result<()> {
        check::exchange(&self.config.exchange(self.config.receive.clone()))?;
        if self.config.concurrency == 0 {
            return Err(Error::invalid("a worker's `concurrency` is 0; use 1 or more"));
        }
        run::run(&self.config, handler, self.stop).await
    }
}

#[easy_ext::ext(WorkerInternals)]
pub impl Worker {
    /// Counts in `done` the jobs whose acks have taken effect.
    fn count_done(mut self, done: Arc<AtomicU64>) -> Self {
        self.config.done = done;
        self
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.config).finish()
    }
}
