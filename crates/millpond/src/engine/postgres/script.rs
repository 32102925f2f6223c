//! The SQL that brings the schema from any version to this release's.
//!
//! Tables and types change by numbered migrations, which never change once they are released.
//! Functions hold no data, so they are all written again whenever the text of one differs. All of
//! that is one transaction. A second transaction drops the functions that are no longer needed.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

struct Migration {
    sql: &'static str,
    /// The tables that the migration alters or drops. `queues` goes first: most calls lock it
    /// first, so they wait before they have locked anything else.
    locks: &'static [&'static str],
}

/// All migrations. The one at index `n` starts from version `n`.
const MIGRATIONS: [Migration; 2] = [
    Migration { sql: include_str!("sql/migrations/1.sql"), locks: &[] },
    Migration {
        sql: include_str!("sql/migrations/2.sql"),
        locks: &[
            "queues",
            "topics",
            "messages",
            "inbox",
            "events",
            "uncreated",
            "answers",
            "schedules",
            "groups",
            "outstanding",
            "policy",
            "defaults",
            "turns",
            "floors",
            "sizes",
        ],
    },
];

/// The version of the schema that this release works with.
pub const VERSION: i32 = MIGRATIONS.len() as i32;
pub(super) const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Joins the text of the named files in `sql/`.
macro_rules! files {
    ($($name:literal),*) => {
        concat!($(include_str!(concat!("sql/", $name, ".sql")), "\n"),*)
    };
}

/// The definitions of all functions, followed by the step that sets their options and grants.
#[rustfmt::skip]
const FUNCTIONS: &str = files!(
    "common", "tickets", "creating", "pins", "floors", "counts", "changes", "rewind", "rates", "limits",
    "errors", "stories", "late", "receipts", "bundles", "circles", "following", "packs", "ttl", "dead_letters",
    "endings", "moves", "keeping", "timers", "storing", "dedupe_keys", "commits", "joining", "receive", "settle",
    "locked", "queues", "reading", "bundle_calls", "capped", "catalog", "topics", "groups", "polling",
    "replies", "transfer", "arguments", "public", "vitals", "maintain", "migrating/seal"
);

/// A query for the schema's version, which is 0 if there is no schema. It reads only the catalog,
/// so it needs no rows in millpond's tables and no privileges.
pub(super) const FIND_VERSION: &str = include_str!("sql/migrating/version.sql");

/// A query for the functions of an earlier release that a migration has marked as superseded, and
/// that are still to be dropped.
pub(super) const FIND_SUPERSEDED: &str = include_str!("sql/migrating/superseded.sql");

/// Opens a migration's transaction, and takes the lock that makes migrators take turns. Whatever
/// the database's defaults, each migrator waits, and then sees what the previous one has done.
pub(super) const BEGIN: &str = "begin isolation level read committed;
set local statement_timeout = 0;
set local lock_timeout = 0;
set local client_min_messages = notice;
do $$ begin
    -- A migration that waits must end with its client, and not go ahead later. Windows lacks the setting.
    perform set_config('client_connection_check_interval', '100ms', true);
exception when invalid_parameter_value then
end $$;
do $$ begin perform pg_advisory_xact_lock(1835819008, 0); end $$;
";

/// Returns a hash of the text of this release's functions, to compare with a database's.
pub(super) fn digest() -> String {
    let mut hasher = SipHasher13::new();
    hasher.write(FUNCTIONS.as_bytes());
    format!("{:016x}", hasher.finish())
}

/// Returns the script that an operator applies to a database at version `from`, or `None` if there
/// is no such version. A database without the schema is at version 0.
pub fn script(from: i32) -> Option<String> {
    (0..=VERSION).contains(&from).then(|| match from {
        0 => format!("{BEGIN}{}", steps(from)),
        _ => format!("{BEGIN}{}\n{}", steps(from), clearing()),
    })
}

/// Returns the part of a migration that follows [`BEGIN`]. It ends with the commit, so that a
/// broker can send it in one piece.
pub(super) fn steps(from: i32) -> String {
    let due = &MIGRATIONS[from as usize..];
    let begin = include_str!("sql/migrating/begin.sql")
        .replace("@version", FIND_VERSION)
        .replace("@superseded", FIND_SUPERSEDED);
    let mut changes = String::new();
    for (version, migration) in (from + 1..).zip(due) {
        changes += &format!("-- Version {version}.\n\n{}", migration.sql);
        changes += &format!("insert into version values ({version}) on conflict do nothing;\n\n");
    }
    changes += FUNCTIONS;
    changes += &format!("comment on function maintain() is 'millpond {RELEASE} {}';\n", digest());
    if from > 0 && !due.is_empty() {
        changes = under_locks(due, &changes);
    }
    format!("set local millpond.from_version = {from};\n\n{begin}\n{changes}commit;\n")
}

/// Returns the transaction that drops the functions that a migration has superseded.
pub(super) fn clearing() -> String {
    let clear = include_str!("sql/migrating/clear.sql").replace("@superseded", FIND_SUPERSEDED);
    format!("{BEGIN}\n{clear}commit;\n")
}

/// Returns SQL that locks the tables of the `due` migrations, and then makes the `changes`.
fn under_locks(due: &[Migration], changes: &str) -> String {
    let tables: Vec<_> = due.iter().flat_map(|migration| migration.locks).copied().collect();
    let tables = tables.join(",");
    let lock = include_str!("sql/migrating/lock.sql");
    format!(
        "set local millpond.tables_to_lock = '{{{tables}}}';

{lock}
-- The changes are one statement, so that the locks are not held through a round trip for each.
do $block$ begin execute $changes$

{changes}
$changes$; end $block$;
"
    )
}
