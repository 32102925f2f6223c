//! Sends and commits.

use std::collections::HashMap;
use std::sync::Arc;

use millpond_core::Policy;
use millpond_core::check::{IDEMPOTENCY_WINDOW, can_run};
use millpond_core::internal::*;
use millpond_schema::{Checks, Validator};
use parking_lot::Mutex;
use tokio_postgres::Row;

use super::Database;
use super::allowance::{Allowance, Size};
use super::batcher::{self, Batch, Batcher};
use super::columns::{self, CommitColumns};
use super::schema_row::{SCHEMA, schema_from};
use super::statement::{Failure, Kind, Parameter, Parameters, value};
use crate::engine::shared_rules::check_bodies;
use crate::{Commit, NewMessage, Result, Sent};

/// The statement that makes a commit. [`parameters`] returns its parameters.
pub const COMMIT: &str = "select id, state, duplicate, replaced from millpond._call_commit(
    $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22,
    $23, $24, $25, $26, $27)";
/// The serial number that stands for a queue without a schema.
const NO_SCHEMA: i64 = 0;

pub fn parameters<'a>(
    lock_timeout: &'a Option<i32>,
    schemas: &'a Vec<i64>,
    commit: &'a CommitColumns,
) -> [&'a dyn Parameter; 27] {
    let new = &commit.messages;
    #[rustfmt::skip]
    let all: [&dyn Parameter; _] = [
        lock_timeout, &commit.targets, &commit.run_ends, schemas,
        &new.bodies, &new.are_text, &new.ids, &new.keys, &new.content_types, &new.headers,
        &new.priorities, &new.delays, &new.dues, &new.ttls, &new.max_attempts, &new.leases,
        &commit.sources, &commit.receipts, &commit.actions, &commit.lengths, &commit.errors, &commit.are_dead,
        &commit.is_late, &commit.dedupes_kept_ids, &commit.options, &commit.results, &commit.needs_queues,
    ];
    all
}

pub fn answers(commit: &CommitColumns, rows: &[Row]) -> Vec<Sent> {
    let sent = rows.iter().map(|row| columns::sent(row.get(0), row.get(1), row.get(2), row.get(3)));
    commit.as_given(sent)
}

/// Rewords a failure that one of `messages` caused, so that it says which, in the words of every
/// engine. Other failures are returned unchanged.
pub fn name_message_at_fault(failure: Failure, messages: &[&NewMessage]) -> Failure {
    let check = |message| match failure.kind {
        Kind::TooLarge(limit) => Policy::check_size_against(message, limit),
        Kind::CannotRun(now) => can_run(message, columns::time(now)),
        _ => Ok(()),
    };
    let mut errors = messages
        .iter()
        .enumerate()
        .filter_map(|(index, message)| Some(check(message).err()?.at(index, messages.len())));
    Failure { error: errors.next().unwrap_or(failure.error), kind: failure.kind }
}

pub struct Sending;

impl Batch for Sending {
    /// The queue, and whether it has to exist.
    type Key = (String, bool);
    type Call = Commit;
    type Answer = Vec<Sent>;

    fn batcher(database: &Database) -> &Batcher<Self> {
        &database.sends
    }

    fn size(commit: &Commit) -> Size {
        let results = commit.parts().settlements.iter().filter_map(|(.., how)| how.json());
        let bytes =
            commit.messages().map(NewMessage::bytes).chain(results.map(|it| it.as_str().len()));
        let messages = commit.message_count() + commit.parts().settlements.len();
        Size { messages, bytes: bytes.sum() }
    }

    async fn run(
        database: &Arc<Database>,
        _: &Self::Key,
        commits: &[Commit],
        allowance: Allowance,
    ) -> Result<Vec<Vec<Sent>>, Failure> {
        let columns = CommitColumns::new(commits);
        let rows = database.store(commits, &columns, allowance, COMMIT, &[]).await?;
        let mut sent = answers(&columns, &rows).into_iter();
        let share = |commit: &Commit| {
            database.record_activity(commit, sent.by_ref().take(commit.message_count()).collect())
        };
        Ok(commits.iter().map(share).collect())
    }
}

/// The schema that each queue was last seen to have, with its serial number. The database refuses a
/// send that was checked against another.
#[derive(Default)]
pub struct KnownSchemas(Mutex<HashMap<String, (i64, Arc<Validator>)>>);

impl Database {
    pub async fn commit(self: &Arc<Self>, commit: Commit) -> Result<Vec<Sent>> {
        if let Some(queue) = commit.only_target() {
            let key = (queue.into(), commit.parts().needs_queues);
            return batcher::submit::<Sending>(self, key, commit).await;
        }
        let allowance = Allowance::of(Sending::size(&commit));
        let commits = [commit];
        if let Some(token) = commits[0].given_idempotency_key() {
            return self.commit_once(&commits, token, allowance).await;
        }
        Ok(Sending::run(self, &Default::default(), &commits, allowance).await?.remove(0))
    }

