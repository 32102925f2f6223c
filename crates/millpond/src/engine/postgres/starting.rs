//! What a broker does before its first call: it migrates the schema, stores the policy and starts
//! the background tasks.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::allowance::{DEADLINE, LONG_DEADLINE};
use super::connection::Connection;
use super::pool::within;
use super::script::VERSION;
use super::statement::{Failure, Kind};
use super::{Postgres, background, migrate};
use crate::engine::NOTICE;
use crate::options::PolicyChange;
use crate::{Error, ErrorCode, Result};

const RETRY_DELAY: Duration = Duration::from_millis(500);

pub fn not_yet(reason: &str) -> Error {
    Error::new(ErrorCode::Unavailable, format!("the broker has not started yet: {reason}"))
}

impl Postgres {
    /// Starts the engine, and fails if the database is unreachable.
    pub async fn start(&self, policy: &PolicyChange) -> Result<()> {
        let late =
            |_| not_yet("the migration waits for an open transaction; end that, and try again");
        let mut has_migrated = false;
        timeout(LONG_DEADLINE, self.try_to_start(policy, &mut has_migrated))
            .await
            .map_err(late)??;
        self.clear_up(has_migrated).await;
        Ok(())
    }

    /// Starts the engine, and retries while the database is unreachable. Fails only where waiting
    /// cannot help.
    pub async fn start_with_retries(&self, policy: &PolicyChange) -> Result<()> {
        let mut logged = None;
        let mut has_migrated = false;
        loop {
            let error = match self.try_to_start(policy, &mut has_migrated).await {
                Ok(()) => break,
                Err(Failure { kind: Kind::Refused, error }) => return Err(error),
                Err(Failure { error, .. }) => error,
            };
            if logged.as_ref() != Some(&error) {
                tracing::warn!("waiting for the database: {error}");
            }
            *self.database.pool.not_ready.lock() = Some(not_yet(&error.to_string()));
            logged = Some(error);
            sleep(RETRY_DELAY).await;
        }
        self.clear_up(has_migrated).await;
        Ok(())
    }

    /// Makes one attempt to start. Sets `has_migrated` once it has replaced an earlier release's
    /// functions, even if a later step fails.
    async fn try_to_start(
        &self,
        policy: &PolicyChange,
        has_migrated: &mut bool,
    ) -> Result<(), Failure> {
        let pool = &self.database.pool;
        let mut connection = Connection::open(&pool.target, 0).await?;
        *pool.not_ready.lock() = Some(not_yet("it is migrating the schema"));
        let migrated_from = migrate::bring_up_to_date(&mut connection).await?;
        *has_migrated |= migrated_from > Some(0);
        if let Some(from @ 1..VERSION) = migrated_from {
            tracing::info!(target: NOTICE, "migrated the schema millpond from version {from} to {VERSION}");
        }
        let max_message_bytes = within(DEADLINE, policy.store(&mut connection)).await?;
        self.database.max_message_bytes.store(max_message_bytes, Relaxed);
        // Record a heartbeat before any call can end a lapsed lease. That marks the end of an
        // outage, which gives workers that ran through it time to settle their jobs.
        let lock_timeout = DEADLINE.as_millis() as i32 / 2;
        within(DEADLINE, connection.run(background::BEAT, &[&lock_timeout, &self.is_server]))
            .await?;
        pool.open_with(connection);
        *self.tasks.lock() = background::start(&self.database);
        Ok(())
    }

    /// Drops the functions that a migration has superseded. That can wait for seconds, so it is
    /// done after the engine has begun to accept calls.
    async fn clear_up(&self, has_migrated: bool) {
        if has_migrated {
            migrate::drop_superseded_functions(&self.database.pool.target).await;
        }
    }
}
