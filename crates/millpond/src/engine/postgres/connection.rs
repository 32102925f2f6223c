//! One connection, to whichever of a URL's hosts takes writes.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_postgres::error::Severity;
use tokio_postgres::{AsyncMessage, Client, Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Target;
use super::statement::{self, DEADLINE, Failure, Parameters, cause, lost};
use crate::{Error, ErrorCode, Result};

/// Notifications beyond this are dropped. Polling finds what they would have told of.
const UNREAD_NOTIFICATIONS: usize = 1024;

pub struct Connection {
    pub client: Client,
    /// The payloads of notifications, once it listens.
    pub notifications: mpsc::Receiver<String>,
    /// Its place among the URL's hosts.
    pub host: usize,
    was_warned: Arc<AtomicBool>,
    driver: AbortHandle,
    is_running: bool,
    tls: MakeRustlsConnect,
}

impl Connection {
    /// Tries each host, from the one at `first` on.
    pub async fn open(target: &Target, first: usize) -> Result<Self> {
        let mut faults = Vec::new();
        for host in (0..target.hosts.len()).map(|step| (first + step) % target.hosts.len()) {
            let (name, config) = &target.hosts[host];
            match timeout(target.connect_timeout, Self::to(target, config, host)).await {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(error)) => faults.push(format!("{name}: {}", cause(&error))),
                Err(_) => faults.push(format!("{name}: no answer")),
            }
        }
        let message = format!("cannot connect to PostgreSQL ({})", faults.join("; "));
        Err(Error::new(ErrorCode::Unavailable, message))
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
        let driver = tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|cx| socket.poll_message(cx)).await {
                match message {
                    AsyncMessage::Notification(heard) => {
                        _ = notify.try_send(heard.payload().into())
                    }
                    // This is all that tells of a commit whose wait for its standby was canceled.
                    AsyncMessage::Notice(notice) => {
                        let is_warning = notice.parsed_severity() == Some(Severity::Warning);
                        warned.fetch_or(is_warning && notice.file() == Some("syncrep.c"), SeqCst);
                    }
                    _ => {}
                }
            }
        });
        let opened = Self {
            client,
            notifications,
            host,
            was_warned,
            driver: driver.abort_handle(),
            is_running: false,
            tls: target.tls.clone(),
        };
        // A database can have a stricter default, under which limits could not be kept.
        let read_committed =
            "select set_config('default_transaction_isolation', 'read committed', false)
             where current_setting('default_transaction_isolation') <> 'read committed'";
        opened.client.batch_execute(read_committed).await?;
        Ok(opened)
    }

    pub async fn run(
        &mut self,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<Vec<Row>, Failure> {
        self.is_running = true;
        let rows = statement::run(&self.client, sql, parameters).await;
        self.is_running = false;
        let rows = rows?;
        if self.was_warned.swap(false, SeqCst) {
            return Err(lost("the commit may not have reached its standby").into());
        }
        Ok(rows)
    }

    /// Says goodbye, where dropping it just hangs up.
    pub async fn close(mut self) {
        let mut notifications = std::mem::replace(&mut self.notifications, mpsc::channel(1).1);
        let driver = std::mem::replace(&mut self.driver, tokio::spawn(async {}).abort_handle());
        drop(self);
        let ended = async { while notifications.recv().await.is_some() {} };
        let _ = timeout(std::time::Duration::from_millis(100), ended).await;
        driver.abort();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
        // A backend that waits for a lock would not notice that we have gone, and they would pile up.
        if let (true, Ok(runtime)) = (self.is_running, tokio::runtime::Handle::try_current()) {
            let (token, tls) = (self.client.cancel_token(), self.tls.clone());
            runtime.spawn(async move { timeout(DEADLINE, token.cancel_query(tls)).await });
        }
    }
}
