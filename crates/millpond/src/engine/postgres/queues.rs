//! The operations on queues and their messages.

use async_trait::async_trait;
use millpond_core::check::quote;
use millpond_core::internal::*;
use millpond_core::operations::*;

use super::Postgres;
use super::allowance::LOCK_TIMEOUT;
use super::columns::{QueueRow, storable, stored};
use super::paging::{page, page_range};
use super::receive::{message_from, receipt_from};
use super::statement::{Parameters, value};
use crate::engine::{import, shared_rules};
use crate::{
    Error, ErrorCount, Message, Page, Purge, Queue, Redrive, Result, Settings, SettingsChange,
};

/// The states of a listing, in its order.
const LISTED: [&str; 7] = ["ready", "held", "leased", "scheduled", "dead", "done", "canceled"];

impl Postgres {
    /// Reads the queue's row and writes what `change` does to it. Starts again if another writer
    /// came in between.
    async fn update(
        &self,
        queue: &str,
        change: impl Fn(&mut QueueRow) -> Result<()>,
    ) -> Result<Queue> {
        loop {
            if let Some(queue) = self.write_over(self.row_of(queue).await?, &change).await? {
                return Ok(queue);
            }
        }
    }

    async fn row_of(&self, queue: &str) -> Result<QueueRow> {
        stored(value(&self.run("select millpond._call_settings($1)", &[&queue]).await?)?)
    }

    /// Writes what `change` does to a queue's row. Returns `None` if the row is no longer `old`.
    async fn write_over(
        &self,
        old: QueueRow,
        change: impl Fn(&mut QueueRow) -> Result<()>,
    ) -> Result<Option<Queue>> {
        let mut new = old.clone();
        change(&mut new)?;
        let sql = "select millpond._call_configure($1, $2, $3, $4)";
        let rows = self
            .run_long(sql, &[LOCK_TIMEOUT, &old.name, &old.revision, &new.patch_over(&old)])
            .await?;
        self.database.waiters.wake_queue(&old.name);
        value::<Option<_>>(&rows)?.map(queue_from).transpose()
    }

    /// Configures a queue only if its settings are as `seen`, which is `None` for a queue that does
    /// not exist. Returns whether it did.
    pub(super) async fn configure_if(
        &self,
        queue: &str,
        seen: Option<&Settings>,
        change: &SettingsChange,
    ) -> Result<bool> {
        loop {
            let old = self.row_of(queue).await?;
            if old.exists().then(|| old.settings()).transpose()?.as_ref() != seen {
                return Ok(false);
            } else if let Some(queue) = self.write_over(old, |row| row.change(change)).await? {
                return self.apply_ttl(queue, change).await.map(|_| true);
            }
        }
    }

    /// Passes a `ttl` that `change` has given on to the messages of `queue`, and returns the queue as
    /// it is then.
    async fn apply_ttl(&self, queue: Queue, change: &SettingsChange) -> Result<Queue> {
        if !shared_rules::needs_new_ttls(&queue, change) {
            return Ok(queue);
        }
        let name = &queue.name;
        let mut steps = self.run_long("select millpond._call_find_old_ttls($1)", &[name]).await?;
        // The first round passes over locked jobs, so that an open transaction does not keep the other
        // jobs from getting the `ttl`. The second waits for them.
        for skips_locked in [true, false] {
            for step in std::mem::take(&mut steps) {
                let sql = "select millpond._call_apply_ttl($1, $2, $3, $4)";
                let identities: &str = step.get(0);
                let rows =
                    self.run_long(sql, &[LOCK_TIMEOUT, name, &identities, &skips_locked]).await?;
                if !rows[0].get::<_, bool>(0) {
                    steps.push(step);
                }
            }
        }
        self.perform(ShowQueue::new(name)).await
    }