    /// Makes a commit with an idempotency key, `token`. One statement commits and stores the
    /// answer. If the key has an answer already, that is returned instead.
    async fn commit_once(
        &self,
        commits: &[Commit; 1],
        token: &str,
        allowance: Allowance,
    ) -> Result<Vec<Sent>> {
        let columns = CommitColumns::new(commits);
        let window = columns::millis(IDEMPOTENCY_WINDOW);
        let sql = format!(
            "select millpond._call_remember($28, $29, (select json_agg(sent) from ({COMMIT}) sent), $30)"
        );
        let more: &Parameters = &[&token, &window, &commits[0].fingerprint()];
        let stored = self.store(commits, &columns, allowance, &sql, more).await;
        let is_first = stored.is_ok();
        let rows = match stored {
            Ok(rows) => rows,
            Err(Failure { kind: Kind::Unknown, error }) => return Err(error),
            // An earlier commit with this key may have caused the refusal, such as by acking the
            // same lease. So return that commit's stored answer, if there is one.
            Err(Failure { error, .. }) => {
                let sql = "select millpond._call_answer($1, $2)";
                let rows = self.pool.run(sql, &[&token, &commits[0].fingerprint()]).await?;
                if rows.is_empty() { return Err(error) } else { rows }
            }
        };
        let answer = value::<Option<_>>(&rows)?.ok_or_else(|| commits[0].key_misused())?;
        let sent: Vec<Sent> = columns::stored(answer)?;
        if sent.len() != commits[0].message_count() {
            return Err(commits[0].key_misused());
        }
        let sent = columns.as_given(sent.into_iter());
        Ok(if is_first { self.record_activity(&commits[0], sent) } else { sent })
    }

    /// Adds a commit to its queues' activity, and returns `sent` unchanged.
    fn record_activity(&self, commit: &Commit, sent: Vec<Sent>) -> Vec<Sent> {
        let mut answers = sent.iter();
        for (queue, run) in commit.runs() {
            let stored = answers.by_ref().take(run.len()).filter(|sent| !sent.duplicate).count();
            self.seen.note(queue, |seen| seen.sent += stored as u64);
        }
        for (queue, is_ack) in commit.settled_queues() {
            self.seen.note(queue, |seen| seen.note_settlement(is_ack, None));
        }
        sent
    }

    /// Checks the bodies against their schemas, and runs a statement that contains [`COMMIT`]. The
    /// parameters in `more` follow those of [`COMMIT`].
    pub(super) async fn store(
        &self,
        commits: &[Commit],
        columns: &CommitColumns<'_>,
        allowance: Allowance,
        sql: &str,
        more: &Parameters<'_>,
    ) -> Result<Vec<Row>, Failure> {
        let lock_timeout = Some(allowance.job_lock_timeout());
        let mut are_fresh = false;
        loop {
            match self.check_schemas(commits, &columns.targets).await {
                Err(refusal) if are_fresh => return Err(refusal.into()),
                Err(_) => {}
                Ok(schemas) => {
                    let all = [&parameters(&lock_timeout, &schemas, columns), more].concat();
                    match self.pool.run_with(allowance, sql, &all).await {
                        Err(Failure { kind: Kind::OtherSchema, .. }) => {}
                        Err(failure) => {
                            return Err(name_message_at_fault(failure, &columns.given));
                        }
                        Ok(rows) => {
                            for queue in commits.iter().flat_map(Commit::queues) {
                                self.waiters.wake_queue(queue);
                            }
                            return Ok(rows);
                        }
                    }
                }
            }
            for queue in &columns.targets {
                self.learn_schema(queue).await?;
            }
            are_fresh = true;
        }
    }

    /// Checks the bodies against the cached schemas of `queues`. Returns each schema's serial
    /// number.
    pub(super) async fn check_schemas(
        &self,
        commits: &[Commit],
        queues: &[&str],
    ) -> Result<Vec<i64>> {
        let mut serials = Vec::new();
        for queue in queues {
            let known = self.schemas.0.lock().get(*queue).cloned();
            serials.push(known.as_ref().map_or(NO_SCHEMA, |(serial, _)| *serial));
            let Some((_, validator)) = known else { continue };
            for commit in commits {
                let _ = check_bodies(commit.clone(), Checks::of(queue, validator.clone())).await?;
            }
        }
        Ok(serials)
    }

    /// Reads a queue's current schema into the cache.
    pub(super) async fn learn_schema(&self, queue: &str) -> Result<()> {
        let sql = format!("select {SCHEMA}, serial from millpond._call_schema_of($1)");
        let row = self.pool.run(&sql, &[&queue]).await?.pop();
        let mut known = self.schemas.0.lock();
        match row {
            None => _ = known.remove(queue),
            Some(row) if known.get(queue).is_some_and(|old| old.0 == row.get::<_, i64>(4)) => {}
            Some(row) => _ = known.insert(queue.into(), (row.get(4), Arc::new(schema_from(&row)))),
        }
        Ok(())
    }
}
