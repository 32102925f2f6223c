//! The SQL that brings the schema from any version to this release's.
//!
//! Tables and types change by numbered migrations, which never change once they are released. Functions
//! hold no data, so they are all written again whenever the text of one differs. That is one transaction,
//! and a second drops the functions that are no longer needed.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

struct Migration {
    sql: &'static str,
    /// What it alters or drops. `queues` goes first: most calls begin there, so they wait before they
    /// hold anything else.
    locks: &'static [&'static str],
}

/// The one at index `n` starts from version `n`.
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
        ],
    },
];

/// The version of the schema that this release works with.
pub const VERSION: i32 = MIGRATIONS.len() as i32;
pub(super) const RELEASE: &str = env!("CARGO_PKG_VERSION");

macro_rules! files {
    ($($name:literal),*) => {
        concat!($(include_str!(concat!("sql/", $name, ".sql")), "\n"),*)
    };
}

#[rustfmt::skip]
const FUNCTIONS: &str = files!(
    "common", "tickets", "floors", "rewind", "limits", "errors", "late", "moves", "timers", "send", "receive", "settle", "queues",
    "reading", "capped", "catalog", "topics", "groups", "polling", "replies", "transfer", "arguments",
    "public", "vitals", "maintain", "migrating/seal"
);

/// Gives the version by what is defined, and so needs no row and no right. It is 0 without a schema.
pub(super) const FIND_VERSION: &str = include_str!("sql/migrating/version.sql");

/// Gives the functions of an earlier release that a migration has marked, and that are still to be dropped.
pub(super) const FIND_SUPERSEDED: &str = include_str!("sql/migrating/superseded.sql");

/// Migrators take turns. Whatever the database's defaults, each waits, and sees what the last has done.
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

/// Tells the text of this release's functions from any other.
pub(super) fn digest() -> String {
    let mut hasher = SipHasher13::new();
    hasher.write(FUNCTIONS.as_bytes());
    format!("{:016x}", hasher.finish())
}

/// For an operator to apply to a database that has version `from`, which is 0 if it has no schema.
/// `None` if there is no such version.
pub fn script(from: i32) -> Option<String> {
    (0..=VERSION).contains(&from).then(|| match from {
        0 => format!("{BEGIN}{}", steps(from)),
        _ => format!("{BEGIN}{}\n{}", steps(from), clearing()),
    })
}

/// All that follows [`BEGIN`]. It ends with the commit, so that a broker can send it in one piece.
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

/// The transaction that drops what a migration has superseded.
pub(super) fn clearing() -> String {
    let clear = include_str!("sql/migrating/clear.sql").replace("@superseded", FIND_SUPERSEDED);
    format!("{BEGIN}\n{clear}commit;\n")
}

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
