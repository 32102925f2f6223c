//! Tests of what only the PostgreSQL engine has to get right. The rules that all engines share are
//! tested in the conformance suite.

mod bundles;
mod connections;
mod costs;
mod deployments;
mod fast_paths;
mod fleet;
mod keeping;
mod like_psql;
mod locked_subscribers;
mod locks;
mod mid_migration;
mod plans;
mod rules;
mod sql;
mod stalls;
mod transactions;
mod upgrading;

use std::time::{Duration, Instant};

use millpond_testing::Database;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::harness::{Output, millpond, run};

const Q: &str = "jobs";
const TEST_TIMEOUT: Duration = Duration::from_secs(30);

fn cli(arguments: &[&str]) -> Output {
    run(millpond(&std::env::temp_dir()).args(arguments), b"")
}

/// Runs a script as `psql --file` does.
fn apply(url: &str, script: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    millpond_testing::psql(url, &[&format!("\\include {}", file.path().display())])
}

/// Returns a database that has no broker, and a session that can call the schema's own functions.
async fn inside() -> (Database, Client) {
    let database = migrated().await;
    let client = connect_in_schema(&database).await;
    (database, client)
}

async fn connect_in_schema(database: &Database) -> Client {
    let client = connect(&database.url).await;
    sql(&client, "set search_path = millpond").await;
    client
}

/// Returns a new database that has the schema, and no broker.
async fn migrated() -> Database {
    let database = Database::new();
    assert!(millpond::postgres::migrate(&database.url).await.unwrap());
    database
}

async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Runs SQL, and returns its rows with `|` between columns, or else the SQLSTATE and the message.
async fn try_sql(client: &Client, sql: &str) -> Result<Vec<String>, String> {
    let messages = client.simple_query(sql).await.map_err(|error| {
        let raised = error.as_db_error().unwrap();
        format!("{}: {}", raised.code().code(), raised.message())
    })?;
    let rows = messages.iter().filter_map(|message| {
        let SimpleQueryMessage::Row(row) = message else { return None };
        Some((0..row.len()).map(|at| row.get(at).unwrap_or("null")).collect::<Vec<_>>().join("|"))
    });
    Ok(rows.collect())
}

async fn sql(client: &Client, sql: &str) -> Vec<String> {
    try_sql(client, sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
}

/// Polls `check` until it returns a value, for a condition that has no event to wait on.
async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(start.elapsed() < TEST_TIMEOUT, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn make_synchronous(primary: &millpond_testing::Cluster) {
    primary.admin(&[
        "alter system set synchronous_standby_names = 'standby'",
        "select pg_reload_conf()",
    ]);
    let state = async || {
        (primary.admin(&["select sync_state from pg_stat_replication"]) == "sync").then_some(())
    };
    eventually("the standby is synchronous", state).await;
}
