//! Finds where a database's schema stands, and brings it up to date.

use std::time::Duration;

use tokio_postgres::Client;

use super::Target;
use super::connection::Connection;
use super::pool::within;
use super::script::{self, BEGIN, FIND_SUPERSEDED, FIND_VERSION, RELEASE, VERSION};
use super::statement::{self, DEADLINE, Failure, Kind, value};
use crate::{Error, ErrorCode, NOTICE, Result};

const OLDEST_SERVER: i32 = 15;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// How a schema relates to this release.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SchemaStatus {
    /// It serves this release as it is.
    Serves,
    /// It has this version, which is 0 if it is missing. If that is ours, only its functions are behind.
    Behind(i32),
    /// It has this later version, which no longer serves ours.
    Ahead(i32),
}

/// Returns the version that it started from, or `None` if there was nothing to do.
pub async fn migrate(url: &str) -> Result<Option<i32>> {
    let target = Target::parse(url)?;
    let mut connection = Connection::open(&target, 0).await?;
    let migrated = bring_up_to_date(&mut connection).await;
    connection.close().await;
    let from = migrated?;
    // Even with nothing to migrate, an earlier migration may have had to leave some.
    drop_superseded_functions(&target).await;
    Ok(from)
}

/// The schema works whether or not this succeeds, so a failure is only logged.
pub(super) async fn drop_superseded_functions(target: &Target) {
    let clear = async {
        let mut connection = Connection::open(target, 0).await?;
        if !statement::run(&connection.client, FIND_SUPERSEDED, &[]).await?.is_empty() {
            connection.run_script(&script::clearing()).await?;
        }
        connection.close().await;
        Ok(())
    };
    if let Err(Failure { error, .. }) = within(DEADLINE, clear).await {
        tracing::warn!(
            target: NOTICE,
            "the schema is ready, but an earlier release's functions stay ({error}); run `millpond migrate` later to drop them"
        );
    }
}

/// It waits for as long as an open transaction holds a table that has to change.
pub(super) async fn bring_up_to_date(connection: &mut Connection) -> Result<Option<i32>, Failure> {
    while start_of_migration(&connection.client).await?.is_some() {
        check_server(&connection.client).await?;
        connection.run_script(BEGIN).await?;
        let from = start_of_migration(&connection.client).await?;
        let rest = from.map_or_else(|| "commit".into(), script::steps);
        match connection.run_script(&rest).await {
            Ok(()) => return Ok(from),
            Err(Failure { kind: Kind::LockedOut | Kind::Collided, .. }) => {
                connection.run_script("rollback").await?;
                tokio::time::sleep(RETRY_DELAY).await;
            }
            Err(Failure { error, kind }) => {
                let verb = if from == Some(0) { "install" } else { "migrate" };
                let message = format!("cannot {verb} the schema millpond: {error}");
                return Err(Failure { error: Error::new(error.code(), message), kind });
            }
        }
    }
    Ok(None)
}

async fn start_of_migration(client: &Client) -> Result<Option<i32>, Failure> {
    match within(DEADLINE, schema_status(client)).await? {
        SchemaStatus::Serves => Ok(None),
        SchemaStatus::Behind(version) => Ok(Some(version)),
        SchemaStatus::Ahead(version) => Err(permanent_failure(too_new(version))),
    }
}

pub(super) fn too_new(found: i32) -> String {
    format!(
        "the schema millpond has version {found}, but this release has {VERSION}; upgrade millpond"
    )
}

pub(super) async fn schema_status(client: &Client) -> Result<SchemaStatus, Failure> {
    let sql = format!(
        "select ({FIND_VERSION}),
            exists (select from pg_views where schemaname = 'millpond' and viewname = 'serves_{VERSION}'),
            (select max(obj_description(oid, 'pg_proc')) from pg_proc
                where pronamespace = to_regnamespace('millpond') and proname = 'maintain')"
    );
    let rows = statement::run(client, &sql, &[]).await?;
    let defined: i32 = value(&rows)?;
    let serves_us: bool = rows[0].get(1);
    let stamp: Option<&str> = rows[0].get(2);
    if defined < VERSION {
        return Ok(SchemaStatus::Behind(defined));
    }
    // Rows can be copied in from a database that has a later version than these tables. One that was
    // migrated since the last statement must not look like that, so this asks for both together.
    let sql = format!("select max(version) from millpond.version where version > ({FIND_VERSION})");
    Ok(match value(&statement::run(client, &sql, &[]).await?)? {
        Some(copied) if copied > VERSION => SchemaStatus::Ahead(copied),
        _ if defined > VERSION && !serves_us => SchemaStatus::Ahead(defined),
        _ if defined > VERSION || stamp.is_some_and(has_current_functions) => SchemaStatus::Serves,
        _ => SchemaStatus::Behind(defined),
    })
}

/// The functions of a later release stay, or servers of two releases would undo each other's work.
fn has_current_functions(stamp: &str) -> bool {
    let numbers = |release: &str| -> Vec<u64> {
        release.split(['.', '-', '+']).map_while(|number| number.parse().ok()).collect()
    };
    let ["millpond", release, digest] = stamp.split(' ').collect::<Vec<_>>()[..] else {
        return false;
    };
    digest == script::digest() || numbers(release) > numbers(RELEASE)
}

async fn check_server(client: &Client) -> Result<(), Failure> {
    let sql = "select current_setting('server_version_num')::int / 10000, current_setting('server_encoding')";
    let rows = statement::run(client, sql, &[]).await?;
    let version: i32 = value(&rows)?;
    let encoding: &str = rows[0].get(1);
    let fault = if version < OLDEST_SERVER {
        format!("this is PostgreSQL {version}; millpond needs {OLDEST_SERVER} or later")
    } else if encoding != "UTF8" {
        format!("the database's encoding is {encoding}; create one with `encoding 'UTF8'`")
    } else {
        return Ok(());
    };
    Err(permanent_failure(fault))
}

/// Trying again cannot help with this.
fn permanent_failure(fault: String) -> Failure {
    Failure { error: Error::new(ErrorCode::Storage, fault), kind: Kind::Refused }
}
