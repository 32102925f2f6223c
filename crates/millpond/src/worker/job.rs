//! What a handler is given, and what it returns.

use std::fmt;
use std::time::Duration;

use millpond_core::Settlement;
use tokio::sync::watch;

use crate::{Delivery, Nack};

/// A message that a [`Worker`](super::Worker) has leased. It dereferences to the [`Delivery`], and so
/// to the [`Message`](crate::Message).
#[derive(Debug)]
pub struct Job {
    pub(super) delivery: Delivery,
    pub(super) loss: watch::Receiver<Option<Lost>>,
}

/// Why a job is no longer this worker's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lost {
    /// The queue's `timeout` has passed, or the lease lapsed and another worker has had the job. A job with
    /// a key, or under `concurrency`, is lost as soon as its lease could not be extended in time.
    LeaseOver,
    /// It was canceled or purged, or acked by another call.
    Canceled,
}

impl Job {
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
        let told = self.loss.clone().wait_for(Option::is_some).await.ok().and_then(|lost| *lost);
        told.unwrap_or(Lost::LeaseOver)
    }

    /// Whether [`Job::lost`] would return at once.
    pub fn is_lost(&self) -> bool {
        self.loss.borrow().is_some() || self.loss.has_changed().is_err()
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

/// Why a handler did not finish its job. Text, and errors that are `Send + Sync`, convert into one, so
/// `?` works: the job is nacked with the error and its causes, and retried after its backoff. For any
/// other error, use `.map_err(|error| error.to_string())?`.
#[derive(Debug)]
pub struct JobError(pub(super) Settlement);

type Cause = Box<dyn std::error::Error + Send + Sync>;

impl JobError {
    /// A failure that no retry would mend. The job is dead at once.
    pub fn dead(error: impl Into<Cause>) -> Self {
        Self(Settlement::Nack(nack(error.into()).dead()))
    }

    /// A failure to retry after `delay`, in place of the backoff.
    pub fn retry_after(delay: Duration, error: impl Into<Cause>) -> Self {
        Self(Settlement::Nack(nack(error.into()).delay(delay)))
    }

    /// No failure: the job goes back for `delay`, and the attempt is not used up.
    pub fn release(delay: Duration) -> Self {
        Self(Settlement::Release(delay))
    }
}

impl<E: Into<Cause>> From<E> for JobError {
    fn from(error: E) -> Self {
        Self(Settlement::Nack(nack(error.into())))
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
        // Some errors quote their cause themselves.
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    Nack::new().error(text)
}
