//! One connection, to whichever of a target's hosts takes writes.
//!
//! Behind a pooler the session is shared with the application, so nothing that is set here outlasts
//! a transaction.

use std::error::Error as _;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::{AsyncMessage, Client, Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Target;
use super::allowance::DEADLINE;
use super::libpq::Host;
use super::script::VERSION;
use super::statement::{self, Failure, Kind, Parameters, cause, no_answer};
use super::tasks::{spawn, spawn_clean_up};
use crate::engine::NOTICE;
use crate::{Error, ErrorCode, Result};

/// The most notifications that wait to be read. More are dropped, and polling finds their work.
const UNREAD_NOTIFICATIONS: usize = 1024;
/// The SQLSTATE of a notice that is meant for the log.
const FOR_THE_LOG: &str = "MP100";

/// Begins a transaction at read committed. The timeout frees the locks of a broker that freezes
/// before it has sent its commit.
const BEGIN_READ_COMMITTED: &str =
    "begin isolation level read committed; set local idle_in_transaction_session_timeout = '10s'";

pub struct Connection {
    pub client: Client,
    /// The payloads of notifications, once the connection listens.
    pub notifications: mpsc::Receiver<String>,
    /// The index of the connection's host among the target's hosts.
    pub host: usize,
    /// Set when the server warns that a commit's wait for its standby was canceled.
    was_warned: Arc<AtomicBool>,
    driver: AbortHandle,
    /// Whether a statement is in flight, which dropping the connection then cancels.
    is_running: bool,
    /// Whether the database's default isolation is above read committed. Limits could not be
    /// enforced there, so each statement then gets a transaction of its own at read committed.
    has_strict_default: bool,
    tls: MakeRustlsConnect,
}

impl Connection {
    /// Connects to the first host that works, starting at the index `first`. The failure is
    /// [`Kind::Refused`] if waiting cannot help.
    ///
    /// The future is boxed, or each crate that awaits it would compile the whole handshake again.
    pub fn open(target: &Target, first: usize) -> BoxFuture<'_, Result<Self, Failure>> {
        Box::pin(Self::to_any_host(target, first))
    }

    async fn to_any_host(target: &Target, first: usize) -> Result<Self, Failure> {
        let mut faults = Vec::new();
        let mut kind = Kind::Refused;
        for host in (0..target.hosts.len()).map(|step| (first + step) % target.hosts.len()) {
            let failed = match timeout(target.connect_timeout, Self::to_host(target, host)).await {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(error)) => Some(error),
                Err(_) => None,
            };
            if failed.as_ref().is_none_or(is_transient) {
                kind = Kind::Unknown;
            }
            let fault = failed.as_ref().map_or_else(|| "no answer".into(), explain);
            faults.push(format!("{}: {fault}", target.hosts[host].name));
        }
        faults.extend(target.hint.clone().filter(|_| kind == Kind::Refused));
        let message = format!("cannot connect to PostgreSQL ({})", faults.join("; "));
        Err(Failure { error: Error::new(ErrorCode::Unavailable, message), kind })
    }

    /// Connects to one host. Under `sslmode` `allow` or `prefer`, it tries the other of TLS and
    /// plain text if the first is turned down.
    async fn to_host(target: &Target, host: usize) -> Result<Self, tokio_postgres::Error> {
        let Host { name, config, second_mode } = &target.hosts[host];
        let error = match Self::to(target, config, host).await {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        let is_turned_down = error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION);
        let is_untrusted = tls_error(&error).is_some_and(crate::tls::is_from_another_issuer);
        let Some(mode) = second_mode.filter(|_| is_turned_down || is_untrusted) else {
            return Err(error);
        };
        match Self::to(target, config.clone().ssl_mode(mode), host).await {
            Ok(connection) if is_untrusted => {
                tracing::warn!(target: NOTICE, "connected to {name} without TLS, since its certificate is not trusted"
                );
                Ok(connection)
            }
            // Report the error of the attempt with TLS, which says more.
            Err(second) if mode == SslMode::Disable || second.as_db_error().is_none() => Err(error),
            second => second,
        }
    }

    async fn to(
        target: &Target,
        config: &Config,
        host: usize,
    ) -> Result<Self, tokio_postgres::Error> {
        let (client, mut socket) = config.connect(target.tls.clone()).await?;
        let (notify, notifications) = mpsc::channel(UNREAD_NOTIFICATIONS);
        let was_warned = Arc::new(AtomicBool::new(false));
        let warned = was_warned.clone();
        let driver = spawn(async move {
            while let Some(Ok(message)) = poll_fn(|cx| socket.poll_message(cx)).await {
                match message {
                    AsyncMessage::Notification(heard) => {
                        _ = notify.try_send(heard.payload().into())
                    }
                    AsyncMessage::Notice(notice) if notice.code().code() == FOR_THE_LOG => {
                        tracing::warn!(target: NOTICE, "{}", notice.message());
                    }
                    // A warning is the only sign that a commit's wait for its standby was canceled.
                    AsyncMessage::Notice(notice) => {
                        let is_warning = notice.parsed_severity() == Some(Severity::Warning);
                        warned.fetch_or(is_warning && notice.file() == Some("syncrep.c"), SeqCst);
                    }
                    _ => {}
                }
            }
        });
        let mut opened = Self {
            client,
            notifications,
            host,
            was_warned,
            driver,
            is_running: false,
            has_strict_default: false,
            tls: target.tls.clone(),
        };
        let sql = "select where current_setting('default_transaction_isolation') not like 'read %'";
        opened.has_strict_default = !opened.client.query_typed(sql, &[]).await?.is_empty();
        Ok(opened)
    }

    /// Runs one statement as a transaction at read committed. It fails unless the schema works with
    /// this release, and a migration that would change that waits for the statement.
    pub async fn run(
        &mut self,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<Vec<Row>, Failure> {
        let sql = format!("with served as (table millpond.serves_{VERSION}) {sql}");
        self.is_running = true;
        let mut rows = self.run_once(&sql, parameters).await;
        if matches!(rows, Err(Failure { kind: Kind::Isolated, .. })) {
            self.has_strict_default = true;
            rows = self.run_once(&sql, parameters).await;
        }
        self.is_running = false;
        let rows = rows?;
        if self.was_warned.swap(false, SeqCst) {
            return Err(no_answer("the commit may not have reached its standby").into());
        }
        Ok(rows)
    }

    async fn run_once(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<Row>, Failure> {
        let statement = statement::run(&self.client, sql, parameters);
        if !self.has_strict_default {
            return statement.await;
        }
        // All three statements are sent together, so this too takes one round trip.
        let [begin, commit] =
            [BEGIN_READ_COMMITTED, "commit"].map(|sql| self.client.batch_execute(sql));
        let (begun, rows, committed) = tokio::join!(biased; begin, statement, commit);
        rows.and_then(|rows| Ok(begun.and(committed).map(|()| rows)?))
    }

    /// Runs any number of statements, as they are.
    pub async fn run_script(&mut self, sql: &str) -> Result<(), Failure> {
        self.is_running = true;
        let done = self.client.batch_execute(sql).await;
        self.is_running = false;
        Ok(done?)
    }

    /// Returns whether a pooler in transaction mode lends this connection's session to others, such
    /// as `other`.
    ///
    /// A pooler hands out either the session that was used last, which `other` then gets, or each
    /// session in turn, so that ours changes.
    pub async fn is_shared(&self, other: &Self) -> Result<bool, Failure> {
        const ROUNDS: usize = 8;
        let session = async |connection: &Self| -> Result<i32, Failure> {
            Ok(statement::value(
                &statement::run(&connection.client, "select pg_backend_pid()", &[]).await?,
            )?)
        };
        let ours = session(self).await?;
        for _ in 0..ROUNDS {
            if session(self).await? != ours
                || session(other).await? == ours
                || session(self).await? != ours
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Ends the session cleanly. Dropping a connection just closes its socket.
    pub async fn close(mut self) {
        let mut notifications = std::mem::replace(&mut self.notifications, mpsc::channel(1).1);
        let driver = std::mem::replace(&mut self.driver, spawn(async {}));
        drop(self);
        let ended = async { while notifications.recv().await.is_some() {} };
        let _ = timeout(std::time::Duration::from_millis(100), ended).await;
        driver.abort();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
        // Cancel the running statement. A backend that waits for a lock would not notice the closed
        // socket, and such backends would pile up.
        if self.is_running {
            let token = self.client.cancel_token();
            let tls = self.tls.clone();
            spawn_clean_up(async move { timeout(DEADLINE, token.cancel_query(tls)).await });
        }
    }
}

fn io_error(error: &tokio_postgres::Error) -> Option<&io::Error> {
    error.source()?.downcast_ref()
}

fn tls_error(error: &tokio_postgres::Error) -> Option<&rustls::Error> {
    io_error(error)?.get_ref()?.downcast_ref()
}

fn explain(error: &tokio_postgres::Error) -> String {
    tls_error(error).and_then(crate::tls::advice).map_or_else(|| cause(error), Into::into)
}

/// Returns whether a failure to connect can go away with no change to the settings: the network is
/// down, or the server is starting, full or a standby.
fn is_transient(error: &tokio_postgres::Error) -> bool {
    let Some(raised) = error.as_db_error() else {
        return error.is_closed() || (io_error(error).is_some() && tls_error(error).is_none());
    };
    // PgBouncer gives one code for all that it refuses, and does not translate its messages.
    let is_wrong_login =
        ["authentication failed", "no such "].iter().any(|words| raised.message().contains(words));
    !is_wrong_login
        && ["08", "53", "57"].iter().any(|class| raised.code().code().starts_with(class))
}
