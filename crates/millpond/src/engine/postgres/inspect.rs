//! Reads one message with its story: at once, when its job has ended, or after a retry.

use std::time::Duration;

use async_trait::async_trait;
use millpond_core::internal::*;
use millpond_core::operations::*;
use millpond_core::why::MOST_COUNTED;
use tokio::time::{Instant, sleep};
use tokio_postgres::Row;

use super::allowance::{Allowance, JOB_LOCK_TIMEOUT};
use super::receive::{message_from, receipt_from};
use super::statement::{Failure, Kind, value};
use super::waiters::Subject;
use super::{Postgres, columns};
use crate::{Message, Result};

/// The pause before asking again to wait for a job that an open transaction has locked.
const LOCKED_PAUSE: Duration = Duration::from_millis(200);

impl Postgres {
    /// Builds a message from the rows of `_call_message`.
    fn explained(&self, queue: &str, id: &str, rows: &[Row]) -> Result<Message> {
        let row = rows.first().ok_or_else(|| Message::not_found(queue, id))?;
        let mut message = message_from(row)?;
        let blocker = rows.get(1).map(message_from).transpose()?;
        if let Some(facts) = receipt_from(row) {
            let facts = columns::facts(facts, |now| self.database.seen.asked_at(queue, now))?;
            message.waiting = Some(facts.explain(&message, blocker.as_ref()).into());
        }
        Ok(message)
    }

    /// Returns once a job has ended or is gone, or after `wait`.
    async fn wait_for_end(&self, queue: &str, id: &str, wait: Duration) -> Result<()> {
        let deadline = Instant::now() + wait;
        let waiter = self.database.waiters.join(wait, || Subject::Job(queue.into(), id.into()));
        let sql = "select * from millpond._call_await($1, $2, $3)";
        let allowance = Allowance::USUAL.with_patience(Duration::ZERO);
        let waited = async {
            loop {
                match self
                    .database
                    .pool
                    .run_with(allowance, sql, &[JOB_LOCK_TIMEOUT, &queue, &id])
                    .await
                {
                    Err(Failure { kind: Kind::LockedOut, .. }) if Instant::now() < deadline => {
                        sleep(LOCKED_PAUSE).await;
                    }
                    Err(Failure { kind: Kind::LockedOut, .. }) => return Ok(()),
                    rows => {
                        let rows = rows?;
                        if rows[0].get(1) {
                            self.database.waiters.wake_queue(queue);
                        }
                        if value(&rows)? || !waiter.wait().await {
                            return Ok(());
                        }
                    }
                }
            }
        };
        let waited = waited.await;
        // Waiters are woken one at a time, and the others want the same news.
        waiter.pass_on();
        waited
    }
}

#[async_trait]
impl Perform<ShowMessage> for Postgres {
    async fn perform(
        &self,
        ShowMessage { ref queue, ref id, query }: ShowMessage,
    ) -> Result<Message> {
        if !query.wait().is_zero() {
            self.wait_for_end(queue, id, query.wait()).await?;
        }
        let sql = "select * from millpond._call_message($1, $2, $3)";
        self.explained(queue, id, &self.run(sql, &[queue, id, &(MOST_COUNTED as i64)]).await?)
    }
}

#[async_trait]
impl Perform<RetryMessage> for Postgres {
    async fn perform(&self, RetryMessage { ref queue, ref id }: RetryMessage) -> Result<Message> {
        let sql = "select * from millpond._call_retry($1, $2, $3, $4)";
        let rows = self.run(sql, &[JOB_LOCK_TIMEOUT, queue, id, &(MOST_COUNTED as i64)]).await?;
        self.database.waiters.wake_queue(queue);
        self.explained(queue, id, &rows)
    }
}
