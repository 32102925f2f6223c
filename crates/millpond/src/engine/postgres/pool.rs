//! A broker's connections. They are made as they are needed, so it recovers by itself.
//!
//! The usual pools keep a connection's notices from their caller, and one of those matters.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_postgres::Row;

use super::Target;
use super::connection::Connection;
use super::statement::{DEADLINE, Failure, Kind, LONG_DEADLINE, Parameters, no_answer};
use crate::engine::closed;
use crate::engine::overdue::Overdue;
use crate::{Error, ErrorCode, Result};

pub const CONNECTIONS: usize = 16;
const TRIES: usize = 4;

pub struct Pool {
    pub target: Target,
    idle: Mutex<Vec<Connection>>,
    permits: Semaphore,
    /// For statements that may take long, which must leave room for the others.
    slow_permits: Semaphore,
    /// The host that last worked.
    host: AtomicUsize,
    /// Why no connection may be made yet.
    pub not_ready: Mutex<Option<Error>>,
    /// For the error of a full disk.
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

    /// Lets calls in. They start with this connection, and its host.
    pub fn open_with(&self, connection: Connection) {
        self.host.store(connection.host, Relaxed);
        self.idle.lock().push(connection);
        *self.not_ready.lock() = None;
    }

    /// A connection of the caller's own.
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

    /// For a statement that goes through all of a queue's messages.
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
            // The others most likely lead to the same trouble.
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

pub async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = || no_answer(&format!("it took over {} s", deadline.as_secs())).into();
    timeout(deadline, work).await.unwrap_or_else(|_| Err(late()))
}
