//! The broker's calls on what jobs remember, and on bundles.

use std::time::Duration;

use millpond_core::Settlement;
use millpond_core::json::api::{ListQuery, WaitQuery};
use millpond_core::operations::*;

use super::{Broker, BrokerInternals};
use crate::{Bundle, Claims, Json, Member, Message, Outcome, Page, Result, Settled};

impl Broker {
    /// Finishes messages, and stores `result` with each: up to 1 MiB, for the queue's `keep_results`.
    pub async fn ack_with(
        &self,
        queue: &str,
        receipts: impl Into<Claims>,
        result: Json,
    ) -> Result<Vec<Outcome>> {
        self.settle(queue, receipts.into(), Settlement::Ack(Some(result))).await
    }

    /// Stores the progress of running jobs, of up to 4 KiB, and extends their leases by their own
    /// lengths.
    pub async fn report_progress(
        &self,
        queue: &str,
        receipts: impl Into<Claims>,
        progress: Json,
    ) -> Result<Vec<Settled>> {
        self.settle_fully(queue, receipts.into(), Settlement::Extend(None, Some(progress))).await
    }

    /// Reads a message as soon as it is done, dead or canceled, or else after `wait`, which is an
    /// hour at most. A job that somebody has waited for stays readable as one with a result does.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use millpond::{Broker, Json, Receive};
    /// # #[tokio::main]
    /// # async fn main() -> millpond::Result<()> {
    /// # let broker = Broker::open("memory:").await?;
    /// let sent = broker.send("squares", "7").await?;
    /// for job in broker.receive("squares", Receive::new()).await? {
    ///     broker.ack_with("squares", [job.receipt], Json::new(&49)?).await?;
    /// }
    /// let job = broker.wait_for("squares", &sent.id, Duration::from_secs(30)).await?;
    /// assert_eq!(job.result().unwrap().decode::<u32>()?, 49);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn wait_for(&self, queue: &str, id: &str, wait: Duration) -> Result<Message> {
        self.call(ShowMessage::new(queue, id, WaitQuery::new(wait))).await
    }

    /// Makes a scheduled or dead job ready now, with its id and its story. A dead one gets all its
    /// attempts again. A job that follows a bundle still waits for that.
    pub async fn retry(&self, queue: &str, id: &str) -> Result<Message> {
        self.call(RetryMessage::new(queue, id)).await
    }

    /// Counts a bundle's members by state.
    ///
    /// ```
    /// # use millpond::{Broker, NewMessage};
    /// # #[tokio::main]
    /// # async fn main() -> millpond::Result<()> {
    /// # let broker = Broker::open("memory:").await?;
    /// let parts = ["a", "b"].map(|part| NewMessage::new(part).bundle("video-7"));
    /// broker.send_batch("transcode", parts).await?;
    /// broker.send("merge", NewMessage::new("video 7").after("video-7")).await?;
    /// assert_eq!(broker.bundle("video-7").await?.counts.waiting, 2);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn bundle(&self, name: &str) -> Result<Bundle> {
        self.call(ShowBundle::new(name)).await
    }

    /// Up to `limit` of a bundle's members with their results, in the order of sending, from a page's
    /// [`Page::next`] on.
    pub async fn bundle_results(
        &self,
        name: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page<Member>> {
        self.call(ListMembers::new(name, ListQuery::new(after, limit))).await
    }

    /// Cancels those of a bundle's members and followers that are not done, and counts them.
    pub async fn cancel_bundle(&self, name: &str) -> Result<u64> {
        self.call(CancelBundle::new(name)).await
    }
}
