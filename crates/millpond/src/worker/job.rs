//! What a handler is given, and what it returns.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::{Settlement, check};
use serde::Serialize;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use crate::{Broker, Claims, Delivery, Json, Nack};

/// How long a report of progress waits for a broker that does not answer.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(2);

/// A message that a [`Worker`](super::Worker) has leased. It dereferences to the [`Delivery`], and
/// so to the [`Message`](crate::Message).
#[derive(Debug)]
pub struct Job {
    /// A handler that panics cannot leave the broker half changed, so a job stays unwind-safe.
    pub(super) broker: AssertUnwindSafe<Broker>,
    pub(super) queue: Arc<str>,
    pub(super) delivery: Delivery,
    pub(super) status: watch::Receiver<LeaseStatus>,
}

/// What the worker tells a running job about its lease.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LeaseStatus {
    pub lost: Option<Lost>,
    /// When a job with a key, or under `concurrency`, must have stopped, since another that it must
    /// not overlap may then start. Each extension makes this later.
    pub stop_by: Option<Instant>,
}

/// Why a job is no longer this worker's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lost {
    /// The queue's `timeout` has passed, or the lease lapsed and another worker has had the job. A
    /// job with a key, or under `concurrency`, is lost if its lease could not be extended and is
    /// about to end: within two seconds, or a third of the lease if that is less.
    LeaseOver,
    /// The job was canceled or purged, or acked by another call.
    Canceled,
}

impl Job {
    /// Returns the queue that the job is from.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// Stores how far the job has got, as JSON of up to 4 KiB, for whoever reads it by its id. Each
    /// report is a write, so make a few a second at most.
    ///
    /// It fails only for a value that cannot be stored. If the broker cannot be reached, the report
    /// is dropped, since that is no reason to give up the work.
    pub fn report_progress<T: Serialize + ?Sized>(
        &self,
        progress: &T,
    ) -> impl Future<Output = crate::Result<()>> + Send + use<'_, T> {
        let progress = Json::new(progress);
        async move {
            let progress = progress?;
            check::progress(Some(&progress))?;
            let receipt = Claims::Late(vec![self.receipt.clone()]);
            let _ = timeout(
                PROGRESS_TIMEOUT,
                self.broker.report_progress(&self.queue, receipt, progress),
            )
            .await;
            Ok(())
        }
    }

    /// Waits until the job is no longer this worker's. A cancel is noticed within three seconds.
    ///
    /// The handler is not interrupted, since only it knows where it can stop:
    ///
    /// ```
    /// # use millpond::{Job, JobError};
    /// # async fn transcode(_: &[u8]) -> std::io::Result<()> { Ok(()) }
    /// async fn handle(job: Job) -> Result<(), JobError> {
    ///     tokio::select! {
    ///         done = transcode(&job.body) => Ok(done?),
    ///         why = job.lost() => Err(why.into()),
    ///     }
    /// }
    /// ```
    pub async fn lost(&self) -> Lost {
        let mut status = self.status.clone();
        let told = status.wait_for(|status| status.lost.is_some()).await;
        told.ok().and_then(|status| status.lost).unwrap_or(Lost::LeaseOver)
    }

    /// Returns whether [`Job::lost`] would return at once.
    pub fn is_lost(&self) -> bool {
        self.status.borrow().lost.is_some() || self.status.has_changed().is_err()
    }
}

#[allow(async_fn_in_trait, reason = "callers know the type, and so see that it is `Send`")]
#[easy_ext::ext(JobInternals)]
pub impl Job {
    /// Returns the time by which the job must have stopped, if its runs must not overlap.
    fn stop_by(&self) -> Option<Instant> {
        self.status.borrow().stop_by
    }

    /// Calls `note` with [`Job::stop_by`] at once, and whenever that changes. It never returns.
    async fn watch_stop_by(&self, note: impl Fn(Instant)) -> std::convert::Infallible {
        let mut status = self.status.clone();
        status.mark_changed();
        while status.changed().await.is_ok() {
            if let Some(stop_by) = self.stop_by() {
                note(stop_by);
            }
        }
        std::future::pending().await
    }
}

impl std::ops::Deref for Job {
    type Target = Delivery;

    fn deref(&self) -> &Delivery {
        &self.delivery
    }
}

impl fmt::Display for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["the lease is over", "the job was canceled"][*self as usize])
    }
}

impl std::error::Error for Lost {}

/// Why a handler did not finish its job. Text, and errors that are `Send + Sync`, convert into one,
/// so `?` works: the job is nacked with the error and its causes, and retried after its backoff.
/// For any other error, use `.map_err(|error| error.to_string())?`.
#[derive(Debug)]
pub struct JobError(pub(super) Settlement, pub(super) Option<JoinHandle<JobError>>);

type Cause = Box<dyn std::error::Error + Send + Sync>;

impl JobError {
    /// Returns a failure that no retry would fix. The job is dead at once.
    pub fn dead(error: impl Into<Cause>) -> Self {
        Self(Settlement::Nack(nack(error.into()).dead()), None)
    }

    /// Returns a failure to retry after `delay`, in place of the backoff.
    pub fn retry_after(delay: Duration, error: impl Into<Cause>) -> Self {
        Self(Settlement::Nack(nack(error.into()).delay(delay)), None)
    }

    /// Releases the job, to be delivered again after `delay`. This is not a failure, and does not
    /// use up an attempt.
    pub fn release(delay: Duration) -> Self {
        Self(Settlement::Release(delay), None)
    }
}

#[easy_ext::ext(JobErrorInternals)]
pub impl JobError {
    /// Lets the worker start another job in this one's place at once, and settles the job later as
    /// `decision` says.
    fn later(decision: impl Future<Output = Self> + Send + 'static) -> Self {
        let undecided = Nack::new().error("the handler panicked");
        Self(Settlement::Nack(undecided), Some(tokio::spawn(decision)))
    }
}

impl<E: Into<Cause>> From<E> for JobError {
    fn from(error: E) -> Self {
        Self(Settlement::Nack(nack(error.into())), None)
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.error().unwrap_or("the job is released"))
    }
}

fn nack(error: Cause) -> Nack {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        // Some errors quote their cause themselves, so it is added only if it is missing.
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    Nack::new().error(text)
}
