//! A broker's connections. They are made as they are needed, so the pool recovers by itself.
//!
//! The usual pool crates hide a connection's notices from their caller, and only a notice shows
//! that a commit may not have reached its standby.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tokio_postgres::Row;

use super::Target;
use super::allowance::{Allowance, Class, DEADLINE, Pauses};
use super::connection::Connection;
use super::statement::{Failure, Kind, Parameters, no_answer};
use crate::engine::closed;
use crate::engine::overdue::Overdue;
use crate::{Error, ErrorCode, Result};

const CONNECTIONS: usize = 16;
/// How many of the connections only urgent statements may use.
const RESERVED: usize = 2;
/// How many connections long statements may use at once.
const FOR_LONG: usize = 6;
/// How many connections may be used at once by statements that keep being locked out.
const FOR_LOCKED_OUT: usize = 4;
/// How long such a statement waits for one of them, even if its patience has run out.
const SHORTEST_WAIT_FOR_TURN: Duration = Duration::from_secs(1);
/// How often a statement is run if it keeps losing deadlocks.
const TRIES: usize = 4;

pub struct Pool {
    pub target: Target,
    idle: Mutex<Vec<Connection>>,
    permits: Semaphore,
    /// These three each keep one kind of statement from taking all the `permits`.
    unreserved: Semaphore,
    for_long: Semaphore,
    for_locked_out: Semaphore,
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
        Self {
            target,
            idle: Mutex::default(),
            permits: Semaphore::new(CONNECTIONS),
            unreserved: Semaphore::new(CONNECTIONS - RESERVED),
            for_long: Semaphore::new(FOR_LONG),
            for_locked_out: Semaphore::new(FOR_LOCKED_OUT),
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
        self.run_with(Allowance::USUAL, sql, parameters).await
    }

    pub async fn run_with(
        &self,
        allowance: Allowance,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<Vec<Row>, Failure> {
        // A long statement's time starts with its turn, so that it is not cut off halfway.
        let _turn = match allowance.class {
            Class::Long => Some(take(&self.for_long, allowance.deadline).await?),
            _ => None,
        };
        let result =
            within(allowance.deadline, self.run_patiently(allowance, sql, parameters)).await;
        if let Err(Failure { kind: Kind::Unknown, .. }) = result {
            // The idle connections have most likely failed in the same way.
            self.idle.lock().clear();
        }
        result.map_err(|failure| Failure { error: self.overdue.explain(failure.error), ..failure })
    }

    /// Runs a statement, and again after a pause for as long as it is locked out.
    async fn run_patiently(
        &self,
        allowance: Allowance,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<Vec<Row>, Failure> {
        let mut pauses = Pauses::within(allowance.patience);
        let mut class = allowance.class;
        let mut lock_outs = 0;
        loop {
            let turn = match class {
                Class::LockedOut => {
                    let longest_wait = pauses.time_left().max(SHORTEST_WAIT_FOR_TURN);
                    Some(
                        take(&self.for_locked_out, longest_wait)
                            .await
                            .map_err(|_| still_locked_out())?,
                    )
                }
                _ => None,
            };
            let result = self.run_on_any(class, sql, parameters).await;
            drop(turn);
            let is_locked_out = matches!(result, Err(Failure { kind: Kind::LockedOut, .. }));
            if !is_locked_out || !pauses.pause().await {
                return result;
            }
            // One lock-out can be chance, so only a second makes a statement wait for its turn.
            lock_outs += 1;
            if lock_outs == 2 && class == Class::Usual {
                class = Class::LockedOut;
            }
        }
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
        class: Class,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<Vec<Row>, Failure> {
        let _unreserved = match class {
            Class::Urgent => None,
            _ => Some(take(&self.unreserved, DEADLINE).await?),
        };
        let _permit = take(&self.permits, DEADLINE).await?;
        let idle =
            std::iter::from_fn(|| self.idle.lock().pop()).find(|idle| !idle.client.is_closed());
        let mut connection = match idle {
            Some(connection) => connection,
            None => within(DEADLINE, async { Ok(self.connect().await?) }).await?,
        };
        let mut tries = 1;
        let result = loop {
            match connection.run(sql, parameters).await {
                Err(Failure { kind: Kind::Collided, .. }) if tries < TRIES => tries += 1,
                result => break result,
            }
        };
        let has_failed = matches!(result, Err(Failure { kind: Kind::Unknown, .. }));
        if !has_failed && !self.permits.is_closed() {
            self.idle.lock().push(connection);
        }
        result
    }
}

fn still_locked_out() -> Failure {
    let message = "an open transaction holds what this call needs, so try again";
    Failure { error: Error::new(ErrorCode::Unavailable, message), kind: Kind::LockedOut }
}

async fn take(permits: &Semaphore, longest_wait: Duration) -> Result<SemaphorePermit<'_>> {
    let busy =
        |_| Error::new(ErrorCode::Unavailable, "all connections to PostgreSQL are busy; try again");
    timeout(longest_wait, permits.acquire()).await.map_err(busy)?.map_err(|_| closed())
}

/// Runs `work`, and fails with an unknown outcome if it takes longer than `deadline`.
pub async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = || no_answer(&format!("it took over {} s", deadline.as_secs())).into();
    timeout(deadline, work).await.unwrap_or_else(|_| Err(late()))
}
