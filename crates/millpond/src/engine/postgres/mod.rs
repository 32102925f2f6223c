//! Queues in PostgreSQL. The rules are the SQL in `sql/`; this side only carries calls to it.
//!
//! Each call is one unnamed statement that commits by itself. So it works through a pooler, and a
//! broker that freezes holds no lock. A broker keeps nothing that another would need.

mod background;
mod batcher;
mod calls;
mod catalog;
pub mod check;
mod connection;
mod local;
pub mod migrate;
mod paging;
mod policy;
mod pool;
pub mod receive;
mod replies;
pub mod send;
mod settle;
pub mod statement;
mod target;
mod tls;
mod topics;
mod transfer;
mod vitals;
mod waiters;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_postgres::Row;

use crate::Result;
use crate::inbox::Inboxes;
use crate::options::PolicyChange;
use pool::Pool;
use statement::Parameters;
pub use target::Target;

pub struct Postgres {
    database: Arc<Database>,
    /// They end when this is dropped.
    tasks: parking_lot::Mutex<JoinSet<()>>,
}

/// What calls and background tasks share.
pub struct Database {
    pool: Pool,
    waiters: waiters::Waiters,
    sends: batcher::Batcher<send::Sending>,
    receives: batcher::Batcher<receive::Receiving>,
    settlements: batcher::Batcher<settle::Settling>,
    publishes: batcher::Batcher<topics::Publishing>,
    replies: batcher::Batcher<replies::Replying>,
    inboxes: Arc<Inboxes>,
    /// As it was a second ago. The database has the last word.
    max_message_bytes: AtomicUsize,
    schemas: send::KnownSchemas,
    seen: vitals::Seen,
    schedule_changed: Notify,
}

impl Postgres {
    /// Installs the schema if it is missing.
    pub async fn open(url: &str, policy: PolicyChange, inboxes: Arc<Inboxes>) -> Result<Self> {
        let pool = Pool::new(Target::parse(url)?);
        migrate::install(&pool).await?;
        policy.store(&pool).await?;
        let max_message_bytes = policy::max_message_bytes(&pool).await?.into();
        let database = Arc::new(Database {
            pool,
            waiters: Default::default(),
            sends: Default::default(),
            receives: Default::default(),
            settlements: Default::default(),
            publishes: Default::default(),
            replies: Default::default(),
            inboxes,
            max_message_bytes,
            schemas: Default::default(),
            seen: Default::default(),
            schedule_changed: Notify::new(),
        });
        Ok(Self { tasks: background::start(&database).into(), database })
    }

    async fn run(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<Row>> {
        Ok(self.database.pool.run(sql, parameters).await?)
    }

    async fn run_long(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<Row>> {
        Ok(self.database.pool.run_long(sql, parameters).await?)
    }
}
