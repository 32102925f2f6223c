//! A broker's connections. They are made as they are needed, so the pool recovers by itself.
//!
//! The usual pool crates hide a connection's notices from their caller, and only a notice shows
//! that a commit may not have reached its standby.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_postgres::Row;

use super::Target;
use super::connection::Connection;
use super::statement::{
    DEADLINE, Failure, Kind, LARGE_BYTES, LONG_DEADLINE, Parameters, no_answer,
};
use crate::engine::closed;
use crate::engine::overdue::Overdue;
use crate::{Error, ErrorCode, Result};

pub const CONNECTIONS: usize = 16;
/// How often a statement is run if it keeps losing deadlocks.
const TRIES: usize = 4;

pub struct Pool {
    pub target: Target,
    idle: Mutex<Vec<Connection>>,
    permits: Semaphore,
    /// The permits for statements that may take long, which must leave connections for the others.
    slow_permits: Semaphore,
    /// The index of the host that last worked.
    host: AtomicUsize,
    /// The error that calls get until the broker has started.
    pub not_ready: Mutex<Option<Error>>,
    /// The groups whose unread messages are kept past their topic's retention. The error for a full
    /// disk names them as a likely cause.
    pub overdue: Overdue,
}

impl Pool {
    pub fn new(target: Target) -> Self {
        let permits = Semaphore::new(CONNECTIONS);
        let slow_permits = Semaphore::new(CONNECTIONS / 2);
        Self {
            target,
            idle: Mutex::default(),
            permits,
            slow_permits,
            host: AtomicUsize::new(0),
            not_ready: Mutex::default(),
            overdue: Overdue::default(),
        }
    }

    /// Starts accepting calls. They use this connection first, and then its host.
    pub fn open_with(&self, connection: Connection) {
        self.host.store(connection.host, Relaxed);
        self.idle.lock().push(connection);
        *self.not_ready.lock() = None;
    }

    /// Opens a connection that belongs to the caller, and not to the pool.
    pub async fn connect(&self) -> Result<Connection> {
        self.not_ready.lock().clone().map_or(Ok(()), Err)?;
        let first = self.host.load(Relaxed);
        // If the caller's time runs out on this host, the next caller starts with the next.
        self.host.store(first + 1, Relaxed);
        let connection = Connection::open(&self.target, first).await?;
        self.host.store(connection.host, Relaxed);
        Ok(connection)
    }

    pub async fn run(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<Row>, Failure> {
        within(DEADLINE, self.run_on_any(sql, parameters, DEADLINE)).await
    }

    /// Runs a statement that stores this many bytes of messages.
    pub async fn run_storing(
        &self,
        bytes: usize,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<Vec<Row>, Failure> {
        match bytes > LARGE_BYTES {
            true => self.run_long(sql, parameters).await,
            false => self.run(sql, parameters).await,
        }
    }

    /// Runs a statement that may take long, such as one that goes through all of a queue's
    /// messages.
    pub async fn run_long(
        &self,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<Vec<Row>, Failure> {
        self.with_slow_permit(self.run_on_any(sql, parameters, LONG_DEADLINE)).await
    }

    pub async fn with_slow_permit<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let _permit = take(&self.slow_permits).await?;
        work.await
    }

    pub async fn close(&self) {
        self.permits.close();
        let idle = std::mem::take(&mut *self.idle.lock());
        for connection in idle {
            connection.close().await;
        }
    }

    async fn run_on_any(
        &self,
        sql: &str,
        parameters: &Parameters<'_>,
        deadline: Duration,
    ) -> Result<Vec<Row>, Failure> {
        let _permit = take(&self.permits).await?;
        let idle =
            std::iter::from_fn(|| self.idle.lock().pop()).find(|idle| !idle.client.is_closed());
        let mut connection = match idle {
            Some(connection) => connection,
            None => within(DEADLINE, async { Ok(self.connect().await?) }).await?,
        };
        let mut tries = 1;
        let result = loop {
            match within(deadline, connection.run(sql, parameters)).await {
                Err(Failure { kind: Kind::Collided, .. }) if tries < TRIES => tries += 1,
                result => break result,
            }
        };
        if let Err(Failure { kind: Kind::Unknown, .. }) = result {
            // The idle connections have most likely failed in the same way.
            self.idle.lock().clear();
        } else if !self.permits.is_closed() {
            self.idle.lock().push(connection);
        }
        result.map_err(|failure| Failure { error: self.overdue.explain(failure.error), ..failure })
    }
}

async fn take(permits: &Semaphore) -> Result<tokio::sync::SemaphorePermit<'_>> {
    let busy =
        |_| Error::new(ErrorCode::Unavailable, "all connections to PostgreSQL are busy; try again");
    timeout(DEADLINE, permits.acquire()).await.map_err(busy)?.map_err(|_| closed())
}

/// Runs `work`, and fails with an unknown outcome if it takes longer than `deadline`.
pub async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = || no_answer(&format!("it took over {} s", deadline.as_secs())).into();
    timeout(deadline, work).await.unwrap_or_else(|_| Err(late()))
}
