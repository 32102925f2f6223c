//! The SQL that brings the schema from any version to this release's, in one transaction.
//!
//! Tables and types change by numbered migrations, which never change once they are released. Functions
//! hold no data, so they are all written again whenever the text of one differs.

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
        locks: &["queues", "topics", "messages", "inbox", "events", "uncreated"],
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
    "common", "tickets", "floors", "limits", "moves", "timers", "send", "receive", "settle", "queues",
    "reading", "capped", "catalog", "topics", "groups", "replies", "transfer", "arguments", "public",
    "vitals", "maintain", "migrating/seal"
);

/// Gives the version by what is defined, and so needs no row and no right. It is 0 without a schema.
pub(super) const FIND_VERSION: &str = include_str!("sql/migrating/version.sql");

/// Migrators take turns. Whatever the database's defaults, each waits, and sees what the last has done.
pub(super) const BEGIN: &str = "begin isolation level read committed;
set local statement_timeout = 0;
set local lock_timeout = 0;
set local client_min_messages = notice;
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
    (0..=VERSION).contains(&from).then(|| format!("{BEGIN}{}", steps(from)))
}

/// All that follows [`BEGIN`]. It ends with the commit, so no lock ever waits for the client.
pub(super) fn steps(from: i32) -> String {
    let due = (1..).zip(&MIGRATIONS).skip(from as usize);
    let mut sql = format!("set local millpond.from_version = {from};\n\n");
    sql += &include_str!("sql/migrating/begin.sql").replace("@version", FIND_VERSION);
    if (1..VERSION).contains(&from) {
        let locks: Vec<_> =
            due.clone().flat_map(|(_, migration)| migration.locks).copied().collect();
        sql += &format!("\nset local millpond.tables_to_lock = '{{{}}}';\n", locks.join(","));
        sql += include_str!("sql/migrating/lock.sql");
    }
    for (version, migration) in due {
        sql += &format!("\n-- Version {version}.\n\n{}", migration.sql);
        sql += &format!("insert into version values ({version}) on conflict do nothing;\n");
    }
    let stamp = format!("millpond {RELEASE} {}", digest());
    format!("{sql}\n{FUNCTIONS}comment on function maintain() is '{stamp}';\ncommit;\n")
}
