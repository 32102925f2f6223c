//! Finds the settings and conditions that endanger a deployment. It changes nothing.

#![allow(missing_docs, reason = "it is hidden, for the command line alone")]

use std::time::Duration;

use tokio_postgres::Client;

use super::allowance::DEADLINE;
use super::connection::Connection;
use super::migrate::SchemaStatus;
use super::pool::{Pool, within};
use super::script::VERSION;
use super::statement::{self, Failure, value};
use super::{Target, migrate};
use crate::Result;

/// The age from which an open transaction is reported.
const OLD_SECONDS: i32 = 60;
const NOTIFICATION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(serde::Serialize)]
pub struct Finding {
    pub check: &'static str,
    /// What is wrong, and what to do about it. Empty if all is well.
    pub dangers: Vec<String>,
}

/// Each check's name, and a query that returns a sentence for each danger that it finds.
const QUERIES: [(&str, &str); 4] = [
    (
        "durability",
        "select format('`%s` is off, so a crash can lose confirmed jobs; turn it on', name)
         from pg_settings where setting = 'off' and (name = 'synchronous_commit'
            -- Neon keeps its log in a service of its own, and never recovers from the local disk.
            or name in ('fsync', 'full_page_writes') and coalesce(current_setting('neon.timeline_id', true), '') = '')",
    ),
    (
        "replication",
        "select case when sync_state is null then
                format('standby %L may be asynchronous; this role cannot tell without pg_monitor', application_name)
            else format('standby %L is asynchronous, so promoting it can lose confirmed jobs and repeat '
                'finished ones; name it in `synchronous_standby_names`, with `synchronous_commit` on, or '
                'never promote it', application_name) end
         from pg_stat_replication r
         where case when sync_state is null then current_setting('synchronous_standby_names') = ''
                else sync_state = 'async' or current_setting('synchronous_commit') in ('off', 'local') end
            and not exists (select from pg_replication_slots where active_pid = r.pid and slot_type = 'logical')",
    ),
    (
        "snapshots",
        "select format('%s holds a snapshot or a transaction that is %s, so finished jobs cannot be '
                'vacuumed away; end it', holder, coalesce(seconds || ' s old', transactions || ' transactions old'))
         from (
            select format('process %s (%s)', pid, coalesce(nullif(application_name, ''), usename)) holder,
                extract(epoch from now() - xact_start)::int seconds, greatest(age(backend_xmin), age(backend_xid)) transactions
            from pg_stat_activity
            where pid <> pg_backend_pid() and backend_type is distinct from 'autovacuum worker'
                and (backend_xid is not null or (backend_xmin is not null and coalesce(datname = current_database(), true)))
            union all
            select format('prepared transaction %L', gid), extract(epoch from now() - prepared)::int, age(transaction)
            from pg_prepared_xacts
            union all
            select format('replication slot %L', slot_name), null, age(xmin) from pg_replication_slots
         ) holders where seconds > $1 or transactions > 10000",
    ),
    (
        "vacuum",
        "select format('`%s` is off, so the tables only grow; turn it on', name)
         from pg_settings where name in ('autovacuum', 'track_counts') and setting = 'off'",
    ),
];

pub async fn check(url: &str) -> Result<Vec<Finding>> {
    let pool = Pool::new(Target::parse(url)?);
    let connection = pool.connect().await?;
    let mut listener = pool.connect().await?;
    let client = &connection.client;
    let findings = within(DEADLINE, async {
        let mut findings = vec![Finding { check: "schema", dangers: schema(client).await? }];
        for (check, sql) in QUERIES {
            let rows = statement::run(client, sql, &[&OLD_SECONDS]).await?;
            findings.push(Finding { check, dangers: rows.iter().map(|row| row.get(0)).collect() });
        }
        let dangers = notifications(&connection, &mut listener).await?;
        findings.push(Finding { check: "notifications", dangers });
        Ok(findings)
    });
    let findings = findings.await;
    tokio::join!(connection.close(), listener.close());
    Ok(findings?)
}

async fn schema(client: &Client) -> Result<Vec<String>, Failure> {
    let lack = match migrate::schema_status(client).await? {
        SchemaStatus::Serves => return Ok(Vec::new()),
        SchemaStatus::Ahead(found) => return Ok(vec![migrate::too_new(found)]),
        SchemaStatus::Behind(0) => "is not installed".into(),
        SchemaStatus::Behind(VERSION) => "does not have this release's functions".into(),
        SchemaStatus::Behind(found) => {
            format!("has version {found}, but this release has {VERSION}")
        }
    };
    Ok(vec![format!("the schema millpond {lack}; run `millpond migrate`")])
}

async fn notifications(
    sender: &Connection,
    listener: &mut Connection,
) -> Result<Vec<String>, Failure> {
    // Listening on a session that a pooler shares would leave the application listening.
    let is_heard = !listener.is_shared(sender).await? && hears(listener, &sender.client).await?;
    let danger = "notifications do not arrive, as behind a pooler in transaction mode. Nothing is lost, \
        but a job from another server can wait 100 ms for a waiting worker; connect directly to avoid that";
    Ok(Vec::from_iter((!is_heard).then(|| danger.into())))
}

/// Returns whether a notification from `sender` reaches `listener` in time.
async fn hears(listener: &mut Connection, sender: &Client) -> Result<bool, Failure> {
    listener.run_script("listen millpond_check").await?;
    let sql = "select payload, pg_notify('millpond_check', payload) from cast(gen_random_uuid() as text) payload";
    let sent: String = value(&statement::run(sender, sql, &[]).await?)?;
    let heard = async {
        while listener.notifications.recv().await? != sent {}
        Some(())
    };
    let heard = tokio::time::timeout(NOTIFICATION_TIMEOUT, heard).await;
    listener.run_script("unlisten millpond_check").await?;
    Ok(heard == Ok(Some(())))
}
