//! The commands, one module for each group, and the code that opens a broker for them.

pub mod bundle;
pub mod check;
mod input;
pub mod job;
pub mod jobs;
pub mod postgres;
pub mod queue;
pub mod run;
pub mod schedule;
pub mod schema;
pub mod send;
pub mod serve;
mod store;
pub mod topic;
pub mod transfer;
pub mod user;
pub mod work;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::pin::Pin;

use millpond::internals::database::names_a_database;
use millpond::{Broker, Options};
use millpond_core::check::MAX_BATCH_BYTES;
use millpond_text as text;
use serde::Serialize;

use crate::failure::Failure;
use crate::output;

/// The result of a command.
pub type Done = Result<(), Failure>;

/// The global options of a command that talks to a broker, before it connects.
pub struct Client {
    pub url: String,
    pub ca_cert: Option<PathBuf>,
    pub json: bool,
}

/// An open broker, as a command gets it.
pub struct Session {
    pub broker: Broker,
    /// Whether the broker is a directory that this process has open, so that no other process has.
    pub owns_directory: bool,
    pub json: bool,
}

impl Client {
    /// Runs `command` on the broker at the URL. A directory has to exist already, so that a typo in
    /// its name is not taken for an empty broker.
    pub fn run(self, command: impl AsyncFnOnce(&Session) -> Done) -> Done {
        if self.is_new_directory()? {
            let url = &self.url;
            return Err(Failure::Failed(format!(
                "{url} is not a millpond data directory; check --url"
            )));
        }
        self.connect(command)
    }

    /// Runs `command` on the broker at the URL, and creates the directory if it is missing. This is
    /// for commands that store something.
    pub fn run_or_create(self, command: impl AsyncFnOnce(&Session) -> Done) -> Done {
        if self.is_new_directory()? {
            output::note(&format!("creating the data directory {}", self.url));
        }
        self.connect(command)
    }

    /// Returns whether the URL is a path with no data directory yet. It fails for `memory:`, and
    /// for what looks like a mistyped address.
    fn is_new_directory(&self) -> Result<bool, Failure> {
        let url = &self.url;
        // Opening `memory:` or a mistyped address would quietly put jobs where no server reads
        // them.
        if url == "memory:" {
            return Err(Failure::Usage("--url memory: would forget everything on exit".into()));
        } else if names_a_database(url) {
            return Ok(false);
        } else if postgres::is_mistyped_url(url) {
            return Err(Failure::Usage(
                "--url takes a database as postgres://user@host/name".into(),
            ));
        } else if let Some((host, port)) = url.rsplit_once(':')
            && !host.contains('/')
            && port.trim_end_matches('/').parse::<u16>().is_ok()
        {
            return Err(Failure::Usage(format!(
                "--url needs a scheme; write http://{}",
                url.rsplit('@').next().unwrap_or_default()
            )));
        }
        Ok(!url.contains("://")
            && !millpond::internals::directory::is_data_directory(Path::new(url)))
    }

    fn connect(self, command: impl AsyncFnOnce(&Session) -> Done) -> Done {
        block_on(Box::pin(async {
            let session = self.open().await?;
            let done = command(&session).await;
            let closed = session.broker.close().await;
            done.and(closed.map_err(Into::into))
        }))
    }

    async fn open(self) -> millpond::Result<Session> {
        let owns_directory = !self.url.contains("://") && !names_a_database(&self.url);
        // A data directory does not store the limits that its server is configured with, so
        // they are lifted here, lest the defaults refuse what the server allows. A server or a
        // database applies its own.
        let options = match owns_directory {
            false => Options::new(),
            true => Options::new()
                .max_message_size(MAX_BATCH_BYTES)
                .max_queues(usize::MAX)
                .max_topics(usize::MAX)
                .max_groups(usize::MAX)
                .max_schedules(usize::MAX)
                .max_schema_versions(usize::MAX),
        };
        // The access token has no flag, since other users of a machine can see a command's
        // flags.
        let token = std::env::var("MILLPOND_TOKEN").ok().filter(|token| !token.trim().is_empty());
        let options = token.into_iter().fold(options, Options::token);
        let options = self.ca_cert.into_iter().fold(options, Options::ca_cert);
        let broker = options.open(&self.url).await?;
        Ok(Session { broker, owns_directory, json: self.json })
    }
}

impl Session {
    /// Prints `value` with `--json`, and otherwise lets `plain` print.
    fn show(&self, value: &impl Serialize, plain: impl FnOnce() -> io::Result<()>) -> Done {
        Ok(if self.json { output::json(value) } else { plain() }?)
    }

    /// Reports how many messages a command has changed.
    fn show_count(&self, action: &str, count: u64) -> Done {
        let reply = millpond_core::json::api::CountReply { count };
        self.show(&reply, || output::line(&format!("{action} {}", output::count(count, "message"))))
    }
}

/// Runs `work` on a new runtime. The future is boxed so that the runtime is compiled once for all
/// commands.
fn block_on(work: Pin<Box<dyn Future<Output = Done> + '_>>) -> Done {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let done = runtime.block_on(work);
    // A blocking task may still be writing to a reader that has stalled, so do not wait for it.
    runtime.shutdown_background();
    done
}

/// Asks the user before data is destroyed, unless `--yes` was given or standard input is not a
/// terminal.
fn confirm(question: &str, is_confirmed: bool) -> Done {
    if is_confirmed || !io::stdin().is_terminal() {
        return Ok(());
    }
    write!(io::stderr(), "{} [y/N] ", text::sanitize(question))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Failed("nothing was changed".into())),
    }
}
