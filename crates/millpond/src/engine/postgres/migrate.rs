//! Installs the schema, and refuses one that is newer.

use tokio_postgres::Client;

use super::Target;
use super::pool::{Pool, within};
use super::statement::{self, Failure, LONG_DEADLINE, value};
use crate::{Error, ErrorCode, Result};

/// Of the schema.
pub const VERSION: i32 = 1;
const OLDEST_SERVER: i32 = 15;

macro_rules! files {
    ($($name:literal),*) => {
        concat!($(include_str!(concat!("sql/", $name, ".sql")), "\n"),*)
    };
}

const SCHEMA: &str = files!(
    "tables",
    "common",
    "floors",
    "limits",
    "moves",
    "timers",
    "send",
    "receive",
    "settle",
    "queues",
    "reading",
    "capped",
    "catalog",
    "topics",
    "groups",
    "replies",
    "transfer",
    "arguments",
    "public",
    "vitals",
    "maintain",
    "seal"
);

/// Migrators take turns. Whatever the database's default, each then sees what the last has done.
const BEGIN: &str = "begin isolation level read committed;
select pg_advisory_xact_lock(1835819008, 0);
";

fn installation() -> String {
    format!(
        "set local lock_timeout = '5s';
do $$ begin
    if to_regnamespace('millpond') is null then
        create schema millpond;
    end if;
end $$;
set local search_path = millpond, pg_temp;

{SCHEMA}insert into version values ({VERSION});
commit;
"
    )
}

/// For an operator to apply to a database that lacks the schema.
pub fn script() -> String {
    format!("{BEGIN}{}", installation())
}

/// True if the schema was missing.
pub async fn migrate(url: &str) -> Result<bool> {
    install(&Pool::new(Target::parse(url)?)).await
}

pub(super) async fn install(pool: &Pool) -> Result<bool> {
    let connection = pool.connect().await?;
    let client = &connection.client;
    let installed = within(LONG_DEADLINE, async {
        if is_installed(client).await? {
            return Ok(false);
        }
        check_server(client).await?;
        client.batch_execute(BEGIN).await?;
        let is_missing = !is_installed(client).await?;
        let rest = if is_missing { installation() } else { "commit".into() };
        client.batch_execute(&rest).await.map_err(|error| {
            let Failure { error, .. } = error.into();
            Error::new(error.code(), format!("cannot install the schema millpond: {error}"))
        })?;
        Ok(is_missing)
    });
    let installed = installed.await;
    connection.close().await;
    Ok(installed?)
}

/// `None` if there is no schema.
pub(super) async fn version(client: &Client) -> Result<Option<i32>> {
    let exists = "select from pg_tables where schemaname = 'millpond' and tablename = 'version'";
    if statement::run(client, exists, &[]).await?.is_empty() {
        return Ok(None);
    }
    value(&statement::run(client, "select max(version) from millpond.version", &[]).await?)
}

async fn is_installed(client: &Client) -> Result<bool> {
    match version(client).await? {
        Some(found) if found != VERSION => {
            Err(Error::new(ErrorCode::Storage, other_version(found)))
        }
        found => Ok(found.is_some()),
    }
}

pub(super) fn other_version(found: i32) -> String {
    let advice = if found > VERSION {
        "upgrade millpond"
    } else {
        "no release wrote that, so restore a backup"
    };
    format!("the schema millpond has version {found}, but this release has {VERSION}; {advice}")
}

async fn check_server(client: &Client) -> Result<()> {
    let sql = "select current_setting('server_version_num')::int / 10000, current_setting('server_encoding')";
    let rows = statement::run(client, sql, &[]).await?;
    let (version, encoding): (i32, &str) = (value(&rows)?, rows[0].get(1));
    let fault = if version < OLDEST_SERVER {
        format!("this is PostgreSQL {version}; millpond needs {OLDEST_SERVER} or later")
    } else if encoding != "UTF8" {
        format!("the database's encoding is {encoding}; create one with `encoding 'UTF8'`")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorCode::Storage, fault))
}
