//! Jobs on your own PostgreSQL connection, so that they commit with your data.
//!
//! Each function takes a [`tokio_postgres::Client`] or a [`tokio_postgres::Transaction`], and needs
//! no [`Broker`](crate::Broker). An error from the database aborts the transaction, as any does.
//!
//! Receive outside a transaction. Then do the work and ack in one: if the lease has been lost, the
//! ack fails and the work is rolled back with it.
//!
//! ```no_run
//! use millpond::{Receive, postgres};
//!
//! # async fn work(mut client: tokio_postgres::Client) -> Result<(), Box<dyn std::error::Error>> {
//! for job in postgres::receive(&client, "receipts", Receive::new()).await? {
//!     let transaction = client.transaction().await?;
//!     transaction.execute("insert into sent_receipts values ($1)", &[&job.id]).await?;
//!     postgres::ack(&transaction, "receipts", &job.receipt).await?;
//!     transaction.commit().await?;
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Like sends from SQL, these sends are not limited by `max_messages`, and a broker checks them
//! against a queue's `schema` when it hands them out.

use millpond_core::check;
use millpond_core::internal::*;
use tokio_postgres::{Client, Transaction};

use crate::engine::postgres::columns::{CommitColumns, overriding};
use crate::engine::postgres::{migrate, receive, send, statement};
use crate::{Commit, Delivery, Error, Json, Nack, NewMessage, Receive, Result, Sent};

/// A [`Client`] or a [`Transaction`] of `tokio-postgres` 0.7. Dereference a pool's wrapper to get
/// one.
pub trait Connection: sealed::Sealed {}

mod sealed {
    /// Seals `Connection`, so that other drivers, and later versions of this one, can be added
    /// without breaking anybody.
    pub trait Sealed {
        fn client(&self, _: Private) -> &super::Client;
    }

    /// An argument that only this crate can make. Without it, a bound on
    /// [`Connection`](super::Connection) would let anybody call `client`.
    pub struct Private;
}

impl Connection for Client {}
impl Connection for Transaction<'_> {}

impl sealed::Sealed for Client {
    fn client(&self, _: sealed::Private) -> &Client {
        self
    }
}

impl sealed::Sealed for Transaction<'_> {
    fn client(&self, _: sealed::Private) -> &Client {
        Transaction::client(self)
    }
}

/// Installs the schema `millpond` or brings it up to date, and returns whether that changed
/// anything. It is safe to call from several programs at once, and waits while an open transaction
/// has a lock on a table that has to change. Opening a broker migrates too.
pub async fn migrate(url: &str) -> Result<bool> {
    Ok(migrate::migrate(url).await?.is_some())
}

/// Sends one message. Workers can have it once the transaction commits.
pub async fn send(
    client: &impl Connection,
    queue: &str,
    message: impl Into<NewMessage>,
) -> Result<Sent> {
    Ok(commit(client, Commit::new().send(queue, message)).await?.remove(0))
}

/// Leases the next messages, without waiting: a request with a `wait` is refused.
///
/// Inside a transaction, a rollback undoes the receive and its attempt. On a queue with keys or
/// limits, the receive also blocks other receivers until the transaction ends.
pub async fn receive(
    client: &impl Connection,
    queue: &str,
    request: Receive,
) -> Result<Vec<Delivery>> {
    check::queue(queue)?;
    check::receive(&request)?;
    if !request.parts().wait.is_zero() {
        return Err(Error::invalid(
            "a receive on your own connection cannot `wait`; use a Broker for that",
        ));
    }
    let wanted = request.parts().max as i64;
    let lease = overriding(request.parts().lease);
    let workers = vec![request.parts().worker.clone()];
    let parameters: &statement::Parameters =
        &[&None::<i32>, &queue, &true, &wanted, &lease, &vec![1], &workers];
    // The query names the newest column, so that on an older schema it fails before it leases
    // anything.
    let sql = "select *, result from millpond._call_receive($1, $2, $3, $4, $5, $6, $7)";
    let rows = statement::run(client.client(sealed::Private), sql, parameters).await?;
    rows.iter().map(receive::delivery_from).collect()
}

/// Finishes a message. Unless its lease is still valid, this fails with
/// [`ErrorCode::LeaseLost`](crate::ErrorCode::LeaseLost), and so does the transaction.
pub async fn ack(client: &impl Connection, queue: &str, receipt: &str) -> Result<()> {
    commit(client, Commit::new().ack(queue, receipt)).await.map(drop)
}

/// Finishes a message, and stores its result. It fails as [`ack`] does.
pub async fn ack_with(
    client: &impl Connection,
    queue: &str,
    receipt: &str,
    result: Json,
) -> Result<()> {
    commit(client, Commit::new().ack_with(queue, receipt, result)).await.map(drop)
}

/// Ends an attempt in failure. It fails as [`ack`] does.
pub async fn nack(client: &impl Connection, queue: &str, receipt: &str, nack: Nack) -> Result<()> {
    commit(client, Commit::new().nack(queue, receipt, nack)).await.map(drop)
}

/// Makes any number of acks, nacks and sends in one statement, as
/// [`Broker::commit`](crate::Broker::commit) does. It does not end the transaction.
pub async fn commit(client: &impl Connection, commit: Commit) -> Result<Vec<Sent>> {
    check::commit(&commit)?;
    let commits = [commit];
    let no_schemas = Vec::new();
    let columns = CommitColumns::new(&commits);
    let parameters = send::parameters(&None, &no_schemas, &columns);
    let rows = statement::run(client.client(sealed::Private), send::COMMIT, &parameters).await;
    Ok(send::answers(
        &columns,
        &rows.map_err(|failure| send::name_message_at_fault(failure, &columns.given))?,
    ))
}
