//! The calls that only a server's own front ends make.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use millpond_core::extension::{Extended, ExtensionKind, RequestedLength};
use millpond_core::internal::*;
use millpond_core::moving::Moved;
use millpond_core::operations::*;
use millpond_core::vitals::{QueueVitals, StorageVitals};

use super::Postgres;
use super::allowance::{Allowance, JOB_LOCK_TIMEOUT};
use super::batcher::Batch;
use super::columns::{CommitColumns, QueueRow, millis, storable, stored};
use super::receive::{message_from, receipt_from};
use super::send::{COMMIT, Sending};
use super::settle::outcome;
use super::statement::{Failure, Kind, value};
use crate::{Message, Page, Result, Settings};

#[async_trait]
impl Perform<ShowSettings> for Postgres {
    async fn perform(&self, ShowSettings { ref queue }: ShowSettings) -> Result<Settings> {
        let rows = self.run("select millpond._call_existing($1)", &[queue]).await?;
        stored::<QueueRow>(value(&rows)?)?.settings()
    }
}

#[async_trait]
impl Perform<CreateQueue> for Postgres {
    async fn perform(&self, CreateQueue { ref queue, change }: CreateQueue) -> Result<bool> {
        self.configure_if(queue, None, &change).await
    }
}

#[async_trait]
impl Perform<AmendQueue> for Postgres {
    async fn perform(&self, AmendQueue { ref queue, amendment }: AmendQueue) -> Result<bool> {
        self.configure_if(queue, Some(&amendment.seen), &amendment.change).await
    }
}

#[async_trait]
impl Perform<CountFinished> for Postgres {
    async fn perform(&self, CountFinished { ref queue }: CountFinished) -> Result<[u64; 2]> {
        let rows =
            self.run_long("select * from millpond._call_count_finished($1)", &[queue]).await?;
        Ok([0, 1].map(|column| rows[0].get::<_, i64>(column) as u64))
    }
}

#[async_trait]
impl Perform<ListVitals> for Postgres {
    async fn perform(&self, ListVitals { after }: ListVitals) -> Result<Page<QueueVitals>> {
        let page = self.read_vitals(after.as_deref()).await?;
        Ok(self.future_backlogs.lock().correct(page, Instant::now()))
    }
}

#[async_trait]
impl Perform<ShowStorage> for Postgres {
    async fn perform(&self, _: ShowStorage) -> Result<StorageVitals> {
        let bytes: i64 = value(&self.run("select millpond._call_used_bytes()", &[]).await?)?;
        Ok(StorageVitals { used_bytes: bytes as u64, ..StorageVitals::default() })
    }
}

#[async_trait]
impl Perform<ShowDatabaseId> for Postgres {
    async fn perform(&self, _: ShowDatabaseId) -> Result<Option<String>> {
        value(&self.run("select millpond.database_id()", &[]).await?)
    }
}

#[async_trait]
impl Perform<PurgeDead> for Postgres {
    async fn perform(&self, PurgeDead { ref queue, ref id }: PurgeDead) -> Result<bool> {
        let sql = "select millpond._call_purge_dead($1, $2, $3)";
        value(&self.run(sql, &[JOB_LOCK_TIMEOUT, queue, id]).await?)
    }
}

#[async_trait]
impl Perform<MoveDead> for Postgres {
    async fn perform(&self, MoveDead { ref queue, ref id, to }: MoveDead) -> Result<Moved> {
        let commits = [to.into_commit()];
        let columns = CommitColumns::new(&commits);
        // `case` makes the commit only if the purge found the message. A duplicate fails the
        // statement, which undoes the purge. Moves in opposite directions can deadlock, and the
        // pool then runs the loser again.
        let sql = format!(
            "select case when millpond._call_purge_dead($1, $28, $29, true)
             then (select millpond._call_require_new(duplicate) from ({COMMIT}) sent) else false end"
        );
        let database = &self.database;
        // The commit may not run, so it cannot be left to notice a new schema. A bad body is
        // refused whether or not the message is dead.
        database.learn_schema(columns.targets[0]).await?;
        let allowance = Allowance::of(Sending::size(&commits[0]));
        match database.store(&commits, &columns, allowance, &sql, &[queue, id]).await {
            Ok(rows) if value(&rows)? => {
                database.seen.note(columns.targets[0], |seen| seen.sent += 1);
                Ok(Moved::Done)
            }
            Ok(_) => Ok(Moved::NotDead),
            Err(Failure { kind: Kind::Changed, .. }) => Ok(Moved::IdTaken),
            Err(failure) => Err(failure.into()),
        }
    }
}

#[async_trait]
impl Perform<FindLease> for Postgres {
    async fn perform(
        &self,
        FindLease { ref queue, ref id }: FindLease,
    ) -> Result<(Message, Option<String>)> {
        let rows = self.run("select * from millpond._call_holding($1, $2)", &[queue, id]).await?;
        let row = rows.first().ok_or_else(|| Message::not_found(queue, id))?;
        Ok((message_from(row)?, receipt_from(row).map(Into::into)))
    }
}

#[async_trait]
impl Perform<ExtendCapped> for Postgres {
    async fn perform(
        &self,
        ExtendCapped { ref queue, ref receipt, extension }: ExtendCapped,
    ) -> Result<Extended> {
        let (more, from_now) = match extension.requested {
            RequestedLength::More(length) => (Some(millis(length)), None),
            RequestedLength::FromNow(length) => (None, Some(millis(length))),
        };
        let (is_renewal, most) = match extension.kind {
            ExtensionKind::Heartbeat => (false, None),
            ExtensionKind::Renewal { most } => (true, most.finite().map(i64::from)),
        };
        let [longest, gap] = [extension.longest, extension.gap].map(|cap| cap.finite().map(millis));
        let sql = "select * from millpond._call_extend_capped($1, $2, $3, $4, $5, $6, $7, $8, $9)";
        let receipt = storable(receipt);
        let rows = self
            .run_urgent(
                sql,
                &[
                    JOB_LOCK_TIMEOUT,
                    queue,
                    &receipt,
                    &more,
                    &from_now,
                    &longest,
                    &gap,
                    &is_renewal,
                    &most,
                ],
            )
            .await?;
        Ok(match (value(&rows)?, rows[0].get::<_, Option<i64>>(1)) {
            ("ok", Some(left)) => Extended::By(Duration::from_millis(left as u64)),
            ("ok", None) => Extended::AtCap,
            (lost, _) => {
                // This call may have lapsed the lease, which can make the message ready.
                self.database.waiters.wake_queue(queue);
                Extended::NotLeased(outcome(lost))
            }
        })
    }
}
