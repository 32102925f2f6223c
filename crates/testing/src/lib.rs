//! Private PostgreSQL clusters for millpond's own tests. `scripts/postgres` does the work.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/postgres");

/// A PostgreSQL cluster on a free port of loopback. Its role `app` is not a superuser.
pub struct Cluster {
    pub port: u16,
    dir: PathBuf,
    /// A process that removes the cluster when its input ends, and so even if this process is
    /// killed.
    cleaner: Child,
}

impl Cluster {
    /// Creates and starts a cluster. `settings` are lines for `postgresql.conf`.
    pub fn start(settings: &[&str]) -> Self {
        Self::create_with(|dir, port| script(&[&["create", dir, port], settings].concat()))
    }

    /// Starts a standby of this cluster, with the `application_name` of `standby`.
    pub fn start_standby(&self) -> Self {
        Self::create_with(|dir, port| script(&["standby", dir, port, &self.port.to_string()]))
    }

    /// Starts PgBouncer in transaction mode, in front of this cluster.
    pub fn start_pooler(&self) -> Self {
        Self::create_with(|dir, port| script(&["pooler", dir, port, &self.port.to_string()]))
    }

    fn create_with(create: impl FnOnce(&str, &str) -> String) -> Self {
        let dir = tempfile::Builder::new().prefix("millpond-postgres-").tempdir().unwrap().keep();
        let mut cleaner = Command::new(SCRIPT);
        let cleaner = cleaner.arg("keep").arg(&dir).stdin(Stdio::piped()).stdout(Stdio::null());
        let cleaner = cleaner.stderr(Stdio::null()).spawn().unwrap();
        let cluster = Self { port: free_port(), dir, cleaner };
        create(cluster.dir.to_str().unwrap(), &cluster.port.to_string());
        cluster
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Runs an action of `scripts/postgres` on the cluster: `start`, `stop`, `kill`, `freeze`,
    /// `thaw` or `promote`.
    pub fn control(&self, action: &str) {
        script(&[action, self.dir.to_str().unwrap()]);
    }

    pub fn url(&self) -> String {
        self.url_of("app", "app")
    }

    pub fn url_of(&self, role: &str, database: &str) -> String {
        format!("postgres://{role}@127.0.0.1:{}/{database}", self.port)
    }

    /// Runs statements as the superuser.
    #[track_caller]
    pub fn admin(&self, statements: &[&str]) -> String {
        psql(&self.url_of("postgres", "app"), statements).unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        drop(self.cleaner.stdin.take());
        let _ = self.cleaner.wait();
    }
}

/// A database in a cluster that this process's tests share.
pub struct Database {
    pub url: String,
    name: String,
}

static SHARED: LazyLock<Cluster> = LazyLock::new(|| Cluster::start(&["fsync = off"]));

impl Database {
    #[allow(clippy::new_without_default, reason = "it has effects")]
    pub fn new() -> Self {
        Self::from_template("template1")
    }

    /// Returns a new database with all that this one has. Nobody may be connected to this one.
    pub fn copy(&self) -> Self {
        Self::from_template(&self.name)
    }

    fn from_template(template: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test_{}", COUNT.fetch_add(1, Relaxed));
        SHARED.admin(&[&format!("create database {name} owner app template {template}")]);
        Self { url: SHARED.url_of("app", &name), name }
    }

    pub fn url_as(&self, role: &str) -> String {
        SHARED.url_of(role, &self.name)
    }

    /// Makes the clock of millpond's schema wrong by this much, in every session.
    pub fn set_clock_ahead_by(&self, millis: i64) {
        let clock = format!(
            "create or replace function millpond._now() returns bigint language sql
             return floor(date_part('epoch', clock_timestamp()) * 1000)::bigint + ({millis})"
        );
        psql(&self.url, &[&clock]).unwrap();
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let _ = psql(
            &SHARED.url_of("postgres", "app"),
            &[&format!("drop database {} (force)", self.name)],
        );
    }
}

/// Returns a command that runs psql through `scripts/postgres`.
pub fn psql_command() -> Command {
    let mut command = Command::new(SCRIPT);
    command.arg("psql");
    command
}

/// Returns the definition of the schema `millpond`, with its grants and without its rows.
pub fn dump_schema(url: &str) -> String {
    let dump = script(&["dump", url, "--schema-only", "--schema", "millpond"]);
    // These lines have a random key, which would make equal schemas differ.
    let lines = dump
        .lines()
        .filter(|line| !line.starts_with("\\restrict") && !line.starts_with("\\unrestrict"));
    lines.collect::<Vec<_>>().join("\n")
}

/// Runs the statements in one psql session, and returns what they print, or else the first error.
pub fn psql(url: &str, statements: &[&str]) -> Result<String, String> {
    let mut command = psql_command();
    command.args([url, "--no-align", "--tuples-only"]);
    let output =
        command.args(statements.iter().flat_map(|sql| ["--command", sql])).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// Returns a free port below the range that the system hands out, so that it stays free while its
/// cluster is down.
pub fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next =
        || 20_000 + ((std::process::id() * 37 + TRIED.fetch_add(1, Relaxed)) % 10_000) as u16;
    std::iter::repeat_with(next)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

fn script(arguments: &[&str]) -> String {
    let output = Command::new(SCRIPT).args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
