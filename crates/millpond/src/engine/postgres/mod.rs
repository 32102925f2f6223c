//! Queues in PostgreSQL. The rules are the SQL in `sql/`; the Rust only carries calls to it.
//!
//! Each call is one unnamed statement that commits by itself. So calls work through a pooler, and a
//! broker that freezes keeps no lock. A broker has no state that another broker would need.

mod allowance;
mod background;
mod batcher;
mod bundles;
mod calls;
mod catalog;
pub mod check;
pub mod columns;
mod connection;
mod inspect;
mod libpq;
mod local;
pub mod migrate;
mod paging;
mod policy;
mod pool;
mod queues;
pub mod receive;
mod replies;
mod schedules;
mod schema_row;
pub mod script;
pub mod send;
mod settle;
mod starting;
pub mod statement;
mod tasks;
mod topic_operations;
mod topics;
mod transfer;
mod unchecked;
mod vitals;
mod waiters;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use millpond_core::backlogs::FutureBacklogs;
use millpond_core::check::DEFAULT_MESSAGE_BYTES;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_postgres::Row;

use crate::Result;
use crate::inbox::Inboxes;
use allowance::Allowance;
pub use libpq::{Target, names_a_database};
use pool::Pool;
use statement::Parameters;

pub struct Postgres {
    database: Arc<Database>,
    /// The background tasks, which end when the engine is dropped.
    tasks: parking_lot::Mutex<JoinSet<()>>,
    is_server: bool,
    future_backlogs: parking_lot::Mutex<FutureBacklogs>,
}

/// The state that calls and background tasks share.
pub struct Database {
    pool: Pool,
    waiters: waiters::Waiters,
    sends: batcher::Batcher<send::Sending>,
    receives: batcher::Batcher<receive::Receiving>,
    settlements: batcher::Batcher<settle::Settling>,
    locked_claims: settle::LockedClaims,
    publishes: batcher::Batcher<topics::Publishing>,
    replies: batcher::Batcher<replies::Replying>,
    inboxes: Arc<Inboxes>,
    /// The policy's `max_message_size`, refreshed about each second. The database enforces the
    /// current value.
    max_message_bytes: AtomicUsize,
    schemas: send::KnownSchemas,
    versions: unchecked::Versions,
    seen: vitals::Seen,
    schedule_changed: Notify,
}

impl Postgres {
    /// Creates the engine without connecting. It refuses all calls until it has been started.
    pub fn new(url: &str, inboxes: Arc<Inboxes>, is_server: bool) -> Result<Self> {
        let pool = Pool::new(Target::parse(url)?);
        *pool.not_ready.lock() = Some(starting::not_yet("it is connecting to PostgreSQL"));
        let database = Arc::new(Database {
            pool,
            waiters: Default::default(),
            sends: Default::default(),
            receives: Default::default(),
            settlements: Default::default(),
            locked_claims: Default::default(),
            publishes: Default::default(),
            replies: Default::default(),
            inboxes,
            max_message_bytes: DEFAULT_MESSAGE_BYTES.into(),
            schemas: Default::default(),
            versions: Default::default(),
            seen: Default::default(),
            schedule_changed: Notify::new(),
        });
        Ok(Self {
            tasks: Default::default(),
            database,
            is_server,
            future_backlogs: Default::default(),
        })
    }

    async fn run(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<Row>> {
        Ok(self.database.pool.run(sql, parameters).await?)
    }

    async fn run_long(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<Row>> {
        Ok(self.database.pool.run_with(Allowance::LONG, sql, parameters).await?)
    }

    async fn run_urgent(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<Row>> {
        Ok(self.database.pool.run_with(Allowance::URGENT, sql, parameters).await?)
    }
}
