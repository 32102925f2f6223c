//! Finds the version of a database's schema, and brings the schema up to date.

use std::time::Duration;

use tokio_postgres::Client;

use super::Target;
use super::allowance::DEADLINE;
use super::connection::Connection;
use super::pool::within;
use super::script::{self, BEGIN, FIND_SUPERSEDED, FIND_VERSION, RELEASE, VERSION};
use super::statement::{self, Failure, Kind, value};
use crate::engine::NOTICE;
use crate::{Error, ErrorCode, Result};

/// The oldest major version of PostgreSQL that millpond supports.
const OLDEST_SERVER: i32 = 15;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// How a schema relates to this release.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SchemaStatus {
    /// The schema works with this release as it is.
    Serves,
    /// The schema needs migrating from this version, which is 0 if there is no schema. If this is
    /// the release's own version, only the functions are out of date.
    Behind(i32),
    /// The schema has this later version, which no longer works with this release.
    Ahead(i32),
}

/// Migrates the database at `url`. Returns the version that the migration started from, or `None`
/// if there was nothing to do.
pub async fn migrate(url: &str) -> Result<Option<i32>> {
    let target = Target::parse(url)?;
    let mut connection = Connection::open(&target, 0).await?;
    let migrated = bring_up_to_date(&mut connection).await;
    connection.close().await;
    let from = migrated?;
    // Even with nothing to migrate, an earlier migration may have left superseded functions.
    drop_superseded_functions(&target).await;
    Ok(from)
}

/// Drops the functions that a migration has superseded. The schema works whether or not this
/// succeeds, so a failure is only logged.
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

/// Migrates the schema if needed, and returns the version that the migration started from. Waits
/// for as long as an open transaction has a lock on a table that has to change.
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

/// Returns the version to migrate from, or `None` if the schema is up to date.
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
    // Rows can be copied in from a database whose version is later than that of these tables. One
    // statement reads both the rows and the catalog, so that a migration since the last statement
    // is not mistaken for such a copy.
    let sql = format!("select max(version) from millpond.version where version > ({FIND_VERSION})");
    Ok(match value(&statement::run(client, &sql, &[]).await?)? {
        Some(copied) if copied > VERSION => SchemaStatus::Ahead(copied),
        _ if defined > VERSION && !serves_us => SchemaStatus::Ahead(defined),
        _ if defined > VERSION || stamp.is_some_and(has_current_functions) => SchemaStatus::Serves,
        _ => SchemaStatus::Behind(defined),
    })
}

/// Returns whether the functions need no rewriting, going by `stamp`, which is the comment on
/// `maintain()`. The functions of a later release count as current, or servers of two releases
/// would undo each other's work.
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

/// Returns a failure that trying again cannot fix.
fn permanent_failure(fault: String) -> Failure {
    Failure { error: Error::new(ErrorCode::Storage, fault), kind: Kind::Refused }
}