    /// Runs a statement that returns how many messages it changed. Then wakes the queue's waiters,
    /// since the change can give other messages their turn.
    pub(super) async fn run_counted(
        &self,
        queue: &str,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<u64> {
        let rows = self.run_long(sql, parameters).await?;
        self.database.waiters.wake_queue(queue);
        Ok(value::<i64>(&rows)? as u64)
    }

    async fn set_paused(&self, queue: &str, paused: bool) -> Result<Queue> {
        let pause = |row: &mut QueueRow| {
            row.paused = paused;
            Ok(())
        };
        self.update(queue, pause).await
    }
}

fn queue_from(json: &str) -> Result<Queue> {
    stored::<QueueRow>(json)?.into_queue()
}

fn parse_cursor(text: &str) -> Option<(&str, i64, i64)> {
    let [state, rank, ticket] = text.splitn(3, '.').collect::<Vec<_>>()[..] else { return None };
    Some((LISTED.contains(&state).then_some(state)?, rank.parse().ok()?, ticket.parse().ok()?))
}

#[async_trait]
impl Perform<CancelMessages> for Postgres {
    async fn perform(&self, CancelMessages { ref queue, ids }: CancelMessages) -> Result<u64> {
        self.run_counted(
            queue,
            "select millpond._call_cancel($1, $2, $3)",
            &[LOCK_TIMEOUT, queue, &ids],
        )
        .await
    }
}

#[async_trait]
impl Perform<RedriveMessages> for Postgres {
    async fn perform(&self, RedriveMessages { ref queue, which }: RedriveMessages) -> Result<u64> {
        let is_exact = matches!(which, Redrive::ExactError(_));
        let (ids, part) = match which {
            Redrive::Ids(ids) => (Some(ids), String::new()),
            Redrive::Error(part) | Redrive::ExactError(part) => (None, storable(&part)),
            _ => (None, String::new()),
        };
        let sql = "select redriven, cursor from millpond._call_redrive($1, $2, $3, $4, $5, $6)";
        let mut count = 0;
        let mut cursor = None::<Vec<i64>>;
        loop {
            let rows =
                self.run(sql, &[LOCK_TIMEOUT, queue, &ids, &part, &is_exact, &cursor]).await?;
            self.database.waiters.wake_queue(queue);
            count += value::<i64>(&rows)? as u64;
            cursor = rows[0].get(1);
            if cursor.is_none() {
                return Ok(count);
            }
        }
    }
}

#[async_trait]
impl Perform<PurgeMessages> for Postgres {
    async fn perform(&self, PurgeMessages { ref queue, which }: PurgeMessages) -> Result<u64> {
        let state = if let Purge::State(state) = which { Some(state.to_string()) } else { None };
        self.run_counted(
            queue,
            "select millpond._call_purge($1, $2, $3)",
            &[LOCK_TIMEOUT, queue, &state],
        )
        .await
    }
}

#[async_trait]
impl Perform<PauseQueue> for Postgres {
    async fn perform(&self, PauseQueue { ref queue }: PauseQueue) -> Result<Queue> {
        self.set_paused(queue, true).await
    }
}

#[async_trait]
impl Perform<ResumeQueue> for Postgres {
    async fn perform(&self, ResumeQueue { ref queue }: ResumeQueue) -> Result<Queue> {
        self.set_paused(queue, false).await
    }
}

#[async_trait]
impl Perform<ConfigureQueue> for Postgres {
    async fn perform(&self, ConfigureQueue { ref queue, change }: ConfigureQueue) -> Result<Queue> {
        self.apply_ttl(self.update(queue, |row| row.change(&change)).await?, &change).await
    }
}

#[async_trait]
impl Perform<DeleteQueue> for Postgres {
    async fn perform(&self, DeleteQueue { ref queue }: DeleteQueue) -> Result<Queue> {
        self.database.seen.forget(queue);
        let sql = "select millpond._call_delete_queue($1, $2)";
        queue_from(value(&self.run_long(sql, &[LOCK_TIMEOUT, queue]).await?)?)
    }
}

#[async_trait]
impl Perform<ShowQueue> for Postgres {
    async fn perform(&self, ShowQueue { ref queue }: ShowQueue) -> Result<Queue> {
        queue_from(value(&self.run("select millpond._call_queue($1)", &[queue]).await?)?)
    }
}

#[async_trait]
impl Perform<ListQueues> for Postgres {
    async fn perform(&self, ListQueues { page: query }: ListQueues) -> Result<Page<Queue>> {
        let (after, most) = page_range(query.after.as_deref(), query.limit());
        let rows = self.run("select millpond._call_queues($1, $2)", &[&after, &most]).await?;
        let queues = rows.iter().map(|row| queue_from(row.get(0))).collect::<Result<_>>()?;
        Ok(page(queues, query.limit(), |queue| &queue.name))
    }
}

#[async_trait]
impl Perform<ListMessages> for Postgres {
    async fn perform(
        &self,
        ListMessages { ref queue, filter }: ListMessages,
    ) -> Result<Page<Message>> {
        if filter.parts().id.is_some() {
            return shared_rules::list_by_id(self, queue, filter).await;
        }
        let (from, rank, ticket) = match filter.parts().after.as_deref() {
            None => (LISTED[0], i64::MIN, 0),
            Some(text) => parse_cursor(text).ok_or_else(|| {
                Error::invalid(format!(
                    "`after` is {}; give the `next` of the page before",
                    quote(text)
                ))
            })?,
        };
        let state = filter.parts().state.map(|state| state.to_string());
        let key = filter.parts().key.as_deref().map(storable);
        let part = storable(filter.parts().error.as_deref().unwrap_or_default());
        let most = filter.parts().limit as i64;
        let sql = "select * from millpond._call_messages($1, $2, $3, $4, $5, $6, $7, $8)";
        let mut rows =
            self.run_long(sql, &[queue, &state, &key, &part, &most, &from, &rank, &ticket]).await?;
        let more = rows.pop_if(|last| receipt_from(last).is_some());
        let next = more.as_ref().and_then(receipt_from).map(Into::into);
        Ok(Page::new(rows.iter().map(message_from).collect::<Result<_>>()?, next))
    }
}

#[async_trait]
impl Perform<ListErrors> for Postgres {
    async fn perform(&self, ListErrors { ref queue }: ListErrors) -> Result<Vec<ErrorCount>> {
        let rows = self.run_long("select * from millpond._call_errors($1)", &[queue]).await?;
        Ok(rows
            .iter()
            .map(|row| ErrorCount::new(row.get(0), row.get::<_, i64>(1) as u64))
            .collect())
    }
}

#[async_trait]
impl Perform<Import> for Postgres {
    async fn perform(&self, Import { lines }: Import) -> Result<u64> {
        import::import(self, lines).await
    }
}
